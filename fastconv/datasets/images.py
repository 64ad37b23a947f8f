"""Image files of any size and mode, decoded on demand into one shape."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

import fastconv as fc
from fastconv._io.files import FileFormatError, StrPath, parsing
from fastconv._io.pixels import first_not_finite, full_scale, to_unit_floats

Shape = tuple[int, int, int]  # height, width, channels

# HEIC needs a Pillow plugin; it is listed so that a phone's photos are an error rather than silently skipped.
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".jp2", ".pbm", ".pgm", ".ppm", ".pnm", ".tga", ".heic", ".heif"),
)
_CLUTTER = (".", "__MACOSX", "@eaDir")  # hidden files, and what archivers and NAS boxes leave behind
_LUMA = (0.299, 0.587, 0.114)
_FILES_PER_TASK = 16


def is_clutter(name: str) -> bool:
    return name.startswith(_CLUTTER)


def list_images(folder: StrPath) -> list[str]:
    """The image files at any depth under `folder`, relative to it, in sorted order."""

    def walk(prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
        directory = os.path.realpath(os.path.join(folder, prefix))
        if directory in ancestors:  # a link back up the tree
            return
        with os.scandir(directory) as scan:
            entries = sorted((entry.name, entry.is_dir()) for entry in scan if not is_clutter(entry.name))
        for name, is_folder in entries:
            if is_folder:
                yield from walk(f"{prefix}{name}/", ancestors | {directory})
            elif name.lower().endswith(IMAGE_SUFFIXES):
                yield prefix + name

    return list(walk("", frozenset()))


@cache
def _safe_formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in ("EPS", "WMF")]  # these two run the file as a program


@contextmanager
def _opened(path: StrPath) -> Iterator[Image.Image]:
    with parsing(path, "image"), Image.open(path, formats=_safe_formats()) as image:
        yield image


def _is_grey(image: Image.Image) -> bool:
    return image.mode != "P" and Image.getmodebase(image.mode) == "L"


def image_shape(path: StrPath) -> Shape:
    """The upright shape of an image file."""
    with _opened(path) as image:
        # Pillow reports a TIFF's size upright already.
        turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        height, width = image.size if turned else image.size[::-1]
        return height, width, 1 if _is_grey(image) else 3


def read_image(path: StrPath, shape: Shape | None = None) -> np.ndarray:
    """One image as (height, width, 1 or 3): upright, over white where transparent, at its own bit depth."""
    with _opened(path) as image:
        if shape is not None:
            # JPEG decodes many times faster at a fraction of its size; the margin keeps the result sharp.
            image.draft(None, (4 * max(shape[:2]),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        pixels = np.atleast_3d(_pixels(image))
    if first_not_finite(pixels[None]) is not None:
        raise FileFormatError(path, "holds NaN or infinite pixels")
    return pixels if shape is None else conform(pixels, shape)


def _pixels(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return np.asarray(image).astype(np.uint16)  # Pillow's own conversions clip these at 255
    if image.mode in ("I", "F"):
        return np.asarray(image, np.float32)
    mode = "L" if _is_grey(image) else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == mode else image.convert(mode))


def check_channels(have: int, want: int) -> None:
    if have != want and {have, want} != {1, 3}:
        raise ValueError(f"the images have {have} channels where {want} are needed")


def conform(pixels: np.ndarray, shape: Shape) -> np.ndarray:
    """An (H, W, C) image stretched to `shape`, and turned from grey to colour or back if need be."""
    height, width, channels = shape
    check_channels(pixels.shape[2], channels)
    if pixels.shape[2] > channels:
        pixels = _as_type(pixels @ _LUMA, pixels.dtype)[..., None]
    if pixels.shape[:2] != (height, width):
        planes = np.moveaxis(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32), 2, 0)
        resized = [
            Image.fromarray(plane).resize((width, height), Image.Resampling.BICUBIC) for plane in planes
        ]
        pixels = _as_type(np.dstack([np.asarray(plane) for plane in resized]), pixels.dtype)
    return pixels if pixels.shape == shape else np.repeat(pixels, channels, axis=2)


def _as_type(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    white = full_scale(dtype)
    if white is None or values.dtype == dtype:
        return values if values.dtype == dtype else values.astype(np.float32)
    return np.clip(np.rint(values), 0, white).astype(dtype)


def join(batches: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate batches of images, deepening 8-bit ones if others are deeper so that white stays white."""
    types = {batch.dtype for batch in batches}
    if types == {np.dtype(np.uint8), np.dtype(np.uint16)}:
        batches = [batch * np.uint16(257) if batch.dtype == np.uint8 else batch for batch in batches]
    elif len(types) > 1:
        batches = [to_unit_floats(batch) for batch in batches]
    return np.concatenate(batches)


class LazyImages:
    """An (N, H, W, C) array whose images are made when indexed along the first axis."""

    ndim = 4

    def __init__(self, items: Any, read: Callable[[Any, Shape], np.ndarray], image_shape: Shape) -> None:
        self._items, self._read = items, read
        self.shape = (len(items), *image_shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        if isinstance(rows, tuple):  # scikit-learn indexes with (rows, ...)
            single = np.ndim(rows[0]) == 0 and not isinstance(rows[0], slice)
            return self[rows[0]][rows[1:] if single else (slice(None), *rows[1:])]
        if isinstance(rows, int | np.integer):
            return self._read(self._items[rows], self.shape[1:])
        chosen = range(len(self))[rows] if isinstance(rows, slice) else np.asarray(rows)
        if isinstance(chosen, np.ndarray) and chosen.dtype == bool:
            chosen = np.flatnonzero(chosen)
        if not len(chosen):
            return np.empty((0, *self.shape[1:]), np.uint8)

        def read_group(start: int) -> np.ndarray:
            return join([self[row][None] for row in chosen[start : start + _FILES_PER_TASK]])

        with ThreadPoolExecutor(fc.get_num_threads()) as pool:
            return join(list(pool.map(read_group, range(0, len(chosen), _FILES_PER_TASK))))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)
