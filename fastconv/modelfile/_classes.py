"""The classes that a model file may hold. Their paths are part of the format."""

import pkgutil
from typing import Any

from fastconv._io.pixel_scale import PixelScale
from fastconv.modelfile._estimators import ESTIMATOR, FEATURES, LOGISTIC, RIDGE_CLASSIFIER
from fastconv.modelfile._filters import BANK, PIXEL_SCALE
from fastconv.modelfile._networks import LAYER, NETWORK
from fastconv.modelfile._records import Kind, Record

KINDS: dict[str, Kind] = {
    "fastconv.FilterBank": BANK,
    "fastconv.learn.ConvFeatures": FEATURES,
    "fastconv.learn.CalibratedRidgeClassifier": ESTIMATOR,
    "fastconv.learn.RidgeRegressor": ESTIMATOR,
    "fastconv.learn.SoftmaxClassifier": ESTIMATOR,
    "fastconv.learn.SparseAutoencoder": ESTIMATOR,
    "fastconv.learn.StackedAutoencoderClassifier": ESTIMATOR,
    "fastconv.learn.WeightedPipeline": ESTIMATOR,
    "fastconv.learn.ZCA": ESTIMATOR,
    "fastconv.nn.Sequential": NETWORK,
    "fastconv.nn.Activation": LAYER,
    "fastconv.nn.AvgPool2d": LAYER,
    "fastconv.nn.Conv2d": LAYER,
    "fastconv.nn.Dense": LAYER,
    "fastconv.nn.Dropout": LAYER,
    "fastconv.nn.Flatten": LAYER,
    "fastconv.nn.MaxPool2d": LAYER,
    "fastconv.nn.ReLU": LAYER,
    "fastconv.nn.ScaledTanh": LAYER,
    "fastconv.nn.Sigmoid": LAYER,
    "fastconv.nn.StochasticPool2d": LAYER,
    "fastconv.nn.Subsample": LAYER,
    "fastconv.nn.Tanh": LAYER,
    "sklearn.decomposition.PCA": ESTIMATOR,
    "sklearn.linear_model.LogisticRegression": LOGISTIC,
    "sklearn.linear_model.Ridge": ESTIMATOR,
    "sklearn.linear_model.RidgeClassifier": RIDGE_CLASSIFIER,
    "sklearn.linear_model.RidgeCV": ESTIMATOR,
    "sklearn.pipeline.Pipeline": ESTIMATOR,
    "sklearn.preprocessing.LabelBinarizer": ESTIMATOR,
    "sklearn.preprocessing.StandardScaler": ESTIMATOR,
    "sklearn.svm.LinearSVC": ESTIMATOR,
    "PixelScale": PIXEL_SCALE,
}


def class_named(name: str) -> type:
    if name not in KINDS:
        raise ValueError(f"it holds a {name}, which this release of fastconv does not load")
    return PixelScale if name == "PixelScale" else pkgutil.resolve_name(name)


def describe(value: Any) -> tuple[str, Record]:
    cls = vars(type(value)).get("saved_as", type(value))
    for name, kind in KINDS.items():
        # Comparing names first imports nothing that the model does not use.
        if name.rpartition(".")[2] == cls.__name__ and class_named(name) is cls:
            if kind is BANK:  # prepared filters depend on the processor, so only their source is kept
                return name, {"weight": value.weight, "bias": value.bias, **value.options}
            return name, kind.describe(cls, vars(value))
    raise TypeError(
        f"cannot save a {cls.__module__}.{cls.__qualname__}: model files hold only arrays, plain values and "
        + ", ".join(name.rpartition(".")[2] for name in KINDS if "." in name)
    )


def build(name: str, record: Record) -> Any:
    cls = class_named(name)
    return KINDS[name].build(cls, record)
