"""The pictures of the page on performance."""

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from benchmarks.case import Suite
from benchmarks.report import on_threads
from benchmarks.result import Result

BLUES, RED = ("#1f5fa8", "#8fbbe8"), "#c0392b"
SPEED = "Speed of fastconv over the fastest peer"


def _axes(width: float, height: float) -> Axes:
    axes = Figure(figsize=(width, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _by_threads(results: Sequence[Result]) -> list[tuple[str, str, list[Result]]]:
    """A label, a colour and the results, for each thread count."""
    return [
        (on_threads(count), BLUES[index % 2], [one for one in results if one.threads == count])
        for index, count in enumerate(sorted({result.threads for result in results}))
    ]


def _label_ratios(axis: Axes, steps: Sequence[float]) -> None:
    axis.set_major_locator(LogLocator(subs=steps, numticks=20))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axis.set_minor_formatter(NullFormatter())


def bars(results: Sequence[Result], path: Path) -> None:
    """A bar for each case, with its spread."""
    groups = _by_threads(results)
    order = sorted(results, key=lambda result: (result.threads, result.ratio))
    cases = list(dict.fromkeys(result.case for result in order))
    axes, height = _axes(8, 1.2 + 0.36 * len(cases)), 0.8 / len(groups)
    for index, (label, colour, own) in enumerate(groups):
        rows = [cases.index(one.case) + 0.4 - (index + 0.5) * height for one in own]
        ratios, spreads = (
            np.array([one.ratio for one in own]),
            np.array([one.spread or [one.ratio] * 2 for one in own]),
        )
        whiskers = {"xerr": abs(spreads.T - ratios), "error_kw": {"linewidth": 0.7}}
        drawn = axes.barh(rows, ratios, height, color=colour, label=label, **whiskers)
        axes.bar_label(drawn, [f"{ratio:.{1 + (ratio < 1.1)}f}x" for ratio in ratios], padding=3, fontsize=8)
    axes.axvline(1, color=RED, linewidth=1, label="the fastest peer")
    axes.set_yticks(range(len(cases)), cases)
    peers = dict.fromkeys(name for result in results for name in result.peers if "scipy" not in name)
    axes.set_xlabel(f"Speed of fastconv over the fastest of {', '.join(peers)}")
    axes.margins(x=0.08, y=0.01)
    axes.legend(loc="lower right", frameon=False)
    axes.figure.savefig(path, dpi=130)


def overview(suites: Sequence[Suite], results: Sequence[Result], path: Path) -> None:
    """A row for each suite, and a dot for each result."""
    shown = [suite for suite in suites if any(result.suite == suite.name for result in results)]
    rows = {suite.name: row for row, suite in enumerate(shown)}
    axes, rng = _axes(10, 1.2 + 0.24 * len(rows)), np.random.default_rng(0)
    for label, colour, own in _by_threads(results):
        heights = [rows[one.suite] for one in own] + rng.uniform(-0.28, 0.28, len(own))
        axes.scatter([one.ratio for one in own], heights, 9, colour, linewidths=0, label=label)
    means = [geometric_mean(one.ratio for one in results if one.suite == name) for name in rows]
    axes.scatter(means, list(rows.values()), 130, "black", marker="|", label="geometric mean")
    axes.set_xscale("log")
    least = min(0.7, *(0.9 * result.ratio for result in results))
    axes.axvspan(least, 1, color=RED, alpha=0.12, linewidth=0, label="slower")
    axes.set(xlim=(least, None), ylim=(len(rows) - 0.4, -0.6), xlabel=SPEED)
    axes.set_yticks(list(rows.values()), [suite.title for suite in shown], fontsize=8)
    _label_ratios(axes.xaxis, (1, 3))
    axes.grid(color="#e4e4e4", linewidth=0.5)
    axes.set_axisbelow(True)
    axes.figure.legend(loc="outside upper right", ncols=4, frameon=False)
    axes.figure.savefig(path, dpi=110)


def sorted_ratios(results: Sequence[Result], path: Path) -> None:
    axes = _axes(8, 3.6)
    for label, colour, own in _by_threads(results):
        ratios = sorted(one.ratio for one in own)
        axes.plot(np.linspace(0, 100, len(ratios)), ratios, color=colour, label=label)
    axes.axhline(1, color=RED, linewidth=1, label="torch")
    axes.set(yscale="log", xlim=(-1, 101), xlabel="Layers, worst first (%)", ylabel="Speed over torch")
    _label_ratios(axes.yaxis, (1, 2, 5))
    axes.grid(color="#e4e4e4", linewidth=0.5)
    axes.legend(loc="upper left", frameon=False)
    axes.figure.savefig(path, dpi=130)
