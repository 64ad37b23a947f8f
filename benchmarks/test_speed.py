"""fastconv's own times under pytest-benchmark, for comparing one commit with another."""

import pytest

from benchmarks.suites import all_suites
from benchmarks.timing import held_to

CASES = [
    pytest.param(suite, case, threads, id=f"{suite.name}-{case.name}-{threads}")
    for suite in all_suites()
    if suite.has_peers and not suite.environment
    for case in suite.cases(0)
    for threads in suite.threads
]


@pytest.mark.benchmark(max_time=0.2, min_rounds=3)
@pytest.mark.parametrize(("suite", "case", "threads"), CASES)
def test_speed(benchmark, suite, case, threads):
    benchmark.group = f"{suite.title}, {threads} thread(s)"
    with held_to(threads):
        trial = case.build(threads)
        first_way = next(iter(trial.ways.values()))
        result = benchmark(first_way.setup())
    assert trial.error is None or trial.error(result) <= trial.tolerance
