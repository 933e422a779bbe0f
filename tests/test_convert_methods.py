"""`convert` and `compare` with a search, an importance matrix, calibration and a size budget."""

import json
import struct

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from checkpoints import normal
from tiny_models import pretrained, tiny

import float_lab as fl
from float_lab import models
from float_lab.tools.cli import run

SMALL = dict(num_hidden_layers=1, max_position_embeddings=16, num_key_value_heads=2)


@pytest.mark.parametrize("fmt", ["q4_0", "nvfp4", "int3_row", "fp8_tensor", "fp8_block128x128"])
def test_a_search_streams_to_the_bits_of_quantize_and_compare_predicts_it(tmp_path, fmt):
    fl.save(source := tmp_path / "a.safetensors", data := {"w": normal(300, 200), "b": normal(200)})
    report = fl.convert(source, tmp_path / "b.h5", {"*": fmt, "b": "fp16"}, method="search")
    assert np.array_equal(fl.load(tmp_path / "b.h5")["w"], fl.quantize(data["w"], fmt, method="search"))
    searched, ruled = (fl.compare(source, fmt, method=method)[0].stats.relative_rms for method in ("search", None))
    assert searched == pytest.approx(report["w"].stats.relative_rms) and searched <= ruled


def test_a_search_can_meet_a_bound_that_the_rule_misses(tmp_path):
    fl.save(source := tmp_path / "a.npz", {f"w{i}": normal(64, 64, seed=i) for i in range(2)})
    found = [
        fl.convert(source, tmp_path / f"{method}.h5", ["nvfp4", "q8_0"], max_error=0.088, method=method)["w0"].after
        for method in ("rule", "search")
    ]
    assert found == ["q8_0", "nvfp4"]


def test_both_kinds_of_importance_matrix_weight_each_expert(tmp_path):
    sums, w = normal(3, 64) ** 4, normal(3, 8, 64)
    sums[2] = 0
    fl.save(source := tmp_path / "a.npz", {"experts": w, "other": w[0]})
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_tensor("experts.in_sum2", sums), writer.add_tensor("experts.counts", np.float32([[9], [9], [0]]))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    (tmp_path / "m.dat").write_bytes(old := struct.pack("<2i7s2i", 1, 7, b"experts", 9, sums.size) + sums.tobytes())
    for name in ("m.gguf", "m.dat"):
        fl.convert(source, tmp_path / "b.h5", "q4_0", imatrix=tmp_path / name, overwrite=True)
        found = fl.load(tmp_path / "b.h5")
        for i, importance in enumerate([*sums[:2], np.ones(64)]):
            assert np.array_equal(found["experts"][i], fl.quantize(w[i], "q4_0", importance=importance))
        assert np.array_equal(found["other"], fl.quantize(w[0], "q4_0", method="search"))
    (tmp_path / "cut.dat").write_bytes(old[:-9])
    for data, name, message in [
        ({"experts": w}, "cut.dat", "cut short"),
        ({"experts": w[:2]}, "m.dat", "another model"),
        ({"w": w}, "m.gguf", "no entry for any"),
    ]:
        with pytest.raises(ValueError, match=message):
            fl.convert(data, tmp_path / "c.h5", "q4_0", imatrix=tmp_path / name)


def saved(folder, kind="llama", dtype=torch.float32, **settings):
    (model := tiny(kind, dtype, **SMALL | settings)).save_pretrained(folder)
    return model.float()


def divergence(model, other):
    return models.measure(model, other, models.sample_tokens(model, 32, seed=5)).kl


@pytest.mark.parametrize(
    ("kind", "dtype", "fmt", "name"),
    [
        ("llama", torch.bfloat16, "nvfp4", "out"),
        ("gpt2", torch.float16, "int3", "out.h5"),
        pytest.param("gpt2", torch.float32, "e5m2", "out.safetensors", marks=pytest.mark.slow),
        pytest.param("llama", torch.float32, "int3_row", "out", marks=pytest.mark.slow),
        *(
            pytest.param(kind, torch.float32, "q4_0", "out.h5", marks=pytest.mark.slow)
            for kind in ("qwen3", "gemma2", "opt", "phi")
        ),
    ],
)
def test_a_calibrated_folder_is_closer_at_the_same_size_and_the_report_is_true(tmp_path, kind, dtype, fmt, name):
    model, out, plain = saved(tmp_path / "in", kind, dtype), tmp_path / name, tmp_path / f"plain_{name}"
    report, searched = (
        fl.convert(tmp_path / "in", out, fmt, calibrate=True),
        fl.convert(tmp_path / "in", plain, fmt, method="search"),
    )
    assert all(c.nbytes == searched[c.name].nbytes for c in report if len(c.shape) > 1) and "KL divergence" in str(
        report
    )
    found = divergence(model, pretrained(out) if name == "out" else out)
    assert found < 0.9 * divergence(model, plain) and report.fidelity.kl == pytest.approx(found, rel=0.3)


def llama_gguf(path, model):
    """The model as llama.cpp's converter writes it, with the rows of q and k in pairs."""
    names, tensors, config = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1), {}, model.config
    for name, w in model.state_dict().items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            w = w.reshape(-1, 2, config.head_dim // 2, w.shape[1]).swapaxes(1, 2).reshape(w.shape)
        tensors[names.get_name(name, [".weight"])] = w.numpy()
    settings = {"block_count": 1, "context_length": 16, "embedding_length": 64, "feed_forward_length": 192}
    settings |= {"attention.head_count": 4, "attention.head_count_kv": 2, "vocab_size": 64}
    settings |= {"attention.layer_norm_rms_epsilon": config.rms_norm_eps}
    fl.save(path, tensors, {"general.architecture": "llama"} | {f"llama.{key}": x for key, x in settings.items()})
    return path


def test_gguf_under_a_budget_beats_one_format_of_that_size(tmp_path, capsys):
    model = tiny(**SMALL)
    model.model.layers[0].mlp.down_proj.weight.data /= 8  # so that some tensors matter less
    source, found = llama_gguf(tmp_path / "in.gguf", model), []
    for name, options in [("one", "-f q5_0 --calibrate"), ("mixed", "-f q4_0,q5_0,q5_1,q8_0 --bits 5.5")]:
        out = tmp_path / f"{name}.gguf"
        assert run(["convert", str(source), str(out), "--json", *options.split()]) == 0
        report = json.loads(capsys.readouterr().out)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=out.name, dtype=torch.float32)
        found.append((divergence(model, theirs), out.stat().st_size))
        assert report["fidelity"]["kl"] == pytest.approx(found[-1][0], rel=0.3)
    assert found[1][0] < 0.9 * found[0][0] and 0.97 * found[0][1] < found[1][1] <= found[0][1]


def test_a_text_file_is_read_by_the_models_tokenizer(tmp_path):
    model, words = saved(tmp_path / "in"), {f"wörd{i}": i for i in range(64)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "wörd0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "in")
    tokens = torch.randint(64, (9, 16))
    (text := tmp_path / "my text.txt").write_text(" ".join(f"wörd{i}" for i in tokens.ravel()), "utf-8-sig")
    report = fl.convert(tmp_path / "in", tmp_path / "out.h5", "q4_0", calibrate=text)
    assert report.fidelity == pytest.approx(models.measure(model, tmp_path / "out.h5", tokens[8:]), rel=1e-3)
    for content, message in [(b"far too short", "has 3 tokens"), (b"\xff\xfe\x00", "not text in UTF-8")]:
        text.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            fl.convert(tmp_path / "in", tmp_path / "bad.h5", "q4_0", calibrate=text)


def test_a_checkpoints_own_code_is_not_run(tmp_path):
    saved(folder := tmp_path / "in")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="code of its own, which is never run"):
        fl.convert(folder, tmp_path / "out.h5", "q4_0", calibrate=True)
    assert not (tmp_path / "ran").exists() and not (tmp_path / "out.h5").exists()


@pytest.mark.slow
def test_experts_that_transformers_merges_are_reported(tmp_path):
    saved(tmp_path / "in", "mixtral", num_local_experts=2)
    report = fl.convert(tmp_path / "in", tmp_path / "out.h5", ["int3", "q4_0", "q8_0"], bits=4.6)
    assert report.notes[0].startswith("7 tensors, such as") and "had no calibration" in report.notes[0]
    assert report.fidelity is None and "KL" not in str(report)
    assert {change.after for change in report if "experts" in change.name} == {"q4_0"}


def test_what_cannot_be_calibrated_is_named(tmp_path):
    saved(llama := tmp_path / "llama")
    tiny("bert", auto=transformers.AutoModel, num_hidden_layers=1).save_pretrained(bert := tmp_path / "bert")
    fl.convert(llama, packed := tmp_path / "packed", "int4")
    for source, options, message in [
        ({"w": normal(8, 32)}, {}, "Hugging Face folder or a GGUF file"),
        (bert, {}, "models.calibrate"),
        (packed, {}, "already quantised"),
        (llama, {"keep": "*"}, "nothing to calibrate"),
        (llama, {"bits": 3}, "take 4.500 bits"),
        (llama, {"bits": -1}, "such as 4.25"),
        (llama, {"max_error": 0.1}, "leave out the error bound"),
        (llama, {"calibrate": "none.txt"}, "no text file"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            fl.convert(source, tmp_path / "out.h5", "q4_0", **{"calibrate": True} | options)
    with pytest.raises(FileNotFoundError, match="cannot write in the folder"):  # before the model is even loaded
        fl.convert(bert, tmp_path / "missing/out.h5", "q4_0", calibrate=True)
