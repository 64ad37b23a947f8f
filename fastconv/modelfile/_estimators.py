"""The records of estimators, ours and scikit-learn's.

What scikit-learn keeps privately changes between its releases, so none of it is stored. A record holds the
settings and the documented results, from which the installed release's object is made up.
"""

import math
import sys
from typing import Any

import numpy as np

from fastconv.modelfile import _limits
from fastconv.modelfile._records import Kind, Record, other_attributes, parameters, set_attributes

# Our name for each result that predictions depend on, and the attribute that holds it.
_LEARNED = {
    "weights": "coef_",
    "bias": "intercept_",
    "classes": "classes_",
    "mean": "mean_",
    "scale": "scale_",
    "components": "components_",
    "variances": "explained_variance_",
    "inputs": "n_features_in_",
    "input_names": "feature_names_in_",
}
_PLACEHOLDERS = ("deprecated", "warn")  # scikit-learn's defaults for parameters that are coming or going


def _describe(cls: type, attributes: dict[str, Any]) -> Record:
    settings = {name: attributes[name] for name in parameters(cls) if name in attributes}
    return {
        "scikit-learn": sys.modules["sklearn"].__version__,
        "settings": {name: value for name, value in settings.items() if not _is_placeholder(value)},
        "learned": {term: attributes[name] for term, name in _LEARNED.items() if name in attributes},
        "attributes": other_attributes(attributes, {*settings, *_LEARNED.values()}),
        "output": attributes.get("_sklearn_output_config", {}).get("transform"),
    }


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and value in _PLACEHOLDERS


def _build(cls: type, record: Record) -> Any:
    # Through the constructor, so that parameters added since the file was saved get their defaults.
    estimator = cls(**{name: value for name, value in record["settings"].items() if name in parameters(cls)})
    set_attributes(estimator, record["attributes"])
    set_attributes(estimator, {_LEARNED[term]: value for term, value in record["learned"].items()})
    if record["output"] is not None:
        estimator.set_output(transform=record["output"])
    return estimator


def _build_features(cls: type, record: Record) -> Any:
    from fastconv.learn._summaries import feature_count

    features = _build(cls, record)
    if hasattr(features, "bank_"):
        _limits.check_shape(features.image_shape_, "the model's images")
        _limits.check_shape((features.n_features_out_,), "the model's features")
        count = feature_count(features.bank_, features.image_shape_, features.band_statistics)
        if count != features.n_features_out_:
            raise ValueError(f"its filters give {count} features, not {features.n_features_out_}")
    return features


def _describe_ridge_classifier(cls: type, attributes: dict[str, Any]) -> Record:
    record = _describe(cls, attributes)
    if (labels := attributes.get("_label_binarizer")) is not None:
        record["learned"]["classes"] = labels.classes_
        record["multilabel"] = labels.y_type_.startswith("multilabel")
    return record


def _build_ridge_classifier(cls: type, record: Record) -> Any:
    from sklearn.preprocessing import LabelBinarizer

    classifier = _build(cls, record)
    if (classes := record["learned"].get("classes")) is not None:
        labels = np.zeros((2, len(classes)), np.int8) if record["multilabel"] else classes
        classifier._label_binarizer = LabelBinarizer(neg_label=-1).fit(labels)
    return classifier


def _describe_logistic(cls: type, attributes: dict[str, Any]) -> Record:
    """The penalty is C and the share of L1 in it, and `link` turns scores into probabilities."""
    record = _describe(
        cls, {key: value for key, value in attributes.items() if key not in ("penalty", "multi_class")}
    )
    settings, penalty = record["settings"], attributes.get("penalty", "deprecated")
    settings["l1_ratio"] = {"l1": 1.0, "l2": 0.0, None: 0.0}.get(penalty, settings.get("l1_ratio") or 0.0)
    if penalty is None:
        settings["C"] = math.inf
    mode, classes = attributes.get("multi_class"), len(attributes.get("classes_", ()))
    if classes > 2 and (mode == "ovr" or settings["solver"] == "liblinear"):
        record["link"] = "one against the rest"
    else:
        record["link"] = "softmax of both signs" if classes == 2 and mode == "multinomial" else None
    record["link"] = attributes.get("_link", record["link"])
    return record


def _build_logistic(cls: type, record: Record) -> Any:
    settings = record["settings"]
    if parameters(cls).get("penalty") == "l2":  # before scikit-learn 1.8
        penalty = (
            None if math.isinf(settings["C"]) else {0: "l2", 1: "l1"}.get(settings["l1_ratio"], "elasticnet")
        )
        settings = settings | {"penalty": penalty, "C": settings["C"] if penalty else 1.0}
        settings["l1_ratio"] = settings["l1_ratio"] if penalty == "elasticnet" else None
    if record["link"] is None:
        return _build(cls, record | {"settings": settings})
    from fastconv.modelfile._logistic import LinkedLogisticRegression

    classifier = _build(LinkedLogisticRegression, record | {"settings": settings})
    classifier._link = record["link"]
    return classifier


ESTIMATOR, FEATURES = Kind(_describe, _build), Kind(_describe, _build_features)
RIDGE_CLASSIFIER = Kind(_describe_ridge_classifier, _build_ridge_classifier)
LOGISTIC = Kind(_describe_logistic, _build_logistic)
