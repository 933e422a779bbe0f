"""The ways in which the codec is open: scales from elsewhere, parts from elsewhere, and an element of one's own."""

import json
from dataclasses import dataclass

import h5py
import ml_dtypes
import numpy as np
import pytest
import torch

import float_lab as fl
from float_lab import gpu

SCHEMES = [f.name for f in fl.list_formats() if isinstance(f, fl.Scheme)] + ["uint3:bf16:24:float_zero"]
LAYOUTS = [((6, 100), None), ((70, 5), 0), ((4, 8, 3, 3), None), ((3, 70_000), None), ((0, 32), None), ((), None)]


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def same_bits(a, b):
    return a.layout == b.layout and all(np.array_equal(a.parts[name], b.parts[name]) for name in a.parts)


def shared_parts(q):
    return {name: getattr(q, name) for name in ("scales", "offsets", "tensor_scale", "sub_scales", "sub_offsets")}


@pytest.mark.parametrize("fmt", SCHEMES)
@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
def test_a_tensors_own_parts_give_it_back(fmt, shape, axis):
    q = fl.quantize(x := normal(shape), fmt, axis=axis)
    assert same_bits(fl.quantize(x, fmt, axis=axis, **shared_parts(q)), q)
    assert same_bits(fl.Quantized.from_parts(fmt, shape, q.codes, **shared_parts(q), axis=axis), q)
    assert same_bits(fl.Quantized.from_parts(fmt, shape, q.parts["codes"].tobytes(), **shared_parts(q), axis=axis), q)


def test_given_scales_agree_with_torch():
    x, scales = normal((40, 300)), np.linspace(0.02, 0.05, 40, dtype=np.float32)
    theirs = torch.from_numpy(x / scales[:, None]).to(torch.float8_e4m3fn)
    q = fl.quantize(x, "fp8_row", scales=torch.from_numpy(scales))
    assert np.array_equal(q.codes, theirs.view(torch.uint8)) and np.array_equal(q.scales[:, 0], scales)
    assert same_bits(fl.Quantized.from_parts("fp8_row", x.shape, theirs, scales), q)

    zeros = np.arange(40, dtype=np.int32) + 100
    theirs = torch.fake_quantize_per_channel_affine(*map(torch.from_numpy, (x, scales, zeros)), 0, 0, 255)
    q = fl.quantize(x, "int8_asym_row", "nearest_even", scales=scales, offsets=zeros)
    assert np.array_equal(q.dequantize(), theirs)


def test_parts_as_checkpoints_hold_them():
    rng = np.random.default_rng(0)
    blocks, exponents = rng.integers(256, size=(5, 3, 16), dtype=np.uint8), rng.integers(120, 130, (5, 3), np.uint8)
    elements = np.stack([blocks & 15, blocks >> 4], -1).reshape(5, 3, 32).view(ml_dtypes.float4_e2m1fn)
    expected = (elements.astype(np.float32) * 2.0 ** (exponents[..., None] - 127.0)).reshape(5, 96)
    for codes in (blocks, elements.reshape(5, 96), np.asfortranarray(elements.reshape(5, 96).astype(">f8"))):
        for scales in (exponents, exponents.view(ml_dtypes.float8_e8m0fnu)):
            assert np.array_equal(fl.Quantized.from_parts("mxfp4", (5, 96), codes, scales).dequantize(), expected)
    q = fl.Quantized.from_parts("int4:fp16:row:amax", (1, 3), np.int8([[-8, 0, 7]]), [0.5])
    assert q.dequantize().tolist() == [[-4, 0, 3.5]]
    for codes in ([32, 64], [-32, 64]):
        assert fl.Quantized.from_parts("mxint8", 2, np.int8(codes), [64.0]).dequantize().tolist() == codes
    with pytest.raises(ValueError, match="-1 is not a code"):
        fl.Quantized.from_parts("mxfp4", 2, [-1, 2], [1.0])


@pytest.mark.parametrize(
    ("fmt", "codes", "given", "cause"),
    [
        ("int8_row", np.ones((2, 32), np.int8), {}, "add their zero point, which is 128"),
        ("q4_0", -np.ones((2, 32), int), {}, "add their zero point, which is 8"),
        ("q4_0", np.ones((1, 32), np.uint8), {}, "must have the shape"),
        ("q4_0", np.ones((16, 2), np.uint8), {}, "must have the shape"),
        ("e2m1:e4m3:32:amax:global", np.ones((2, 32)), {"tensor_scale": -1.0}, "positive"),
    ],
)
def test_parts_that_would_be_misread_are_refused(fmt, codes, given, cause):
    with pytest.raises(ValueError, match=cause):
        fl.Quantized.from_parts(fmt, (2, 32), codes, [1.0, 1.0], **given)


def test_a_calibrated_tensor_scale():
    q = fl.quantize(x := normal((8, 64)), "nvfp4", tensor_scale=2.0**-8)
    assert q.tensor_scale == 2.0**-8 and np.abs(q.dequantize() - x).max() < 0.7
    with pytest.raises(fl.QuantizeError, match="given scale"):
        fl.quantize(x, "nvfp4", tensor_scale=1e-5)


@pytest.mark.parametrize(
    ("fmt", "given", "cause"),
    [
        ("mxfp4", dict(scales=np.ones((2, 3))), r"shape \(3, 2\)"),
        ("mxfp4", dict(scales=-np.ones((3, 2))), "no value of e8m0"),
        ("q4_0", dict(scales=np.full((3, 2), 1e6)), "no value of fp16"),
        ("q4_0", dict(scales=np.full((3, 2), np.nan)), "no value of fp16"),
        ("q4_0", dict(scales=np.full((3, 2), 1e-3)), "given scale"),
        ("q4_0", dict(scales=np.zeros((3, 2))), "given scale"),
        ("q4_0", dict(scales=np.full((3, 2), 1e3)), "would become zero.*given"),
        ("q4_0", dict(offsets=np.ones((3, 2))), "has no offsets"),
        ("int4_asym", dict(scales=np.ones((3, 2))), "also needs offsets="),
        ("int4_asym", dict(scales=np.ones((3, 2)), offsets=np.full((3, 2), 16)), "no value of uint4"),
        ("int4_asym", dict(scales=np.ones((3, 2)), offsets=np.full((3, 2), 16, np.uint8)), "not a code of uint4"),
        ("mxfp4", dict(scales=np.full((3, 2), 255, np.uint8)), "no value of e8m0"),
        ("nvfp4", dict(tensor_scale=0), "positive"),
        ("bf16", dict(scales=1), "has no scales"),
    ],
)
def test_scales_that_cannot_be_right_are_refused(fmt, given, cause):
    with pytest.raises(ValueError, match=cause):
        fl.quantize(normal((3, 64)), fmt, **given)


def test_a_byte_that_is_no_code_is_refused():
    with pytest.raises(ValueError, match="200 is not a code"):
        fl.Quantized.from_parts("int4_row", (1, 3), np.uint8([[1, 200, 3]]), [1.0])


def test_scales_may_be_bytes():
    q = fl.quantize(x := normal((3, 64)), "mxfp4")
    assert same_bits(fl.quantize(x, "mxfp4", scales=q.parts["scales"].tobytes()), q)


def test_given_scales_never_hide_a_nan():
    with pytest.raises(fl.QuantizeError, match="nan"):
        fl.quantize(np.full(32, np.nan), "mxfp4", scales=1, saturate=True)


def test_a_rule_is_no_part_of_the_storage(tmp_path):
    x = normal((4, 64))
    floor, ceil = fl.quantize(x, "mxfp4"), fl.quantize(x, "mxfp4_ceil")
    assert floor.format == ceil.format and not same_bits(floor, ceil)
    assert all(same_bits(gpu.quantize(x, q.format).quantized(), q) for q in (floor, ceil))
    assert fl.compare(x, ["mxfp4", "mxfp4_ceil"])["mxfp4_ceil"].format.rule == "ceil"
    fl.save(tmp_path / "x.h5", {"floor": floor, "ceil": ceil})
    with h5py.File(tmp_path / "x.h5") as file:
        assert len({json.loads(group.attrs["float_lab"])["format"] for group in file.values()}) == 1
    loaded = fl.load(tmp_path / "x.h5")["ceil"]
    assert same_bits(loaded, ceil) and loaded.format.rule == "ceil"


@dataclass(frozen=True)
class Cubes(fl.Element):
    """Unevenly spaced values, in no order and without a zero."""

    bits: int

    spec = property(lambda self: f"cubes{self.bits}")

    def value_of(self, code):
        return ((5 * code % 2**self.bits) - 2 ** (self.bits - 1) + 0.75) ** 3

    @classmethod
    def from_spec(cls, spec):
        return cls(int(spec[5:])) if spec.startswith("cubes") else None


@pytest.mark.parametrize("bits", [1, 3, 4, 8])
def test_an_element_that_is_only_a_table_works_everywhere(tmp_path, bits):
    scheme, w, x = fl.Scheme(Cubes(bits), "fp32", 32), normal((48, 96)), normal((40, 96), 1)
    table, blocks = scheme.element.values, w.reshape(-1, 32)
    scales = np.abs(blocks).max(axis=1, keepdims=True) / table.max()
    codes = np.abs((blocks / scales)[..., None].astype(np.float64) - table).argmin(axis=-1)
    expected, q = (table[codes] * scales).reshape(w.shape), fl.quantize(w, scheme)
    assert np.array_equal(q.codes.ravel(), codes.ravel()) and np.array_equal(q.dequantize(), expected)

    fl.save(tmp_path / "w.h5", {"w": q})
    assert same_bits(fl.load(tmp_path / "w.h5")["w"], q) and "cubes" in scheme._repr_html_()
    packed = gpu.quantize(w, scheme)
    assert same_bits(packed.quantized(), q) and np.array_equal(gpu.dequantize(packed).numpy(), expected)
    for rows in (1, 40):
        assert np.allclose(gpu.linear(x[:rows], packed).numpy(), x[:rows] @ expected.T, atol=1e-4)
    with pytest.raises(ValueError, match="only to nearest"):
        fl.quantize(w, scheme, "up")


def test_two_tables_of_one_name_are_not_confused():
    for values in ([-1, 0, 0.5, 1], [-1, -0.25, 0.75, 1]):

        class Table(fl.Element):
            bits, spec, value_of = 2, "table", staticmethod(values.__getitem__)

        assert fl.quantize(values, fl.Scheme(Table())).dequantize().tolist() == values


def test_an_element_that_no_reader_would_know_is_not_saved(tmp_path):
    class Nameless(fl.Element):
        bits, spec, value_of = 2, "nameless", staticmethod(lambda code: code - 1)

    with pytest.raises(ValueError, match="nameless"):
        fl.save(tmp_path / "w.h5", {"w": fl.quantize(normal(32), fl.Scheme(Nameless()))})
    assert not [*tmp_path.iterdir()]
