"""The transpose of a convolution, which is also its gradient at its input.

Results that lie a stride apart form a phase. Each phase is a unit-stride convolution with a few of the taps,
flipped and with their channel axes swapped, so it gets all of the forward layer's algorithms.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from fastconv._conv.backward.depthwise import depthwise_input_gradient
from fastconv._conv.backward.scatter import scatter
from fastconv._conv.bank import Bank
from fastconv._conv.options import Options
from fastconv._conv.plan import Filters
from fastconv._core import machine
from fastconv._core.arrays import empty_result, image_chunks
from fastconv._core.dtypes import FLOAT32, FLOAT64
from fastconv._core.extension import kernels
from fastconv._core.window import POINT, Window, ceil_div

_MOST_BANKS = 256
_MOST_MERGED_BYTES = 64 << 20  # of one image; merging phases needs as much again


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


@contextlib.contextmanager
def _dense_stand_in(out: np.ndarray) -> Iterator[np.ndarray]:
    """`out` if it is dense and aligned, or else an array that is then copied to it."""
    result = out if out.flags.c_contiguous and out.flags.aligned else empty_result(out.shape, out.dtype)
    yield result
    if result is not out:
        out[...] = result


class Transposed:
    """`forward` has the windows and groups of the convolution, and the activation that follows its transpose.

    The weight and any table of connections are the convolution's, and the bias has one value for each result.
    """

    def __init__(self, filters: Filters, forward: Options, reused: bool) -> None:
        self._filters, self._forward, self._reused = filters, forward, reused
        self._banks: dict[Hashable, Bank] = {}

    def _swapped(self, array: np.ndarray, threads: int = 1) -> np.ndarray:
        """With the first two axes of each group exchanged."""
        groups = self._forward.groups
        shape = (groups * array.shape[1], len(array) // groups, *array.shape[2:])
        if array.dtype not in (FLOAT32, FLOAT64):
            return array.reshape(groups, -1, *array.shape[1:]).swapaxes(1, 2).reshape(shape)
        swapped = np.empty(shape, array.dtype)
        kernels.swap_channels(array, swapped, isa=machine.active.isa, groups=groups, threads=threads)
        return swapped

    @functools.cached_property
    def _table(self) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The swapped connections, and the results that none reaches."""
        if self._filters.connections is None:
            return None, None
        table = self._swapped(self._filters.connections).copy()
        unreached = np.count_nonzero(table, axis=1) == 0
        table[unreached, 0] = True  # a layer refuses a filter that reads nothing
        return table, unreached

    def _apply(
        self,
        x: np.ndarray,
        out: np.ndarray,
        make_filters: Callable[[], Filters],
        windows: tuple[Window, ...],
        key: Hashable,
        threads: int,
    ) -> None:
        if (bank := self._banks.get(key)) is None:
            filters = make_filters()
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
        """The arrays have a batch axis, the options' layout, and are not empty.

        The methods round differently, so shapes and the layout choose between them, and strides do not.
        """
        forward = self._forward
        last, spatial = forward.channels_last, len(forward.windows)
        order = (0, spatial + 1, *range(1, spatial + 1))
        inputs, results = (x.transpose(order), out.transpose(order)) if last else (x, out)
        interleaved = last and min(results.shape[1], math.prod(results.shape[2:])) > 1
        if self._by_channels(inputs, results, interleaved, threads):
            return
        if spatial <= 2 and scatter(
            inputs, self._filters, results, forward, interleaved, self._reused, machine.active, threads
        ):
            return
        if interleaved or not self._as_matrix_product(inputs, results, threads):
            for chunk in image_chunks(len(out), out.nbytes) if self._may_merge(out) else [slice(None)]:
                self._by_phases(x[chunk], out[chunk], inputs.shape[2:], results.shape[2:], threads)
            if (unreached := self._table[1]) is not None:
                results[:, unreached] = 0

    def _by_channels(self, x: np.ndarray, out: np.ndarray, channels_last: bool, threads: int) -> bool:
        """A depthwise layer does too little in each phase to repay a call, so one kernel takes them all."""
        forward, (weight, bias, table) = self._forward, self._filters
        windows = forward.windows
        if (
            not forward.groups == len(weight) == out.shape[1]
            or len(windows) > 2
            or all(window.stride == 1 for window in windows)
            or forward.activation
            or table is not None
        ):
            return False
        if len(windows) == 1:
            x, out, windows = x[:, :, None], out[:, :, None], (POINT, *windows)
        return depthwise_input_gradient(x, weight, bias, out, windows, channels_last, machine.active, threads)

    def _may_merge(self, out: np.ndarray) -> bool:
        forward = self._forward
        return (
            not forward.channels_last
            and [window.stride for window in forward.windows] == [2, 2]
            and out.nbytes <= _MOST_MERGED_BYTES * len(out)
        )

    def _by_phases(
        self, x: np.ndarray, out: np.ndarray, inputs: tuple[int, ...], results: tuple[int, ...], threads: int
    ) -> None:
        forward = self._forward
        lead = (slice(None),) * (1 if forward.channels_last else 2)
        phases = list(itertools.product(*map(_phases, forward.windows, results, inputs)))
        targets = [out[(*lead, *(axis.writes for axis in phase))] for phase in phases]
        corners = self._corners_to_merge(phases, targets, out)
        if corners and (together := self._all_at_once(x, phases, targets, threads)):
            targets = together
        else:
            if corners:
                targets = [empty_result(target.shape, out.dtype) for target in targets]
            elif sum(target.size for target in targets) < out.size:
                self._fill_with_bias(x, out)
            for phase, target in zip(phases, targets, strict=True):
                _, reads, last_taps, windows = zip(*phase, strict=True)
                filters = functools.partial(self._phase_filters, last_taps, threads)
                self._apply(x[lead + reads], target, filters, windows, (last_taps, windows), threads)
        if corners:
            merged = dict(zip(corners, targets, strict=True))
            parts = [merged.get(corner) for corner in np.ndindex(2, 2)]
            with _dense_stand_in(out) as result:
                kernels.merge_phases(parts, result, isa=machine.active.isa, threads=threads)

    def _all_at_once(
        self, x: np.ndarray, phases: list[tuple[_Phase, ...]], targets: list[np.ndarray], threads: int
    ) -> list[np.ndarray]:
        """Phases that read the same inputs, as those of a 2x2 kernel do, are the filters of one layer."""
        _, reads, _, windows = zip(*phases[0], strict=True)
        alike = all(
            (axis.reads, axis.window) == own
            for phase in phases
            for axis, own in zip(phase, zip(reads, windows, strict=True), strict=True)
        )
        if not (
            alike and len(phases) > 1 and self._forward.groups == 1 and self._filters.connections is None
        ):
            return []
        taps, bias = tuple([(down.last_tap, across.last_tap) for down, across in phases]), self._filters.bias

        def filters() -> Filters:
            weight = np.concatenate([self._phase_filters(last_taps, threads).weight for last_taps in taps])
            return Filters(weight, None if bias is None else np.tile(bias, len(taps)))

        images, channels, *sides = targets[0].shape
        results = empty_result((images, len(taps) * channels, *sides), targets[0].dtype)
        self._apply(x[(..., *reads)], results, filters, windows, (taps, windows), threads)
        return [results[:, first : first + channels] for first in range(0, results.shape[1], channels)]

    def _phase_filters(self, last_taps: tuple[int, ...], threads: int) -> Filters:
        weight, bias, _ = self._filters
        axes = zip(last_taps, self._forward.windows, strict=True)
        taps = (slice(tap, None, -window.phases) for tap, window in axes)
        return Filters(
            self._swapped(weight[(slice(None), slice(None), *taps)], threads), bias, self._table[0]
        )

    def _corners_to_merge(
        self, phases: list[tuple[_Phase, ...]], targets: list[np.ndarray], out: np.ndarray
    ) -> list[tuple[int, int]]:
        """Every other value of a row is slow to write, so at stride 2 each phase has its own array.

        Returns where each starts in the result, or nothing if they are to be written in place.
        """
        if not self._may_merge(out) or (len(phases) < 4 and not self._unreached_are_zero):
            return []
        corners = [(down.writes.start % 2, across.writes.start % 2) for down, across in phases]
        shapes = [out[..., i::2, j::2].shape for i, j in corners]
        return corners if shapes == [target.shape for target in targets] else []

    @property
    def _unreached_are_zero(self) -> bool:
        return self._filters.bias is None and not self._forward.activation

    def _fill_with_bias(self, x: np.ndarray, out: np.ndarray) -> None:
        """What the results get that no tap reaches."""
        if self._unreached_are_zero:
            return out.fill(0)
        (weight, bias, _), forward = self._filters, self._forward
        points = (1,) * len(forward.windows)
        first = tuple(
            slice(None if axis == (out.ndim - 1 if forward.channels_last else 1) else 1)
            for axis in range(out.ndim)
        )
        shape = (forward.groups * weight.shape[1], len(weight) // forward.groups, *points)
        constant, zeros = np.empty(out[first].shape, out.dtype), np.zeros(x[first].shape, out.dtype)
        self._apply(
            zeros,
            constant,
            lambda: Filters(np.zeros(shape, weight.dtype), bias),
            (POINT,) * len(points),
            None,
            1,
        )
        out[...] = constant

    def _as_matrix_product(self, x: np.ndarray, out: np.ndarray, threads: int) -> bool:
        """The gradient of a dense layer, whose images can be the pixels of a 1x1 convolution."""
        forward, (weight, bias, table) = self._forward, self._filters
        whole = (
            all(w.dilation == 1 and w.before == 0 for w in forward.windows)
            and weight.shape[1:] == out.shape[1:]
        )
        if not (whole and math.prod(x.shape[2:]) == 1) or bias is not None or table is not None:
            return False
        matrix = weight.reshape(len(weight), -1).T[:, :, None]
        options = forward._replace(
            filters=len(matrix), channels=len(weight), windows=(POINT,), channels_last=True
        )
        bank, rows = (
            self._banks.setdefault("dense", Bank(Filters(matrix), options, self._reused)),
            x.reshape(1, len(x), -1),
        )
        with _dense_stand_in(out) as result:
            bank.apply(bank.plan(rows.shape, out.dtype)[0], rows, result.reshape(1, len(out), -1), threads)
        return True
