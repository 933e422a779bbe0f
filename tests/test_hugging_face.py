"""The folders that `convert` writes, run by transformers, and what becomes of a folder that is already there."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from checkpoints import normal
from tiny_models import TOKENS, outputs, pretrained, save_compressed, tiny

import float_lab as fl


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def check_runs(source, out, fmt, auto=transformers.AutoModelForCausalLM, inputs=TOKENS, **options):
    """transformers computes with `out` what it does with a float checkpoint of our own rounded weights."""
    report, original = fl.convert(source, out, fmt, **options), fl.load(source)
    weights = {c.name: fl.round_to(original[c.name], c.format) if c.stats else original[c.name] for c in report}
    for name, q in fl.load(out).items():
        if getattr(q, "tensor_scale", None):  # which may be shared, and has a test of its own
            weights[name] = np.asarray(fl.quantize(original[name], q.format, tensor_scale=q.tensor_scale))
    weights = {name: x for name, x in weights.items() if not name.endswith("input_scale")}
    (plain := out.with_name("plain")).mkdir(exist_ok=True)
    fl.save(plain / "model.safetensors", {name: np.asarray(x) for name, x in weights.items()}, overwrite=True)
    config = json.loads(((source if source.is_dir() else source.parent) / "config.json").read_text())
    (plain / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    dtype = (model := pretrained(out, auto)).dtype
    ours, theirs = outputs(pretrained(plain, auto, dtype=dtype), inputs), outputs(model, inputs)
    # NVFP4's reciprocal scale moves a few weights to the next bfloat16.
    assert (theirs - ours).norm() <= (1e-2 if any(c.after == "nvfp4" for c in report) else 1e-5) * ours.norm()
    for name, array in fl.load(out).items():
        assert np.allclose(array, weights[name], rtol=3e-7, atol=0), name
    return report


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    tiny(tie_word_embeddings=True).save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


FORMATS = "int4 int4_asym int8_row int3_asym_row int2 int6_block64 int4_asym_tensor q4_0 q8_0 fp8_tensor fp8_row"
FORMATS += " fp8_block64 fp8_block32x64 fp8_block128x128 mxfp4 mxfp6_e2m3 mxfp8 mxfp4_ceil"


@pytest.mark.parametrize("fmt", ["nvfp4", *map(slow, FORMATS.split())])
def test_transformers_runs_each_scheme(tmp_path, llama, fmt):
    report = check_runs(llama, tmp_path / "out", fmt)
    assert [change.after for change in report if change.stats] == [fl.get_format(fmt).name] * 14
    assert report.kept["model.embed_tokens.weight"] == "an embedding"
    assert report.target_size == sum(path.stat().st_size for path in (tmp_path / "out").iterdir())


@pytest.mark.parametrize("options", [{}, {"max_error": 0.2}, pytest.param({"calibrate": True}, marks=pytest.mark.slow)])
def test_the_layers_that_vllm_joins_share_a_tensor_scale(tmp_path, llama, options):
    fl.convert(llama, tmp_path / "out", "nvfp4", **options)
    stored, floats = fl.load(tmp_path / "out", raw=True), fl.load(llama)
    for layers in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"], ["mlp.down"]):
        names = [f"model.layers.1.{layer}_proj.weight" for layer in layers]
        (scale,) = {stored[f"{name}_global_scale"].item() for name in names}
        peak = max(abs(floats[name]).max() for name in names)
        assert scale == pytest.approx(6 * 448 / peak, rel=1e-6 if names[1:] else 0.2)


def test_a_bfloat16_model_gets_the_scales_that_it_runs_with(tmp_path):
    tiny(dtype=torch.bfloat16).save_pretrained(tmp_path / "in")
    assert {c.after for c in check_runs(tmp_path / "in", tmp_path / "out", "int8") if c.stats} == {"int8_bf16"}
    assert {c.after for c in fl.convert(tmp_path / "in", tmp_path / "named", "q8_0") if c.stats} == {"q8_0"}


def test_mixed_formats_in_shards(tmp_path):
    tiny(tie_word_embeddings=False).save_pretrained(tmp_path / "in")
    formats = {"*": "int4_block128", "*v_proj*": "fp8_row", "*.1.mlp.down_proj*": "int8_asym", "lm_head": "int5"}
    report = check_runs(tmp_path / "in", tmp_path / "out", formats, keep="*.0.mlp.up*", shard_size="20KB")
    assert {c.after for c in report if c.stats} == {"int4_block64", "fp8_row", "int8_asym", "int5"}
    assert len([*(tmp_path / "out").glob("*.safetensors")]) > 2 and "int4_block128" in report.notes[0]


@pytest.mark.parametrize(
    "formats",
    [
        {"*": "int4", "*.mlp.*": "e4m3fn"},
        slow({"*": "fp8_row", "lm_head": "e4m3fn", "*.1.mlp.up*": "e4m3fn"}),
        slow({"*": "int8", "*embed*": "e5m2"}),
    ],
)
def test_plain_fp8_beside_a_scheme_is_read_back(tmp_path, formats):
    tiny(tie_word_embeddings=False).save_pretrained(tmp_path / "in")
    check_runs(tmp_path / "in", tmp_path / "out", formats)
    config = json.loads((path := tmp_path / "out/config.json").read_text())
    config["quantization_config"]["ignore"] = []  # now those tensors look like codes that have lost their scales
    path.write_text(json.dumps(config))
    with pytest.raises(ValueError, match="fits no weight"):
        fl.load(tmp_path / "out")


def test_the_report_says_when_kept_tensors_will_run_in_another_type(tmp_path, llama):
    assert "float16" in fl.convert(llama, tmp_path / "some", {"*.mlp.*": "fp16"}).notes[0]
    assert (
        pretrained(tmp_path / "some").dtype == torch.float16 and not fl.convert(llama, tmp_path / "all", "fp16").notes
    )


@pytest.mark.slow
def test_an_error_bound_is_checked_on_the_folder(tmp_path, llama):
    report = check_runs(llama, tmp_path / "out", ["int4_asym", "int8", "fp8_row", "int6"], max_error=0.03)
    assert 0 < max(change.stats.rms_over_std for change in report if change.stats) <= 0.03
    assert fl.convert(llama, tmp_path / "any", max_error=0.1).target_size < report.target_size
    outputs(pretrained(tmp_path / "any"))


def test_plain_floats_set_the_type_that_is_loaded(tmp_path, llama):
    fl.convert(llama, tmp_path / "Llama-3.2-1B.bf16", "bf16")
    model = pretrained(tmp_path / "Llama-3.2-1B.bf16")
    assert model.dtype == torch.bfloat16 and torch.equal(outputs(model), outputs(pretrained(llama, dtype=model.dtype)))


@pytest.mark.slow
@pytest.mark.parametrize("fmt, keep", [("fp32", None), ("int8", None), ("int8", "*mlp*")])
def test_a_quantised_model_is_converted_again(tmp_path, fmt, keep):
    save_compressed(tiny(), tmp_path / "in", {"FP8": ["Linear"]})
    report = check_runs(tmp_path / "in", tmp_path / "out", fmt, keep=keep)
    assert sum("a scale for activations" in loss for loss in report.losses) == 14
    assert ("quantization_config" in (tmp_path / "out/config.json").read_text()) == (fmt != "fp32")


@pytest.mark.slow
def test_a_model_returns_from_hdf5(tmp_path, llama):
    shutil.copy(llama / "config.json", tmp_path)
    fl.convert(llama, tmp_path / "model.h5", "int4")
    report = check_runs(tmp_path / "model.h5", tmp_path / "out", "same")
    assert report.notes == ["model.embed_tokens.weight is fp32, as the output cannot hold it in int4"]


EXPERTS = dict(num_key_value_heads=4, num_local_experts=4, num_experts=4, num_experts_per_tok=2)
QWEN = EXPERTS | dict(moe_intermediate_size=64, shared_expert_intermediate_size=64)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, settings, fmt, kept",
    [
        ("gpt2", {}, "int4", "a Conv1D"),
        ("gpt_neo", {"attention_types": [[["global"], 2]]}, "int4", "an embedding"),
        ("phi3", {"pad_token_id": 0}, "int4", "an embedding"),
        *((kind, {}, "int4", "in an architecture") for kind in ("mamba", "gpt_bigcode")),
        *((kind, {}, "fp8_row", "an embedding") for kind in ("mamba", "gpt_bigcode")),
        *(("mixtral", EXPERTS, fmt, "a router") for fmt in ("int4", "int8_row", "fp8_row", "fp8_tensor", "mxfp4")),
        *(("mixtral", EXPERTS, fmt, "an expert") for fmt in ("int4_asym", "nvfp4", "mxfp8", "fp8_block32")),
        ("qwen2_moe", QWEN, {"*": "int8", "*.experts.*": "int4"}, "a router"),
        ("qwen2_moe", QWEN, {"*": "int4", "*.shared_expert.*": "fp8_row"}, "a router"),
    ],
)
def test_other_language_models(tmp_path, kind, settings, fmt, kept):
    tiny(kind, torch.bfloat16 if fmt == "mxfp8" else torch.float32, **settings).save_pretrained(tmp_path / "in")
    report = check_runs(tmp_path / "in", tmp_path / "out", fmt)
    assert any(reason.startswith(kept) for reason in report.kept.values())
    assert kept in ("a Conv1D", "in an architecture") or sum(change.stats is not None for change in report) >= 8


@pytest.mark.slow
def test_layers_that_transformers_renames_or_adds(tmp_path):
    tiny("vit", auto=transformers.AutoModel, image_size=32).save_pretrained(tmp_path / "vit")
    check_runs(tmp_path / "vit", tmp_path / "a", "int4", transformers.AutoModel, torch.randn(1, 3, 32, 32))
    tiny("bert", auto=transformers.AutoModel).save_pretrained(tmp_path / "bert")
    check_runs(tmp_path / "bert", tmp_path / "b", {"*": "int4", "*query*": "int8"}, transformers.AutoModel)
    model, found = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "b", output_loading_info=True
    )
    assert set(found["missing_keys"]) == {"classifier.weight", "classifier.bias"} and outputs(model).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, auto, fmt, count",
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM, "int4_asym_block128", 210),
        ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, "nvfp4", 36),
    ],
)
def test_downloaded_models(tmp_path, name, auto, fmt, count):
    from huggingface_hub import snapshot_download

    source = Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    tokens = transformers.AutoTokenizer.from_pretrained(source)("The capital of France is", return_tensors="pt")
    report = check_runs(source, tmp_path / "out", fmt, auto, tokens.input_ids)
    assert sum(change.stats is not None for change in report) == count
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer("The capital of France is").input_ids == tokens.input_ids[0].tolist()
    assert (tmp_path / "out/1_Pooling/config.json").exists() == ("MiniLM" in name)


ARCHITECTURES = """albert bart bloom clip deberta-v2 deepseek_v3 dinov2 distilbert falcon gemma2 gemma3 gpt_bigcode
    gpt_neox gpt_oss granitemoe jamba llava mamba mistral modernbert mpnet olmo2 opt phi qwen2_vl qwen3_moe siglip swin
    t5 wavlm whisper xlm-roberta""".split()  # noqa: SIM905


@pytest.mark.slow
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_layers_that_are_packed_are_those_that_compressed_tensors_expects(kind):
    from compressed_tensors.utils.match import match_named_modules
    from transformers.core_model_loading import revert_weight_conversion

    from float_lab.checkpoints.compressing import quantization_config
    from float_lab.checkpoints.linear_layers import why_not_linear

    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config := transformers.AutoConfig.for_model(kind))
    state, settings = model.state_dict(), config.to_dict()
    saved = {name: x for name, x in revert_weight_conversion(model, dict(state)).items() if x.ndim == 2}
    packed = {name for name in saved if not why_not_linear(name, 2, settings)}
    schemes = {
        name[:-7]: fl.get_format("int4") if name in packed else None for name in saved if name.endswith(".weight")
    }
    matched = match_named_modules(model, ["Linear"], quantization_config(schemes)["ignore"])
    expected = {id(state[f"{name}.weight"]) for name, _ in matched}
    assert expected and expected == {id(saved[name]) for name in packed if ".experts." not in name}


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def fill(folder, names, text):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"from": text}))


@pytest.fixture
def source(tmp_path):
    fill(tmp_path / "in", "config.json tokenizer.json README.md LICENSE modules.json 1_Pooling/config.json", "source")
    fill(tmp_path / "in", "pytorch_model.bin pytorch_model.bin.index.json onnx/model.onnx training_args.bin", "source")
    fl.save(tmp_path / "in/model.safetensors", {f"layers.{i}.fc.weight": normal(8, 64, seed=i) for i in range(3)})
    return tmp_path / "in"


@pytest.fixture
def old(tmp_path):
    """A folder with another model, in shards, and things of the user's."""
    fill(out := tmp_path / "out", "config.json vocab.txt quantize_config.json", "old")
    fill(out, "README.md notes.txt results.json .git/HEAD runs/config.json lora.safetensors", "user")
    fl.save(out / "model.safetensors.index.json", {"a": normal(8), "b": normal(8)}, shard_size=32)
    return out


def test_only_the_configuration_and_the_tokenizer_come_along(tmp_path, source):
    (source / "tokenizer.json").rename(tmp_path / "blob")
    (source / "tokenizer.json").symlink_to("../blob")
    report = fl.convert(source, out := source / "new", "int4")
    names = (
        "1_Pooling 1_Pooling/config.json LICENSE README.md config.json model.safetensors modules.json tokenizer.json"
    )
    assert sorted(contents(out)) == names.split() and not (out / "tokenizer.json").is_symlink()
    assert report.losses == ["onnx/", "pytorch_model.bin", "pytorch_model.bin.index.json", "training_args.bin"]
    assert out.stat().st_mode == source.stat().st_mode


def test_overwriting_replaces_the_model_and_nothing_else(source, old):
    before = contents(old)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        fl.convert(source, old, "int4")
    assert contents(old) == before
    (old / "model-00002-of-00002.safetensors").chmod(0o600)
    report, after = fl.convert(source, old, "int4", overwrite=True), contents(old)
    assert all(after[name] == data for name, data in before.items() if data and b"user" in data)
    assert not any(data and b'"old"' in data for data in after.values()) and "lora.safetensors" in report.notes[0]
    assert [path.name for path in old.glob("model*")] == ["model.safetensors"] and not [*old.glob(".*partial")]
    assert (old / "model.safetensors").stat().st_mode & 0o77 == 0


def test_a_folder_without_a_model_needs_no_overwrite_and_loses_nothing(tmp_path, source):
    fill(tmp_path / "mine", "vocab.txt notes.txt", "user")
    fl.convert(source, tmp_path / "mine", "int4")
    assert (tmp_path / "mine/vocab.txt").exists() and len(fl.load(tmp_path / "mine")) == 3


def test_a_folder_converts_onto_itself(source):
    before, weight = contents(source), fl.load(source)["layers.0.fc.weight"]
    fl.convert(source, source, "int4", overwrite=True)
    assert np.array_equal(fl.load(source)["layers.0.fc.weight"], fl.round_to(weight, "int4"))
    assert {name for name, data in contents(source).items() if before[name] != data} == {
        "config.json",
        "model.safetensors",
    }


@pytest.mark.parametrize("target", ["out", "new"])
def test_an_error_in_the_last_tensor_leaves_everything_as_it_was(tmp_path, source, old, target):
    tensors = fl.load(source)
    tensors["layers.2.fc.weight"][-1, -1] = np.inf
    fl.save(source / "model.safetensors", tensors, overwrite=True)
    before = contents(tmp_path)
    with pytest.raises(fl.QuantizeError, match=r"layers\.2"):
        fl.convert(source, tmp_path / target, "int4", overwrite=True, shard_size=1)
    assert contents(tmp_path) == before


def test_a_failure_at_any_rename_puts_the_old_model_back(tmp_path, source, old, monkeypatch):
    before, rename, left = contents(old), Path.rename, [0]

    def failing(self, place):
        is_whole = (old / "config.json").exists()
        assert not is_whole or {k: v for k, v in contents(old).items() if ".partial" not in k} == before
        left[0] -= 1
        if left[0] == -1:
            raise OSError("the disk has gone")
        return rename(self, place)

    monkeypatch.setattr(Path, "rename", failing)
    for step in range(12):  # six files go, and six come
        left[0] = step
        with pytest.raises(OSError, match="disk has gone"):
            fl.convert(source, old, "int4", overwrite=True)
        assert contents(old) == before


@pytest.mark.parametrize(
    "target, fmt, message",
    [("out", "q4_1", "no layout for q4_1"), ("out", "nf4", "no layout"), ("out.pt", "int4", "suffix")],
)
def test_what_a_folder_cannot_be_is_refused(tmp_path, source, target, fmt, message):
    with pytest.raises(ValueError, match=message):
        fl.convert(source, tmp_path / target, fmt)
    assert os.listdir(tmp_path) == ["in"]


def test_one_shard_is_not_a_model(tmp_path, old):
    with pytest.raises(ValueError, match="one shard"):
        fl.convert(old / "model-00001-of-00002.safetensors", tmp_path / "new", "bf16")


@pytest.mark.slow
def test_a_large_model_streams(tmp_path):
    fill(tmp_path / "in", "config.json", "source")
    block = np.broadcast_to(normal(8192, dtype="f2"), (8192, 8192))
    fl.save(tmp_path / "in/model.safetensors", {f"layers.{i}.fc.weight": block for i in range(8)})
    code = """if True:
        import tracemalloc, float_lab as fl
        fl.convert("in", "warm", "int4_asym", only="layers.0")
        tracemalloc.start()
        fl.convert("in", "out", "int4_asym")
        print(tracemalloc.get_traced_memory()[1])"""
    env = os.environ | {"PYTHONPATH": str(Path(fl.__file__).parents[1])}
    peak = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, check=True, capture_output=True).stdout
    assert int(peak) < block.nbytes / 2
    with fl.open(tmp_path / "out") as file:
        assert np.array_equal(file["layers.7.fc.weight"][-3], fl.round_to(block[0], "int4_asym"))


@pytest.mark.parametrize("fmt", [{"*embed*": "fp16"}, "fp8_e4m3"])
def test_the_type_to_run_in_is_stated_where_the_source_has_none(tmp_path, llama, fmt):
    config = json.loads((shutil.copytree(llama, tmp_path / "in") / "config.json").read_text())
    del config["dtype"]
    (tmp_path / "in/config.json").write_text(json.dumps(config))
    fl.convert(tmp_path / "in", tmp_path / "out", fmt)
    assert pretrained(tmp_path / "out").dtype == torch.float32


@pytest.mark.parametrize("name, fmt", [("out.h5", "same"), ("out.safetensors", "same"), ("out.npz", "fp16")])
def test_a_single_file_leaves_out_the_configuration_and_the_tokenizer(tmp_path, source, name, fmt):
    assert "config.json" not in fl.convert(source, tmp_path / "int4", "int4").losses
    losses = fl.convert(tmp_path / "int4", tmp_path / name, fmt).losses
    assert {"1_Pooling/config.json", "config.json", "modules.json", "tokenizer.json"} <= {*losses}
