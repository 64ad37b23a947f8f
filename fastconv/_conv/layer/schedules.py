"""What a schedule is, and those of the tiled algorithms, with block sizes that follow from the caches."""

from __future__ import annotations

import math
from typing import NamedTuple

from fastconv._conv.job import Job
from fastconv._conv.layer.cuts import Cut, Tiling, cut, fourier_tilings, tiling
from fastconv._conv.weights import Weights
from fastconv._core.fft_sizes import Transform
from fastconv._core.machine import Machine
from fastconv._core.window import ceil_div, even_part

MOST_FUSED_PLANES, _FEW_TILES = 8, 4  # as in the kernels
_MOST_STREAMED_PLANES = 4096  # a longer sum could drift past the accuracy contract
# A network's layer must stream its filters if their spectra pass this, and are large beside its maps and the
# network's weights.
_NETWORK_SPECTRA_BYTES = 4 << 20
_KEPT_SPECTRA_BYTES = 44 << 20  # a bank with more than this remakes its spectra as it goes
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
    stream_filters: bool = False
    mixed_tail: bool = False
    sweep_tile: str = "rows"
    most_unpacked: int = 0
    prefetch: bool = False
    upright: bool = False  # the schedule is for `Upright.view(job)`

    @property
    def tile(self) -> tuple[int, ...]:
        return _sizes(self.deep, *self.tilings)


def _sizes(*tilings: Tiling | None) -> tuple[int, ...]:
    return tuple([own.transform.size for own in tilings if own])


def planes(job: Job, deep: Tiling | None = None) -> int:
    """The channels that a tiled algorithm sees: one for each depth tap and phase of the stride."""
    depth, down, across = job.windows
    return job.channels * (1 if deep else depth.kernel) * down.phases * across.phases


def most_wave_bytes(machine: Machine) -> int:
    """Where many tiles must share each pass over the filters, a wave's spectra take a share of L3."""
    return max(3 * machine.l3_bytes // 32, 2 * machine.l2_bytes)


def longest_pieces(job: Job) -> tuple[int, int, int]:
    """The longest stretch of a pooling region that one unit takes, for each axis."""
    if job.outputs[1] == 1:
        return 8, 1, 2048
    side = 128 if job.channels <= 16 else 64 if job.channels <= 64 else 32
    return 4, side, side


class Tile(NamedTuple):
    down: Tiling
    across: Tiling
    fused_product: bool
    deep: Tiling | None = None
    stream_filters: bool = False

    @property
    def sizes(self) -> tuple[int, ...]:
        return _sizes(self.deep, self.down, self.across)

    def values(self, parts: int) -> int:
        """The vectors in one spectrum: with two parts, half the columns are implied."""
        *others, width = self.sizes
        return math.prod(others) * (width // 2 * 2 + 2 if parts == 2 else width)


def has_few_tiles(job: Job, sizes: tuple[int, ...], tiles: int) -> bool:
    """Whether streamed filters go straight from the registers that transform them into the products."""
    return sizes == (6, 6) and tiles <= _FEW_TILES and job.machine.registers >= 32


def takes_pairs(job: Job, down: Tiling) -> bool:
    """Whether the FFT's fused product has the registers to serve two tiles with each load, and gains so."""
    return 4 * down.transform.radices[0] + 8 <= job.machine.registers and planes(job) > 1


def tiled(job: Job, algorithm: str, tile: Tile) -> Schedule:
    (down, across, fused, depth, streamed), machine = tile, job.machine
    parts, l2_bytes, wave_bytes = 2 if algorithm == "fft" else 1, machine.l2_bytes, most_wave_bytes(machine)
    wave_bytes //= 3 if fused else 1  # few planes make many tiles, and the guard needs room for its passes
    wave_bytes += wave_bytes // 2 if streamed else 0  # each wave transforms the filters again
    deep = depth.cut if depth else cut(job.regions[0], 1, longest_pieces(job)[0])
    blocks, images, count = ceil_div(job.filters, job.lanes), job.images or 1, planes(job, depth)
    units = images * deep.units * down.cut.units * across.cut.units
    row_tiles = ceil_div(across.cut.extent, across.step)
    unit_tiles = (
        ceil_div(deep.extent, depth.step if depth else 1) * ceil_div(down.cut.extent, down.step) * row_tiles
    )
    few = streamed and has_few_tiles(job, tile.sizes, units * unit_tiles)
    columns = 1 if fused or few else even_part(blocks, machine.tile_columns // parts)
    values = tile.values(parts)
    middle_bytes = values * columns * machine.vector_bytes
    panel_bytes = middle_bytes * count
    middle_bytes //= 2 if depth else 1

    near_bytes = max(l2_bytes * 0.7, machine.l3_bytes / 48)  # past a small L2, L3 still beats a longer wave
    spectra_bytes = panel_bytes * ceil_div(blocks, columns)
    # Winograd does little else than multiply, so its batches are long unless the filters take little of L2.
    crowded = panel_bytes > near_bytes or (parts == 1 and spectra_bytes > l2_bytes / 2)
    # Every batch then fetches its filters from L3, and a longer wave would only push its input out too.
    from_l3 = job.reused and not (fused or streamed) and crowded and spectra_bytes < machine.l3_bytes / 2
    if fused:
        batch = 16 if parts == 1 else 2 if takes_pairs(job, down) else 1
    elif streamed or crowded:  # each pass over the filters must serve many tiles
        batch = max(3 * parts, min(72, int(l2_bytes * 0.6 * parts / middle_bytes)))
    else:
        batch = max(3, min(24, int(l2_bytes * 0.2 / middle_bytes)))
    strip = even_part(row_tiles, batch)
    unit_bytes = unit_tiles * values * count * job.itemsize
    if from_l3:
        wave = min(batch // unit_tiles, wave_bytes // unit_bytes)
    elif streamed or (spectra_bytes > near_bytes and blocks > columns):
        wave = wave_bytes // unit_bytes
    else:  # the filters stay near, so a wave need only fill a batch and the forward transform's lanes
        lane_fill = ceil_div(4 * job.lanes * strip, count * unit_tiles) if count % job.lanes else 1
        wave = max(batch // unit_tiles, min(lane_fill, wave_bytes // unit_bytes))
    wave = max(1, min(wave, units))
    keep = (streamed or spectra_bytes * job.groups <= _KEPT_SPECTRA_BYTES) and (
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
        stream_filters=streamed,
    )


def _forms(job: Job, tile: Tile) -> list[Tile]:
    """A Winograd tile with its filters' spectra stored, with its filters streamed, or both."""
    windows = [(window.kernel, window.stride, window.dilation) for window in job.windows]
    can_stream = (
        windows[1] == windows[2] == (3, 1, 1)
        and job.windows[0].kernel == (3 if tile.deep else 1)
        and MOST_FUSED_PLANES < job.channels <= _MOST_STREAMED_PLANES
    )
    spectra_bytes = tile.values(1) * job.channels * job.options.filters * job.itemsize
    if not can_stream or spectra_bytes < 2 * job.machine.l2_bytes:
        return [tile]
    maps_bytes = (job.input_values + job.output_values) * job.itemsize
    room = max(_NETWORK_SPECTRA_BYTES, 2 * maps_bytes, job.options.network_bytes // 10)
    too_large = job.options.network_bytes > 0 and spectra_bytes > room
    return [tile] * (not too_large) + [tile._replace(stream_filters=True)]


def tiles(job: Job, algorithm: str) -> list[Tile]:
    """Every tile worth weighing; none if the algorithm cannot run the job."""
    if any(window.stride > 1 and window.dilation > 1 for window in job.windows[1:]):
        return []
    longest, count, along = longest_pieces(job), planes(job), []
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
    found = [form for tile in found for form in _forms(job, tile)]
    if job.weights == Weights.REPEATED and job.options.algorithm == algorithm:  # the caller insists
        return [tile for tile in found if Weights.PEAKED.allow(algorithm, tile.sizes)] or found[:1]
    return [tile for tile in found if job.weights.allow(algorithm, tile.sizes)]
