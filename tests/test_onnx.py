"""ONNX models in and out, against the onnx package, ONNX Runtime and its quantiser."""

import copy
import logging
import os
import random
import sys

import ml_dtypes
import numpy as np
import pytest
from checkpoints import normal, same

import float_lab as fl

onnx, ort = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")  # Wine has neither
TensorProto, helper, numpy_helper = onnx.TensorProto, onnx.helper, onnx.numpy_helper
ort.set_default_logger_severity(3)


def model_of(text, opset=21, ir=10, **tensors):
    model = onnx.parser.parse_model(f'<ir_version: {ir}, opset_import: ["": {opset}]> main {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in tensors.items())
    return model


def product(w):
    kind, (k, n) = {"float32": "float"}.get(w.dtype.name, w.dtype.name), w.shape
    return model_of(f"({kind}[M, {k}] x) => ({kind}[M, {n}] y) {{ y = MatMul(x, w) }}", w=w)


def saved(model, path, external=False):
    path.parent.mkdir(exist_ok=True)
    onnx.save(copy.deepcopy(model), path, save_as_external_data=external, location="weights.bin", size_threshold=0)
    return path


def run(model, **inputs):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"]).run(None, inputs)


def by_their_quantiser(model, **options):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.INFO)
    quantiser = MatMulNBitsQuantizer(copy.deepcopy(model), **options)
    quantiser.process()
    logging.disable(logging.NOTSET)
    return quantiser.model.model


def with_values(model, values):
    """The float model with other values in its initialisers."""
    model = copy.deepcopy(model)
    for tensor in model.graph.initializer:
        if tensor.name in values:
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(values[tensor.name]).astype(dtype), tensor.name))
    return model


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def converted(model, folder, fmt, **options):
    """The report and the path of a conversion whose result the onnx package accepts."""
    report = fl.convert(saved(model, folder / "in.onnx"), folder / "out.onnx", fmt, overwrite=True, **options)
    onnx.checker.check_model(folder / "out.onnx", full_check=True)
    return report, folder / "out.onnx"


# Reading


@pytest.mark.parametrize("place", ["raw", "external", "lists"])
@pytest.mark.parametrize("size", [5, 4099])
def test_every_type_reads_as_the_onnx_package_reads_it(tmp_path, place, size):
    tensors = []
    for number in sorted(helper.get_all_tensor_dtypes()):
        dtype, name = helper.tensor_dtype_to_np_dtype(number), TensorProto.DataType.Name(number)
        x = np.random.default_rng(number).integers(0 if "UINT" in name else -2, 2, (1, size))
        x = x.astype(str).astype(object) if name == "STRING" else (2.0**x if "E8M0" in name else x).astype(dtype)
        listing = place == "lists" and name != "STRING"
        tensors.append(helper.make_tensor(name, number, x.shape, x) if listing else numpy_helper.from_array(x, name))
    model = helper.make_model(helper.make_graph([], "g", [], [], tensors))
    path = saved(model, tmp_path / "m.onnx", place == "external")
    fl.convert(path, tmp_path / "copy.onnx", "same")
    for each in (path, tmp_path / "copy.onnx"):
        with fl.open(each) as file:
            assert file.kind == "ONNX" and list(file) == [tensor.name for tensor in tensors]
            for tensor in onnx.load(each).graph.initializer:
                expected = numpy_helper.to_array(next(t for t in tensors if t.name == tensor.name))
                assert same(numpy_helper.to_array(tensor), expected)
                ours = file[tensor.name]
                assert same(ours.load(), expected.astype(ours.dtype)), tensor.name
                assert same(ours[0, 3:5], expected[0, 3:5].astype(ours.dtype)), tensor.name


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("bits", "k", "block", "dtype"), [(4, 128, 32, "f4"), (4, 75, 32, "f4"), (8, 50, 16, "f2"), (2, 97, 32, "f4")]
)
def test_a_weight_from_their_quantiser_has_the_values_that_they_multiply_by(tmp_path, bits, k, block, dtype, symmetric):
    model = by_their_quantiser(product(normal(k, 21, dtype=dtype)), bits=bits, block_size=block, is_symmetric=symmetric)
    (theirs,), path = run(model, x=np.eye(k, dtype=dtype)), saved(model, tmp_path / "q.onnx", external=k == 75)
    with fl.open(path) as file:
        assert list(file) == ["w"] and file["w"].format.element.bits == bits
        ours = file["w"].load().dequantize()
        assert np.allclose(ours, theirs, rtol=1e-3 if dtype == "f2" else 1e-6, atol=1e-6)
        assert same(file["w"][3:40, 9:19], ours[3:40, 9:19])
    fl.convert(path, tmp_path / "q.h5", "same")
    assert isinstance(kept := fl.load(tmp_path / "q.h5")["w"], fl.Quantized) and same(kept, ours)


def nbits_model(inputs, **tensors):
    text = f"""(float[M, 64] x) => (float[M, 3] y) {{
        y = com.microsoft.MatMulNBits <K = 64, N = 3, bits = 4, block_size = 32> (x, {inputs}) }}"""
    codes = np.random.default_rng(0).integers(0, 256, (3, 2, 16), np.uint8)
    model = model_of(text, **dict(b=codes, s=normal(6)) | tensors)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


@pytest.mark.parametrize("fmt", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize(
    ("inputs", "tensors"),
    [
        ("b, s, z", dict(z=normal(3, 2) + 8)),
        ('b, s, "", g', dict(g=np.arange(64, dtype="i4") // 32)),
        ('b, s, "", g', dict(g=np.arange(64, dtype="i4") % 2)),
        ("b, s, z, g", dict(z=normal(3, 2) + 8, g=np.arange(64, dtype="i4") % 2)),
        ('b, s, "", "", bias', dict(bias=normal(3))),
    ],
)
def test_the_rarer_operands_are_read_and_converted(tmp_path, inputs, tensors, fmt):
    model, x = nbits_model(inputs, **tensors), np.eye(64, dtype="f4")
    (theirs,), (_, path) = run(model, x=x), converted(model, tmp_path, fmt)
    before, after = fl.load(tmp_path / "in.onnx"), fl.load(path)
    assert before.keys() == after.keys() == {"b"} | tensors.keys() & {"bias"}
    assert np.allclose(np.asarray(before["b"]) + tensors.get("bias", 0), theirs, atol=1e-5)
    assert np.allclose(run(path, x=x)[0], theirs, atol={"fp32": 1e-5, "fp16": 0.01, "int8": 0.1}[fmt])
    assert ("MatMulNBits" in operators(path)) == (fmt == "int8")
    assert len(onnx.load(path).graph.initializer) == len(after) + (fmt == "int8")


def test_operands_of_the_wrong_size_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"weight 'b': 's' has the shape \(5,\), not \(3, 2\)"):
        fl.open(saved(nbits_model("b, s", s=normal(5)), tmp_path / "m.onnx"))


def test_scales_of_other_operators_are_never_rounded(tmp_path):
    text = """(float[M, 64] x) => (float[M, 64] y) {
        w = DequantizeLinear <axis = 0, block_size = 2> (q, s)  y = MatMul(x, w) }"""
    path = saved(model_of(text, q=np.ones((64, 64), "i1"), s=normal(32, 64)), tmp_path / "m.onnx")
    for name in ("out.onnx", "out.h5"):
        assert "scales" in fl.convert(path, tmp_path / name, "fp16").kept["s"]
        assert same(fl.load(tmp_path / name)["s"], normal(32, 64))


def relocated(folder, location):
    """A model in a folder of its own, whose data has been moved up to `secret.bin`."""
    path = saved(product(normal(32, 8)), folder / "model" / "m.onnx", external=True)
    (path.parent / "weights.bin").rename(folder / "secret.bin")
    model = onnx.load(path, load_external_data=False)
    next(each for each in model.graph.initializer[0].external_data if each.key == "location").value = location
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.posix
@pytest.mark.parametrize("location", ["../secret.bin", "{}/secret.bin", "link.bin"])
def test_data_outside_the_folder_is_refused(tmp_path, location):
    path = relocated(tmp_path, location.format(tmp_path))
    (path.parent / "link.bin").symlink_to(tmp_path / "secret.bin")
    with pytest.raises(ValueError, match="outside its folder"):
        fl.open(path)
    assert same(fl.load(path, follow_external=True)["w"], normal(32, 8))


@pytest.mark.posix
def test_a_model_in_a_download_cache_opens_and_is_not_written_through(tmp_path):
    path, (blobs, snapshot) = saved(product(normal(32, 8)), tmp_path / "m.onnx", True), (tmp_path / n for n in "bs")
    blobs.mkdir(), snapshot.mkdir()
    for i, name in enumerate(["m.onnx", "weights.bin"]):
        (snapshot / name).symlink_to(path.with_name(name).rename(blobs / str(i)))
    before = {each: each.read_bytes() for each in blobs.iterdir()}
    fl.convert(snapshot / "m.onnx", snapshot / "m.onnx", "int8", overwrite=True)
    assert np.allclose(run(snapshot / "m.onnx", x=np.eye(32, dtype="f4"))[0], normal(32, 8), atol=0.05)
    assert before == {each: each.read_bytes() for each in blobs.iterdir()}


def test_missing_and_short_data_are_named(tmp_path):
    path = saved(product(normal(32, 8)), tmp_path / "m.onnx", external=True)
    os.truncate(tmp_path / "weights.bin", 1000)
    with pytest.raises(ValueError, match=r"tensor 'w' .* truncated"):
        fl.open(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(FileNotFoundError, match=r"weights\.bin is missing"):
        fl.open(path)


def test_a_damaged_model_is_read_or_refused_by_name(tmp_path):
    model = nbits_model("b, s, z, g", z=np.uint8([1, 2, 3]), g=np.arange(64, dtype="i4") % 2, big=normal(300))
    data, rng, path, refused = model.SerializeToString(), random.Random(0), tmp_path / "m.onnx", 0
    for _ in range(400):
        damaged = bytearray(data[: rng.choice([len(data)] * 9 + [rng.randrange(1, len(data))])])
        damaged[rng.randrange(min(len(damaged), 700))] = rng.choice([rng.randrange(256), rng.randrange(32)])
        path.write_bytes(damaged)
        try:
            fl.load(path)
        except ValueError as error:
            assert type(error) is ValueError and str(path) in str(error)
            refused += 1
    assert 40 < refused < 360


def test_without_the_package_the_error_says_what_to_install(tmp_path, monkeypatch):
    path = saved(product(normal(32, 8)), tmp_path / "m.onnx")
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"float_lab\[onnx\]"):
        fl.open(path)


# Writing


def test_same_gives_the_same_file(tmp_path):
    model = by_their_quantiser(product(normal(75, 210)), is_symmetric=False, block_size=32)
    helper.set_model_props(model, {"author": "someone"})
    fl.convert(path := saved(model, tmp_path / "a.onnx"), tmp_path / "b.onnx", "same")
    assert path.read_bytes() == (tmp_path / "b.onnx").read_bytes() and fl.load(path).attrs == {"author": "someone"}


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize(
    ("fmt", "k", "options"),
    [
        ("int4", 96, dict(bits=4, block_size=32, is_symmetric=True)),
        ("int4_asym", 75, dict(bits=4, block_size=32, is_symmetric=False)),
        ("int8_block128", 200, dict(bits=8, block_size=128, is_symmetric=True)),
        ("int2_asym_block16", 48, dict(bits=2, block_size=16, is_symmetric=False)),
    ],
)
def test_the_result_is_that_of_their_quantiser(tmp_path, fmt, k, options, dtype):
    model, x = product(w := normal(k, 19, dtype=dtype)), normal(5, k, seed=1, dtype=dtype)
    report, path = converted(model, tmp_path, fmt)
    assert same(run(path, x=x)[0], run(by_their_quantiser(model, **options), x=x)[0])
    ours = fl.load(path)["w"]
    assert same(ours, fl.quantize(w, fmt, axis=0))
    error = np.linalg.norm(ours.dequantize() - w) / np.linalg.norm(w.astype("f4"))
    assert report["w"].stats.relative_rms == pytest.approx(error, rel=1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_gemm_with_any_options(tmp_path, seed):
    rng = random.Random(seed)
    ta, tb, alpha, beta = seed % 2, seed // 2 % 2, rng.choice([1.0, 0.25]), rng.choice([1.0, 0.0, -3.0])
    bias, (kind, dtype) = [(6,), (4, 1), (), (4, 6), None][seed % 5], [("float", "f4"), ("float16", "f2")][seed > 8]
    shape, tensors = [(4, 40), (40, 4)][ta], dict(w=normal(*[(40, 6), (6, 40)][tb], dtype=dtype))
    tensors |= {} if bias is None else dict(c=normal(*bias, dtype=dtype))
    options = f"transA = {ta}, transB = {tb}, alpha = {alpha}, beta = {beta}"
    text = f"({kind}{list(shape)} x) => ({kind}[4, 6] y) {{ y = Gemm <{options}> (x, {', '.join(tensors)}) }}"
    model, x = model_of(text, **tensors), normal(*shape, dtype=dtype)
    _, path = converted(model, tmp_path, "int4")
    w = fl.load(path)["w"]
    assert "Gemm" not in operators(path) and same(w, fl.quantize(tensors["w"], "int4", axis=tb))
    expected = run(with_values(model, {"w": w}), x=x)[0]
    assert np.allclose(run(path, x=x)[0], expected, atol=1e-4 if dtype == "f4" else 0.05)
    fl.convert(path, tmp_path / "back.onnx", np.dtype(dtype))
    assert np.allclose(run(tmp_path / "back.onnx", x=x)[0], expected, atol=1e-4 if dtype == "f4" else 0.05)


SHARING = """(float[2, 32] x, int64[2] ids) => (float[2, 32] y, float[32, 32] shown, float[3, 2, 32] z) {
    a = MatMul(x, twice)  b = Gemm(a, twice)
    alias = Identity(turned)  t = Transpose(alias)  c = MatMul(b, t)  d = Gemm <transB = 1> (c, turned)
    e = Gather(tied, ids)  f = Add(d, e)  g = MatMul(f, tied)
    h = MatMul(g, crossed)  i = Gemm <transB = 1> (h, crossed)
    j = MatMul(left, i)  y = MatMul(j, shown)  z = MatMul(x, stack)
}"""


@pytest.mark.parametrize("fmt", ["int4_asym", "bf16", "e4m3fn"])
def test_shared_weights_are_stored_once_or_kept_with_the_reason(tmp_path, fmt):
    names = ["twice", "turned", "tied", "crossed", "shown", "idle"]
    tensors = {name: normal(32, 32, seed=i) / 6 for i, name in enumerate(names)}
    model = model_of(SHARING, **tensors, left=normal(2, 2), stack=normal(3, 32, 32))
    model, inputs = onnx.shape_inference.infer_shapes(model), dict(x=normal(2, 32), ids=np.array([1, 5]))
    report, path = converted(model, tmp_path, fmt)
    if fmt == "int4_asym":
        assert report.kept == {
            "tied": "used by Gather",
            "crossed": "multiplied along both its axes",
            "shown": "used by an output",
            "idle": "not used",
            "left": "used by MatMul, and not as the weight",
            "stack": "a stack of matrices",
        }
        assert operators(path).count("MatMulNBits") == 4 and "Transpose" not in operators(path)
        assert len(onnx.load(path).graph.initializer) == 6 + 2 * 3
    else:
        assert [*report.kept] == ["idle"] and fl.load(path)["tied"].format == fl.get_format(fmt)
    for ours, expected in zip(run(path, **inputs), run(with_values(model, fl.load(path)), **inputs), strict=True):
        assert np.allclose(ours, expected, atol=1e-4)


@pytest.mark.parametrize("external", [False, True])
def test_subgraphs_and_constant_nodes(tmp_path, external):
    text = """(float[2, 64] x, bool c) => (float[2, 64] y) { y = If(c) <
        then_branch = yes () => (float[2, 64] p) { a = MatMul(x, outer)  p = MatMul(a, w) },
        else_branch = no () => (float[2, 64] q) { b = MatMul(x, held)  q = MatMul(b, w) } > }"""
    outer, held, *inner = (normal(64, 64, seed=seed) for seed in range(4))
    model, x = model_of(text, outer=outer), normal(2, 64)
    for branch, w in zip(model.graph.node[0].attribute, inner, strict=True):
        branch.g.initializer.append(numpy_helper.from_array(w, "w"))
    model.graph.node.insert(0, helper.make_node("Constant", [], ["held"], value=numpy_helper.from_array(held)))
    report = fl.convert(saved(model, tmp_path / "a.onnx", external), path := tmp_path / "b.onnx", "int4")
    onnx.checker.check_model(path, full_check=True)
    assert {change.name for change in report if change.stats} == {"outer", "held", "w", "w#2"} == {*fl.load(path)}
    for c, weights in ((True, (outer, inner[0])), (False, (held, inner[1]))):
        first, second = (fl.round_to(w, "int4", axis=0) for w in weights)
        assert np.allclose(run(path, x=x, c=np.array(c))[0], x @ first @ second, atol=1e-3)


@pytest.mark.parametrize("ir", [3, 7])
def test_weights_that_are_declared_as_inputs(tmp_path, ir):
    text = "(float[2, 32] x, float[32, 8] w, float[8] c) => (float[2, 8] y) { y = Gemm(x, w, c) }"
    report, path = converted(model_of(text, 8 if ir == 3 else 13, ir, w=normal(32, 8), c=normal(8)), tmp_path, "int8")
    assert [each.name for each in onnx.load(path).graph.input] == (["x"] if ir == 3 else ["x", "c"])
    assert ("w is no longer an input of the model" in report.notes) == (ir == 7)
    assert np.allclose(run(path, x=normal(2, 32))[0], normal(2, 32) @ normal(32, 8) + normal(8), atol=0.2)


def test_formats_that_the_model_cannot_take(tmp_path):
    model = product(normal(64, 8))
    report, path = converted(model, tmp_path, "q4_1")
    assert fl.load(path)["w"].format == fl.get_format("int4_asym") and "q4_1" in report.notes[0]
    model.opset_import[0].version = 13
    assert converted(model, tmp_path, "e4m3fn")[0].kept == {"w": "the model's opset, 13, has no e4m3fn"}
    double = model_of("(double[2, 64] x) => (double[2, 8] y) { y = MatMul(x, w) }", w=normal(64, 8, dtype="f8"))
    assert converted(double, tmp_path, "int4")[0].kept == {"w": "MatMulNBits does not compute in float64"}
    _, path = converted(product(normal(64, 8, dtype=ml_dtypes.bfloat16)), tmp_path, "int4")
    assert onnx.load(path).graph.initializer[1].data_type == TensorProto.BFLOAT16
    assert same(fl.load(path)["w"], fl.quantize(normal(64, 8, dtype=ml_dtypes.bfloat16), "int4_bf16", axis=0))
    for fmt in ("nvfp4", "int4_row", "tf32"):
        with pytest.raises(ValueError, match="has no"):
            fl.convert(path, tmp_path / "refused.onnx", fmt)
    fl.save(tmp_path / "a.h5", {"w": normal(64, 8)})
    for fmt in ("same", "int4"):
        with pytest.raises(ValueError, match="needs a graph"):
            fl.convert(tmp_path / "a.h5", tmp_path / "refused.onnx", fmt)
    assert not (tmp_path / "refused.onnx").exists()


@pytest.mark.parametrize("external", [False, True])
def test_an_error_bound_holds_for_what_the_runtime_computes(tmp_path, external):
    w = normal(96, 40) * np.geomspace(0.01, 1, 40, dtype="f4")
    report = fl.convert(saved(product(w), tmp_path / "a.onnx", external), tmp_path / "b.onnx", max_error=0.1)
    error = (run(tmp_path / "b.onnx", x=np.eye(96, dtype="f4"))[0] - w).std() / w.std()
    assert report["w"].after.startswith("int4") and report["w"].stats.rms_over_std == pytest.approx(error, rel=0.01)


def listing(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_model_and_its_data_are_replaced_together_or_not_at_all(tmp_path):
    good, bad, path = normal(64, 32), normal(64, 32), tmp_path / "out" / "m.onnx"
    bad[5, 5], x = np.nan, np.eye(64, dtype="f4")
    sources = [saved(product(w), tmp_path / name / "m.onnx", True) for name, w in dict(good=good, bad=bad).items()]
    path.parent.mkdir()
    report = fl.convert(sources[0], path, "int8")
    before = listing(path.parent)
    assert before.keys() == {"m.onnx", "m.onnx.data"} and report.target_size == sum(map(len, before.values()))
    with pytest.raises(fl.QuantizeError):
        fl.convert(sources[1], path, "int4", overwrite=True)
    assert listing(path.parent) == before
    (path.parent / "m.onnx.data").chmod(0o600)
    fl.convert(path, path, "int4", overwrite=True)
    assert listing(path.parent).keys() == {"m.onnx", "m.onnx.data.1"}
    assert os.name == "nt" or (path.parent / "m.onnx.data.1").stat().st_mode & 0o777 == 0o600
    assert np.allclose(run(path, x=x)[0], fl.round_to(fl.round_to(good, "int8", axis=0), "int4", axis=0), atol=1e-6)


def test_a_failed_check_leaves_no_data_behind(tmp_path, monkeypatch):
    source = saved(product(normal(64, 32)), tmp_path / "m.onnx", True)
    before = listing(tmp_path)
    monkeypatch.setattr("float_lab.conversion.verify.is_within", lambda *arguments: False)
    with pytest.raises(fl.QuantizeError):
        fl.convert(source, tmp_path / "out.onnx", max_error=0.1)
    assert listing(tmp_path) == before


def test_old_data_goes_once_no_model_uses_it(tmp_path):
    fl.convert(saved(product(normal(64, 32)), tmp_path / "a.onnx", True), path := tmp_path / "m.onnx", "same")
    (backup := tmp_path / "backup.onnx").write_bytes(path.read_bytes())
    fl.convert(path, path, "int4", overwrite=True)
    assert same(fl.load(backup)["w"], normal(64, 32)) and (tmp_path / "m.onnx.data.1").exists()
    fl.convert(saved(product(normal(64, 32)), tmp_path / "inline.onnx"), path, "int4", overwrite=True)
    assert not (tmp_path / "m.onnx.data.1").exists()


def test_the_other_tools_see_one_weight(tmp_path):
    model = product(w := normal(75, 20))
    model.graph.initializer[0].name = model.graph.node[0].input[1] = name = "/layer.0/onnx::MatMul_7"
    theirs = saved(by_their_quantiser(model, block_size=32, is_symmetric=True), tmp_path / "theirs.onnx")
    _, ours = converted(model, tmp_path, "int4")
    assert not fl.diff(ours, theirs) and fl.diff(tmp_path / "in.onnx", theirs)
    for suffix in ("h5", "safetensors", "npz"):
        report = fl.convert(theirs, path := tmp_path / f"m.{suffix}", "same")
        assert report.losses == ["the model's graph"] and report[name].nbytes
        assert same(*fl.load(path).values(), fl.round_to(w, "int4", axis=0))


def test_a_result_too_large_for_one_message_gets_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr("float_lab.files.types.onnx.MESSAGE_LIMIT", 4000)
    _, path = converted(by_their_quantiser(product(normal(64, 32))), tmp_path, "fp32")
    assert (tmp_path / "out.onnx.data").stat().st_size == 64 * 32 * 4
    assert same(run(path, x=np.eye(64, dtype="f4"))[0], fl.load(tmp_path / "in.onnx")["w"])


@pytest.mark.slow
def test_a_model_past_2_gb(tmp_path):
    """Four-bit weights in one file, which pass the limit as floats and are then packed again."""
    layers, size = 9, 8192
    nodes = " ".join(
        f"h{i + 1} = com.microsoft.MatMulNBits <K = {size}, N = {size}, bits = 4, block_size = 32> (h{i}, b{i}, s)"
        for i in range(layers)
    )
    codes = {
        f"b{i}": np.random.default_rng(i).integers(0, 256, (size, size // 32, 16), np.uint8) for i in range(layers)
    }
    text = f"(float[1, {size}] h0) => (float[1, {size}] h{layers}) {{ {nodes} }}"
    model, x = model_of(text, **codes, s=normal(size, size // 32) / 400), normal(1, size)
    model.opset_import.add(domain="com.microsoft", version=1)
    (expected,) = run(saved(model, tmp_path / "a.onnx"), h0=x)
    fl.convert(tmp_path / "a.onnx", tmp_path / "b.onnx", "fp32")
    fl.convert(tmp_path / "b.onnx", tmp_path / "c.onnx", "int8")
    assert (tmp_path / "b.onnx.data").stat().st_size > 2**31
    for name, error in (("b.onnx", 1e-4), ("c.onnx", 0.02)):
        assert np.linalg.norm(run(tmp_path / name, h0=x)[0] - expected) < error * np.linalg.norm(expected)
    (tmp_path / "b.onnx.data").unlink()


@pytest.mark.slow
def test_minilm(tmp_path):
    from huggingface_hub import hf_hub_download

    source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 20000, (2, 24))
    inputs = dict(input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
    fl.convert(source, path := tmp_path / "ours.onnx", "int4")
    model, ours, (y,) = onnx.load(source), fl.load(path), run(path, **inputs)
    assert operators(path).count("MatMulNBits") == 36
    assert np.allclose(y, run(with_values(model, ours), **inputs)[0], atol=1e-4)
    theirs = saved(by_their_quantiser(model, block_size=32, is_symmetric=True), tmp_path / "theirs.onnx")
    assert np.allclose(y, run(theirs, **inputs)[0], atol=1e-5)
    assert ours.keys() == (loaded := fl.load(theirs)).keys() and all(same(ours[name], loaded[name]) for name in ours)
    fl.convert(theirs, tmp_path / "theirs.h5", "same")
    assert ours.keys() == (loaded := fl.load(tmp_path / "theirs.h5")).keys()
    assert all(same(ours[name], loaded[name]) for name in ours)


@pytest.mark.parametrize("first", [["fp16"], ["bf16"], ["fp16", "e4m3fn"]])
def test_a_weight_is_packed_through_its_casts(tmp_path, first):
    model = product(normal(64, 8))
    for fmt in first:
        model = onnx.load(converted(model, tmp_path, fmt)[1])
    (w,) = run(model, x=(x := np.eye(64, dtype="f4")))
    _, path = converted(model, tmp_path, "int4")
    assert operators(path) == ["MatMulNBits"]
    assert np.allclose(run(path, x=x)[0], fl.round_to(w, fl.load(path)["w"].format, axis=0), atol=1e-6)


def test_a_weight_that_is_multiplied_in_two_types_is_kept(tmp_path):
    text = """(float[M, 64] x, float16[M, 64] h) => (float[M, 8] y, float16[M, 8] z) {
        wide = Cast <to = 1> (w) y = MatMul(x, wide) z = MatMul(h, w) }"""
    report, _ = converted(model_of(text, w=normal(64, 8, dtype="f2")), tmp_path, "int4")
    assert report.kept == {"w": "multiplied in several types"}


def test_a_refusal_names_their_quantiser(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    model = product(normal(64, 8))
    model.graph.initializer[0].name = model.graph.node[0].input[1] = "fc.weight"
    quantize_dynamic(saved(model, tmp_path / "in.onnx"), tmp_path / "q.onnx")
    with pytest.raises(ValueError, match="by ONNX Runtime"):
        fl.convert(tmp_path / "q.onnx", tmp_path / "out.onnx", "int4")


def test_zero_points_that_onnx_runtime_refuses_are_not_written(tmp_path):
    w, x = normal(64, 8), normal(2, 64)
    report, path = converted(product(w), tmp_path, fl.Scheme(fl.Integer(8), rule="float_zero"))
    assert "zero points" in report.kept["w"] and np.allclose(run(path, x=x)[0], x @ w, atol=1e-5)


@pytest.mark.skipif(not hasattr(TensorProto, "FLOAT6E2M3"), reason="this onnx has no FP6")
def test_a_weight_in_six_bits_is_packed_through_its_cast(tmp_path):
    model = product(normal(64, 8))
    model.opset_import[0].version, model.ir_version = onnx.defs.onnx_opset_version(), onnx.IR_VERSION
    report, path = converted(onnx.load(converted(model, tmp_path, "e2m3fn")[1]), tmp_path, "int4")
    assert report["w"].before == "e2m3fn" and operators(path) == ["MatMulNBits"]
