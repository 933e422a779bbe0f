"""BLAS level 1, pooling and channels."""

import gc

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from test_gpu_tensor import assert_same, random_view

import float_lab as fl
from float_lab import gpu

C = np.arange(100, 1300, 100, dtype=np.float32).reshape(3, 4)
R = np.float32([[1006, 2004, 3002, 4000], [5046, 6036, 7026, 8016], [9086, 10068, 11050, 12032]])


def pooled(x, size, stride, axes):
    index = [slice(None)] * x.ndim
    for axis, step in zip(axes, stride, strict=True):
        index[axis] = slice(None, None, step)
    return sliding_window_view(x, size, axes)[tuple(index)].max(tuple(range(-len(axes), 0)))


@pytest.mark.parametrize("shape", [(7,), (9, 12)])
def test_blas_matches_numpy(gpu_mode, shape):
    rng = np.random.default_rng(0)
    (a, x), (b, y) = random_view(rng, shape), random_view(rng, shape[-1:])
    assert_same(gpu.sscal(-3, x), -3 * a)
    assert_same(gpu.sscal(2, x, 0.5), 2 * a + 0.5)
    assert_same(gpu.saxpy(0.25, x, y), 0.25 * a + b)
    assert_same(gpu.clamp(x, -0.5, y), np.clip(a, -0.5, b))
    np.testing.assert_allclose(gpu.standardize(x, y, 0.3), (a - b) / np.float32(0.3), rtol=4e-7)


def test_clamp_leaves_an_open_side_and_nan_alone(gpu_mode):
    a = np.float32([-3e38, -1, np.nan, 7, np.inf, -np.inf])
    assert_same(gpu.clamp(a, high=5), np.minimum(a, 5))
    assert_same(gpu.clamp(a, low=0), np.maximum(a, 0))
    assert_same(gpu.clamp(a), a)


@pytest.mark.parametrize(("size", "stride"), [(1, 3), (2, 2), (3, 1), (3, 2), (8, 8), (9, 2), (11, 11), (33, 4)])
def test_max_pool_of_very_negative_values(gpu_mode, size, stride):
    x = np.random.default_rng(1).normal(-1e9, 1e7, (2, 37, 44, 4)).astype(np.float32)
    x[1, 4, 4, 1] = np.nan
    assert_same(gpu.max_pool(x, size, stride), pooled(x, (size, size), (stride, stride), (1, 2)))


def test_max_pool_on_other_axes_and_views():
    a, x = random_view(np.random.default_rng(2), (3, 9, 14))
    assert_same(gpu.max_pool(x, (2, 3), (1, 2), axes=(-1, -2)), pooled(a, (2, 3), (1, 2), (2, 1)))
    assert_same(gpu.max_pool(x[0], 3), pooled(a[0], (3, 3), (3, 3), (0, 1)))


def test_max_pool_past_the_loop_cap_and_the_binding_limit(small_bindings):
    x = np.arange(70_001, dtype=np.float32)
    assert gpu.max_pool(x, x.size).numpy().tolist() == [70_000]
    image = np.random.default_rng(3).normal(size=(90, 80, 4)).astype(np.float32)
    assert_same(gpu.max_pool(image, 3, 2), pooled(image, (3, 3), (2, 2), (0, 1)))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: gpu.max_pool(C, 4), "does not fit"),
        (lambda: gpu.max_pool(C, 0), "size must be"),
        (lambda: gpu.max_pool(C, 2, (1, 1, 1)), "stride must be"),
        (lambda: gpu.max_pool(1.0, 1), "at least one axis"),
        (lambda: gpu.clamp(C, 1, 0), "low <= high"),
        (lambda: gpu.standardize(C, 0, 0), "deviation of 0"),
        (lambda: gpu.mixin(), "none was given"),
        (lambda: gpu.mixin(C, C.T), r"r has \(3, 4\), g has \(4, 3\)"),
        (lambda: gpu.tensor(C).unpack(4), "a channel is"),
        (lambda: gpu.tensor(C).unpack("x"), "a channel is"),
        (lambda: gpu.tensor(C)[:, 1].rgba(), "not in a channel"),
    ],
)
def test_bad_arguments(use, message):
    with pytest.raises(ValueError, match=message):
        use()


def test_remixing_invalidates_nothing(gpu_mode):
    c, r = gpu.tensor(C), gpu.tensor(R)
    row = c[1]
    first = gpu.mixin(None, c, None, r)
    assert first[0, 0].numpy().tolist() == [0, 100, 0, 1006]
    second = gpu.mixin(r, 5 * r, None, c)
    assert second[0, 0].numpy().tolist() == [1006, 5030, 0, 100]
    assert (r.channel, c.channel) == (0, 3) and r.buffer is c.buffer is second.buffer
    assert_same(c, C)
    assert_same(r, R)
    assert_same(row, C[1])
    assert_same(first, np.stack([0 * C, C, 0 * C, R], -1))


def test_mixin_releases_the_buffers_of_its_inputs():
    gc.collect()
    before = gpu.memory().in_use
    tensors = [gpu.tensor(np.full(1 << 16, i)) for i in range(4)]
    gpu.mixin(*tensors)
    assert gpu.memory().in_use - before < 1.01 * 4 * tensors[0].nbytes
    assert [float(t[-1]) for t in tensors] == [0, 1, 2, 3]


@pytest.mark.parametrize("channel", [0, 1, "B", "a"])
def test_unpack_and_pack(channel):
    t = gpu.tensor(C).T.unpack(channel)
    texels = np.zeros((4, 3, 4), np.float32)
    texels[..., {"B": 2, "a": 3}.get(channel, channel)] = C.T
    assert_same(t.rgba(), texels)
    assert_same(t[::-1, 1].rgba(), texels[::-1, 1])
    assert t.rgba().channel is None and t.pack().channel is None and t.pack().is_contiguous
    assert_same(t.pack(), C.T)


def test_channels_of_odd_tensors(small_bindings):
    assert gpu.tensor(5).unpack(2).rgba().numpy().tolist() == [0, 0, 5, 0]
    assert gpu.mixin(np.zeros((0, 3))).shape == (0, 3, 4)
    long, packed = np.arange(20_001, dtype=np.float32), gpu.tensor(fl.quantize(C, "fp16"))
    assert_same(gpu.mixin(long, None, long[::-1])[:, 2], long[::-1])
    assert_same(gpu.mixin(packed, packed.T.T)[..., 1], C)
    assert packed.nbytes == 2 * C.size


OPS = {
    "arithmetic": lambda x: x * x - x[0],
    "sgemm": lambda x: gpu.sgemm(x, x.T, x[:, :3]),
    "linear": lambda x: x @ gpu.tensor(fl.quantize(R, "bf16")).T,
    "quantize": lambda x: gpu.quantize(x, "mxfp8"),
    "max_pool": lambda x: gpu.max_pool(x, 2),
    "upscale": lambda x: gpu.upscale(x, (5, 7), "bilinear"),
    "kernel": lambda x: gpu.kernel("return x(j, i);", "i, j")((4, 3), x=x),
}


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_every_op_takes_a_channel(op):
    assert_same(op(gpu.tensor(C / 100).unpack(1)), op(gpu.tensor(C / 100)).numpy())
