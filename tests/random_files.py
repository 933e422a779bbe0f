"""Random HDF5 and netCDF files, made with h5py and netCDF4 alone, with every kind of thing that they can hold."""

import ctypes

import h5py
import netCDF4
import numpy as np
from h5py import h5a, h5d, h5p, h5s, h5t

VERSIONS = ["earliest", "v108", "v110", "v114", "latest"]


def pick(rng, *options):
    return options[rng.integers(len(options))]


def field(rng, shape):
    """Measurements: near zero or far from it, smooth or with outliers."""
    noise = pick(rng, rng.normal, lambda size: rng.standard_t(3, size))(size=shape)
    return pick(rng, 0, 0, 288, -5) + pick(rng, 0.02, 1, 7) * noise


def storage(rng, shape, filters=True):
    """Arguments of `create_dataset` for one of the layouts, with some filters."""
    kind = pick(rng, "contiguous", "compact", "chunked", "chunked") if np.prod(shape) and shape else "contiguous"
    if kind == "compact":
        (plist := h5p.create(h5p.DATASET_CREATE)).set_layout(h5d.COMPACT)
        return {"dcpl": plist}
    if kind == "contiguous":
        return {}
    options = {"chunks": tuple(int(rng.integers(1, n + 1)) for n in shape)}
    options["maxshape"] = pick(rng, shape, (None, *shape[1:]))
    if filters:
        options |= {"compression": pick(rng, None, "gzip", "lzf"), "shuffle": pick(rng, False, True)}
        options["fletcher32"] = pick(rng, False, True)
    return options


def full_string(size):
    """A NUL-terminated string type, which some programs fill to the last byte."""
    (kind := h5t.C_S1.copy()).set_size(size)
    return kind


def quad():
    """IEEE's binary128, which NumPy lacks."""
    kind = h5t.IEEE_F64LE.copy()
    kind.set_size(16), kind.set_precision(128), kind.set_fields(127, 112, 15, 0, 112), kind.set_ebias(16383)
    return kind


def add_raw(owner, name, kind, data, as_attribute):
    """Store rows of bytes in a type that h5py cannot write faithfully."""
    space = h5s.create_simple((len(data),))
    if as_attribute:
        h5a.create(owner.id, name.encode(), kind, space).write(data, mtype=kind)
    else:
        h5d.create(owner.id, name.encode(), kind, space).write(h5s.ALL, h5s.ALL, data, mtype=kind)


def add_field_names(owner, name, words, as_attribute=True):
    """As MATLAB stores the fields of a struct."""
    buffers = [ctypes.create_string_buffer(word, len(word)) for word in words]
    rows = np.array([[len(each), ctypes.addressof(each)] for each in buffers], np.uintp)
    add_raw(owner, name, h5t.vlen_create(full_string(1)), rows, as_attribute)


def add_full_record(owner, name, as_attribute=True):
    """A record of the four letters ABCD, in a four-byte string, beside a string of varying length."""
    kind, text = h5t.create(h5t.COMPOUND, 16), ctypes.create_string_buffer(b"tail")
    kind.insert(b"code", 0, full_string(4)), kind.insert(b"text", 8, full_string(h5t.VARIABLE))
    row = np.array([[int.from_bytes(b"ABCD", "little"), ctypes.addressof(text)]], np.uint64)
    add_raw(owner, name, kind, row, as_attribute)


def other_values(rng, shape, file):
    """Values that are not floats, and their type."""
    order, count = pick(rng, "<", ">"), int(np.prod(shape))
    whole = rng.integers(0, 100, shape)
    ragged = np.empty(count, object)
    ragged[:] = [rng.integers(0, 9, i % 3 + 1, np.int32) for i in range(count)] if count > 1 else [[7]] * count
    record = np.dtype([("n", f"{order}i2"), ("x", f"{order}f4"), ("s", "S3"), ("v", "u1", (2,))])
    choices = [
        (whole, np.dtype(order + pick(rng, "i1", "u2", "i4", "u8"))),
        (whole > 50, np.dtype(bool)),
        (whole % 2, h5py.enum_dtype({"sea": 0, "land": 1}, f"{order}i2")),
        (whole + 1j, np.dtype(f"{order}c8")),
        (whole.astype("S5"), np.dtype("S5")),
        (np.array([f"größe {n}" for n in whole.ravel()], object).reshape(shape), h5py.string_dtype()),
        (whole.astype("i4").view("V4"), np.dtype("V4")),
        (whole.astype(record), record),
        (whole.astype(file["record"].dtype), file["record"]),
        (rng.normal(size=(*shape, 3)), np.dtype((f"{order}f4", (3,)))),
        (np.full(shape, file["anchor"].ref), h5py.ref_dtype),
        (np.full(shape, file["anchor"].regionref[1:3]), h5py.regionref_dtype),
    ]
    return pick(rng, *choices, *[(ragged, h5py.vlen_dtype("i4"))] * (len(shape) == 1 and count > 1))


def add_attributes(rng, owner, file):
    for i in range(rng.integers(4)):
        name, shape = f"note {i}", pick(rng, (2,), (1,), (3, 2))
        kind = pick(rng, "other", "other", "other", "float", "empty", "names", "record", "quad")
        if kind == "other":
            values, dtype = other_values(rng, shape, file)
            owner.attrs.create(name, values, dtype=dtype)
        elif kind in ("float", "empty"):
            owner.attrs[name] = rng.normal(size=shape).astype(">f4") if kind == "float" else h5py.Empty("i2")
        elif kind == "quad":
            add_raw(owner, name, quad(), np.full((1, 16), 0x3F, np.uint8), True)
        else:
            add_field_names(owner, name, [b"mass", b"x"]) if kind == "names" else add_full_record(owner, name)


def add_floats(rng, group, name):
    shape = pick(rng, (), (0, 3), (70,), (24, 40), (6, 5, 32), (24, 40))
    dtype, options = np.dtype(pick(rng, "<", ">") + pick(rng, "f2", "f4", "f4", "f8")), storage(rng, shape)
    fill = pick(rng, None, None, 0, np.nan, -9984, *[1e20] * (dtype.itemsize > 2))
    dataset = group.create_dataset(name, shape, dtype, fillvalue=fill, **options)
    if dataset.size and (written := pick(rng, "all", "all", "all", "part", "nothing")) != "nothing":
        box = tuple(slice(0, n if written == "all" else n // 2) for n in shape)
        dataset[box] = field(rng, dataset[box].shape)
    return dataset


def add_other(rng, group, name, file):
    kind = pick(rng, "h5py", "h5py", "h5py", "h5py", "raw", "null", "names", "record")
    if kind == "h5py":
        shape = pick(rng, (5,), (4, 6))
        values, dtype = other_values(rng, shape, file)
        group.create_dataset(name, shape, dtype, **storage(rng, shape, not np.asarray(values).dtype.hasobject))
        group[name][...] = values
    elif kind == "raw":
        kinds = [quad(), h5t.STD_B16BE, full_string(4), h5t.UNIX_D32LE]
        raw = pick(rng, *kinds, *[h5t.COMPLEX_IEEE_F32LE] * (file.libver[1] == "v200" == file.libver[0]))
        add_raw(group, name, raw, rng.integers(0x30, 0x3F, (3, raw.get_size()), np.uint8), False)
    elif kind == "null":
        group[name] = h5py.Empty("f4")
    else:
        add_field_names(group, name, [b"a", b"bc"], False) if kind == "names" else add_full_record(group, name, False)
    return group[name]


def random_hdf5(path, rng, version):
    """Write a file, and give the paths of its float datasets."""
    block, floats = pick(rng, None, 512), []
    with h5py.File(path, "w", libver=(version, "latest"), userblock_size=block, track_order=rng.random() < 0.5) as file:
        file["anchor"], file["record"] = np.arange(5), np.dtype("i2,f4")
        groups, objects = [file["/"]], [file["record"], file["/"]]
        for i in range(14):
            group, name = pick(rng, *groups), pick(rng, "x", "größe ", "approx.", "a b") + str(i) + pick(rng, "", ".")
            kind = pick(rng, "floats", "floats", "floats", "other", "other", "other", "group", "link")
            if kind == "floats":
                objects.append(add_floats(rng, group, name))
                floats.append(objects[-1].name)
            elif kind == "other":
                objects.append(add_other(rng, group, name, file))
            elif kind == "group":
                groups.append(group.create_group(name, track_order=rng.random() < 0.5))
                objects.append(groups[-1])
            else:
                target = pick(rng, file["anchor"], *objects[2:], file["record"])
                links = h5py.SoftLink(target.name), h5py.SoftLink("/nowhere"), h5py.ExternalLink("other.h5", "/x")
                group[name] = pick(rng, *links, target if isinstance(target, h5py.Dataset) else file["anchor"])
        for each in objects:
            add_attributes(rng, each, file)
    if block:
        with open(path, "r+b") as file:
            file.write(b"MATLAB 7.3 MAT-file")
    return floats


def add_variable(rng, group, name, dimensions):
    dtype = np.dtype(pick(rng, "f4", "f4", "f8", "i2"))
    fills = [None, None, False, -9999, *[np.nan, 1e20, 0, 288, -np.inf] * (dtype.kind == "f")]
    options = {"fill_value": pick(rng, *fills), "endian": pick(rng, "little", "big")}
    if "time" in dimensions or rng.random() < 0.6:
        options |= {"zlib": pick(rng, False, True), "shuffle": pick(rng, False, True)}
        options["chunksizes"] = [int(rng.integers(2, 7)) for _ in dimensions]
    variable = group.createVariable(name, dtype.newbyteorder(options["endian"][0]), dimensions, **options)
    variable.set_auto_maskandscale(False)
    values = field(rng, variable.shape).astype(dtype)
    markers = [netCDF4.default_fillvals[dtype.str[1:]]] * ("_FillValue" not in variable.ncattrs())
    markers += [variable.getncattr(key) for key in variable.ncattrs()]
    if dtype.kind == "f":
        low, high = np.quantile(values, [0.05, 0.95]).astype(dtype)
        attrs = pick(
            rng,
            {},
            {"missing_value": dtype.type(-999.9)},
            {"missing_value": np.array([-1e30, -2e30], dtype)},
            {"missing_value": -999.9, "actual_range": [low, high]},
            {"valid_range": [low, high]},
            {"valid_min": low, "scale_factor": dtype.type(2), "add_offset": dtype.type(1)},
        )
        variable.setncatts(attrs)
        markers += list(np.ravel(attrs.get("missing_value", [])))
    for marker in markers:
        values[rng.random(values.shape) < pick(rng, 0, 0.1)] = marker
    rows = len(values) if options["fill_value"] is False else pick(rng, len(values), len(values) // 2)
    variable[:rows] = values[:rows]


def random_netcdf(path, rng):
    with netCDF4.Dataset(path, "w", format=pick(rng, "NETCDF4", "NETCDF4", "NETCDF4_CLASSIC")) as file:
        for name, length in {"time": None, "y": 12, "x": 15}.items():
            file.createDimension(name, length)
        file.createVariable("time", "f8", "time")[:] = 1.8e9 + 3600 * np.arange(8)
        file.createVariable("x", "f4", "x")[:] = np.linspace(0, 1, 15)
        file.title, groups = "Größen", [file]
        if file.data_model == "NETCDF4":
            groups.append(file.createGroup("inner"))
            file.createVariable("names", str, "y")[:] = np.array([f"ü{i}" for i in range(12)], object)
            pair = file.createCompoundType(np.dtype([("n", "i4"), ("x", "f4")]), "pair")
            file.createVariable("pairs", pair, "x")[:] = np.ones(15, pair.dtype)
            file.createVariable("kinds", file.createEnumType("u1", "kind", {"sea": 0, "land": 1}), "x", fill_value=0)
            file.createVariable("ragged", file.createVLType("i4", "list"), "y")[3] = np.arange(4, dtype="i4")
        for i in range(5):
            add_variable(rng, pick(rng, *groups), f"v{i}", pick(rng, ("time", "y", "x"), ("y", "x"), ("time", "x")))
