"""Formats and schemes that take the rare paths of the shader generators."""

import numpy as np
import pytest

import float_lab as fl

ODD_FORMATS = [
    fl.Format(5, 8, bias=140),  # normal values among float32's subnormals
    fl.Format(5, 8, bias=122),  # subnormals on both sides of float32's smallest normal
    fl.Format(3, 4, bias=130, subnormals=False),
    fl.Format(2, 2, signed=False),
    fl.Format(0, 3, specials="none"),
    fl.Format(4, 0, specials="fn"),
    fl.Format(1, 0, specials="none"),
    fl.Format(6, 23),
    fl.get_format("p3109_k8p4"),
    fl.get_format("p3109_k5p2ue"),
]
ODD_SCHEMES = [
    fl.Scheme(fl.Integer(3), rule="zero_point", block_size=24),
    fl.Scheme(fl.Integer(5), "bf16", rule="float_zero", block_size=64),
    fl.Scheme(fl.Integer(4), rule="minimum", block_size=7),
    fl.Scheme(fl.Integer(8, signed=True), "fp16", block_size=128),
    fl.Scheme("bf16", block_size=16),
    fl.Scheme("e4m3fnuz", "e5m2", rule="ceil"),
    fl.Scheme("e2m3", "e4m3fn", block_size=1, tensor_scale=True),
    fl.IntBlocks(8, "row", symmetric=False),
    fl.Scheme(fl.Codebook([0.5, -3, 0, 2, 1e-20]), "bf16", 24),
    fl.Scheme("e2m1", "bf16", 8, sub_scale=fl.Integer(5, signed=True), super_block=512),
    fl.IntBlocks(3, (7, 10), symmetric=False),
]


def random_formats(count):
    rng, found = np.random.default_rng(0), []
    while len(found) < count:
        widths = rng.integers(0, 9), rng.integers(0, rng.choice([6, 24]))
        bias, specials = (
            rng.choice([None, int(rng.integers(-100, 150))]),
            rng.choice(["ieee", "fn", "fnuz", "p3109", "none"]),
        )
        try:
            f = fl.Format(*widths, bias, specials, signed=rng.random() < 0.8, subnormals=rng.random() < 0.8)
        except ValueError:
            continue
        if f.fits_float32:
            found.append(f)
    return found


def some(cases, every):
    """Parameters of which all but one in `every` are slow: each compiles its own shader."""
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=[pytest.mark.slow] if i % every else [])
        for i, case in enumerate(cases)
    ]


# Shaders compile anew for each device, so the quick tests take only the one with default limits.
both_devices = pytest.mark.parametrize("gpu_mode", some(["baseline", "native"], 2), indirect=True)
