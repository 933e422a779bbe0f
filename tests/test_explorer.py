"""The explorer, through its controls, and in JupyterLab in a real browser."""

import json
import os
import re
import struct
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


def test_the_bias_follows_the_exponent_bits_and_known_layouts_are_named(undrawn):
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


@pytest.fixture
def undrawn(monkeypatch):
    """Leaves out the pictures, which take nearly all the time."""
    monkeypatch.setattr("float_lab.tools.explorer_views._picture", lambda *arguments: b"")


def shown_value(explorer):
    return float(re.search(r"(?:becomes|is) (\S+)</b>", explorer.report.value)[1])


def shown_bits(explorer):
    return "".join(button.description for button in explorer.bits.widget.children[1:])


def test_clicks_walk_through_the_codes_of_float16(undrawn):
    explorer, code = fl.explore(1.0, "fp16"), 0x3C00
    for bit in 15, 14, 0, 9, 12:  # -1, -inf, two NaNs that differ, and a number again
        explorer.bits.widget.children[-1 - bit].click()
        code ^= 1 << bit
        assert shown_bits(explorer) == f"{code:016b}" and explorer.controls["code"].value == f"0x{code:X}"
        found = [shown_value(explorer), float(explorer.controls["number"].value), float(eval(explorer.line))]
        np.testing.assert_array_equal(found, struct.unpack("<e", code.to_bytes(2, "little"))[0])


def test_a_typed_code_is_read_or_refused(undrawn):
    explorer = fl.explore()
    assert "0x7E is 448.0" in turn(explorer, code="0 1111 110") and explorer.controls["code"].value == "0 1111 110"
    assert "not a code of 8 bits" in turn(explorer, code="256") and not explorer.line
    assert "448.0 becomes 448.0" in turn(explorer, format="bf16") and explorer.controls["code"].value == "0x43E0"


@pytest.mark.parametrize(
    "name", [pytest.param(f.name, marks=[pytest.mark.slow] * (f.name != "q4_k")) for f in fl.list_formats()]
)
def test_the_line_of_code_gives_what_is_shown(name):
    explorer = fl.explore(0.3, name)
    assert explorer.format == fl.get_format(name) and eval(explorer.line) == shown_value(explorer)
    before = int(shown_bits(explorer), 2)
    explorer.bits.buttons[0].click()
    assert int(shown_bits(explorer), 2) == before ^ 1 and eval(explorer.line) == shown_value(explorer)


def test_a_scheme_is_picked_and_left(undrawn):
    explorer = fl.explore(0.3)
    assert "0.3 becomes 0.25" in turn(explorer, format="mxfp4")
    assert "0.3 becomes 0.5" in turn(explorer, block_max="6")  # the scale is 1, and the elements 0, 0.5, 1...
    turn(explorer, format="q4_0")
    assert explorer.line == 'fl.quantize([0.3, 6.0, -6.0], "q4_0")[0]'  # with its own default rounding
    assert "0.3 becomes 0.3125" in turn(explorer, format="custom") and "rounding" not in explorer.line


def test_a_tensor_in_a_scheme_of_ones_own():
    x, mine = np.random.default_rng(0).normal(size=(8, 64)), fl.Scheme("e3m2", "bf16", 16, name="mine")
    explorer = fl.explore(x, mine)
    report = turn(explorer, rounding="stochastic")
    error = eval(explorer.line).dequantize() - x
    assert f"{np.abs(error).max():.3g}" in report and explorer.controls["format"].value == "mine"


def test_a_typed_bias_or_width_is_taken_or_refused_but_never_clamped(undrawn):
    explorer = fl.explore(1e-80)
    turn(explorer, bias=270)
    assert explorer.format.bias == explorer.sliders["bias"].value == 270 and shown_value(explorer) > 0
    assert "float64 holds only" in turn(explorer, bias=5000)
    assert "at most 32 bits" in turn(explorer, bias=7, exponent_bits=10**12)
    turn(explorer, exponent_bits=4)
    explorer.sliders["exponent_bits"].value = 5
    assert explorer.format == fl.Format(5, 3, 15, "fn")


@pytest.mark.parametrize("fmt", ["e4m3fn", "nvfp4"])
def test_an_array_of_zeros(fmt):
    explorer = fl.explore(np.zeros((4, 16)), fmt)
    assert "64 values" in explorer.report.value and explorer.picture.layout.visibility == "visible"


CELLS = [
    "import float_lab as fl\nfl.explore(0.3)",
    # Each step is made slow, since the bar appears only after half a second.
    """import time, numpy as np, float_lab.conversion.converted as slowed
slowed.checkpoint = lambda: time.sleep(1)
fl.convert({f"w{i}": np.eye(256) for i in range(8)}, "out.h5", "q4_0")""",
]


@pytest.fixture
def lab_url(tmp_path):
    cell = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None, "id": "a"}
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = {"nbformat": 4, "nbformat_minor": 5, "metadata": kernel}
    cells = [cell | {"source": source, "id": f"cell{i}"} for i, source in enumerate(CELLS)]
    (tmp_path / "try.ipynb").write_text(json.dumps(notebook | {"cells": cells}))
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
def test_in_jupyterlab(lab_url, chromium, tmp_path):
    from playwright.sync_api import expect

    expect.set_options(timeout=90_000)
    page = chromium.new_page(viewport={"width": 1400, "height": 1000}, permissions=["clipboard-read"])

    def control(label):
        return page.get_by_label(label, exact=True)

    def shows(text):
        expect(page.get_by_text(text)).to_be_visible()

    page.goto(lab_url)
    shows("| Idle")
    page.locator(".jp-Cell .cm-content").first.click()
    page.keyboard.press("Shift+Enter")
    shows("0.3 becomes 0.3125")
    first_picture = page.locator("img.widget-image").get_attribute("src")

    page.locator(".widget-hbox", has_text="mantissa bits").get_by_role("slider").press("ArrowRight")
    shows("0.3 becomes 0.296875")
    expect(page.locator("img.widget-image")).not_to_have_attribute("src", first_picture)

    control("format").select_option("bf16")
    control("number").fill("257")
    shows("257.0 becomes 256.0")
    page.get_by_title("bit 15, sign").click()
    shows("code 0xC380 is -256.0")
    control("code").fill("0x3F81")
    expect(control("number")).to_have_value("1.0078125")
    shows("fl.decode(0x3F81")
    page.get_by_role("button", name="Copy", exact=True).click()
    assert page.evaluate("navigator.clipboard.readText()") == 'fl.decode(0x3F81, "bf16")'
    page.screenshot(path=tmp_path / "format.png")

    control("bias").fill("600")
    control("bias").press("Enter")
    shows("1.0078125 becomes inf")
    expect(control("bias")).to_have_value("600")

    control("format").select_option("mxfp4")
    shows("1.0078125 becomes 1.0")
    expect(control("bias")).to_be_hidden()
    page.screenshot(path=tmp_path / "scheme.png")

    page.locator(".jp-Cell .cm-content").nth(1).click()
    page.keyboard.press("Shift+Enter")
    expect(page.locator(".jp-OutputArea progress")).to_be_attached()
    page.screenshot(path=tmp_path / "progress.png")
    expect(page.get_by_text("to q4_0")).to_be_attached()
    expect(page.locator(".jp-OutputArea progress")).to_have_count(0)
    page.close()
