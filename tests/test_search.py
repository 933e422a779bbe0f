"""Two levels of scales, and the search that chooses scales: against llama.cpp, the rules and NumPy."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

import float_lab as fl
from float_lab.files.gguf_blocks import BLOCK_TYPES, gguf_blocks, gguf_type

TWO_LEVELS = ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs"]
ONE_LEVEL = ["q4_0", "q4_1", "q8_0", "int2_asym", "uint3:bf16:24:float_zero", "nf4", "nvfp4", "mxfp4", "mxint8"]
WIDE = ["int4_row", "int4_asym_tensor", "fp8_block128x128", "int3_asym_block4x24", "e2m1:e4m3:4x16:amax:global"]


def weights(shape, seed=0):
    rng = np.random.default_rng(seed)
    return np.float32(0.02 * rng.standard_t(5, shape) * 2 ** rng.uniform(-1, 1, (*shape[:-1], 1)))


def importance_for(columns):
    return np.float32(np.random.default_rng(1).lognormal(0, 1.2, columns))


def error(values, x, importance=1):
    return np.sqrt((importance * (np.float64(values) - x) ** 2).sum())


def same_bits(a, b):
    return a.layout == b.layout and all(np.array_equal(a.parts[name], b.parts[name]) for name in a.parts)


@pytest.mark.parametrize("number", BLOCK_TYPES, ids=lambda number: BLOCK_TYPES[number].name)
def test_gguf_decodes_what_we_quantise_to_the_same_bits(number):
    q = fl.quantize(weights((9, 512)), BLOCK_TYPES[number].scheme)
    blocks, kind = gguf_blocks(q.layout, q.parts), gguf.GGMLQuantizationType(number)
    assert (kind.name, gguf.GGML_QUANT_SIZES[kind][1]) == (BLOCK_TYPES[number].name, blocks.shape[1])
    ours, theirs = q.dequantize(), gguf.dequantize(blocks, kind).reshape(q.shape)
    assert blocks.nbytes == q.nbytes and (ours + 0 if kind.name == "MXFP4" else ours).tobytes() == theirs.tobytes()


@pytest.mark.parametrize(("fmt", "axis", "words"), [("nf4", 1, "no type"), ("q4_k", 1, "of 256"), ("q4_0", 0, "last")])
def test_what_gguf_cannot_hold_is_refused(fmt, axis, words):
    q = fl.quantize(weights((64, 576)), fmt, axis=axis)
    with pytest.raises(ValueError, match=words):
        gguf_blocks(q.layout, q.parts)


@pytest.mark.parametrize("name", ONE_LEVEL + WIDE)
@pytest.mark.parametrize(("shape", "axis"), [((2, 9, 300), None), ((200, 10), 0), ((2, 70_001), None)])
def test_no_block_is_worse_than_by_the_rule(name, shape, axis):
    x, importance = weights(shape), importance_for(shape[-1])
    importance[::7] = 0
    ruled, found = fl.quantize(x, name, axis=axis), fl.quantize(x, name, axis=axis, importance=importance)
    layout = ruled.layout
    groups = layout.shaped(layout.group_of(layout.block_of(np.arange(x.size)))).ravel()
    before, after = (np.bincount(groups, (importance * (np.float64(q) - x) ** 2).ravel()) for q in (ruled, found))
    assert found.layout == layout and (after <= before).all()
    assert after.sum() < before.sum() or name == "mxint8"  # the rule's power of two is seldom beaten
    assert name not in ("nvfp4", "nf4", "fp8_block128x128") or found.scales.min() >= 0


def test_the_search_comes_near_the_best_of_all_scales():
    x, scales = weights((200, 32)), np.float16(np.linspace(-0.04, 0.04, 4000)).astype(np.float32)[:, None, None]
    best = ((np.rint(x / scales).clip(-8, 7) * scales - x) ** 2).sum(axis=2).min(axis=0).sum() ** 0.5
    assert error(fl.quantize(x, "q4_0", method="search"), x) < 1.005 * best


def test_a_long_block_is_clamped_where_that_pays():
    x = np.random.default_rng(0).standard_normal((4, 20_000), np.float32)
    for name in ("int4_row", "int4_asym_row", "uint4:fp16:row:minimum"):  # 16 even levels can reach 10.8%
        assert error(fl.quantize(x, name, method="search"), x) < 0.111 * np.linalg.norm(x)


@pytest.mark.parametrize("name", [*TWO_LEVELS, "iq4_nl"])
def test_importance_lowers_the_error_that_it_weighs(name):
    x, importance = weights((16, 512)), importance_for(512)
    plain, weighted = fl.quantize(x, name), fl.quantize(x, name, importance=importance)
    assert error(weighted, x, importance) < 0.95 * error(plain, x, importance)
    assert same_bits(fl.quantize(x, name, importance=importance * 2.0**100), weighted)
    assert same_bits(fl.quantize(x.T, name, axis=0, importance=importance[:, None]).T, weighted)
    assert same_bits(fl.quantize(x, name, importance=np.ones(512)), plain)


@pytest.mark.parametrize("name", [*TWO_LEVELS, "e2m1:fp32:16:amax:uint8:64", "uint4:bf16:8:minimum:int5:32"])
def test_awkward_super_blocks(name):
    ramp, limit = np.linspace(-1, 1, 256), 1.6 * 2.0 ** -min(fl.get_format(name).element.bits - 0.5, 3)
    rows = [ramp * 0 + 3, ramp * 0 - 3, ramp + 2, ramp - 2, np.eye(256)[7], ramp * 1e-4, ramp * 3e3, np.sign(ramp)]
    x = np.float32(rows)
    assert (np.linalg.norm(fl.quantize(x, name) - x, axis=1) <= limit * np.linalg.norm(x, axis=1)).all()
    x[2] = np.nan
    assert np.array_equal(np.isnan(fl.quantize(x, name)), np.isnan(x))


@pytest.mark.parametrize("name", ["q4_k", "iq4_nl"])
def test_threads_do_not_change_the_result(name, monkeypatch):
    x = weights((700, 403))
    whole = fl.quantize(x, name)
    assert np.array_equal(fl.quantize(x[:8], name), whole[:8])
    monkeypatch.setattr(fl.settings, "threads", 1)
    monkeypatch.setattr("float_lab.quant.encoder.span_for", lambda *_: 4104)
    assert same_bits(fl.quantize(x, name), whole)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("q4_0", dict(importance=np.ones(3)), "does not broadcast"),
        ("q4_0", dict(importance=-np.ones(64)), "not negative"),
        ("q4_0", dict(importance=np.full(64, np.nan)), "finite"),
        ("q4_0", dict(importance=np.ones(64), method="rule"), "no effect"),
        ("q4_0", dict(method="best"), "method"),
        ("q4_0", dict(method="search", scales=np.ones((4, 2))), "they were given"),
        ("bf16", dict(method="search"), "plain format"),
        ("q4_k", dict(method="rule"), "no rule"),
        ("q4_k", dict(scales=[1.0], offsets=[1.0]), "also needs sub_scales="),
    ],
)
def test_arguments_that_cannot_be_meant_are_refused(name, options, words):
    with pytest.raises(ValueError, match=words):
        fl.quantize(weights((4, 64)), name, **options)


@pytest.mark.parametrize("name", ["q4_0", "int4_block4x32_fp16", "q4_k"])
def test_a_search_blames_the_value_that_cannot_be_kept(name):
    x = weights((600, 512))
    for bad, words in [(1e12, "past the range"), (np.inf, "no infinity")]:
        x[590, 77] = bad
        with pytest.raises(fl.QuantizeError, match=rf"at \[590, 77\].*{words}"):
            fl.quantize(x, name, method="search")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TWO_LEVELS, "iq4_nl", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
def test_less_weighted_error_than_ggml(name):
    library = next(Path(shutil.which("llama-quantize")).resolve().parents[1].glob("lib/libggml-base.*"))
    quantize = ctypes.CDLL(library).ggml_quantize_chunk
    quantize.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    x, importance, number = weights((256, 512)), importance_for(512), gguf_type(fl.get_format(name))
    ours = fl.quantize(x, name, importance=importance)
    blocks = np.zeros(ours.nbytes, np.uint8)
    quantize(number, x.ctypes.data, blocks.ctypes.data, 0, *x.shape, importance.ctypes.data)
    theirs = gguf.dequantize(blocks, gguf.GGMLQuantizationType(number)).reshape(x.shape)
    assert error(ours, x, importance) < error(theirs, x, importance)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TWO_LEVELS, "iq4_nl", "q4_k_m"])
def test_files_of_llama_quantize_open_packed_and_have_more_error(tmp_path, name):
    tensors = {
        f"blk.0.{each}.weight": weights((256, 512), i) for i, each in enumerate(["attn_v", "ffn_up", "ffn_down"])
    }
    writer = gguf.GGUFWriter(tmp_path / "f32.gguf", "llama")
    for key, value in dict(block_count=1, context_length=64, embedding_length=512, feed_forward_length=512).items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_head_count(4)
    writer.add_layer_norm_rms_eps(1e-5)
    for key, x in tensors.items():
        writer.add_tensor(key, x)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    pure = ["--pure"] * (name != "q4_k_m")
    subprocess.run(["llama-quantize", *pure, tmp_path / "f32.gguf", tmp_path / "q.gguf", name], check=True)
    loaded = fl.load(tmp_path / "q.gguf")
    assert {q.format.name for q in loaded.values()} == ({name} if pure else {"q4_k", "q6_k"})
    for tensor in gguf.GGUFReader(tmp_path / "q.gguf").tensors:
        theirs, x = loaded[tensor.name], tensors[tensor.name]
        assert theirs.dequantize().tobytes() == gguf.dequantize(tensor.data, tensor.tensor_type).tobytes()
        assert gguf_blocks(theirs.layout, theirs.parts).tobytes() == tensor.data.tobytes()
        assert error(fl.quantize(x, theirs.format), x) < error(theirs, x)
