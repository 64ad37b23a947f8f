"""The scoreboard: fastconv beside every installed peer, worst ratios first."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import report
from benchmarks.case import Suite
from benchmarks.publish import DOCS, publish
from benchmarks.record import Record, save_machine
from benchmarks.run import Run
from benchmarks.suites import all_suites

ROWS_SHOWN = 100  # of one suite


def parse(suites: list[Suite]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {suite.name:16}{suite.title}" for suite in suites),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    option = parser.add_argument
    option("suites", nargs="*", metavar="SUITE", help="all of them by default")
    option("-k", "--match", default="", metavar="REGEX", help="only the cases whose name matches")
    option("-t", "--threads", type=int, action="append", help="in place of the suite's own counts")
    option("--seed", type=int, default=0, help="draws the random shapes")
    option("--budget", type=float, default=0.05, metavar="SECONDS", help="of each contender, over all rounds")
    option("--save", type=Path, metavar="FILE", help="add the results to this file, case by case")
    option("--resume", action="store_true", help="skip the cases that the file of --save already has")
    option("--reuse", type=Path, metavar="FILE", help="take peers' figures from this file where it has them")
    option("--no-peers", action="store_true", help="measure no peer")
    option("--no-memory", action="store_true", help="measure no peak memory")
    option("--load", type=Path, nargs="+", metavar="FILE", help="report saved runs, and measure nothing")
    option("--publish", type=Path, nargs="?", const=DOCS, metavar="DOCS", help="rewrite the manual's figures")
    options = parser.parse_args()
    if unknown := set(options.suites) - {suite.name for suite in suites}:
        parser.error(f"no suite is called {', '.join(sorted(unknown))}")
    if options.resume and not options.save:
        parser.error("--resume needs the file of --save")
    return options


def run(suites: list[Suite], options: argparse.Namespace) -> tuple[Record, int]:
    """Return the results, and how many cases failed."""
    with tempfile.TemporaryDirectory() as folder:
        path = options.save or Path(folder, "run.jsonl")
        save_machine(path)
        names = "match", "threads", "seed", "budget", "resume", "reuse"
        same = {name: getattr(options, name) for name in names}
        plan = Run(path, **same, peers=not options.no_peers, memory=not options.no_memory)
        failures = plan.measure_suites([suite.name for suite in suites])
        return Record.load([path]), failures


def main() -> int:
    known = all_suites()
    options = parse(known)
    suites = [suite for suite in known if suite.name in options.suites or not options.suites]
    record, failures = (Record.load(options.load), 0) if options.load else run(suites, options)
    print(*record.machines, "Times are in ms. Error and memory: fastconv / the fastest peer.", sep="\n")
    for suite in suites:
        if results := report.worst_first(one for one in record.results if one.suite == suite.name):
            title = suite.title + f": the worst {ROWS_SHOWN}" * (len(results) > ROWS_SHOWN)
            print(f"\n## {title}\n\n{report.table(results[:ROWS_SHOWN], record.peak)}")
            if any(result.kinds for result in results):
                print(f"\n{report.by_kind(results)}")
    print(f"\n## Summary\n\n{report.summary(suites, record.results)}")
    if options.publish and not failures:
        publish(known, record, options.publish)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
