"""`save`, `load` and `open`, whatever the type of file."""

import os
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from checkpoints import normal, same

import float_lab as fl

SUFFIXES = [".h5", ".safetensors", ".safetensors.index.json", ".npz"]
every_type = pytest.mark.parametrize("suffix", SUFFIXES)


@every_type
def test_numpy_types_come_back_as_they_were(tmp_path, suffix):
    x = normal(6, 10) * 20
    tensors = {
        code: np.abs(x).astype(code)
        for code in ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8"]
    }
    tensors |= {"scalar": np.float32(3), "empty": np.zeros((0, 3)), "list": [1, 2], "transposed": x.T}
    tensors |= {"strided": x[::-2, 1::3], "big": x.astype(">f4"), "broadcast": np.broadcast_to(x[0], (3, 10))}
    tensors |= {"complex view": x.astype("c8").T, "a.b/c d/é 重": x}
    fl.save(tmp_path / f"m{suffix}", tensors)
    loaded = fl.load(tmp_path / f"m{suffix}")
    assert list(loaded) == list(tensors)
    for name, value in tensors.items():
        assert type(loaded[name]) is np.ndarray and loaded[name].flags.writeable
        assert loaded[name].dtype == np.asarray(value).dtype.newbyteorder("=") and same(loaded[name], value)


@pytest.mark.parametrize("suffix", [".h5", ".safetensors"])
@pytest.mark.parametrize("name", ["bf16", "e5m2", "e4m3fn", "fp4", "e8m0", "e2m3", "e3m2"])
def test_formats_keep_their_bits(tmp_path, suffix, name):
    f = fl.get_format(name)
    q = fl.Quantized.from_codes(np.arange(1 << f.bits).astype(f.code_dtype).reshape(4, -1), f)
    fl.save(tmp_path / f"m{suffix}", {"q": q, "view": q.to_ml_dtypes().T})
    loaded = fl.load(tmp_path / f"m{suffix}")
    assert loaded["q"].format == loaded["view"].format == f
    assert same(loaded["q"].codes, q.codes) and same(loaded["view"].codes, q.codes.T)


@every_type
def test_attributes_survive_loading_and_saving(tmp_path, suffix):
    attrs = {"format": "pt", "step": 7, "lr": 0.5, "digits": "12", "betas": np.float32([0.5, 2]), "né": "ü"}
    fl.save(tmp_path / f"a{suffix}", {"w": [1.0]}, attrs)
    fl.save(tmp_path / f"b{suffix}", fl.load(tmp_path / f"a{suffix}").copy() | {"v": [2.0]})
    back = fl.load(tmp_path / f"b{suffix}").attrs
    assert back.keys() == attrs.keys() and back["betas"].dtype == np.float32
    assert all(same(back[key], attrs[key]) for key in attrs)


@every_type
def test_lazy_arrays_slice_and_pickle(tmp_path, suffix):
    x = normal(20, 6, 10)
    fl.save(tmp_path / f"m{suffix}", {"first": [1], "x": x})
    with fl.open(tmp_path / f"m{suffix}") as file:
        copy = pickle.loads(pickle.dumps(file["x"]))
        for key in (np.s_[3], np.s_[2:9, ::-2], np.s_[..., 4], np.s_[[7, 1], None, -1], np.s_[5:5]):
            assert same(file["x"][key], x[key])
        assert "x" in file and "y" not in file and len(file) == 2
        lazy = file["x"]
    assert same(copy, x)
    with pytest.raises(ValueError, match="closed"):
        lazy[0]


@pytest.mark.posix
@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_a_reader_keeps_its_version_of_a_replaced_file(tmp_path, suffix):
    fl.save(path := tmp_path / f"m{suffix}", {"x": np.zeros(4)})
    with fl.open(path) as file:
        pickled = pickle.dumps(file["x"])
        fl.save(path, {"x": np.ones(5)}, overwrite=True)
        assert same(file["x"], np.zeros(4))
    with pytest.raises(ValueError, match="changed"):
        pickle.loads(pickled)


@every_type
def test_a_failed_save_leaves_the_old_file(tmp_path, suffix):
    fl.save(path := tmp_path / f"m{suffix}", {"x": [1]})
    np.save(tmp_path / "shrinks.npy", np.zeros(10_000))
    before = sorted(os.listdir(tmp_path))
    with pytest.raises(FileExistsError, match="overwrite"):
        fl.save(path, {"x": [2]})
    with fl.open(tmp_path / "shrinks.npy") as file:
        os.truncate(tmp_path / "shrinks.npy", 1000)
        options = {"shard_size": 1} if "index" in suffix else {}
        with pytest.raises(ValueError, match=r"shrinks\.npy: tensor 'shrinks'.*truncated"):
            fl.save(path, {"x": [2], "y": file["shrinks"]}, overwrite=True, **options)
    assert fl.load(path)["x"] == 1 and sorted(os.listdir(tmp_path)) == before


@pytest.mark.parametrize(
    "name, tensors, options, message",
    [
        ("m.safetensors", {"w": fl.quantize([1.0], "tf32")}, {}, "'w': safetensors has no type for tf32"),
        ("m.safetensors", {"w": fl.quantize([1.0] * 32, "mxfp4")}, {}, "no type for mxfp4"),
        ("m.safetensors", {"w": fl.quantize([1.0] * 3, "fp4")}, {}, "whole bytes"),
        ("m.safetensors", {"w": ["text"]}, {}, "no type for <U4"),
        ("m.safetensors", {"__metadata__": [1]}, {}, "reserves"),
        ("m.safetensors", {"w": [1]}, {"attrs": {"when": object()}}, "attribute 'when'"),
        ("m.safetensors", {"w": [1]}, {"gzip": 4}, "option for HDF5"),
        ("m.safetensors", {"w": [1]}, {"shard_size": 9}, "option for sharded safetensors"),
        ("m.npz", {"w": np.ones(2, ml_dtypes.bfloat16)}, {}, "NumPy has no type for bf16"),
        ("m.npz", {"w": np.array([None])}, {}, "pickled"),
        ("m.npz", {"w": np.ma.masked_equal([1, 2], 2)}, {}, "'w'.*masked"),
        ("m.npz", {"a": {"b": [1]}, "a/b": [2]}, {}, "two tensors are named 'a/b'"),
        ("m.npz", {3: [1]}, {}, "name is a string"),
        ("m.npy", {"a": [1], "b": [2]}, {}, "one array"),
        ("m.gguf", {}, {}, "needs GGUF metadata"),
        ("m.pt", {}, {}, "suffix"),
    ],
)
def test_what_a_file_cannot_hold_is_refused(tmp_path, name, tensors, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fl.save(tmp_path / name, tensors, **options)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("suffix", [".H5", ".SafeTensors", ".NPZ", ".npy"])
def test_files_are_known_by_content_and_written_by_suffix_in_any_case(tmp_path, monkeypatch, suffix):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    fl.save(f"~/my módel{suffix}", normal(3))
    (tmp_path / f"my módel{suffix}").rename(tmp_path / "my módel")
    assert same(fl.load("~/my módel")["my módel"], normal(3))


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "empty"),
        (b"a,b\n1,2\n", "none of the types that can be read.*HDF5"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (pickle.dumps({"w": 1}), "pickles are never loaded"),
        (b'{"hidden_size": 4}', "weight_map"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, message):
    (path := tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*{message}"):
        fl.open(path)


def test_strings_and_small_integers_reach_npz_without_pickles(tmp_path):
    fl.save(tmp_path / "m.h5", {"labels": ["a", "né"]})
    with fl.open(tmp_path / "m.h5") as file:
        fl.save(tmp_path / "m.npz", {**file, "nibbles": np.array([-8, 7], ml_dtypes.int4)})
    assert {name: x.tolist() for name, x in np.load(tmp_path / "m.npz").items()} == {
        "labels": ["a", "né"],
        "nibbles": [-8, 7],
    }


@pytest.mark.posix
def test_a_packed_gpu_tensor_is_saved_packed(tmp_path):
    q = fl.quantize(normal(2, 32), "mxfp4")
    fl.save(tmp_path / "m.h5", {"w": fl.gpu.tensor(q), "x": fl.gpu.tensor(normal(2, 3)).T})
    loaded = fl.load(tmp_path / "m.h5")
    assert loaded["w"].format == q.format and same(loaded["w"], q) and same(loaded["x"], normal(2, 3).T)


@pytest.mark.posix
@pytest.mark.parametrize("suffix", SUFFIXES[1:])
def test_a_full_disk_names_the_file_and_leaves_the_old_one(tmp_path, suffix):
    import resource

    fl.save(path := tmp_path / f"m{suffix}", {"x": [1]})
    before, limits = sorted(os.listdir(tmp_path)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match=path.name):
            fl.save(path, {"x": np.zeros(100_000)}, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert fl.load(path)["x"] == 1 and sorted(os.listdir(tmp_path)) == before


@pytest.mark.posix
@every_type
def test_no_descriptor_is_left_open(tmp_path, suffix):
    fl.save(tmp_path / f"m{suffix}", {"x": [1]})
    (tmp_path / "bad").write_bytes(b"GGUF")
    before = len(list(Path("/dev/fd").iterdir()))
    fl.load(tmp_path / f"m{suffix}")
    with pytest.raises(ValueError) as held:
        fl.load(tmp_path / "bad")
    assert held and len(list(Path("/dev/fd").iterdir())) <= before


def test_an_open_file_shows_its_tensors_as_text(tmp_path):
    tensors = {f"<i>{i}": fl.quantize(normal(2, 32), "e4m3fn") for i in range(20)}
    fl.save(tmp_path / "m.h5", tensors, {"note": "<script>"})
    with fl.open(tmp_path / "m.h5") as file:
        html = file._repr_html_()
    assert "<i>" not in html and "<script>" not in html
    assert "&lt;i&gt;19" in html and "8 more" in html and "72 B" in html
    assert "closed" in repr(file) and file._repr_html_() is None
    assert "64 B" in fl.load(tmp_path / "m.h5")._repr_html_()


@pytest.mark.posix
@every_type
@pytest.mark.parametrize("unnamed_files", [True, False])
def test_data_is_on_the_disk_before_it_replaces_any(tmp_path, monkeypatch, suffix, unnamed_files):
    if not unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE")
    fl.save(path := tmp_path / f"m{suffix}", {"x": [1]})
    path.chmod(0o640)
    flushed = set()
    monkeypatch.setattr(os, "fsync", lambda fd: flushed.add(os.fstat(fd).st_ino))
    fl.save(path, {"x": [2]}, overwrite=True)
    assert flushed == {each.stat().st_ino for each in tmp_path.iterdir()}
    assert fl.load(path)["x"] == 2 and path.stat().st_mode & 0o777 == 0o640


def test_hundreds_of_shards(tmp_path):
    fl.save(tmp_path / "m.safetensors.index.json", {str(i): [i] for i in range(250)}, shard_size=1)
    assert [int(x[0]) for x in fl.load(tmp_path).values()] == list(range(250))
