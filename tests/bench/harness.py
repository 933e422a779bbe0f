"""What the benchmarks share: timers, and the file of results.

Each `bench_*.py` passes its jobs to `run`. A job checks its results, times them beside their peers, and adds rows to a
`Group`, which becomes one plot. With `--save FOLDER`, each group replaces its namesake in FOLDER/PAGE.json as it goes.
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
import traceback
from pathlib import Path

PACKAGES = "numpy numba ml_dtypes h5py netCDF4 wgpu torch onnxruntime onnxruntime_ep_webgpu gguf gfloat safetensors"
WALL = "wall clock"

parser = argparse.ArgumentParser()
parser.add_argument("--save", type=Path, help="folder for the results as JSON")
parser.add_argument("--only", default="", help="run the jobs whose name matches this pattern")
parser.add_argument("--skip", default="^$", help="leave out the GPU peers whose name matches this pattern")
options, _ = parser.parse_known_args()
failures = []


def once(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def race(calls, before=lambda name: None, budget=0.3, least=3):
    """The median time of each of `calls` (name: function), warm. `before(name)` precedes every call, and is not timed.

    They take turns, so that a busy spell of the machine slows them all.
    """
    times, end = {name: [] for name in calls}, time.perf_counter() + budget * len(calls)
    while len(next(iter(times.values()))) <= least or time.perf_counter() < end:
        for name, call in calls.items():
            before(name)
            times[name].append(once(call))
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def seconds(call, budget=0.3, least=3):
    return race({"": call}, budget=budget, least=least)[""]


def attempt(name, job):
    """`job()`, or None if it fails: one failure should not cost the rest of a run."""
    try:
        return job()
    except Exception:
        traceback.print_exc()
        failures.append(name)
        return None


def each_peer(timers):
    """{name: seconds} for those of `timers` (name: function that gives seconds) that are wanted, and work."""
    found = {name: attempt(name, timer) for name, timer in timers.items() if not re.search(options.skip, name)}
    return {name: time for name, time in found.items() if time and time > 0}


def cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


class Group:
    """Rows that were timed together. `page` names their file, and `gpu` is the adapter's name, if one is used."""

    def __init__(self, page, title, clock=WALL, gpu=None, **facts):
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        self.title, self.path = title, options.save and options.save / f"{page}.json"
        self.record = dict(
            script=Path(sys.argv[0]).name,
            date=datetime.date.today().isoformat(),
            cpu=f"{model[1] if model else platform.processor()}, {cores()} cores",
            gpu=gpu,
            clock=clock,
            **facts,
            rows=[],
        )
        old = self._saved().get(title)
        self._old_rows = {row["case"]: row for row in old["rows"]} if old and gpu and old["gpu"] == gpu else {}

    def add(self, case, times, **facts):
        """One row. `times` has the seconds of "float_lab" and of each peer, named "library" or "library, setting"."""
        old = self._old_rows.get(case, {})
        known = old.get("times", {}) | old.get("earlier", {})
        # A peer keeps its best time on this GPU, so that a slow run of it cannot flatter us.
        earlier = {k: v for k, v in known.items() if not k.startswith("float_lab") and v < times.get(k, float("inf"))}
        shown = "; ".join(f"{name} {time * 1e6:,.1f} us" for name, time in times.items())
        print(f"{self.title} | {case} | {shown}", flush=True)
        self.add_facts(case, times=times, **facts, **({"earlier": earlier} if earlier else {}))

    def add_facts(self, case, **facts):
        self.record["rows"].append({"case": case, **facts})
        if self.path:
            used = [name for name in PACKAGES.split() if name in sys.modules]
            self.record["versions"] = {name: importlib.metadata.version(name) for name in used}
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft = self.path.with_suffix(".part")
            draft.write_text(json.dumps(self._saved() | {self.title: self.record}, indent=1) + "\n")
            draft.replace(self.path)

    def _saved(self):
        return json.loads(self.path.read_text()) if self.path and self.path.exists() else {}


def run(*jobs):
    for job in jobs:
        if re.search(options.only, job.__name__):
            spent = once(lambda job=job: attempt(job.__name__, job))
            print(f"({job.__name__} took {spent:.0f} s)", flush=True)
    if failures:
        sys.exit(f"failed: {', '.join(failures)}")
