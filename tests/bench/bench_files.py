"""Checkpoints through the API and the command line, beside the usual ways. Files are in the page cache.

A peer's conversion is the script that users write: load, cast, save. It measures no error.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from harness import Group, cores, race, run, seconds

import float_lab as fl

sys.path.append(str(Path(__file__).parents[1]))
from checkpoints import write_gguf

COMMAND = [sys.executable, "-m", "float_lab"]
TORCH_SCRIPT = """import sys, safetensors.torch as st
st.save_file({name: x.bfloat16() for name, x in st.load_file(sys.argv[1]).items()}, sys.argv[2])
"""
SMALL, LARGE, TINY = "a 1 MB checkpoint", "a 270 MB checkpoint", "1,000 tensors of 256 values"
SHAPES = {SMALL: (4, 256, 256), LARGE: (64, 1024, 1024), TINY: (1000, 8, 32)}
temporary = tempfile.TemporaryDirectory()
folder = Path(temporary.name)
source, out = folder / "source.safetensors", folder / "out.safetensors"


def weights(*shape):
    return 0.02 * np.random.default_rng(0).standard_normal(shape, np.float32)


def checkpoint(case):
    tensors = {f"layer{i}.weight": w for i, w in enumerate(weights(*SHAPES[case]))}
    safetensors.numpy.save_file(tensors, source)
    return tensors


def clear(name=None):
    """Writers make a new file: replacing one costs us an fsync, which no peer makes."""
    for path in folder.glob("out.*"):
        path.unlink()


def command(*words):
    return partial(subprocess.run, words, check=True, capture_output=True)


def by_torch():
    tensors = safetensors.torch.load_file(source)
    safetensors.torch.save_file({name: x.to(torch.bfloat16) for name, x in tensors.items()}, out)


def api():
    group = Group("files", "safetensors files from Python")
    for case in LARGE, SMALL, TINY:
        tensors = checkpoint(case)
        times = race({"torch": by_torch, "float_lab": partial(fl.convert, source, out, "bf16")}, clear)
        assert np.array_equal(fl.load(out)["layer3.weight"], fl.round_to(tensors["layer3.weight"], "bf16"))
        group.add(f"convert {case} to bf16", times)
        if case != SMALL:
            calls = {"float_lab": partial(fl.save, out, tensors)}
            calls["safetensors"] = partial(safetensors.numpy.save_file, tensors, out)
            group.add(f"save {case}", race(calls, clear))
            calls = {"float_lab": partial(fl.load, source), "safetensors": partial(safetensors.numpy.load_file, source)}
            group.add(f"load {case}", race(calls))


def commands():
    group = Group("files", "Whole commands")
    for case in LARGE, SMALL:
        checkpoint(case)
        calls = {"float_lab": command(*COMMAND, "convert", source, out, "-f", "bf16")}
        calls["torch script"] = command(sys.executable, "-c", TORCH_SCRIPT, source, out)
        group.add(f"convert {case} to bf16", race(calls, clear))

    def describe(writer):
        for key, value in dict(block_count=8, context_length=64, embedding_length=2048).items():
            writer.add_uint32(f"llama.{key}", value)
        writer.add_head_count(16)
        writer.add_feed_forward_length(2048)
        writer.add_layer_norm_rms_eps(1e-5)

    tensors = {f"blk.{i}.ffn_up.weight": np.float16(w) for i, w in enumerate(weights(8, 2048, 2048))}
    model, target = write_gguf(folder / "f16.gguf", tensors, describe), folder / "out.gguf"
    for name in "q4_0", "q4_k":
        calls = {"llama-quantize": command("llama-quantize", "--pure", model, target, name, str(cores()))}
        calls["float_lab"] = command(*COMMAND, "convert", model, target, "-f", name)
        times = race(calls, clear)
        assert fl.load(target)["blk.7.ffn_up.weight"].format == fl.get_format(name)
        group.add(f"a GGUF model of 34 million weights to {name}", times)


def every_job():
    """What has no peer, as a call in a running program and as a command."""
    group, packed, target = Group("files", "Each job, as a call and as a command"), folder / "q.h5", folder / "out.h5"
    for case in SMALL, LARGE:
        checkpoint(case)
        fl.convert(source, packed, "nvfp4", overwrite=True)
        convert = partial(fl.convert, source, target)
        for job, (call, *words) in {
            "compare": (partial(fl.compare, source), "compare", source),
            "convert to nvfp4": (partial(convert, "nvfp4"), "convert", source, target, "-f", "nvfp4"),
            "convert within 1%": (partial(convert, max_error=0.01), "convert", source, target, "--max-error", "1%"),
            "diff": (partial(fl.diff, source, packed), "diff", source, packed),
        }.items():
            # diff exits with 1 where the files differ.
            whole = partial(command(*COMMAND, *words), check=job != "diff")
            group.add(f"{job}, {case}", race({"float_lab": call, "float_lab, command": whole}, clear, 0, 2))
    group.add("--help", {"float_lab, command": seconds(command(*COMMAND, "--help"))})


if __name__ == "__main__":
    with temporary:
        run(api, commands, every_job)
