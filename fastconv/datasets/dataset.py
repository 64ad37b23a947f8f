"""The one form in which every reader returns its images."""

import math
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Self

import numpy as np

from fastconv._io.files import FileFormatError, StrPath, UnreadableFilesError
from fastconv._io.pixels import first_not_finite
from fastconv._io.progress import progress_bar
from fastconv.datasets.images import image_shape, read_for_shape
from fastconv.datasets.lazy import ImageStore, LazyImages, StoredImages, read_each
from fastconv.datasets.pixels import (
    Shape,
    channels_convert,
    check_channels,
    conform,
)

MAX_DEFAULT_SIDE = 96
_BATCH_VALUES, _BATCH_IMAGES = 1 << 23, 256
_SAMPLED_HEADERS = 101  # enough for a median, and a small share of the time to read any large set

Unreadable = dict[int, FileFormatError]  # by row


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
    passed_over: tuple[tuple[str, str], ...] = ()  # each file that was left out, with the reason
    file_names: np.ndarray | None = None  # what `names()` gave before the images were decoded
    sharp: bool = False  # decode large JPEGs with a margin over the wanted size, at a third of the speed
    masks: bool = True  # honour the no-data tags of integer files
    mask_nan: bool = False  # take NaN in an array for no data, as in a TIFF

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
    def typical_shape(self) -> Shape:
        """`image_shape`, with files that are grey or colour taken for colour. It opens only a few."""
        if self.wanted_shape or not self.is_files:
            return self.wanted_shape or self.items.shape[1:]
        order = np.random.default_rng(0).permutation(len(self))
        errors: Unreadable = {}
        for start in range(0, len(self), _SAMPLED_HEADERS):
            rows = order[start : start + _SAMPLED_HEADERS]
            headers = [self._headers(slice(row, row + 1))[0] for row in rows]
            if shapes := [shape for shape in headers if isinstance(shape, tuple)]:
                channels = Counter(3 if shape[2] == 1 else shape[2] for shape in shapes).most_common(1)[0][0]
                return (*shrunk(*np.median([shape[:2] for shape in shapes], axis=0)), channels)
            errors |= dict(zip(rows, headers, strict=True))
        raise UnreadableFilesError([errors[row] for row in sorted(errors)])

    @cached_property
    def image_shape(self) -> Shape:
        """For files, unless resized: their median size, in colour if any is, and scaled down if large."""
        height, width, channels = self.typical_shape
        if self.wanted_shape or not self.is_files or channels != 3:
            return height, width, channels
        for start in range(0, len(self), _SAMPLED_HEADERS):
            headers = self._headers(slice(start, start + _SAMPLED_HEADERS))
            if any(isinstance(shape, tuple) and shape[2] == 3 for shape in headers):
                return height, width, 3
        return height, width, 1

    def _headers(self, rows: slice) -> list[Any]:
        return read_each(lambda name: image_shape(path_under(self.root, name)), self.items[rows])

    @property
    def images(self) -> np.ndarray | LazyImages:
        """An (N, H, W, C) array, or a lazy stand-in that `np.asarray` loads."""
        shape, root, items = self.typical_shape, self.root, self.items
        if self.is_files:
            channels = shape[2] if self.wanted_shape else lambda: self.image_shape[2]
            read = partial(read_for_shape, shape=shape, sharp=self.sharp, masks=self.masks)
            return LazyImages(items, lambda name: read(path_under(root, name)), shape[:2], channels)
        if self.mask_nan:
            return LazyImages(
                np.arange(len(self)), lambda row: conform(_nan_masked(items[row]), shape), shape[:2], shape[2]
            )
        if shape == items.shape[1:]:
            return items
        return LazyImages(np.arange(len(self)), lambda row: conform(items[row], shape), shape[:2], shape[2])

    def names(self, rows: slice | np.ndarray = slice(None)) -> list[str]:
        """Each image's file name, or its index within its file."""
        if (known := self.items if self.is_files else self.file_names) is not None:
            return [name.replace(os.sep, "/") for name in known[rows]]
        indices = range(len(self))[rows] if isinstance(rows, slice) else rows
        return [f"{os.path.basename(self.source)}[{row}]" for row in indices]

    def files(self) -> list[str]:
        """Every file that it has read or will read."""
        return [*self.read_from, *self.image_paths()]

    def image_paths(self) -> list[str]:
        return [path_under(self.root, name) for name in self.items] if self.is_files else []

    def resized(self, shape: Shape) -> Self:
        try:
            if not channels_convert(self.typical_shape[2] if len(self) else shape[2], shape[2]):
                check_channels(self.image_shape[2], shape[2])
        except UnreadableFilesError:
            pass  # they are named when they are read
        except ValueError as error:
            raise FileFormatError(self.source, str(error)) from None
        return replace(self, wanted_shape=tuple(shape))  # type: ignore[arg-type]

    def select(self, classes: Sequence[object]) -> Self:
        """Only the images of `classes`, given as labels or as positions in `class_names`."""
        if self.labels is None:
            raise FileFormatError(self.source, "has no labels to choose classes from")
        labels, wanted = self.labels.astype(str), [composed(str(name)) for name in classes]
        present = np.unique(labels).tolist()
        aliases = {str(i): composed(name) for i, name in enumerate(self.class_names)}
        aliases |= {name: name for name in present}
        for name in wanted:
            if name not in aliases:
                raise FileFormatError(self.source, f"has no class {name!r}; it has {', '.join(present[:30])}")
        return self.subset(np.isin(labels, [aliases[name] for name in wanted]))

    def subset(self, rows: slice | np.ndarray) -> Self:
        chosen, items = np.arange(len(self))[rows], self.items
        if isinstance(items, np.memmap):  # indexing would read them all into memory
            items = LazyImages(np.arange(len(self)), items.__getitem__, items.shape[1:3], items.shape[3])
        return replace(
            self,
            items=items.subset(chosen) if isinstance(items, LazyImages) else items[rows],
            labels=None if self.labels is None else self.labels[rows],
            file_names=None if self.file_names is None else self.file_names[rows],
        )

    def batches(self, start: int = 0) -> Iterator[tuple[slice, np.ndarray]]:
        """Rows and their images, from `start` on. The next batch is read while the caller uses this one."""
        for rows, batch in self.readable_batches(start, by_type=False):
            yield slice(int(rows[0]), int(rows[-1]) + 1), batch

    def readable_batches(
        self, start: int = 0, skipped: Unreadable | None = None, by_type: bool = True
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """As `batches`, with arrays of rows. Unreadable files go to `skipped`, or else raise, all at once.

        `by_type` ends a batch where the type changes, so that no image is rescaled to suit its neighbours.
        """
        images = self.images
        for rows, results in self._read_ahead(images, start, skipped):
            if not isinstance(images, LazyImages):
                yield rows, results
                continue
            changes = [
                at for at in range(1, len(rows)) if by_type and results[at].dtype != results[at - 1].dtype
            ]
            for first, end in pairwise([0, *changes, len(rows)]):
                yield rows[first:end], images.stack(results[first:end])

    def decoded(self, skipped: Unreadable, keep_colour: bool = False) -> Self:
        """The readable images, each decoded and stretched once and then kept, in bounded memory.

        Grey pictures are often saved as RGB or with a palette. If all are grey, so is the result, unless
        `keep_colour` is set.
        """
        images, store = self.images, ImageStore(self.typical_shape[:2])
        names = np.array(self.names(), dtype=object)
        if not self.is_files and images is self.items:  # an array that needs no work is only looked through
            colourless = not keep_colour and self.image_shape[2] == 3
            with progress_bar("Reading", len(self)) as advance:
                for _, batch in self.batches():
                    colourless = colourless and _is_colourless(batch)
                    advance(len(batch))
            if not colourless:
                return replace(self, file_names=names)
        with progress_bar("Reading", len(self)) as advance:
            for rows, results in self._read_ahead(images, 0, skipped):
                for image in results:
                    store.append(image[..., :1] if _is_colourless(image) else image)
                advance(len(rows))
        if keep_colour or not len(store):
            store.form.channels = self.typical_shape[2]
        kept = replace(self, file_names=names).subset(~np.isin(np.arange(len(self)), list(skipped)))
        return replace(kept, items=StoredImages(store), wanted_shape=None, mask_nan=False)

    def _read_ahead(
        self, images: np.ndarray | LazyImages, start: int, skipped: Unreadable | None
    ) -> Iterator[tuple[np.ndarray, Any]]:
        step = max(1, min(_BATCH_IMAGES, _BATCH_VALUES // math.prod(self.typical_shape)))

        def read(first: int) -> Any:
            rows = slice(first, first + step)
            results: Any = (
                images.attempt(rows) if isinstance(images, LazyImages) else np.ascontiguousarray(images[rows])
            )
            for row, image in enumerate(() if self.is_files else results, first):
                if first_not_finite(np.ma.filled(image, 0)[None]) is not None:
                    advice = "" if np.isinf(image).any() else "; if NaN means no data, add --fill-nan"
                    raise FileFormatError(self.source, f"image {row} holds NaN or infinite pixels{advice}")
            return results

        unreadable: Unreadable = {} if skipped is None else skipped
        with ThreadPoolExecutor(1) as reader:
            ahead = reader.submit(read, start)
            for first in range(start, len(self), step):
                results, ahead = ahead.result(), reader.submit(read, first + step)
                rows = np.arange(first, first + len(results))
                if self.is_files:
                    bad = [isinstance(result, FileFormatError) for result in results]
                    unreadable |= {int(row): results[row - first] for row in rows[bad]}
                    rows = rows[np.logical_not(bad)]
                    results = [results[row - first] for row in rows]
                if len(rows) and (skipped is not None or not unreadable):
                    yield rows, results
        if unreadable and skipped is None:
            raise UnreadableFilesError(list(unreadable.values()))


def _nan_masked(image: np.ndarray) -> np.ndarray:
    return np.ma.array(image, mask=gaps) if (gaps := np.isnan(image)).any() else image


def _is_colourless(images: np.ndarray) -> bool:
    if images.shape[-1] != 3:
        return False
    values, mask = np.ma.getdata(images), np.ma.getmask(images)
    if len(set(values[(0,) * (values.ndim - 1)].tolist())) > 1:  # one pixel settles most photographs
        return False
    parts = [values] if mask is np.ma.nomask else [values, np.asarray(mask)]
    return all(np.array_equal(part[..., 0], part[..., band]) for part in parts for band in (1, 2))


def path_under(root: StrPath, name: str) -> str:
    """Names have forward slashes on every system. Paths, which messages show, have the system's own."""
    return os.path.join(root, name.replace("/", os.sep))


def composed(text: str) -> str:
    """`text` in Unicode's composed form. macOS stores an accent as a character of its own."""
    return unicodedata.normalize("NFC", text)


def from_files(names: Sequence[str], root: StrPath = "") -> Dataset:
    """Unlabelled image files."""
    return Dataset(os.fspath(root) or names[0], np.array(names, dtype=object), root=os.fspath(root))


def also_read_from(data: Dataset, *paths: StrPath) -> Dataset:
    return replace(data, read_from=(*data.read_from, *map(str, paths)))


def shrunk(height: float, width: float) -> tuple[int, int]:
    """The size scaled down to an area of at most MAX_DEFAULT_SIDE², as more pixels mostly add time."""
    factor = min(1.0, MAX_DEFAULT_SIDE / math.sqrt(height * width))
    return max(1, round(height * factor)), max(1, round(width * factor))
