"""The CPU codec beside NumPy, ml_dtypes, torch, gfloat and gguf."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gfloat
import gguf
import ml_dtypes
import numpy as np
import torch
from harness import report, save, seconds, wanted
from matplotlib.figure import Figure

import float_lab as fl
from float_lab.formats.names import format_dtype

sys.path.insert(0, str(Path(__file__).parents[1]))
from references import gfloat_format, gfloat_round

N = 32 << 20
SAMPLE = 1 << 20  # the slow peers are timed on this many values
x = np.random.default_rng(0).standard_normal(N, np.float32).reshape(-1, 4096)
sample = x[: SAMPLE // 4096]
PLAIN = [f for f in fl.list_formats() if isinstance(f, fl.Format) and f.name != "fp32"]
SCHEMES = [f for f in fl.list_formats() if isinstance(f, fl.Scheme)]
TORCH = {"fp16": torch.float16, "bf16": torch.bfloat16, "e4m3fn": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
MADE_UP = ["int4_block24", "e3m4_block16", "uint3:bf16:64:float_zero", "e5m10:e8m0:5:ceil"]
GGUF = {name: gguf.GGMLQuantizationType[name.upper()] for name in ("q4_0", "q4_1", "q8_0", "mxfp4")}


def row(group, case, ours, peers, size=N, **more):
    report(group, case, seconds(ours), peers, work=size / 1e9, unit="G values/s", **more)


def slow_peer(call):
    return seconds(call, 0.05, 1) * N / SAMPLE


def casts():
    copy = seconds(x.copy)

    def cast_row(group, f, ours, peers):
        peers = {name: seconds(call, 0.1, 2) for name, call in peers.items()}
        # Twice the fastest peer, or 85% of a copy where that is less.
        goal = dict(against=min(peers, key=peers.get), target=2)
        if min(peers.values()) / 2 < copy / 0.85:
            goal = dict(against="copy", target=0.85)
        row(group, f.name, ours, peers | {"copy": copy}, **goal)

    for f in filter(format_dtype, PLAIN):
        dtype, kind = format_dtype(f), TORCH.get(f.name)
        library = "NumPy" if dtype == np.float16 else "ml_dtypes"
        source = x if f.signed else np.abs(x)
        codes, cast = fl.encode(source, f), source.astype(dtype)
        assert f.name == "e8m0fnu" or np.array_equal(codes, cast.view(codes.dtype))
        assert np.array_equal(fl.decode(cast.view(codes.dtype)[:99], f), cast[:99].astype(np.float32))
        encoders, decoders = {library: partial(source.astype, dtype)}, {library: partial(cast.astype, np.float32)}
        if kind:
            encoders["torch"] = partial(torch.from_numpy(source).to, kind)
            decoders["torch"] = encoders["torch"]().float
        cast_row("encode", f, partial(fl.encode, source, f), encoders)
        cast_row("decode", f, partial(fl.decode, codes, f), decoders)


def custom():
    cases = [(name, "nearest_even") for name in ("tf32", "fp24", "pxr24", "e5m7", "binary8p4", "e9m6")]
    cases += [("e4m3fn", mode) for mode in ("nearest_away", "toward_zero", "up", "down", "odd", "stochastic")]
    for name, mode in cases:
        f = fl.get_format(name)
        like = "toward_zero" if mode in ("odd", "stochastic") else mode
        assert np.array_equal(fl.round_to(sample, f, like), gfloat_round(sample, f, like))
        peer = {
            "gfloat": slow_peer(
                lambda f=f, like=like: gfloat.encode_ndarray(gfloat_format(f), gfloat_round(sample, f, like))
            )
        }
        row("custom formats and modes", f"encode {name} {mode}", partial(fl.encode, x, f, mode), peer, target=50)
        if mode == "nearest_even":
            q = fl.quantize(x, f)
            row("custom formats and modes", f"quantize {name}", partial(fl.quantize, x, f), peer, target=50)
            peer = {
                "gfloat": slow_peer(
                    partial(gfloat.decode_ndarray, gfloat_format(f), q.codes[: len(sample)].astype(int))
                )
            }
            row("custom formats and modes", f"dequantize {name}", q.dequantize, peer, target=50)


def blocks():
    for scheme in SCHEMES:
        q = fl.quantize(x, scheme)
        assert np.abs(q.dequantize()[:99] - x[:99]).mean() < 0.4
        floor = {"1 G values/s": N / 1e9}
        ways = {"quantize": [partial(fl.quantize, x, scheme), floor], "dequantize": [q.dequantize, floor]}
        if kind := GGUF.get(scheme.name):
            ways["quantize"][1] = floor | {"gguf": seconds(partial(gguf.quantize, x, kind), 0, 1)}
            ways["dequantize"][1] = floor | {
                "gguf": seconds(partial(gguf.dequantize, gguf.quantize(x, kind), kind), 0, 1)
            }
        for way, (ours, peers) in ways.items():
            harder = peers.get("gguf", np.inf) / 4 < N / 1e9
            goal = dict(against="gguf", target=4) if harder else dict(against="1 G values/s", target=1)
            row(f"{way} blocks", scheme.name, ours, peers, **goal)


def inputs():
    cases = {
        "1 M": sample,
        "256 M": np.tile(x, (8, 1)),
        "transposed": x.T,
        "every other column": x[:, ::2],
        "ragged rows": x.ravel()[: 8000 * 4001].reshape(8000, 4001),
        "float64": x.astype(np.float64),
        "big-endian": x.astype(">f4"),
        "bf16": x.astype(ml_dtypes.bfloat16),
        "int64": (x * 20).astype(np.int64),
    }
    for case, values in cases.items():
        peer = {"ml_dtypes": seconds(partial(values.astype, ml_dtypes.float8_e4m3fn), 0, 1)}
        row("other inputs", f"encode e4m3fn, {case}", partial(fl.encode, values, "e4m3fn"), peer, values.size, target=2)
        row("other inputs", f"quantize mxfp4, {case}", partial(fl.quantize, values, "mxfp4"), peer, values.size)
    peer = {"ml_dtypes": seconds(partial(x.astype, ml_dtypes.float8_e4m3fn), 0, 1)}
    cases = {name: partial(fl.quantize, x, name) for name in MADE_UP}
    cases |= {f"nvfp4, {mode}": partial(fl.quantize, x, "nvfp4", mode) for mode in ("up", "odd", "stochastic")}
    cases["mxfp4, axis=0"] = partial(fl.quantize, x, "mxfp4", axis=0)
    for case, call in cases.items():
        row("other inputs", f"quantize {case}", call, peer)


def tools():
    def by_hand():
        error = x.astype(ml_dtypes.bfloat16).astype(np.float32) - x
        return np.linalg.norm(error) / np.linalg.norm(x), np.abs(error).max()

    def histogram():
        fl.plot_histogram(x, "e4m3fn", ax=Figure().subplots())

    assert np.isclose(fl.compare(x, "bf16")[0].stats.relative_rms, by_hand()[0], rtol=0.01)
    row("tools", "compare, bf16", partial(fl.compare, x, "bf16"), {"NumPy and ml_dtypes": seconds(by_hand, 0, 1)})
    row("tools", "compare, 10 formats", partial(fl.compare, x), {}, 10 * N)
    with np.errstate(divide="ignore"):
        peer = {"NumPy": slow_peer(lambda: np.histogram(np.log2(np.abs(sample)), 100, (-30, 3)))}
    row("tools", "plot_histogram", histogram, peer)


def small():
    few = x[0, :100].copy()
    calls = {
        "encode e4m3fn": partial(fl.encode, few, "e4m3fn"),
        "decode e4m3fn": partial(fl.decode, fl.encode(few, "e4m3fn"), "e4m3fn"),
        "round_to bf16": partial(fl.round_to, few, "bf16"),
        "round_to mxfp4": partial(fl.round_to, few, "mxfp4"),
    }
    for name in ("bf16", "tf32", "mxfp4", "nvfp4", "int4", "int4_asym"):
        calls[f"quantize {name}"] = partial(fl.quantize, few, name)
        calls[f"dequantize {name}"] = fl.quantize(few, name).dequantize
    for case, call in calls.items():
        report("100 values", case, seconds(call, 0.1), {"50 us": 50e-6}, target=1)


def start_up():
    def python(code, **env):
        subprocess.run([sys.executable, "-c", f"import float_lab as fl; {code}"], check=True, env=os.environ | env)

    report("start-up", "import", seconds(partial(python, "")), {"0.2 s": 0.2}, target=1)
    for case, code in {"first encode": "fl.encode(1.0, 'bf16')", "first scheme": "fl.quantize(1.0, 'mxfp4')"}.items():
        with tempfile.TemporaryDirectory() as cache:
            start = time.perf_counter()
            python(code, NUMBA_CACHE_DIR=cache)
            report("start-up", f"{case}, nothing compiled yet", time.perf_counter() - start, {})
            report("start-up", case, seconds(partial(python, code, NUMBA_CACHE_DIR=cache)), {})


for group in (casts, custom, blocks, inputs, tools, small, start_up):
    if wanted(group.__name__):
        group()
save("cpu")
