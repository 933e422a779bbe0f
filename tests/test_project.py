"""The shape of the package: which way imports run, what importing costs, and that it installs."""

import ast
import graphlib
import importlib.util
import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import float_lab as fl

ROOT = Path(__file__).parents[1]
LAYERS = """display core formats schemes cpu quant storage hdf5.datatypes hdf5.raw hdf5.read hdf5.write checkpoints
    files fields conversion differences models gpu.runtime gpu.wgsl gpu.tensors gpu.ops gpu.codec gpu.matmul gpu.nn
    gpu.resize gpu.io tools""".split()  # noqa: SIM905
# Methods that are a short way to call a function which builds on their class.
METHODS = {("quant.quantized", "quant.matmul_nbits"), ("conversion.compare", "tools.plots_error")}
METHODS |= {("conversion.bound_costs", "tools.plots_bounds"), ("conversion.method", "models.calibrated_plan")}
MODULES = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in ROOT.glob("float_lab/*/**/[!_]*.py")}


def imports(module, nodes):
    """The modules that these statements name."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def layer_of(module):
    return next(layer for layer in LAYERS if module.startswith(f"float_lab.{layer}."))


def run_time_nodes(node):
    """Every node, inside functions too, but none that only a type checker sees."""
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield from (child, *run_time_nodes(child))


def test_imports_run_one_way():
    graph = {
        name: set(imports(name, run_time_nodes(ast.parse(path.read_text())))) & MODULES.keys()
        for name, path in MODULES.items()
    }
    for name, needed in METHODS:
        graph[f"float_lab.{name}"].remove(f"float_lab.{needed}")
    assert "float_lab.core.format" in graph["float_lab.schemes.layout"]
    graphlib.TopologicalSorter(graph).prepare()
    for name, needs in graph.items():
        layer, used = layer_of(name), {*map(layer_of, needs)}
        assert used <= set(LAYERS[: LAYERS.index(layer) + 1]), name
        if layer.startswith("gpu") and layer != "gpu.io":
            assert not any(each.startswith(("hdf5", "files", "conversion")) for each in used), name


def test_no_two_modules_share_a_name_and_no_package_hides_a_function():
    names = [name.rpartition(".")[2] for name in MODULES]
    assert len(names) == len(set(names))
    for package in (fl, fl.gpu):
        folders = {path.parent.name for path in Path(*package.__path__).glob("*/__init__.py")}
        assert folders & {*package.__all__} <= {"gpu", "models"}


def test_the_package_needs_no_development_tool_or_peer():
    for name, path in MODULES.items():
        used = {module.split(".")[0] for module in imports(name, ast.walk(ast.parse(path.read_text())))}
        assert not used & {"nbdev", "fastcore", "pytest", "gfloat", "onnxruntime", "compressed_tensors"}, name
        assert "torch" not in used or layer_of(name) == "models", name


def test_importing_loads_no_heavy_library():
    code = "import sys, float_lab as fl; from float_lab import gpu; fl.get_format('mxfp4'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, capture_output=True, text=True).stdout
    assert not set(loaded.split()) & {"numba", "wgpu", "h5py", "matplotlib"}


def test_every_public_name_exists_and_is_documented():
    for package in (fl, fl.gpu):
        for name in package.__all__:
            assert getattr(package, name).__doc__, name


def test_mangled_format_names_give_a_format_or_a_clear_error():
    rng = np.random.default_rng(0)
    names = [text for f in fl.list_formats() for text in (f.name, f.spec)] + ["binary8p4ue", "int4_asym_block64_bf16"]
    pieces = [*"0123456789embuf_-: .\0\n٣²", "99999999999", "fn", "block", "row", ":global", "_nozero", "int"]
    found = 0
    for _ in range(3000):
        name = str(rng.choice(names))
        for _ in range(rng.integers(1, 4)):
            at = rng.integers(len(name) + 1)
            name = name[:at] + pieces[rng.integers(len(pieces))] * rng.integers(2) + name[at + rng.integers(3) :]
        try:
            f = fl.get_format(name)
        except ValueError as error:
            assert str(error).isprintable() and "invalid literal" not in str(error), name
            continue
        found += 1
        assert fl.get_format(f.spec) == f and fl.round_to(np.ones(3), f).shape == (3,), name
    assert found > 200


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(tmp_path, source):
    clean = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}

    def run(*command):
        return subprocess.run(command, cwd=tmp_path, env=clean, check=True, stdout=subprocess.PIPE, text=True).stdout

    run(sys.executable, "-m", "venv", "env")
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("env/bin/pip", "wheel", "--no-deps", target)
        target = next(tmp_path.glob("*.whl"))
    run("env/bin/pip", "install", target)
    assert "nbdev" not in run("env/bin/pip", "list")
    assert "5. Plot" in run("env/bin/float-lab", "demo")
    x = np.random.default_rng(0).normal(size=(64, 64))
    np.savez(tmp_path / "in.npz", w=x)
    run("env/bin/float-lab", "convert", "in.npz", "out.h5", "--format", "mxfp8")
    assert np.array_equal(fl.load(tmp_path / "out.h5")["w"], fl.round_to(x, "mxfp8"))


def test_no_spec_is_an_alias_of_another_format():
    # Files name their formats by spec.
    for e, m, specials, signed in itertools.product(range(2, 9), range(8), ("ieee", "fn", "none"), (True, False)):
        f = fl.Format(e, m, specials=specials, signed=signed)
        assert fl.get_format(f.spec) == f
