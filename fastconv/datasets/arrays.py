"""Arrays of images and of labels, checked and made into a `Dataset`."""

import os
from collections.abc import Sequence

import numpy as np

from fastconv._io.files import FileFormatError, StrPath
from fastconv._io.pixels import has_bands_at_other_end
from fastconv.datasets.dataset import Dataset, composed


def from_arrays(
    source: StrPath,
    images: np.ndarray,
    labels: np.ndarray | None = None,
    class_names: Sequence[str] = (),
    layout: str | None = "NHWC",
) -> Dataset:
    """Check arrays that came from `source`. With no `layout` stated, channels must look last."""
    if images.ndim not in (3, 4) or images.dtype.kind not in "buif":
        raise FileFormatError(
            source, f"holds {images.dtype} of shape {images.shape}, not images as (N, H, W) or (N, H, W, C)"
        )
    if not images.size:
        raise FileFormatError(source, f"holds no images (its shape is {images.shape})")
    if images.ndim == 3 and images.shape[2] <= 4:
        raise FileFormatError(
            source, f"the shape {images.shape} looks like one image; save it as image[None]"
        )
    if images.ndim == 3:
        images = images[..., None]
    elif layout == "NCHW":
        images = images.transpose(0, 2, 3, 1)
    elif layout is None and has_bands_at_other_end(images.shape[1:], "NHWC"):
        raise FileFormatError(
            source,
            f"the shape {images.shape} looks channels-first; "
            "give the layout (--layout) as NCHW if it is, and as NHWC if not",
        )
    if labels is not None:
        labels = checked_labels(source, labels, len(images), class_names)
    return Dataset(os.fspath(source), images, labels, tuple(class_names), read_from=(os.fspath(source),))


def checked_labels(
    source: StrPath, labels: np.ndarray, count: int, class_names: Sequence[str] = ()
) -> np.ndarray:
    """A class, a number or a row of numbers for each image. With `class_names`, integers index them."""
    if labels.shape in ((count,), (count, 1), (1, count)):
        labels = np.array(labels).reshape(count)
    elif labels.ndim == 2 and count in labels.shape and labels.dtype.kind in "buif":
        labels = np.array(labels if len(labels) == count else labels.T)
    else:
        raise FileFormatError(source, f"has labels of shape {labels.shape} for {count} images")
    if labels.dtype.kind == "f":
        if not np.isfinite(labels).all():
            raise FileFormatError(source, "has labels that are NaN or infinite")
        if np.all((labels == np.rint(labels)) & (np.abs(labels) <= 2.0**53)):  # MATLAB's only way
            labels = labels.astype(np.int64)
    elif labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "replace")
    elif labels.dtype.kind not in "biuU":
        raise FileFormatError(source, f"has labels of type {labels.dtype}; they must be numbers or strings")
    if class_names and labels.ndim == 1 and labels.dtype.kind in "iu":
        if labels.min() < 0 or labels.max() >= len(class_names):
            raise FileFormatError(source, f"has labels outside its {len(class_names)} class names")
        labels = np.array(class_names)[labels.astype(np.intp)]
    return np.array([composed(label) for label in labels]) if labels.dtype.kind == "U" else labels
