"""A plot for each group of benchmarks. Labels lie on the bars, so that it can be read at a phone's width."""

import io
from typing import NamedTuple

import PIL.Image
from benchmark_data import GROUPS, OURS, Group, Row, duration, say, verdict
from IPython.display import Image, display
from matplotlib.figure import Figure

USUAL, LOSS, PEER = "#A9D8F4", "#F7A072", "#DDDDDD"
WIDTH, LINE, DPI = 4.4, 0.215, 125  # inches, but for the last


class Line(NamedTuple):
    left: str
    right: str = ""
    length: float = 0  # of its bar, as a share of the width
    color: str = "white"
    weight: str = "normal"


GAP = Line("")


def _bars(row: Row) -> list[tuple[str, float, str]]:
    return [(OURS, row.ours, LOSS if row.is_loss else USUAL), *((name, t, PEER) for name, t in row.peers.items())]


def _time_lines(group: Group) -> list[Line]:
    lines = [Line("Time, scaled case by case. Shorter is faster.")]
    for row in group.rows:
        longest = max(time for _, time, _ in _bars(row))
        lines += [GAP, Line(row.case, weight="bold")]
        for name, time, color in _bars(row):
            label = f"{name}: {verdict(row.slowness)}" if name == OURS and row.peers else name
            lines.append(Line(label, duration(time), time / longest, color))
    return lines


def _rate_lines(group: Group) -> list[Line]:
    copy = group.facts["copy_rate"]
    lines = [Line("Bytes a second, as a share of a copy. Longer is faster."), GAP]
    lines.append(Line("a plain copy on the GPU", f"{copy / 1e9:,.0f} GB/s", 1, PEER))
    for row in group.rows:
        lines.append(GAP)
        for name, time, color in _bars(row):
            share = row.facts["nbytes"] / time / copy
            label = row.case + " (loses)" * row.is_loss if name == OURS else f"the same in {name}"
            lines.append(Line(label, f"{duration(time)}, {share:.0%}", min(share, 1), color))
    return lines


def plot(title: str) -> None:
    """float_lab in blue, or in orange where a peer is faster, and the peers in grey."""
    if title not in GROUPS:
        return say(f"*“{title}” has not been recorded.*")
    group = GROUPS[title]
    lines = [Line(title, weight="bold"), Line(group.hardware), Line(f"Timed: {group.facts['clock']}")]
    lines += _rate_lines(group) if "copy_rate" in group.facts else _time_lines(group)
    heights = [0.35 if line is GAP else 1 for line in lines]
    figure = Figure(figsize=(WIDTH, LINE * (sum(heights) + 0.4)))
    ax = figure.add_axes((0.01, 0, 0.98, 1), xlim=(0, 1), ylim=(sum(heights) + 0.2, -0.2))
    ax.set_axis_off()
    for i, line in enumerate(lines):
        y = sum(heights[:i]) + 0.5
        style = dict(va="center", size=10.5 if i == 0 else 10, color="#555555" if 0 < i < 4 else "black")
        ax.barh(y, line.length, 0.9, color=line.color)
        ax.text(0.01, y, line.left, weight=line.weight, **style)
        ax.text(0.99, y, line.right, ha="right", **style)
    raw, png = io.BytesIO(), io.BytesIO()
    figure.savefig(raw, dpi=DPI)
    PIL.Image.open(raw).convert("RGB").quantize(32, PIL.Image.Quantize.MAXCOVERAGE).save(png, "png", optimize=True)
    display(Image(png.getvalue()))
