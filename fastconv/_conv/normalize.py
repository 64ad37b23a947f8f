"""Patch normalisation.

w . (p - mean(p)) / sqrt(var(p) + eps) equals (w - mean(w)) . p times a factor for each position. So the
filters are centred once, and the kernels apply the factors that are worked out here.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastconv._conv.job import Job
from fastconv._conv.moments import patch_moments
from fastconv._conv.options import Options
from fastconv._conv.plan import Filters, Plan, Term
from fastconv._conv.wrappers import Wrapper
from fastconv._core.arrays import CHUNK_BYTES, dense
from fastconv._core.dtypes import FLOAT64
from fastconv._core.padding import gather, sources
from fastconv._core.window import POINT, Window

# Normalising a nearly flat patch magnifies round-off. Past this factor, float32 no longer hides it.
_MOST_FLOAT32_GAIN = 256
# A variance that is taken from sums of squares keeps too few digits below this share of them.
# For each size of result type: the sums are in float64, so they have few digits to spare for a result in it.
_LEAST_SHARE_OF_SQUARES = {4: 1e-5, 8: 2.0**-5}

# Squares lose digits or overflow outside this range of magnitudes.
_SQUARABLE = 1e-140, 1e140
# A patch whose level lies so many deviations from the offset is summed apart. For each size of result type.
_MOST_DEVIATIONS = {4: 2.0**22, 8: 2.0**12}


class _Conditioned(NamedTuple):
    images: np.ndarray  # padded, scaled, and less an offset
    factors: np.ndarray  # as (image, group, ...); zero where a patch is flat
    # If some patches are too far from the offset: which, and the images before it was taken out.
    far: np.ndarray | None = None
    whole: np.ndarray | None = None


def _is_squarable(values: np.ndarray) -> bool:
    sizes, (least, most) = abs(values), _SQUARABLE
    return not (((sizes > 0) & (sizes < least)) | ((sizes > most) & (sizes < np.inf))).any()


def _roomy_scales(images: np.ndarray) -> np.ndarray:
    """For each image, a power of two that keeps its sums and its factors finite."""
    sizes = abs(images)
    peaks = sizes.max(tuple(range(1, images.ndim)), initial=0, where=sizes < np.inf, keepdims=True)
    return np.ldexp(1.0, np.minimum(900 - np.frexp(peaks)[1], 500))


class Normalized(Wrapper):
    """It hands the inner plan a few padded float64 images at a time."""

    def __init__(self, job: Job, choose: Callable[[Job], Plan]) -> None:
        options = job.options.unpadded()
        shape = tuple(
            w.before + n + w.after for w, n in zip(job.options.windows, job.image_shape, strict=True)
        )
        self.grain = max(
            1, min(job.images, CHUNK_BYTES // (8 * job.groups * job.channels * math.prod(shape)))
        )
        part = replace(job, options=options, images=self.grain, image_shape=shape)
        self._plan_in = functools.cache(lambda dtype: choose(replace(part, dtype=dtype)))
        inner = self._plan_in(job.dtype)
        super().__init__(job, inner, inner.cycles * job.images / self.grain)
        self.filters_key, self._choose = Normalized, choose

        box = Options(filters=1, channels=1, windows=options.windows, algorithm="direct")
        self._box = choose(Job(box, 2 * self.grain * job.groups, shape, FLOAT64, job.machine, reused=True))
        self._box_filter = self._box.prepare(Filters(np.full(box.weight_shape, 1 / job.taps)), 1)

    def multiplied(self, filters: Filters) -> Filters:
        # NumPy sums in memory order, which must not show in the result.
        weight = dense(filters.weight, FLOAT64)
        return Filters(weight - weight.mean(tuple(range(1, weight.ndim)), keepdims=True), filters.bias)

    def prepare(self, filters: Filters, threads: int) -> Any:
        """Which type the inner plan runs in depends on the data, so that plan's preparation waits."""
        return self.multiplied(filters), {}

    @np.errstate(all="ignore")
    def run(
        self,
        x: np.ndarray,
        out: np.ndarray,
        prepared: Any,
        threads: int,
        factors: Term = None,
        residual: Term = None,
    ) -> None:
        last = self.job.options.channels_last
        for images, results, terms in self.chunks(self.grain, x, out, residual):
            shifted, factors, far, whole = self._conditioned(
                np.moveaxis(images, -1, 1) if last else images, threads
            )
            if far is None or whole is None:
                self._run_inner(shifted, results, prepared, threads, factors, terms)
                continue
            for i in range(len(images)):
                own = slice(i, i + 1)
                sums = None if terms is None else terms[own]
                if far[i].any():
                    apart = self._sum_apart(whole[i], far[i], factors[i], prepared[0].weight, threads)
                    apart = np.moveaxis(apart, 1, -1) if last else apart
                    sums = apart if sums is None else apart + sums
                self._run_inner(
                    shifted[own], results[own], prepared, threads, np.where(far[i], 0, factors[own]), sums
                )

    def _run_inner(
        self,
        shifted: np.ndarray,
        out: np.ndarray,
        prepared: Any,
        threads: int,
        factors: np.ndarray,
        terms: Term,
    ) -> None:
        filters, by_key = prepared
        reach = np.fmax(np.fmax.reduce(shifted, axis=None), -np.fmin.reduce(shifted, axis=None))
        hidden = not np.fmax.reduce(factors, axis=None) * reach > _MOST_FLOAT32_GAIN
        fits = not reach or 1e-30 < reach < 1e30
        inner = self._plan_in(self.dtype if hidden and fits else FLOAT64)
        if (own := by_key.get(inner.filters_key)) is None:
            own = by_key[inner.filters_key] = inner.prepare(filters, threads)
        target = out if inner.dtype == self.dtype else np.empty(out.shape, inner.dtype)
        images = np.moveaxis(shifted, 1, -1) if self.job.options.channels_last else shifted
        inner.run(images, target, own, threads, factors.astype(inner.dtype), terms)
        if target is not out:
            out[...] = target

    def _sum_apart(
        self, image: np.ndarray, far: np.ndarray, factors: np.ndarray, weight: np.ndarray, threads: int
    ) -> np.ndarray:
        """The scaled sums at the far positions, each patch less its own first value. The others are zero."""
        job, windows = self.job, self.job.options.windows
        steps = [1, *(w.stride for w in windows), *(w.dilation for w in windows)]
        patches = sliding_window_view(image, [w.reach(1) for w in windows], tuple(range(1, image.ndim)))
        patches = patches[tuple(slice(None, None, step) for step in steps)]
        patches = np.moveaxis(patches, 0, len(windows))
        options = Options(len(weight), job.taps, (POINT,), job.groups, channels_last=True, algorithm="direct")
        step = max(1, CHUNK_BYTES // (8 * max(job.groups * job.taps, len(weight))))
        plan = self._choose(Job(options, 1, (step,), FLOAT64, job.machine, reused=True))
        own = plan.prepare(Filters(weight.reshape(options.weight_shape)), threads)
        sums, places = np.zeros((*far.shape, len(weight))), np.nonzero(far)
        for start in range(0, len(places[0]), step):
            at = tuple(axis[start : start + step] for axis in places)
            values = patches[at].reshape(len(at[0]), job.groups, job.taps)
            values = (values - values[..., :1]) * np.moveaxis(factors, 0, -1)[at][..., None]
            found = np.empty((1, len(values), len(weight)))
            plan.run(values.reshape(1, len(values), -1), found, own, threads)
            sums[at] = found[0]
        return np.moveaxis(sums, -1, 0)[None]

    def _conditioned(self, images: np.ndarray, threads: int) -> _Conditioned:
        """Centred filters ignore an offset, and taking it out keeps it from swamping the detail."""
        job, count, column = self.job, len(images), (-1,) + (1,) * (images.ndim - 1)
        windows, eps = job.options.windows, job.options.normalize or 0.0
        padded = np.ascontiguousarray(images, FLOAT64)
        flat = padded.reshape(count, -1)
        offset = np.clip(0, np.fmin.reduce(flat, axis=1), np.fmax.reduce(flat, axis=1))  # nearest to zero
        for axis, (_, _, _, before, after) in enumerate(windows, 2):
            if before or after:
                length = padded.shape[axis]
                padded = gather(padded, axis, sources(-before, length + after, length, job.options.boundary))
        shifted = padded - np.where(np.isfinite(offset), offset, 0).reshape(column)

        grouped = shifted.reshape(count * job.groups, job.channels, *shifted.shape[2:])
        powers = np.concatenate([grouped.sum(axis=1), np.einsum("nc...,nc...->n...", grouped, grouped)])[
            :, None
        ]
        unpadded = self._box.job.options.windows
        moments = np.empty((len(powers), 1, *map(Window.outputs, unpadded, shifted.shape[2:])))
        self._box.run(powers, moments, self._box_filter, threads)
        mean, square = moments.reshape(2, count, job.groups, *moments.shape[2:])
        variance = square - mean * mean
        # Only float64 data can leave the range, and only with these signs of it.
        suspect = images.itemsize >= 8 and (eps < _SQUARABLE[0] ** 2 or not square.max() < np.inf)
        squarable = not suspect or _is_squarable(shifted)
        if squarable and not (variance + eps < _LEAST_SHARE_OF_SQUARES[job.itemsize] * square).any():
            return _Conditioned(shifted, np.where(variance <= 0, 0, 1 / np.sqrt(variance + eps)))

        offset, root = np.where(np.isfinite(offset), offset, 0)[:, None], np.full((count, 1), math.sqrt(eps))
        if not (squarable := squarable and (images.itemsize < 8 or _is_squarable(padded))):
            scales = _roomy_scales(padded)
            padded, offset, root = (
                padded * scales,
                offset * scales.reshape(-1, 1),
                root * scales.reshape(-1, 1),
            )
        careful = patch_moments(padded.reshape(grouped.shape), unpadded, squarable)
        mean, deviation = (moment.reshape(count, -1) for moment in careful)
        divisors = np.sqrt(deviation * deviation + eps) if squarable else np.hypot(deviation, root)
        factors = np.where(deviation <= 0, 0, 1 / divisors)

        # Some patch is nearly flat, far from the offset. The level of the flattest may be a better one.
        before = np.nan_to_num(abs(mean - offset) * factors)
        level = np.take_along_axis(mean, before.argmax(axis=1, keepdims=True), axis=1)
        after = np.nan_to_num(abs(mean - level) * factors)
        better = after.max(axis=1, keepdims=True) < before.max(axis=1, keepdims=True)
        far = (
            (np.where(better, after, before) > _MOST_DEVIATIONS[job.itemsize])
            .reshape(square.shape)
            .any(axis=1)
        )
        shifted = padded - np.where(better, level, offset).reshape(column)
        return _Conditioned(shifted, factors.reshape(square.shape), far if far.any() else None, padded)
