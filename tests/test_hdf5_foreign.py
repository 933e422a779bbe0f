"""Files that other programs wrote. HDF5's own conversion and filters make them, and are the reference."""

import ctypes
from dataclasses import replace

import h5py
import ml_dtypes
import numpy as np
import pytest
from h5py import h5d, h5s, h5t
from h5py.h5z import FILTER_DEFLATE, FILTER_FLETCHER32, FILTER_NBIT, FILTER_SHUFFLE
from hdf5_helpers import assert_same, creation, load, normal

import float_lab as fl
from float_lab.hdf5.read.reader import Hdf5Reader


def hdf5_library():
    """The HDF5 library that h5py loaded, for what h5py does not wrap."""
    return ctypes.CDLL(h5py.defs.__file__)


def create(file, name, values, kind, plist=None, maxshape=None):
    dataset = h5d.create(file.id, name.encode(), kind.id, h5s.create_simple(values.shape, maxshape), plist)
    dataset.write(h5s.ALL, h5s.ALL, values)
    return h5py.Dataset(dataset)


def random_type(rng):
    """Fields in any order, with gaps, at any offset, in either byte order."""
    widths = {"sign": 1, "exponent": int(rng.integers(5, 9)), "mantissa": int(rng.integers(1, 24))}
    position = offset = int(rng.integers(0, 9))
    positions = {}
    for name in rng.permutation(list(widths)):
        position += int(rng.integers(0, 3)) * (rng.random() < 0.3)
        positions[f"{name}_position"] = position
        position += widths[name]
    return fl.FloatType(
        size=-(-position // 8) + int(position > 16 and rng.random() < 0.3),
        precision=position - offset,
        offset=offset,
        exponent_bits=widths["exponent"],
        mantissa_bits=widths["mantissa"],
        bias=int(rng.integers(8, 24)),
        byte_order=rng.choice(["little", "big"]),
        **{f"{place}_padding": rng.choice(["zero", "one"]) for place in ("low", "high", "inner")},
        **positions,
    )


def test_any_custom_float(tmp_path):
    rng, x = np.random.default_rng(3), normal((13, 11))
    x[0, :4] = np.inf, -np.inf, np.nan, -0.0
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for i in range(120):
            t = random_type(rng)
            dataset = create(file, str(i), x, t.datatype(), creation(FILTER_NBIT, chunks=(5, 11)) if i % 2 else None)
            assert fl.FloatType.of(dataset) == t
            assert fl.hdf5_format(dataset) == fl.Format(t.exponent_bits, t.mantissa_bits, t.bias)
    with h5py.File(tmp_path / "x.h5") as file, Hdf5Reader(tmp_path / "x.h5") as reader:
        for name, lazy in reader.items():
            assert_same(lazy.load(), file[name][...])
            assert_same(lazy[3:9, 2:], file[name][3:9, 2:])


def test_floats_that_no_format_describes(tmp_path):
    x = np.array([1.5, -2.25, 1e10])
    fields = {"size": 5, "precision": 40, "sign_position": 39, "exponent_position": 31, "exponent_bits": 8, "bias": 127}
    kinds = {
        "40 bits": fl.FloatType(**fields, mantissa_bits=31).datatype(),
        "leading one": fl.FloatType(**fields, mantissa_bits=31, normalisation="none").datatype(),
    }
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for name, kind in kinds.items():
            create(file, name, x, kind)
    for found in load(tmp_path / "x.h5").values():
        assert type(found) is np.ndarray and found.tolist() == x.tolist()


def test_the_published_msbset_recipe_is_refused_by_name(tmp_path):
    kind = fl.hdf5_type("bf16").id
    kind.set_norm(h5t.NORM_MSBSET)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        h5d.create(file.id, b"w", kind, h5s.create_simple((2,)))
    with pytest.raises(ValueError, match=r"x\.h5: tensor 'w'.*msbset"):
        load(tmp_path / "x.h5")


@pytest.mark.posix
@pytest.mark.skipif(h5py.version.hdf5_version_tuple < (2,), reason="these types came with HDF5 2")
@pytest.mark.parametrize(
    ("symbol", "dtype"),
    [
        ("BFLOAT16LE", ml_dtypes.bfloat16),
        ("BFLOAT16BE", ml_dtypes.bfloat16),
        ("F8E4M3", ml_dtypes.float8_e4m3fn),
        ("F8E5M2", ml_dtypes.float8_e5m2),
        ("F6E2M3", ml_dtypes.float6_e2m3fn),
        ("F6E3M2", ml_dtypes.float6_e3m2fn),
        ("F4E2M1", ml_dtypes.float4_e2m1fn),
    ],
)
def test_predefined_types_of_hdf5_2(tmp_path, symbol, dtype):
    f = fl.get_format(dtype)
    if f.bits < 8 and h5py.version.hdf5_version_tuple < (2, 1):  # these are the fields that 2.1 defines
        predefined = (
            replace(
                fl.FloatType.of(fl.hdf5_type(f"e{f.exponent_bits}m{f.mantissa_bits}b{f.bias}")), inner_padding="zero"
            )
            .datatype()
            .id
        )
    else:
        predefined = h5t.typewrap(ctypes.c_int64.in_dll(hdf5_library(), f"H5T_FLOAT_{symbol}_g").value)
        h5py.h5i.inc_ref(predefined)
    codes = np.arange(1 << f.bits, dtype=f.code_dtype)
    stored = codes.byteswap() if symbol.endswith("BE") else codes | (0xC0 if f.bits < 8 else 0)  # dirty padding
    with h5py.File(tmp_path / "x.h5", "w") as file:
        h5d.create(file.id, b"x", predefined, h5s.create_simple(codes.shape)).write(
            h5s.ALL, h5s.ALL, stored, predefined
        )
    found = load(tmp_path / "x.h5")["x"]
    assert found.format == f
    with np.errstate(invalid="ignore"):
        assert_same(found, codes.view(dtype).astype(np.float32))


@pytest.mark.posix
@pytest.mark.parametrize("userblock", [None, 512])
@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("kind", ["tf32", "bf16", "fp32"])
def test_every_kind_of_storage(tmp_path, userblock, libver, kind):
    x, t = fl.round_to(normal((70, 150)), "bf16"), fl.hdf5_type(kind)
    compact, filled = creation(), creation(FILTER_NBIT, chunks=(32, 150))
    compact.set_layout(h5d.COMPACT)
    filled.set_fill_value(np.array(-2.5))
    plists = {
        "contiguous": None,
        "compact": compact,
        "runs": creation(chunks=(32, 150)),
        "tiles": creation(FILTER_NBIT, chunks=(64, 64)),
        "tiny tiles": creation(FILTER_DEFLATE, chunks=(3, 4)),
        "filters": creation(FILTER_NBIT, FILTER_SHUFFLE, FILTER_DEFLATE, FILTER_FLETCHER32, chunks=(64, 64)),
        "checksum first": creation(FILTER_FLETCHER32, FILTER_SHUFFLE, FILTER_DEFLATE, chunks=(64, 150)),
        "lzf": creation(h5py.h5z.FILTER_LZF, chunks=(64, 64)),
        "raw edges": creation(FILTER_SHUFFLE, chunks=(64, 150)),
    }
    plists["lzf"].remove_filter(h5py.h5z.FILTER_LZF)
    plists["lzf"].set_filter(h5py.h5z.FILTER_LZF, h5py.h5z.FLAG_OPTIONAL)
    assert hdf5_library().H5Pset_chunk_opts(ctypes.c_int64(plists["raw edges"].id), 2) >= 0
    expected = dict.fromkeys([*plists, "grown", "skipped"], x)
    with h5py.File(tmp_path / "x.h5", "w", userblock_size=userblock, libver=libver) as file:
        for name, plist in plists.items():
            create(file, name, x, t, plist)
        create(file, "grown", x, t, creation(FILTER_NBIT, chunks=(100, 200)), (h5s.UNLIMITED,) * 2)

        raw = np.empty(x.size * t.id.get_size(), np.uint8)
        file["contiguous"].id.read(h5s.ALL, h5s.ALL, raw, t.id)
        skipped = h5d.create(
            file.id, b"skipped", t.id, h5s.create_simple(x.shape), creation(FILTER_NBIT, FILTER_DEFLATE, chunks=x.shape)
        )
        skipped.write_direct_chunk((0, 0), raw, filter_mask=3)

        h5py.Dataset(h5d.create(file.id, b"holes", t.id, h5s.create_simple(x.shape), filled))[32:64] = x[32:64]
        expected["holes"] = np.where(np.arange(70)[:, None] // 32 == 1, x, -2.5)
        file.create_dataset("unwritten", x.shape, t, fillvalue=np.float32(3))
        expected["unwritten"] = np.full(x.shape, 3.0)
    with Hdf5Reader(tmp_path / "x.h5") as reader:
        assert reader.keys() == expected.keys()
        for name, lazy in reader.items():
            assert_same(lazy.load(), expected[name])
            assert_same(lazy[30:67, 61:], expected[name][30:67, 61:])
            assert_same(np.concatenate(list(lazy.slabs(1000))), expected[name].ravel())
        assert [name for name, lazy in reader.items() if lazy.extents()] == ["contiguous", "runs"] * (kind != "tf32")


def test_a_shuffle_before_nbit_is_refused(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        create(file, "w", normal(99), fl.hdf5_type("tf32"), creation(FILTER_SHUFFLE, FILTER_NBIT, chunks=(99,)))
    with pytest.raises(ValueError, match="lost bits"):
        load(tmp_path / "x.h5")


def test_a_missing_filter_is_named(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        dataset = file.create_dataset("w", (4,), "f4", compression=499, allow_unknown_filter=True)
        dataset.id.write_direct_chunk((0,), b"packed")
    with pytest.raises(ValueError, match="tensor 'w': it needs the HDF5 filter 499"):
        load(tmp_path / "x.h5")


def test_data_that_is_not_floats(tmp_path):
    odd = h5t.STD_I32LE.copy()
    odd.set_precision(17)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        create(file, "17 bits", np.arange(-5, 5), h5py.Datatype(odd), creation(FILTER_NBIT, chunks=(4,)))
        file["words"], file["nothing"], file["type"] = ["a", "é"], h5py.Empty("f4"), np.dtype("f8")
        file.create_dataset("pairs", (3,), "(2,)i2")[...] = [[1, 2], [3, 4], [5, 6]]
        file.create_dataset("typed", data=[1.5], dtype=file["type"])
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))[0] = [1, 2]
        file[b"caf\xe9"], file["alias"], file["nowhere"] = [1], h5py.SoftLink("words"), h5py.SoftLink("/nowhere")
    found = load(tmp_path / "x.h5")
    assert found.pop("ragged")[0].tolist() == [1, 2]
    assert {name: array.tolist() for name, array in found.items()} == {
        "17 bits": list(range(-5, 5)),
        "words": ["a", "é"],
        "alias": ["a", "é"],
        "nothing": [],
        "pairs": [[1, 2], [3, 4], [5, 6]],
        "typed": [1.5],
        "caf\udce9": [1],
    }


def test_a_label_that_was_copied_onto_decoded_values(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        fl.write_tensor(file, "ours", fl.quantize([1.5, 448], "e4m3fn"))
        file["theirs"] = file["ours"][...]
        file["theirs"].attrs["float_lab"] = file["ours"].attrs["float_lab"].decode()
        assert fl.read_tensor(file, "theirs").tolist() == [1.5, 448]
        assert fl.hdf5_format(file["theirs"]).name == "fp32"


@pytest.mark.parametrize("libver", ["earliest", "v110", "latest"])
def test_datasets_that_are_nearly_alike(tmp_path, libver):
    """Each differs from the others in one thing, and has a twin with other values."""
    ocp = fl.hdf5_type("e4m3fn")
    variants = [{}, {"shape": (6, 4)}, {"shape": (24,)}, {"dtype": ">f4"}, {"dtype": "i4"}, {"dtype": ocp}]
    variants += [{"dtype": fl.hdf5_type(name)} for name in ("fp16", "bf16", "e5m10b14")]
    variants += [{"chunks": (4, 6)}, {"chunks": (2, 6)}, {"chunks": (4, 3)}, {"maxshape": (None, 6)}]
    variants += [{"chunks": (4, 6), name: True} for name in ("compression", "shuffle", "fletcher32")]
    variants += [{"track_times": True}, {"track_order": True}]
    expected = {}
    with h5py.File(tmp_path / "x.h5", "w", libver=libver) as file:
        for twin in range(2):
            for i, options in enumerate(variants):
                dataset = file.create_dataset(f"{twin}/{i}", **{"shape": (4, 6), "dtype": "f4"} | options)
                values = np.random.default_rng([twin, i]).integers(0, 9, dataset.shape)
                dataset[...] = expected[f"{twin}/{i}"] = values
            for fill in (1, 2):
                file.create_dataset(f"{twin}/unwritten {fill}", (4, 6), "f4", fillvalue=fill)
                expected[f"{twin}/unwritten {fill}"] = np.full((4, 6), fill)
            file[f"{twin}/written"] = expected[f"{twin}/written"] = np.full((4, 6), twin, "f4")
        for count in (3, 30):  # the label then lies in a continuation of the header, or in a heap
            for name in ("e4m3fn", "e5m3b7"):
                dataset = file.create_dataset(f"{count} {name}", data=[1.0], dtype=ocp, track_order=True)
                dataset.attrs.update({f"note {i}": np.zeros(40) for i in range(count)})
                dataset.attrs["float_lab"] = np.bytes_(f'{{"version": 1, "name": "{name}", "format": "{name}"}}')
                expected[dataset.name[1:]] = np.ones(1)
    with Hdf5Reader(tmp_path / "x.h5") as reader:
        assert reader.keys() == expected.keys()
        for name, lazy in reader.items():
            assert_same(lazy[...], expected[name])
            assert not name.startswith("3") or lazy.format == fl.get_format(name.split()[1])


@pytest.mark.parametrize("chunks", [(1, 64, 64), (3, 8, 200), (1, 1, 7)])
def test_rows_of_many_tiles_one_by_one(tmp_path, chunks):
    """HDF5 serves the small reads, and our own list of the chunks the large ones. Neither shares its buffers."""
    x = normal((20, 300, 250) if chunks[2] > 7 else (2, 300, 250))
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=x, chunks=chunks, shuffle=True)
    with Hdf5Reader(tmp_path / "x.h5") as reader:
        lazy = reader["x"]
        for key in [*np.ndindex(2, 300), 1, np.s_[1, 60:70], np.s_[:, 7, 9], np.s_[1, 5, 3:9], ...]:
            for _ in range(2):
                values = lazy[key]
                assert np.array_equal(values, x[key])
                values[...] = 0


def test_a_checksum_from_before_hdf5_1_6_3(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        low = file.create_dataset("x", data=np.arange(1000, 1099), chunks=(99,), fletcher32=True).id
        chunk = low.read_direct_chunk((0,))[1]
        low.write_direct_chunk((0,), chunk[:-4] + bytes(chunk[i] for i in (-3, -4, -1, -2)))
    with h5py.File(tmp_path / "x.h5") as file:
        assert_same(load(tmp_path / "x.h5")["x"], file["x"][...])
