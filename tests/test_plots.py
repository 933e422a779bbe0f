"""The plots and the Jupyter displays, on awkward formats and data as well as the usual ones."""

from html.parser import HTMLParser

import matplotlib.pyplot as plt
import ml_dtypes
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import float_lab as fl

pytestmark = pytest.mark.filterwarnings("error")

WEIGHTS = np.random.default_rng(0).normal(size=(8, 100))
AWKWARD = [
    fl.Format(11, 20),  # nearly all of float64
    fl.Format(3, 2, bias=1070),  # float64's subnormals
    fl.Format(1, 0, specials="none"),  # one positive value
    fl.Format(0, 7, specials="none"),  # no normal value
    fl.Format(5, 7, name=r"$\nonsense$"),
    fl.Format(4, 2, name="_hidden"),
    "e8m0",
]
FORMAT_PLOTS = [fl.plot_bits, fl.plot_values, fl.plot_spacing, fl.plot_error, fl.plot_ranges]


def axes():
    return Figure(figsize=(7, 3), dpi=72).subplots()


def drawn_text(ax):
    ax.figure.draw_without_rendering()
    return [text.get_text() for text in ax.findobj(Text)]


def counts(ax):
    pairs = (label.partition(": ") for label in ax.get_legend_handles_labels()[1])
    return {name: int(count.replace(",", "")) for name, _, count in pairs if count}


@pytest.mark.parametrize("plot", FORMAT_PLOTS)
def test_every_named_format_is_drawn_on_the_given_axes(plot):
    ax, settings = axes(), dict(plt.rcParams)
    assert plot(fl.list_formats(), ax=ax) is ax
    names = {text.removesuffix(" element") for text in drawn_text(ax)}
    assert names >= {f.name for f in fl.list_formats()}
    assert dict(plt.rcParams) == settings


@pytest.mark.parametrize("f", AWKWARD, ids=str)
@pytest.mark.parametrize("plot", FORMAT_PLOTS)
def test_awkward_formats(plot, f):
    assert str(f).replace("$", r"\$") in " ".join(drawn_text(plot(f, ax=axes())))


@pytest.mark.parametrize("f", [*AWKWARD, "int4", "mxfp4"], ids=str)
def test_awkward_formats_with_data(f):
    ax = fl.plot_histogram(WEIGHTS, f, ax=axes())
    assert "magnitude" in drawn_text(ax) and sum(counts(ax).values()) == WEIGHTS.size
    assert "odd" in drawn_text(fl.plot_rounding(f, "odd", ax=axes()))


def test_values_are_those_of_ml_dtypes():
    ax = fl.plot_values("e4m3", log=False, ax=axes())
    ticks = sorted(tick[0, 0] for lines in ax.collections for tick in lines.get_segments())
    assert ticks == np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(float).tolist()


def test_the_error_curve_bounds_the_real_error_closely():
    x, bound = fl.plot_error("e5m2", ax=axes()).lines[0].get_data()
    inputs = np.geomspace(x[0], x[-1], 100_000)
    error = np.abs(inputs.astype(ml_dtypes.float8_e5m2).astype(float) / inputs - 1)
    ratio = error / np.exp(np.interp(np.log(inputs), np.log(x), np.log(bound)))
    assert 0.99 < ratio.max() <= 1 + 1e-9


def test_a_second_call_keeps_the_first_curve_in_view():
    ax = fl.plot_error("e2m1", ax=fl.plot_error("fp16", ax=axes()))
    assert ax.get_xlim()[1] > 65504 and ax.lines[0].get_color() != ax.lines[1].get_color()


@pytest.mark.parametrize("fmt", ["e4m3", "e2m1", "fp16", "e5m3fnu", "nvfp4", "int4"])
def test_the_histogram_counts_as_compare_does(fmt):
    rng = np.random.default_rng(1)
    x = (rng.lognormal(0, 6, (300, 64)) * rng.choice([-1, 0, 1], (300, 64))).astype(">f4").T
    found, stats = counts(fl.plot_histogram(x, fmt, ax=axes())), fl.compare(x, fmt)[0].stats
    assert stats.flushed and (found.get("overflowed", 0), found["flushed to zero"]) == (stats.overflowed, stats.flushed)


@pytest.mark.parametrize(
    "x", [3.0, [2, 2], np.array([-128], np.int8), [1e-320, 1e308], WEIGHTS.astype(ml_dtypes.bfloat16)], ids=range(5)
)
def test_histograms_of_any_numbers(x):
    ax = fl.plot_histogram(x, "fp16", ax=axes())
    assert drawn_text(ax) and sum(counts(ax).values()) == np.size(x)


def test_the_histogram_says_what_it_leaves_out():
    assert "3 zero, infinite or NaN" in fl.plot_histogram([0, np.nan, np.inf, 1], "e2m1", ax=axes()).get_xlabel()


@pytest.mark.parametrize("scheme", ["mxfp6_e2m3", "nvfp4", "q4_1", "int2_asym", "fp8_row", "int4_tensor"])
def test_each_value_lies_on_a_level_of_its_block(scheme):
    ax = fl.plot_blocks(WEIGHTS, scheme, count=150, ax=axes())  # past a ragged block, into the second row
    levels = np.array([s for lines in ax.collections[:-1] for s in lines.get_segments() if len(s) == 2])
    for i, value in enumerate(fl.quantize(WEIGHTS, scheme).dequantize().flat[:150]):
        assert value in levels[(levels[:, 0, 0] < i) & (i < levels[:, 1, 0]), 0, 1]


def test_names_in_a_comparison_do_not_overlap():
    ax = fl.compare(WEIGHTS).plot()
    ax.figure.draw_without_rendering()
    boxes = [Text.get_window_extent(label).padded(-1) for label in ax.texts]
    plt.close(ax.figure)
    assert len(boxes) == 10 and all(box.count_overlaps(boxes) == 1 for box in boxes)


@pytest.mark.parametrize(("x", "label"), [([1.0], "exact"), ([1e9], "overflows")])
def test_a_comparison_without_an_ordinary_error(x, label):
    assert label in drawn_text(fl.compare(x, ["fp16", "e5m2"]).plot(axes()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fl.plot_bits(), "at least one format"),
        (lambda: fl.plot_error("bf61"), "did you mean"),
        (lambda: fl.plot_values("e2m1", up_to=0), "up_to"),
        (lambda: fl.plot_histogram(np.zeros(3), "bf16"), "no finite, non-zero"),
        (lambda: fl.plot_histogram(["a"], "bf16"), "text"),
        (lambda: fl.plot_blocks(WEIGHTS, "bf16"), "no blocks"),
        (lambda: fl.plot_blocks([], "mxfp4"), "no values"),
        (lambda: fl.plot_rounding("e2m1", "sideways"), "choose from"),
        (lambda: fl.plot_rounding("e2m1", within=(0, 7)), "-6 to 6"),
    ],
)
def test_bad_arguments_are_named_and_leave_no_empty_figure(call, message):
    figures = plt.get_fignums()
    with pytest.raises((ValueError, TypeError), match=message):
        call()
    assert plt.get_fignums() == figures


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_in_every_display(tmp_path):
    name = '<img src="x">&amp;$a$'
    f = fl.Format(3, 2, name=name)
    fl.save(tmp_path / "a.h5", {name: np.ones(3)})
    with fl.open(tmp_path / "a.h5") as file:
        for shown in (f, fl.Scheme(f), fl.quantize([1], f), fl.compare({name: WEIGHTS}, "bf16"), file):
            page = Page(shown._repr_html_())
            assert name in page.text and "img" not in page.tags


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (70, 40)])
@pytest.mark.parametrize("fmt", ["tf32", "nvfp4"])
def test_a_quantized_tensor_shows_its_shape_and_first_values(fmt, shape):
    text = Page(fl.quantize(np.full(shape, 1.5), fmt)._repr_html_()).text
    assert str(shape) in text and ("first values1.5" in text) == (0 not in shape)
