"""LeNet-5 (LeCun, Bottou, Bengio and Haffner, 1998)."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from fastconv.nn._arguments import Seed
from fastconv.nn._layer import Layer
from fastconv.nn._linear import Conv2d, Dense, Subsample
from fastconv.nn._pooling import AvgPool2d
from fastconv.nn._sequential import Sequential


def c3_connections() -> np.ndarray:
    """The (16, 6) table of which of S2's maps each filter of C3 reads."""
    table = np.zeros((16, 6), bool)
    # Each pattern moves round the ring of six maps, a step for each of its filters.
    patterns = [((0, 1, 2), 6), ((0, 1, 2, 3), 6), ((0, 1, 3, 4), 3), (range(6), 1)]
    reads = [np.add(maps, step) % 6 for maps, filters in patterns for step in range(filters)]
    for row, maps in zip(table, reads, strict=True):
        row[maps] = True
    return table


def lenet5(
    variant: str = "1998", random_state: Seed = 0, *, n_classes: int = 10, dtype: DTypeLike = np.float32
) -> Sequential:
    """An untrained LeNet-5 for 32x32 grey images. It centres 28x28 ones on a black background.

    "1998" has the paper's layers up to F6: trainable subsampling, C3's partial table and the scaled tanh.
    "modern" has mean pooling, full connections and tanh. Both end in a dense layer under a softmax.
    """
    if variant not in ("1998", "modern"):
        raise ValueError(f'variant must be "1998" or "modern", not {variant!r}')
    original = variant == "1998"
    tanh = "scaled_tanh" if original else "tanh"

    def shrink(name: str) -> Layer:
        return Subsample(activation=tanh, name=name) if original else AvgPool2d(2, name=name)

    layers = [
        Conv2d(6, 5, activation=tanh, name="C1"),
        shrink("S2"),
        Conv2d(16, 5, activation=tanh, connections=c3_connections() if original else None, name="C3"),
        shrink("S4"),
        Conv2d(120, 5, activation=tanh, name="C5"),
        Dense(84, activation=tanh, name="F6"),
        Dense(n_classes, name="output"),
    ]
    return Sequential(layers, (1, 32, 32), margin=2, random_state=random_state, dtype=dtype)
