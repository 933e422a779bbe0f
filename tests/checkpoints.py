"""Files as other programs write them, for the tests of readers and of `convert`."""

import json

import gguf
import numpy as np

Q = gguf.GGMLQuantizationType


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def write_gguf(path, tensors, fill=None, **options):
    """`tensors` maps names to arrays, or to pairs of blocks and their type. `fill` adds metadata to the writer."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    if fill:
        fill(writer)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_raw_safetensors(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def write_sharded(folder, shards, stem="model"):
    """A checkpoint as transformers saves it."""
    from safetensors.numpy import save_file

    places = {}
    for i, shard in enumerate(shards, 1):
        name = f"{stem}-{i:05d}-of-{len(shards):05d}.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
        places |= dict.fromkeys(shard, name)
    index = folder / f"{stem}.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": places}))
    return index


def same(a, b):
    """Whether two arrays have the same shape and values, NaN included."""
    a, b = np.asarray(a), np.asarray(b)
    return np.array_equal(a, b, equal_nan=a.dtype.kind in "fc")
