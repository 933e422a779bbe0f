"""The `float-lab` command."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from checkpoints import normal, same

import float_lab as fl
from float_lab.tools.cli import run

COMMAND = [sys.executable, "-m", "float_lab"]


@pytest.fixture
def lab(tmp_path, monkeypatch, capsys):
    """Runs a command beside `m.safetensors`, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    tensors = {"w": normal(64, 64), "rough": normal(8, 64) ** 5, "b": normal(64), "ids": np.arange(3)}
    fl.save("m.safetensors", tensors, {"format": "pt"})

    def call(line, status=0):
        assert run(line.split()) == status
        printed = capsys.readouterr()
        assert not (printed.out if status else printed.err)
        return printed.err if status else printed.out

    return call


def test_help_loads_nothing_heavy():
    child = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True)
    assert child.returncode == 0
    assert all(
        name in child.stdout for name in ["demo", "formats", "show", "compare", "convert", "info", "samples", "devices"]
    )
    assert not {line.split("|")[-1].strip() for line in child.stderr.splitlines()} & {"numpy", "h5py", "wgpu"}


def test_formats_and_show(lab):
    assert {f.name for f in fl.list_formats()} <= set(lab("formats").split())
    assert "448" in lab("show E4M3") and "4.25" in lab("show mxfp4")
    assert (
        "0x3DCD" in lab("show 0.1") and "0xBDCD" in lab("show -0.1 bf16") and "0xFF80" in lab("show -inf --format bf16")
    )
    assert "0x3DCC" in lab("show 1/10 bf16 --rounding down") and "0x3FC0" in lab("show 0x1.8p0 bf16")
    assert "0x4381" in lab("show 257.000000000000000000001 bf16") and "0x4380" in lab("show 257 bf16")
    assert "none" in lab("show nan fp4")


def test_convert_and_info(lab):
    text = lab("convert m.safetensors o.h5 --format MXFP4 --keep rough -v")
    assert all(part in text for part in ("4.25 bits", "relative RMS", "flushed", "vector: b", "as asked: rough"))
    listing = json.loads(lab("info o.h5 --json"))
    assert listing["attrs"] == {"format": "pt"}
    assert listing["tensors"][0] == {"name": "w", "shape": [64, 64], "type": "mxfp4", "nbytes": 2176}
    assert "64 × 64  mxfp4" in lab("info o.h5")
    assert "--force" in lab("convert m.safetensors o.h5 -f bf16", 1)
    report = json.loads(lab("convert m.safetensors o.h5 --max-error 1% -f bf16,q8_0 --force --gzip 1 --json"))
    assert [tensor["after"] for tensor in report["tensors"]][::2] == ["q8_0", "bf16"]
    with h5py.File("o.h5") as file:
        assert file["b"].compression == "gzip"
    lab("convert o.h5 back.safetensors.index.json -f fp32 --shard-size 16KiB")
    assert same(fl.load("back-00001-of-00002.safetensors")["w"], fl.round_to(normal(64, 64), "q8_0"))


def test_compare(lab):
    (row,) = json.loads(lab("compare m.safetensors -f bf16 --only w --json"))
    assert row["relative_rms"] == fl.compare(normal(64, 64), "bf16")[0].stats.relative_rms
    text = lab("compare m.safetensors -f mxfp4,q8_0 --worst 3 --plot p.PNG")
    assert text.count("rough") == 2 and "ids" not in text and os.path.getsize("p.PNG") > 1000
    assert "--force" in lab("compare m.safetensors --plot p.PNG", 1)


@pytest.mark.posix
def test_samples_and_devices(lab):
    lab("samples s.h5")
    assert "probes/tf32/ramp" in lab("info s.h5") and "--force" in lab("samples s.h5", 1)
    assert "in use" in lab("devices")


def test_names_cannot_drive_the_terminal(lab):
    fl.save("odd.npz", {"\x1b]0;x\x07[red]": normal(4, 4), "a\nb": [1]}, {"\x1b[2J": "\x9b2J"})
    for text in (lab("info odd.npz"), lab("convert odd.npz o.npz -f fp16 -v"), lab("compare odd.npz --only zz", 1)):
        assert text.replace("\n", "").isprintable() and "a\nb" not in text
    assert r"\x1b]0;x\x07[red]" in lab("info odd.npz")


@pytest.mark.parametrize(
    "line, status, message",
    [
        ("covnert", 2, "convert"),
        ("convert m.safetensors", 2, "OUT"),
        ("convert m.safetensors o.h5 --fromat bf16", 2, "--format"),
        ("convert m.safetensors o.h5 -f bf16 --seed x", 2, "--seed"),
        ("convert m.safetensors o.h5", 1, "--format"),
        ("convert m.safetensors o.h5 -f fp8", 1, "e4m3fn or e5m2"),
        ("convert m.safetensors o.h5 --max-error small", 1, "0.01 or 1%"),
        ("convert m.safetensors o.txt -f bf16", 1, ".h5"),
        ("convert m.safetensors nowhere/o.h5 -f bf16", 1, "nowhere"),
        ("convert m.safetensors o.h5 -f e2m1", 1, "--saturate"),
        ("info missing.h5", 1, "missing.h5: No such file"),
        ("compare m.safetensors --only ids", 1, "no floating-point"),
        ("compare m.safetensors --plot p.xyz", 1, "xyz"),
        ("show 0,1", 1, "not a number"),
        ("show 1 mxfp4", 1, "unscaled"),
        ("show bf61", 1, "bf16"),
    ],
)
def test_bad_arguments_give_one_line(lab, line, status, message):
    text = lab(line, status)
    assert text.startswith("float-lab: error: ") and text.count("\n") == 1 and message in text
    assert os.listdir() == ["m.safetensors"]


def is_writing(pid, folder):
    "Whether a process has put data in a file of `folder` that has no name yet."
    with contextlib.suppress(OSError):
        links = Path(f"/proc/{pid}/fd").iterdir()
        return any(os.readlink(link).startswith(f"{folder}/#") and link.stat().st_size for link in links)


@pytest.mark.posix
@pytest.mark.parametrize(
    ("number", "name"),
    [(signal.SIGINT, "o.safetensors"), (signal.SIGTERM, "o.safetensors"), (9, "o.h5")],  # 9 is SIGKILL
)
def test_a_kill_in_mid_write_leaves_the_old_file_and_no_other(tmp_path, number, name):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f4", (1 << 29,))[0] = 1  # sparse on disk
    (out := tmp_path / name).write_bytes(b"old")
    arguments = ["convert", tmp_path / "x.npy", out, "-f", "e5m2", "--force"]
    allow_interrupt = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, preexec_fn=allow_interrupt) as child:
        while child.poll() is None and not is_writing(child.pid, tmp_path):
            time.sleep(0.01)
        child.send_signal(number)
        assert b"Traceback" not in child.stderr.read()
    assert child.returncode != 0 and out.read_bytes() == b"old"
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.posix
def test_a_terminal_gets_a_progress_bar(lab):
    screen, terminal = os.openpty()
    arguments = ["convert", "m.safetensors", "o.h5", "-f", "bf16"]
    environment = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "ascii", "PYTHONPATH": os.pathsep.join(sys.path)}
    report = subprocess.check_output([*COMMAND, *arguments], stderr=terminal, env=environment)
    assert b"writing" in os.read(screen, 1 << 16) and b"to bf16" in report and b"\x1b" not in report
    assert b"m.safetensors -> o.h5" in report  # with no arrow in its encoding
    os.close(screen)
    os.close(terminal)
