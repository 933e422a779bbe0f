"""The pages that go to Quarto. `make docs-check` renders them and checks their links."""

import importlib
import json
from pathlib import Path

import pytest

import float_lab as fl
from float_lab import gpu

ROOT = Path(__file__).parents[1]


@pytest.fixture
def build(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    monkeypatch.syspath_prepend(ROOT / "nbs/_site")
    build = importlib.import_module("build_site")

    monkeypatch.setattr(build, "STAGE", tmp_path / "staged/pages")
    return build


def test_names_link_in_prose_alone(build):
    untouched = "## `Format`\n```python\n`Format`\n```\n[the `Format` page](a.ipynb), `tensor`, `a Format`, "
    assert build.linked(untouched + "`fl.quantize()`", build.public_targets()) == (
        untouched + "[`fl.quantize()`](/reference/float_lab.md#fl.quantize)"
    )


def test_every_public_name_is_explained_and_hidden_cells_are_left_out(build):
    build.stage()
    for package, alias in (fl, "fl"), (gpu, "gpu"), (fl.models, "models"):
        page = (build.STAGE / f"reference/{package.__name__}.md").read_text("utf-8")
        for name in set(package.__all__) - {"gpu", "models"}:
            summary = page.split(f"{{#{alias}.{name}}}")[1].split("\n\n")[2]
            assert summary and not summary.startswith(("```", ":::", "#")), f"{alias}.{name} has no docstring"
    cells = json.loads((build.STAGE / "index.ipynb").read_bytes())["cells"]
    assert "title: float_lab" in "".join(cells[0]["source"])
    assert "os.chdir" in (ROOT / "nbs/index.ipynb").read_text("utf-8") and "os.chdir" not in str(cells)
