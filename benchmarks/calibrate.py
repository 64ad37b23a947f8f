"""Fit the planner's costs to this machine: python -m benchmarks.calibrate [--seeds 0 1 2]

Times the leading schedules of drawn layers on one thread, and fits fastconv._engine.costs.CYCLES to them by
non-negative least squares on the relative error. Prints the new table, and how often it chooses well.
"""

import argparse
import math
import random
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from benchmarks import draw
from benchmarks.layer import Layer
from fastconv._engine import costs, plan, planner
from fastconv._engine.geometry import parse_options
from fastconv._extension import kernels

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


def candidates(setting: Setting) -> Iterator[tuple[plan.Plan, dict[str, float]]]:
    """The two best schedules of each kind, and every row plan, unless hopeless."""
    layer, dtype = setting.layer, np.dtype(setting.layer.dtype)
    images, channels, *size = layer.batch
    x_shape = (images, *size, channels) if setting.layout == "NHWC" else layer.batch
    weight_shape = layer.filters, channels // layer.groups, layer.kernel, layer.kernel
    options = parse_options(weight_shape, 2, layout=setting.layout, **layer.options)
    job = plan.make_job(x_shape, weight_shape, dtype, options, kernels.get_isa(), setting.reused)
    kinds: dict[object, list[tuple[plan.Plan, dict[str, float]]]] = {}
    for algorithm in ("direct", "winograd", "fft"):
        counted = [(schedule, costs.counts(job, schedule)) for schedule in planner.schedules(job, algorithm)]
        for rank, (schedule, counts) in enumerate(sorted(counted, key=lambda pair: costs.total(pair[1]))):
            found = kinds.setdefault((algorithm, schedule.lanes, schedule.fused_product), [])
            if len(found) < 2 or rank in (5, 12):
                found.append((plan.LayerPlan(job, options, dtype, schedule, costs.total(counts)), counts))
    rows = plan.row_plans(job, options, dtype, math.inf)
    kinds["rows"] = [(row, costs.row_counts(job, row.algorithm, row.kernel.cycles)) for row in rows]
    everything = [pair for found in kinds.values() for pair in found]
    least = min(candidate.cycles for candidate, _ in everything)
    yield from (pair for pair in everything if pair[0].cycles < 2.2 * least)


def measure(setting: Setting) -> list[Sample]:
    x, weight, bias = setting.layer.data()
    if setting.layout == "NHWC":
        x = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
    samples = []
    for candidate, counts in candidates(setting):
        out = np.empty(math.prod(candidate.out_shape) * math.prod(candidate.pieces), x.dtype)
        shape, first = list(candidate.out_shape), 1 if setting.layout == "NHWC" else 2
        for axis, pieces in enumerate(candidate.pieces, first):
            shape[axis] *= pieces
        filters = (None, bias, candidate.prepare(weight, 1)) if setting.reused else (weight, bias, None)
        times: list[float] = []
        while len(times) < 3 or (sum(times) < 0.005 and len(times) < 20):
            start = time.perf_counter()
            candidate.run(x, out.reshape(shape), *filters, None, 1)
            times.append(time.perf_counter() - start)
        samples.append(Sample(counts, min(times) * NOMINAL_HERTZ))
    return samples


def fit(layers: list[list[Sample]]) -> dict[str, float]:
    """Differences between one layer's schedules decide the choice, so they weigh more than its total."""
    names, rows, targets = list(costs.CYCLES), [], []
    for samples in layers:
        relative = np.array(
            [[sample.counts.get(name, 0) / sample.cycles for name in names] for sample in samples]
        )
        weights = min(sample.cycles for sample in samples) / np.array([sample.cycles for sample in samples])
        mean = np.average(relative, axis=0, weights=weights)
        rows += [(relative - mean) * weights[:, None], 0.8 * mean[None]]
        targets += [0.0] * len(samples) + [0.8]
    # A weak pull toward the present costs keeps those that no sample exercises.
    pull = np.diag([0.05 / max(costs.CYCLES[name], 0.05) for name in names])
    matrix = np.vstack([*rows, pull])
    scale = np.linalg.norm(matrix, axis=0)
    solution = (
        nnls(matrix / scale, np.r_[targets, pull @ list(costs.CYCLES.values())], maxiter=10_000)[0] / scale
    )
    return {name: float(f"{value:.3g}") for name, value in zip(names, solution, strict=True)}


def report(label: str, layers: list[list[Sample]]) -> None:
    losses = np.array(
        [
            min(each, key=lambda s: costs.total(s.counts)).cycles / min(s.cycles for s in each)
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
    costs.CYCLES.update(fit(layers))
    report("fitted costs", layers)
    print("CYCLES = {", *(f'    "{name}": {value},' for name, value in costs.CYCLES.items()), "}", sep="\n")


if __name__ == "__main__":
    main()
