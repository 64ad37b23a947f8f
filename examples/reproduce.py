"""Reproduce the table of results in docs/pipeline.md, and fail if a row falls short.

    python examples/reproduce.py --stl10 DIR --mnist DIR --fashion DIR [--quick] [ROW ...]

Each DIR is anything that fastconv.datasets.load reads, and rows whose data is not given are left out. STL-10
is resized to 64 pixels, as in the exercise. --quick trains on a part of the data, with fewer filters and
iterations, and has lower bars.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fastconv import datasets, learn, plot

FOUR_CLASSES = ("airplane", "car", "cat", "dog")


class Data(NamedTuple):
    train: datasets.Dataset
    test: datasets.Dataset
    quick: bool
    filters_picture: str | None


def arrays(data: datasets.Dataset, count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    part = data.subset(slice(count))
    return np.asarray(part.images), part.labels


def pixel_rows(data: datasets.Dataset, count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    images, labels = arrays(data, count)
    return images.reshape(len(images), -1) / np.float32(255), labels


def preset(name: str, data: Data, classes: tuple[str, ...] = (), count: int | None = None) -> float:
    train, test = (part.select(classes) if classes else part for part in data[:2])
    model = learn.make_classifier(name, random_state=0)
    if data.quick:
        model.set_params(features__n_filters=96, features__n_patches=10_000)
        model.set_params(features__max_iter=60 if name == "ufldl" else None)
    model.fit(*arrays(train, 1500 if data.quick else count))
    if name == "ufldl" and data.filters_picture:
        plot.filters(model[0].filters_, columns=40).savefig(data.filters_picture, dpi=135)
    test = test.subset(slice(1000 if data.quick else None))
    predicted = np.concatenate([model.predict(batch) for _, batch in test.batches()])
    return np.mean(predicted == test.labels)


def softmax(data: Data) -> float:
    model = learn.SoftmaxClassifier(weight_decay=1e-4, max_iter=100, fit_intercept=False)
    return model.fit(*pixel_rows(data.train, 5000 if data.quick else None)).score(*pixel_rows(data.test))


def self_taught(data: Data) -> float:
    """Features learned from the digits 5 to 9 classify the digits 0 to 4, half of which are held out."""
    X, y = pixel_rows(data.train, 4000 if data.quick else None)
    encoder = learn.SparseAutoencoder(200, 0.1, 3, 3e-3, "sigmoid", 60 if data.quick else 400, random_state=0)
    features, labels = encoder.fit(X[y >= 5]).transform(X[y < 5]), y[y < 5]
    half = len(labels) // 2
    model = learn.SoftmaxClassifier(weight_decay=1e-4, max_iter=400).fit(features[:half], labels[:half])
    return model.score(features[half:], labels[half:])


def stacked(data: Data) -> float:
    model = learn.StackedAutoencoderClassifier((200, 200), max_iter=60 if data.quick else 400, random_state=0)
    return model.fit(*pixel_rows(data.train, 2000 if data.quick else None)).score(*pixel_rows(data.test))


class Row(NamedTuple):
    source: str
    run: Callable[[Data], float]
    bar: float
    quick_bar: float


ROWS = {
    "ufldl": Row("stl10", partial(preset, "ufldl", classes=FOUR_CLASSES), 79.5, 74),
    "accurate-10": Row("stl10", partial(preset, "accurate"), 72, 61),
    "accurate-4": Row("stl10", partial(preset, "accurate", classes=FOUR_CLASSES), 85, 81),
    "fast": Row("fashion", partial(preset, "fast", count=20_000), 89, 85),
    "softmax": Row("mnist", softmax, 92.3, 87),
    "self-taught": Row("mnist", self_taught, 98.0, 95),
    "stacked": Row("mnist", stacked, 97.5, 91),
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(ROWS)}")
    for source in ("stl10", "mnist", "fashion"):
        parser.add_argument(f"--{source}", metavar="DIR")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--filters-picture", metavar="PNG", help="draw the filters that the ufldl row learns")
    args = parser.parse_args()
    available = [name for name, row in ROWS.items() if getattr(args, row.source)]
    if not available or set(args.rows) - set(available):
        parser.error(f"with the data given, the rows that can run are: {', '.join(available) or 'none'}")

    print("| Row | Accuracy | Bar | Time |\n|---|---|---|---|")
    failed = False
    for name in args.rows or available:
        row = ROWS[name]
        train, test = (datasets.load(getattr(args, row.source), split) for split in ("train", "test"))
        if row.source == "stl10":
            train, test = train.resized((64, 64, 3)), test.resized((64, 64, 3))
        started = time.perf_counter()
        accuracy = 100 * row.run(Data(train, test, args.quick, args.filters_picture))
        bar = row.quick_bar if args.quick else row.bar
        print(f"| {name} | {accuracy:.2f} % | {bar} % | {time.perf_counter() - started:.0f} s |", flush=True)
        failed |= accuracy < bar
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
