"""What the benchmarks of `gpu.linear` share."""

import time

import numpy as np
from gpu_timing import gpu_seconds
from ort_support import has_webgpu, op_seconds

import float_lab as fl
from float_lab import gpu
from float_lab.gpu.matmul.linear import packed_weight
from float_lab.gpu.matmul.tuning import copies
from float_lab.schemes.layout import Layout

rng = np.random.default_rng(0)
PERIOD = 128


class Weight:
    """A random `(n, k)` weight. Its rows repeat, which no kernel can exploit, so that it is quick to make and check."""

    def __init__(self, n, k, fmt):
        values = rng.standard_normal((PERIOD, k), np.float32)
        few = fl.quantize(values if getattr(fl.get_format(fmt), "signed", True) else abs(values), fmt, saturate=True)
        layout = Layout.of((n, k), few.format)
        self.q = fl.Quantized(
            layout, {part: np.resize(few.parts[part], size) for part, size in layout.part_nbytes.items()}
        )
        self.values, self.on_gpu = np.float64(few.dequantize()), copies(gpu.tensor(self.q))

    def seconds(self, m, timer=gpu_seconds, warm=0.0, **options):
        """The time of `gpu.linear` on `m` rows, once the first and last rows of the result have been checked."""
        n, k = self.q.shape
        x = rng.standard_normal((m, k), np.float32)
        on_gpu, step = gpu.tensor(x), max(m - 1, 1)
        exact = (x[::step] @ self.values.T)[:, np.arange(n) % PERIOD]
        y = gpu.linear(on_gpu, self.on_gpu[-1], **options)[::step].numpy()
        assert abs(y - exact).max() <= 1e-5 * abs(exact).max()
        warmed = time.perf_counter() + warm  # an idle GPU has lowered its clocks
        while time.perf_counter() < warmed:
            gpu.linear(on_gpu, self.on_gpu[0], **options)
        return timer(lambda w: gpu.linear(on_gpu, w, **options), [(w,) for w in self.on_gpu], repeats=3)

    def transposed_seconds(self, m):
        """The time of `gpu.linear` on the weight's transpose, whose blocks lie down its columns."""
        n = self.q.shape[0]
        x = rng.standard_normal((m, n), np.float32)
        on_gpu, weights = gpu.tensor(x), [(packed_weight(w.T),) for w in self.on_gpu]
        exact = np.float64(x).reshape(m, -1, PERIOD).sum(1) @ self.values
        assert abs(gpu.linear(on_gpu, *weights[0]).numpy() - exact).max() <= 1e-5 * abs(exact).max()
        return gpu_seconds(lambda w: gpu.linear(on_gpu, w), weights, repeats=3)

    def onnx_runtime(self, m, dtype=np.float32, rotate=1, warm=0.0):
        """{name: seconds} for MatMulNBits on the WebGPU provider, or nothing where that cannot run."""
        if not has_webgpu():
            return {}
        (n, k), operands = self.q.shape, self.q.to_onnx()
        x = rng.standard_normal((m, k), np.float32).astype(dtype)
        inputs = [x, [operands["b"]] * rotate, [operands["scales"].astype(dtype)] * rotate]
        extra = int(np.clip(2e11 / (m * n * k), 4, 128))
        attributes = dict(K=k, N=n, bits=operands["bits"], block_size=operands["block_size"])
        seconds = op_seconds(
            "MatMulNBits", inputs, chains=(rotate + 1, rotate + 1 + extra), runs=3, warm=warm, **attributes
        )
        return {f"ONNX Runtime f{8 * x.itemsize}": seconds}
