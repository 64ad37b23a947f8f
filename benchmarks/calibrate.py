"""Fit the planner's costs to this machine: python -m benchmarks.calibrate [--seeds 0 1 2]

Times the leading plans of drawn layers on one thread, and fits fastconv/_core/prices.py to them by
non-negative least squares on the relative error. Prints the new table, and how often it chooses well.
"""

import argparse
import itertools
import math
import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from benchmarks import draw
from benchmarks.layer import Layer, channels_last
from fastconv._conv import choose
from fastconv._conv.job import Job
from fastconv._conv.options import parse_options, result_shape
from fastconv._conv.plan import Candidate, Filters
from fastconv._conv.weights import classify
from fastconv._core import machine
from fastconv._core.arrays import empty_result
from fastconv._core.prices import PRICES

NOMINAL_HERTZ = 4.2e9  # only ratios matter, but the thresholds for threads are in these cycles


class Sample(NamedTuple):
    counts: dict[str, float]
    cycles: float


class Setting(NamedTuple):
    layer: Layer
    layout: str
    reused: bool


def settings(seed: int) -> Iterator[Setting]:
    rng = random.Random(seed)
    for layer in draw.any_layers(seed, 20) + draw.layers_like_the_headline(seed, 2):
        small = replace(layer, batch=(max(1, layer.batch[0] // rng.choice([1, 2, 16])), *layer.batch[1:]))
        typed = replace(small, dtype="float64") if rng.random() < 0.15 else small
        yield Setting(typed, "NHWC" if rng.random() < 0.2 else "NCHW", rng.random() < 0.75)
    for layer, last in draw.plain_layers(seed, 60):
        yield Setting(layer, "NHWC" if last else "NCHW", rng.random() < 0.25)
    for layer in draw.deep_layers(seed, 2, 3) + draw.deep_layers(seed, 3, 1):
        yield Setting(layer, rng.choice(["NHWC", "NCHW"]), True)


def leading(job: Job) -> Iterator[Candidate]:
    """A few plans of each kind, unless hopeless. Plans of one kind count the same things."""
    ranked = sorted(choose.candidates(job, thorough=True), key=lambda candidate: candidate.cycles)
    ranks: Counter[frozenset[str]] = Counter()
    for candidate in ranked:
        ranks[
            kind := frozenset(
                name for name, count in candidate.counts.items() if count and "over" not in name
            )
        ] += 1
        if ranks[kind] in (1, 2, 6) and candidate.cycles < 2.2 * ranked[0].cycles:
            yield candidate


def job_of(setting: Setting) -> Job:
    layer = setting.layer
    shape = (layer.filters, layer.batch[1] // layer.groups, *layer.taps)
    options = parse_options(shape, layer.axes, layout=setting.layout, **layer.options)
    return Job(
        options, layer.batch[0], layer.batch[2:], np.dtype(layer.dtype), machine.active, setting.reused
    )


def measure(setting: Setting) -> list[Sample]:
    """The plans take turns, so that a slow moment of the machine falls on all of them."""
    (x, weight, bias), job = setting.layer.data(), job_of(setting)
    x = channels_last(x) if setting.layout == "NHWC" else x
    out, found = empty_result(result_shape(x.shape, job.options)[0], x.dtype), list(leading(job))
    plans = [candidate.build() for candidate in found]
    prepared = [plan.prepare(Filters(weight, bias), 1) for plan in plans]
    times = [math.inf] * len(plans)
    for _, (i, plan), _ in itertools.product(range(2), enumerate(plans), range(2)):
        start = time.perf_counter()
        if not job.reused and plan.method.algorithm != "direct":
            classify(weight)
        plan.run(x, out, prepared[i], 1)
        times[i] = min(times[i], time.perf_counter() - start)
    return [Sample(dict(own.counts), best * NOMINAL_HERTZ) for own, best in zip(found, times, strict=True)]


def fit(layers: list[list[Sample]]) -> dict[str, float]:
    """Differences between one layer's schedules decide the choice, so they weigh more than its total."""
    names, rows, targets = list(PRICES), [], []
    for samples in layers:
        relative = np.array(
            [[sample.counts.get(name, 0) / sample.cycles for name in names] for sample in samples]
        )
        weights = min(sample.cycles for sample in samples) / np.array([sample.cycles for sample in samples])
        mean = np.average(relative, axis=0, weights=weights)
        rows += [(relative - mean) * weights[:, None], 0.8 * mean[None]]
        targets += [0.0] * len(samples) + [0.8]
    # A weak pull toward the present costs keeps those that no sample exercises.
    pull = np.diag([0.05 / max(PRICES[name], 0.05) for name in names])
    matrix = np.vstack([*rows, pull])
    scale = np.linalg.norm(matrix, axis=0)
    solution = nnls(matrix / scale, np.r_[targets, pull @ list(PRICES.values())], maxiter=10_000)[0] / scale
    return {name: float(f"{value:.3g}") for name, value in zip(names, solution, strict=True)}


def report(label: str, layers: list[list[Sample]]) -> None:
    losses = np.array(
        [
            min(each, key=lambda s: machine.active.price(s.counts)).cycles / min(s.cycles for s in each)
            for each in layers
        ]
    )
    print(
        f"# {label}: within 15 % of the best on {np.mean(losses < 1.15):.0%} of {len(layers)} layers; "
        f"mean {losses.mean():.3f}, worst {losses.max():.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(100, 112))
    layers = [measure(setting) for seed in parser.parse_args().seeds for setting in settings(seed)]
    report("present costs", layers)
    PRICES.update(fit(layers))
    report("fitted costs", layers)
    print("PRICES = {", *(f'    "{name}": {value},' for name, value in PRICES.items()), "}", sep="\n")


if __name__ == "__main__":
    main()
