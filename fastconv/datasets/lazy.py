"""Images that are made only when asked for, on every thread, and a store for those that are made once."""

import copy
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np

import fastconv as fc
from fastconv._io.files import FileFormatError, UnreadableFilesError, naming
from fastconv.datasets.pixels import CommonForm, Shape, join

_FILES_PER_TASK = 16
_STORE_MEMORY_BYTES = 1 << 28


def read_each(read: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """`read` of each item, or the FileFormatError that it gave."""

    def attempt(item: Any) -> Any:
        try:
            return read(item)
        except FileFormatError as error:
            return FileFormatError(*error.args)  # without the traceback, which holds the file's content
        except OSError as error:  # a broken link, or no permission
            if not error.filename:
                raise
            return FileFormatError(error.filename, str(error.strerror))

    threads = min(fc.get_num_threads(), len(items))
    if threads <= 1:
        return [attempt(item) for item in items]
    step = min(_FILES_PER_TASK, len(items) // threads)
    with ThreadPoolExecutor(threads) as pool:
        groups = pool.map(
            lambda at: [attempt(item) for item in items[at : at + step]], range(0, len(items), step)
        )
        return [result for group in groups for result in group]


class LazyImages:
    """An (N, H, W, C) array whose images are made when indexed along the first axis.

    Indexing gives a masked array where there are no-data pixels, and `np.asarray` gives floats with NaN.
    `channels` may be a function, for files whose headers need not be read unless the shape is asked for.
    """

    ndim = 4

    def __init__(
        self,
        items: Any,
        read: Callable[[Any], np.ndarray],
        size: tuple[int, int],
        channels: int | Callable[[], int],
    ) -> None:
        self._items, self.read, self._size, self._channels = items, read, size, channels

    def __len__(self) -> int:
        return len(self._items)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self), *self._size, self._channels() if callable(self._channels) else self._channels

    def subset(self, rows: Any) -> Self:
        chosen = copy.copy(self)
        chosen._items = self._items[rows]
        return chosen

    def attempt(self, rows: Any) -> list[np.ndarray | FileFormatError]:
        """Each of those images or its error. A grey image among colour ones is left grey."""
        return read_each(self.read, self._items[rows])

    def stack(self, images: Sequence[np.ndarray]) -> np.ndarray:
        if not images:
            return np.empty((0, *self.shape[1:]), np.uint8)
        batch = join(image[None] for image in images)
        if batch.shape[3] > 1 or (len(batch) == len(self) and callable(self._channels)):
            return batch
        return batch if self.shape[3] == 1 else batch.repeat(self.shape[3], axis=3)

    def __getitem__(self, rows: Any) -> np.ndarray:
        if isinstance(rows, tuple):  # scikit-learn indexes with (rows, ...)
            single = np.ndim(rows[0]) == 0 and not isinstance(rows[0], slice)
            return self[rows[0]][rows[1:] if single else (slice(None), *rows[1:])]
        if isinstance(rows, int | np.integer):
            return self[[rows]][0]
        results = self.attempt(rows)
        if errors := [result for result in results if isinstance(result, FileFormatError)]:
            raise UnreadableFilesError(errors)
        return self.stack(results)  # type: ignore[arg-type]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        images = self[:]
        if isinstance(images, np.ma.MaskedArray):
            images = np.ma.filled(images.astype(np.result_type(images.dtype, np.float32)), np.nan)
        return np.asarray(images, dtype)


class ImageStore:
    """Decoded images of one size: in memory while they are few, and then in a temporary file.

    Plain reads, unlike a memory map, keep the process's memory flat however large the file grows.
    """

    def __init__(self, size: tuple[int, int]) -> None:
        self.form, self._size = CommonForm(), size
        self.with_no_data = 0
        self.empty: list[int] = []  # the rows that hold nothing but no-data pixels
        self._file = tempfile.SpooledTemporaryFile(_STORE_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._records: list[tuple[int, np.dtype, int, bool]] = []  # offset, type, channels, has a mask
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._records)

    @property
    def image_shape(self) -> Shape:
        return *self._size, self.form.channels

    def append(self, image: np.ndarray) -> None:
        masked = np.ma.is_masked(image)
        self.form.include(image)
        if masked and np.ma.getmaskarray(image).all():
            self.empty.append(len(self))
        else:
            self.with_no_data += masked
        self._records.append((self._file.tell(), image.dtype, image.shape[2], masked))
        with naming(f"the temporary folder {tempfile.gettempdir()} (set TMPDIR for another)"):
            self._file.write(np.ma.getdata(image).tobytes())
            if masked:
                self._file.write(np.ma.getmaskarray(image).tobytes())

    def read(self, row: int) -> np.ndarray:
        offset, dtype, channels, masked = self._records[row]
        image = np.empty((*self._size, channels), dtype)
        mask = np.empty(image.shape if masked else 0, bool)
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(image.data)
            self._file.readinto(mask.data)
        return self.form.convert(np.ma.array(image, mask=mask) if masked else image)


class StoredImages(LazyImages):
    """Rows of an `ImageStore`, which one thread copies out faster than several would."""

    def __init__(self, store: ImageStore) -> None:
        super().__init__(np.arange(len(store)), store.read, store.image_shape[:2], store.image_shape[2])
        self.store, self.dtype = store, store.form.dtype

    def attempt(self, rows: Any) -> list[np.ndarray | FileFormatError]:
        return [self.read(row) for row in self._items[rows]]
