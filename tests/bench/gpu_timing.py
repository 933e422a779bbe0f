"""What the GPU benchmarks share.

A timer runs a warm chain of `call(*args)`, taking `args` from `inputs` in turn, and gives seconds a call.
Give it enough different inputs to exceed the GPU's cache: `rotation` says how many.
"""

import time
from functools import cache

import numpy as np
import torch
from harness import WALL, Group, each_peer

import float_lab as fl
from float_lab import gpu
from float_lab.gpu.runtime.timing import chain_median, gpu_seconds
from float_lab.schemes.layout import Layout

CUDA, SOFTWARE = torch.cuda.is_available(), gpu.device().is_software
GPU_CLOCK = "the GPU's own time, without Python's"

# NVIDIA's driver lowers the clocks within seconds when Vulkan work is sparse, as it is between timings, but not while
# a CUDA context is open. So every benchmark holds one, and the peers run at the same clocks.
if CUDA:
    torch.zeros(1, device="cuda")


def gpu_group(page, title, clock=WALL, **facts):
    return Group(page, title, clock, gpu.device().name, **facts)


def cuda_peers(timers):
    return each_peer(timers) if CUDA else {}


def repeated_rows(few, rows):
    """A packed matrix that repeats the rows of `few`. No kernel can exploit that, and it is quick to make and check."""
    layout = Layout.of((rows, few.shape[1]), few.format)
    return fl.Quantized(layout, {part: np.resize(few.parts[part], size) for part, size in layout.part_nbytes.items()})


def cuda_loop_seconds(call, inputs=((),), repeats=3):
    """The time that a Python loop sees for a torch call, as `wall_seconds` gives it for ours."""

    def chain(calls):
        torch.cuda.synchronize()
        start = time.perf_counter()
        calls()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return chain_median(chain, call, inputs, repeats)


def cuda_seconds(call, inputs=((),), repeats=5):
    """The time of a torch call in a chain that is captured as a CUDA graph, and replayed."""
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
