"""HDF5 files beside plain h5py: tensors of every size and number, slices, filters, and netCDF.

Writes go from float32 to a new file, rounding included, and reads from a cached file to float32. h5py converts at a
steady rate, so on the large tensor it is timed on a sixteenth of the values.
"""

import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
from harness import report, save, seconds, wanted

import float_lab as fl
from float_lab.hdf5.write.samples import write_samples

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
    """Has HDF5 convert to the format. It has no scaled schemes, and is given float16 instead."""
    kind = fl.hdf5_type(name if isinstance(fl.get_format(name), fl.Format) else "fp16")
    padded = kind.id.get_precision() % 8
    with h5py.File(theirs, "w") as file:
        for key, x in tensors.items():
            options = dict(filters)
            if padded:
                options |= {"chunks": (min(len(x), 64), *x.shape[1:]), "dcpl": h5py.h5p.create(h5py.h5p.DATASET_CREATE)}
                options["dcpl"].set_filter(h5py.h5z.FILTER_NBIT, 0, ())
            if name == "fp32":
                file.create_dataset(key, data=x, **options)
            else:
                file.create_dataset(key, x.shape, kind, **options)[...] = x


def h5py_read(path):
    with h5py.File(path) as file:
        return {key: dataset.astype(np.float32)[...] for key, dataset in file.items()}


def h5py_save(tensors, **options):
    with h5py.File(theirs, "w") as file:
        for key, x in tensors.items():
            file.create_dataset(key, data=x, **options)


def h5py_load(path):
    with h5py.File(path) as file:
        return {key: dataset[...] for key, dataset in file.items()}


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


def sizes():
    """One float32 tensor, which h5py need not convert, and other inputs than contiguous float32."""
    for count in (100, 1 << 20, 1 << 28):
        x, times = np.resize(rng.standard_normal(min(count, 1 << 20), np.float32), count), 20 if count < 1 << 28 else 1
        write = write_seconds(lambda x=x: fl.save(ours, {"x": x}), ours, times)
        peer = write_seconds(lambda x=x: h5py_save({"x": x}), theirs, times)
        report("hdf5 sizes", f"save {count:,} float32", write, {"h5py": peer})
        theirs.unlink()
        assert np.array_equal(fl.load(ours)["x"], x)
        read, peer = seconds(lambda: fl.load(ours), least=2), seconds(lambda: h5py_load(ours), least=2)
        report("hdf5 sizes", f"load {count:,} float32", read, {"h5py": peer})
    x = rng.standard_normal((4096, 2048), np.float32)
    for case, values in {"transposed": x.T, "float64": x.astype(np.float64)}.items():
        write = write_seconds(lambda values=values: fl.save(ours, {"x": values}), ours, 3)
        peer = write_seconds(lambda values=values: h5py_save({"x": values}), theirs, 3)
        assert np.array_equal(h5py_load(ours)["x"], values)
        report("hdf5 sizes", f"save 8 M {case}", write, {"h5py": peer})
        write = write_seconds(lambda values=values: our_write({"x": values}, "tf32"), ours, 3)
        peer = 8 * write_seconds(lambda values=values: h5py_write({"x": values[: len(values) // 8]}, "tf32"), theirs, 1)
        report("hdf5 sizes", f"write 8 M {case} as tf32", write, {"h5py": peer})


def tiny():
    tensors = {f"layer{i}": x for i, x in enumerate(rng.standard_normal((5000, 128), np.float32))}
    rate = dict(work=len(tensors), unit="tensors/s")
    for name in ("fp32", "bf16", "tf32", "q4_0"):
        write = write_seconds(lambda name=name: our_write(tensors, name), ours, 1)
        peer = write_seconds(lambda name=name: h5py_write(tensors, name), theirs, 1)
        assert np.array_equal(our_read(ours)["layer4999"], fl.round_to(tensors["layer4999"], name))
        report("hdf5 tiny", f"write 5,000 {name}", write, {"h5py": peer}, **rate)
        peers = {"h5py": seconds(lambda: h5py_read(theirs), least=1)}
        report("hdf5 tiny", f"read 5,000 {name}", seconds(lambda: our_read(ours), least=1), peers, **rate)
    many = {f"{name}.{i}": x for name, x in tensors.items() for i in range(10)}
    rate = dict(work=len(many), unit="tensors/s")
    report("hdf5 tiny", "write 50,000 bf16", write_seconds(lambda: our_write(many, "bf16"), ours, 1), {}, **rate)
    report("hdf5 tiny", "read 50,000 bf16", seconds(lambda: our_read(ours), least=1), {}, **rate)
    h5py_save({f"layer{i}": np.ones(1 + i, np.float32) for i in range(2000)})
    peers = {"h5py": seconds(lambda: h5py_load(theirs))}
    report(
        "hdf5 tiny",
        "read 2,000 of different shapes",
        seconds(lambda: fl.load(theirs)),
        peers,
        work=2000,
        unit="tensors/s",
    )


def slice_seconds(path, pick, expected):
    """Our time and the peer's. They take turns, because HDF5 gives all openers of a file the first one's cache."""
    times = []
    for opener in (fl.open, h5py.File):
        with opener(path) as file:
            array = file["x"]
            assert np.array_equal(pick(array), expected)
            times.append(seconds(lambda array=array: pick(array), budget=0.1, least=1))
    return times[0], {"h5py": times[1]}


def slices():
    x = rng.standard_normal((4096, 2048), np.float32)
    cases = {"one row": 1000, "10 rows": np.s_[1000:1010], "a column": np.s_[:, 5], "100 scattered rows": np.s_[::41]}
    cases |= {"a 64 x 64 window": np.s_[500:564, 300:364], "every other column": np.s_[:512, ::2]}
    for name in ("fp32", "bf16", "tf32"):
        our_write({"x": x}, name, overwrite=True)
        rounded = fl.round_to(x, name)
        for case, key in cases.items():
            times = slice_seconds(ours, lambda a, key=key: a[key], rounded[key])
            report("hdf5 slices", f"{case} of {name}", *times)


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
        times = slice_seconds(theirs, lambda a: [a[i] for i in range(256)], our_read(theirs)["x"][:256])
        report("hdf5 filters", f"256 rows of those {name} tiles, one by one", *times)


def chunks():
    """float32 as other programs cut it."""
    x = np.resize(rng.standard_normal(1 << 20, np.float32).round(1), (4096, 4096))
    rate = dict(work=x.size / 1e9, unit="G values/s")
    cases = {
        "unfiltered tiles": dict(chunks=(128, 128)),
        "4,096 gzip tiles": dict(chunks=(64, 64), compression=1),
        "65,536 tiny tiles": dict(chunks=(16, 16)),
        "gzip columns": dict(chunks=(4096, 16), compression=1),
        "lzf tiles": dict(chunks=(512, 1024), compression="lzf"),
    }
    for case, options in cases.items():
        h5py_save({"x": x}, **options)
        assert np.array_equal(fl.load(theirs)["x"], x)
        peers = {"h5py": seconds(lambda: h5py_load(theirs), least=2)}
        report("hdf5 chunks", f"read {case}", seconds(lambda: fl.load(theirs), least=2), peers, **rate)

        def first_value(opener):
            with opener(theirs) as file:
                return file["x"][2000, 2000]

        times = [seconds(lambda opener=opener: first_value(opener), budget=0.1) for opener in (fl.open, h5py.File)]
        report("hdf5 chunks", f"open {case} for one value", times[0], {"h5py": times[1]})


def netcdf():
    """A compressed climate grid with gaps, beside xarray saving it as 16-bit integers."""
    import xarray

    air = 280 + 10 * rng.standard_normal((64, 256, 512), np.float32)
    air[:, :50] = np.nan
    source, target = Path(folder.name, "in.nc"), Path(folder.name, "out.nc")
    encoding = {"zlib": True, "complevel": 1, "_FillValue": -9999}
    xarray.Dataset({"air": (("time", "y", "x"), air)}).to_netcdf(source, encoding={"air": encoding})

    def with_xarray():
        with xarray.open_dataset(source) as data:
            data.to_netcdf(target, encoding={"air": encoding | {"dtype": "i2", "scale_factor": 0.02}})

    peers = {"xarray": write_seconds(with_xarray, target, 1)}
    convert = write_seconds(lambda: fl.convert(source, target, "fp16"), target, 1)
    with xarray.open_dataset(target) as data:
        assert np.array_equal(data["air"][0], fl.round_to(air[0], "fp16"), equal_nan=True)
    report("hdf5 netcdf", "convert 8 M values to fp16", convert, peers, work=air.size / 1e9, unit="G values/s")


def cold():
    """A new process that reads one small tensor, and the samples file."""
    our_write({"x": rng.standard_normal(100, np.float32)}, "tf32", overwrite=True)
    scripts = (
        f"import float_lab; float_lab.open({str(ours)!r})['x'][:]",
        f"import h5py; h5py.File({str(ours)!r})['x'][:]",
    )
    times = [seconds(lambda code=code: subprocess.run([sys.executable, "-c", code], check=True)) for code in scripts]
    report("hdf5 cold", "start Python and read 100 tf32 values", times[0], {"h5py": times[1]})
    report("hdf5 cold", "write the samples file", write_seconds(lambda: write_samples(ours), ours, 2), {})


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
        ours.unlink()
        data, begun = bytes(slab.size * 19 // 8), time.perf_counter()
        with ours.open("wb") as file:
            file.writelines([data] * count)
        peers = {"writing as many bytes": time.perf_counter() - begun}
        report("hdf5 huge", f"write {size} as tf32 by slabs", written - start, peers, **rate)
        report("hdf5 huge", f"read {size} of tf32 by slabs", done - written, {}, **rate)
        print(f"arrays peaked at {peak / 1e6:.0f} MB")


with folder:
    for group in (large, sizes, tiny, slices, filters, chunks, netcdf, cold, huge):
        if wanted(f"hdf5 {group.__name__}"):
            group()
save("hdf5")
