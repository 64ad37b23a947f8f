"""A ridge classifier that chooses its own penalty, for the wide features that pooled filters give."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import cho_solve, cholesky, lapack, solve_triangular
from scipy.optimize import minimize_scalar
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import log_softmax

from fastconv.learn._base import Classifier, check_real
from fastconv.learn._blocks import slices

# The largest system that is factored: two float64 matrices of this order take 1 GB.
_MAX_ORDER = 8192
_BLOCK_VALUES = 1 << 24
_SKETCH_RANK = 768
# Leave-one-out scores of this many samples rank penalties well enough, at a fraction of a fit's cost.
_SCORED_ROWS = 4000
# Penalties are tried half a decade apart, in units of the number of features, starting near the usual best.
_PENALTY_STEPS, _FIRST_STEP = range(-6, 5), -2


class _Standardised:
    """A matrix with centred, scaled columns, produced a block at a time so that it is never copied whole."""

    def __init__(
        self, X: np.ndarray, subset: np.ndarray | None = None, scale: np.ndarray | None = None
    ) -> None:
        self.X, self.subset = X, subset
        self.shape = (len(X if subset is None else subset), X.shape[1])
        self.row_blocks = slices(self.shape[0], max(1, _BLOCK_VALUES // X.shape[1]))
        total = sum(self._raw(rows).sum(axis=0, dtype=np.float64) for rows in self.row_blocks)
        self.mean = np.asarray(total / self.shape[0], X.dtype)
        self.scale = self._deviations() if scale is None else scale

    def _raw(self, rows: slice | np.ndarray, columns: slice = slice(None)) -> np.ndarray:
        return self.X[rows if self.subset is None else self.subset[rows], columns]

    def _deviations(self) -> np.ndarray:
        centred = (self._raw(rows) - self.mean for rows in self.row_blocks)
        variance = sum(np.einsum("ij,ij->j", block, block, dtype=np.float64) for block in centred)
        variance = np.asarray(variance) / self.shape[0]
        # The offset keeps a feature that almost never fires from being scaled up to noise.
        offset = 0.01 * np.median(variance[variance > 0]) if variance.any() else 1.0
        return np.sqrt(variance + offset).astype(self.X.dtype)

    def block(self, rows: slice | np.ndarray = slice(None), columns: slice = slice(None)) -> np.ndarray:
        block = self._raw(rows, columns) - self.mean[columns]
        block /= self.scale[columns]
        return block

    def by_rows(self) -> Iterator[np.ndarray]:
        return (self.block(rows) for rows in self.row_blocks)

    def by_columns(self) -> Iterator[np.ndarray]:
        step = max(1, _BLOCK_VALUES // self.shape[0])
        return (self.block(columns=columns) for columns in slices(self.shape[1], step))

    def transposed_times(self, matrix: np.ndarray) -> np.ndarray:
        product = np.zeros((self.shape[1], matrix.shape[1]))
        for rows in self.row_blocks:
            product += self.block(rows).T @ matrix[rows].astype(self.X.dtype)
        return product

    def gram_times(self, matrix: np.ndarray) -> np.ndarray:
        product, matrix = np.zeros(matrix.shape), matrix.astype(self.X.dtype)
        for block in self.by_rows():
            product += block.T @ (block @ matrix)
        return product


class _Solution(NamedTuple):
    loss: float  # of the calibrated leave-one-out probabilities
    accuracy: float
    sharpness: float
    penalty: float
    values: np.ndarray  # one row a sample if the problem is wide, else one row a feature


class _Problem:
    """Ridge regression onto one-hot labels, through the smaller of the two Gram matrices."""

    def __init__(self, Z: _Standardised, onehot: np.ndarray) -> None:
        self.Z, self.onehot, self.centred = Z, onehot, onehot - onehot.mean(axis=0)
        self.wide = Z.shape[1] >= Z.shape[0]
        self.gram = np.zeros((min(Z.shape),) * 2)
        for block in Z.by_columns() if self.wide else Z.by_rows():
            self.gram += block @ block.T if self.wide else block.T @ block
        self.right_side = self.centred if self.wide else Z.transposed_times(self.centred)

    def solve(self, penalty: float) -> _Solution:
        shifted = self.gram.T.copy(order="F")
        shifted[np.diag_indices_from(shifted)] += penalty
        factor = cholesky(shifted, lower=True, overwrite_a=True, check_finite=False)
        values = cho_solve((factor, True), self.right_side, check_finite=False)
        # Leaving a sample out divides its residual by one minus its leverage; the intercept's is 1 / n.
        n = len(self.onehot)
        if self.wide:
            rows = np.arange(n)
            inverse = lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
            residual, slack = penalty * values, penalty * np.einsum("ij,ij->j", inverse, inverse)
        else:
            rows = _spread(n, _SCORED_ROWS)
            block = self.Z.block(rows)
            residual = self.centred[rows] - block @ values
            whitened = solve_triangular(factor.astype(block.dtype), block.T, lower=True, check_finite=False)
            slack = 1 - np.einsum("ij,ij->j", whitened, whitened, dtype=np.float64)
        scores = self.onehot[rows] - residual / np.maximum(slack - 1 / n, 1e-9)[:, None]
        return _Solution(*_calibrate(scores, self.onehot[rows]), penalty, values)

    def best(self) -> _Solution:
        """Walk downhill over the penalties."""
        at = cache(lambda step: self.solve(self.Z.shape[1] * 10 ** (step / 2)))
        step = _FIRST_STEP
        for direction in (-1, 1):
            while step + direction in _PENALTY_STEPS and at(step + direction).loss < at(step).loss - 1e-4:
                step += direction
        return at(step)

    def weights(self, solution: _Solution) -> np.ndarray:
        return self.Z.transposed_times(solution.values) if self.wide else solution.values


def _spread(n: int, limit: int) -> np.ndarray:
    """Up to `limit` of n indices: scattered, as labels may be sorted or periodic, but the same every time."""
    return np.sort(np.random.default_rng(0).permutation(n)[:limit])


def _calibrate(scores: np.ndarray, onehot: np.ndarray) -> tuple[float, float, float]:
    """The log loss and accuracy of `scores` under the best multiplier, and that multiplier."""
    # Platt's smoothing: n right answers justify a confidence of about 1 - 1 / n, not certainty.
    n, n_classes = onehot.shape
    truth = (onehot * n + 1 / n_classes) / (n + 1)

    def loss(log_sharpness: float) -> float:
        return -float(np.vdot(truth, log_softmax(np.exp(log_sharpness) * scores, axis=1))) / n

    found = minimize_scalar(loss, bounds=(-2, 7), method="bounded", options={"xatol": 1e-3})
    accuracy = np.mean(scores.argmax(axis=1) == onehot.argmax(axis=1))
    return float(found.fun), float(accuracy), float(np.exp(found.x))


def _conjugate_gradients(
    Z: _Standardised, onehot: np.ndarray, penalty: float, start: np.ndarray
) -> np.ndarray:
    """Ridge weights for a problem too large to factor."""
    # Neighbouring features are so alike that a few directions dwarf the rest. A random sketch (Nyström's
    # approximation) finds them, and damping them saves most of the iterations.
    probes = np.random.default_rng(0).standard_normal((Z.shape[1], min(_SKETCH_RANK, Z.shape[1])))
    sketch = Z.gram_times(probes)
    scales, axes = np.linalg.eigh(probes.T @ sketch)
    kept = scales > 1e-6 * scales[-1]
    sketch = sketch @ (axes[:, kept] / np.sqrt(scales[kept]))
    variances, axes = np.linalg.eigh(sketch.T @ sketch)
    directions = sketch @ (axes / np.sqrt(variances))
    damping = 1 - (variances[:1] + penalty) / (variances + penalty)

    def operator(function: Callable[[np.ndarray], np.ndarray]) -> LinearOperator:
        return LinearOperator((start.size,) * 2, lambda w: function(w.reshape(start.shape)), dtype=float)

    solution, _ = cg(
        operator(lambda w: Z.gram_times(w) + penalty * w),
        Z.transposed_times(onehot - onehot.mean(axis=0)).ravel(),
        start.ravel(),
        M=operator(lambda w: w - directions @ (damping[:, None] * (directions.T @ w))),
        rtol=1e-5,
        maxiter=500,
    )
    return solution.reshape(start.shape)


class CalibratedRidgeClassifier(Classifier):
    """Least squares on standardised features, with probabilities.

    Exact leave-one-out predictions on the training data choose the penalty, and the multiplier that turns
    scores into probabilities. The features are never copied. With more than 8,192 of both samples and
    features, those choices are made on 8,192 samples, and conjugate gradients then fit all of them.

    Parameters
    ----------
    alpha : the penalty on the standardised weights, or None to choose it.

    Attributes
    ----------
    coef_, intercept_ : (n_classes, n_features) and (n_classes,), giving logits from the raw features.
    alpha_ : the penalty used.
    loo_accuracy_, loo_loss_ : leave-one-out accuracy and log loss on the training data.
    """

    def __init__(self, alpha: float | None = None) -> None:
        self.alpha = alpha

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        if self.alpha is not None:
            check_real(alpha=self.alpha)
            if self.alpha == 0:
                raise ValueError("alpha must be positive, or None to choose it")
        data, targets = self._training_set(X, y)
        onehot = (targets[:, None] == np.arange(len(self.classes_))).astype(np.float64)
        Z = _Standardised(data)
        subset = _spread(len(data), _MAX_ORDER) if min(data.shape) > _MAX_ORDER else None
        if subset is None:
            problem = _Problem(Z, onehot)
        else:
            problem = _Problem(_Standardised(data, subset, Z.scale), onehot[subset])
        solution = problem.best() if self.alpha is None else problem.solve(self.alpha)
        weights = problem.weights(solution)
        del problem
        if subset is not None:
            weights = _conjugate_gradients(Z, onehot, solution.penalty, weights)
        self.coef_ = solution.sharpness * weights.T / Z.scale
        self.intercept_ = solution.sharpness * onehot.mean(axis=0) - self.coef_ @ Z.mean
        self.alpha_, self.loo_accuracy_, self.loo_loss_ = solution.penalty, solution.accuracy, solution.loss
        return self

    def _logits(self, X: np.ndarray) -> np.ndarray:
        return X @ self.coef_.T.astype(X.dtype) + self.intercept_
