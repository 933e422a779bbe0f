"""The array API on the GPU against NumPy: functions, comparisons, reductions, look-ups and joins."""

import itertools
import operator

import numpy as np
import pytest
from gpu_formats import ODD_SCHEMES, both_devices, some

import float_lab as fl
from float_lab import gpu

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
rng = np.random.default_rng(0)
SPECIAL = np.float32(
    [0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, 2, -2, 3, -3, 1e-30, 100, -100, 3e38, np.inf, -np.inf, np.nan]
)


def each(shapes, every):
    return some([(shape,) for shape in shapes], every)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def strided(x):
    """`x` on the GPU as a view with its axes in a random order in memory, some of them reversed or spaced out."""
    order, steps = rng.permutation(x.ndim), rng.choice([1, 1, -1, 2], x.ndim)
    memory = np.full([x.shape[a] * abs(steps[a]) + 1 for a in order], np.nan, np.float32)
    index = tuple(slice(1, None, step) if step > 0 else slice(None, 0, -1) for step in map(int, steps))
    memory.transpose(np.argsort(order))[index] = x
    return gpu.tensor(memory).permute(np.argsort(order))[index]


def assert_close(found, expected, rtol=2e-6, atol=1e-37):
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(found.numpy(), np.float32(expected), rtol, atol)


def assert_equal(found, expected):
    assert isinstance(found, gpu.Tensor)
    np.testing.assert_array_equal(found.numpy(), expected, strict=True)


UNARY = (
    "abs negative square reciprocal sign floor ceil trunc round sqrt exp expm1 log log1p log2 log10 sin cos tan tanh"
)


# Each way to walk memory compiles to other instructions.
@pytest.mark.parametrize("step", some([1, -1], 2))
@pytest.mark.parametrize("name", UNARY.split())
def test_functions_of_one_operand(name, step):
    x = np.concatenate(
        [SPECIAL, normal(2000), normal(2000) * np.float32(10) ** rng.uniform(-15, 15, 2000).astype("f4")]
    )
    x = np.concatenate([x, 1 + normal(500) / 1000])
    rtol, atol = {"exp": 2e-5, "expm1": 2e-5, "tan": 1e-3}.get(name, 2e-6), 1e-8 if name in ("sin", "cos") else 1e-37
    assert_close(getattr(gpu, name)(gpu.tensor(x)[::step]), getattr(np, name)(np.float64(x[::step])), rtol, atol)


def test_powers():
    x, y = SPECIAL[:, None], SPECIAL
    assert_close(gpu.pow(x, y), np.float64(x) ** np.float64(y), 2e-5)
    assert_close(gpu.pow(*np.broadcast_arrays(x, y)), np.float64(x) ** np.float64(y), 2e-5)
    x, y = abs(normal(500)), normal(500) * 3
    assert_close(gpu.tensor(x) ** y, np.float64(x) ** y, 1e-5)
    assert_close(2 ** gpu.tensor(y), 2 ** np.float64(y), 1e-5)
    assert_equal(gpu.tensor([3, -3, 7]) ** 3, np.float32([27, -27, 343]))
    assert_close(gpu.tensor(SPECIAL) ** 0.5, SPECIAL**0.5)
    assert_equal(gpu.log2(2.0 ** np.arange(-126, 127)), np.arange(-126, 127, dtype=np.float32))


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_comparisons_are_exact_and_stay_on_the_gpu(name):
    compare, y = getattr(operator, name), np.concatenate([SPECIAL, np.float32([1e-45, -1e-45, 2e-45])])
    assert_equal(compare(gpu.tensor(y)[:, None], y), compare(y[:, None], y))
    assert_equal(compare(y[:, None], gpu.tensor(y)), compare(y[:, None], y))
    assert_equal(compare(1, gpu.tensor(y)), compare(1, y))


def test_truth_values():
    x, t = SPECIAL, gpu.tensor(SPECIAL)
    for name in ("isnan", "isinf", "isfinite", "logical_not"):
        assert_equal(getattr(gpu, name)(t), getattr(np, name)(x))
    assert_equal(gpu.logical_xor(t[:, None], t), np.logical_xor(x[:, None], x))
    assert_equal(~(t > 0) & (x != 0) | gpu.isnan(t) ^ True, ~(x > 0) & (x != 0) | np.isnan(x) ^ True)
    assert_equal(gpu.where(t[:, None] > 0, t, -1), np.where(x[:, None] > 0, x, -1))
    assert_equal((t > 0)[::-2].copy().reshape(2, -1).T.reshape(-1), (x > 0)[::-2].reshape(2, -1).T.reshape(-1))
    assert_equal(gpu.record(lambda t: t > 0, 0 * x)(x), x > 0)
    assert x[t > 2].tolist() == x[x > 2].tolist() and "bool" in repr(t > 0) and (t > 0).sum().dtype == np.float32
    with pytest.raises(TypeError, match="truth values"):
        t & t


def test_fetched_values_are_those_of_their_own_moment():
    x, waits = normal(3, 5), []
    for i in range(6):  # each buffer goes back to the pool, and is written again before its download is awaited
        waits.append((gpu.tensor(x) + i).T.fetch())
    gpu.tensor(x).fetch()  # one that nobody waits for
    assert all(np.array_equal(wait(), x.T + i) for i, wait in [*enumerate(waits)][::-1] * 2)
    assert gpu.argmax(x).fetch()() == x.argmax() and gpu.tensor(x)[:0].fetch()().shape == (0, 5)
    with pytest.raises(RuntimeError, match="cannot read values"):
        gpu.record(lambda t: t.fetch(), x)


def test_numpy_functions_still_give_arrays():
    x = normal(3, 4)
    for name in ("sum", "mean", "max", "min", "argmax", "var", "std", "prod", "any", "all"):
        found = getattr(np, name)(gpu.tensor(x), axis=1, keepdims=True)
        assert isinstance(found, np.ndarray) and np.array_equal(found, getattr(np, name)(x, axis=1, keepdims=True))
    assert np.var(gpu.tensor(x), ddof=1, dtype=np.float64) == np.var(x, ddof=1, dtype=np.float64)


def check_reductions(x, t, axis, names=("sum", "var", "max", "argmin")):
    for name in names:
        if "arg" not in name or not isinstance(axis, tuple):
            found = getattr(t, name)(axis, keepdims=name == "max")
            if name in ("sum", "mean", "var", "std", "prod"):
                assert_close(found, getattr(np.float64(x), name)(axis), 1e-5, 2e-5 * (x.size / found.size) ** 0.5)
            else:
                assert_equal(found, getattr(x, name)(axis, keepdims=name == "max"))


@pytest.mark.parametrize("name", ["sum", "mean", "prod", "var", "std", "max", "min", "argmax", "argmin", "any", "all"])
def test_each_reduction_with_ties_and_special_values(name):
    x = np.round(normal(12, 9) * 2)
    x[0], x[1, 3], x[2, [2, 5]], x[3, 1], x[4, [0, 8]] = -np.inf, np.inf, np.nan, -np.inf, (np.inf, -np.inf)
    x[5], x[6] = 0, 2
    check_reductions(x, gpu.tensor(x), 1, [name])


@pytest.mark.parametrize(
    "shape",
    each([(3, 37, 5), (70_001,), (300, 259), (), (1, 1, 1), (2, 3, 4, 5), (5000, 3), (3, 5000), (33, 2, 1025)], 9),
)
@both_devices
def test_reductions_over_any_axes_of_any_view(gpu_mode, shape):
    x, ndim = np.round(normal(*shape) * 20) / 16, len(shape)
    for i, axis in enumerate([None, *range(-ndim, 0), *itertools.combinations(range(ndim), 2), ()]):
        check_reductions(x, strided(x) if shape else gpu.tensor(x), axis, ["sum", "argmin", "var", "max"][i % 2 :: 2])


@pytest.mark.parametrize("axis", some([None, 0, 1], 3))
@pytest.mark.slow
def test_reductions_past_the_binding_limit(small_bindings, axis):
    x = np.round(normal(3, 20_001) * 100)
    check_reductions(x, gpu.tensor(x), axis, ["var", "argmax"])
    check_reductions(x.T, gpu.tensor(x)[::-1, ::-1].copy()[::-1, ::-1].T, axis, ["argmax"])


@pytest.mark.slow
def test_long_reductions_stay_accurate_and_indices_exact():
    tenth = gpu.tensor(0.1).broadcast_to(1 << 24)
    assert float(tenth.sum()) == pytest.approx(np.float32(0.1) * 2**24, rel=1e-5)
    with pytest.raises(ValueError, match="16,777,216"):
        gpu.tensor(0).broadcast_to((1 << 24) + 1).argmax()
    far = 1e4 + normal(100_000)
    assert float(gpu.var(far, correction=1)) == pytest.approx(np.float64(far).var(ddof=1), rel=1e-3)


@pytest.mark.slow
def test_the_last_exact_index():
    x = np.zeros(1 << 24, np.float32)
    x[-1] = 1
    assert int(gpu.argmax(x)) == 2**24 - 1


@pytest.mark.parametrize("shape", each([(3, 19, 2), (1,), (0, 4), (2, 50_001), (64, 65)], 5), ids=str)
@both_devices
def test_running_sums_and_sorting(gpu_mode, shape):
    x = np.round(normal(*shape) * 3)
    odd = np.where(rng.random(shape) < 0.3, rng.choice(SPECIAL, shape), x)
    for axis in range(x.ndim):
        assert_equal(gpu.cumsum(strided(x), axis), x.cumsum(axis))
        assert_equal(gpu.argsort(strided(odd), axis), odd.argsort(axis, stable=True))
        assert_equal(gpu.sort(odd, axis, descending=True), np.flip(np.sort(odd, axis), axis))
    values, indices = gpu.record(lambda t: gpu.topk(t, 1), 0 * x)(x)
    assert_equal(values, x.max(-1, keepdims=True))
    assert_equal(indices, x.argmax(-1, keepdims=True))
    with pytest.raises(ValueError, match="k must be"):
        gpu.topk(x, shape[-1] + 1)


@pytest.mark.parametrize("length", [31, 32, 33, 257, 2048, 4999])
def test_the_largest_few_are_the_start_of_a_stable_sort(length):
    x = np.round(normal(3, length) * 5)
    for k in 0, 1, 7, min(50, length), length // 2, length:
        values, indices = gpu.topk(strided(x.T), k, 0)
        assert_equal(indices.T, (-x).argsort(stable=True)[:, :k])
        assert_equal(values.T, -np.sort(-x)[:, :k])


@pytest.mark.parametrize("length", some([5000, 17, 256, 257, 271, 50_257], 6))
def test_a_running_sum_never_dips_and_stays_level_across_a_zero(length):
    x = np.float32(rng.random((2, length)) ** 9 * (rng.random((2, length)) < 0.1))
    found = gpu.cumsum(x, 1).numpy()
    steps = np.diff(found, prepend=0)
    assert steps.min() == 0 and not steps[x == 0].any()
    np.testing.assert_allclose(found, np.float64(x).cumsum(1), rtol=2e-6, atol=1e-30)


def test_indices_stay_whole_numbers_when_they_are_picked_or_sorted():
    values, indices = gpu.topk([1, 5, 3], k=2)
    assert_equal(gpu.take_along_axis(indices, values.argmin(keepdims=True)), np.array([2]))
    assert_equal(gpu.sort(gpu.argsort([3, 1, 2])), np.arange(3))
    with pytest.raises(IndexError, match="out of range"):
        gpu.take(indices, gpu.tensor([0, 2])).numpy()


def test_a_running_sum_is_spoilt_only_from_a_special_value_on():
    x = np.ones((2, 300), np.float32)
    x[:, 100] = np.nan, np.inf
    assert_equal(gpu.cumsum(x, 1), x.cumsum(1))


@pytest.mark.slow
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_running_sums_past_the_binding_limit(small_bindings, axis):
    x = np.round(normal(3, 17_000) * 3)
    assert_equal(gpu.cumsum(x, axis), x.cumsum(axis))


def test_reductions_of_nothing():
    t = gpu.tensor(np.zeros((0, 3)))
    assert t.sum(0).numpy().tolist() == [0] * 3 and t.max(1).shape == (0,) and np.isnan(float(t.mean()))
    assert t.all() and not t.any() and np.isnan(float(gpu.var([1], correction=1)))
    assert np.isnan(gpu.std([1], ddof=1).item()) and gpu.tensor([1, 3]).var(ddof=1).item() == 2
    with pytest.raises(ValueError, match="no values"):
        t.max(0)
    with pytest.raises(np.exceptions.AxisError):
        t.sum(2)


@both_devices
@pytest.mark.slow
def test_take_from_views(gpu_mode):
    x, indices = normal(7, 5, 6), np.array([[4, -5, 0], [-1, 2, 2]])
    for axis in range(3):
        assert_equal(gpu.take(strided(x), indices, axis=axis), x.take(indices, axis))
    assert_equal(gpu.take(x, strided(np.float32(indices)), axis=1), x.take(indices, 1))
    assert_equal(gpu.take(x, 3, axis=0), x[3])
    assert_equal(gpu.take(x, [], axis=0), x[:0])
    best = gpu.argmax(x, axis=1, keepdims=True)
    assert_equal(gpu.take_along_axis(x, best, axis=1), x.max(1, keepdims=True))


def test_a_bad_index_never_gives_a_number():
    x = np.float32([1, 2, 3])
    found = gpu.take(x, gpu.tensor([2, 3, -3, -4, 0.5, np.nan, np.inf, 2.0**32, -1e30])).numpy()
    np.testing.assert_array_equal(found, [3, np.nan, 1, *[np.nan] * 6])
    for indices, error in (([3], IndexError), ([1.0], TypeError), ([True], TypeError), (gpu.tensor(x) > 1, TypeError)):
        with pytest.raises(error):
            gpu.take(x, indices)
    long = gpu.tensor(5).broadcast_to(1 << 24)
    assert float(gpu.take(long, (1 << 24) - 1)) == 5
    with pytest.raises(ValueError, match="cannot hold every index"):
        gpu.take(long, gpu.tensor([0]))


SCHEMES = [f for f in fl.list_formats() if isinstance(f, fl.Scheme)]


@pytest.mark.parametrize("fmt", some(["q4_0", "bf16", "tf32", *SCHEMES, *ODD_SCHEMES], 100), ids=str)
def test_take_decodes_only_its_rows_to_the_same_bits(monkeypatch, fmt):
    q, sizes = fl.quantize(normal(300, 256), fmt), []
    w, values, take = gpu.tensor(q), q.dequantize(), gpu.device().pool.take
    monkeypatch.setattr(gpu.device().pool, "take", lambda nbytes: sizes.append(nbytes) or take(nbytes))
    assert_equal(gpu.take(w, [299, 0, 131], axis=0), values[[299, 0, 131]])
    assert_equal(gpu.take(w.T, [255, 33], axis=0), values.T[[255, 33]])
    assert max(sizes) <= 4 * 3 * 300


@pytest.mark.parametrize("fmt, axis", some([("q4_0", None), (None, None), ("nvfp4", 0), ("int4_block7", None)], 4))
def test_take_past_the_binding_limit(small_bindings, fmt, axis):
    x = normal(1500, 101)
    table = x if fmt is None else fl.quantize(x, fmt, axis=axis)
    values, rows = x if fmt is None else table.dequantize(), rng.integers(-1500, 1500, 200)
    assert_equal(gpu.take(table, gpu.tensor(rows), axis=0), values[rows])
    assert_equal(gpu.take(table, [100, 3], axis=1), values[:, [100, 3]])


@both_devices
@pytest.mark.slow
def test_joining(gpu_mode):
    a, b = normal(3, 5, 2), normal(3, 1, 2)
    assert_equal(gpu.concat([strided(a), b, a[:, :0], a], axis=-2), np.concatenate([a, b, a], 1))
    assert_equal(gpu.concatenate([strided(a), b], axis=None), np.concatenate([a, b], None))
    assert_equal(gpu.stack([a > 0, a < 1], axis=1), np.stack([a > 0, a < 1], 1))
    with pytest.raises(ValueError, match="must agree"):
        gpu.concatenate([a, b])


@pytest.mark.parametrize("fmt", some(["q4_0", "nvfp4", "bf16", *SCHEMES, *ODD_SCHEMES], 100), ids=str)
@pytest.mark.parametrize("shapes", [[(8, 256), (4, 256), (3, 256)], [(3, 33), (2, 33)], [(40,), (64,)], [(64,), (64,)]])
def test_packed_tensors_join_to_their_values(fmt, shapes):
    pieces = [fl.quantize(normal(*shape) * (i + 1), fmt) for i, shape in enumerate(shapes)]
    joined = gpu.concatenate(pieces)
    assert_equal(joined, np.concatenate([q.dequantize() for q in pieces]))
    assert isinstance(joined, gpu.PackedTensor) or fmt not in ("q4_0", "bf16") or len(shapes) < 3


@pytest.mark.parametrize("fmt", some(["q4_0", "nvfp4", "mxfp4", "int8_row", "bf16"], 5))
def test_an_expert_of_a_stack_and_its_rows_stay_packed(fmt):
    q, x = fl.quantize(normal(4, 24, 64), fmt), normal(2, 64)
    expert = gpu.tensor(q)[2]
    assert isinstance(expert, gpu.PackedTensor) and isinstance(expert[8:], gpu.PackedTensor)
    assert_close(gpu.linear(x, expert[8:]), x @ q.dequantize()[2, 8:].T, atol=1e-4)
