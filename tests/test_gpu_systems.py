"""Adapters other than the one at hand: a faulty one, one with fast math, and one under a watchdog."""

import numpy as np
import pytest
import wgpu

import float_lab as fl
from float_lab import gpu
from float_lab.gpu.runtime import adapter, wgpu_private
from float_lab.gpu.runtime.device import Device


def fresh_device():
    return Device(adapter.request_device(adapter.choose_adapter()))


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_opengl_is_never_chosen(monkeypatch):
    class OpenGL:
        def __init__(self):
            self.info = {"device": "a card", "backend_type": "OpenGL", "adapter_type": "DiscreteGPU"}

    real = wgpu.gpu.enumerate_adapters_sync()
    monkeypatch.setattr(wgpu.gpu, "enumerate_adapters_sync", lambda: [OpenGL(), *real])
    assert not adapter.is_opengl(adapter.choose_adapter())
    monkeypatch.setattr(wgpu.gpu, "enumerate_adapters_sync", lambda: [OpenGL()])
    with pytest.raises(gpu.NoAdapterError, match="OpenGL"):
        adapter.choose_adapter()


def test_a_device_that_misreads_its_parameters_is_refused(monkeypatch):
    faulty = fresh_device()
    monkeypatch.setattr(faulty, "stash", lambda data, stash=faulty.stash: stash(data[:12] + data[16:] + bytes(4)))
    mesa = [a for a in adapter.ranked_adapters() if adapter.is_opengl(a) and "llvmpipe" in a.info["device"]]
    for target in [faulty, *(a.request_device_sync() for a in mesa)]:  # Mesa's OpenGL really has this fault
        with gpu.use_device(target):
            for _ in range(2):
                with pytest.raises(RuntimeError, match=r"gives wrong results.*(settings.adapter|driver)"):
                    (gpu.tensor([0, 1, 2, 3]) + 1).numpy()


def test_the_first_kernel_may_be_recorded():
    with gpu.use_device(fresh_device()):
        replay = gpu.record(lambda x: x + 1, gpu.tensor([1, 2]))
        assert replay(gpu.tensor([5, 6])).numpy().tolist() == [6, 7]


@pytest.mark.parametrize("fmt", ["int4", "int2_asym", "int8_asym", "q4_1", "mxint8", "int3:fp16:32:amax"])
def test_integers_decode_without_float_tricks(fmt):
    q, loader = fl.quantize(normal(4, 32), fmt), gpu.Loader("w", fmt, fast_math=True)
    main = """@compute @workgroup_size(128)
        fn main(@builtin(local_invocation_index) i: u32) { out[i] = w_value(i, i / 32u); }"""
    out = gpu.Tensor.empty(q.shape)
    gpu.Kernel(loader.source + main, loader.bindings, {"out": "f32"})(1, [*gpu.tensor(q).parts.values(), out.buffer])
    assert "(one *" not in loader.source and np.allclose(out.numpy(), q.dequantize(), rtol=0, atol=1e-6)


def test_fast_math_gets_the_same_bits():
    target, x = fresh_device(), normal(64, 96)
    target.fast_math = True
    with gpu.use_device(target):
        for fmt in ("bf16", "nvfp4", "q4_1"):
            assert np.array_equal(gpu.dequantize(gpu.quantize(x, fmt)).numpy(), fl.round_to(x, fmt))
    assert not target.rounds_to_nearest


def test_a_long_product_is_submitted_in_parts(monkeypatch):
    target, a, w, sizes = fresh_device(), normal(256, 128), fl.quantize(normal(192, 128), "q4_0"), []
    target.max_work, encode = 1 << 20, wgpu_private.encode
    with gpu.use_device(target):
        x, b = gpu.tensor(a) * 1, gpu.tensor(w.dequantize().T) * 1
        gpu.synchronize()
        monkeypatch.setattr(wgpu_private, "encode", lambda raw, todo: sizes.append(len(todo)) or encode(raw, todo))
        product = gpu.sgemm(x, b)
        assert len(sizes) >= a.size * 192 / target.max_work and max(sizes) <= 2
        assert np.allclose(product.numpy(), a @ w.dequantize().T, atol=1e-3)
