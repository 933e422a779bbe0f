"""Saving, loading, converting and comparing files, through the API and the command line, beside the usual ways.

The checkpoints are 5,000 tiny tensors, one huge tensor, and all-MiniLM-L6-v2, which is downloaded. Files are in the
page cache. A peer's conversion is the script that users write: load, cast, save. It measures no error.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import h5py
import harness
import ml_dtypes
import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from harness import report, seconds, wanted
from huggingface_hub import hf_hub_download

import float_lab as fl

sys.path.append(str(Path(__file__).parents[1]))
from checkpoints import Q, normal, same, write_gguf

COMMAND = [sys.executable, "-m", "float_lab"]
TORCH_SCRIPT = """import sys, safetensors.torch as st
tensors = st.load_file(sys.argv[1])
st.save_file({k: v.bfloat16() if v.is_floating_point() else v for k, v in tensors.items()}, sys.argv[2])
"""


def checkpoints():
    yield "tiny", lambda: {f"layer{i}.weight": normal(8, 32, seed=i) for i in range(5000)}
    yield "huge", lambda: {"weight": np.resize(normal(1_000_003), (16384, 4096))}
    model = "sentence-transformers/all-MiniLM-L6-v2"
    yield "MiniLM", lambda: safetensors.numpy.load_file(hf_hub_download(model, "model.safetensors"))


def writing(path, write):
    """The time to write a new file: replacing one costs us an fsync, which no peer makes."""
    return seconds(lambda: (path.unlink(missing_ok=True), write(path)))


def h5py_save(path, tensors, dtype=None):
    with h5py.File(path, "w") as file:
        for name, x in tensors.items():
            file.create_dataset(name, data=x, dtype=dtype if x.dtype.kind == "f" else None)


def h5py_load(path):
    with h5py.File(path) as file:
        return {name: dataset[...] for name, dataset in file.items()}


def numpy_load(path):
    with np.load(path) as file:
        return dict(file)


def saving_and_loading(case, tensors, folder, work):
    kinds = {
        "safetensors": ("safetensors", lambda p: safetensors.numpy.save_file(tensors, p), safetensors.numpy.load_file),
        "npz": ("NumPy", lambda p: np.savez(p, **tensors), numpy_load),
        "h5": ("h5py", lambda p: h5py_save(p, tensors), h5py_load),
    }
    for suffix, (peer, save, load) in kinds.items():
        ours, theirs = folder / f"ours.{suffix}", folder / f"theirs.{suffix}"
        saved = writing(ours, lambda p: fl.save(p, tensors)), {peer: writing(theirs, save)}
        for loaded in (load(ours), fl.load(theirs)):
            assert all(same(loaded[name], x) for name, x in tensors.items())
        report("save files", f"{case}, .{suffix}", *saved, **work)
        times = [seconds(lambda read=read, path=theirs: read(path)) for read in (fl.load, load)]
        report("load files", f"{case}, .{suffix}", times[0], {peer: times[1]}, **work)
        ours.unlink(), theirs.unlink()


def converting(case, tensors, source, work):
    def cast(how):
        return {k: how(x) if x.dtype.kind == "f" else x for k, x in safetensors.numpy.load_file(source).items()}

    def by_torch(path, dtype):
        loaded = safetensors.torch.load_file(source)
        safetensors.torch.save_file({k: x.to(dtype) if x.is_floating_point() else x for k, x in loaded.items()}, path)

    def by_numpy(path, dtype):
        safetensors.numpy.save_file(cast(lambda x: x.astype(dtype)), path)

    def by_gguf(path):
        write_gguf(path, cast(lambda x: (gguf.quantize(x, Q.Q4_0), Q.Q4_0) if x.ndim > 1 else x))

    def casts(name):
        return {
            "torch": lambda p: by_torch(p, getattr(torch, name)),
            "ml_dtypes": lambda p: by_numpy(p, getattr(ml_dtypes, name)),
        }

    jobs = [
        ("bf16", "safetensors", casts("bfloat16")),
        ("e4m3fn", "safetensors", casts("float8_e4m3fn")),
        ("fp16", "h5", {"NumPy and h5py": lambda p: h5py_save(p, cast(lambda x: x.astype(np.float16)))}),
        ("q4_0", "h5", {"gguf": by_gguf}),
    ]
    if case != "huge":
        tf32 = fl.hdf5_type("tf32")
        jobs.append(("tf32", "h5", {"h5py": lambda p: h5py_save(p, cast(np.asarray), tf32)}))
    largest = max(tensors, key=lambda name: tensors[name].size)
    for fmt, suffix, peers in jobs:
        out = source.with_name(f"out.{suffix}")
        ours = writing(out, lambda p, fmt=fmt: fl.convert(source, p, fmt))
        assert same(fl.load(out)[largest], fl.round_to(tensors[largest], fmt))
        report("convert", f"{case} to {fmt} .{suffix}", ours, {k: writing(out, f) for k, f in peers.items()}, **work)


def choosing(case, source, work):
    out = source.with_name("out.h5")
    assert fl.convert(source, out, max_error=0.01, overwrite=True).stats.relative_rms <= 0.01
    ours = writing(out, lambda p: fl.convert(source, p, max_error=0.01))
    report("choose", f"{case}, convert with max_error=0.01", ours, {}, **work)

    def by_numpy():
        floats = [x for x in safetensors.numpy.load_file(source).values() if x.dtype.kind == "f"]
        for dtype in (np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn):
            errors = (x.astype(dtype).astype(np.float32) - x for x in floats)
            [(np.linalg.norm(error), np.abs(error).max()) for error in errors]

    ours = seconds(lambda: fl.compare(source, ["fp16", "bf16", "e4m3fn"]))
    report("choose", f"{case}, compare three formats", ours, {"ml_dtypes": seconds(by_numpy)}, **work)


def run(*command, cwd=None):
    subprocess.run(command, check=True, capture_output=True, cwd=cwd)


def commands(case, source):
    out = source.with_name("out.safetensors")
    ours = writing(out, lambda p: run(*COMMAND, "convert", source, p, "-f", "bf16"))
    script = writing(out, lambda p: run(sys.executable, "-c", TORCH_SCRIPT, source, p))
    report("command", f"{case}, convert to bf16", ours, {"torch script": script})
    report("command", f"{case}, info", seconds(lambda: run(*COMMAND, "info", source)), {})


def other_commands(folder):
    report("command", "--help", seconds(lambda: run(*COMMAND, "--help")), {"limit": 0.5}, target=1)
    np.save(folder / "small.npy", normal(100))
    lines = ["formats", "show 0.1", "compare small.npy", "samples samples.h5 --force", "devices", "demo"]
    for line in lines:
        command = [*COMMAND, *line.split()]
        report("command", line.split()[0], seconds(lambda command=command: run(*command, cwd=folder), least=1), {})


def growth(folder):
    """Ten times the tensors, against ten times the time of the usual 5,000."""
    out, times = folder / "out.safetensors", []
    for count in (5000, 50_000):
        tensors = dict.fromkeys(map(str, range(count)), normal(8, 32))
        source = folder / f"{count}.safetensors"
        save = writing(source, lambda p, tensors=tensors: fl.save(p, tensors))
        convert = writing(out, lambda p, source=source: fl.convert(source, p, "bf16"))
        times.append({"save": save, "load": seconds(lambda source=source: fl.load(source)), "convert": convert})
    for job, time in times[1].items():
        report("growth", f"{job} 50,000 tiny tensors", time, {"ten times 5,000": 10 * times[0][job]})


def reading_gguf(folder):
    blocks = np.tile(gguf.quantize(normal(64, 4096), Q.Q4_0), (16, 1))
    tensors = {f"blk.{i}": (blocks, Q.Q4_0) for i in range(16)}
    path = write_gguf(folder / "m.gguf", tensors, lambda w: w.add_token_list([f"token{i}" for i in range(49152)]))
    assert same(fl.load(path)["blk.3"], gguf.dequantize(blocks, Q.Q4_0))
    peer = seconds(lambda: gguf.GGUFReader(path))
    report("GGUF", "open, with 49,152 tokens", seconds(lambda: fl.open(path).close()), {"gguf": peer})
    listed = gguf.GGUFReader(path).tensors
    peer = seconds(lambda: [gguf.dequantize(tensor.data, Q.Q4_0) for tensor in listed])
    with fl.open(path) as file:
        ours = seconds(lambda: [np.asarray(array) for array in file.values()])
    report("GGUF", "Q4_0 to float32", ours, {"gguf": peer}, work=16 * 1024 * 4096 / 1e9, unit="G values/s")


def main(folder):
    for case, make in checkpoints():
        groups = [group for group in ("files", "convert", "choose", "command") if wanted(f"{group} {case}")]
        if not groups:
            continue
        tensors, source = make(), folder / "source.safetensors"
        safetensors.numpy.save_file(tensors, source)
        work = {"work": len(tensors), "unit": "tensors/s"}
        if case != "tiny":
            work = {"work": source.stat().st_size / 1e9, "unit": "GB/s"}
        if "files" in groups:
            saving_and_loading(case, tensors, folder, work)
        if "convert" in groups:
            converting(case, tensors, source, work)
        if "choose" in groups:
            choosing(case, source, work)
        if "command" in groups:
            commands(case, source)
    if wanted("other commands"):
        other_commands(folder)
    if wanted("growth"):
        growth(folder)
    if wanted("GGUF"):
        reading_gguf(folder)
    harness.save("files")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
