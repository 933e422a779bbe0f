"""gpu.load gives the bits that fl.load gives, whichever way the tensor is stored."""

import os

import h5py
import numpy as np
import pytest

import float_lab as fl
from float_lab import gpu
from float_lab.hdf5.read.lazy_datasets import StoredArray
from float_lab.hdf5.write.writer import Writer

X = np.random.default_rng(0).standard_normal((601, 999), np.float32)
NAMES = ["fp32", "fp16", "bf16", "tf32", "fp24", "e5m2", "e4m3fn", "e2m1", "e3m2", "e5m7", "nvfp4", "int4_asym"]


def assert_loads_alike(path):
    on_gpu, on_host = gpu.load(path), fl.load(path)
    assert on_gpu.keys() == on_host.keys()
    for name, stored in on_host.items():
        if isinstance(stored, fl.Quantized):
            loaded = on_gpu[name].quantized()
            assert loaded.layout == stored.layout
            assert all(np.array_equal(loaded.parts[part], data) for part, data in stored.parts.items()), name
        else:
            np.testing.assert_array_equal(on_gpu[name].numpy(), stored.astype(np.float32))


def write(path, x, names, **options):
    with Writer(path, **options) as writer:
        for name in names:
            writer[name] = fl.quantize(x, name)
    return path


def test_every_kind_goes_by_address(tmp_path, monkeypatch):
    path = write(tmp_path / "a.h5", X, NAMES)
    assert_loads_alike(path)
    for converting_on_the_host in ("read", "_packed"):
        monkeypatch.delattr(StoredArray, converting_on_the_host)
    assert gpu.load(path, "tf32").nbytes == -(-X.size * 19 // 8)
    assert gpu.load(path)["fp16"].nbytes == 2 * X.size


@pytest.mark.parametrize("options", [dict(nbit=False), dict(gzip=1, shuffle=True), dict(checksum=True)], ids=str)
def test_other_filters(tmp_path, options):
    assert_loads_alike(write(tmp_path / "a.h5", X[:300], ["fp16", "tf32", "e4m3fn", "e2m1", "mxfp4"], **options))


def test_past_the_binding_limit(tmp_path, small_bindings):
    assert_loads_alike(write(tmp_path / "a.h5", X[:300], ["tf32", "e4m3fn", "e2m1"]))


def test_every_code_and_tiny_tensors(tmp_path):
    tensors = {name: fl.Quantized.from_codes(np.arange(256), name) for name in ("e4m3fn", "e8m0", "e5m2fnuz")}
    tensors |= {"scalar": fl.quantize(1.5, "tf32"), "empty": fl.quantize(np.zeros((0, 3)), "e2m1")}
    fl.save(tmp_path / "a.h5", tensors)
    assert_loads_alike(tmp_path / "a.h5")


def nbit_dataset(file, name, fmt, shape, chunks):
    plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plist.set_chunk(chunks)
    plist.set_filter(5, 0, ())
    space = h5py.h5s.create_simple(shape)
    return h5py.Dataset(h5py.h5d.create(file.id, name.encode(), fl.hdf5_type(fmt).id, space, dcpl=plist))


def test_files_that_h5py_wrote(tmp_path):
    x = fl.round_to(X[:45, :77].reshape(5, 9, 77), "bf16")
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        nbit_dataset(file, "short edge chunks", "tf32", x.shape, (1, 4, 77))[...] = x
        nbit_dataset(file, "chunks of one", "tf32", (77,), (1,))[...] = x[0, 0]
        nbit_dataset(file, "tiles", "tf32", x.shape, (2, 4, 10))[...] = x
        file["plain"], file["big-endian"], file["wide"] = x, x.astype(">f2"), x.astype("f8")
        file.create_dataset("unwritten", (50,), "f2", fillvalue=7)
        file.create_dataset("holes", (9, 5000), "f4", chunks=(1, 5000), fillvalue=-1)[3] = 2
    assert_loads_alike(tmp_path / "a.h5")
    np.testing.assert_array_equal(gpu.load(tmp_path / "a.h5", "short edge chunks"), x)
    assert (gpu.load(tmp_path / "a.h5", "unwritten").numpy() == 7).all()


@pytest.mark.parametrize("suffix, names", [(".safetensors", ["fp32", "fp16", "bf16", "e4m3fn"]), (".npz", ["fp16"])])
def test_other_types_of_file(tmp_path, suffix, names):
    path = (tmp_path / "a").with_suffix(suffix)
    fl.save(path, {name: fl.quantize(X, name) for name in names})
    assert_loads_alike(path)


def test_a_packed_tensor_is_saved_packed(tmp_path):
    packed = gpu.quantize(X[:64, :64], "mxfp4")
    fl.save(tmp_path / "a.h5", {"w": packed})
    with Writer(tmp_path / "b.h5") as writer:
        writer["w"] = packed
    for path in tmp_path.glob("*.h5"):
        loaded = gpu.load(path, "w")
        assert loaded.layout == packed.layout and np.array_equal(loaded, packed)


def test_fortran_order_and_integers(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.asfortranarray(X[:50].astype(">f4")), ids=np.arange(5))
    with fl.open(tmp_path / "a.npz") as file:
        assert list(gpu.load(file)) == ["w"]
        np.testing.assert_array_equal(gpu.load(file, "w"), X[:50])
        assert gpu.load(file, "ids").numpy().tolist() == [0, 1, 2, 3, 4]


def test_errors_name_the_file_and_tensor(tmp_path):
    path = tmp_path / "a.h5"
    fl.save(path, {"w": fl.quantize(X, "e4m3fn"), "vast": fl.quantize([1.0], "e9m6")})
    with h5py.File(path, "a") as file:
        file["w"][0, 0] = 1024  # fits the stored type, but not e4m3fn
        file["text"], file["link"] = "words", h5py.ExternalLink("b.h5", "x")
        file.create_dataset("huge", (2**40,), "f2", chunks=(1024,))
    for name, cause in {
        "w": "e4m3fn",
        "vast": "float32",
        "text": "",
        "link": "follow_external",
        "huge": "claims",
    }.items():
        with pytest.raises((ValueError, TypeError), match=f"a.h5.*'{name}'.*{cause}"):
            gpu.load(path, name)
    with pytest.raises(KeyError, match="absent"):
        gpu.load(path, "absent")


def test_a_file_cut_short_while_open(tmp_path):
    path = write(tmp_path / "a.h5", X, ["bf16"])
    with fl.open(path) as file:
        gpu.load(file, "bf16")
        os.truncate(path, 100_000)
        with pytest.raises(ValueError, match=r"a.h5.*'bf16'.*truncated"):
            gpu.load(file, "bf16")
