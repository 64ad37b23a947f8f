"""Checks that what was taken for classes are classes."""

import re
import unicodedata
from argparse import Namespace
from dataclasses import replace

import numpy as np

from fastconv._io.files import FileFormatError
from fastconv.datasets import Dataset
from fastconv.datasets.arrays import checked_labels
from fastconv.datasets.folders import by_folder
from fastconv.datasets.labels import examples, says_labels

_MANY_CLASSES = 12  # more different labels than this may be measurements or names
_PICTURES = re.compile(r"(jpeg)?images?|imgs?|tiles|chips", re.IGNORECASE)
_MASKS = re.compile(r"masks?|labels?|annotations?|gt|ground[ _-]?truth|segmentation\w*", re.IGNORECASE)


def check_folders_are_classes(train: Dataset) -> None:
    """Folders may hold images and their masks, or be sites or folds with the classes one level down."""
    tree = by_folder(train.items)
    pictures, masks = ([name for name in tree if kind.fullmatch(name)] for kind in (_PICTURES, _MASKS))
    if pictures and masks:
        raise FileFormatError(
            train.source,
            f"{pictures[0]}/ and {masks[0]}/ look like images and their masks, but each image takes one "
            f"label; give {pictures[0]}/ with --labels, or say that they are classes: "
            f"--classes {','.join(filter(None, tree))}",
        )
    first, *others = (by_folder(names).keys() for names in tree.values())
    if others and len(first) > 1 and "" not in first and all(other == first for other in others):
        raise FileFormatError(
            train.source,
            f"each of {examples(list(tree))} holds the folders {examples(list(first))}, so either may be the "
            f"classes; give one of them as DATA, or say that they are classes: --classes {','.join(tree)}",
        )


def with_classes(data: Dataset) -> Dataset:
    labels = data.labels
    if labels is None or labels.ndim == 1:
        return data
    if not (np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()):
        raise FileFormatError(
            data.source, f"has {labels.shape[1]} labels an image; to predict numbers, add --task regress"
        )
    return replace(
        data, labels=checked_labels(data.source, labels.argmax(axis=1), len(data), data.class_names)
    )


def chosen_classes(train: Dataset, args: Namespace, column: str | None) -> Dataset:
    source = args.labels or args.data
    if args.classes:
        train = train.select([name.strip() for name in args.classes.split(",")])
    classes = train.classes.astype(str).tolist()
    if not (args.task or args.classes):
        numeric = all(re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", name, re.IGNORECASE) for name in classes)
        fractional = numeric and not all(name.lstrip("+-").isdecimal() for name in classes)
        # Classes are numbered from 0 or 1 without gaps. Ages and counts are not.
        numbered = classes in [[str(first + index) for index in range(len(classes))] for first in (0, 1)]
        measured = numeric and not numbered and not says_labels(column or "")
        scattered = len(classes) > _MANY_CLASSES and (measured or len(classes) > len(train) / 2)
        if (fractional and (args.labels or not train.is_files)) or (scattered and column):
            raise FileFormatError(
                source,
                f"has {len(classes):,} different labels ({examples(classes)}) for {len(train):,} images; add "
                "--task regress if they are measurements, or --task classify if they are classes",
            )
    if column and not args.classes and (twins := near_twins(classes, classes)):
        raise FileFormatError(
            source, f"has the labels {twins}; spell them alike, or name all the classes with --classes"
        )
    check_two_classes(train, source)
    return train


def check_two_classes(train: Dataset, source: str) -> None:
    if len(train.classes) < 2:
        raise FileFormatError(source, f"has only one class ({train.classes[0]}); training needs two or more")


def near_twins(names: list[str], others: list[str]) -> str | None:
    """Two class names that differ only as slips of typing do. Single letters may well differ in case."""

    def key(name: str) -> str:
        plain = re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", unicodedata.normalize("NFKC", name)).strip(" .")
        return plain.casefold() if len(plain) > 1 or names is not others else plain

    known = {key(name): name for name in names}
    return next((f"{known[key(o)]!r} and {o!r}" for o in others if known.get(key(o), o) != o), None)
