"""Turns the images that users bring into a network's input."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastconv._core.dtypes import check_real
from fastconv._io.pixel_scale import SAMPLE_IMAGES, Numbers, PixelScale, spread_rows, type_of
from fastconv._io.pixel_survey import survey
from fastconv._io.pixels import first_not_finite, has_bands_at_other_end, in_memory
from fastconv.nn._layer import Layer, Shape

# Until a network has seen training images. Wide integers are 8-bit pixels, unless none of them passes 1.
BY_TYPE = PixelScale(PixelScale.by_type().units | {"integer": [255, 1]})
_BATCH_VALUES = 1 << 22
_LAYOUT_ADVICE = "networks take the layout NCHW, so if channels come last, pass images.transpose(0, 3, 1, 2)"


def as_batch(images: Any, shape: Shape, margin: int, first_layer: str) -> np.ndarray:
    """View `images` as a batch of inputs of this shape, or of this shape less the margin."""
    batch = in_memory(images)
    check_real(batch.dtype, "images")
    if batch.shape[1:] == shape:
        return batch
    shapes = [shape]
    if margin:
        shapes.append((shape[0], shape[1] - 2 * margin, shape[2] - 2 * margin))
    for wanted in shapes:
        grey = len(wanted) == 3 and wanted[0] == 1
        if batch.shape[1:] == wanted or (grey and batch.shape[1:] in (wanted[1:], (*wanted[1:], 1))):
            return batch.reshape(len(batch), *wanted)
    accepted = " or ".join(str(("N", *s[len(s) == 3 and s[0] == 1 :])).replace("'", "") for s in shapes)
    hint = "; for one image, pass image[None]" if any(batch.shape in (s, s[1:]) for s in shapes) else ""
    if any(batch.shape[1:] == (*s[1:], s[0]) for s in shapes):
        hint = f"; {_LAYOUT_ADVICE}"
    raise ValueError(f"layer {first_layer} takes images of shape {accepted}, not {batch.shape}{hint}")


def check_axis_order(shape: Shape) -> None:
    if len(shape) == 4 and has_bands_at_other_end(shape[1:], "NCHW"):
        raise ValueError(
            f"images of shape {shape} would be read as {shape[1]} channels of {shape[2]}x{shape[3]} pixels; "
            f"{_LAYOUT_ADVICE}. If not, set check_images=False"
        )


def layout_hint(input_shape: Shape) -> str:
    is_last = len(input_shape) == 3 and has_bands_at_other_end(input_shape, "NCHW")
    return "; in the layout NCHW, input_shape is (channels, height, width)" if is_last else ""


def _with_bands(batch: np.ndarray, has_bands: bool) -> np.ndarray:
    return batch if has_bands else batch.reshape(len(batch), 1, 1, math.prod(batch.shape[1:]))


def find_scale(batch: np.ndarray) -> PixelScale:
    """Rows of float features are no pixels, and stay as they are."""
    if batch.ndim == 2 and batch.dtype.kind == "f":
        return BY_TYPE
    images = _with_bands(batch, batch.ndim == 4)
    return survey(images.__getitem__, len(batch), 1, max(1, _BATCH_VALUES // batch[0].size))


def known_divisor(images: np.ndarray, scale: PixelScale, no_data: str) -> float | None:
    """`Scaler.divisor` where it takes next to no time to find, as a single image's prediction needs."""
    if scale.trained_on:
        return scale.quick_divisor(images, 1)
    kind = type_of(images.dtype)  # a NaN will show in the scores
    return scale.units[kind][0] if kind != "integer" and no_data == "raise" else None


class Scaler(NamedTuple):
    """How a network reads pixel values."""

    scale: PixelScale
    fill: bool
    check: bool
    dtype: np.dtype
    first_layer: Layer

    def unit_of(self, batch: np.ndarray) -> float:
        if self.scale.trained_on is None:
            _check_eight_bits(batch)
            units = self.scale.units[type_of(batch.dtype)]
            return units[-1] if len(units) > 1 and batch.size and batch.max() <= 1 else units[0]
        sample = batch[spread_rows(len(batch), SAMPLE_IMAGES)] if len(batch) > SAMPLE_IMAGES else batch
        unit = self.scale.unit_of(_with_bands(sample, batch.ndim == 4), 1, self.check)
        if self.check:
            self.scale.check_each(batch, 1, unit, range(len(batch)))
        return unit

    def divisor(self, batch: np.ndarray) -> float | None:
        """The one number that scales all these images, if there is one."""
        quick = self.scale.quick_divisor(batch, 1) if self.scale.trained_on else None
        return quick or self.scale.divisor(batch, self.unit_of(batch))

    def scaled(self, batch: np.ndarray, unit: float, numbers: Numbers) -> np.ndarray:
        if divisor := self.scale.divisor(batch, unit):
            return np.multiply(batch, 1 / divisor, dtype=self.dtype, order="C")
        if not self.fill and type(batch) is np.ndarray and (bad := first_not_finite(batch)) is not None:
            raise not_finite(numbers[bad], self.first_layer)
        images = _with_bands(batch, batch.ndim == 4)
        scaled = self.scale.apply(
            images, 1, unit, numbers, fill=self.fill, check=self.check, dtype=self.dtype
        )
        return scaled.reshape(batch.shape)

    def blocks(self, batch: np.ndarray) -> Iterator[np.ndarray]:
        """All of the images scaled, in bounded memory."""
        unit, step = self.unit_of(batch), max(1, _BATCH_VALUES // 8 // math.prod(batch.shape[1:]))
        for start in range(0, max(1, len(batch)), step):
            yield self.scaled(batch[start : start + step], unit, range(start, len(batch)))


def _check_eight_bits(batch: np.ndarray) -> None:
    """With no training images to go by, wide integers can only be taken for 8-bit pixels."""
    if type_of(batch.dtype) == "integer" and batch.size and not 0 <= batch.min() <= batch.max() <= 255:
        raise ValueError(
            f"{batch.dtype} images must hold pixels from 0 to 255, not {batch.min()} to {batch.max()}: "
            "convert other data to floats"
        )


def not_finite(image: int, first_layer: Layer) -> ValueError:
    return ValueError(
        f"image {image} holds a NaN or an infinity, which layer {first_layer.name} would pass on; "
        'if NaN stands for missing data, set no_data="fill"'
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
