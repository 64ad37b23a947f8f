"""Softmax regression, alone or on top of stacked autoencoders."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state

from fastconv._io.weights import ClassWeight
from fastconv.learn._base import Classifier, Seed, check_count, check_real
from fastconv.learn._blocks import block_sums
from fastconv.learn._layers import CrossEntropyCost, sigmoid_layer
from fastconv.learn._lbfgs import lbfgs
from fastconv.learn.autoencoder import SparseAutoencoder


class SoftmaxClassifier(Classifier):
    """Minimises mean cross-entropy plus ``weight_decay / 2 * sum(coef_²)`` by full-batch L-BFGS.

    Parameters
    ----------
    weight_decay : penalty on the squared weights; the intercept is free.
    max_iter : L-BFGS iterations.
    fit_intercept : False gives the UFLDL exercise's model, which has none.
    class_weight : "balanced", or a dict of factors on each class's samples.

    Attributes
    ----------
    coef_, intercept_ : (n_classes, n_features) and (n_classes,).
    loss_, loss_curve_, n_iter_ : the final cost, the cost after each iteration, and their number.
    """

    def __init__(
        self,
        weight_decay: float = 1e-4,
        max_iter: int = 200,
        fit_intercept: bool = True,
        class_weight: ClassWeight = None,
    ) -> None:
        self.weight_decay = weight_decay
        self.max_iter = max_iter
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        check_count(max_iter=self.max_iter)
        check_real(weight_decay=self.weight_decay)
        data, targets, weights = self._training_set(X, y, sample_weight, self.class_weight)
        start = [np.zeros((data.shape[1], len(self.classes_))), np.zeros(len(self.classes_))]
        with block_sums(len(data)) as total:
            cost = CrossEntropyCost(data, targets, total, self.weight_decay, self.fit_intercept, weights)
            found = lbfgs(cost, start, self.max_iter, "Softmax")
        self.coef_, self.intercept_ = (array.T.copy() for array in found.parameters)
        self._record(found)
        return self

    def _logits(self, X: np.ndarray) -> np.ndarray:
        return X @ self.coef_.T.astype(X.dtype) + self.intercept_


class StackedAutoencoderClassifier(Classifier):
    """Sparse autoencoders trained layer by layer, a softmax on top, then backpropagation through them all.

    Parameters
    ----------
    hidden : units in each layer.
    fine_tune : whether to finish by training all layers together on the labels.
    sparsity, beta, weight_decay : the autoencoders' penalties; see `SparseAutoencoder`. A layer that
        explains under a third of its input's variance is retrained with a tenth of the decay, at most twice.
    softmax_decay : penalty on the softmax weights, the only ones that decay during fine-tuning.
    max_iter : L-BFGS iterations of each stage.
    random_state : seeds the starting weights.

    Attributes
    ----------
    coefs_, intercepts_ : each layer's weight (inputs, outputs) and bias, the softmax last.
    loss_, loss_curve_, n_iter_ : of the last stage.
    """

    def __init__(
        self,
        hidden: Sequence[int] = (200, 200),
        fine_tune: bool = True,
        sparsity: float = 0.1,
        beta: float = 3.0,
        weight_decay: float = 3e-3,
        softmax_decay: float = 1e-4,
        max_iter: int = 400,
        random_state: Seed = None,
    ) -> None:
        self.hidden = hidden
        self.fine_tune = fine_tune
        self.sparsity = sparsity
        self.beta = beta
        self.weight_decay = weight_decay
        self.softmax_decay = softmax_decay
        self.max_iter = max_iter
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        if np.ndim(self.hidden) != 1:
            raise ValueError(f"hidden must list each layer's size, such as (200, 200), got {self.hidden!r}")
        check_count(**{f"hidden[{layer}]": size for layer, size in enumerate(self.hidden)})
        check_real(softmax_decay=self.softmax_decay, weight_decay=self.weight_decay)
        data, targets, _ = self._training_set(X, y)
        rng = check_random_state(self.random_state)
        parameters, features = [], data
        for size in self.hidden:
            layer = self._pretrain(features, size, rng)
            parameters += [layer.components_.T, layer.intercept_]
            features = sigmoid_layer(features, *parameters[-2:])
        top = SoftmaxClassifier(self.softmax_decay, self.max_iter).fit(features, targets)
        parameters += [top.coef_.T, top.intercept_]
        self.loss_, self.loss_curve_, self.n_iter_ = top.loss_, top.loss_curve_, top.n_iter_
        if self.fine_tune:
            with block_sums(len(data)) as total:
                cost = CrossEntropyCost(data, targets, total, self.softmax_decay, fit_intercept=True)
                found = lbfgs(cost, parameters, self.max_iter, "Fine-tuning")
            parameters = found.parameters
            self._record(found)
        self.coefs_, self.intercepts_ = parameters[0::2], parameters[1::2]
        return self

    def _pretrain(self, X: np.ndarray, size: int, rng: np.random.RandomState) -> SparseAutoencoder:
        decoder = "sigmoid" if X.min() >= 0 and X.max() <= 1 else "linear"  # a sigmoid stays inside [0, 1]
        sample = X[:: len(X) // 2000 + 1]
        # A narrow layer's output varies so little that decay can zero the next layer, for good.
        for decay in self.weight_decay / np.array([1, 10, 100]):
            layer = SparseAutoencoder(size, self.sparsity, self.beta, decay, decoder, self.max_iter, rng).fit(
                X
            )
            error = np.asarray(layer.inverse_transform(layer.transform(sample))) - sample
            if np.mean(error**2) <= 2 / 3 * sample.var(axis=0).mean():
                break
        return layer

    def _logits(self, X: np.ndarray) -> np.ndarray:
        for weight, bias in zip(self.coefs_[:-1], self.intercepts_[:-1], strict=True):
            X = sigmoid_layer(X, weight, bias)
        return X @ self.coefs_[-1].astype(X.dtype) + self.intercepts_[-1]
