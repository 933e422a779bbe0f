"""`gpu.upscale` against torch, ONNX Runtime and the index rules written out one element at a time."""

import numpy as np
import pytest
import torch
from bench.ort_support import run_op
from gpu_formats import both_devices
from PIL import Image

import float_lab as fl
from float_lab import gpu

SMOOTH = [
    dict(mode=mode, align_corners=align, antialias=antialias)
    for mode in ("bilinear", "bicubic")
    for align in (False, True)
    for antialias in (False, True)
]
EVERY_KERNEL = [dict(mode="nearest"), *(options for options in SMOOTH if not options["align_corners"])]


def name(options):
    return "-".join(value if key == "mode" else key for key, value in options.items() if value)


def nearest(x, shape):
    return x[np.ix_(*[np.arange(new) * old // new for old, new in zip(x.shape, shape, strict=True)])]


def expected(x, shape, mode="nearest", **options):
    if mode == "nearest":
        return nearest(x, shape)
    planes = nearest(x, (*shape[:-2], *x.shape[-2:])).astype(np.float64).reshape(1, -1, *x.shape[-2:])

    def resized(data, size):
        return data if data.shape[-2:] == size else torch.nn.functional.interpolate(data, size, mode=mode, **options)

    # An axis at a time, always as the last one: torch's antialias misreads the rows of a result one column wide.
    wide = resized(torch.from_numpy(planes), (x.shape[-2], shape[-1]))
    return resized(wide.mT.contiguous(), (shape[-1], shape[-2])).mT.numpy().reshape(shape)


def assert_resizes(view, x, shape, **options):
    got = gpu.upscale(view, shape, **options).numpy()
    np.testing.assert_allclose(got, expected(x, shape, **options), rtol=0, atol=3e-6 * (options["mode"] != "nearest"))


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_the_index_rules_differ_where_they_should():
    picked = {rule: gpu.upscale(np.arange(14), 2, index_rule=rule).numpy()[1] for rule in ("exact", "ggml", "torch")}
    assert picked == {"exact": 7, "ggml": 6, "torch": 7}


@pytest.mark.parametrize("options", SMOOTH, ids=name)
def test_one_value_fills_the_result(options):
    np.testing.assert_allclose(gpu.upscale([[5]], (3, 3), **options), np.full((3, 3), 5), rtol=2e-7)


def test_nearest_rules_match_torch_and_onnx_runtime():
    rng = np.random.default_rng(0)
    differences = {"torch": 0, "ggml": 0}
    for old, new in [(14, 2), (26, 22), (2, 82), *(2 * rng.integers(1, 128, (100, 2))).tolist()]:
        x = np.arange(old, dtype=np.float32).reshape(1, 1, 1, old)
        shape, options = np.array([1, 1, 1, new]), dict(coordinate_transformation_mode="asymmetric")
        peers = {
            "torch": torch.nn.functional.interpolate(torch.from_numpy(x), (1, new)).numpy(),
            "ggml": run_op("Resize", [x, None, None, shape], nearest_mode="floor", **options),
        }
        for rule, peer in peers.items():
            np.testing.assert_array_equal(gpu.upscale(x, new, index_rule=rule), peer)
            differences[rule] += not np.array_equal(peer, nearest(x, shape))
    assert all(differences.values())


def test_centred_rules_match_torch_and_pillow():
    # Past 127 outputs torch takes another loop, which breaks ties differently on CPUs with a fused multiply-add.
    pairs = np.random.default_rng(0).integers(1, [400, 127], (60, 2)).tolist()
    for old, new in [(2, 41), (2, 7), (14, 49), (5, 5), (9, 1), (1, 4), *pairs]:
        x = np.arange(old, dtype=np.float32)[None]
        peer = torch.nn.functional.interpolate(torch.from_numpy(x)[None, None], (1, new), mode="nearest-exact")[0, 0]
        np.testing.assert_array_equal(gpu.upscale(x, new, index_rule="nearest-exact"), peer)
        peer = Image.fromarray(x).resize((new, 1), Image.Resampling.NEAREST)
        np.testing.assert_array_equal(gpu.upscale(x, new, index_rule="pillow"), peer)


def test_the_node_tests_of_onnx_that_the_page_claims():
    import onnx.backend.test.case.node.resize

    claimed = 0
    for case in onnx.backend.test.case.node._NodeTestCases:
        node, ((x, *_, size), (y,)) = case.model.graph.node[0], case.data_sets[0]
        given = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        mode, grid = given.pop("mode"), given.pop("coordinate_transformation_mode", b"half_pixel")
        is_whole = size.dtype == np.int64 or (size == size.round()).all()
        if mode != b"nearest" and grid in (b"half_pixel", b"align_corners") and not given and is_whole:
            found = gpu.upscale(x, y.shape, "bi" + mode.decode(), align_corners=grid == b"align_corners")
            np.testing.assert_allclose(found, y, atol=1e-5, err_msg=case.name)
            claimed += 1
    assert claimed >= 6


@pytest.mark.parametrize("options", [options for options in SMOOTH if name(options).count("-") < 2], ids=name)
@pytest.mark.parametrize("size", [(31, 40), (5, 4), (7, 33)])
def test_matches_onnx_runtime(options, size):
    x, shape = normal(2, 3, 13, 17), (2, 3, *size)
    attributes = dict(mode=options["mode"][2:])
    if options["align_corners"]:
        attributes |= dict(coordinate_transformation_mode="align_corners")
    if options["antialias"]:
        attributes |= dict(antialias=1, exclude_outside=1, cubic_coeff_a=-0.5)
    peer = run_op("Resize", [x, None, None, np.array(shape)], **attributes)
    np.testing.assert_allclose(gpu.upscale(x, shape, **options), peer, atol=3e-5)


@pytest.mark.parametrize("options", [dict(mode="nearest"), *SMOOTH], ids=name)
@both_devices
def test_random_shapes_and_strides_match_torch(gpu_mode, options):
    rng = np.random.default_rng(1)
    for _ in range(25):
        ndim = rng.integers(2, 6)
        limits = [5] * (ndim - 2) + [40, 40]
        order = rng.permutation(ndim)
        base = normal(*rng.integers(1, limits)[np.argsort(order)].tolist())
        index = tuple(slice(None, None, rng.choice([1, 1, 2, -1, -3])) for _ in range(ndim))
        view, x = gpu.tensor(base).permute(order)[index], base.transpose(order)[index]
        assert_resizes(view, x, tuple(rng.integers(1, limits).tolist()), **options)


@pytest.mark.parametrize("options", EVERY_KERNEL, ids=name)
@pytest.mark.parametrize("shape", [(1, 5, 517, 640), (1, 5, 333, 801)])
def test_results_large_enough_for_strips_of_rows(options, shape):
    x = normal(1, 5, 200, 90)
    assert_resizes(x, x, shape, **options)


@pytest.mark.parametrize("options", EVERY_KERNEL, ids=name)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((2, 3, 50, 60), (3, 2, 170, 132)),
        ((1, 1, 200, 300), (1, 2, 3, 2)),
        ((5, 20_004), (2, 30_006)),
        ((9, 9), (9000, 3)),
    ],
)
def test_past_the_binding_limit(small_bindings, options, old, new):
    x = normal(*old)
    assert_resizes(x, x, new, **options)
    assert_resizes(gpu.tensor(x.T).T[..., ::-1], x[..., ::-1], new, **options)


def test_more_taps_than_a_loop_may_take():
    x = normal(1, 300_000) + 1
    assert_resizes(x, x, (1, 2), mode="bicubic", antialias=True)


def test_nearest_keeps_every_bit():
    bits = np.array([0x7FC00123, 0xFF800000, 0x80000000, 1], np.uint32)
    np.testing.assert_array_equal(gpu.upscale(bits.view(np.float32), 8).numpy().view(np.uint32), bits.repeat(2))


@pytest.mark.parametrize("options", SMOOTH, ids=name)
def test_a_nan_spreads_no_further_than_its_taps(options):
    x = normal(3, 40)
    x[1, 20] = np.nan
    got = np.isnan(gpu.upscale(x, (3, 27), **options).numpy())
    assert not got[[0, 2]].any()
    np.testing.assert_array_equal(got[1], np.isnan(expected(x[1:2], (1, 27), **options))[0])


def test_a_channel_of_a_mix_and_a_replay():
    x, options = normal(2, 9, 14), dict(mode="bicubic", antialias=True)
    assert_resizes(gpu.tensor(x).unpack("b"), x, (3, 4, 20), **options)
    replay = gpu.record(lambda t: gpu.upscale(t, (3, 5, 21), **options), np.zeros_like(x))
    np.testing.assert_allclose(replay(x), expected(x, (3, 5, 21), **options), atol=3e-6)


def test_short_shapes_scalars_packed_and_empty_tensors():
    x = normal(2, 3, 4, 32)
    np.testing.assert_array_equal(gpu.upscale(x, (8, 5)), nearest(x, (2, 3, 8, 5)))
    assert gpu.upscale(3.0, ()).numpy() == 3
    assert gpu.upscale(np.arange(14), 2, "Nearest ", "GGML").numpy()[1] == 6
    q = fl.quantize(x, "mxfp4")
    np.testing.assert_array_equal(gpu.upscale(q, 64), q.dequantize().repeat(2, axis=-1))
    assert gpu.upscale(x, (0, 7), "bicubic").numpy().shape == (2, 3, 0, 7)
    assert gpu.upscale(x[:0], (8, 8), "bilinear").numpy().shape == (0, 3, 8, 8)


@pytest.mark.parametrize(
    ("old", "shape", "options", "message"),
    [
        ((2, 2), (4, 4), dict(mode="lanczos"), "nearest, bilinear, bicubic"),
        ((2, 2), (4, 4), dict(index_rule="onnx"), "exact, ggml, torch"),
        ((2, 2), (4, 4), dict(antialias=True), "need mode="),
        ((2, 2), (1, 4, 4), {}, "more axes"),
        ((2, 2), (4, -1), {}, "negative"),
        ((0, 2), (4, 4), {}, "empty"),
    ],
)
def test_bad_arguments_are_named(old, shape, options, message):
    with pytest.raises(ValueError, match=message):
        gpu.upscale(np.zeros(old), shape, **options)


def test_scale_factors_huge_shapes_and_freed_tensors_are_refused():
    x = gpu.tensor(np.ones((2, 2)))
    with pytest.raises(TypeError, match="integer"):
        gpu.upscale(x, (2.5, 2.5))
    with pytest.raises((ValueError, MemoryError), match="bytes"):
        gpu.upscale(x, (1 << 40, 1 << 20))
    with pytest.raises(ValueError, match="shorter than"):
        gpu.upscale(x[0].broadcast_to((1 << 32, 2)), (4, 4))
    x.free()
    with pytest.raises(ValueError, match="freed"):
        gpu.upscale(x, (4, 4))
