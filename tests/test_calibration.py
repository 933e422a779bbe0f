"""Measuring and calibrating torch models: against torch's and transformers' own numbers, and a slow plain method."""

import copy
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tiny_models import tiny
from torch import nn

import float_lab as fl
from float_lab import models
from float_lab.models import calibrate, measure, sample_tokens
from float_lab.models.drift import LayerSums, Seen
from float_lab.models.residuals import trace
from float_lab.models.sensitivity import sensitivities

TOKENS = torch.randint(3, 64, (40, 32), generator=torch.Generator().manual_seed(0))
SEEN, UNSEEN = TOKENS[:32].split(16), TOKENS[32:]


def uncalibrated(model, weights, method="search"):
    return {
        name: fl.quantize(model.state_dict()[name], q.format, axis=q.layout.axis, method=method)
        for name, q in weights.items()
    }


def loaded(model, weights):
    models.load(changed := copy.deepcopy(model), weights, strict=False)
    return changed


def agreement(a, b):
    assert a.keys() == b.keys()
    return min((a[name].codes == b[name].codes).mean() for name in a)


def padded(tokens, filler):
    mask = torch.arange(32) < torch.arange(len(tokens))[:, None] % 16 + 12
    return {"input_ids": torch.where(mask, tokens, filler), "attention_mask": mask.long()}


@torch.no_grad()
def test_measures_are_those_of_torch_and_transformers():
    model, batch = tiny(), padded(UNSEEN, 0)
    weights = {name: fl.quantize(w, "int3") for name, w in model.state_dict().items() if "proj" in name}
    found, real = measure(model, weights, [batch, batch]), batch["attention_mask"] == 1
    p, q = (m(**batch, labels=torch.where(real, UNSEEN, -100)) for m in (model, loaded(model, weights)))
    kl = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=o.logits[real]) for o in (p, q)))
    top1 = (p.logits.argmax(-1) == q.logits.argmax(-1))[real].float().mean()
    assert found == pytest.approx([*map(float, (kl.mean(), top1, q.loss.exp(), p.loss.exp(), 2 * real.sum()))], 1e-4)


def test_only_causal_models_have_a_perplexity_and_bad_input_is_named():
    masked = tiny("bert", auto=transformers.AutoModelForMaskedLM)
    assert measure(masked, masked, UNSEEN) == (0, 1, None, None, 256)
    with pytest.raises(ValueError, match="no logits"):
        measure(masked.bert, masked.bert, UNSEEN)
    with pytest.raises(ValueError, match=r"no place .* 'w'"):
        measure(masked, {"w": np.ones(3)}, UNSEEN)
    with pytest.raises(ValueError, match="no examples"):
        measure(masked, masked, [])
    with pytest.raises(TypeError, match="not text"):
        measure(masked, masked, ["some text"])
    segmenter, images, ruin = nn.Conv2d(3, 5, 1), torch.randn(8, 3, 6, 6), {"bias": np.float32([50, 0, 0, 0, 0])}
    with pytest.raises(ValueError, match="which axis"):
        measure(segmenter, ruin, images)
    assert measure(segmenter, ruin, images, axis=1).kl > 20


def test_samples_follow_the_model_whatever_its_settings():
    model = tiny("gpt2", bos_token_id=1, eos_token_id=2, max_position_embeddings=8).train()
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0)
    state, tokens = torch.get_rng_state(), torch.cat(sample_tokens(model, 256, 100))
    assert tokens.shape == (256, 8) and (tokens[::2, 0] == 1).all() and len(tokens[1::2, 0].unique()) > 20
    assert torch.equal(state, torch.get_rng_state()) and model.training and model.generation_config.top_k == 1
    assert (tokens[:, 2:][tokens[:, 1:-1] == 2] != 2).any()  # the text goes on after an end
    predicted = torch.distributions.Categorical(logits=model.eval()(tokens).logits[:, :-1])
    assert abs((predicted.log_prob(tokens[:, 1:]) + predicted.entropy()).mean()) < 0.06
    assert not torch.equal(sample_tokens(model, 4)[0], sample_tokens(model, 4, seed=1)[0])
    with pytest.raises(TypeError, match="not a causal"):
        sample_tokens(nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("llama", {"o_proj": "input_layernorm", "down_proj": "post_attention_layernorm"}),
        ("gpt2", {"attn.c_proj": "ln_1", "mlp.c_proj": "ln_2"}),
        ("bert", {"attention.output.dense": "self.value", "0.output.dense": "intermediate.dense"}),
        ("gemma2", {}),  # a norm stands between each layer and the stream
    ],
)
def test_the_layers_that_add_to_the_stream_are_found(kind, expected):
    model = tiny(kind, auto=transformers.AutoModel, num_hidden_layers=1, num_key_value_heads=4)
    names = {module: name for name, module in model.named_modules()}
    _, sources = trace(model, UNSEEN, [m for m in names if type(m).__name__ in ("Linear", "Conv1D")])
    for (layer, source), ends in zip(sources.items(), expected.items(), strict=True):
        assert names[layer].endswith(ends[0]) and names[source].endswith(ends[1])


def test_sensitivity_predicts_the_divergence_that_noise_in_a_layer_causes():
    model = tiny()
    for layer in (model.model.layers[0].self_attn.v_proj, model.model.layers[1].mlp.down_proj):
        found, noisy = sensitivities(model, [layer], [*TOKENS.split(2)])[layer], copy.deepcopy(model)
        twin = dict(zip(model.modules(), noisy.modules(), strict=True))[layer]
        twin.register_forward_hook(lambda _, args, out: out + 0.003 * torch.randn_like(out))
        predicted = 0.003**2 / 2 * torch.cat([*found.examples.values()]).square().mean()
        assert measure(model, noisy, TOKENS).kl == pytest.approx(predicted.item(), rel=0.25)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_model_without_a_gradient_is_calibrated_too():
    class Overwriting(nn.Linear):
        def __call__(self, x):
            return super().__call__(x).sigmoid().mul_(2)

    with pytest.warns(UserWarning, match="all examples count the same"):
        assert calibrate(Overwriting(32, 4), "q4_0", torch.randn(64, 32))["weight"].shape == (4, 32)
    with torch.inference_mode():
        assert len(calibrate(tiny(num_hidden_layers=1), "q4_0", UNSEEN)) == 8


@torch.no_grad()
def test_it_equals_running_both_models_from_the_start_for_each_layer():
    model, batch = tiny(), TOKENS[:32]
    found, changed = calibrate(model, "q4_0", batch, keep="lm_head"), copy.deepcopy(model)

    def input_of(module, path):
        seen = []
        with module.get_submodule(path).register_forward_pre_hook(lambda _, args: seen.append(args[0].flatten(0, 1))):
            module(batch)
        return seen[0]

    assert len(found) == 14
    for name, q in found.items():
        path = name.removesuffix(".weight")
        norm = {"o_proj": "input_layernorm", "down_proj": "post_attention_layernorm"}.get(path.split(".")[-1])
        sums = LayerSums(model.get_parameter(name))
        (own,) = sensitivities(model, [model.get_submodule(path)], [batch]).values()
        seen = (Seen(input_of(m, path), norm and input_of(m, path[:15] + norm)) for m in (model, changed))
        sums.add(*seen, own.weights((0, 0), batch >= 0))
        assert np.array_equal(q.codes, fl.quantize(sums.aim(), "q4_0", gram=sums.gram).codes), name
        changed.get_parameter(name).copy_(torch.tensor(q.dequantize()))


@pytest.mark.parametrize(
    ("kind", "fmt", "dtype", "suffix"),
    [
        ("llama", "nvfp4", torch.bfloat16, "h5"),
        ("gpt2", "q4_0", torch.float32, "h5"),
        ("gpt2", "e5m2", torch.float16, "safetensors"),
    ],
)
def test_it_beats_the_search_and_survives_a_file(kind, fmt, dtype, suffix, tmp_path):
    model, steps = tiny(kind, dtype).train(), []
    before = copy.deepcopy(model.state_dict())
    weights = calibrate(model, fmt, iter(SEEN), progress=lambda *step: steps.append(step))
    assert model.training and all(torch.equal(before[name], w) for name, w in model.state_dict().items())
    assert steps == [(name, i + 1, len(weights)) for i, name in enumerate(weights)]
    found = measure(model, weights, UNSEEN)
    assert (
        found.kl < 0.75 * measure(model, uncalibrated(model, weights, None if fmt == "e5m2" else "search"), UNSEEN).kl
    )
    fl.save(path := tmp_path / f"model.{suffix}", model.state_dict() | weights)
    models.load(fresh := tiny(kind, dtype), path)
    assert measure(model, fresh, UNSEEN) == found


def test_padding_plays_no_part():
    model = tiny("bert", auto=transformers.AutoModel, num_hidden_layers=1)
    assert agreement(*(calibrate(model, "q4_0", padded(TOKENS, filler)) for filler in (0, 9))) == 1


def test_tied_weights_are_spared_unless_named_and_then_share_their_codes():
    model = tiny(tie_word_embeddings=True, num_hidden_layers=1)
    assert all("proj" in name for name in calibrate(model, "q4_0", UNSEEN))
    weights = calibrate(model, {"*.mlp.*": "q4_0", "lm_head": "q8_0"}, UNSEEN)
    assert len(weights) == 5 and weights["lm_head.weight"] is weights["model.embed_tokens.weight"]
    with pytest.raises(ValueError, match="one tensor"):
        calibrate(model, {"*embed*": "q4_0", "lm_head": "q8_0"}, UNSEEN)


class Experts(nn.Module):
    """A convolution, a layer that is called twice, experts that are chosen by the data, and an unused layer."""

    def __init__(self):
        super().__init__()
        self.conv, self.twice, self.unused = nn.Conv1d(4, 4, 3, padding=1), nn.Linear(32, 32), nn.Linear(32, 2)
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))

    def forward(self, x, gain):
        x = self.twice(self.twice(input=self.conv(x).flatten(1)).relu()) * gain
        chosen, out = x[:, :3].argmax(1), torch.zeros_like(x)
        for i in chosen.unique():
            out[chosen == i] = self.experts[i](x[chosen == i])
        return out


def test_any_module_will_do():
    torch.manual_seed(0)
    model, x = Experts(), (torch.randn(1500, 6) @ torch.randn(6, 32)).reshape(-1, 4, 8)
    with pytest.warns(UserWarning, match=r"never called 1 .* 'unused\.weight'"):
        weights = calibrate(model, "int4", [(part, 3) for part in x[:1000].split([1, 333, 666])])
    assert len(weights) == 6
    first = model.conv(x[:1000]).flatten(1)
    for inputs in (first, model.twice(first).relu()):
        ours, plain = weights["twice.weight"], fl.quantize(model.twice.weight, "int4", method="search")
        errors = [(inputs @ (torch.tensor(q.dequantize()) - model.twice.weight).T).norm() for q in (ours, plain)]
        assert errors[0] < 0.85 * errors[1]
    found, searched = (  # the median, since the few examples that change experts would decide a mean
        (loaded(model, each)(x[1000:], 3) - model(x[1000:], 3)).norm(dim=1).median()
        for each in (weights, uncalibrated(model, weights))
    )
    assert found < 0.8 * searched


def test_a_failure_or_an_interrupt_leaves_nothing_behind():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)), torch.randn(8, 32)
    tensors = [*model.parameters()]

    def interrupt(*_):
        raise KeyboardInterrupt

    for error, message, batches, options in [
        (RuntimeError, r"8x5 and 32x32", [x, x[:, :5]], {}),
        (ValueError, r"'0\.weight': its inputs have a NaN", [x, x * torch.nan], {}),
        (KeyboardInterrupt, None, [x, x], {"progress": interrupt}),
        (ValueError, "1 to 256 batches", [], {}),
        (ValueError, "1 to 256 batches", [x] * 257, {}),
        (ValueError, "none is chosen", [x], {"keep": "*"}),
    ]:
        with pytest.raises(error, match=message):
            calibrate(model, "q4_0", batches, **options)
        assert all(a is b for a, b in zip(tensors, model.parameters(), strict=True)) and model.training
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
        assert not any("Pass" in type(thread).__name__ for thread in threading.enumerate())
    with models.simulate(model, "q4_0"), pytest.raises(ValueError, match="simulated"):
        calibrate(model, "q4_0", x)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["opt", "gptj", "gpt_neox", "bloom", "falcon", "phi", "qwen3", "gemma2", "mixtral"])
def test_other_architectures_calibrate_on_their_own_text(kind):
    own = {"opt": {"ffn_dim": 128}, "gptj": {"rotary_dim": 8}}.get(kind, {})
    model = tiny(kind, num_key_value_heads=4, pad_token_id=0, **own)
    *seen, unseen = sample_tokens(model, 96, 32, batch_size=16)
    weights = calibrate(model, "q4_0", seen)
    assert measure(model, weights, unseen).kl < 0.9 * measure(model, uncalibrated(model, weights), unseen).kl


@pytest.mark.slow
def test_a_vision_model_and_torchs_own_encoder():
    vit = tiny("vit", auto=transformers.AutoModelForImageClassification, image_size=16, patch_size=4, num_labels=10)
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    for model, x in [(vit, torch.randn(300, 3, 16, 16)), (layer, torch.randn(300, 8, 16) @ torch.randn(16, 64) / 4)]:
        weights = calibrate(model, "q4_0", x[:200].split(50), keep="self_attn.out_proj" if model is layer else None)
        assert measure(model, weights, x[200:]).kl < 0.9 * measure(model, uncalibrated(model, weights), x[200:]).kl


@pytest.mark.slow
def test_a_real_model_on_text_that_it_never_saw():
    name = "distilbert/distilgpt2"
    model, tokenizer = (
        auto.from_pretrained(name) for auto in (transformers.GPT2LMHeadModel, transformers.AutoTokenizer)
    )
    weights = calibrate(model, "q4_0", sample_tokens(model, 32, 128))
    text = tokenizer(Path(copy.__file__).read_text()[:8000], return_tensors="pt").input_ids[0, :1024].reshape(4, -1)
    found, ruled = (measure(model, each, text) for each in (weights, uncalibrated(model, weights, "rule")))
    print(found, ruled, sep="\n")
    assert found.kl < 0.6 * ruled.kl
