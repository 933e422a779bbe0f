"""Other people's devices, buffers, textures and kernels; replay; the adapter report."""

import gc

import numpy as np
import pytest
import wgpu
from test_gpu_tensor import assert_same, random_view

import float_lab as fl
from float_lab import gpu
from float_lab.gpu.runtime import adapter as driver
from float_lab.gpu.runtime import transfer

A = np.arange(-12, 12, dtype=np.float32).reshape(4, 6)


def buffer_of(data, usage="STORAGE|COPY_SRC|COPY_DST"):
    return gpu.device().wgpu.create_buffer_with_data(data=data, usage=usage)


def texture_of(format, size=(7, 5, 1), usage="COPY_SRC|COPY_DST"):
    return gpu.device().wgpu.create_texture(size=size, format=format, usage=usage)


def test_running_on_the_users_device():
    usual, here = gpu.device(), gpu.tensor(A)
    mine = driver.choose_adapter().request_device_sync()
    buffer = mine.create_buffer_with_data(data=A, usage="STORAGE")
    with pytest.raises(ValueError, match="another wgpu device"):
        gpu.from_buffer(buffer)
    with gpu.use_device(mine):
        there = gpu.from_buffer(buffer, A.shape) * 2
        assert bytes(mine.queue.read_buffer(gpu.to_buffer(there.T))) == (2 * A.T).tobytes()
        with pytest.raises(ValueError, match="another device"):
            there + here
    assert gpu.device() is usual
    assert_same(there.T, 2 * A.T)
    with gpu.use_device(mine):
        assert_same(there + 1, 2 * A + 1)


@pytest.mark.parametrize("count", [1, 3, 4, 23, 24])
def test_wrapping_a_buffer_of_any_length(gpu_mode, count):
    values = A.ravel()[:count]
    buffer = buffer_of(values, "STORAGE")
    t = gpu.from_buffer(buffer)
    assert (t.buffer.raw is buffer) == (count % 4 == 0)
    assert_same(t, values)
    assert_same(t + t, 2 * values)


@pytest.mark.parametrize("name", ["bf16", "tf32"])
def test_wrapping_packed_values(name):
    q = fl.quantize(A, name)
    assert_same(gpu.from_buffer(buffer_of(q.parts["codes"]), A.shape, name), A)


def test_the_user_may_change_or_destroy_a_buffer_after_an_op():
    buffer = buffer_of(A)
    t = gpu.from_buffer(buffer, A.shape)
    doubled = t + t
    gpu.device().wgpu.queue.write_buffer(buffer, 0, 0 * A)
    buffer.destroy()
    for use in lambda: t + t, t.numpy, lambda: gpu.to_buffer(t):
        with pytest.raises(wgpu.GPUError, match="destroyed"):
            use()
    assert_same(doubled, 2 * A)


@pytest.mark.parametrize(
    ("format", "dtype", "channels"),
    [
        ("r32float", "f4", 1),
        ("rg32float", "f4", 2),
        ("rgba32float", "f4", 4),
        ("r16float", "f2", 1),
        ("rgba16float", "f2", 4),
        ("r8unorm", "u1", 1),
        ("rgba8unorm-srgb", "u1", 4),
        ("bgra8unorm", "u1", 4),
    ],
)
def test_textures_agree_with_wgpus_own_reads_and_writes(gpu_mode, format, dtype, channels):
    queue, size = gpu.device().wgpu.queue, (70, 5, 1)
    stored = np.random.default_rng(0).integers(0, 256, (5, 70, channels)).astype(dtype)
    values = (stored[..., [2, 1, 0, 3]] if format.startswith("bgra") else stored) / (255 if dtype == "u1" else 1)
    source, rows = texture_of(format, size), {"bytes_per_row": stored[0].nbytes}
    queue.write_texture({"texture": source}, stored, rows, size)
    np.testing.assert_allclose(gpu.from_texture(source), values, rtol=2e-7)
    target = gpu.to_texture(values, texture_of(format, size))
    assert bytes(queue.read_texture({"texture": target}, rows, size)) == stored.tobytes()


def destroyed(resource):
    resource.destroy()
    return resource


def mapped_buffer():
    return gpu.device().wgpu.create_buffer(size=16, usage="STORAGE", mapped_at_creation=True)


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda: gpu.use_device("cuda"), TypeError, "GPUDevice"),
        (lambda: gpu.from_buffer(A), TypeError, "GPUBuffer"),
        (lambda: gpu.from_buffer(buffer_of(A, "VERTEX")), ValueError, "STORAGE"),
        (lambda: gpu.from_buffer(buffer_of(A), (5, 5)), ValueError, "100 bytes; the buffer has 96"),
        (lambda: gpu.from_buffer(buffer_of(A), 4, "mxfp4"), ValueError, "scaled scheme"),
        (lambda: gpu.from_buffer(mapped_buffer()), ValueError, "mapped"),
        (lambda: gpu.from_texture(texture_of("r32uint")), ValueError, "r32uint"),
        (lambda: gpu.from_texture(texture_of("r32float", usage="COPY_DST")), ValueError, "COPY_SRC"),
        (lambda: gpu.from_texture(destroyed(texture_of("r32float"))), wgpu.GPUError, "destroyed"),
        (lambda: gpu.to_texture(A, texture_of("r32float")), ValueError, r"\(5, 7, 1\)"),
        (lambda: gpu.to_texture(np.ones((2, 2, 3))), ValueError, "1, 2 or 4 channels"),
        (lambda: gpu.kernel("return y(i);")(3, x=A[0]), ValueError, "wgsl:1:"),
        (lambda: gpu.kernel("return x(i);")(A.shape, x=A), ValueError, "does not fit"),
        (lambda: gpu.kernel("return 1.0;", index="i) {"), ValueError, "identifier"),
        (lambda: gpu.kernel("return f32(n);")(1, n=1 << 40), ValueError, "parameters"),
        (lambda: gpu.elementwise("x", **{"x;": A}), ValueError, "identifier"),
        (lambda: gpu.record(round, A), TypeError, "round"),
        (lambda: gpu.record(lambda x: 3, A), TypeError, "returns tensors"),
        (lambda: gpu.record(lambda x: x + (x + 1).numpy(), A), RuntimeError, "cannot read values"),
        (lambda: gpu.record(gpu.to_texture, A), RuntimeError, "outside gpu.record"),
        (lambda: gpu.record(lambda x: gpu.record(gpu.tensor, x), A), RuntimeError, "inside a recorded"),
        (lambda: gpu.record(gpu.tensor, A)(A.T), ValueError, r"\(4, 6\).*\(6, 4\)"),
    ],
)
def test_misuse_raises_and_leaves_the_device_working(use, error, message):
    with pytest.raises(error, match=message):
        use()
    assert_same(gpu.tensor(A) + 1, A + 1)


@pytest.mark.parametrize("count", [3, 8])
def test_an_own_expression_sees_single_values_under_any_names(count):
    x = A.ravel()[10 : 10 + count]
    assert_same(
        gpu.elementwise("max(item, 0.0) + length(result) * rest // note", item=x, result=x, rest=2),
        x.clip(0) + 2 * abs(x),
    )


def test_own_kernel_on_views_with_numbers_and_helpers(gpu_mode):
    a, x = random_view(np.random.default_rng(1), (5, 9))
    shifted = gpu.kernel(
        "return twice(x(row, column + by)) * gain + f32(x_shape[1]) * z();",
        index="row, column",
        helpers="fn twice(v: f32) -> f32 { return v + v; }",
    )
    expected = np.pad(a, ((0, 0), (2, 0)))[:, :9] * 0.5 + 9
    assert_same(shifted(x.shape, x=x, by=-2, gain=0.25, z=np.ones(())), expected)
    assert shifted((0, 9), x=x, by=0, gain=1.0, z=x[0, 0]).shape == (0, 9)


@pytest.mark.parametrize(("name", "axis"), [("tf32", None), ("e4m3fn", None), ("nvfp4", None), ("int4", 0)])
def test_own_kernel_reads_packed_tensors(gpu_mode, name, axis):
    q = fl.quantize(np.random.default_rng(2).normal(size=(35, 2, 37)), name, axis=axis)
    result = gpu.kernel("return w(i, j, k) + v(i, j, k);", "i j k")(q.shape, w=q, v=q)
    np.testing.assert_allclose(result, 2 * q.dequantize(), rtol=3e-7)


def test_own_kernel_and_the_binding_limit(small_bindings):
    ramp = gpu.kernel("return f32(i * 300 + j);", "i, j")((200, 300))
    assert_same(ramp, np.arange(60_000, dtype=np.float32).reshape(200, 300))
    first = gpu.kernel("return x(i, 0);")
    assert first(2, x=ramp[198:]).numpy().tolist() == [59_400, 59_700]
    with pytest.raises(ValueError, match="slices"):
        first(2, x=ramp)


def test_a_long_loop_is_right_or_raises():
    total = gpu.kernel("var sum = 0.0; for (var k = 0; k < x_shape[0]; k++) { sum += x(k); } return sum;", index="")
    assert float(total((), x=np.ones(50_000))) == 50_000
    try:
        assert float(total((), x=np.ones(100_000))) == 100_000
    except RuntimeError as error:
        assert "65,535 iterations" in str(error) and gpu.device().loop_limit < 100_000


def test_replay_matches_a_direct_call_and_keeps_earlier_results(gpu_mode):
    rng = np.random.default_rng(3)
    bias = gpu.tensor(rng.normal(size=6))

    def chain(x, y):
        h = gpu.clamp(x * y + bias, -1, 1)
        for k in range(5):
            h = gpu.saxpy(0.5, h, np.full(6, k)) - h[::-1]
        return {"h": h.T, "rest": (x, bias, [gpu.max_pool(h, 2).unpack(1)])}

    replay = gpu.record(chain, bias.broadcast_to((4, 6)), bias)
    inputs = [(random_view(rng, (4, 6))[1], random_view(rng, (6,))[1]) for _ in range(3)]
    for args, result in [(args, replay(*args)) for args in inputs]:
        direct = chain(*args)
        assert_same(result["h"], direct["h"].numpy())
        assert_same(result["rest"][0], args[0].numpy())
        assert_same(result["rest"][1], bias.numpy())
        assert_same(result["rest"][2][0].rgba(), direct["rest"][2][0].rgba().numpy())


def test_replay_tells_apart_inputs_that_were_one_tensor():
    x = gpu.tensor(A)
    assert_same(gpu.record(lambda a, b: a - 2 * b + x, x, x)(A + 1, 3 * A), 1 - 4 * A)


def test_replay_inside_a_recording_and_past_the_binding_limit(small_bindings):
    a = np.arange(40_000, dtype=np.float32).reshape(200, 200)
    inner = gpu.record(lambda x: (x + 1).T * 2 - 1, 0 * a)
    assert_same(gpu.record(lambda x: inner(inner(x)), 0 * a)(a), 4 * a + 3)


def test_replay_of_matmuls_on_packed_inputs():
    rng = np.random.default_rng(4)
    (x, w), (y, v) = ((rng.normal(size=(3, 64)), fl.quantize(rng.normal(size=(8, 64)), "int4")) for _ in range(2))

    def layer(x, w):
        h = x @ w.T
        return gpu.quantize(h @ h.T, "bf16")

    assert_same(gpu.record(layer, x, w)(y, v), layer(gpu.tensor(y), gpu.tensor(v)).numpy())


def test_replay_repeats_the_checks_on_values():
    replay = gpu.record(lambda x: gpu.quantize(x * 2, "fp16"), A)
    with pytest.raises(ValueError, match="fp16"):
        replay(A * 1e4)
    assert_same(replay(A + 1), 2 * A + 2)


def test_replay_restarts_an_uploaded_accumulator():
    source = "@compute @workgroup_size(1) fn main() { total[0] += x[0]; }"

    def add_to_ten(x):
        total = transfer.upload(np.float32([10]))
        gpu.Kernel(source, {"x": "f32"}, {"total": "f32"})(1, [x.buffer, total])
        return gpu.Tensor(total, ())

    replay = gpu.record(add_to_ten, 5)
    assert [float(replay(value)) for value in (1, 2)] == [11, 12]


def test_a_long_replay_holds_little_memory():
    def chain(x):
        for _ in range(50):
            x = x + 1
        return x

    x = gpu.tensor(np.zeros(1 << 14))
    gc.collect()
    before = gpu.memory().in_use
    replay = gpu.record(chain, x)
    assert gpu.memory().in_use - before < 3 * x.nbytes
    assert replay(x).numpy().min() == 50


def test_a_long_replay_is_right_whether_the_gpu_is_idle_or_busy():
    def chain(x):
        for step in range(300):
            x = x + step
        return x

    replay, batch = gpu.record(chain, np.zeros(1 << 14)), gpu.device().batch
    gpu.synchronize()
    assert set(replay(replay(replay(np.ones(1 << 14)))).numpy()) == {1 + 3 * sum(range(300))}
    assert gpu.device().batch == batch


def test_the_adapter_report():
    reports = gpu.list_adapters()
    (chosen,) = [report for report in reports if report.chosen]
    device = gpu.device()
    assert (chosen.name, chosen.error) == (device.name, None)
    assert chosen.subgroup_size in ((4, 8, 16, 32, 64, 128) if "subgroup" in device.features else (0,))
    assert chosen.limits.items() <= device.limits.items()
    verdicts = {conversion.name: conversion.verdict for conversion in chosen.conversions}
    for relied_on in ("int8 to float32", "subnormals in a bitcast", "rounding of a sum", "rounding of a product"):
        assert verdicts[relied_on] == "exact"
    nans = np.arange(0x7C01, 0x8000, dtype=np.uint32)
    unpacked = gpu.elementwise("unpack2x16float(bitcast<u32>(x)).x", x=nans.view("f4")).numpy()
    kept = np.array_equal(unpacked.view(np.uint32), nans << 13 | 0x7F800000)
    assert (verdicts["fp16 NaN payloads"] == "exact") == kept


def test_own_kernel_takes_operands_named_id_and_thread():
    ramp = gpu.kernel("return f32(id * i) + thread;")
    assert ramp(3, id=2, thread=0.5).numpy().tolist() == [0.5, 2.5, 4.5]


def test_replay_says_which_inputs_it_needs():
    x = np.ones((2, 4), np.float32)
    with pytest.raises(ValueError, match=r"inputs \[\(2, 4\)\], got \[\(2, 4\) in int4 along axis 0\]"):
        gpu.record(lambda t: t + 1, x)(fl.quantize(x, "int4", axis=0))


def test_a_buffer_needs_no_usage_but_storage():
    def wrapped(x, fmt):
        return gpu.from_buffer(gpu.device().wgpu.create_buffer_with_data(data=x, usage="STORAGE"), x.shape, fmt)

    x = np.arange(16, dtype=np.float32).reshape(4, 4)
    t, w = wrapped(x, "fp32"), wrapped(x.astype(np.float16), "fp16")
    assert np.array_equal(t[1], x[1]) and np.array_equal(gpu.from_buffer(gpu.to_buffer(t), (4, 4)), x)
    assert np.array_equal(w.quantized(), x)
    assert np.array_equal(gpu.record(gpu.linear, t, w)(t, w), x @ x.T)
    with pytest.raises(fl.QuantizeError, match="overflows"):
        gpu.quantize(t, "e2m1")


def test_to_buffer_fills_a_buffer_of_yours():
    raw, x = gpu.device().wgpu, np.arange(1, 17, dtype=np.float32).reshape(4, 4)
    mine = raw.create_buffer_with_data(data=np.full(20, 7, np.float32), usage="STORAGE|COPY_SRC|COPY_DST")
    assert gpu.to_buffer(x, buffer=mine) is mine
    gpu.to_buffer(gpu.from_buffer(mine, (4, 4))[1:], buffer=mine)
    assert np.frombuffer(raw.queue.read_buffer(mine), np.float32).tolist() == [*x[1:].flat, *x[3], 7, 7, 7, 7]
    with pytest.raises(ValueError, match="the buffer has 80"):
        gpu.to_buffer(np.ones(21), buffer=mine)
    with pytest.raises(ValueError, match="COPY_DST"):
        gpu.to_buffer(x, buffer=raw.create_buffer(size=64, usage="VERTEX"))
    gone = raw.create_buffer(size=64, usage="VERTEX|COPY_DST")
    gone.destroy()
    with pytest.raises(wgpu.GPUError, match="destroyed"):
        gpu.to_buffer(x, buffer=gone)


def test_own_kernel_starts_each_value_with_fresh_private_variables():
    counter = gpu.kernel("calls += 1.0; return calls;", helpers="var<private> calls: f32;")
    assert np.array_equal(counter(2000), np.ones(2000))


def test_own_kernel_may_have_a_constant_named_nearest_even():
    mode = gpu.kernel("return f32(NEAREST_EVEN);", helpers="const NEAREST_EVEN = 3u;")
    assert mode(1).numpy() == 3
