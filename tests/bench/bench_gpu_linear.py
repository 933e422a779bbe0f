"""`gpu.linear` on 4-bit weights beside ONNX Runtime and torch."""

import numpy as np
import torch
from gpu_timing import cuda_seconds
from harness import report, save, wanted
from linear_support import Weight

from float_lab import gpu
from float_lab.gpu.runtime.timing import wall_seconds

K, WARM = 4096, 0.15
ORT, TORCH = "ONNX Runtime f32", "torch int4"


def torch_int4(m, n, count):
    """torch's CUDA kernel, with blocks of 32 and bf16 activations, scales and zeros: as many bytes as our weight."""
    if not torch.cuda.is_available():
        return {}
    codes = torch.randint(0, 256, (n, K // 2), dtype=torch.uint8, device="cuda")
    packed = torch._convert_weight_to_int4pack(codes, 8)
    x, scales = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in [(m, K), (K // 32, n, 2)])
    return {
        TORCH: cuda_seconds(torch._weight_int4pack_mm, [(x, packed.clone(), 32, scales.clone()) for _ in range(count)])
    }


if wanted("int4"):
    weights = {n: Weight(n, K, "int4") for n in (4096, 14336)}
    for m, n, against, target in [
        (1, 4096, ORT, None),
        (1, 14336, TORCH, 1.3),
        (16, 4096, ORT, 5),
        (512, 4096, ORT, 2),
    ]:
        w = weights[n]
        count = len(w.on_gpu)
        rotate = 1 if m > 16 else -(-80_000_000 // w.q.nbytes)  # many rows are bound by arithmetic, not by memory
        ours = w.seconds(m, warm=WARM)
        peers = (
            w.onnx_runtime(m, rotate=rotate, warm=WARM)
            | w.onnx_runtime(m, np.float16, rotate, WARM)
            | torch_int4(m, n, count)
        )
        goal = dict(against=against, target=target) if against in peers else {}
        report("int4 linear", f"M={m} K={K} N={n}", ours, peers, **goal)

if wanted("layouts"):
    usual, odd = Weight(K, K, "int4"), {block: Weight(K, K, f"int4_block{block}") for block in (7, 24, 33)}
    for m in (1, 8):
        peers = {"blocks of 32 along K": usual.seconds(m)}
        report("int4 layouts", f"M={m} blocks down the columns", usual.transposed_seconds(m), peers)
        for block, w in odd.items():
            report("int4 layouts", f"M={m} blocks of {block}", w.seconds(m), peers)

if wanted("call"):
    report("linear from Python", "M=1 K=64 N=64", Weight(64, 64, "int4").seconds(1, wall_seconds), {})

save("gpu_linear", gpu.device().name)
