"""Plans a maximum or minimum as a few passes, each of which combines a few shifted copies.

A box is one run along each axis, and a run of k takes about log k passes. Any other footprint is a union of
runs along the row. A line of scratch takes in the first taps of the longest runs, is widened by as much as
they exceed the next longest, takes those in, and so on: each run is read once, however long it is.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import numpy as np

from fastconv._core.arrays import Shape
from fastconv._core.extension import kernels
from fastconv._order.program import Footprint, Program

_MOST_TAPS = kernels.MOST_EXTREME_TAPS


class _Pass(NamedTuple):
    shifts: list[int]  # of the line so far
    places: list[Shape]  # in the packed block


def _run_passes(length: int) -> list[list[int]]:
    """The shifts of each of the passes that together cover a run."""
    count = next(n for n in itertools.count(1) if _MOST_TAPS**n >= length)
    passes, covered = [], 1
    for left in range(count, 0, -1):
        copies = next(n for n in itertools.count(1) if covered * n**left >= length)
        grown = min(covered * copies, length)
        passes.append([min(i * covered, grown - covered) for i in range(copies)])
        covered = grown
    return passes


def _runs_by_length(mask: np.ndarray) -> dict[int, list[Shape]]:
    """Where the runs along the last axis start."""
    edges = np.diff(mask.view(np.int8), prepend=0, append=0)
    runs: dict[int, list[Shape]] = {}
    for start, stop in zip(np.argwhere(edges > 0).tolist(), np.nonzero(edges < 0)[-1].tolist(), strict=True):
        runs.setdefault(stop - start[-1], []).append(tuple(start))
    return runs


def _line_passes(runs: dict[int, list[Shape]]) -> list[_Pass]:
    passes = []
    shifts: list[int] = []
    for length, shorter in itertools.pairwise([*sorted(runs, reverse=True), 1]):
        starts = runs[length]
        while starts:
            room = _MOST_TAPS - len(shifts)
            passes.append(_Pass(shifts, starts[:room]))
            shifts, starts = [0], starts[room:]
        *widening, shifts = _run_passes(length - shorter + 1)
        passes += [_Pass(each, []) for each in widening]
    if len(shifts) > 1:
        passes.append(_Pass(shifts, []))
    if len(passes[0].places) == 1:  # a mere copy
        [start] = passes.pop(0).places
        shifts, places = passes.pop(0) if passes else ([0, 0], [])
        passes.insert(0, _Pass([], [(*start[:-1], start[-1] + shift) for shift in shifts] + places))
    return passes


@functools.lru_cache(maxsize=128)
def extreme_program(footprint: Footprint, greatest: bool, pixel: int, dense_rows: bool) -> Program:
    """Neighbours along the last axis lie `pixel` elements apart. Dense rows can be combined in place."""
    *outer, width = footprint.shape
    if dense_rows and footprint.flags is None and 3 <= outer[-1] <= kernels.MOST_PACKED_ROWS:
        rest = extreme_program(Footprint((*outer[:-1], 1, width)), greatest, pixel, False)
        cycles = rest.cycles + outer[-1] / kernels.STRIP_ROWS
        return rest._replace(cycles=cycles, tile_rows=kernels.STRIP_ROWS, packed_rows=outer[-1])

    def along(axis: int, shifts: list[int]) -> list[Shape]:
        return [tuple(shift * (a == axis) for a in range(len(outer) + 1)) for shift in shifts]

    in_block = []
    if footprint.flags is None:
        in_block = [along(a, shifts) for a, k in enumerate(outer) if k > 1 for shifts in _run_passes(k)]
        runs = {width: in_block.pop() if in_block else along(0, [0])}
    else:
        runs = _runs_by_length(footprint.mask)
    steps = [(kernels.ExtremeStep.in_block, 0, len(places), 0) for places in in_block]
    taps = list(itertools.chain(*in_block))
    passes = _line_passes(runs)
    extra = sum(max(shifts, default=0) for shifts, _ in passes)
    for number, (shifts, places) in enumerate(passes, 1):
        extra -= max(shifts, default=0)
        kind = kernels.ExtremeStep.result if number == len(passes) else kernels.ExtremeStep.in_line
        steps.append((kind, len(shifts), len(places), extra * pixel))
        taps += along(len(outer), shifts) + places
    method = kernels.OrderMethod.maximum if greatest else kernels.OrderMethod.minimum
    row_run = width if footprint.flags is None and pixel == max(outer) == 1 else 0
    offsets = np.array(taps) * [*[1] * len(outer), pixel]
    return Program(method, np.array(steps), offsets, 4 + len(taps), row_run=row_run)
