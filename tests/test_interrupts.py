"""Ctrl-C at random moments. Each job runs in a process of its own, in which a timer sends the signal."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest
from checkpoints import normal, same

import float_lab as fl
from float_lab import gpu


class Keyboard:
    """Runs a function, and presses Ctrl-C at a random moment of the time that it usually takes."""

    def __init__(self, seed):
        self.rng, self.seconds, self.counts = np.random.default_rng(seed), {}, Counter()
        self.too_late = lambda frame: False
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, self.press)
        sys.unraisablehook = lambda lost: self.counts.update([f"swallowed {lost.exc_type.__name__}"])

    def press(self, number, frame):
        self.pressed = "late" if self.too_late(frame) else "in time"
        signal.raise_signal(signal.SIGINT)

    def run(self, key, function):
        """The result, or None if it was interrupted."""
        self.pressed = None
        if key not in self.seconds:
            function()  # compiles
            start, result = time.perf_counter(), function()
            self.seconds[key] = time.perf_counter() - start
            return result
        try:
            signal.setitimer(signal.ITIMER_REAL, self.rng.uniform(1e-6, self.seconds[key]))
            result = function()
            signal.setitimer(signal.ITIMER_REAL, 0)
            return result
        except KeyboardInterrupt:
            self.counts["interrupted"] += 1
            return None


def descriptors():
    return len(os.listdir("/dev/fd"))


def gpu_calls(keyboard, folder, rounds):
    x, big = normal(32, 64), normal(300, 300)
    t, w = gpu.tensor(x), gpu.tensor(q := fl.quantize(x, "q4_0"))
    replay = gpu.record(lambda a: a * 2 + 1, x)
    jobs = [
        (lambda: (t * 3).numpy(), x * 3),
        (lambda: gpu.tensor(big).T.numpy(), big.T),
        (lambda: gpu.linear(x, w).numpy(), x @ q.dequantize().T),
        (lambda: gpu.quantize(t, "q4_0").numpy(), q.dequantize()),
        (lambda: replay(x).numpy(), x * 2 + 1),
        (lambda: [t + i for i in range(70)][-1].numpy(), x + 69),
    ]
    before = gpu.memory().in_use
    for i in range(rounds):
        earlier = t + float(i)  # still in the queue
        function, expected = jobs[i % len(jobs)]
        result = keyboard.run(i % len(jobs), function)
        assert result is None or np.allclose(result, expected, atol=1e-4)
        assert same(earlier.numpy(), x + np.float32(i))
    del earlier
    gc.collect()
    assert gpu.memory().in_use == before


def slices(keyboard, folder, rounds):
    x = normal(600, 1000).round(1)
    np.savez_compressed(folder / "x.npz", x=x)
    fl.save(folder / "x.h5", {"x": fl.quantize(x, "fp32")}, gzip=1)
    fl.save(folder / "x.safetensors", {"x": x})
    with h5py.File(folder / "tiled.h5", "w") as file:
        file.create_dataset("x", data=x, chunks=(64, 64), compression="gzip")
    arrays = [fl.open(path)["x"] for path in sorted(folder.iterdir())]
    before = descriptors()
    for i in range(rounds):
        array, (start, later) = arrays[i % len(arrays)], sorted(keyboard.rng.integers(0, 300, 2))
        result = keyboard.run(i % len(arrays), lambda: array[start : start + 300])  # noqa: B023
        assert result is None or same(result, x[start : start + 300])
        assert same(array[later + 290 : later + 300], x[later + 290 : later + 300])
    assert descriptors() == before


def writes(keyboard, folder, rounds, write):
    """A write that Ctrl-C reaches before its commit leaves the old file. One that it does not is whole."""
    names = ["o.h5", "o.safetensors", "o.npz", "o.safetensors.index.json"]
    tensors = {f"t{i}": normal(8, 32, seed=i).astype("f2").astype("f4") for i in range(6)}
    fl.save(folder / "in.h5", tensors)
    (out := folder / "out").mkdir()
    stdout, before = sys.stdout, descriptors()
    for i in range(rounds):
        for path in out.iterdir():
            path.unlink()
        (target := out / names[i % len(names)]).write_bytes(b"old")

        def too_late(frame, target=target):
            stack = [frame]
            while stack[-1].f_back:
                stack.append(stack[-1].f_back)
            return target.stat().st_size != 3 or any(each.f_code.co_name == "_commit" for each in stack)

        keyboard.too_late = too_late
        keyboard.run(target.name, lambda: write(folder / "in.h5", tensors, target))
        if keyboard.pressed == "in time" or target.stat().st_size == 3:
            assert target.read_bytes() == b"old" and os.listdir(out) == [target.name]
        else:
            assert all(same(found, tensors[name]) for name, found in fl.load(target).items())
            assert not [name for name in os.listdir(out) if "partial" in name]
        assert descriptors() == before and sys.stdout is stdout
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert threading.active_count() <= 17


def saves(keyboard, folder, rounds):
    def write(source, tensors, target):
        fl.save(target, tensors, overwrite=True, shard_size="2kB" if "json" in target.name else None)

    writes(keyboard, folder, rounds, write)


def conversions(keyboard, folder, rounds):
    def write(source, tensors, target):
        fl.convert(source, target, "fp16", max_error=0.01, overwrite=True, progress=True)

    writes(keyboard, folder, rounds, write)


JOBS = {"gpu_calls": 2400, "slices": 1000, "saves": 1000, "conversions": 300}


@pytest.mark.parametrize("times", [1, pytest.param(10, marks=pytest.mark.slow)])
@pytest.mark.parametrize("job", JOBS)
def test_interrupts(tmp_path, job, times):
    command = [sys.executable, __file__, job, tmp_path, str(rounds := times * JOBS[job])]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200 * times)
    assert result.returncode == 0, result.stderr
    counts = json.loads(result.stdout)
    # wgpu and h5py have finalisers, in which Python drops the exception; the call then just runs to its end.
    assert counts.keys() <= {"interrupted", *["swallowed KeyboardInterrupt"] * (job in ("gpu_calls", "slices"))}
    assert counts["interrupted"] > rounds / 10


if __name__ == "__main__":
    keyboard = Keyboard(0)
    globals()[sys.argv[1]](keyboard, Path(sys.argv[2]), int(sys.argv[3]))
    print(json.dumps(keyboard.counts))
