"""This checkout beside another, built one: python -m benchmarks.versus OTHER [SUITE ...] [-k REGEX]

Two processes run the scoreboard's cases, each on its own fastconv, and take turns. A ratio is the other's
time over ours.
"""

import argparse
import multiprocessing
import re
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import geometric_mean

ROUNDS, BUDGET = 5, 0.02


def serve(checkout: str, pipe: Connection) -> None:
    sys.path.insert(0, checkout)
    from benchmarks.suites import all_suites
    from benchmarks.timing import best_time, held_to, wait_until_idle, warm_the_allocator

    warm_the_allocator()
    cases = {(suite.name, case.name): case for suite in all_suites() for case in suite.cases(0)}
    pipe.send(
        [
            (*key, suite.threads)
            for suite in all_suites()
            if suite.has_peers
            for key in cases
            if key[0] == suite.name
        ]
    )
    for key, threads in iter(pipe.recv, None):
        with held_to(threads):
            calls = {name: way.setup() for name, way in cases[key].build(threads).ways.items()}
            pipe.send(list(calls))
            while name := pipe.recv():
                taken = best_time(calls[name], BUDGET, least=1)
                wait_until_idle()
                pipe.send(taken)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other")
    parser.add_argument("suites", nargs="*")
    parser.add_argument("-k", "--match", default="")
    parser.add_argument("-t", "--threads", type=int, action="append")
    options, context, pipes = parser.parse_args(), multiprocessing.get_context("spawn"), []
    for checkout in options.other, str(Path(__file__).parents[1]):
        near, far = context.Pipe()
        context.Process(target=serve, args=(checkout, far), daemon=True).start()
        pipes.append(near)

    def ask(pipe: Connection, request: object) -> object:
        pipe.send(request)
        return pipe.recv()

    ratios: dict[tuple[str, int], list[float]] = {}
    for suite, case, counts in [pipe.recv() for pipe in pipes][-1]:
        if (options.suites and suite not in options.suites) or not re.search(options.match, case):
            continue
        for threads in options.threads or counts:
            for pipe in pipes:
                pipe.send(((suite, case), threads))
            for way in [pipe.recv() for pipe in pipes][-1]:
                rounds = [[ask(pipe, way) for pipe in pipes] for _ in range(ROUNDS)]
                theirs, ours = map(min, zip(*rounds, strict=True))
                ratios.setdefault((suite, threads), []).append(theirs / ours)
                print(
                    f"{theirs / ours:5.2f}x {ours * 1e3:9.3f} ms  {suite}, {threads}: {case}; {way}",
                    flush=True,
                )
            for pipe in pipes:
                pipe.send(None)
    for pipe in pipes:
        pipe.send(None)
    for (suite, threads), own in ratios.items():
        print(f"{suite}, {threads} threads: geometric mean {geometric_mean(own):.3f}x, worst {min(own):.2f}x")


if __name__ == "__main__":
    main()
