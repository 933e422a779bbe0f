"""`quantize(..., gram=)`: against GPTQ as its paper states it, for every kind of scheme, and on bad input."""

import gguf
import numpy as np
import pytest

import float_lab as fl
from float_lab.files.gguf_blocks import gguf_blocks

SCHEMES = ["q4_0", "q4_1", "int3_asym", "uint3:bf16:24:float_zero", "nf4", "nvfp4", "mxfp4", "mxint8", "fp8_tensor"]
SCHEMES += ["int4_row", "q3_k", "q4_k", "iq4_xs", "int3_asym_block4x24", "e2m1:e4m3:4x16:amax:global"]
FORMATS = ["e3m2fn", "e4m3fnuz", "bf16", "tf32", "e11m10"]
W = np.float32(np.random.default_rng(0).standard_t(5, (70, 200)))


def inputs(columns, rows=1000):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 12)) @ rng.normal(size=(12, columns))
    return x * rng.lognormal(0, 0.3, columns)


X = inputs(200)
H = X.T @ X


def output_error(q, w=W, x=X):
    return np.linalg.norm(x @ (q.dequantize() - np.float64(w)).reshape(len(w), -1).T)


def same_bits(a, b):
    return a.layout == b.layout and all(np.array_equal(a.parts[name], b.parts[name]) for name in a.parts)


def fixed_parts(q):
    return {name: getattr(q, name) for name in q.parts if name != "codes"}


def optimal_brain(w, h, rounded):
    """Round a column, update the others by the inverse Hessian, and eliminate it. Also gives each column's cost."""
    w, costs = np.float64(w), np.empty(len(h))
    inverse = np.linalg.inv(h + 0.01 * h.diagonal().mean() * np.eye(len(h)))
    for j in np.argsort(-h.diagonal()):
        costs[j] = 1 / inverse[j, j]
        w -= np.outer(w[:, j] - rounded(w)[:, j], inverse[j] * costs[j])
        inverse -= np.outer(inverse[j], inverse[j] * costs[j])
    return rounded(w), costs


@pytest.mark.parametrize("name", SCHEMES + FORMATS)
def test_it_is_gptq_under_fixed_scales_and_no_worse_where_it_chooses_them(name):
    w, h = W[:, :96], H[:96, :96]
    costs = optimal_brain(w, h, lambda v: v)[1]
    parts = {} if name in FORMATS else fixed_parts(fl.quantize(w, name, importance=costs))
    expected = optimal_brain(w, h, lambda v: fl.quantize(v, name, saturate=True, **parts).dequantize())[0]
    found = fl.quantize(w, name, gram=h, saturate=True, **parts).dequantize()
    assert (found == expected).all(axis=1).mean() > 0.9  # a near tie may send a row another way
    chosen = fl.quantize(w, name, gram=h).dequantize()
    assert np.std(X[:, :96] @ (chosen - w).T) < 1.005 * np.std(X[:, :96] @ (expected - w).T)


@pytest.mark.parametrize("name", SCHEMES + FORMATS)
def test_it_lowers_the_error_of_unseen_outputs_on_any_number_of_threads(name, monkeypatch):
    found = []
    for threads in (1, 3):
        monkeypatch.setattr(fl.settings, "threads", threads)
        found.append(fl.quantize(W, name, gram=X[:500].T @ X[:500]))
    plain = fl.quantize(W, name)
    assert same_bits(*found) and found[0].layout == plain.layout
    assert output_error(found[0], x=X[500:]) < 0.7 * output_error(plain, x=X[500:])


def test_gguf_reads_the_result():
    x = inputs(256)
    q = fl.quantize(np.resize(W, (8, 256)), "q4_k", gram=x.T @ x)
    decoded = gguf.dequantize(gguf_blocks(q.layout, q.parts), gguf.GGMLQuantizationType.Q4_K)
    assert np.array_equal(decoded.reshape(q.shape), q.dequantize())


@pytest.mark.parametrize("name", ["q4_0", "fp8_tensor", "int3_asym_block4x24", "e4m3fn"])
def test_the_inputs_may_lie_along_any_axis(name):
    turned, q = fl.quantize(W.T, name, axis=0, gram=H), fl.quantize(W, name, gram=H)
    assert np.array_equal(turned.dequantize().T, q.dequantize())


def test_a_convolution_a_stack_a_vector_and_nothing():
    q = fl.quantize(W, "q4_0", gram=H).dequantize()
    for shape in [(70, 8, 5, 5), (7, 10, 200)]:
        assert np.array_equal(fl.quantize(W.reshape(shape), "q4_0", gram=H).dequantize().reshape(W.shape), q)
    assert np.array_equal(fl.quantize(W[3], "q4_0", gram=H).dequantize(), q[3])
    assert fl.quantize(W[:0], "q4_0", gram=H).shape == (0, 200)
    assert fl.quantize(W[:, :0], "q4_0", gram=H[:0, :0]).shape == (70, 0)
    assert fl.quantize(2.0, "q8_0", gram=[[1]]).shape == ()


def test_the_rule_and_given_scales_are_kept():
    ruled = fl.quantize(W, "q4_0")
    q = fl.quantize(W, "q4_0", method="rule", gram=H)
    assert np.array_equal(q.scales, ruled.scales) and output_error(q) < 0.7 * output_error(ruled)
    assert same_bits(q, fl.quantize(W, "q4_0", scales=ruled.scales, gram=H))


def test_singular_matrices():
    few = X[:5] * (np.arange(200) % 3 > 0)
    q, plain = fl.quantize(W, "q4_0", gram=few.T @ few), fl.quantize(W, "q4_0")
    assert output_error(q, x=few) < 0.2 * output_error(plain, x=few)
    assert np.std(q.dequantize() - W) < 1.5 * np.std(plain.dequantize() - W)
    assert same_bits(fl.quantize(W, "nf4", gram=0 * H), fl.quantize(W, "nf4", method="search"))


@pytest.mark.parametrize("name", ["q2_k", "q6_k", "iq4_xs"])
def test_panels_of_two_levels(name):
    x, w = inputs(512), np.resize(W, (5, 512))
    errors = [np.std(x @ (fl.quantize(w, name, gram=gram).dequantize() - w).T) for gram in (x.T @ x, None)]
    assert errors[0] < 0.7 * errors[1]


def test_only_proportions_count_and_the_arguments_are_untouched():
    w, h = W.copy(), H.copy()
    q = fl.quantize(w, "bf16", gram=h)
    assert np.array_equal(w, W) and np.array_equal(h, H)
    assert same_bits(q, fl.quantize(W, "bf16", gram=H * 2.0**-900))
    huge = fl.quantize(np.float64(W) * 2.0**900, "e11m7", gram=H * 2.0**900)
    assert np.array_equal(huge.dequantize() * 2.0**-900, q.dequantize())


def test_what_is_not_finite_stays_and_does_not_spread():
    w = W.copy()
    w[0, :32], w[1, 32:64], w[2] = np.nan, 0, 0
    for name in ("mxfp4", "q4_0", "bf16"):
        back = fl.quantize(w, name, gram=H).dequantize()
        assert np.array_equal(np.isnan(back), np.isnan(w)) and np.nanstd(back - w) < 0.3 and not back[2].any()
    w[3, 5] = -np.inf
    assert np.array_equal(np.isinf(fl.quantize(w, "bf16", gram=H).dequantize()), np.isinf(w))
    with pytest.raises(fl.QuantizeError, match=r"at \[3, 5\]"):
        fl.quantize(w, "mxfp4", gram=H)


@pytest.mark.parametrize(("name", "top"), [("e4m3fn", 448), ("fp16", 65504), ("mxfp4", 3.4e38)])
def test_feedback_never_overflows(name, top):
    w = np.float32(np.random.default_rng(0).uniform(0.6, 1, W.shape) * top)
    assert np.isfinite(fl.quantize(w, name, gram=H).dequantize()).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gram": H.diagonal()}, "square matrix"),
        ({"gram": X}, "square matrix"),
        ({"gram": np.eye(70)}, "has 200 inputs"),
        ({"gram": H, "axis": 0}, "has 70 inputs"),
        ({"gram": H * np.nan}, "NaN"),
        ({"gram": np.triu(H)}, "symmetric"),
        ({"gram": -H}, "negative diagonal"),
        ({"gram": 1 - np.eye(200)}, "negative eigenvalue"),
        ({"gram": H, "importance": H.diagonal()}, "leave out importance"),
        ({"gram": H, "rounding": "up"}, "leave out rounding"),
        ({"gram": H, "method": "gptq"}, "method"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fl.quantize(W, "q4_0", **options)
