"""What the planners are asked: a layer, on the largest input of a size class, on one machine."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastconv._conv.options import LAYER_ACTIVATIONS, Options
from fastconv._conv.weights import Weights
from fastconv._core.arrays import Shape
from fastconv._core.machine import Machine
from fastconv._core.window import POINT, Window, volume


class Regions(NamedTuple):
    """Pooling along one axis. Region i starts at `i * stride + min(i, extra)`.

    The first `extra` regions are longer by one.
    """

    number: int
    size: int = 1
    stride: int = 1
    extra: int = 0


def _grid_regions(number: int, outputs: int) -> Regions:
    size, extra = divmod(outputs, number)
    return Regions(number, size, size, extra)


def _window_regions(window: Window, outputs: int) -> Regions:
    number = window.outputs(outputs)
    return Regions(number, window.kernel, window.stride if number > 1 else window.kernel)


def regions_of(options: Options, outputs: Shape) -> tuple[Regions, ...]:
    if options.pool_grid:
        return tuple(map(_grid_regions, options.pool_grid, outputs))
    if options.pool_windows:
        return tuple(map(_window_regions, options.pool_windows, outputs))
    return tuple(map(Regions, outputs))


@dataclass
class Job:
    options: Options
    images: int
    image_shape: Shape  # its spatial axes
    dtype: np.dtype
    machine: Machine
    reused: bool = False  # the filters are prepared once for many calls
    weights: Weights = Weights.EVEN
    lasting: bool = True  # reused filters outlive the call that prepares them

    def __post_init__(self) -> None:
        options = self.options
        outputs = tuple(map(Window.outputs, options.windows, self.image_shape))
        # Each of these has depth, height and width.
        self.windows, self.sizes = volume(options.windows, POINT), volume(self.image_shape, 1)
        self.outputs, self.regions = volume(outputs, 1), volume(regions_of(options, outputs), Regions(1))

        self.groups, self.channels = options.groups, options.channels
        self.filters = options.filters // options.groups  # of one group, as are the channels
        depth, down, across = self.windows
        self.taps = self.channels * depth.kernel * down.kernel * across.kernel  # the terms in each sum
        self.input_values = self.images * self.groups * self.channels * math.prod(self.sizes)
        skipping = self.windows[: 3 if options.channels_last and self.channels * self.groups >= 16 else 2]
        self.read_values = self.input_values * math.prod([min(w.kernel / w.stride, 1) for w in skipping])
        self.output_values = self.images * options.maps * math.prod([r.number for r in self.regions])
        self.itemsize = self.dtype.itemsize
        self.lanes = self.machine.vector_bytes // self.itemsize
        self.activation = LAYER_ACTIVATIONS[options.activation]
        self.is_scaled = options.normalize is not None  # each sum has a factor of its own
