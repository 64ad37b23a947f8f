"""Turns the images that users bring into a network's input."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastconv._arrays import as_array, check_real
from fastconv._io.pixels import full_scale
from fastconv.nn._layer import Layer, Shape


def as_batch(images: Any, shape: Shape, margin: int, first_layer: str) -> np.ndarray:
    """View `images` as a batch of inputs of this shape, or of this shape less the margin."""
    batch = as_array(images, "images")
    check_real(batch.dtype, "images")
    shapes = [shape]
    if margin:
        shapes.append((shape[0], shape[1] - 2 * margin, shape[2] - 2 * margin))
    for wanted in shapes:
        grey = len(wanted) == 3 and wanted[0] == 1
        if batch.shape[1:] == wanted or (grey and batch.shape[1:] in (wanted[1:], (*wanted[1:], 1))):
            return batch.reshape(len(batch), *wanted)
    accepted = " or ".join(str(("N", *s[len(s) == 3 and s[0] == 1 :])).replace("'", "") for s in shapes)
    hint = "; for one image, pass image[None]" if any(batch.shape in (s, s[1:]) for s in shapes) else ""
    raise ValueError(f"layer {first_layer} takes images of shape {accepted}, not {batch.shape}{hint}")


def pixel_scale(batch: np.ndarray) -> float:
    """The factor that makes white 1. Floats are taken as they are."""
    if batch.dtype.kind == "f":
        return 1.0
    white = full_scale(batch.dtype)
    if white is None and batch.size and not 0 <= batch.min() <= batch.max() <= 255:
        raise ValueError(
            f"{batch.dtype} images must hold pixels from 0 to 255, not {batch.min()} to {batch.max()}: "
            "convert other data to floats"
        )
    return 1 / (white or 255)


def not_finite(image: int, first_layer: Layer) -> ValueError:
    return ValueError(
        f"image {image} holds a NaN or an infinity, which layer {first_layer.name} would pass on"
    )


def framed(batch: np.ndarray, shape: Shape, shifts: np.ndarray | None = None) -> np.ndarray:
    """Centre each image on a black background of this shape, then move it by its (rows, columns) shift."""
    if shifts is None and batch.shape[1:] == shape:
        return batch
    reach = 0 if shifts is None else int(np.abs(shifts).max())
    channels, height, width = shape
    canvas = np.zeros((len(batch), channels, height + 2 * reach, width + 2 * reach), batch.dtype)
    border = reach + (height - batch.shape[2]) // 2
    canvas[:, :, border : border + batch.shape[2], border : border + batch.shape[3]] = batch
    if shifts is None:
        return canvas
    windows = sliding_window_view(canvas, (height, width), axis=(2, 3))
    return windows[np.arange(len(batch)), :, reach - shifts[:, 0], reach - shifts[:, 1]]


def network_input(
    batch: np.ndarray, shape: Shape, scale: float, dtype: np.dtype, shifts: np.ndarray | None = None
) -> np.ndarray:
    x = framed(batch, shape, shifts).astype(dtype, order="C")
    if scale != 1:
        x *= scale
    return x
