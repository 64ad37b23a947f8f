"""Patch normalisation.

w . (p - mean(p)) / sqrt(var(p) + eps) equals (w - mean(w)) . p times a factor for each position. So the
filters are centred once, and the kernels apply the factors that are worked out here.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fastconv._conv.job import Job
from fastconv._conv.options import Options
from fastconv._conv.plan import CHUNK_BYTES, Filters, Plan, Term
from fastconv._conv.wrappers import Wrapper
from fastconv._core.dtypes import FLOAT64
from fastconv._core.padding import gather, sources
from fastconv._core.window import Window

# Normalising a nearly flat patch magnifies round-off. Past this factor, float32 no longer hides it.
_MOST_FLOAT32_GAIN = 256
# A variance that is taken from sums of squares keeps too few digits below this share of them.
_LEAST_SHARE_OF_SQUARES = 1e-5

_Moments = tuple[np.ndarray, np.ndarray]  # a mean and a variance


def _merged(first: _Moments, second: _Moments, share: float) -> _Moments:
    """The moments of two parts together, from a deviation, which cannot cancel. `share` is the second's."""
    deviation = second[0] - first[0]
    spread = (1 - share) * (first[1] + share * deviation * deviation) + share * second[1]
    return first[0] + share * deviation, spread


def _slid(moments: _Moments, axis: int, taps: int, gap: int) -> _Moments:
    """The moments of each run of so many taps, by doubling."""

    def joined(first: _Moments, count: int, second: _Moments, more: int) -> _Moments:
        lead, length = (slice(None),) * axis, second[0].shape[axis] - count * gap
        head, tail = (*lead, slice(length)), (*lead, slice(count * gap, None))
        parts = (first[0][head], first[1][head]), (second[0][tail], second[1][tail])
        return _merged(*parts, more / (count + more))

    runs, count = moments, 1
    for bit in bin(taps)[3:]:
        runs, count = joined(runs, count, runs, count), 2 * count
        if bit == "1":
            runs, count = joined(runs, count, moments, 1), count + 1
    return runs


def _careful_moments(grouped: np.ndarray, windows: tuple[Window, ...]) -> _Moments:
    deviations = grouped - grouped[:, :1]
    moments = grouped[:, 0] + deviations.mean(axis=1), deviations.var(axis=1)
    for axis, window in enumerate(windows, 1):
        mean, variance = _slid(moments, axis, window.kernel, window.dilation)
        kept = (slice(None),) * axis + (slice(None, None, window.stride),)
        moments = mean[kept], variance[kept]
    return moments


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
        self.filters_key = Normalized

        box = Options(filters=1, channels=1, windows=options.windows, algorithm="direct")
        self._box = choose(Job(box, 2 * self.grain * job.groups, shape, FLOAT64, job.machine, reused=True))
        self._box_filter = self._box.prepare(Filters(np.full(box.weight_shape, 1 / job.taps)), 1)

    def multiplied(self, filters: Filters) -> Filters:
        weight = filters.weight
        return Filters(
            weight - weight.mean(tuple(range(1, weight.ndim)), FLOAT64, keepdims=True), filters.bias
        )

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
        filters, by_key = prepared
        last = self.job.options.channels_last
        for images, results, terms in self.chunks(self.grain, x, out, residual):
            shifted, factors = self._conditioned(np.moveaxis(images, -1, 1) if last else images, threads)
            reach = np.fmax(np.fmax.reduce(shifted, axis=None), -np.fmin.reduce(shifted, axis=None))
            hidden = not np.fmax.reduce(factors, axis=None) * reach > _MOST_FLOAT32_GAIN
            fits = not reach or 1e-30 < reach < 1e30
            inner = self._plan_in(self.dtype if hidden and fits else FLOAT64)
            if (own := by_key.get(inner.filters_key)) is None:
                own = by_key[inner.filters_key] = inner.prepare(filters, threads)
            target = results if inner.dtype == self.dtype else np.empty(results.shape, inner.dtype)
            inner.run(
                np.moveaxis(shifted, 1, -1) if last else shifted,
                target,
                own,
                threads,
                factors.astype(inner.dtype),
                terms,
            )
            if target is not results:
                results[...] = target

    def _conditioned(self, images: np.ndarray, threads: int) -> tuple[np.ndarray, np.ndarray]:
        """The padded images, each less an offset, and 1 / sqrt(var(p) + eps) as (image, group, ...).

        Centred filters ignore the offset, and taking it out keeps it from swamping the detail. The factor is
        zero where a patch is flat.
        """
        job, count, column = self.job, len(images), (-1,) + (1,) * (images.ndim - 1)
        windows, eps = job.options.windows, job.options.normalize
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
        if not (variance + eps < _LEAST_SHARE_OF_SQUARES * square).any():
            return shifted, np.where(variance <= 0, 0, 1 / np.sqrt(variance + eps))

        # Some patch is nearly flat, far from the offset. The level of the flattest may be a better one.
        careful = _careful_moments(padded.reshape(grouped.shape), unpadded)
        mean, variance = (moment.reshape(count, -1) for moment in careful)
        factors = np.where(variance <= 0, 0, 1 / np.sqrt(variance + eps))
        gains = np.nan_to_num(factors)
        offset = np.where(np.isfinite(offset), offset, 0)[:, None]
        before = np.nan_to_num(abs(mean - offset) * gains)
        level = np.take_along_axis(mean, before.argmax(axis=1, keepdims=True), axis=1)
        better = np.fmax.reduce(abs(mean - level) * gains, axis=1) < before.max(axis=1)
        return padded - np.where(better, level[:, 0], offset[:, 0]).reshape(column), factors.reshape(
            square.shape
        )
