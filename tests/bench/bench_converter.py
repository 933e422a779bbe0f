"""The whole `float-lab` command on a 2 GB bf16 checkpoint of 64 matrices, on two cores and on all of them.

The source is in the page cache. Every process that writes also syncs its output, as `convert --force` does. Linux only.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy
from harness import Group, run

import float_lab as fl

COMMAND = [sys.executable, "-m", "float_lab"]
TORCH_SCRIPT = """import os, sys, safetensors.torch as st
st.save_file({name: x.half() for name, x in st.load_file(sys.argv[1]).items()}, sys.argv[2])
os.fsync(os.open(sys.argv[2], os.O_RDONLY))
"""
ALL = sorted(os.sched_getaffinity(0))


def timed(command, out=None, cores=ALL, repeats=3):
    times = []
    for _ in range(repeats):
        if out:
            out.write_bytes(b"")  # replacing a file is what makes convert sync
        start = time.perf_counter()
        subprocess.run(["taskset", "-c", ",".join(map(str, cores)), *command], check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def make_checkpoint(path):
    weights = np.random.default_rng(0).normal(0, 0.02, 2**24 + 64).astype(ml_dtypes.bfloat16)
    safetensors.numpy.save_file({f"layer{i}.weight": weights[i:][: 2**24].reshape(4096, 4096) for i in range(64)}, path)
    os.sync()
    return weights[: 2**24].reshape(4096, 4096)


def jobs(folder):
    first = make_checkpoint(source := folder / "source.safetensors")
    fl.save(small := folder / "small.safetensors", {"w": first[:512]})
    copy = timed(["sh", "-c", 'cp "$0" "$1" && sync "$1"', source, folder / "copy"], folder / "copy")
    (folder / "copy").unlink()
    group = Group("files", f"A 2 GB checkpoint on {len(ALL)} cores", copy_seconds=copy)
    for fmt, name in {"q4_0": "out.h5", "nvfp4": "out.h5", "fp16": "out.safetensors"}.items():
        out = folder / name
        warm_up, line = ([*COMMAND, "convert", each, out, "--force", "-f", fmt] for each in (small, source))
        timed(warm_up, out, repeats=1)  # compiles
        times = {"float_lab": timed(line, out)}
        with fl.open(out) as written:
            assert np.array_equal(written["layer0.weight"][...], fl.round_to(first, fmt))
        if len(ALL) > 2:
            times["float_lab, two cores"] = timed(line, out, ALL[:2], repeats=1)
        if fmt == "fp16":
            times["torch script"] = timed([sys.executable, "-c", TORCH_SCRIPT, source, out], out)
        group.add(f"to {fmt}", times)


def large_checkpoint():
    with tempfile.TemporaryDirectory() as folder:
        jobs(Path(folder))


if __name__ == "__main__":
    run(large_checkpoint)
