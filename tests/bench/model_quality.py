"""KL divergence from the float model at equal bytes: calibration beside llama-quantize with an importance matrix.

llama-perplexity is the judge, on 8 stretches of 512 tokens of each text. Both tools calibrate on text that the model
wrote itself, and leave the embedding as it is. It takes about an hour on two cores, so `make bench` leaves it out.
Give it WikiText-2's validation split as `--prose FILE`.
"""

import argparse
import inspect
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers
from harness import Group, parser, run
from real_models import GPT2, SMOL, download, write_gguf

import float_lab as fl
from float_lab import models

parser.add_argument("--prose", type=Path, required=True)
LICENCES = [Path("/usr/share/common-licenses", name) for name in ("MPL-2.0", "GFDL-1.3")]
TEXTS = {
    "prose": parser.parse_args().prose.read_text("utf-8")[200_000:250_000],
    "code": inspect.getsource(argparse)[8_000:58_000],
    "legal": "".join(path.read_text("utf-8") for path in LICENCES),
}
temporary = tempfile.TemporaryDirectory()
folder = Path(temporary.name)


def llama(program, *arguments, wanted=""):
    for _ in range(3):  # it can exit before it has printed its last lines
        done = subprocess.run([f"llama-{program}", *map(str, arguments)], capture_output=True, check=True)
        if found := re.search(wanted, (done.stdout + done.stderr).decode(errors="replace")):
            return found
    raise RuntimeError(f"llama-{program} did not print {wanted}")


@cache
def prepared(name):
    """The float model's GGUF file. Its predictions and its importance matrix lie beside it."""
    source = write_gguf(name, folder / f"{name.split('/')[1]}.gguf")
    for label, text in TEXTS.items():
        (path := folder / "text.txt").write_text(text, "utf-8")
        saved = "--kl-divergence-base", source.with_suffix(f".{label}")
        llama("perplexity", "-m", source, "-f", path, "-c", 512, "--chunks", 8, *saved)
    model = transformers.AutoModelForCausalLM.from_pretrained(download(name), dtype=torch.float32)
    own = transformers.AutoTokenizer.from_pretrained(download(name)).decode(torch.cat(models.sample_tokens(model)))
    path.write_text("".join(own), "utf-8")
    llama("imatrix", "-m", source, "-f", path, "--no-ppl", "--parse-special", "-o", source.with_suffix(".imatrix.gguf"))
    return source


def judge(group, source, path, tool, case):
    found = {}
    for label in TEXTS:
        saved = "--kl-divergence-base", source.with_suffix(f".{label}")
        found[label] = float(llama("perplexity", "-m", path, *saved, "--kl-divergence", wanted=r"Mean +KLD: +(\S+)")[1])
    with fl.open(path) as file:
        packed = [array for array in file.values() if array.format]
        bits = 8 * sum(array.nbytes for array in packed) / sum(array.size for array in packed)
    print(group.title, tool, case, bits, path.stat().st_size, found, flush=True)
    group.add_facts(case, tool=tool, bits=bits, size=path.stat().st_size, kl=found)


def in_llama_cpp(name, formats, budgets):
    source, out, group = prepared(name), folder / "out.gguf", Group("calibration", f"{name} in llama.cpp")
    imatrix, how = source.with_suffix(".imatrix.gguf"), {"keep": "token_embd", "overwrite": True}
    for fmt in formats:
        llama("quantize", "--pure", "--imatrix", imatrix, "--token-embedding-type", "f32", source, out, fmt.upper())
        judge(group, source, out, "llama-quantize --imatrix", fmt)
        fl.convert(source, out, fmt, calibrate=True, **how)
        judge(group, source, out, "float_lab --calibrate", fmt)
        if fmt in budgets:
            fl.convert(source, out, bits=budgets[fmt], **how)
            judge(group, source, out, "float_lab --bits", f"{budgets[fmt]} bits")


def smollm2():
    in_llama_cpp(SMOL, ["q4_0", "iq4_nl", "q5_0"], {"q5_0": 5.5})


def gpt2():
    in_llama_cpp(GPT2, ["q4_k", "iq4_xs", "q3_k"], {"iq4_xs": 4.25})


def nvfp4():
    """transformers runs NVFP4 in bf16, and is judged against the float32 model over all 512 tokens."""
    source, group = download(SMOL), Group("calibration", f"{SMOL} in transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    texts = {k: torch.tensor(tokenizer(text).input_ids[:4096]).view(8, 1, 512) for k, text in TEXTS.items()}
    for tool, how in [("", {}), (" --calibrate", {"calibrate": True})]:
        fl.convert(source, folder / "nvfp4", "nvfp4", overwrite=True, **how)
        other = transformers.AutoModelForCausalLM.from_pretrained(folder / "nvfp4")
        found = {label: models.measure(model, other, [*tokens]).kl for label, tokens in texts.items()}
        print(group.title, tool, found, flush=True)
        group.add_facts("nvfp4", tool=f"float_lab{tool}", bits=4.5, kl=found)


run(smollm2, gpt2, nvfp4)
