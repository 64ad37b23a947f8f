"""What the commands share: opening a model with its images, and writing CSV."""

import os
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from fastconv import datasets, learn
from fastconv._io.files import FileFormatError
from fastconv._io.progress import progress_bar
from fastconv.datasets import Dataset
from fastconv.datasets.images import IMAGE_SUFFIXES, Shape, list_images
from fastconv.datasets.sources import from_files


@dataclass(frozen=True)
class ImageModel:
    """A fitted model that takes images: a network, `ConvFeatures`, or a Pipeline that starts with one."""

    estimator: Any

    @property
    def first_step(self) -> Any:
        return self.estimator[0] if isinstance(self.estimator, Pipeline) else self.estimator

    @property
    def features(self) -> learn.ConvFeatures | None:
        return self.first_step if isinstance(self.first_step, learn.ConvFeatures) else None

    @property
    def image_shape(self) -> Shape | None:
        return getattr(self.first_step, "image_shape_", None)

    def arrange(self, batch: np.ndarray) -> np.ndarray:
        """NHWC images as the model takes them."""
        channels_last = self.features is not None and self.features.layout == "NHWC"
        return batch if channels_last else batch.transpose(0, 3, 1, 2)

    def apply(
        self, method: Any, data: Dataset, description: str, start: int = 0
    ) -> Iterator[tuple[slice, Any]]:
        """`method` of each batch, with the batch's rows."""
        with progress_bar(description, len(data) - start) as advance:
            for rows, batch in data.batches(start):
                try:
                    result = method(self.arrange(batch))
                except ValueError as error:
                    raise FileFormatError(data.source, str(error)) from error
                yield rows, result
                advance(len(batch))


def open_model_and_images(args: Namespace) -> tuple[ImageModel, Dataset]:
    model = ImageModel(learn.load(args.model))
    if model.image_shape is None:
        raise FileFormatError(
            args.model, f"holds a {type(model.first_step).__name__}, not a fitted image model"
        )
    if len(args.images) == 1:
        data = datasets.load(args.images[0], args.split, layout=args.layout)
    else:
        data = from_files([name for path in args.images for name in _image_files(path)])
    return model, data.resized(model.image_shape)


def _image_files(path: str) -> list[str]:
    if os.path.isdir(path) and (names := list_images(path)):
        return [os.path.join(path, name) for name in names]
    if not path.lower().endswith(IMAGE_SUFFIXES):
        raise FileFormatError(path, "not an image or a folder of images; give an array file on its own")
    return [path]


def csv_lines(rows: Iterable[Iterable[object]]) -> bytes:
    """UTF-8 CSV, in which file names that are not UTF-8 keep their bytes."""
    return "".join(",".join(map(_cell, row)) + "\n" for row in rows).encode(errors="surrogateescape")


def _cell(value: object) -> str:
    if not isinstance(value, str):
        return str(value)
    if re.match(r"\s*[=+\-@]|[\t\r]", value):  # a spreadsheet would run it as a formula
        value = "'" + value
    # The csv module cannot be told to quote the other separators that spreadsheets split on.
    return '"' + value.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', value) else value
