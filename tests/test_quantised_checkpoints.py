"""Checkpoints that other tools have quantised, read to the values that those tools decode."""

import importlib
import json
import os
import pickle
import subprocess
import sys
import types

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from checkpoints import normal, write_sharded
from safetensors.torch import load_file
from tiny_models import save_compressed, tiny

import float_lab as fl
from float_lab import gpu
from float_lab.storage.flat import OpenFile


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def write(folder, tensors, config=None, **model):
    folder.mkdir(exist_ok=True)
    fl.save(folder / "model.safetensors", tensors, {"format": "pt"}, overwrite=True)
    (folder / "config.json").write_text(json.dumps(model | ({"quantization_config": config} if config else {})))
    return folder


def agrees(ours, theirs, ulps=0):
    """Whether our values, in the peer's type, are the peer's."""
    assert ours.shape == theirs.shape
    ours = torch.from_numpy(np.array(ours)).to(theirs.dtype).float()
    return torch.allclose(ours, theirs.float(), rtol=ulps * torch.finfo(theirs.dtype).eps, atol=0)


def stored_bits(tensor):
    return tensor.shape, getattr(tensor, "format", tensor.dtype), getattr(tensor, "codes", tensor).tobytes()


def check(folder, decoded, formats, ulps=0):
    """The weights are `decoded`, whole and in pieces, and no copy changes them."""
    with fl.open(folder) as file:
        assert {name for name in file if not name.endswith(("input_scale", "input_global_scale"))} == decoded.keys()
        packed = [name for name in decoded if name not in file.stored or file[name] is not file.stored[name]]
        assert {file[name].stored_as for name in packed} == set(formats)
        assert sum(x.stored_nbytes for x in file.values()) == sum(x.nbytes for x in file.stored.values())
        for name in decoded:
            assert agrees(file[name], decoded[name], ulps), name
        array = pickle.loads(pickle.dumps(file[packed[-1]]))
        whole = np.asarray(array.load())
        for key in (np.s_[1], np.s_[-1, 3:], np.s_[1:30:7, 1::2], np.s_[..., -1]):
            assert np.array_equal(array[key], whole[key])
        assert np.array_equal(np.concatenate([*array.slabs(1001)]), whole.ravel())
        for part, data in array.parts.items():
            assert np.array_equal(data[3:-1], array.load().parts[part][3:-1])
    (copies := folder.parent / "copies").mkdir()
    for name in ("copy.h5", "copy.safetensors", "copy"):
        fl.convert(folder, copies / name, "same")
        copy = fl.load(copies / name)
        assert all(agrees(copy[name], decoded[name], ulps) for name in decoded)
        if name != "copy.h5":
            assert not fl.diff(folder, copies / name)
            raw, again = fl.load(folder, raw=True), fl.load(copies / name, raw=True)
            assert raw.keys() == again.keys() and all(stored_bits(raw[key]) == stored_bits(again[key]) for key in raw)
        elif "act-order" not in str(formats):
            assert {copy[name].format for name in packed} == {x.format for x in map(fl.load(folder).get, packed)}


def ints(bits, **more):
    return {"group": {"targets": ["Linear"], "weights": {"num_bits": bits, "type": "int"} | more}}


def preset(name):
    return {name: ["Linear"]}


MIXED = {"NVFP4A16": ["re:.*mlp"], "FP8": ["re:.*[qk]_proj"], "W8A8": ["re:.*v_proj"]}
MIXED |= {"last": ints(4, group_size=32, symmetric=False)["group"] | {"targets": ["re:.*o_proj"]}}
COMPRESSED = [
    (MIXED, ["nvfp4", "fp8_tensor", "int8_row_bf16", "int4_asym_bf16"]),
    slow(ints(4, group_size=64), ["int4_block64_bf16"]),
    *(slow(ints(bits, strategy="channel", symmetric=False), [f"int{bits}_asym_row_bf16"]) for bits in range(2, 9)),
    slow(ints(4, strategy="tensor", symmetric=False), ["int4_asym_tensor_bf16"]),
    slow(preset("FP8_DYNAMIC"), ["fp8_row"]),
    slow(preset("FP8_BLOCK"), ["fp8_tensor", fl.get_format("fp8_block128x128").name]),
    slow(preset("NVFP4"), ["nvfp4"]),
    slow(preset("MXFP4A16"), ["mxfp4"]),
    slow(preset("MXFP6A16"), ["mxfp6_e2m3"]),
    slow(preset("MXFP8A16"), ["mxfp8"]),
]


@pytest.mark.parametrize("groups, formats", COMPRESSED, ids=lambda x: "+".join(x))
def test_compressed_tensors(tmp_path, groups, formats):
    decoded = save_compressed(tiny(dtype=torch.bfloat16), tmp_path / "in", groups, max_shard_size=30_000)
    check(tmp_path / "in", decoded, formats, ulps="nvfp4" in formats)


@pytest.mark.parametrize("bits", [3, slow(4)])
def test_rows_that_end_inside_a_word(tmp_path, bits):
    model = torch.nn.Sequential(torch.nn.Linear(45, 37))
    model.save_pretrained = lambda folder: write(folder, model.state_dict())
    decoded = save_compressed(model, tmp_path / "in", ints(bits, strategy="channel", symmetric=False))
    check(tmp_path / "in", decoded, [f"int{bits}_asym_row_fp32"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, settings, formats",
    [
        ("llama", {"bnb_4bit_quant_type": "nf4"}, ["nf4"]),
        ("llama", {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"}, ["codebook16_block64"]),
        ("gpt2", {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}, ["nf4"]),
        ("llama", {"load_in_4bit": False, "load_in_8bit": True}, ["int8_row"]),
    ],
)
def test_bitsandbytes_models(tmp_path, kind, settings, formats):
    import bitsandbytes.functional as bnb

    (model := tiny(kind, tie_word_embeddings=False)).save_pretrained(tmp_path / "float")
    config = transformers.BitsAndBytesConfig(**{"load_in_4bit": True} | settings)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "float", quantization_config=config, device_map="cpu"
    )
    loaded.save_pretrained(tmp_path / "in")
    decoded = dict(model.state_dict())
    for name, weight in loaded.named_parameters():
        if hasattr(weight, "quant_state"):
            values = bnb.dequantize_4bit(weight.data.view(torch.uint8), weight.quant_state)
        elif hasattr(weight, "SCB"):
            values = bnb.int8_vectorwise_dequant(weight.data, weight.SCB)
        else:
            continue
        values = values.T if kind == "gpt2" else values
        assert (values - decoded[name]).norm() < 0.2 * values.norm()
        decoded[name] = values
    check(tmp_path / "in", decoded, formats, ulps=2)


@pytest.mark.slow
@pytest.mark.parametrize("shape, nested", [((150, 128), True), ((37, 45), False)])
def test_bitsandbytes_weights(tmp_path, shape, nested):
    import bitsandbytes.functional as bnb

    codes, state = bnb.quantize_4bit(torch.from_numpy(normal(*shape)), quant_type="nf4", compress_statistics=nested)
    stored = {"fc.weight": codes} | {f"fc.weight.{key}": x for key, x in state.as_dict(packed=True).items()}
    check(write(tmp_path / "in", stored), {"fc.weight": bnb.dequantize_4bit(codes, state)}, ["nf4"])


@pytest.mark.parametrize(
    "shape, grid, name",
    [((256, 384), (2, 3), "fp8_block128x128"), ((3, 64, 96), (3, 2, 3), "fp8_block32x32"), ((8, 32), (), "fp8_tensor")],
)
def test_fp8_as_transformers_decodes_it(tmp_path, shape, grid, name):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes, scales = torch.from_numpy(normal(*shape)).to(torch.float8_e4m3fn), torch.rand(grid)
    folder = write(tmp_path / "in", {"fc.weight": codes, "fc.weight_scale_inv": scales}, {"quant_method": "fp8"})
    check(folder, {"fc.weight": Fp8Dequantize(None)._dequantize_one(codes, scales)}, [fl.get_format(name).name])


def test_the_configuration_tells_a_short_block_from_an_even_one(tmp_path):
    stored = {"w": np.ones((96, 96), ml_dtypes.float8_e4m3fn), "w_scale_inv": np.float32([[1, 2], [3, 4]])}
    folder = write(tmp_path / "in", stored, {"quant_method": "fp8", "weight_block_size": [64, 64]})
    expected = torch.from_numpy(np.kron(stored["w_scale_inv"], np.ones((64, 64), "f4"))[:96, :96])
    check(folder, {"w": expected}, ["fp8_block64x64"])


def test_gpt_oss(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks, scales = torch.randint(256, (3, 10, 2, 16)).byte(), torch.randint(120, 130, (3, 10, 2)).byte()
    decoded = convert_moe_packed_tensors(blocks, scales)
    stored = {"experts.up_blocks": blocks, "experts.up_scales": scales, "mlp.blocks": blocks, "mlp.scales": scales}
    folder = write(tmp_path / "in", stored, {"quant_method": "mxfp4"})
    check(folder, {"mlp": decoded.transpose(1, 2), "experts.up": decoded}, ["mxfp4"])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the programs that defined GPTQ's, AWQ's and ModelOpt's layouts."""
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-compile",
        "--target",
        tmp_path_factory.mktemp("site"),
    ]
    wanted = "auto-gptq==0.7.1", "autoawq==0.2.9", "nvidia-modelopt==0.49.0"
    subprocess.run([*install, "--no-deps", "--no-build-isolation", *wanted], check=True)
    subprocess.run([*install, "omegaconf", "scipy", "pulp<4"], check=True)
    return install[-1]


@pytest.fixture
def makers(site, monkeypatch):
    """Imports one of their modules without the `__init__` of its packages, which need an older transformers."""

    def module(name):
        for parent in (name.rsplit(".", i)[0] for i in range(1, name.count(".") + 1)):
            monkeypatch.setitem(sys.modules, parent, types.ModuleType(parent))
            sys.modules[parent].__path__ = [str(site.joinpath(*parent.split(".")))]
        return importlib.import_module(name)

    return module


def integer_layer(bits, blocks, rows=96):
    """A linear layer whose weights are exactly codes, with its scales and zero points."""
    torch.manual_seed(bits)
    scales = (torch.rand(rows, int(blocks.max()) + 1) + 0.5).half().float()
    zeros, linear = torch.randint(1, 2**bits, scales.shape).float(), torch.nn.Linear(len(blocks), rows, bias=False)
    linear.weight.data = (torch.randint(2**bits, linear.weight.shape) - zeros[:, blocks]) * scales[:, blocks]
    return linear, scales, zeros


@pytest.mark.slow
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("act_order", [False, True])
def test_gptq_as_autogptq_packs_it(tmp_path, makers, bits, act_order):
    blocks = (torch.randperm(160) if act_order else torch.arange(160)).int() // 64  # the last block is short
    linear, scales, zeros = integer_layer(bits, blocks)
    packed = makers("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(bits, 64, 160, 96, False)
    packed.pack(linear, scales, zeros, blocks)
    folder = write(tmp_path / "in", packed.state_dict(prefix="fc."), {"quant_method": "gptq", "group_size": 64})
    name = f"int{bits}_asym_block64_fp32" + ", act-order" * act_order
    assert torch.equal(packed(torch.eye(160)).T, linear.weight)
    check(folder, {"fc.weight": linear.weight.data}, [name])


@pytest.mark.slow
def test_awq_as_autoawq_packs_it(tmp_path, makers):
    linear, scales, zeros = integer_layer(4, torch.arange(128) // 32)
    packed = makers("awq.modules.linear.gemm").WQLinear_GEMM.from_linear(linear, 4, 32, False, scales.T, zeros.T)
    decoded = makers("awq.utils.packing_utils").dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 32)
    check(write(tmp_path / "in", packed.state_dict(prefix="fc.")), {"fc.weight": decoded.T}, ["int4_asym_fp16"])


@pytest.mark.slow
def test_nvfp4_as_modelopt_packs_it(tmp_path, site):
    code = """if True:
        import torch
        from modelopt.torch.quantization.qtensor import NVFP4QTensor
        torch.manual_seed(0)
        packed, scales, number = NVFP4QTensor.quantize(torch.randn(40, 64), 16)
        decoded = packed.dequantize(scale=scales, double_scale=number, block_sizes={-1: 16})
        torch.save((packed._quantized_data, scales, number, torch.tensor(0.1), decoded), "made.pt")"""
    env = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, check=True)  # importing it patches transformers
    *parts, decoded = torch.load(tmp_path / "made.pt")
    stored = dict(zip(("fc.weight", "fc.weight_scale", "fc.weight_scale_2", "fc.input_scale"), parts, strict=True))
    check(write(tmp_path / "in", stored, {"quant_method": "modelopt"}), {"fc.weight": decoded}, ["nvfp4"], ulps=2)


def words(codes, order=range(8)):
    """4-bit codes, eight to a word along the last axis."""
    return sum(codes[..., j::8].astype(np.uint32) << 4 * i for i, j in enumerate(order))


def gptq(blocks, less=0x11111111, name="fc"):
    """The tensors of a GPTQ layer as GPTQModel writes them, with some zero points of 0, and its weight."""
    rng = np.random.default_rng(0)
    codes, zeros = rng.integers(16, size=(40, len(blocks))), rng.integers(16, size=(blocks.max() + 1, 40))
    scales = rng.random(zeros.shape).astype("f2")
    stored = {"qweight": words(codes).T.view("i4"), "qzeros": (words(zeros) - np.uint32(less)).view("i4")}
    stored |= {"scales": scales, "g_idx": blocks.astype("i4")}
    weight = torch.from_numpy((codes - zeros[blocks].T).astype("f4") * scales[blocks].T)
    return {f"{name}.{key}": x for key, x in stored.items()}, weight


@pytest.mark.parametrize("version, less", [("gptq", 0x11111111), ("gptq_v2", 0)])
def test_gptq_zero_points_in_both_versions(tmp_path, version, less):
    stored, weight = gptq(np.arange(64) // 32, less)
    (write(tmp_path / "in", stored) / "quantize_config.json").write_text(json.dumps({"checkpoint_format": version}))
    check(tmp_path / "in", {"fc.weight": weight}, ["int4_asym_fp16"])


def test_act_order_in_a_conv1d(tmp_path):
    stored, weight = gptq(np.arange(64) % 2, name="h.0.mlp.c_fc")
    folder = write(tmp_path / "in", stored, {"quant_method": "gptq"}, model_type="gpt2")
    check(folder, {"h.0.mlp.c_fc.weight": weight.T}, ["int4_asym_fp16, act-order"])
    assert agrees(gpu.load(folder, "h.0.mlp.c_fc.weight").numpy(), weight.T)


def test_a_weight_converts_compares_and_multiplies_by_its_true_values(tmp_path):
    stored, weight = gptq(np.arange(64) // 32)
    stored |= {"fc.input_scale": np.float32([0.123]), "fc.bias": normal(40)}
    folder, weight = write(tmp_path / "in", stored, {"quant_method": "gptq"}), weight.numpy()
    report = fl.convert(folder, tmp_path / "out.h5", "nvfp4")
    assert np.array_equal(fl.load(tmp_path / "out.h5")["fc.weight"], fl.round_to(weight, "nvfp4"))
    assert report["fc.weight"].before == "int4_asym_fp16"
    assert fl.compare(folder, "nvfp4")["nvfp4"].stats.error_norm == pytest.approx(report.stats.error_norm)
    assert fl.diff(folder, tmp_path / "out.h5")
    fl.convert(folder, tmp_path / "out.safetensors", {"*": "bf16", "*scale": "e4m3fn"})
    loaded = fl.load(tmp_path / "out.safetensors")
    assert np.array_equal(loaded["fc.weight"], fl.round_to(weight, "bf16")) and loaded.attrs == {"format": "pt"}
    assert loaded["fc.input_scale"] == np.float32(0.123)
    packed, x = gpu.load(folder)["fc.weight"], normal(3, 64)
    assert packed.format == fl.get_format("int4_asym_fp16")
    assert np.allclose(gpu.linear(x, packed).numpy(), x @ weight.T, atol=1e-3)


def test_opening_reads_no_weight_and_a_slice_reads_little(tmp_path, monkeypatch):
    stored = {"a.weight_packed": np.ones((512, 128), "i4"), "a.weight_scale": np.ones((512, 8), "f2")}
    stored |= {"a.weight_shape": [512, 1024]} | gptq(np.arange(1024) // 128)[0]
    write(tmp_path, stored)
    counts, read = [], OpenFile.read
    monkeypatch.setattr(OpenFile, "read", lambda self, at, count: counts.append(count) or read(self, at, count))
    with fl.open(tmp_path) as file:
        assert file["a.weight"][100].shape == (1024,) and sum(counts) < 5000


FP8, HALF, INTS = np.full((4, 8), 64, ml_dtypes.float8_e4m3fn), np.ones((4, 1), "f2"), np.ones((4, 8), "i4")
SCALED = {"fc.weight": FP8, "fc.weight_scale": HALF}
GPTQ = gptq(np.arange(64) // 32)[0]
ROTATED = {"config_groups": {"u": {"apply": [{"location": "input"}, {"location": "weight_input"}]}}}
REFUSED = {
    "hqq": ({"fc.w": normal(4, 8)}, {"quant_method": "hqq"}),
    "quark": (SCALED, {"quant_method": "quark"}),
    "marlin": (GPTQ, {"quant_method": "gptq", "checkpoint_format": "marlin"}),
    "gemv": (GPTQ, {"quant_method": "awq", "version": "GEMV"}),
    "sparse-24": (SCALED, {"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}),
    "transforms": (SCALED, {"quant_method": "compressed-tensors", "transform_config": ROTATED}),
    "pre_quant_scale": (SCALED | {"fc.pre_quant_scale": normal(8)}, {"quant_method": "modelopt"}),
    "act.scales": (GPTQ | {"act.scales": normal(8)}, None),
    "fc.weight_scale. fits no": (SCALED | {"fc.weight": normal(4, 8)}, {"quant_method": "compressed-tensors"}),
    "one shard": ({"fc.weight": FP8}, {"quant_method": "fp8"}),
    "weight_shape. is missing": ({"fc.weight_packed": INTS, "fc.weight_scale": HALF}, None),
    "qzeros. has the shape": (GPTQ | {"fc.qzeros": INTS}, None),
    "g_idx does not": (GPTQ | {"fc.g_idx": np.arange(64, dtype="i4") // 32 * 9}, None),
    "how long a block": (SCALED | {"fc.weight_scale": np.ones((3, 1), "f4")}, None),
    "twice": (GPTQ | {"fc.weight": normal(40, 64)}, None),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_read_is_refused_by_name_and_can_be_copied(tmp_path, cause):
    stored, config = REFUSED[cause]
    folder = write(tmp_path / "in", stored, config)
    for call in (fl.open, fl.load, gpu.load, fl.compare, lambda path: fl.convert(path, tmp_path / "out.h5", "bf16")):
        with pytest.raises(ValueError, match=cause):
            call(folder)
    assert fl.load(folder, raw=True).keys() == stored.keys()
    for name in ("out.h5", "out.safetensors", "out"):
        fl.convert(folder, tmp_path / name, "same")
        assert not fl.diff(folder, tmp_path / name)
        with pytest.raises(ValueError, match="already quantised"):
            fl.convert(tmp_path / name, tmp_path / "again.h5", max_error=0.1)


def test_loose_codes_load_but_are_never_rounded(tmp_path):
    fl.save(path := tmp_path / "m.safetensors", {"fc.weight": INTS.view("u4"), "fc.scales": HALF, "fc.biases": HALF})
    for loose in (path, fl.load(path), fl.load(write(tmp_path / "in", GPTQ), raw=True)):
        with pytest.raises(ValueError, match="already quantised"):
            fl.compare(loose)


def test_a_damaged_configuration_matters_only_to_a_quantised_file(tmp_path):
    (write(tmp_path, {"w": normal(4), "logit_scale": normal(1)}) / "config.json").write_text("{")
    assert list(fl.load(tmp_path)) == ["w", "logit_scale"]
    (write(tmp_path, GPTQ) / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"config\.json is damaged"):
        fl.load(tmp_path)


def test_the_tensors_of_a_weight_may_lie_in_different_shards(tmp_path):
    stored, weight = gptq(np.arange(64) // 32)
    write_sharded(tmp_path, [{name: np.ascontiguousarray(x)} for name, x in stored.items()])
    with fl.open(tmp_path) as file, fl.open(tmp_path, raw=True) as raw:
        assert agrees(pickle.loads(pickle.dumps(file))["fc.weight"], weight)
        assert pickle.loads(pickle.dumps(raw)).keys() == stored.keys()
        fl.save(tmp_path / "copy.st.safetensors", file)
    assert load_file(tmp_path / "copy.st.safetensors").keys() == stored.keys()


@pytest.mark.slow
def test_mangled_layers_give_their_values_or_a_clear_error(tmp_path):
    import bitsandbytes.functional as bnb

    codes, state = bnb.quantize_4bit(torch.ones(4, 64), compress_statistics=True)
    ones = {"w.weight_scale": np.ones((4, 1), ml_dtypes.float8_e4m3fn), "w.weight_scale_2": np.float32(1)}
    packed = {
        "w.weight_packed": INTS,
        "w.weight_scale": HALF,
        "w.weight_shape": [4, 64],
        "w.weight_zero_point": INTS[:1, :1],
    }
    layers = [GPTQ, SCALED, packed, ones | {"w.weight": np.ones((4, 8), "u1")}]
    layers.append({"w": codes.numpy()} | {f"w.{key}": x.numpy() for key, x in state.as_dict(packed=True).items()})
    layers.append({"w_blocks": np.ones((2, 2, 2, 16), "u1"), "w_scales": np.ones((2, 2, 2), "u1")})
    changes = [np.transpose, np.ravel, np.negative, lambda x: x[None], lambda x: x.ravel()[:0], lambda x: x.ravel()[0]]
    changes += [lambda x: np.atleast_1d(x)[..., 1:], lambda x: np.atleast_1d(x)[1:], lambda x: x.astype("f8")]
    outcomes = set()
    for layer in layers:
        for name, change in ((name, change) for name in layer for change in changes):
            write(tmp_path, layer | {name: change(np.asarray(layer[name]))})
            with fl.File(tmp_path) as file:
                outcomes.add(file.refusal is None)
                assert all(np.asarray(x.load()).shape == x.shape for x in file.values())
    assert outcomes == {True, False}
