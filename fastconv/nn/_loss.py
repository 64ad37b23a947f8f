"""The softmax and its cross-entropy loss."""

from __future__ import annotations

import numpy as np

from fastconv._core.arrays import on_host


def softmax(scores: np.ndarray) -> np.ndarray:
    """Probabilities from (N, classes) scores."""
    powers = np.exp(on_host(scores, "scores") - scores.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def softmax_loss(
    scores: np.ndarray, targets: np.ndarray, smoothing: float = 0.0, weights: np.ndarray | None = None
) -> tuple[float, np.ndarray]:
    """The mean cross-entropy of (N, classes) scores against N class numbers, and its gradient.

    `smoothing` is the share of each target's probability that is spread evenly over all classes. `weights`
    multiply each sample's loss.
    """
    count, classes = on_host(scores, "scores").shape
    # With the classes down the rows, NumPy reduces over them a whole batch at a time.
    shifted = scores.T.copy()
    shifted -= shifted.max(axis=0)
    wanted = np.full_like(shifted, smoothing / classes)
    wanted[targets, np.arange(count)] = 1 - smoothing + smoothing / classes
    powers = np.exp(shifted)
    totals = powers.sum(axis=0)
    losses, slopes = np.log(totals) - (wanted * shifted).sum(axis=0), powers / totals - wanted
    if weights is not None:
        losses *= weights
        slopes *= weights
    return float(losses.sum()) / count, np.multiply(slopes.T, 1 / count, order="C")
