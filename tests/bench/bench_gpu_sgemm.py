"""`gpu.sgemm` beside ONNX Runtime's WebGPU provider and cuBLAS (through torch, with tf32 off)."""

import math

import numpy as np
import torch
from gpu_timing import cuda_seconds
from harness import report, rows, save, wanted
from ort_support import has_webgpu, op_seconds

from float_lab import gpu
from float_lab.gpu.runtime.timing import gpu_seconds, rotation, wall_seconds

ORT = "ONNX Runtime WebGPU"
HEADLINE = "square", (), 4096, 4096, 4096
# The kind, the batch, M, K and N.
CASES = [
    HEADLINE,
    ("square", (), 1024, 1024, 1024),
    ("square", (), 128, 128, 128),
    ("ragged", (), 3001, 2049, 3005),
    ("ragged", (), 777, 1234, 555),
    ("transposed a", (), 2048, 3072, 2560),
    ("transposed b", (), 2048, 3072, 2560),
    ("skinny", (), 1, 4096, 4096),
    ("skinny", (), 4096, 4096, 1),
    ("skinny", (), 16, 4096, 4096),
    ("skinny", (), 100_000, 64, 16),
    ("skinny", (), 64, 65536, 64),
    ("skinny", (), 4096, 16, 4096),
    ("batched", (96,), 512, 64, 512),
    ("batched", (96,), 197, 197, 64),
    ("batched", (4096,), 32, 32, 32),
    ("batched", (50_000,), 4, 4, 4),
]
VALUES = np.random.default_rng(0).standard_normal(4096 * 4096 + 1, np.float32)


def bench(kind, batch, m, k, n):
    flip_a, flip_b = kind == "transposed a", kind == "transposed b"
    a = VALUES[: math.prod(batch) * m * k].reshape(*batch, *((k, m) if flip_a else (m, k)))
    b = VALUES[-math.prod(batch) * k * n :].reshape(*batch, *((n, k) if flip_b else (k, n)))
    work = 2 * math.prod(batch) * m * k * n

    def flipped(x, y):
        return x.T if flip_a else x, y.T if flip_b else y

    # Where memory is the limit, operands are rotated to keep them out of the cache (but not ORT's).
    copies = rotation(a.nbytes + b.nbytes, most=3) if work < 20 * (a.nbytes + b.nbytes) else 1
    inputs = [flipped(gpu.tensor(a), gpu.tensor(b)) for _ in range(copies)]
    x, y = flipped(a, b)
    want = np.einsum("...mk,...kn->...mn", x[..., -1:, :], y)
    np.testing.assert_allclose(gpu.sgemm(*inputs[0])[..., -1:, :], want, atol=1e-3 * k**0.5)

    # The clocks fall while the host sets up, most of all before the first case.
    gpu_seconds(gpu.sgemm, inputs, repeats=5 if rows else 40)
    ours, wall, peers = gpu_seconds(gpu.sgemm, inputs), wall_seconds(gpu.sgemm, inputs), {}
    if torch.cuda.is_available():
        on_cuda = [flipped(torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda()) for _ in range(copies)]
        peers["cuBLAS"] = cuda_seconds(torch.matmul, on_cuda)
    if has_webgpu():
        op, attributes = ("Gemm", dict(transA=int(flip_a), transB=int(flip_b))) if flip_a or flip_b else ("MatMul", {})
        chains = (2, 2 + min(max(int(0.005 / ours), 8), 96))
        peers[ORT] = op_seconds(op, [a, b], chains, runs=5, warm=0.15, **attributes)
    label = f"{kind}: {''.join(f'{size} of ' for size in batch)}{m}x{k} by {k}x{n}"
    options = dict(against=ORT, target=1.5 if (kind, batch, m, k, n) == HEADLINE else 1) if ORT in peers else {}
    report("sgemm", label, ours, peers, work=work / 1e12, unit="TFLOP/s", **options)
    if ours < 20e-6:
        report("sgemm", f"{label}, with Python's cost", wall, peers, work=work / 1e12, unit="TFLOP/s", **options)


if __name__ == "__main__":
    torch.set_float32_matmul_precision("highest")
    for case in CASES:
        if wanted(" ".join(map(str, case))):
            bench(*case)
            save("gpu_sgemm", gpu.device().name)
