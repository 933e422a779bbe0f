"""The generated WGSL decodes to the CPU's bits."""

import ml_dtypes
import numpy as np
import pytest
from gpu_formats import ODD_FORMATS, ODD_SCHEMES, random_formats, some

import float_lab as fl
from float_lab import gpu
from float_lab.formats.names import format_dtype
from float_lab.gpu.codec import f16_to_f32 as halves
from float_lab.gpu.runtime.transfer import download, upload
from float_lab.gpu.wgsl.loader import best_run
from float_lab.gpu.wgsl.softfloat import arithmetic
from float_lab.schemes.layout import Layout
from float_lab.schemes.lookup import SCHEMES

FORMATS = [f for f in fl.list_formats() if isinstance(f, fl.Format)]


def assert_same_bits(ours, expected):
    assert ours.shape == expected.shape
    np.testing.assert_array_equal(ours.view(np.uint32), expected.view(np.uint32))


def every_code(f):
    if f.bits <= 19:
        return np.arange(1 << f.bits, dtype=f.code_dtype)
    return np.random.default_rng(0).integers(0, 1 << f.bits, 1 << 19, dtype=f.code_dtype)


def random_bytes(shape, fmt, axis=None):
    """A packed tensor of noise, whose scales are subnormal, huge, infinite and NaN as well."""
    layout, rng = Layout.of(shape, fl.get_format(fmt), axis), np.random.default_rng(0)
    return fl.Quantized(layout, {part: rng.integers(0, 256, n, np.uint8) for part, n in layout.part_nbytes.items()})


@pytest.mark.parametrize("f", [*some(FORMATS, 2), *ODD_FORMATS, *some(random_formats(60), every=30)], ids=str)
def test_every_code(f):
    codes = every_code(f)
    ours = gpu.dequantize(fl.Quantized.from_codes(codes, f)).numpy()
    assert_same_bits(ours, fl.decode(codes, f))
    if (dtype := format_dtype(f)) is not None:
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(ours, codes.view(dtype).astype(np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp24", "pxr24"])
def test_every_24_bit_code(name):
    codes = np.arange(1 << 24, dtype=np.uint32)
    assert_same_bits(gpu.dequantize(fl.Quantized.from_codes(codes, name)).numpy(), fl.decode(codes, name))


@pytest.mark.parametrize("scheme", some([*SCHEMES.values(), *ODD_SCHEMES], every=4), ids=str)
def test_any_bytes_of_a_scheme(scheme):
    q = random_bytes((300, 384), scheme)
    assert_same_bits(gpu.dequantize(q).numpy(), q.dequantize())


def test_shapes_and_axes(gpu_mode):
    for shape, axis in [
        ((), None),
        ((0, 5), None),
        ((7, 101), None),
        ((5, 36), None),
        ((33, 2, 3), 0),
        ((2, 64, 3), 1),
    ]:
        q = random_bytes(shape, "int4_asym", axis)
        assert_same_bits(gpu.dequantize(q).numpy(), q.dequantize())


def test_a_format_past_float32_is_refused():
    with pytest.raises(ValueError, match="float32, which cannot hold every value of e9m6"):
        gpu.dequantize(fl.quantize([1.0], "e9m6"))


@pytest.mark.parametrize("name, reference", [("product", np.multiply), ("sum", np.add), ("quotient", np.divide)])
def test_exact_arithmetic(name, reference):
    rng, count = np.random.default_rng(0), 1 << 18
    a, b = pair = rng.integers(0, 2**32, (2, count), np.uint32) & ~np.uint32(0) << rng.integers(
        0, 24, (2, count), np.uint32
    )
    for share, keep, add in [(0.15, 0x81FFFFFF, 0), (0.02, 0x80000000, 0), (0.02, 0xFFFFFFFF, 0x7F800000)]:
        pair[...] = np.where(rng.random(pair.shape) < share, pair & keep | add, pair)
    b[::3] = b[::3] & 0x83FFFFFF | a[::3] & 0x7C000000
    main = f"""@compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3<u32>) {{
        out[id.x] = vec2({name}(a[id.x], b[id.x]), exact_{name}(a[id.x], b[id.x])); }}"""
    out = gpu.device().allocate(8 * count)
    kernel = gpu.Kernel(
        arithmetic(gpu.device().rounds_to_nearest) + main, {"a": "u32", "b": "u32"}, {"out": "vec2<u32>"}
    )
    kernel(count // 64, [upload(a), upload(b), out])
    with np.errstate(all="ignore"):
        expected = reference(a.view(np.float32), b.view(np.float32))
    for ours in download(out).view(np.float32).reshape(-1, 2).T:
        assert_same_bits(ours, np.where(np.isnan(expected), np.float32("nan"), expected))


LOADED = [*FORMATS, *ODD_FORMATS, *(s for s in SCHEMES.values() if s.block_size in (16, 32)), ODD_SCHEMES[1]]


@pytest.mark.parametrize(
    "fmt, native_half",
    [(SCHEMES["q6_k"], False), *some([(f, half) for half in (True, False) for f in LOADED], every=11)],
    ids=str,
)
def test_the_loader_in_a_kernel_of_ones_own(fmt, native_half):
    if isinstance(fmt, fl.Format):
        q = fl.Quantized.from_codes(np.resize(every_code(fmt)[:: 1 if fmt.bits <= 16 else 7], 1 << 16), fmt)
    else:
        q = fl.quantize(np.random.default_rng(0).standard_normal(1 << 16), fmt)
    run, block = best_run(fmt), q.layout.block
    loader = gpu.Loader("w", fmt, run, native_half=native_half and gpu.Loader("w", fmt).native_half)
    main = f"""@compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3<u32>) {{
        let i = id.x * {run}u;
        var aligned = w_values(w_fetch(id.x), w_block(i / {block}u));
        var anywhere = w_values(w_fetch_at(i), w_block(i / {block}u));
        for (var j = 0u; j < {run}u; j++) {{
            out[i + j] = vec4(aligned[j / 4u][j % 4u], anywhere[j / 4u][j % 4u], vec2(w_value(i + j, i / {block}u)));
        }} }}"""
    out = gpu.Tensor.empty((1 << 16, 4))
    kernel = gpu.Kernel(loader.source + main, loader.bindings, {"out": "vec4<f32>"})
    kernel((1 << 10) // run, [*map(gpu.tensor(q).parts.get, q.layout.fields), out.buffer])
    for ours in out.numpy().T:
        np.testing.assert_allclose(ours, q.dequantize(), rtol=2e-7, atol=2e-38)


def test_loader_arguments():
    assert gpu.Loader("w", "MXFP4") == gpu.Loader("w", fl.get_format("mxfp4"))
    with pytest.raises(ValueError, match="identifier"):
        gpu.Loader("w() {}", "bf16")
    with pytest.raises(ValueError, match="multiple of 4"):
        gpu.Loader("w", "bf16", run=6)


@pytest.mark.parametrize(
    "data, expected",
    [
        (b"\x00\xc0", [-2]),
        (bytearray(b"\x00\xc0"), [-2]),
        (memoryview(b"\x00\xc0\x00\x3c"), [-2, 1]),
        (b"", []),
        (np.uint8([9, 0, 0xC0])[1:], [-2]),
        (np.uint16([0xC000]), [-2]),
        (np.array([0xC000], ">u2"), [-2]),
        (np.uint32([0xBE00C000]), [-2, -1.5]),
        (np.array([0xC0000000], ">u4"), [0, -2]),
        (np.uint16([0x7C00, 0x7E00, 0x0001]), [np.inf, np.nan, 2**-24]),
        (np.float16([[1, 2], [3, 4]]).T, [[1, 3], [2, 4]]),
    ],
)
def test_f16_to_f32(data, expected):
    assert_same_bits(gpu.f16_to_f32(data), np.float32(expected))


def test_f16_to_f32_errors():
    with pytest.raises(ValueError, match="alignment"):
        gpu.f16_to_f32(b"abc")
    for data, kind in [(["a"], "list"), (np.ones(2), "float64"), (np.ones(2, ml_dtypes.bfloat16), "bfloat16")]:
        with pytest.raises(TypeError, match=f"type.*{kind}"):
            gpu.f16_to_f32(data)


def test_f16_to_f32_in_slabs(small_bindings, monkeypatch):
    monkeypatch.setattr(halves, "SLAB", 30001)
    codes = np.arange(70001).astype(np.uint16)
    assert_same_bits(gpu.f16_to_f32(codes), codes.view(np.float16).astype(np.float32))


@pytest.mark.slow
def test_f16_to_f32_of_2_gb():
    period = np.arange(65521, dtype=np.uint16)
    rows = gpu.f16_to_f32(np.tile(period, 2**30 // period.size + 1)).view(np.uint32).reshape(-1, period.size)
    expected = period.view(np.float16).astype(np.float32).view(np.uint32)
    assert all(np.array_equal(row, expected) for row in rows)


def test_f16_to_f32_of_torch_weights():
    import torch

    weights = torch.nn.Parameter(torch.tensor([-2, 0.5]).half())
    assert gpu.f16_to_f32(weights).tolist() == [-2, 0.5]
    with pytest.raises(TypeError, match="bfloat16"):
        gpu.f16_to_f32(weights.bfloat16())


@pytest.mark.parametrize("name, axis", some([("tf32", None), ("int4_asym", None), ("nvfp4", 0), ("fp8_row", None)], 2))
def test_a_slice_decodes_only_what_it_reaches(small_bindings, name, axis):
    q = fl.quantize(np.random.default_rng(0).standard_normal((301, 3, 101)), name, axis=axis)
    w, values = gpu.tensor(q), q.dequantize()
    for index in np.s_[0, -1, 200:, 250:3:-7, ..., 5:5, (7, 1, 9), (None, slice(100, 290), 2, slice(None, None, -1))]:
        assert w[index].numpy().tobytes() == values[index].tobytes() and w[index].shape == values[index].shape
    for part in (w[200], w[:, 2, 50], w[::100]):
        buffers = part.parts.values() if isinstance(part, gpu.PackedTensor) else [part.buffer]
        assert sum(buffer.nbytes for buffer in buffers) < values.nbytes / 30
    with pytest.raises(IndexError, match="out of bounds"):
        w[301]
