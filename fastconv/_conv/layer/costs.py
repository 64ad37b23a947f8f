"""Counts what a schedule would do on one core, in the things that fastconv/_core/prices.py prices."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from fastconv._conv.job import Job
from fastconv._conv.layer.schedules import Schedule, Tile, has_few_tiles, planes
from fastconv._core.machine import LINE_BYTES
from fastconv._core.window import ceil_div

Counts = dict[str, float]

FILTER_WORK = "filter_transform", "winograd_filter", "streamed_few", "filters_written"
LONGEST_CHUNK = 128  # terms that a sum takes in registers, before its rounding errors could pass the contract


def share(value: float) -> float:
    return 0.0 if value < 0 else value if value < 1 else 1.0


def memory_counts(job: Job, family: str) -> Counts:
    """Each family of kernels hides a different share of the wait for what is past L3."""
    cached = job.machine.l2_bytes // 2
    read = max(0, job.read_values * job.itemsize - cached) / LINE_BYTES
    written = max(0, job.output_values * job.itemsize - cached) / LINE_BYTES
    far = share((read + written) * LINE_BYTES / job.machine.l3_bytes * 2 - 0.5)
    return {
        "read_line": read,
        "write_line": written,
        f"{family}_far_read": read * far,
        f"{family}_far_write": written * far,
    }


def _lines_past_l2(job: Job, size: int) -> float:
    """Of filters that a call must transform. The larger they are, the likelier their pages are new too."""
    return max(0, size - job.machine.l2_bytes) / LINE_BYTES * (1 + share(size / job.machine.l3_bytes))


def survey_counts(job: Job) -> Counts:
    """A transform must know its filters' class, which a bank finds only once."""
    return {} if job.reused else {"survey": job.options.filters * (job.taps / job.lanes + 20) + 4000}


def stores_from_registers(job: Job, schedule: Schedule) -> bool:
    if schedule.tilings or job.options.pool or not job.options.channels_last:
        return False
    if schedule.in_place:
        return schedule.lanes != "channels" or job.options.filters == 1
    return schedule.lanes == "filters" and job.taps <= LONGEST_CHUNK


def output_counts(job: Job, schedule: Schedule) -> Counts:
    options, lanes, (deep, down, across) = job.options, schedule.lanes, schedule.cuts
    blocks = schedule.sets * schedule.blocks
    maps = blocks * options.maps // options.filters
    sums = maps * schedule.images * deep.covered * down.covered * across.covered
    outputs = maps * schedule.images * math.prod([cut.regions.number * cut.pieces for cut in schedule.cuts])
    adjacent = lanes != "images" and (lanes != "groups" or job.filters == 1)
    in_order = options.channels_last and adjacent
    from_registers = in_order and stores_from_registers(job, schedule)
    if from_registers and lanes == "channels":  # a vector holds the results of many pixels
        outputs //= job.lanes
    strip_width = schedule.strip * (schedule.tilings[1].step if schedule.tilings else 1)
    rows_at_once = 2 if schedule.algorithm == "winograd" else 1
    return {
        "activate": sums * job.activation.costly,
        "pool_row": sums / across.regions.stride / rows_at_once if options.pool else 0,
        "store_from_registers" if from_registers else "store" if in_order else "store_transposed": outputs,
        "store_scattered": outputs
        * job.lanes
        * (options.channels_last and not adjacent and options.maps > 1),
        "store_line": 0 if in_order else outputs / min(across.span, strip_width),
        "store_apart": outputs * (in_order and not from_registers and blocks > schedule.columns),
        "store_ragged": outputs * (from_registers and job.groups > 1 and job.filters % job.lanes > 0),
        "unit": maps * schedule.units,
        "filter_pack": 0 if job.reused else blocks * job.taps,
    }


class _Tiled:
    """The sizes of a tiled schedule, and the counts that follow from them."""

    def __init__(self, job: Job, schedule: Schedule) -> None:
        self.job, self.schedule, self.fourier = job, schedule, schedule.algorithm == "fft"
        self.down, self.across = schedule.tilings
        self.depth, self.height, self.width = (1, *schedule.tile)[-3:]
        self.planes, self.blocks = planes(job, schedule.deep), schedule.blocks
        self.slices = schedule.deep.step if schedule.deep else 1
        self.panels = ceil_div(self.blocks, schedule.columns)
        self.tiles = (
            job.groups
            * schedule.images
            * schedule.cuts[0].tiles(self.slices)
            * self.down.tiles
            * self.across.tiles
        )
        self.strips = self.tiles / schedule.strip
        self.waves = job.groups * ceil_div(schedule.units, schedule.wave)
        full_batch = schedule.batch // schedule.strip * schedule.strip
        self.batches = self.waves * math.ceil(self.tiles / self.waves / full_batch)
        # Tiles that the forward transform makes, a vector of planes at a time.
        self.forward = (
            self.waves * math.ceil(self.strips / self.waves * self.planes / job.lanes) * schedule.strip
        )
        self.columns = self.width // 2 + 1 if self.fourier else self.width
        self.values = self.depth * self.height * self.columns * (2 if self.fourier else 1)  # in one spectrum
        self.spectra = self.values * self.planes * self.blocks  # of one group's filters
        self.results = self.tiles * self.blocks * self.values

    def reading(self, input_lines: float) -> Counts:
        job, channels, stride, last = (
            self.job,
            self.job.channels,
            self.job.windows[2].stride,
            self.job.options.channels_last,
        )
        # The share of vectors of planes that are copied on the way: those that straddle strips or phases.
        staged = (
            1.0 if stride > 1 and not last else share((job.lanes - math.gcd(channels, job.lanes)) / channels)
        )
        pixels = last and channels > 2
        height = self.depth * self.height
        rows, passes = self.forward * height, self.planes / channels * height / (self.down.step * self.slices)
        return {
            "setup": 1.0,
            "gather": rows * self.width,
            "gather_line": self.strips * self.planes * height * staged / (channels if pixels else 1),
            "gather_staged": rows * self.across.step * staged * (4 if last else stride) * (not pixels),
            "gather_pixels": rows * self.across.step * staged * max(job.lanes / channels, 2) * pixels,
            "gather_apart": rows
            * self.width
            * last
            * share(channels / job.lanes / 4)
            * (1 + (channels % job.lanes > 0))
            * stride,
            "gather_again": input_lines * (passes - 1),
        }

    def transforms(self) -> Counts:
        job, schedule, down = self.job, self.schedule, self.down
        remade = job.groups if schedule.keep_spectra or self.panels == 1 else self.waves
        if schedule.stream_filters or (schedule.keep_spectra and job.reused):
            remade = 0
        if not self.fourier:
            inverse = "winograd_fused_inverse" if schedule.fused_product else "winograd_inverse"
            return {
                inverse: self.results * (self.depth > 1)
                + self.blocks * self.tiles * self.slices * (self.height + down.step) * self.width,
                "winograd_forward": self.forward * self.values * (1.5 if self.depth > 1 else 1),
                "winograd_filter": remade * self.spectra,
                "strip": self.blocks * self.strips * self.slices,
            }

        def cycles(rows: int) -> float:
            return self.columns * down.transform.cycles + (rows + 1) // 2 * self.across.transform.cycles

        return {
            "fourier_inverse": self.blocks * self.tiles * cycles(min(down.step, down.cut.extent)),
            "fourier_long": self.results * (self.height + self.width) / 64,
            "fourier_forward": self.forward * cycles(self.height),
            "filter_transform": remade * self.planes * self.blocks * cycles(self.height - down.step + 1),
            "strip": self.blocks * self.strips * ceil_div(down.step, 2),
        }

    def needed_share(self) -> float:
        """The last 6x6 Winograd tile along an axis goes without a point for each output that it lacks."""
        squares = [own.transform.size == 6 and own.step == 4 for own in self.schedule.tilings]
        if self.fourier or not all(squares) or self.planes % self.job.lanes:
            return 1.0
        axes = [own for own in (self.schedule.deep, self.down, self.across) if own and own.step == 4]
        return math.prod([1 - (-own.cut.last_extent % 4) / (6 * own.tiles) for own in axes])

    def products(self) -> Counts:
        rows = 2 * self.tiles if self.fourier else self.tiles
        if self.schedule.fused_product:
            fourier = "fused_multiply_paired" if self.schedule.batch > 1 else "fused_multiply"
            return {fourier if self.fourier else "winograd_fused": rows * self.spectra}
        if self.schedule.stream_filters and has_few_tiles(self.job, self.schedule.tile, self.schedule.batch):
            return {"streamed_few": self.batches * self.spectra}
        # A batch of few rows waits for its filters, whatever it leaves out.
        needed = max(
            rows * self.needed_share(), min(rows + self.batches / 2 * (not self.fourier), 12 * self.batches)
        )
        return {
            "streamed_filter": self.batches
            * self.spectra
            * self.schedule.stream_filters
            * (1.5 if self.depth > 1 else 1),
            "streamed_sum": self.results * (self.planes // 64) * self.schedule.stream_filters,
            "matrix_multiply": needed * self.spectra,
            "matrix_narrow": rows * self.spectra * (self.schedule.columns == 1),
            "matrix_result": self.results,
            "matrix_call": self.batches * self.depth * self.height * self.columns * self.panels,
        }

    def cache_misses(self) -> Counts:
        job, machine, schedule, waves = self.job, self.job.machine, self.schedule, self.waves
        l2_bytes, spectra_bytes = machine.l2_bytes, self.spectra * machine.vector_bytes
        panel_bytes = spectra_bytes / self.blocks * schedule.columns
        middle_bytes = (
            self.values * schedule.columns * schedule.batch * machine.vector_bytes * self.slices / self.depth
        )
        if self.fourier and not schedule.fused_product:  # its products hide half of the waiting
            middle_bytes /= 2
        lines = waves * spectra_bytes / LINE_BYTES
        counted = {"middle_overflow": self.results * share(middle_bytes / l2_bytes - 0.4)}
        if schedule.stream_filters:
            return counted
        inputs = self.forward * self.values
        wave_bytes = inputs * machine.vector_bytes / waves + spectra_bytes
        counted["wave_overflow"] = inputs * share(2 * wave_bytes / machine.l3_bytes)
        far = share(job.groups * spectra_bytes / machine.l3_bytes)
        if job.options.network_bytes:  # the first wave finds none of them in a cache
            far += (1 - far) * job.groups / waves
        counted["filters_from_memory"] = lines * schedule.keep_spectra * far
        remade = not (job.reused and schedule.keep_spectra)
        counted["filters_written"] = remade * _lines_past_l2(job, spectra_bytes)
        # With a tile or two in a wave, no arithmetic hides the wait for the filters.
        counted["filters_unshared"] = lines * far * share(2 * waves / self.tiles)
        if schedule.fused_product:
            counted["fused_overflow"] = (
                (self.batches if self.fourier else self.tiles)
                * self.spectra
                * share((panel_bytes + middle_bytes) / l2_bytes - 0.7)
            )
        else:
            counted["matrix_overflow"] = self.batches * self.spectra * share(panel_bytes / l2_bytes / 4)
        return counted


def tiled_counts(job: Job, schedule: Schedule) -> Counts:
    common = memory_counts(job, "tiled") | output_counts(job, schedule)
    tiled = _Tiled(job, schedule)
    return (
        common
        | survey_counts(job)
        | tiled.reading(common["read_line"])
        | tiled.transforms()
        | tiled.products()
        | tiled.cache_misses()
    )


def dilated_counts(job: Job, subgrid: Mapping[str, float], filter_bytes: int) -> Counts:
    """One call for each subgrid. With channels first, their values move one at a time."""
    calls, last = math.prod([window.dilation for window in job.windows]), job.options.channels_last
    counted = {name: calls * count for name, count in subgrid.items()}
    counted["setup"] = counted.get("setup", 0) + 2 * calls
    counted["dilated_value"] = 0 if last else job.input_values + job.output_values
    counted["filter_pack"] = 0 if job.reused else filter_bytes / job.machine.vector_bytes
    counted["filters_written"] = 0 if job.reused else 2 * _lines_past_l2(job, filter_bytes)
    for name, lines in memory_counts(job, "dilated").items():
        counted[name] = counted.get(name, 0) + lines * (1 if last else job.windows[2].dilation)
    counted["dilated_line"] = counted["read_line"] * last  # nothing prefetches them
    return counted


def least_cycles(job: Job, algorithm: str) -> float:
    """Fewer than any schedule of a tiled algorithm takes; saves searching where it cannot win."""
    outputs = math.prod([regions.number * min(regions.size, regions.stride) for regions in job.regions])
    each = 9 + 1.1 * planes(job) if algorithm == "fft" else 4 + 0.6 * planes(job)
    vectors = job.images * job.groups * ceil_div(job.filters, job.lanes) * outputs
    unavoidable = {
        "setup": 1,
        "activate": vectors * job.activation.costly,
        "store": job.output_values / job.lanes,
    }
    return vectors * each + job.machine.price(memory_counts(job, "tiled") | unavoidable)


def rough_cycles(job: Job, algorithm: str) -> Callable[[Tile], float]:
    """The leading terms of `counts`, at a twentieth of its time. They say which tiles to count in full."""
    machine, parts = job.machine, 2 if algorithm == "fft" else 1
    blocks, images = ceil_div(job.filters, job.lanes), job.images or 1
    l2_vectors = machine.l2_bytes / machine.vector_bytes
    l3_vectors = machine.l3_bytes / machine.vector_bytes

    def cycles(tile: Tile) -> float:
        (down, across, fused, deep, streamed), values, count = (
            tile,
            tile.values(parts),
            planes(job, tile.deep),
        )
        height, width = down.transform.size, across.transform.size
        transform = (width // 2 + 1) * down.transform.cycles + height / 2 * across.transform.cycles + values
        spectra, tiles = (
            values * count * blocks,
            images * (deep.tiles if deep else job.outputs[0]) * down.tiles * across.tiles,
        )
        crowding = share(values * (count + 1) / l2_vectors - 0.7)
        product = 0.7 * parts + 1.8 * crowding if fused else 0.52 * parts + 2 / count + 0.1 * crowding
        each = spectra * product + blocks * (
            0.7 * transform + values * (height + width) / 70 + 35 * down.step
        )
        filters = (
            spectra * (1 + 6 * share(spectra / l3_vectors))
            if job.reused
            else 1.5 * count * blocks * transform
        )
        if streamed:
            filters = spectra * (1 if has_few_tiles(job, tile.sizes, tiles) else 3 + tiles / 20)
        return tiles * (each + count / job.lanes * (1.5 * transform + 7 * values)) + filters

    return cycles
