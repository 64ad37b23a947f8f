"""Turns an array's axes, in any memory order, into the few long ones that the reducing kernel walks."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from fastconv.pooling._windows import Shape, Window


@dataclass(frozen=True)
class Axis:
    window: Window
    input_step: int
    output_step: int


UNIT = Axis(Window(1, 1), 0, 0)


def memory_order(shape: Shape, strides: Shape) -> list[int]:
    """Outermost first. A broadcast axis is outermost, and one of length 1 stays beside its neighbour."""
    keys = [math.inf] * len(shape)
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        keys[axis] = abs(stride) or math.inf if size > 1 else keys[axis - 1]
    return sorted(range(len(shape)), key=lambda axis: -keys[axis])


def _simplified(window: Window) -> Window:
    if window.kernel == 1:
        window = window._replace(dilation=1)
    if window.outputs == 1:
        window = window._replace(stride=window.span)
    return window


def _merged(outer: Axis, inner: Axis, innermost: bool) -> Axis | None:
    """The two as one axis, if that describes the same windows. Longer axes mean fewer, fuller vectors."""
    a, b = outer.window, inner.window
    abutting = b.before == 0 and b.span <= b.stride and b.size == b.outputs * b.stride
    if not abutting or outer.input_step != b.size * inner.input_step:
        return None
    if innermost and b.outputs == b.dilation == a.dilation == 1 and b.kernel == b.size and a.pools:
        n = b.size
        counted = a.counted_first * n, min(a.counted_last * n, 2**62)
        window = Window(a.size * n, a.outputs, a.kernel * n, a.stride * n, 1, a.before * n, *counted)
        return Axis(window, inner.input_step, outer.output_step)
    step = outer.output_step if b.outputs == 1 else inner.output_step
    if not a.pools and outer.output_step == b.outputs * step:
        window = Window(a.size * b.size, a.size * b.outputs, b.kernel, b.stride, b.dilation)
        return Axis(window, inner.input_step, step)
    return None


def _merge(axes: list[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for axis in reversed(axes):
        wide_pixels = len(merged) == 2 and not merged[1].window.pools and merged[1].window.size >= 16
        both = _merged(axis, merged[0], len(merged) == 1 or wide_pixels) if merged else None
        merged[: both is not None] = [both or axis]
    return merged


def _keeps_channels(axes: list[Axis], accumulator_size: int) -> bool:
    """Whether the last axis should ride inside the one before it, or be the kernel's lines by itself."""
    if len(axes) < 2 or axes[-1].window.pools:
        return False
    columns, channels = axes[-2].window, axes[-1].window.size
    if axes[-2].input_step != channels * axes[-1].input_step:
        return False
    pixel = channels * accumulator_size
    if pixel < 64:
        return True
    return columns.kernel > 5 * columns.stride and pixel <= 1 << 15


def _assign_roles(axes: list[Axis], accumulator_size: int) -> list[Axis]:
    """Give the axes the kernel's roles: any number of outer ones, then planes, rows, columns and channels."""
    channels = axes.pop() if _keeps_channels(axes, accumulator_size) else UNIT
    last = axes[-1].window if axes else UNIT.window
    # Columns take scratch for their padding and gaps, and rows do not.
    if not axes or last.span > 4 * last.size + 64 or last.stride > 8 * last.span + 256:
        axes += [channels]
        channels = UNIT
    columns = axes.pop()
    rows = axes.pop() if axes else UNIT
    planes = axes.pop() if axes else UNIT
    return [*axes, planes, rows, columns, channels]


def arrange(axes: list[Axis], input_size: int, accumulator_size: int, output_size: int) -> list[Axis]:
    """`axes` are in memory order, and the sizes are those of an element."""
    kept = [replace(a, window=_simplified(a.window)) for a in axes if a.window.size > 1 or a.window.pools]
    *rest, columns, channels = _assign_roles(_merge(kept), accumulator_size)
    # The kernel takes its step along a line from the channels, and tells dense output by these steps.
    if channels.window.size == 1:
        channels = Axis(channels.window, input_size if columns is UNIT else columns.input_step, output_size)
    if columns.window.outputs == 1:
        columns = replace(columns, output_step=channels.window.size * output_size)
    return [*rest, columns, channels]
