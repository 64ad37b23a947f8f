"""Every call has a new shape: python -m benchmarks.new_shapes [-k REGEX] [--threads N] [--seed N]

After one call of another shape, a new process times one call for each of many shapes. So every plan that
fastconv has to make is counted, and so is the peer's own set-up. Each shape's time is the least of a few
such processes, which have a warm allocator.
"""

import argparse
import math
import multiprocessing
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np

import fastconv as fc
from benchmarks import report
from benchmarks.timing import held_to, warm_the_allocator

Function = Callable[[np.ndarray], Any]
SHAPES, PROCESSES = 300, 3
ALLOWED_SECONDS, ALLOWED_SHARE = 50e-6, 0.1  # what a first call may take beyond a repeated one


class Pair(NamedTuple):
    leading: tuple[int, ...]  # the axes that do not vary
    axes: int
    ours: Function
    theirs: Function
    dtype: str = "float32"


def pairs() -> Iterator[tuple[str, Pair]]:
    import torch
    import torch.nn.functional as F
    from scipy import ndimage, signal
    from skimage.measure import block_reduce

    rng, tensor = np.random.default_rng(0), torch.from_numpy

    def layer(shape: tuple[int, ...], prepared: bool) -> Pair:
        weight, axes = rng.standard_normal(shape, "f"), len(shape) - 2
        ours, theirs, kept = getattr(fc, f"conv{axes}d"), getattr(F, f"conv{axes}d"), tensor(weight)
        call = fc.FilterBank(weight, padding=1) if prepared else lambda x: ours(x, weight, padding=1)
        return Pair((1, shape[1]), axes, call, lambda x: theirs(tensor(x), kept, padding=1))

    def pool(name: str, channels: int, *arguments: int) -> Pair:
        ours, theirs = getattr(fc, name), getattr(F, name)
        return Pair(
            (1, channels),
            int(name[-2]),
            lambda x: ours(x, *arguments),
            lambda x: theirs(tensor(x), *arguments),
        )

    def same(module: Any, name: str, kernel: tuple[int, ...], **options: Any) -> Pair:
        ours, theirs = getattr(getattr(fc, module.__name__[6:]), name), getattr(module, name)
        taps = rng.standard_normal(kernel)
        return Pair(
            (),
            len(kernel),
            lambda x: ours(x, taps, **options),
            lambda x: theirs(x, taps, **options),
            "float64",
        )

    yield "conv2d, 3 to 16, 3x3", layer((16, 3, 3, 3), False)
    yield "conv2d, 16 to 32, 5x5", layer((32, 16, 5, 5), False)
    yield "FilterBank, 3 to 64, 7x7", layer((64, 3, 7, 7), True)
    yield "FilterBank, 32 to 32, 3x3", layer((32, 32, 3, 3), True)
    yield "conv1d, 4 to 16, 5 taps", layer((16, 4, 5), False)
    yield "max_pool2d, 2", pool("max_pool2d", 3, 2)
    yield "avg_pool2d, 3, stride 2", pool("avg_pool2d", 16, 3, 2)
    yield "max_pool1d, 2", pool("max_pool1d", 16, 2)
    means = (lambda x: fc.block_reduce(x, 3, np.mean)), (lambda x: block_reduce(x, 3, np.mean))
    yield "block_reduce, mean 3", Pair((), 2, *means)
    yield "ndimage.convolve, 3x3", same(ndimage, "convolve", (3, 3))
    yield "ndimage.convolve1d, 9 taps", same(ndimage, "convolve1d", (9,))
    yield "signal.convolve2d, 5x5", same(signal, "convolve2d", (5, 5), mode="same")
    yield "signal.fftconvolve, 15x15", same(signal, "fftconvolve", (15, 15), mode="same")
    yield "signal.convolve, 7 taps", same(signal, "convolve", (7,))
    both = (lambda x: fc.signal.correlate(x, x)), (lambda x: signal.correlate(x, x))
    yield "signal.correlate, with itself", Pair((), 1, *both, "float64")


RANGES = {2: [(8, 24), (20, 100), (100, 500)], 1: [(8, 500), (200, 3000)]}


def seconds(function: Function, x: np.ndarray) -> float:
    start = time.perf_counter()
    function(x)
    return time.perf_counter() - start


def time_case(pair: Pair, sides: tuple[int, int], threads: int, seed: int) -> np.ndarray:
    """For each shape: our first call, our second, and the peer's first."""
    rng = np.random.default_rng(seed)
    count = SHAPES // 5 if sides[1] ** pair.axes > 1e5 else SHAPES
    drawn = dict.fromkeys(map(tuple, rng.integers(*sides, (4 * count, pair.axes), endpoint=True).tolist()))
    pool = rng.random(math.prod(pair.leading) * sides[1] ** pair.axes).astype(pair.dtype)
    shapes = [pair.leading + shape for shape in list(drawn)[: count + 1]]
    warm_up, *images = (pool[: math.prod(shape)].reshape(shape) for shape in shapes)
    with held_to(threads):
        result, expected = pair.ours(warm_up), np.asarray(pair.theirs(warm_up))
        np.testing.assert_allclose(result, expected, atol=1e-4 * abs(expected).max())
        time.sleep(0.05)  # the peer's threads stop spinning
        ours = [(seconds(pair.ours, x), seconds(pair.ours, x)) for x in images]
        return np.column_stack([ours, [seconds(pair.theirs, x) for x in images]])


def time_cases(size: int, options: argparse.Namespace) -> dict[tuple[str, tuple[int, int]], np.ndarray]:
    warm_the_allocator()
    return {
        (name, sides): time_case(pair, sides, options.threads, options.seed)
        for name, pair in pairs()
        for sides in RANGES[pair.axes][size : size + 1]
        if re.search(options.match, name)
    }


def row(name: str, sides: tuple[int, int], times: np.ndarray) -> report.Row:
    first, again, peer = times.T
    allowed = np.maximum(ALLOWED_SECONDS, ALLOWED_SHARE * again)
    return {
        "Case": name,
        "Sides": "{} to {}".format(*sides),
        "Ratio": f"{report.digits(peer.sum() / first.sum())}x",
        "First call, µs": report.digits(first.mean() * 1e6),
        "Repeated, µs": report.digits(again.mean() * 1e6),
        "Median extra, µs": f"{np.median(first - again) * 1e6:.1f}",
        "Within the allowance": f"{np.mean(first - again <= allowed):.0%}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", "--match", default="")
    parser.add_argument("-t", "--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    least: dict[tuple[str, tuple[int, int]], np.ndarray] = {}
    for size in [0, 1, 2] * PROCESSES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            for case, times in process.submit(time_cases, size, options).result().items():
                least[case] = np.minimum(least.get(case, times), times)
    print(report.markdown([row(*case, least[case]) for case in sorted(least)]))
    ratios = [times[:, 2].sum() / times[:, 0].sum() for times in least.values()]
    print(f"\nGeometric mean {geometric_mean(ratios):.2f}x; worst {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
