"""gpu.dequantize and gpu.quantize for every named format and scheme, against a copy of as many bytes.

Rates count bytes read and written. A scale for the whole tensor takes two passes over the input, and both count.
`quantize kernel` is the GPU's own time, checks included, as torch is timed. `quantize call` is the default call as a
Python loop sees it, which also waits to hear the outcome of those checks.
"""

import numpy as np
import torch
from gpu_timing import copy_rate, cuda_seconds, gpu_seconds, wall_seconds
from harness import report, save, wanted

import float_lab as fl
from float_lab import gpu

SIZE = 1 << 20 if gpu.device().is_software else 1 << 27
TORCH_TYPES = dict(fp16=torch.float16, bf16=torch.bfloat16, e4m3fn=torch.float8_e4m3fn, e5m2=torch.float8_e5m2)
sample = np.random.default_rng(0).standard_normal(1 << 20, np.float32).clip(-5.9, 5.9)


def repeated(x, size=SIZE):
    copies = size // x.size
    return gpu.tensor(x).broadcast_to((copies, *x.shape)).copy().reshape(-1, x.shape[1])


def row(group, case, time, nbytes, target=None, torch_time=None):
    peers = {"copy": nbytes / copy_rate()} | ({"torch": torch_time} if torch_time else {})
    report(group, case, time, peers, against="copy", target=target, work=nbytes / 1e9, unit="GB/s")


def torch_times(name):
    if name not in TORCH_TYPES or not torch.cuda.is_available():
        return None, None
    wide = torch.randn(SIZE, device="cuda")
    narrow = wide.to(TORCH_TYPES[name])
    return cuda_seconds(lambda: wide.copy_(narrow)), cuda_seconds(lambda: narrow.copy_(wide))


def measure(fmt, columns=4096, rounding=None):
    usual = columns == 4096 and rounding is None
    case = fmt.name + f", rows of {columns}" * (columns != 4096) + f", {rounding}" * bool(rounding)
    groups = ("dequantize", "quantize kernel", "quantize call")
    if not any(wanted(f"{group} {case}") for group in groups):
        return
    x = sample[: sample.size // columns * columns].reshape(-1, columns)
    x = x if getattr(fmt, "signed", True) else np.abs(x)
    t = repeated(x)
    on_cpu = isinstance(fmt, fl.Scheme) and (fmt.group > 1 or fmt.method == "search")  # the GPU only decodes these
    q = gpu.tensor(fl.quantize(t.numpy(), fmt)) if on_cpu else gpu.quantize(t, fmt, rounding, seed=0)
    assert gpu.dequantize(q)[: len(x)].numpy().tobytes() == fl.quantize(x, fmt, rounding, seed=0).dequantize().tobytes()

    once, (widening, narrowing) = t.nbytes + q.nbytes, torch_times(fmt.name if usual else "")
    scaled = isinstance(fmt, fl.Scheme)
    moved = once + t.nbytes * (scaled and (fmt.tensor_scale or fmt.block_size == "tensor"))
    if rounding is None:
        target = 0.9 if not scaled and fmt.bits in (8, 16) else 0.8
        row(groups[0], case, gpu_seconds(gpu.dequantize, [(q,)], 2), once, target if usual else None, widening)
    if on_cpu:
        return
    time = gpu_seconds(lambda: gpu.quantize(t, fmt, rounding, seed=0, check=False), repeats=2)
    row(groups[1], case, time, moved, 0.8 if usual else None, narrowing)
    if usual:
        row(groups[2], case, wall_seconds(gpu.quantize, [(t, fmt)], 2), moved, None, narrowing)


def growth(name):
    for size in SIZE // 8, SIZE * 3 // 4, 2 * SIZE, 4 * SIZE, SIZE * 30 // 4:  # one buffer holds 4 GB at most
        t = repeated(sample[-SIZE // 8 :].reshape(-1, 4096), size)
        before, q = gpu.memory().in_use, gpu.quantize(t, name)
        assert gpu.memory().in_use - before < 1.2 * q.nbytes
        assert np.array_equal(q[-1], fl.round_to(sample[-4096:], name))
        case, nbytes = f"{name}, {size / 2**20:g} M values", t.nbytes + q.nbytes
        row("quantize call by size", case, wall_seconds(gpu.quantize, [(t, name)], 3), nbytes)
        row("dequantize call by size", case, wall_seconds(gpu.dequantize, [(q,)], 3), nbytes)
        del t, q
        gpu.empty_cache()


for fmt in [*fl.list_formats(), fl.get_format("e5m7")]:
    measure(fmt)
for name, columns in [("int4", 1000), ("mxfp4", 1001), ("fp8_row", 11008), ("fp8_block", 576)]:
    measure(fl.get_format(name), columns)
for name, rounding in [("bf16", "stochastic"), ("nvfp4", "stochastic"), ("e4m3fn", "toward_zero")]:
    measure(fl.get_format(name), rounding=rounding)
for name in ("e4m3fn", "int4") if wanted("by size") else ():
    growth(name)
save("gpu_codec", gpu.device().name)
