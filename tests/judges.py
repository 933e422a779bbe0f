"""What other programs say of a converted file. Nothing here uses float_lab."""

import ctypes
import re
import shutil
import subprocess
import warnings

import h5py
import netCDF4
import numpy as np
from h5py import h5a, h5s, h5t

REMADE = {"float_lab", "_FillValue", "missing_value", "valid_min", "valid_max", "valid_range", "actual_range"}


def error_over_std(before, after):
    before, after = np.asarray(before, np.float64), np.asarray(after, np.float64)
    assert np.array_equal(np.isnan(before), np.isnan(after))
    before, after = before[~np.isnan(before)], after[~np.isnan(before)]
    return np.sqrt(np.mean((after - before) ** 2)) / before.std() if (before != after).any() else 0


def h5diff(source, target, converted):
    """Have h5diff confirm that all but the converted datasets is the same. False if it cannot read the source.

    It complains of empty datasets even in an exact copy, so it must say of the target just what it says of one.
    """
    unlabelled, control = shutil.copy(target, target.with_name("a.h5")), shutil.copy(source, target.with_name("b.h5"))
    for path in (control, unlabelled):
        with h5py.File(path, "r+") as file:
            objects, names = {file[name].id for name in converted}, []
            file.visit_links(names.append)
            excluded = [f"/{name}" for name in names if hard_link(file, name) in objects]
            file.attrs.pop("float_lab", None)

    def run(other):
        command = ["h5diff", "-c", *(word for name in excluded for word in ("--exclude-path", name)), source, other]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        # From a dimension's list of variables, it follows the references into the converted ones.
        text = re.sub(r".*<(REFERENCE|DIMENSION)_LIST of.*\n(\d+ differences found\n)?", "", result.stdout)
        return result.returncode >= 0 and "unable to open" not in result.stderr, text + result.stderr

    if not (expected := run(control))[0]:
        return False
    assert (found := run(unlabelled)) == expected, found
    return True


def hard_link(file, name):
    return file[name].id if isinstance(file.get(name, getlink=True), h5py.HardLink) else None


def stored(low, file):
    """The type, shape and contents of a dataset or an attribute, with what its pointers lead to."""
    kind, is_attribute = low.get_type(), isinstance(low, h5a.AttrID)
    about = kind.copy(), kind.committed() and h5py.h5i.get_name(kind), low.shape
    if low.shape is None or not np.prod(low.shape):
        return about
    rows = np.zeros((int(np.prod(low.shape)), kind.get_size()), np.uint8)
    if kind.detect_class(h5t.REFERENCE) and kind.get_class() == h5t.REFERENCE:
        low.read(*() if is_attribute else (h5s.ALL, h5s.ALL), found := np.empty(low.shape, low.dtype))
        return about, [file[ref][ref if len(rows[0]) > 8 else ...].tolist() for ref in found.flat]
    low.read(*() if is_attribute else (h5s.ALL, h5s.ALL), rows, mtype=kind)
    return about, [contents(kind, row.tobytes()) for row in rows]


def contents(kind, data):
    if kind.get_class() == h5t.COMPOUND:
        fields = [(kind.get_member_type(i), kind.get_member_offset(i)) for i in range(kind.get_nmembers())]
        return [contents(member, data[at : at + member.get_size()]) for member, at in fields]
    if kind.get_class() == h5t.VLEN:
        count, address = np.frombuffer(data, np.uintp).tolist()
        return ctypes.string_at(address, count * kind.get_super().get_size())
    if kind.get_class() == h5t.STRING and kind.is_variable_str():
        return ctypes.string_at(address) if (address := int.from_bytes(data, "little")) else b""
    return data


def layout(dataset):
    plist = dataset.id.get_create_plist()
    filters = [plist.get_filter(i)[:3] for i in range(plist.get_nfilters())]
    return plist.get_layout(), dataset.chunks, filters, dataset.id.get_storage_size()


def assert_only_values_changed(source, target, converted):
    """With h5py: the same links, and for every object the same attributes. Kept datasets are the same bit for bit."""
    with h5py.File(source) as before, h5py.File(target) as after:
        names, objects = ["/"], {before[name].id for name in converted}
        before.visit_links(names.append)
        others = ["/"]
        after.visit_links(others.append)
        assert sorted(others) == sorted(names)
        firsts = {}
        for name in names:
            if name != "/" and not hard_link(before, name):
                assert repr(before.get(name, getlink=True)) == repr(after.get(name, getlink=True))
                continue
            old, new = before[name], after[name]
            assert after[firsts.setdefault(old.id, name)] == new and type(old) is type(new)
            assert [key for key in new.attrs if key != "float_lab"] == list(old.attrs)
            for key in old.attrs:
                assert stored(old.attrs.get_id(key), before) == stored(new.attrs.get_id(key), after), (name, key)
            if isinstance(old, h5py.Dataset):
                assert (old.shape, old.maxshape) == (new.shape, new.maxshape), name
                if old.id not in objects:
                    assert stored(old.id, before) == stored(new.id, after) and layout(old) == layout(new), name
                elif old.chunks and old.id.get_space_status() != h5py.h5d.SPACE_STATUS_ALLOCATED:
                    assert new.id.get_num_chunks() <= old.id.get_num_chunks() or not gaps(old), name
    assert source.read_bytes()[:19] == target.read_bytes()[:19] or source.read_bytes()[:4] == b"\x89HDF"


def gaps(dataset):
    grid = np.prod([-(-length // side) for length, side in zip(dataset.shape, dataset.chunks, strict=True)])
    return dataset.id.get_num_chunks() < grid


def variables(group):
    yield from group.variables.values()
    for inner in group.groups.values():
        yield from variables(inner)


def netcdf_errors(source, target, converted):
    """With netCDF4: the same variables, dimensions, attributes and masks.

    Gives each converted variable's error as stored, and after `scale_factor` and `add_offset`, and its values.
    """
    errors = {}
    with netCDF4.Dataset(source) as before, netCDF4.Dataset(target) as after, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the markers that it ignores
        assert repr({key: after.getncattr(key) for key in after.ncattrs() if key != "float_lab"}) == repr(vars(before))
        for old, new in zip(variables(before), variables(after), strict=True):
            name = f"{old.group().path}/{old.name}".strip("/")
            assert (old.name, old.dimensions, old.shape) == (new.name, new.dimensions, new.shape)
            assert [each.isunlimited() for each in old.get_dims()] == [each.isunlimited() for each in new.get_dims()]
            remade = REMADE if name in converted else ()
            kept = [{key: each.getncattr(key) for key in each.ncattrs() if key not in remade} for each in (old, new)]
            assert repr(kept[0]) == repr(kept[1]), name
            old.set_auto_scale(False), new.set_auto_scale(False)
            x, y = old[...], new[...]
            if name not in converted:
                assert type(old.datatype) is type(new.datatype) and repr(np.ma.array(x).tolist()) == repr(
                    np.ma.array(y).tolist()
                )
                continue
            assert np.array_equal(np.ma.getmaskarray(x), np.ma.getmaskarray(y)), name
            counted = ~np.ma.getmaskarray(x) & (
                x.data != x.dtype.type(np.ravel(getattr(old, "missing_value", np.nan))[0])
            )
            old.set_auto_scale(True), new.set_auto_scale(True)
            as_read = error_over_std(old[...].data[counted], new[...].data[counted])
            errors[name] = error_over_std(x.data[counted], y.data[counted]), as_read, x.data[counted], y.data[counted]
    return errors
