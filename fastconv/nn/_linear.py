"""Layers with weights. Each is a convolution at heart, so all three run on the same kernels."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import fastconv as fc
from fastconv._core.checks import integer, per_axis
from fastconv.nn._activations import SCALED_ACTIVATIONS, check_activation
from fastconv.nn._layer import Gradients, Layer, Shape, blaming, check_maps


class _Parameter:
    """An array that is read-only from outside, so that filters prepared from it cannot go stale unseen."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.key = name, f"_{name}"

    def __get__(self, layer: Layer | None, owner: type) -> Any:
        if layer is None:
            return self
        if self.key not in vars(layer):
            raise AttributeError(f"the layer has no {self.name} until a network gives it an input shape")
        copy = getattr(layer, self.key).copy()
        copy.flags.writeable = False
        return copy

    def __set__(self, layer: Layer, value: ArrayLike) -> None:
        present = getattr(layer, self.name)
        with blaming(layer):
            if np.shape(value) != present.shape:
                raise ValueError(f"its {self.name} has shape {present.shape}, not {np.shape(value)}")
            np.copyto(getattr(layer, self.key), value)


class Linear(Layer):
    """activation(weight . x + bias). Assign to `weight` or `bias` to change them."""

    weight, bias = _Parameter(), _Parameter()
    _weight: np.ndarray
    _bias: np.ndarray

    def __init__(self, activation: str | None, name: str | None) -> None:
        super().__init__(name)
        self.activation = check_activation(activation)

    def parameters(self) -> tuple[np.ndarray, ...]:
        return self._weight, self._bias

    def filters(self) -> tuple[np.ndarray, dict[str, Any]]:
        """The weights as (K, C, kh, kw) filters, and the options of the convolution."""
        raise NotImplementedError

    def is_dense(self, shape: Shape) -> bool:
        """Whether each filter reads all of such an input. A batch then runs best as one row of pixels."""
        return False

    def _needs_weights(self, shape: Shape, dtype: np.dtype) -> bool:
        """False if the layer brings its own, from another network or a file. They must fit."""
        if "_weight" in vars(self) and (self._weight.shape, self._weight.dtype) != (shape, dtype):
            raise ValueError(
                f"it already has {self._weight.dtype} weights of shape {self._weight.shape}, "
                f"but here it needs {dtype} ones of shape {shape}"
            )
        return "_weight" not in vars(self)

    def _start_from(self, weight: np.ndarray, dtype: np.dtype) -> None:
        self._weight, self._bias = weight.astype(dtype), np.zeros(len(weight), dtype)

    def _random_weights(self, shape: Shape, inputs: ArrayLike, rng: np.random.Generator) -> np.ndarray:
        # Keeps the variance from layer to layer; a ReLU discards half of it.
        return rng.standard_normal(shape) * np.sqrt(np.divide(2 if self.activation == "relu" else 1, inputs))

    def _convolve(self, x: np.ndarray) -> np.ndarray:
        (weight, options), bias = self.filters(), self._bias
        kind, gain, slope = SCALED_ACTIVATIONS[self.activation]
        if slope != 1:
            weight, bias = weight * slope, bias * slope
        if len(x) and self.is_dense(x.shape[1:]):
            rows, matrix = x.reshape(1, len(x), weight[0].size), weight.reshape(len(weight), -1, 1, 1)
            y = fc.conv2d(rows, matrix, bias, activation=kind, layout="NHWC").reshape(len(x), len(bias), 1, 1)
        else:
            y = fc.conv2d(x, weight, bias, activation=kind, **options)
        if gain != 1:
            y *= gain
        return y

    def _convolve_backward(self, dy: np.ndarray, x: np.ndarray, y: np.ndarray, need_dx: bool) -> Gradients:
        weight, options = self.filters()
        dz = SCALED_ACTIVATIONS[self.activation].backward(dy, y)
        dx, dweight, dbias = fc.conv2d_backward(dz, x, weight, need_dx=need_dx, **options)
        return dx, (dweight.reshape(self._weight.shape), dbias)


class Conv2d(Linear):
    """`filters` filters of `kernel_size`, with the options of `fastconv.conv2d`.

    The number of input channels comes from the layer before. `connections` is a (filters, channels) table
    of which maps each filter reads; the other weights stay zero and are not counted.
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int | tuple[int, int],
        *,
        stride: int | tuple[int, int] = 1,
        padding: Any = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        connections: ArrayLike | None = None,
        activation: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(activation, name)
        self.n_filters, self.kernel_size = (
            integer(filters, "filters"),
            per_axis(kernel_size, 2, "kernel_size"),
        )
        self.stride, self.padding, self.dilation, self.groups = (
            stride,
            padding,
            dilation,
            integer(groups, "groups"),
        )
        self.connections = None if connections is None else np.array(connections)

    def filters(self) -> tuple[np.ndarray, dict[str, Any]]:
        return self._weight, self._options()

    def is_dense(self, shape: Shape) -> bool:
        plain = self.connections is None and isinstance(self.padding, int) and self.padding == 0
        return plain and shape == self._weight.shape[1:]

    def _options(self) -> dict[str, Any]:
        return {
            "stride": self.stride,
            "padding": self.padding,
            "dilation": self.dilation,
            "groups": self.groups,
            "connections": self.connections,
        }

    def build(self, shape: Shape, rng: np.random.Generator, dtype: np.dtype) -> Shape:
        check_maps(shape)
        if shape[0] % self.groups:
            raise ValueError(f"its {shape[0]} input maps cannot be divided into {self.groups} groups")
        size = (self.n_filters, shape[0] // self.groups, *self.kernel_size)
        is_new = self._needs_weights(size, dtype)
        output = fc.conv2d(np.empty((0, *shape), dtype), np.zeros(size, dtype), **self._options())
        if is_new:
            reads = self._reads(size[1])[..., None, None]
            inputs = reads.sum(axis=1, keepdims=True) * math.prod(self.kernel_size)
            self._start_from(self._random_weights(size, inputs, rng) * reads, dtype)
        return output.shape[1:]

    def _reads(self, channels: int) -> np.ndarray:
        return (
            np.ones((self.n_filters, channels), bool) if self.connections is None else self.connections != 0
        )

    def count_parameters(self) -> int:
        return int(self._reads(self._weight.shape[1]).sum()) * math.prod(self.kernel_size) + self.n_filters

    def count_connections(self, output_shape: Shape) -> int:
        return self.count_parameters() * math.prod(output_shape[1:])

    def forward(self, x: np.ndarray, rng: np.random.Generator | None = None) -> tuple[np.ndarray, Any]:
        y = self._convolve(x)
        return y, (x, y)

    def backward(self, dy: np.ndarray, saved: Any, need_dx: bool = True) -> Gradients:
        x, y = saved
        return self._convolve_backward(dy, x, y, need_dx)


class Dense(Linear):
    """`units` neurons that each read the whole input, which is flattened. `weight` is (units, inputs)."""

    def __init__(self, units: int, *, activation: str | None = None, name: str | None = None) -> None:
        super().__init__(activation, name)
        self.units = integer(units, "units")

    def filters(self) -> tuple[np.ndarray, dict[str, Any]]:
        return self._weight[:, :, None, None], {}

    def is_dense(self, shape: Shape) -> bool:
        return True

    def build(self, shape: Shape, rng: np.random.Generator, dtype: np.dtype) -> Shape:
        inputs = math.prod(shape)
        if self._needs_weights((self.units, inputs), dtype):
            self._start_from(self._random_weights((self.units, inputs), inputs, rng), dtype)
        return (self.units,)

    def count_connections(self, output_shape: Shape) -> int:
        return self.count_parameters()

    def forward(self, x: np.ndarray, rng: np.random.Generator | None = None) -> tuple[np.ndarray, Any]:
        y = self._convolve(x.reshape(len(x), self._weight.shape[1], 1, 1))
        return y[:, :, 0, 0], (x, y)

    def backward(self, dy: np.ndarray, saved: Any, need_dx: bool = True) -> Gradients:
        x, y = saved
        dx, gradients = self._convolve_backward(dy[:, :, None, None], x.reshape(len(x), -1, 1, 1), y, need_dx)
        return None if dx is None else dx.reshape(x.shape), gradients


class Subsample(Linear):
    """LeNet's trainable pooling: sums each block, then applies one weight and one bias for each map.

    A map that is not a whole number of blocks is rounded up by repeating its last row or column.
    """

    def __init__(
        self, size: int | tuple[int, int] = 2, *, activation: str | None = None, name: str | None = None
    ) -> None:
        super().__init__(activation, name)
        self.size = per_axis(size, 2, "size")

    def filters(self) -> tuple[np.ndarray, dict[str, Any]]:
        """What follows the sums: a 1x1 filter for each map."""
        return self._weight[:, None, None, None], {"groups": len(self._weight)}

    def build(self, shape: Shape, rng: np.random.Generator, dtype: np.dtype) -> Shape:
        check_maps(shape)
        if self._needs_weights(shape[:1], dtype):
            self._start_from(np.full(shape[0], 1 / math.prod(self.size)), dtype)
        return shape[0], -(-shape[1] // self.size[0]), -(-shape[2] // self.size[1])

    def count_connections(self, output_shape: Shape) -> int:
        return math.prod(output_shape) * (math.prod(self.size) + 1)

    def forward(self, x: np.ndarray, rng: np.random.Generator | None = None) -> tuple[np.ndarray, Any]:
        height, width = x.shape[2:]
        rows, columns = -height % self.size[0], -width % self.size[1]
        if rows or columns:
            x = np.pad(x, ((0, 0), (0, 0), (0, rows), (0, columns)), mode="edge")
        sums = fc.avg_pool2d(x, self.size, divisor_override=1)
        y = self._convolve(_as_rows(sums)).reshape(sums.shape)
        return y, (height, width, x, sums, y)

    def backward(self, dy: np.ndarray, saved: Any, need_dx: bool = True) -> Gradients:
        height, width, x, sums, y = saved
        dsums, gradients = self._convolve_backward(_as_rows(dy), _as_rows(sums), _as_rows(y), need_dx)
        if dsums is None:
            return None, gradients
        dx = fc.avg_pool2d_backward(dsums.reshape(sums.shape), x, self.size, divisor_override=1)
        # The edge collects the gradients of its copies.
        if x.shape[2] > height:
            dx[:, :, height - 1] += dx[:, :, height:].sum(axis=2)
        if x.shape[3] > width:
            dx[..., width - 1] += dx[..., width:].sum(axis=3)
        return dx[:, :, :height, :width], gradients


def _as_rows(maps: np.ndarray) -> np.ndarray:
    """Each map as one long row, which fills vectors better and means the same to a 1x1 filter."""
    return maps.reshape(*maps.shape[:2], 1, maps.shape[2] * maps.shape[3])
