"""GGUF files out, against the gguf package's reader."""

import json
import struct
import sys
import tracemalloc

import gguf
import numpy as np
import pytest
from checkpoints import Q, normal, same, write_gguf

import float_lab as fl
from float_lab.files.gguf_blocks import BLOCK_TYPES

V, FileType = gguf.GGUFValueType, gguf.LlamaFileType
SCHEMES = [kind.name.lower() for kind in BLOCK_TYPES.values()]


def tensors_of(path):
    return {t.name: (t.tensor_type, tuple(t.shape), t.data.tobytes()) for t in gguf.GGUFReader(path).tensors}


def values_of(path):
    return {t.name: gguf.dequantize(np.array(t.data), t.tensor_type) for t in gguf.GGUFReader(path).tensors}


def types_of(path):
    return {name: kind.name for name, (kind, _, _) in tensors_of(path).items()}


def fields_of(path):
    """The bytes of each key, with its types and its value."""
    return {
        key: b"".join(part.tobytes() for part in field.parts) for key, field in gguf.GGUFReader(path).fields.items()
    }


def file_type_of(path):
    return FileType(gguf.GGUFReader(path).fields["general.file_type"].contents())


def random_blocks(kind, rows, columns):
    size, nbytes = gguf.GGML_QUANT_SIZES[kind]
    return np.random.default_rng(kind).integers(0, 256, (rows, columns // size * nbytes), np.uint8), kind


def every_kind_of_value(writer):
    for kind in V:
        value = {V.STRING: "tëxt", V.BOOL: True, V.FLOAT32: 0.1, V.FLOAT64: 0.1}.get(kind, 7)
        if kind != V.ARRAY:
            writer.add_key_value(f"one.{kind.name}", value, kind)
            writer.add_key_value(f"many.{kind.name}", [value] * 3, V.ARRAY, kind)
    writer.add_uint64("huge", 2**64 - 1)
    writer.add_int32("negative", -1)
    writer.add_key_value("nothing", "", V.STRING)
    writer.add_array("nested", [[1, 2], ["a"], [[0.5]]])
    writer.add_token_list([f"tök{i}" for i in range(20)] + ["\0", "[]"])
    writer.add_key_value("halves", [b"\xe4\xb8", "\\xe4", "\\", "é"], V.ARRAY, V.STRING)
    writer.add_custom_alignment(64)


@pytest.mark.parametrize("between", ["gguf", "h5", "safetensors", "npz", "memory"])
def test_metadata_keeps_its_exact_types(tmp_path, between):
    source = write_gguf(tmp_path / "a.gguf", {"w": normal(3, 5), "v": normal(5, dtype="f2")}, every_kind_of_value)
    if between == "memory":
        fl.save(tmp_path / "c.gguf", fl.load(source))
    else:
        fl.convert(source, tmp_path / f"b.{between}", "same")
        fl.convert(tmp_path / f"b.{between}", tmp_path / "c.gguf", "same")
    assert fields_of(tmp_path / "c.gguf") == fields_of(source) and tensors_of(tmp_path / "c.gguf") == tensors_of(source)
    assert (tmp_path / "c.gguf").stat().st_size == source.stat().st_size


def test_empty_arrays_keep_their_types(tmp_path):
    """Made by hand, since the gguf package writes none."""
    keys = {b"general.architecture": struct.pack("<IQ", 8, 1) + b"x"}
    keys |= {b"k%d" % kind: struct.pack("<IIQ", 9, kind, 0) for kind in (5, 8, 9)}
    data = struct.pack("<4sIQQ", b"GGUF", 3, 0, 4) + b"".join(
        struct.pack("<Q", len(k)) + k + v for k, v in keys.items()
    )
    (tmp_path / "a.gguf").write_bytes(data := data + bytes(-len(data) % 32))
    fl.convert(tmp_path / "a.gguf", tmp_path / "b.h5", "same")
    fl.convert(tmp_path / "b.h5", tmp_path / "c.gguf", "same")
    assert (tmp_path / "c.gguf").read_bytes() == data


def test_a_string_that_runs_past_the_end_is_refused(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", {}, lambda writer: writer.add_token_list(["one", "two"]))
    path.write_bytes(path.read_bytes().replace(struct.pack("<Q", 3) + b"two", struct.pack("<Q", 1 << 60) + b"two"))
    with pytest.raises(ValueError, match="runs past the end"):
        fl.open(path)


def test_edited_metadata_takes_the_types_that_it_had(tmp_path):
    model = fl.load(write_gguf(tmp_path / "a.gguf", {"w": normal(4)}, every_kind_of_value))
    model.attrs |= {"one.UINT8": 9, "llama.context_length": 4096, "eps": 1e-5, "seed": np.int16(3), "ids": [1, 2]}
    fl.save(tmp_path / "b.gguf", model)
    fields = gguf.GGUFReader(tmp_path / "b.gguf").fields
    found = [fields[key].types[-1] for key in ("one.UINT8", "llama.context_length", "eps", "seed", "ids")]
    assert found == [V.UINT8, V.UINT32, V.FLOAT32, V.INT16, V.INT32] and fields["one.UINT8"].contents() == 9
    for key, value in {"one.UINT8": 256, "one.INT32": 0.5, "new": {"a": 1}, "none": None}.items():
        with pytest.raises(ValueError, match=f"attribute '{key}'"):
            fl.save(tmp_path / "c.gguf", model, model.attrs | {key: value})
    assert not (tmp_path / "c.gguf").exists()


@pytest.mark.parametrize("between", ["gguf", "h5", "gzip.h5"])
def test_every_type_of_tensor_survives_same(tmp_path, between):
    tensors = {f"{kind.name}.weight": random_blocks(kind, 3, 512) for kind in Q}
    source = write_gguf(tmp_path / "a.gguf", tensors, lambda writer: writer.add_file_type(FileType.GUESSED))
    middle = tmp_path / f"b.{between}"
    first = fl.convert(source, middle, "same", **dict(gzip=1) if "gzip" in between else {})
    second = fl.convert(middle, tmp_path / "c.gguf", "same")
    assert tensors_of(tmp_path / "c.gguf") == tensors_of(source) and not first.notes + second.notes
    assert (tmp_path / "c.gguf").stat().st_size == source.stat().st_size
    assert first["IQ2_XS.weight"].after == "IQ2_XS" and ("gzip" in between or first["IQ2_XS.weight"].nbytes == 6 * 74)


def test_opaque_blocks_in_hdf5_are_tensors(tmp_path):
    w = gguf.dequantize(blocks := gguf.quantize(normal(4, 512), Q.TQ2_0), Q.TQ2_0)
    with fl.open(write_gguf(tmp_path / "a.gguf", {"w.weight": (blocks, Q.TQ2_0)})) as file:
        fl.save(tmp_path / "b.h5", file)
    assert same(fl.load(tmp_path / "b.h5")["w.weight"], w)
    fl.convert(tmp_path / "b.h5", tmp_path / "c.h5", "same")
    for name in ("d.h5", "d.safetensors", "d.gguf"):
        fl.convert(tmp_path / "c.h5", tmp_path / name, "fp16")
        assert same(fl.load(tmp_path / name)["w.weight"], w)
    fl.convert(tmp_path / "c.h5", tmp_path / "e.gguf", "same")
    assert tensors_of(tmp_path / "e.gguf") == tensors_of(tmp_path / "a.gguf")


@pytest.mark.parametrize("fmt", [*SCHEMES, "fp16", "bf16"])
def test_the_gguf_package_decodes_our_values(tmp_path, fmt):
    tensors = {"blk.0.attn_q.weight": normal(5, 512), "blk.0.ffn_up_exps.weight": normal(2, 3, 256, dtype="f2")}
    source = write_gguf(tmp_path / "a.gguf", tensors, lambda writer: writer.add_file_type(FileType.ALL_F32))
    fl.convert(source, path := tmp_path / "b.gguf", fmt)
    assert all(same(values, fl.round_to(tensors[name], fmt)) for name, values in values_of(path).items())
    assert {*types_of(path).values()} == {(name := fmt.upper().replace("FP16", "F16"))}
    assert file_type_of(path).name.startswith(f"MOSTLY_{name}")
    assert ("general.quantization_version" in fields_of(path)) == (fmt in SCHEMES)


def test_rows_that_do_not_fit_and_tensors_that_must_stay(tmp_path):
    stay = {"a_norm.weight": (64,), "b.bias": (4, 64), "ffn_gate_inp.weight": (4, 64), "ssm_a": (4, 64)}
    stay |= {"position_embd.weight": (4, 64), "ssm_conv1d.weight": (64, 32), "one_row.weight": (1, 64)}
    shapes = {"fits.weight": (2, 256), "short.weight": (2, 96), "odd.weight": (32, 33), "narrow.weight": (64, 8)}
    source = write_gguf(tmp_path / "a.gguf", {name: normal(*shape) for name, shape in (shapes | stay).items()})
    nearest = dict(q2_k="IQ4_NL", q3_k="IQ4_NL", iq4_xs="IQ4_NL", q4_k="Q5_0", q5_k="Q5_1", q6_k="Q8_0")
    for fmt in [*SCHEMES, "bf16"]:
        report = fl.convert(source, path := tmp_path / f"{fmt}.gguf", fmt)
        last = "BF16" if fmt == "bf16" else "F16"
        assert [*types_of(path).values()] == [fmt.upper(), nearest.get(fmt, fmt.upper()), last, last] + ["F32"] * 7
        assert report.kept.keys() == stay.keys()
        assert ("short.weight" in str(report)) >= (fmt in nearest) and ("odd.weight" in str(report)) >= (fmt != "bf16")
    fl.convert(source, path := tmp_path / "named.gguf", {"*": "q8_0", "a_norm": "fp16", "fits": "q4_1"})
    assert types_of(path)["a_norm.weight"] == "F32" and types_of(path)["fits.weight"] == "Q4_1"


@pytest.mark.parametrize("fmt", ["fp16", "q4_0", "nvfp4"])
def test_a_model_that_was_converted_in_hdf5_comes_back_fit_to_run(tmp_path, fmt):
    shapes = {"a.weight": (9, 64), "odd.weight": (2, 40), "a_norm.weight": (64,), "ffn_gate_inp.weight": (4, 64)}
    tensors = {name: normal(*shape) for name, shape in shapes.items()}
    source = write_gguf(tmp_path / "a.gguf", tensors, lambda writer: writer.add_file_type(FileType.ALL_F32))
    fl.convert(source, tmp_path / "b.h5", fmt)
    report = fl.convert(tmp_path / "b.h5", path := tmp_path / "c.gguf", "same")
    assert all(same(values, fl.load(tmp_path / "b.h5")[name]) for name, values in values_of(path).items())
    kind = dict(fp16="F16", q4_0="Q4_0", nvfp4="F32")[fmt]
    assert [*types_of(path).values()] == [kind, "F16" if fmt == "fp16" else "F32", "F32", "F32"]
    assert file_type_of(path).name.endswith(f"_{kind}") and report["ffn_gate_inp.weight"].after == "fp32"


def test_a_big_endian_or_split_model_becomes_one_usual_file(tmp_path):
    def made(name, **options):
        tensors = {f"{i}.weight": normal(2, 32, seed=i) for i in range(3)}
        return write_gguf(tmp_path / name, tensors, lambda writer: writer.add_uint64("k", 3), **options)

    made("split.gguf", split_max_tensors=2)
    for source in (made("big.gguf", endianess=gguf.GGUFEndian.BIG), tmp_path / "split-00002-of-00002.gguf"):
        fl.convert(source, tmp_path / "out.gguf", "same", overwrite=True)
        assert (tmp_path / "out.gguf").read_bytes() == made("usual.gguf").read_bytes()


def test_a_large_tensor_is_streamed(tmp_path):
    w = np.tile(normal(257, 4096, dtype="f2"), (24, 1))
    source = write_gguf(tmp_path / "a.gguf", {"w.weight": w})
    fl.convert(source, tmp_path / "warm.gguf", "q8_0")
    tracemalloc.start()
    fl.convert(source, tmp_path / "b.gguf", "q8_0")
    fl.convert(tmp_path / "b.gguf", tmp_path / "c.gguf", "same")
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 2 * w.nbytes and (tmp_path / "b.gguf").read_bytes() == (tmp_path / "c.gguf").read_bytes()
    (tensor,) = gguf.GGUFReader(tmp_path / "c.gguf").tensors
    assert (tensor.data.reshape(24, -1) == tensor.data[:257].ravel()).all()
    assert same(gguf.dequantize(tensor.data[:257], Q.Q8_0), fl.round_to(w[:257], "q8_0"))


def test_an_error_bound_chooses_among_the_types_of_gguf(tmp_path):
    source = write_gguf(tmp_path / "a.gguf", {"w.weight": (w := normal(64, 96)), "norm.weight": normal(96)})
    report = fl.convert(source, path := tmp_path / "b.gguf", max_error=0.01)
    assert types_of(path)["w.weight"] == "Q8_0" and (values_of(path)["w.weight"] - w).std() < 0.01
    assert report.kept == {"norm.weight": "llama.cpp needs its type"}


def test_an_alignment_that_no_reader_takes_is_refused(tmp_path):
    with pytest.raises(ValueError, match="only a power of two"):
        fl.save(tmp_path / "a.gguf", {"w": np.ones(4, "f4")}, {"general.architecture": "x", "general.alignment": 24})


def test_refusals_leave_the_old_file(tmp_path, monkeypatch):
    source = write_gguf(tmp_path / "a.gguf", {"a.weight": normal(2, 32), "b.weight": normal(2, 32) * 1e30})
    (path := tmp_path / "old.gguf").write_text("old")
    fl.save(tmp_path / "plain.safetensors", {"w.weight": normal(2, 32)})
    for fmt in ("same", "q4_0"):
        with pytest.raises(ValueError, match=r"needs GGUF metadata.*convert_hf_to_gguf"):
            fl.convert(tmp_path / "plain.safetensors", path, fmt, overwrite=True)
    with pytest.raises(ValueError, match=r"GGUF has no type for nvfp4.* q4_0"):
        fl.convert(source, path, "nvfp4", overwrite=True)
    with pytest.raises(fl.QuantizeError, match=r"b\.weight"):
        fl.convert(source, path, "q4_0", overwrite=True)
    with pytest.raises(ValueError, match="written whole"):
        fl.convert(source, tmp_path / "m-00001-of-00002.gguf", "same")
    attrs = {"general.architecture": "llama"}
    with pytest.raises(ValueError, match="rows of whole q4_0 blocks"):
        fl.save(path, {"w": fl.quantize(normal(32, 32), "q4_0", axis=0)}, attrs, overwrite=True)
    with pytest.raises(ValueError, match="gguf_types"):
        fl.save(path, {}, attrs | {"float_lab.gguf_types": json.dumps([])}, overwrite=True)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ImportError, match=r"float_lab\[gguf\]"):
        fl.convert(source, path, "same", overwrite=True)
    assert path.read_text() == "old" and len([*tmp_path.iterdir()]) == 3
