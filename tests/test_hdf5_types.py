"""Datatypes, and what other programs read from them."""

import shutil
import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest
from hdf5_helpers import NAMED, UNUSUAL, WIDE, assert_same, assert_same_bits, every_code, h5dump, load, values_of, write

import float_lab as fl
from float_lab.hdf5.datatypes.mapping import disk_nbytes
from float_lab.hdf5.write.samples import write_samples

FORMATS = NAMED + UNUSUAL + WIDE
needs_h5dump = pytest.mark.skipif(not shutil.which("h5dump"), reason="needs h5dump, from Debian's hdf5-tools")


@pytest.fixture(scope="module")
def all_codes(tmp_path_factory):
    tensors = {f.name: fl.Quantized.from_codes(every_code(f), f) for f in FORMATS}
    return write(tmp_path_factory.mktemp("types") / "codes.h5", tensors)


@pytest.mark.parametrize("f", FORMATS, ids=str)
def test_every_code_reads_right_in_h5py_and_comes_back(all_codes, f):
    codes = every_code(f)
    with h5py.File(all_codes) as file:
        if f.bias <= 1023 or np.longdouble().itemsize > 8:  # h5py then wants a long double, which Windows lacks
            assert_same(file[f.name][...], values_of(codes, f))
        assert_same(fl.open_tensor(file, f.name)[...], values_of(codes, f))
        assert_same_bits(fl.read_tensor(file, f.name), fl.Quantized.from_codes(codes, f))
        assert fl.hdf5_format(file[f.name]) == f
        assert file[f.name].id.get_type() == fl.hdf5_type(f).id


@pytest.mark.posix
@needs_h5dump
@pytest.mark.parametrize("f", FORMATS, ids=str)
def test_every_code_reads_right_in_h5dump(all_codes, f):
    assert_same(h5dump(all_codes, f.name), values_of(every_code(f), f))


@pytest.mark.slow
def test_every_code_reads_right_in_h5py_on_hdf5_1_14(all_codes, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "old"], check=True)
    python = tmp_path / "old/bin/python"
    subprocess.run([python, "-m", "pip", "install", "-q", "--only-binary", ":all:", "h5py==3.12.1"], check=True)
    script = """
import sys, h5py, numpy
assert h5py.version.hdf5_version_tuple[:2] == (1, 14)
numpy.savez(sys.argv[2], **{name: dataset[...] for name, dataset in h5py.File(sys.argv[1]).items()})
"""
    subprocess.run([python, "-I", "-c", script, all_codes, tmp_path / "read.npz"], check=True)
    with np.load(tmp_path / "read.npz") as read:
        for f in FORMATS:
            assert_same(read[f.name], values_of(every_code(f), f))


def test_random_formats_read_right(tmp_path):
    rng, formats = np.random.default_rng(4), {}
    while len(formats) < 150:
        widths = rng.integers(0, 7), rng.integers(0, 6), rng.integers(-20, 150)
        try:
            f = fl.Format(*widths, rng.choice(["ieee", "fn", "fnuz", "p3109", "none"]), *(rng.random(2) < 0.7))
        except ValueError:
            continue
        formats[f.name] = fl.Quantized.from_codes(every_code(f), f)
    path = write(tmp_path / "random.h5", formats)
    with h5py.File(path) as file:
        for name, found in load(path).items():
            assert_same_bits(found, formats[name])
            assert_same(file[name][...], values_of(every_code(found.format), found.format))


@pytest.mark.parametrize(
    ("name", "written", "read"),
    [("e4m3fn", [256, 448], [256, 448]), ("e2m1", [4, 6], [4, 6]), ("e4m3fn", [0.0156], [0.015625])],
)
def test_values_that_hdf5_gets_wrong(tmp_path, name, written, read):
    with h5py.File(write(tmp_path / "x.h5", {"x": fl.quantize(written, name)})) as file:
        assert file["x"][...].tolist() == read


@pytest.mark.parametrize(("name", "bits"), [("tf32", 19), ("e4m3fn", 9), ("e2m1", 5), ("fp24", 24), ("bf16", 16)])
def test_bits_on_disk(tmp_path, name, bits):
    q = fl.quantize(np.ones(1024), name)
    with h5py.File(write(tmp_path / "x.h5", {"x": q})) as file:
        assert disk_nbytes(q.layout) == 128 * bits
        assert file["x"].id.get_storage_size() == 128 * bits + (bits % 8 > 0)  # 2,433 for tf32


@pytest.mark.parametrize("name", ["fp16", "bf16", "tf32", "fp24", "e5m2", "float8_e4m3", "e2m1b1", "e10m5"])
def test_ieee_like_types_need_no_label(name):
    with h5py.File.in_memory() as file:
        file.create_dataset("x", (2,), fl.hdf5_type(name))[...] = [1.5, np.inf]
        assert fl.hdf5_format(file["x"]) == fl.get_format(name)
        assert np.asarray(fl.read_tensor(file, "x")).tolist() == [1.5, np.inf]


def test_what_has_no_type_or_format():
    with pytest.raises(ValueError, match="scaled scheme"):
        fl.hdf5_type("mxfp4")
    with pytest.raises(TypeError, match="int32 is not a floating-point type"):
        fl.hdf5_format(h5py.h5t.STD_I32LE)
    with pytest.raises(TypeError, match="not ndarray"):
        fl.hdf5_format(np.zeros(2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": 2}, "does not fit a size of 16 bits"),
        ({"size": 0}, "size must be"),
        ({"offset": 2}, "mantissa .* lies outside .* positions include the offset"),
        ({"sign_position": 19}, "sign .* lies outside"),
        ({"sign_position": 17}, "the sign and the exponent overlap at bit 17"),
        ({"mantissa_bits": 0}, "no mantissa_bits"),
        ({"bias": 0}, "bias must be"),
        ({"normalisation": "MSBSET"}, 'need "implied"'),
        ({"byte_order": "middle"}, "unknown byte_order"),
        ({"high_padding": "background"}, "padding must be"),
    ],
)
def test_the_builder_names_what_is_wrong(change, message):
    with pytest.raises(ValueError, match=message):
        replace(fl.FloatType.of(fl.hdf5_type("tf32")), **change).datatype()


def test_the_builder_rebuilds_hdf5s_own_types():
    for kind in (h5py.h5t.IEEE_F32BE, h5py.h5t.IEEE_F64LE, h5py.h5t.NATIVE_LDOUBLE):
        assert fl.FloatType.of(kind).datatype().id == kind


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    path = tmp_path_factory.mktemp("samples") / "samples.h5"
    write_samples(path)
    return path


def test_samples(samples):
    with h5py.File(samples) as file:
        for f in NAMED:
            name = "bfloat16" if f.name == "bf16" else f.name
            probes = file["probes"][name]
            assert fl.hdf5_format(file[name]) == f
            assert (file[name].attrs["min"], file[name].attrs["max"]) == (f.min, f.max)
            assert list(probes) == ["ramp", "mantissa", "exponent", "specials", "rounding"]
            assert all(dataset.id.get_type().committed() for dataset in probes.values())
            assert probes["ramp"].shape == (1024,) and probes["ramp"][[0, -1]].tolist() == [f.min, f.max]
            assert probes["exponent"][1] == f.smallest_subnormal
        assert file["probes/fp24/ramp"][1:-1].tolist() == list(range(-511, 511))
        assert file["probes/fp16/mantissa"][-3:].tolist() == [1 + 2**-10, 1, 1]
        assert file["probes/fp16/exponent"][[0, -2, -1]].tolist() == [0, 32768, np.inf]
        assert ((file["probes/bfloat16/rounding"][...] - 1) * 128).tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2, 2, 2, 3, 3]
        assert_same(file["probes/tf32/specials"][:5], [np.nan, np.inf, -np.inf, 0.0, -0.0])


@pytest.mark.posix
@needs_h5dump
def test_samples_in_h5ls_and_h5dump(samples):
    listing = subprocess.run(["h5ls", "-d", "-S", f"{samples}/probes/e2m1fn/ramp"], capture_output=True, text=True)
    assert listing.stdout.split()[-2:] == ["6", "6"]
    for name, q in load(samples).items():
        if name.endswith(("ramp", "specials")):
            assert_same(h5dump(samples, name), np.asarray(q))
