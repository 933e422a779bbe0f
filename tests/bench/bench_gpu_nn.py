"""Reductions, softmax, norms, sorting and attention, beside torch on CUDA and the rate of a copy, by the wall clock."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from gpu_timing import CUDA, SOFTWARE, copy_rate, cuda_loop_seconds, cuda_peers, gpu_group
from harness import run

from float_lab import gpu
from float_lab.gpu.runtime.timing import wall_seconds

rng, SHRINK = np.random.default_rng(0), 64 if SOFTWARE else 1


def compare(group, case, ours, theirs, arrays, **facts):
    """Check `ours` against `theirs`, which is torch, and time both."""
    tensors = [gpu.tensor(a) for a in arrays]
    given = [torch.from_numpy(a).to("cuda" if CUDA else "cpu") for a in arrays]
    found, expected = ours(*tensors), theirs(*given)
    corner = np.s_[..., :: max(found.shape[-1] // 50, 1)] if found.ndim else ()
    assert np.allclose(found[corner].numpy(), expected[corner].cpu().numpy(), rtol=1e-3, atol=1e-4), case
    peers = cuda_peers({"torch": partial(cuda_loop_seconds, theirs, [given], repeats=2)})
    group.add(case, {"float_lab": wall_seconds(ours, [tensors], repeats=2)} | peers, **facts)


def reductions_and_norms():
    group = gpu_group("network", "Reductions, norms and softmax", copy_rate=copy_rate())
    rms_norm = gpu.rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-5)
    layer_norm = lambda x, w: gpu.layer_norm(x, w, w), lambda x, w: F.layer_norm(x, w.shape, w, w)
    softmax = lambda x, w: gpu.softmax(x), lambda x, w: x.softmax(-1)
    for name, rows, columns, passes, ops in [
        ("sum", 10_000, 10_001, 1, (lambda x, w: x.sum(), lambda x, w: x.sum())),
        ("each row's max", 25_000, 4096, 1, (lambda x, w: x.max(1), lambda x, w: x.amax(1))),
        ("each column's mean", 1_000_000, 96, 1, (lambda x, w: x.mean(0), lambda x, w: x.mean(0))),
        ("RMS norm", 25_000, 4096, 2, rms_norm),
        ("layer norm", 130_000, 768, 2, layer_norm),
        ("softmax", 100_000, 1001, 2, softmax),
        ("softmax", 3000, 32_000, 2, softmax),
        ("softmax", 2500, 49_152, 2, softmax),
        ("softmax", 800, 128_256, 2, softmax),
    ]:
        x = rng.random((rows // SHRINK, columns), np.float32)
        compare(group, f"{name}, {len(x):,} x {columns:,}", *ops, [x, x[0]], nbytes=passes * x.nbytes)


def ordering():
    group = gpu_group("network", "Running sums and sorting")
    for name, ours, theirs in [
        ("running sum", lambda x: gpu.cumsum(x, 1), lambda x: x.cumsum(1)),
        ("50 largest", lambda x: gpu.topk(x, 50)[0], lambda x: x.topk(50)[0]),
        ("sort", gpu.sort, lambda x: x.sort()[0]),
    ]:
        for rows in 1, 64:
            x = rng.random((rows, 128_256 // SHRINK), np.float32)
            compare(group, f"{name}, {rows} x {x.shape[1]:,}", ours, theirs, [x])


def attention():
    group = gpu_group("network", "Causal attention over a prompt")
    for heads, key_heads, length, size in (32, 8, 2048, 128), (9, 3, 3001, 64), (12, 12, 512, 64):
        compare(
            group,
            f"{length // SHRINK:,} tokens, {heads} heads of {size}",
            lambda q, k, v: gpu.attention(q, k, v, causal=True),
            # torch's fused float32 kernel does not take grouped heads, so it is given the keys repeated.
            lambda q, *kv: F.scaled_dot_product_attention(
                q, *(x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in kv), is_causal=True
            ),
            [rng.standard_normal((1, h, length // SHRINK, size), np.float32) for h in (heads, key_heads, key_heads)],
        )


if __name__ == "__main__":
    run(reductions_and_norms, ordering, attention)
