"""Two downloaded language models as GGUF files. llama.cpp's package has no converter from Hugging Face."""

import json
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

import float_lab as fl

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"


def download(name):
    return Path(snapshot_download(name, allow_patterns=["model.safetensors", "*config.json", "tokenizer.json"]))


def _llama_settings(config):
    return {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "vocab_size": config["vocab_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.dimension_count": config["hidden_size"] // config["num_attention_heads"],
        "rope.freq_base": float(config["rope_theta"]),
    }


def _gpt2_settings(config):
    return {
        "block_count": config["n_layer"],
        "context_length": config["n_ctx"],
        "embedding_length": config["n_embd"],
        "feed_forward_length": 4 * config["n_embd"],
        "attention.head_count": config["n_head"],
        "attention.layer_norm_epsilon": config["layer_norm_epsilon"],
    }


def write_gguf(name, path):
    """The model `name` as a GGUF file of float32."""
    folder = download(name)
    config, bpe = (json.loads((folder / each).read_text("utf-8")) for each in ("config.json", "tokenizer.json"))
    kind, vocabulary, special = config["model_type"], bpe["model"]["vocab"], {t["id"] for t in bpe["added_tokens"]}
    settings = _llama_settings(config) if kind == "llama" else _gpt2_settings(config)
    metadata = {"general.architecture": kind, "general.name": name} | {f"{kind}.{k}": v for k, v in settings.items()}
    metadata |= {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm" if kind == "llama" else "gpt-2",
        "tokenizer.ggml.tokens": sorted(vocabulary, key=vocabulary.get),
        "tokenizer.ggml.token_type": [3 if i in special else 1 for i in range(len(vocabulary))],
        "tokenizer.ggml.merges": bpe["model"]["merges"],
        "tokenizer.ggml.bos_token_id": config["bos_token_id"],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
    }
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], settings["block_count"]), {}
    for own, values in fl.load(folder).items():
        w = np.asarray(values, np.float32)
        if own.endswith(("q_proj.weight", "k_proj.weight")):
            w = w.reshape(-1, 2, settings["rope.dimension_count"] // 2, w.shape[1]).swapaxes(1, 2).reshape(w.shape)
        if not own.endswith(".attn.bias"):  # GPT-2's causal mask
            key = names.get_name(own if kind == "llama" else f"transformer.{own}", [".weight", ".bias"])
            tensors[key] = w.T if ".c_" in own else w
    fl.save(path, tensors, metadata)
    return path
