"""fastconv predict: a CSV of each image's label and probability, or of its values."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
from sklearn.base import is_regressor

from fastconv._io.files import STDOUT, FileFormatError, atomic_write
from fastconv.cli._common import ImageModel, csv_lines, list_skipped, open_model_and_images
from fastconv.cli._outputs import check_writable, refuse_overwriting
from fastconv.cli._summary import default_target_names
from fastconv.datasets.dataset import Dataset, Unreadable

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
    results = model.apply(partial(columns, model), data, "Predicting", skipped=skipped)
    for index, (rows, result) in enumerate(results):
        titles, cells = zip(*result, strict=True)
        header = [] if index else [("name", *titles)]  # with the first rows, so an early error prints nothing
        yield csv_lines([*header, *zip(data.names(rows), *cells, strict=True)])
    list_skipped(skipped, len(data))
