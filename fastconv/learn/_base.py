"""What the estimators share: argument checks, input validation and a classifier's predictions."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from fastconv._core.arrays import on_host
from fastconv._io.weights import ClassWeight, combined_weights
from fastconv.learn._lbfgs import Minimum

FLOATS = [np.float64, np.float32]  # anything else is converted to the first

Seed = int | np.random.RandomState | None


def check_count(**values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
            raise ValueError(f"{name} must be a positive integer, got {value!r}")


def check_real(**values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, Real) or not 0 <= float(value) < np.inf:
            raise ValueError(f"{name} must be a finite number that is not negative, got {value!r}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not isinstance(value, str | bool | np.bool_ | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


class Estimator(BaseEstimator):
    """An estimator over float32 or float64 samples in rows."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if tags.transformer_tags:
            tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _training_samples(self, X: ArrayLike) -> np.ndarray:
        return validate_data(self, on_host(X, "X"), dtype=FLOATS, order="C")

    def _samples(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, on_host(X, "X"), dtype=FLOATS, reset=False)

    def _record(self, found: Minimum) -> None:
        self.loss_, self.loss_curve_, self.n_iter_ = found.loss, found.loss_curve, len(found.loss_curve)


class Classifier(ClassifierMixin, Estimator):
    """A classifier whose probabilities are the softmax of `_logits`."""

    def _logits(self, X: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _training_set(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        class_weight: ClassWeight = None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Set `classes_`, and return the samples, each one's index into it, and each one's weight."""
        data, labels = validate_data(self, on_host(X, "X"), y, dtype=FLOATS, order="C")
        check_classification_targets(labels)
        weights = combined_weights(labels, sample_weight, class_weight)
        targets = np.zeros(len(labels), np.intp)
        classes, targets[weights > 0] = np.unique(labels[weights > 0], return_inverse=True)
        if len(classes) < 2:
            held = "labels hold" if weights.all() else "weights leave"
            raise ValueError(f"the {held} only one class ({classes[0]}); a classifier needs two or more")
        self.classes_ = classes
        return data, targets, weights

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """A score for each class; with two classes, one score that is positive for the second."""
        logits = self._logits(self._samples(X))
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def predict(self, X: ArrayLike) -> np.ndarray:
        best = self._logits(self._samples(X)).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        return softmax(self._logits(self._samples(X)), axis=1)

    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        return log_softmax(self._logits(self._samples(X)), axis=1)
