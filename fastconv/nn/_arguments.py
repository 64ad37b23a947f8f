"""Checks on what `Sequential` is given."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core.arrays import as_array
from fastconv._io.progress import progress_bar
from fastconv.nn._layer import Layer

Seed = int | np.random.Generator | np.random.RandomState | None


def named_layers(layers: Iterable[Layer]) -> tuple[Layer, ...]:
    layers = tuple(layers)
    if not layers:
        raise ValueError("a network needs at least one layer")
    for position, layer in enumerate(layers):
        if not isinstance(layer, Layer):
            raise TypeError(f"layer {position} must be an instance of a Layer, not {layer!r}")
    taken = Counter(layer.name for layer in layers)
    for layer in layers:
        if layer.name is None:
            names = (f"{type(layer).__name__.lower()}_{number}" for number in range(1, len(layers) + 1))
            layer.name = next(name for name in names if not taken[name])
        taken[layer.name] += 1
    for name, count in Counter(layer.name for layer in layers).items():
        if count > 1:
            raise ValueError(f"layer {name} appears {count} times: each needs its own instance and name")
    return layers


def as_seed(random_state: Seed) -> int:
    if random_state is None:
        random_state = np.random.default_rng()
    if isinstance(random_state, (np.random.Generator, np.random.RandomState)):
        return int.from_bytes(random_state.bytes(7), "little")
    if not isinstance(random_state, (int, np.integer)) or random_state < 0:
        raise ValueError(f"random_state must be None, a generator or an integer from 0, not {random_state!r}")
    return operator.index(random_state)


def as_labels(labels: ArrayLike, images: np.ndarray) -> np.ndarray:
    labels = as_array(labels, "labels")
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1 or labels.shape != images.shape[:1]:
        raise ValueError(f"labels must have shape {images.shape[:1]}, one for each image, not {labels.shape}")
    if not len(labels):
        raise ValueError("there are no images")
    if (missing := labels != labels).any():
        raise ValueError(f"label {missing.argmax()} is NaN")
    return labels


def encode_labels(labels: np.ndarray, classes: np.ndarray, is_trained: bool) -> tuple[np.ndarray, np.ndarray]:
    """The classes to train with, and each label's position among them."""
    found, inverse = np.unique(labels, return_inverse=True)
    positions = {label: i for i, label in enumerate(classes.tolist())}
    unknown = [label for label in found.tolist() if label not in positions]
    if not unknown and (is_trained or labels.dtype != bool):
        return classes, np.array([positions[label] for label in found.tolist()])[inverse]
    if is_trained:
        raise ValueError(f"the network was trained on other classes than {unknown[0]!r}: {classes}")
    return found, inverse


def reporting(
    progress: bool | Callable[[int], object], total: int
) -> AbstractContextManager[Callable[[int], object]]:
    if callable(progress):
        return nullcontext(progress)
    return progress_bar("Training", total) if progress else nullcontext(lambda count: None)
