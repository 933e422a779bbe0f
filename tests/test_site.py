"""The pages that go to Quarto. `make docs-check` renders them and checks their links."""

import re
from pathlib import Path

import pytest
import yaml
from site_pages import ROOT, build_site, pages, stage


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("site")


@pytest.fixture(scope="module")
def texts(folder):
    return stage(folder)


def test_names_link_in_prose_alone():
    untouched = "## `Format`\n```python\n`Format`\n```\n[the `Format` page](a.ipynb), `tensor`, `a Format`, "
    targets = {"Format": "/a.md", "fl.quantize": "/b.md#q"}
    assert pages.linked(untouched + "`fl.quantize()`", targets) == untouched + "[`fl.quantize()`](/b.md#q)"


@pytest.mark.parametrize(
    ("source", "link", "expected"),
    [
        ("README.md", "nbs/guides/limits.md#gpu", "/guides/limits.md#gpu"),
        ("README.md", "CONTRIBUTING.md", "/contributing.md"),
        ("nbs/guides/04_hdf5.ipynb", "../core/07_format.ipynb", "/internals/core.md#source-format"),
        ("nbs/core/07_format.ipynb", "#codes", "/internals/core.md#source-format-codes"),
        ("nbs/core/07_format.ipynb", "../gpu/ops/00_index.ipynb", "/internals/gpu.ops.md"),
        ("nbs/reference/float_lab.md", "/guides/04_hdf5.ipynb", "/guides/04_hdf5.md"),
        ("README.md", "https://example.org/a.md", "https://example.org/a.md"),
    ],
)
def test_a_link_to_a_file_leads_to_its_page(monkeypatch, source, link, expected):
    monkeypatch.chdir(ROOT)
    assert pages.with_site_links(f"[a]({link})", Path(source)) == f"[a]({expected})"


def test_the_home_page_shows_the_readme_and_no_page_a_hidden_cell(texts):
    assert re.findall("^## (.*) {", texts["index.md"], re.M) == re.findall(
        "^## (.*)", (ROOT / "README.md").read_text("utf-8"), re.M
    )
    assert "os.chdir" in (ROOT / "nbs/guides/00_tutorial.ipynb").read_text("utf-8")
    assert "os.chdir" not in texts["guides/00_tutorial.md"]


def test_every_page_is_in_a_sidebar(texts, folder):
    sidebars = yaml.safe_load((ROOT / "_quarto.yml").read_text("utf-8"))["website"]["sidebar"]
    found = [list(folder.glob(pattern)) for pattern in re.findall(r"'([^']*\.md)'", str(sidebars))]
    assert all(found) and {path.relative_to(folder).as_posix() for paths in found for path in paths} == {*texts}


def test_every_picture_has_alt_text(texts):
    pictures = [(page, tag) for page, text in texts.items() for tag in re.findall(r"<img\b[^>]*>|!\[[^]]*\]\(", text)]
    assert len(pictures) > 100
    assert not [page for page, tag in pictures if not re.search(r'(alt="|!\[)[^"]{20}', tag)], "add `#| fig-alt:`"


def test_search_entries_are_text_with_an_anchor_each():
    page = '---\ntitle: "T"\n---\n\nIs `a <b`?\n\n## [One](x.md) {#one}\n\n```python\n# no heading\n```\n'
    first, second = build_site.search_entries("guides/t.md", page)
    assert first["text"] == "Is a &lt;b?"
    assert (second["href"], second["section"], second["text"]) == ("guides/t.html#one", "One", "# no heading")
