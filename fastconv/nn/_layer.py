"""What every layer has, and the layers too simple for a file of their own."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np

Shape = tuple[int, ...]
Gradients = tuple[np.ndarray | None, tuple[np.ndarray, ...]]  # at the input, and at each parameter


class Layer:
    """One step of a network. A subclass defines `forward`, `backward` and, to change the shape, `build`.

    Arrays are batches, (N, C, H, W) or (N, features). Shapes leave the batch axis out.
    """

    # Counts changes to any layer, so that a network can tell cheaply that its prepared filters are current.
    edits: ClassVar[int] = 0

    def __init__(self, name: str | None = None) -> None:
        self.name = name

    def __setattr__(self, name: str, value: Any) -> None:
        Layer.edits += 1
        super().__setattr__(name, value)

    def build(self, shape: Shape, rng: np.random.Generator, dtype: np.dtype) -> Shape:
        """Check the input's shape, create any parameters not yet set, and return the output's shape."""
        return shape

    def forward(self, x: np.ndarray, rng: np.random.Generator | None = None) -> tuple[np.ndarray, Any]:
        """Return the output, and whatever `backward` will need. `rng` is given only in training."""
        raise NotImplementedError

    def backward(self, dy: np.ndarray, saved: Any, need_dx: bool = True) -> Gradients:
        """Return the gradients at the input and at `parameters()`, from that at the output.

        `dy` may be overwritten. The gradient at the input may be None unless `need_dx`.
        """
        raise NotImplementedError

    def parameters(self) -> tuple[np.ndarray, ...]:
        """The arrays that training updates in place."""
        return ()

    def count_parameters(self) -> int:
        return sum(array.size for array in self.parameters())

    def count_connections(self, output_shape: Shape) -> int:
        return 0

    def __repr__(self) -> str:
        settings = (
            f"{key}={value!r}"
            for key, value in vars(self).items()
            if not key.startswith("_") and value is not None and not isinstance(value, np.ndarray)
        )
        return f"{type(self).__name__}({', '.join(settings)})"


def blame(layer: Layer, error: Exception, hint: str = "") -> Exception:
    """The same kind of error, naming the layer."""
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"layer {layer.name}: {error}{hint}")


@contextmanager
def blaming(layer: Layer, hint: str = "") -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise blame(layer, error, hint) from error


def check_maps(shape: Shape) -> None:
    if len(shape) != 3:
        raise ValueError(f"it takes (channels, height, width) maps, but its input has shape {shape}")


def fraction(value: float, name: str) -> float:
    if not 0 <= value < 1:
        raise ValueError(f"{name} must be at least 0 and less than 1, not {value!r}")
    return float(value)


class Flatten(Layer):
    """Maps to one row of features. `Dense` does this by itself."""

    def build(self, shape: Shape, rng: np.random.Generator, dtype: np.dtype) -> Shape:
        return (math.prod(shape),)

    def forward(self, x: np.ndarray, rng: np.random.Generator | None = None) -> tuple[np.ndarray, Any]:
        return x.reshape(len(x), math.prod(x.shape[1:])), x.shape

    def backward(self, dy: np.ndarray, saved: Any, need_dx: bool = True) -> Gradients:
        return dy.reshape(saved), ()


class Dropout(Layer):
    """In training, zeroes each value with probability `rate` and scales the rest to keep the mean."""

    def __init__(self, rate: float = 0.5, *, name: str | None = None) -> None:
        super().__init__(name)
        self.rate = fraction(rate, "rate")

    def forward(self, x: np.ndarray, rng: np.random.Generator | None = None) -> tuple[np.ndarray, Any]:
        if rng is None:
            return x, 1
        mask = (rng.random(x.shape, np.float32) >= self.rate) * x.dtype.type(1 / (1 - self.rate))
        return x * mask, mask

    def backward(self, dy: np.ndarray, saved: Any, need_dx: bool = True) -> Gradients:
        return dy * saved, ()
