"""Results as Markdown tables, which also read well in a terminal."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from benchmarks.case import Suite
from benchmarks.result import Result

Row = dict[str, str]


def digits(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def times(ratio: float) -> str:
    """A ratio, which is never rounded up to 1."""
    return f"{min(ratio, 0.99):.2f}x" if 0.1 <= ratio < 1 else f"{digits(ratio)}x"


def on_threads(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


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


def _ratio(result: Result) -> str:
    return times(result.ratio) + " (saved peers)" * result.reused if result.ratio else ""


def _spread(result: Result) -> str:
    return " to ".join(times(end)[:-1] for end in result.spread or ())


def _memory(result: Result) -> str:
    both = filter(None, [result.ours, result.peers.get(result.fastest_peer or "")])
    return " / ".join(f"{one.megabytes:.0f}" for one in both if one.megabytes is not None)


def _with_spread(result: Result) -> str:
    return f"{_ratio(result)} ({_spread(result)})" if result.spread else _ratio(result)


def table(results: Sequence[Result], peak: float) -> str:
    """Every figure, with a row for each result."""
    peers = list(dict.fromkeys(name for result in results for name in result.peers))
    several_ways = len({result.way for result in results}) > 1

    def row(result: Result) -> Row:
        both = filter(None, [result.ours, result.peers.get(result.fastest_peer or "")])
        rate = result.flops and result.flops / result.ours.seconds / result.threads
        return {
            "Case": result.case,
            "Shape": result.shape,
            "Call": result.way if several_ways else "",
            "Threads": str(result.threads),
            "Ratio": _ratio(result),
            "Spread": _spread(result),
            "Target": result.goal + (" missed" if result.met is False else ""),
            "fastconv, ms": digits(result.ours.seconds * 1e3),
            **{name: digits(one.seconds * 1e3) if (one := result.peers.get(name)) else "" for name in peers},
            "Floor": digits(result.floor and result.floor * 1e3),
            "Of peak": f"{rate / peak:.0%}" if rate and peak else "",
            "Error": " / ".join(
                f"{one.error:.0e}" if one.error else "0" for one in both if one.error is not None
            ),
            "Peak MB": _memory(result),
        }

    return markdown([row(result) for result in results])


def _by_case(results: Iterable[Result]) -> list[list[Result]]:
    """The results of each case and way in, by thread count."""
    cases: dict[tuple[str, str, str], list[Result]] = {}
    for result in results:
        cases.setdefault((result.suite, result.case, result.way), []).append(result)
    return [sorted(own, key=lambda result: result.threads) for own in cases.values()]


def _names(own: Sequence[Result], results: Iterable[Result]) -> str:
    """A case, with the way in if it has several."""
    first = own[0]
    ways = {one.way for one in results if (one.suite, one.case) == (first.suite, first.case)}
    return first.case + f"; {first.way}" * (len(ways) > 1)


def brief_table(results: Sequence[Result]) -> str:
    """A row for each case. Times and memory are those on the fewest threads."""
    rows = []
    for own in _by_case(results):
        first, rival = own[0], own[0].peers.get(own[0].fastest_peer or "")
        rows.append(
            {
                "Case": _names(own, results),
                "Shape": first.shape,
                **{on_threads(one.threads): _with_spread(one) for one in own},
                "Target": first.goal + " missed" * any(one.met is False for one in own),
                "fastconv, ms": digits(first.ours.seconds * 1e3),
                "Fastest peer, ms": f"{first.fastest_peer} {digits(rival.seconds * 1e3)}" if rival else "",
                "Peak MB": _memory(first),
            }
        )
    return markdown(rows)


def _statistics(results: Sequence[Result]) -> Row:
    """Each cell has a figure for each thread count."""
    counts = sorted({result.threads for result in results})
    groups = [[one.ratio for one in results if one.threads == threads] for threads in counts]
    lost = [(sum(ratio < 1 for ratio in group), len(group)) for group in groups]
    return {
        "Cases": str(max(map(len, groups))),
        "Threads": " / ".join(map(str, counts)),
        "Geometric mean": " / ".join(times(geometric_mean(group)) for group in groups)
        + " (saved peers)" * any(result.reused for result in results),
        "Worst": " / ".join(times(min(group)) for group in groups),
        "Lose": " / ".join(
            f"{some} ({some / count:.1%})" if count >= 200 else str(some) for some, count in lost
        ),
    }


def _goals(suite: Suite, results: Sequence[Result]) -> str:
    """The suite's targets, each of which must hold on every thread count."""
    groups = [[one.ratio for one in results if one.threads == n] for n in {one.threads for one in results}]
    checks = {}
    if suite.mean_target:
        checks[f"mean {suite.mean_target:g}x"] = min(map(geometric_mean, groups)) >= suite.mean_target
    if suite.losing_target:
        share = max(sum(ratio < 1 for ratio in group) / len(group) for group in groups)
        checks[f"at most {suite.losing_target:.0%} lose"] = share <= suite.losing_target
    words = [goal + " missed" * (not met) for goal, met in checks.items()]
    if verdicts := [result.met for result in results if result.met is not None]:
        words.append(f"{sum(verdicts)} of {len(verdicts)} met")
    return "; ".join(words)


def summary(suites: Iterable[Suite], results: Sequence[Result]) -> str:
    rows = [
        {"Suite": f"`{suite.name}`", "What": suite.title, **_statistics(own), "Targets": _goals(suite, own)}
        for suite in suites
        if (own := [result for result in results if result.suite == suite.name and result.ratio])
    ]
    return markdown(rows) if rows else "No peer was measured."


def by_kind(results: Sequence[Result]) -> str:
    rated = [result for result in results if result.ratio]
    kinds = sorted({kind for result in rated for kind in result.kinds})
    return markdown([{"Kind": kind, **_statistics([r for r in rated if kind in r.kinds])} for kind in kinds])


def losses(results: Sequence[Result]) -> str:
    """Every case with a ratio under 1, whatever its target."""
    rows, counts = [], sorted({result.threads for result in results})
    for own in _by_case(worst_first(results)):
        if (worst := worst_first(own)[0]).loses:
            rows.append(
                {
                    "Suite": f"`{worst.suite}`",
                    "Case": _names(own, results),
                    **dict.fromkeys(map(on_threads, counts), ""),
                    **{on_threads(one.threads): _with_spread(one) for one in own},
                    "Against": worst.fastest_peer or "",
                    "fastconv, ms": digits(worst.ours.seconds * 1e3),
                }
            )
    return markdown(rows) if rows else "None."
