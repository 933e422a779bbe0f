"""A reader written from the file layout page alone. It shares no code with the library, and is slow on purpose."""

import json
import math
import re
import struct
import zlib

import h5py
import numpy as np


def parse_format(spec):
    match = re.fullmatch(r"(u?)e(\d+)m(\d+)(?:b(-?\d+))?(fn|fnuz|p3109|none)?(_nozero)?", spec)
    unsigned, e, m, bias, suffix, nozero = match.groups()
    default = 2 ** (int(e) - 1) - 1 if int(e) else 0
    return not unsigned, int(e), int(m), default if bias is None else int(bias), suffix, bool(nozero)


def number(code, signed, E, M, bias, suffix=None, nozero=False):
    top = 2 ** (E + M) - 1
    sign, magnitude = -1 if code > top else 1, code & top
    e, m = divmod(magnitude, 2**M)
    if suffix is None and e == 2**E - 1:
        return math.nan if m else sign * math.inf
    if code == top + 1 and suffix in ("fnuz", "p3109"):
        return math.nan
    if magnitude == top and (suffix == "fn" or (suffix == "p3109" and not signed)):
        return math.nan
    if suffix == "p3109" and magnitude == top - (not signed):
        return sign * math.inf
    return sign * (math.ldexp(2**M + m, e - bias - M) if e or nozero else math.ldexp(m, 1 - bias - M))


def fields(dataset, spec, count):
    """The numbers in one part of a scaled tensor."""
    stream = int.from_bytes(dataset[...].tobytes(), "little")
    integer = re.fullmatch(r"(u?)int(\d)(?:f(\d))?", spec)
    table = struct.unpack(f">{len(spec) // 8}f", bytes.fromhex(spec[5:])) if spec.startswith("table") else None
    width = math.ceil(math.log2(len(table))) if table else int(integer[2]) if integer else sum(parse_format(spec)[:3])
    assert dataset.shape == ((count * width + 7) // 8,)
    codes = [stream >> (i * width) & (2**width - 1) for i in range(count)]
    if table:
        return np.float32([table[min(code, len(table) - 1)] for code in codes])
    if not integer:
        return np.float32([number(code, *parse_format(spec)) for code in codes])
    whole = [code - 2**width * (not integer[1] and code >= 2 ** (width - 1)) for code in codes]
    return np.float32(whole) / np.float32(2 ** int(integer[3] or 0))


def scaled(group, label, checks_version=True):
    element, scale, block, rule, *more = label["format"].split(":")
    has_global, (sub, super_block) = more == ["global"], more if len(more) == 2 else (None, None)
    needed = 2 if sub or "x" in block or element.startswith("table") else 1
    assert label["version"] == needed or not checks_version  # a writer gives the lowest that will do
    height, block = block.split("x") if "x" in block else (1, block)
    shape, axis = list(label["shape"]), label["axis"]
    if axis is not None:
        shape.append(shape.pop(axis))
    rows, length = math.prod(shape[: -label["merged"]]), math.prod(shape[-label["merged"] :])
    block = int(block) if block.isdigit() else max(length, 1)
    blocks = -(-length // block)

    def per_value(part, spec):
        if sub:
            count = int(super_block) // block
            shared = fields(group[part], spec, -(-rows * blocks // count)).repeat(count)[: rows * blocks]
            numbers = shared * fields(group[f"sub_{part}"], sub, rows * blocks)
        elif height != 1:
            matrices, matrix_rows = math.prod(shape[:-2]), shape[-2] if len(shape) > 1 else 1
            bands = matrices, -(-matrix_rows // int(height)), blocks
            numbers = fields(group[part], spec, math.prod(bands)).reshape(bands).repeat(int(height), 1)[:, :matrix_rows]
        else:
            numbers = fields(group[part], spec, rows * blocks)
        return np.repeat(numbers.reshape(rows, blocks), block, axis=1)[:, :length]

    values = fields(group["codes"], element, rows * length).reshape(rows, length)
    if rule == "symmetric":
        values = values - np.float32(2 ** (int(element[-1]) - 1))
    if rule in ("zero_point", "float_zero"):
        values = values - per_value("offsets", element if rule == "zero_point" else scale)
    values = values * per_value("scales", scale)
    if has_global:
        values = values * fields(group["tensor_scale"], "e8m23", 1)
    if rule == "minimum":
        values = values + per_value("offsets", scale)
    return values.reshape(shape) if axis is None else np.moveaxis(values.reshape(shape), -1, axis)


def unscaled(dataset, label):
    """The values from the bytes on disk, with the type's fields worked out from the label."""
    _, E, M, bias, _, nozero = layout = parse_format(label["format"])
    top = 2 ** (E + M) - 1
    candidates = (top, top - 1, top - 2, top - 2**M)
    largest = next(v for code in candidates if math.isfinite(v := number(code, *layout)))
    wide_bias, wide_m = max(bias, 1), M + (M == 0 or nozero)
    wide_e = next(e for e in range(max(E, 1), 64) if 2**e - 1 - wide_bias >= math.frexp(largest)[1])
    p, kind, plist = 1 + wide_e + wide_m, dataset.id.get_type(), dataset.id.get_create_plist()
    size, offset = kind.get_size(), kind.get_offset()
    assert kind.get_fields() == (offset + p - 1, offset + wide_m, wide_e, offset, wide_m)
    assert (kind.get_ebias(), kind.get_precision()) == (wide_bias, p)

    def elements(data):
        return [int.from_bytes(data[i : i + size], "little") >> offset & 2**p - 1 for i in range(0, len(data), size)]

    if dataset.chunks is None:
        with open(dataset.file.filename, "rb") as file:
            file.seek(dataset.id.get_offset() or 0)
            stored = elements(file.read(dataset.size * size))
    else:
        stored, filters = [], [plist.get_filter(i)[0] for i in range(plist.get_nfilters())]
        assert filters == [code for code in (5, 2, 1, 3) if code in filters]
        for box in dataset.iter_chunks():
            _, data = dataset.id.read_direct_chunk(tuple(side.start for side in box))
            data = data[:-4] if 3 in filters else data
            data = zlib.decompress(data) if 1 in filters else data
            if 2 in filters:
                n = len(data) // size
                data = bytes(data[byte * n + i] for i in range(n) for byte in range(size)) + data[n * size :]
            count = math.prod(side.stop - side.start for side in box)
            if 5 in filters:
                assert len(data) == math.prod(dataset.chunks) * p // 8 + 1
                bits = "".join(f"{byte:08b}" for byte in data)
                stored += [int(bits[i * p : (i + 1) * p], 2) for i in range(count)]
            else:
                stored += elements(data)[:count]
    return np.reshape([number(field, True, wide_e, wide_m, wide_bias) for field in stored], dataset.shape)


def in_plain_types(dataset, label):
    stored, attrs = dataset[...], dataset.attrs
    if label["storage"] == "ieee":
        return stored
    low, high = attrs.get("valid_range", (attrs.get("valid_min", -math.inf), attrs.get("valid_max", math.inf)))
    markers = [marker for name in ("_FillValue", "missing_value") for marker in np.ravel(attrs.get(name, []))]
    values = stored * np.ravel(attrs.get("scale_factor", 1))[0] + np.ravel(attrs.get("add_offset", 0))[0]
    return np.where(np.isin(stored, markers) | (stored < low) | (stored > high), math.nan, values)


def label_of(node):
    label = json.loads(node.attrs.get("float_lab", '{"version": 1}'))
    assert label["version"] in (1, 2)
    return label


def read(path):
    """Every tensor of a file, as its values, by name."""
    tensors = {}
    with h5py.File(path) as file:
        names = label_of(file).get("names", [])
        spelled = {"/".join(step for step in name.split("/") if step not in ("", ".")): name for name in names}

        def visit(group):
            for node in group.values():
                label, name = label_of(node), spelled.get(node.name[1:], node.name[1:])
                if "storage" in label:
                    tensors[name] = in_plain_types(node, label)
                elif isinstance(node, h5py.Dataset):
                    tensors[name] = unscaled(node, label) if "format" in label else node[...]
                elif isinstance(node, h5py.Group) and "format" in label:
                    tensors[name] = scaled(node, label)
                elif isinstance(node, h5py.Group):
                    visit(node)

        visit(file)
    return tensors
