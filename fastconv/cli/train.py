"""fastconv train: from labelled images to a model file."""

import math
import os
import time
from argparse import Namespace
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import is_regressor

from fastconv import learn
from fastconv._io.files import FileFormatError, UnreadableFilesError, parsing
from fastconv._io.pixels import has_bands_at_other_end
from fastconv.cli._classes import check_two_classes
from fastconv.cli._common import ImageModel, list_skipped, naming_images
from fastconv.cli._labelled import LabelledSets, labelled_sets
from fastconv.cli._outputs import check_folder, check_writable, messages_apart_from, refuse_overwriting
from fastconv.cli._report import picture_paths
from fastconv.cli._scores import evaluate
from fastconv.cli._summary import describe
from fastconv.cli._text import counted, say
from fastconv.datasets.dataset import Dataset, Unreadable, shrunk
from fastconv.datasets.labels import examples
from fastconv.datasets.lazy import StoredImages
from fastconv.datasets.pixels import Shape

# A network needs some hundreds of updates however few the images are.
_EPOCHS, _BATCH_SIZE, _LEAST_IMAGES_SHOWN = 20, 64, 20_000
_UNEVEN = 3  # the ratio of the largest class to the smallest from which they are balanced by default


def run(args: Namespace) -> None:
    check_writable(args.output)
    check_folder(args.report)
    with messages_apart_from(args.output):
        _train(args)


def _train(args: Namespace) -> None:
    preset = args.preset or ("ufldl" if args.filters else "fast")
    if args.filters and preset != "ufldl":
        raise ValueError(f"--filters goes with the ufldl preset, not {preset}")
    if preset == "lenet5" and args.task == "regress":
        raise ValueError("lenet5 only classifies; --task regress takes the fast, accurate or ufldl preset")
    sets = labelled_sets(args)
    inputs = [args.labels, args.test_labels, args.filters, *sets.files]
    refuse_overwriting([args.output, *picture_paths(args.report).values()], inputs)
    filters = _exercise_filters(args.filters) if args.filters else None
    for note in sets.notes:
        say(note)

    train, test = _decoded(sets, _input_shape(sets.train, preset, args), args)
    if held_out := test is None:
        train, test = _hold_out(train, args.holdout, args.seed, by_class=not sets.target_names)
    assert test is not None
    describe(train, test, held_out, sets.target_names)
    if args.report:
        os.makedirs(args.report, exist_ok=True)

    class_weight = None if sets.target_names else _class_weight(train, args)
    model = ImageModel(_untrained(preset, args, len(train.classes), class_weight))
    # The reader has vetted the axes already, and only passes odd ones that a file or --layout vouches for.
    odd_axes = has_bands_at_other_end(train.image_shape, "NHWC")
    model.first_step.no_data, model.first_step.check_images = "fill", not (args.unchecked or odd_axes)
    if filters:
        model.first_step.filters = filters
    fit(model, train, preset, class_weight)
    if sets.target_names:
        model.estimator[-1].target_names_ = sets.target_names
    learn.save(model.estimator, args.output)
    say(f"Saved {args.output}")
    evaluate(model, train, test, args.report)


def fit(model: ImageModel, train: Dataset, preset: str, class_weight: str | None = None) -> None:
    assert train.labels is not None
    if model.features is not None and is_regressor(model.estimator):
        goal = f"for {counted(train.labels[0].size, 'target')}"
    else:
        goal = f"in {len(train.classes)} classes"
    say(f"Training {preset!r} on {len(train):,} images ({'x'.join(map(str, train.image_shape))}) {goal}")
    started = time.perf_counter()
    with naming_images(train, np.arange(len(train))):
        if model.features is not None:
            model.estimator.fit(train.images, train.labels)
        else:
            epochs = max(_EPOCHS, math.ceil(_LEAST_IMAGES_SHOWN / max(len(train), _BATCH_SIZE)))
            images = model.arrange(train.images[:])
            model.estimator.fit(
                images, train.labels, epochs, _BATCH_SIZE, class_weight=class_weight, progress=True
            )
    say(f"Trained in {time.perf_counter() - started:.1f} s")


def _class_weight(train: Dataset, args: Namespace) -> str | None:
    check_two_classes(train, args.data)  # again, as a whole class may have been unreadable
    counts = np.unique(np.asarray(train.labels), return_counts=True)[1]
    if args.class_weight is None and counts.max() >= _UNEVEN * counts.min():
        say("The classes are uneven, so each is given equal weight (--class-weight none turns this off)")
        return "balanced"
    return "balanced" if args.class_weight == "balanced" else None


def _untrained(preset: str, args: Namespace, n_classes: int, class_weight: str | None) -> Any:
    if preset == "lenet5":
        from fastconv import nn

        return nn.lenet5(random_state=args.seed, n_classes=n_classes)
    if args.task == "regress":
        return learn.make_regressor(preset, args.seed)
    return learn.make_classifier(preset, args.seed, class_weight)


def _exercise_filters(path: str) -> tuple[np.ndarray, np.ndarray]:
    from fastconv import ufldl

    with parsing(path, "file of the exercise's filters"):
        w, b, zca_white, mean_patch = ufldl.load_features(path)
        bank = ufldl.filter_bank(math.isqrt(w.shape[1] // 3), w, b, zca_white, mean_patch)
    return np.array(bank.weight), np.array(bank.bias)


def _input_shape(train: Dataset, preset: str, args: Namespace) -> Shape:
    height, width, channels = train.typical_shape
    if preset != "lenet5":
        height, width = args.size or shrunk(height, width)
        return height, width, 3 if args.filters else channels
    if args.size not in (None, (28, 28), (32, 32)):
        raise ValueError("lenet5 takes --size 28 or 32")
    side = 32 if (args.size or (height, width)) == (32, 32) else 28
    return side, side, 1


def _decoded(sets: LabelledSets, shape: Shape, args: Namespace) -> tuple[Dataset, Dataset | None]:
    """Read every image once, before any learning, so that one run names all the bad ones."""
    bad_train: Unreadable = {}
    bad_test: Unreadable = {}
    train = replace(sets.train, mask_nan=args.fill_nan)
    test = sets.test and replace(sets.test, mask_nan=args.fill_nan)
    train = train.resized(shape).decoded(bad_train, keep_colour=bool(args.filters))
    test = test and test.resized(train.image_shape).decoded(bad_test, keep_colour=True)
    if (bad_train or bad_test) and not args.skip_unreadable:
        raise UnreadableFilesError([*bad_train.values(), *bad_test.values()])
    list_skipped(bad_train, len(sets.train))
    list_skipped(bad_test, len(sets.test or ()))
    if bad_train or bad_test:
        say(f"Passed over {counted(len(bad_train) + len(bad_test), 'file')} that could not be read")
    return _without_empty(train), test and _without_empty(test)


def _without_empty(data: Dataset) -> Dataset:
    """Pass over the images that hold no measurement, as the tiles beyond a scene's edge do."""
    if not (isinstance(data.items, StoredImages) and (empty := data.items.store.empty)):
        return data
    if len(empty) == len(data):
        raise FileFormatError(data.source, "holds only no-data pixels")
    names = examples(data.names(np.array(empty)))
    say(f"Passed over {counted(len(empty), 'image')} of {data.source}, with only no-data pixels: {names}")
    return data.subset(np.delete(np.arange(len(data)), empty))


def _hold_out(data: Dataset, share: float, seed: int, by_class: bool) -> tuple[Dataset, Dataset]:
    """Split each class, or else the whole set, at random, always leaving it an image to train on."""
    groups = np.asarray(data.labels) if by_class else np.zeros(len(data))
    order = np.random.default_rng(seed).permutation(len(data))
    order = order[np.argsort(groups[order], kind="stable")]
    held = np.zeros(len(data), bool)
    for start, size in zip(*np.unique(groups[order], return_index=True, return_counts=True)[1:], strict=True):
        count = min(max(round(share * size), share > 0), size - 1)
        held[order[start : start + count]] = True
    return data.subset(~held), data.subset(held)
