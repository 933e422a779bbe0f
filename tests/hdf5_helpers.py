"""What the HDF5 tests share."""

import subprocess

import h5py
import numpy as np
from layout_reader import number, parse_format

import float_lab as fl
from float_lab.hdf5.read.reader import Hdf5Reader

NAMED = [f for f in fl.list_formats() if isinstance(f, fl.Format)]
SCHEMES = [f for f in fl.list_formats() if isinstance(f, fl.Scheme)]
# Each stands for one way in which a format is not IEEE's, or not float32's.
UNUSUAL = [
    fl.get_format(name)
    for name in (
        *("p3109_k8p1se", "p3109_k8p4se", "p3109_k8p4ue", "p3109_k8p8uf", "p3109_k4p2sf", "p3109_k12p3se"),
        *("e5m7", "e3m3b7fn", "e2m1b1", "ue4m4", "e5m0", "e0m3b0none", "e1m2b0", "e4m2b-5", "e3m2b40", "e10m5"),
        *("e3m2b3none_nozero", "ue11m2b1030fn", "e7m8b63fn"),
    )
]
WIDE = [fl.get_format(name) for name in ("e8m23b130fn", "ue8m24b127none_nozero", "e11m20", "e6m14b32fnuz", "e9m12")]


def every_code(f):
    """All codes of a format of up to 16 bits; of a wider one, the ends of its range and a sample."""
    if f.bits <= 16:
        return np.arange(1 << f.bits, dtype=f.code_dtype)
    ends = np.r_[0:4, f.max_code - 3 : f.max_code + 4, f.magnitude_mask].clip(0, f.magnitude_mask)
    sample = np.random.default_rng(f.bits).integers(0, 1 << f.bits, 3000)
    return np.r_[ends, ends | f.sign_mask, sample].astype(f.code_dtype)


def values_of(codes, f):
    layout = parse_format(f.spec)
    return np.array([number(code, *layout) for code in codes.tolist()])


def assert_same(found, expected):
    """Equal values, NaN in the same places, and the same sign of zero."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape
    np.testing.assert_array_equal(found, expected)
    if expected.dtype.kind == "f":
        assert np.array_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]))


def assert_same_bits(found, q):
    if isinstance(found, np.ndarray):
        found = fl.Quantized.from_array(found)
    assert (found.layout, found.format.name) == (q.layout, q.format.name)
    assert {part: data.tobytes() for part, data in found.parts.items()} == {
        part: data.tobytes() for part, data in q.parts.items()
    }


def write(path, tensors, **options):
    with fl.Writer(path, **options) as writer:
        for name, value in tensors.items():
            writer[name] = value
    return path


def load(path, **options):
    with Hdf5Reader(path, **options) as reader:
        return {name: array.load() for name, array in reader.items()}


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def creation(*filters, chunks=None):
    plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    if chunks:
        plist.set_chunk(chunks)
    for code in filters:
        plist.set_filter(code, 0, (4,) if code == h5py.h5z.FILTER_DEFLATE else ())
    return plist


def h5dump(path, name):
    """The values that the h5dump program prints for a dataset."""
    command = ["h5dump", "-d", name, "-y", "-w", "0", "-A", "0", "-m", "%.17g", path]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return np.array([float(word) for word in text.split("DATA {")[1].split("}")[0].replace(",", " ").split()])
