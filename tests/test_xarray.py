"""Dask arrays, xarray's objects, and the files that xarray reads for us."""

import shutil
from pathlib import Path

import dask.array
import iris_sample_data
import netCDF4
import numpy as np
import pytest
import xarray

import float_lab as fl
from float_lab.tools.cli import run

pytestmark = pytest.mark.filterwarnings("ignore:.*(Zarr|Consolidated)")
IRIS = Path(iris_sample_data.path)


@pytest.fixture
def weather():
    rng, times = np.random.default_rng(0), np.datetime64("2020-01-01", "ns") + np.arange(12) * np.timedelta64(6, "h")
    tas = 288 + rng.normal(size=(12, 20, 30)).cumsum(2).astype("f4")
    tas[:, :4, :7] = np.nan
    lat = np.linspace(-80.123, 80.456, 20)
    return xarray.Dataset(
        {
            "tas": (("time", "lat", "lon"), tas, {"units": "K"}),
            "lat_bnds": (("lat", "side"), lat[:, None] + [-4.01, 4.01]),
            "is_land": (("lat", "lon"), np.isnan(tas[0])),
            "station": ("lat", np.array([f"ü{i}" for i in range(20)], object)),
        },
        {"time": times, "lat": ("lat", lat, {"bounds": "lat_bnds"}), "height": 2.001},
        {"title": "Weather"},
    )


def untouchable(chunk):
    raise AssertionError("it was computed")


@pytest.mark.parametrize("fmt", ["bf16", "e4m3fn", "tf32", "mxfp4", "q4_0", "nvfp4", "int8_row", "fp8_block128x128"])
@pytest.mark.parametrize("chunks", [-1, (2, 7, 70), (5, 3, 11)])
@pytest.mark.parametrize("rounding", [None, "stochastic"])
def test_the_result_does_not_depend_on_the_chunks(fmt, chunks, rounding):
    values = np.random.default_rng(0).normal(size=(5, 7, 70)).astype(">f4" if chunks == -1 else "f8")
    for axis in (None, 1):
        lazy = dask.array.from_array(values, chunks)
        rounded, expected = (fl.round_to(x, fmt, rounding, seed=3, axis=axis) for x in (lazy, values))
        assert (rounded.chunks, rounded.dtype) == (lazy.chunks, expected.dtype)
        assert np.array_equal(rounded.compute(scheduler="sync"), expected)


def test_nothing_is_computed_and_mistakes_show_at_once():
    lazy = dask.array.zeros((8, 64), chunks=4).map_blocks(untouchable, meta=np.empty((0, 0)))
    for fmt in ("bf16", "mxfp4"):
        assert isinstance(fl.round_to(xarray.DataArray(lazy), fmt, "stochastic").data, dask.array.Array)
    with pytest.raises(ValueError, match="bf17"):
        fl.round_to(lazy, "bf17")
    with pytest.raises(TypeError, match="complex"):
        fl.round_to(lazy.astype(complex), "bf16")


def test_without_a_seed_a_lazy_result_is_still_one_array():
    rounded = fl.round_to(dask.array.full(999, 1.003, chunks=100), "bf16", "stochastic")
    assert np.array_equal(rounded.compute(), rounded.compute()) and len(np.unique(rounded.compute())) == 2


def test_a_dataset_goes_to_zarr_with_only_its_fields_rounded(tmp_path, weather):
    weather.tas.attrs["quantization_nsb"] = 20
    weather.tas.encoding |= {"dtype": "i2", "scale_factor": 0.3, "_FillValue": -1}
    fl.round_to(weather.chunk(time=5), "fp16").to_zarr(tmp_path / "w.zarr")
    expected = weather.assign(tas=weather.tas.copy(data=weather.tas.values.astype("f2").astype("f4")))
    assert expected.tas.attrs.pop("quantization_nsb") and weather.tas.attrs["quantization_nsb"]
    xarray.testing.assert_identical(xarray.open_zarr(tmp_path / "w.zarr").load(), expected)
    xarray.testing.assert_identical(fl.round_to(weather.tas, "fp16"), expected.tas)


def test_markers_that_were_not_decoded_stay():
    raw = xarray.DataArray(np.float32([288.1, -999.9]), attrs={"_FillValue": np.float32(-999.9)})
    assert fl.round_to(raw, "bf16").values.tolist() == [288, np.float32(-999.9)]


def test_save_keeps_coordinates_and_attributes(tmp_path, weather):
    fl.save(tmp_path / "all.nc", weather.chunk(time=5), compress="gzip")
    fl.save(tmp_path / "one.nc", weather.tas)
    xarray.testing.assert_identical(xarray.load_dataset(tmp_path / "all.nc"), weather)
    xarray.testing.assert_equal(xarray.load_dataarray(tmp_path / "one.nc"), weather.tas)


@pytest.mark.parametrize("name", ["a.h5", "a.safetensors", "a.npy", "a.nc"])
def test_save_computes_a_dask_array_a_few_chunks_at_a_time(tmp_path, monkeypatch, name):
    ramp, sizes = dask.array.arange(9 << 20, chunks=1 << 20, dtype="f4").reshape(9 << 10, 1 << 10), []
    compute = dask.array.Array.compute
    monkeypatch.setattr(
        dask.array.Array, "compute", lambda self, **how: sizes.append(self.size) or compute(self, **how)
    )
    fl.save(tmp_path / name, xarray.DataArray(ramp, name="a") if name == "a.nc" else ramp)
    assert max(sizes, default=0) <= 4 << 20 and np.array_equal(fl.load(tmp_path / name)["a"], compute(ramp))


def write_source(weather, folder, kind):
    if kind.startswith("NETCDF3"):
        weather.to_netcdf(folder / "in.nc", format=kind, unlimited_dims=["time"])
        return folder / "in.nc"
    weather.chunk(time=5, lon=16).to_zarr(folder / "in.zarr", zarr_format=int(kind[-1]))
    return folder / "in.zarr"


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "zarr2", "zarr3"])
def test_netcdf3_and_zarr_are_sources(tmp_path, weather, kind, capsys):
    source = write_source(weather, tmp_path, kind)
    fl.convert(source, tmp_path / "same.nc", "same")
    report = fl.convert(source, tmp_path / "small.nc", abs_error=0.05)
    fl.convert(source, tmp_path / "half.nc", "fp16")
    for engine in ("netcdf4", "h5netcdf"):
        xarray.testing.assert_identical(xarray.load_dataset(tmp_path / "same.nc", engine=engine), weather)
        for name, error in (("small.nc", 0.05), ("half.nc", 0.125)):
            found = xarray.load_dataset(tmp_path / name, engine=engine)
            del found.attrs["float_lab"]
            xarray.testing.assert_identical(found.drop_vars("tas"), weather.drop_vars("tas"))
            xarray.testing.assert_allclose(found.tas, weather.tas, rtol=0, atol=error)
    with netCDF4.Dataset(tmp_path / "small.nc") as file:
        assert file["tas"].chunking() == [5, 20, 16] if "zarr" in kind else file.dimensions["time"].isunlimited()
    assert {each.path for each in fl.diff(source, tmp_path / "same.nc").others} <= {"station"}  # text has many types
    assert [*fl.diff(source, tmp_path / "small.nc").changed] == ["tas"]
    assert report.source_size == sum(each.stat().st_size for each in [source, *source.rglob("*")] if each.is_file())
    assert fl.compare(source, "fp16")[0].tensors.keys() == {"tas"}
    assert run(["info", str(source)]) == 0 and "lat_bnds" in capsys.readouterr().out


def test_groups_of_a_zarr_store(tmp_path, weather):
    tree = xarray.DataTree.from_dict({"/": weather.drop_vars("tas"), "/run/1": weather[["tas"]]})
    tree["run"].attrs["settings"] = {"steps": 3}
    tree.to_zarr(tmp_path / "in.zarr")
    fl.convert(tmp_path / "in.zarr", tmp_path / "out.nc", abs_error={"run": 0.1})
    with xarray.open_datatree(tmp_path / "out.nc") as found:
        xarray.testing.assert_allclose(found["run/1"].tas, weather.tas, rtol=0, atol=0.1)
        assert found["run"].attrs["settings"] == '{"steps": 3}'


def test_damaged_sources_are_refused(tmp_path, weather):
    (tmp_path / "cut.nc").write_bytes((IRIS / "space_weather.nc").read_bytes()[:100_000])
    with pytest.raises(ValueError, match="truncated"):
        fl.convert(tmp_path / "cut.nc", tmp_path / "out.nc", "same")
    store = write_source(weather, tmp_path, "zarr2")
    shutil.copy(store / ".zgroup", store / "tas/0.0.0")
    with pytest.raises(ValueError, match="variable 'tas'"):
        fl.convert(store, tmp_path / "out.nc", "same")
    assert not (tmp_path / "out.nc").exists()


@pytest.mark.slow
def test_a_cluster_rounds_and_converts(tmp_path, weather):
    from dask.distributed import Client

    sources = sorted(IRIS.glob("NEMO/*.nc"))
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
        lazy = fl.round_to(weather.tas.chunk(lon=7), "bf16", "stochastic", seed=1)
        assert np.array_equal(lazy, fl.round_to(weather.tas.values, "bf16", "stochastic", seed=1), equal_nan=True)
        reports = client.gather(
            client.map(fl.convert, sources, [tmp_path / each.name for each in sources], abs_error=0.01)
        )
    assert [0 < fl.diff(r.source, r.target)["tos"].max_abs <= 0.01 for r in reports] == [True] * 3
