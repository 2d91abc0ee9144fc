"""Writes the benchmarks' tables and chart into the docs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from benchmarks.turns import Outcome

_DOCS = Path(__file__).parent.parent / "docs"
_COLOURS = ("#2a78d6", "#eb6834", "#1baf7a")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def fill(part: str, text: str) -> None:
    file = _DOCS / "performance.md"
    start, end = f"<!-- {part} -->", "<!-- end -->"
    file.write_text(
        re.sub(f"{start}.*?{end}", lambda _: f"{start}\n{text}\n{end}", file.read_text(), count=1, flags=re.S)
    )


def draw(columns: Sequence[str], rows: Mapping[str, Sequence[Outcome]]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure((8, 3.4), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(columns)
    for index, (column, colour) in enumerate(zip(columns, _COLOURS, strict=True)):
        ratios = [outcomes[index].ratio for outcomes in rows.values()]
        places = [row + (index - 1) * width for row in range(len(rows))]
        whiskers = [[each.median - each.low for each in ratios], [each.high - each.median for each in ratios]]
        bars = axes.bar(
            places, [each.median for each in ratios], width * 0.9, yerr=whiskers, label=column, color=colour
        )
        axes.bar_label(bars, fmt="%.1f", padding=2)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_xticks(range(len(rows)), list(rows))
    axes.set(ylabel="Times the rate of llama-server")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(columns), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(_DOCS / "speed.svg", metadata={"Date": None})
