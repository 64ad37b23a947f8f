"""The scoreboard: fastconv beside every installed peer, worst ratios first."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from benchmarks import report
from benchmarks.case import Suite
from benchmarks.measure import Result, measure
from benchmarks.publish import publish
from benchmarks.record import Record
from benchmarks.suites import all_suites


def parse(suites: list[Suite]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {suite.name:14}{suite.title}" for suite in suites),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    option = parser.add_argument
    option("suites", nargs="*", metavar="SUITE", help="all of them by default")
    option("-k", "--match", default="", metavar="REGEX", help="only the cases whose name matches")
    option("-t", "--threads", type=int, action="append", help="in place of the suite's own counts")
    option("--seed", type=int, default=0, help="draws the random shapes")
    option("--budget", type=float, default=0.05, metavar="SECONDS", help="timing of each contending set-up")
    option("--save", type=Path, metavar="JSON", help="add the results to this file, case by case")
    option("--reuse", type=Path, metavar="JSON", help="take peers' figures from this file where it has them")
    option("--no-peers", action="store_true", help="measure no peer")
    option("--load", type=Path, metavar="JSON", help="report a saved run, and measure nothing")
    option("--publish", action="store_true", help="rewrite the manual's figures from this run")
    options = parser.parse_args()
    if unknown := set(options.suites) - {suite.name for suite in suites}:
        parser.error(f"no suite is called {', '.join(sorted(unknown))}")
    return options


def run_apart(suite: Suite, options: argparse.Namespace) -> tuple[list[Result], int]:
    """Run a suite in a new process, because libraries read their environment when they load."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        command = [sys.executable, "-m", "benchmarks", suite.name, f"--save={path}"]
        command += [f"--{name}={getattr(options, name)}" for name in ("match", "seed", "budget")]
        command += [f"--threads={threads}" for threads in options.threads or ()]
        command += [f"--reuse={options.reuse}"] * bool(options.reuse) + ["--no-peers"] * options.no_peers
        child = subprocess.run(command, env={**os.environ, **suite.environment}, stdout=subprocess.DEVNULL)
        return Record.load(path).results if path.exists() else [], int(child.returncode != 0)


def run(suites: list[Suite], options: argparse.Namespace) -> tuple[Record, int]:
    """Return the results, and how many cases failed."""
    record, failures = Record(), 0
    earlier, kept = (
        Record.load(path) if path and path.exists() else Record(record.machine, record.peak)
        for path in (options.reuse, options.save)
    )

    def keep(results: list[Result]) -> None:
        record.add(results)
        if options.save:
            kept.add(results)
            kept.save(options.save)

    for suite in suites:
        if not suite.environment.items() <= os.environ.items():
            results, failed = run_apart(suite, options)
            keep(results)
            failures += failed
            continue
        for case in suite.cases(options.seed):
            if not re.search(options.match, case.name, re.IGNORECASE):
                continue
            for threads in options.threads or suite.threads:
                saved = earlier.peers(suite.name, case.name, threads) or ({} if options.no_peers else None)
                if sys.stderr.isatty():
                    print(f"\r\033[K{suite.name}: {case.name}", end="\r", file=sys.stderr)
                try:
                    keep(measure(suite, case, threads, options.budget, saved if suite.has_peers else None))
                except Exception:  # one broken case should not cost the rest of a long run
                    print(f"FAILED {suite.name}: {case.name}", file=sys.stderr)
                    traceback.print_exc(limit=-2)
                    failures += 1
    return record, failures


def main() -> int:
    known = all_suites()
    options = parse(known)
    suites = [suite for suite in known if suite.name in options.suites or not options.suites]
    record, failures = (Record.load(options.load), 0) if options.load else run(suites, options)
    print(f"{record.machine}\nTimes are in ms. Error and memory: fastconv / the fastest peer.")
    shown = []
    for suite in suites:
        results = [result for result in record.results if result.suite == suite.name]
        if results:
            print(f"\n## {suite.title}\n\n{report.table(report.worst_first(results), record.peak)}")
            shown += results
    print(f"\n## Summary\n\n{report.summary(suites, shown)}")
    if options.publish and not failures:
        publish(known, record)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
