"""Writes a run into the manual: the marked blocks of its page on performance, the pictures and the data."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks import report
from benchmarks.case import Suite
from benchmarks.record import Record
from benchmarks.result import Result
from benchmarks.suites import areas

DOCS = Path(__file__).parents[1] / "docs"
BLOCK = re.compile(r"(<!-- measured: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def write_data(results: Sequence[Result], peak: float, path: Path) -> None:
    """A row for each result."""

    def row(result: Result) -> dict[str, object]:
        ours, rival = result.ours, result.peers.get(result.fastest_peer or "")
        others = {name: figure for name, figure in result.peers.items() if figure is not rival}
        low, high = result.spread or (None, None)
        cells = {
            **{name: getattr(result, name) for name in ("suite", "case", "shape", "way", "threads", "ratio")},
            "lowest_ratio": low,
            "highest_ratio": high,
            "target": result.goal,
            "met": {True: "yes", False: "no", None: ""}[result.met],
            "ms": ours.seconds * 1e3,
            "error": ours.error,
            "peak_mb": ours.megabytes,
            "of_peak": result.flops and result.flops / ours.seconds / result.threads / peak,
            "floor_ms": result.floor and result.floor * 1e3,
            "peer": result.fastest_peer,
            "peer_ms": rival and rival.seconds * 1e3,
            "peer_error": rival and rival.error,
            "peer_peak_mb": rival and rival.megabytes,
            "other_peers": "; ".join(
                f"{name} {report.digits(one.seconds * 1e3)} ms"
                + ("" if one.megabytes is None else f" {one.megabytes:.0f} MB")
                for name, one in others.items()
            ),
        }
        return {name: f"{cell:.4g}" if isinstance(cell, float) else cell for name, cell in cells.items()}

    rows = [row(result) for result in results]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


class Page:
    """Each public method gives the block of its name, and takes the suites that the block's mark names."""

    def __init__(self, suites: Sequence[Suite], record: Record, docs: Path) -> None:
        self.suites, self.record, self.docs = suites, record, docs
        self.rivalled = [suite for suite in suites if suite.has_peers]

    def _results(self, names: Sequence[str]) -> list[Result]:
        results = self.record.results
        return [result for name in names for result in results if result.suite == name and result.ratio]

    def _picture(self, name: str, words: str, *arguments: object) -> str:
        from benchmarks import charts

        draw = {"speed": charts.bars, "overview": charts.overview, "drawn": charts.sorted_ratios}[name]
        (self.docs / "images").mkdir(exist_ok=True)
        draw(*arguments, self.docs / "images" / f"{name}.png")
        return f"![{words}](images/{name}.png)"

    def machine(self) -> str:
        seeds = ", ".join(map(str, sorted({result.seed for result in self.record.results})))
        missing = [suite.name for suite in self.suites if not self._results([suite.name])]
        return (
            f"Measured on {self.record.machines[0]}. One core's peak is {self.record.peak / 1e9:.0f} GFLOP/s "
            f"in float32. Shapes were drawn with seed {seeds}. Every figure of every case is in "
            "[performance.csv](performance.csv)."
        ) + f" This run lacks the suites {', '.join(missing)}." * bool(missing)

    def overview(self) -> str:
        results = self._results([suite.name for suite in self.rivalled])
        count = f"Of {len(results):,} ratios, {sum(result.loses for result in results)} are under 1x."
        return f"{count}\n\n{self._picture('overview', 'Every ratio, by suite', self.rivalled, results)}"

    def summary(self) -> str:
        return "\n\n".join(
            f"**{area}**\n\n{report.summary(suites, results)}"
            for area, suites in areas().items()
            if (results := self._results([suite.name for suite in suites]))
        )

    def losses(self) -> str:
        return report.losses(self._results([suite.name for suite in self.rivalled]))

    def own_losses(self) -> str:
        return report.losses(self._results([suite.name for suite in self.suites if not suite.has_peers]))

    def bars(self, *names: str) -> str:
        return self._picture(
            "speed", "Speed over the fastest peer on well-known layers", self._results(names)
        )

    def curve(self, *names: str) -> str:
        return self._picture("drawn", "Speed over torch on drawn layers, sorted", self._results(names))

    def kinds(self, *names: str) -> str:
        return report.by_kind(self._results(names))

    def table(self, *names: str) -> str:
        return report.brief_table(self._results(names))

    def fill(self, match: re.Match[str]) -> str:
        block, *names = match[2].split()
        text = getattr(self, block)(*names) if not names or self._results(names) else "Not in this run."
        text = re.sub("-{4,}", "---", re.sub(" {2,}", " ", text))  # padding helps only terminals
        return f"{match[1]}\n{text}\n\n{match[3]}"


def publish(suites: Sequence[Suite], record: Record, docs: Path = DOCS) -> None:
    """Nothing of an earlier run stays on the page, which names the suites that this one lacks."""
    names = [suite.name for suite in suites]
    results = sorted((r for r in record.results if r.suite in names), key=lambda r: names.index(r.suite))
    if any(result.reused for result in results):
        raise ValueError("only ratios taken in one run are published, and these use saved peers")
    if len(record.machines) != 1:
        raise ValueError(f"a page shows one machine, and these results are from {record.machines}")
    if not any(result.ratio and suites[names.index(result.suite)].has_peers for result in results):
        raise ValueError('there is no ratio to publish: install the "peers" extra, and measure them')
    page = docs / "performance.md"
    page.write_text(BLOCK.sub(Page(suites, record, docs).fill, page.read_text("utf-8")), "utf-8")
    write_data(results, record.peak, docs / "performance.csv")
