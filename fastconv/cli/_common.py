"""What the commands share: opening a model with its images, and writing CSV."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from fastconv import datasets, learn
from fastconv._core.system import expand_wildcards
from fastconv._io.files import FileFormatError
from fastconv._io.progress import progress_bar
from fastconv.cli._summary import passed_over
from fastconv.cli._text import complain
from fastconv.datasets.dataset import Dataset, Unreadable, from_files
from fastconv.datasets.folders import NOT_AN_IMAGE, list_files
from fastconv.datasets.images import IMAGE_SUFFIXES
from fastconv.datasets.pixels import Shape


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

    @property
    def target_names(self) -> list[str] | None:
        """A regression's targets, if it has names for them."""
        last_step = self.estimator[-1] if isinstance(self.estimator, Pipeline) else self.estimator
        return getattr(last_step, "target_names_", None)

    def arrange(self, batch: np.ndarray) -> np.ndarray:
        """NHWC images as the model takes them."""
        channels_last = self.features is not None and self.features.layout == "NHWC"
        return batch if channels_last else batch.transpose(0, 3, 1, 2)

    def apply(
        self, method: Any, data: Dataset, description: str, start: int = 0, skipped: Unreadable | None = None
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """`method` of each batch, with the batch's rows."""
        with progress_bar(description, len(data) - start) as advance:
            for rows, batch in data.readable_batches(start, skipped):
                with naming_images(data, rows):
                    result = method(self.arrange(batch))
                yield rows, result
                advance(len(batch))


@contextmanager
def naming_images(data: Dataset, rows: np.ndarray) -> Iterator[None]:
    """Put the source, and the image's name in place of its index, into a model's complaint about `rows`."""

    def name(index: re.Match) -> str:
        return f"image {data.names(rows[[int(index[1])]])[0]}" if int(index[1]) < len(rows) else index[0]

    try:
        yield
    except FileFormatError:
        raise
    except ValueError as error:
        cause = re.sub(r"\bimage (\d+)\b", name, str(error))
        raise FileFormatError(
            data.source, re.sub("set check_images=False( on the model)?", "add --unchecked", cause)
        ) from error


def open_model_and_images(args: Namespace) -> tuple[ImageModel, Dataset]:
    model = ImageModel(learn.load(args.model))
    if model.image_shape is None:
        raise FileFormatError(
            args.model, f"holds a {type(model.first_step).__name__}, not a fitted image model"
        )
    model.first_step.no_data, model.first_step.check_images = "fill", not args.unchecked
    paths = [path for given in args.images for path in expand_wildcards(given)]
    if len(paths) == 1:
        data = datasets.load(paths[0], args.split, layout=args.layout, labels=False)
    elif args.split:
        raise ValueError("--split goes with one folder or file")
    else:
        data = _several(paths)
    for line in passed_over([data]):
        complain(line)
    # Files of format version 1 record no pixel type. Their models were trained on sharply decoded JPEGs, and
    # on the values of no-data pixels.
    old = model.first_step.pixel_scale_.trained_on is None
    return model, replace(data, sharp=old, masks=not old, mask_nan=args.fill_nan).resized(model.image_shape)


def _several(paths: list[str]) -> Dataset:
    images, others = [], []
    for path in paths:
        if os.path.isdir(path) and (found := list_files(path))[0]:
            images += [os.path.join(path, name) for name in found[0]]
            others += [(os.path.join(path, name), NOT_AN_IMAGE) for name in found[1]]
        elif path.lower().endswith(IMAGE_SUFFIXES):
            images.append(path)
        else:
            raise FileFormatError(path, "not an image or a folder of images; give an array file on its own")
    return replace(from_files(images), passed_over=tuple(others))


def list_skipped(skipped: Unreadable | None, total: int) -> None:
    """Name the files that --skip-unreadable left out, and stop if that was all of them."""
    for _, error in sorted((skipped or {}).items()):
        complain(f"skipped {error}")
    if skipped and len(skipped) == total:
        raise ValueError(f"none of the {total:,} files could be read")


def csv_lines(rows: Iterable[Iterable[object]]) -> bytes:
    """UTF-8 CSV, in which file names that are not UTF-8 keep their bytes."""
    text = "".join(",".join(map(_cell, row)) + "\n" for row in rows)
    return text.encode(errors=sys.getfilesystemencodeerrors())


def _cell(value: object) -> str:
    if not isinstance(value, str):
        return str(value)
    if re.match(r"\s*[=+\-@]|[\t\r]", value):  # a spreadsheet would run it as a formula
        value = "'" + value
    # The csv module cannot be told to quote the other separators that spreadsheets split on.
    return '"' + value.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', value) else value
