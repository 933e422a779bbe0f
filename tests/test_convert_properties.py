"""Convert files that other programs made, and have other programs say what changed."""

import glob
from pathlib import Path

import h5py
import iris_sample_data
import judges
import numpy as np
import pytest
from random_files import VERSIONS, pick, random_hdf5, random_netcdf

import float_lab as fl

pytestmark = pytest.mark.filterwarnings("ignore:numpy.ndarray size changed", "error::RuntimeWarning")
IRIS = sorted(path for path in glob.glob(f"{iris_sample_data.path}/**/*.nc", recursive=True) if h5py.is_hdf5(path))


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, slow))]


def request(rng):
    """Random arguments for `convert`, with no scaled scheme, whose values only float_lab can read."""
    plain = [f for f in fl.list_formats() if isinstance(f, fl.Format)]
    bounded = {"format": plain, "max_error": pick(rng, 0, 1e-3, 0.02, 0.3)}
    return pick(rng, bounded, bounded, {"format": pick(rng, "same", "bf16", "fp16", "tf32", "fp32", "e6m5")})


def assert_as_promised(asked, change, error, before, after):
    """`before` and `after` are the cells that are not missing, as another program reads them."""
    assert np.array_equal(after, fl.round_to(before, change.format), equal_nan=True), change.name
    assert error <= asked.get("max_error", np.inf), change.name


@pytest.mark.parametrize("seed", seeds(40, 600))
def test_random_hdf5_files(tmp_path, seed):
    rng, source, target = np.random.default_rng(seed), tmp_path / "in.h5", tmp_path / "out.h5"
    version = VERSIONS[seed % len(VERSIONS)]
    floats, asked = random_hdf5(source, rng, version), request(rng)
    report = fl.convert(source, target, **asked)
    converted = [change.name for change in report if not change.kept]
    assert not report.losses
    judges.assert_only_values_changed(source, target, converted)
    judges.h5diff(source, target, converted)
    found = fl.diff(source, target)
    with h5py.File(source) as old, h5py.File(target) as new:
        assert {old[name].id for name in converted} <= {old[name].id for name in floats}
        for name in converted:
            before, after, fill = old[name][...], new[name][...], old[name].fillvalue
            missing = np.isnan(before) | (before == fill) & (fill != 0)
            assert np.array_equal(missing, np.isnan(after) | (after == new[name].fillvalue) & (fill != 0))
            error = judges.error_over_std(before[~missing], after[~missing])
            assert_as_promised(asked, report[name], error, before[~missing], after[~missing])
            assert found[name].rms_over_std == pytest.approx(error, rel=1e-4) and not found[name].mask_changed
        assert {old[other.path].id for other in found.others} <= {old[name].id for name in converted}
    assert found.changed.keys() <= {*converted} and {other.what for other in found.others} <= {"type"}


def test_h5diff_can_judge_the_random_files(tmp_path):
    """It passes over files that are too new for it, so see that it reads the others, and that it can say no."""
    judged = 0
    for seed in range(10):
        source, target = tmp_path / f"{seed}.h5", tmp_path / f"{seed} copy.h5"
        random_hdf5(source, np.random.default_rng(seed), VERSIONS[seed % 3])
        fl.convert(source, target, "same")
        with h5py.File(target, "r+") as file:
            file["anchor"][4] = 9
        try:
            assert not judges.h5diff(source, target, []), "no difference"
        except AssertionError as error:
            judged += "anchor" in str(error)
    assert judged >= 5


def check_netcdf(source, target, asked):
    report = fl.convert(source, target, **asked)
    converted = [change.name for change in report if not change.kept]
    found = fl.diff(source, target)
    for name, (error, as_read, before, after) in judges.netcdf_errors(source, target, converted).items():
        assert_as_promised(asked, report[name], error, before, after)
        assert found[name].rms_over_std == pytest.approx(as_read, rel=1e-4) and not found[name].mask_changed
        assert report[name].stats.rms_over_std <= asked.get("max_error", np.inf)
    assert found.changed.keys() | {other.path for other in found.others} <= {*converted} and not report.losses
    assert judges.h5diff(source, target, converted)
    return converted


@pytest.mark.parametrize("seed", seeds(40, 600))
def test_random_netcdf_files(tmp_path, seed):
    random_netcdf(tmp_path / "in.nc", rng := np.random.default_rng(seed))
    check_netcdf(tmp_path / "in.nc", tmp_path / "out.nc", request(rng))


@pytest.mark.slow
@pytest.mark.parametrize(
    "asked", [{"max_error": 1e-3}, {"max_error": 0.05}, {"format": "bf16"}, {"format": "same"}], ids=str
)
@pytest.mark.parametrize("path", IRIS, ids=lambda path: Path(path).name)
def test_real_netcdf_files(tmp_path, path, asked):
    converted = check_netcdf(Path(path), tmp_path / "out.nc", asked)
    assert asked != {"format": "bf16"} or converted or "vlstr" in path
