"""Writes the benchmarks' tables and chart into the docs."""

import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.turns import Outcome
from quantmesh_infer.engine.backends import machine

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DOCS = Path(__file__).parent.parent / "docs"
_COLOURS = ("#2a78d6", "#eb6834", "#1baf7a")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def processor() -> str:
    """Names this processor, and the kernels that run on it. A cloud's hides its model's name, but not its numbers."""
    facts = dict(re.findall(r"^(.+?)\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    name = re.sub(r"\((R|TM)\)", "", facts.get("model name", platform.machine()))
    numbers = [f"{key.split()[-1]} {facts[key]}" for key in ("cpu family", "model", "CPU part") if key in facts]
    return f"{name} ({', '.join([*numbers, machine.instruction_set()])})"


def fill(part: str, text: str) -> None:
    """Replaces this processor's table of a part, which then comes first, and keeps those of the others."""
    marker = f"<!-- {part} -->\n"
    [file] = [path for path in _DOCS.glob("*.md") if marker in path.read_text()]
    heading = f"On {processor()}:"
    before, start, rest = file.read_text().partition(marker)
    old, end, after = rest.partition("<!-- end -->")
    others = [
        section.strip()
        for section in re.split(r"(?m)^(?=On .*:$)", old)
        if section.strip() and not section.startswith(heading)
    ]
    file.write_text(before + start + "\n\n".join([heading, text, *others]) + "\n" + end + after)


def draw(columns: Sequence[str], rows: Mapping[str, Sequence[Outcome]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 3.4), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / len(columns)
    for index, (column, colour) in enumerate(zip(columns, _COLOURS, strict=True)):
        ratios = [outcomes[index].ratio for outcomes in rows.values()]
        places = [row + (index - 1) * width for row in range(len(rows))]
        whiskers = [[ratio.median - ratio.low for ratio in ratios], [ratio.high - ratio.median for ratio in ratios]]
        bars = axes.bar(
            places, [ratio.median for ratio in ratios], width * 0.9, yerr=whiskers, label=column, color=colour
        )
        axes.bar_label(bars, fmt="%.1f", padding=2)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_xticks(range(len(rows)), list(rows))
    axes.set(ylabel="Times the rate of llama-server", title=processor())
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(columns), frameon=False)
    _save(figure, "speed.svg")


def draw_sizes(curves: Mapping[str, Mapping[str, Sequence[tuple[str, float, float]]]]) -> None:
    """Draws KL against size: a panel for each model, a line for each maker, and a named point for each file."""
    from matplotlib.figure import Figure

    figure = Figure((8, 3.4), layout="constrained")
    for axes, (model, makers) in zip(figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True):
        for (maker, points), colour in zip(makers.items(), _COLOURS, strict=False):
            axes.plot(*zip(*sorted(point[1:] for point in points), strict=True), "o-", color=colour, label=maker)
            for name, megabytes, divergence in points:
                axes.annotate(name, (megabytes, divergence), (4, 4), textcoords="offset points", fontsize=8)
        axes.set(title=model, xlabel="MB in memory", ylabel="KL divergence", yscale="log")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    _save(figure, "sizes.svg")


def _save(figure: "Figure", name: str) -> None:
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(_DOCS / name, metadata={"Date": None})
