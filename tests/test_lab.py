"""`make lab` in a copy of the project without an environment, as a new user runs it."""

import ast
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from site_pages import MANUAL, ROOT, cells

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab") / "float_lab"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "_docs", "_proc", "__pycache__", "*.egg-info"))
    return folder


@pytest.fixture(scope="module")
def lab(clone):
    """The address of the tutorial, once `make lab` has installed everything and started JupyterLab."""
    state = clone.with_name("jupyter")
    env = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "MAKEFLAGS", "VENV")}
    folders = ("JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR", "JUPYTERLAB_SETTINGS_DIR")
    offline = "--no-browser --ip=127.0.0.1 --LabApp.news_url=None --LabApp.extension_manager=readonly"
    command = ["make", "lab", f"PYTHON={sys.executable}", f"LAB={offline} --LabApp.expose_app_in_browser=True"]
    make = subprocess.Popen(command, cwd=clone, env=env | dict.fromkeys(folders, str(state)), start_new_session=True)
    try:
        while not list(state.glob("jpserver-*-open.html")):
            assert make.poll() is None
            time.sleep(0.5)
        server = json.loads(next(state.glob("jpserver-*.json")).read_text())
        yield f"{server['url']}lab/tree/nbs/guides/00_tutorial.ipynb?token={server['token']}"
    finally:
        if make.poll() is None:
            os.killpg(make.pid, signal.SIGTERM)
        make.wait()


def test_it_has_what_the_examples_import(lab, clone):
    """Slow cells need torch or a download, and their pages say so."""
    code = [cell for page in MANUAL if page.suffix == ".ipynb" for cell in cells.read_nb(ROOT / page).cells]
    code = [cell.source for cell in code if cell.cell_type == "code" and "slow" not in cells.directives(cell)]
    nodes = [node for source in code if not source.startswith("%%") for node in ast.walk(ast.parse(source))]
    imports = {ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)}
    assert "import xarray" in imports
    subprocess.run([clone / ".venv/bin/python", "-c", "\n".join(imports)], cwd=clone.parent, check=True)


def test_the_tutorial_runs_twice_and_the_explorer_answers(lab, clone, chromium, tmp_path):
    from playwright.sync_api import expect

    expect.set_options(timeout=120_000)
    before = {*(clone / "nbs/guides").glob("[!.]*")}
    page = chromium.new_page(viewport={"width": 1400, "height": 1000})
    page.goto(lab)
    expect(page.get_by_text("| Idle")).to_be_visible()

    def command(name):
        page.evaluate("name => jupyterapp.commands.execute(`notebook:${name}`).then(() => {})", name)

    def outputs():
        found = page.evaluate("jupyterapp.shell.currentWidget.model.toJSON().cells.flatMap(cell => cell.outputs ?? [])")
        assert not [output for output in found if output["output_type"] == "error" or output.get("name") == "stderr"]
        return found

    for _ in range(2):
        command("clear-all-cell-outputs")
        assert not outputs()
        command("run-all-cells")
        assert "agrees with NumPy: True" in str(outputs())
        assert sum("image/png" in output.get("data", {}) for output in outputs()) == 3
    assert {*(clone / "nbs/guides").glob("[!.]*")} == before

    def run(source):
        command("insert-cell-below")
        page.locator(".jp-Cell.jp-mod-active .cm-content").fill(source)
        command("run-cell")

    run("explorer = fl.explore(3.14159); explorer")
    expect(page.get_by_text("3.14159 becomes 3.25")).to_be_visible()
    page.locator(".widget-hbox", has_text="mantissa bits").get_by_role("slider").press("ArrowRight")
    expect(page.get_by_text("3.14159 becomes 3.125")).to_be_visible()
    page.get_by_title("bit 8, sign").click()
    expect(page.get_by_text("is -3.125")).to_be_visible()
    page.screenshot(path=tmp_path / "explorer.png")
    run("print('chosen:', explorer.format.mantissa_bits)")
    assert "chosen: 4" in str(outputs())
