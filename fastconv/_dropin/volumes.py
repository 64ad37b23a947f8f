"""Fits a real job with up to three window axes to the row kernels, and picks the faster kernel."""

from __future__ import annotations

from math import prod

import numpy as np

from fastconv._dropin.job import Job, Route, Span
from fastconv._rows import Problem, Summation, least_spectral_cycles, plan_direct, plan_spectral

_FLOAT64 = np.dtype(np.float64)
_SHORT_ROW = 12  # leaves most lanes idle
_STRIDED_CYCLES = 3  # to gather and scatter one element
# A transform's error is below 1e-14 of this bound on the sums, so rounding recovers the exact integers.
_LARGEST_ROUNDED_SUM = 2.0**43


def rounds_exactly(x: np.ndarray, weight: np.ndarray) -> bool:
    """Whether a transform in float64 gives the exact sums of these integers."""
    gain = np.abs(weight, dtype=_FLOAT64).sum()
    if gain * 256.0**x.itemsize < _LARGEST_ROUNDED_SUM:
        return True
    return bool(gain * max(float(x.max()), -float(x.min())) < _LARGEST_ROUNDED_SUM)


def _choose_kernel(job: Job, problem: Problem) -> Route:
    direct = plan_direct(problem, job.summation)
    # Integers come out the same either way, so even a direct sum may take the transform.
    integers = job.sum_type.kind in "biu"
    forced = job.method == "transform"
    in_floats = problem._replace(arithmetic=_FLOAT64) if integers else problem
    allowed = not job.filled and (integers or job.method != "direct")
    promising = allowed and (forced or direct.cycles > least_spectral_cycles(in_floats))
    spectral = plan_spectral(in_floats) if promising else None
    range_check = integers * (25_000 + (job.x_type.itemsize > 2) * problem.images * prod(problem.size))
    if spectral is None or not (forced or spectral.cycles + range_check < direct.cycles):
        return Route(direct.without_bias, direct.cycles)

    def run(
        x: np.ndarray, weight: np.ndarray, out: np.ndarray, threads: int, fill: np.ndarray | None
    ) -> bool:
        if not integers or rounds_exactly(x, weight):
            if spectral(x, weight, None, out, threads):
                return True
            if job.boundary == "constant" and not np.isfinite(weight).all():
                return False  # the caller has a quicker way than the direct sum
        return direct(x, weight, None, out, threads)

    return Route(run, spectral.cycles, transforms=True)


def _arithmetic(sum_type: np.dtype) -> np.dtype:
    if sum_type.kind == "f":
        return sum_type
    return np.dtype(np.uint64 if sum_type.itemsize == 8 else np.uint32)


def _assign_axes(job: Job) -> tuple[list[int], list[int], list[int]]:
    """The axes to loop over in Python, the image axis if there is one, and the spatial axes."""
    spans = job.spans
    windows = [a for a, span in enumerate(spans) if span.is_window]
    batches = sorted((a for a, span in enumerate(spans) if span.is_batch), key=lambda a: -spans[a].size)
    kept = sorted(windows + batches[: 4 - len(windows)])
    looped = [a for a in range(len(spans)) if a not in kept]
    if spans[kept[-1]].outputs < _SHORT_ROW:
        # Exchanging two window axes would change the order of the terms.
        pinned = [] if job.summation == Summation.FASTEST else windows[:-1]
        enough = 4 * max(spans[kept[-1]].outputs, 4)
        if longer := [a for a in kept if spans[a].outputs >= enough and a not in pinned]:
            kept.remove(longer[-1])
            kept.append(longer[-1])
    image = [a for a in kept if spans[a].is_batch][:1] if len(kept) == 4 else []
    return looped, image, [a for a in kept if a not in image]


def plan_volumes(job: Job, channels: int = 0, filters: int = 1, groups: int = 1) -> Route:
    """With `channels`, the arrays have axes before the job's: x a channel, out a filter, the weight both."""
    looped, image, spatial = _assign_axes(job)
    size, kernel, outputs, before, _ = zip(*(job.spans[a] for a in spatial), strict=True)
    images = prod(job.spans[a].size for a in image)
    problem = Problem(
        _arithmetic(job.sum_type),
        size,
        kernel,
        outputs,
        before,
        images=images,
        channels=max(channels, 1),
        filters=filters,
        groups=groups,
        boundary=job.boundary,
    )
    kernel_route = _choose_kernel(job, problem)
    if spatial == list(range(len(job.spans))):
        return kernel_route

    order = [*(a + 1 for a in looped + image), 0, *(a + 1 for a in spatial)]
    weight_order = [*(a + 2 for a in looped + image), 0, 1, *(a + 2 for a in spatial)]
    loops: list[Span] = [job.spans[a] for a in looped]
    counts = tuple(span.outputs for span in loops)

    def run(
        x: np.ndarray, weight: np.ndarray, out: np.ndarray, threads: int, fill: np.ndarray | None
    ) -> bool:
        if not channels:
            x, weight, out = x[None], weight[None, None], out[None]
        x, weight, out = x.transpose(order), weight.transpose(weight_order), out.transpose(order)
        finite = True
        for at in np.ndindex(counts) if counts else [()]:
            x_at = tuple(i % span.size for i, span in zip(at, loops, strict=True))
            weight_at = tuple(i % span.kernel for i, span in zip(at, loops, strict=True)) + (0,) * len(image)
            finite &= kernel_route.run(x[x_at], weight[weight_at], out[at], threads, fill)
        return finite

    return Route(run, prod(counts) * (kernel_route.cycles + 10_000), kernel_route.transforms)


def plan_pixels(job: Job, planar: Route) -> Route:
    """A short last axis that the kernel does not span, such as RGB, merges into the width as a dilation."""
    *spans, pixel = job.spans
    if not (0 < len(spans) <= 3 and spans[-1].is_window and pixel.is_batch and 1 < pixel.size < _SHORT_ROW):
        return planar
    size, kernel, outputs, before, _ = zip(*spans, strict=True)
    size, outputs, before, dilation = (
        (*values[:-1], values[-1] * pixel.size) for values in (size, outputs, before, (1,) * len(spans))
    )
    problem = Problem(
        _arithmetic(job.sum_type),
        size,
        kernel,
        outputs,
        before,
        dilation=dilation,
        boundary=job.boundary,
        pixel=pixel.size,
    )
    merged = plan_direct(problem, job.summation)
    if merged.cycles > planar.cycles + _STRIDED_CYCLES * prod(outputs):
        return planar

    def run(
        x: np.ndarray, weight: np.ndarray, out: np.ndarray, threads: int, fill: np.ndarray | None
    ) -> bool:
        if any(array.strides[-2] != array.strides[-1] * pixel.size for array in (x, out)):
            return planar.run(x, weight, out, threads, fill)
        return merged(x.reshape(size), weight[..., 0], None, out.reshape(outputs), threads, fill)

    return Route(run, merged.cycles)
