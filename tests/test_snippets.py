"""Every snippet of the README, the guides and the format pages runs as pasted, at Python's prompt or in a shell."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from site_pages import MANUAL, ROOT, cells, shown, snippets

# tests/test_project.py and tests/test_lab.py try the ways to install.
SETUP = re.compile(r"^(pip|conda|make) .*\n", re.M)
STOP_AT_AN_ERROR = "import os, sys; sys.excepthook = lambda *e: (sys.__excepthook__(*e), os._exit(1))\n"
END = "the last snippet has run"


def typed(classes, text):
    """What is typed at the prompt for a snippet, and then Enter. Shell commands must see the files made so far."""
    if "python" in classes:
        return text + "\n"
    command = ["sh", "-ec", SETUP.sub("", text)]
    return f"assert bool(__import__('subprocess').call({command}, stdin=-3)) == {'fails' in classes}\n"


def paste(blocks, folder):
    """Paste snippets into a new interactive Python in a folder. Returns what it prints."""
    keys = STOP_AT_AN_ERROR + "".join(typed(*block) for block in blocks) + f"print({END!r})\n"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "MPLBACKEND": "agg", "PYTHONUNBUFFERED": "1"}
    done = subprocess.run([sys.executable, "-i"], input=keys, cwd=folder, env=env, capture_output=True, text=True)
    assert END in done.stdout, done.stderr[-3000:]
    return done.stdout


def test_blocks_fail_at_the_prompt_until_they_are_made_pasteable(tmp_path):
    source = "class A:\n    x = 1\n\n    y = 2\nfor i in 3, 4:\n    A.x += i\nprint(A.x * A.y)"
    with pytest.raises(AssertionError, match="IndentationError"):
        paste([(["python"], source)], tmp_path)
    assert paste([(["python"], cells.pasteable(source))], tmp_path).startswith("16\n")


@pytest.mark.posix
def test_a_failed_command_is_noticed(tmp_path):
    paste([(["sh", "fails"], "false\n")], tmp_path)
    with pytest.raises(AssertionError):
        paste([(["sh"], "false\ntrue\n")], tmp_path)


def test_no_snippet_uses_a_hidden_name(tmp_path):
    for source in MANUAL:
        code = "\n".join(text for classes, text in snippets(shown(source, tmp_path)) if "python" in classes)
        (tmp_path / f"{source.parent.name}_{source.stem}.py").write_text(code, "utf-8")
    assert "plot_bits" in (tmp_path / "formats_04_fp8.py").read_text("utf-8")
    check = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F821", tmp_path]
    done = subprocess.run(check, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_python_of_the_readme(tmp_path):
    blocks = [block for block in snippets((ROOT / "README.md").read_text("utf-8")) if "python" in block[0]]
    claims = """
assert np.allclose(y, x @ fl.load("layer.h5")["w"].dequantize().T, atol=1e-4)
assert round(np.std(fl.round_to(w, "e4m3fn") - w) / np.std(fl.round_to(w, mine) - w)) == 4
"""
    assert "nvfp4" in paste([*blocks, (["python"], claims)], tmp_path)


@pytest.mark.slow
def test_the_commands_of_the_readme(tmp_path):
    import iris_sample_data
    from test_convert_methods import SMALL, llama_gguf
    from tiny_models import tiny

    # The files that stand for the reader's own.
    shutil.copy(Path(iris_sample_data.path, "A1B_north_america.nc"), tmp_path / "climate.nc")
    tiny().save_pretrained(tmp_path / "hf_model")
    llama_gguf(tmp_path / "f16.gguf", tiny(**SMALL))
    paste([block for block in snippets((ROOT / "README.md").read_text("utf-8")) if "sh" in block[0]], tmp_path)
    assert all(any(tmp_path.glob(made)) for made in ("demo", "small.nc", "out/config.json", "q4*.gguf"))


@pytest.mark.slow
@pytest.mark.parametrize("source", MANUAL, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_page_runs_as_pasted(source, tmp_path, tmp_path_factory):
    paste(snippets(shown(source, tmp_path_factory.mktemp("pictures"))), tmp_path)
