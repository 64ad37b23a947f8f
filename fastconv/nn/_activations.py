"""Activation functions, as layers and as the `activation` of a layer with weights."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import fastconv as fc
from fastconv._core import machine
from fastconv._core.activations import ACTIVATIONS
from fastconv._core.extension import kernels
from fastconv.nn._layer import Gradients, Layer

_VALUES_A_THREAD = 32768


class ScaledActivation(NamedTuple):
    """gain * kind(slope * z), where the kernels know `kind`."""

    kind: str | None
    gain: float = 1.0
    slope: float = 1.0

    def backward(self, dy: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The gradient at z, in dy's memory if possible. These derivatives all follow from the output."""
        if self.kind is None:
            return dy
        if dy.shape != y.shape:
            raise ValueError(f"dy has shape {dy.shape}, but the output had shape {y.shape}")
        if not (dy.flags.carray and dy.dtype == y.dtype):
            dy = dy.astype(y.dtype, order="C")
        threads = min(kernels.get_num_threads(), y.size // _VALUES_A_THREAD)
        code = ACTIVATIONS[self.kind].code
        kernels.activation_gradient(
            dy.ravel(),
            y.ravel(),
            isa=machine.active.isa,
            activation=code,
            gain=self.gain,
            slope=self.slope,
            threads=threads,
        )
        return dy


SCALED_ACTIVATIONS = {
    None: ScaledActivation(None),
    "relu": ScaledActivation("relu"),
    "sigmoid": ScaledActivation("sigmoid"),
    "tanh": ScaledActivation("tanh"),
    "scaled_tanh": ScaledActivation("tanh", 1.7159, 2 / 3),
}


def check_activation(activation: str | None) -> str | None:
    if activation not in tuple(SCALED_ACTIVATIONS):
        raise ValueError(f"activation must be one of {tuple(SCALED_ACTIVATIONS)}, not {activation!r}")
    return activation


class Activation(Layer):
    """Applies "relu", "sigmoid", "tanh" or "scaled_tanh" to every value."""

    def __init__(self, activation: str, *, name: str | None = None) -> None:
        super().__init__(name)
        self.activation = check_activation(activation)

    def forward(self, x: np.ndarray, rng: np.random.Generator | None = None) -> tuple[np.ndarray, Any]:
        kind, gain, slope = SCALED_ACTIVATIONS[self.activation]
        rows = x.reshape(min(x.size, 1), 1, 1, max(x.size, 1))
        y = fc.conv2d(rows, np.full((1, 1, 1, 1), slope, x.dtype), activation=kind)
        y = y.reshape(x.shape)
        if gain != 1:
            y *= gain
        return y, y

    def backward(self, dy: np.ndarray, saved: Any, need_dx: bool = True) -> Gradients:
        return SCALED_ACTIVATIONS[self.activation].backward(dy, saved), ()


class ReLU(Activation):
    def __init__(self, *, name: str | None = None) -> None:
        super().__init__("relu", name=name)


class Sigmoid(Activation):
    def __init__(self, *, name: str | None = None) -> None:
        super().__init__("sigmoid", name=name)


class Tanh(Activation):
    def __init__(self, *, name: str | None = None) -> None:
        super().__init__("tanh", name=name)


class ScaledTanh(Activation):
    """LeCun's 1.7159 * tanh(2x / 3), which maps 1 to 1."""

    def __init__(self, *, name: str | None = None) -> None:
        super().__init__("scaled_tanh", name=name)
