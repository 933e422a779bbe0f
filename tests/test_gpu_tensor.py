"""Views, transfers and element-wise ops against NumPy, on seeded random shapes and strides."""

import operator
import pickle

import ml_dtypes
import numpy as np
import pytest
from gpu_formats import both_devices, some

import float_lab as fl
from float_lab import gpu
from float_lab.gpu.runtime import transfer
from float_lab.gpu.tensors.tensor import still_packed


def random_view(rng, shape):
    """An array and a tensor of `shape` with the same values, cut from a larger, permuted one."""
    order = rng.permutation(len(shape)) if rng.random() < 0.5 else np.arange(len(shape))
    steps = rng.choice([1, 1, 1, 2, -1, -3], len(shape))
    margins = rng.choice([0, 0, 1, 4], len(shape))
    whole = [n * abs(step) + margin for n, step, margin in zip(shape, steps, margins, strict=True)]
    base = rng.normal(size=[whole[axis] for axis in order]).astype(np.float32)
    trim = tuple(slice(margin, None) for margin in margins)
    stride = tuple(slice(None, None, step) for step in steps)
    return tuple(x.transpose(np.argsort(order))[trim][stride] for x in (base, gpu.tensor(base)))


def random_shape(rng, most=4):
    return tuple(int(n) for n in rng.choice([1, 2, 3, 4, 8, 9], rng.integers(0, most + 1)))


def assert_same(tensor, array):
    np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


def test_random_views_match_numpy(gpu_mode):
    rng = np.random.default_rng(0)
    for _ in range(60):
        array, tensor = random_view(rng, random_shape(rng, 5))
        assert_same(tensor, array)
        assert tensor.is_contiguous == np.asarray(array).flags.c_contiguous


@both_devices
def test_random_broadcast_arithmetic_matches_numpy(gpu_mode):
    rng = np.random.default_rng(1)
    for _ in range(12):
        shape = random_shape(rng)
        a, x = random_view(rng, shape)
        b, y = random_view(rng, [n if rng.random() < 0.6 else 1 for n in shape[rng.integers(len(shape) + 1) :]])
        assert_same(x + y, a + b)
        assert_same(y - x, b - a)
        assert_same(b * x, b * a)


@pytest.mark.parametrize("shape", [(100_003,), (301, 207), (3, 40_000), (20, 30, 44)])
def test_tensors_past_the_binding_limit(small_bindings, shape):
    a = np.random.default_rng(2).normal(size=shape).astype(np.float32)
    x = gpu.tensor(a)
    assert not x.fits
    assert_same(x.T.copy(), a.T)
    assert_same(x[..., ::-1] - x, a[..., ::-1] - a)
    assert_same(x[1:] * x[0], a[1:] * a[0])


def test_random_reshapes_match_numpy_and_copy_only_when_it_does():
    rng = np.random.default_rng(3)
    for _ in range(80):
        array, tensor = random_view(rng, random_shape(rng))
        shape, left = [], array.size
        for length in rng.choice([1, 2, 3, 4], 3):
            if left % length == 0:
                shape.insert(rng.integers(len(shape) + 1), int(length))
                left //= length
        shape.insert(rng.integers(len(shape) + 1), -1)
        result, array = tensor.reshape(shape), np.asarray(array)
        assert_same(result, array.reshape(shape))
        assert (result.buffer is tensor.buffer) == np.shares_memory(array, array.reshape(shape))


@pytest.mark.parametrize(
    "index",
    [1, -1, np.int64(0), np.s_[..., 2], np.s_[None, :, None], np.s_[1, 2, 3], np.s_[:, 5:], np.s_[::-1, 9:0:-2]],
)
def test_indexing(index):
    array = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    assert_same(gpu.tensor(array)[index], array[index])


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda t: t[2], IndexError, "out of bounds"),
        (lambda t: t[0, 0, 0], IndexError, "too many"),
        (lambda t: t[[0, 1]], TypeError, "integers, slices"),
        (lambda t: t[True], TypeError, "bool"),
        (lambda t: t[::0], ValueError, "zero"),
        (lambda t: t.reshape(4, -1), ValueError, "cannot reshape"),
        (lambda t: t.reshape(-1, -1), ValueError, "cannot reshape"),
        (lambda t: t.permute(0), ValueError, "2 axes"),
        (lambda t: t.permute(1, 1), ValueError, "repeated"),
        (lambda t: t.broadcast_to((4, 3)), ValueError, "cannot broadcast"),
        (lambda t: t + t.T, ValueError, r"\(2, 3\) and \(3, 2\)"),
        (lambda t: t * 1j, TypeError, "complex"),
        (lambda t: t + "1", TypeError, "text"),
        (lambda t: t - None, TypeError, "real numbers.*NoneType"),
        (bool, ValueError, "ambiguous"),
        (lambda t: np.add(t, 1, out=t), TypeError, "immutable"),
        (lambda t: gpu.Tensor(t.buffer, (30, 30)), ValueError, "outside a 24-byte buffer"),
        (lambda t: gpu.Tensor.empty((-2, -2)), ValueError, "negative"),
    ],
)
def test_misuse_names_the_cause(use, error, message):
    with pytest.raises(error, match=message):
        use(gpu.tensor(np.ones((2, 3))))


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "f8", "f2", ">i8", "u1", "?", ml_dtypes.bfloat16])
@pytest.mark.parametrize("side", [5, 210])
def test_uploads_take_any_dtype_and_order(dtype, side):
    array = np.random.default_rng(4).integers(0, 200, (side, 3, side)).astype(dtype)
    for view in (
        array,
        np.asfortranarray(array),
        array.transpose(1, 2, 0)[::-1, 1::2],
        np.broadcast_to(array[0], array.shape),
    ):
        assert_same(tensor := gpu.tensor(view), view if view.dtype == bool else view.astype(np.float32))
        assert tensor.is_contiguous


def test_transfers_in_many_rounds_keep_every_bit(monkeypatch):
    monkeypatch.setattr(transfer, "ROUND", 1 << 17)
    monkeypatch.setattr(transfer, "SPAN", 1 << 14)
    data = np.random.default_rng(5).integers(0, 256, 1_000_003, np.uint8)
    buffer = transfer.upload(data)
    assert np.array_equal(transfer.download(buffer), data)
    assert np.array_equal(transfer.download(buffer, 300_001, start=4), data[4:300_005])
    starts = []
    transfer.upload_with(data.size, lambda view, start: starts.append(start), unit=19)
    assert len(starts) > 8 and all(start % 19 == 0 for start in starts)
    bits = data[:1_000_000].view(np.uint32).reshape(500, 500)
    assert np.array_equal(gpu.tensor(bits.view(np.float32)).T.numpy().view(np.uint32), bits.T)


def test_an_upload_does_not_see_later_changes_to_the_array():
    for size in 10, 100_000:
        array = np.ones(size, np.float32)
        tensor = gpu.tensor(array)
        array[:] = 2
        assert tensor.numpy().max() == 1


def test_operators_with_numbers_arrays_and_lists():
    a = np.float32([[1, 2], [4, 8]])
    x = gpu.tensor(a)
    assert_same(1 - x * np.float64(0.5), 1 - a / 2)
    assert_same(a[0] + -x, a[0] - a)
    assert_same([8, 16] / x, np.float32([8, 16]) / a)
    assert_same(x * -np.inf, a * -np.inf)
    assert float(x[1, 1]) == 8 and not gpu.tensor(0) and [row.shape for row in x] == [(2,), (2,)]
    assert_same(pickle.loads(pickle.dumps(x.T)), a.T)
    assert_same(a[0] @ x, a[0] @ a)
    assert np.sum(x) == 15 and (x != 2).sum() == 3 and (x == x.T).sum() == 2 and x != "x"
    same = a
    a += x
    assert a is same and a[1, 1] == 16
    row = x[1]
    row += 1
    assert row[1].item() == 9 and x[1, 1].item() == 8


@pytest.mark.parametrize("name", ["tf32", "mxfp4", "nvfp4"])
def test_a_packed_tensor_works_as_its_values(name):
    q = fl.quantize(np.random.default_rng(6).normal(size=(6, 64)), name)
    packed, values = gpu.tensor(q), q.dequantize()
    assert packed.nbytes == q.nbytes and packed.format == q.format and name in repr(packed)
    assert_same(packed.T[1:], values.T[1:])
    assert_same(packed.reshape(-1) * 2, 2 * values.ravel())
    assert packed.T.T.layout == q.layout and name in repr(packed.T)
    for back in packed.quantized(), pickle.loads(pickle.dumps(packed)).quantized():
        assert all(np.array_equal(back.parts[part], q.parts[part]) for part in q.parts)


def test_reprs():
    t = gpu.tensor([[1, 2.5], [3, 4]])
    assert repr(t) == "Tensor([[1. , 2.5],\n        [3. , 4. ]], shape=(2, 2))"
    assert "strides=(1, 2)" in repr(t.T) and "channel=G" in repr(t.unpack(1)) and "2.5" in t._repr_html_()
    assert repr(t[0, 1]) == "Tensor(2.5, shape=())" and repr(t[:0]) == "Tensor([], shape=(0, 2))"
    assert repr(t[0, 0].broadcast_to(10**12)).startswith("Tensor([1., 1., 1., ..., 1., 1., 1.]")
    t.free()
    assert "freed" in repr(t) and "freed" in t._repr_html_()


@pytest.mark.parametrize("compare", [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge])
def test_comparisons_are_numpys_for_any_kind_of_operand(compare):
    x, row = np.float32([[1, 2, 0.1], [3, np.nan, 1]]), np.float32([1, 2, 1])
    t, q = gpu.tensor(x), fl.quantize(row, "bf16")
    for other, values in [(0.1, 0.1), (np.float32(2), 2), ((1, 2, 1), row), (row, row), (q, row), (gpu.tensor(q), row)]:
        np.testing.assert_array_equal(compare(t, other), compare(x, values), strict=True)
        np.testing.assert_array_equal(compare(other, t), compare(values, x), strict=True)


def test_abs_int_and_batched_transpose():
    x = np.arange(-12.5, 11, dtype=np.float32).reshape(2, 3, 4)
    t = gpu.tensor(x)
    np.testing.assert_array_equal(abs(t.mT).numpy(), abs(x.swapaxes(1, 2)))
    assert int(t[0, 0, 0]) == -12
    with pytest.raises(ValueError, match="no matrix"):
        _ = t[0, 0].mT


def test_a_tensors_shape_cannot_be_set():
    t = gpu.tensor(np.ones((2, 3)))
    with pytest.raises(AttributeError):
        t.shape = (3, 2)


@pytest.mark.parametrize(("name", "axis"), [("tf32", None), ("mxfp4", None), ("int4", 0), ("fp8_tensor", None)])
@pytest.mark.parametrize("shape", [(5, 40), (40, 5)])
def test_a_transposed_weight_can_be_read_packed(name, axis, shape):
    q = fl.quantize(np.random.default_rng(0).normal(size=shape), name, axis=axis)
    w = gpu.tensor(q)
    flipped, x = still_packed(w.T), np.arange(shape[0], dtype=np.float32)
    assert flipped.parts == w.parts
    read = gpu.kernel("return w(i, j);", "i, j")(shape[::-1], w=w.T)
    np.testing.assert_allclose(read, q.dequantize().T, rtol=1e-6)
    np.testing.assert_allclose(gpu.linear(x, flipped), x @ q.dequantize(), atol=1e-3)


@pytest.mark.parametrize(("file_name", "name"), [("m.h5", "mxfp4"), ("m.h5", "tf32"), ("m.safetensors", "bf16")])
def test_an_array_of_an_open_file_goes_up_packed(tmp_path, file_name, name):
    q = fl.quantize(np.random.default_rng(0).normal(size=(4, 64)), name)
    fl.save(tmp_path / file_name, {"w": q})
    with fl.open(tmp_path / file_name) as file:
        for t in gpu.tensor(file["w"]), gpu.load(file["w"]):
            assert t.format == q.format and np.array_equal(t, q.dequantize())
        assert np.array_equal(gpu.sscal(2, file["w"]), 2 * q.dequantize())
        with pytest.raises(TypeError, match="one tensor"):
            gpu.load(file["w"], "w")


@pytest.mark.parametrize(
    "name", some(["bf16_block16", "fp24_row", "bf16:e8m0:32:floor", "fp24:e4m3fn:16:amax:global"], 3)
)
def test_schemes_with_wide_elements_have_usable_scales(name):
    rng = np.random.default_rng(0)
    q, x = fl.quantize(rng.normal(0, 0.5, (8, 128)), name), rng.normal(size=(40, 128)).astype(np.float32)
    w = q.dequantize()
    for rows in x[:1], x:
        np.testing.assert_allclose(gpu.linear(rows, q), rows @ w.T, atol=1e-4)
    np.testing.assert_allclose(gpu.kernel("return w(i, j);", "i, j")(q.shape, w=q), w, rtol=1e-6)


def test_a_packed_matrix_is_not_expanded_on_the_right_of_a_product():
    rng = np.random.default_rng(0)
    q, x = fl.quantize(rng.normal(size=(512, 512)), "int4"), rng.normal(size=(2, 512))
    w, t = gpu.tensor(q), gpu.tensor(x)
    gpu.empty_cache()
    for product, weight in (t @ w, q.dequantize()), (x @ w, q.dequantize()), (t @ w.T, q.dequantize().T):
        np.testing.assert_allclose(product, x @ weight, atol=1e-3)
    assert gpu.memory().cached < 512 * 512
    with pytest.raises(ValueError, match=r"cannot multiply shapes \(2, 5\) and \(512, 512\)"):
        t[:, :5] @ w


def test_a_float64_past_float32_is_an_error(tmp_path):
    fl.save(tmp_path / "x.h5", {"x": np.r_[np.ones(100_000), -1e39]})
    for attempt in (lambda: gpu.tensor([1e39]), lambda: gpu.load(tmp_path / "x.h5"), lambda: gpu.tensor([1]) * 1e39):
        with pytest.raises(ValueError, match=r"1e\+39 overflows float32"):
            attempt()
    assert gpu.tensor([np.inf, 3.4e38]).numpy().tolist() == [np.inf, np.float32(3.4e38)]


@pytest.mark.parametrize("name, axis", some([("q4_0", None), ("nvfp4", None), ("int4_asym", 0), ("e5m2", None)], 2))
@both_devices
def test_a_packed_weight_is_never_expanded_unasked(gpu_mode, monkeypatch, name, axis):
    rng = np.random.default_rng(0)
    q, x = fl.quantize(rng.normal(size=(512, 256)), name, axis=axis), rng.normal(size=(3, 512))
    w, values, sizes = gpu.tensor(q), q.dequantize(), []
    take = gpu.device().pool.take
    monkeypatch.setattr(gpu.device().pool, "take", lambda nbytes: sizes.append(nbytes) or take(nbytes))
    assert (w.offset, w.is_contiguous, w.T.strides, w.channel) == (0, axis is None, w.strides[::-1], None) and not sizes
    cases = [
        (gpu.sgemm(x, w, np.ones(256), 2, 3), 2 * x @ values + 3),
        (gpu.sgemm(w.T, x.T), values.T @ x.T),
        (w @ x[0, :256], values @ x[0, :256]),
        (w[8:16], values[8:16]),
        (w.T[5:9], values.T[5:9]),
        (w[::-64, 3::2], values[::-64, 3::2]),
    ]
    if axis is None:
        cases.append((gpu.linear(x[:, :256], w[128:]), x[:, :256] @ values[128:].T))
    assert max(sizes) <= values.nbytes / 4
    for found, expected in cases:
        assert np.allclose(found.numpy(), expected, atol=1e-3)
