"""Where the windows lie: checks torch-style arguments and turns them into one `Window` for each axis."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastconv._arrays import is_channels_last, is_sequence, per_axis

Sizes = int | Sequence[int]
Shape = tuple[int, ...]
PLANS_KEPT = 256


class Window(NamedTuple):
    """Output i reduces the positions i * stride + j * dilation - before, for j below kernel.

    Those in [0, size) hold data. Those in [counted_first, counted_last) count towards a mean's divisor.
    """

    size: int
    outputs: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    counted_first: int = 0
    counted_last: int = 2**62

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def end(self) -> int:
        """The position after the last window."""
        return (self.outputs - 1) * self.stride + self.span - self.before

    @property
    def pools(self) -> bool:
        return self.kernel > 1 or self.stride > 1 or self.before > 0 or self.outputs != self.size

    @property
    def counts_fully(self) -> bool:
        return self.counted_first <= -self.before and self.end <= self.counted_last


class Geometry(NamedTuple):
    windows: tuple[Window, ...]  # one for every axis of the array
    spatial: range  # the axes that are pooled

    @property
    def shape(self) -> Shape:
        return tuple(window.outputs for window in self.windows)

    @property
    def divisor(self) -> float | None:
        """What every mean is divided by, or None if that differs at the edges."""
        uniform = all(window.counts_fully for window in self.windows)
        return float(math.prod(window.kernel for window in self.windows)) if uniform else None


def _sizes(value: Any, axes: int, name: str, least: int = 1) -> int | Shape:
    # A cache would take 2.0 for 2, so anything but plain integers is checked on every call.
    if type(value) is tuple and all(type(item) is int for item in value):
        return value
    return per_axis(value, axes, name, least)


def options(
    axes: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any, layout: Any
) -> tuple[Any, ...]:
    """The arguments that place the windows, in a form that can be a cache's key."""
    if type(kernel_size) is not int:
        kernel_size = _sizes(kernel_size, axes, "kernel_size")
    if stride is None:
        stride = kernel_size
    elif type(stride) is not int:
        stride = kernel_size if is_sequence(stride) and len(stride) == 0 else _sizes(stride, axes, "stride")
    if type(padding) is not int:
        padding = _sizes(padding, axes, "padding", 0)
    if type(dilation) is not int:
        dilation = _sizes(dilation, axes, "dilation")
    return axes, kernel_size, stride, padding, dilation, bool(ceil_mode), is_channels_last(layout)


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


def _misses_the_data(window: Window) -> bool:
    """Whether some window straddles the data. Only one that starts in the padding can."""
    if window.dilation <= window.size:
        return False
    starts = range(-window.before, min(0, window.outputs * window.stride - window.before), window.stride)
    return any(start % window.dilation >= window.size for start in starts)


def locate(shape: Shape, key: tuple[Any, ...], count_padding: bool = True) -> Geometry:
    """Place the windows that `key`, from options(), describes on an array of this shape."""
    axes, kernel_size, stride, padding, dilation, ceil_mode, channels_last = key
    kernels, strides = per_axis(kernel_size, axes, "kernel_size"), per_axis(stride, axes, "stride")
    paddings, dilations = per_axis(padding, axes, "padding", 0), per_axis(dilation, axes, "dilation")
    if not axes <= len(shape) <= axes + 2:
        names = ", ".join(["L", "HW", "DHW"][axes - 1])
        names = f"{names}, C" if channels_last else f"C, {names}"
        raise ValueError(f"x must have shape (N, {names}) or ({names}), not {shape}")
    stop = len(shape) - (channels_last and len(shape) > axes)
    spatial = range(stop - axes, stop)
    windows = [Window(size, size) for size in shape]
    for axis, kernel, step, before, gap in zip(spatial, kernels, strides, paddings, dilations, strict=True):
        if before > kernel // 2:
            raise ValueError(f"padding {paddings} must be at most half of kernel_size {kernels}")
        size = shape[axis]
        room = size + 2 * before - (kernel - 1) * gap - 1
        outputs = (room + (step - 1 if ceil_mode else 0)) // step + 1
        if ceil_mode and (outputs - 1) * step >= size + before:
            outputs -= 1
        if size == 0 or outputs < 1:
            other = "NCHW" if channels_last else "NHWC"
            misplaced = len(shape) > axes and 0 < size <= 4 and axis == spatial[0 if channels_last else -1]
            raise ValueError(
                f"a window of {kernels} with dilation {dilations} does not fit in x of shape {shape} with "
                f"padding {paddings}"
                + (f'; if axis {axis} holds channels, pass layout="{other}"' * misplaced)
            )
        margin = before if count_padding else 0
        windows[axis] = Window(size, outputs, kernel, step, gap, before, -margin, size + margin)
        if _misses_the_data(windows[axis]):
            raise ValueError(
                f"a window of {kernels} with dilation {dilations} and padding {paddings} touches no data "
                f"in x of shape {shape}"
            )
    return Geometry(tuple(windows), spatial)
