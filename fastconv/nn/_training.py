"""The training loop: minibatches, backpropagation, and what happens when the loss stops being finite."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastconv.nn._images import Scaler, framed
from fastconv.nn._layer import Layer, Shape, blame
from fastconv.nn._loss import softmax_loss
from fastconv.nn._optimizers import Schedule, Update

_BLOCK_VALUES = 1 << 18  # images are shuffled, shifted and converted a cache-sized block at a time
_HEAP_HINT_BYTES = 30 << 20


def forward(
    layers: Sequence[Layer], x: np.ndarray, rng: np.random.Generator | None = None
) -> list[tuple[np.ndarray, Any]]:
    """Each layer's output, with what its backward pass needs."""
    tape = []
    for layer in layers:
        try:
            x, saved = layer.forward(x, rng)
        except ValueError as error:
            raise blame(layer, error) from error
        tape.append((x, saved))
    return tape


def backpropagate(
    layers: Sequence[Layer],
    x: np.ndarray,
    targets: np.ndarray,
    classes: int,
    smoothing: float = 0.0,
    rng: np.random.Generator | None = None,
    weights: np.ndarray | None = None,
) -> tuple[float, list[np.ndarray]]:
    """The loss, and its gradient at every parameter in order. Outputs past the classes take no part."""
    tape = forward(layers, x, rng)
    output = tape[-1][0]
    scores = output.reshape(len(x), -1)
    loss, dscores = softmax_loss(scores[:, :classes], targets, smoothing, weights)
    if not math.isfinite(loss):
        broken = (layer for layer, (y, _) in zip(layers, tape, strict=True) if not np.isfinite(y).all())
        raise FloatingPointError(f"the loss became {loss}: layer {next(broken, layers[-1]).name} overflowed")
    if classes < scores.shape[1]:
        dscores = np.pad(dscores, ((0, 0), (0, scores.shape[1] - classes)))
    dy: Any = dscores.reshape(output.shape)
    gradients: list[np.ndarray] = []
    for layer in reversed(layers):
        _, saved = tape.pop()
        dy, found = layer.backward(dy, saved, need_dx=bool(tape))
        gradients[:0] = found
    return loss, gradients


@dataclass
class Batches:
    """Iterates over the training set once, in a new order each time."""

    images: np.ndarray
    targets: np.ndarray
    weights: np.ndarray | None  # with a mean of 1
    shape: Shape
    scaler: Scaler
    batch_size: int
    shift: int
    rng: np.random.Generator

    def __post_init__(self) -> None:
        self.unit = self.scaler.unit_of(self.images)
        if not self.scaler.scale.divisor(self.images, self.unit):
            for _ in self.scaler.blocks(self.images):  # a bad image is refused before any weight changes
                pass

    def __len__(self) -> int:
        return -(-len(self.images) // self.batch_size)

    def _blocks(self, order: np.ndarray) -> list[np.ndarray]:
        size = self.batch_size * max(1, _BLOCK_VALUES // (self.batch_size * math.prod(self.shape)))
        return [order[start : start + size] for start in range(0, len(order), size)]

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray | None]]:
        for chosen in self._blocks(self.rng.permutation(len(self.images))):
            shifts = self.rng.integers(-self.shift, self.shift + 1, (len(chosen), 2)) if self.shift else None
            x = np.ascontiguousarray(
                framed(self.scaler.scaled(self.images[chosen], self.unit, chosen), self.shape, shifts)
            )
            for start in range(0, len(x), self.batch_size):
                rows = chosen[start : start + self.batch_size]
                weights = None if self.weights is None else self.weights[rows]
                yield x[start : start + self.batch_size], self.targets[rows], weights


@dataclass
class Trainer:
    layers: Sequence[Layer]
    batches: Batches
    classes: int
    epochs: int
    update: Update
    schedule: Schedule
    smoothing: float

    def run_epoch(self, epoch: int, advance: Callable[[int], object]) -> float:
        """Return the mean loss. If training diverges, the parameters go back to where the epoch began."""
        before = [(array, array.copy()) for layer in self.layers for array in layer.parameters()]
        try:
            with np.errstate(all="ignore"):  # reported below, with the layer's name
                return self._descend(epoch, advance)
        except FloatingPointError as error:
            for array, values in before:
                array[...] = values
            raise FloatingPointError(
                f"epoch {epoch + 1} diverged and was undone: {error}; try a lower learning rate"
            ) from None
        finally:
            Layer.edits += 1

    def _descend(self, epoch: int, advance: Callable[[int], object]) -> float:
        # glibc returns freed memory to the system unless it has seen a larger block freed. Without this one,
        # which is never touched, a step would spend a quarter of its time faulting the same pages in again.
        np.empty(_HEAP_HINT_BYTES, np.uint8)
        steps, total = len(self.batches), 0.0
        for step, (x, targets, weights) in enumerate(self.batches, epoch * steps):
            loss, gradients = backpropagate(
                self.layers, x, targets, self.classes, self.smoothing, self.batches.rng, weights
            )
            self.update(gradients, self.schedule((step + 0.5) / (steps * self.epochs)))
            Layer.edits += 1
            total += loss * len(x)
            advance(len(x))
        for layer in self.layers:
            if not all(np.isfinite(array).all() for array in layer.parameters()):
                raise FloatingPointError(f"the parameters of layer {layer.name} became NaN or infinite")
        return total / len(self.batches.images)
