"""Features from a bank of filters learned without labels."""

import math
import sys
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.utils import Tags, check_consistent_length, check_random_state
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted

import fastconv as fc
from fastconv._io.pixels import full_scale
from fastconv._io.progress import progress_bar
from fastconv.learn._base import Seed, check_choice, check_count, check_real
from fastconv.learn._blocks import slices
from fastconv.learn._dictionaries import gaussian_filters, patch_filters, spherical_kmeans
from fastconv.learn._images import as_images, batch_size, read_batch, unit_batch
from fastconv.learn.autoencoder import SparseAutoencoder
from fastconv.learn.patches import kernel_shape, normalize_patches, sample_patches
from fastconv.learn.ridge import CalibratedRidgeClassifier
from fastconv.learn.whitening import ZCA

_METHODS = ("autoencoder", "kmeans", "patches", "gaussian")
_VARIANCE_OFFSET = 10 / 255**2  # Coates, Lee and Ng's 10, for pixels in [0, 1]
# Images whose brightest pixel lies in this range, standardised ones included, suit the default settings.
_DIMMEST_PEAK, _BRIGHTEST_PEAK = 0.25, 8.0
_FEATURE_VALUES = 1 << 22
_PROBE_IMAGES, _PROBE_FILTERS = 2000, 64


class ConvFeatures(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Learns filters from patches, and turns each image into their pooled responses.

    Whitening is folded into the filters, so one fused `FilterBank` call does all the work. Images are read a
    batch at a time from any sliceable array; a Dask array gives a lazy result. uint8 and uint16 pixels are
    scaled to [0, 1], and (N, H, W) is a batch of grey images.

    Parameters
    ----------
    n_filters, kernel_size : how many filters, and their side or (height, width).
    filters : "autoencoder" (UFLDL), "kmeans" (Coates and Ng), "patches" or "gaussian" (MOSAIKS); or a
        ready (weight, bias) pair for images in [0, 1], which overrides `n_filters` and `kernel_size`.
    activation, threshold, stride, pool, pool_grid : as in `conv2d`. The "auto" activation is "sigmoid" for
        autoencoder and ready filters, and "split_relu" for the others.
    normalize : the eps of patch normalisation, or None. "auto" is on where "split_relu" is.
    epsilon : of the ZCA whitening, or None for no whitening.
    sqrt : take the signed square root of the features, which helps a linear classifier.
    context : add this multiple of the mean over all regions to each region, last of all. A penalised
        classifier then prefers what an image holds to where it holds it, which helps when labels are few.
    mirror : average each image's features with those of its left-right mirror image. "auto" does so unless
        the labels given to `fit` depend on left and right, as digits do.
    n_patches : patches to learn from, or as many as the images have if that is fewer.
    max_iter : iterations of the autoencoder (400) or rounds of k-means (10).
    layout : "NHWC" or "NCHW".
    random_state : seeds the patches and the starting filters.

    Attributes
    ----------
    bank_ : the `FilterBank`, for float images in [0, 1].
    filters_ : (n_filters, channels, height, width), whitening included.
    image_shape_ : (height, width, channels) of the training images. `transform` takes other sizes too.
    white_ : what images other than uint8 and uint16 are divided by: 1, unless training showed raw counts.
    mirror_ : whether mirror images are averaged in.
    loss_curve_ : the cost at each iteration; empty for filters that are not optimised.
    """

    def __init__(
        self,
        n_filters: int = 400,
        kernel_size: int | tuple[int, int] = 8,
        filters: str | tuple[ArrayLike, ArrayLike | None] = "autoencoder",
        *,
        activation: str | None = "auto",
        threshold: float = 0.25,
        normalize: float | str | None = "auto",
        epsilon: float | None = 0.1,
        stride: int = 1,
        pool: str = "mean",
        pool_grid: int | tuple[int, int] = 3,
        sqrt: bool = False,
        context: float = 0.0,
        mirror: bool | str = False,
        n_patches: int = 100_000,
        max_iter: int | None = None,
        layout: str = "NHWC",
        random_state: Seed = None,
    ) -> None:
        self.n_filters = n_filters
        self.kernel_size = kernel_size
        self.filters = filters
        self.activation = activation
        self.threshold = threshold
        self.normalize = normalize
        self.epsilon = epsilon
        self.stride = stride
        self.pool = pool
        self.pool_grid = pool_grid
        self.sqrt = sqrt
        self.context = context
        self.mirror = mirror
        self.n_patches = n_patches
        self.max_iter = max_iter
        self.layout = layout
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def fit(self, X: Any, y: ArrayLike | None = None) -> Self:
        """Learn the filters. `y` matters only to ``mirror="auto"``."""
        self._check_parameters()
        images, shape = as_images(X, self.layout)
        ready = None if isinstance(self.filters, str) else self._ready_filters(shape[2])
        kernel = kernel_shape(self.kernel_size if ready is None else ready[0].shape[2:], images, self.layout)
        options = self._bank_options()
        blank = np.zeros([{"N": 1, **dict(zip("HWC", shape, strict=True))}[axis] for axis in self.layout])
        # The kernels check their own options; asking them now fails before the training, not after it.
        per_filter = fc.FilterBank(np.zeros((1, shape[2], *kernel)), **options)(blank).size

        rng = check_random_state(self.random_state)
        positions = images.shape[0] * (shape[0] - kernel[0] + 1) * (shape[1] - kernel[1] + 1)
        count = max(1, min(self.n_patches, positions))
        patches = sample_patches(images, kernel, count, layout=self.layout, random_state=rng)
        self.white_, gain = _exposure(patches, read_batch(images, slice(0, 1), self.layout).dtype)
        self.loss_curve_: list[float] = []
        if ready is None:
            patches *= gain / self.white_
            weight, bias = self._learn(patches, (shape[2], *kernel), options["normalize"], rng)
            if options["normalize"] is None:
                weight = weight * gain
            else:
                options["normalize"] /= gain**2
        else:
            weight, bias = ready
        del patches

        self.filters_ = weight.astype(np.float32)
        self.bank_ = fc.FilterBank(self.filters_, bias.astype(np.float32), **options)
        self.image_shape_, self.n_features_out_ = shape, per_filter * len(weight)
        self.mirror_ = self._mirroring_is_safe(images, y, rng) if self.mirror == "auto" else bool(self.mirror)
        return self

    def transform(self, X: Any) -> Any:
        """float32 features, (n_images, n_features_out_)."""
        check_is_fitted(self, "bank_")
        images, shape = as_images(X, self.layout)
        kernel_shape(self.filters_.shape[2:], images, self.layout)
        if shape[2] != self.image_shape_[2]:
            raise ValueError(
                f"the filters have {self.image_shape_[2]} channels, but images of {tuple(images.shape)} "
                f"have {shape[2]} in layout {self.layout}"
            )
        dask = sys.modules.get("dask.array")
        if dask is not None and isinstance(images, dask.Array):
            whole = images.rechunk(dict.fromkeys(range(1, images.ndim), -1))
            return whole.map_blocks(
                self._features,
                workers=1,  # Dask runs a block on every core already
                drop_axis=range(2, images.ndim),
                chunks=(whole.chunks[0], (self.n_features_out_,)),
                meta=np.empty((0, 0), np.float32),
            )
        with progress_bar("Features", images.shape[0]) as advance:
            return self._features(images, advance=advance)

    def feature_maps(self, image: ArrayLike) -> np.ndarray:
        """One image's activations before pooling, (maps, height, width)."""
        check_is_fitted(self, "bank_")
        batch = unit_batch(np.asarray(image)[None], slice(0, 1), self.layout, self.white_)
        options = {name: value for name, value in self.bank_.options.items() if not name.startswith("pool")}
        maps = fc.FilterBank(self.bank_.weight, self.bank_.bias, **options)(batch)
        return np.moveaxis(maps, self.layout.index("C"), 1)[0]

    @property
    def _n_features_out(self) -> int:
        return self.n_features_out_

    def _check_parameters(self) -> None:
        check_count(n_filters=self.n_filters, n_patches=self.n_patches)
        check_count(max_iter=1 if self.max_iter is None else self.max_iter)
        check_real(epsilon=self.epsilon or 0, context=self.context)
        check_choice("pool", self.pool, ("mean", "max", "sum"))
        check_choice("mirror", self.mirror, (False, True, "auto"))
        if not (isinstance(self.filters, tuple | list) and len(self.filters) == 2):
            check_choice("filters, unless a (weight, bias) pair,", self.filters, _METHODS)
        if self.pool_grid is None:
            raise ValueError("pool_grid must be a number of regions; 1 pools the whole image")

    def _ready_filters(self, channels: int) -> tuple[np.ndarray, np.ndarray]:
        weight, bias = np.asarray(self.filters[0]), self.filters[1]
        if weight.ndim != 4 or weight.shape[1] != channels:
            raise ValueError(
                f"images of {channels} channels need (K, {channels}, h, w) filters, got {weight.shape}"
            )
        return weight, np.zeros(len(weight)) if bias is None else np.asarray(bias)

    def _bank_options(self) -> dict[str, Any]:
        rectified = isinstance(self.filters, str) and self.filters != "autoencoder"
        activation = self.activation
        if activation == "auto":
            activation = "split_relu" if rectified else "sigmoid"
        normalize = self.normalize
        if normalize == "auto":
            normalize = _VARIANCE_OFFSET if rectified else None
        return {
            "activation": activation,
            "threshold": self.threshold if activation == "split_relu" else 0.0,
            "normalize": normalize,
            "stride": self.stride,
            "pool": self.pool,
            "pool_grid": self.pool_grid,
            "layout": self.layout,
        }

    def _learn(
        self, patches: np.ndarray, shape: tuple[int, ...], normalize: float | None, rng: np.random.RandomState
    ) -> tuple[np.ndarray, np.ndarray]:
        """The weight and bias for raw patches. Overwrites `patches`."""
        if normalize is not None:
            normalize_patches(patches, normalize)
        if self.epsilon is not None:
            zca = ZCA(self.epsilon).set_output(transform="default").fit(patches)
            for rows in slices(len(patches), 1 << 14):
                patches[rows] = zca.transform(patches[rows])
        bias = np.zeros(self.n_filters)
        if self.filters == "autoencoder":
            network = SparseAutoencoder(self.n_filters, max_iter=self.max_iter or 400, random_state=rng)
            network.fit(patches)
            weight, bias, self.loss_curve_ = network.components_, network.intercept_, network.loss_curve_
        elif self.filters == "kmeans":
            weight, self.loss_curve_ = spherical_kmeans(patches, self.n_filters, rng, self.max_iter or 10)
        else:
            draw = patch_filters if self.filters == "patches" else gaussian_filters
            weight = draw(patches, self.n_filters, rng)
        weight = weight.reshape(-1, *shape).astype(np.float64)
        return (
            (weight, bias)
            if self.epsilon is None
            else fc.fold_whitening(weight, bias, zca.whitening_, zca.mean_)
        )

    def _features(self, images: Any, workers: int | None = None, advance: Any = None) -> np.ndarray:
        features = np.empty((images.shape[0], self.n_features_out_), np.float32)
        step = min(batch_size(images), max(8 * fc.get_num_threads(), _FEATURE_VALUES // self.n_features_out_))
        for rows in slices(len(features), step):
            batch = unit_batch(images, rows, self.layout, self.white_)
            if self.white_ == 1 and (peak := batch.max()) > 16 * _BRIGHTEST_PEAK:
                raise ValueError(
                    f"pixels reach {peak:g}, but the model was fitted on images in about [0, 1]; "
                    "pass uint8 images, or divide by 255"
                )
            pooled = self.bank_(batch, workers=workers)
            if self.mirror_:
                pooled += self.bank_(np.flip(batch, self.layout.index("W")), workers=workers)
                pooled /= 2
            if self.sqrt:
                pooled = np.copysign(np.sqrt(np.abs(pooled)), pooled)
            if self.context:
                regions = self.layout.index("H"), self.layout.index("W")
                pooled += self.context * pooled.mean(axis=regions, keepdims=True)
            features[rows] = pooled.reshape(len(batch), -1)
            if advance:
                advance(len(batch))
        return features

    def _mirroring_is_safe(self, images: Any, y: ArrayLike | None, rng: np.random.RandomState) -> bool:
        """Whether a small classifier does about as well when it cannot tell left from right."""
        if y is None or type_of_target(y) not in ("binary", "multiclass"):
            return False
        check_consistent_length(range(images.shape[0]), y)
        rows = np.sort(rng.permutation(images.shape[0])[:_PROBE_IMAGES])
        labels = np.ravel(y)[rows]
        if len(np.unique(labels)) < 2:
            return False
        options = {name: self.bank_.options[name] for name in ("activation", "normalize")}
        few = (self.filters_[:_PROBE_FILTERS], np.asarray(self.bank_.bias)[:_PROBE_FILTERS])
        probe = clone(self).set_params(filters=few, mirror=False, **options).fit(images)
        losses = []
        for probe.mirror_ in (False, True):
            parts = slices(len(rows), batch_size(images))
            features = np.concatenate([probe._features(np.asarray(images[rows[part]])) for part in parts])
            losses.append(CalibratedRidgeClassifier().fit(features, labels).loo_loss_)
        return losses[1] < losses[0]


def _exposure(patches: np.ndarray, dtype: np.dtype) -> tuple[float, float]:
    """White in images of this type, and the gain that then brings dim ones (12 bits in 16) up to it."""
    peak, white = float(max(patches.max(), -patches.min())), 1.0
    if full_scale(dtype) is None and peak > _BRIGHTEST_PEAK:
        white = max(peak, 255.0)
    brightest = peak / white
    return white, 1 / brightest if math.sqrt(np.finfo(np.float32).tiny) < brightest < _DIMMEST_PEAK else 1.0
