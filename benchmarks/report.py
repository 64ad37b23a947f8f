"""Results as Markdown tables, which also read well in a terminal."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from benchmarks.case import Suite
from benchmarks.measure import Result

Row = dict[str, str]


def digits(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def markdown(rows: Sequence[Row]) -> str:
    """A table of the columns that some row fills."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    columns = [name for name in columns if any(row.get(name) for row in rows)]
    lines = [columns, *([row.get(name, "") for name in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def worst_first(results: Iterable[Result]) -> list[Result]:
    return sorted(results, key=lambda result: result.ratio or float("inf"))


def table(results: Sequence[Result], peak: float) -> str:
    peers = list(dict.fromkeys(name for result in results for name in result.peers))
    several_ways = len({result.way for result in results}) > 1

    def row(result: Result) -> Row:
        ours, rival = result.ours, result.peers.get(result.fastest_peer or "")
        both = [ours, rival] if rival else [ours]
        times = {name: digits(figure.seconds * 1e3) for name, figure in result.peers.items()}
        rate = result.flops and result.flops / ours.seconds / result.threads
        return {
            "Case": result.case,
            "Shape": result.shape,
            "Call": result.way if several_ways else "",
            "Threads": str(result.threads),
            "Ratio": f"{digits(result.ratio)}x{' (saved peers)' * result.reused}" if rival else "",
            "Target": result.goal + (" missed" if result.met is False else ""),
            "fastconv, ms": digits(ours.seconds * 1e3),
            **{name: times.get(name, "") for name in peers},
            "Floor": digits(result.floor and result.floor * 1e3),
            "Of peak": f"{rate / peak:.0%}" if rate else "",
            "Error": " / ".join(
                f"{one.error:.0e}" if one.error else "0" for one in both if one.error is not None
            ),
            "Peak MB": " / ".join(f"{one.megabytes:.0f}" for one in both if one.megabytes is not None),
        }

    return markdown([row(result) for result in results])


def summary(suites: Iterable[Suite], results: Sequence[Result]) -> str:
    rows = []
    for suite in suites:
        for threads in sorted({result.threads for result in results}):
            group = [result for result in results if (result.suite, result.threads) == (suite.name, threads)]
            ratios = [result.ratio for result in group if result.ratio]
            if not ratios:
                continue
            mean, goal = geometric_mean(ratios), suite.mean_target
            verdicts = [result.met for result in group if result.met is not None]
            saved = " (saved peers)" * any(result.reused for result in group)
            rows.append(
                {
                    "Suite": suite.name,
                    "What": suite.title,
                    "Threads": str(threads),
                    "Geometric mean": f"{digits(mean)}x{saved}",
                    "Target": f"{goal:g}x{' missed' * (mean < goal)}" if goal else "",
                    "Worst": f"{digits(min(ratios))}x",
                    "Cases on target": f"{sum(verdicts)} of {len(verdicts)}" if verdicts else "",
                }
            )
    return markdown(rows) if rows else "No peer was measured."


def shortfalls(results: Iterable[Result]) -> str:
    """The cases that lose to a peer or miss their own target."""
    rows = [
        {
            "Suite": result.suite,
            "Case": result.case,
            "Call": result.way,
            "Threads": str(result.threads),
            "fastconv, ms": digits(result.ours.seconds * 1e3),
            "Ratio": f"{digits(result.ratio)}x{' (saved peers)' * result.reused}" if result.ratio else "",
            "Against": result.fastest_peer or "",
            "Target": result.goal,
        }
        for result in worst_first(results)
        if result.met is False or (result.met is None and (result.ratio or 1) < 1)
    ]
    return markdown(rows) if rows else "None."
