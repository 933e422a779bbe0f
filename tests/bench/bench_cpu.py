"""The CPU codec beside NumPy, ml_dtypes, torch, gfloat and llama.cpp's C routines, and the cost of its first use."""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gfloat
import ml_dtypes
import numpy as np
import torch
from harness import Group, cores, once, race, run, seconds

import float_lab as fl
from float_lab.files.gguf_blocks import gguf_type
from float_lab.formats.names import format_dtype

sys.path.insert(0, str(Path(__file__).parents[1]))
from references import gfloat_format, gfloat_round

x = np.random.default_rng(0).standard_normal((8192, 4096), np.float32)
TORCH = {"fp16": torch.float16, "bf16": torch.bfloat16, "e4m3fn": torch.float8_e4m3fn}


def label(name, values):
    return f"{name}, {values.size / 1e6:.0f} million values"


def torch_casts(source, dtype):
    """torch's cast, also into a new NumPy array, whose huge pages make fresh memory cheaper than torch's own."""

    def into_numpy():
        return torch.from_numpy(np.empty(source.shape, f"i{dtype.itemsize}")).view(dtype).copy_(source)

    return {"torch, into a tensor": partial(source.to, dtype), "torch, into a NumPy array": into_numpy}


def casts():
    encoding, decoding = Group("cpu", "float32 to a narrow float"), Group("cpu", "A narrow float to float32")
    for name in "fp16", "bf16", "e4m3fn", "e2m1fn":
        dtype, library = format_dtype(fl.get_format(name)), "NumPy" if name == "fp16" else "ml_dtypes"
        codes, cast = fl.encode(x, name), x.astype(dtype)
        assert np.array_equal(codes, cast.view(codes.dtype))
        assert np.array_equal(fl.decode(codes, name), cast.astype(np.float32))
        encoders = {"float_lab": partial(fl.encode, x, name), library: partial(x.astype, dtype)}
        decoders = {"float_lab": partial(fl.decode, codes, name), library: partial(cast.astype, np.float32)}
        if name in TORCH:
            encoders |= torch_casts(torch.from_numpy(x), TORCH[name])
            decoders |= torch_casts(torch.from_numpy(x).to(TORCH[name]), torch.float32)
        if codes.itemsize == 1:
            table = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
            decoders["NumPy, a table"] = partial(table.take, codes)
        encoding.add(label(name, x), race(encoders, least=5), count=x.size)
        decoding.add(label(name, x), race(decoders, least=5), count=x.size)

    some, made_up = x[:256], fl.get_format("e5m7")
    assert np.array_equal(fl.round_to(some, made_up), gfloat_round(some, made_up))
    calls = {
        "float_lab": partial(fl.encode, some, made_up),
        "gfloat": lambda: gfloat.encode_ndarray(gfloat_format(made_up), gfloat_round(some, made_up)),
    }
    encoding.add(label("made-up e5m7", some), race(calls), count=some.size)
    few = x[0, :100].copy()
    calls = {"float_lab": partial(fl.encode, few, "e4m3fn"), "ml_dtypes": partial(few.astype, ml_dtypes.float8_e4m3fn)}
    encoding.add("e4m3fn, 100 values", race(calls, budget=0.05), count=few.size)


def blocks():
    """llama.cpp's routines are given an equal share of the rows on each core, as its own quantiser gives them."""
    quantizing, dequantizing = Group("cpu", "Quantize in blocks"), Group("cpu", "Dequantize blocks")
    ggml = ctypes.CDLL(next(Path(shutil.which("llama-quantize")).resolve().parents[1].glob("lib/libggml-base.*")))
    ggml.ggml_quantize_chunk.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    pool = ThreadPoolExecutor(cores())

    def shared(routine, source, width, dtype):
        out = np.empty((len(source), width), dtype)
        list(pool.map(routine, np.array_split(source, cores()), np.array_split(out, cores())))
        return out

    for name, values in {"q8_0": x, "q4_0": x, "mxfp4": x, "q4_K": x[:1024], "iq4_nl": x[:512]}.items():
        scheme, decode_row = fl.get_format(name.lower()), ggml[f"dequantize_row_{name}"]
        decode_row.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
        q = fl.quantize(values, scheme)

        def encode(source, out, number=gguf_type(scheme)):  # noqa: B008
            ggml.ggml_quantize_chunk(number, source.ctypes.data, out.ctypes.data, 0, *source.shape, None)

        def decode(source, out, decode_row=decode_row):
            decode_row(source.ctypes.data, out.ctypes.data, out.size)

        encoder = partial(shared, encode, values, q.nbytes // len(values), np.uint8)
        decoder = partial(shared, decode, encoder(), values.shape[1], np.float32)
        assert (q.dequantize() - values).std() < 1.01 * (decoder() - values).std() < 0.2
        case, ours = label(scheme.name, values), partial(fl.quantize, values, scheme)
        quantizing.add(case, race({"float_lab": ours, "llama.cpp": encoder}), count=values.size)
        dequantizing.add(case, race({"float_lab": q.dequantize, "llama.cpp": decoder}), count=values.size)


def first_use():
    group = Group("cpu", "A new process")
    for case, code in {
        "import float_lab": "",
        "round to bf16": "fl.round_to(1.0, 'bf16')",
        "quantize to nvfp4": "fl.quantize(1.0, 'nvfp4')",
        "quantize to q4_k": "fl.quantize([1.0] * 256, 'q4_k')",
        "convert a file to nvfp4": "fl.convert('in.npy', 'out.h5', 'nvfp4', overwrite=True)",
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            np.save(Path(folder, "in.npy"), x[:8])
            command, env = [sys.executable, "-c", f"import float_lab as fl; {code}"], {"NUMBA_CACHE_DIR": folder}
            start = partial(subprocess.run, command, check=True, capture_output=True, cwd=folder, env=os.environ | env)
            group.add(case, {"float_lab, first ever": once(start), "float_lab": seconds(start, 0)})


if __name__ == "__main__":
    run(casts, blocks, first_use)
