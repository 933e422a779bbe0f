"""Timers for GPU work. Each runs a warm chain of `call(*args)`, taking `args` from `inputs` in turn.

Give enough different inputs to exceed the GPU's cache: `rotation` says how many. The result is seconds a call.
"""

import time
from functools import cache

import numpy as np
import torch

from float_lab import gpu
from float_lab.gpu.runtime.timing import chain_median, gpu_seconds, rotation, wall_seconds

__all__ = ["copy_rate", "cuda_seconds", "gpu_seconds", "rotation", "wall_seconds"]

# NVIDIA's driver lowers the clocks within seconds when Vulkan work is sparse, as it is between timings, but not while
# a CUDA context is open. So every benchmark holds one, and the peers run at the same clocks.
if torch.cuda.is_available():
    torch.zeros(1, device="cuda")


def cuda_seconds(call, inputs=((),), repeats=5):
    """The GPU's own time for a torch call: the chain is captured as a CUDA graph."""
    graphs = {}

    def chain(calls):
        if not graphs:
            calls()  # libraries set themselves up on the first call, which cannot be captured
        graphs["latest"] = graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            graph.capture_begin()
            calls()
            graph.capture_end()
        graph.replay()
        torch.cuda.synchronize()
        start = time.perf_counter()
        graph.replay()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    stream = torch.cuda.Stream()
    return chain_median(chain, call, inputs, min(repeats, 3), longest=400)


@cache
def copy_rate():
    """Bytes a second, read plus written, of a large copy on the device: the ceiling for a memory-bound kernel."""
    from float_lab.gpu.runtime.transfer import copy_bytes

    device = gpu.device()
    source = gpu.tensor(np.random.default_rng(0).random(1 << 22, np.float32))
    if not device.is_software:
        source = source.broadcast_to((32, source.size)).copy()
    target = device.allocate(source.nbytes)
    by_command = gpu_seconds(lambda: copy_bytes(source.buffer, 0, target, 0, source.nbytes))
    return 2 * source.nbytes / min(by_command, gpu_seconds(source.copy))
