"""Scoring a trained model on the held-out images."""

import numpy as np
from sklearn.metrics import r2_score, root_mean_squared_error

from fastconv.cli._common import ImageModel
from fastconv.cli._report import write_report
from fastconv.cli._summary import print_table
from fastconv.cli._text import counted, say
from fastconv.datasets import Dataset


def evaluate(model: ImageModel, train: Dataset, test: Dataset, report: str | None) -> None:
    """Print the held-out scores, and write the pictures if there is a `report` folder."""
    truth = predicted = None
    if len(test) > bool(model.target_names) and test.labels is not None:  # R² needs two
        truth = test.labels
        predicted = np.concatenate(
            [part for _, part in model.apply(model.estimator.predict, test, "Scoring")]
        )
        if model.target_names:
            _print_regression(truth, predicted, model.target_names)
        else:
            if truth.dtype.kind != predicted.dtype.kind:  # folders named 0 and 1, say, against integers
                truth, predicted = truth.astype(str), predicted.astype(str)
            _print_classification(
                truth.astype(str), predicted.astype(str), train.classes.astype(str).tolist()
            )
    else:
        say(f"{'Only one image was' if len(test) else 'No images were'} held out, so there is no score")
    if report:
        write_report(report, model, train.images[0], truth, predicted)
        say(f"Wrote pictures to {report}")


def _print_classification(truth: np.ndarray, predicted: np.ndarray, order: list[str]) -> None:
    right = truth == predicted
    classes, members, counts = np.unique(truth, return_inverse=True, return_counts=True)
    recalls = np.bincount(members, right) / counts
    say(f"Held-out accuracy: {100 * right.mean():.2f} % on {counted(len(truth), 'image')}")
    say(f"Balanced accuracy: {100 * recalls.mean():.2f} % (the mean of the recalls)")
    ranks = {name: rank for rank, name in enumerate(order)}
    rows = [
        [name, f"{100 * recall:.1f} %", f"{count:,}"]
        for name, recall, count in zip(classes, recalls, counts, strict=True)
    ]
    print_table(["Class", "Recall", "Images"], sorted(rows, key=lambda row: ranks.get(row[0], len(ranks))))


def _print_regression(truth: np.ndarray, predicted: np.ndarray, names: list[str]) -> None:
    scores = r2_score(truth, predicted, multioutput="raw_values")
    errors = root_mean_squared_error(truth, predicted, multioutput="raw_values")
    mean = f" (the mean over {len(names)} targets)" if len(names) > 1 else ""
    say(f"Held-out R²: {scores.mean():.4f} on {counted(len(truth), 'image')}{mean}")
    rows = [
        [name, f"{score:.4f}", f"{error:.4g}"]
        for name, score, error in zip(names, scores, errors, strict=True)
    ]
    print_table(["Target", "R²", "RMS error"], rows)
