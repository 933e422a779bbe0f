"""Reductions, softmax, norms, attention and packed activations, beside a copy, torch and ONNX Runtime."""

import numpy as np
import torch
import torch.nn.functional as F
from gpu_timing import copy_rate, cuda_seconds, gpu_seconds, wall_seconds
from harness import report, save, wanted
from linear_support import PERIOD, Weight
from ort_support import has_webgpu, run_op

from float_lab import gpu

rng, CUDA = np.random.default_rng(0), torch.cuda.is_available()
SHRINK = 1 if not gpu.device().is_software else 64


def compare(group, case, ours, theirs, arrays, nbytes=None):
    """Check `ours` against `theirs`, which is torch, and time both. `nbytes` is the least that must be moved."""
    tensors, peers = [gpu.tensor(a) for a in arrays], {}
    given = [torch.from_numpy(a).to("cuda" if CUDA else "cpu") for a in arrays]
    found, expected = ours(*tensors), theirs(*given)
    corner = np.s_[..., :: max(found.shape[-1] // 50, 1)] if found.ndim else ()
    assert np.allclose(found[corner].numpy(), expected[corner].cpu().numpy(), rtol=1e-3, atol=1e-4), case
    if CUDA:
        peers["torch"] = cuda_seconds(theirs, [given], repeats=1)
    aim = dict(against="copy", target=0.85, work=nbytes / 1e9, unit="GB/s") if nbytes else {}
    peers |= {"copy": nbytes / copy_rate()} if nbytes else {}
    report(group, case, gpu_seconds(ours, [tensors], repeats=1), peers, **aim)


pool = rng.random(1 << 27 >> (SHRINK > 1) * 5, np.float32) if wanted("reductions") or wanted("norms") else None


def array(rows, columns):
    rows = max(rows // SHRINK, 2)
    return pool[: rows * columns].reshape(rows, columns)


for name, shape, axis in [
    ("sum", (10_000, 10_001), None),
    ("sum", (10_000, 10_001), 0),
    ("sum", (10_000, 10_001), 1),
    ("mean", (1_000_000, 96), 1),
    ("mean", (1_000_000, 96), 0),
    ("sum", (30_000_000, 3), 1),
    ("max", (25_000, 4096), 1),
    ("argmax", (800, 128_256), 1),
    ("var", (25_000, 4096), 1),
    ("var", (25_000, 4096), 0),
] * wanted("reductions"):
    x, peer = array(*shape), dict(max=torch.amax, var=lambda x, axis: x.var(axis, correction=0)).get(name)
    moved = x.nbytes * (1 + (0 if axis is None else 1 / x.shape[axis]))
    compare(
        "reductions",
        f"{name} of {x.shape[0]:,} x {x.shape[1]:,}, {({None: 'whole', 0: 'each column', 1: 'each row'})[axis]}",
        lambda t, name=name, axis=axis: getattr(t, name)(axis),
        lambda t, name=name, axis=axis, peer=peer: (peer or getattr(torch, name))(t, axis),
        [x],
        moved,
    )

NORMS = {
    "softmax": (lambda x, w: gpu.softmax(x), lambda x, w: x.softmax(-1)),
    "softmax down the columns": (lambda x, w: gpu.softmax(x, 0), lambda x, w: x.softmax(0)),
    "RMS norm": (gpu.rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-5)),
    "layer norm": (lambda x, w: gpu.layer_norm(x, w, w), lambda x, w: F.layer_norm(x, w.shape, w, w)),
}
for name, shape in [
    ("RMS norm", (25_000, 4096)),
    ("RMS norm", (170_000, 576)),
    ("RMS norm", (800_000, 128)),
    ("layer norm", (130_000, 768)),
    ("layer norm", (8000, 12_288)),
    ("softmax", (100_000, 1001)),
    ("softmax", (3000, 32_000)),
    ("softmax", (800, 128_256)),
    ("softmax down the columns", (1000, 100_000)),
] * wanted("norms"):
    x = array(*shape)
    compare("softmax and norms", f"{name}, {x.shape[0]:,} x {x.shape[1]:,}", *NORMS[name], [x, x[0]], 2 * x.nbytes)

for heads, key_heads, length, size in [(32, 8, 2048, 128), (9, 3, 3001, 64), (12, 12, 512, 64)] * wanted("attention"):
    q, k, v = (rng.standard_normal((1, h, length // SHRINK, size), np.float32) for h in (heads, key_heads, key_heads))
    compare(
        "causal attention in float32",
        f"{length:,} tokens, {heads} heads of {size}",
        lambda q, k, v: gpu.attention(q, k, v, causal=True),
        # torch's fused float32 kernel does not take grouped heads, so it is given the keys repeated.
        lambda q, *kv: F.scaled_dot_product_attention(
            q, *(x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in kv), is_causal=True
        ),
        [q, k, v],
    )

for m, k, n, fmt in [
    (512, 4096, 4096, "q8_0"),
    (512, 4096, 4096, "int8_row"),
    (64, 4096, 4096, "q8_0"),
    (300, 3584, 18944, "q8_0"),
    (2000, 1536, 576, "q8_0"),
] * wanted("packed activations"):
    w, x = Weight(n, k, "int4"), rng.standard_normal((max(m // SHRINK, 17), k), np.float32)
    plain, packed, weights = gpu.tensor(x), gpu.quantize(x, fmt), [(each,) for each in w.on_gpu]

    def error(y, x, w=w):
        exact = np.float64(x) @ w.values.T
        return np.linalg.norm(y[:, :PERIOD] - exact) / np.linalg.norm(exact)

    y = gpu.linear(packed, w.on_gpu[0]).numpy()
    errors = {"float_lab, from the packed activations": error(y, packed.numpy()), "from the originals": error(y, x)}
    assert error(y, packed.numpy()) < 1e-6
    if has_webgpu():
        given, sizes = w.q.to_onnx(), dict(K=k, N=n, bits=4, block_size=32)
        y = run_op("MatMulNBits", [np.float16(x), given["b"], np.float16(given["scales"])], webgpu=True, **sizes)
        errors["ONNX Runtime f16"] = error(y, np.float16(x))
    print("relative error:", ", ".join(f"{name} {value:.1e}" for name, value in errors.items()))
    peers = w.onnx_runtime(len(x), np.float16, warm=0.1)
    aim = dict(against="ONNX Runtime f16", target=1) if peers else {}
    peers["float_lab on float32 activations"] = wall_seconds(lambda w, x=plain: gpu.linear(x, w), weights, repeats=1)
    ours = wall_seconds(lambda w, x=packed: gpu.linear(x, w), weights, repeats=3)
    report("packed activations", f"{len(x):,} rows of {fmt}, weight {n:,} x {k:,}", ours, peers, **aim)

save("gpu_nn", gpu.device().name)
