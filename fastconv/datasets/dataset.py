"""The one form in which every reader returns its images."""

import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from fastconv._io.files import FileFormatError, StrPath
from fastconv._io.pixels import first_not_finite
from fastconv.datasets.images import LazyImages, Shape, check_channels, conform, image_shape, read_image

MAX_DEFAULT_SIDE = 96
_BATCH_VALUES, _BATCH_IMAGES = 1 << 23, 256


@dataclass(frozen=True, eq=False)
class Dataset:
    """Images, with labels if they have any. Files are decoded, and memory maps read, only on demand."""

    source: str
    items: Any  # an (N, H, W, C) array, or a 1-D array of file names relative to `root`
    labels: np.ndarray | None = None
    class_names: tuple[str, ...] = ()
    root: str = ""
    wanted_shape: Shape | None = None
    read_from: tuple[str, ...] = ()  # the array, label and class-name files behind it

    def __len__(self) -> int:
        return len(self.items)

    @property
    def is_files(self) -> bool:
        return self.items.ndim == 1

    @property
    def classes(self) -> np.ndarray:
        """The distinct labels, sorted."""
        return np.unique([] if self.labels is None else self.labels)

    @cached_property
    def image_shape(self) -> Shape:
        """For files, unless resized: their median size, in colour if any is, and scaled down if large."""
        if self.wanted_shape or not self.is_files:
            return self.wanted_shape or self.items.shape[1:]
        shapes = np.array([image_shape(os.path.join(self.root, name)) for name in self.items])
        return (*shrunk(*np.median(shapes[:, :2], axis=0)), int(shapes[:, 2].max()))

    @property
    def images(self) -> np.ndarray | LazyImages:
        """An (N, H, W, C) array, or a lazy stand-in that `np.asarray` loads."""
        if self.is_files:
            return LazyImages(self.items, self._read_file, self.image_shape)
        same = self.image_shape == self.items.shape[1:]
        return self.items if same else LazyImages(self.items, conform, self.image_shape)

    def _read_file(self, name: str, shape: Shape) -> np.ndarray:
        return read_image(os.path.join(self.root, name), shape)

    def names(self, rows: slice = slice(None)) -> list[str]:
        """Each image's file name, or its index within its file."""
        if self.is_files:
            return list(self.items[rows])
        return [f"{os.path.basename(self.source)}[{row}]" for row in range(len(self))[rows]]

    def files(self) -> list[str]:
        """Every file that it has read or will read."""
        images = [os.path.join(self.root, name) for name in self.items] if self.is_files else []
        return [*self.read_from, *images]

    def resized(self, shape: Shape) -> Self:
        try:
            check_channels(3 if self.is_files else self.items.shape[3], shape[2])
        except ValueError as error:
            raise FileFormatError(self.source, str(error)) from None
        return replace(self, wanted_shape=tuple(shape))  # type: ignore[arg-type]

    def select(self, classes: Sequence[object]) -> Self:
        """Only the images of `classes`, given as labels or as positions in `class_names`."""
        if self.labels is None:
            raise FileFormatError(self.source, "has no labels to choose classes from")
        labels = self.labels.astype(str)
        present = np.unique(labels).tolist()
        aliases = {str(i): name for i, name in enumerate(self.class_names)} | {name: name for name in present}
        for name in map(str, classes):
            if name not in aliases:
                raise FileFormatError(self.source, f"has no class {name!r}; it has {', '.join(present[:30])}")
        return self.subset(np.isin(labels, [aliases[str(name)] for name in classes]))

    def subset(self, rows: slice | np.ndarray) -> Self:
        labels = None if self.labels is None else self.labels[rows]
        if isinstance(self.items, np.memmap | LazyImages):  # indexing would read them all into memory
            chosen = np.arange(len(self))[rows]
            items = LazyImages(chosen, partial(_pick, self.items), self.items.shape[1:])
            return replace(self, items=items, labels=labels)
        return replace(self, items=self.items[rows], labels=labels)

    def batches(self, start: int = 0) -> Iterator[tuple[slice, np.ndarray]]:
        """Rows and their images, from `start` on. The next batch is read while the caller uses this one."""
        images = self.images
        step = max(1, min(_BATCH_IMAGES, _BATCH_VALUES // math.prod(self.image_shape)))

        def read(first: int) -> tuple[slice, np.ndarray]:
            rows = slice(first, min(first + step, len(self)))
            batch = np.ascontiguousarray(images[rows])
            if (bad := first_not_finite(batch)) is not None:
                raise FileFormatError(self.source, f"image {first + bad} holds NaN or infinite pixels")
            return rows, batch

        with ThreadPoolExecutor(1) as reader:
            ahead = reader.submit(read, start)
            for first in range(start, len(self), step):
                current = ahead.result()
                ahead = reader.submit(read, min(first + step, len(self)))
                yield current


def _pick(images: Any, row: int, shape: Shape) -> np.ndarray:
    return np.asarray(images[row])


def also_read_from(data: Dataset, *paths: StrPath) -> Dataset:
    return replace(data, read_from=(*data.read_from, *map(str, paths)))


def shrunk(height: float, width: float) -> tuple[int, int]:
    """The size scaled down to an area of at most MAX_DEFAULT_SIDE², as more pixels mostly add time."""
    factor = min(1.0, MAX_DEFAULT_SIDE / math.sqrt(height * width))
    return max(1, round(height * factor)), max(1, round(width * factor))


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
    elif layout is None and images.shape[1] <= 4 < images.shape[3]:
        raise FileFormatError(
            source,
            f"the shape {images.shape} looks channels-first; if it is, give the layout as NCHW (--layout)",
        )
    if labels is not None:
        labels = checked_labels(source, labels, len(images), class_names)
    return Dataset(os.fspath(source), images, labels, tuple(class_names), read_from=(os.fspath(source),))


def checked_labels(
    source: StrPath, labels: np.ndarray, count: int, class_names: Sequence[str] = ()
) -> np.ndarray:
    """One integer or string an image; with `class_names`, integers index them."""
    if labels.shape not in ((count,), (count, 1), (1, count)):
        raise FileFormatError(source, f"has labels of shape {labels.shape} for {count} images")
    labels = np.array(labels).reshape(count)
    if labels.dtype.kind == "f":  # MATLAB's only way
        if not np.all((labels == np.rint(labels)) & (np.abs(labels) <= 2.0**53)):
            raise FileFormatError(source, "has labels that are NaN or not whole numbers")
        labels = labels.astype(np.int64)
    elif labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "replace")
    elif labels.dtype.kind not in "biuU":
        raise FileFormatError(source, f"has labels of type {labels.dtype}; they must be integers or strings")
    if class_names and labels.dtype.kind in "iu":
        if labels.min() < 0 or labels.max() >= len(class_names):
            raise FileFormatError(source, f"has labels outside its {len(class_names)} class names")
        return np.array(class_names)[labels.astype(np.intp)]
    return labels
