"""Features from a bank of filters learned without labels."""

import sys
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

import fastconv as fc
from fastconv._io.no_data import NO_DATA_CHOICES
from fastconv._io.pixel_survey import survey
from fastconv._io.pixels import in_memory
from fastconv._io.progress import progress_bar
from fastconv.learn._base import Seed, check_choice, check_count, check_real
from fastconv.learn._blocks import slices
from fastconv.learn._dictionaries import gaussian_filters, patch_filters, spherical_kmeans
from fastconv.learn._images import (
    ScaledImages,
    as_images,
    batch_size,
    check_channels,
    check_training_shape,
    read_batch,
)
from fastconv.learn._mirror import mirroring_is_safe
from fastconv.learn._summaries import Summariser, feature_count
from fastconv.learn.autoencoder import SparseAutoencoder
from fastconv.learn.patches import kernel_shape, normalize_patches, sample_patches
from fastconv.learn.whitening import ZCA

_METHODS = ("autoencoder", "kmeans", "patches", "gaussian")
_VARIANCE_OFFSET = 10 / 255**2  # Coates, Lee and Ng's 10, for pixels in [0, 1]
_FEATURE_VALUES = 1 << 22


class ConvFeatures(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Learns filters from patches, and turns each image into their pooled responses.

    Whitening is folded into the filters, so one fused `FilterBank` call does all the work. Images are read a
    batch at a time from any sliceable array; a Dask array gives a lazy result. Each band is scaled to about
    [0, 1], by what the training images show. (N, H, W) is a batch of grey images.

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
    band_statistics : add each band's mean, standard deviation and mean slope in each region.
    context : add this multiple of the mean over all regions to each region, last of all. A penalised
        classifier then prefers what an image holds to where it holds it, which helps when labels are few.
    mirror : average each image's features with those of its left-right mirror image. "auto" does so unless
        the labels given to `fit` depend on left and right, as digits do.
    n_patches : patches to learn from, or as many as the images have if that is fewer.
    max_iter : iterations of the autoencoder (400) or rounds of k-means (10).
    layout : "NHWC" or "NCHW".
    no_data : "raise" refuses NaN and masked pixels; "fill" gives them the mean of their image's band.
    check_images : refuse images that are plainly on another scale, or in the other layout.
    random_state : seeds the patches and the starting filters.

    Attributes
    ----------
    bank_ : the `FilterBank`, for images that `scale_images` has scaled.
    filters_ : (n_filters, channels, height, width), whitening included.
    image_shape_ : (height, width, channels) of the training images. `transform` takes other sizes too.
    black_, white_ : each band's values that become 0 and 1, with uint8 and uint16 counted from 0 to 1.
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
        band_statistics: bool = False,
        context: float = 0.0,
        mirror: bool | str = False,
        n_patches: int = 100_000,
        max_iter: int | None = None,
        layout: str = "NHWC",
        no_data: str = "raise",
        check_images: bool = True,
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
        self.band_statistics = band_statistics
        self.context = context
        self.mirror = mirror
        self.n_patches = n_patches
        self.max_iter = max_iter
        self.layout = layout
        self.no_data = no_data
        self.check_images = check_images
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
        check_training_shape(images, self.layout, self.check_images)
        ready = None if isinstance(self.filters, str) else self._ready_filters(shape[2])
        kernel = kernel_shape(self.kernel_size if ready is None else ready[0].shape[2:], images, self.layout)
        options = self._bank_options()
        # The kernels check their own options; asking them now fails before the training, not after it.
        feature_count(fc.FilterBank(np.zeros((1, shape[2], *kernel)), **options), shape, False)

        rng = check_random_state(self.random_state)
        positions = images.shape[0] * (shape[0] - kernel[0] + 1) * (shape[1] - kernel[1] + 1)
        count = max(1, min(self.n_patches, positions))
        read, bands = partial(read_batch, images, layout=self.layout), self.layout.index("C")
        self.pixel_scale_ = survey(read, images.shape[0], bands, batch_size(images), adapt=ready is None)
        scaled = self._scaled(images)
        self.loss_curve_: list[float] = []
        if ready is None:
            patches = sample_patches(scaled, kernel, count, layout=self.layout, random_state=rng)
            weight, bias = self._learn(patches, (shape[2], *kernel), options["normalize"], rng)
            del patches
        else:
            weight, bias = ready

        self.filters_ = weight.astype(np.float32)
        self.bank_ = fc.FilterBank(self.filters_, bias.astype(np.float32), **options)
        self.image_shape_, self.n_features_out_ = (
            shape,
            feature_count(self.bank_, shape, self.band_statistics),
        )
        self.mirror_ = bool(self.mirror)
        if self.mirror == "auto":
            self.mirror_ = mirroring_is_safe(self._summariser(False), scaled, y, rng)
        return self

    def transform(self, X: Any) -> Any:
        """float32 features, (n_images, n_features_out_)."""
        check_is_fitted(self, "bank_")
        images = as_images(X, self.layout)[0]
        check_channels(images, self.layout, self.image_shape_[2])
        kernel_shape(self.filters_.shape[2:], images, self.layout)
        dask = sys.modules.get("dask.array")
        if dask is not None and isinstance(images, dask.Array):
            whole = images.rechunk(dict.fromkeys(range(1, images.ndim), -1))
            return whole.map_blocks(
                self._transform_block,
                drop_axis=range(2, images.ndim),
                chunks=(whole.chunks[0], (self.n_features_out_,)),
                meta=np.empty((0, 0), np.float32),
            )
        with progress_bar("Features", images.shape[0]) as advance:
            return self._transform(self._scaled(images), advance=advance)

    def feature_maps(self, image: ArrayLike) -> np.ndarray:
        """One image's activations before pooling, (maps, height, width)."""
        check_is_fitted(self, "bank_")
        batch = self.scale_images(in_memory(image)[None])
        options = {name: value for name, value in self.bank_.options.items() if not name.startswith("pool")}
        maps = fc.FilterBank(self.bank_.weight, self.bank_.bias, **options)(batch)
        return np.moveaxis(maps, self.layout.index("C"), 1)[0]

    def scale_images(self, X: Any) -> np.ndarray:
        """The float32 images that the filters see, with four axes."""
        check_is_fitted(self, "bank_")
        return self._scaled(as_images(X, self.layout)[0])[:]

    @property
    def black_(self) -> np.ndarray:
        return self.pixel_scale_.black

    @property
    def white_(self) -> np.ndarray:
        return self.pixel_scale_.white

    @property
    def _n_features_out(self) -> int:
        return self.n_features_out_

    def _check_parameters(self) -> None:
        check_count(n_filters=self.n_filters, n_patches=self.n_patches)
        check_count(max_iter=1 if self.max_iter is None else self.max_iter)
        check_real(epsilon=self.epsilon or 0, context=self.context)
        check_choice("pool", self.pool, ("mean", "max", "sum"))
        check_choice("no_data", self.no_data, NO_DATA_CHOICES)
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

    def _scaled(self, images: Any) -> ScaledImages:
        return ScaledImages(images, self.layout, self.pixel_scale_, self.no_data == "fill", self.check_images)

    def _summariser(self, mirror: bool) -> Summariser:
        return Summariser(self.bank_, mirror, self.sqrt, self.context, self.band_statistics)

    def _transform_block(self, images: Any, block_info: dict[Any, Any]) -> np.ndarray:
        scaled = self._scaled(images)
        scaled.first = block_info[0]["array-location"][0][0]
        return self._transform(scaled, workers=1)  # Dask runs a block on every core already

    def _transform(self, images: ScaledImages, workers: int | None = None, advance: Any = None) -> np.ndarray:
        features = np.empty((images.shape[0], self.n_features_out_), np.float32)
        summarise = self._summariser(self.mirror_)
        step = min(batch_size(images), max(8 * fc.get_num_threads(), _FEATURE_VALUES // self.n_features_out_))
        for rows in slices(len(features), step):
            features[rows] = summarise(images[rows], workers)
            if advance:
                advance(rows.stop - rows.start)
        return features
