"""Views, transfers and element-wise ops against NumPy, on seeded random shapes and strides."""

import numpy as np
import pytest

from float_lab import gpu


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
