"""Every GPU function as a Python loop sees it, at three sizes and on its first call, beside torch on CUDA.

Times include Python's share. "Copy" moves as many bytes as the op must read and write.
"""

import math
import time

import numpy as np
import torch
from gpu_timing import copy_rate, wall_seconds
from harness import report, save, seconds, wanted

from float_lab import gpu

CUDA = torch.cuda.is_available()
SIZES = {"100 values": 10, "1 M values": 1024} | ({} if gpu.device().is_software else {"256 M values": 16384})
F = torch.nn.functional
difference = gpu.kernel("return x(i, j) - x(i, j - 1);", index="i, j")


def operations(side):
    """For each op: ours on `(x, packed x)`, torch's on the same pair, and the bytes moved for each value of x."""
    half, zeros = side // 2, gpu.tensor(0.0).broadcast_to((side, side))
    buffer, texture = gpu.to_buffer(zeros), gpu.to_texture(zeros)
    return {
        "sscal": (lambda x, q: gpu.sscal(2.0, x), lambda x, q: 2 * x, 8),
        "standardize": (lambda x, q: gpu.standardize(x, x[0], 3.0), lambda x, q: (x - x[0]) / 3, 8),
        "clamp, transposed": (lambda x, q: gpu.clamp(x.T, -1, 1), lambda x, q: x.T.clamp(-1, 1), 8),
        "elementwise": (lambda x, q: gpu.elementwise("x * tanh(x)", x=x), lambda x, q: x * x.tanh(), 8),
        "kernel": (lambda x, q: difference(x.shape, x=x), lambda x, q: x - F.pad(x, (1, -1)), 8),
        "kernel, packed": (lambda x, q: difference(x.shape, x=q), lambda x, q: (y := q.float()) - F.pad(y, (1, -1)), 5),
        "max_pool": (lambda x, q: gpu.max_pool(x, 2), lambda x, q: F.max_pool2d(x[None], 2)[0], 5),
        "mixin": (
            lambda x, q: gpu.mixin(x[:half], x[half:]),
            lambda x, q: F.pad(torch.stack(x.chunk(2), -1), (0, 2)),
            12,
        ),
        "upscale": (
            lambda x, q: gpu.upscale(x[:half, :half], x.shape, "bilinear"),
            lambda x, q: F.interpolate(x[None, None, :half, :half], x.shape, mode="bilinear")[0, 0],
            5,
        ),
        "sgemm, one row": (lambda x, q: x[:1] @ x, lambda x, q: x[:1] @ x, 4),
        "linear, one row": (lambda x, q: gpu.linear(x[:1], q), lambda x, q: x[:1] @ q.float().T, 1),
        "dequantize": (lambda x, q: gpu.dequantize(q), lambda x, q: q.float(), 5),
        "a packed row": (lambda x, q: q[half], lambda x, q: q[half].float(), 5 / side),
        "packed + 1": (lambda x, q: q + 1, lambda x, q: q.float() + 1, 5),
        "quantize": (lambda x, q: gpu.quantize(x, "e4m3fn"), lambda x, q: x.to(q.dtype), 5),
        "quantize, transposed": (
            lambda x, q: gpu.quantize(x.T, "e4m3fn"),
            lambda x, q: x.T.to(q.dtype).contiguous(),
            5,
        ),
        "to_buffer, from_buffer": (
            lambda x, q: gpu.from_buffer(gpu.to_buffer(x, buffer=buffer), x.shape),
            lambda x, q: x.clone(),
            8,
        ),
        "to_texture, from_texture": (
            lambda x, q: gpu.from_texture(gpu.to_texture(x, texture))[..., 0],
            lambda x, q: x.clone().clone(),
            16,
        ),
    }


def first_call(op, inputs, wait):
    start = time.perf_counter()
    result = op(*inputs)
    wait()
    return time.perf_counter() - start, result


def bench(size, side):
    sample = np.random.default_rng(0).standard_normal((min(side, 64), side), np.float32)
    x = gpu.tensor(sample).broadcast_to((side // len(sample), *sample.shape)).copy().reshape(side, side)
    there = torch.from_numpy(sample).to("cuda" if CUDA else "cpu").repeat(side // len(sample), 1)
    ours, theirs = (x, gpu.quantize(x, "e4m3fn", saturate=True)), (there, there.to(torch.float8_e4m3fn))
    wait = torch.cuda.synchronize if CUDA else lambda: None
    for name, (op, peer, nbytes) in operations(side).items():
        (cold, result), (peer_cold, expected) = first_call(op, ours, gpu.synchronize), first_call(peer, theirs, wait)
        corner = (slice(-8, None),) * result.ndim
        np.testing.assert_allclose(result[corner], expected[corner].float().cpu(), atol=1e-4 * math.sqrt(side))
        if size == "100 values":
            report("first call", name, cold, {"torch": peer_cold})
        calls = 50 if side < 2000 else 2
        peers = {"torch": seconds(lambda: ([peer(*theirs) for _ in range(calls)], wait()), 0.02) / calls}  # noqa: B023
        peers |= {"copy": nbytes * side**2 / copy_rate()} if side > 2000 else {}
        report(size, name, wall_seconds(op, [ours], repeats=2), peers, against="torch")


for size, side in SIZES.items():
    if wanted(size):
        bench(size, side)
save("gpu_api", gpu.device().name)
