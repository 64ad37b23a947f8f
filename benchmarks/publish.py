"""Writes a run into the manual: the tables of its two pages on speed, and the README's chart."""

import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks import report
from benchmarks.case import Suite
from benchmarks.measure import Result
from benchmarks.record import Record

DOCS = Path(__file__).parents[1] / "docs"
BLOCK = re.compile(r"(<!-- measured: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
LISTED = re.compile(r"<!-- suites: (.*?) -->", re.DOTALL)


def draw_chart(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    ratios = {(result.case, result.threads): result.ratio for result in results if result.ratio}
    counts = sorted({threads for _, threads in ratios})
    cases = sorted({case for case, _ in ratios}, key=lambda case: ratios.get((case, counts[0]), 0))
    figure = Figure(figsize=(8, 1.2 + 0.36 * len(cases)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(counts)
    for index, threads in enumerate(counts):
        bars = axes.barh(
            [row + 0.4 - (index + 0.5) * height for row in range(len(cases))],
            [ratios.get((case, threads), 0) for case in cases],
            height,
            color=("#1f5fa8", "#8fbbe8")[index % 2],
            label=f"{threads} thread{'s' * (threads > 1)}",
        )
        axes.bar_label(bars, fmt="%.1fx", padding=3, fontsize=8)
    axes.axvline(1, color="#c0392b", linewidth=1, label="the fastest peer")
    axes.set_yticks(range(len(cases)), cases)
    axes.set_xlabel("Speed of fastconv over the fastest of torch, ONNX Runtime and OpenVINO")
    axes.margins(x=0.08, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=130)


def fill_page(page: Path, suites: Sequence[Suite], record: Record) -> None:
    """Fill each marked block. A page shows one whole run of its suites, so that its figures compare."""
    by_suite = {suite.name: [one for one in record.results if one.suite == suite.name] for suite in suites}
    if not (results := [result for own in by_suite.values() for result in own]):
        return
    if missing := [name for name, own in by_suite.items() if not own]:
        raise ValueError(f"{page.name} shows a whole run, and this one lacks {', '.join(missing)}")
    if not any(result.ratio for result in by_suite.get("layers", results)):
        raise ValueError('there is no ratio to publish: install the "peers" extra, and measure them')
    blocks = {
        "machine": f"{record.machine}. One core's peak is {record.peak / 1e9:.0f} GFLOP/s in float32.",
        "summary": report.summary(suites, results),
        "shortfalls": report.shortfalls(results),
        **{name: report.table(own, record.peak) for name, own in by_suite.items()},
    }

    def fill(match: re.Match[str]) -> str:
        text = re.sub("-{4,}", "---", re.sub(" {2,}", " ", blocks[match[2]]))  # padding helps only terminals
        return f"{match[1]}\n{text}\n\n{match[3]}"

    page.write_text(BLOCK.sub(fill, page.read_text()))
    if "layers" in by_suite:
        draw_chart(by_suite["layers"], page.parent / "images" / "speed.png")


def publish(suites: Sequence[Suite], record: Record, docs: Path = DOCS) -> None:
    """The page on real programs lists its suites, and the other page has the rest."""
    if any(result.reused for result in record.results):
        raise ValueError("only ratios taken in one run are published, and these use saved peers")
    page = docs / "real-programs.md"
    listed = LISTED.findall(page.read_text())[0].split()
    fill_page(page, [suite for suite in suites if suite.name in listed], record)
    fill_page(docs / "performance.md", [suite for suite in suites if suite.name not in listed], record)
