"""fastconv predict: a CSV of each image's label and probability, or of its values."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from sklearn.base import is_regressor

from fastconv._core.system import STDOUT
from fastconv._io.files import FileFormatError, atomic_write
from fastconv.cli._common import ImageModel, csv_lines, list_skipped, open_model_and_images
from fastconv.cli._outputs import check_writable, refuse_overwriting
from fastconv.cli._summary import default_target_names
from fastconv.cli._text import complain, counted
from fastconv.datasets.dataset import Dataset, Unreadable
from fastconv.datasets.labels import examples

Columns = list[tuple[str, Iterable[object]]]


def run(args: Namespace) -> None:
    check_writable(args.output)
    model, data = open_model_and_images(args)
    refuse_overwriting([args.output], [args.model, *data.files()])
    if hasattr(model.estimator, "predict_proba"):
        columns = _labels
    elif model.features is not None and is_regressor(model.estimator):
        columns = _values
    else:
        raise FileFormatError(args.model, "holds no regression, and no classifier that gives probabilities")
    table = _table(model, data, columns, {} if args.skip_unreadable else None)
    if args.output not in (None, STDOUT):
        with atomic_write(args.output) as stream:
            stream.writelines(table)
    elif hasattr(sys.stdout, "buffer"):
        sys.stdout.buffer.writelines(table)
    else:  # a notebook's, for one
        sys.stdout.writelines(lines.decode(errors="replace") for lines in table)


def _labels(model: ImageModel, batch: np.ndarray) -> Columns:
    probabilities = model.estimator.predict_proba(batch)
    labels = model.estimator.classes_[probabilities.argmax(axis=1)].tolist()
    return [("label", labels), ("probability", [f"{best:.4f}" for best in probabilities.max(axis=1)])]


def _values(model: ImageModel, batch: np.ndarray) -> Columns:
    values = model.estimator.predict(batch).reshape(len(batch), -1).T
    return list(zip(model.target_names or default_target_names(len(values)), values, strict=True))


def _table(
    model: ImageModel,
    data: Dataset,
    columns: Callable[[ImageModel, np.ndarray], Columns],
    skipped: Unreadable | None,
) -> Iterator[bytes]:
    def answer(batch: np.ndarray) -> tuple[Columns, Any]:
        return columns(model, batch), np.ma.getmaskarray(batch).all(axis=(1, 2, 3))

    unanswered: list[str] = []
    for index, (rows, (result, empty)) in enumerate(model.apply(answer, data, "Predicting", skipped=skipped)):
        titles, cells = zip(*result, strict=True)
        lines = list(zip(data.names(rows), *cells, strict=True))
        for at in np.flatnonzero(empty):
            unanswered.append(lines[at][0])
            lines[at] = (lines[at][0], *[""] * len(titles))
        header = [] if index else [("name", *titles)]  # with the first rows, so an early error prints nothing
        yield csv_lines([*header, *lines])
    if unanswered:
        count = counted(len(unanswered), "image")
        complain(f"no answer for {count} with only no-data pixels: {examples(unanswered)}")
    list_skipped(skipped, len(data))
