"""Measures suites into a file of results."""

import gc
import multiprocessing
import os
import re
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.case import Case, Suite, Trial
from benchmarks.measure import measure
from benchmarks.memory import MemoryGauge, can_measure
from benchmarks.record import Record, save_case
from benchmarks.suites import suite_named
from benchmarks.timing import warm_the_allocator


def _build(suite: str, seed: int, case: str, threads: int) -> Trial:
    return next(one for one in suite_named(suite).cases(seed) if one.name == case).build(threads)


@dataclass(frozen=True)
class Run:
    save: Path
    match: str = ""
    threads: Sequence[int] = ()  # in place of each suite's own
    seed: int = 0
    budget: float = 0.05
    resume: bool = False
    reuse: Path | None = None
    peers: bool = True
    memory: bool = True

    def left_to_do(self, suite: Suite, done: Record) -> Iterator[tuple[Case, int]]:
        for case in suite.cases(self.seed):
            for threads in self.threads or suite.threads:
                earlier = done.cases.get((suite.name, case.name, threads))
                if re.search(self.match, case.name, re.I) and not (earlier and earlier[0].seed == self.seed):
                    yield case, threads

    def measure_suites(self, names: Sequence[str]) -> int:
        """Return how many cases failed."""
        warm_the_allocator()
        done, earlier = Record.load([self.save] * self.resume), Record.load(filter(None, [self.reuse]))
        gauge = MemoryGauge() if self.memory and can_measure() else None
        failures = 0
        for suite in map(suite_named, names):
            start, work = time.perf_counter(), list(self.left_to_do(suite, done))
            if work and not suite.environment.items() <= os.environ.items():
                failures += self._measure_apart(suite)
                continue
            for case, threads in work:
                if sys.stderr.isatty():
                    print(f"\r\033[K{suite.name}: {case.name}"[:100], end="\r", file=sys.stderr)
                try:
                    self._measure_case(suite, case, threads, earlier, gauge)
                except Exception:  # one broken case should not cost the rest of a long run
                    print(f"FAILED {suite.name}: {case.name}", file=sys.stderr)
                    traceback.print_exc(limit=-2)
                    failures += 1
            if work:
                print(f"{suite.name} took {time.perf_counter() - start:.0f} s".ljust(100), file=sys.stderr)
        return failures

    def _measure_case(
        self, suite: Suite, case: Case, threads: int, earlier: Record, gauge: MemoryGauge | None
    ) -> None:
        gc.collect(1)
        saved = earlier.peers((suite.name, case.name, threads)) or (None if self.peers else {})
        results = measure(
            suite, case, threads, self.budget * suite.effort, saved if suite.has_peers else None
        )
        if gauge and threads == 1 and suite.has_peers and suite.shows_memory:
            gauge.fill_in(results, partial(_build, suite.name, self.seed, case.name))
        for result in results:
            result.seed = self.seed
        save_case(self.save, results)

    def _measure_apart(self, suite: Suite) -> int:
        """In a new process, because libraries read their environment when they load."""
        with (
            mock.patch.dict(os.environ, suite.environment),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            return process.submit(self.measure_suites, [suite.name]).result()
