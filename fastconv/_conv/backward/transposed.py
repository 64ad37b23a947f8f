"""The transpose of a convolution, which is also its gradient at its input.

Results that lie a stride apart form a phase. Each phase is a unit-stride convolution with a few of the taps,
flipped and with their channel axes swapped, so it gets all of the forward layer's algorithms.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from fastconv._conv.backward.scatter import scatter
from fastconv._conv.bank import Bank
from fastconv._conv.options import Options
from fastconv._conv.plan import Filters
from fastconv._core import machine
from fastconv._core.window import POINT, Window, ceil_div

_MOST_BANKS = 256


class _Phase(NamedTuple):
    """Along one axis."""

    writes: slice
    reads: slice
    last_tap: int
    window: Window


@functools.lru_cache(maxsize=1024)
def _phases(window: Window, results: int, inputs: int) -> list[_Phase]:
    (kernel, stride, dilation, before, _), period, spacing = window, window.phases, window.phase_dilation
    phases = []
    for tap in range(period):
        # The phase's first tap takes input i to result (i + lead) * stride + remainder.
        lead, remainder = divmod(tap * dilation - before, stride)
        others = (kernel - 1 - tap) // period
        reach = others * spacing
        first, stop = max(0, lead), min(ceil_div(results - remainder, stride), lead + inputs + reach)
        low, high = first - lead - reach, stop - lead  # the inputs that those results would read
        if first < stop:
            own = Window(others + 1, 1, spacing if others else 1, max(-low, 0), max(high - inputs, 0))
            writes = slice(first * stride + remainder, stop * stride + remainder, stride)
            phases.append(_Phase(writes, slice(max(low, 0), min(high, inputs)), tap + others * period, own))
    return phases


class Transposed:
    """`forward` has the windows and groups of the convolution, and the activation that follows its transpose.

    The weight and any table of connections are the convolution's, and the bias has one value for each result.
    """

    def __init__(self, filters: Filters, forward: Options, reused: bool) -> None:
        self._filters, self._forward, self._reused = filters, forward, reused
        self._banks: dict[Hashable, Bank] = {}

    @functools.cached_property
    def _swapped(self) -> tuple[Filters, np.ndarray | None]:
        """The filters with their channel axes swapped, and the results that no connection reaches."""
        (weight, bias, table), groups = self._filters, self._forward.groups

        def swapped(array: np.ndarray) -> np.ndarray:
            grouped = array.reshape(groups, -1, *array.shape[1:]).swapaxes(1, 2)
            return grouped.reshape(groups * array.shape[1], -1, *array.shape[2:])

        if table is None:
            return Filters(swapped(weight), bias), None
        table = swapped(table).copy()
        unreached = np.count_nonzero(table, axis=1) == 0
        table[unreached, 0] = True  # a layer refuses a filter that reads nothing
        return Filters(swapped(weight), bias, table), unreached

    def _apply(
        self,
        x: np.ndarray,
        out: np.ndarray,
        filters: Filters,
        windows: tuple[Window, ...],
        key: Hashable,
        threads: int,
    ) -> None:
        if (bank := self._banks.get(key)) is None:
            weight, forward = filters.weight, self._forward
            options = forward._replace(
                filters=len(weight),
                channels=weight.shape[1],
                windows=windows,
                connected=filters.connections is not None,
            )
            self._banks = {} if len(self._banks) >= _MOST_BANKS else self._banks
            bank = self._banks[key] = Bank(filters, options, self._reused)
        bank.apply(bank.plan(x.shape, out.dtype)[0], x, out, threads)

    def run(self, x: np.ndarray, out: np.ndarray, threads: int) -> None:
        """The arrays have a batch axis, the options' layout, and are not empty."""
        forward, (weight, bias, table) = self._forward, self._filters
        last, spatial = forward.channels_last, len(forward.windows)
        inputs, results = (np.moveaxis(array, -1, 1) if last else array for array in (x, out))
        if (
            spatial == 2
            and not forward.activation
            and scatter(
                inputs, weight, results, forward.windows, forward.groups, table, machine.active, threads
            )
        ):
            if bias is not None:
                results += bias[:, None, None]
        elif not self._as_matrix_product(inputs, results, threads):
            self._by_phases(x, out, inputs.shape[2:], results.shape[2:], threads)
            if (unreached := self._swapped[1]) is not None:
                results[:, unreached] = 0

    def _by_phases(
        self, x: np.ndarray, out: np.ndarray, inputs: tuple[int, ...], results: tuple[int, ...], threads: int
    ) -> None:
        forward, (weight, bias, table) = self._forward, self._swapped[0]
        lead = (slice(None),) * (1 if forward.channels_last else 2)
        phases = list(itertools.product(*map(_phases, forward.windows, results, inputs)))
        targets = [out[(*lead, *(axis.writes for axis in phase))] for phase in phases]
        if sum(target.size for target in targets) < out.size:  # some results have nothing but their bias
            first = (slice(1), *lead[1:], *[slice(1)] * len(inputs))
            point = weight[(slice(None),) * 2 + (slice(1),) * len(inputs)]
            constant = np.empty(out[first].shape, out.dtype)
            self._apply(
                np.zeros(x[first].shape, out.dtype),
                constant,
                Filters(np.zeros_like(point), bias),
                (POINT,) * len(inputs),
                None,
                1,
            )
            out[...] = constant
        for phase, target in zip(phases, targets, strict=True):
            _, reads, last_taps, windows = zip(*phase, strict=True)
            taps = (
                slice(tap, None, -window.phases)
                for tap, window in zip(last_taps, forward.windows, strict=True)
            )
            self._apply(
                x[lead + reads],
                target,
                Filters(weight[(slice(None), slice(None), *taps)], bias, table),
                windows,
                (last_taps, windows),
                threads,
            )

    def _as_matrix_product(self, x: np.ndarray, out: np.ndarray, threads: int) -> bool:
        """The gradient of a dense layer, whose images can be the pixels of a 1x1 convolution."""
        forward, (weight, bias, table) = self._forward, self._filters
        whole = (
            all(w.dilation == 1 and w.before == 0 for w in forward.windows)
            and weight.shape[1:] == out.shape[1:]
        )
        if (
            not (whole and math.prod(x.shape[2:]) == 1 and out.flags.c_contiguous)
            or bias is not None
            or table is not None
        ):
            return False
        matrix = weight.reshape(len(weight), -1).T[:, :, None]
        options = forward._replace(
            filters=len(matrix), channels=len(weight), windows=(POINT,), channels_last=True
        )
        bank, rows = (
            self._banks.setdefault("dense", Bank(Filters(matrix), options, self._reused)),
            x.reshape(1, len(x), -1),
        )
        bank.apply(bank.plan(rows.shape, out.dtype)[0], rows, out.reshape(1, len(out), -1), threads)
        return True
