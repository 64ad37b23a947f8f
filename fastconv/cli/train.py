"""fastconv train: from labelled images to a model file."""

import math
import os
import time
from argparse import Namespace
from dataclasses import replace
from typing import Any

import numpy as np

from fastconv import datasets, learn
from fastconv._io.files import FileFormatError, parsing
from fastconv._io.progress import progress_bar
from fastconv.cli._common import ImageModel
from fastconv.cli._outputs import check_writable, messages_apart_from, refuse_overwriting
from fastconv.cli._report import picture_paths, write_report
from fastconv.datasets import Dataset
from fastconv.datasets.dataset import checked_labels, shrunk
from fastconv.datasets.formats import read_npy
from fastconv.datasets.images import Shape, join

_DECODED_VALUES = 1 << 28  # larger sets of image files are decoded again on each pass instead of kept
# A network needs some hundreds of updates however few the images are.
_EPOCHS, _BATCH_SIZE, _LEAST_IMAGES_SHOWN = 20, 64, 20_000


def run(args: Namespace) -> None:
    check_writable(args.output)
    with messages_apart_from(args.output):
        _train(args)


def _train(args: Namespace) -> None:
    preset = args.preset or ("ufldl" if args.filters else "fast")
    if args.filters and preset != "ufldl":
        raise ValueError(f"--filters goes with the ufldl preset, not {preset}")
    train, test, read = _labelled_sets(args)
    refuse_overwriting(
        [args.output, *picture_paths(args.report).values()], [args.labels, args.filters, *read]
    )
    model = ImageModel(_untrained(preset, args.filters, args.seed, len(train.classes)))
    train = _checked(train.resized(_input_shape(train, preset, args)))
    if not (args.filters or train.image_shape[2] != 3):
        train = _grey_if_colourless(train)
    if test is not None:
        test = _checked(test.resized(train.image_shape))
    else:
        train, test = _hold_out(train, args.holdout, args.seed)
    if args.report:
        os.makedirs(args.report, exist_ok=True)

    fit(model, train, preset)
    learn.save(model.estimator, args.output)
    print(f"Saved {args.output}")
    evaluate(model, train, test, args.report)


def fit(model: ImageModel, train: Dataset, preset: str) -> None:
    shape, n_classes = "x".join(map(str, train.image_shape)), len(train.classes)
    print(f"Training {preset!r} on {len(train):,} images ({shape}) in {n_classes} classes", flush=True)
    started = time.perf_counter()
    try:
        if model.features is not None:
            model.estimator.fit(train.images, train.labels)
        else:
            epochs = max(_EPOCHS, math.ceil(_LEAST_IMAGES_SHOWN / max(len(train), _BATCH_SIZE)))
            images = model.arrange(np.asarray(train.images))
            model.estimator.fit(images, train.labels, epochs, _BATCH_SIZE, progress=True)
    except FileFormatError:
        raise
    except ValueError as error:
        raise FileFormatError(train.source, str(error)) from error
    print(f"Trained in {time.perf_counter() - started:.1f} s")


def evaluate(model: ImageModel, train: Dataset, test: Dataset, report: str | None) -> None:
    """Print the held-out accuracy, and write the pictures if there is a `report` folder."""
    truth = predicted = None
    if len(test) and test.labels is not None:
        batches = model.apply(model.estimator.predict, test, "Scoring")
        truth, predicted = test.labels.astype(str), np.concatenate([part for _, part in batches]).astype(str)
        print(f"Held-out accuracy: {100 * np.mean(truth == predicted):.2f} % on {len(test):,} images")
    else:
        print("No images were held out, so there is no score")
    if report:
        write_report(report, model, np.asarray(train.images[0]), truth, predicted)
        print(f"Wrote pictures to {report}")


def _untrained(preset: str, filters: str | None, seed: int, n_classes: int) -> Any:
    if preset == "lenet5":
        from fastconv import nn

        return nn.lenet5(random_state=seed, n_classes=n_classes)
    pipeline = learn.make_classifier(preset, seed)
    if filters:
        from fastconv import ufldl

        with parsing(filters, "file of the exercise's filters"):
            w, b, zca_white, mean_patch = ufldl.load_features(filters)
            bank = ufldl.filter_bank(math.isqrt(w.shape[1] // 3), w, b, zca_white, mean_patch)
        pipeline.set_params(features__filters=(np.array(bank.weight), np.array(bank.bias)))
    return pipeline


def _labelled_sets(args: Namespace) -> tuple[Dataset, Dataset | None, list[str]]:
    splits = datasets.find_splits(args.data, layout=args.layout)
    if "train" not in splits:
        raise FileFormatError(args.data, f"has no train split, only: {', '.join(splits)}")
    train = splits["train"]()
    if args.labels:
        train = replace(train, labels=checked_labels(args.labels, read_npy(args.labels), len(train)))
    if train.labels is None:
        hint = "put each class in a folder of its own" if train.is_files else "give them with --labels"
        raise FileFormatError(args.data, f"has no labels; {hint}")

    test = None
    if args.test:
        offered = datasets.find_splits(args.test, layout=args.layout)
        test = offered["test" if "test" in offered else "train" if "train" in offered else "unlabeled"]()
        if test.labels is None:
            raise FileFormatError(args.test, "has no labels to score against")
    elif "test" in splits:
        test = splits["test"]()
    read = [*train.files(), *(test.files() if test else ())]
    if test is not None and test.labels is None:
        test = None

    if args.classes:
        train = train.select([name.strip() for name in args.classes.split(",")])
    classes = train.classes.astype(str)
    if len(classes) < 2:
        raise FileFormatError(args.data, f"has only one class ({classes[0]}); training needs two or more")
    if test is not None and test.labels is not None:
        known = np.isin(test.labels.astype(str), classes)
        if not known.any():
            raise FileFormatError(test.source, "has none of the classes that the training images have")
        if args.classes:
            test = test.subset(known)
    return train, test, read


def _input_shape(train: Dataset, preset: str, args: Namespace) -> Shape:
    height, width, channels = train.image_shape
    if preset != "lenet5":
        height, width = args.size or shrunk(height, width)
        return height, width, 3 if args.filters else channels
    if args.size not in (None, (28, 28), (32, 32)):
        raise ValueError("lenet5 takes --size 28 or 32")
    side = 32 if (args.size or (height, width)) == (32, 32) else 28
    return side, side, 1


def _checked(data: Dataset) -> Dataset:
    """Read every image once, so that a bad one stops the run early, and keep what took work to make."""
    costly = data.is_files or data.image_shape != data.items.shape[1:]
    keep = costly and len(data) * math.prod(data.image_shape) <= _DECODED_VALUES
    kept = []
    with progress_bar("Reading", len(data)) as advance:
        for _, batch in data.batches():
            if keep:
                kept.append(batch)
            advance(len(batch))
    return replace(data, items=join(kept)) if keep else data


def _grey_if_colourless(data: Dataset) -> Dataset:
    """Grey pictures are often saved as RGB or with a palette, which should not change the model."""
    if any((batch != batch[..., :1]).any() for _, batch in data.batches()):
        return data
    return _checked(data.resized((*data.image_shape[:2], 1)))


def _hold_out(data: Dataset, share: float, seed: int) -> tuple[Dataset, Dataset]:
    """Split each class at random, always leaving it an image to train on."""
    assert data.labels is not None
    order = np.random.default_rng(seed).permutation(len(data))
    order = order[np.argsort(data.labels[order], kind="stable")]
    held = np.zeros(len(data), bool)
    for start, size in zip(
        *np.unique(data.labels[order], return_index=True, return_counts=True)[1:], strict=True
    ):
        count = min(max(round(share * size), share > 0), size - 1)
        held[order[start : start + count]] = True
    return data.subset(~held), data.subset(held)
