"""Bringing decoded images to one orientation, size, number of channels and type.

An image is an (H, W, C) array in its file's own type, and a masked array if it has no-data pixels.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from fastconv._io.no_data import is_fill
from fastconv._io.pixels import full_scale

Size = tuple[int, int]  # height, width
Shape = tuple[int, int, int]  # height, width, channels

_LUMA = (0.299, 0.587, 0.114)
_HUGE = 1e19  # past any measurement; the limits of float32 and float64 are common fill values
_BRIGHTEST_UNIT_FLOAT = 8.0  # floats above this are counts, not shares of white


def swaps_sides(orientation: object) -> bool:
    return orientation in (5, 6, 7, 8)


def upright(pixels: np.ndarray, orientation: object) -> np.ndarray:
    """Apply an EXIF or TIFF orientation."""
    if swaps_sides(orientation):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels


def over_white(pixels: np.ndarray, premultiplied: bool = False) -> np.ndarray:
    """Blend by the last channel, and drop it."""
    colour, alpha, white = pixels[..., :-1], pixels[..., -1:], full_scale(pixels.dtype) or 1
    if (alpha == white).all():
        return colour
    opacity = np.divide(alpha, white, dtype=np.float32)
    return _as_type((colour if premultiplied else colour * opacity) + white * (1 - opacity), pixels.dtype)


def channels_convert(have: int, want: int) -> bool:
    return have == want or {have, want} == {1, 3}


def check_channels(have: int, want: int) -> None:
    if not channels_convert(have, want):
        raise ValueError(f"has {have} channel{'s' * (have > 1)} where the model or the set has {want}")


def conform(pixels: np.ndarray, shape: Shape) -> np.ndarray:
    """An image stretched to `shape`, and turned from grey to colour or back if need be."""
    if pixels.shape == shape:
        return pixels
    check_channels(pixels.shape[2], shape[2])
    if pixels.shape[2] > shape[2]:
        grey = _as_type(np.ma.getdata(pixels) @ _LUMA, pixels.dtype)[..., None]
        masked = np.ma.is_masked(pixels)
        pixels = np.ma.array(grey, mask=np.ma.getmaskarray(pixels).any(2, keepdims=True)) if masked else grey
    pixels = stretched(pixels, shape[:2])
    return pixels if pixels.shape == shape else pixels.repeat(shape[2], axis=2)


def stretched(pixels: np.ndarray, size: Size) -> np.ndarray:
    if pixels.shape[:2] == size:
        return pixels
    values, masked = np.ma.getdata(pixels), np.ma.is_masked(pixels)
    fills = _untagged_fills(values) if values.dtype.kind in "if" else np.zeros(1, bool)
    if not (masked or fills.any()):
        return _smoothly_resized(values, size)
    # A band's mean stands in for the gaps, so that neither a fill value nor NaN bleeds into valid pixels.
    gaps = np.ma.getmaskarray(pixels) | fills
    means = np.ma.array(values, mask=gaps).mean(axis=(0, 1), dtype=np.float64).filled(0)
    result = _smoothly_resized(np.where(gaps, _as_type(means, values.dtype), values), size)
    rows, columns = (
        ((np.arange(n) + 0.5) * old / n).astype(int) for n, old in zip(size, gaps.shape, strict=False)
    )
    nearest = np.ix_(rows, columns)
    if fills.any():  # left for the model, which knows the range of the whole set
        largest = np.finfo(result.dtype).max
        np.copyto(result, values[nearest].clip(-largest, largest), "unsafe", fills[nearest])
    return np.ma.array(result, mask=np.ma.getmaskarray(pixels)[nearest]) if masked else result


def _untagged_fills(values: np.ndarray) -> np.ndarray:
    """Where values such as -9999 lie outside the range of the image's others."""
    fills = is_fill(values, ()) | (abs(values) >= np.float64(_HUGE))
    others = values[~fills & ~np.isnan(values)] if fills.any() else ()
    return fills & ((values < np.min(others)) | (values > np.max(others))) if len(others) else fills


def _smoothly_resized(pixels: np.ndarray, size: Size) -> np.ndarray:
    planes = pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32)
    parts = [planes] if planes.dtype == np.uint8 and planes.shape[2] == 3 else np.moveaxis(planes, 2, 0)
    resized = [Image.fromarray(part).resize(size[::-1], Image.Resampling.BICUBIC) for part in parts]
    return _as_type(np.dstack([np.asarray(part) for part in resized]), pixels.dtype)


def _as_type(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Computed `values` in the image's own type, if that implies a white, and otherwise as float32."""
    white = full_scale(dtype)
    if values.dtype == dtype:
        return values
    return values.astype(np.float32) if white is None else np.clip(np.rint(values), 0, white).astype(dtype)


@dataclass
class CommonForm:
    """The type and the number of channels that hold each of some images without loss."""

    types: set[np.dtype] = field(default_factory=set)
    channels: int = 0
    has_counts: bool = False  # some images hold plain numbers, with no white to bring the others to

    def include(self, images: np.ndarray) -> None:
        self.types.add(images.dtype)
        self.channels = max(self.channels, images.shape[-1])
        if not self.has_counts and full_scale(images.dtype) is None:
            self.has_counts = images.dtype.kind != "f" or bool(np.any(images > _BRIGHTEST_UNIT_FLOAT))

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*self.types)

    def convert(self, images: np.ndarray) -> np.ndarray:
        """`images` in the common form. White stays white, unless the numbers are counts."""
        if len(self.types) > 1:
            white, common_white = full_scale(images.dtype), full_scale(self.dtype)
            images = images.astype(self.dtype)
            if white and not self.has_counts:
                images = images * (common_white // white) if common_white else images / self.dtype.type(white)
        return images if images.shape[-1] == self.channels else images.repeat(self.channels, axis=-1)


def join(batches: Iterable[np.ndarray]) -> np.ndarray:
    """Concatenate batches of images of one size, in their common form."""
    batches = list(batches)
    if len({(batch.dtype, batch.shape[3]) for batch in batches}) > 1:
        form = CommonForm()
        for batch in batches:
            form.include(batch)
        batches = [form.convert(batch) for batch in batches]
    masked = any(isinstance(batch, np.ma.MaskedArray) for batch in batches)
    return np.ma.concatenate(batches) if masked else np.concatenate(batches)
