"""Code books, two-dimensional blocks and two levels of scales, from their definitions to files and the GPU."""

import json
from pathlib import Path

import h5py
import layout_reader
import ml_dtypes
import numpy as np
import pytest
from gpu_formats import some

import float_lab as fl
from float_lab import gpu

TERNARY = fl.Scheme(fl.Codebook([1, 0, -1]), "bf16", 24)
NEW = [
    *map(fl.get_format, ["nf4", "q4_k", "fp8_block128x128", "q3_k", "int3_asym_block4x10", "q2_k", "q6_k", "iq4_xs"]),
    *map(fl.get_format, ["q5_k", "iq4_nl", "e2m1:e4m3:2x16:amax:global", "e2m1:bf16:8:amax:uint5:32"]),
    TERNARY,
]
SHAPES = [((5, 512), None), ((2, 9, 77), None), ((70, 5), 0), ((4, 8, 3, 3), None), ((9,), None), ((), None)]
GOLDEN = Path(__file__).parent / "data/layout_v2.h5"


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def same_bits(a, b):
    return a.layout == b.layout and all(np.array_equal(a.parts[name], b.parts[name]) for name in a.parts)


@pytest.mark.parametrize("scheme", NEW, ids=str)
def test_files_follow_the_layout_page(tmp_path, scheme):
    shapes = [*SHAPES, ((0, 5), None), ((3, 0, 5), None)]
    tensors = {str(shape): fl.quantize(normal(shape), scheme, axis=axis) for shape, axis in shapes}
    fl.save(path := tmp_path / "x.h5", tensors)
    theirs = layout_reader.read(path)
    with fl.open(path) as file, h5py.File(path) as raw:
        for name, q in tensors.items():
            assert same_bits(file[name].load(), q) and file[name].format.name == scheme.name
            assert theirs[name].tobytes() == q.dequantize().tobytes()
            assert sum(part.id.get_storage_size() for part in raw[name].values()) == q.nbytes
        assert np.array_equal(file["(2, 9, 77)"][1, 5:, 30:71], theirs["(2, 9, 77)"][1, 5:, 30:71])


def test_only_the_labels_that_need_it_have_version_2(tmp_path):
    fl.save(tmp_path / "x.h5", {name: fl.quantize(normal((2, 256)), name) for name in ("q5_1", "int3", "q4_k")})
    with h5py.File(tmp_path / "x.h5") as file:
        assert [json.loads(node.attrs["float_lab"])["version"] for node in (file, *file.values())] == [1, 1, 1, 2]


@pytest.mark.parametrize(("storage", "how"), [("cf", {"abs_error": 0.01}), ("ieee", {"fmt": "bf16"})])
def test_the_layout_page_describes_plain_types(tmp_path, storage, how):
    fl.save(tmp_path / "x.h5", {"w": normal((64, 256))})
    fl.convert(tmp_path / "x.h5", path := tmp_path / "x.nc", how.get("fmt"), abs_error=how.get("abs_error"))
    with h5py.File(path) as file:
        assert layout_reader.label_of(file["w"])["storage"] == storage
    assert np.array_equal(layout_reader.read(path)["w"], fl.load(path)["w"])


def test_a_file_of_layout_version_2_opens_whole():
    loaded, theirs = fl.load(GOLDEN), layout_reader.read(GOLDEN)
    packed = {name: q for name, q in loaded.items() if not name.startswith("values/")}
    assert len(packed) == 13 and len(loaded) == 26
    for name, q in packed.items():
        assert q.format.name == name
        assert q.dequantize().tobytes() == theirs[name].tobytes() == loaded[f"values/{name}"].tobytes()


@pytest.mark.parametrize("size", [(128, 128), (3, 5), (1000, 2), (2, 70_000)])
def test_two_dimensional_blocks_follow_their_definition(size):
    x = normal((2, 5, 140_001) if size[1] > 1000 else (3, 300, 210))
    peaks = abs(x)
    for axis, length in zip((1, 2), size, strict=True):
        peaks = np.maximum.reduceat(peaks, range(0, x.shape[axis], length), axis=axis)
    scales = (peaks / np.float32(448)).repeat(size[0], 1)[:, : x.shape[1]].repeat(size[1], 2)[..., : x.shape[2]]
    elements = (x / scales).astype(ml_dtypes.float8_e4m3fn)
    q = fl.quantize(x, fl.Scheme("e4m3fn", block_size=size))
    assert np.array_equal(q.dequantize(), elements.astype(np.float32) * scales)
    assert same_bits(fl.Quantized.from_parts(q.format, x.shape, elements, peaks / np.float32(448)), q)


def test_a_nan_takes_its_whole_rectangle_or_is_refused():
    x = normal((8, 8))
    x[:4, 4:] = np.nan
    assert np.array_equal(np.isnan(fl.quantize(x, "fp8_block4x4")), np.isnan(x))
    x[3, 4:] = 1
    with pytest.raises(fl.QuantizeError, match="without losing its block"):
        fl.quantize(x, "fp8_block4x4")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_nf4_is_bitsandbytes(dtype):
    import torch
    from bitsandbytes.backends.default.ops import _get_4bit_quantize_bounds
    from bitsandbytes.functional import get_4bit_type

    x = normal((8192, 1024)).astype(dtype).astype(np.float32)
    blocks, q = torch.from_numpy(x).reshape(-1, 64), fl.quantize(x, "nf4")
    scaled = blocks * (1 / blocks.abs().amax(1, keepdim=True))
    assert np.array_equal(q.format.element.values, get_4bit_type("nf4", "cpu"))
    assert np.array_equal(q.codes.reshape(-1, 64), torch.bucketize(scaled, _get_4bit_quantize_bounds("nf4", "cpu")[0]))


def test_a_code_book_keeps_its_order_and_its_repeats():
    book = fl.Codebook([0, 0.5, 1, -0.0, -0.5, -1])
    assert book.bits == 3 and book == fl.Codebook(np.float16(book.entries), "named") != fl.Codebook(
        sorted(book.entries)
    )
    assert fl.quantize([1, 0.1, -0.1, -1.0, -0.6], fl.Scheme(book)).codes.tolist() == [2, 0, 0, 5, 4]
    longest = fl.Scheme(fl.Codebook(np.linspace(-1, 1, 256) ** 3))
    assert fl.get_format(longest.spec) == longest and len(longest.name) < 40


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: fl.Codebook([1]), "2 to 256"),
        (lambda: fl.Codebook(np.arange(257)), "2 to 256"),
        (lambda: fl.Codebook([[0, 1]]), "shape"),
        (lambda: fl.Codebook([0, 1e39]), "entry 1"),
        (lambda: fl.get_format("table7fc000003f800000:fp32:32:amax"), "finite"),
        (lambda: fl.Scheme(fl.Codebook([0, 1])), "signed element"),
        (lambda: fl.Scheme("e4m3fn", block_size=(2, 2, 2)), "pair"),
        (lambda: fl.Scheme("e4m3fn", block_size=(0, 2)), "from 1"),
        (lambda: fl.Scheme("e4m3fn", block_size="row", method="search"), "block_size"),
        (lambda: fl.Scheme("e2m1", super_block=256), "both"),
        (lambda: fl.Scheme("e2m1", sub_scale=fl.Integer(6), super_block=100), "times block_size"),
        (lambda: fl.get_format("uint4:fp16:32:zero_point:uint6:256"), "go with rule"),
        (lambda: fl.Layout((4, 4), fl.get_format("fp8_block2x2"), None, 2), "merged"),
        (lambda: fl.quantize(normal((4, 64)), "int4_block2x32").to_onnx(), "MatMulNBits"),
        (lambda: gpu.quantize(normal((4, 256)), "q4_k"), r"fl\.quantize"),
        (lambda: gpu.quantize(normal((4, 256)), "fp8_block128x128"), r"fl\.quantize"),
    ],
)
def test_what_contradicts_itself_is_refused(make, words):
    with pytest.raises(ValueError, match=words):
        make()


def assert_product(y, x, w):
    exact = np.float64(x) @ np.float64(w).T
    np.testing.assert_allclose(y.numpy(), exact, rtol=0, atol=1e-5 * np.abs(exact).max())


@pytest.mark.parametrize("scheme", [*NEW[:2], *some(NEW[2:], every=len(NEW))], ids=str)
def test_the_gpu_loads_and_multiplies(tmp_path, scheme):
    q = fl.quantize(normal((150, 768)), scheme)
    fl.save(tmp_path / "w.h5", {"w": q})
    w = gpu.load(tmp_path / "w.h5", "w")
    assert same_bits(w.quantized(), q)
    assert_product(gpu.linear(x := normal((1, 768), 1), w), x, q)


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheme", [*NEW, "int4_block4x32", "int3", "q5_1", "uint4:fp16:32:symmetric:int6:256"], ids=str
)
def test_every_kernel_on_ragged_shapes(scheme):
    for n, k in [(150, 576), (131, 203)]:
        w = gpu.tensor(q := fl.quantize(normal((n, k)), scheme, axis=1))
        for m in (1, 5, 2100):
            assert_product(gpu.linear(x := normal((m, k), 1), w), x, q)
        assert_product(gpu.linear(x := normal((2, n), 1), w.T), x, q.T)
        packed = fl.quantize(normal((70, k), 1), "q8_0")
        assert_product(gpu.linear(gpu.tensor(packed), w), packed, q)
        assert np.array_equal(gpu.take(w, [130, 0, 77], axis=0).numpy(), q[[130, 0, 77]])
    for shape, axis in SHAPES:
        q = fl.quantize(normal(shape), scheme, axis=axis)
        assert gpu.dequantize(q).numpy().tobytes() == q.dequantize().tobytes()


@pytest.mark.parametrize("name", ["q4_k", "int4_block4x32", "fp8_tensor"])
def test_indexing_on_the_gpu(name):
    w = gpu.tensor(q := fl.quantize(normal((3, 18, 192)), name))
    for key in np.s_[1], np.s_[0, 8:16], np.s_[0, 1:9], np.s_[2:], np.s_[:, 3], np.s_[..., 70]:
        assert w[key].numpy().tobytes() == q.dequantize()[key].tobytes()
    assert w[0, 8:16].format == q.format


@pytest.mark.parametrize("name", ["q3_k", "int3_asym_block4x10"])
def test_a_tensor_of_many_sections(name, monkeypatch):
    q, x = fl.quantize(normal((2200, 300)), name), normal((1, 300), 1)
    w, stack = gpu.tensor(q), fl.quantize(normal((40, 55, 300)), name)
    stacked = gpu.tensor(stack)
    monkeypatch.setattr(gpu.device(), "max_binding", 1 << 16)
    y, values, more = gpu.linear(x, w), gpu.dequantize(w), gpu.dequantize(stacked)
    monkeypatch.undo()
    assert_product(y, x, q)
    assert np.array_equal(values.numpy(), q) and np.array_equal(more.numpy(), stack)
