"""What `convert` promises about errors, reports and what it keeps, each on the input that once broke it."""

import json
import os
import pickle

import h5py
import judges
import netCDF4
import numpy as np
import pytest
import random_files
import xarray
from checkpoints import normal, same
from safetensors.numpy import save_file

import float_lab as fl
from float_lab.conversion import plan

pytestmark = pytest.mark.filterwarnings("ignore:numpy.ndarray size changed", "error::RuntimeWarning")


def netcdf(path, values, fill=None, dtype="f4", **attrs):
    with netCDF4.Dataset(path, "w") as file:
        names = [file.createDimension(f"d{i}", length).name for i, length in enumerate(np.shape(values))]
        file.createVariable("v", dtype, names, fill_value=fill).setncatts(attrs)
        file["v"].set_auto_maskandscale(False)
        file["v"][...] = values
    return path


def read(path, name="v"):
    with netCDF4.Dataset(path) as file:
        return file[name][...]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.nc"


@pytest.mark.parametrize("fill", [None, -9999, 1e20, np.nan])
@pytest.mark.parametrize("size", [8, 64, 700])
def test_the_bound_is_relative_to_the_spread(tmp_path, out, fill, size):
    kelvin = np.random.default_rng(0).uniform(287.3, 289.1, (size, size)).astype("f4")
    report = fl.convert(netcdf(tmp_path / "in.nc", kelvin, fill), out, max_error=0.01)
    assert 0 < judges.error_over_std(kelvin, read(out)) == pytest.approx(report["v"].stats.rms_over_std)
    assert report["v"].stats.rms_over_std <= 0.01


@pytest.mark.parametrize("number, after", [(288.1, "fp32"), (288, "e4m3fn")])
def test_a_constant_stays_exact(tmp_path, out, number, after):
    assert fl.convert(netcdf(tmp_path / "in.nc", np.full((9, 9), number)), out, max_error=0.5)["v"].after == after
    assert same(read(out), np.full((9, 9), number, "f4"))


@pytest.mark.parametrize("name", ["o.h5", "o.nc", "o.safetensors", "o.safetensors.index.json", "o.npz", "o.npy"])
def test_a_wrong_plan_is_caught_before_the_commit(tmp_path, monkeypatch, name):
    np.save(tmp_path / "w.npy", normal(64, 64))
    (tmp_path / name).write_bytes(b"old")
    monkeypatch.setattr(plan, "is_accurate", lambda tensor, bound: True)
    with pytest.raises(fl.QuantizeError, match=r"as stored in fp16, its error is 0\.0002.* the bound is 1e-05"):
        fl.convert(tmp_path / "w.npy", tmp_path / name, "fp16", max_error=1e-5, overwrite=True)
    assert (tmp_path / name).read_bytes() == b"old" and len(os.listdir(tmp_path)) == 2


def test_a_bound_never_clamps_an_infinity(tmp_path):
    np.save(tmp_path / "w.npy", x := np.r_[normal(63), np.inf].reshape(8, 8))
    fl.convert(tmp_path / "w.npy", tmp_path / "o.h5", max_error=0.3, saturate=True)
    assert np.asarray(fl.load(tmp_path / "o.h5")["w"])[-1, -1] == x[-1, -1]


def test_the_smallest_tensors_are_kept_under_a_bound(tmp_path):
    model = {"w": normal(1024, 512), "head": normal(16, 64), **{f"norm{i}": 1 + normal(64, seed=i) for i in range(8)}}
    save_file(model, tmp_path / "m.safetensors")
    report = fl.convert(tmp_path / "m.safetensors", tmp_path / "o.h5", max_error=0.1)
    assert report.kept == {f"norm{i}": "too small to matter" for i in range(8)}
    assert fl.convert(tmp_path / "m.safetensors", tmp_path / "p.h5", max_error=0.1, only="norm3")["norm3"].stats


@pytest.mark.posix
def test_a_bound_picks_only_what_torch_opens(tmp_path):
    from safetensors.torch import load_file

    np.savez(tmp_path / "m.npz", w=normal(64, 64), halves=normal(64, 64).round() / 2)
    fl.convert(tmp_path / "m.npz", tmp_path / "o.safetensors", max_error=0.1)
    for name, tensor in load_file(tmp_path / "o.safetensors").items():
        assert same(tensor.float(), fl.load(tmp_path / "o.safetensors")[name]) and tensor.element_size() == 1
    assert fl.convert(tmp_path / "m.npz", tmp_path / "p.safetensors", "e2m3", max_error=0.1)["w"].after == "e2m3fn"


@pytest.mark.parametrize("fmt", ["fp16", "bf16", "e5m2"])
def test_compare_predicts_convert(tmp_path, out, fmt):
    random_files.random_netcdf(tmp_path / "in.nc", np.random.default_rng(3))
    row, report = fl.compare(tmp_path / "in.nc", fmt)[0], fl.convert(tmp_path / "in.nc", out, fmt)
    assert row.kept == {name: why for name, why in report.kept.items() if why != "not floats"} and "time" in row.kept
    assert row.tensors.keys() == {change.name for change in report if change.stats}
    for name, stats in row.tensors.items():
        assert vars(stats) == pytest.approx(vars(report[name].stats))
    assert "no scaled scheme" in str(fl.compare(tmp_path / "in.nc", "mxfp8"))


def test_compare_predicts_the_size_of_a_checkpoint(tmp_path):
    save_file({"w": normal(64, 64), "b": normal(64), "lr": np.array(0.1)}, tmp_path / "m.safetensors")
    for row in fl.compare(tmp_path / "m.safetensors", ["q4_0", "bf16"]):
        report = fl.convert(tmp_path / "m.safetensors", tmp_path / f"{row.format}.h5", row.format)
        assert row.hdf5_nbytes == sum(change.nbytes for change in report) and row.kept == report.kept


def test_sizes_are_those_on_disk(tmp_path):
    np.save(tmp_path / "x.npy", np.tile(normal(64), (512, 1)))
    report = fl.convert(tmp_path / "x.npy", tmp_path / "o.h5", "tf32", gzip=4)
    with h5py.File(tmp_path / "o.h5") as file:
        assert report["x"].nbytes == file["x"].id.get_storage_size() < 2000
    assert f"{8 * report['x'].nbytes / 32768:.4g} bits a value on disk" in str(report)


@pytest.mark.parametrize("fmt", ["fp16", "bf16", "e4m3fn", "e2m1"])
@pytest.mark.parametrize("fill", [None, False, 1e20, -9999, 0, 2.01, np.nan, np.inf])
def test_any_fill_value_masks_the_same_cells(tmp_path, out, fmt, fill):
    values = np.float32(
        [[1.1, 2.0, -3.3], [0.6, netCDF4.default_fillvals["f4"] if fill is None or fill is False else fill, 1e-9]]
    )
    report = fl.convert(netcdf(tmp_path / "in.nc", values, fill), out, fmt)
    assert read(out).mask.tolist() == [[False] * 3, [False, True, False]] and report["v"].stats.count == 5
    assert same(read(out).compressed(), fl.round_to(np.delete(values, 4), fmt))
    with xarray.open_dataset(out) as data:
        assert same(np.isnan(data["v"]), read(out).mask)


def test_a_moved_marker_does_not_hide_an_overflow(tmp_path, out):
    with pytest.raises(fl.QuantizeError, match=r"70000 .*overflows"):
        fl.convert(netcdf(tmp_path / "in.nc", [[7e4, 1e20], [1, 2]], 1e20), out, "fp16")
    fl.convert(tmp_path / "in.nc", out, "fp16", saturate=True)
    assert read(out).tolist() == [[65504, None], [1, 2]]


def test_cells_outside_the_valid_range_stay_outside(tmp_path, out):
    values = [[100.2, 100.1, 1e20], [-1e-30, 0, 5]]
    fl.convert(netcdf(tmp_path / "in.nc", values, valid_range=np.float32([0, 100.1])), out, "fp16")
    assert read(out).mask.tolist() == [[True, False, True], [True, False, False]]


def test_markers_survive_a_detour_through_safetensors(tmp_path, out):
    source = netcdf(tmp_path / "in.nc", [[1.1, 1e20], [3, 4]], 1e20, units="K")
    fl.convert(source, tmp_path / "a.safetensors", "bf16")
    fl.convert(tmp_path / "a.safetensors", tmp_path / "b.npz", "fp16")
    fl.convert(tmp_path / "b.npz", out, "same")
    assert read(out).mask.tolist() == [[False, True], [False, False]] and fl.open(out)["v"].attrs["units"] == "K"


AXES = {
    "timestamps": 3600 + np.arange(1000) / 1000,
    "falling": np.linspace(1000, 990, 500, dtype="f4"),
    "with gaps": np.where(np.arange(999) % 7, 1.7e9 + np.arange(999), np.nan),
    "station ids": np.random.default_rng(0).permutation(20_000).astype("f4"),
    "sparse ids": np.random.default_rng(0).permutation(40) * 1001.0 + 1,
}


@pytest.mark.parametrize(
    "asked", [{"format": "bf16"}, {"format": "e4m3fn"}, {"format": "nvfp4"}, {"max_error": 0.1}], ids=str
)
@pytest.mark.parametrize("shape", [(-1,), (-1, 1), (1, -1), (1, 1, -1)], ids=str)
def test_axes_and_indices_are_known_by_what_they_hold(tmp_path, shape, asked):
    fl.save(tmp_path / "in.h5", {name: values.reshape(shape) for name, values in AXES.items()} | {"w": normal(4, 32)})
    assert fl.convert(tmp_path / "in.h5", tmp_path / "out.h5", **asked)["w"].stats
    for name, values in AXES.items():
        after = np.ravel(fl.load(tmp_path / "out.h5")[name])
        assert np.unique(after).size == np.unique(values).size and ("ids" not in name or same(after, values))


def test_what_cf_names_is_spared(tmp_path, out):
    grid = (("y", "x"), 1000 + normal(5, 6))
    data = xarray.Dataset(
        {"t": (*grid, {"cell_measures": "area: area"}), "area": grid, "q": (*grid, {"flag_masks": [1, 2]})}
    )
    data.to_netcdf(tmp_path / "in.nc")
    assert fl.convert(tmp_path / "in.nc", out, "bf16").kept == {"area": "coordinate", "q": "coordinate"}


@pytest.mark.parametrize("name", ["out.nc", "out.safetensors"])
def test_a_claim_of_precision_is_true_or_gone(tmp_path, name):
    with netCDF4.Dataset(tmp_path / "in.nc", "w") as file:
        file.createDimension("x", 50)
        for key in ("v", "kept"):
            file.createVariable(key, "f4", "x", significant_digits=16, quantize_mode="BitRound")[:] = normal(50)
            file[key].quantization_nsb = 16
    report = fl.convert(tmp_path / "in.nc", tmp_path / name, "bf16", keep="kept")
    with fl.open(tmp_path / name) as file:
        assert "quantiz" not in str(file["v"].attrs).lower() and file["kept"].attrs["quantization_nsb"] == 16
    assert "v has no quantization_nsb" in str(report)


def test_unwritten_chunks_stay_unwritten(tmp_path):
    with h5py.File(source := tmp_path / "in.h5", "w") as file:
        for name, side in {"small": 2000, "huge": 1_000_000}.items():
            file.create_dataset(name, (side, side + 50), "f4", chunks=(100, 100), fillvalue=-9999)
            file[name][300:400, -100:] = normal(100, 100)
    for asked in ({"format": "tf32"}, {"format": "same", "gzip": 1}, {"max_error": 0.01}, {"format": "q4_0"}):
        fl.convert(source, tmp_path / "out.h5", overwrite=True, **asked)
        assert (tmp_path / "out.h5").stat().st_size < source.stat().st_size + 5000
        with h5py.File(tmp_path / "out.h5") as file:
            assert judges.error_over_std(normal(100, 100), file["huge"][300:400, -100:]) < 0.01
            assert (file["huge"][290:300, -100:] == file["huge"].fillvalue).all() and file["huge"].fillvalue < -9000
        found = fl.diff(source, tmp_path / "out.h5")["huge"]
        assert found.rms_over_std < 0.01 and not found.mask_changed
    assert fl.compare(source, "fp16")[0].stats.count == 20_000


def test_a_dataset_that_grows_shows_its_fill_value(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("x", data=normal(3001, 101), maxshape=(None, 101), fillvalue=-9984)
    fl.convert(tmp_path / "in.h5", tmp_path / "out.h5", "tf32")
    with h5py.File(tmp_path / "out.h5", "r+") as file:
        file["x"].resize(3100, axis=0)
        assert (file["x"][3001:] == -9984).all()


def test_references_to_what_is_gone_are_reported(tmp_path):
    with h5py.File(source := tmp_path / "in.h5", "w") as file:
        file["gone"], file["w"] = np.ones(9), normal(4, 4)
        file["refs"] = np.array([file["gone"].ref, file["w"].ref], h5py.ref_dtype)
        file.attrs["part"] = file["gone"].regionref[1:3]
        random_files.add_raw(file, "quad", random_files.quad(), np.ones((1, 16), np.uint8), True)
        del file["gone"]
    assert fl.compare(source, "bf16")[0].tensors.keys() == {"w"} and len(fl.load(source)) == 2
    report = fl.convert(source, tmp_path / "out.h5", "bf16")
    assert len(report.losses) == 2 and "left out" in str(report) and json.loads(report.to_json())["losses"]
    with h5py.File(tmp_path / "out.h5") as file:
        assert not file["refs"][0] and file[file["refs"][1]] == file["w"]
    with pytest.raises(ValueError, match="onto itself would lose a reference"):
        fl.convert(source, source, "bf16", overwrite=True)


def test_what_a_flat_file_cannot_hold_is_named(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w", userblock_size=512) as file:
        file["w"], file["type"], file["soft"] = normal(4, 4), np.dtype("i2"), h5py.SoftLink("w")
        file.create_group("empty")
        file["w"].attrs["self"] = file["w"].ref
        fl.write_tensor(file, "packed", fl.quantize(normal(4, 32), "mxfp4"))
    report = fl.convert(tmp_path / "in.h5", tmp_path / "out.npz", "same")
    for words in ("user block", "named type type", "link soft", "empty group empty", "attribute w/self"):
        assert any(words in loss for loss in report.losses)
    assert report.notes == ["packed is fp32, as the output cannot hold it in mxfp4"]


def test_other_files_are_still_found_from_another_folder(tmp_path):
    fl.save(tmp_path / "part.h5", {"x": normal(4)})
    (elsewhere := tmp_path / "elsewhere").mkdir()
    with h5py.File(tmp_path / "linked.h5", "w") as file:
        file["x"] = h5py.ExternalLink("part.h5", "x")
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        file["own"] = normal(4)
        for name, place in {"x": ("part.h5", "x"), "view": (".", "own")}.items():
            (layout := h5py.VirtualLayout((4,), "f4"))[:] = h5py.VirtualSource(*place, (4,))
            file.create_virtual_dataset(name, layout)
    with pytest.raises(ValueError, match=r"'x': it is a virtual dataset .*--follow-external"):
        fl.convert(tmp_path / "virtual.h5", elsewhere / "a.h5", "same")
    with pytest.raises(ValueError, match="which the output would replace"):
        fl.convert(tmp_path / "linked.h5", tmp_path / "part.h5", "same", overwrite=True)
    fl.convert(tmp_path / "virtual.h5", elsewhere / "a.h5", "same", follow_external=True)
    fl.convert(tmp_path / "linked.h5", elsewhere / "b.h5", "bf16")
    fl.convert(tmp_path / "virtual.h5", tmp_path / "c.h5", "bf16")
    for path, name in [
        (elsewhere / "a.h5", "x"),
        (elsewhere / "b.h5", "x"),
        (tmp_path / "c.h5", "x"),
        (tmp_path / "c.h5", "view"),
    ]:
        with h5py.File(path) as file:
            assert same(file[name], normal(4))


@pytest.mark.parametrize("how", ["open", "load", "some", "writer", "xarray"])
def test_saving_keeps_what_gives_the_numbers_their_meaning(tmp_path, out, how):
    source = netcdf(tmp_path / "in.nc", [1500, -1], -1, "i2", scale_factor=0.01, add_offset=273.0)
    with fl.open(source) as file, xarray.open_dataset(source) as data:
        if how == "writer":
            with fl.Writer(out) as writer:
                writer["v"] = file["v"]
        else:
            given = {
                "open": file,
                "load": fl.load(source),
                "some": {"v": file["v"]},
                "xarray": data.assign_coords(d0=[5, 7]),
            }
            fl.save(out, pickle.loads(pickle.dumps(given[how])))
    assert read(out).tolist() == [288, None] and (how != "xarray" or read(out, "d0").tolist() == [5, 7])
    assert sorted(os.listdir(tmp_path)) == ["in.nc", "out.nc"]


def test_a_replaced_tensor_does_not_inherit_a_scale(tmp_path, out):
    loaded = fl.load(netcdf(tmp_path / "in.nc", [1500], None, "i2", scale_factor=0.01))
    loaded["v"] = loaded["v"] * 0.01
    fl.save(out, loaded)
    assert read(out).tolist() == [15]


@pytest.mark.parametrize("suffix", [".nwb", ".mat", ".H5AD"])
def test_an_output_may_have_the_suffix_of_its_source(tmp_path, suffix):
    fl.save(tmp_path / "in.h5", {"approx.": normal(4, 4), "g./..": [1]})
    fl.convert((tmp_path / "in.h5").rename(tmp_path / f"in{suffix}"), tmp_path / f"out{suffix.lower()}", "fp16")
    assert same(fl.load(tmp_path / f"out{suffix.lower()}")["approx."], normal(4, 4).astype("f2"))


def test_a_float_model_with_scales_of_its_own_is_not_refused(tmp_path):
    model = {
        "fc.weight": normal(4, 32),
        "fc.scale": normal(4),
        "logit_scale": np.array(4.6),
        "ids": np.ones((1, 9), int),
    }
    fl.save(tmp_path / "m.safetensors", model)
    assert fl.convert(tmp_path / "m.safetensors", tmp_path / "o.h5", "mxfp8")["fc.weight"].stats
    assert fl.convert(tmp_path / "o.h5", tmp_path / "p.h5", "fp32")["fc.weight"].stats


@pytest.mark.filterwarnings("ignore:WARNING")
def test_a_marker_that_netcdf_ignores_never_becomes_a_plausible_number(tmp_path, out):
    values = np.where(np.eye(40), 1e20, 288 + normal(40, 40))
    source = netcdf(tmp_path / "in.nc", values, missing_value=1e20)  # float64, on float32 data
    with pytest.raises(fl.QuantizeError, match=r"fp16 cannot hold 1e\+20.*missing_value"):
        fl.convert(source, out, "fp16")
    fl.convert(source, out, max_error=0.5)
    assert np.allclose(np.diag(read(out)), 1e20, rtol=0.01)


@pytest.mark.parametrize("first", [-999, netCDF4.default_fillvals["f4"]])
@pytest.mark.parametrize("fmt", ["fp16", "bf16"])
def test_xarray_can_save_a_result_that_has_a_missing_value(tmp_path, out, fmt, first):
    fl.convert(netcdf(tmp_path / "in.nc", [first, -999, 1.5, 0.3], missing_value=np.float32(-999)), out, fmt)
    with xarray.open_dataset(out, engine="netcdf4") as result:
        result.to_netcdf(tmp_path / "again.nc")
    assert read(tmp_path / "again.nc").mask.tolist() == [True, True, False, False]


def test_another_programs_file_gets_only_datasets_of_float32(tmp_path):
    with h5py.File(source := tmp_path / "in.h5ad", "w") as file:
        file["x"], file["half"] = normal(300, 256), np.ones(4, "f2")
    for i, asked in enumerate([{"max_error": 0.01}, {"format": "fp16"}]):
        assert fl.convert(source, tmp_path / f"{i}.h5ad", **asked)["x"].stats
        with h5py.File(tmp_path / f"{i}.h5ad") as file:
            assert (file["x"].dtype, file["half"].dtype) == ("f4", "f2")
    with pytest.raises(ValueError, match=r"\.h5ad files expects a dataset"):
        fl.convert(source, tmp_path / "out.h5ad", "mxfp8")


def test_times_are_spared_although_they_are_not_sorted(tmp_path):
    rng = np.random.default_rng(0)
    with h5py.File(source := tmp_path / "in.h5", "w") as file:
        file["spikes"], file["trials/stop_time"] = np.sort(3600 * rng.random((5, 200))).ravel(), 180.3 * np.arange(20)
        file.create_dataset("when", data=1e9 * rng.random((9, 9))).attrs["units"] = "Seconds Since 1970-01-01"
    fl.convert(source, tmp_path / "out.h5", "bf16")
    assert not fl.diff(source, tmp_path / "out.h5")


def test_a_mere_copy_gains_no_attribute(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["x"] = [0.0, 1.5]
    fl.convert(tmp_path / "in.h5", tmp_path / "out.h5", "same")
    with h5py.File(tmp_path / "out.h5", "r+") as file:
        assert not file.attrs
        file["x"][0] = -0.0
    assert fl.diff(tmp_path / "in.h5", tmp_path / "out.h5")["x"].changed == 1
