"""Tables and plots of the recorded benchmarks in data/, for the pages that show them."""

import io
import json
import re
import statistics
from pathlib import Path

import matplotlib.pyplot as plt
import PIL.Image
from IPython.display import HTML, Image, display

from float_lab.display.html import table_html
from float_lab.tools.style import COLORS, label_rows, legend_above, log_axis, styled_axes

RUNS = {path.stem: json.loads(path.read_text()) for path in sorted(Path(__file__).with_name("data").glob("*.json"))}
OURS, SHORT, *PEERS = COLORS


def groups(run: str) -> dict[str, list[dict]]:
    found: dict[str, list[dict]] = {}
    for row in RUNS[run]["rows"]:
        found.setdefault(row["group"], []).append(row)
    return found


def is_short(row: dict) -> bool:
    return bool(row["target"]) and row["ratio"] < row["target"]


def times(ratio: float) -> str:
    return f"{ratio:,.0f}×" if ratio >= 100 else f"{ratio:.1f}×" if ratio >= 10 else f"{ratio:.2f}×"


def summary(*runs: str) -> HTML:
    """For each group with targets: how many rows meet theirs, and the spread of the ratios to the peer."""
    lines = []
    for run in runs:
        for group, rows in groups(run).items():
            if aimed := [row for row in rows if row["target"]]:
                ratios = [row["ratio"] for row in aimed]
                met = f"{sum(not is_short(row) for row in aimed)} of {len(aimed)}"
                peers = ", ".join(dict.fromkeys(row["against"] for row in aimed))
                lines.append([group, met, peers, *(times(pick(ratios)) for pick in (min, statistics.median, max))])
    return HTML(table_html(["work", "targets met", "against", "worst", "median", "best"], lines))


def hardware() -> HTML:
    lines = [
        [run["command"].removeprefix("python "), run["gpu"] or "", run["cpu"], run["date"]] for run in RUNS.values()
    ]
    return HTML(table_html(["script", "GPU", "CPU", "date"], lines))


def plot(run: str, *names: str) -> None:
    """A plot for each named group of a run, or for all of them."""
    for group in names or groups(run):
        figure, raw, png = _plot_group(group, groups(run)[group]), io.BytesIO(), io.BytesIO()
        figure.savefig(raw, dpi=110)
        plt.close(figure)
        # Hundreds of rows fit a page only with a small palette.
        PIL.Image.open(raw).convert("RGB").quantize(32, PIL.Image.Quantize.MAXCOVERAGE).save(png, "png", optimize=True)
        display(Image(png.getvalue(), alt=group))


def _plot_group(group: str, rows: list[dict]) -> plt.Figure:
    rated = len({row["unit"] for row in rows}) == 1 and rows[0]["unit"]

    unit, per_second = ("ms", 1e3) if statistics.median(row["seconds"] for row in rows) > 5e-3 else ("µs", 1e6)

    def place(row: dict, seconds: float) -> float:
        return row["work"] / seconds if rated else seconds * per_second

    ax = styled_axes(height=1.05 + 0.165 * len(rows))
    ax.figure.set(figwidth=8.3)
    # A peer whose name starts with a digit is only a fixed limit, and the target's tick shows it.
    peers = list(dict.fromkeys(name for row in rows for name in row["peers"] if not name[0].isdigit()))
    styles = {name: dict(color=PEERS[i % 5], marker="sD^v<>PX"[i % 8], ms=4.5) for i, name in enumerate(peers)}
    styles |= {"target": dict(color="black", marker="|", ms=9), "float_lab": dict(color=OURS, marker="o", ms=6)}
    styles["float_lab, short of its target"] = dict(color=SHORT, marker="o", ms=6, mfc="white", mew=1.6)
    drawn, places = {}, []
    for y, row in enumerate(rows):
        points = {name: seconds for name, seconds in row["peers"].items() if name in styles}
        if row["target"]:
            points["target"] = row["peers"][row["against"]] / row["target"]
        points["float_lab, short of its target" if is_short(row) else "float_lab"] = row["seconds"]
        xs = [place(row, seconds) for seconds in points.values()]
        ax.plot([min(xs), max(xs)], [y, y], color="#CCCCCC", lw=0.8)
        for name, x in zip(points, xs, strict=True):
            (drawn[name],) = ax.plot(x, y, ls="", **styles[name])
        places += xs
        ours = f"{xs[-1]:,.0f}" if xs[-1] >= 100 else f"{xs[-1]:.3g}"
        peer = re.sub(r"^\d.*", "the target", row["against"] or "").replace("ONNX Runtime", "ORT")
        note = f"{ours}   {times(row['ratio'])} {peer}" if peer else ours
        ax.text(
            1.01,
            y,
            note,
            transform=ax.get_yaxis_transform(),
            va="center",
            size=7.5,
            color=SHORT if is_short(row) else "black",
        )
    label_rows(ax, [row["case"] for row in rows])
    ax.tick_params(labelsize=7.5)
    log_axis(ax, "x", min(places), max(places))
    ax.xaxis.set_inverted(not rated)
    ax.set_xlabel(f"{group}, {rated or unit} (faster to the right)", size=9)
    legend_above(ax, dict(sorted(drawn.items(), key=lambda item: not item[0].startswith("float_lab"))))
    return ax.figure
