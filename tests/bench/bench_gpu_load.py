"""From a cached HDF5 file to float32 on the GPU, beside h5py followed by torch. Opening the file is timed too.

h5py converts custom floats so slowly that it is timed on the first rows, and that time is scaled up.
It cannot decode a scaled scheme at all: there the peer only reads and uploads the packed bytes.
"""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch
from harness import report, save, seconds, wanted

import float_lab as fl
from float_lab import gpu

ROWS = 1024 if gpu.device().is_software else 16384
sample = np.random.default_rng(0).standard_normal((256, 4096), np.float32).clip(-5.9, 5.9)
weights = np.tile(sample, (ROWS // 256, 1))


def ours(path, name="w"):
    values = gpu.dequantize(gpu.load(path, name))
    gpu.synchronize()
    return values


def with_torch(array):
    if torch.cuda.is_available():
        torch.from_numpy(array).cuda().to(torch.float32 if array.dtype.kind == "f" else torch.uint8)
        torch.cuda.synchronize()


def peer(path, rows=None):
    with h5py.File(path) as file:
        for dataset in file["w"].values() if isinstance(file["w"], h5py.Group) else [file["w"]]:
            with_torch(dataset[:rows])


def one_tensor(path, fmt):
    x = weights if getattr(fmt, "signed", True) else np.abs(weights)
    fl.save(path, {"w": fl.quantize(x, fmt)}, overwrite=True)
    assert ours(path)[-256:].numpy().tobytes() == fl.quantize(x[-256:], fmt).dequantize().tobytes()
    if isinstance(fmt, fl.Scheme):
        peers, target = {"h5py + torch, not decoded": seconds(lambda: peer(path), 0, 1)}, None
    elif fmt.name in ("fp32", "fp16"):
        peers, target = {"h5py + torch": seconds(lambda: peer(path), 0)}, 3
    else:
        peers, target = {"h5py + torch": seconds(lambda: peer(path, 128), 0, 1) * ROWS / 128}, 100
    time = seconds(lambda: ours(path), 0.08)
    report("file to GPU", fmt.name, time, peers, target=target, work=ROWS * 4096 / 1e9, unit="G values/s")


def many_tensors(path, name):
    fl.save(path, {f"layer{i}": fl.quantize(sample[:16, :256], name) for i in range(500)}, overwrite=True)

    def by_h5py():
        with h5py.File(path) as file:
            for dataset in file.values():
                with_torch(dataset[...])

    def by_us():
        for packed in gpu.load(path).values():
            gpu.dequantize(packed)
        gpu.synchronize()

    report(
        "many small tensors to GPU",
        f"500 of 4,096 {name}",
        seconds(by_us, 0, 1),
        {"h5py + torch": seconds(by_h5py, 0, 1)},
    )


def host_to_host():
    halves = np.tile(sample.astype(np.float16), (ROWS // 128, 1))
    assert np.array_equal(gpu.f16_to_f32(halves)[-256:], halves[-256:])
    peers = {
        "NumPy": seconds(lambda: halves.astype(np.float32), 0, 1),
        "torch CPU": seconds(torch.from_numpy(halves).float),
    }
    time = seconds(lambda: gpu.f16_to_f32(halves))
    report("f16_to_f32", f"{halves.size:,} values", time, peers, work=halves.size / 1e9, unit="G values/s")


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "w.h5")
    if wanted("f16_to_f32"):
        host_to_host()
    for name in ("fp16", "e4m3fn") if wanted("many small tensors to GPU") else ():
        many_tensors(path, name)
    for fmt in fl.list_formats():
        # The two scale rules of MX give files of the same kind.
        if wanted(f"file to GPU {fmt.name}") and not fmt.name.endswith("_ceil"):
            one_tensor(path, fmt)
save("gpu_load", gpu.device().name)
