"""Bounds on each value, judged by what other readers decode."""

import io
import json
import math
import re
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path

import h5py
import hdf5plugin
import iris_sample_data
import netCDF4
import numpy as np
import pyfive
import pytest
import xarray
from random_files import random_netcdf

import float_lab as fl
from float_lab.fields import grid_rounding
from float_lab.hdf5.raw import chunks
from float_lab.tools.cli import run

IRIS = Path(iris_sample_data.path)
FIELDS = {
    "A1B_north_america.nc": ("air_temperature", 0.05),
    "hybrid_height.nc": ("air_potential_temperature", 0.005),
    "space_weather.nc": ("Ne", 0.01),
    "ostia_monthly.nc": ("surface_temperature", 0.05),
    "orca2_votemper.nc": ("votemper", 0.01),
}
pytestmark = pytest.mark.filterwarnings(
    "ignore:WARNING", "ignore:The .phony_dims", "ignore:invalid value encountered in cast"
)


def smooth(*shape, dtype="f4", seed=0):
    axes = np.meshgrid(*(np.linspace(0, 3, n) for n in shape), indexing="ij", sparse=True)
    return (288 + 9 * sum(map(np.sin, axes)) + np.random.default_rng(seed).normal(0, 0.05, shape)).astype(dtype)


def write(path, values, attrs=None, **options):
    with netCDF4.Dataset(path, "w") as file:
        dims = [file.createDimension(name, n).name for name, n in zip("vwxyz"[::-1], values.shape, strict=False)]
        variable = file.createVariable("t", values.dtype, dims, **options)
        variable.set_auto_maskandscale(False)
        variable.setncatts(attrs or {})
        variable[:] = values
    return path


def read(path, name="t"):
    with netCDF4.Dataset(path) as file:
        return np.ma.asarray(file[name][:])


def assert_within(before, after, absolute=math.inf, relative=None):
    """The same cells are masked, NaN and infinite, and every other is within the bounds."""
    assert np.array_equal(np.ma.getmaskarray(before), np.ma.getmaskarray(after))
    x, y = (np.ma.asarray(each).compressed().astype(np.longdouble) for each in (before, after))
    finite = np.isfinite(x)
    assert np.array_equal(x[~finite], y[~finite], equal_nan=True)
    error = abs(x[finite] - y[finite])
    assert (error <= absolute).all() and (relative is None or (error <= relative * abs(x[finite])).all())


def by_hand(dataset):
    """What a reader without CF's rules must do."""
    raw, attrs = np.asarray(dataset[...]), dataset.attrs
    values = raw * np.float64(attrs.get("scale_factor", 1)) + np.float64(attrs.get("add_offset", 0))
    return np.ma.masked_array(values, raw == attrs.get("_FillValue", np.nan))


def by_ncdump(path, name, shape):
    text = subprocess.run(["ncdump", "-p", "9,17", "-v", name, path], capture_output=True, text=True, check=True).stdout
    cells = re.search(rf"\n {name} =(.*?);", text.split("\ndata:\n")[1], re.S)[1].split(",")
    raw = np.ma.masked_invalid(np.array([cell.replace("_", "nan") for cell in cells], float)).reshape(shape)
    with netCDF4.Dataset(path) as file:
        raw, attrs = raw.astype(file[name].dtype), file[name].__dict__
    return raw * np.float64(attrs.get("scale_factor", 1)) + np.float64(attrs.get("add_offset", 0))


def every_reader(path, name):
    yield (found := read(path, name))
    for engine in ("netcdf4", "h5netcdf"):
        with xarray.open_dataset(path, engine=engine, decode_times=False) as dataset:
            yield np.ma.masked_invalid(dataset[name].values)
    with h5py.File(path) as file:
        yield by_hand(file[name])
    with pyfive.File(str(path)) as file:
        yield by_hand(file[name])
    if sys.platform != "win32":
        yield by_ncdump(path, name, found.shape)


def bit_rounded_size(values, bound):
    """Bytes after bit rounding with the fewest bits that keep the bound, shuffle and zlib, in one chunk."""
    kept = math.frexp(abs(values).max())[1] - math.frexp(bound)[1]
    fraction, exponent = np.frexp(values.filled())
    rounded = np.where(values.mask, values.filled(), np.ldexp(np.rint(np.ldexp(fraction, kept)), exponent - kept))
    assert_within(values, np.ma.masked_array(rounded, values.mask), bound)
    return len(zlib.compress(rounded.reshape(-1, 1).view("u1").T.copy(), 6))


@pytest.mark.parametrize("file", FIELDS)
def test_real_fields_read_right_everywhere(tmp_path, file):
    (name, bound), out = FIELDS[file], tmp_path / "out.nc"
    report, before = fl.convert(IRIS / file, out, abs_error=bound), read(IRIS / file, name)
    first, *others = every_reader(out, name)
    assert_within(before, first, bound)
    for found in [*others, np.ma.masked_invalid(fl.load(out)[name])]:
        assert_within(first, found, 0)
    found = fl.diff(IRIS / file, out)[name]
    assert found.max_abs == report[name].stats.max_error <= bound and not found.mask_changed
    with netCDF4.Dataset(IRIS / file) as old, netCDF4.Dataset(out) as new:
        assert new[name].quantization_maximum_absolute_error == bound and new[name].dimensions == old[name].dimensions
        assert new[name].chunking() == (old[name].chunking() or new[name].chunking())
        for other in old.variables.keys() - {change.name for change in report if change.bound}:
            assert np.array_equal(old[other][:], new[other][:])
    assert report.target_size < report.source_size / 2


@pytest.mark.parametrize(("compress", "gain"), [(None, 1.3), ("szip", 1.5), ("sz3", 2)])
def test_real_fields_are_smaller_than_bit_rounding(tmp_path, compress, gain):
    ratios = []
    for file, (name, bound) in FIELDS.items():
        options = {"abs_error": {name: bound}, "compress": compress, "rechunk": True, "overwrite": True}
        report = fl.convert(IRIS / file, tmp_path / "out.nc", **options)
        with h5py.File(tmp_path / "out.nc") as written:
            assert_within(before := read(IRIS / file, name), by_hand(written[name]), bound)
            ratios.append(bit_rounded_size(before, bound) / written[name].id.get_storage_size())
        assert compress is None or any(compress in text for _, text in report.summary())
    assert min(ratios) > 1 and np.exp(np.log(ratios).mean()) > gain


@pytest.mark.parametrize("file", ["A1B_north_america.nc", "ostia_monthly.nc"])
@pytest.mark.parametrize("asked", [{"format": "fp16"}, {"format": "tf32"}, {"rel_error": 1e-3}])
def test_formats_and_relative_bounds_read_right_everywhere(tmp_path, file, asked):
    name, out = FIELDS[file][0], tmp_path / "out.nc"
    fl.convert(IRIS / file, out, only=name, **asked)
    for found in every_reader(out, name):
        assert_within(read(IRIS / file, name), found, relative=1e-3)
    with h5py.File(out) as written:
        standard = [h5py.h5t.IEEE_F32LE, h5py.h5t.STD_I16LE, h5py.h5t.STD_I8LE]
        assert written[name].id.get_type() in standard and written[name].compression == "gzip"
    with fl.open(out) as written:
        assert "rel_error" in asked or written[name].stored_as == asked["format"]


H5WASM = """
const h5wasm = await import("h5wasm/node"); await h5wasm.ready;
const [path, name] = process.argv.slice(1), dataset = new h5wasm.File(path, "r").get(name);
const attrs = Object.entries(dataset.attrs).filter(([key]) => /^(scale_factor|add_offset|_FillValue)$/.test(key));
console.log(JSON.stringify([[...dataset.value], attrs.map(([key, each]) => [key, each.value[0] ?? each.value])]));
"""


@pytest.mark.slow
def test_h5wasm_reads_right(tmp_path):
    subprocess.run(["npm", "install", "--silent", "--prefix", tmp_path, "h5wasm"], check=True)
    for file, (name, bound) in FIELDS.items():
        for asked in ({"abs_error": bound}, {"rel_error": 0.01}, {"format": "fp16"}, {"format": "bf16"}):
            fl.convert(IRIS / file, out := tmp_path / "out.nc", only=name, overwrite=True, **asked)
            command = ["node", "--input-type=module", "-e", H5WASM, out, name]
            raw, attrs = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout)
            raw, attrs, expected = np.array(raw, float), dict(attrs), read(out, name).ravel()
            values = raw * attrs.get("scale_factor", 1) + attrs.get("add_offset", 0)
            assert_within(expected, np.ma.masked_array(values, raw == attrs.get("_FillValue", np.nan)), 0)


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(i, marks=pytest.mark.slow) for i in range(12, 300))])
def test_random_netcdf_files(tmp_path, seed):
    rng, source, out = np.random.default_rng(seed), tmp_path / "in.nc", tmp_path / "out.nc"
    random_netcdf(source, rng)
    absolute, relative = [(0.01, None), (None, 0.003), (0.3, 0.01), (1e-9, None)][seed % 4]
    compress = [None, "szip", "zstd", "sz3", "none"][seed % 5]
    report = fl.convert(source, out, abs_error=absolute, rel_error=relative, compress=compress)
    for change in report:
        if change.bound and change.compression != "sz3":
            assert_within(read(source, change.name), read(out, change.name), absolute or math.inf, relative)
    for name, found in fl.diff(source, out).changed.items():
        assert report[name].bound and not (found.mask_changed or found.nan_changed)
        assert found.max_abs <= (absolute or math.inf) and found.max_rel <= (relative or math.inf)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("compress", [None, "sz3"])
def test_values_at_every_scale(tmp_path, dtype, compress):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    for centre, spread, bound in [
        (0, 1, 0.5),
        (1e6, 1, 0.1),
        (-1e6, 300, 0.011),
        (0, limits.max / 9, limits.max / 1e3),
        (limits.max * 0.97, limits.max / 300, limits.max / 50),
        (0, limits.tiny, limits.tiny / 100),
        (288, 1, 1e-7),
        (0, 1e4, 0.3),
    ]:
        values = (centre + spread * rng.uniform(-8, 8, (40, 50))).astype(dtype)
        options = {"compress": compress, "overwrite": True}
        fl.convert(write(tmp_path / "in.nc", values), out := tmp_path / "out.nc", abs_error={"t": bound}, **options)
        assert_within(values, fl.load(out)["t"], bound)
        with h5py.File(out) as file:
            assert_within(values, by_hand(file["t"]), bound)


@pytest.mark.parametrize("out", ["out.nc", "out.h5"])
@pytest.mark.parametrize("compress", [None, "szip", "sz3"])
def test_special_values_are_kept(tmp_path, out, compress):
    values = smooth(30, 40) - 288
    values[0, :7] = [np.nan, np.inf, -np.inf, 0, -999, -999.001, 1e-42]
    source = write(tmp_path / "in.nc", values, fill_value=-999)
    for absolute, relative in [(0.05, None), (None, 0.01)]:
        report = fl.convert(
            source, tmp_path / out, abs_error=absolute, rel_error=relative, compress=compress, overwrite=True
        )
        assert_within(read(source), read(tmp_path / out), absolute or math.inf, relative)
        assert compress != "sz3" or "zip, because sz3" in report.notes[0]


@pytest.mark.parametrize("marker", [np.nan, -999, 0, 1e20])
@pytest.mark.parametrize(("compress", "encoding"), [("gzip", "packed"), ("szip", "packed"), ("sz3", "float32")])
def test_a_land_mask_does_not_cost_the_best_encoding(tmp_path, marker, compress, encoding):
    values = smooth(20, 60, 80)
    values[:, 20:40, 10:50] = marker
    source = write(tmp_path / "in.nc", values, fill_value=marker)
    change = fl.convert(source, tmp_path / "out.nc", abs_error=0.05, compress=compress)["t"]
    assert change.after.startswith(encoding) and change.compression == compress
    with xarray.open_dataset(tmp_path / "out.nc", engine="h5netcdf") as dataset:
        assert_within(read(source), np.ma.masked_invalid(dataset.t.values), 0.05)


def test_sz3_is_not_given_what_ends_the_process(tmp_path):
    report = fl.convert(
        write(tmp_path / "in.nc", smooth(3, 4, 5, 6, 7)), tmp_path / "out.nc", abs_error=0.1, compress="sz3"
    )
    assert report["t"].compression in ("gzip", "szip") and "shape of its chunks" in report.notes[0]


def test_zero_and_the_valid_range_survive_packing(tmp_path):
    values = np.clip(smooth(60, 80) - 290, 0, 10)
    attrs = {"valid_range": np.float32([0, 10]), "actual_range": np.float32([0, 10])}
    report = fl.convert(write(tmp_path / "in.nc", values, attrs), tmp_path / "out.nc", abs_error=0.03)
    assert report["t"].after.startswith("packed")
    assert_within(values, after := read(tmp_path / "out.nc"), 0.03)
    assert (after[values == 0] == 0).all() and after.min() == 0
    with netCDF4.Dataset(tmp_path / "out.nc") as file:
        assert file["t"].actual_range.tolist() == [after.min(), after.max()]
        assert file["t"].valid_range.dtype == file["t"].dtype


def test_packing_can_be_turned_down(tmp_path):
    line = ["convert", str(write(tmp_path / "in.nc", values := smooth(60, 80))), str(tmp_path / "out.nc")]
    assert run([*line, "--abs-error", "0.05", "--no-pack"]) == 0
    with h5py.File(tmp_path / "out.nc") as file:
        assert np.array_equal(file["t"], (values * 16).round() / 16)


def test_chunks_of_one_value_are_not_made_larger(tmp_path):
    source = IRIS / "SOI_Darwin.nc"
    assert "--rechunk" in fl.convert(source, tmp_path / "a.nc", abs_error=0.01).kept["SOI_Darwin"]
    assert fl.convert(source, tmp_path / "b.nc", abs_error=0.01, rechunk=True)["SOI_Darwin"].nbytes < 1776 * 1.2
    assert_within(read(source, "SOI_Darwin"), read(tmp_path / "b.nc", "SOI_Darwin"), 0.01)


def test_a_variable_that_is_shorter_than_its_axis_stays_masked_there(tmp_path):
    with netCDF4.Dataset(tmp_path / "in.nc", "w") as file:
        file.createDimension("time", None), file.createDimension("x", 5000)
        file.createVariable("time", "f8", "time")[:] = np.arange(12)
        file.createVariable("t", "f4", ("time", "x"))[:10] = smooth(10, 5000)
    for compress in ("gzip", "szip"):
        fl.convert(tmp_path / "in.nc", tmp_path / "out.nc", abs_error=0.05, compress=compress, overwrite=True)
        assert_within(read(tmp_path / "in.nc"), read(tmp_path / "out.nc"), 0.05)


@pytest.mark.parametrize("bound", [0.05, 0.5])
def test_xarray_can_join_and_shift_our_files_and_save_them_again(tmp_path, bound):
    sea, paths = xarray.load_dataset(IRIS / "ostia_monthly.nc")[["surface_temperature"]], []
    for start in range(0, 54, 9):
        fl.convert(sea.isel(time=slice(start, start + 9)), path := tmp_path / f"{start:02}.nc", abs_error=bound)
        paths.append(path)
    with xarray.open_mfdataset(paths) as joined:
        assert "scale_factor" in joined.surface_temperature.encoding
        joined.shift(time=1).to_netcdf(tmp_path / "all.nc")
    expected = np.ma.masked_invalid(sea.shift(time=1).surface_temperature.values)
    assert_within(expected, read(tmp_path / "all.nc", "surface_temperature"), bound)


@pytest.mark.parametrize("first", [{"abs_error": 0.05}, {"rel_error": 2e-4}])
def test_the_recorded_bound_of_a_second_conversion_is_true_of_the_first_source(tmp_path, first):
    fl.convert(write(tmp_path / "in.nc", values := smooth(90, 90)), tmp_path / "a.nc", **first)
    fl.convert(tmp_path / "a.nc", tmp_path / "b.nc", abs_error=0.13)
    with netCDF4.Dataset(tmp_path / "b.nc") as file:
        assert 0.13 < abs(file["t"][:] - values).max() <= file["t"].quantization_maximum_absolute_error < 0.2


def test_szip_leaves_kept_variables_no_larger(tmp_path):
    with netCDF4.Dataset(write(tmp_path / "in.nc", smooth(90, 90)), "a") as file:
        file.createVariable("kept", "f4", ("z", "y"), zlib=True)[:] = smooth(90, 90).round(1)
    kept = fl.convert(tmp_path / "in.nc", tmp_path / "out.nc", abs_error={"t": 0.05}, compress="szip")["kept"]
    assert kept.nbytes == kept.nbytes_before


def test_netcdf3_onto_itself(tmp_path):
    (path := tmp_path / "a.nc").write_bytes(old := (IRIS / "space_weather.nc").read_bytes())
    report = fl.convert(path, path, abs_error=0.01, overwrite=True)
    assert (report.source_size, report.target_size) == (len(old), path.stat().st_size)


def test_whole_numbers_and_constants_stay_exact(tmp_path):
    fl.save(tmp_path / "in.npz", data := {"count": smooth(40, 50).round(), "same": np.full((40, 50), 273.15)})
    fl.convert(tmp_path / "in.npz", tmp_path / "out.nc", abs_error=0.3)
    assert all(np.array_equal(read(tmp_path / "out.nc", name), data[name]) for name in data)


def test_patterns_and_what_is_spared(tmp_path):
    data = {"tas": smooth(40, 50), "pr": smooth(40, 50) * 1e-7, "ps": smooth(40, 50) * 350, "time": np.arange(99) / 7}
    fl.save(source := tmp_path / "in.npz", data)
    report = fl.convert(source, tmp_path / "a.nc", abs_error=0.05)
    assert report.kept == {"pr": "varies less than the bound", "time": "coordinate"}
    assert np.array_equal(read(tmp_path / "a.nc", "pr"), data["pr"])
    report = fl.convert(source, tmp_path / "b.nc", abs_error={"t?s": 9, "tas": 0.05}, rel_error={"pr": 1e-3})
    assert {change.name: change.bound for change in report} == {"tas": "±0.05", "pr": "±0.1%", "ps": None, "time": None}
    assert np.array_equal(read(tmp_path / "b.nc", "ps"), data["ps"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"abs_error": -1}, "from 0 up"),
        ({"abs_error": "0.1"}, "from 0 up"),
        ({"abs_error": math.nan}, "from 0 up"),
        ({"rel_error": 5}, "0.01 for 1%"),
        ({"abs_error": {"T": 1}}, "the nearest is 't'"),
        ({"abs_error": 1, "format": "bf16"}, "leave out the format"),
        ({"format": "bf16", "compress": "sz3"}, "needs a bound"),
        ({"abs_error": 1, "compress": "xz"}, "choose from gzip, szip"),
        ({"abs_error": 1, "compress": "szip", "gzip": 3}, "one or the other"),
        ({"abs_error": 1, "target": "out.npz"}, r"write \.nc or \.h5"),
    ],
)
def test_bad_requests_name_their_cause(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        fl.convert(write(tmp_path / "in.nc", smooth(9, 9)), tmp_path / options.pop("target", "out.nc"), **options)
    assert [path.name for path in tmp_path.iterdir()] == ["in.nc"]


def test_a_broken_bound_is_caught_before_the_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(grid_rounding.Grid, "encode", lambda self, values: values.round(0))
    with pytest.raises(fl.QuantizeError, match="Nothing was written"):
        fl.convert(write(tmp_path / "in.nc", smooth(30, 30)), tmp_path / "out.h5", abs_error=0.05)
    assert not (tmp_path / "out.h5").exists()


def test_bit_rounding_is_recorded_as_cf_says_and_equals_netcdfs(tmp_path):
    values = np.random.default_rng(0).gamma(0.3, 4, (50, 60)).astype("f4")
    fl.convert(write(tmp_path / "in.nc", values), tmp_path / "out.nc", rel_error=0.001)
    with netCDF4.Dataset(tmp_path / "out.nc") as file:
        bits, container = int(file["t"].quantization_nsb), file[file["t"].getncattr("quantization")]
        assert container.algorithm == "bitround" and container.implementation.startswith("float_lab version")
    theirs = read(write(tmp_path / "theirs.nc", values, significant_digits=bits, quantize_mode="BitRound"))
    assert bits == 9 and (read(tmp_path / "out.nc") != theirs).mean() < 0.001  # they differ on ties
    fl.convert(tmp_path / "out.nc", tmp_path / "again.nc", rel_error=0.1)
    with netCDF4.Dataset(tmp_path / "again.nc") as file:
        assert file["t"].quantization_nsb == 3


@pytest.mark.parametrize(
    "valid", [{}, {"valid_range": np.int16([-30000, 30000])}, {"valid_range": np.float32([150, 400])}]
)
def test_a_bound_on_a_packed_source_is_in_its_units(tmp_path, valid):
    raw = ((smooth(60, 80) - 280) / 0.001).clip(-29000, 29000).astype("i2")
    raw[:9] = -32767
    attrs = {"scale_factor": 0.001, "add_offset": 280.0, "missing_value": np.int16(-32767)} | valid
    source = write(tmp_path / "in.nc", raw, attrs, fill_value=-32767)
    expected = np.ma.masked_array(raw * 0.001 + 280, raw == -32767)
    assert np.array_equal(fl.load(source)["t"], raw)
    for out in (tmp_path / "out.nc", tmp_path / "out.h5"):
        assert fl.convert(source, out, abs_error=0.05)["t"].nbytes < raw.nbytes / 2
        assert_within(expected, read(out), 0.05)
        assert 0.02 < fl.diff(source, out)["t"].max_abs <= 0.05


@pytest.mark.parametrize("suffix", [".nc", ".h5", ".npz", ".safetensors"])
@pytest.mark.parametrize("asked", [{"format": "same"}, {"format": "fp32"}, {"format": "tf32"}, None])
def test_a_packed_result_is_a_source_like_any_other(tmp_path, suffix, asked):
    values = smooth(60, 80)
    values[:9] = -999
    fl.convert(write(tmp_path / "in.nc", values, fill_value=-999), packed := tmp_path / "packed.nc", abs_error=0.05)
    out, is_hdf5 = tmp_path / f"out{suffix}", suffix in (".nc", ".h5")
    if asked == {"format": "tf32"} and not is_hdf5:
        asked = {"format": "fp16"}
    fl.convert(packed, out, **asked, checksum=is_hdf5) if asked else fl.save(out, fl.load(packed))
    error = 0.125 if asked and asked["format"] in ("tf32", "fp16") else 0
    assert_within(read(packed), np.ma.masked_invalid(np.asarray(fl.load(out)["t"])), error)
    if suffix == ".nc":
        assert_within(read(packed), read(out), error)


def test_what_xarray_computes_from_our_files_loads_as_it_is(tmp_path):
    source = write(tmp_path / "in.nc", smooth(60, 80))
    for asked in ({"format": "bf16"}, {"format": "fp16"}, {"abs_error": 0.05}):
        fl.convert(source, tmp_path / "ours.nc", overwrite=True, **asked)
        with xarray.open_dataset(tmp_path / "ours.nc") as dataset:
            (third := dataset.t.copy(data=dataset.t.values / 3).drop_encoding()).to_netcdf(tmp_path / "theirs.nc")
        assert "float_lab" in third.attrs and np.array_equal(fl.load(tmp_path / "theirs.nc")["t"], third)


@pytest.mark.parametrize("fmt", ["fp16", "bf16", "tf32", "e4m3fn", "e2m1fn", "e8m0fnu", "e11m9"])
def test_a_format_in_netcdf_is_plain_floats_and_loads_as_itself(tmp_path, fmt):
    packed = fl.quantize(smooth(7, 9) / 100, fmt)
    fl.save(tmp_path / "a.h5", {"t": packed})
    fl.convert(tmp_path / "a.h5", tmp_path / "b.nc", "same")
    fl.convert(tmp_path / "b.nc", tmp_path / "c.h5", "same", checksum=True)
    with pyfive.File(str(tmp_path / "b.nc")) as file:
        assert file["t"].dtype in ("f4", "f8") and np.array_equal(file["t"][:], packed.dequantize())
    for name in ("b.nc", "c.h5"):
        loaded = fl.load(tmp_path / name)["t"]
        loaded = fl.Quantized.from_array(loaded) if fmt == "fp16" else loaded
        assert loaded.format == packed.format and np.array_equal(loaded.codes, packed.codes)


def test_a_netcdf_file_of_layout_version_1_still_opens(tmp_path):
    old = Path(__file__).parent / "data/layout_v1.nc"
    values = np.linspace(-6, 6, 60).reshape(6, 10)
    fl.convert(old, tmp_path / "new.nc", "same")
    for fmt in ("fp16", "bf16", "e4m3fn", "tf32"):
        expected = fl.round_to(values, fmt)
        with fl.open(old) as before, fl.open(tmp_path / "new.nc") as after, pyfive.File(str(after.path)) as plain:
            assert before[fmt].stored_as == after[fmt].stored_as == fmt
            assert all(np.array_equal(each[fmt][...], expected) for each in (before, after, plain))


SOURCES = {
    "gzip": {"compression": "gzip"},
    "lzf": {"compression": "lzf"},
    "szip": {"compression": "szip"},
    "zstd": hdf5plugin.Zstd(),
    "blosc": hdf5plugin.Blosc(),
    "none": {},
}


@pytest.mark.parametrize("codec", SOURCES)
@pytest.mark.parametrize("asked", [{"format": "bf16"}, {"format": "e4m3fn"}, {"abs_error": 0.05}])
def test_chunks_and_compression_are_kept(tmp_path, codec, asked):
    values = smooth(50, 70, 9) - 288
    with h5py.File(tmp_path / "in.h5", "w") as file:
        hdf5plugin.register("blosc")  # in place of netCDF4's, which h5py may have found first and cannot write with
        file.create_dataset("t", data=values, chunks=(16, 32, 4), **SOURCES[codec])
    report = fl.convert(tmp_path / "in.h5", tmp_path / "out.h5", **asked)
    with h5py.File(tmp_path / "out.h5") as file:
        expected = fl.round_to(values, asked["format"]) if "format" in asked else (values * 16).round() / 16
        assert file["t"].chunks == (16, 32, 4) and np.array_equal(file["t"], expected)
        filters = file["t"]._filters
    assert not ("nbit" in filters and len(filters) > 1)
    gives_way = codec == "blosc" or (codec == "szip" and asked != {"format": "bf16"})
    assert report["t"].compression == (
        "gzip" if gives_way or ("abs_error" in asked and codec == "none") else None if codec == "none" else codec
    )
    assert any("gzip" in note for note in report.notes) == gives_way and report.target_size < report.source_size


def test_the_command_reads_plugins_and_says_why_a_file_grew(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("t", data=np.tile(smooth(500), (400, 1)), **hdf5plugin.Zstd())
    command = [sys.executable, "-m", "float_lab", "convert", "in.h5", "out.npz", "-f", "fp16"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True, encoding="utf-8").stdout
    assert re.search("larger +fp32 became fp16 without the source's compression", said)


@pytest.mark.parametrize("asked", [{"format": "bf16"}, {"abs_error": 0.05}, {"format": "same", "gzip": 1}])
def test_chunks_for_time_series_are_kept_in_bounded_memory(tmp_path, monkeypatch, asked):
    monkeypatch.setattr(chunks.chunk_order, "__defaults__", (1 << 16,))
    values = smooth(100, 70, 90)
    report = fl.convert(write(tmp_path / "in.nc", values, chunksizes=(100, 8, 8)), tmp_path / "out.nc", **asked)
    with netCDF4.Dataset(tmp_path / "out.nc") as file:
        assert file["t"].chunking() == [100, 8, 8]
        assert_within(values, file["t"][:], asked.get("abs_error", 1 if report["t"].stats else 0))


@pytest.mark.slow
def test_a_large_field_in_time_series_chunks_needs_little_memory(tmp_path):
    with netCDF4.Dataset(tmp_path / "in.nc", "w") as file:
        dims = [file.createDimension(name, n).name for name, n in zip("tyx", (2000, 256, 256), strict=True)]
        variable = file.createVariable("v", "f4", dims, chunksizes=(2000, 16, 16))
        for y in range(0, 256, 16):
            variable[:, y : y + 16] = smooth(2000, 16, 256, seed=y)
    tracemalloc.start()
    fl.convert(tmp_path / "in.nc", tmp_path / "out.nc", abs_error=0.05)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * 256 * 256 * 4 / 2


def test_compare_predicts_convert(tmp_path, capsys):
    source, name = IRIS / "ostia_monthly.nc", "surface_temperature"
    found = fl.compare(source, abs_error=[0.01, 0.1])
    assert found[1].report.target_size == fl.convert(source, tmp_path / "out.nc", abs_error=0.1).target_size
    errors = (read(tmp_path / "out.nc", name).astype(float) - read(source, name))[27].filled(np.nan)
    assert np.array_equal(found[1].errors, errors, equal_nan=True) and found[0].bits > found[1].bits + 2
    line = ["compare", str(source), "--abs-error", f"{name}=0.01,0.1", "--json", "--plot", str(tmp_path / "p.png")]
    assert run(line) == 0 and json.load(io.StringIO(capsys.readouterr().out)) == found.records()
    assert (tmp_path / "p.png").stat().st_size > 10_000
    assert len(fl.compare(smooth(40, 50), rel_error=[1e-3, 1e-4], compress="szip")) == 2


def test_the_command_takes_bounds_and_formats_by_pattern(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    fl.save("in.npz", {name: smooth(32, 64) for name in ("a", "b", "c")})

    def changes(line, key):
        assert run(f"convert in.npz out.h5 --force --json {line}".split()) == 0
        return [change[key] for change in json.loads(capsys.readouterr().out)["tensors"]]

    assert changes("--abs-error a=0.5 --abs-error 0.1 --rel-error c=1%", "bound") == ["±0.5", "±0.1", "±0.1 and ±1%"]
    assert changes("--abs-error a=0.5,b=0.25", "bound") == ["±0.5", "±0.25", None]
    assert changes("-f q4_0 -f [bc]=q8_0 -f c=same", "after") == ["q4_0", "q8_0", "fp32"]
    assert run(["convert", "in.npz", "x.nc", "--abs-error", "1%"]) == 1 and "0.01, not" in capsys.readouterr().err


@pytest.mark.parametrize("fill", ["default", "off", "stated"])
@pytest.mark.parametrize("kind", ["i1", "u1", "u2", "u4"])
def test_a_packed_source_loses_no_cell_and_gains_none(kind, fill, tmp_path):
    stored = np.random.default_rng(0).integers(0, 100, (40, 40)).astype(kind)
    stored[0, 0] = netCDF4.default_fillvals[kind]
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        dims = [file.createDimension(name, 40) for name in "yx"]
        fill_value = {"default": None, "off": False, "stated": stored[0, 0]}[fill]
        (variable := file.createVariable("v", kind, dims, fill_value=fill_value))[:] = stored
        variable.scale_factor = 0.5
    assert not fl.convert(tmp_path / "a.nc", tmp_path / "b.nc", abs_error=2)["v"].kept
    with netCDF4.Dataset(tmp_path / "a.nc") as a, netCDF4.Dataset(tmp_path / "b.nc") as b:
        is_missing = fill == "stated" or stored.itemsize > 1  # every byte is data, unless an attribute says otherwise
        assert np.ma.count_masked(b["v"][:]) == is_missing and abs(a["v"][:] - b["v"][:]).max() <= 2
