"""`gpu.linear` on the layers of real models, and on ragged ones, beside ONNX Runtime's float32 WebGPU kernel.

Our weights are rotated out of the cache. ONNX Runtime keeps one, which can only help it.
"""

from harness import report, save, wanted
from linear_support import Weight

from float_lab import gpu

LAYERS = {  # (K, N)
    "SmolLM2": [(576, 1536), (1536, 576), (576, 49152)],
    "GPT-2": [(768, 3072), (3072, 768), (768, 50257)],
    "Llama 2": [(4096, 11008), (11008, 4096)],
    "ragged": [(4099, 1001)],
}

for model, layers in LAYERS.items():
    for k, n in layers * wanted(model):
        w = Weight(n, k, "int4")
        for m in (1, 6, 100, 2048):
            peers = w.onnx_runtime(m)
            report("int4 layers", f"{model} M={m} K={k} N={n}", w.seconds(m), peers, target=1 if peers else None)
        save("gpu_linear_shapes", gpu.device().name)  # as it goes: compiling for each shape makes this a long run
