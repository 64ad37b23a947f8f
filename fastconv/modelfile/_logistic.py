"""Logistic models whose probabilities newer releases of scikit-learn no longer compute."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_expit, softmax
from sklearn.linear_model import LogisticRegression


class LinkedLogisticRegression(LogisticRegression):
    """Gives the probabilities that the saved model gave. Fitted again, it is an ordinary one."""

    saved_as = LogisticRegression
    _link: str | None = None

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: Any = None) -> Self:
        super().fit(X, y, sample_weight)
        self._link = None
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        if self._link is None:
            return super().predict_proba(X)
        scores = self.decision_function(X)
        return softmax(np.c_[-scores, scores] if scores.ndim == 1 else log_expit(scores), axis=1)
