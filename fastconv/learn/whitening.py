"""ZCA whitening."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from fastconv._core.arrays import on_host
from fastconv.learn._base import FLOATS, Estimator, check_real
from fastconv.learn._blocks import BLOCK_ROWS, slices


class ZCA(OneToOneFeatureMixin, TransformerMixin, Estimator):
    """Decorrelates features while keeping each as close as possible to what it was.

    With the covariance ``U diag(s) Uᵀ`` (divided by the number of samples), a sample x becomes
    ``U diag(1 / sqrt(s + epsilon)) Uᵀ (x - mean)``.

    Parameters
    ----------
    epsilon : added to each variance, so that the faintest directions, mostly noise, are not blown up.
        With 0, directions in which the data do not vary are dropped.

    Attributes
    ----------
    mean_, whitening_ : (n_features,) and (n_features, n_features), as `fold_whitening` takes them.
    """

    def __init__(self, epsilon: float = 0.1) -> None:
        self.epsilon = epsilon

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        check_real(epsilon=self.epsilon)
        data = self._training_samples(X)
        self.mean_ = data.mean(axis=0, dtype=np.float64)
        centred = (data[rows] - self.mean_ for rows in slices(len(data), 8 * BLOCK_ROWS))
        variances, axes = np.linalg.eigh(sum(block.T @ block for block in centred) / len(data))
        variances = np.maximum(variances, 0) + self.epsilon
        round_off = variances.max() * max(len(variances) * np.finfo(float).eps, np.finfo(data.dtype).eps ** 2)
        varies = variances > (0 if self.epsilon else round_off)
        self.whitening_ = axes[:, varies] / np.sqrt(variances[varies]) @ axes[:, varies].T
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        data = self._samples(X)
        return (data - self.mean_.astype(data.dtype)) @ self.whitening_.astype(data.dtype)

    def inverse_transform(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        data = check_array(on_host(X, "X"), dtype=FLOATS)
        return (data @ np.linalg.pinv(self.whitening_, hermitian=True) + self.mean_).astype(data.dtype)
