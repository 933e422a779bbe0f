"""Every public name explains its arguments, and has an example that runs."""

import doctest
import inspect
import pydoc
import re

import matplotlib.pyplot as plt
import numpy as np
import pytest

import float_lab as fl
from float_lab import gpu, models
from float_lab.display.help import TERM, entry_of, terms_of

PACKAGES = {"fl": fl, "gpu": gpu, "models": models}
NAMES = [f"{alias}.{name}" for alias, package in PACKAGES.items() for name in package.__all__ if name not in PACKAGES]


def entries(full):
    """The package of a public name, and the entries of the name itself and of its members."""
    alias, name = full.split(".")
    package, thing = PACKAGES[alias].__name__, getattr(PACKAGES[alias], name)
    own = entry_of(thing if callable(thing) else type(thing), package)
    return package, {full: own} | {f"{full}.{key}": entry_of(each, package) for key, each in own.members.items()}


def faults(full):
    package, found = entries(full)
    yield from [f"{full} has no example"] * (not found[full].example)
    for name, entry in found.items():
        yield from [f"{name} has no docstring"] * (not entry.text)
        for each in entry.arguments + entry.fields:
            is_named = name != full and re.search(rf"`\**{each.name.lstrip('*')}\b", entry.text)  # enough for a method
            if not (each.text or is_named):
                yield f"{name} does not explain {each.name}"
            if re.search(r"\bas (for|in) `|^the same(,|$| for| as)", each.text):
                yield f"{name} sends the reader elsewhere for {each.name}"
        for term in TERM.findall(" ".join([entry.text, *(each.text for each in entry.arguments + entry.fields)])):
            yield from [f"{name} refers to the unknown term {term}"] * bool(term and term not in terms_of(package))


@pytest.mark.parametrize("alias", PACKAGES)
def test_every_argument_is_explained(alias):
    found = [fault for name in NAMES if name.startswith(f"{alias}.") for fault in faults(name)]
    assert not found, "\n".join(found)


def test_entries_have_the_arguments_that_python_sees():
    for full in NAMES:
        alias, name = full.split(".")
        if inspect.isfunction(thing := getattr(PACKAGES[alias], name)):
            listed = [each.name.lstrip("*") for each in entries(full)[1][full].arguments]
            assert listed == [*inspect.signature(thing).parameters], full


def test_help_shows_comments_shared_arguments_and_terms():
    text = " ".join(pydoc.render_doc(fl.quantize, renderer=pydoc.plaintext).split())
    assert "gram: `X.T @ X`, where" in text and "are then chosen to cancel" in text  # a comment of two lines
    assert 'rounding: `"nearest_even"` or' in text and "[format]: A *format* is" in text
    assert "shape: the shape of the values" in fl.Quantized.from_parts.__doc__
    assert "exponent_bits: the width" in fl.Format.__doc__ and "norm: the Euclidean" in fl.ErrorStats.__doc__
    assert gpu.concat.__doc__.count("Arguments:") == gpu.concatenate.__doc__.count("Arguments:") == 1


@pytest.mark.parametrize("full", [pytest.param(name, marks=[pytest.mark.slow] * (name[:3] != "fl.")) for name in NAMES])
def test_the_example_runs(full, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"np": np, **PACKAGES} | ({"torch": pytest.importorskip("torch")} if full.startswith("models") else {})
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for name, entry in entries(full)[1].items():
        runner.run(doctest.DocTestParser().get_doctest(entry.example, names, name, None, None))
    plt.close("all")
    assert runner.tries and not runner.failures


@pytest.mark.parametrize(
    ("flag", "call"),
    [
        ("follow_external", lambda path: fl.load(path, "w")),
        ("follow_external", lambda path: fl.diff(path, path, "w")),
        ("raw", lambda path: fl.open(path, raw="no")),
        ("overwrite", lambda path: fl.save(path, np.ones(2), overwrite="no")),
        ("overwrite", lambda path: fl.convert(path, path, "bf16", overwrite="no")),
        ("overwrite", lambda path: fl.Writer(path, overwrite="no")),
        ("checksum", lambda path: fl.save(path, np.ones(2), overwrite=True, checksum="no")),
        ("saturate", lambda path: fl.quantize([1e9], "e4m3fn", "stochastic", 42)),
        ("saturate", lambda path: fl.round_to(np.ones(32), "mxfp4", saturate="no")),
        ("signed", lambda path: fl.Format(4, 3, signed="no")),
        ("signed", lambda path: fl.Integer(4, 2)),
        ("symmetric", lambda path: fl.IntBlocks(4, 32, "fp16")),
        ("tensor_scale", lambda path: fl.Scheme("e2m1", tensor_scale=0.5)),
    ],
)
def test_a_flag_takes_only_true_or_false(flag, call, tmp_path):
    fl.save(path := tmp_path / "a.h5", {"w": np.eye(2)})
    before = path.read_bytes()
    with pytest.raises(TypeError, match=f"{flag} must be True or False"):
        call(path)
    assert path.read_bytes() == before
