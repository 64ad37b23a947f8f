"""SciPy's L-BFGS over a list of arrays."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import OptimizeResult, minimize

from fastconv._io.progress import progress_bar

Objective = Callable[[Sequence[np.ndarray]], tuple[float, Sequence[np.ndarray]]]


class Minimum(NamedTuple):
    parameters: list[np.ndarray]
    loss: float
    loss_curve: list[float]  # one entry an iteration


def lbfgs(objective: Objective, start: Sequence[np.ndarray], max_iter: int, description: str) -> Minimum:
    """Minimise `objective`, which maps float64 arrays shaped like `start` to a cost and its gradients."""
    boundaries = np.cumsum([array.size for array in start])[:-1]
    curve: list[float] = []

    def pack(arrays: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([array.ravel() for array in arrays], dtype=np.float64)

    def unpack(vector: np.ndarray) -> list[np.ndarray]:
        parts = np.split(vector, boundaries)
        return [part.reshape(array.shape) for part, array in zip(parts, start, strict=True)]

    def flat_objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
        cost, gradients = objective(unpack(vector))
        return cost, pack(gradients)

    with progress_bar(description, max_iter, "step") as advance:

        def record(intermediate_result: OptimizeResult) -> None:
            curve.append(float(intermediate_result.fun))
            advance(1)

        options = {"maxiter": max_iter, "maxfun": 25 * max_iter + 25, "gtol": 1e-7}
        result = minimize(
            flat_objective, pack(start), jac=True, method="L-BFGS-B", callback=record, options=options
        )
    loss = curve[-1] if curve else float(result.fun)
    if not np.isfinite(loss):
        raise ValueError(
            "the cost overflowed: the data's values are too large, so scale them to about [0, 1]"
        )
    return Minimum(unpack(result.x), loss, curve)
