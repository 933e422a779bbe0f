"""Files and the system around them: permissions, links, locks, descriptors, forks and a working directory."""

import os
import pickle
import stat
import struct
import subprocess
import sys
from contextlib import suppress

import h5py
import numpy as np
import pytest
from checkpoints import normal, same

import float_lab as fl

INDEX = "model.safetensors.index.json"


def python(script, *arguments):
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


@pytest.mark.posix
def test_new_shards_are_as_private_as_the_old(tmp_path):
    fl.save(tmp_path / INDEX, {"a": normal(500), "b": normal(500)}, shard_size="2KB")
    for path in tmp_path.glob("*.safetensors"):
        path.chmod(0o600)
    fl.save(tmp_path / INDEX, {name: normal(500) for name in "abc"}, overwrite=True, shard_size="2 kb")
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*.safetensors")] == [0o600] * 3


@pytest.mark.posix
def test_owner_group_and_access_list_are_kept(tmp_path):
    fl.save(path := tmp_path / "x.h5", {"a": [1]})
    path.chmod(0o640)
    os.chown(path, *(1234, 5678) if os.getuid() == 0 else (-1, os.getgroups()[-1]))
    entries = [(1, 6, -1), (2, 4, 4321), (4, 0, -1), (16, 4, -1), (32, 0, -1)]  # user 4321 may read, the group not
    with suppress(OSError, AttributeError):  # where the system has such lists
        os.setxattr(path, "system.posix_acl_access", b"\2\0\0\0" + b"".join(struct.pack("<HHi", *e) for e in entries))

    def access():
        lists = [os.getxattr(path, name) for name in os.listxattr(path)] if hasattr(os, "listxattr") else []
        return path.stat().st_uid, path.stat().st_gid, path.stat().st_mode, lists

    before = access()
    fl.save(path, {"b": [1]}, overwrite=True)
    assert access() == before


@pytest.mark.posix
def test_a_group_that_cannot_be_kept_gets_no_access(tmp_path, monkeypatch):
    fl.save(path := tmp_path / "x.npz", {"a": [1]})
    path.chmod(0o664)
    os.chown(path, -1, 5678 if os.getuid() == 0 else os.getgroups()[-1])
    old_group = path.stat().st_gid
    monkeypatch.setattr(os, "chown", lambda *arguments: os.listdir(path))  # fails, as it does for an outsider
    fl.save(path, {"b": [1]}, overwrite=True)
    assert stat.S_IMODE(path.stat().st_mode) == (0o664 if path.stat().st_gid == old_group else 0o644)


@pytest.mark.posix
@pytest.mark.parametrize("shards_linked", [False, True])
def test_overwriting_through_a_linked_index(tmp_path, shards_linked):
    (real := tmp_path / "real").mkdir(), (view := tmp_path / "view").mkdir()
    fl.save(real / INDEX, {"a": [1], "b": [2]}, shard_size=8)
    for path in real.iterdir() if shards_linked else [real / INDEX]:
        (view / path.name).symlink_to(path)
    fl.save(view / INDEX, {"c": [3]}, overwrite=True)
    assert list(fl.load(real)) == ["a", "b"] and list(fl.load(view)) == ["c"]


def test_a_file_that_is_being_written_is_not_replaced(tmp_path):
    script = "import sys, h5py; file = h5py.File(sys.argv[1], 'w'); print(flush=True); input(); file['late'] = [1]"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / "x.h5"], **pipes) as other:
        other.stdout.readline()
        with pytest.raises(OSError, match=r"open for writing|wherever it is open"):
            fl.save(tmp_path / "x.h5", {"a": [1]}, overwrite=True)
        other.communicate(b"\n")
    assert list(fl.load(tmp_path / "x.h5")) == ["late"]


@pytest.mark.posix
def test_many_shards_with_few_descriptors(tmp_path):
    script = """
import pickle, resource, sys, numpy, float_lab as fl
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
fl.save(sys.argv[1], {str(i): numpy.full((2, 2), i, "f4") for i in range(1500)}, shard_size=16)
fl.convert(sys.argv[1], sys.argv[1], "fp16", overwrite=True, shard_size=8)
arrays = pickle.loads(pickle.dumps(dict(fl.open(sys.argv[1]))))
print(sum(int(array[0, 0]) for array in arrays.values()), len(fl.load(sys.argv[1])))
"""
    assert python(script, tmp_path / INDEX) == f"{sum(range(1500))} 1500"


@pytest.mark.posix
def test_a_fork_while_a_thread_reads(tmp_path):
    np.savez_compressed(tmp_path / "x.npz", x=normal(2000, 1000).round(1))
    script = """
import os, signal, sys, threading, warnings, numpy, float_lab as fl
warnings.simplefilter("ignore")
x, expected = fl.open(sys.argv[1])["x"], numpy.load(sys.argv[1])["x"]
threading.Thread(target=lambda: [x[1500:] for _ in iter(int, 1)], daemon=True).start()
for row in range(0, 2000, 200):
    if not os.fork():
        signal.alarm(20)
        os._exit(int((x[row] != expected[row]).any()))
    print(os.wait()[1], end="", flush=True)
os._exit(0)
"""
    assert python(script, tmp_path / "x.npz") == "0" * 10


@pytest.mark.parametrize("name", ["x.h5", "x.npz", INDEX])
def test_an_open_file_can_be_pickled(tmp_path, name):
    fl.save(tmp_path / name, {"a": normal(4)})
    pickled = pickle.dumps(fl.open(tmp_path / name))
    assert same(pickle.loads(pickled)["a"], normal(4))
    fl.save(tmp_path / name, {"a": normal(5)}, overwrite=True)
    with pytest.raises(ValueError, match="has changed"):
        pickle.loads(pickled)


@pytest.mark.posix
def test_a_deleted_working_directory(tmp_path):
    script = """
import os, sys
os.mkdir(gone := sys.argv[1] + "/gone"), os.chdir(gone), os.rmdir(gone)
import numpy, float_lab as fl
fl.save(sys.argv[1] + "/a.npz", {"w": numpy.ones((999, 999))})
fl.convert(sys.argv[1] + "/a.npz", sys.argv[1] + "/b.h5", "tf32")
print(fl.load(sys.argv[1] + "/b.h5")["w"][0, 0])
try:
    fl.save("c.h5", {})
except FileNotFoundError as error:
    print(error)
"""
    assert python(script, tmp_path) == "1.0\ncannot find c.h5: the working directory has been deleted"


def test_groups_3000_deep(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        group = file
        for _ in range(3000):
            group = group.create_group("g")
        group["w"] = normal(4, 4)
    fl.convert(tmp_path / "in.h5", tmp_path / "out.h5", "fp16")
    assert list(fl.diff(tmp_path / "in.h5", tmp_path / "out.h5").changed) == ["g/" * 3000 + "w"]


READ_ONLY = """
import numba.core.caching, sys
numba.core.caching._CacheLocator.ensure_cache_path = lambda self: open("/no/such/folder/cache", "w")
import logging, float_lab as fl
logging.basicConfig(stream=sys.stdout, level="INFO", format="%(message)s")
print(fl.round_to(0.3, "e4m3"))
"""


def test_it_works_where_no_cache_can_be_written_and_says_that_it_compiles():
    said, result = python(READ_ONLY).splitlines()
    assert said.startswith("compiling") and "NUMBA_CACHE_DIR" in said and result == "0.3125"
