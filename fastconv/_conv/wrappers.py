"""Plans that wrap a plan, for what takes more than one call to a kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fastconv._conv.job import Job
from fastconv._conv.plan import Filters, Plan, Term
from fastconv._core.arrays import CHUNK_BYTES, Shape
from fastconv._core.dtypes import FLOAT64
from fastconv._core.window import POINT, Window, ceil_div

_MOST_SUBGRIDS = 1024
_MOST_RERUNS = 6  # of an image with connections; past this, a plan for each filter is quicker


class Wrapper(Plan):
    def __init__(self, job: Job, inner: Plan, cycles: float | None = None) -> None:
        super().__init__(job, cycles or inner.cycles, inner.method, inner.filters_key)
        self.inner, self.grain = inner, max(self.grain, inner.grain)

    def multiplied(self, filters: Filters) -> Filters:
        return self.inner.multiplied(filters)

    def prepare(self, filters: Filters, threads: int) -> Any:
        return self.inner.prepare(filters, threads)


class Joined(Wrapper):
    """Pooling regions too large for one task are cut into pieces. This combines the pieces' results."""

    def __init__(self, inner: Plan, pieces: Shape) -> None:
        super().__init__(inner.job, inner)
        self._pieces = (1, *pieces, 1) if inner.job.options.channels_last else (1, 1, *pieces)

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
        job, pieces = self.job, self._pieces
        image_bytes = 8 * job.output_values / max(job.images, 1) * math.prod(pieces)
        for images, results, *terms in self.chunks(
            CHUNK_BYTES / max(image_bytes, 1), x, out, factors, residual
        ):
            pairs = list(zip(results.shape, pieces, strict=True))
            partial = np.empty([n * count for n, count in pairs], self.dtype)
            self.inner.run(images, partial, prepared, threads, *terms)
            partial, axes = partial.reshape(list(itertools.chain(*pairs))), tuple(range(1, 2 * len(pairs), 2))
            results[...] = (
                partial.max(axes) if job.options.pool == "max" else partial.sum(axes, dtype=FLOAT64)
            )


class Dilated(Wrapper):
    """A dilated layer as undilated ones, each on a subgrid of every d-th pixel, with small tiles."""

    @staticmethod
    def subgrid(job: Job) -> Job | None:
        """The job of the largest subgrid, if the layer can be split so."""
        options = job.options
        if (
            options.pool
            or job.is_scaled
            or not 1 < math.prod([w.dilation for w in job.windows]) <= _MOST_SUBGRIDS
        ):
            return None
        if options.boundary != "constant":
            return None
        windows, sizes = [], []
        for window, size in zip(options.windows, job.image_shape, strict=True):
            step, outputs = window.dilation, window.outputs(size)
            if window.stride > 1 or window.before % step or min(size, outputs) < step:
                return None
            before, size = window.before // step, ceil_div(size, step)
            windows.append(
                Window(
                    window.kernel, 1, 1, before, ceil_div(outputs, step) + window.kernel - 1 - before - size
                )
            )
            sizes.append(size)
        return replace(
            job,
            options=options._replace(windows=tuple(windows)),
            image_shape=tuple(sizes),
            reused=True,
            lasting=job.reused,
        )

    def run(
        self,
        x: np.ndarray,
        out: np.ndarray,
        prepared: Any,
        threads: int,
        factors: Term = None,
        residual: Term = None,
    ) -> None:
        options = self.job.options
        starts = ([slice(start, None, w.dilation) for start in range(w.dilation)] for w in options.windows)
        for subgrid in itertools.product(*starts):
            view: Any = (..., *subgrid, *[slice(None)] * options.channels_last)
            if (results := out[view]).size:
                self.inner.run(
                    x[view], results, prepared, threads, None, None if residual is None else residual[view]
                )


class Upright(Wrapper):
    """A channels-last layer with a last axis of one pixel added, so that the pixels of a row become rows."""

    @staticmethod
    def view(job: Job) -> Job:
        options = job.options._replace(windows=(*job.options.windows, POINT))
        return replace(job, options=options, image_shape=(*job.image_shape, 1))

    def run(
        self,
        x: np.ndarray,
        out: np.ndarray,
        prepared: Any,
        threads: int,
        factors: Term = None,
        residual: Term = None,
    ) -> None:
        residual = None if residual is None else residual[..., None, :]
        self.inner.run(x[..., None, :], out[..., None, :], prepared, threads, None, residual)


class Connected(Wrapper):
    """A table of connections. A missing one runs as a zero weight."""

    def __init__(self, job: Job, inner: Plan, choose: Callable[[Job], Plan]) -> None:
        super().__init__(job, inner)
        self._choose = choose

    @staticmethod
    def _masked(filters: Filters) -> Filters:
        weight, bias, table = filters
        assert table is not None
        return Filters(np.where(table.reshape(table.shape + (1,) * (weight.ndim - 2)), weight, 0), bias)

    def multiplied(self, filters: Filters) -> Filters:
        return self.inner.multiplied(self._masked(filters))

    def prepare(self, filters: Filters, threads: int) -> Any:
        return self.inner.prepare(self._masked(filters), threads), filters

    def run(
        self,
        x: np.ndarray,
        out: np.ndarray,
        prepared: Any,
        threads: int,
        factors: Term = None,
        residual: Term = None,
    ) -> None:
        self.inner.run(x, out, prepared[0], threads, None, residual)
        if x.dtype.kind == "f" and out.size and not self.job.is_scaled and np.isnan(out.max()):
            [(x, out, residual)] = self.chunks(x.size, x, out, residual)
            self._mend(x, out, residual, prepared, threads)

    def _mend(self, x: np.ndarray, out: np.ndarray, residual: Term, prepared: Any, threads: int) -> None:
        """A zero weight passes on a NaN or an infinity, so run again without the channels that leak one."""
        job, table = self.job, prepared[1].connections
        axis = x.ndim - 1 if job.options.channels_last else 1
        pixels = np.moveaxis(x, axis, 1).reshape(len(x), job.groups, job.channels, -1)
        # A pixel that is NaN in every channel rightly spoils every filter.
        leaks = (~np.isfinite(pixels) & ~np.isnan(pixels).all(2, keepdims=True)).any(3)
        unread, crowded = ~table.reshape(job.groups, job.filters, -1), []
        for i in np.flatnonzero(leaks.any((1, 2))):
            # Filters that must be spared the same channels share a run.
            runs: dict[bytes, list[int]] = {}
            spared = (unread & leaks[i, :, None]).reshape(table.shape)
            for k in np.flatnonzero(spared.any(1)).tolist():
                runs.setdefault(spared[k].tobytes(), []).append(k)
            if len(runs) > _MOST_RERUNS:
                crowded.append(i)
                continue
            for filters in runs.values():
                image, again = x[i : i + 1].copy(), np.empty_like(out[i : i + 1])
                np.moveaxis(image, axis, 0)[np.tile(spared[filters[0]], job.groups)] = 0
                self.inner.run(
                    image,
                    again,
                    prepared[0],
                    threads,
                    None,
                    None if residual is None else residual[i : i + 1],
                )
                maps = np.add.outer(range(0, job.options.maps, len(table)), filters).ravel()
                np.moveaxis(out[i], axis - 1, 0)[maps] = np.moveaxis(again[0], axis - 1, 0)[maps]
        if crowded:
            again = out[crowded]
            self._run_apart(
                x[crowded], again, prepared[1], threads, None if residual is None else residual[crowded]
            )
            out[crowded] = again

    def _run_apart(
        self, x: np.ndarray, out: np.ndarray, filters: Filters, threads: int, residual: Term
    ) -> None:
        """Give each filter only its own channels."""
        job, (weight, bias, table) = self.job, filters
        assert table is not None
        arrays: list[Any] = [x, out, residual]
        x, out, residual = (
            a if a is None or not job.options.channels_last else np.moveaxis(a, -1, 1) for a in arrays
        )
        alone = job.options._replace(
            filters=1, groups=1, channels_last=False, connected=False, algorithm="direct"
        )
        for k, reads in enumerate(table):
            plan = self._choose(replace(job, options=alone._replace(channels=int(reads.sum())), reused=False))
            own = plan.prepare(
                Filters(weight[k : k + 1, reads], None if bias is None else bias[k : k + 1]), 1
            )
            channels = k // job.filters * job.channels + np.flatnonzero(reads)
            plan.run(
                x[:, channels],
                out[:, k :: len(table)],
                own,
                threads,
                None,
                None if residual is None else residual[:, k : k + 1],
            )
