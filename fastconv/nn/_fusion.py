"""Folds each convolution, its activation and the pooling after it into one filter bank."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import fastconv as fc
from fastconv._conv.options import parse_options
from fastconv.nn._activations import SCALED_ACTIVATIONS, Activation
from fastconv.nn._layer import Dropout, Flatten, Layer, Shape, blaming
from fastconv.nn._linear import Conv2d, Dense, Linear, Subsample
from fastconv.nn._pooling import AvgPool2d, MaxPool2d


@dataclass
class Fused:
    """A filter bank in the making. If `flat`, each image is one pixel with all of its values as channels."""

    shape: Shape  # of its input
    weight: np.ndarray
    bias: np.ndarray
    options: dict[str, Any]
    flat: bool

    def finish(self) -> Callable[[np.ndarray], np.ndarray]:
        bank = fc.FilterBank(self.weight, self.bias, layout="NHWC" if self.flat else "NCHW", **self.options)
        shape = (1, -1, self.weight.shape[1]) if self.flat else (-1, *self.shape)
        return lambda x: bank(x.reshape(shape))


@dataclass
class Unfused:
    """A layer that runs as it does in training, or with no layer, just a change of scale."""

    shape: Shape
    layer: Layer | None
    scale: float

    def finish(self) -> Callable[[np.ndarray], np.ndarray]:
        def run(x: np.ndarray) -> np.ndarray:
            x = (x if self.scale == 1 else x * self.scale).reshape(-1, *self.shape)
            if self.layer is None:
                return x
            with blaming(self.layer):
                return self.layer.forward(x)[0]

        return run


class Fuser:
    """Takes layers in order. A positive factor on the values, such as a scaled tanh's gain, passes through
    pooling unchanged, so it waits in `scale` for the next weights to absorb it."""

    def __init__(self, scale: float) -> None:
        self.stages: list[Fused | Unfused] = []
        self.scale = scale

    def add(self, layer: Layer, shape: Shape, output_shape: Shape) -> None:
        if not self._fuse(layer, shape, output_shape):
            self.stages.append(Unfused(shape, layer, self.scale))
            self.scale = 1.0

    def _fuse(self, layer: Any, shape: Shape, output_shape: Shape) -> bool:
        # A subclass with a forward pass of its own must run it.
        forward = type(layer).forward
        if forward is Subsample.forward:
            whole_blocks = shape[1] % layer.size[0] == shape[2] % layer.size[1] == 0
            if not (whole_blocks and self._pool("sum", layer.size, layer.size)):
                return False
            self._start(layer, (shape[0], 1, math.prod(output_shape[1:])))
        elif forward in (Conv2d.forward, Dense.forward):
            self._start(layer, shape)
        elif forward is Activation.forward:
            return self._activate(layer.activation)
        elif forward in (MaxPool2d.forward, AvgPool2d.forward):
            kind = "max" if isinstance(layer, MaxPool2d) else "mean"
            return not any(layer.padding) and self._pool(kind, layer.kernel_size, layer.stride)
        else:
            return forward in (Flatten.forward, Dropout.forward)
        return True

    def _start(self, layer: Linear, shape: Shape) -> None:
        weight, options = layer.filters()
        if (table := options.pop("connections", None)) is not None:
            weight = np.where(table[:, :, None, None], weight, 0)
        options["padding"] = [
            (w.before, w.after) for w in parse_options(weight.shape, 2, **options).for_input(shape).windows
        ]
        if flat := layer.is_dense(shape):
            weight, options = weight.reshape(len(weight), -1, 1, 1), {}
        self.stages.append(Fused(shape, weight * self.scale, layer.bias, options, flat))
        self.scale, self._poolable = 1.0, not flat and not isinstance(layer, Subsample)
        self._activate(layer.activation)

    def _last(self) -> Fused | None:
        last = self.stages[-1] if self.stages else None
        return last if isinstance(last, Fused) and "pool" not in last.options else None

    def _activate(self, activation: str | None) -> bool:
        last = self._last()
        if last is None or last.options.get("activation"):
            return False
        last.options["activation"], self.scale, slope = SCALED_ACTIVATIONS[activation]
        last.weight, last.bias = last.weight * slope, last.bias * slope
        return True

    def _pool(self, kind: str, size: Shape, stride: Shape) -> bool:
        last = self._last()
        if last is None or not self._poolable:
            return False
        last.options |= {"pool": kind, "pool_size": size, "pool_stride": stride}
        return True
