"""Sample and class weights, for `learn` and `nn` alike. The second cannot use scikit-learn's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

ClassWeight = str | Mapping[Any, float] | None


def _checked(weights: ArrayLike, name: str, count: int) -> np.ndarray:
    values = np.asarray(weights, np.float64)
    values = np.full(count, values) if values.ndim == 0 else values
    if values.shape != (count,):
        raise ValueError(f"{name} must have shape ({count},), one for each sample, not {values.shape}")
    if (bad := ~(np.isfinite(values) & (values >= 0))).any():
        raise ValueError(f"{name} must be finite and not negative, but holds {values[bad][0]}")
    return values


def combined_weights(
    labels: np.ndarray, sample_weight: ArrayLike | None, class_weight: ClassWeight = None
) -> np.ndarray:
    """Each sample's own weight times that of its class. "balanced" gives every class the same total."""
    weights = _checked(1 if sample_weight is None else sample_weight, "sample_weight", len(labels))
    if class_weight is not None:
        classes, index = np.unique(labels, return_inverse=True)
        weights = weights * _of_classes(classes.tolist(), np.bincount(index, weights), class_weight)[index]
    if not weights.any():
        raise ValueError("every sample's weight is zero, so there is nothing to learn from")
    return weights


def _of_classes(classes: list[Any], totals: np.ndarray, class_weight: ClassWeight) -> np.ndarray:
    if isinstance(class_weight, str) and class_weight == "balanced":
        share = totals.sum() / max(1, np.count_nonzero(totals))
        return np.divide(share, totals, out=np.zeros(len(totals)), where=totals > 0)
    if not isinstance(class_weight, Mapping):
        raise ValueError(f'class_weight must be "balanced", a dict or None, not {class_weight!r}')
    # A fold of a cross-validation may lack a class, so a spare key alone is no mistake.
    unknown = [key for key in class_weight if key not in classes]
    if unknown and any(label not in class_weight for label in classes):
        raise ValueError(f"class_weight names {unknown[0]!r}, which is none of the classes {classes}")
    return _checked([class_weight.get(label, 1.0) for label in classes], "class_weight", len(classes))
