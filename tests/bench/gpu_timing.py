"""Timers for GPU work. Each runs a warm chain of `call(*args)`, taking `args` from `inputs` in turn.

Give enough different inputs to exceed the GPU's cache: `rotation` says how many. The result is seconds a call.
"""

import statistics
import time
from functools import cache
from itertools import cycle, islice

import numpy as np

from float_lab import gpu
from float_lab.gpu import native
from float_lab.gpu.runtime import ARENA, MAX_PARAMS

CHAIN_SECONDS = 0.01  # long enough to hide the start and the end of a chain


def rotation(nbytes, most=64):
    """How many inputs of `nbytes` it takes to exceed a 50 MB cache three times over."""
    return max(1, min(most, -(-150_000_000 // max(nbytes, 1))))


def _median(chain, call, inputs, repeats, longest=ARENA // MAX_PARAMS):
    def run(count):
        def calls():
            for args in islice(cycle(inputs), count):
                call(*args)

        return chain(calls) / count

    run(len(inputs))
    count = max(len(inputs), min(longest, int(CHAIN_SECONDS / run(max(len(inputs), 2)))))
    return statistics.median(run(count) for _ in range(repeats))


def _on_the_wall(calls):
    gpu.synchronize()
    start = time.perf_counter()
    calls()
    gpu.synchronize()
    return time.perf_counter() - start


def _on_the_gpu(calls):
    device = gpu.device()
    device.sync()
    submitted, batch, device.batch = device.flush(), device.batch, float("inf")
    try:
        calls()
    finally:
        device.batch = batch
    commands = device.encode()
    ran_early = device.flush() != submitted
    start = time.perf_counter()
    native.wait(device.wgpu, native.submit(device.wgpu, commands))
    elapsed = time.perf_counter() - start
    return _on_the_wall(calls) if ran_early else elapsed


def gpu_seconds(call, inputs=((),), repeats=5):
    """The GPU's own time: the chain is encoded before the clock starts.

    A call that submits work itself, as a transfer does, is timed as in `wall_seconds`.
    """
    return _median(_on_the_gpu, call, inputs, repeats)


def wall_seconds(call, inputs=((),), repeats=5):
    """The time that a Python loop sees: the host's or the GPU's, whichever is slower."""
    return _median(_on_the_wall, call, inputs, repeats)


def cuda_seconds(call, inputs=((),), repeats=5):
    """The GPU's own time for a torch call: the chain is captured as a CUDA graph."""
    import torch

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
    return _median(chain, call, inputs, min(repeats, 3), longest=400)


@cache
def copy_rate():
    """Bytes a second, read plus written, of a large copy on the device: the ceiling for a memory-bound kernel."""
    from float_lab.gpu.transfer import copy_bytes

    device = gpu.device()
    source = gpu.tensor(np.random.default_rng(0).random(1 << 22, np.float32))
    if not device.is_software:
        source = source.broadcast_to((32, source.size)).copy()
    target = device.allocate(source.nbytes)
    by_command = gpu_seconds(lambda: copy_bytes(source.buffer, 0, target, 0, source.nbytes))
    return 2 * source.nbytes / min(by_command, gpu_seconds(source.copy))
