"""Seeded damage to each kind of header: a clear error or the right data, never a crash, a hang or a huge allocation.

The work is done by a child process, which runs this file under a cap on memory and time.
"""

import random
import re
import resource
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

import gguf
import numpy as np
import pytest
from checkpoints import Q, normal, same, write_gguf, write_sharded

import float_lab as fl

NUMBERS = [0, 1, 2, 9, 255, 2**16, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]
WORDS = [b"-1", b"1e9", b"null", b"[]", b"{}", b'""', b"true", b"()", b"'O'", *(b"%d" % n for n in NUMBERS)]


def originals(folder):
    x = normal(3, 32)
    tensors = {"w": x, "f": x.T.astype(">f8"), "i": np.arange(5)}
    packed = {"b": fl.quantize(x, "bf16"), "q": fl.quantize(x, "fp4")}
    fl.save(folder / "m.safetensors", tensors | packed, {"step": np.int32(3), "tags": ["a"]})
    fl.save(folder / "stored.npz", tensors, {"step": 3})
    np.savez_compressed(folder / "deflated.npz", **tensors)
    np.save(folder / "m.npy", tensors["f"])
    blocks = {kind.name: (gguf.quantize(x, kind), kind) for kind in (Q.Q4_1, Q.Q5_0, Q.MXFP4, Q.BF16)}
    write_gguf(folder / "m.gguf", {"w": x} | blocks, lambda w: (w.add_token_list(["a"]), w.add_token_types([1, 2])))
    index = write_sharded(folder, [{"a": x}, {"b": x + 1}])
    return [index, *(folder / name for name in ("m.safetensors", "stored.npz", "deflated.npz", "m.npy", "m.gguf"))]


def mutated(data, header, rng):
    data, at = bytearray(data), rng.randrange(header)
    match rng.randrange(6):
        case 0:
            data[at] ^= 1 << rng.randrange(8)
        case 1:
            data[at] = rng.randrange(256)
        case 2:
            width = rng.choice([2, 4, 8])
            data[at : at + width] = rng.choice(NUMBERS).to_bytes(8, "little")[:width]
        case 3:
            del data[rng.randrange(len(data)) :]
        case 4:
            data[at : at + rng.randrange(9)] = rng.randbytes(rng.randrange(9))
        case 5:  # still well-formed text, so that the checks behind the syntax are reached
            token = rng.choice(list(re.finditer(rb"\d+|\"[^\"]*\"|'[^']*'|\[[^\[\]]*\]|\w+", bytes(data[:header]))))
            word = rng.choice(WORDS).ljust(len(token[0]))
            data[token.start() : token.end()] = word
            if data[4:9] == b"\0\0\0\0{":
                data[:8] = (header - 8 + len(word) - len(token[0])).to_bytes(8, "little")
    return bytes(data)


def check(path, data, expected):
    """Only zip archives have checksums. In other files damage can spell another name, type or shape of one size."""
    path.write_bytes(data)
    try:
        with fl.open(path) as file:
            loaded = {name: np.asarray(array) for name, array in file.items()}
            assert all(same(array.load(), loaded[name]) for name, array in file.items() if array.dtype.kind != "V")
    except (ValueError, FileNotFoundError) as error:
        assert type(error) in (ValueError, FileNotFoundError) and str(path.parent) in str(error), repr(error)
        return "refused"
    assert sum(x.nbytes for x in loaded.values()) <= 100_000
    if path.suffix in (".npz", ".json"):
        assert all(same(x, expected[name]) for name, x in loaded.items())
        assert path.suffix == ".json" or loaded.keys() == expected.keys()
    return "read"


def run(folder, rounds):
    warnings.simplefilter("ignore")
    for path in originals(folder):
        data, expected, rng = path.read_bytes(), fl.load(path), random.Random(path.name)
        header = {".safetensors": 8 + int.from_bytes(data[:8], "little"), ".npy": 128, ".gguf": 450}
        outcomes = Counter()
        for i in range(rounds):
            try:
                outcomes[check(path, mutated(data, header.get(path.suffix, len(data)), rng), expected)] += 1
            except BaseException as error:
                error.add_note(f"mutation {i} of {path.name}")
                raise
        assert outcomes["refused"] > rounds // 4 and outcomes["read"], (path.name, outcomes)


@pytest.mark.parametrize("rounds", [400, pytest.param(10_000, marks=pytest.mark.slow)])
def test_damaged_headers(tmp_path, rounds):
    child = subprocess.run([sys.executable, __file__, tmp_path, str(rounds)], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-3000:]


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (120 + int(sys.argv[2]) // 50,) * 2)
    run(Path(sys.argv[1]), int(sys.argv[2]))
