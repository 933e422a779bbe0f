"""`gpu.sgemm`, `@` and the gemm kernel on packed weights, against NumPy in float64."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from gpu_formats import both_devices, some

import float_lab as fl
from float_lab import gpu
from float_lab.gpu.matmul.gemm_dispatch import multiply_into
from float_lab.gpu.matmul.gemm_sizes import RATES, Tiles, candidate_tiles


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_product(got, a, b, c=0.0, alpha=1.0, beta=1.0):
    """Each value is within a few float32 roundings of the terms' total size, which tf32 would miss by far."""
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    want = alpha * (a @ b) + beta * np.asarray(c, np.float64)
    size = abs(alpha) * (abs(a) @ abs(b)) + abs(beta * np.asarray(c))
    assert got.shape == want.shape
    np.testing.assert_array_less(abs(got.numpy() - want), 1e-6 * size + 1e-30)


def among_nans(rng, shape):
    """A random view of `shape`, as a tensor and as an array. Whatever else is in its buffer is NaN."""
    order = rng.permutation(len(shape))
    steps = rng.choice([1, 1, 1, 1, 2, -1], len(shape)).tolist()
    margin = int(rng.choice([0, 1, 4, 4]))
    padded = [n * abs(step) + 2 * margin for n, step in zip(shape, steps, strict=True)]
    padded = [n + -n % max(margin, 1) for n in padded]
    base = np.full([padded[axis] for axis in np.argsort(order)], np.nan, np.float32)
    inner = tuple(slice(margin, margin + n * abs(step)) for n, step in zip(shape, steps, strict=True))
    stepped = (*(slice(None, None, step) for step in steps), ...)
    x = base.transpose(order)[*inner, ...][stepped]
    x[...] = rng.standard_normal(shape)
    return gpu.tensor(base).permute(order)[inner][stepped], x


def test_known_answers():
    a, b, c = np.arange(6).reshape(3, 2), np.arange(7, -1, -1).reshape(2, 4), np.arange(100, 1300, 100).reshape(3, 4)
    assert gpu.sgemm(a, b, c).numpy().tolist() == [[103, 202, 301, 400], [523, 618, 713, 808], [943, 1034, 1125, 1216]]
    scaled = [[1006, 2004, 3002, 4000], [5046, 6036, 7026, 8016], [9086, 10068, 11050, 12032]]
    assert gpu.sgemm(a, b, c, alpha=2, beta=10).numpy().tolist() == scaled
    assert (gpu.tensor([[70000]]) @ [[1]]).numpy().tolist() == [[70000]]
    assert ([[1 + 2**-23]] @ gpu.tensor([[1]])).numpy().tolist() == [[1 + 2**-23]]


@pytest.mark.parametrize(("m", "k", "n"), [(1, 100_000, 1), (12, 140_001, 12), (1, 20_000_000, 1), (1, 70_000, 300)])
def test_long_sums_are_not_cut_short(m, k, n):
    one = gpu.tensor(1.0)
    assert (gpu.sgemm(one.broadcast_to((m, k)), one.broadcast_to((k, n))).numpy() == k).all()


def gemm_linear(x, w, bias=None):
    return gpu.linear(x, w, bias, kernel=candidate_tiles(len(x), *w.shape)[0])


def test_a_long_k_is_split_even_if_the_tiles_say_not_to():
    w = gpu.tensor(fl.quantize(np.ones((4, 300_000)), "bf16"))
    assert (gpu.linear(np.ones((4, 300_000)), w, kernel=Tiles(4, 4, 4, 4, 4)).numpy() == 300_000).all()


@pytest.mark.parametrize("count", [7, pytest.param(40, marks=pytest.mark.slow)])
@both_devices
def test_random_shapes_strides_and_batches(gpu_mode, count):
    rng = np.random.default_rng([len(gpu_mode), count])
    for _ in range(count):
        m, k, n = (int(rng.choice([1, 4, 32, *rng.integers(2, 150, 4)])) for _ in range(3))
        batch = rng.integers(1, 4, rng.choice([0, 0, 1, 2, 3])).tolist()
        shapes = [[rng.choice([1, length, length]) for length in batch] + end for end in ([m, k], [k, n])]
        (a, x), (b, y) = (among_nans(rng, shape[rng.integers(len(batch) + 1) // 2 :]) for shape in shapes)
        c, z = among_nans(rng, [(x @ y).shape, (n,), (m, 1), ()][rng.integers(4)])
        alpha, beta = rng.normal(size=2)
        assert_product(gpu.sgemm(a, b, c, alpha, beta), x, y, z, alpha, beta)


SMALL_TILES = [Tiles(16, 32, 8, 8, 4), Tiles(64, 16, 4, 4, 8, stages=1, unrolled=False, checked=True)]


@pytest.mark.parametrize(
    "tiles",
    # A software adapter takes many seconds to compile the large ones.
    [*SMALL_TILES, *(pytest.param(tiles, marks=pytest.mark.slow) for tiles in RATES)],
    ids=lambda tiles: f"{tiles.rows}x{tiles.columns}x{tiles.depth}",
)
def test_every_tile_shape(tiles):
    tiles = tiles if tiles.fits else replace(tiles, stages=1)
    m, k, n = 9 * tiles.rows + 4, 100, tiles.columns + 8
    x, y, out = normal(m, k), normal(k, n), gpu.Tensor.empty((m, n))
    multiply_into(out, gpu.tensor(x), gpu.tensor(y), None, 1.0, 0.0, replace(tiles, splits=2))
    assert_product(out, x, y)


@pytest.mark.slow
@pytest.mark.parametrize(("m", "k", "n"), [(2048, 1024, 2048), (2047, 1001, 2045), (512, 2048, 4096), (1500, 300, 700)])
def test_sizes_that_get_the_large_tiles(gpu_mode, m, k, n):
    x, y, bias = normal(m, k), normal(n + 1, k)[1:], normal(n)
    assert_product(gpu.sgemm(x, gpu.tensor(y).T, bias), x, y.T, bias)
    assert_product(gpu.tensor(x.T).T @ y.T, x, y.T)
    q = fl.quantize(y, "int4")
    assert_product(gemm_linear(x, gpu.tensor(q), bias), x, q.dequantize().T, bias)


def test_a_large_gpu_gets_tiles_that_fit_it(gpu_mode, monkeypatch):
    monkeypatch.setattr(gpu.device(), "is_software", False)
    assert all(tiles.fits for tiles in candidate_tiles(4096, 4096, 4096))
    assert candidate_tiles(4096, 4096, 4096)[0].splits == 1 < candidate_tiles(64, 64, 65536)[0].splits


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((7,), (7,)),
        ((300,), (300, 50)),
        ((50, 300), (300,)),
        ((2, 3, 5, 7), (7,)),
        ((7,), (2, 7, 5)),
        ((500, 4, 4), (500, 4, 4)),
        ((30, 1, 20), (20, 24)),
        ((30, 1, 20), (30, 20, 24)),
        ((2, 1, 2, 1, 12, 8), (3, 1, 3, 8, 12)),
        ((40, 1), (1, 40)),
        ((0, 5), (5, 3)),
        ((0, 4, 5), (5, 3)),
        ((20, 0), (0, 30)),
        ((0,), (0,)),
    ],
)
def test_shapes_follow_numpy(a, b):
    x, y = normal(*a), normal(*b)
    c = normal(*(x @ y).shape)
    assert_product(gpu.tensor(x) @ y, x, y)
    assert_product(gpu.sgemm(x, y, c, beta=-2), x, y, c, beta=-2)


def test_a_zero_factor_hides_its_operands():
    x, nans = normal(20, 20), np.full((20, 20), np.nan)
    assert_product(gpu.sgemm(x, x, nans, beta=0), x, x)
    np.testing.assert_array_equal(gpu.sgemm(nans, nans, x, alpha=0), x)


def test_infinities_stay_in_their_row_and_column():
    x, y = abs(normal(21, 37)), abs(normal(37, 23))
    x[20, 36] = y[36, 22] = x[3, 0] = np.inf
    np.testing.assert_allclose(gpu.sgemm(x, y), (x[:, :, None] * y).sum(axis=1), rtol=1e-5)


def test_one_tensor_in_every_place_and_packed_operands():
    x, q = normal(32, 32), fl.quantize(normal(32, 64), "nvfp4")
    t = gpu.tensor(x)
    assert_product(gpu.sgemm(t, t.T, t), x, x.T, x)
    assert_product(gpu.sgemm(t, q), x, q.dequantize())


@pytest.mark.parametrize(
    ("a", "b"),
    some(
        [
            ((320, 160), (160, 288)),
            ((3, 40_000), (40_000, 2)),
            ((9, 5, 40, 30), (5, 30, 44)),
            ((20_000, 3), (3, 1)),
            ((1, 3), (3, 20_000)),
        ],
        3,
    ),
)
def test_past_the_binding_and_workgroup_limits(small_bindings, a, b):
    x, y = normal(*a), normal(*b)
    c = normal(*(x @ y).shape)
    assert_product(gpu.sgemm(x, y, c, 0.5, 3), x, y, c, 0.5, 3)
    assert_product(gpu.tensor(x.T).T @ gpu.tensor(y.T).T, x, y)


@both_devices
def test_channels_and_a_wrapped_buffer_with_no_padding(gpu_mode):
    x = normal(12, 13)
    wrapped = gpu.from_buffer(gpu.device().wgpu.create_buffer_with_data(data=x, usage="STORAGE"), x.shape)
    assert_product(wrapped @ gpu.tensor(x).unpack("g").T, x, x.T)


def test_a_split_product_replays_on_new_inputs():
    x, y = normal(3, 20_000), normal(20_000, 4)
    replay = gpu.record(lambda a, b: gpu.sgemm(a, b, alpha=2), np.zeros_like(x), np.zeros_like(y))
    assert_product(replay(x, y), x, y, alpha=2)


def test_threads_get_the_same_bits():
    x, y = gpu.tensor(normal(3, 20_000)), gpu.tensor(normal(20_000, 4))
    want = [gpu.sgemm(x, y, alpha=alpha).numpy() for alpha in range(1, 17)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(lambda i: gpu.sgemm(x, y, alpha=i).numpy(), range(1, 17))), want)


@pytest.mark.parametrize(
    ("a", "b", "c", "message"),
    [
        ((2, 3), (4, 5), (), "3 columns and b has 4 rows"),
        ((2, 2, 3), (5, 3, 4), (), r"batches \(2,\) and \(5,\)"),
        ((), (3, 4), (), "at least one axis"),
        ((2, 3), (3, 4), (2,), "c has shape"),
        ((2, 3), (3, 4), (1, 2, 4), "c has shape"),
    ],
)
def test_mismatched_shapes_are_named(a, b, c, message):
    with pytest.raises(ValueError, match=message):
        gpu.sgemm(np.ones(a), np.ones(b), np.ones(c))


def test_bad_factors_tiles_and_tensors_are_refused():
    t = gpu.tensor(np.ones((4, 4)))
    for alpha in ("2", 1j, np.complex64(1j), [1, 2], None):
        with pytest.raises(TypeError, match="alpha must be a real number"):
            gpu.sgemm(t, t, alpha=alpha)
    with pytest.raises(ValueError, match="too large for float32"):
        gpu.sgemm(t, t, t, beta=1e39)
    with pytest.raises(ValueError, match="powers of two"):
        Tiles(96, 64, 16, 4, 4)
    with pytest.raises(ValueError, match="workgroup memory"):
        gpu.linear(t, fl.quantize(np.ones((4, 4)), "bf16"), kernel=Tiles(128, 128, 1024, 8, 8))
    with pytest.raises(MemoryError, match="buffer limit"):
        t[:1, :1].broadcast_to((1 << 24, 1)) @ t[:1, :1].broadcast_to((1, 1 << 24))
    t.free()
    with pytest.raises(ValueError, match="freed"):
        t @ t


PACKED = [
    ("int4", (72, 128), None),
    ("int4", (35, 77), None),  # rows start in mid-word and end in a short block
    ("int4", (70, 12), None),  # blocks span rows
    ("int4", (70, 40), 0),  # blocks run down the columns
    ("tf32", (33, 50), None),
    (fl.IntBlocks(bits=2, block_size=16, symmetric=False), (40, 100), None),
    ("int8", (1, 64), None),
    ("fp16", (20, 1), None),
    ("fp16", (20, 0), None),
]


@pytest.mark.parametrize(("fmt", "shape", "axis"), some(PACKED, 2), ids=str)
def test_packed_weights(fmt, shape, axis):
    q = fl.quantize(normal(*shape), fmt, axis=axis)
    x, bias = normal(37, shape[1]), normal(shape[0])
    assert_product(gemm_linear(x, gpu.tensor(q), bias), x, q.dequantize().T, bias)


@pytest.mark.parametrize(("shape", "axis"), some([((700, 300), None), ((3, 150_000), None), ((300, 700), 0)], 2))
def test_packed_weights_past_the_binding_limit(small_bindings, shape, axis):
    q = fl.quantize(normal(*shape), "int8", axis=axis)
    x = normal(5, shape[1])
    assert math.prod(shape) > 3 * small_bindings.binding_limit
    assert_product(gemm_linear(x, gpu.tensor(q)), x, q.dequantize().T)
