"""What the benchmarks share: a timer and one kind of result row.

Each `bench_*.py` is a plain script that checks its results, times them beside their peers and calls `report`.
With `--save FOLDER` the rows also go to FOLDER/NAME.json, with the hardware and versions.
"""

import argparse
import datetime
import importlib.metadata
import json
import os
import platform
import re
import statistics
import sys
import time
from pathlib import Path

PACKAGES = {"numpy", "numba", "ml_dtypes", "h5py", "wgpu", "torch", "onnxruntime", "gguf", "gfloat"}

parser = argparse.ArgumentParser()
parser.add_argument("--save", type=Path, help="folder for the results as JSON")
parser.add_argument("--only", default="", help="run the groups whose name matches this pattern")
options, _ = parser.parse_known_args()
rows = []


def wanted(group):
    return re.search(options.only, group) is not None


def seconds(call, budget=0.3, least=3):
    """The median time of a warm call."""
    call()
    times, end = [], time.perf_counter() + budget
    while len(times) < least or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def report(group, case, ours, peers, *, against=None, target=None, work=None, unit=None):
    """Record one row. `ours` and each of `peers` (name: time) are seconds for the same job.

    A ceiling, such as a plain copy of as many bytes, is a peer too. The ratio is the time of the peer named by
    `against` (the fastest by default) over ours, and `target` is the least that it should be.
    `work / seconds` is a rate in `unit`.
    """
    against = against or min(peers, key=peers.get, default=None)
    ratio = peers[against] / ours if against else None
    rows.append(
        dict(group=group, case=case, seconds=ours, peers=peers, against=against, ratio=ratio)
        | dict(target=target, work=work, unit=unit)
    )

    def show(t):
        return f"{work / t:.4g} {unit}" if work else f"{t * 1e6:.4g} us"

    verdict = f"{ratio:.2f}x {against}" if against else ""
    if target:
        verdict += f" (target {target:g}{'' if ratio >= target else ', SHORT'})"
    others = ", ".join(f"{name} {show(t)}" for name, t in peers.items())
    print(f"{group} | {case} | {show(ours)} | {verdict} | {others}", flush=True)


def save(name, gpu=None):
    """Write the rows, if asked to. `gpu` is the adapter's name."""
    if not options.save:
        return
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    run = dict(
        command=f"python tests/bench/{Path(sys.argv[0]).name}",
        date=datetime.date.today().isoformat(),
        cpu=f"{model[1] if model else platform.processor()}, {os.cpu_count()} cores",
        gpu=gpu,
        versions={p: importlib.metadata.version(p) for p in sorted(PACKAGES & sys.modules.keys())},
        rows=rows,
    )
    options.save.mkdir(parents=True, exist_ok=True)
    (options.save / f"{name}.json").write_text(json.dumps(run, indent=1) + "\n")
