"""Pooling layers without weights."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import fastconv as fc
from fastconv._core.checks import per_axis
from fastconv.nn._layer import Gradients, Layer, Shape, check_maps

Pair = int | tuple[int, int]


class Pool(Layer):
    """Windows of `kernel_size`, `stride` apart (side by side by default). A remainder is dropped."""

    def __init__(
        self, kernel_size: Pair = 2, stride: Pair | None = None, padding: Pair = 0, *, name: str | None = None
    ) -> None:
        super().__init__(name)
        self.kernel_size = per_axis(kernel_size, 2, "kernel_size")
        self.stride = self.kernel_size if stride is None else per_axis(stride, 2, "stride")
        self.padding = per_axis(padding, 2, "padding", least=0)

    def build(self, shape: Shape, rng: np.random.Generator, dtype: np.dtype) -> Shape:
        check_maps(shape)
        return self.forward(np.zeros((0, *shape), dtype))[0].shape[1:]

    def count_connections(self, output_shape: Shape) -> int:
        return math.prod(output_shape) * math.prod(self.kernel_size)


class MaxPool2d(Pool):
    """The largest value in each window."""

    def forward(self, x: np.ndarray, rng: np.random.Generator | None = None) -> tuple[np.ndarray, Any]:
        return fc.max_pool2d(x, self.kernel_size, self.stride, self.padding), x

    def backward(self, dy: np.ndarray, saved: Any, need_dx: bool = True) -> Gradients:
        return fc.max_pool2d_backward(dy, saved, self.kernel_size, self.stride, self.padding), ()


class AvgPool2d(Pool):
    """The mean of each window, padding included."""

    def forward(self, x: np.ndarray, rng: np.random.Generator | None = None) -> tuple[np.ndarray, Any]:
        return fc.avg_pool2d(x, self.kernel_size, self.stride, self.padding), x

    def backward(self, dy: np.ndarray, saved: Any, need_dx: bool = True) -> Gradients:
        return fc.avg_pool2d_backward(dy, saved, self.kernel_size, self.stride, self.padding), ()


class StochasticPool2d(Pool):
    """Training draws one value from each window, in proportion to its size; prediction takes the expectation.

    Its input must not be negative, so put it after a ReLU or a sigmoid.
    """

    def __init__(self, kernel_size: Pair = 2, stride: Pair | None = None, *, name: str | None = None) -> None:
        super().__init__(kernel_size, stride, name=name)

    def forward(self, x: np.ndarray, rng: np.random.Generator | None = None) -> tuple[np.ndarray, Any]:
        if rng is None:
            return fc.stochastic_pool2d(x, self.kernel_size, self.stride), None
        y, drawn = fc.stochastic_pool2d(x, self.kernel_size, self.stride, rng=rng, return_indices=True)
        return y, (x.shape, drawn)

    def backward(self, dy: np.ndarray, saved: Any, need_dx: bool = True) -> Gradients:
        if saved is None:
            raise ValueError("stochastic pooling has a gradient only after a draw: give forward an rng")
        shape, drawn = saved
        x = np.broadcast_to(np.zeros((), dy.dtype), shape)
        return fc.max_pool2d_backward(dy, x, self.kernel_size, self.stride, indices=drawn), ()
