"""The ways to divide a job among the fused layer's tasks, with block sizes that follow from the caches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from fastconv._conv.job import Job
from fastconv._conv.layer.cuts import Cut, Tiling, cut, fourier_tilings, patch_length, tiling
from fastconv._conv.weights import Weights
from fastconv._core.fft_sizes import Transform
from fastconv._core.machine import LINE_BYTES, Machine
from fastconv._core.window import Window, ceil_div, even_part

MOST_FUSED_PLANES = 8  # as in the kernels
_KEPT_SPECTRA_BYTES = 44 << 20  # a bank with more than this remakes its spectra as it goes
_TASK_CYCLES = 400_000  # short enough to share out evenly, long enough to hide the hand-over
_DIRECT_BATCH = 120  # pixels: whole register tiles of every height, whose sums stay in L1
_SHALLOW_BATCH = 96  # the same, where a sum has few steps and its pointers take room too
_LARGEST_DIRECT_UNIT = (8, 256, 2048)  # outputs; whole rows make the best stores
_MOST_UNIT_PIXELS = 4096  # a pooled unit's totals stay in L2
_MOST_MIXED_FILTERS = 100  # more fill the lanes well enough themselves
_DEPTH_TILES = (4, 6)
_STRIP_WIDTH = 96  # outputs: enough tiles to share the cost of gathering their rows


class Schedule(NamedTuple):
    algorithm: str
    lanes: str  # "filters", "groups", "images" or "channels"
    cuts: tuple[Cut, ...]
    sets: int
    blocks: int  # in each set
    images: int  # or vectors of them
    units: int  # in each set
    columns: int
    wave: int
    strip: int
    batch: int
    tilings: tuple[Tiling, ...] = ()
    fused_product: bool = False
    keep_spectra: bool = False
    in_place: bool = False
    joined_taps: bool = False
    deep: Tiling | None = None  # if the depth is transformed too

    @property
    def tile(self) -> tuple[int, ...]:
        return tuple([tiling.transform.size for tiling in self.tilings])


def planes(job: Job, deep: Tiling | None = None) -> int:
    """The channels that a tiled algorithm sees: one for each depth tap and phase of the stride."""
    depth, down, across = job.windows
    return job.channels * (1 if deep else depth.kernel) * down.phases * across.phases


def _patch_bytes(machine: Machine) -> int:
    """The direct algorithm's packed input shares L2 with a panel of filters."""
    return machine.l2_bytes // 4


def _wave_bytes(machine: Machine) -> int:
    """Where many tiles must share each pass over the filters, a wave's spectra take a share of L3."""
    return max(3 * machine.l3_bytes // 32, 2 * machine.l2_bytes)


def _longest_pieces(job: Job) -> tuple[int, int, int]:
    """The longest stretch of a pooling region that one unit takes, for each axis."""
    if job.outputs[1] == 1:
        return 8, 1, 2048
    side = 128 if job.channels <= 16 else 64 if job.channels <= 64 else 32
    return 4, side, side


def _direct_extents(job: Job, pixel_cycles: float, packed_bytes: Callable[[list[int]], int]) -> list[int]:
    """Halve the depth, then the height, until a unit is a fair task."""
    machine, extents = job.machine, list(map(min, job.outputs, _LARGEST_DIRECT_UNIT))
    while (pixels := math.prod(extents)) > 1:
        cycles, size = pixels * pixel_cycles, packed_bytes(extents)
        roomy = size > _patch_bytes(machine) or cycles > _TASK_CYCLES or pixels > _MOST_UNIT_PIXELS
        fits = size < _wave_bytes(machine)
        if fits and cycles < machine.longest_task_cycles and not (roomy and pixels > 2 * _DIRECT_BATCH):
            break
        mostly_halo = extents[1] < 2 * job.windows[1].kernel and extents[2] > (128 if fits else extents[1])
        axis = 0 if extents[0] > 1 else 2 if mostly_halo or extents[1] == 1 else 1
        extents[axis] = ceil_div(extents[axis], 2)
    return extents


def _pixel_strip(job: Job, cuts: tuple[Cut, ...], batch: int) -> int:
    width = even_part(cuts[2].extent, batch)
    rows, window = batch // width, job.regions[1].stride
    return width * (rows - rows % window if 1 < window <= rows else even_part(cuts[1].extent, rows))


def direct(job: Job, lanes: str) -> Schedule:
    machine, batch = job.machine, _DIRECT_BATCH
    blocks = ceil_div(job.filters, job.lanes) if lanes == "filters" else job.filters
    sets = ceil_div(job.groups, job.lanes) if lanes == "groups" else job.groups
    images = (ceil_div(job.images, job.lanes) if lanes == "images" else job.images) or 1
    columns = even_part(blocks, machine.tile_columns)
    pixel_bytes = job.channels * (job.itemsize if lanes == "filters" else machine.vector_bytes)
    pixel_cycles = (job.taps / 2 + 4) * columns

    extents = _direct_extents(
        job, pixel_cycles, lambda tried: pixel_bytes * math.prod(map(patch_length, job.windows, tried))
    )
    deep, down, across = cuts = tuple(map(cut, job.regions, extents, _longest_pieces(job), (True,) * 3))
    extents = [deep.extent, down.extent, across.extent]
    pixels, units = math.prod(extents), images * deep.units * down.units * across.units
    patch_bytes = pixel_bytes * math.prod(map(patch_length, job.windows, extents))
    share = min(_patch_bytes(machine) // patch_bytes, int(_TASK_CYCLES / 8 / (pixels * pixel_cycles)))
    wave = max(share, min(ceil_div(batch, pixels), _wave_bytes(machine) // patch_bytes), 1)
    strip = _pixel_strip(job, cuts, batch)
    return Schedule(
        "direct", lanes, cuts, sets, blocks, images, units, columns, min(wave, units), strip, batch
    )


def copied_pixels(job: Job, extents: Iterable[int]) -> int:
    """The input under a unit, without padding."""
    return math.prod(map(min, job.sizes, map(Window.reach, job.windows, extents)))


def _grow_over_halo(job: Job, extents: list[int], pixel_bytes: int, pixel_cycles: float) -> None:
    """Under a wide dilation a small unit copies nearly as much as a large one, and soon more than it sums."""
    for axis in 2, 1, 0:
        while extents[axis] < job.outputs[axis] and not job.options.pool:
            larger = [*extents[:axis], min(2 * extents[axis], job.outputs[axis]), *extents[axis + 1 :]]
            copied, cycles = pixel_bytes * copied_pixels(job, extents), math.prod(extents) * pixel_cycles
            room = min(1.6 * copied, _wave_bytes(job.machine))
            if copied < cycles or pixel_bytes * copied_pixels(job, larger) > room:
                break
            extents[axis] = larger[axis]


def in_place(job: Job, lanes: str, joined_taps: bool = False) -> Schedule:
    machine, one_set = job.machine, lanes == "groups"
    blocks = ceil_div(job.filters * (job.groups if one_set else 1), job.lanes)
    sets, images = 1 if one_set else job.groups, job.images or 1
    columns = (
        1
        if lanes in ("channels", "mixed") or (one_set and job.channels * job.filters > 1)
        else even_part(blocks, machine.tile_columns)
    )
    batch = _DIRECT_BATCH if lanes in ("filters", "mixed") else _SHALLOW_BATCH
    pixel_cycles = (
        (job.taps / 2 + 4) * columns * (min(job.filters / job.lanes, 1) if lanes == "channels" else 1)
    )
    if job.options.channels_last and not joined_taps:
        # Every set and panel reads the same lines of input and of output, while they are still in L2.
        spacing = math.prod([min(window.stride, window.kernel) for window in job.windows])
        pixel_bytes = job.groups * (job.channels * spacing + job.filters) * job.itemsize
        most = min(_patch_bytes(machine) / pixel_bytes, _TASK_CYCLES / pixel_cycles, _MOST_UNIT_PIXELS)
        most = max(most, min(batch, machine.longest_task_cycles / pixel_cycles), 1)
        extents = list(job.outputs)
        for axis in range(3):
            extents[axis] = max(1, min(extents[axis], int(most / math.prod(extents[axis + 1 :]))))
    else:
        pixel_bytes = max(job.channels * job.itemsize, 1 if joined_taps else LINE_BYTES)
        extents = _direct_extents(job, pixel_cycles, lambda tried: pixel_bytes * copied_pixels(job, tried))
        _grow_over_halo(job, extents, pixel_bytes, pixel_cycles)
        most = math.prod(extents) * min(
            _patch_bytes(machine) // (pixel_bytes * copied_pixels(job, extents)), 8
        )
    deep, down, across = cuts = tuple(map(cut, job.regions, extents, _longest_pieces(job), (True,) * 3))
    units = images * deep.units * down.units * across.units
    wave = max(1, min(int(most) // (deep.extent * down.extent * across.extent), units))
    strip = _pixel_strip(job, cuts, batch)
    return Schedule(
        "direct",
        lanes,
        cuts,
        sets,
        blocks,
        images,
        units,
        columns,
        wave,
        strip,
        batch,
        in_place=True,
        joined_taps=joined_taps,
    )


def in_place_lanes(job: Job) -> Iterator[str]:
    if job.options.boundary != "constant":
        return
    if job.groups > 1 and job.options.channels_last and not job.is_scaled:
        # The channels that a vector of consecutive filters reads must fit in one vector.
        reached = (job.lanes + job.filters - math.gcd(job.lanes, job.filters) - 1) // job.filters + 1
        if min(reached, job.groups) * job.channels <= job.lanes and job.filters % job.lanes:
            yield "groups"
    if job.groups > 1 == job.channels == job.filters:
        return
    if job.options.channels_last or job.windows[2].before > 1:
        yield "filters"
    if (
        job.filters < _MOST_MIXED_FILTERS
        and job.channels > 1
        and (job.filters % job.lanes or job.filters == job.lanes)
    ):
        yield "mixed"
    if job.filters < job.lanes and job.channels > 3:
        yield "channels"


def can_join_taps(job: Job) -> bool:
    """With few channels, finding a tap's pixels takes as long as multiplying them."""
    across = job.windows[2]
    narrow = across.dilation == 1 and across.stride <= across.kernel > 1 and across.before < across.kernel
    return narrow and job.options.channels_last and job.groups == 1 and job.channels < 2 * job.lanes


def direct_lanes(job: Job) -> Iterator[str]:
    yield "filters"
    if job.filters < 4 * job.lanes and job.filters % job.lanes and not job.is_scaled:
        # With channels last, each filter of a group would be stored a value at a time.
        if job.groups > 1 and not (job.options.channels_last and job.filters > 2):
            yield "groups"
        if job.images > 1:
            yield "images"


class Tile(NamedTuple):
    down: Tiling
    across: Tiling
    fused_product: bool
    deep: Tiling | None = None

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple([own.transform.size for own in (self.deep, self.down, self.across) if own])

    def values(self, parts: int) -> int:
        """The vectors in one spectrum: with two parts, half the columns are implied."""
        *others, width = self.sizes
        return math.prod(others) * (width // 2 * 2 + 2 if parts == 2 else width)


def tiled(job: Job, algorithm: str, tile: Tile) -> Schedule:
    (down, across, fused, depth), machine = tile, job.machine
    parts, l2_bytes, wave_bytes = 2 if algorithm == "fft" else 1, machine.l2_bytes, _wave_bytes(machine)
    wave_bytes //= 3 if fused else 1  # few planes make many tiles, and the guard needs room for its passes
    deep = depth.cut if depth else cut(job.regions[0], 1, _longest_pieces(job)[0])
    blocks, images, count = ceil_div(job.filters, job.lanes), job.images or 1, planes(job, depth)
    units = images * deep.units * down.cut.units * across.cut.units
    columns = 1 if fused else even_part(blocks, machine.tile_columns // parts)
    values = tile.values(parts)
    middle_bytes = values * columns * machine.vector_bytes
    panel_bytes = middle_bytes * count
    middle_bytes //= 2 if depth else 1
    row_tiles = ceil_div(across.cut.extent, across.step)
    unit_tiles = (
        ceil_div(deep.extent, depth.step if depth else 1) * ceil_div(down.cut.extent, down.step) * row_tiles
    )

    near_bytes = max(l2_bytes * 0.7, machine.l3_bytes / 48)  # past a small L2, L3 still beats a longer wave
    if fused:
        batch = 1 if parts == 2 else 16
    elif panel_bytes > near_bytes:  # each pass over the filters must serve many tiles
        batch = max(3, min(72, int(l2_bytes * 0.6 / middle_bytes)))
    else:
        batch = max(3, min(24, int(l2_bytes * 0.2 / middle_bytes)))
    strip = even_part(row_tiles, batch)
    unit_bytes = unit_tiles * values * count * job.itemsize
    spectra_bytes = panel_bytes * ceil_div(blocks, columns)
    if spectra_bytes > near_bytes and blocks > columns:
        wave = wave_bytes // unit_bytes
    else:  # the filters stay near, so a wave need only fill a batch and the forward transform's lanes
        lane_fill = ceil_div(4 * job.lanes * strip, count * unit_tiles) if count % job.lanes else 1
        wave = max(batch // unit_tiles, min(lane_fill, wave_bytes // unit_bytes))
    wave = max(1, min(wave, units))
    keep = spectra_bytes * job.groups <= _KEPT_SPECTRA_BYTES and (
        job.reused or (blocks > columns and units > 2 * wave)
    )
    cuts, batch = (deep, down.cut, across.cut), min(batch, wave * unit_tiles)
    return Schedule(
        algorithm,
        "filters",
        cuts,
        job.groups,
        blocks,
        images,
        units,
        columns,
        wave,
        strip,
        batch,
        (down, across),
        fused,
        keep,
        deep=depth,
    )


def tiles(job: Job, algorithm: str) -> list[Tile]:
    """Every tile worth weighing; none if the algorithm cannot run the job."""
    if any(window.stride > 1 and window.dilation > 1 for window in job.windows[1:]):
        return []
    longest, count, along = _longest_pieces(job), planes(job), []
    for axis, extent in (1, 1), (2, _STRIP_WIDTH):
        span, regions = job.windows[axis].phase_span, job.regions[axis]
        if algorithm == "fft":
            along.append(
                fourier_tilings(
                    span, job.outputs[axis], regions, job.machine.registers, extent, longest[axis]
                )
            )
        else:
            sizes = [1] if span == 1 else [size for size in (4, 6) if span < size]
            along.append([tiling(span, regions, Transform(size), extent, longest[axis]) for size in sizes])
    products = [True] * (count <= MOST_FUSED_PLANES) + [False] * (algorithm == "winograd" or count >= 4)
    found = [Tile(down, across, fused) for down in along[0] for across in along[1] for fused in products]
    if algorithm == "fft":
        return found
    depth = job.windows[0]
    for size in _DEPTH_TILES if depth.stride == depth.dilation == 1 else ():
        if 1 < depth.kernel < size:
            deep = tiling(depth.kernel, job.regions[0], Transform(size), 1, longest[0])
            found += [Tile(down, across, False, deep) for down in along[0] for across in along[1]]
    if job.weights == Weights.REPEATED and job.options.algorithm == algorithm:  # the caller insists
        return [tile for tile in found if Weights.PEAKED.allow(algorithm, tile.sizes)] or found[:1]
    return [tile for tile in found if job.weights.allow(algorithm, tile.sizes)]
