"""Kills, full disks, rival writers, damaged and hostile files."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pytest
from hdf5_helpers import assert_same, assert_same_bits, load, normal, write

import float_lab as fl
from float_lab.hdf5.read.reader import Hdf5Reader
from float_lab.storage.atomic import replacing


@pytest.fixture
def old(tmp_path):
    return write(tmp_path / "x.h5", {"old": np.arange(3)})


def python(script, *args):
    return subprocess.run([sys.executable, "-c", script, *args], capture_output=True, text=True, timeout=100)


@pytest.mark.posix
def test_a_kill_in_mid_write(old):
    script = """
import os, signal, sys, numpy, float_lab
with float_lab.Writer(sys.argv[1], overwrite=True) as writer, writer.tensor("new", 2000, "int32") as tensor:
    tensor.write(numpy.arange(1000))
    writer.file.flush()
    os.kill(os.getpid(), signal.SIGKILL)
"""
    before = old.read_bytes()
    assert python(script, old).returncode == -signal.SIGKILL
    assert old.read_bytes() == before
    assert list(load(write(old, {"new": [1]}, overwrite=True))) == ["new"]


@pytest.mark.posix
def test_a_full_disk(old):
    """A limit on the size of files stands in for it, and strikes data, chunks and metadata in turn."""
    script = """
import errno, os, resource, sys, numpy, float_lab as fl
x = numpy.ones(600_000, numpy.float32)
many = dict.fromkeys(map(str, range(500)), [1])
for tensors in ({"x": x}, {"x": fl.quantize(x, "tf32")}, {"x": fl.quantize(x, "mxfp4")}, many):
    for limit in (0, 3000, 60_000):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
        try:
            with fl.Writer(sys.argv[1], overwrite=True) as writer:
                for name, value in tensors.items():
                    writer[name] = value
        except OSError as error:
            print(error.errno == errno.EFBIG and error.filename == sys.argv[1] or repr(error))
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
with fl.Writer(sys.argv[1] + ".later") as writer:
    writer["x"] = x
still_open = map(os.readlink, os.scandir("/proc/self/fd")) if sys.platform == "linux" else []
print([name for name in still_open if "partial" in name])
"""
    before, result = old.read_bytes(), python(script, old)
    assert (result.returncode, result.stderr, result.stdout.splitlines()) == (0, "", ["True"] * 12 + ["[]"])
    assert old.read_bytes() == before and sorted(os.listdir(old.parent)) == ["x.h5", "x.h5.later"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_two_writers(tmp_path, overwrite):
    path = tmp_path / "x.h5"
    first, second = fl.Writer(path, overwrite=overwrite), fl.Writer(path, overwrite=overwrite)
    first["a"], second["b"], first["c"] = [1], [2], [3]
    first.close()
    if overwrite:
        second.close()
    else:
        with pytest.raises(FileExistsError):
            second.close()
    assert list(load(path)) == (["b"] if overwrite else ["a", "c"]) and os.listdir(tmp_path) == ["x.h5"]


@pytest.mark.posix
def test_a_reader_during_a_write_and_out_equal_to_in(old):
    with Hdf5Reader(old) as reader:
        with fl.Writer(old, overwrite=True) as writer:
            writer["new"] = reader["old"]
            assert list(load(old)) == ["old"]
        assert reader["old"][...].tolist() == load(old)["new"].tolist() == [0, 1, 2]


def test_an_interrupt_leaves_the_old_file(old):
    with pytest.raises(KeyboardInterrupt), fl.Writer(old, overwrite=True) as writer:
        writer["new"] = [1]
        raise KeyboardInterrupt
    assert list(load(old)) == ["old"] and os.listdir(old.parent) == ["x.h5"]
    with pytest.raises(ValueError, match="closed"):
        writer["late"] = [1]


@pytest.mark.posix
def test_ctrl_c_while_closing_waits_for_hdf5(old):
    script = """
import signal, sys, float_lab
from float_lab.hdf5.write.new_file import PatientFile
try:
    with float_lab.Writer(sys.argv[1], overwrite=True) as writer:
        writer["new"] = [1]
        PatientFile.truncate = lambda self, size: signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    print(bool(writer.file))
"""
    result = python(script, old)
    assert (result.returncode, result.stderr, result.stdout) == (0, "", "False\n")
    assert list(load(old)) == ["old"] and os.listdir(old.parent) == ["x.h5"]


def test_a_forgotten_writer_leaves_nothing(tmp_path):
    result = python(
        "import sys, float_lab; writer = float_lab.Writer(sys.argv[1]); writer['x'] = [1]", tmp_path / "x.h5"
    )
    assert (result.returncode, result.stderr, os.listdir(tmp_path)) == (0, "", [])


@pytest.mark.posix
def test_replacing_keeps_links_and_permissions(old, tmp_path):
    old.chmod(0o640)
    (tmp_path / "link.h5").symlink_to(old)
    with replacing(tmp_path / "link.h5", overwrite=True) as partial:
        assert partial.stat().st_mode & 0o077 == 0
        partial.write_text("new")
    assert old.read_text() == "new" and old.stat().st_mode & 0o777 == 0o640 and (tmp_path / "link.h5").is_symlink()
    assert load(write(tmp_path / ("ü" * 120 + " .h5"), {"x": [1]}))
    os.mkfifo(tmp_path / "pipe")
    for path, message in [("", "a folder"), ("pipe", "not a regular file"), ("no/x.h5", "cannot write in the folder")]:
        with pytest.raises(OSError, match=message):
            fl.Writer(tmp_path / path, overwrite=True)


@pytest.mark.parametrize("fmt", ["bf16", "tf32", "mxfp4"])
def test_truncated_files(tmp_path, fmt):
    path = write(tmp_path / "x.h5", {"w": fl.quantize(normal(100_000), fmt)})
    with Hdf5Reader(path) as reader:
        lazy = reader["w"]
        os.truncate(path, path.stat().st_size // 2)
        with pytest.raises(ValueError, match=r"x\.h5: tensor 'w': .*truncated"):
            lazy.load()
    with pytest.raises(ValueError, match=r"x\.h5: .*truncated"):
        Hdf5Reader(path)


def test_what_is_no_hdf5_file(tmp_path):
    (tmp_path / "x.h5").write_bytes(pickle.dumps(print))
    with pytest.raises(ValueError, match=r"x\.h5: .*signature"):
        Hdf5Reader(tmp_path / "x.h5")
    with pytest.raises(FileNotFoundError):
        Hdf5Reader(tmp_path / "missing.h5")


def relabel(node, **changes):
    node.attrs["float_lab"] = json.dumps(json.loads(node.attrs["float_lab"]) | changes)


@pytest.mark.parametrize(
    ("fmt", "damage", "message"),
    [
        ("tf32", lambda w: relabel(w, version=3), "layout version 3.*update float_lab"),
        ("mxfp4", lambda w: relabel(w, version=3), "layout version 3"),
        ("tf32", lambda w: relabel(w, format="e8m7"), "labelled e8m7, but its type is e8m10"),
        ("tf32", lambda w: w.attrs.create("float_lab", [1, 2]), "not one string"),
        ("tf32", lambda w: w.id.write_direct_chunk((0, 0), b"short"), "5 bytes where"),
        ("e4m3fn", lambda w: w.write_direct(np.full(w.shape, 512.0)), "a number that e4m3fn does not have"),
        ("mxfp4", lambda w: w.attrs.create("float_lab", '{"version": 1}'), "no valid 'format'"),
        ("mxfp4", lambda w: w.pop("scales"), "needs a dataset 'scales' of 8 bytes"),
        ("mxfp4", lambda w: relabel(w, shape=[10**9, 10**9]), "needs a dataset 'codes'"),
        ("mxfp4", lambda w: relabel(w, shape=[-4, -64]), "negative"),
        ("mxfp4", lambda w: relabel(w, axis=5), "axis 5"),
        ("mxfp4", lambda w: w.attrs.create("float_lab", "[" * 60_000), "not JSON"),
    ],
)
def test_inconsistent_files_name_the_file_and_tensor(tmp_path, fmt, damage, message):
    path = write(tmp_path / "x.h5", {"a/w": fl.quantize(normal((4, 64)), fmt), "fine": [1]})
    with h5py.File(path, "r+") as file:
        damage(file["a/w"])
    with Hdf5Reader(path) as reader:
        assert list(reader) == ["a/w", "fine"] and "a/w" in reader and reader["fine"][0] == 1
        with pytest.raises(ValueError, match=rf"x\.h5: tensor 'a/w': .*{message}"):
            reader["a/w"].load()


def test_a_newer_file_is_refused(old):
    with h5py.File(old, "r+") as file:
        relabel(file, version=3)
    with pytest.raises(ValueError, match=r"x\.h5: it has layout version 3"):
        Hdf5Reader(old)


def test_a_checksum_finds_a_flipped_bit(tmp_path):
    path = write(tmp_path / "x.h5", {"w": fl.quantize(normal(50_000), "tf32")}, checksum=True)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)
    with pytest.raises(ValueError, match="tensor 'w': a chunk does not match its checksum"):
        load(path)


def test_a_damaged_address_is_found_in_a_dataset_that_need_not_be_opened(tmp_path):
    path = write(tmp_path / "x.h5", {"a": np.arange(9), "b": np.arange(9) + 1})
    with h5py.File(path) as file:
        header, address = h5py.h5o.get_info(file["b"].id).addr, file["b"].id.get_offset()
    data = bytearray(path.read_bytes())
    data[data.index(address.to_bytes(8, "little"), header)] ^= 8
    path.write_bytes(data)
    with Hdf5Reader(path) as reader:
        assert reader["a"][8] == 8
        with pytest.raises(ValueError, match=r"tensor 'b'.*checksum"):
            reader["b"].load()


def test_huge_claims_are_refused_before_memory_is_taken(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("chunked", (10**6, 10**6), fl.hdf5_type("tf32"), chunks=(1, 1000))
        file.create_dataset("contiguous", (10**5, 10**5), "f4", fillvalue=2)
        file.create_dataset("words", (10**5, 10**5), h5py.string_dtype())
        bomb = file.create_dataset("one chunk", (30_000, 30_000), "f4", chunks=(30_000, 30_000), compression="gzip")
        bomb.id.write_direct_chunk((0, 0), b"tiny")
        fl.write_tensor(file, "scaled", fl.quantize(np.ones(32), "mxfp4"))
        relabel(file["scaled"], shape=[2**20, 2**20])
        for part, size in {"codes": 2**39, "scales": 2**35}.items():
            del file["scaled"][part]
            file["scaled"].create_dataset(part, (size,), "u1")
    with Hdf5Reader(tmp_path / "x.h5") as reader:
        tracemalloc.start()
        for name, lazy in reader.items():
            for read in (lazy.load, lazy.__array__, lambda lazy=lazy: next(lazy.slabs())):
                with pytest.raises(ValueError, match=rf"x\.h5: tensor '{name}' claims the shape"):
                    read()
        assert tracemalloc.get_traced_memory()[1] < 2**20
        tracemalloc.stop()
        assert reader["contiguous"][99_999, :2].tolist() == [2, 2] and reader["chunked"][-1, -1] == 0


def test_other_files_are_read_only_on_request(tmp_path):
    private = str(write(tmp_path / "private.h5", {"secret": np.arange(4, dtype=np.uint8)}))
    (tmp_path / "private.bin").write_bytes(bytes(range(4)))
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["link"], file["folder"] = h5py.ExternalLink(private, "/secret"), h5py.ExternalLink(private, "/")
        file["soft"] = h5py.SoftLink("/folder/secret")
        file.create_dataset("storage", (4,), "u1", external=[(str(tmp_path / "private.bin"), 0, 4)])
        layout = h5py.VirtualLayout((4,), "u1")
        layout[:] = h5py.VirtualSource(private, "secret", (4,))
        file.create_virtual_dataset("virtual", layout)
        fl.write_tensor(file, "scaled", fl.quantize(np.ones(8), "mxfp4"))
        del file["scaled/codes"]
        file["scaled/codes"] = h5py.SoftLink("/link")
        with pytest.raises(ValueError, match="collide"):
            fl.write_tensor(file, "folder/planted", [1])
    names = ["folder/secret", "link", "soft", "storage", "virtual"]
    with Hdf5Reader(tmp_path / "x.h5") as reader:
        for name in [*names, "scaled"]:
            for read in (reader[name].load, reader[name].__array__, lambda name=name: list(reader[name].slabs())):
                with pytest.raises(ValueError, match=f"tensor '{name}'.*follow_external=True"):
                    read()
    found = load(tmp_path / "x.h5", follow_external=True)
    assert found.pop("scaled").codes.tolist() == [0, 0, 1, 0, 2, 0, 3, 0]
    assert {name: array.tolist() for name, array in found.items()} == {name: [0, 1, 2, 3] for name in names}


def test_pickles_stay_bytes(tmp_path):
    payload = pickle.dumps({"a": 1}, protocol=0)
    with h5py.File(tmp_path / "x.h5", "w") as file:  # as PyTables stores objects
        file["x"], file.attrs["config"] = np.void(payload), np.bytes_(payload)
    with Hdf5Reader(tmp_path / "x.h5") as reader:
        assert reader["x"].load().tobytes() == reader.attrs["config"] == payload


def test_groups_that_contain_each_other_are_walked_once(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        group = file
        for _ in range(60):
            group["b"], group["up"] = group.create_group("a"), file["/"]
            group = group["a"]
        group["x"] = [1]
    assert list(load(tmp_path / "x.h5")) == ["a/" * 60 + "x"]


def test_names_survive(tmp_path):
    names = [
        "layer.0.weight",
        "a/b/c",
        " spaced  out ",
        "größe",
        "gro\u0308ße",
        "重み",
        "/onnx/Mul",
        "x//y/",
        "./z",
        "..",
        "A",
        "n" * 5000,
    ]
    tensors = {name: fl.quantize([i + 1.0], "int4" if i % 2 else "tf32") for i, name in enumerate(names)}
    found = load(write(tmp_path / "x.h5", tensors))
    assert list(found) == names
    for name, q in tensors.items():
        assert_same_bits(found[name], q)
    with h5py.File(tmp_path / "x.h5") as file:
        assert_same(file["/onnx/Mul"][...], [7.0])


@pytest.mark.parametrize("fmt", ["bf16", "mxfp4"])
@pytest.mark.parametrize("names", [("a", "a/b"), ("a/b", "a"), ("a/b", "/a//b"), ("a", "a/codes")], ids=str)
def test_names_that_collide(tmp_path, fmt, names):
    with pytest.raises(ValueError, match=f"{names[1]!r}.* collide"):
        write(tmp_path / "x.h5", dict.fromkeys(names, fl.quantize([1.0], fmt)))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["", "/", ".", "a\0b", 7])
def test_names_that_hdf5_cannot_store(tmp_path, name):
    with pytest.raises((ValueError, TypeError), match="name"):
        write(tmp_path / "x.h5", {name: [1]})


def test_a_chunk_that_is_shorter_than_its_checksum_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("w", data=np.ones((40, 9), "f4"), chunks=(1, 9), fletcher32=True)
        file["w"].id.write_direct_chunk((0, 0), b"x")
    with fl.open(tmp_path / "a.h5") as file:
        for key in (0, ...):
            with pytest.raises(ValueError, match="too short to hold its checksum"):
                file["w"][key]


@pytest.mark.parametrize("dtype", ["f4", "S5", "V3", [("a", "i4"), ("b", "f8")], h5py.ref_dtype], ids=str)
def test_no_way_of_reading_hands_hdf5_a_chunk_without_room_for_its_checksum(tmp_path, dtype):
    good, bad = tmp_path / "good.h5", tmp_path / "bad.h5"
    for path in good, bad:
        with h5py.File(path, "w") as file:
            w = file.create_dataset("w", (2000, 9), dtype, chunks=(1000, 9), shuffle=True, fletcher32=True)
            for corner in (0, 0), (1000, 0):
                w[corner] = file.ref if dtype is h5py.ref_dtype else np.zeros((), dtype)
            if path is bad:
                w.id.write_direct_chunk((0, 0), b"x")
    calls = [lambda: fl.load(bad), lambda: fl.diff(good, bad)]
    if dtype == "f4" or dtype is h5py.ref_dtype:  # the chunks of the others are copied unread
        calls.append(lambda: fl.convert(bad, tmp_path / "out.h5", "fp16", keep="w", compress="gzip"))
    for call in calls:
        with pytest.raises(ValueError, match=r"'w'.*checksum"):
            call()
