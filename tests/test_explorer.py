"""The explorer, through its controls, and in JupyterLab in a real browser."""

import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

import float_lab as fl

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def turn(explorer, **values):
    for name, value in values.items():
        explorer.controls[name].value = value
    return explorer.report.value


def test_the_bias_follows_the_exponent_bits_and_known_layouts_are_named():
    explorer = fl.explore(0.1, "fp16")
    turn(explorer, exponent_bits=8)
    assert explorer.format.name == explorer.controls["format"].value == "tf32"
    turn(explorer, bias=130)
    turn(explorer, exponent_bits=5)
    assert explorer.format == fl.Format(5, 10, bias=18) and explorer.controls["format"].value == "custom"
    turn(explorer, format="e8m0fnu")
    assert explorer.format == fl.get_format("e8m0")


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        (" 1/3 ", "becomes 0.34375"),
        ("−2E-3", "becomes -0.001953125"),
        ("0x1.8p3", "none: exact"),
        ("-0", "0x80"),
        ("1e308", "becomes nan"),
        ("1e-320", "100%"),
        ("NaN", "0x7F"),
        ("0,1", "is not a number"),
        ("1/0", "is not a number"),
        ("<b>", "&lt;b&gt;"),
    ],
)
def test_numbers_as_people_type_them(typed, shown):
    assert shown in turn(fl.explore(), number=typed)


def test_rounding_and_saturation():
    explorer = fl.explore(0.3)
    assert "becomes 0.28125" in turn(explorer, rounding="down")
    assert "becomes 448" in turn(explorer, rounding="up", saturate=True, number="1000")


def test_an_impossible_layout_says_why_and_recovers():
    explorer = fl.explore(1.0, "fp32")
    assert "at most 32 bits" in turn(explorer, exponent_bits=9)
    assert explorer.picture.layout.visibility == "hidden"
    assert "becomes 1.0" in turn(explorer, mantissa_bits=22) and explorer.picture.layout.visibility == "visible"


@pytest.mark.parametrize("fmt", ["e11m20", "e0m31none", "ue1m0none", "e3m2b1070", "e3m2b-900"])
def test_any_layout_can_be_the_start(fmt):
    explorer = fl.explore(0.1, fmt)
    assert explorer.format == fl.get_format(fmt) and "0.1 becomes" in explorer.report.value


def test_the_figures_are_those_of_the_whole_tensor():
    x = np.random.default_rng(0).normal(0, 0.02, (1024, 1024)).astype(np.float32)
    x[:20, 0] = np.linspace(1, 9, 20)
    error = fl.round_to(x, "e4m3fn").astype(np.float64) - x
    report = fl.explore(x).report.value
    assert f"{20 * np.log10(np.linalg.norm(x) / np.linalg.norm(error)):.1f} dB" in report
    assert f"{np.abs(error).max():.3g}" in report


@pytest.mark.parametrize("control", [{"rounding": "toward_zero"}, {"saturate": True}], ids=str)
def test_the_picture_and_the_facts_follow_the_controls(control):
    explorer = fl.explore(np.float32([1e-3, 0.3, 1000]))
    picture = explorer.picture.value
    assert "the largest value" not in explorer.facts.value
    turn(explorer, **control)
    assert "the largest value" in explorer.facts.value and explorer.picture.value != picture


def test_the_one_value_that_overflows_is_seen():
    x = np.ones((2000, 2000), np.float16).T
    x[1234, 567], x[0, 0] = -1000, np.nan
    explorer = fl.explore(x)
    assert "-inf dB" in explorer.report.value
    assert "inf dB" in turn(explorer, format="fp16") and "-inf" not in explorer.report.value


def test_a_scheme_is_refused_with_a_way_out():
    with pytest.raises(ValueError, match="plot_blocks"):
        fl.explore(1.0, "mxfp4")


@pytest.fixture
def lab_url(tmp_path):
    pytest.importorskip("jupyterlab", reason='needs pip install ".[lab]"')
    cell = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None, "id": "a"}
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = {"nbformat": 4, "nbformat_minor": 5, "metadata": kernel}
    source = "import float_lab as fl\nfl.explore(0.3)"
    (tmp_path / "try.ipynb").write_text(json.dumps(notebook | {"cells": [cell | {"source": source}]}))
    folders = ("JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR", "JUPYTERLAB_SETTINGS_DIR")
    offline = ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", *offline],
        cwd=tmp_path,
        env=os.environ | dict.fromkeys(folders, str(tmp_path / "jupyter")),
    )
    try:
        while not list(tmp_path.glob("jupyter/jpserver-*-open.html")):
            assert server.poll() is None
            time.sleep(0.2)
        found = json.loads(next(tmp_path.glob("jupyter/jpserver-*.json")).read_text())
        yield f"{found['url']}lab/tree/try.ipynb?token={found['token']}"
    finally:
        server.terminate()
        server.wait()


@pytest.mark.slow
def test_in_jupyterlab(lab_url, tmp_path):
    driver = pytest.importorskip("playwright.sync_api", reason="needs pip install playwright, and Chromium")
    expect = driver.expect
    expect.set_options(timeout=90_000)
    with driver.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        page.goto(lab_url)
        expect(page.get_by_text("| Idle")).to_be_visible()
        page.locator(".jp-Cell .cm-content").first.click()
        page.keyboard.press("Shift+Enter")
        expect(page.get_by_text("0.3 becomes 0.3125")).to_be_visible()
        first_picture = page.locator("img.widget-image").get_attribute("src")

        page.locator(".widget-slider", has_text="mantissa bits").get_by_role("slider").press("ArrowRight")
        expect(page.get_by_text("0.3 becomes 0.296875")).to_be_visible()
        expect(page.locator("img.widget-image")).not_to_have_attribute("src", first_picture)

        page.locator(".widget-dropdown", has_text="custom").locator("select").select_option("bf16")
        page.locator(".widget-text input").fill("257")
        expect(page.get_by_text("257.0 becomes 256.0")).to_be_visible()

        bias = page.locator(".widget-slider", has_text="bias")
        bias.get_by_role("slider").drag_to(bias.locator(".widget-readout"))
        expect(page.get_by_text("257.0 becomes inf")).to_be_visible()
        page.screenshot(path=tmp_path / "explorer.png")
