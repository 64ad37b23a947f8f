"""fastconv predict: a CSV of name, label and probability."""

import sys
from argparse import Namespace
from collections.abc import Iterator

from fastconv._io.files import STDOUT, FileFormatError, atomic_write
from fastconv.cli._common import ImageModel, csv_lines, open_model_and_images
from fastconv.cli._outputs import check_writable, refuse_overwriting
from fastconv.datasets import Dataset


def run(args: Namespace) -> None:
    check_writable(args.output)
    model, data = open_model_and_images(args)
    refuse_overwriting([args.output], [args.model, *data.files()])
    if not hasattr(model.estimator, "predict_proba"):
        raise FileFormatError(args.model, "holds no classifier that gives probabilities")
    if args.output not in (None, STDOUT):
        with atomic_write(args.output) as stream:
            stream.writelines(_table(model, data))
    elif hasattr(sys.stdout, "buffer"):
        sys.stdout.buffer.writelines(_table(model, data))
    else:  # a notebook's, for one
        sys.stdout.writelines(lines.decode(errors="replace") for lines in _table(model, data))


def _table(model: ImageModel, data: Dataset) -> Iterator[bytes]:
    header = [
        ("name", "label", "probability")
    ]  # goes out with the first rows, so an early error prints nothing
    for rows, probabilities in model.apply(model.estimator.predict_proba, data, "Predicting"):
        labels = model.estimator.classes_[probabilities.argmax(axis=1)].tolist()
        best = (f"{probability:.4f}" for probability in probabilities.max(axis=1))
        yield csv_lines([*header, *zip(data.names(rows), labels, best, strict=True)])
        header = []
