"""Scaled schemes against gfloat, gguf and ONNX Runtime; what `quantize` refuses; streams; exchange."""

import json
import pickle

import gfloat
import gguf
import h5py
import ml_dtypes
import numpy as np
import pytest
from gfloat import formats as gfloat_formats
from references import assert_same_values, gfloat_round

import float_lab as fl
from float_lab.cpu.bitpack import unpack
from float_lab.formats.names import FORMATS, format_dtype
from float_lab.quant.first_pass import Extremes
from float_lab.quant.stream import SlabQuantizer
from float_lab.schemes.lookup import SCHEMES

MADE_UP = [
    "int4_block24",
    "int8_asym_row_bf16",
    "uint3:bf16:7:float_zero",
    "e5m10:e5m10:5:floor",
    "e3m2:e4m3:tensor:amax:global",
]
GROUPED = ["int3_asym_block4x24", "q4_k", "q3_k"]
ALL = [*SCHEMES.values(), *map(fl.get_format, [*MADE_UP, GROUPED[0], "e2m1:e4m3:16:amax:global:search"])]


def weights(shape, seed=0, spread=3):
    rng = np.random.default_rng(seed)
    return (rng.standard_t(4, shape) * 2 ** rng.uniform(-spread, spread, (*shape[:-1], 1))).astype(np.float32)


@pytest.mark.parametrize("name", ["mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4_e2m1", "mxint8"])
def test_mx_agrees_with_gfloat(name):
    x = weights((12, 32), spread=100).astype(np.float64) * (1 + 2**-40)
    block_format = getattr(gfloat_formats, f"format_info_{name}")
    expected = [gfloat.quantize_block(block_format, block, gfloat.compute_scale_amax) for block in x]
    assert np.array_equal(fl.quantize(x, name).dequantize(), expected)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp6_e3m2", "mxfp4"])
@pytest.mark.parametrize("rounding", ["nearest_even", "up"])
def test_the_ceil_rule_takes_the_least_scale_that_clamps_nothing(name, rounding):
    element = fl.get_format(name).element
    x = weights((500, 32), spread=60)
    x[:2, 0] = 2.0**70 * element.max, np.nextafter(np.float32(2.0**70 * element.max), np.inf)
    q = fl.quantize(x, f"{name}_ceil", rounding)
    peak, scale = np.abs(x).max(1, keepdims=True), q.scales.astype(float)
    assert (peak <= scale * element.max).all() and (peak > scale * element.max / 2).all()
    assert_same_values(q.dequantize(), gfloat_round(x / scale, element, rounding) * scale)


def test_nvfp4_follows_its_definition():
    x = weights((300, 16))
    g = np.abs(x).max() / np.float32(2688)
    scale = (np.abs(x).max(1, keepdims=True) / 6 / g).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    elements = (x / (scale * g)).astype(ml_dtypes.float4_e2m1fn).astype(np.float32)
    assert_same_values(fl.quantize(x, "nvfp4").dequantize(), elements * scale * g)


@pytest.mark.posix
@pytest.mark.parametrize(("name", "block"), [("fp8_tensor", 3 * 128 * 700), ("fp8_row", 128 * 700), ("fp8_block", 128)])
def test_scaled_fp8_agrees_with_torch(name, block):
    import torch

    x = weights((3, 128 * 700))
    blocks = torch.from_numpy(x).reshape(-1, block)
    scale = blocks.abs().amax(1, keepdim=True) / torch.full((1, 1), 448.0)
    expected = (blocks / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
    assert_same_values(fl.quantize(x, name).dequantize().ravel(), expected.numpy().ravel())


@pytest.mark.posix
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("block", "k"), [(16, 64), (32, 200), (128, 384)])
def test_integer_blocks_are_onnx_runtimes(bits, symmetric, dtype, block, k):
    from onnxruntime.capi import _pybind_state as ort

    n, blocks = 40, -(-k // block)
    w = weights((n, k)).astype(dtype)
    w[0], w[1], w[2], w[3], w[4] = 0, np.abs(w[1]), -np.abs(w[2]), np.round(w[3]), 0.37
    packed = np.zeros((n, blocks, block * bits // 8), np.uint8)
    scales, zeros = np.zeros((n, blocks), dtype), np.zeros((n, -(-blocks * bits // 8)), np.uint8)
    getattr(ort, f"quantize_matmul_{bits}bits")(
        packed, np.ascontiguousarray(w.T), scales, zeros, block, n, k, symmetric
    )

    q = fl.quantize(w, fl.IntBlocks(bits, block, symmetric))
    assert np.array_equal(q.scales, scales)
    assert np.array_equal(q.codes, unpack(packed.ravel(), bits, n * blocks * block).reshape(n, -1)[:, :k])
    if not symmetric:
        theirs = unpack(zeros.ravel(), bits, zeros.size * 8 // bits).reshape(n, -1)[:, :blocks]
        assert np.array_equal(unpack(q.parts["offsets"], bits, n * blocks), theirs.ravel())


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q8_0"])
def test_gguf_schemes_are_as_small_and_as_close_as_ggufs(name):
    x, kind = weights((64, 256), spread=0), gguf.GGMLQuantizationType[name.upper()]
    theirs, q = gguf.quantize(x, kind), fl.quantize(x, name)
    assert q.nbytes == theirs.nbytes
    assert np.linalg.norm(q.dequantize() - x) < 1.01 * np.linalg.norm(gguf.dequantize(theirs, kind) - x)


def test_known_blocks():
    assert fl.quantize([np.nextafter(np.float32(8), 0), 1], "mxfp4").dequantize().tolist() == [6, 1]
    assert [fl.quantize([150], name).parts["scales"][0] for name in ("mxfp8", "mxfp8_ceil")] == [126, 126]
    assert fl.quantize(np.zeros(32), "mxfp4").parts["scales"][0] == 0
    assert fl.quantize(np.full(32, np.nan), "mxfp4").parts["scales"][0] == 0xFF
    for name in ("mxfp8", "mxfp4", "mxint8"):
        assert fl.quantize([2.0**-126], name).dequantize() == 2.0**-126
    x = np.zeros((2, 16))
    x[0, 0], x[1, :2] = 2688, (6 * 2**-9, 2**-9)
    q = fl.quantize(x, "nvfp4", axis=1)
    assert np.array_equal(q.dequantize(), x) and q.parts["scales"][1] == 1


@pytest.mark.parametrize("scheme", ALL, ids=str)
def test_every_scheme_keeps_its_promises(scheme):
    assert not fl.quantize(np.zeros((3, 40)), scheme).dequantize().any()
    assert np.isnan(fl.quantize(np.full((3, 40), np.nan), scheme).dequantize()).all()
    for bad in (np.nan, -np.inf):
        with pytest.raises(fl.QuantizeError, match=rf"{bad} at \[1\]"):
            fl.quantize([1, bad, 2], scheme)
        assert np.isnan(fl.round_to([1, bad, 2], scheme)).all()
    with pytest.raises(fl.FlushError):
        fl.quantize([1e-60, 0], scheme)
    with pytest.raises(fl.QuantizeError, match="past the range"):
        fl.quantize([1, 1e39], scheme)
    for size in (3.4028e38, 1e30, 1e7, 1e-20, 1e-44):  # kept well, or refused
        x = np.float32([size, -size, size / 3])
        try:
            back = fl.quantize(x, scheme).dequantize()
        except fl.QuantizeError:
            continue
        assert np.abs(back.astype(float) - x).max() <= 0.6 * size

    x = weights((7, 9, 130), spread=1)
    q = fl.quantize(x, scheme)
    assert np.linalg.norm(q.dequantize() - x) < 2.5 * 2.0 ** -min(scheme.element.bits, 5) * np.linalg.norm(x)
    assert_same_values(fl.round_to(x, scheme), np.asarray(pickle.loads(pickle.dumps(q))))
    moved = fl.quantize(np.moveaxis(x, 2, 0), scheme, axis=0).dequantize()
    assert_same_values(np.moveaxis(moved, 0, 2), fl.round_to(x, scheme, axis=2))


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "int4", "int4_asym", "q4_1"])
def test_stochastic_rounding_of_elements_is_unbiased(name):
    x = np.tile(np.float32([-4, 3, 0.3, -1.1] * 8), (20_000, 1))
    assert np.allclose(fl.round_to(x, name, "stochastic", seed=0).mean(0)[2:4], [0.3, -1.1], atol=0.01)


@pytest.mark.parametrize("name", ["mxint8", "nvfp4", "int4_asym"])
def test_toward_zero_means_the_value_zero(name):
    x = weights((50, 64))
    assert (np.abs(fl.round_to(x, name, "toward_zero")) <= np.abs(x) * (1 + 2**-22)).all()


@pytest.mark.parametrize("name", ["mxfp4", "int4_asym", "nvfp4"])
def test_a_convolution_weight_costs_the_nominal_bits(name):
    q = fl.quantize(weights((64, 64, 3, 3)), name)
    assert 0 <= q.nbytes - fl.get_format(name).bits * q.size / 8 <= 4


@pytest.mark.parametrize(
    ("x", "name", "words"),
    [
        ([[1, 70000]], "fp16", r"70000 at \[0, 1\] overflows fp16.*saturate"),
        ([-np.inf], "e4m3fn", "-inf.*no infinity"),
        ([7.0], "e2m1", "overflows"),
        ([np.nan], "e2m1", "no NaN"),
        ([1, -2], "e5m3fnu", "-2.*no sign"),
        ([1, 0], "e8m0", "no zero"),
        (weights((99,), spread=0) / 500, "e2m1", "every value would become zero"),
        ([1, 1e7], "q4_0", "past the range of q4_0"),
        (np.r_[np.ones(300_000), np.nan], "fp8_tensor", "NaN"),
    ],
)
def test_what_cannot_be_kept_is_refused(x, name, words):
    with pytest.raises(fl.QuantizeError, match=words):
        fl.quantize(x, name)


def test_what_can_be_kept_is():
    x = np.float32([np.inf, -np.inf, np.nan, -0.0, 1])
    assert_same_values(fl.quantize(x, "tf32").dequantize(), x)
    assert fl.quantize([-np.inf, 1e9], "e4m3fn", saturate=True).dequantize().tolist() == [-448, 448]
    x = np.float32([[1] * 32, [np.nan] * 32]) * 6
    for name in ("mxfp4", "nvfp4", "fp8_row"):
        assert np.allclose(fl.quantize(x, name).dequantize(), x, equal_nan=True)


@pytest.mark.parametrize(
    "name", ["tf32", "e2m3", "bf16", "mxfp6_e2m3", "nvfp4", "int2_asym", "fp8_row", "fp8_tensor", MADE_UP[2], *GROUPED]
)
@pytest.mark.parametrize("shape", [(1, 1), (41, 37), (3, 100_003), (9001, 33)])
def test_slabs_threads_and_rows_give_the_same_bits(name, shape):
    x = weights(shape)
    x[-1, -1] = 1
    whole = fl.quantize(x, name, "stochastic", saturate=True, seed=5)
    slabs = np.split(x.ravel(), np.sort(np.random.default_rng(0).integers(0, x.size + 1, 9)))
    slabs[3:4] = np.array_split(slabs[3][:20].astype(float), 20) + [slabs[3][20:]]  # noqa: RUF005
    extremes, stats = Extremes(whole.layout), fl.ErrorStats()
    for slab in slabs:
        extremes.push(slab)
    stream = SlabQuantizer(whole.layout, "stochastic", True, 5, extremes, stats)
    pieces = [*map(stream.push, slabs), stream.finish()]
    for part, data in whole.parts.items():
        assert np.array_equal(np.concatenate([piece[part] for piece in pieces if part in piece]), data)
    assert stats.count == x.size
    assert stats.error_norm == pytest.approx(np.linalg.norm(whole.dequantize() - x.astype(float)))
    if name not in ("nvfp4", "fp8_tensor", *GROUPED):
        assert_same_values(
            fl.quantize(x, name, saturate=True).dequantize()[-1], fl.round_to(x[-1], name, saturate=True)
        )


def test_a_stream_checks_its_use():
    layout = fl.quantize(np.ones(64), "nvfp4").layout
    with pytest.raises(ValueError, match="two passes"):
        SlabQuantizer(layout, extremes=Extremes(layout).push(np.ones(63)))
    stream = SlabQuantizer(layout, extremes=Extremes(layout).push(np.ones(64)))
    with pytest.raises(ValueError, match="64 values, not 65"):
        stream.push(np.ones(65))
    with pytest.raises(ValueError, match="64 values, not 0"):
        stream.finish()


@pytest.mark.parametrize("f", [f for f in FORMATS.values() if format_dtype(f)], ids=str)
def test_exchange_with_ml_dtypes_keeps_every_bit(f):
    array = np.arange(min(2**f.bits, 2**16)).astype(f.code_dtype).view(format_dtype(f)).reshape(2, -1)
    q = fl.Quantized.from_array(array)
    back = q.to_ml_dtypes()
    assert (q.format, q.nbytes, back.dtype, back.tobytes()) == (
        f,
        array.size * f.bits // 8,
        array.dtype,
        array.tobytes(),
    )
    assert np.shares_memory(back, array) == (f.bits % 8 == 0)
    assert fl.Quantized.from_array(array.T).to_ml_dtypes().tobytes() == array.T.tobytes()


@pytest.mark.posix
@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e8m0fnu"])
def test_torch_tensors_are_taken_as_they_are(name):
    import torch

    tensor = torch.linspace(0.1, 9, 24).reshape(4, 6).to(getattr(torch, name)).T
    q = fl.Quantized.from_array(tensor)
    assert q.format == fl.get_format(tensor.dtype) and np.array_equal(q.dequantize(), tensor.float().numpy())


@pytest.mark.posix
def test_torch_packs_fp4_in_pairs():
    import torch

    tensor = torch.tensor([[0x71, 0x2F]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert fl.Quantized.from_array(tensor).dequantize().tolist() == [[0.5, 6, -6, 1]]


def test_compare_reports_what_quantize_gives(tmp_path):
    tensors = {"a": weights((1500, 3001)), "b": weights((70, 70)) * 1e-6, "ids": np.arange(5)}
    fl.save(tmp_path / "m.h5", tensors)
    names = ["bf16", "int4_asym", "fp8_tensor"]
    result = fl.compare(tmp_path / "m.h5", names)
    assert result.records() == fl.compare(tensors, names).records()
    for name in names:
        kept = {key: fl.quantize(tensors[key], name) for key in "ab"}
        errors = {key: q.dequantize() - tensors[key].astype(float) for key, q in kept.items()}
        row = result[name]
        assert row.nbytes == sum(q.nbytes for q in kept.values())
        assert row.stats.max_error == np.abs(errors["a"]).max()
        assert row.stats.flushed == sum(((q.dequantize() == 0) & (tensors[key] != 0)).sum() for key, q in kept.items())
        assert row.tensors["b"].relative_rms == pytest.approx(
            np.linalg.norm(errors["b"]) / np.linalg.norm(tensors["b"])
        )
    assert result.to_dataframe().loc["bf16", "bits"] == 16


def test_compare_counts_what_quantize_refuses():
    result = fl.compare({"<b>\x1b[2J": np.float32([1, 7e4, np.nan, 1e-9])}, ["fp16", "e2m1", "mxfp4", "bf16"])
    assert [(row.stats.overflowed, row.stats.flushed) for row in result] == [(1, 1), (2, 1), (3, 0), (0, 0)]
    assert json.loads(result.to_json(), parse_constant=pytest.fail)[0]["worst"][0]["snr_db"] == "-inf"
    assert "<b>" not in result._repr_html_() and "\x1b" not in repr(result)
    with pytest.raises(ValueError, match="no floating-point values"):
        fl.compare({"ids": np.arange(3)})


@pytest.mark.parametrize(
    ("name", "axis"),
    [("tf32", None), ("e10m5", None), ("nvfp4", None), ("int4_asym", 0), *zip(GROUPED, (1, None, 0), strict=True)],
)
def test_indexing_gives_decoded_values(name, axis):
    q = fl.quantize(np.random.default_rng(0).normal(size=(40, 3, 50)), name, axis=axis)
    for key in (7, (-1, 2, 33), np.s_[::-3, ..., 5:], [30, 2, 30], np.s_[4:4]):
        np.testing.assert_array_equal(q[key], q.dequantize()[key], strict=True)
    with pytest.raises(IndexError):
        q[40]


@pytest.mark.parametrize("name", ["e4m3fn", "e2m1"])
def test_codes_cannot_be_used_to_change_a_tensor(name):
    q = fl.quantize([1, -2], name)
    with pytest.raises(ValueError, match="read-only"):
        q.codes[0] = 0
    assert q.to_ml_dtypes().flags.writeable


def test_compare_takes_nested_mappings_and_answers_like_a_container():
    x = weights((4, 64))
    result = fl.compare({"layer": {"w": x, "b": x[0]}, "c": x}, ["bf16", "mxfp4"], axis=-2)
    assert list(result[np.int64(1)].tensors) == ["layer/w", "layer/b", "c"]
    assert "BF16" in result[:1] and "mxfp4" not in result[:1]
    with pytest.raises(KeyError, match="only bf16, mxfp4"):
        result["fp16"]
    for options, words in [({"formats": []}, "no formats"), ({"axis": 4}, "axis 4")]:
        with pytest.raises(ValueError, match=words):
            fl.compare(x[0], **options)


def test_compare_leaves_out_missing_cells(tmp_path):
    x = weights((8, 64))
    with h5py.File(tmp_path / "grid.nc", "w") as file:
        file["t"] = np.where(x > 0, x, np.float32(9.97e36))
        file["t"].attrs["_FillValue"] = np.float32(9.97e36)
    assert fl.compare(tmp_path / "grid.nc", "fp16")[0].stats == fl.compare(x[x > 0], "fp16")[0].stats


@pytest.mark.parametrize("name", ["tf32", "e2m1", "e10m5", "mxfp4", "int4_asym", "nvfp4", "fp8_tensor", "fp8_row"])
@pytest.mark.parametrize(("shape", "axis"), [((5, 70), None), ((70, 5), None), ((70, 5), 0), ((9,), None)])
def test_a_transpose_holds_the_same_values_and_can_be_saved(name, shape, axis, tmp_path):
    q = fl.quantize(weights(shape, spread=0), name, saturate=True, axis=axis)
    fl.save(tmp_path / "t.h5", {"t": q.T})
    for turned in (q.T, fl.load(tmp_path / "t.h5")["t"]):
        np.testing.assert_array_equal(turned.dequantize(), q.dequantize().T, strict=True)
        assert (turned.dtype, turned.nbytes) == (np.asarray(q).dtype, q.nbytes)
    np.testing.assert_array_equal(q.T[3], q.dequantize().T[3])
    assert q.T.T.layout == q.layout


def test_only_a_matrix_of_blocks_has_a_packed_transpose():
    x = weights((2, 3, 32))
    assert fl.quantize(x, "bf16").T.shape == (32, 3, 2)
    with pytest.raises(ValueError, match=r"dequantize\(\).T"):
        _ = fl.quantize(x, "mxfp4").T


@pytest.mark.parametrize("block", [1, 15, 16, 17, 100, 4095, 4097, 9000])
def test_blocks_of_any_length_follow_the_definition_across_tiles(block):
    x = weights((3, 20_011))
    scales = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[1], block), axis=1) / np.float32(448)
    each = scales.repeat(block, axis=1)[:, : x.shape[1]]
    q = fl.quantize(x, f"fp8_block{block}")
    assert np.array_equal(q.scales, scales)
    assert_same_values(q.dequantize(), (x / each).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * each)


def test_a_kept_encoder_carries_nothing_from_one_tensor_to_the_next():
    x = weights((4, 64))
    first = fl.quantize(x, "nvfp4", "stochastic", seed=1)
    assert np.array_equal(fl.quantize(x * 4, "nvfp4", "stochastic", seed=1).dequantize(), 4 * first.dequantize())
    assert np.array_equal(fl.quantize(x, "nvfp4", "stochastic", seed=1).dequantize(), first.dequantize())
    assert not np.array_equal(*(fl.round_to(x, "bf16", "stochastic") for _ in range(2)))
    fl.quantize(x, "e5m2")
    with pytest.raises(fl.FlushError):
        fl.quantize(x * np.float32(1e-9), "e5m2")
    twin = fl.Format(5, 2, name="twin")
    assert (fl.quantize(x, twin).format.name, fl.quantize(x, fl.get_format("e5m2")).format.name) == ("twin", "e5m2")


@pytest.mark.parametrize("name", ["tf32", "nvfp4", "int4_asym"])
def test_long_columns_give_the_bits_of_their_copy(name):
    x = weights((30_011, 45)).T
    ours, copied = (fl.quantize(values, name, "stochastic", seed=3) for values in (x, x.copy()))
    assert all(np.array_equal(ours.parts[part], data) for part, data in copied.parts.items())


@pytest.mark.parametrize("name", ["int8_row", "fp8_row"])
@pytest.mark.parametrize("shape", [(4096, 16), (500, 2, 3), (300, 1)])
def test_every_row_has_a_scale_of_its_own(name, shape):
    x = weights(shape) * np.logspace(-8, 0, shape[0], dtype="f4").reshape(-1, *[1] * (len(shape) - 1))
    q = fl.quantize(x, name)
    assert q.scales.shape == (shape[0], 1) and q.dequantize().reshape(shape[0], -1).any(1).all()


def test_float64_in_gives_float64_out():
    a, b = fl.round_to([1.0], "bf16"), fl.round_to([1e-9], "bf16")
    assert fl.round_to(a + b, "bf16", "up").tolist() == [1.0078125]
    for dtype, expected in {">f8": "f8", "f4": "f4", "f2": "f4", "i8": "f4"}.items():
        assert (
            fl.round_to(np.ones((3, 2), dtype).T, "bf16").dtype
            == fl.round_to(np.ones(3, dtype), "q4_0").dtype
            == expected
        )


def test_a_generator_as_the_seed_advances():
    def total(rng):
        found = np.zeros(100)
        for _ in range(500):
            found = fl.round_to(found + 0.993, "bf16", "stochastic", seed=rng)
        return found

    sums = total(np.random.default_rng(1))
    assert abs(sums.mean() - 496.5) < 5 and sums.std() < 25 and np.array_equal(sums, total(np.random.default_rng(1)))


@pytest.mark.posix
def test_masks_are_found_wherever_they_hide(tmp_path):
    import dask.array
    import netCDF4

    masked = np.ma.masked_equal([[1.0, -999], [3, 4]], -999)
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        file.createDimension("n", 2)
        file.createVariable("v", "f4", ("n", "n"), fill_value=-999)[:] = masked
        for given in (
            file["v"],
            dask.array.from_array(masked),
            list(masked),
            [[list(masked[0])]],
            (masked[1], masked[0]),
        ):
            for use in (
                lambda x: fl.quantize(x, "bf16"),
                lambda x: fl.save(tmp_path / "x.h5", {"x": x}),
                fl.gpu.tensor,
            ):
                with pytest.raises((ValueError, TypeError), match="masked values"):
                    use(given)
        file["v"][0, 1] = 2
        assert fl.round_to(file["v"], "bf16").tolist() == [[1, 2], [3, 4]]
