"""Learning from images with scikit-learn estimators, in pure Python on the public kernels.

    images -> patches.py -> whitening.py -> autoencoder.py or _dictionaries.py -> filters
    images -> features.py (one fused FilterBank) -> softmax.py or ridge.py -> labels or values

presets.py joins them into pipelines. Everything that L-BFGS trains shares _lbfgs.py, and _blocks.py, which
spreads a full-batch cost over the threads. Samples are rows.
"""

from fastconv._io.extras import needs_extra
from fastconv.modelfile import load, save

with needs_extra("learn", "fastconv.learn"):
    from fastconv.learn.autoencoder import SparseAutoencoder
    from fastconv.learn.features import ConvFeatures
    from fastconv.learn.patches import sample_patches
    from fastconv.learn.presets import WeightedPipeline, make_classifier, make_regressor
    from fastconv.learn.ridge import CalibratedRidgeClassifier, RidgeRegressor
    from fastconv.learn.softmax import SoftmaxClassifier, StackedAutoencoderClassifier
    from fastconv.learn.whitening import ZCA

__all__ = [
    "ZCA",
    "CalibratedRidgeClassifier",
    "ConvFeatures",
    "RidgeRegressor",
    "SoftmaxClassifier",
    "SparseAutoencoder",
    "StackedAutoencoderClassifier",
    "WeightedPipeline",
    "load",
    "make_classifier",
    "make_regressor",
    "sample_patches",
    "save",
]
