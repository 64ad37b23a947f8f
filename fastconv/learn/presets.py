"""Ready-made pipelines from images to labels or values."""

from typing import Any, Self

from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.pipeline import Pipeline

from fastconv._io.weights import ClassWeight
from fastconv.learn._base import Seed, check_choice
from fastconv.learn.features import ConvFeatures
from fastconv.learn.ridge import CalibratedRidgeClassifier, RidgeRegressor
from fastconv.learn.softmax import SoftmaxClassifier

PRESETS = ("ufldl", "fast", "accurate")


class WeightedPipeline(Pipeline):
    """A Pipeline whose `fit` hands `sample_weight` to its last step."""

    def fit(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None, **params: Any) -> Self:
        if sample_weight is not None:
            step = "" if get_config()["enable_metadata_routing"] else f"{self.steps[-1][0]}__"
            params[f"{step}sample_weight"] = sample_weight
        return super().fit(X, y, **params)


def _features(preset: str, random_state: Seed) -> ConvFeatures:
    check_choice("preset", preset, PRESETS)
    if preset == "ufldl":
        return ConvFeatures(400, 8, "autoencoder", random_state=random_state)
    features = ConvFeatures(192, 6, "kmeans", sqrt=True, context=2.0, random_state=random_state)
    if preset == "accurate":
        features.set_params(n_filters=1600, kernel_size=5, n_patches=400_000)
        features.set_params(threshold=0.75, epsilon=0.2, mirror="auto")
    return features


def make_classifier(
    preset: str = "fast", random_state: Seed = None, class_weight: ClassWeight = None
) -> Pipeline:
    """A Pipeline of "features" and "classifier", for NHWC images of any number of bands from 16 pixels up.

    "ufldl" is the tutorial's exercise: 400 autoencoder filters, sigmoid, 3x3 means and a softmax. "fast" and
    "accurate" use k-means filters on normalised patches, and a ridge classifier that chooses its own penalty.
    `class_weight` is "balanced" or a dict from labels to factors, and `fit` takes a `sample_weight`.
    """
    features = _features(preset, random_state)
    if preset == "ufldl":
        classifier = SoftmaxClassifier(1e-4, max_iter=200, fit_intercept=False, class_weight=class_weight)
    else:
        classifier = CalibratedRidgeClassifier(class_weight=class_weight)
    return WeightedPipeline([("features", features), ("classifier", classifier)])


def make_regressor(preset: str = "fast", random_state: Seed = None) -> Pipeline:
    """A Pipeline of "features" and "regressor", for one target an image, (N,), or several, (N, targets).

    The presets' filters are those of `make_classifier`, under a `RidgeRegressor`. A value often depends on
    how bright a band is, so patches are not normalised, and each band's statistics join the features. `fit`
    takes a `sample_weight`.
    """
    features = _features(preset, random_state).set_params(band_statistics=True, context=4.0, mirror=False)
    if preset != "ufldl":
        features.set_params(normalize=None, threshold=0.1, epsilon=0.03)
    return WeightedPipeline([("features", features), ("regressor", RidgeRegressor())])
