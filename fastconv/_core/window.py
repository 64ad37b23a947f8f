"""A window sliding along one axis, and even ways to cut an axis up. src/kernels/window.hpp is its twin."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeVar

from fastconv._core.extension import kernels

BOUNDARIES = kernels.boundaries()  # the code for each thing that may lie past an edge
_Item = TypeVar("_Item")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def even_part(total: int, most: int, unit: int = 1) -> int:
    """The size, in whole units and about `most` at most, that cuts `total` into near-equal parts."""
    if total <= most:
        return total
    parts = -(-total // ((most // unit if most > unit else 1) * unit))
    return min(-(-total // (parts * unit)) * unit, total)


class Window(NamedTuple):
    """Output i reads the inputs i * stride + j * dilation - before, for j below kernel.

    `before` and `after` are the padding. A window has no size of its own, so it serves any axis.
    """

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def least_size(self, outputs: int) -> int:
        """The shortest axis that has so many outputs."""
        return max(self.reach(outputs) - self.before - self.after, 1)

    def outputs(self, size: int) -> int:
        """Below one, if the window does not fit."""
        kernel, stride, dilation, before, after = self
        return (size + before + after - (kernel - 1) * dilation - 1) // stride + 1

    def reach(self, outputs: int) -> int:
        """The positions from the start of the first window to the end of the last."""
        return (outputs - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    def padded(self, size: int, outputs: int) -> int:
        """The axis with the padding that those outputs read."""
        return max(self.before + size, self.reach(outputs))

    def padded_to_same(self, size: int) -> Window:
        """With just the padding that gives ceil(size / stride) outputs. An odd cell goes last."""
        total = max(self.reach(ceil_div(size, self.stride)) - size, 0)
        return self._replace(before=total // 2, after=total - total // 2)

    def unpadded(self) -> Window:
        return Window(self.kernel, self.stride, self.dilation)

    # A strided window is a sum of unit-stride ones, each on every stride-th input: its phases.

    @property
    def phases(self) -> int:
        """Taps j, j + phases and so on share one."""
        return min(self.stride // math.gcd(self.stride, self.dilation), self.kernel)

    @property
    def phase_dilation(self) -> int:
        return self.dilation // math.gcd(self.stride, self.dilation)

    @property
    def phase_span(self) -> int:
        return (self.kernel - 1) // self.phases * self.phase_dilation + 1

    def runs(self, outputs: int) -> tuple[int, int]:
        """The runs of a copy that is packed by phase, and how much each holds beyond the outputs."""
        if self.stride == self.dilation == 1:
            return 1, self.kernel - 1
        return (self.kernel, 0) if self.phase_dilation > outputs else (self.phases, self.phase_span - 1)


POINT = Window()


def volume(values: tuple[_Item, ...], missing: _Item) -> tuple[_Item, ...]:
    """The kernels always have depth, height and width."""
    return (missing,) * (3 - len(values)) + values
