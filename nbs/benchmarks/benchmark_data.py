"""The recorded benchmarks in data/, as the sentences, lists and tables of the pages.

Each file holds the groups of one page, by title. `tests/bench/harness.py` writes them.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from IPython.display import HTML, Markdown, display

from float_lab.display.html import table_html

HERE = Path(__file__).parent
OURS = "float_lab"
LEVEL = 1.05  # times closer than this count as level


@dataclass
class Row:
    case: str
    facts: dict

    @property
    def times(self) -> dict[str, float]:
        """Seconds by name. A peer has its best recorded time."""
        return self.facts.get("times", {}) | self.facts.get("earlier", {})

    @property
    def ours(self) -> float:
        return self.times[OURS]

    @property
    def peers(self) -> dict[str, float]:
        """Each other library at its fastest setting, the fastest first."""
        best: dict[str, str] = {}
        for name in sorted(self.times, key=self.times.__getitem__):
            best.setdefault(name.split(",")[0], name)
        return {name: self.times[name] for library, name in best.items() if library != OURS}

    @property
    def slowness(self) -> float:
        """Our time over the fastest peer's; 0 without a peer."""
        return self.ours / min(self.peers.values()) if self.peers else 0

    @property
    def is_loss(self) -> bool:
        return self.slowness > LEVEL


@dataclass
class Group:
    title: str
    page: str
    facts: dict

    @property
    def rows(self) -> list[Row]:
        return [Row(row["case"], row) for row in self.facts["rows"]]

    @property
    def hardware(self) -> str:
        return self.facts["gpu"] or self.facts["cpu"]

    def row(self, start: str) -> Row:
        return next(row for row in self.rows if row.case.startswith(start))


GROUPS = {
    title: Group(title, page.name, facts)
    for page in sorted(HERE.glob("*.ipynb"))
    for path in HERE.glob(f"data/{page.stem.partition('_')[2]}.json")
    for title, facts in json.loads(path.read_text()).items()
}


def number(x: float) -> str:
    return f"{x:,.0f}" if x >= 9.95 else f"{x:.1f}"


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("µs", 1e6)
    return f"{number(seconds * scale)}\N{NO-BREAK SPACE}{unit}"


def verdict(slowness: float) -> str:
    if 1 / LEVEL <= slowness <= LEVEL:
        return "level"
    return f"{number(slowness)}× as slow" if slowness > 1 else f"{number(1 / slowness)}× as fast"


def say(text: str) -> None:
    display(Markdown(text))


def table(headers: list[str], lines: list[list[str]], caption: str | None = None) -> None:
    display(HTML(table_html(headers, lines, caption)))


def times_table(title: str, columns: dict[str, str]) -> None:
    """A group's times, with the header of each column and the name of the time in it."""
    group = GROUPS[title]
    lines = [
        [row.case, *(duration(row.times[name]) if name in row.times else "" for name in columns.values())]
        for row in group.rows
    ]
    table(["", *columns], lines, f"{title} ({group.hardware}; {group.facts['clock']})")


def headlines(*picks: tuple[str, str]) -> None:
    """A table of rows, each given by its group's title and the start of its case, with all their peers."""
    lines = ["| work | float_lab | beside |", "|---|---|---|"]
    groups = [(GROUPS[title], start) for title, start in picks if title in GROUPS]
    picked = [(group, row) for group, start in groups for row in group.rows if row.case.startswith(start)]
    for group, row in picked:
        peers = (f"{name}: {duration(time)} (we are {verdict(row.ours / time)})" for name, time in row.peers.items())
        clock = "" if group.facts["clock"] == "wall clock" else f" ({group.facts['clock']})"
        work = f"[{group.title}]({group.page}): {row.case}{clock}"
        lines.append(f"| {work} | {duration(row.ours)} | {'<br>'.join(peers)} |")
    say("\n".join(lines))


def losses() -> None:
    """Every row in which a peer is faster, under its group."""
    lines = []
    for group in GROUPS.values():
        if lost := [row for row in group.rows if row.is_loss]:
            lines.append(f"- [{group.title}]({group.page})")
            for row in lost:
                library = next(iter(row.peers)).split(",")[0]
                lines.append(f"    - {row.case}: {duration(row.ours)}, {verdict(row.slowness)} as {library}")
    say("\n".join(lines))


def machines() -> None:
    """Where and when the groups were recorded, and with which versions."""
    found: dict[str, list[dict]] = {}
    for group in GROUPS.values():
        found.setdefault("; ".join(filter(None, [group.facts["gpu"], group.facts["cpu"]])), []).append(group.facts)
    lines = []
    for machine, runs in found.items():
        versions = sorted({f"{name} {version}" for run in runs for name, version in run["versions"].items()})
        dates = " and ".join(sorted({run["date"] for run in runs}))
        lines.append(f"- **{machine}**, on {dates}" + f", with {', '.join(versions)}" * bool(versions) + ".")
    say("\n".join(lines))
