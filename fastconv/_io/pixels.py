"""What pixel values mean, for the readers and the estimators alike."""

import numpy as np


def full_scale(dtype: np.dtype) -> int | None:
    """The value of white in the types that image files use; None for types with no such convention."""
    return {"u1": 255, "u2": 65535, "b1": 1}.get(dtype.str[1:])


def to_unit_floats(images: np.ndarray, white: float = 1.0) -> np.ndarray:
    """A float32 copy in which white is 1. `white` applies to types that do not imply their own."""
    with np.errstate(over="ignore"):  # callers report the infinities
        return np.divide(images, full_scale(images.dtype) or white, dtype=np.float32, order="C")


def first_not_finite(images: np.ndarray) -> int | None:
    """The index of the first image that holds a NaN or an infinity."""
    if images.dtype.kind != "f" or not images.size:
        return None
    finite = np.isfinite(images).all(axis=tuple(range(1, images.ndim)))
    return None if finite.all() else int(finite.argmin())
