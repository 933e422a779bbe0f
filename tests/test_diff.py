"""`fl.diff`: its errors against NumPy's, and one change of every other kind."""

import ast
import json
import shutil
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
import random_files
from checkpoints import normal, write_gguf

import float_lab as fl
from float_lab.tools.cli import run

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def diff_of(tmp_path, a, b):
    np.save(tmp_path / "a.npy", a), np.save(tmp_path / "b.npy", b)
    return fl.diff(tmp_path / "a.npy", tmp_path / "b.npy")["a"]


@pytest.mark.parametrize("scale", [1, 1e200, 1e-200])
def test_errors_are_numpys(tmp_path, scale):
    x = 288 + normal(300, 1001, dtype="f8")
    y = np.asfortranarray(x.astype("f2").astype(">f8"))
    found, error = diff_of(tmp_path, x * scale, y * scale), np.abs(y - x)
    rms = np.sqrt(np.mean(error**2))
    assert (found.rms / scale, found.max_abs / scale, found.max_rel) == pytest.approx(
        (rms, error.max(), (error / x).max())
    )
    assert (found.rms_over_std, found.relative_rms) == pytest.approx((rms / x.std(), rms / np.sqrt(np.mean(x**2))))
    assert (found.count, found.changed) == (x.size, np.count_nonzero(error))


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([np.nan, np.inf, -0.0], [np.nan, np.inf, 0.0], {"changed": 1, "rms": 0}),
        ([1, np.nan, 3], [np.nan, 2, 3], {"changed": 2, "nan_changed": 2, "rms": 0}),
        ([1, np.inf], [1, 65504], {"changed": 1, "max_abs": np.inf, "max_rel": np.inf}),
        ([0.0, 1], [1e-9, 1], {"max_rel": np.inf, "max_abs": 1e-9}),
        ([2**62], [2**62 + 1], {"changed": 1, "max_abs": 1}),
        (np.uint8([3]), np.uint8([1]), {"max_abs": 2}),
        ([1j, 2], [1j, 2 + 1j], {"changed": 1, "max_abs": 1}),
        (["a", "b"], ["a", "c"], {"changed": 1, "rms": None}),
        ([5.0, 5], [5.0, 6], {"rms_over_std": np.inf}),
        (np.zeros((0, 3)), np.zeros((0, 3)), {"changed": 0, "rms": 0}),
    ],
    ids=str,
)
def test_special_values(tmp_path, a, b, expected):
    assert vars(diff_of(tmp_path, a, b)).items() >= expected.items()


def retyped(file, name, dtype):
    values = file.pop(name)[...]
    file.create_dataset(name, data=values.astype(getattr(dtype, "dtype", dtype)), dtype=dtype)


def relinked(file, name, link):
    del file[name]
    file[name] = link


CHANGES = {
    ("n", "name"): lambda file: file.pop("n"),
    ("g/new", "name"): lambda file: file.create_group("g/new"),
    ("n", "shape"): lambda file: relinked(file, "n", np.arange(4).reshape(2, 2)),
    ("n", "type"): lambda file: retyped(file, "n", ">i8"),
    ("r", "type"): lambda file: retyped(file, "r", file["record"].dtype),
    ("", "attribute title"): lambda file: file.attrs.modify("title", "B"),
    ("g", "attribute step"): lambda file: file["g"].attrs.create("step", 7, dtype="i2"),
    ("record", "attribute note"): lambda file: file["record"].attrs.create("note", 1),
    ("g", "attribute to"): lambda file: file["g"].attrs.create("to", file["r"].ref),
    ("g", "attribute part"): lambda file: file["g"].attrs.create("part", file["g/w"].regionref[0:2]),
    ("g", "attribute fields"): lambda file: file["g"].attrs.create(
        "fields", file["g"].attrs["fields"], dtype=file["g"].attrs.get_id("fields").dtype
    ),
    ("soft", "link"): lambda file: relinked(file, "soft", h5py.SoftLink("/tied")),
    ("tied", "link"): lambda file: file.copy(file.pop("tied"), "tied"),
    ("outside", "link"): lambda file: relinked(file, "outside", h5py.ExternalLink("c.h5", "y")),
}


@pytest.fixture
def pair(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["g/w"], file["n"], file["record"], file["text"] = (
            np.float32([1, -9999, 3]),
            np.arange(4),
            np.dtype("i2,f4"),
            ["a", "b"],
        )
        file.create_dataset("r", (2,), file["record"])[0] = 1, np.nan
        file["tied"], file["soft"], file["outside"] = file["g/w"], h5py.SoftLink("/g/w"), h5py.ExternalLink("c.h5", "x")
        file.attrs["title"], file["g/w"].attrs["_FillValue"] = "A", np.float32(-9999)
        file["g"].attrs.update(step=7, to=file["g/w"].ref, part=file["g/w"].regionref[1:3])
        random_files.add_field_names(file["g"], "fields", [b"mass", b"x"])
    return tmp_path / "a.h5", shutil.copy(tmp_path / "a.h5", tmp_path / "b.h5")


@pytest.mark.parametrize("place", CHANGES, ids=str)
def test_each_kind_of_difference_is_found_alone(pair, place):
    assert not fl.diff(*pair)
    with h5py.File(pair[1], "r+") as file:
        CHANGES[place](file)
    found = fl.diff(*pair)
    assert [(other.path, other.what) for other in found.others] == [place] and not found.changed
    assert found.others[0].a != found.others[0].b and place[1] in str(found) and place[1] in found._repr_html_()


def test_masks_and_text(pair):
    with h5py.File(pair[1], "r+") as file:
        file["g/w"][1], file["text"][1] = -9984, "c"
    found = fl.diff(*pair)
    assert list(found.changed) == ["g/w", "text"] and (found["g/w"].mask_changed, found["g/w"].rms) == (1, 0)
    with h5py.File(pair[1], "r+") as file:
        file["g/w"].attrs["_FillValue"] = np.float32(-9984)
    assert list(fl.diff(*pair).changed) == ["text"]


@pytest.mark.parametrize("name", ["b.h5", "b.nc", "b.safetensors", "b.safetensors.index.json", "b.npz"])
def test_files_of_different_types(tmp_path, name):
    source = write_gguf(tmp_path / "a.gguf", {"g/w": normal(4, 32), "ids": np.arange(3, dtype="i4")})
    fl.convert(source, tmp_path / name, "same")
    assert not fl.diff(source, tmp_path / name) and not fl.diff(tmp_path / name, source)


def test_the_command(pair, capsys):
    def call(*words):
        return run(["diff", *map(str, words)]), capsys.readouterr().out

    assert call(*pair)[0] == 0 and call(pair[0], "missing.h5")[0] == call(pair[0])[0] == 2
    with h5py.File(pair[1], "r+") as file:
        file["g/w"][0], file["\x1b[2J<b>"] = np.inf, 1
    status, text = call(*pair, "--json")
    assert status == 1 and json.loads(text, parse_constant=pytest.fail)["tensors"][0]["max_abs"] == "inf"
    assert "\x1b" not in call(*pair)[1] and "2J<b>" not in fl.diff(*pair)._repr_html_()


def test_it_streams(tmp_path):
    for name in "ab":
        np.lib.format.open_memmap(tmp_path / f"{name}.npy", "w+", "f4", (1 << 26,))[-1] = ord(name)
    tracemalloc.start()
    found, peak = fl.diff(tmp_path / "a.npy", tmp_path / "b.npy"), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found["a"].max_abs == 1 and peak < 100e6


def test_it_shares_no_bookkeeping_with_convert():
    own = {"diff", "inventory", "value_diff"}
    for name in own:
        source = next(Path(fl.__file__).parent.rglob(f"{name}.py")).read_text()
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom):
                assert (node.level != 1 or node.module in own) and "metrics" not in (node.module or "")
