"""Reduces any job to real ones with at most three window axes."""

from __future__ import annotations

from math import prod

import numpy as np

from fastconv._conv.rows import Summation
from fastconv._core.dtypes import FLOAT32
from fastconv._core.padding import gather
from fastconv._core.window import POINT
from fastconv._dropin.correlation import Axis, Correlation, Route
from fastconv._dropin.flattened import plan_flattened
from fastconv._dropin.plain import LEAST_PLAIN_CYCLES, covered, plan_plain
from fastconv._dropin.volumes import plan_pixels, plan_volumes

_CHUNK_ELEMENTS = 2**15


def _is_compiled(dtype: np.dtype) -> bool:
    return dtype.kind in "biu" or dtype.char in "efdFD"


def _part_type(dtype: np.dtype) -> np.dtype:
    return np.empty(0, dtype).real.dtype


def _parts(array: np.ndarray) -> np.ndarray:
    """View the real and any imaginary part along a new first axis."""
    if array.dtype.kind != "c":
        return array[None]
    return array[..., None].view(array.real.dtype).transpose(-1, *range(array.ndim))


def _mixing_bank(weight: np.ndarray) -> np.ndarray:
    """A complex product as two real filters over two channels."""
    return np.array([[weight.real, -weight.imag], [weight.imag, weight.real]])


def _real_job(job: Correlation) -> Correlation:
    return job._replace(
        x_type=_part_type(job.x_type),
        weight_type=_part_type(job.weight_type),
        sum_type=_part_type(job.sum_type),
    )


def _plan_half(job: Correlation) -> Route:
    wide = plan(job._replace(sum_type=FLOAT32))

    def run(
        x: np.ndarray, weight: np.ndarray, out: np.ndarray, threads: int, fill: np.ndarray | None
    ) -> bool:
        sums = np.empty(out.shape, FLOAT32)
        finite = wide.run(x, weight, sums, threads, fill)
        with np.errstate(all="ignore"):
            out[...] = sums
        return finite

    return wide._replace(run=run)


def _plan_complex_as_channels(job: Correlation) -> Route:
    """The two parts are two channels, and two filters mix them."""
    channels = 2 if job.x_type.kind == "c" or job.filled else 1
    mixes = job.weight_type.kind == "c"
    real = plan_volumes(_real_job(job), channels, filters=2, groups=1 if mixes else 2)

    def run(
        x: np.ndarray, weight: np.ndarray, out: np.ndarray, threads: int, fill: np.ndarray | None
    ) -> bool:
        if not mixes:
            bank = np.array([[weight], [weight]])
        elif channels == 1:
            bank = _parts(weight)[:, None]
        else:
            bank = _mixing_bank(weight)
        if fill is not None:
            fill = _parts(fill)[:, 0]
            x = x if x.dtype.kind == "c" else x.astype(job.sum_type)
        return real.run(_parts(x), bank, _parts(out), threads, fill)

    return real._replace(run=run)


def _plan_complex_by_parts(job: Correlation) -> Route:
    """Up to four real correlations, for jobs that need the channel axis or scipy.ndimage's rounding."""
    real = plan(_real_job(job))

    def run(
        x: np.ndarray, weight: np.ndarray, out: np.ndarray, threads: int, fill: np.ndarray | None
    ) -> bool:
        xs, outs, finite = _parts(x), _parts(out), True
        for j, weight_part in enumerate(_parts(weight)):
            for i, x_part in enumerate(xs):
                adds = j == 1 and len(xs) == 2
                target = outs[(i + j) % 2]
                sums = np.empty(target.shape, target.dtype) if adds else target
                finite &= real.run(
                    x_part, weight_part, sums, threads, None if fill is None else _parts(fill)[i]
                )
                if adds:
                    with np.errstate(all="ignore"):
                        (np.subtract if i else np.add)(target, sums, out=target)
        return finite

    return real._replace(run=run, cycles=4 * real.cycles)


def _plan_paired(job: Correlation) -> Route:
    """The longest axis with a kernel for each signal becomes the groups.

    Signals that are interleaved in memory, or complex, are copied apart a few at a time.
    """
    axis = max((a for a, along in enumerate(job.axes) if along.paired), key=lambda a: job.axes[a].outputs)
    total = job.axes[axis].outputs
    rest = _real_job(job)._replace(axes=(*job.axes[:axis], Axis(POINT, 1, 1), *job.axes[axis + 1 :]))
    is_complex = job.sum_type.kind == "c"
    copies = is_complex or (axis == len(job.axes) - 1 and total >= 8)
    count = (
        min(total, max(8, _CHUNK_ELEMENTS // prod(along.outputs for along in rest.axes))) if copies else total
    )
    planes = 2 if is_complex else 1
    shared = copies and job.axes[axis].size == 1  # one signal, which a chunk then transforms only once
    chunks = {
        n: plan_volumes(rest, planes * (1 if shared else n), planes * n, groups=1 if shared else n)
        for n in {count, total % count or count}
    }

    def planar(array: np.ndarray) -> np.ndarray:
        parts = _parts(array.astype(job.sum_type, copy=False)) if is_complex else array[None]
        return np.ascontiguousarray(parts.swapaxes(0, 1)).reshape(-1, *array.shape[1:])

    def run_chunk(
        x: np.ndarray, weight: np.ndarray, out: np.ndarray, threads: int, fill: np.ndarray | None
    ) -> bool:
        bank = np.moveaxis(_mixing_bank(weight.astype(job.sum_type)), 2, 0) if is_complex else weight
        bank = np.ascontiguousarray(bank).reshape(-1, planes, *weight.shape[1:])
        sums = np.empty((len(out), planes, *out.shape[1:]), rest.sum_type)
        finite = chunks[len(out)].run(planar(x), bank, sums.reshape(-1, *out.shape[1:]), threads, fill)
        for plane, part in enumerate(_parts(out)):
            part[...] = sums[:, plane]
        return finite

    def run(
        x: np.ndarray, weight: np.ndarray, out: np.ndarray, threads: int, fill: np.ndarray | None
    ) -> bool:
        x, weight, out = (array[None].swapaxes(0, axis + 1) for array in (x, weight, out))
        if len(x) < total and not shared:
            x = np.broadcast_to(x, (total, *x.shape[1:]))
        if not copies:
            return chunks[total].run(x, weight[:, None], out, threads, fill)
        pieces = (slice(first, first + count) for first in range(0, total, count))
        return all(
            [
                run_chunk(x if shared else x[piece], weight[piece], out[piece], threads, fill)
                for piece in pieces
            ]
        )

    return Route(run, chunks[count].cycles * total / count, chunks[count].transforms)


def _plan_stacked(job: Correlation, windows: list[int]) -> Route:
    """The taps of all window axes but three become channels, gathered for one output position at a time."""
    if job.summation == Summation.fastest:
        windows = sorted(windows, key=lambda a: job.axes[a].outputs * job.axes[a].window.kernel)
    outer = windows[:-3]
    order = outer + [a for a in range(len(job.axes)) if a not in outer]
    axes = [job.axes[a] for a in order]
    channels = prod(job.axes[a].window.kernel for a in outer)
    inner = plan_volumes(job._replace(axes=tuple(axes[len(outer) :])), channels)

    def run(
        x: np.ndarray, weight: np.ndarray, out: np.ndarray, threads: int, fill: np.ndarray | None
    ) -> bool:
        x, weight, out = x.transpose(order), weight.transpose(order), out.transpose(order)
        weight = weight.reshape(1, channels, *weight.shape[len(outer) :])
        tables = [covered(axes[a].window, x.shape[a], out.shape[a], job.boundary) for a in range(len(outer))]
        finite = True
        for at in np.ndindex(out.shape[: len(outer)]):
            slabs = x
            for axis, i in enumerate(at):
                slabs = gather(slabs, axis, tables[axis][i : i + axes[axis].window.kernel], fill)
            slabs = slabs.reshape(channels, *x.shape[len(outer) :])
            finite &= inner.run(slabs, weight, out[at][None], threads, fill)
        return finite

    return inner._replace(run=run, cycles=inner.cycles * prod(job.axes[a].outputs for a in outer))


def _plan_compiled(job: Correlation) -> Route:
    if job.sum_type.char == "e":
        return _plan_half(job)
    windows = [a for a, along in enumerate(job.axes) if along.slides]
    is_complex = job.sum_type.kind == "c"
    if is_complex and (len(windows) > 3 or job.summation != Summation.fastest):
        return _plan_complex_by_parts(job)
    if len(windows) > 3:
        return plan_flattened(job, _plan_stacked(job, windows))
    if any(along.paired for along in job.axes):
        return _plan_paired(job)
    return _plan_complex_as_channels(job) if is_complex else plan_pixels(job, plan_volumes(job))


def plan(job: Correlation) -> Route:
    """With a zero fill and weights that are not finite, a route that transforms may leave `out` unwritten."""
    if not _is_compiled(job.sum_type) or any(
        [0 in (axis.window.kernel, axis.size, axis.outputs) for axis in job.axes]
    ):
        return plan_plain(job)
    compiled = _plan_compiled(job)
    if compiled.cycles < LEAST_PLAIN_CYCLES or job.summation != Summation.fastest:
        return compiled
    return min(compiled, plan_plain(job), key=lambda route: route.cycles)
