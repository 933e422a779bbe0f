"""Seeded mutations of what our own parsers read: a clear error or the right data, never a crash or a hang.

Each run is a child process with a cap on its memory and time. `python tests/test_hdf5_mutations.py FOLDER SEED ROUNDS`
repeats one.
"""

import json
import resource
import subprocess
import sys
from collections import Counter
from pathlib import Path

import h5py
import layout_reader
import numpy as np
import pytest
from hdf5_helpers import assert_same, normal, write

import float_lab as fl
from float_lab.hdf5.raw.nbit import nbit_pack, nbit_unpack
from float_lab.hdf5.read.reader import Hdf5Reader

ODD_VALUES = [None, True, -1, 0, 1, 2, 3, 2**63, 10**400, 1.5, "", "x" * 5000, "bf16", "mxfp4", "e99m99", "\ud800", {}]
ODD_VALUES += [[], [0], [0, 2**62, 2**62], [1] * 65, [6, 35.0], [35, 6], [210], [[6]], ["a"], ["/"], [True, 210]]


def mutated(data, rng):
    data, at = bytearray(data), rng.integers(len(data))
    kind = rng.integers(6)
    if kind == 0:
        del data[at : at + rng.integers(1, 1 + len(data))]
    elif kind == 1:
        data[at:at] = rng.bytes(rng.integers(1, 20))
    elif kind == 2:
        data[at] = rng.choice(list(b'0123456789-"[]{}:,em'))
    else:
        data[at] ^= 1 << rng.integers(8)
    return bytes(data) or b"?"


def outcome(path, name, expected):
    """Read a tensor in every way. `expected` gives its right values, should there be no error."""
    try:
        with Hdf5Reader(path) as reader:
            lazy = reader[name]
            found, whole = np.asarray(lazy.load()), lazy[...]
            lazy.extents(), list(reader)
    except ValueError as error:
        assert str(path) in str(error), error
        return "refused"
    assert_same(whole, found)
    assert_same(found, expected())
    return "read"


def mutate_label(path, rng):
    name = rng.choice(["tf32", "e4m3fn", "mxfp4", "nvfp4", "int4_asym"])
    q = fl.quantize(normal((6, 35)), name)
    with h5py.File(write(path, {"w": q}, overwrite=True), "r+") as file:
        owner = file if rng.random() < 0.15 else file["w"]
        label = json.loads(owner.attrs["float_lab"])
        if rng.random() < 0.5:
            text = mutated(owner.attrs["float_lab"], rng)
        else:
            key = rng.choice([*label, "names"])
            text = json.dumps(label | {key: ODD_VALUES[rng.integers(len(ODD_VALUES))]}).encode()
        owner.attrs["float_lab"] = np.bytes_(text)

    def expected():  # a label may turn into another valid one, whose meaning the independent reader gives
        with h5py.File(path) as file:
            if isinstance(file["w"], h5py.Dataset):
                return file["w"][...]
            now = json.loads(file["w"].attrs["float_lab"])
            with np.errstate(all="ignore"):
                return layout_reader.scaled(file["w"], now | {"format": fl.get_format(now["format"]).spec}, False)

    return outcome(path, "w", expected)


def mutate_chunk(path, rng):
    q = fl.quantize(
        normal(int(rng.integers(1, 300))) + 0.5, rng.choice(["tf32", "e4m3fn", "e2m1", "e10m5"]), saturate=True
    )
    options = {key: bool(rng.integers(2)) for key in ("gzip", "shuffle", "checksum")}
    with h5py.File(write(path, {"w": q}, overwrite=True, **options), "r+") as file:
        chunk = mutated(file["w"].id.read_direct_chunk((0,))[1], rng)
        skipped = int(rng.integers(16)) if rng.random() < 0.2 else 0
        file["w"].id.write_direct_chunk((0,), chunk, skipped)

    def expected():
        if options["checksum"] and not skipped:
            return q.dequantize()
        with h5py.File(path) as file:
            return file["w"][...]

    return outcome(path, "w", expected)


def run(folder, seed, rounds):
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    rng, path = np.random.default_rng(seed), Path(folder, "x.h5")
    return {
        mutate.__name__: Counter(mutate(path, rng) for _ in range(rounds)) for mutate in (mutate_label, mutate_chunk)
    }


@pytest.mark.parametrize(("seed", "rounds"), [(0, 200), pytest.param(1, 10_000, marks=pytest.mark.slow)])
def test_mutated_labels_and_chunks(tmp_path, seed, rounds):
    command = [sys.executable, __file__, tmp_path, str(seed), str(rounds)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120 + rounds / 10)
    assert result.returncode == 0, result.stderr
    for counts in json.loads(result.stdout).values():
        assert min(counts["read"], counts["refused"]) > rounds / 20


@pytest.mark.parametrize("width", range(1, 58))
def test_nbit_loops_against_plain_bits(width):
    rng = np.random.default_rng(width)
    for count in (0, 1, 2, 5, 6, 7, 64, 131):
        fields = rng.integers(0, 1 << width, count).astype(np.min_scalar_type((1 << width) - 1))
        bits = (fields.astype(np.int64)[:, None] >> np.arange(width)[::-1]) & 1
        expected = np.packbits(bits.astype(np.uint8))
        room = count + int(rng.integers(0, 3))
        assert nbit_pack(fields, width, room).tobytes() == expected.tobytes().ljust(room * width // 8 + 1, b"\0")
        skip = count // 3
        found = nbit_unpack(expected[skip * width // 8 :], width, count - skip, skip * width % 8)
        assert np.array_equal(found, fields[skip:])
        with pytest.raises(ValueError, match="cannot hold"):
            nbit_unpack(expected, width, count + 8)


if __name__ == "__main__":
    print(json.dumps(run(sys.argv[1], *map(int, sys.argv[2:]))))
