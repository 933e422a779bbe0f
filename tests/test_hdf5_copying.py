"""HDF5 to HDF5: everything but the floats stays as it was."""

import subprocess
import sys

import h5py
import numpy as np
import pytest
import xarray
from hdf5_helpers import NAMED, assert_same, assert_same_bits, every_code, load, normal, write

import float_lab as fl
from float_lab.conversion.coordinates import roles
from float_lab.conversion.new_markers import FillError
from float_lab.hdf5.read.reader import Hdf5Reader


def copy(path, fmt, follow_external=False, **options):
    out = path.with_name(f"{fmt}.h5")
    with fl.open(path, follow_external) as file:
        keep = [name for name in file if "keep" in name]
    fl.convert(path, out, fmt, keep=keep, follow_external=follow_external, **options)
    return out


def describe(value, file):
    """An attribute or a dataset's values, with references as the names of their objects."""
    if isinstance(value, h5py.RegionReference):
        return file[value].name, file[value].regionref.selection(value)
    if isinstance(value, h5py.Reference):
        return file[value].name if value else None
    if isinstance(value, np.ndarray | np.void):
        return value.dtype, describe(value.tolist(), file)
    return [describe(item, file) for item in value] if isinstance(value, list | tuple) else value


def test_structure_is_kept(tmp_path):
    x = normal((6, 40))
    with h5py.File(tmp_path / "in.h5", "w", track_order=True) as file:
        data = file.create_dataset("z/data", data=x, maxshape=(None, 40), compression="gzip", fletcher32=True)
        file.create_group("empty").attrs["note"] = "größe"
        file["same"], file["z/up"], file["type"] = data, file["/"], np.dtype("i2,f4")
        file["soft"], file["dangling"] = h5py.SoftLink("z/data"), h5py.SoftLink("/nowhere")
        file["outside"] = h5py.ExternalLink("other.h5", "/x")
        file["rows"] = 1e9 + np.arange(6)
        file["rows"].make_scale("rows")
        data.dims[0].attach_scale(file["rows"])
        data.dims[1].label = "columns"
        file.create_dataset("counts", data=np.arange(9, dtype=">i2"), compression="lzf")
        file["words"], file["nothing"], file["keep"] = ["a", "é"], h5py.Empty("f4"), x
        file.create_dataset("records", data=np.ones(2, "i2,f4"), dtype=file["type"])
        file.create_dataset("pointers", data=[data.ref, file["empty"].ref, file.ref], dtype=h5py.ref_dtype)
        file.create_dataset("pointer", data=data.ref, dtype=h5py.ref_dtype)
        fl.write_tensor(file, "keep scaled", fl.quantize(x, "nvfp4"))
        fl.write_tensor(file, "keep tf32", fl.quantize(x, "e4m3fn"))
        for node in (file, data, file["counts"], file["type"], file["keep scaled"]):
            node.attrs.update(
                z=np.bytes_("fixed"), y=["a", "b"], x=np.float16(2), none=h5py.Empty("i1"), no=np.zeros(0)
            )
            node.attrs.update(to=file["rows"].ref, part=data.regionref[1:3], flag=True, many=np.eye(3))
            node.attrs.create("triples", np.ones((2, 3)), dtype="(3,)f4")
    out = copy(tmp_path / "in.h5", "tf32")
    with h5py.File(tmp_path / "in.h5") as before, h5py.File(out) as after:
        assert list(after) == list(before) and [key for key in after.attrs if key != "float_lab"] == list(before.attrs)
        assert_same(after["z/data"][...], fl.round_to(x, "tf32"))
        assert after["same"] == after["soft"] == after["z/data"] and after["z/up"] == after["/"]
        assert (after["same"].maxshape, after["same"].compression, after["same"].fletcher32) == (
            (None, 40),
            "gzip",
            True,
        )
        assert after.get("dangling", getlink=True).path == "/nowhere"
        assert after.get("outside", getlink=True).filename == "other.h5"
        assert after["same"].dims[0][0] == after["rows"] and after["same"].dims[1].label == "columns"
        assert after["counts"].compression == "lzf" and after["type"].dtype == before["type"].dtype
        for name in ("rows", "counts", "words", "nothing", "keep", "records", "pointers", "pointer"):
            assert describe(after[name][()], after) == describe(before[name][()], before)
        for name in ("keep scaled", "keep tf32"):
            assert_same_bits(fl.read_tensor(after, name), fl.read_tensor(before, name))
        for name in ("/", "same", "empty", "rows", "counts", "type", "keep scaled"):
            for key, value in before[name].attrs.items():
                assert describe(after[name].attrs[key], after) == describe(value, before)
                assert after[name].attrs.get_id(key).get_type() == before[name].attrs.get_id(key).get_type()


def test_our_own_files_convert_between_datasets_and_groups(tmp_path):
    x = fl.round_to(normal((4, 64)), "mxfp4")
    path = write(tmp_path / "in.h5", {"/a//b": fl.quantize(x, "mxfp4"), "c": fl.quantize(x, "bf16")}, attrs={"n": 1})
    with h5py.File(path, "r+") as file:
        file["a/b"].attrs["units"] = file["c"].attrs["units"] = "m"
    for fmt in ("e4m3fn", "mxfp8", "fp32"):
        with Hdf5Reader(copy(path, fmt)) as reader:
            assert list(reader) == ["/a//b", "c"] and reader.attrs == {"n": 1}
            for lazy in reader.values():
                assert str(lazy.format or "fp32") == fmt and lazy.attrs == {"units": "m"}
                assert_same(lazy[...], x)


def test_other_files_are_copied_in_only_on_request(tmp_path):
    private = str(write(tmp_path / "private.h5", {"g/w": np.float32([1.5, 2.5]), "g/n": [7]}))
    with h5py.File(private, "r+") as file:
        file["g/alias"] = h5py.SoftLink("/g/w")
    (tmp_path / "private.bin").write_bytes(b"secret")
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["mounted"] = h5py.ExternalLink(private, "/g")
        file.create_dataset("raw", (6,), "u1", external=[(str(tmp_path / "private.bin"), 0, 6)])
    assert b"secret" not in copy(tmp_path / "in.h5", "bf16").read_bytes()
    out = copy(tmp_path / "in.h5", "tf32", follow_external=True)
    found = {name: np.asarray(array).tolist() for name, array in load(out).items()}
    assert found == {"mounted/w": [1.5, 2.5], "mounted/alias": [1.5, 2.5], "mounted/n": [7], "raw": list(b"secret")}


def marked(tmp_path, values, fillvalue=None, **attrs):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("x", data=np.float32(values), fillvalue=fillvalue).attrs.update(attrs)
    return tmp_path / "in.h5"


@pytest.mark.parametrize("fmt", ["bf16", "tf32", "fp16"])
@pytest.mark.parametrize("rounding", ["nearest_even", "down"])
def test_fill_values_mark_the_same_cells(tmp_path, fmt, rounding):
    values = [1.1, -9999, 7.777, -999.9, 500]
    path = marked(tmp_path, values, -9999, _FillValue=np.float32([-9999]), missing_value=-999.9, valid_max=7.777)
    with h5py.File(copy(path, fmt, rounding=rounding)) as file:
        x, attrs = file["x"][...], file["x"].attrs
        assert (
            np.flatnonzero(x == attrs["_FillValue"]).tolist()
            == np.flatnonzero(x == file["x"].fillvalue).tolist()
            == [1]
        )
        assert np.flatnonzero(x == np.float32(attrs["missing_value"])).tolist() == [3]
        assert np.flatnonzero(x > attrs["valid_max"]).tolist() == [4]
        assert attrs.get_id("_FillValue").get_type() == file["x"].id.get_type()


def test_an_unused_fill_value_out_of_range_is_no_obstacle(tmp_path):
    with h5py.File(copy(marked(tmp_path, [1, 6], 9.97e36, _FillValue=9.97e36), "e2m1")) as file:
        assert file["x"][...].tolist() == [1, 6] and np.isnan(file["x"].attrs["_FillValue"])


@pytest.mark.parametrize(
    ("fmt", "values", "attrs", "message"),
    [
        ("bf16", [-9990, -9999], {"fillvalue": -9999}, "-9990 becomes -9984 .* wrongly mark"),
        ("e2m1", [-9999, *fl.decode(np.arange(16), "e2m1")], {"_FillValue": -9999}, "no value left .* _FillValue"),
        ("mxfp4", [[-9999, 1], [2, 3]], {"missing_value": -9999}, "no longer mark"),
    ],
)
def test_fill_values_that_would_change_their_cells(tmp_path, fmt, values, attrs, message):
    with pytest.raises(FillError, match=message):
        copy(marked(tmp_path, values, **attrs), fmt)
    assert [path.name for path in tmp_path.iterdir()] == ["in.h5"]


@pytest.fixture
def netcdf(tmp_path):
    air = 280 + 10 * normal((8760, 3, 4))
    air[5, 1] = np.nan
    seconds = 1_800_000_000.0 + 3600 * np.arange(8760)
    data = xarray.Dataset(
        {
            "air": (("time", "y", "x"), air, {"units": "K"}),
            "land": (("y", "x"), np.eye(3, 4, dtype="i1")),
            "wind": (("y", "x"), normal((3, 4))),
            "time_bounds": (("time", "ends"), seconds[:, None] + [0, 3600]),
        },
        {
            "time": ("time", seconds, {"bounds": "time_bounds"}),
            "lat": (("y", "x"), 50 + normal((3, 4))),
            "y": list("abc"),
        },
        {"title": "A year of weather"},
    )
    encoding = {"air": {"_FillValue": -9999.0, "zlib": True}}
    data.to_netcdf(tmp_path / "in.nc", engine="netcdf4", encoding=encoding, unlimited_dims=["time"])
    return tmp_path / "in.nc", data


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
@pytest.mark.parametrize("fmt", ["bf16", "tf32", "fp16", "fp32"])
def test_netcdf_from_xarray(netcdf, fmt):
    path, data = netcdf
    with fl.open(path) as file:
        found = roles(file)
    assert [name for name in found if found[name] == "gridded"] == ["air", "land", "wind"]
    expected = data.assign(
        {name: data[name].copy(data=fl.round_to(data[name].values, fmt)) for name in ("air", "wind")}
    )
    with xarray.open_dataset(copy(path, fmt), engine="h5netcdf") as converted:
        for name in ("air", "wind"):
            converted[name].attrs.pop("float_lab", None)
        converted.attrs.pop("float_lab", None)
        xarray.testing.assert_identical(converted, expected)
        assert converted.encoding["unlimited_dims"] == {"time"}


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
def test_a_scaled_scheme_is_refused_for_a_gridded_variable(netcdf):
    with pytest.raises(ValueError, match="'air' has dimension scales"):
        copy(netcdf[0], "mxfp8")


def test_netcdf_reads_every_format(tmp_path):
    """In a process of its own, because the netCDF library crashes on what it cannot read."""
    tensors = {f.name: fl.Quantized.from_codes(every_code(f), f) for f in NAMED}
    tensors |= {"half": np.array([[1.5, -2]], ">f2").T, "scalar": fl.quantize(3, "e5m2")}
    write(tmp_path / "saved.NC", tensors, shuffle=True, gzip=1)
    fl.convert(write(tmp_path / "x.h5", tensors), tmp_path / "copied.nc", "same")
    script = """
import sys, netCDF4, numpy
for path in sys.argv[1:]:
    with netCDF4.Dataset(path) as file:
        file.set_auto_mask(False)
        numpy.savez(path + ".npz", **{name: values[...] for name, values in file.variables.items()})
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "saved.NC", tmp_path / "copied.nc"], check=True)
    for path in ("saved.NC", "copied.nc"):
        ours, theirs = load(tmp_path / path), np.load(tmp_path / f"{path}.npz")
        for name, value in tensors.items():
            assert_same(theirs[name], value)
            assert_same(ours[name], value)
        assert ours["half"].dtype == ours["fp16"].dtype == np.float16
        with h5py.File(tmp_path / path) as file:
            assert all(each.id.get_type() in (h5py.h5t.IEEE_F32LE, h5py.h5t.IEEE_F64LE) for each in file.values())
            assert file["bf16"].id.get_storage_size() <= 2 * 2**16 + 1


@pytest.fixture
def variable(tmp_path):
    """Makes a file with the netCDF library: `v` on two dimensions without coordinates, its last row never written."""
    import netCDF4

    def make(values, **attrs):
        with netCDF4.Dataset(tmp_path / "in.nc", "w") as file:
            file.createDimension("y", 3), file.createDimension("x", len(values))
            file.createVariable("v", "f4", ("y", "x"))[:2] = values
            file["v"].setncatts(attrs)
        return tmp_path / "in.nc"

    return make


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
@pytest.mark.parametrize(("fmt", "saturate"), [("bf16", False), ("fp16", True), ("e8m2", False)])
def test_netcdfs_default_fill_and_actual_range(variable, tmp_path, fmt, saturate):
    import netCDF4

    source = variable([1.234, 7.77], actual_range=np.float32([1.234, 7.77]))
    assert list(fl.load(source)) == ["v"]
    fl.convert(source, tmp_path / "out.nc", fmt, saturate=saturate)
    with netCDF4.Dataset(tmp_path / "out.nc") as file:
        values = file["v"][...]
        assert values.mask.tolist() == [[False, False], [False, False], [True, True]]
        assert file["v"].actual_range.tolist() == values[0].tolist() == fl.round_to([1.234, 7.77], fmt).tolist()
        assert file["v"].dimensions == ("y", "x") and list(file.variables) == ["v"]


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
@pytest.mark.parametrize(
    ("attrs", "spared"),
    [
        ({"units": "seconds since 1970-01-01"}, True),
        ({"units": "degrees_north"}, True),
        ({"units": "degreeE"}, True),
        ({"axis": "Z"}, True),
        ({"flag_values": np.float32([257, 1001])}, True),
        ({"units": "degrees_Celsius"}, False),
        ({"units": "seconds", "axis": 1}, False),
    ],
    ids=str,
)
def test_what_cf_knows_by_its_attributes_is_spared(variable, tmp_path, attrs, spared):
    fl.convert(variable([257, 1001], **attrs), tmp_path / "out.nc", "bf16")
    assert fl.load(tmp_path / "out.nc")["v"][0].tolist() == ([257, 1001] if spared else [256, 1000])


def test_a_user_block_is_kept(tmp_path):
    path, x = tmp_path / "x.h5", normal((600, 500))
    with h5py.File(path, "w", userblock_size=1024) as file:
        file.create_dataset("x", data=x, fillvalue=-9999)
    with path.open("r+b") as file:
        file.write(b"<survey/>" * 100)
    for fmt in ("tf32", "bf16"):
        fl.convert(path, path, fmt, overwrite=True)
        x = fl.round_to(x, fmt)
        assert path.read_bytes()[:1024] == (b"<survey/>" * 100).ljust(1024, b"\0")
        assert_same(load(path)["x"], x)
