"""`gpu.linear` with packed activations, and with the norm, gate and residual that it takes along."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gpu_formats import ODD_SCHEMES, both_devices, some
from test_gpu_arrays import SCHEMES, assert_close, normal, strided

import float_lab as fl
from float_lab import gpu
from float_lab.gpu.matmul.gemm_sizes import INTEGER_RATES, Tiles, candidate_tiles
from float_lab.gpu.matmul.gemv import Strip
from float_lab.gpu.matmul.heuristics import integer_choice

GATES = {"silu": F.silu, "gelu": F.gelu, "relu": F.relu, None: None}


def layer(x, w, bias, norm, gate, residual):
    x, w, bias, norm = (torch.tensor(np.float64(a)) for a in (x, w, bias, norm))
    y = F.linear(F.rms_norm(x, norm.shape, norm, 0.01), w, bias)
    return (GATES[gate](y.chunk(2, -1)[0]) * y.chunk(2, -1)[1] if gate else y).numpy() + residual


CASES = [
    ("q4_0", (1, 1), 70, 1184, "silu", None),
    ("int4_block7", (), 38, 101, "gelu", Strip(1, 4, 8, 4, 2, 2)),
    ("q4_0", (3,), 10, 64, "silu", None),
    ("q4_0", (1,), 4098, 4096 + 32, "silu", Strip(1, 2, 32, 32, 4, 1)),
    ("q4_1", (1,), 33, 96, None, None),
    ("bf16", (1,), 6, 5000, "relu", None),
    ("q4_k", (1,), 20, 512, "silu", None),
    ("nvfp4", (70,), 64, 48, None, None),
]


@pytest.mark.parametrize("fmt, batch, n, k, gate, kernel", some(CASES[:3], 1) + some(CASES[2:], 99)[1:])
@both_devices
def test_neighbours(gpu_mode, fmt, batch, n, k, gate, kernel):
    x, q, bias, norm = normal(*batch, k) * 5, fl.quantize(normal(n, k) / k**0.5, fmt), normal(n), normal(k)
    residual = normal(*batch, n // 2 if gate else n)
    options = dict(norm=strided(norm), eps=0.01, gate=gate, residual=strided(residual), kernel=kernel)
    assert_close(
        gpu.linear(strided(x), q, bias, **options), layer(x, q.dequantize(), bias, norm, gate, residual), atol=2e-5
    )


def test_one_row_takes_one_launch_and_survives_an_overflowing_sum():
    x, q, norm = normal(64), fl.quantize(normal(8, 64) * np.float32(1e-36), "int4"), normal(64) * np.float32(3e37)
    w, on_gpu = gpu.tensor(q), gpu.tensor(norm)
    replay = gpu.record(lambda x, r: gpu.linear(x, w, norm=on_gpu, eps=0.01, gate="silu", residual=r), x, x[:4])
    assert repr(replay) == "<Replay of 1 commands>"
    assert_close(replay(x, x[:4]), layer(x, q.dequantize(), np.zeros(8), norm, "silu", x[:4]), 1e-4, 1e-3)


def test_neighbours_past_the_binding_limit(small_bindings):
    x, q, norm, residual = normal(1, 256), fl.quantize(normal(600, 256) / 16, "q4_0"), normal(256), normal(1, 300)
    found = gpu.linear(x, q, norm=norm, eps=0.01, gate="silu", residual=residual)
    assert_close(found, layer(x, q.dequantize(), np.zeros(600), norm, "silu", residual), atol=2e-5)


def test_a_repeated_call_gets_its_own_operands():
    for i in range(4):  # the first calls pass one tensor three times, and the later ones take their shortcut
        q, (x, norm, residual) = fl.quantize(normal(64, 64) / 8, "q4_0"), normal(3, 64)[[0, i // 2, i // 2 * 2]]
        given = [gpu.tensor(x)] * 3 if i < 2 else map(gpu.tensor, (x, norm, residual))
        options = dict(zip(("x", "norm", "residual"), given, strict=True), w=gpu.tensor(q), eps=0.01)
        assert_close(gpu.linear(**options), layer(x, q.dequantize(), np.zeros(64), norm, None, residual), atol=2e-5)


def test_wrong_neighbours_are_refused():
    x, w = normal(2, 8), normal(3, 8)
    for options in ({"gate": "silu"}, {"gate": "x); //"}, {"norm": x}, {"residual": x}, {"norm": x[0], "eps": -1}):
        with pytest.raises(ValueError, match=next(iter(options))):
            gpu.linear(x, w, **options)
    with pytest.raises(ValueError, match="small integers"):
        gpu.linear(x, w, kernel=Tiles(32, 32, 32, 4, 4, integers=True))


def check_packed(x_format, w_format, batch=(37,), n=45, k=96, kernel=None):
    x, w, bias = fl.quantize(normal(*batch, k), x_format), fl.quantize(normal(n, k), w_format), normal(n)
    a, b = np.float64(x.dequantize()), np.float64(w.dequantize())
    error = abs(gpu.linear(x, w, bias, kernel=kernel).numpy() - (a @ b.T + bias))
    assert (error <= 1e-6 * (abs(a) @ abs(b).T + abs(bias))).all()
    return integer_choice(gpu.device(), x.layout, w.layout) is not None


@pytest.mark.parametrize(
    "pair", some([(("q8_0", "q4_0"),), (("int8_row", "mxfp4"),), (("q8_0", "q4_1"),), (("int8_row", "int8_row"),)], 3)
)
@both_devices
def test_packed_activations_are_multiplied_as_integers(gpu_mode, pair):
    assert check_packed(*pair, batch=(2, 19))


@pytest.mark.slow
@pytest.mark.parametrize(
    "fmt", ["fp16", *(f"int{b}{a}" for b in range(2, 9) for a in ("", "_asym")), *SCHEMES, *ODD_SCHEMES], ids=str
)
def test_any_format_on_either_side_keeps_its_meaning(fmt):
    check_packed("q8_0", fmt, k=256)
    check_packed(fmt, "q4_0", k=256)


@pytest.mark.slow
def test_what_integers_cannot_take_is_decoded():
    assert not check_packed("q8_0", "q4_0", k=100) and not check_packed("fp16", "q4_0")


@pytest.mark.slow
@pytest.mark.parametrize("tiles", INTEGER_RATES, ids=str)
@both_devices
def test_every_size_of_integer_tile(gpu_mode, tiles):

    fitted = tiles if tiles.fits else replace(tiles, stages=1)
    if not fitted.fits:
        assert fitted not in candidate_tiles(512, 512, 512, integers=True)
        return
    check_packed("q8_0", "q4_0", (131,), 259, 32 * 7, fitted)
    check_packed("q8_0", "q5_1", (40,), 33, 32 * 5, fitted)
    check_packed("int8_row", "q8_0", (40,), 33, 32 * 21, replace(fitted, splits=3))


def test_packed_activations_past_the_binding_limit(small_bindings):
    assert check_packed("q8_0", "q4_0", (150,), 300, 512)
