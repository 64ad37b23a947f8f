"""Dense sigmoid layers under a softmax: the forward pass and the cross-entropy's gradients."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import log_softmax

from fastconv.learn._blocks import BlockSum


def sigmoid_layer(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """sigmoid(x @ weight + bias) in x's type, through tanh, which is vectorised and cannot overflow."""
    z = x @ (weight / 2).astype(x.dtype, copy=False)
    z += (bias / 2).astype(x.dtype, copy=False)
    np.tanh(z, out=z)
    z += 1
    z /= 2
    return z


class CrossEntropyCost:
    """Mean cross-entropy of a softmax over any number of sigmoid layers, with decay on the softmax weights.

    The parameters are each layer's weight (inputs, outputs) and bias in turn, the softmax last.
    """

    def __init__(
        self,
        X: np.ndarray,
        targets: np.ndarray,
        total: BlockSum,
        weight_decay: float,
        fit_intercept: bool,
        sample_weight: np.ndarray | None = None,
    ) -> None:
        self.X, self.targets, self.total = X, targets, total
        self.weight_decay, self.fit_intercept = weight_decay, fit_intercept
        self.shares = np.ones(len(X)) if sample_weight is None else sample_weight / sample_weight.mean()

    def __call__(self, parameters: Sequence[np.ndarray]) -> tuple[float, list[np.ndarray]]:
        weights = [weight.astype(self.X.dtype) for weight in parameters[0::2]]
        biases = parameters[1::2]

        def terms(rows: slice) -> list[Any]:
            inputs = [self.X[rows]]
            for weight, bias in zip(weights[:-1], biases[:-1], strict=True):
                inputs.append(sigmoid_layer(inputs[-1], weight, bias))
            log_probability = log_softmax(inputs[-1] @ weights[-1] + biases[-1], axis=1)
            truth = np.arange(len(log_probability)), self.targets[rows]
            # The floor keeps subnormal numbers, which slow the products down, out of the gradient.
            delta = np.exp(np.maximum(log_probability, -50)).astype(self.X.dtype)
            delta[truth] -= 1
            delta *= self.shares[rows, None]
            gradients: list[np.ndarray] = []
            for weight in reversed(weights):
                x = inputs.pop()
                gradients[:0] = x.T @ delta, delta.sum(axis=0)
                if inputs:
                    delta = delta @ weight.T
                    delta *= x
                    delta *= np.subtract(1, x, out=x)
            return [-(log_probability[truth] * self.shares[rows]).sum(), *gradients]

        cost, *gradients = (term / len(self.X) for term in self.total(terms))
        top = parameters[-2]
        gradients[-2] += self.weight_decay * top
        if not self.fit_intercept:
            gradients[-1][:] = 0
        return float(cost + self.weight_decay / 2 * np.vdot(top, top)), gradients
