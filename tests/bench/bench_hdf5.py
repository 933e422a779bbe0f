"""HDF5 files beside plain h5py: one large tensor, 5,000 tiny ones, slices, filters, and one huge tensor.

Writes go from float32 to a new file, rounding included, and reads from a cached file to float32. h5py converts at a
steady rate, so on the large tensor it is timed on a sixteenth of the values.
"""

import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
from harness import report, save, seconds, wanted

import float_lab as fl

rng = np.random.default_rng(0)
folder = tempfile.TemporaryDirectory()
ours, theirs = Path(folder.name, "ours.h5"), Path(folder.name, "theirs.h5")


def write_seconds(write, path, times=5):
    """The median time to write a new file; deleting the one before is not counted."""
    spans = []
    for _ in range(times + 1):
        path.unlink(missing_ok=True)
        start = time.perf_counter()
        write()
        spans.append(time.perf_counter() - start)
    return statistics.median(spans[1:])


def h5py_write(tensors, name, **filters):
    kind = fl.hdf5_type(name)
    padded = kind.id.get_precision() % 8
    with h5py.File(theirs, "w") as file:
        for key, x in tensors.items():
            options = dict(filters)
            if padded:
                options |= {"chunks": (min(len(x), 64), *x.shape[1:]), "dcpl": h5py.h5p.create(h5py.h5p.DATASET_CREATE)}
                options["dcpl"].set_filter(h5py.h5z.FILTER_NBIT, 0, ())
            file.create_dataset(key, x.shape, kind, **options)[...] = x


def h5py_read(path):
    with h5py.File(path) as file:
        return {key: dataset.astype(np.float32)[...] for key, dataset in file.items()}


def our_write(tensors, name, **filters):
    fl.save(ours, {key: fl.quantize(x, name) for key, x in tensors.items()}, **filters)


def our_read(path):
    with fl.open(path) as file:
        return {key: np.asarray(array, np.float32) for key, array in file.items()}


def large():
    x = rng.standard_normal((8192, 4096), np.float32)
    rate, part = dict(work=x.size / 1e9, unit="G values/s"), {"x": x[:512]}
    for name in ("bf16", "fp24", "tf32", "e4m3fn", "e5m7", "mxfp4"):
        group, targeted = "hdf5 large", name in ("bf16", "fp24", "tf32")
        write = write_seconds(lambda name=name: our_write({"x": x}, name), ours)
        assert np.array_equal(our_read(ours)["x"], fl.round_to(x, name))
        data = bytes(ours.stat().st_size)
        writers = {"writing as many bytes": write_seconds(lambda data=data: theirs.write_bytes(data), theirs, 3)}
        readers, against = {}, None
        if name != "mxfp4":
            writers["h5py"] = 16 * write_seconds(lambda name=name: h5py_write(part, name), theirs, 2)
            readers["h5py"], against = 16 * seconds(lambda: h5py_read(theirs), least=2), "h5py"
        report(group, f"write {name}", write, writers, against=against, target=30 if targeted else None, **rate)
        report(group, f"read {name}", seconds(lambda: our_read(ours)), readers, target=50 if targeted else None, **rate)
        report(group, f"load {name}, still packed", seconds(lambda: fl.load(ours)), {}, **rate)


def tiny():
    tensors = {f"layer{i}": x for i, x in enumerate(rng.standard_normal((5000, 100), np.float32))}
    rate = dict(work=len(tensors), unit="tensors/s")
    for name in ("fp32", "bf16", "tf32"):
        write = write_seconds(lambda name=name: our_write(tensors, name), ours, 1)
        peer = write_seconds(lambda name=name: h5py_write(tensors, name), theirs, 1)
        assert np.array_equal(our_read(ours)["layer4999"], fl.round_to(tensors["layer4999"], name))
        report("hdf5 tiny", f"write 5,000 {name}", write, {"h5py": peer}, **rate)
        peers = {"h5py": seconds(lambda: h5py_read(theirs), least=1)}
        report("hdf5 tiny", f"read 5,000 {name}", seconds(lambda: our_read(ours), least=1), peers, **rate)


def slices():
    x = rng.standard_normal((4096, 2048), np.float32)
    cases = {"one row": 1000, "10 rows": np.s_[1000:1010], "a column": np.s_[:, 5], "100 scattered rows": np.s_[::41]}
    for name in ("fp32", "bf16", "tf32"):
        our_write({"x": x}, name, overwrite=True)
        with fl.open(ours) as file, h5py.File(ours) as plain:
            lazy, dataset = file["x"], plain["x"]
            for case, key in cases.items():
                assert np.array_equal(lazy[key], dataset[key])
                times = [seconds(lambda a=a, key=key: a[key], budget=0.1, least=1) for a in (lazy, dataset)]
                report("hdf5 slices", f"{case} of {name}", times[0], {"h5py": times[1]})


def filters():
    tensors = {"x": rng.standard_normal((2048, 2048), np.float32)}
    rate = dict(work=2048**2 / 1e9, unit="G values/s")
    for name in ("fp32", "bf16"):
        write = write_seconds(lambda name=name: our_write(tensors, name, gzip=1, shuffle=True, checksum=True), ours, 2)
        options = dict(compression=1, shuffle=True, fletcher32=True)
        peer = write_seconds(lambda name=name, options=options: h5py_write(tensors, name, **options), theirs, 2)
        report("hdf5 filters", f"write {name}, all filters", write, {"h5py": peer}, **rate)
        assert np.array_equal(our_read(theirs)["x"], h5py_read(theirs)["x"])
        peers = {"h5py": seconds(lambda: h5py_read(theirs))}
        report("hdf5 filters", f"read h5py's {name} tiles", seconds(lambda: our_read(theirs)), peers, **rate)
        with fl.open(theirs) as file, h5py.File(theirs) as plain:
            times = [seconds(lambda a=a: [a[i] for i in range(256)], least=1) for a in (file["x"], plain["x"])]
        report("hdf5 filters", f"256 rows of those {name} tiles, one by one", times[0], {"h5py": times[1]})


def huge():
    """The same slabs for a tensor of 0.4 GB and one of 4 GB as float32: the rate and the memory should not change."""
    slab = rng.standard_normal((1024, 4096), np.float32)

    def write(count):
        with fl.Writer(ours) as writer, writer.tensor("x", (count * 1024, 4096), "tf32") as tensor:
            for _ in range(count):
                tensor.write(slab)

    def read():
        with fl.open(ours) as file:
            for values in file["x"].slabs():
                last = values[-1]
        assert last == fl.round_to(slab[-1, -1], "tf32")

    ours.unlink(missing_ok=True)
    write(1), read()
    for count in (24, 240):
        ours.unlink()
        tracemalloc.start()
        start = time.perf_counter()
        write(count)
        written = time.perf_counter()
        read()
        done, peak = time.perf_counter(), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        rate, size = dict(work=count * slab.size / 1e9, unit="G values/s"), f"{count * slab.nbytes / 1e9:.1f} GB"
        report("hdf5 huge", f"write {size} as tf32 by slabs", written - start, {}, **rate)
        report("hdf5 huge", f"read {size} of tf32 by slabs", done - written, {}, **rate)
        print(f"arrays peaked at {peak / 1e6:.0f} MB")


with folder:
    for group in (large, tiny, slices, filters, huge):
        if wanted(f"hdf5 {group.__name__}"):
            group()
save("hdf5")
