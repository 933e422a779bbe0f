"""Fields within an absolute bound: size beside bit rounding, and the time to write beside netCDF4's own quantize.

Sizes are for large chunks on both sides. The first five fields are those on which the encodings were chosen.
A peer's conversion is the script that users write: read with netCDF4, write with `significant_digits` and deflate.
"""

import math
import tempfile
from pathlib import Path

import harness
import iris_sample_data
import matplotlib.cbook
import netCDF4
import numpy as np
from harness import report, seconds, wanted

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


def sizes(folder):
    for case, values, bound in fields():
        source, out = write(folder / "in.nc", values), folder / "out.nc"
        theirs = write(folder / "theirs.nc", values, chunksizes=values.shape, **bit_rounding(values, bound, 6))
        peers = {"bit rounding": stored_bytes(theirs, values, bound)}
        for compress in ("gzip", "szip", "sz3"):
            fl.convert(source, out, abs_error={"v": bound}, compress=compress, overwrite=True)
            size = stored_bytes(out, values, bound)
            harness.rows.append(row := {"group": compress, "case": f"{case}, ±{bound:g}", "count": values.size})
            row |= {"target": None, "bytes": size, "peers": peers, "ratio": peers["bit rounding"] / size}
            print(f"{compress} | {row['case']} | {8 * size / values.size:.2f} bits | {row['ratio']:.2f}x smaller")


def speeds(folder):
    (_, air, bound), *_ = fields()
    noise = np.random.default_rng(0).normal(0, 0.3, (20, 1, 3, 1, 3, 1))
    large = np.ma.asarray((air[None, :60, None, :, None, :] + noise).astype("f4"))
    large = large.reshape(1200, 111, 147)
    for case, values, chunks in [
        ("0.4 million values in 240 chunks", air, (1, 37, 49)),
        ("20 million values in 1,200 chunks", large, (1, 111, 147)),
        ("20 million values in 20 chunks", large, (60, 111, 147)),
    ]:
        source, out = write(folder / "in.nc", values, chunksizes=chunks), folder / "out.nc"

        def by_netcdf(level, source=source, chunks=chunks, options=bit_rounding(values, bound, 0), out=out):  # noqa: B008
            with netCDF4.Dataset(source) as file:
                write(out, file["v"][:], chunksizes=chunks, **options | {"complevel": level})

        peers = {"netCDF4, at its usual level 4": seconds(lambda f=by_netcdf: f(4), 1)}
        for name, asked in (("absolute", {"abs_error": bound}), ("relative", {"rel_error": bound / 512})):
            ours = seconds(lambda s=source, o=out, asked=asked: (o.unlink(), fl.convert(s, o, **asked)), 1)
            stored_bytes(out, values, bound)
            report("writing", f"{case}, {name}", ours, peers, target=2, work=values.size / 1e6, unit="M values/s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for group in filter(lambda each: wanted(each.__name__), (sizes, speeds)):
            group(Path(folder))
    harness.save("fields")
