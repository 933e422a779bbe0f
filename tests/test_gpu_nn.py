"""The ops of a network against torch: norms, activations, rotary embedding, attention and its cache."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gpu_formats import both_devices, some
from test_gpu_arrays import SPECIAL, assert_close, each, normal, rng, strided

from float_lab import gpu
from float_lab.gpu.nn import attention_dispatch
from float_lab.gpu.nn.attention_sizes import choose_sizes


def exact(x):
    return torch.tensor(x, dtype=torch.bool if x.dtype == bool else torch.float64)


def check_row_maps(x, t):
    weight, bias = normal(2, x.shape[-1])
    assert_close(gpu.rms_norm(t, strided(weight), 1e-3), F.rms_norm(exact(x), x.shape[-1:], exact(weight), 1e-3), 1e-5)
    expected = F.layer_norm(exact(x), x.shape[-1:], exact(weight), exact(bias))
    rounded_mean = 2e-7 * (abs(x.mean(-1)) / (x.var(-1) + 1e-5) ** 0.5).max() * abs(weight).max()
    assert_close(gpu.layer_norm(t, weight, bias), expected, 1e-5, 2e-5 + rounded_mean)
    assert_close(gpu.softmax(t), exact(x).softmax(-1), 2e-5)
    assert_close(gpu.log_softmax(t, 0), exact(x).log_softmax(0), 1e-5, 1e-6)


@pytest.mark.parametrize(
    "shape", each([(3, 5, 77), (1,), (700, 3), (2, 4099), (3, 20_000), (2, 50_257), (70_001,), (5000, 9)], 7)
)
@both_devices
def test_softmax_and_norms(gpu_mode, shape):
    x = normal(*shape) * 3 + 10
    check_row_maps(x, strided(x))


@pytest.mark.slow
def test_softmax_and_norms_past_the_binding_limit(small_bindings):
    x = normal(3, 17_000)
    check_row_maps(x, gpu.tensor(x))


@pytest.mark.parametrize("length", some([5, 70_000, 3000, 40_000], 2))
def test_softmax_of_special_values(length):
    x = normal(8, length)
    x[7, -1] = -np.float32(np.nan)
    x[0], x[1, 1:], x[2, 3], x[3, 2], x[4, :2] = -np.inf, -np.inf, np.nan, np.inf, (3e38, -3e38)
    x[5], x[6, 0] = np.finfo(np.float32).min, 1e4
    assert_close(gpu.softmax(x), torch.tensor(x).softmax(-1), 1e-5)
    assert_close(gpu.log_softmax(x), torch.tensor(x).log_softmax(-1), 1e-5)
    assert gpu.softmax(x[:0]).shape == (0, length) and not gpu.rms_norm(np.zeros(length)).any()


def test_activations():
    x = np.concatenate([SPECIAL[np.isfinite(SPECIAL) | np.isnan(SPECIAL)], normal(3000) * 4])
    for name in ("relu", "sigmoid", "silu", "gelu"):
        assert_close(getattr(gpu, name)(x), getattr(F, name)(exact(x)), 1e-5, 1e-12)
    assert_close(gpu.gelu(x, "tanh"), F.gelu(exact(x), approximate="tanh"), 1e-5, 1e-12)


@both_devices
@pytest.mark.slow
def test_rope_matches_transformers_formula(gpu_mode):
    x, angles = normal(2, 3, 5, 12), normal(2, 1, 5, 6) * 1000
    cos, sin = (np.tile(f(np.float64(angles)), 2) for f in (np.cos, np.sin))
    expected = x * cos + np.concatenate([-x[..., 6:], x[..., :6]], -1) * sin
    cos, sin, order = gpu.cos(angles), strided(np.sin(angles)), np.arange(12).reshape(2, 6).T.ravel()
    assert_close(gpu.rope(strided(x), cos, sin), expected, atol=1e-6)
    assert_close(gpu.rope(x[..., order], cos, sin, interleaved=True), expected[..., order], atol=1e-6)
    assert_close(gpu.rope(np.concatenate([x, x], -1), cos, sin), np.concatenate([expected, x], -1), atol=1e-6)


def torch_attention(q, k, v, mask=None, causal=False, scale=None):
    shape = q.shape[-2], k.shape[-2]
    bias = np.zeros(shape) if mask is None else np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    bias = bias + np.where(np.tri(*shape, shape[1] - shape[0]) if causal else np.ones(shape), 0, -np.inf)
    return F.scaled_dot_product_attention(*map(exact, (q, k, v, bias)), scale=scale, enable_gqa=q.ndim > 2)


def operands(batch, heads, key_heads, queries, keys, size, value_size):
    shapes = (heads, queries, size), (key_heads, keys, size), (key_heads, keys, value_size)
    return [normal(*batch, *shape) for shape in shapes]


SHAPES = [
    ((2,), 6, 2, 19, 45, 10, 7),
    ((), 8, 2, 1, 1025, 128, 128),
    ((), 9, 3, 70, 70, 64, 64),
    ((2, 3), 2, 2, 5, 3, 4, 4),
    ((), 8, 1, 1, 333, 256, 256),
    ((), 2, 2, 1, 1, 1, 1),
    ((), 4, 4, 131, 131, 80, 80),
    ((), 16, 1, 3, 100, 576, 512),
    ((), 3, 1, 2, 70_000, 8, 8),
    ((), 8, 2, 97, 200, 128, 128),
]


@pytest.mark.parametrize("shape", each(SHAPES, 10), ids=str)
@both_devices
def test_attention(gpu_mode, shape):
    q, k, v = operands(*shape)
    assert_close(gpu.attention(q, k, v, causal=True), torch_attention(q, k, v, causal=True), atol=5e-6)
    mask = rng.random((*shape[0], 1, *shape[3:5])) < 0.5
    mask[..., 0, :] = shape[3] == 1
    found = gpu.attention(strided(q), strided(k), strided(v), mask, scale=0.2)
    assert_close(found, torch_attention(q, k, v, mask, scale=0.2), atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES[:3], ids=str)
def test_attention_with_the_loads_of_a_hardware_adapter(monkeypatch, shape):
    monkeypatch.setattr(attention_dispatch, "_sizes", lambda *given: replace(choose_sizes(*given), ahead=64))
    q, k, v = operands(*shape)
    assert_close(gpu.attention(q, k, v, scale=0.11), torch_attention(q, k, v, scale=0.11), atol=5e-6)


@pytest.mark.slow
def test_attention_with_large_scores_and_a_float_mask():
    q, k, v = operands((), 2, 1, 3, 200, 8, 8)
    bias = normal(2, 1, 200) * 30 + 1000
    bias[0, 0, :100], bias[1] = -np.inf, np.finfo(np.float32).min
    assert_close(gpu.attention(q, k, v, bias), torch_attention(q, k, v, bias), atol=1e-3)
    q[0, 1, 3] = np.nan
    assert np.isnan(gpu.attention(q, k, v).numpy()).all(-1).tolist() == [[False, True, False], [False] * 3]


@pytest.mark.parametrize("shape", each([((), 4, 2, 3, 2500, 8, 8), ((2,), 4, 2, 300, 300, 32, 32)], 2), ids=str)
@pytest.mark.slow
def test_attention_past_the_binding_limit(small_bindings, shape):
    q, k, v = operands(*shape)
    mask = rng.random(shape[3:5]) < 0.9
    assert_close(gpu.attention(q, k, v, mask, causal=True), torch_attention(q, k, v, mask, True), atol=5e-6)


@pytest.mark.slow
def test_attention_respects_the_watchdog_and_stores_no_scores(monkeypatch):
    q, k, v = operands((), 1, 1, 600, 600, 8, 8)
    sizes, take, device = [], gpu.device().pool.take, gpu.device()
    monkeypatch.setattr(device.pool, "take", lambda nbytes: sizes.append(nbytes) or take(nbytes))
    monkeypatch.setattr(device, "max_work", 1 << 22)
    before = device.flush() or 0
    assert_close(gpu.attention(q, k, v, causal=True), torch_attention(q, k, v, causal=True), atol=5e-6)
    assert device.latest >= before + 6 and max(sizes) < 4 * 600 * 600


@pytest.mark.parametrize("size", some([8, 128, 6], 3))
@both_devices
def test_a_cache_grows_across_replays(gpu_mode, size):
    q, k, v = operands((2,), 4, 2, 80, 80, size, 2 * size)
    padding = np.arange(100) >= np.array([0, 3])[:, None, None, None]
    expected, cache = torch_attention(q, k, v, padding[..., :80], causal=True), gpu.KVCache()

    def token(i, count=1):
        return [x[:, :, i : i + count] for x in (q, k, v)]

    def step(*new):
        return gpu.attention(*new, padding, causal=True, cache=cache) + 0

    pieces, replay = [step(*token(0, 20)), step(*token(20))], gpu.record(step, *token(0))
    twice = gpu.record(lambda *new: [replay(*new[:3]), replay(*new[3:])], *token(0), *token(1))
    assert len(cache) == 21
    pieces += [replay(*token(i)) for i in range(21, 70)]
    early, keys = copy.copy(cache), cache.keys
    for _ in range(5):  # wrong guesses, which are taken back
        replay(*token(0))
    cache.truncate(70)
    pieces += [*twice(*token(70), *token(71)), step(*token(72, 8))]
    assert_close(gpu.concatenate(pieces, axis=2), expected, atol=5e-6)
    assert np.array_equal(cache.values, v) and np.array_equal(keys, k[:, :, :70]) and np.array_equal(early.keys, keys)


@pytest.mark.parametrize("pairs, interleaved", some([(6, False), (6, True), (2, False), (5, True)], 4))
@both_devices
@pytest.mark.slow
def test_attention_turns_its_queries_and_keys_as_rope_does(gpu_mode, pairs, interleaved):
    (q, k, v), angles, cache = operands((2,), 4, 2, 23, 23, 12, 12), normal(2, 23, pairs) * 3, gpu.KVCache()
    cos, sin = np.cos(angles), np.sin(angles)
    turned = [gpu.rope(x, cos[:, None], sin[:, None], interleaved).numpy() for x in (q, k)]
    expected, options = torch_attention(*turned, v, causal=True), dict(causal=True, interleaved=interleaved)
    assert_close(gpu.attention(q, k, v, rotary=(cos, sin), **options), expected, atol=5e-6)
    for cut in np.s_[:20, 20:22, 22:]:
        new, rotary = [x[:, :, cut] for x in (q, k, v)], (cos[:, cut], strided(sin[:, cut]))
        assert_close(gpu.attention(*new, rotary=rotary, cache=cache, **options), expected[:, :, cut], atol=5e-6)
    assert_close(cache.keys, turned[1], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("queries, most_work", [(1, 1 << 35), (3, 1 << 35), (1, 11_000), (11, 1 << 35)])
def test_each_length_is_right_until_the_mask_runs_out(monkeypatch, queries, most_work):
    gpu.exp(0).numpy()  # with the device checked and idle, even the call for the first token is remembered
    monkeypatch.setattr(gpu.device(), "max_work", most_work)
    length = 75 // queries * queries
    (q, k, v), mask, cache = operands((), 4, 2, length, length, 8, 8), rng.random(length) < 0.8, gpu.KVCache(99)
    mask[:2] = True, False
    expected = torch_attention(q, k, v, mask, causal=True)
    for i in range(0, length, queries):
        new = [x[:, i : i + queries] for x in (q, k, v)]
        assert_close(gpu.attention(*new, mask, causal=True, cache=cache), expected[:, i : i + queries], atol=5e-6)
    with pytest.raises(ValueError, match="does not broadcast"):
        gpu.attention(*new, mask, causal=True, cache=cache)


@pytest.mark.slow
def test_a_cache_past_the_binding_limit(small_bindings):
    (q, k, v), cache = operands((), 4, 2, 1, 2500, 8, 8), gpu.KVCache()
    cache.append(k[:, :-1], v[:, :-1])
    step = gpu.record(lambda *new: gpu.attention(*new, cache=cache), q, k[:, :1], v[:, :1])
    assert_close(step(q, k[:, -1:], v[:, -1:]), torch_attention(q, k, v), atol=5e-6)


def test_misuse_is_refused_and_leaves_the_cache_as_it_was():
    (q, k, v), cache = operands((), 4, 2, 1, 1, 8, 8), gpu.KVCache()
    cache.append(k, v)
    for call, error, text in [
        (lambda: gpu.attention(q[:3], k, v, cache=cache), ValueError, "multiple"),
        (lambda: gpu.attention(q, k[..., :4], v), ValueError, "one size"),
        (lambda: gpu.attention(q, k, v[:1]), ValueError, "agree"),
        (lambda: gpu.attention(q, k[:1], v[:1], cache=cache), ValueError, "cannot join"),
        (lambda: gpu.attention(q, k, v, np.ones((3, 2), bool), cache=cache), ValueError, "does not broadcast"),
        (lambda: gpu.attention(q, k, v, [1]), TypeError, "booleans"),
        (lambda: gpu.record(lambda q: gpu.attention(q, k, v, cache=cache) * len(cache), q), RuntimeError, "length"),
        (lambda: gpu.record(lambda _: gpu.attention(q, k, v, cache=cache).numpy(), q), RuntimeError, "cannot read"),
        (lambda: gpu.record(lambda m: gpu.attention(q, k, v, m), [True])([1.0]), ValueError, "of bool"),
        (lambda: cache.truncate(2), ValueError, "truncated"),
        (lambda: gpu.rms_norm(q, np.ones(4)), ValueError, "weight must have shape"),
        (lambda: gpu.rope(q, np.ones(8), np.ones(8)), ValueError, "each pair"),
    ]:
        with pytest.raises(error, match=text):
            call()
        assert len(cache) == 1
    assert not gpu.attention(q, k[:, :0], v[:, :0]).any() and gpu.attention(q[:, :0], k, v).shape == (4, 0, 8)
