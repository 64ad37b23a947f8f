"""Ready-made pipelines from images to labels."""

from sklearn.pipeline import Pipeline

from fastconv.learn._base import Seed, check_choice
from fastconv.learn.features import ConvFeatures
from fastconv.learn.ridge import CalibratedRidgeClassifier
from fastconv.learn.softmax import SoftmaxClassifier

PRESETS = ("ufldl", "fast", "accurate")


def make_classifier(preset: str = "fast", random_state: Seed = None) -> Pipeline:
    """A Pipeline of "features" and "classifier", for grey or colour NHWC images from 16 pixels up.

    "ufldl" is the tutorial's exercise: 400 autoencoder filters, sigmoid, 3x3 means and a softmax. "fast" and
    "accurate" use k-means filters on normalised patches, and a ridge classifier that chooses its own penalty.
    """
    check_choice("preset", preset, PRESETS)
    if preset == "ufldl":
        features = ConvFeatures(400, 8, "autoencoder")
        classifier = SoftmaxClassifier(weight_decay=1e-4, max_iter=200, fit_intercept=False)
    else:
        features = ConvFeatures(192, 6, "kmeans", sqrt=True, context=2.0)
        classifier = CalibratedRidgeClassifier()
    if preset == "accurate":
        features.set_params(n_filters=1600, kernel_size=5, n_patches=400_000)
        features.set_params(threshold=0.75, epsilon=0.2, mirror="auto")
    features.set_params(random_state=random_state)
    return Pipeline([("features", features), ("classifier", classifier)])
