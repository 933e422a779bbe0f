"""`gpu.linear` and `gpu.sgemm` beside ONNX Runtime's WebGPU provider and torch on CUDA, all by the wall clock."""

import math
import time
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch
from gpu_timing import SOFTWARE, copy_rate, cuda_loop_seconds, cuda_peers, cuda_seconds, gpu_group, repeated_rows
from harness import attempt, each_peer, run
from ort_support import has_webgpu, op_seconds

import float_lab as fl
from float_lab import gpu
from float_lab.gpu.matmul.tuning import copies
from float_lab.gpu.runtime.timing import rotation, wall_seconds

rng = np.random.default_rng(0)
SIDE = 256 if SOFTWARE else 4096
PERIOD, LAYERS, WARM = 128, 32, 0.15
FORMATS = "bf16 e4m3fn q8_0 q6_k q5_k q4_0 mxfp4 nvfp4 nf4 iq4_nl q4_k iq4_xs q3_k q2_k int2"
ORT_SETTINGS = {
    "float32": dict(dtype=np.float32),
    "float16": dict(dtype=np.float16),
    "float16 captured": dict(dtype=np.float16, captured=True),
    "int8 captured": dict(dtype=np.float16, captured=True, accuracy_level=4),
}


def warm_seconds(call, inputs):
    warmed = time.perf_counter() + WARM  # an idle GPU has lowered its clocks
    while time.perf_counter() < warmed:
        wall_seconds(call, inputs, repeats=1)
    return wall_seconds(call, inputs, repeats=3)


class Weight:
    """A random `(n, k)` weight, in enough copies to exceed the GPU's cache."""

    def __init__(self, n, k, fmt):
        few = fl.quantize(rng.standard_normal((PERIOD, k), np.float32) / k**0.5, fmt)
        self.q = repeated_rows(few, n)
        self.values, self.on_gpu = np.float64(few.dequantize()), copies(gpu.tensor(self.q))

    def activations(self, m, fmt=None):
        """`m` rows on the GPU, once the first and last rows of their product have been checked."""
        n, k = self.q.shape
        x, step = rng.standard_normal((m, k), np.float32), max(m - 1, 1)
        x = gpu.quantize(x, fmt) if fmt else gpu.tensor(x)
        exact = (x.numpy()[::step] @ self.values.T)[:, np.arange(n) % PERIOD]
        assert abs(gpu.linear(x, self.on_gpu[-1])[::step].numpy() - exact).max() <= 1e-5 * abs(exact).max()
        return x

    def loop_seconds(self, x):
        return warm_seconds(gpu.linear, [(x, w) for w in self.on_gpu])

    def replay_seconds(self, x):
        """The time of one product in a recorded chain, where each feeds the next."""

        def layers(x):
            for w in islice(cycle(self.on_gpu), LAYERS):
                x = gpu.linear(x, w)
            return x

        replay = gpu.record(layers, x)
        assert np.array_equal(replay(x), layers(x))
        return warm_seconds(replay, [(x,)]) / LAYERS

    def onnx_runtime(self, m, *settings):
        """{name: seconds} for MatMulNBits on the WebGPU provider, or nothing where that cannot run."""
        (n, k), operands = self.q.shape, self.q.to_onnx()
        rotate = 1 if m > 16 or SOFTWARE else -(-80_000_000 // self.q.nbytes)  # many rows are bound by arithmetic
        chains = rotate + 1, rotate + 1 + int(np.clip(2e11 / (m * n * k), 4, 4 if SOFTWARE else 128))
        sizes = dict(K=k, N=n, bits=operands["bits"], block_size=operands["block_size"])

        def timed(dtype, **options):
            x = rng.standard_normal((m, k), np.float32).astype(dtype)
            inputs = [x, [operands["b"]] * rotate, [operands["scales"].astype(dtype)] * rotate]
            return op_seconds("MatMulNBits", inputs, chains, warm=WARM, **sizes, **options)

        timers = {f"ONNX Runtime, {name}": partial(timed, **ORT_SETTINGS[name]) for name in settings or ORT_SETTINGS}
        return each_peer(timers) if has_webgpu() else {}


def torch_int4(timer, m, count):
    """torch's CUDA kernel, with blocks of 32 and bf16 activations, scales and zeros: as many bytes as our weight."""
    codes = torch.randint(0, 256, (SIDE, SIDE // 2), dtype=torch.uint8, device="cuda")
    packed = torch._convert_weight_to_int4pack(codes, 8)
    x, scales = (torch.randn(s, dtype=torch.bfloat16, device="cuda") for s in [(m, SIDE), (SIDE // 32, SIDE, 2)])
    return timer(torch._weight_int4pack_mm, [(x, packed.clone(), 32, scales.clone()) for _ in range(count)])


def torch_dense(timer, m):
    x, w = (torch.randn((rows, SIDE), dtype=torch.float16, device="cuda") for rows in (m, SIDE))
    return timer(torch.matmul, [(x, w.clone().T) for _ in range(rotation(w.nbytes))])


def int4():
    w = Weight(SIDE, SIDE, "int4")
    for way, ours, timer in (
        ("in a Python loop", w.loop_seconds, cuda_loop_seconds),
        ("replayed", w.replay_seconds, cuda_seconds),
    ):
        group = gpu_group("matmul", f"4-bit matmul, {way}")
        for m in 1, 16, 512:
            times = {"float_lab": ours(w.activations(m))}
            packed, dense = partial(torch_int4, timer, m, len(w.on_gpu)), partial(torch_dense, timer, m)
            times |= cuda_peers({"torch int4": packed, "torch dense": dense})
            times |= w.onnx_runtime(m) if way == "replayed" else {}
            group.add(f"{m} row{'s' * (m > 1)}, weight {SIDE} x {SIDE}", times)


def formats():
    group = gpu_group("matmul", "One row times a weight, by format", copy_rate=copy_rate())

    def measure(name):
        w = Weight(2 * SIDE, 2 * SIDE, name)
        group.add(name, {"float_lab": w.replay_seconds(w.activations(1))}, nbytes=w.q.nbytes)

    for name in FORMATS.split():
        attempt(name, partial(measure, name))


def sgemm():
    group = gpu_group("matmul", "float32 matmul (sgemm)")
    torch.set_float32_matmul_precision("highest")
    values = rng.standard_normal(4096 * 4096 + 1, np.float32)
    cases = [((), 4096, 4096, 4096), ((), 3001, 2049, 3005), ((96,), 512, 64, 512), ((), 128, 128, 128)]
    for batch, *sizes in cases:
        m, k, n = (size // 16 if SOFTWARE else size for size in sizes)
        a = values[: math.prod(batch) * m * k].reshape(*batch, m, k)
        b = values[-math.prod(batch) * k * n :].reshape(*batch, k, n)
        inputs = [(gpu.tensor(a), gpu.tensor(b))]
        np.testing.assert_allclose(gpu.sgemm(*inputs[0])[..., -1:, :], a[..., -1:, :] @ b, atol=1e-3 * k**0.5)
        times = {"float_lab": warm_seconds(gpu.sgemm, inputs)}

        def by_torch(a=a, b=b):
            return cuda_loop_seconds(torch.matmul, [(torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda())])

        times |= cuda_peers({"torch (cuBLAS)": by_torch})
        if has_webgpu():
            chains = 2, 2 + min(max(int(0.005 / times["float_lab"]), 8), 96)
            times |= each_peer({"ONNX Runtime": partial(op_seconds, "MatMul", [a, b], chains, runs=5, warm=WARM)})
        case = f"{''.join(f'{size} of ' for size in batch)}{m} x {k} by {k} x {n}"
        group.add(case, times, flops=2 * math.prod(batch) * m * k * n)


def packed_activations():
    group = gpu_group("matmul", "4-bit matmul with q8_0 activations")
    for m, *sizes in (512, 4096, 4096), (64, 4096, 4096), (300, 18944, 3584):
        n, k = (size // 16 if SOFTWARE else size for size in sizes)
        w = Weight(n, k, "int4")
        times = {"float_lab": w.loop_seconds(w.activations(m, "q8_0"))}
        times |= w.onnx_runtime(m, "float16", "float16 captured", "int8 captured")
        group.add(f"{m} rows, weight {n} x {k}", times)


if __name__ == "__main__":
    run(int4, formats, sgemm, packed_activations)
