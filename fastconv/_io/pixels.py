"""What pixel values mean, for the readers and the estimators alike."""

from typing import Any

import numpy as np

from fastconv._core.arrays import on_host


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


def in_memory(images: Any) -> np.ndarray:
    """An array of the images, masked if any of their pixels is: np.asarray would drop the mask."""
    if type(images) is np.ndarray:
        return images
    on_host(images, "the batch of images")
    if isinstance(images, list | tuple) and not _holds_plain_numbers(images):
        parts = [in_memory(image) for image in images]
        if len(shapes := {part.shape for part in parts}) > 1:
            raise ValueError(f"the images differ in shape, as {sorted(shapes)[:2]} do; resize them to one")
        if len({full_scale(part.dtype) for part in parts}) > 1 and all(map(_has_a_known_white, parts)):
            parts = [to_unit_floats(part) for part in parts]
        return np.ma.stack(parts) if any(map(np.ma.is_masked, parts)) else np.array(parts)
    if hasattr(images, "__dask_graph__"):
        images = images.compute()
    elif hasattr(images, "set_auto_mask"):  # a netCDF variable
        images = images[...]
    if getattr(images, "requires_grad", False):
        images = images.detach()
    if not hasattr(images, "__array__") and hasattr(images, "__dlpack__"):
        return np.from_dlpack(images)
    images = np.asanyarray(images)
    return images if np.ma.is_masked(images) else np.asarray(images)


def _has_a_known_white(image: np.ndarray) -> bool:
    return bool(full_scale(image.dtype) or (image.dtype.kind == "f" and not (image > 1).any()))


def _holds_plain_numbers(nested: Any) -> bool:
    while isinstance(nested, list | tuple) and nested:
        nested = nested[0]
    return isinstance(nested, int | float | list | tuple)


def has_bands_at_other_end(shape: tuple[int, ...], layout: str) -> bool:
    """Whether images of this shape, without the batch's axis, are plainly not in this layout.

    Many bands alone are no sign, as a hyperspectral patch has more of them than pixels along a side.
    """
    bands, middle, far = shape if layout == "NCHW" else shape[::-1]
    if bands <= 4 or far == middle or not min(shape):
        return False

    def aspect(a: int, b: int) -> float:
        return max(a, b) / min(a, b)

    return bands == middle or (
        far < min(bands, middle) and (far <= 4 or aspect(bands, middle) < aspect(far, middle))
    )
