"""Chooses an algorithm and its block sizes from shapes alone.

It lists the schedules that could run a layer and takes the one that `costs` expects to be quickest. It
times nothing and ignores the thread count, so a result is the same on every run and for any `workers`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from fastconv._arrays import ceil_div
from fastconv._engine import costs
from fastconv._engine.blocking import (
    Tiling,
    Transform,
    cut,
    fourier_tilings,
    patch_length,
    phase_kernel,
    tiling,
)
from fastconv._engine.schedule import Job, Schedule

_PATCH_BYTES = 256 << 10  # the direct algorithm's packed input, which shares L2 with a panel of filters
_WAVE_BYTES = 3 << 20  # a wave's spectra, where many tiles must share each pass over the filters
_KEPT_SPECTRA_BYTES = 44 << 20  # a bank with more than this remakes its spectra as it goes
_ROOMY_BYTES = 32 << 20
_MOST_FUSED_PLANES = 8  # as in the kernels
_TASK_CYCLES = 400_000  # short enough to share out evenly, long enough to hide the hand-over
_LONGEST_TASK_CYCLES = 100_000_000  # so that Ctrl-C is noticed


class Limits(NamedTuple):
    """The longest stretch of a pooling region that one unit takes, for each axis."""

    depth: int
    height: int
    width: int


def _limits(job: Job) -> Limits:
    geometry = job.geometry
    if geometry.axes[1].outputs == 1:
        return Limits(8, 1, 2048)
    side = 128 if geometry.channels <= 16 else 64 if geometry.channels <= 64 else 32
    return Limits(4, side, side)


def _balanced(total: int, most: int) -> int:
    return ceil_div(total, ceil_div(total, most))


def _direct(job: Job, lanes: str) -> Schedule:
    geometry, axes = job.geometry, job.geometry.axes
    blocks = job.blocks(lanes)
    columns = _balanced(blocks, job.isa.registers // 8)
    pixel_bytes = geometry.channels * (job.itemsize if lanes == "filters" else job.isa.vector_bytes)
    pixel_cycles = (geometry.taps / 2 + 4) * columns
    batch = 120

    def patch_bytes(extents: list[int]) -> int:
        return pixel_bytes * math.prod(map(patch_length, axes, extents))

    # Halve the depth, then the height, until a unit is a fair task; whole rows make the best stores.
    extents = [min(axis.outputs, most) for axis, most in zip(axes, (8, 256, 2048), strict=True)]
    while (pixels := math.prod(extents)) > 1:
        cycles = pixels * pixel_cycles
        roomy = (size := patch_bytes(extents)) > _PATCH_BYTES or cycles > _TASK_CYCLES or pixels > 4096
        if not (roomy and pixels > 2 * batch) and cycles < _LONGEST_TASK_CYCLES and size < _WAVE_BYTES:
            break
        thin = extents[1] < 2 * axes[1].kernel and extents[2] > (128 if size < _WAVE_BYTES else extents[1])
        axis = 0 if extents[0] > 1 else 2 if thin or extents[1] == 1 else 1
        extents[axis] = ceil_div(extents[axis], 2)
    cuts = tuple(
        cut(a.regions, n, most, even=True) for a, n, most in zip(axes, extents, _limits(job), strict=True)
    )
    extents = [c.extent for c in cuts]
    pixels = math.prod(extents)
    share = min(_PATCH_BYTES // patch_bytes(extents), int(_TASK_CYCLES / 8 / (pixels * pixel_cycles)))
    wave = max(share, min(ceil_div(batch, pixels), _WAVE_BYTES // patch_bytes(extents)), 1)
    width = _balanced(extents[2], batch)
    rows, window = batch // width, axes[1].regions.stride
    strip = width * (rows - rows % window if 1 < window <= rows else _balanced(extents[1], rows))
    return Schedule("direct", lanes, cuts, columns, min(wave, job.units(lanes, cuts)), strip, batch)


def _tiled(job: Job, algorithm: str, down: Tiling, across: Tiling, fused: bool) -> Schedule:
    geometry, vector_bytes = job.geometry, job.isa.vector_bytes
    parts = 2 if algorithm == "fft" else 1
    cuts = (cut(geometry.axes[0].regions, 1, _limits(job).depth), down.cut, across.cut)
    blocks, planes = job.blocks("filters"), job.planes
    columns = 1 if fused else _balanced(blocks, job.isa.registers // 8 // parts)
    values = down.transform.size * (
        across.transform.size // 2 * 2 + 2 if parts == 2 else across.transform.size
    )
    panel_bytes = values * planes * columns * vector_bytes
    middle_bytes = values * columns * vector_bytes
    row_tiles = ceil_div(across.cut.extent, across.step)
    unit_tiles = cuts[0].extent * ceil_div(down.cut.extent, down.step) * row_tiles

    if fused:
        batch = 1 if parts == 2 else 16
    elif panel_bytes > costs.L2_BYTES * 0.7:  # each pass over the filters must serve many tiles
        batch = max(3, min(72, int(costs.L2_BYTES * 0.6 / middle_bytes)))
    else:
        batch = max(3, min(24, int(costs.L2_BYTES * 0.2 / middle_bytes)))
    strip = _balanced(row_tiles, batch)
    unit_bytes = unit_tiles * values * planes * job.itemsize
    spectra_bytes = panel_bytes * ceil_div(blocks, columns)
    if spectra_bytes > costs.L2_BYTES * 0.7 and blocks > columns:
        wave = _WAVE_BYTES // unit_bytes
    else:  # the filters stay in L2, so a wave need only fill a batch and the forward transform's lanes
        lane_fill = ceil_div(4 * job.lanes * strip, planes * unit_tiles) if planes % job.lanes else 1
        wave = max(batch // unit_tiles, min(lane_fill, _WAVE_BYTES // unit_bytes))
    wave = max(1, min(wave, job.units("filters", cuts)))
    keep = spectra_bytes * geometry.groups <= _KEPT_SPECTRA_BYTES
    if not job.reused:
        keep = keep and blocks > columns and job.units("filters", cuts) > 2 * wave
    return Schedule(
        algorithm,
        "filters",
        cuts,
        columns,
        wave,
        strip,
        min(batch, wave * unit_tiles),
        (down, across),
        fused,
        keep,
    )


def _winograd_tilings(job: Job, axis: int, extent: int) -> list[Tiling]:
    along = job.geometry.axes[axis]
    kernel = phase_kernel(along)
    sizes = [1] if kernel == 1 else [size for size in (4, 6) if kernel < size]
    return [tiling(along, Transform(size), extent, _limits(job)[axis]) for size in sizes]


def schedules(job: Job, algorithm: str) -> Iterator[Schedule]:
    """Every schedule worth weighing for one algorithm; none if it cannot run the job."""
    geometry = job.geometry
    if algorithm == "direct":
        yield _direct(job, "filters")
        if geometry.filters < 4 * job.lanes and geometry.filters % job.lanes and not job.scaled:
            yield from (_direct(job, lanes) for lanes in ("groups", "images") if getattr(geometry, lanes) > 1)
        return
    if any(axis.stride > 1 and axis.dilation > 1 for axis in geometry.axes[1:]):
        return
    if algorithm == "winograd":
        for down in _winograd_tilings(job, 1, 1):
            for across in _winograd_tilings(job, 2, 96):
                if job.peaked and down.transform.size == across.transform.size == 6:
                    continue
                yield _tiled(job, algorithm, down, across, fused=False)
                if job.planes <= _MOST_FUSED_PLANES:
                    yield _tiled(job, algorithm, down, across, fused=True)
        return
    limits, registers = _limits(job), job.isa.registers
    for down in fourier_tilings(geometry.axes[1], registers, 1, limits.height):
        for across in fourier_tilings(geometry.axes[2], registers, 96, limits.width):
            if job.planes <= _MOST_FUSED_PLANES:
                yield _tiled(job, algorithm, down, across, fused=True)
            if job.planes >= 4:
                yield _tiled(job, algorithm, down, across, fused=False)


def choose(job: Job, algorithm: str) -> tuple[Schedule, float] | None:
    """The quickest schedule and its estimated cycles, or None if the algorithm cannot run the job."""
    best: tuple[Schedule, float] | None = None
    for name in ("direct", "winograd", "fft") if algorithm == "auto" else (algorithm,):
        if best and (best[1] < costs.least_for(job, name) or job.geometry.taps == job.planes):
            continue
        for schedule in schedules(job, name):
            cycles = costs.total(costs.counts(job, schedule))
            # A large tile of every plane, for a vector of filters, can dwarf the data. Prefer any other way.
            cycles *= max(1.0, math.prod(schedule.tile) * job.planes * job.isa.vector_bytes / _ROOMY_BYTES)
            if not best or cycles < best[1]:
                best = schedule, cycles
    return best
