"""Fields within an absolute bound: size beside bit rounding, and the time to write beside netCDF4's own quantize.

Sizes are for large chunks on both sides. The first five fields are those on which the encodings were chosen.
A peer's conversion is the script that users write: read with netCDF4, write with `significant_digits` and deflate.
"""

import math
import tempfile
from functools import partial
from pathlib import Path

import iris_sample_data
import matplotlib.cbook
import netCDF4
import numpy as np
from harness import Group, race, run

import float_lab as fl

IRIS = Path(iris_sample_data.path)
FIELDS = {
    "air temperature": ("A1B_north_america.nc", "air_temperature", 0.05),
    "potential temperature": ("hybrid_height.nc", "air_potential_temperature", 0.005),
    "electron density": ("space_weather.nc", "Ne", 0.01),
    "sea surface, tropics": ("ostia_monthly.nc", "surface_temperature", 0.05),
    "ocean temperature": ("orca2_votemper.nc", "votemper", 0.01),
    "air temperature, E1": ("E1_north_america.nc", "air_temperature", 0.01),
    "sea surface, NEMO": ("NEMO/nemo_1m_20150201-20150301_grid-T.nc", "tos", 0.02),
    "brightness temperature": ("toa_brightness_stereographic.nc", "data", 0.1),
    "surface altitude": ("hybrid_height.nc", "surface_altitude", 0.2),
    "electron content": ("space_weather.nc", "TEC", 0.1),
}
temporary = tempfile.TemporaryDirectory()
source, out = Path(temporary.name, "in.nc"), Path(temporary.name, "out.nc")


def fields():
    for case, (file, name, bound) in FIELDS.items():
        with netCDF4.Dataset(IRIS / file) as dataset:
            yield case, dataset[name][:], bound
    yield "sea floor and land", np.ma.asarray(matplotlib.cbook.get_sample_data("topobathy.npz")["topo"]), 5


def write(path, values, **options):
    with netCDF4.Dataset(path, "w") as file:
        dims = [file.createDimension(f"d{i}", n).name for i, n in enumerate(values.shape)]
        fill = values.fill_value if np.ma.is_masked(values) else None
        file.createVariable("v", values.dtype, dims, fill_value=fill, **options)[:] = values
    return path


def bit_rounding(values, bound, level):
    """netCDF4's options for the fewest bits that keep the bound."""
    bits = max(math.frexp(abs(values).max())[1] - math.frexp(bound)[1] - 1, 1)
    return {"significant_digits": bits, "quantize_mode": "BitRound", "zlib": True, "complevel": level}


def stored_bytes(path, values, bound):
    with fl.open(path) as file:
        assert np.ma.max(abs(file["v"][...].astype(float) - values)) <= bound
        return file["v"].disk_nbytes


def sizes():
    group = Group("fields", "Size within a bound", clock=None)
    for case, values, bound in fields():
        write(source, values)
        write(out, values, chunksizes=values.shape, **bit_rounding(values, bound, 6))
        stored = {"bit rounding": stored_bytes(out, values, bound)}
        for compress in ("gzip", "szip", "sz3"):
            fl.convert(source, out, abs_error={"v": bound}, compress=compress, overwrite=True)
            stored[compress] = stored_bytes(out, values, bound)
        print(f"{group.title} | {case} | {stored}")
        group.add_facts(f"{case}, ±{bound:g}", count=values.size, bytes=stored)


def by_netcdf(chunks, options):
    with netCDF4.Dataset(source) as file:
        write(out, file["v"][:], chunksizes=chunks, **options)


def speeds():
    group, ((_, air, bound), *_) = Group("fields", "Shrinking a netCDF file"), fields()
    noise = np.random.default_rng(0).normal(0, 0.3, (10, 1, 3, 1, 3, 1))
    large = np.ma.asarray((air[None, :60, None, :, None, :] + noise).astype("f4")).reshape(600, 111, 147)
    for case, values, chunks in [
        ("10 million values in 10 chunks", large, (60, 111, 147)),
        ("10 million values in 600 chunks", large, (1, 111, 147)),
        ("0.4 million values in 240 chunks", air, (1, 37, 49)),
    ]:
        write(source, values, chunksizes=chunks)
        calls = {f"netCDF4, level {n}": partial(by_netcdf, chunks, bit_rounding(values, bound, n)) for n in (1, 4)}
        calls["float_lab"] = partial(fl.convert, source, out, abs_error=bound)
        times = race(calls, before=lambda name: out.unlink(missing_ok=True))
        stored_bytes(out, values, bound)
        group.add(case, times, count=values.size)


if __name__ == "__main__":
    with temporary:
        run(sizes, speeds)
