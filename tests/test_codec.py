"""Casts against NumPy, ml_dtypes, gfloat and exact arithmetic."""

import contextlib
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from references import GFLOAT_MODES, assert_same_values, boundaries, gfloat_decode, gfloat_round, sample_codes

import float_lab as fl
from float_lab.cpu.bitpack import pack, unpack
from float_lab.formats.names import FORMATS, format_dtype

NAMED = [
    *FORMATS.values(),
    *map(fl.get_format, ("binary8p4", "binary8p1", "binary8p3sf", "binary8p4ue", "binary4p2uf")),
]
TYPED = [f for f in FORMATS.values() if format_dtype(f)]


def random_formats(count, seed=0):
    rng, found = np.random.default_rng(seed), []
    while len(found) < count:
        e, m = int(rng.integers(0, 12)), int(rng.choice([0, 1, 2, 3, 5, 10, 20, 23, 24, 29]))
        bias = rng.choice([2**e // 2, rng.integers(-20, 160), 150 - m, 1075 - m, 2**e - 128, 2**e - 1024])
        specials = rng.choice(["ieee", "fn", "fnuz", "p3109", "none"])
        with contextlib.suppress(ValueError):
            found.append(fl.Format(e, m, bias, specials, signed=rng.random() < 0.8, subnormals=rng.random() < 0.85))
    return found


def exact_value(code, f):
    exponent, mantissa = divmod(code, 2**f.mantissa_bits)
    fraction = Fraction(mantissa, 2**f.mantissa_bits)
    return (
        fraction * Fraction(2) ** (1 - f.bias)
        if exponent == 0 and f.subnormals
        else (1 + fraction) * Fraction(2) ** (exponent - f.bias)
    )


def exact_magnitude(x, f, rounding):
    """The code for the size of a finite x, with no upper limit on the exponent, by a search over exact values."""
    size, low, high = abs(Fraction(x)), 0, f.max_code + 1
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if exact_value(middle, f) <= size else (low, middle - 1)
    under, over = size - exact_value(low, f), exact_value(low + 1, f) - size
    goes_up = {
        "nearest_even": (under, low % 2) > (over, 0),
        "nearest_away": under >= over,
        "toward_zero": False,
        "up": x > 0,
        "down": x < 0,
        "odd": low % 2 == 0,
    }
    return low + (under > 0 and goes_up[rounding])


@pytest.mark.parametrize("f", NAMED, ids=str)
def test_every_code_decodes_as_in_gfloat(f):
    codes = sample_codes(f, np.random.default_rng(0))
    assert_same_values(fl.decode(codes, f), gfloat_decode(codes, f), codes)


@pytest.mark.parametrize("f", TYPED, ids=str)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_casts_agree_with_numpy_and_ml_dtypes(f):
    rng, dtype = np.random.default_rng(0), format_dtype(f)
    codes = sample_codes(f, rng).astype(f.code_dtype)
    assert_same_values(fl.decode(codes, f), codes.view(dtype).astype(np.float32), codes)
    for source in (np.float32, np.float64):
        x, rounding = boundaries(f, rng, source), "nearest_even"
        if f.name == "e8m0fnu":  # ml_dtypes sends its ties up, and rounds up within float32's subnormals
            x, rounding = x[np.abs(x) >= 2.0**-126], "nearest_away"
        assert_same_values(fl.round_to(x, f, rounding), x.astype(dtype).astype(np.float32), x)


@pytest.mark.parametrize("f", NAMED, ids=str)
def test_every_boundary_rounds_as_in_gfloat(f):
    for source in (np.float32, np.float64):
        x = boundaries(f, np.random.default_rng(0), source, 2**16 if f.bits <= 16 else 2**13)
        x = x if f.signed else np.abs(x)
        x = x if f.subnormals else x[x >= f.smallest_normal]  # gfloat gives zero under it, which e8m0 lacks
        for rounding in GFLOAT_MODES:
            for saturate in (False, True):
                assert_same_values(fl.round_to(x, f, rounding, saturate), gfloat_round(x, f, rounding, saturate), x)


@pytest.mark.parametrize("f", random_formats(120), ids=str)
def test_made_up_formats_agree_with_exact_arithmetic(f):
    rng = np.random.default_rng(1)
    codes = rng.permutation(sample_codes(f, rng, 64) & f.magnitude_mask)
    codes = np.unique([0, f.max_code, *codes[codes <= f.max_code][:3]])
    values = fl.decode(codes, f)
    assert [Fraction(float(v)) for v in values] == [exact_value(int(code), f) for code in codes]
    assert (f.max, f.smallest_subnormal) == (values[-1], exact_value(int(f.subnormals), f))

    ties = [(exact_value(int(code), f) + exact_value(int(code) + 1, f)) / 2 for code in codes]
    for source in (np.float32, np.float64):
        with np.errstate(all="ignore"):
            x = np.array([*values, *(float(tie) for tie in ties if tie < 2**1023)]).astype(source)
            x = np.concatenate([x, np.nextafter(x, source(0)), np.nextafter(x, source(np.inf))])
        x = rng.permutation(x[np.isfinite(x) & (x > 0)])[:8]
        x = x * rng.choice([-1, 1], x.size).astype(source) if f.signed else x
        for rounding in (*GFLOAT_MODES, "odd"):
            expected = [min(exact_magnitude(float(v), f, rounding), f.max_code) for v in x]
            assert (fl.encode(x, f, rounding, saturate=True) & f.magnitude_mask).tolist() == expected


@pytest.mark.parametrize(
    "f", [f for f in random_formats(150, seed=2) if f.subnormals and -1000 < f.emin < f.emax < 1000], ids=str
)
def test_made_up_formats_agree_with_gfloat(f):
    rng = np.random.default_rng(0)
    codes = sample_codes(f, rng, 1024)
    assert_same_values(fl.decode(codes, f), gfloat_decode(codes, f), codes)
    x = boundaries(f, rng, rng.choice([np.float32, np.float64]), 1024)
    x = x[np.abs(x) != 5e-324]  # gfloat underflows as it scales this one
    x, rounding, saturate = x if f.signed else np.abs(x), rng.choice(list(GFLOAT_MODES)), bool(rng.integers(2))
    assert_same_values(fl.round_to(x, f, rounding, saturate), gfloat_round(x, f, rounding, saturate), x)


@pytest.mark.parametrize(
    ("x", "name", "options", "expected"),
    [
        (1 + 2**-8 + 2**-40, "bf16", {}, 1.0078125),
        (-431.99999999999994, "e4m3fn", {}, -416),
        ([464, 465], "e4m3fn", {}, [448, np.nan]),
        ([1000, np.inf], "e4m3fn", {"saturate": True}, [448, 448]),
        ([65519, 65520], "fp16", {}, [65504, np.inf]),
        (257, "bf16", {}, 256),
        (1 + 2**-11, "tf32", {}, 1),
        (1 + 2**-11, "tf32", {"rounding": "Nearest-Away"}, 1.0009765625),
        ([7, -np.inf, -0.0], "e2m1", {}, [6, -6, -0.0]),
        ([0, -1, 2.0**-128, 3, 6], "e8m0", {}, [np.nan, np.nan, 2.0**-127, 2, 8]),
        ([0, -1], "e8m0", {"saturate": True}, [2.0**-127] * 2),
        ([-1, -0.0], "e5m3fnu", {}, [np.nan, 0]),
        ([-1e-9, 1e9], "e4m3fnuz", {}, [0, np.nan]),
        ([1e9, -1e9, np.inf], "fp16", {"rounding": "odd"}, [65504, -65504, np.inf]),
        (np.array([2**60 + 2**52 + 1, -(2**60) - 2**52 - 1]), "bf16", {}, [2**60 + 2**53, -(2**60) - 2**53]),
        (np.uint64([2**64 - 1]), "bf16", {"rounding": "toward_zero"}, [2.0**64 - 2**56]),
        (np.int32([2**30 + 2**22 + 1]), "bf16", {}, [2**30 + 2**23]),
        (np.nextafter(np.longdouble([1 + 2**-8]), 2), "bf16", {}, [1.0078125]),
    ],
)
def test_known_casts(x, name, options, expected):
    assert_same_values(fl.round_to(x, name, **options), np.float32(expected))


def test_known_codes():
    assert fl.encode(1.0, "fp24") == 0x3F0000
    assert fl.encode(2**-128, "e8m0") == 0
    assert fl.encode([np.nan, -np.nan], "fp16").tolist() == [0x7E00, 0xFE00]
    assert fl.decode(np.int16([-0x4000]), "fp16") == -2


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: fl.encode([1, np.nan], "e2m1"), ValueError, r"nan at \[1\].*no NaN"),
        (lambda: fl.encode(np.array([[1, 2], [np.nan, 3]]).T, "e2m1"), ValueError, r"nan at \[0, 1\]"),
        (lambda: fl.encode([1], "mxfp4"), ValueError, "scaled scheme"),
        (lambda: fl.encode([1], "bf16", "nearest"), ValueError, "nearest_even"),
        (lambda: fl.encode([1], "bf16", "stochastic", seed=-1), ValueError, "seed"),
        (lambda: fl.encode(["1"], "bf16"), TypeError, "text"),
        (lambda: fl.encode([1j], "bf16"), TypeError, "complex"),
        (lambda: fl.encode(None, "bf16"), TypeError, "NoneType"),
        (lambda: fl.encode(np.ma.masked_less([1, -9], 0), "bf16"), ValueError, "masked"),
        (lambda: fl.decode(np.uint8([16]), "e2m1"), ValueError, "16 is not a code"),
        (lambda: fl.decode([-1], "fp16"), ValueError, "-1 is not a code"),
        (lambda: fl.decode([2**16], "fp16"), ValueError, "65536 is not a code"),
        (lambda: fl.decode([1.0], "fp16"), TypeError, "integers"),
    ],
)
def test_bad_input_names_its_cause(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.posix
@pytest.mark.parametrize("rounding", ["nearest_even", "stochastic"])
def test_the_form_of_the_input_changes_nothing(rounding):
    import torch

    x = np.random.default_rng(0).integers(-100, 100, (6, 500, 70)).astype(np.float32)
    expected = fl.encode(x, "e4m3fn", rounding, seed=3)
    forms = [x.astype(dtype) for dtype in (">f4", ">f2", "f8", "i1", ">i4", "i8", np.longdouble, ml_dtypes.bfloat16)]
    forms += [
        np.asfortranarray(x),
        x[::-1].copy()[::-1],
        np.repeat(x, 2, 2)[..., ::2],
        x.swapaxes(1, 2).copy().swapaxes(1, 2),
    ]
    forms += [
        x.tolist(),
        torch.tensor(x, requires_grad=True),
        torch.tensor(x).bfloat16().permute(2, 1, 0).contiguous().permute(2, 1, 0),
    ]
    forms += [np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape), np.ma.array(x)]
    for form in forms:
        assert np.array_equal(fl.encode(form, "e4m3fn", rounding, seed=3), expected)
    codes = fl.encode(x, "bf16")
    for form in (np.asfortranarray(codes), codes.astype(">u2"), codes.astype(int)):
        assert np.array_equal(fl.decode(form, "bf16"), x)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_scalars_and_empty_arrays_keep_their_shape(shape):
    for f in ("bf16", "tf32", "e2m1"):
        assert fl.decode(fl.encode(np.ones(shape), f), f).shape == shape
    for f in ("tf32", "mxfp4", "nvfp4", "int4_asym", "fp8_tensor", "fp8_row"):
        assert fl.round_to(np.ones(shape), f).shape == fl.quantize(np.ones(shape), f).dequantize().shape == shape


def test_stochastic_rounding_is_unbiased_and_uncorrelated():
    count = 2**18
    for value, low, high in [(1.03, 1, 1.125), (-300.0, -288, -320), (3e-6, 0, 2**-9)]:
        chance = (value - low) / (high - low)
        first, second = (fl.round_to(np.full(count, value), "e4m3fn", "stochastic", seed=seed) for seed in (0, 1))
        assert set(first) == {low, high}
        for hits, expected in [
            (first == high, chance),
            ((first == high) & (second == high), chance**2),
            ((first == high) & np.roll(first == high, 1), chance**2),
        ]:
            assert abs(hits.sum() - count * expected) < 5 * (count * expected) ** 0.5 + 1


def test_a_seed_gives_the_same_bits_on_any_thread_count(monkeypatch):
    x = np.random.default_rng(0).normal(size=700_001).astype(np.float32)
    results = []
    for threads in (1, 5):
        monkeypatch.setattr(fl.settings, "threads", threads)
        results.append(fl.encode(x, "e5m2", "stochastic", seed=9))
    assert np.array_equal(*results)
    assert np.array_equal(fl.encode(x.astype(float), "e5m2", "stochastic", seed=9), results[0])
    assert not np.array_equal(fl.encode(x, "e5m2", "stochastic"), fl.encode(x, "e5m2", "stochastic"))
    exact = fl.decode(results[0], "e5m2")
    assert np.array_equal(fl.round_to(exact, "e5m2", "stochastic"), exact)


@pytest.mark.posix
def test_subnormals_survive_when_the_processor_flushes_them():
    import torch

    x = np.uint32([0x00010000, 0x00400000]).view(np.float32)
    torch.set_flush_denormal(True)
    try:
        back = fl.round_to(x, "bf16")
    finally:
        torch.set_flush_denormal(False)
    assert back.tobytes() == x.tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp16", "bf16", "e4m3fn", "e5m2"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_all_float32_patterns(name):
    f = fl.get_format(name)
    for start in range(0, 2**32, 2**24):
        x = (np.arange(2**24, dtype=np.uint32) + np.uint32(start)).view(np.float32)
        ours, theirs = fl.encode(x, f), x.astype(format_dtype(f)).view(f.code_dtype)
        differ = ours != theirs  # only in the payload of a NaN
        assert np.isnan(x[differ]).all() and np.isnan(fl.decode(ours[differ], f)).all()


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_raw_bytes_are_little_endian_codes(kind):
    assert fl.decode(kind(b"\x80\x3f\x00\xc0"), "bf16").tolist() == [1, -2]
    assert fl.Quantized.from_codes(kind(b"\x38\x40"), "e4m3").dequantize().tolist() == [1, 2]
    with pytest.raises(ValueError, match="2 bytes"):
        fl.decode(kind(b"abc"), "bf16")
    with pytest.raises(TypeError, match="4-bit codes are packed"):
        fl.decode(kind(b"\x01"), "e2m1")


@pytest.mark.parametrize("bits", range(1, 33))
def test_packing_agrees_with_numpys_bits(bits):
    for count in (0, 1, 7, 64, 203, 4096, 8195, *[2**21 + 9] * (bits == 3)):
        codes = np.random.default_rng(count).integers(0, 2**bits, count)
        expected = np.packbits(codes[:, None] >> np.arange(bits) & 1, bitorder="little")
        room = np.full(expected.size + 16, 0xAA, np.uint8)
        assert np.array_equal(pack(codes, bits, room[:-16]), expected) and (room[-16:] == 0xAA).all()
        assert np.array_equal(unpack(expected, bits, count), codes)
        assert np.array_equal(unpack(expected, bits, count - count // 3, start=count // 3), codes[count // 3 :])
    with pytest.raises(ValueError, match="do not fit"):
        pack(codes, bits, room[:-17])
