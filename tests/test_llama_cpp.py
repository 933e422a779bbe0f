"""GGUF files in and out, against llama.cpp's own programs. `make test-slow` puts them on the PATH."""

import subprocess
from pydoc_data.topics import topics

import gguf
import numpy as np
import pytest
from checkpoints import normal, same, write_gguf
from test_gguf import SCHEMES, fields_of, file_type_of, tensors_of, types_of

import float_lab as fl

pytestmark = pytest.mark.slow


def llama(program, *arguments):
    done = subprocess.run([f"llama-{program}", *map(str, arguments)], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout + done.stderr


def write_llama(path, width, values=None):
    """A random Llama of two layers, whose tokens are bytes."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256))]

    def fill(writer):
        writer.add_file_type(gguf.LlamaFileType.ALL_F32)
        writer.add_context_length(128)
        writer.add_embedding_length(width)
        writer.add_feed_forward_length(512)
        writer.add_block_count(2)
        writer.add_head_count(width // 32)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_scores([0.0] * len(tokens))
        writer.add_token_types([2, 3, 3] + [6] * 256)
        writer.add_int32("general.sampling.top_k", 40)

    layer = {f"attn_{part}": (width, width) for part in ("q", "k", "v", "output")}
    layer |= dict(attn_norm=(width,), ffn_norm=(width,), ffn_gate=(512, width), ffn_up=(512, width))
    shapes = {
        f"blk.{i}.{name}": shape for i in range(2) for name, shape in (layer | {"ffn_down": (width, 512)}).items()
    }
    shapes |= dict(token_embd=(len(tokens), width), output_norm=(width,), output=(len(tokens), width))
    tensors = {f"{name}.weight": normal(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}
    tensors = {name: x / x.shape[-1] ** 0.5 if x.ndim > 1 else 1 + x / 10 for name, x in tensors.items()}
    return write_gguf(path, {name: np.asarray(x) for name, x in (values or tensors).items()}, fill)


def decoded_by_llama(path):
    llama("quantize", "--allow-requantize", "--pure", path, floats := path.with_name("decoded.gguf"), "F32", 1)
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(floats).tensors}


def predictions(model):
    """Log-probabilities as llama-perplexity saves them. It can exit before it has printed its own figures."""
    (text := model.with_suffix(".txt")).write_text(topics["objects"][:200], "utf-8")
    saved = model.with_suffix(".logits")
    llama("perplexity", "-m", model, "-f", text, "-c", 64, "-b", 64, "-t", 1, "--save-all-logits", saved)
    context, vocabulary, chunks = np.fromfile(saved, np.int32, 3, offset=8)
    row = [("scale", "f4", (1,)), ("least", "f4", (1,)), ("codes", "u2", vocabulary + vocabulary % 2)]
    rows = np.fromfile(saved, row, offset=20 + 4 * context * chunks)
    found = rows["scale"].astype(float) * rows["codes"][:, :vocabulary] + rows["least"]
    assert len(found) > 100 and np.allclose(np.exp(found).sum(-1), 1, atol=1e-3)
    return found - np.log(np.exp(found).sum(-1, keepdims=True))


def divergences(base, *others):
    """The mean KL divergence of each model's predictions from those of `base`."""
    expected = predictions(base)
    return [(np.exp(expected) * (expected - predictions(other))).sum(-1).mean() for other in others]


MIXTURES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K_L Q4_K_M Q5_K_M Q6_K IQ4_NL IQ4_XS IQ3_S TQ1_0 BF16".split()  # noqa: SIM905


@pytest.mark.parametrize(("mixture", "width"), [*((name, 256) for name in MIXTURES), ("Q4_K_M", 96), ("Q2_K", 96)])
def test_what_llama_quantize_makes_is_read_and_comes_back_from_hdf5(tmp_path, mixture, width):
    llama("quantize", write_llama(tmp_path / "f32.gguf", width), theirs := tmp_path / "theirs.gguf", mixture, 1)
    fl.convert(theirs, tmp_path / "model.h5", "same")
    fl.convert(tmp_path / "model.h5", back := tmp_path / "back.gguf", "same")
    fl.convert(theirs, copy := tmp_path / "copy.gguf", "same")
    expected = decoded_by_llama(theirs)
    for loaded in map(fl.load, (theirs, tmp_path / "model.h5")):
        assert loaded.keys() == expected.keys() and all(same(loaded[name], expected[name]) for name in expected)
    assert copy.read_bytes() == theirs.read_bytes()
    assert tensors_of(back) == tensors_of(theirs) and fields_of(back) == fields_of(theirs)
    assert back.stat().st_size == theirs.stat().st_size > (tmp_path / "model.h5").stat().st_size - 200_000


@pytest.mark.parametrize(("fmt", "width"), [*((name, 256) for name in (*SCHEMES, "fp16", "bf16")), ("q4_k", 96)])
def test_our_files_run_with_the_outputs_of_our_own_values(tmp_path, fmt, width):
    source = write_llama(tmp_path / "f32.gguf", width)
    fl.convert(source, ours := tmp_path / "ours.gguf", fmt)
    values, theirs = fl.load(ours), decoded_by_llama(ours)
    assert all(same(values[name], theirs[name]) for name in theirs)
    # llama.cpp rounds the activations of a quantised product to 8 bits, so the two are not exactly equal.
    own, original = divergences(write_llama(tmp_path / "own.gguf", width, values), ours, source)
    assert own < 5e-4 and (fmt in ("q8_0", "q6_k", "fp16", "bf16") or own < original / 5)


@pytest.mark.parametrize("fmt", ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs", "q4_0"])
def test_each_tensor_gets_the_type_that_llama_quantize_gives_it(tmp_path, fmt):
    source = write_llama(tmp_path / "f32.gguf", 96)
    fl.convert(source, ours := tmp_path / "ours.gguf", fmt)
    llama("quantize", "--tensor-type", f".*={fmt}", source, theirs := tmp_path / "theirs.gguf", "Q8_0", 1)
    better = {"Q4_0": "IQ4_NL"} if fmt in ("q2_k", "q3_k") else {}  # our stand-in, of the same size
    assert types_of(ours) == {name: better.get(kind, kind) for name, kind in types_of(theirs).items()}
    assert ours.stat().st_size == theirs.stat().st_size
    assert file_type_of(ours).name.startswith(f"MOSTLY_{types_of(ours)['blk.0.ffn_up.weight']}")


def test_a_split_model_and_one_rounded_in_hdf5_run(tmp_path):
    source = write_llama(tmp_path / "f32.gguf", 96)
    llama("gguf-split", "--split-max-tensors", 11, source, tmp_path / "part")
    fl.convert(tmp_path / "part-00001-of-00002.gguf", tmp_path / "model.h5", "fp16")
    fl.convert(tmp_path / "model.h5", ours := tmp_path / "ours.gguf", "same")
    assert divergences(source, ours)[0] < 1e-4
