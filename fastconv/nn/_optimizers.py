"""Rules for updating parameters, and schedules for the learning rate."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fastconv._core import machine
from fastconv._core.extension import kernels
from fastconv.nn._layer import fraction

Schedule = Callable[[float], float]  # from the fraction of training done to a factor on the learning rate
Update = Callable[[Sequence[np.ndarray], float], None]  # takes the gradients and that factor


def _warm_up(done: float) -> float:
    return min(1.0, done / 0.05)


_SCHEDULES: dict[str, Schedule] = {
    "constant": lambda done: 1.0,
    "cosine": lambda done: _warm_up(done) * (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: _warm_up(done) * (1 - done),
    "step": lambda done: 0.1 ** ((done > 0.5) + (done > 0.75)),
}


def get_schedule(schedule: str | Schedule) -> Schedule:
    if callable(schedule):
        return schedule
    if schedule not in tuple(_SCHEDULES):
        raise ValueError(f"schedule must be a function or one of {tuple(_SCHEDULES)}, not {schedule!r}")
    return _SCHEDULES[schedule]


@dataclass(frozen=True)
class Optimizer:
    """Settings only: the moments belong to one run of training, so an optimizer can be reused."""

    learning_rate: float
    momentum: float = 0.9
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        fraction(self.momentum, "momentum")
        for name in ("learning_rate", "weight_decay"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be finite and not negative, not {getattr(self, name)!r}")

    def start(self, parameters: Sequence[np.ndarray]) -> Update:
        """Return a function that takes one step, in place. Weight decay spares 1-D parameters (biases)."""
        for array in parameters:
            if not array.flags.carray or array.dtype not in (np.float32, np.float64):
                raise ValueError("parameters must be writable, contiguous arrays of float32 or float64")
        moments = [self._moments(array) for array in parameters]
        steps = 0

        def update(gradients: Sequence[np.ndarray], factor: float = 1.0) -> None:
            nonlocal steps
            steps += 1
            rate = self.learning_rate * factor
            correction, rule = self._rule(steps)
            for array, gradient, (mean, square) in zip(parameters, gradients, moments, strict=True):
                if gradient.shape != array.shape:
                    raise ValueError(f"a parameter of shape {array.shape} got a gradient of {gradient.shape}")
                keep = 1 - rate * self.weight_decay if array.ndim > 1 else 1.0
                gradient = gradient.astype(array.dtype, copy=False).ravel()
                kernels.descend(
                    array.ravel(),
                    gradient,
                    mean,
                    square,
                    isa=machine.active.isa,
                    rate=rate * correction,
                    keep=keep,
                    **rule,
                )

        return update

    def _moments(self, array: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        return np.zeros(array.size, array.dtype), None

    def _rule(self, steps: int) -> tuple[float, dict[str, float]]:
        """A factor on the rate, and the kernel's other arguments."""
        raise NotImplementedError


@dataclass(frozen=True)
class SGD(Optimizer):
    """Gradient descent with momentum: velocity = momentum * velocity + gradient."""

    learning_rate: float = 0.02

    def _rule(self, steps: int) -> tuple[float, dict[str, float]]:
        return 1.0, {"momentum": self.momentum, "mean_rate": 1.0, "square_momentum": 0.0, "epsilon": 0.0}


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam, with weight decay apart from the gradient (AdamW). Its betas are the two momenta."""

    learning_rate: float = 0.01
    weight_decay: float = 0.15
    square_momentum: float = 0.999
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        fraction(self.square_momentum, "square_momentum")
        fraction(self.epsilon, "epsilon")

    def _moments(self, array: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        return np.zeros(array.size, array.dtype), np.zeros(array.size, array.dtype)

    def _rule(self, steps: int) -> tuple[float, dict[str, float]]:
        # Both moments start at zero; these factors undo that bias.
        root = math.sqrt(1 - self.square_momentum**steps)
        correction = root / (1 - self.momentum**steps)
        return correction, {
            "momentum": self.momentum,
            "mean_rate": 1 - self.momentum,
            "square_momentum": self.square_momentum,
            "epsilon": self.epsilon * root,
        }


def get_optimizer(optimizer: str | Optimizer) -> Optimizer:
    if isinstance(optimizer, Optimizer):
        return optimizer
    if optimizer not in ("adam", "sgd"):
        raise ValueError(f'optimizer must be "adam", "sgd", Adam(...) or SGD(...), not {optimizer!r}')
    return Adam() if optimizer == "adam" else SGD()
