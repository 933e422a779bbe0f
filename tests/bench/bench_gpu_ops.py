"""Transfers, everyday calls and resizing, beside torch on CUDA."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from gpu_timing import CUDA, GPU_CLOCK, SOFTWARE, cuda_loop_seconds, cuda_peers, cuda_seconds, gpu_group
from harness import run, seconds

from float_lab import gpu
from float_lab.gpu.runtime.timing import gpu_seconds, rotation, wall_seconds

rng, DEVICE = np.random.default_rng(0), "cuda" if CUDA else "cpu"


def torch_transfers(x):
    """Timers of uploads and of downloads. Pinned memory is made once, and an upload copies the array into it first."""
    host = torch.from_numpy(x)
    there, pinned = host.cuda(), host.pin_memory()
    uploads = {"torch, pageable": host.cuda, "torch, pinned": lambda: pinned.copy_(host).cuda()}
    downloads = {"torch, pageable": there.cpu, "torch, pinned": lambda: pinned.copy_(there)}
    return [
        {name: partial(seconds, lambda f=f: (f(), torch.cuda.synchronize()), 0.1, 2) for name, f in calls.items()}
        for calls in (uploads, downloads)
    ]


def transfers():
    group = gpu_group("gpu_ops", "Transfers between NumPy and the GPU")
    for size in 100, 1 << 20, 1 << (22 if SOFTWARE else 27):
        x = np.resize(rng.standard_normal(1_000_003, np.float32), size)
        t, (up, down) = gpu.tensor(x), torch_transfers(x) if CUDA else ({}, {})
        assert np.array_equal(t, x)
        ours = seconds(lambda x=x: (gpu.tensor(x), gpu.synchronize()), 0.2)
        group.add(f"upload {size:,} values", {"float_lab": ours} | cuda_peers(up))
        group.add(f"download {size:,} values", {"float_lab": seconds(t.numpy, 0.2)} | cuda_peers(down))


def operations(side):
    """Ours and torch's for each op, on a matrix `x` and the same in FP8, `q`."""
    half = side // 2
    return {
        "multiply by a number": (lambda x, q: gpu.sscal(2.0, x), lambda x, q: 2 * x),
        "clamp a transposed matrix": (lambda x, q: gpu.clamp(x.T, -1, 1), lambda x, q: x.T.clamp(-1, 1)),
        "x * tanh(x)": (lambda x, q: gpu.elementwise("x * tanh(x)", x=x), lambda x, q: x * x.tanh()),
        "a row times the matrix": (lambda x, q: x[:1] @ x, lambda x, q: x[:1] @ x),
        "take one row of an FP8 matrix": (lambda x, q: q[half], lambda x, q: q[half].float()),
        "quantize to FP8": (lambda x, q: gpu.quantize(x, "e4m3fn"), lambda x, q: x.to(q.dtype)),
    }


def calls():
    for side in 10, 1024 if SOFTWARE else 16384:
        group = gpu_group("gpu_ops", f"Calls on a {side} x {side} matrix")
        sample = rng.standard_normal((min(side, 64), side), np.float32)
        x = gpu.tensor(sample).broadcast_to((side // len(sample), *sample.shape)).copy().reshape(side, side)
        there = torch.from_numpy(sample).to(DEVICE).repeat(side // len(sample), 1)
        ours, theirs = (x, gpu.quantize(x, "e4m3fn")), (there, there.to(torch.float8_e4m3fn))
        for name, (op, peer) in operations(side).items():
            result = op(*ours)
            corner = (slice(-8, None),) * result.ndim
            np.testing.assert_allclose(result[corner], peer(*theirs)[corner].float().cpu(), atol=1e-4 * side**0.5)
            peers = cuda_peers({"torch": partial(cuda_loop_seconds, peer, [theirs])})
            group.add(name, {"float_lab": wall_seconds(op, [ours], repeats=2)} | peers)


def resizing():
    group = gpu_group("gpu_ops", "Resizing images", GPU_CLOCK)
    for case, mode, shape, size in [
        ("256 planes doubled to 512 x 512", "nearest", (4, 64, 256, 256), (512, 512)),
        ("256 planes doubled to 512 x 512", "bilinear", (4, 64, 256, 256), (512, 512)),
        ("a 1080p frame to 4K", "bicubic", (1, 3, 1080, 1920), (2160, 3840)),
        ("four 1080p frames to 224 x 224", "bilinear", (4, 3, 1080, 1920), (224, 224)),
        ("a thumbnail doubled to 64 x 64", "nearest", (1, 3, 32, 32), (64, 64)),
    ]:
        x = rng.random((1, 1, *shape[2:]) if SOFTWARE else shape, np.float32)
        copies = range(rotation(x.nbytes, most=8))
        inputs, peer_inputs = [(gpu.tensor(x),) for _ in copies], [(torch.tensor(x, device=DEVICE),) for _ in copies]
        ours = partial(gpu.upscale, shape=size, mode=mode, index_rule="torch")
        theirs = partial(F.interpolate, size=size, mode=mode)
        # torch's own float32 positions are the larger error.
        np.testing.assert_allclose(ours(*inputs[0])[-1, -1], theirs(*peer_inputs[0])[-1, -1].cpu(), atol=1e-3)
        peers = cuda_peers({"torch": partial(cuda_seconds, theirs, peer_inputs, repeats=2)})
        gpu_seconds(ours, inputs, repeats=5)  # the clocks fall while the host sets up
        group.add(f"{case}, {mode}", {"float_lab": gpu_seconds(ours, inputs, 3)} | peers)


if __name__ == "__main__":
    run(transfers, calls, resizing)
