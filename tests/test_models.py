"""Loading files into torch modules, and fake quantisation, against torch's and transformers' own results."""

import copy
import re

import gguf
import numpy as np
import pytest
import torch
import transformers
from checkpoints import write_gguf
from tiny_models import outputs, pretrained, save_compressed, tiny
from torch import nn

import float_lab as fl
from float_lab import models


def blank(model):
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    return model


def same_state(a, b):
    a, b = a.state_dict(), b.state_dict()
    return list(a) == list(b) and all(torch.equal(a[name], b[name]) for name in a)


@pytest.mark.parametrize("name, fmt", [("m.h5", "q4_0"), ("m.safetensors", "e4m3fn"), ("m.npz", "fp16"), ("m", "int4")])
def test_any_file_loads_with_its_rounded_values(tmp_path, name, fmt):
    (model := tiny(tie_word_embeddings=True)).save_pretrained(tmp_path / "in")
    loaded, report = blank(model), fl.convert(tmp_path / "in", tmp_path / name, fmt)
    assert models.load(loaded, tmp_path / name) == ([], [])
    for change in (change for change in report if change.stats):
        weight = model.get_parameter(change.name)
        weight.data = torch.from_numpy(fl.round_to(weight, fmt))
    assert same_state(loaded, model) and loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_a_quantised_checkpoint_loads_into_a_model_without_memory_or_head(tmp_path):
    decoded = save_compressed(tiny(), tmp_path, {"FP8": ["Linear"]})
    with torch.device("meta"):
        model = tiny(auto=transformers.AutoModel)
    assert models.load(model, tmp_path, strict=False) == ([], ["lm_head.weight"])
    assert all(torch.equal(x, decoded[f"model.{name}"]) for name, x in model.state_dict().items())
    assert all(type(x) is nn.Parameter and x.requires_grad for x in model.parameters())
    with pytest.raises(ValueError, match="already quantised"):
        models.load(model, fl.load(tmp_path, raw=True), strict=False)


@pytest.mark.parametrize(
    "kind", ["llama", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("qwen2", "qwen3"))]
)
def test_a_gguf_file_loads_as_transformers_loads_it(tmp_path, kind):
    model, tensors = (
        tiny(kind, num_key_value_heads=2, head_dim=(size := 128 if kind == "qwen3" else 16), tie_word_embeddings=False),
        {},
    )
    names = gguf.get_tensor_name_map({name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[kind], 2)
    for name, x in model.state_dict().items():
        quantised = x.ndim == 2 and (gguf.quantize(x.numpy(), Q8 := gguf.GGMLQuantizationType.Q8_0), Q8)
        tensors[names.get_name(name, (".weight", ".bias"))] = quantised or x.numpy()

    def fill(writer):
        writer.arch = kind
        writer.kv_data[0]["general.architecture"].value = kind
        settings = dict(block_count=2, embedding_length=64, feed_forward_length=192, head_count=4, head_count_kv=2)
        for key, value in (settings | dict(vocab_size=64, key_length=size, layer_norm_rms_eps=1e-6)).items():
            getattr(writer, f"add_{key}")(value)

    path = write_gguf(tmp_path / "m.gguf", tensors, fill)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="m.gguf", dtype=torch.float32)
    fl.convert(path, tmp_path / "m.h5", "same")
    for source in (path, tmp_path / "m.h5"):
        models.load(ours := blank(model), source)
        assert same_state(ours, theirs)
    own_names = {names.get_name(name, (".weight", ".bias")): name for name in model.state_dict()}
    models.load(ours := blank(model), path, rename=own_names.get)
    assert same_state(ours, theirs)


EXPERTS = dict(num_key_value_heads=4, num_local_experts=11, num_experts=11, num_experts_per_tok=2)
QWEN = EXPERTS | dict(moe_intermediate_size=32, shared_expert_intermediate_size=64)


@pytest.mark.parametrize(
    "kind, settings", [("mixtral", EXPERTS), ("gpt_neox", {}), pytest.param("qwen2_moe", QWEN, marks=pytest.mark.slow)]
)
def test_tensors_that_transformers_renames_or_joins(tmp_path, kind, settings):
    (model := tiny(kind, **settings)).save_pretrained(tmp_path / "in")
    assert models.load(loaded := blank(model), tmp_path / "in") == ([], []) and same_state(loaded, model)
    fl.convert(tmp_path / "in", tmp_path / "m.h5", "q4_0")
    fl.convert(tmp_path / "m.h5", tmp_path / "in/model.safetensors", "fp32", overwrite=True)
    models.load(loaded := blank(theirs := pretrained(tmp_path / "in")), tmp_path / "m.h5")
    assert same_state(loaded, theirs) and not same_state(loaded, model)
    lacking = {name: x for name, x in fl.load(tmp_path / "in").items() if not re.search(r"embed_out|experts\.3", name)}
    with pytest.raises(ValueError, match="only in the module"):
        models.load(loaded, lacking)


def test_nested_names_odd_strides_and_integer_buffers(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    model(torch.randn(2, 3, 8, 8))
    fl.save(tmp_path / "m.h5", {"net": {str(i): layer.state_dict() for i, layer in enumerate(model)}})
    other = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).to(memory_format=torch.channels_last)
    with models.simulate(other, "int4"):
        models.load(other, tmp_path / "m.h5", rename=lambda name: name.removeprefix("net/"))
    assert same_state(other, model)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"extra": [1.0]}, ValueError, "1 only in the file, such as 'extra'"),
        ({"bias": [1.0]}, ValueError, "shape"),
        ({"bias": [1, 2]}, TypeError, "int64"),
        ({"bias": [1, 7e4]}, fl.QuantizeError, "overflows torch.float16"),
    ],
)
def test_a_file_that_does_not_fit_leaves_the_module_alone(change, error, message):
    layer = nn.Linear(2, 2).half()
    before = copy.deepcopy(layer)
    with pytest.raises(error, match=message):
        models.load(layer, {"weight": np.ones((2, 2)), "bias": np.ones(2)} | change)
    assert same_state(layer, before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_fake_quantisation_is_torchs_cast_with_the_gradient_of_none(dtype):
    torch.manual_seed(0)
    x, gradient = torch.randn(2, 40, 6).to(dtype)
    x = x.T.requires_grad_()
    y = models.fake_quantize(x, "e4m3fn")
    y.backward(gradient.T)
    assert y.dtype == dtype and torch.equal(y, x.to(torch.float8_e4m3fn).to(dtype)) and torch.equal(x.grad, gradient.T)
    assert torch.equal(
        models.fake_quantize(x, "nf4", axis=0), torch.from_numpy(fl.round_to(x, "nf4", axis=0)).to(dtype)
    )


def test_fake_quantisation_at_the_edges():
    x = torch.tensor([65504, -np.inf, np.nan], dtype=torch.float16)
    assert str(models.fake_quantize(x, "bf16").tolist()) == "[65504.0, -65504.0, nan]"
    assert str(models.fake_quantize(x, "e5m2", saturate=False).tolist()) == "[inf, -inf, nan]"
    assert models.fake_quantize(torch.tensor(2.6), "fp4") == 3
    assert models.fake_quantize(torch.empty(0, 32), "mxfp4").shape == (0, 32)
    assert models.fake_quantize(torch.empty(3, device="meta"), "fp4").is_meta
    with pytest.raises(TypeError, match="int64"):
        models.fake_quantize(torch.arange(3), "fp4")


def test_stochastic_rounding_follows_torchs_seed():
    def draws():
        torch.manual_seed(1)
        return [models.fake_quantize(torch.full((4000,), 2.25), "fp4", "stochastic") for _ in range(2)]

    (a, b), (again, _) = draws(), draws()
    assert torch.equal(a, again) and not torch.equal(a, b) and abs(a.mean() - 2.25) < 0.03


def test_a_simulation_predicts_the_converted_model_and_leaves_no_trace(tmp_path):
    (model := tiny(tie_word_embeddings=True)).save_pretrained(tmp_path / "in")
    before, formats = copy.deepcopy(model), {"*_proj.weight": "int4", "*.1.mlp*": "fp8_row"}
    fl.convert(tmp_path / "in", tmp_path / "out", formats, keep="*.0.self_attn.k*")
    with models.simulate(model, formats, keep="*.0.self_attn.k*") as simulation:
        assert torch.allclose(outputs(model), outputs(pretrained(tmp_path / "out")), atol=1e-5)
        with pytest.raises(ValueError, match="already simulated"):
            models.simulate(model, "int8")
    assert len(simulation.weights) == 13 and same_state(model, before) and torch.equal(outputs(model), outputs(before))
    assert type(model.lm_head) is nn.Linear and model.lm_head.weight is model.model.embed_tokens.weight


def test_activations_and_weights_as_compressed_tensors_simulates_them(tmp_path):
    model = tiny()
    save_compressed(theirs := copy.deepcopy(model), tmp_path, {"FP8_DYNAMIC": ["Linear"]})
    plain, expected = outputs(model), outputs(theirs)
    with models.simulate(model, "fp8_row", "fp8_row", keep="lm_head"):
        assert (outputs(model) - expected).norm() < 0.05 * (plain - expected).norm()


def test_blocks_lie_along_the_inputs_of_each_kind_of_layer():
    def rounded(x, axis=None):
        return torch.from_numpy(fl.round_to(x, "int2", axis=axis))

    torch.manual_seed(0)
    conv, image = nn.Conv2d(32, 4, 3), torch.randn(2, 32, 5, 5, requires_grad=True)
    with models.simulate(conv, "int2", "int2"):
        (found := conv(input=image)).sum().backward()
    weight, inputs = rounded(conv.weight).requires_grad_(), rounded(image, 1).requires_grad_()
    (expected := nn.functional.conv2d(inputs, weight, conv.bias)).sum().backward()
    assert (
        torch.equal(found, expected)
        and torch.equal(conv.weight.grad, weight.grad)
        and torch.equal(image.grad, inputs.grad)
    )

    parts = nn.ModuleDict(
        {"a": transformers.Conv1D(8, 64), "b": nn.MultiheadAttention(32, 2), "c": nn.Embedding(4, 32)}
    )
    floats = copy.deepcopy(parts)
    with models.simulate(parts, "int2"):
        assert torch.equal(parts.a.weight, rounded(floats.a.weight, 0)) and torch.equal(parts.c.weight, floats.c.weight)
        assert torch.equal(parts.b.in_proj_weight, rounded(floats.b.in_proj_weight))
    with models.simulate(parts, {"c": "int2"}, {"b": "int2"}):
        x = torch.randn(3, 32)
        assert torch.equal(parts.c.weight, rounded(floats.c.weight))
        assert torch.allclose(parts.b(x, x, value=x)[0], floats.b(*[rounded(x)] * 3)[0], atol=1e-6)


@pytest.mark.slow
def test_a_simulation_runs_under_torch_compile():
    layer, x = nn.Linear(32, 4), torch.randn(2, 32)
    with models.simulate(layer, "int4", "mxfp8"):
        assert torch.equal(torch.compile(layer, backend="eager")(x), layer(x))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"])
def test_downloaded_checkpoints_load_as_in_transformers(name):
    from huggingface_hub import snapshot_download

    folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    theirs = transformers.AutoModel.from_pretrained(folder)
    models.load(ours := blank(theirs), folder)
    assert same_state(ours, theirs)


@pytest.mark.parametrize("fmt", ["fp8_row", "int4"])
def test_a_module_that_is_itself_quantised_is_refused(tmp_path, fmt):
    tiny().save_pretrained(tmp_path / "in")
    fl.convert(tmp_path / "in", tmp_path / "out", fmt)
    model = pretrained(tmp_path / "out")
    for strict in (True, False):
        with pytest.raises(ValueError, match="module is itself quantised"):
            models.load(model, tmp_path / "out", strict=strict)


@pytest.mark.parametrize("tied", [True, False])
def test_a_simulated_model_saves_and_loads_its_float_weights(tmp_path, tied):
    floats = tiny(tie_word_embeddings=tied)
    with models.simulate(model := blank(floats), "int4"):
        model.load_state_dict(floats.state_dict())
        model.save_pretrained(tmp_path)
        assert same_state(model, floats) and not torch.equal(outputs(model), outputs(floats))
    assert same_state(pretrained(tmp_path), floats)


def test_copies_are_simulated_until_the_end_in_whatever_order_that_comes():
    model, x = nn.Sequential(nn.Linear(32, 4)), torch.randn(2, 32)
    plain, weights, inputs = model(x), models.simulate(model, "int2"), models.simulate(model, None, "int2")
    twin, zeros = copy.deepcopy(copy.deepcopy(model)), blank(model)
    with nn.utils.parametrize.cached():
        assert torch.equal(twin(x), model(x)) and not torch.equal(twin(x), plain) and not zeros(x).any()
        assert model[0].weight is model[0].weight
    weights.close()
    assert torch.equal(twin(x), model(x)) and not torch.equal(twin(x), plain)
    inputs.close()
    assert torch.equal(twin(x), plain) and type(twin[0]) is nn.Linear and not twin[0]._forward_pre_hooks


def test_tensors_that_transformers_saves_as_one(tmp_path):
    (model := tiny("nomic_bert", auto=transformers.AutoModel)).save_pretrained(tmp_path)
    assert any("Wqkv" in name for name in fl.load(tmp_path))
    assert models.load(loaded := blank(model), tmp_path) == ([], []) and same_state(loaded, model)
