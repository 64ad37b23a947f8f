"""Ridge models that choose their own penalty, for the wide features that pooled filters give."""

from functools import partial
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import OptimizeResult, minimize_scalar
from scipy.special import log_softmax
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from fastconv._core.arrays import on_host
from fastconv._io.weights import ClassWeight, combined_weights
from fastconv.learn._base import FLOATS, Classifier, Estimator, check_real
from fastconv.learn._least_squares import distinct_rows, fit_ridge

# In half decades. Values, unlike labels, may be almost free of noise, or nothing else.
_CLASSIFIER_PENALTIES, _REGRESSOR_PENALTIES = range(-6, 5), range(-10, 9)


def _penalty(alpha: float | None, steps: range) -> float | range:
    if alpha is None:
        return steps
    check_real(alpha=alpha)
    if alpha == 0:
        raise ValueError("alpha must be positive, or None to choose it")
    return alpha


class _Calibration(NamedTuple):
    """The logits are `sharpness * scores + offsets`."""

    loss: float
    accuracy: float
    sharpness: float
    offsets: np.ndarray


def _calibrate(
    scores: np.ndarray, onehot: np.ndarray, weights: np.ndarray, favour: np.ndarray
) -> _Calibration:
    """The best multiplier on the scores, and the best multiple of `favour` to add to them.

    With more features than samples, weights alone hardly move a decision: each training sample is fitted
    either way, and new ones still go to the common classes. The offsets make up for that.
    """
    # Platt's smoothing: n right answers justify a confidence of about 1 - 1 / n, not certainty.
    n, n_classes = onehot.shape
    truth = (onehot * n + 1 / n_classes) / (n + 1) * (weights / weights.sum())[:, None]

    def sharpened(share: float) -> OptimizeResult:
        def loss(log_sharpness: float) -> float:
            logits = np.exp(log_sharpness) * scores + share * favour
            return -float(np.vdot(truth, log_softmax(logits, axis=1)))

        return minimize_scalar(loss, bounds=(-2, 7), method="bounded", options={"xatol": 1e-3})

    share = 0.0
    if np.ptp(favour) > 0.05:
        options = {"xatol": 0.02}
        share = minimize_scalar(
            lambda s: sharpened(s).fun, bounds=(0, 2), method="bounded", options=options
        ).x
    found = sharpened(share)
    sharpness, offsets = float(np.exp(found.x)), share * favour
    right = (sharpness * scores + offsets).argmax(axis=1) == onehot.argmax(axis=1)
    return _Calibration(float(found.fun), float(np.average(right, weights=weights)), sharpness, offsets)


class CalibratedRidgeClassifier(Classifier):
    """Least squares on standardised features, with probabilities.

    Exact leave-one-out predictions on the training data choose the penalty, and the multiplier that turns
    scores into probabilities. The features are never copied. With more than 8,192 of both samples and
    features, those choices are made on 8,192 samples, and conjugate gradients then fit all of them.

    Parameters
    ----------
    alpha : the penalty on the standardised weights, or None to choose it.
    class_weight : "balanced", or a dict of factors on each class's samples.

    Attributes
    ----------
    coef_, intercept_ : (n_classes, n_features) and (n_classes,), giving logits from the raw features.
    alpha_ : the penalty used.
    loo_accuracy_, loo_loss_ : leave-one-out accuracy and log loss on the training data, with its weights.
    """

    def __init__(self, alpha: float | None = None, class_weight: ClassWeight = None) -> None:
        self.alpha = alpha
        self.class_weight = class_weight

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        penalty = _penalty(self.alpha, _CLASSIFIER_PENALTIES)
        data, targets, weights = self._training_set(X, y, sample_weight, self.class_weight)
        rows, weights = distinct_rows(data, targets, weights)
        onehot = (targets[rows, None] == np.arange(len(self.classes_))).astype(np.float64)
        favour = np.log(weights @ onehot / onehot.sum(axis=0) / weights.mean())
        calibrate = partial(_calibrate, favour=favour)
        fit = fit_ridge(data, rows, onehot, weights, penalty, lambda *scored: calibrate(*scored).loss)
        self.loo_loss_, self.loo_accuracy_, sharpness, offsets = calibrate(*fit.scored)
        self.coef_, self.intercept_ = sharpness * fit.coef, sharpness * fit.intercept + offsets
        self.alpha_ = float(fit.alpha[0])
        return self

    def _logits(self, X: np.ndarray) -> np.ndarray:
        return X @ self.coef_.T.astype(X.dtype) + self.intercept_


def _squared_error(predicted: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.average((predicted - targets) ** 2, 0, weights)


class RidgeRegressor(MultiOutputMixin, RegressorMixin, Estimator):
    """Least squares on standardised features, for one target or several.

    Exact leave-one-out predictions choose a penalty for each target, so their units and their noise may
    differ. It scales as `CalibratedRidgeClassifier` does.

    Parameters
    ----------
    alpha : the penalty on the standardised weights, or None to choose it.

    Attributes
    ----------
    coef_, intercept_ : (n_targets, n_features) and (n_targets,), for the raw features.
    alpha_, loo_score_ : each target's penalty, and its leave-one-out R² on the training data.
    Where `y` has one axis, none of these has an axis of targets.
    """

    def __init__(self, alpha: float | None = None) -> None:
        self.alpha = alpha

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        penalty = _penalty(self.alpha, _REGRESSOR_PENALTIES)
        if np.ma.is_masked(y):
            raise ValueError("some targets are masked: leave those samples out")
        data, given = validate_data(self, on_host(X, "X"), y, dtype=FLOATS, order="C", multi_output=True)
        values = check_array(given, dtype=np.float64, ensure_2d=False, input_name="y").reshape(len(data), -1)
        rows, weights = distinct_rows(data, values, combined_weights(values, sample_weight))
        mean = np.average(values[rows], 0, weights)
        deviation = np.sqrt(_squared_error(mean, values[rows], weights))
        deviation[deviation == 0] = 1
        fit = fit_ridge(data, rows, (values[rows] - mean) / deviation, weights, penalty, _squared_error)
        each = 0 if given.ndim == 1 else slice(None)
        self.coef_ = (fit.coef * deviation[:, None])[each]
        self.intercept_ = (fit.intercept * deviation + mean)[each]
        self.alpha_, self.loo_score_ = fit.alpha[each], 1 - _squared_error(*fit.scored)[each]
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        # einsum sums in float64 without a float64 copy of the features.
        return np.einsum("ij,...j->i...", self._samples(X), self.coef_) + self.intercept_
