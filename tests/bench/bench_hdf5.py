"""HDF5 files beside h5py. A write goes from float32 to a new file, and a read from a cached file to float32."""

import tempfile
from functools import partial
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
from harness import Group, once, race, run

import float_lab as fl

x = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
folder = tempfile.TemporaryDirectory()
path = Path(folder.name, "x.h5")


def writes(calls, **options):
    return race(calls, before=lambda name: path.unlink(missing_ok=True), **options)


def h5py_save(tensors, **options):
    with h5py.File(path, "w") as file:
        for key, values in tensors.items():
            file.create_dataset(key, data=values, **options)


def h5py_load():
    with h5py.File(path) as file:
        return {key: dataset[...] for key, dataset in file.items()}


def h5py_write(name, raw):
    """Either HDF5 converts, or NumPy rounds and HDF5 is given the bits. tf32 goes through the N-bit filter, as ours."""
    kind, options = fl.hdf5_type(name).id.copy(), {}
    if name == "tf32":
        kind.set_size(4)
        options = {"chunks": (64, x.shape[1]), "dcpl": h5py.h5p.create(h5py.h5p.DATASET_CREATE)}
        options["dcpl"].set_filter(h5py.h5z.FILTER_NBIT, 0, ())
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("x", x.shape, h5py.Datatype(kind), **options)
        if not raw:
            dataset[...] = x
            return
        if name == "tf32":
            bits = x.view(np.uint32) + 0x1000  # ties go away from zero, which is the cheapest way to round
            bits >>= 13
        else:
            bits = x.astype(ml_dtypes.bfloat16).view(np.uint16)
        dataset.id.write(h5py.h5s.ALL, h5py.h5s.ALL, bits, mtype=kind)


def h5py_read_raw():
    """Read the bits unconverted, and shift them to the top of a float32."""
    with h5py.File(path) as file:
        kind = file["x"].id.get_type()
        size = kind.get_size()
        data = np.empty(x.size * size + 1, np.uint8)
        file["x"].id.read(h5py.h5s.ALL, h5py.h5s.ALL, data, mtype=kind)
        bits = np.ndarray(x.size, np.uint16 if size == 2 else np.uint32, data, strides=size)
        return np.left_shift(bits, 32 - kind.get_precision(), dtype=np.uint32).view(np.float32).reshape(x.shape)


def our_write(name):
    fl.save(path, {"x": fl.quantize(x, name)})


def our_read():
    with fl.open(path) as file:
        return np.asarray(file["x"], np.float32)


def narrow_floats():
    group = Group("hdf5", "Narrow floats in HDF5, 17 million values")
    for name in "bf16", "tf32":
        slow = once(partial(h5py_write, name, raw=False))
        times = writes({"float_lab": partial(our_write, name), "h5py, raw bits": partial(h5py_write, name, raw=True)})
        assert np.allclose(our_read(), x, rtol=2**-8)
        group.add(f"write {name}", times | {"h5py, HDF5 converts": slow}, count=x.size)
        path.unlink()
        our_write(name)
        assert np.array_equal(our_read(), fl.round_to(x, name)) and np.array_equal(our_read(), h5py_read_raw())
        times = race({"float_lab": our_read, "h5py, raw bits": h5py_read_raw})
        group.add(f"read {name}", times | {"h5py, HDF5 converts": once(h5py_load)}, count=x.size)


def float32():
    group = Group("hdf5", "Plain float32 in HDF5")
    for case, tensors, ours, theirs in [
        ("17 million values", {"x": x}, {}, {}),
        ("4 million values with gzip", {"x": x[:1024]}, {"gzip": 1}, {"compression": 1, "shuffle": True}),
        ("1,000 tensors of 128 values", {f"t{i}": x[i, :128] for i in range(1000)}, {}, {}),
    ]:
        calls = {"float_lab": partial(fl.save, path, tensors, **ours), "h5py": partial(h5py_save, tensors, **theirs)}
        group.add(f"write {case}", writes(calls))
        loaded = fl.load(path)
        assert all(np.array_equal(loaded[key], values) for key, values in tensors.items())
        group.add(f"read {case}", race({"float_lab": partial(fl.load, path), "h5py": h5py_load}))
    h5py_save({"x": x})
    with fl.open(path) as ours, h5py.File(path) as theirs:
        arrays = {"float_lab": ours["x"], "h5py": theirs["x"]}
        assert all(np.array_equal(array[1000], x[1000]) for array in arrays.values())
        group.add("read one row of an open file", race({name: lambda a=a: a[1000] for name, a in arrays.items()}))


if __name__ == "__main__":
    with folder:
        run(narrow_floats, float32)
