"""Checks torch-style arguments, and places their windows on an array."""

from __future__ import annotations

import functools
import operator
from typing import Any

from fastconv._core.arrays import Shape
from fastconv._core.checks import are_plain, is_channels_last, is_sequence, padding_pairs, per_axis
from fastconv._core.window import POINT, Window

PLANS_KEPT = 256


class Pooling:
    """Checked options. Equal ones are one object, which is quick to hash."""

    def __init__(self, windows: tuple[Window, ...], ceil_mode: bool, channels_last: bool, same: bool) -> None:
        self.windows, self.ceil_mode, self.channels_last = windows, ceil_mode, channels_last
        self._same, self._dilated = same, any(window.dilation > 1 for window in windows)

    def fitted(self, shape: Shape) -> Pooling:
        """With "same" turned into the padding that it means for this shape."""
        if not self._same or len(shape) < len(self.windows):
            return self
        sizes = [shape[axis] for axis in self.spatial(len(shape))]
        return _interned(
            tuple(map(Window.padded_to_same, self.windows, sizes)), False, self.channels_last, False
        )

    def each_axis(self) -> list[Pooling]:
        """For each axis, a pool along it alone."""
        points = (POINT,) * (len(self.windows) - 1)
        return [
            _interned(
                (*points[:axis], window, *points[axis:]), self.ceil_mode, self.channels_last, self._same
            )
            for axis, window in enumerate(self.windows)
        ]

    def spatial(self, rank: int) -> range:
        """The axes that are pooled."""
        stop = rank - (self.channels_last and rank > len(self.windows))
        return range(stop - len(self.windows), stop)

    def all_windows(self, rank: int) -> tuple[Window, ...]:
        spatial = self.spatial(rank)
        return (POINT,) * spatial.start + self.windows + (POINT,) * (rank - spatial.stop)

    def result_shape(self, shape: Shape) -> Shape:
        axes = len(self.windows)
        if not axes <= len(shape) <= axes + 2:
            names = ", ".join(["L", "HW", "DHW"][axes - 1])
            names = f"{names}, C" if self.channels_last else f"C, {names}"
            raise ValueError(f"x must have shape (N, {names}) or ({names}), not {shape}")
        stop = len(shape) - (self.channels_last and len(shape) > axes)
        sizes = shape[stop - axes : stop]
        outputs = tuple(map(_ceil_outputs if self.ceil_mode else Window.outputs, self.windows, sizes))
        if (
            0 in sizes
            or min(outputs) < 1
            or (self._dilated and any(map(_misses_the_data, self.windows, sizes, outputs)))
        ):
            raise self._misfit(shape, outputs)
        return shape[: stop - axes] + outputs + shape[stop:]

    def _misfit(self, shape: Shape, outputs: Shape) -> ValueError:
        kernels, _, dilations, befores, afters = zip(*self.windows, strict=True)
        paddings = befores if befores == afters else tuple(zip(befores, afters, strict=True))
        window, spatial = f"a window of {kernels} with dilation {dilations}", self.spatial(len(shape))
        short = [axis for axis, count in zip(spatial, outputs, strict=True) if count < 1 or not shape[axis]]
        if not short:
            return ValueError(f"{window} and padding {paddings} touches no data in x of shape {shape}")
        axis, other = short[0], "NCHW" if self.channels_last else "NHWC"
        misplaced = (
            len(shape) > len(spatial)
            and 0 < shape[axis] <= 4
            and axis == spatial[0 if self.channels_last else -1]
        )
        hint = f'; if axis {axis} holds channels, pass layout="{other}"' * misplaced
        return ValueError(f"{window} does not fit in x of shape {shape} with padding {paddings}{hint}")


def _ceil_outputs(window: Window, size: int) -> int:
    """A last window may stick out, if it starts in the data."""
    outputs = window.outputs(size + window.stride - 1)
    return outputs - ((outputs - 1) * window.stride >= size + window.before)


def _misses_the_data(window: Window, size: int, outputs: int) -> bool:
    """Whether some window straddles the data. Only one that starts in the padding can."""
    starts = range(-window.before, min(0, outputs * window.stride - window.before), window.stride)
    return window.dilation > size and any(start % window.dilation >= size for start in starts)


_interned = functools.lru_cache(PLANS_KEPT)(Pooling)


@functools.lru_cache(PLANS_KEPT, typed=True)
def _check(
    axes: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any, layout: Any
) -> Pooling:
    kernels = per_axis(kernel_size, axes, "kernel_size")
    strides = (
        kernels
        if stride is None or (is_sequence(stride) and len(stride) == 0)
        else per_axis(stride, axes, "stride")
    )
    pairs, dilations = padding_pairs(padding, axes), per_axis(dilation, axes, "dilation")
    parts = zip(kernels, strides, dilations, pairs or ((0, 0),) * axes, strict=True)
    windows = tuple([Window(taps, step, gap if taps > 1 else 1, *pads) for taps, step, gap, pads in parts])
    if any(max(window.before, window.after) >= window.span for window in windows):
        spans = tuple(window.span for window in windows)
        raise ValueError(f"padding {padding} must be less than the window, which spans {spans}")
    return _interned(windows, bool(ceil_mode), is_channels_last(layout), pairs is None)


def options(*arguments: Any) -> Pooling:
    """Takes the number of axes, kernel_size, stride, padding, dilation, ceil_mode and layout."""
    return (_check if are_plain(arguments) else _check.__wrapped__)(*arguments)


def checked_divisor(divisor_override: Any) -> int | None:
    if divisor_override is None:
        return None
    try:
        divisor = operator.index(divisor_override)
    except TypeError:
        raise TypeError(f"divisor_override must be an integer, not {divisor_override!r}") from None
    if not 0 < abs(divisor) < 2**63:
        raise ValueError(f"divisor_override must be a 64-bit integer other than zero, not {divisor}")
    return divisor
