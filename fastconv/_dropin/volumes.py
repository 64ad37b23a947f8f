"""Fits a real job with up to three window axes to the row kernels, and picks the faster kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from math import prod

import numpy as np

from fastconv._conv.rows import Problem, Summation, least_spectral_cycles, plan_direct, plan_spectral
from fastconv._core.dtypes import FLOAT64
from fastconv._core.window import Window
from fastconv._dropin import limbs
from fastconv._dropin.correlation import Correlation, Route
from fastconv._dropin.factored import with_factors

_SHORT_ROW = 12  # leaves most lanes idle
_STRIDED_CYCLES = 3  # to gather and scatter one element


def _choose_kernel(job: Correlation, problem: Problem) -> Route:
    priced = plan_direct(problem, job.summation)
    direct = priced.build().correlate
    # Integers come out the same either way, so even a direct sum may take the transform.
    integers = job.sum_type.kind in "biu"
    forced = job.method == "transform"
    in_floats = problem._replace(arithmetic=FLOAT64) if integers else problem
    allowed = not job.filled and (integers or job.method not in ("direct", "termwise"))
    promising = allowed and (forced or priced.cycles > least_spectral_cycles(in_floats))
    spectral = plan_spectral(in_floats) if promising else None
    range_check = integers * (25_000 + (job.x_type.itemsize > 2) * problem.images * prod(problem.sizes))
    if spectral is None or not (forced or spectral.cycles + range_check < priced.cycles):
        return Route(direct, priced.cycles)
    transform: Callable[..., bool] = spectral.build().correlate
    if not (integers or forced):
        transform = with_factors(transform, spectral.cycles, problem)

    def run(
        x: np.ndarray, weight: np.ndarray, out: np.ndarray, threads: int, fill: np.ndarray | None
    ) -> bool:
        split = limbs.splits(x, weight) if integers else None
        if not split or (transforms := split[0].limbs * split[1].limbs) == 1:
            # With zeros around, the caller has a quicker way for weights that are not finite.
            if (finite := transform(x, weight, out, threads)) or job.boundary == "constant":
                return finite
        elif transforms * (spectral.cycles + 4 * out.size) < priced.cycles:
            limbs.sum_by_limbs(transform, x, weight, out, threads, split)
            return True
        return direct(x, weight, out, threads)

    return Route(run, spectral.cycles, transforms=True)


def _arithmetic(sum_type: np.dtype) -> np.dtype:
    if sum_type.kind == "f":
        return sum_type
    return np.dtype(np.uint64 if sum_type.itemsize == 8 else np.uint32)


def _assign_axes(job: Correlation) -> tuple[list[int], list[int], list[int]]:
    """The axes to loop over in Python, the image axis if there is one, and the spatial axes."""
    axes = job.axes
    if (
        len(axes) <= 3
        and (len(axes) == 1 or axes[-1].outputs >= _SHORT_ROW)
        and not any([a.paired for a in axes])
    ):
        return [], [], list(range(len(axes)))
    windows = [a for a, along in enumerate(axes) if along.slides]
    batches = sorted((a for a, along in enumerate(axes) if along.is_batch), key=lambda a: -axes[a].size)
    kept = sorted(windows + batches[: 4 - len(windows)])
    looped = [a for a in range(len(axes)) if a not in kept]
    if axes[kept[-1]].outputs < _SHORT_ROW:
        # Exchanging two window axes would change the order of the terms.
        pinned = [] if job.summation == Summation.fastest else windows[:-1]
        enough = 4 * max(axes[kept[-1]].outputs, 4)
        if longer := [a for a in kept if axes[a].outputs >= enough and a not in pinned]:
            kept.remove(longer[-1])
            kept.append(longer[-1])
    image = [a for a in kept if axes[a].is_batch][:1] if len(kept) == 4 else []
    return looped, image, [a for a in kept if a not in image]


def plan_volumes(job: Correlation, channels: int = 0, filters: int = 1, groups: int = 1) -> Route:
    """With `channels`, the arrays have axes before the job's: x a channel, out a filter, the weight both."""
    looped, image, spatial = _assign_axes(job)
    windows, sizes, outputs, _ = zip(*[job.axes[a] for a in spatial], strict=True)
    images = job.axes[image[0]].size if image else 1
    problem = Problem(
        job.machine,
        _arithmetic(job.sum_type),
        windows,
        sizes,
        outputs,
        images,
        channels or 1,
        filters,
        groups,
        job.boundary,
    )
    kernel_route = _choose_kernel(job, problem)
    if spatial == list(range(len(job.axes))):
        return kernel_route

    order = [*(a + 1 for a in looped + image), 0, *(a + 1 for a in spatial)]
    weight_order = [*(a + 2 for a in looped + image), 0, 1, *(a + 2 for a in spatial)]

    def run(
        x: np.ndarray, weight: np.ndarray, out: np.ndarray, threads: int, fill: np.ndarray | None
    ) -> bool:
        if not channels:
            x, weight, out = x[None], weight[None, None], out[None]
        x, weight, out = x.transpose(order), weight.transpose(weight_order), out.transpose(order)
        finite = True
        for at in np.ndindex(out.shape[: len(looped)]) if looped else [()]:
            x_at = tuple(i % n for i, n in zip(at, x.shape, strict=False))
            weight_at = tuple(i % n for i, n in zip(at, weight.shape, strict=False)) + (0,) * len(image)
            finite &= kernel_route.run(x[x_at], weight[weight_at], out[at], threads, fill)
        return finite

    calls = prod(job.axes[a].outputs for a in looped)
    return Route(run, calls * (kernel_route.cycles + 10_000), kernel_route.transforms)


def plan_pixels(job: Correlation, planar: Route) -> Route:
    """A short last axis that the kernel does not along, such as RGB, merges into the width as a dilation."""
    *axes, pixel = job.axes
    if not (0 < len(axes) <= 3 and axes[-1].slides and pixel.is_batch and 1 < pixel.size < _SHORT_ROW):
        return planar
    (*windows, across), (*sizes, size), (*outputs, width), _ = zip(*axes, strict=True)

    @functools.cache
    def merged(parts: int) -> Route:
        window = Window(across.kernel, dilation=parts, before=across.before * parts)
        lengths = (*windows, window), (*sizes, size * parts), (*outputs, width * parts)
        problem = Problem(
            job.machine, _arithmetic(job.sum_type), *lengths, boundary=job.boundary, pixel=parts
        )
        priced = plan_direct(problem, job.summation)
        return Route(priced.build().correlate, priced.cycles)

    cycles = merged(pixel.size).cycles
    if cycles > planar.cycles + _STRIDED_CYCLES * prod(outputs) * width * pixel.size:
        return planar

    def run(
        x: np.ndarray, weight: np.ndarray, out: np.ndarray, threads: int, fill: np.ndarray | None
    ) -> bool:
        parts = x.shape[-1]
        if any(array.strides[-2] != array.strides[-1] * parts for array in (x, out)):
            return planar.run(x, weight, out, threads, fill)
        x, out = x.reshape(*x.shape[:-2], -1), out.reshape(*out.shape[:-2], -1)
        return merged(parts).run(x, weight[..., 0], out, threads, fill)

    return Route(run, cycles)
