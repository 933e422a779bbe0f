"""Our own files: round trips, filters, slabs, lazy slices, and the layout that is promised."""

import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import h5py
import layout_reader
import ml_dtypes
import numpy as np
import pytest
from hdf5_helpers import NAMED, SCHEMES, UNUSUAL, WIDE, assert_same, assert_same_bits, every_code, load, normal, write

import float_lab as fl
from float_lab.hdf5.read.reader import Hdf5Reader
from float_lab.quant.stream import Extremes

FILTERS = [{}, {"nbit": False}, {"gzip": 1}, {"shuffle": True}, {"gzip": 1, "shuffle": True, "checksum": True}]
GOLDEN = Path(__file__).parent / "data/layout_v1.h5"


@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_round_trips_over_shapes(tmp_path, options):
    shapes = [(), (0,), (3, 0, 2), (1,), (5, 1, 3), (300_007,), (3, 2, 140_001), (2, 270_001)]
    tensors = {
        f"{name} {shape}": fl.quantize(2 * normal(shape) + 1, name, saturate=True)
        for name in ("bf16", "tf32", "fp24", "e4m3fn", "e2m1", "e10m5", "mxfp6_e2m3")
        for shape in (shapes if name in ("tf32", "e4m3fn", "bf16") else shapes[:6])
    }
    path = write(tmp_path / "x.h5", tensors, **options)
    with h5py.File(path) as file, Hdf5Reader(path) as reader:
        assert list(reader) == list(tensors)
        for name, q in tensors.items():
            assert_same_bits(reader[name].load(), q)
            assert_same(reader[name][...], q.dequantize())
            if isinstance(q.format, fl.Format) and (q.size < 400_000 or name.startswith("tf32")):
                assert_same(file[name][...], q.dequantize())


def test_chunks_are_those_of_hdf5s_own_filters(tmp_path):
    q = fl.quantize(normal(5001), "tf32")
    with h5py.File(write(tmp_path / "x.h5", {"ours": q}, shuffle=True, checksum=True), "r+") as file:
        ours = file["ours"].id
        theirs = h5py.h5d.create(file.id, b"theirs", ours.get_type(), ours.get_space(), ours.get_create_plist())
        theirs.write(h5py.h5s.ALL, h5py.h5s.ALL, q.dequantize())
        assert ours.read_direct_chunk((0,)) == theirs.read_direct_chunk((0,))


@pytest.mark.parametrize("shape", [(50257, 7), (1031, 1031), (7, 100_003), (1_000_003,)])
def test_files_are_their_nominal_size(tmp_path, shape):
    for name, bits in {"tf32": 19, "e4m3fn": 9, "mxfp4": 4.25, "nvfp4": 4.5}.items():
        path = write(tmp_path / f"{name}.h5", {"x": fl.quantize(normal(shape), name)})
        assert path.stat().st_size < 1.003 * np.prod(shape) * bits / 8 + 5000


@pytest.mark.parametrize("options", [{}, {"gzip": True, "checksum": True}], ids=str)
def test_numpy_arrays_come_back_as_they_were(tmp_path, options):
    grid = np.arange(24).reshape(2, 3, 4)
    arrays = {str(code): grid.astype(code) for code in ("?", "i1", "<u2", ">i4", "i8", "f2", ">f2", ">f4", "f8", "c8")}
    arrays |= {
        "fortran": np.asfortranarray(grid),
        "reversed": grid[::-1, :, ::2],
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3), np.int16),
        "long": np.arange(3, dtype=np.longdouble) / 3,
        "bytes": np.array([b"ab", b"c"]),
        "text": np.array([["größe", ""]]),
        "word": np.array("one"),
        "records": np.array([(1, 2.5)], "i2,f4"),
    }
    found = load(write(tmp_path / "x.h5", arrays, **options))
    for name, array in arrays.items():
        assert type(found[name]) is np.ndarray and found[name].shape == array.shape
        assert found[name].tolist() == array.tolist()
        assert name in ("text", "word") or found[name].dtype == array.dtype.newbyteorder("=")


def test_ml_dtypes_arrays_are_stored_as_numbers(tmp_path):
    arrays = {
        t.__name__: np.array([[1, 4]], t).T
        for t in (ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu)
    }
    path = write(tmp_path / "x.h5", arrays | {"int4": np.array([-8, 7], ml_dtypes.int4)})
    with h5py.File(path) as file:
        assert file["int4"][...].tolist() == [-8, 7]
        for name, array in arrays.items():
            assert file[name][...].tolist() == [[1], [4]]
            assert fl.read_tensor(file, name).to_ml_dtypes().dtype == array.dtype


def test_what_hdf5_cannot_hold_is_named(tmp_path):
    for value in (np.array([{}], object), np.array(["2027-01-02"], "M8[D]"), None):
        with pytest.raises(TypeError, match="tensor 'odd'"):
            write(tmp_path / "x.h5", {"odd": value})
    with pytest.raises(TypeError, match="attribute 'config'"):
        write(tmp_path / "x.h5", {}, attrs={"config": {"a": 1}})
    with pytest.raises(ValueError, match="reserved"):
        write(tmp_path / "x.h5", {}, attrs={"float_lab": 1})
    with pytest.raises(ValueError, match="gzip is a level"):
        write(tmp_path / "x.h5", {}, gzip=11)
    assert not list(tmp_path.iterdir())


def test_attributes(tmp_path):
    attrs = {"z": "größe", "step": 7, "rate": 0.1, "long": "x" * 100_000, "tags": ["a", "é"], "grid": np.eye(200)}
    with Hdf5Reader(write(tmp_path / "x.h5", {}, attrs=attrs)) as reader:
        assert list(reader.attrs) == list(attrs)
        assert all(np.array_equal(reader.attrs[key], value) for key, value in attrs.items())


def test_the_same_tensors_give_the_same_file(tmp_path):
    tensors = {"a/b": fl.quantize(normal(2_000_000), "tf32"), "c": fl.quantize(normal(99), "int4")}
    assert write(tmp_path / "1.h5", tensors).read_bytes() == write(tmp_path / "2.h5", tensors).read_bytes()


def layout_examples():
    """One small tensor of every kind, from numbers that no library's random generator decides."""
    x = (np.arange(6 * 35, dtype=np.float32) * 37 % 101 - 40).reshape(6, 35) / 8
    tensors = {
        f"formats/{f}": fl.Quantized.from_codes(every_code(f)[:: 1 + (f.bits > 8) * 211], f)
        for f in NAMED + UNUSUAL
        if f.bits <= 16
    }
    tensors |= {f"formats/{f}": fl.quantize(np.abs(x[0]) + 1, f) for f in NAMED + WIDE if f.bits > 16}
    tensors |= {f"schemes/{s}": fl.quantize(x, s) for s in SCHEMES}
    return tensors | {
        "schemes/float_zero": fl.quantize(x, "uint3:bf16:8:float_zero"),
        "schemes/axis": fl.quantize(x.reshape(6, 5, 7), "mxfp4", axis=0),
        "schemes/merged": fl.quantize(x.reshape(2, 3, 5, 7), "int4_asym"),
        "schemes/scalar": fl.quantize(3.3, "nvfp4"),
        "/spelled//größe ": fl.quantize(3.3, "tf32"),
        "empty": fl.quantize(x[:0], "e4m3fn"),
        "ids": np.arange(5, dtype=np.int16),
    }


@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_a_reader_written_from_the_layout_page(tmp_path, options):
    tensors = layout_examples()
    found = layout_reader.read(write(tmp_path / "x.h5", tensors, **options))
    assert found.keys() == tensors.keys()
    for name, q in tensors.items():
        assert_same(found[name], np.asarray(q))


def test_a_version_1_file_stays_readable():
    """The file was written by the first release from `layout_examples`. Never write it again."""
    expected = layout_reader.read(GOLDEN)
    with Hdf5Reader(GOLDEN) as reader:
        assert len(reader) == 75 and list(reader) == list(expected) and reader.attrs == {"title": "layout version 1"}
        for name, array in reader.items():
            assert_same(array.load(), expected[name])
        assert reader["schemes/axis"].format == fl.get_format("mxfp4")
        assert reader["formats/e4m3fn"].load().codes.tolist() == list(range(256))
        assert reader["/spelled//größe "][()] == 3.30078125


@pytest.mark.parametrize(
    "fmt", ["bf16", "fp24", "tf32", "e2m1", "mxfp4", "int4_asym", "nvfp4", "fp8_tensor", "fp8_row"]
)
def test_slabs_give_the_bits_of_quantize(tmp_path, fmt):
    x = normal((3, 701, 301)).astype(np.float16)
    cuts = np.sort(np.random.default_rng(1).integers(0, x.size, 9))
    options = {"rounding": "stochastic", "seed": 5}
    q, buffer = fl.quantize(x, fmt, **options), np.empty_like(x[0])
    with fl.Writer(tmp_path / "x.h5") as writer:
        with (
            writer.tensor("ragged", x.shape, fmt, **options) as ragged,
            writer.tensor("planes", x.shape, fmt, **options) as planes,
        ):
            for piece in np.split(x.ravel(), [0, 1, 3, *cuts]):
                ragged.write(piece)
            for plane in x:
                buffer[...] = plane
                planes.write(buffer)
        extremes = Extremes(q.layout).push(x) if fmt == "nvfp4" else None
        with writer.tensor("whole", x.shape, fmt, extremes=extremes, **options) as whole:
            whole.write(np.asfortranarray(x))
    for found in load(tmp_path / "x.h5").values():
        assert_same_bits(found, q)


def test_bad_slabs_leave_no_tensor_and_a_usable_writer(tmp_path):
    bad = [("bf16", [1, 2], "4 values, not 2"), ("bf16", [1] * 5, "4 values, not 5"), ("fp16", [7e4] * 4, "70000")]
    bad += [("bf16", np.ones((4, 1)), "whole rows"), (np.uint8, [1, 2, 3, 300], "uint8 cannot hold 300")]
    with fl.Writer(tmp_path / "x.h5") as writer:
        for fmt, values, message in bad:
            with pytest.raises(ValueError, match=f"'a/b'.*{message}"), writer.tensor("a/b", (2, 2), fmt) as tensor:
                tensor.write(values)
        with writer.tensor("a", 3, "int32") as tensor:
            tensor.write([1, 2, 3])
    found = load(tmp_path / "x.h5")
    assert list(found) == ["a"] and found["a"].dtype == np.int32 and found["a"].tolist() == [1, 2, 3]


def test_lazy_arrays_copy_with_their_bits(tmp_path):
    tensors = {name: fl.quantize(normal((1001, 333)), name, axis=0) for name in ("tf32", "e2m3", "nvfp4")}
    with Hdf5Reader(write(tmp_path / "x.h5", tensors)) as reader:
        found = load(write(tmp_path / "copy.h5", reader, gzip=1))
        for name, q in tensors.items():
            assert_same_bits(found[name], q)
            assert_same(np.concatenate(list(reader[name].slabs(50_001))), q.dequantize().ravel())
            assert reader[name].parts["codes"][1001:200_002].tobytes() == q.parts["codes"][1001:200_002].tobytes()


def random_index(rng, shape):
    def one(length):
        a, b = rng.integers(-length - 2, length + 2, 2).tolist()
        kinds = [slice(None), slice(a, b), slice(a, None, -3), slice(None, b, 2), int(rng.integers(-length, length))]
        kinds += [rng.integers(-length, length, 3), rng.integers(0, length, (2, 1)).tolist(), rng.random(length) < 0.1]
        return kinds[rng.integers(len(kinds))]

    key = [one(length) for length in shape[: rng.integers(len(shape) + 1)]]
    for extra in (None, ..., True):
        if rng.random() < 0.15:
            key.insert(rng.integers(len(key) + 1), extra)
    return tuple(key)


def test_slices_are_numpys(tmp_path):
    x, rng = normal((9, 40, 1100)), np.random.default_rng(2)
    tensors = {"tf32": fl.quantize(x, "tf32"), "axis": fl.quantize(x, "mxfp4", axis=1), "plain": x}
    with h5py.File(write(tmp_path / "x.h5", tensors), "r+") as file:
        file.create_dataset("tiles", data=x, chunks=(4, 16, 100), shuffle=True)
        file.create_dataset("lzf", data=x, chunks=(2, 7, 300), compression="lzf")
    with Hdf5Reader(tmp_path / "x.h5") as reader:
        for name, lazy in reader.items():
            whole = np.asarray(tensors.get(name, x))
            for key in [whole[..., 0] > 2, [], (0, 0, 0), *(random_index(rng, x.shape) for _ in range(80))]:
                try:
                    expected = whole[key]
                except IndexError:
                    with pytest.raises(IndexError):
                        lazy[key]
                else:
                    assert type(lazy[key]) is type(expected) and lazy[key].dtype == expected.dtype
                    assert_same(lazy[key], expected)
            for key in (9, (0, 0, 0, 0), 1.5, "a", (..., ...), np.ones(8, bool), [10**30]):
                with pytest.raises(IndexError):
                    lazy[key]
            assert_same(list(lazy), whole)


def test_a_slice_takes_little_memory(tmp_path):
    q = fl.quantize(np.ones((8192, 4096), np.float32), "e4m3fn")
    with Hdf5Reader(write(tmp_path / "x.h5", {"x": q})) as reader:
        reader["x"][0]
        for key, most in [(np.s_[1000:1010], 1), (np.s_[::1000, 5], 1), (np.s_[:, 7], 48)]:
            tracemalloc.start()
            assert (reader["x"][key] == 1).all()
            assert tracemalloc.get_traced_memory()[1] < most * 2**20
            tracemalloc.stop()


def test_pickles_name_their_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    q = fl.quantize(normal((100, 100)), "mxfp4")
    with Hdf5Reader(write("x.h5", {"a/b": q})) as reader:
        lazy = reader["a/b"]
    with h5py.File("x.h5") as file:
        pickles = pickle.dumps(lazy), pickle.dumps(fl.open_tensor(file["a"], "b"))
    with pytest.raises(ValueError, match=r"'a/b'.*closed"):
        lazy[0]
    monkeypatch.chdir("/")
    for pickled in pickles:
        assert len(pickled) < 500
        assert_same(pickle.loads(pickled)[3], q.dequantize()[3])
    write(tmp_path / "x.h5", {"a/b": np.zeros(3)}, overwrite=True)
    with pytest.raises(ValueError, match="has changed"):
        pickle.loads(pickles[0])


@pytest.mark.posix
def test_dask_cluster(tmp_path):
    q = fl.quantize(normal((400, 300)), "tf32")
    script = """
import sys, dask.array, distributed, numpy
from float_lab.hdf5.read.reader import Hdf5Reader
with distributed.Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None):
    with Hdf5Reader(sys.argv[1]) as reader:
        numpy.save(sys.argv[2], (2 * dask.array.from_array(reader["x"], chunks=(150, 100))).compute())
"""
    subprocess.run([sys.executable, "-c", script, write(tmp_path / "x.h5", {"x": q}), tmp_path / "x.npy"], check=True)
    assert_same(np.load(tmp_path / "x.npy"), 2 * q.dequantize())


@pytest.mark.parametrize("driver", ["sec2", "core"])
def test_single_tensors_in_a_users_file(tmp_path, driver):
    tensors = {name: fl.quantize(normal((700, 900)), name) for name in ("tf32", "bf16", "e10m5", "int4")}
    with h5py.File(tmp_path / "mine.h5", "w", driver=driver) as file:
        group = file.create_group("run")
        for name, q in tensors.items():
            fl.write_tensor(group, name, q)
        # h5py holds its lock during a visit, so this would hang if our threads used HDF5.
        group.visit(
            lambda name: assert_same_bits(fl.read_tensor(group, name), tensors[name]) if name in tensors else None
        )
        file.visit(lambda name: fl.write_tensor(group, "/top", tensors["tf32"]) or True)
        assert_same_bits(fl.read_tensor(group, "/top"), tensors["tf32"])

        lazy = fl.open_tensor(group, "tf32")
        assert lazy[0, 0] != 7
        group["tf32"][0, 0] = 7
        assert lazy[0, 0] == 7

        with pytest.raises(ValueError, match="overwrite=True"):
            fl.write_tensor(group, "bf16", [1])
        with pytest.raises(TypeError):
            fl.write_tensor(group, "bf16", [None], overwrite=True)
        assert_same_bits(fl.read_tensor(group, "bf16"), tensors["bf16"])
        with pytest.raises(ValueError, match="collides with the group"):
            fl.write_tensor(file, "run", [1], overwrite=True)
        fl.write_tensor(group, "int4", [1], overwrite=True)
        assert fl.read_tensor(file, "run/int4").tolist() == [1] and not file.attrs
        with pytest.raises(KeyError, match="no tensor 'run'"):
            fl.read_tensor(file, "run")


def test_extents_are_the_bytes_of_the_tensor(tmp_path):
    tensors = {name: fl.quantize(normal((3, 200_001)), name) for name in ("bf16", "e4m3fn", "mxfp4")}
    data = write(tmp_path / "x.h5", tensors).read_bytes()
    with Hdf5Reader(tmp_path / "x.h5") as reader:
        for name, q in tensors.items():
            for part, extents in reader[name].extents().items():
                found = b""
                for address, nbytes, first, count in extents.runs:
                    run = np.frombuffer(data, np.uint8, nbytes, address)
                    if extents.nbit:
                        assert first == len(found)
                        bits = np.unpackbits(run)[: count * extents.width].reshape(count, -1)
                        run = extents.table[bits @ 2 ** np.arange(extents.width)[::-1]].astype(np.uint8)
                    found += run.tobytes()
                assert found == q.parts[part].tobytes()
    with Hdf5Reader(write(tmp_path / "gzip.h5", tensors, gzip=1)) as reader:
        assert [array.extents() for array in reader.values()] == [None] * 3
