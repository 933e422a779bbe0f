"""Slow checks of the GPU codec: every float32, and a real checkpoint."""

import os

import ml_dtypes
import numpy as np
import pytest

import float_lab as fl
from float_lab import gpu
from float_lab.core.threads import map_spans

pytestmark = pytest.mark.slow

COUNTING = """
@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let i = (group.x + params.first_group.x) * 256u + thread;
    out[i] = params.start + i;
}"""


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_every_float32(dtype):
    f, batch = fl.get_format(dtype), 1 << 25
    counting = gpu.Kernel(COUNTING, writes={"out": "u32"}, params={"start": "u32"})

    def mismatches(start):
        t = gpu.Tensor.empty((batch,))
        counting(batch // 256, [t.buffer], [start])
        codes = gpu.quantize(t, f, check=False).quantized().codes

        def compare(a, b):
            x = np.arange(start + a, start + b, dtype=np.uint32).view(np.float32)
            with np.errstate(all="ignore"):
                # Rounding keeps the order, so equal ends settle a span. NumPy is very slow where fp16 overflows.
                first, last = x[[0, -1]].astype(dtype)
                expected = np.full(x.size, first) if first == last else x.astype(dtype)
                differ = codes[a:b] != expected.view(f.code_dtype)  # allowed only between two NaN
                return np.count_nonzero(~(np.isnan(expected[differ]) & np.isnan(codes[a:b][differ].view(dtype))))

        return sum(map_spans(compare, batch, 1 << 19))

    assert sum(map(mismatches, range(0, 2**32, batch))) == 0


@pytest.fixture
def checkpoint(tmp_path):
    """all-MiniLM-L6-v2 in NVFP4. On a machine without a network, MINILM_H5 names a file converted elsewhere."""
    if path := os.environ.get("MINILM_H5"):
        return path
    from huggingface_hub import hf_hub_download

    fl.convert(
        hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"), tmp_path / "m.h5", "nvfp4"
    )
    return tmp_path / "m.h5"


def test_a_real_checkpoint_is_loaded_decoded_and_multiplied(checkpoint):
    on_gpu, on_host = gpu.load(checkpoint), fl.load(checkpoint)
    matrices = [name for name, w in on_gpu.items() if isinstance(w, gpu.PackedTensor)]
    assert len(on_gpu) == 103 and len(matrices) == 40
    for name, w in on_gpu.items():
        assert gpu.dequantize(w).numpy().tobytes() == np.asarray(on_host[name]).tobytes()
    for name in matrices:
        w = on_host[name].dequantize().astype(np.float64)
        x = np.random.default_rng(0).standard_normal((5, w.shape[1]), np.float32)
        for product in (gpu.linear(x, on_gpu[name]), gpu.sgemm(x, gpu.dequantize(on_gpu[name]).T)):
            assert np.linalg.norm(product.numpy() - x @ w.T) < 1e-6 * np.linalg.norm(x @ w.T)
