"""`gpu.matmul_nbits` and the ONNX operands against ONNX Runtime's CPU provider."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from bench.ort_support import run_op

import float_lab as fl
from float_lab import gpu

BITS, BLOCKS, ZEROS, DTYPES = (2, 4, 8), (16, 32, 64, 128, 256), ("default", "packed", "float"), ("f4", "f2")
OPTIONS = list(itertools.product(BITS, BLOCKS, ZEROS, DTYPES))


def random_operands(rng, n, k, bits, block, zeros, dtype):
    blocks = -(-k // block)
    zero_points = {
        "default": None,
        "packed": rng.integers(0, 256, (n, -(-blocks * bits // 8)), np.uint8),
        "float": rng.uniform(0, 2**bits - 1, (n, blocks)).astype(dtype),
    }[zeros]
    b = rng.integers(0, 256, (n, blocks, block * bits // 8), np.uint8)
    return b, rng.normal(size=(n, blocks)).astype(dtype), zero_points


def by_definition(k, b, scales, zero_points, bits, block):
    def fields(data):
        return ((data[..., None] >> np.arange(0, 8, bits)) & (2**bits - 1)).reshape(*data.shape[:-1], -1)

    if zero_points is None:
        zero_points = np.full(scales.shape, 2.0 ** (bits - 1))
    elif zero_points.dtype == np.uint8:
        zero_points = fields(zero_points)[:, : scales.shape[1]]
    return ((fields(b) - np.float64(zero_points)[..., None]) * scales[..., None]).reshape(len(b), -1)[:, :k]


def by_onnx_runtime(a, b, scales, zero_points, bias, bits, block):
    """In float32, since ONNX Runtime rounds a float16 result."""
    inputs = [x if x is None or x.dtype == np.uint8 else np.float32(x) for x in (a, b, scales, zero_points, None, bias)]
    return run_op("MatMulNBits", inputs, K=a.shape[-1], N=len(b), bits=bits, block_size=block, accuracy_level=0)


def check_options(seed, bits, block, zeros, dtype):
    rng = np.random.default_rng(seed)
    n, k = rng.integers(1, 90), int(rng.choice([rng.integers(1, 700), block * rng.integers(1, 6)]))
    a = rng.normal(size=(*[(), (1,), (2,), (2, 3), (19,), (3, 47)][rng.integers(6)], k)).astype(dtype)
    bias = rng.normal(size=n).astype(dtype) if rng.integers(2) else None
    b, scales, zero_points = random_operands(rng, n, k, bits, block, zeros, dtype)
    references = [np.float64(a) @ by_definition(k, b, scales, zero_points, bits, block).T]
    references[0] += 0 if bias is None else bias
    if (bits, zeros) != (8, "float"):  # which ONNX Runtime's CPU provider lacks
        references.append(by_onnx_runtime(a, b, scales, zero_points, bias, bits, block))
    if rng.integers(2):
        scales, zero_points = scales.ravel(), None if zero_points is None else zero_points.ravel()
    y = gpu.matmul_nbits(a, b, scales, zero_points, bias, bits, block).numpy()
    for reference in references:
        assert y.shape == reference.shape
        assert np.abs(y - reference).max() <= 1e-5 * np.abs(reference).max()


@pytest.mark.parametrize("i", range(0, len(OPTIONS), 17))
def test_some_options(i):
    check_options(i, *OPTIONS[i])


@pytest.mark.slow
@pytest.mark.parametrize("i", range(len(OPTIONS)))
def test_all_options(i, gpu_mode):
    check_options([i, gpu_mode == "native"], *OPTIONS[i])


def test_k_shorter_than_the_block():
    b = np.array([[[0x99] * 4 + [0xFF] * 4]], np.uint8)
    assert gpu.matmul_nbits(np.ones((2, 8)), b, [1.0], block_size=16).numpy().tolist() == [[8], [8]]


@pytest.mark.parametrize("m", [1, 2, 100])
def test_float16_operands_are_summed_in_float32(m):
    a = np.tile(np.repeat(np.float16([32, -32]), 2048), (m, 1))
    b, scales = np.full((1, 128, 16), 0x99, np.uint8), np.ones(128, np.float16)
    assert not gpu.matmul_nbits(a, b, scales).numpy().any()
    assert (gpu.matmul_nbits(np.abs(a), b, scales).numpy() == 131072).all()


@pytest.mark.parametrize("m", [1, 2, 100])
def test_the_default_zero_point_gives_exactly_zero(m):
    rng = np.random.default_rng(0)
    b = np.full((9, 4, 16), 0x88, np.uint8)
    assert not gpu.matmul_nbits(rng.normal(size=(m, 128)), b, rng.normal(size=(9, 4))).numpy().any()


@pytest.mark.parametrize("shape", [(0, 2, 16), (5, 0, 16), (5, 2, 0), (0, 0, 0)])
def test_an_empty_b_leaves_the_layer_out(shape):
    a, b, scales = np.full((2, 3, 40), np.nan), np.empty(shape, np.uint8), np.empty(0)
    assert np.array_equal(gpu.matmul_nbits(a, b, scales, N=5).numpy(), np.zeros((2, 3, 5)))
    assert (gpu.matmul_nbits(a, b, scales, bias=np.arange(5.0)).numpy() == np.arange(5)).all()


@pytest.mark.parametrize("zero_dtype", [ml_dtypes.bfloat16, np.float16])
def test_bfloat16_operands(zero_dtype):
    rng = np.random.default_rng(0)
    b, scales, zero_points = random_operands(rng, 5, 64, 4, 32, "float", ml_dtypes.bfloat16)
    a, zero_points = rng.normal(size=64).astype(ml_dtypes.bfloat16), zero_points.astype(zero_dtype)
    expected = by_onnx_runtime(a, b, scales, zero_points, None, 4, 32)
    assert np.abs(gpu.matmul_nbits(a, b, scales, zero_points).numpy() - expected).max() <= 1e-5 * np.abs(expected).max()
    assert fl.Quantized.from_onnx(b, scales, K=64).format == fl.get_format("int4_bf16")


def test_empty_activations():
    b, scales, _ = random_operands(np.random.default_rng(0), 5, 40, 4, 32, "default", "f4")
    assert gpu.matmul_nbits(np.ones((3, 0, 40)), b, scales).numpy().shape == (3, 0, 5)


@pytest.mark.parametrize(
    "change, error, message",
    [
        (dict(bits=3), ValueError, "2, 4 or 8, not 3"),
        (dict(block_size=48), ValueError, "power of two from 16 up, not 48"),
        (dict(block_size=8), ValueError, "power of two from 16 up, not 8"),
        (dict(block_size=32.0), TypeError, "block_size must be a whole number"),
        (dict(bits=8), ValueError, r"b must have shape \(N, 3, 32\).* not \(5, 3, 16\)"),
        (dict(a=np.ones(97)), ValueError, r"b must have shape \(N, 4, 16\) for K=97.* not \(5, 3, 16\)"),
        (dict(K=71), ValueError, r"a must have shape \(\.\.\., 71\), not \(70,\)"),
        (dict(a=1.0), ValueError, r"a must have shape \(\.\.\., K\)"),
        (dict(b=np.ones((5, 3, 16), np.int8)), TypeError, "b must be uint8, not int8"),
        (dict(scales=np.ones((3, 5))), ValueError, r"scales must have shape \(5, 3\).*\(15,\), not \(3, 5\)"),
        (dict(scales=np.ones(15, np.uint16)), TypeError, "scales must be float32, float16 or bfloat16, not uint16"),
        (dict(zero_points=np.ones((5, 3), np.uint8)), ValueError, r"zero_points must have shape \(5, 2\).*\(5, 3\)"),
        (dict(zero_points=np.ones((5, 2))), ValueError, r"zero_points must have shape \(5, 3\).*\(5, 2\)"),
        (dict(zero_points=np.ones((5, 3), np.int32)), TypeError, "packed uint8 or floats, not int32"),
        (dict(N=6), ValueError, "b must have N=6 rows, not 5"),
        (dict(b=np.ones((5, 0, 8), np.uint8)), ValueError, r"b must have shape \(N, 3, 16\)"),
        (dict(bias=np.zeros(70, np.int32)), TypeError, "g_idx"),
        (dict(bias=np.ones(4)), ValueError, r"bias must have shape \(5,\).*\(4,\)"),
    ],
)
def test_wrong_operands(change, error, message):
    right = dict(a=np.ones(70), b=np.ones((5, 3, 16), np.uint8), scales=np.ones((5, 3)))
    with pytest.raises(error, match=message):
        gpu.matmul_nbits(**right | change)


@pytest.mark.parametrize("bits, zeros, dtype, k", list(itertools.product(BITS, ZEROS, DTYPES, (5, 96, 77))))
def test_operands_round_trip(bits, zeros, dtype, k):
    b, scales, zero_points = random_operands(np.random.default_rng(k), 3, k, bits, 32, zeros, dtype)
    values = by_definition(k, b, scales, zero_points, bits, 32)
    other_order = np.asfortranarray(b), np.asfortranarray(scales.astype(">" + dtype))
    q = fl.Quantized.from_onnx(*other_order, zero_points, K=k, bits=bits)
    np.testing.assert_allclose(q.dequantize(), values, rtol=1e-6)
    back = q.to_onnx()
    assert back["scales"].dtype == dtype
    assert np.array_equal(by_definition(k, back["b"], back["scales"], back["zero_points"], bits, 32), values)


@pytest.mark.parametrize("fmt", ["int4", "int2_asym_block16", "int8_asym_block64", "q4_0", "int4_bf16"])
def test_onnx_runtime_runs_our_weights(fmt):
    rng = np.random.default_rng(0)
    a, q = rng.normal(size=(2, 150)), fl.quantize(rng.normal(size=(7, 150)), fmt)
    o = q.to_onnx()
    y = by_onnx_runtime(a, o["b"], o["scales"], o["zero_points"], None, o["bits"], o["block_size"])
    np.testing.assert_allclose(y, a @ q.dequantize().T, atol=1e-4)
    np.testing.assert_allclose(gpu.matmul_nbits(a, **o).numpy(), y, atol=1e-4)


@pytest.mark.parametrize(
    "shape, fmt, axis, message",
    [
        ((4, 64), "mxfp4", None, "integer blocks .* not mxfp4"),
        ((4, 64), "q4_1", None, "integer blocks .* not q4_1"),
        ((4, 64), "int4_row", None, "power of two .* not 'row'"),
        ((64, 64), "int4", 0, "blocks along each row"),
        ((64, 8), "int4", None, "axis=-1"),
        ((2, 4, 64), "int4", None, "needs a matrix"),
    ],
)
def test_weights_that_have_no_operands(shape, fmt, axis, message):
    with pytest.raises(ValueError, match=message):
        fl.quantize(np.ones(shape), fmt, axis=axis).to_onnx()
