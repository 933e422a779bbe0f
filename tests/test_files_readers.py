"""The safetensors, NumPy and GGUF readers and writers, against the packages that define those files."""

import json
import os
import sys
import zipfile

import gguf
import numpy as np
import pytest
import safetensors
from checkpoints import Q, normal, same, write_gguf, write_raw_safetensors, write_sharded

import float_lab as fl


@pytest.mark.posix
def test_safetensors_both_ways_with_torch(tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    names = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
    theirs = {name: torch.from_numpy(normal(3, 5)).abs().to(getattr(torch, name)) for name in names.split()}
    fp4 = torch.tensor([[0x71, 0xA2]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    save_file(theirs | {"fp4": fp4}, tmp_path / "theirs.safetensors", {"format": "pt"})
    loaded = fl.load(tmp_path / "theirs.safetensors")
    assert loaded.attrs == {"format": "pt"} and same(loaded["fp4"], [[0.5, 6, 1, -1]])
    assert all(same(loaded[name], tensor.double()) for name, tensor in theirs.items())

    for source in (loaded, theirs | {"fp4": fp4}):
        fl.save(tmp_path / "ours.safetensors", source, overwrite=True)
        back = load_file(tmp_path / "ours.safetensors")
        for name, tensor in (theirs | {"fp4": fp4}).items():
            assert back[name].dtype == tensor.dtype and back[name].view(torch.uint8).equal(tensor.view(torch.uint8))

    torch.save(theirs, tmp_path / "model.pt")
    with pytest.raises(ValueError, match="pickles are never loaded"):
        fl.load(tmp_path / "model.pt")


@pytest.mark.posix
@pytest.mark.parametrize("name, tag", [("e2m3", "F6_E2M3"), ("e3m2", "F6_E3M2")])
def test_safetensors_fp6_and_alignment(tmp_path, name, tag):
    six = fl.Quantized.from_codes(np.uint8([1, 2, 3, 4]), name)
    fl.save(tmp_path / "m.safetensors", {"six": six, "half": np.float16([1]), "wide": [1.0]})
    data = (tmp_path / "m.safetensors").read_bytes()
    assert dict(safetensors.deserialize(data))["six"] == {"dtype": tag, "shape": [4], "data": b"\x81\x30\x10"}
    assert data.index(np.float64(1).tobytes()) % 8 == 0


def entry(start, stop, shape=(1,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


@pytest.mark.parametrize(
    "header, size, message",
    [
        ({"w": entry(0, 4)}, 3, "'w' ends at byte .* truncated"),
        ({"w": entry(0, 4)}, 5, "belong to no tensor"),
        ({"w": entry(0, 4, (10**6, 10**6))}, 4, "'w' is F32 of shape"),
        ({"w": entry(0, 4 * 10**12, (10**6, 10**6))}, 4, "'w' ends at byte"),
        ({"w": entry(0, 0, (0, 2**63))}, 0, "'w' has the impossible shape"),
        ({"w": entry(0, 4, (-1, -1))}, 4, "'w' has the impossible shape"),
        ({"w": entry(0, 4), "v": entry(0, 4)}, 4, "starts at offset 0"),
        ({"w": entry(-4, 0)}, 0, "does not fit"),
        ({"w": entry(0, 4, dtype="F31")}, 4, "'w' has the unknown dtype"),
        ({"w": 3}, 0, "'w' lacks"),
        (b'{"w": 1, "w": 2}', 0, "'w' appears twice"),
        (b'{"w":' + b"[" * 100_000, 0, "damaged"),
    ],
    ids=range(12),
)
def test_inconsistent_safetensors(tmp_path, header, size, message):
    with pytest.raises(ValueError, match=rf"bad\.safetensors: .*{message}"):
        fl.open(write_raw_safetensors(tmp_path / "bad.safetensors", header, bytes(size)))


def test_shards_by_index_or_folder(tmp_path):
    index = write_sharded(tmp_path, [{"a": normal(2)}, {"b": normal(3), "c": normal(4)}])
    (tmp_path / "config.json").write_text("{}")
    index.write_text(index.read_text(), "utf-8-sig")
    for path in (index, tmp_path):
        loaded = fl.load(path)
        assert list(loaded) == ["a", "b", "c"] and same(loaded["c"], normal(4)) and loaded.attrs == {"format": "pt"}
    assert list(fl.load(tmp_path / "model-00001-of-00002.safetensors")) == ["a"]
    index.unlink()
    assert list(fl.load(tmp_path)) == ["a", "b", "c"]
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="00002-of-00002"):
        fl.load(tmp_path)
    fl.save(tmp_path / "adapter.safetensors", {})
    with pytest.raises(ValueError, match="several checkpoints"):
        fl.load(tmp_path)


def test_the_index_decides_which_shard_a_tensor_comes_from(tmp_path):
    index = write_sharded(tmp_path, [{"a": np.zeros(2), "c": np.zeros(1)}, {"a": np.ones(2)}])
    assert fl.load(index)["a"].tolist() == [1, 1]
    index.unlink()
    with pytest.raises(ValueError, match="two tensors are named 'a'"):
        fl.load(tmp_path)


def test_stale_shards_beside_a_whole_file(tmp_path):
    write_sharded(tmp_path, [{"a": np.zeros(2)}, {"b": np.zeros(2)}])
    fl.save(tmp_path / "model.safetensors", {"a": np.ones(2), "b": np.ones(2)})
    with pytest.raises(ValueError, match="several checkpoints"):
        fl.load(tmp_path)


def test_inconsistent_shards(tmp_path):
    index = write_sharded(tmp_path, [{"a": normal(2)}, {"a": normal(2), "b": normal(3)}])
    first = min(path.name for path in tmp_path.glob("*.safetensors"))
    for places, message in [
        ({"b": first}, "lists tensor 'b'"),
        ({"a": f"../{tmp_path.name}/{first}"}, "outside its folder"),
        ({"a": str(tmp_path / first)}, "outside its folder"),
    ]:
        index.write_text(json.dumps({"weight_map": places}))
        with pytest.raises(ValueError, match=message):
            fl.load(index)


def test_written_shards_follow_their_index_and_replace_the_old_ones(tmp_path):
    from safetensors.numpy import load_file

    index = tmp_path / "model.safetensors.index.json"
    (tmp_path / "other-00001-of-00001.safetensors").touch()
    for seed, limit, count in ((0, 80, 3), (1, 80, 3), (2, 1000, 1)):
        tensors = {name: normal(10, seed=seed + i) for i, name in enumerate("abcde")}
        fl.save(index, tensors, overwrite=True, shard_size=limit)
        listed = json.loads(index.read_text())
        assert listed["metadata"] == {"total_size": 200} and len(os.listdir(tmp_path)) == count + 2
        assert all(same(load_file(tmp_path / listed["weight_map"][name])[name], x) for name, x in tensors.items())


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f8", ">i2", "M8[s]", "U3", [("a", ">i2"), ("é", "f4")]], ids=str)
def test_numpy_files_in_any_order(tmp_path, save, order, dtype):
    x = np.arange(420).reshape(5, 12, 7).astype(dtype, order=order)
    save(tmp_path / "arr_0", x)
    with fl.open(*tmp_path.iterdir()) as file:
        lazy = file["arr_0"]
        for key in (np.s_[4], np.s_[1:3, ::5], np.s_[..., [6, 0]], np.s_[0]):
            assert same(lazy[key], x[key])
        assert same(lazy.load(), x) and same(lazy.read(13, 400), x.ravel()[13:400])
        assert same(np.concatenate(list(lazy.slabs(50))), x.ravel())
        fl.save(tmp_path / "ours.npz", file)
    assert same(np.load(tmp_path / "ours.npz")["arr_0"], x)


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize("fields, axes", [(1, 64), (1000, 1), (5000, 1)])
def test_npy_with_a_long_header(tmp_path, fields, axes):
    x = np.arange(fields, dtype="f4").view([(f"field{i}", "f4") for i in range(fields)]).reshape((1,) * axes)
    np.save(theirs := tmp_path / "theirs.npy", x)
    fl.save(ours := tmp_path / "ours.npy", x)
    for y in (fl.load(theirs)["theirs"], fl.load(ours)["ours"], np.load(ours, max_header_size=1 << 20)):
        assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, x.shape, x.tobytes())
    assert ours.read_bytes()[:8] == theirs.read_bytes()[:8] and (ours.stat().st_size - x.nbytes) % 64 == 0


@pytest.mark.filterwarnings("ignore:Stored array in format")
def test_npy_with_a_utf8_header(tmp_path):
    np.save(tmp_path / "x.npy", x := np.ones(2, [("重", "f4")]))
    fl.save(tmp_path / "y.npy", fl.load(tmp_path / "x.npy"))
    assert np.load(tmp_path / "y.npy").dtype == x.dtype


def test_a_large_deflated_member_reads_forwards_and_backwards(tmp_path):
    x = (np.arange(1_500_000) // 1000).astype(np.float32)
    np.savez_compressed(tmp_path / "m.npz", x=x)
    with fl.open(tmp_path / "m.npz") as file:
        for start in (700_000, 1_400_000, 20, 1_499_990):
            assert same(file["x"][start : start + 50_000], x[start : start + 50_000])
        assert same(np.concatenate(list(file["x"].slabs(100_003))), x)


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_object_arrays_are_never_unpickled(tmp_path, save):
    class Touch:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save(tmp_path / "arr_0", np.array([Touch()]))
    with pytest.raises(ValueError, match=r"'arr_0' holds Python objects"):
        fl.load(*tmp_path.iterdir())
    assert not (tmp_path / "ran").exists()


def test_damaged_numpy_files(tmp_path):
    np.savez(tmp_path / "m.npz", x=np.zeros(1000))
    data = bytearray((tmp_path / "m.npz").read_bytes())
    data[4000] = 1
    (tmp_path / "m.npz").write_bytes(data)
    with pytest.raises(ValueError, match=r"m\.npz: tensor 'x' is damaged: its checksum"):
        fl.convert(tmp_path / "m.npz", tmp_path / "out.h5", "bf16")
    with (tmp_path / "two.npy").open("wb") as file:
        np.save(file, [1])
        np.save(file, [2])
    with pytest.raises(ValueError, match="further arrays"):
        fl.load(tmp_path / "two.npy")
    with zipfile.ZipFile(tmp_path / "huge.npz", "w", zipfile.ZIP_DEFLATED) as z, z.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})
    with pytest.raises(ValueError, match=r"huge\.npz: tensor 'x' is truncated"):
        fl.load(tmp_path / "huge.npz")


@pytest.mark.parametrize("words", [3, 30_000])
def test_npz_attributes_of_any_size(tmp_path, words):
    fl.save(tmp_path / "m.npz", {"x": [1]}, attrs := {"vocabulary": ["word"] * words})
    assert fl.load(tmp_path / "m.npz").attrs == attrs and np.load(tmp_path / "m.npz")["x"] == 1
    assert words > 3 or list(np.load(tmp_path / "m.npz")) == ["x"]


def random_blocks(kind, *shape):
    """Every code, and scales of either sign, where a quantiser would give only some."""
    size, nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(kind).integers(0, 256, (*shape[:-1], shape[-1] // size, nbytes), np.uint8)
    if kind == Q.MXFP4:
        blocks[..., 0] %= 250
    return blocks.reshape(*shape[:-1], -1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", ["BF16", "Q4_0", "Q4_1", "Q8_0", "MXFP4", "Q5_1", "Q4_K", "Q6_K", "IQ4_XS", "NVFP4"])
def test_gguf_decodes_as_the_gguf_package_does(tmp_path, kind):
    blocks = random_blocks(Q[kind], 2, 5, 512)
    expected = gguf.dequantize(blocks, Q[kind])
    path = write_gguf(tmp_path / "m.gguf", {"odd": normal(3, dtype=np.float16), "w": (blocks, Q[kind])})
    w = fl.load(path)["w"]
    assert same(w, expected)
    if kind != "NVFP4":
        assert w.format == fl.get_format(kind) and w.nbytes == blocks.nbytes
    else:
        assert type(w) is np.ndarray
    with fl.open(path) as file:
        assert same(file["w"][1, 2:4, 33:301], expected[1, 2:4, 33:301])
        assert file.data_size(file["w"]) == blocks.nbytes
        fl.save(tmp_path / "m.h5", file)
    assert same(fl.load(tmp_path / "m.h5")["w"], expected)


@pytest.mark.parametrize("endianess", gguf.GGUFEndian)
def test_gguf_plain_types_and_metadata(tmp_path, endianess):
    def fill(writer):
        writer.add_custom_alignment(64)
        writer.add_token_list([f"tök{i}" for i in range(9000)])
        writer.add_token_scores([0.5, -2.0])
        writer.add_bool("flag", True)
        writer.add_array("nested", [[1, 2], [3]])

    tensors = {code: (normal(3, 5) * 20).astype(code) for code in ["f2", "f4", "f8", "i1", "i2", "i4", "i8"]}
    path = write_gguf(tmp_path / "m.gguf", {k: x.copy() for k, x in tensors.items()}, fill, endianess=endianess)
    loaded = fl.load(path)
    assert all(loaded[code].dtype == code and same(loaded[code], x) for code, x in tensors.items())
    assert same(loaded.attrs["nested"][1], [3]) and loaded.attrs["flag"] is True
    for name in ("m.gguf", "m.h5", "m.npz", "m.safetensors"):
        if name != "m.gguf":
            fl.convert(path, tmp_path / name, "fp16")
        attrs = fl.load(tmp_path / name).attrs
        assert attrs["tokenizer.ggml.tokens"][8999] == "tök8999" and same(attrs["tokenizer.ggml.scores"], [0.5, -2])


def test_big_endian_gguf_blocks(tmp_path):
    blocks, halves = (gguf.quantize(normal(2, 32), kind) for kind in (Q.Q4_1, Q.BF16))
    swapped = blocks[:, [1, 0, 3, 2, *range(4, 20)]].copy()
    tensors = {"w": (swapped, Q.Q4_1), "b": (halves.view("u2").byteswap().view("u1"), Q.BF16)}
    loaded = fl.load(write_gguf(tmp_path / "m.gguf", tensors, endianess=gguf.GGUFEndian.BIG))
    assert same(loaded["w"], gguf.dequantize(blocks, Q.Q4_1)) and same(loaded["b"], gguf.dequantize(halves, Q.BF16))


def test_split_gguf(tmp_path):
    write_gguf(tmp_path / "m.gguf", {name: normal(4) for name in "abc"}, split_max_tensors=2)
    for part in (1, 2):
        loaded = fl.load(tmp_path / f"m-0000{part}-of-00002.gguf")
        assert list(loaded) == ["a", "b", "c"] and loaded.attrs == {"general.architecture": "llama"}


def test_the_first_file_of_a_split_gguf_is_not_taken_for_the_whole(tmp_path):
    write_gguf(tmp_path / "m.gguf", {name: normal(4) for name in "abc"}, split_max_tensors=2)
    (tmp_path / "m-00001-of-00002.gguf").rename(tmp_path / "m.gguf")
    with pytest.raises(ValueError, match="3 tensors, of which 2 were found"):
        fl.open(tmp_path / "m.gguf")
    with pytest.raises(FileNotFoundError, match="00001-of-00002"):
        fl.open(tmp_path / "m-00002-of-00002.gguf")
    with pytest.raises(ValueError, match="3 tensors, of which 1 were found"):
        fl.open((tmp_path / "m-00002-of-00002.gguf").rename(tmp_path / "second.gguf"))


def test_a_gguf_key_stands_once(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {}, lambda writer: [writer.add_uint32(key, 1) for key in ("k.a", "k.b")])
    path.write_bytes(path.read_bytes().replace(b"k.b", b"k.a"))
    with pytest.raises(ValueError, match=r"'k\.a' appears twice"):
        fl.open(path)


def test_only_other_gguf_types_need_the_package(tmp_path, monkeypatch):
    for kind in (Q.Q8_0, Q.TQ2_0):
        write_gguf(tmp_path / f"{kind.name}.gguf", {"w": (gguf.quantize(normal(256), kind), kind)})
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert fl.load(tmp_path / "Q8_0.gguf")["w"].shape == (256,)
    with pytest.raises(ImportError, match="pip install gguf"):
        fl.load(tmp_path / "TQ2_0.gguf")


def test_truncated_gguf_names_the_tensor(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {"a": normal(64), "b": normal(64)})
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(ValueError, match=r"m\.gguf: tensor 'b' .* truncated"):
        fl.open(path)
