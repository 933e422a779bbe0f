"""`gpu.linear` against float64 products of the CPU's decoded weights."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from itertools import product

import ml_dtypes
import numpy as np
import pytest
from gpu_formats import both_devices, some

import float_lab as fl
from float_lab import gpu
from float_lab.formats.integer import Integer
from float_lab.gpu.matmul import heuristics as choice
from float_lab.gpu.matmul.gemm_sizes import Tiles, candidate_tiles
from float_lab.gpu.matmul.gemv import Strip
from float_lab.gpu.matmul.gemv_transposed import Band
from float_lab.gpu.matmul.heuristics import default_choice
from float_lab.gpu.matmul.linear import packed_weight
from float_lab.schemes.scheme import Scheme

MADE_UP = [
    fl.Format(4, 6),
    fl.Format(2, 2),
    fl.Format(6, 2, bias=40, specials="fn"),
    Scheme(Integer(3, signed=True), "bf16", 24),
]
SMALL_TILES = Tiles(16, 16, 8, 4, 4, unrolled=False)
EVERYDAY = [
    "fp16",
    "bf16",
    "tf32",
    "fp24",
    "e4m3fn",
    "e5m2fnuz",
    "fp8_row",
    "mxfp6_e2m3",
    "mxfp4",
    "nvfp4",
    "q4_1",
    *MADE_UP,
]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def check(q, m, kernel=None, with_bias=True):
    n, k = q.shape
    x, bias = normal(m, k, seed=1), normal(n) if with_bias else None
    assert_product(gpu.linear(x, q, bias, kernel=kernel), x, q.dequantize(), bias)


def assert_product(y, x, w, bias=None):
    exact = np.float64(x) @ np.float64(w).T + (0 if bias is None else np.float64(bias))
    assert y.shape == exact.shape
    np.testing.assert_allclose(y.numpy(), exact, rtol=0, atol=1e-5 * np.abs(exact).max())


def weight(n, k, fmt, axis=None):
    values = normal(n, k)
    signed = getattr(fl.get_format(fmt), "signed", True)
    return fl.quantize(values if signed else np.abs(values), fmt, saturate=True, axis=axis)


@pytest.mark.parametrize("fmt", some(EVERYDAY, 2), ids=str)
def test_formats(fmt):
    check(weight(37, 192, fmt), 1)
    check(weight(37, 203, fmt), 2)


@pytest.mark.slow
@pytest.mark.parametrize("fmt", fl.list_formats(), ids=str)
def test_every_named_format_in_every_family(fmt):
    for m, k in [(1, 1024), (1, 1001), (6, 1024)]:
        check(weight(75, k, fmt), m)
    x, q = normal(2, 75), weight(75, 256, fmt)
    assert_product(gpu.linear(x, gpu.tensor(q).T), x, q.dequantize().T)
    check(weight(75, 256, fmt), 130, candidate_tiles(130, 75, 256)[0])


@pytest.mark.parametrize("m, n, axis", [(1, 70, 1), (3, 70, 1), (17, 70, 1), (150, 2001, 1), (1, 70, 0)])
def test_the_families_that_a_real_gpu_runs(m, n, axis, gpu_mode):
    q, real = weight(n, 576, "int4_asym", axis), copy.copy(gpu.device())
    real.is_software = False
    kernel = default_choice(real, q.layout, m)
    assert isinstance(kernel, Tiles if m == 150 else Strip if axis else Band)
    check(q, m, replace(kernel, unrolled=False) if m == 150 and gpu.device().is_software else kernel)


TALL = [(7001, 2304, "q2_k"), (10_001, 2048, "q4_0"), (4100, 2048, "q6_k"), (10_001, 2049, "int4_row")]
TALL += [(33_000, 768, "q4_k"), (10_001, 1024, "iq4_xs"), (300, 8192, "q3_k"), (10_001, 2080, "q5_1")]


@pytest.mark.parametrize("n, k, fmt", some(TALL, 4))
def test_the_sizes_that_a_real_gpu_takes_for_one_row(n, k, fmt, gpu_mode):
    q, real = weight(n, k, fmt), copy.copy(gpu.device())
    real.is_software = False
    check(q, 1, default_choice(real, q.layout, 1))


@pytest.mark.parametrize(
    "n, k, fmt, axis",
    some(
        [
            (70, 45, "int4", 0),  # blocks down the columns
            (40, 9, "mxfp4", None),  # blocks over several rows
            (9, 70, "int8_block7", None),
            (33, 65, "fp8_tensor", None),
            (33, 65, "fp8_row", 0),
            (1, 100, "int4", None),
            (50, 1, "int4", -1),
        ],
        3,
    ),
)
def test_layouts(n, k, fmt, axis):
    check(weight(n, k, fmt, axis), 2)
    check(weight(n, k, fmt, axis), 40, SMALL_TILES)


@pytest.mark.parametrize(
    "sizes",
    some([Strip(1, 1, 4, 1, 1, 1), Strip(1, 2, 16, 32, 1, 4), Strip(8, 2, 4, 2, 8, 16), Strip(2, 1, 32, 1, 64, 2)], 2),
)
@both_devices
def test_any_gemv_sizes(sizes, gpu_mode):
    check(weight(67, 1056, "nvfp4"), 11, sizes)


@pytest.mark.parametrize("fmt, k", some([("e4m3fn", 64), ("e5m2fnuz", 61), ("fp16", 61)], 2))
def test_a_nan_stays_in_its_row_and_column(fmt, k):
    x, w = normal(2, k), normal(5, k)
    x[1, 0] = w[3, 0] = np.nan
    y = gpu.linear(x, fl.Quantized.from_codes(fl.encode(w, fmt), fmt)).numpy()
    assert np.isnan(y).tolist() == [[False, False, False, True, False], [True] * 5]


def test_an_infinite_activation_gives_an_infinity():
    x = np.ones((1, 45), np.float32)
    x[0, -1] = np.inf
    assert gpu.linear(x, fl.quantize(np.ones((2, 45)), "int4")).numpy().tolist() == [[np.inf, np.inf]]


@pytest.mark.parametrize("fmt", ["mxfp4", "nvfp4", "int4", "bf16", "mxfp8", "int8_block7"])
@pytest.mark.parametrize("x_size, w_size", [(1e-6, 1e37), (1e30, 1e-30), (1e-34, 1), (1e37, 1e-3)])
def test_extreme_magnitudes(fmt, x_size, w_size):
    x, q = normal(1, 192) * np.float32(x_size), fl.quantize(normal(37, 192) * np.float32(w_size), fmt)
    assert_product(gpu.linear(x, q), x, q.dequantize())


@pytest.mark.parametrize(
    "fmt, k", some([("nvfp4", 448), ("int2_asym_block16", 448), ("int8_row", 451), ("e4m3fn", 448)], 2)
)
@both_devices
def test_sums_that_overflow_only_before_they_are_scaled(fmt, k, gpu_mode):
    x, bias = normal(2, k) * np.float32([[1], [5e37]]), normal(21)
    q = fl.quantize(normal(21, k) * 0.01, fmt)
    y = gpu.linear(x, q, bias, kernel=Strip(1, 2, 32, 4, 2, 1))
    for row in range(2):
        assert_product(y[row], x[row], q.dequantize(), bias)


@pytest.mark.parametrize("block, run", some([(1, 4), (7, 8), (7, 4), (20, 16), (33, 32), (100, 32), (500, 8)], 2))
@pytest.mark.parametrize("m", some([1, 3], 2))
def test_odd_block_sizes(block, run, m):
    check(weight(9, 231, Scheme("e4m3fn", block_size=block), axis=-1), m, Strip(min(m, 2), 2, run, 4, 2, 1))


@pytest.mark.parametrize(
    "n, k, fmt, m, sizes",
    some(
        [
            (128, 300, "int4_asym", 1, Band(1, 32, 4, 8, 4, 1)),
            (131, 77, "nvfp4", 3, Band(2, 16, 2, 4, 2, 4)),
            (50, 3, "int8_block7", 5, Band(4, 8, 8, 16, 1, 2)),
            (64, 1000, "fp8_row", 2, Band(2, 4, 1, 256, 2, 8)),
        ],
        2,
    ),
)
@both_devices
def test_any_transposed_gemv_sizes(n, k, fmt, m, sizes, gpu_mode):
    check(weight(n, k, fmt, axis=0), m, sizes)


@pytest.mark.parametrize(
    "f", [fl.Format(2, 1), fl.Format(1, 2, specials="fnuz"), fl.Format(0, 3, specials="none")], ids=str
)
def test_every_four_bit_code_in_every_place(f):
    codes = np.repeat(np.arange(16, dtype=np.uint8)[:, None], 8, axis=1)
    y = gpu.linear(np.eye(8) + 1, fl.Quantized.from_codes(codes, f)).numpy()
    np.testing.assert_array_equal(y, 9 * fl.decode(codes, f).T)


SEVERAL_BLOCKS = [
    *["q2_k", "nvfp4", "int2_asym_block16", "q3_k", "int4_asym_block4_fp16", "q4_k", "q5_k", "q6_k", "iq4_xs", "q4_1"],
    Scheme(Integer(3), rule="zero_point", block_size=4),  # zero points that fill a word and a half
    Scheme(Integer(8), "bf16", 8, rule="minimum"),
    Scheme("e2m1", "bf16", 4, sub_scale=Integer(5, signed=True), super_block=16),  # several groups in a run
]


# Rows of 2,048 have scales that begin a word, and those of 768 mostly do not.
@pytest.mark.parametrize("fmt, k, run", some([*product(SEVERAL_BLOCKS, (2048, 768), (64, 32))], 7), ids=str)
def test_runs_that_cover_several_blocks(fmt, k, run):
    q, sizes = weight(21, k, fmt), Strip(1, 2, run, 4, 2, 1)
    check(q, 1, sizes)
    x = normal(1, k) * np.float32(2e37)  # its sums overflow before they are scaled
    q = fl.quantize(normal(21, k) / 256, fmt)
    assert_product(gpu.linear(x, q, kernel=sizes), x, q.dequantize())


def test_views_and_batches():
    q, x, bias = weight(20, 64, "int4"), normal(4, 3, 130), normal(41)
    w, on_gpu, bias_on_gpu = gpu.tensor(q), gpu.tensor(x), gpu.tensor(bias)
    for index, part in [(np.s_[0, 0, 1:65], np.s_[1:21]), (np.s_[::-2, 1, 2::2], np.s_[40:0:-2])]:
        assert_product(gpu.linear(on_gpu[index], w, bias_on_gpu[part]), x[index], q.dequantize(), bias[part])
    assert_product(gpu.linear(on_gpu[..., :64].permute(1, 0, 2), w), x[..., :64].swapaxes(0, 1), q.dequantize())


def test_plain_weights():
    x, w = normal(2, 24), normal(10, 24)
    for given in (w, w.tolist(), np.asfortranarray(w), w.astype(">f2"), w.astype(ml_dtypes.bfloat16)):
        assert_product(gpu.linear(x, given), x, np.float64(given))
    assert_product(gpu.linear(x, gpu.tensor(w.T).T), x, w)
    assert_product(gpu.linear(x, gpu.tensor(w)[3:7]), x, w[3:7])


@pytest.mark.parametrize("m, kernel", [(1, None), (40, SMALL_TILES)])
def test_the_weight_is_never_expanded(m, kernel, monkeypatch):
    w, x = gpu.tensor(weight(256, 2048, "int4")), gpu.tensor(normal(m, 2048))
    sizes, allocate = [], gpu.device().allocate
    monkeypatch.setattr(gpu.device(), "allocate", lambda nbytes: sizes.append(nbytes) or allocate(nbytes))
    gpu.linear(x, w, kernel=kernel)
    assert 0 < sum(sizes) < 4 * w.size


@pytest.mark.parametrize("fmt", ["int4", "bf16"])
def test_transposed_and_lazy_weights_stay_packed(fmt, tmp_path):
    q, x = weight(40, 64, fmt), normal(2, 64)
    fl.save(tmp_path / "m.h5", {"w": q})
    transposed = gpu.tensor(q).T
    assert packed_weight(transposed).nbytes == q.nbytes
    assert_product(gpu.linear(x[:, :40], transposed), x[:, :40], q.dequantize().T)
    with fl.open(tmp_path / "m.h5") as file:
        assert packed_weight(file["w"]).nbytes == q.nbytes
        assert_product(gpu.linear(x, file["w"]), x, q.dequantize())


def test_empty():
    assert gpu.linear(np.ones((2, 0, 32)), weight(5, 32, "int4")).numpy().shape == (2, 0, 5)
    assert gpu.linear(np.ones((2, 32)), weight(0, 32, "int4")).numpy().shape == (2, 0)
    assert gpu.linear(np.ones((2, 0)), weight(3, 0, "int4")).numpy().tolist() == [[0, 0, 0]] * 2
    assert gpu.linear(np.ones(0), weight(3, 0, "bf16"), [1, 2, 3]).numpy().tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "n, k, fmt, axis", some([(700, 416, "int4_asym", None), (300, 333, "tf32", None), (333, 500, "nvfp4", 0)], 2)
)
def test_operands_past_the_binding_limit(n, k, fmt, axis, small_bindings):
    check(weight(n, k, fmt, axis), 70, Strip(2, 2, 8, 2, 8, 2) if axis is None else Band(4, 8, 4, 4, 2, 2))
    check(weight(n, k, fmt, axis), 70, SMALL_TILES)


def test_a_row_past_the_binding_limit_is_refused(small_bindings):
    with pytest.raises(ValueError, match=r"each side of a weight must be under .* \(2, 20000\)"):
        check(weight(2, 20_000, "int4"), 1)


def test_long_rows_outlast_the_loop_cap():
    k = 5_000_000
    w = fl.Quantized.from_codes(np.full((1, k), fl.encode(1.0, "fp32")), "fp32")
    assert gpu.linear(np.ones(k, np.float32), w).numpy().tolist() == [k]


def test_replay_and_the_operator():
    q, first, second = weight(20, 64, "int4"), normal(1, 64), normal(1, 64, seed=1)
    w = gpu.tensor(q)
    assert_product(gpu.tensor(first) @ w.T, first, q.dequantize())
    assert_product(gpu.record(lambda x: gpu.linear(x, w), gpu.tensor(first))(second), second, q.dequantize())


def test_threads():
    q = weight(40, 96, "int4")
    w, xs = gpu.tensor(q), [normal(1, 96, seed=seed) for seed in range(32)]
    with ThreadPoolExecutor(8) as pool:
        for x, y in zip(xs, pool.map(lambda x: gpu.linear(x, w), xs), strict=True):
            assert_product(y, x, q.dequantize())


def test_refusals():
    w = gpu.tensor(weight(5, 32, "int4"))
    with pytest.raises(ValueError, match=r"x must have shape \(\.\.\., 32\).*not \(2, 5\).*transposing"):
        gpu.linear(np.ones((2, 5)), w)
    with pytest.raises(ValueError, match=r"x must have shape \(\.\.\., 32\).*not \(\)"):
        gpu.linear(1.0, w)
    with pytest.raises(ValueError, match=r"bias must have shape \(5,\).*not \(4,\)"):
        gpu.linear(np.ones(32), w, np.ones(4))
    with pytest.raises(ValueError, match=r"must be a matrix .* not \(2, 5, 32\)"):
        gpu.linear(np.ones(32), np.ones((2, 5, 32)))
    with pytest.raises(ValueError, match="float32"):
        gpu.linear(np.ones(32), weight(5, 32, fl.Format(10, 5)))
    with pytest.raises(ValueError, match="power of two"):
        Strip(3, 1, 8, 1, 1, 1)
    with pytest.raises(ValueError, match="cannot multiply"):
        gpu.linear(np.ones(32), w, kernel=Strip(16, 1, 32, 32, 1, 8))
    with pytest.raises(ValueError, match="stored transposed"):
        gpu.linear(np.ones(32), w, kernel=Band(1, 8, 4, 4, 1, 1))
    with pytest.raises(TypeError, match="kernel must be"):
        gpu.linear(np.ones(32), w, kernel="fast")
    w.free()
    with pytest.raises(ValueError, match="freed"):
        gpu.linear(np.ones(32), w)


@pytest.fixture
def untuned():
    yield
    choice.tuned.clear()


def test_tuning_is_used_and_kept(tmp_path, monkeypatch, untuned):
    q, path = weight(64, 64, "int8"), tmp_path / "my gpu.json"
    slow, fast = Strip(1, 1, 4, 1, 1, 1), Strip(1, 2, 8, 2, 4, 1)
    monkeypatch.setattr("float_lab.gpu.matmul.tuning.candidates", lambda layout, m: [slow, fast])
    times = gpu.tune(q, rows=3, file=path)[3]
    assert set(times) == {slow, fast} and 0 < min(times.values()) == next(iter(times.values()))
    assert choice.choose(q.layout, 4) == next(iter(times))
    assert choice.choose(q.layout, 5) not in times
    check(q, 3)

    choice.tuned.clear()
    monkeypatch.delattr("float_lab.gpu.matmul.tuning.sweep")
    assert gpu.tune(q, rows=[3], file=path) == {3: times}
    assert choice.choose(q.layout, 3) == next(iter(times))


def test_a_saved_strip_that_cannot_take_the_weight_is_measured_again(tmp_path, monkeypatch, untuned):
    q, path, sizes = weight(64, 64, "int8", axis=0), tmp_path / "old.json", Band(1, 8, 4, 4, 1, 1)
    old = [["Strip", asdict(Strip(1, 2, 4, 1, 8, 1)), 1e-9]]
    path.write_text(json.dumps({"float_lab_tuning": {choice.tuning_key(gpu.device(), q.layout, 1): old}}))
    monkeypatch.setattr("float_lab.gpu.matmul.tuning.candidates", lambda layout, m: [sizes])
    times = gpu.tune(q, 1, path)
    assert list(times[1]) == [sizes] and gpu.tune(q, 1, path) == times
    check(q, 1)


@pytest.mark.parametrize("text", ["notes", "{}", "[1]", '{"float_lab_tuning": {"a": [["Strip", {"rows": 1}, 1]]}}'])
def test_tuning_leaves_other_files_alone(tmp_path, text):
    (path := tmp_path / "other.json").write_text(text)
    with pytest.raises(ValueError, match=r"other\.json is not a file that gpu\.tune wrote"):
        gpu.tune(weight(64, 64, "int8"), 1, path)
    assert path.read_text() == text


@pytest.mark.slow
@pytest.mark.parametrize("m, axis", [(1, 1), (2, 1), (8, 1), (40, 1), (1, 0), (8, 0)])
def test_every_candidate(m, axis, gpu_mode):
    q = weight(130, 2080, "q4_0", axis)
    for kernel in choice.candidates(q.layout, m):
        check(q, m, kernel)


@pytest.mark.parametrize("rows", [1, 40])
def test_a_code_book_of_256_entries(rows):
    rng = np.random.default_rng(0)
    scheme = fl.Scheme(fl.Codebook(np.sort(rng.normal(size=256))), block_size=64)
    w, x = fl.quantize(rng.normal(size=(70, 256)), scheme), rng.standard_normal((rows, 256), np.float32)
    assert np.array_equal(gpu.dequantize(gpu.tensor(w)).numpy(), w.dequantize())
    assert np.allclose(gpu.linear(x, w).numpy(), x @ w.dequantize().T, atol=1e-4)
