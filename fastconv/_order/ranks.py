"""Plans a rank as a sorting network for a tile of windows, one above the other.

The taps that all windows of a tile hold are sorted once. Values too low or too high to be the answer are
dropped, the tile is halved, and each half merges in the further taps that its own windows share, down to
single windows. The network's wires carry sorted groups of vectors, so that each step fills the registers.
Sets of taps are the bits of an integer, row after row.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from fastconv._core.extension import kernels
from fastconv._core.window import ceil_div
from fastconv._order.program import Footprint, Program

_Step, _GROUP = kernels.NetworkStep, kernels.NETWORK_GROUP
_LEAST_SHARED = 0.3  # of a window, by its whole tile; with less, a taller tile saves nothing
_TALLEST_TILE = 512
_ROWS_THAT_SHARE = 32  # a box's sorted rows serve all tiles within so many
_CYCLES_A_STEP = 24
# By the height of a box, and the taps in one of its rows.
_IN_REGISTERS = {
    (3, 3): kernels.OrderMethod.median_3_rows_of_3,
    (3, 9): kernels.OrderMethod.median_3_rows_of_9,
    (5, 5): kernels.OrderMethod.median_5_rows_of_5,
    (7, 7): kernels.OrderMethod.median_7_rows_of_7,
}


class _Sorted(NamedTuple):
    groups: list[int]
    length: int  # the greatest value fills the last group up

    def element(self, index: int) -> tuple[int, int]:
        return self.groups[index // _GROUP], index % _GROUP


class _Operation(NamedTuple):
    kind: kernels.NetworkStep
    reads: list[int]
    writes: list[int]
    details: list[int]  # a sort's taps, or the element that a selection takes from each group it reads


def _members(taps: int) -> list[int]:
    skipped = max((taps & -taps).bit_length() - 1, 0)
    taps >>= skipped
    packed = np.frombuffer(taps.to_bytes(ceil_div(taps.bit_length(), 8), "little"), np.uint8)
    return (np.flatnonzero(np.unpackbits(packed, bitorder="little")) + skipped).tolist()


class _Network:
    def __init__(self, rows: np.ndarray) -> None:
        """`rows` is the footprint as a matrix, with its rows along the tile."""
        self.row_bits, self.size = rows.shape[1], int(rows.sum())
        self.window = int.from_bytes(np.packbits(rows, bitorder="little").tobytes(), "little")
        self.shares_rows = bool((rows == rows[0]).all()) and len(rows) > 1 and rows[0].sum() > _GROUP // 2
        self.operations: list[_Operation] = []
        self.known: dict[int, _Sorted] = {}
        self.cores = {1: self.window}  # what the windows of a tile share, by its height
        self.tile = 1
        while self.size > _GROUP and self.tile < _TALLEST_TILE:
            core = self.cores[self.tile] & self.moved(self.cores[self.tile], self.tile)
            if core.bit_count() < _LEAST_SHARED * self.size:
                break
            self.tile *= 2
            self.cores[self.tile] = core

    def moved(self, taps: int, rows: int) -> int:
        return taps << rows * self.row_bits

    def add(self, kind: kernels.NetworkStep, reads: list[int], writes: int, details: list[int]) -> list[int]:
        first = 2 * len(self.operations)
        self.operations.append(_Operation(kind, reads, [first, first + 1][:writes], details))
        return self.operations[-1].writes

    def merge_groups(self, a: list[int], b: list[int]) -> list[int]:
        """Batcher's odd-even merge."""
        if not a or not b:
            return a + b
        if len(a) == len(b) == 1:
            return self.add(_Step.merge, a + b, 2, [])
        even, odd = self.merge_groups(a[::2], b[::2]), self.merge_groups(a[1::2], b[1::2])
        pairs = [self.merge_groups([low], [high]) for low, high in zip(odd, even[1:], strict=False)]
        return [even[0], *(g for pair in pairs for g in pair), *odd[len(pairs) :], *even[len(pairs) + 1 :]]

    def merge(self, a: _Sorted, b: _Sorted) -> _Sorted:
        length = a.length + b.length
        return _Sorted(self.merge_groups(a.groups, b.groups)[: ceil_div(length, _GROUP)], length)

    def sort_listed(self, taps: list[int]) -> _Sorted:
        if len(taps) <= _GROUP:
            return _Sorted(self.add(_Step.sort, [], 1, taps) if taps else [], len(taps))
        half = ceil_div(len(taps), 2 * _GROUP) * _GROUP
        return self.merge(self.sort_listed(taps[:half]), self.sort_listed(taps[half:]))

    def sort(self, taps: int) -> _Sorted:
        if taps not in self.known:
            first, last = (
                ((taps & -taps).bit_length() - 1) // self.row_bits,
                (taps.bit_length() - 1) // self.row_bits,
            )
            if self.shares_rows and first < last:
                # Tiles meet where the row's number plus one is round, so the parts of such a cut recur.
                low_bits = ((first + 1) ^ (last + 1)).bit_length() - 1
                upper = taps & self.moved(1, ((last + 1) >> low_bits << low_bits) - 1) - 1
                self.known[taps] = self.merge(self.sort(upper), self.sort(taps ^ upper))
            else:
                self.known[taps] = self.sort_listed(_members(taps))
        return self.known[taps]

    def select(self, a: _Sorted, b: _Sorted, rank: int) -> None:
        """Of all ways to take the lowest rank + 1 values from the two, the least maximum is the answer."""
        elements = []
        for from_a in range(max(rank + 1 - b.length, 0), min(a.length, rank + 1) + 1):
            tops = [part.element(n - 1) for part, n in ((a, from_a), (b, rank + 1 - from_a)) if n]
            elements += [tops[0], tops[-1]]
        self.add(_Step.select, [group for group, _ in elements], 0, [index for _, index in elements])

    def finish(self, row: int, height: int, seen: int, candidates: _Sorted, rank: int) -> None:
        """`candidates` are what is left of the taps `seen`, and `rank` counts from the first of them."""
        if height == 1 or self.size - seen.bit_count() <= _GROUP:
            if not seen and self.size > _GROUP:
                taps = _members(self.moved(self.window, row))
                half = ceil_div(self.size, 2 * _GROUP) * _GROUP
                return self.select(self.sort_listed(taps[:half]), self.sort_listed(taps[half:]), rank)
            for own in range(row, row + height):
                self.select(candidates, self.sort(self.moved(self.window, own) ^ seen), rank)
            return None
        core = self.moved(self.cores[height], row)
        groups, length = self.merge(candidates, self.sort(core ^ seen))
        too_low = max(rank - (self.size - core.bit_count()), 0) // _GROUP
        groups, dropped = groups[too_low : rank // _GROUP + 1], too_low * _GROUP
        candidates = _Sorted(groups, min(length - dropped, len(groups) * _GROUP))
        for half_row in row, row + height // 2:
            self.finish(half_row, height // 2, core, candidates, rank - dropped)
        return None


def _encode(operations: list[_Operation]) -> tuple[list[int], list[int], int, int]:
    """The kernel's steps and taps, the count of steps, and of vectors of scratch.

    Going backwards shows what is never used, and where the life of each group ends.
    """
    places: dict[int, int] = {}
    free: list[int] = []
    steps, taps = [], []
    for kind, reads, writes, details in reversed(operations):
        targets = [places.pop(group, -1) for group in writes]
        if targets and max(targets) < 0:
            continue
        free += [place for place in targets if place >= 0]
        for group in reads:
            if group not in places:
                places[group] = free.pop() if free else len(places) * _GROUP
        sources = [places[group] for group in reads]
        if kind == _Step.sort:
            steps.append([kind, *targets, len(details)])
            taps.append(details)
        elif kind == _Step.select:
            steps.append([kind, len(reads) // 2, *map(sum, zip(sources, details, strict=True))])
        else:
            half = _Step.merge_high if targets[0] < 0 else _Step.merge_low if targets[1] < 0 else kind
            steps.append([half, *sources, *targets])
    words, listed = ([item for part in reversed(parts) for item in part] for parts in (steps, taps))
    return words, listed, len(steps), len(free) * _GROUP


@functools.lru_cache(maxsize=64)
def rank_program(footprint: Footprint, rank: int, pixel: int, wide_integers: bool) -> Program:
    """The tile runs along the last axis but one. Neighbours along the last lie `pixel` elements apart."""
    mask = np.moveaxis(footprint.mask, -2, 0)
    rows = mask.reshape(len(mask), -1)
    window = np.flatnonzero(rows).tolist()

    def places(taps: list[int]) -> np.ndarray:
        row, rest = np.divmod(taps, rows.shape[1])
        *outer, column = np.unravel_index(rest, mask.shape[1:])
        return np.stack([*outer, row, column * pixel], axis=1)

    method = _IN_REGISTERS.get(rows.shape)
    if method is not None and footprint.flags is None and rank == rows.size // 2 and not wide_integers:
        return Program(method, np.array([]), places(window), 1.2 * rows.size, len(window), tile_rows=16)
    network = _Network(rows)
    tile_rows = max(network.tile, _ROWS_THAT_SHARE if network.shares_rows else 4)
    for row in range(0, tile_rows, network.tile):
        network.finish(row, network.tile, 0, _Sorted([], 0), rank)
    steps, taps, count, vectors = _encode(network.operations)
    cycles = _CYCLES_A_STEP * count / tile_rows
    return Program(
        kernels.OrderMethod.network,
        np.array(steps),
        places(taps + window),
        cycles,
        len(window),
        tile_rows,
        vectors,
    )
