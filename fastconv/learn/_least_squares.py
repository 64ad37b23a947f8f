"""Weighted ridge regression on standardised features, with exact leave-one-out predictions."""

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import LinAlgError, cho_solve, cholesky, lapack, solve_triangular
from scipy.sparse.linalg import LinearOperator, cg

from fastconv.learn._blocks import slices

# The largest system that is factored: two float64 matrices of this order take 1 GB.
_MAX_ORDER = 8192
_BLOCK_VALUES = 1 << 24
_SKETCH_RANK = 768
# Leave-one-out scores of this many samples rank penalties well enough, at a fraction of a fit's cost.
_SCORED_ROWS = 4000
# Penalties are tried half a decade apart, in units of the number of features, starting near the usual best.
_FIRST_STEP = -2

# From leave-one-out predictions, their targets and their weights to a loss: one, or one for each target.
Loss = Callable[[np.ndarray, np.ndarray, np.ndarray], float | np.ndarray]


def distinct_rows(X: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows that count, with the weights of their exact copies added to their own.

    A copy would otherwise stand in for a sample that is left out, and reward learning it by heart.
    """
    first: dict[tuple[int, bytes], int] = {}
    merged = np.zeros(len(X))
    for row in np.flatnonzero(weights).tolist():
        twin = first.setdefault((zlib.crc32(X[row].data), y[row].tobytes()), row)
        merged[twin if twin != row and np.array_equal(X[twin], X[row]) else row] += weights[row]
    return np.flatnonzero(merged), merged[merged > 0]


class Standardised:
    """Some rows of a matrix with centred, scaled columns, each row times the root of its weight.

    It is produced a block at a time, so that the matrix is never copied whole.
    """

    def __init__(
        self, X: np.ndarray, subset: np.ndarray, weights: np.ndarray, scale: np.ndarray | None = None
    ) -> None:
        self.X, self.subset, self.weights = X, subset, weights
        self.roots = np.sqrt(weights)[:, None]
        self.shape = (len(subset), X.shape[1])
        self.row_blocks = slices(self.shape[0], max(1, _BLOCK_VALUES // X.shape[1]))
        self.mean = self._average(self._raw).astype(X.dtype)
        self.scale = self._deviations() if scale is None else scale

    def _raw(self, rows: slice | np.ndarray, columns: slice = slice(None)) -> np.ndarray:
        return self.X[rows if len(self.subset) == len(self.X) else self.subset[rows], columns]

    def _average(self, values: Callable[[slice], np.ndarray]) -> np.ndarray:
        sums = (np.einsum("i,ij->j", self.weights[rows], values(rows)) for rows in self.row_blocks)
        return np.asarray(sum(sums)) / self.weights.sum()

    def _deviations(self) -> np.ndarray:
        variance = self._average(lambda rows: np.square(self._raw(rows) - self.mean, dtype=np.float64))
        # The offset keeps a feature that almost never fires from being scaled up to noise.
        offset = 0.01 * np.median(variance[variance > 0]) if variance.any() else 1.0
        return np.sqrt(variance + offset).astype(self.X.dtype)

    def block(self, rows: slice | np.ndarray = slice(None), columns: slice = slice(None)) -> np.ndarray:
        block = self._raw(rows, columns) - self.mean[columns]
        block /= self.scale[columns]
        if (self.roots != 1).any():
            block *= self.roots[rows].astype(block.dtype)
        return block

    def centred(self, targets: np.ndarray) -> np.ndarray:
        return (targets - np.average(targets, 0, self.weights)) * self.roots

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
    """Each field has a column, or a value, for each target."""

    values: np.ndarray  # one row a sample if the problem is wide, else one row a feature
    left_out: np.ndarray  # the prediction for each scored row by a fit to all others
    penalty: np.ndarray
    loss: np.ndarray


class _Problem:
    """Works through the smaller of the two Gram matrices."""

    def __init__(self, Z: Standardised, targets: np.ndarray, loss: Loss) -> None:
        self.Z, self.targets, self.centred, self.loss = Z, targets, Z.centred(targets), loss
        self.wide = Z.shape[1] >= Z.shape[0]
        self.scored, self.scored_weights = _spread(Z.weights, Z.shape[0] if self.wide else _SCORED_ROWS)
        self.gram = np.zeros((min(Z.shape),) * 2)
        for block in Z.by_columns() if self.wide else Z.by_rows():
            self.gram += block @ block.T if self.wide else block.T @ block
        self.right_side = self.centred if self.wide else Z.transposed_times(self.centred)

    def solve(self, penalty: float) -> _Solution:
        shifted = self.gram.T.copy(order="F")
        shifted[np.diag_indices_from(shifted)] += penalty
        factor = cholesky(shifted, lower=True, overwrite_a=True, check_finite=False)
        values = cho_solve((factor, True), self.right_side, check_finite=False)
        rows, weights = self.scored, self.Z.weights
        if self.wide:
            inverse = lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
            residual, slack = penalty * values, penalty * np.einsum("ij,ij->j", inverse, inverse)
        else:
            block = self.Z.block(rows)
            residual = self.centred[rows] - block @ values
            whitened = solve_triangular(factor.astype(block.dtype), block.T, lower=True, check_finite=False)
            slack = 1 - np.einsum("ij,ij->j", whitened, whitened, dtype=np.float64)
        # Leaving a sample out divides its residual by one minus its leverage, the intercept's included.
        slack = np.maximum(slack - weights[rows] / weights.sum(), 1e-9)
        left_out = self.targets[rows] - residual / self.Z.roots[rows] / slack[:, None]
        each = np.ones(values.shape[1])
        loss = self.loss(left_out, self.targets[rows], self.scored_weights)
        return _Solution(values, left_out, penalty * each, loss * each)

    def best(self, steps: range) -> _Solution:
        """Walk downhill over the penalties, for as long as any target gains."""
        best = first = self.solve(self.Z.shape[1] * 10 ** (_FIRST_STEP / 2))
        for direction in (-1, 1):
            step, walking = _FIRST_STEP + direction, best.penalty == first.penalty
            while step in steps and walking.any():
                try:
                    found = self.solve(self.Z.shape[1] * 10 ** (step / 2))
                except LinAlgError:  # the penalty is lost in the round-off of float32 features
                    break
                walking &= found.loss < best.loss - 1e-4 * np.minimum(best.loss * 10, 1)
                best = _Solution(*(np.where(walking, *pair) for pair in zip(found, best, strict=True)))
                step += direction
        return best

    def coefficients(self, solution: _Solution) -> np.ndarray:
        return self.Z.transposed_times(solution.values) if self.wide else solution.values


def _spread(weights: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Up to `limit` rows, and the weights with which they stand for all.

    They are scattered, as labels may be sorted or periodic, but the same every time. Heavy rows are likelier
    to be drawn, so that a rare class with a large weight is not missed.
    """
    if len(weights) <= limit:
        return np.arange(len(weights)), weights
    ranks = (np.argsort(np.random.default_rng(0).permutation(len(weights))) + 1) / len(weights)
    order = np.argsort(ranks / weights, kind="stable")
    rows = np.sort(order[:limit])
    drawn = np.maximum(weights[rows], weights[order[limit]] / ranks[order[limit]])
    return rows, drawn / drawn.mean()


def _conjugate_gradients(
    Z: Standardised, targets: np.ndarray, penalty: np.ndarray, start: np.ndarray
) -> np.ndarray:
    """The coefficients of a problem too large to factor."""
    # Neighbouring features are so alike that a few directions dwarf the rest. A random sketch (Nyström's
    # approximation) finds them, and damping them saves most of the iterations.
    probes = np.random.default_rng(0).standard_normal((Z.shape[1], min(_SKETCH_RANK, Z.shape[1])))
    sketch = Z.gram_times(probes)
    scales, axes = np.linalg.eigh(probes.T @ sketch)
    kept = scales > 1e-6 * scales[-1]
    sketch = sketch @ (axes[:, kept] / np.sqrt(scales[kept]))
    variances, axes = np.linalg.eigh(sketch.T @ sketch)
    directions = sketch @ (axes / np.sqrt(variances))
    damping = 1 - (variances[:1, None] + penalty) / (variances[:, None] + penalty)

    def operator(function: Callable[[np.ndarray], np.ndarray]) -> LinearOperator:
        return LinearOperator((start.size,) * 2, lambda w: function(w.reshape(start.shape)), dtype=float)

    solution, _ = cg(
        operator(lambda w: Z.gram_times(w) + penalty * w),
        Z.transposed_times(Z.centred(targets)).ravel(),
        start.ravel(),
        M=operator(lambda w: w - directions @ (damping * (directions.T @ w))),
        rtol=1e-5,
        maxiter=500,
    )
    return solution.reshape(start.shape)


class Fit(NamedTuple):
    coef: np.ndarray  # (targets, features), for the raw features
    intercept: np.ndarray
    alpha: np.ndarray
    scored: tuple[np.ndarray, np.ndarray, np.ndarray]  # what the loss was given at that penalty


def fit_ridge(
    X: np.ndarray,
    rows: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    alpha: float | range,
    loss: Loss,
) -> Fit:
    """Fit those rows, each with a row of `targets` and a weight. `alpha` is a penalty, or steps to try."""
    unit = weights.mean()
    Z = Standardised(X, rows, weights / unit)
    if too_large := min(Z.shape) > _MAX_ORDER:
        some, their_weights = _spread(Z.weights, _MAX_ORDER)
        problem = _Problem(Standardised(X, rows[some], their_weights, Z.scale), targets[some], loss)
    else:
        problem = _Problem(Z, targets, loss)
    solution = problem.best(alpha) if isinstance(alpha, range) else problem.solve(alpha / unit)
    scored = solution.left_out, problem.targets[problem.scored], problem.scored_weights
    coefficients = problem.coefficients(solution)
    del problem
    if too_large:
        coefficients = _conjugate_gradients(Z, targets, solution.penalty, coefficients)
    coef = coefficients.T / Z.scale
    return Fit(coef, np.average(targets, 0, weights) - coef @ Z.mean, solution.penalty * unit, scored)
