"""`fl.convert`: the bits, what is spared, the choice by error, and faults."""

import dataclasses
import io
import json
import os
import subprocess
import sys

import gguf
import h5py
import ml_dtypes
import numpy as np
import pytest
from checkpoints import Q, normal, same, write_gguf, write_sharded
from safetensors.numpy import load_file, save_file

import float_lab as fl

MODEL = {"l.weight": normal(24, 64), "l.bias": normal(24, seed=1), "lr": np.array(0.1), "ids": np.arange(6)}


@pytest.fixture
def model(tmp_path):
    save_file(MODEL, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path / "model.safetensors"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.h5"


def relative_rms(x, y):
    return np.linalg.norm(np.asarray(y, np.float64) - x) / np.linalg.norm(x.astype(np.float64))


@pytest.mark.parametrize("fmt", [f for f in fl.list_formats() if getattr(f, "signed", True)][1:], ids=str)
def test_bits_error_and_size_in_every_format(model, out, fmt):
    report = fl.convert(model, out, fmt)
    loaded, w, change = fl.load(out), MODEL["l.weight"], report["l.weight"]
    expected = fl.quantize(w, fmt)
    assert same(loaded["l.weight"], expected) and same(loaded["ids"], MODEL["ids"]) and loaded["lr"] == 0.1
    assert loaded.attrs == {"format": "pt"} and report.target_size == out.stat().st_size
    assert change.stats.relative_rms == pytest.approx(relative_rms(w, expected))
    assert change.stats.flushed == np.sum(np.asarray(expected) == 0)
    with h5py.File(out) as file:
        stored = file["l.weight"]
        datasets = [stored] if isinstance(fmt, fl.Format) else stored.values()
        assert 0 <= sum(d.id.get_storage_size() for d in datasets) - change.nbytes <= 1
        assert isinstance(fmt, fl.Scheme) or same(stored[...], expected)


@pytest.mark.parametrize("fmt", [f for f in fl.list_formats() if isinstance(f, fl.Scheme)] + ["e5m7", "e3m2"], ids=str)
def test_tiny_tensors_get_the_bits_of_quantize(tmp_path, out, fmt):
    kinds = [((8, 64), "f4"), ((8, 40), "f2"), ((3, 5), "f4"), ((8, 4, 3, 3), "f8")]
    tensors = {
        f"{shape} {i}": (normal(*shape, seed=i) * size).astype(dtype)
        for shape, dtype in kinds
        for i, size in enumerate([1, 0, 0.2, 4])
    }
    save_file(tensors, tmp_path / "m.safetensors")
    is_table = isinstance(getattr(fl.get_format(fmt), "element", None), fl.Codebook)
    for how in [{}, {"rounding": "stochastic", "seed": 5}][: 2 - is_table]:
        report = fl.convert(tmp_path / "m.safetensors", out, fmt, overwrite=True, **how)
        for name, loaded in fl.load(out).items():
            x, expected = tensors[name], fl.quantize(tensors[name], fmt, **how)
            assert same(loaded, expected)
            assert report[name].stats.max_error == np.abs(np.asarray(expected, np.float64) - x).max()


@pytest.mark.parametrize("value, message", [(1e6, "overflows"), (1e-9, "would become zero")])
def test_one_bad_tensor_among_many_is_named(tmp_path, out, value, message):
    fl.save(tmp_path / "m.npz", {str(i): np.full(8, value if i == 3 else 1.0) for i in range(6)})
    with pytest.raises(ValueError, match=f"tensor '3'.*{message}"):
        fl.convert(tmp_path / "m.npz", out, "e4m3", only=list("012345"))


def test_several_stacks_written_out_of_turn(tmp_path):
    x = normal(100, 128)
    tensors = {
        f"{i:02}": np.clip(x.round(), -3, 3) if i % 2 else x * (1 + i) for i in range(25)
    }  # the wide ones go first
    save_file(tensors, tmp_path / "m.safetensors")
    report = fl.convert(tmp_path / "m.safetensors", tmp_path / "o.safetensors", ["e2m1", "fp16"], max_error=0.001)
    assert [change.after for change in report] == ["fp16", "e2m1fn"] * 12 + ["fp16"]
    for name, loaded in fl.load(tmp_path / "o.safetensors").items():
        assert same(np.asarray(loaded, np.float16), tensors[name].astype(np.float16))
        assert report[name].stats.count == x.size


@pytest.mark.parametrize("kind", ["npy", "npz", "h5", "safetensors", "folder", "gguf"])
@pytest.mark.parametrize("suffix", [".h5", ".safetensors", ".safetensors.index.json", ".npz"])
def test_every_source_to_every_target(tmp_path, kind, suffix):
    w, source = normal(5, 64), tmp_path / f"w.{kind}"
    if kind == "npy":
        np.save(source, np.asfortranarray(w.astype(">f8")))
    elif kind == "npz":
        np.savez_compressed(source, w=w)
    elif kind == "folder":
        source.mkdir()
        write_sharded(source, [{"v": w + 1}, {"w": w}])
    elif kind == "gguf":
        write_gguf(source, {"w": (blocks := gguf.quantize(w, Q.Q8_0), Q.Q8_0)})
        w = gguf.dequantize(blocks, Q.Q8_0)
    else:
        fl.save(source, {"w": w})
    fl.convert(source, tmp_path / f"out{suffix}", "fp16")
    result = fl.load(tmp_path / f"out{suffix}")["w"]
    assert result.dtype == np.float16 and same(result, w.astype(np.float16))


@pytest.mark.parametrize("fmt", ["tf32", "nvfp4", "int4_asym", "fp8_tensor"])
def test_a_tensor_of_several_slabs_has_the_bits_of_quantize(tmp_path, out, fmt):
    x = np.resize(normal(100_003).astype(ml_dtypes.bfloat16), (4201, 1001))
    fl.save(tmp_path / "x.safetensors", {"x": x})
    report = fl.convert(tmp_path / "x.safetensors", out, fmt, rounding="stochastic", seed=5)
    got, expected = fl.load(out)["x"], fl.quantize(x, fmt, "stochastic", seed=5)
    assert all(same(got.parts[part], data) for part, data in expected.parts.items()) and report.stats.count == x.size


def test_what_is_spared_unless_it_is_named(tmp_path, out):
    tensors = MODEL | {"faint": normal(8, 32) / 50, "late": np.r_[np.zeros(999), 1].reshape(4, -1)}
    np.savez(source := tmp_path / "m.npz", **tensors, zeros=np.zeros((2, 2)))

    def kept(fmt, **options):
        return fl.convert(source, out, fmt, overwrite=True, **options).kept

    usual = {"lr": "scalar", "ids": "not floats"}
    assert kept("e2m1") == usual | {"faint": "would become zeros"}
    assert same(fl.load(out)["faint"], tensors["faint"])
    assert kept("mxfp4") == usual | {"l.bias": "vector"}
    assert kept("mxfp4", only="l.*")["l.bias"] == "vector"
    assert "l.bias" not in kept("mxfp4", only="*.bias")
    assert kept("bf16", only="lr").keys() == {*tensors, "zeros"} - {"lr"}
    assert kept("bf16", only="l", keep="*.bias")["l.bias"] == "as asked"
    assert set(kept("bf16", only=[]).values()) == {"not selected"}
    with pytest.raises(fl.FlushError, match="'faint'"):
        kept("e2m1", only="faint")
    for option in ("only", "keep"):
        with pytest.raises(ValueError, match=rf"{option} pattern 'L\.Bias'; the nearest is 'l\.bias'"):
            kept("bf16", **{option: "L.Bias"})


def test_a_broad_pattern_spares_even_when_nothing_else_is_left_to_convert(tmp_path, out):
    np.savez(tmp_path / "m.npz", w=normal(4, 4, dtype=np.float16), lr=0.1)
    assert fl.convert(tmp_path / "m.npz", out, "fp16", only="*").kept["lr"] == "scalar"


def test_a_tensor_too_faint_for_its_scales_is_spared(tmp_path, out):
    np.save(tmp_path / "x.npy", normal(4, 32) * 1e-10)
    assert fl.convert(tmp_path / "x.npy", out, "q4_0").kept == {"x": "would become zeros"}


def test_overflow_names_the_tensor_and_leaves_the_old_file(tmp_path, out):
    np.savez(source := tmp_path / "m.npz", fine=normal(4), big=np.float32([1, 70000]))
    out.write_bytes(b"old")
    with pytest.raises(FileExistsError):
        fl.convert(source, out, "bf16")
    with pytest.raises(fl.QuantizeError, match=r"'big'.*70000.*saturate.*wider format.*scaled scheme"):
        fl.convert(source, out, "fp16", overwrite=True)
    assert out.read_bytes() == b"old" and len(os.listdir(tmp_path)) == 2
    assert fl.convert(source, out, "fp16", saturate=True, overwrite=True).stats.overflowed == 1
    assert same(fl.load(out)["big"], [1, 65504])


@pytest.mark.parametrize("name", ["m.h5", "m.safetensors", "m.safetensors.index.json", "m.npz"])
def test_converting_a_file_onto_itself(tmp_path, name):
    fl.save(path := tmp_path / name, MODEL)
    report = fl.convert(path, path, "fp16", overwrite=True)
    assert same(fl.load(path)["l.weight"], MODEL["l.weight"].astype(np.float16))
    assert report.target_size < report.source_size


@pytest.mark.parametrize("fmt", ["fp32", "same"])
@pytest.mark.parametrize("suffix, read", [(".safetensors", load_file), (".npz", np.load)])
def test_the_way_back_is_exact(tmp_path, suffix, read, fmt):
    x = normal(40, 33)
    tensors = {name: fl.quantize(x, name) for name in ("tf32", "nvfp4", "int4_asym")}
    tensors |= {"g/columns": fl.quantize(x, "mxfp4", axis=0), "scalar": fl.quantize(0.1, "fp24"), "ids": np.arange(3)}
    fl.save(tmp_path / "m.h5", tensors)
    assert fl.convert(tmp_path / "m.h5", tmp_path / f"back{suffix}", fmt).stats.error_norm == 0
    back = read(tmp_path / f"back{suffix}")
    assert all(same(back[name], q) and back[name].dtype == np.asarray(q).dtype for name, q in tensors.items())


@pytest.mark.parametrize("suffix", [".h5", ".safetensors"])
@pytest.mark.parametrize("bound", [0, 1e-3, 0.03, 0.2])
def test_max_error_picks_what_a_search_of_all_formats_does(tmp_path, suffix, bound):
    late = np.r_[np.ones(20_000), normal(480) * 1000].reshape(-1, 64)
    tensors = {"normal": normal(300, 64), "late": late.astype(np.float32), "halves": normal(8, 64).round() / 2}
    tensors |= {f"power {i}": normal(8, 64) ** i for i in (1, 2, 5)}  # tried as one stack
    fl.save(tmp_path / "m.npz", tensors)
    report = fl.convert(tmp_path / "m.npz", tmp_path / f"out{suffix}", max_error=bound)
    loaded = fl.load(tmp_path / f"out{suffix}")
    held = ["fp16", "bf16", "e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "fp32"]
    quick = [fmt for fmt in fl.list_formats() if getattr(fmt, "method", None) != "search" and fmt.name != "nf4"]
    for name, x in tensors.items():
        rows = fl.compare(x, quick if suffix == ".h5" else held)
        good = [row for row in rows if row.stats.rms_over_std <= bound and not row.stats.overflowed]
        assert report[name].nbytes - min(row.hdf5_nbytes if suffix == ".h5" else row.nbytes for row in good) in (0, 1)
        assert relative_rms(x, loaded[name]) <= bound


@pytest.mark.parametrize("saturate", [False, True])
def test_max_error_chooses_for_a_stack_as_for_each_tensor_alone(tmp_path, out, saturate):
    tensors = {str(odd): normal(2, 32, dtype=np.float64) for odd in (1, np.inf, np.nan, 1e300, 1e-300, 7e4)}
    for name, x in tensors.items():
        x[0, 0] = float(name)
    tensors |= {"faint": normal(2, 32, dtype=np.float64) * 1e-200, "zeros": np.zeros((2, 32))}

    def choose(some):
        save_file(some, tmp_path / "m.safetensors")
        report = fl.convert(tmp_path / "m.safetensors", out, max_error=0.05, saturate=saturate, overwrite=True)
        return {change.name: change.after for change in report}

    assert choose(tensors) == {name: choose({name: x})[name] for name, x in tensors.items()}


def test_max_error_among_given_formats(model, out):
    report = fl.convert(model, out, ["bf16", "mxfp4", "q8_0"], max_error=0.01, rounding="stochastic")
    assert [report[name].after for name in MODEL] == ["q8_0", "bf16", "fp64", "int64"]
    assert json.loads(report.to_json())["relative_rms"] <= 0.01
    report = fl.convert(model, out, "e5m2", max_error=0.01, overwrite=True)
    assert report["l.weight"].kept == "nothing smaller is accurate enough"


@pytest.mark.parametrize(
    "name, arguments, message",
    [
        ("o.h5", {}, "give one format"),
        ("o.h5", {"format": ["bf16", "fp16"]}, "give one format"),
        ("o.h5", {"max_error": 5}, "fraction"),
        ("o.h5", {"max_error": float("nan")}, "fraction"),
        ("o.h5", {"format": "same", "rounding": "sideways"}, "unknown rounding"),
        ("o.safetensors", {"format": "mxfp4"}, "no type for mxfp4"),
        ("o.npz", {"format": "fp16", "checksum": True}, "option for HDF5"),
        ("o.h5", {"format": "fp16", "force": True}, "force"),
    ],
)
def test_bad_requests(model, name, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fl.convert(model, model.with_name(name), **arguments)
    assert os.listdir(model.parent) == [model.name]


@pytest.fixture
def grid(tmp_path):
    import xarray as xr

    heat = 280 + 5 * normal(8760, 4)
    heat[::7] = np.nan
    times = ("time", 1.7e9 + 3600 * np.arange(8760.0), {"units": "seconds since 1970-01-01"})
    data = xr.Dataset({"heat": (("time", "x"), heat, {"units": "K"})}, {"time": times, "lat": ("x", normal(4))})
    data.to_netcdf(tmp_path / "grid.nc", engine="netcdf4", encoding={"heat": {"_FillValue": 9.96921e36}})
    return tmp_path / "grid.nc", data


def test_a_netcdf_grid_keeps_its_coordinates_and_missing_cells(grid, tmp_path):
    import xarray as xr

    source, data = grid
    report = fl.convert(source, tmp_path / "out.nc", "bf16")
    assert report["time"].kept == report["lat"].kept == "coordinate"
    assert "netCDF4" in str(report) and 1e-3 < report.stats.relative_rms < 3e-3
    with xr.open_dataset(tmp_path / "out.nc", engine="netcdf4", decode_times=False) as result:
        assert same(result.time, data.time) and same(result.lat, data.lat) and result.heat.units == "K"
        assert same(result.heat, fl.round_to(data.heat.values, "bf16"))
    with pytest.raises(ValueError, match="'heat' has dimension scales"):
        fl.convert(source, tmp_path / "scaled.nc", "mxfp8")
    assert "the _FillValue of heat is now 65504" in str(fl.convert(source, tmp_path / "narrow.nc", "fp16"))


def test_filters_also_apply_to_kept_floats(grid, out):
    source, data = grid
    fl.convert(source, out, "same", gzip=4, checksum=True)
    with h5py.File(out) as file, h5py.File(source) as original:
        assert file["heat"].compression == "gzip" and file["time"].fletcher32
        assert same(file["heat"], original["heat"]) and same(file["heat"].dims[0][0], data.time)


def test_fill_cells_do_not_hide_the_error_of_the_data(grid, out):
    source, data = grid
    fl.convert(source, out, max_error=1e-3)
    there = ~np.isnan(data.heat.values)
    assert 0 < relative_rms(data.heat.values[there], np.asarray(fl.load(out)["heat"])[there]) <= 1e-3


def test_attributes_of_tensors_follow_them_out_of_hdf5(grid, tmp_path):
    source, data = grid
    fl.convert(source, tmp_path / "out.safetensors", "bf16")
    loaded = fl.load(tmp_path / "out.safetensors")
    assert loaded.attrs["heat/units"] == "K" and same(loaded["time"], data.time)
    assert same(np.asarray(loaded["heat"]) == loaded.attrs["heat/_FillValue"], np.isnan(data.heat))


def test_keeping_a_tensor_by_any_of_its_links(tmp_path, out):
    with h5py.File(source := tmp_path / "tied.h5", "w") as file:
        file["embed"], file["other"] = normal(4, 4), normal(4, 4)
        file["head"], file["soft"] = file["embed"], h5py.SoftLink("/other")
    for name in ("embed", "head"):
        report = fl.convert(source, out, "bf16", keep=name, overwrite=True)
        assert same(fl.load(out)["head"], normal(4, 4)) and report.stats.count == 16


def test_other_files_are_read_only_when_asked(tmp_path):
    fl.save(tmp_path / "other.h5", {"x": normal(4)})
    with h5py.File(source := tmp_path / "m.h5", "w") as file:
        file["x"] = h5py.ExternalLink("other.h5", "x")
    for name in ("o.npz", "o.safetensors"):
        with pytest.raises(ValueError, match="follow-external"):
            fl.convert(source, tmp_path / name, "fp16")
        fl.convert(source, tmp_path / name, "fp16", follow_external=True)
        assert same(fl.load(tmp_path / name)["x"], normal(4).astype(np.float16))


def peak_of_convert(*arguments):
    """The most memory, in bytes, that the command takes."""
    code = (
        "import sys, float_lab.tools.cli as c; assert not c.run(sys.argv[1:]); print(open('/proc/self/status').read())"
    )
    status = subprocess.check_output([sys.executable, "-c", code, "convert", *arguments], text=True)
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(
    "source, target, choice",
    [
        ("x.safetensors", "o.h5", "-fnvfp4"),
        ("x.safetensors", "o.h5", "--max-error=0.01"),
        ("x.h5", "o.h5", "-ftf32"),
        ("x.npz", "o.safetensors", "-fbf16"),
        ("fortran.npy", "o.h5", "-fe4m3fn"),
    ],
)
def test_a_4_gb_tensor_peaks_under_600_mb(tmp_path, source, target, choice):
    row = normal(1 << 15)
    try:
        x = np.broadcast_to(row, (1 << 15, 1 << 15))
        if source == "fortran.npy":
            np.lib.format.open_memmap(tmp_path / source, "w+", "f4", x.shape, fortran_order=True)[...] = x
        else:
            fl.save(tmp_path / source, x)
        assert peak_of_convert(tmp_path / source, tmp_path / target, choice) < 600e6
        with fl.open(tmp_path / target) as file:
            (result,) = file.values()
            assert same(result[-1], fl.round_to(row, result.format))
    finally:
        for path in tmp_path.iterdir():
            path.unlink()


@pytest.mark.slow
@pytest.mark.parametrize(
    "repository", ["sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
@pytest.mark.parametrize("name", ["fp16", "bf16", "tf32", "fp24", "e4m3fn", "e5m2"])
def test_real_checkpoints_read_back_in_plain_h5py(out, repository, name):
    import gfloat
    import safetensors
    from gfloat.formats import format_info_binary32
    from huggingface_hub import hf_hub_download

    def rounded(x):
        if dtype := {"fp16": "float16", "bf16": "bfloat16", "e4m3fn": "float8_e4m3fn", "e5m2": "float8_e5m2"}.get(name):
            return x.astype(dtype).astype(np.float32)
        k, precision, bias = {"tf32": (19, 11, 127), "fp24": (24, 17, 63)}[name]
        layout = {"k": k, "precision": precision, "bias": bias, "num_high_nans": 2 ** (precision - 1) - 1}
        return gfloat.round_ndarray(dataclasses.replace(format_info_binary32, **layout), x.astype(np.float64))

    source = hf_hub_download(repository, "model.safetensors")
    report = fl.convert(source, out, name)
    with safetensors.safe_open(source, "pt") as theirs, h5py.File(out) as file:
        assert set(file) == set(theirs.keys()) and dict(file.attrs).items() >= theirs.metadata().items()
        for key in file:
            tensor = theirs.get_tensor(key)
            x = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
            assert same(file[key][...], x if report[key].kept else rounded(x)), key
            assert report[key].kept != "would become zeros" or not rounded(x).any()
    assert set(report.kept.values()) <= {"not floats", "already in that format", "would become zeros"}
    out.unlink()


def test_an_output_that_is_the_source_is_named_as_that(tmp_path):
    fl.save(path := tmp_path / "m.npz", {"w": normal(8, 64).astype(np.float16)})
    with pytest.raises(FileExistsError, match="is the source"):
        fl.convert(path, path, "fp32")
    assert ("converted", "nothing, for these reasons") in fl.convert(path, tmp_path / "o.h5", {"w": "fp16"}).summary()


def test_a_report_prints_into_a_pipe_on_windows(tmp_path, monkeypatch):
    report = fl.convert({"w": np.eye(4)}, tmp_path / "a.h5", "bf16")
    monkeypatch.setattr("sys.stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    print(report)
    assert b" -> a.h5" in pipe.buffer.getvalue()
