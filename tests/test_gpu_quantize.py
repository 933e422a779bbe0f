"""gpu.quantize gives the bits and the errors of fl.quantize."""

import re

import ml_dtypes
import numpy as np
import pytest
from gpu_formats import ODD_FORMATS, ODD_SCHEMES, both_devices, random_formats, some

import float_lab as fl
from float_lab import gpu
from float_lab.cpu.rounding import ROUNDINGS
from float_lab.gpu.runtime import device as runtime
from float_lab.gpu.runtime.adapter import choose_adapter, request_device
from float_lab.schemes.lookup import SCHEMES

FORMATS = [f for f in fl.list_formats() if isinstance(f, fl.Format)]


def outcome(quantize, x, *args, **options):
    """The layout and bytes that a quantiser gives, or its error."""
    try:
        q = quantize(x, *args, **options)
    except fl.QuantizeError as error:
        return type(error), str(error)
    q = q.quantized() if isinstance(q, gpu.PackedTensor) else q
    return q.layout, q.format.name, {part: data.tobytes() for part, data in q.parts.items()}


def assert_same(x, fmt, raises=False, **options):
    expected = outcome(fl.quantize, x, fmt, **options)
    assert isinstance(expected[0], type) == raises, expected[1]
    same = outcome(gpu.quantize, x, fmt, **options) == expected  # pytest would take minutes to diff the bytes
    assert same


def assert_same_cast(x, fmt, **options):
    ours = gpu.dequantize(gpu.quantize(x, fmt, check=False, **options)).numpy()
    np.testing.assert_array_equal(ours.view(np.uint32), fl.round_to(x, fmt, **options).view(np.uint32))


def boundaries(f):
    """Values of `f`, the points halfway between them, and the float32 on each side of both, in order of size."""
    rng = np.random.default_rng(f.bits)
    codes = np.arange(f.max_code) if f.bits <= 16 else rng.integers(0, f.max_code, 1 << 14)
    codes = np.append(codes, [0, max(f.max_code - 1, 0)])
    low, high = (fl.decode(codes + step * bool(f.max_code), f).astype(np.float64) for step in (0, 1))
    past = [f.max + (high[-1] - low[-1]) / 2, 0, np.inf, np.nan if f.nan_code is not None else 0]
    with np.errstate(over="ignore"):
        centres = np.concatenate([low, high, (low + high) / 2, past]).astype(np.float32).view(np.int32)
    bits = np.concatenate([centres - 1, centres, centres + 1, rng.integers(0, 0x7F800000, 4096)])
    bits = np.sort(bits.clip(0, 0x7F800000 if f.nan_code is None else None)).astype(np.uint32)
    return np.concatenate([bits, bits | 0x80000000]).view(np.float32)


PLAIN_CASES = [(f, mode) for f in [*FORMATS, *ODD_FORMATS, *random_formats(12)] for mode in ROUNDINGS]


@pytest.mark.parametrize("f, rounding", some(PLAIN_CASES, every=31), ids=str)
def test_every_rounding_boundary(f, rounding):
    x, saturate = boundaries(f), (f.bits + len(rounding)) % 3 == 0
    options = dict(rounding=rounding, saturate=saturate, seed=2**63 + 5)
    codes = gpu.quantize(x, f, check=False, **options).quantized().codes
    np.testing.assert_array_equal(codes, fl.encode(x, f, **options))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_against_numpy_and_ml_dtypes(dtype):
    f = fl.get_format(dtype)
    x = boundaries(f)
    x = x[~np.isnan(x)]
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(
            gpu.quantize(x, f, check=False).quantized().codes, x.astype(dtype).view(f.code_dtype)
        )


def awkward_blocks(scheme, span):
    """Rows at magnitudes up to 2**±span: smooth, full of ties, nearly ties, of one sign, with gaps, and zeros."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((8, 64, 384))
    x[1] = rng.integers(-48, 49, x[1].shape)
    x[2] = x[2].astype(ml_dtypes.bfloat16)
    x[3], x[4] = np.abs(x[3]) + 3, -np.abs(x[4])
    x[5] *= 2.0 ** rng.integers(-160, 1, x[5].shape)
    x[6] = rng.integers(-32, 33, x[6].shape) * min(scheme.element.max, 448) / 32 * (1 + rng.random((64, 1)))
    x[7, :16], x[7, 16:24], x[7, 24:32] = 0, -0.0, 1.25
    x = (x * 2.0 ** rng.integers(-span, min(span, 117) + 1, (8, 64, 1))).astype(np.float32)
    x[6] = (
        (x[6].view(np.int32) + rng.integers(-2, 3, x[6].shape) * (np.abs(x[6]) > 1e-40))
        .astype(np.int32)
        .view(np.float32)
    )
    return x.reshape(-1, 384)


BY_RULE = [s for s in (*SCHEMES.values(), *ODD_SCHEMES) if s.group == 1 and s.method == "rule"]
SCALED_CASES = [(s, mode) for s in BY_RULE for mode in (ROUNDINGS if s.element.grid else ["nearest_even"])]


@pytest.mark.parametrize("scheme, rounding", some(SCALED_CASES, every=30), ids=str)
def test_schemes(scheme, rounding):
    for span in (3, 150):
        assert_same(awkward_blocks(scheme, span), scheme, rounding=rounding, saturate=True, seed=7)


@pytest.mark.parametrize("scheme", some(BY_RULE, every=14), ids=str)
def test_a_cast_loses_blocks_as_the_cpu_does(scheme):
    x = awkward_blocks(scheme, 150)
    x[3] = 3.4e38 * np.random.default_rng(0).uniform(-1, 1, 384)
    if scheme.scale.nan_code is not None:
        x[0], x[1, 5], x[2, 200] = np.nan, np.inf, -np.nan
    assert_same_cast(x, scheme)


SHAPES = [(), (0,), (3, 0), (1,), (5, 7), (33, 100), (300, 72), (16,), (9, 1001), (2, 9600), (6, 8, 3, 3), (70001,)]


@pytest.mark.parametrize("name", some(["int4_asym", "tf32", "fp8_row", "nvfp4", "mxfp6_e2m3", "fp8_tensor"], every=6))
def test_shapes(name):
    for shape in SHAPES:
        assert_same(np.random.default_rng(0).standard_normal(shape, np.float32), name)


@pytest.mark.parametrize(
    "name, shape",
    some(
        [
            ("e3m2", (50001,)),
            ("nvfp4", (300, 128)),
            ("int2_asym", (301, 101)),
            ("fp8_block", (200, 160)),
            ("fp8_row", (3, 20000)),
        ],
        2,
    ),
)
def test_past_the_binding_limit(small_bindings, name, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    assert_same(x, name, rounding="stochastic", seed=3)
    q = fl.quantize(x, name)
    assert gpu.dequantize(q).numpy().tobytes() == q.dequantize().tobytes()


def test_views_and_axes(gpu_mode):
    x = np.random.default_rng(0).standard_normal((64, 3, 32), np.float32)
    t = gpu.tensor(x)
    for index, axis in [(np.s_[:], 0), (np.s_[::-2], None), (np.s_[1:], -1)]:
        assert outcome(gpu.quantize, t[index], "mxfp4", axis=axis) == outcome(fl.quantize, x[index], "mxfp4", axis=axis)


def test_other_kinds_of_input():
    halves = np.random.default_rng(0).standard_normal((4, 64)).astype(np.float16)
    assert_same(halves, "int4")
    assert_same(fl.quantize(halves, "fp16"), "int4")
    assert_same(halves.astype(">f4"), "bf16")
    assert gpu.quantize([1 + 2**-8 + 2**-40], "bf16").numpy() == 1.0078125
    assert gpu.quantize(np.int32([2**24 + 2**16 + 1]), "bf16").numpy() == 2**24 + 2**17


@pytest.mark.parametrize(
    "value, name",
    [
        *[(70000, "fp16"), (-np.inf, "e4m3fn"), (465, "e4m3fn"), (np.nan, "e2m1"), (-1, "e5m3fnu"), (0, "e8m0")],
        *[(np.nan, "mxfp4"), (np.inf, "nvfp4"), (1e7, "q4_0"), (3.4e38, "mxfp4_ceil")],
    ],
)
def test_what_cannot_be_kept_raises_the_same_error(value, name):
    x = np.ones((40, 1024), np.float32)
    assert_same(x, name)
    x[33, 77] = value
    assert_same(x, name, raises=True)


def test_what_can_be_kept_does_not_raise():
    x = np.ones((4, 64), np.float32)
    x[1] = np.nan
    assert_same(x, "mxfp4")
    assert_same(x, "nvfp4")
    assert_same(np.float32([464, np.nan]), "e4m3fn")
    assert_same(np.float32([-np.inf, 65519]), "fp16")
    assert_same(np.zeros(64, np.float32), "nvfp4")


@pytest.mark.parametrize("name, tiny", [("e2m1", 0.02), ("q4_0", 1e-12)])
def test_only_a_whole_tensor_flushing_is_an_error(name, tiny):
    x = np.zeros((40, 1024), np.float32)
    x[20] = tiny
    assert_same(x, name, raises=True)
    x[39, -1] = 1
    assert_same(x, name)


def test_a_replay_checks_its_own_inputs():
    replay = gpu.record(lambda t: gpu.quantize(t, "fp16"), np.float32([1, 2]))
    assert replay(np.float32([3, 4])).numpy().tolist() == [3, 4]
    with pytest.raises(fl.QuantizeError, match=r"70000 at \[1\]"):
        replay(np.float32([3, 70000]))


def test_bad_arguments():
    x = np.ones(4, np.float32)
    with pytest.raises(ValueError, match="float32"):
        gpu.quantize(x, "e9m6")
    with pytest.raises(ValueError, match="nearest_even"):
        gpu.quantize(x, "bf16", rounding="nearest")
    with pytest.raises(ValueError, match="seed"):
        gpu.quantize(x, "bf16", rounding="stochastic", seed=-1)


@pytest.mark.parametrize("fmt", some(["tf32", "e7m23", "tf32_block64"], 2))
def test_wide_odd_codes_fit_the_default_workgroup_memory(small_bindings, fmt):
    assert_same(np.random.default_rng(0).normal(size=(70, 192)).astype(np.float32), fmt)


@pytest.mark.parametrize(
    "fmt", some(["mxfp4", "mxfp6_e2m3", "fp8_row", "nvfp4", "fp8_block", *ODD_SCHEMES[:8]], every=12), ids=str
)
@both_devices
def test_rows_that_end_inside_a_word(gpu_mode, fmt):
    rng = np.random.default_rng(0)
    for shape in (700, 33), (40, 1001), (9, 4099):
        x = rng.standard_normal(shape, np.float32)
        x[3] *= 1e-40  # takes the careful lane
        gpu.tensor(np.full(x.size * gpu.quantize(x, fmt).layout.fields["codes"][1] // 32, np.nan))  # soils the pool
        assert_same(x, fmt, rounding="stochastic", seed=5)


@pytest.fixture
def fresh_device():
    with gpu.use_device(request_device(choose_adapter())):
        yield gpu.device()


def failing(trial):
    return trial._replace(right=trial.right + 1)


def test_an_adapter_that_rounds_otherwise_gets_the_same_bits(fresh_device, monkeypatch):
    """Here the trial fails, and the hardware's lane is spoilt to match: nothing may use it."""
    monkeypatch.setattr(runtime, "ROUNDING_TRIALS", [failing(runtime.ROUNDING_TRIALS[0])])
    compile_, spoilt = fresh_device.wgpu.create_shader_module, []

    def spoiling(code):
        spoilt.append(re.sub(r"(bitcast<f32>\((?:b|large|scale.inverse)\))", r"(\1 * 1.3)", code))
        assert spoilt[-1] != code or "NEAREST_EVEN" not in code
        return compile_(code=spoilt[-1])

    monkeypatch.setattr(fresh_device.wgpu, "create_shader_module", spoiling)
    x = np.random.default_rng(0).standard_normal((8, 128), np.float32)
    for name in "e4m3fn", "q4_1", "nvfp4":
        assert_same(x, name)
        assert_same_cast(x, name)
    assert any("NEAREST_EVEN = false" in code for code in spoilt)


def test_an_adapter_that_flushes_copies_is_refused(fresh_device, monkeypatch):
    monkeypatch.setattr(runtime, "BITCAST_TRIAL", failing(runtime.BITCAST_TRIAL))
    with pytest.raises(RuntimeError, match="changes subnormal floats"):
        gpu.quantize(np.ones(4, np.float32), "bf16")
    assert (gpu.tensor([1.0]) + 1).numpy() == 2
