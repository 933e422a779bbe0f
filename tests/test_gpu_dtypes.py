"""Truth values and whole numbers keep their meaning through ops and replays, and misuse names the remedy."""

import operator

import numpy as np
import pytest
from test_gpu_arrays import assert_close, assert_equal, normal

from float_lab import gpu

SEEN = np.tri(6, dtype=bool) & ~np.tri(6, k=-3, dtype=bool)  # each token sees itself and the two before it
PLACES = np.arange(6)

# Each gives row `at` of SEEN, from a tensor that holds that one number.
MASKS = {
    "comparisons": lambda at: (at >= PLACES) & (at - 3 < PLACES),
    "a product": lambda at: (at >= PLACES) * (at - 3 < PLACES),
    "a sum": lambda at: ~((at < PLACES) + (at - 3 >= PLACES)),
    "a look-up": lambda at: gpu.take(SEEN, at, axis=0),
    "floats": lambda at: gpu.where(gpu.take(SEEN, at, axis=0), 0, -np.inf),
}


@pytest.mark.parametrize("way", ["inside", "also returned", "from another replay", "in a nested replay"])
@pytest.mark.parametrize("make", MASKS.values(), ids=MASKS)
def test_a_mask_that_a_replay_computes_masks_a_cache(make, way):
    (q, k, v), cache = normal(3, 6, 8), gpu.KVCache()
    weights = np.exp(q @ k.T / 8**0.5) * SEEN
    make = gpu.record(make, [0]) if way == "from another replay" else make

    def step(at, *new):
        out = gpu.attention(*new, mask := make(at), cache=cache)
        return (out, mask) if way == "also returned" else (out,)

    examples = [0], q[:1], k[:1], v[:1]
    replay = gpu.record(step, *examples)
    replay = gpu.record(replay, *examples) if way == "in a nested replay" else replay
    found = [replay([i], q[i, None], k[i, None], v[i, None])[0] for i in range(6)]
    assert_close(gpu.concatenate(found), weights / weights.sum(1, keepdims=True) @ v, atol=2e-6)


def test_a_mask_of_whole_numbers_is_refused_however_it_arrives():
    (q, k, v), ones, cache = normal(3, 6, 8), SEEN.astype(int), gpu.KVCache()
    t = gpu.tensor(ones)

    def attend(mask):
        return gpu.attention(q, k, v, mask, cache=cache)

    replay = gpu.record(attend, np.float32(ones))
    for mask in (ones, t, t.T.copy(), t * t[0], t * SEEN, gpu.stack([t[0], *ones[1:]]), gpu.take(t, t[0], axis=0)):
        for call in (attend, replay, lambda mask: gpu.record(attend, mask)):
            with pytest.raises(TypeError, match="mask != 0"):
                call(mask)
    assert len(cache) == 0 and t.numpy().dtype == np.float32
    assert_close(attend((1 - t) * -1e9), gpu.attention(q, k, v, t != 0).numpy(), atol=1e-6)


def test_truth_values_stay_truth_values_where_numpy_keeps_them():
    a, b = np.array([[False], [True]]), np.array([False, True])
    for name in ("add", "multiply", "maximum", "minimum"):
        for other in (b, b.tolist(), True, np.False_):
            assert_equal(getattr(gpu, name)(a, other), getattr(np, name)(a, other))
    for combine in (operator.add, operator.mul):
        assert_equal(combine(a, gpu.tensor(b)), combine(a, b))
        assert_equal(combine(gpu.tensor(a), 2), np.float32(combine(a, 2)))
    assert_equal(gpu.take([True, False], gpu.tensor([0, 1, 2])), np.array([True, False, False]))
    assert_equal(gpu.upscale(b, 4), b.repeat(2))
    assert_equal(gpu.full(2, True), np.full(2, True))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda t: t[[0, 1]], "gpu.take"),
        (lambda t: t[t > 0], "gpu.where"),
        (lambda t: operator.setitem(t, 0, 1), "immutable"),
        (lambda t: gpu.max(t, 0.0), "gpu.maximum"),
        (lambda t: t.min(t), "gpu.minimum"),
        (lambda t: t.var(ddof=1, correction=1), "not both"),
        (lambda t: gpu.concatenate(t, t), "one list"),
        (lambda t: gpu.stack(t, t), "one list"),
        (lambda t: (t @ t.T, gpu.matmul(t, t.T)), "a @ b"),
        (lambda t: gpu.record(t + 1, t), "the function itself"),
        (lambda t: gpu.record(lambda a, b: a + b, (t, t)), r"an example of each .* got 1"),
        (lambda t: gpu.record(lambda a, cache: a, t, gpu.KVCache()), "input 2 .* KVCache.* close over"),
        (lambda t: gpu.record(lambda a: a, t)(None), "input 1 .* NoneType"),
    ],
)
def test_misuse_names_the_remedy(use, message):
    with pytest.raises(TypeError, match=message):
        use(gpu.tensor(np.ones((2, 3))))


def test_numpy_in_a_recorded_function_names_the_remedy():
    with pytest.raises(RuntimeError, match=r"np\.exp.*gpu\.exp"):
        gpu.record(np.exp, [1.0])


def test_other_libraries_can_copy_a_tensor():
    import torch

    x = normal(2, 3)
    assert torch.equal(torch.tensor(gpu.tensor(x).T), torch.tensor(x).T)
    assert torch.as_tensor(gpu.tensor(x) > 0).dtype == torch.bool
    assert np.array_equal(np.from_dlpack(gpu.tensor(x)), x)
    with pytest.raises(BufferError, match="without a copy"):
        np.from_dlpack(gpu.tensor(x), copy=False)
