"""Independent answers for the codec's tests: gfloat, and exact arithmetic where gfloat has no say."""

import gfloat
import numpy as np

GFLOAT_MODES = {
    "nearest_even": gfloat.RoundMode.TiesToEven,
    "nearest_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
    "up": gfloat.RoundMode.TowardPositive,
    "down": gfloat.RoundMode.TowardNegative,
}


def gfloat_format(f):
    """gfloat's description of a format, from its defining fields alone."""
    high_nans = {"ieee": 2**f.mantissa_bits - 1, "fn": 1, "p3109": int(not f.signed)}.get(f.specials, 0)
    return gfloat.FormatInfo(
        f.name,
        f.signed + f.exponent_bits + f.mantissa_bits,
        f.mantissa_bits + 1,
        bias=f.bias,
        is_signed=f.signed,
        domain=gfloat.Domain.Extended if f.specials in ("ieee", "p3109") else gfloat.Domain.Finite,
        has_nz=f.signed and f.specials not in ("fnuz", "p3109"),
        num_high_nans=high_nans,
        has_subnormals=f.subnormals,
        is_twos_complement=False,
    )


def gfloat_decode(codes, f):
    with np.errstate(all="ignore"):
        return gfloat.decode_ndarray(gfloat_format(f), np.asarray(codes, np.int64))


def gfloat_round(x, f, rounding="nearest_even", saturate=False):
    saturate = saturate or f.specials == "none"  # gfloat raises where there is nothing to overflow to
    with np.errstate(all="ignore"):
        return gfloat.round_ndarray(gfloat_format(f), np.asarray(x, np.float64), GFLOAT_MODES[rounding], saturate)


def sample_codes(f, rng, count=2**16):
    """Every code, or for a wide format a sample with the ends of every exponent in it."""
    if 2**f.bits <= count:
        return np.arange(2**f.bits)
    starts = np.arange(0, 2**f.bits, max(2**f.mantissa_bits, 2**f.bits // 4096))
    ends = (starts[:, None] + np.arange(-3, 4)).ravel() % 2**f.bits
    return np.unique(np.concatenate([ends, rng.integers(0, 2**f.bits, count)]))


def boundaries(f, rng, dtype, count=2**16):
    """Each value, each tie between neighbours, and the floats of `dtype` on either side of those, in both signs."""
    codes = np.unique(sample_codes(f, rng, count) & f.magnitude_mask)
    codes = codes[codes < f.max_code]
    low, high = gfloat_decode(codes, f), gfloat_decode(codes + 1, f)
    step = 2.0 ** (max(f.emax, f.emin) - f.mantissa_bits)
    with np.errstate(all="ignore"):
        ends = np.array([f.max, f.max + step / 2, f.max + step, f.max * 3, f.smallest_subnormal / 2, 0, np.inf])
        points = np.concatenate([low, low + (high - low) / 2, ends]).astype(dtype)
        points = np.concatenate([points, np.nextafter(points, dtype(0)), np.nextafter(points, dtype(np.inf))])
    return np.concatenate([points, -points])


def assert_same_values(ours, theirs, inputs=None):
    """Equal values and signs of zero. Any NaN equals any other."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert ours.shape == theirs.shape
    with np.errstate(invalid="ignore"):
        same = ((ours == theirs) & (np.signbit(ours) == np.signbit(theirs))) | (np.isnan(ours) & np.isnan(theirs))
    where = "" if inputs is None else f" for {np.asarray(inputs)[~same][:5]}"
    assert same.all(), f"{(~same).sum()} differ: {ours[~same][:5]} is not {theirs[~same][:5]}{where}"
