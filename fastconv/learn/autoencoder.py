"""The sparse autoencoder of the UFLDL tutorial."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted

from fastconv._core import machine
from fastconv._core.arrays import aligned_empty, dense, on_host
from fastconv._core.extension import kernels
from fastconv._core.window import ceil_div
from fastconv.learn._base import FLOATS, Estimator, Seed, check_choice, check_count, check_real
from fastconv.learn._blocks import BlockSum, block_sums
from fastconv.learn._layers import sigmoid_layer
from fastconv.learn._lbfgs import lbfgs

_KERNEL_ROWS = 120  # that the kernel takes at a time


class AutoencoderCost:
    """The cost and its gradients at (encoder weight, encoder bias, decoder weight, decoder bias).

    Weights are (inputs, outputs). The sparsity penalty needs every row's activations before any gradient, so
    there are two passes, and the activations are kept between them.
    """

    def __init__(
        self,
        X: np.ndarray,
        total: BlockSum,
        n_hidden: int,
        sparsity: float,
        beta: float,
        weight_decay: float,
        decoder: str,
    ) -> None:
        self.X, self.total = dense(X, X.dtype), total
        self.sparsity, self.beta, self.weight_decay, self.decoder = sparsity, beta, weight_decay, decoder
        self.isa, self.lanes = machine.active.isa, machine.active.vector_bytes // X.itemsize
        self.hidden = aligned_empty((len(X), self._whole_vectors(n_hidden)), X.dtype)

    def _whole_vectors(self, length: int) -> int:
        return ceil_div(length, self.lanes) * self.lanes

    def _zeros(self, *shape: int) -> np.ndarray:
        """With rows as the kernel needs them."""
        zeros = aligned_empty((*shape[:-1], self._whole_vectors(shape[-1])), self.X.dtype)
        zeros.fill(0)
        return zeros

    def _padded(self, values: np.ndarray) -> np.ndarray:
        padded = self._zeros(len(values))
        padded[: len(values)] = values
        return padded

    def __call__(self, parameters: Sequence[np.ndarray]) -> tuple[float, list[np.ndarray]]:
        w1, b1, w2, b2 = parameters
        penalty, penalty_slope = self._sparsity_penalty(self._encode(w1, b1))
        squares, dw1, db1, dw2, db2 = (term / len(self.X) for term in self._decode(w2, b2, penalty_slope))
        decay = self.weight_decay
        cost = squares / 2 + decay / 2 * (np.vdot(w1, w1) + np.vdot(w2, w2)) + penalty
        return float(cost), [dw1 + decay * w1, db1, dw2 + decay * w2, db2]

    def _encode(self, w1: np.ndarray, b1: np.ndarray) -> np.ndarray:
        """Fill `self.hidden`, and return each unit's mean activation."""
        layer = np.ascontiguousarray(w1, self.X.dtype), self._padded(b1)

        def terms(rows: slice) -> list[np.ndarray]:
            sums = self._zeros(len(b1))
            kernels.autoencoder_pass(self.X[rows], self.hidden[rows], *layer, sums, isa=self.isa)
            return [sums]

        return self.total(terms)[0][: len(b1)] / len(self.X)

    def _sparsity_penalty(self, mean: np.ndarray) -> tuple[float, np.ndarray]:
        # A line search may overshoot until a unit is always off or on; the cost must stay finite there.
        tiny = float(np.finfo(self.X.dtype).eps)
        mean, target = np.clip(mean, tiny, 1 - tiny), self.sparsity
        divergence = target * np.log(target / mean) + (1 - target) * np.log((1 - target) / (1 - mean))
        return self.beta * divergence.sum(), self.beta * ((1 - target) / (1 - mean) - target / mean)

    def _decode(self, w2: np.ndarray, b2: np.ndarray, penalty_slope: np.ndarray) -> list[np.ndarray]:
        """The squared error and the four gradients without decay, summed over all rows."""
        units, visible = w2.shape
        weight, backward = (np.ascontiguousarray(matrix, self.X.dtype) for matrix in (w2, w2.T))
        bias, slope = self._padded(b2), self._padded(penalty_slope)

        def terms(rows: slice) -> list[Any]:
            dw1, db1, dw2, db2 = (
                self._zeros(*shape) for shape in (backward.shape, [units], w2.shape, [visible])
            )
            squares = kernels.autoencoder_pass(
                self.X[rows],
                self.hidden[rows],
                weight,
                bias,
                db1,
                isa=self.isa,
                backward=backward,
                slope=slope,
                squashes=self.decoder == "sigmoid",
                visible_sums=db2,
                encoder_gradient=dw1,
                decoder_gradient=dw2,
            )
            return [squares, dw1, db1, dw2, db2]

        squares, dw1, db1, dw2, db2 = self.total(terms)
        return [squares, dw1[:, :units], db1[:units], dw2[:, :visible], db2[:visible]]


def row_blocks(n_rows: int) -> AbstractContextManager[BlockSum]:
    """Each block packs the weights and adds its gradients up, so a large set has long ones."""
    return block_sums(n_rows, _KERNEL_ROWS * min(max(n_rows // (24 * _KERNEL_ROWS), 4), 32))


class SparseAutoencoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """One sigmoid hidden layer, trained by full-batch L-BFGS to reproduce its input with few active units.

    The cost is ``sum(error²) / (2 m) + weight_decay / 2 * sum(weights²) + beta * sum(KL(sparsity, mean
    activation))`` over m samples. float32 input is trained in float32, at twice the speed.

    Parameters
    ----------
    n_hidden : number of hidden units.
    sparsity : the mean activation that each unit is pushed towards.
    beta : weight of the sparsity penalty.
    weight_decay : penalty on the squared weights of both layers.
    decoder : "linear" for data of any range, "sigmoid" for data in [0, 1].
    max_iter : L-BFGS iterations.
    random_state : seeds the starting weights.

    Attributes
    ----------
    components_, intercept_ : the encoder, (n_hidden, n_features) and (n_hidden,).
    decoder_components_, decoder_intercept_ : the decoder, (n_features, n_hidden) and (n_features,).
    loss_, loss_curve_, n_iter_ : the final cost, the cost after each iteration, and their number.
    """

    def __init__(
        self,
        n_hidden: int = 400,
        sparsity: float = 0.035,
        beta: float = 5.0,
        weight_decay: float = 3e-3,
        decoder: str = "linear",
        max_iter: int = 400,
        random_state: Seed = None,
    ) -> None:
        self.n_hidden = n_hidden
        self.sparsity = sparsity
        self.beta = beta
        self.weight_decay = weight_decay
        self.decoder = decoder
        self.max_iter = max_iter
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        check_count(n_hidden=self.n_hidden, max_iter=self.max_iter)
        check_real(beta=self.beta, weight_decay=self.weight_decay, sparsity=self.sparsity)
        check_choice("decoder", self.decoder, ("linear", "sigmoid"))
        if not 0 < self.sparsity < 1:
            raise ValueError(f"sparsity must lie strictly between 0 and 1, got {self.sparsity}")
        data = self._training_samples(X)
        visible, hidden = data.shape[1], self.n_hidden
        rng, radius = check_random_state(self.random_state), np.sqrt(6 / (hidden + visible + 1))
        start = [
            rng.uniform(-radius, radius, (visible, hidden)),
            np.zeros(hidden),
            rng.uniform(-radius, radius, (hidden, visible)),
            np.zeros(visible),
        ]
        with row_blocks(len(data)) as total:
            cost = AutoencoderCost(
                data, total, hidden, self.sparsity, self.beta, self.weight_decay, self.decoder
            )
            found = lbfgs(cost, start, self.max_iter, "Autoencoder")
        self.components_, self.intercept_, self.decoder_components_, self.decoder_intercept_ = (
            array.T.copy() for array in found.parameters
        )
        self._record(found)
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """The hidden activations, (n_samples, n_hidden)."""
        return sigmoid_layer(self._samples(X), self.components_.T, self.intercept_)

    def inverse_transform(self, X: ArrayLike) -> np.ndarray:
        """Decode hidden activations."""
        check_is_fitted(self)
        hidden, weight = check_array(on_host(X, "X"), dtype=FLOATS), self.decoder_components_.T
        if self.decoder == "sigmoid":
            return sigmoid_layer(hidden, weight, self.decoder_intercept_)
        return hidden @ weight.astype(hidden.dtype) + self.decoder_intercept_.astype(hidden.dtype)

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)
