"""`gpu.dequantize` and `gpu.quantize` as a Python loop sees them, beside torch on CUDA and the rate of a copy."""

from functools import partial

import numpy as np
import torch
from gpu_timing import SOFTWARE, copy_rate, cuda_loop_seconds, cuda_peers, gpu_group, repeated_rows
from harness import run

import float_lab as fl
from float_lab import gpu
from float_lab.gpu.runtime.timing import wall_seconds

ROWS = 256 if SOFTWARE else 32768
TORCH_TYPES = dict(bf16=torch.bfloat16, e4m3fn=torch.float8_e4m3fn)
sample = np.random.default_rng(0).standard_normal((128, 4096), np.float32)


def torch_cast(source, target):
    x = torch.randn(ROWS * 4096, device="cuda").to(source)
    return cuda_loop_seconds(lambda: x.to(target))


def by_torch(name, widen):
    if name not in TORCH_TYPES:
        return {}
    types = (TORCH_TYPES[name], torch.float32) if widen else (torch.float32, TORCH_TYPES[name])
    return cuda_peers({"torch": partial(torch_cast, *types)})


def dequantize():
    group = gpu_group("gpu_codec", "Dequantize on the GPU", copy_rate=copy_rate())
    for name in "bf16", "e4m3fn", "tf32", "e5m7", "mxfp4", "nvfp4", "int4", "q4_0", "nf4", "q4_k":
        few = fl.quantize(sample, name)
        q = gpu.tensor(repeated_rows(few, ROWS))
        assert gpu.dequantize(q)[-len(sample) :].numpy().tobytes() == few.dequantize().tobytes()
        times = {"float_lab": wall_seconds(gpu.dequantize, [(q,)], 3)} | by_torch(name, widen=True)
        group.add(name, times, nbytes=4 * q.size + q.nbytes)


def quantize():
    checked = gpu_group("gpu_codec", "Quantize on the GPU", copy_rate=copy_rate())
    unchecked = gpu_group("gpu_codec", "Quantize on the GPU, check=False", copy_rate=copy_rate())
    x = gpu.tensor(sample).broadcast_to((ROWS // len(sample), *sample.shape)).copy().reshape(ROWS, -1)
    for name in "bf16", "e4m3fn", "mxfp4", "nvfp4", "int4":
        q = gpu.quantize(x, name)
        assert gpu.dequantize(q)[-len(sample) :].numpy().tobytes() == fl.round_to(sample, name).tobytes()
        moved = q.nbytes + x.nbytes * (2 if name == "nvfp4" else 1)  # a scale for the whole tensor takes a first pass
        for group, check in (checked, True), (unchecked, False):
            ours = wall_seconds(partial(gpu.quantize, x, name, check=check), repeats=3)
            group.add(name, {"float_lab": ours} | by_torch(name, widen=False), nbytes=moved)


if __name__ == "__main__":
    run(dequantize, quantize)
