"""From `train`'s arguments to labelled sets of images, or to an error that says what is ambiguous."""

import os
import re
from argparse import Namespace
from dataclasses import dataclass, field, replace

import numpy as np

from fastconv import datasets
from fastconv._io.files import FileFormatError
from fastconv._io.no_data import fills_among
from fastconv.cli._classes import check_folders_are_classes, chosen_classes, near_twins, with_classes
from fastconv.cli._summary import default_target_names, passed_over
from fastconv.cli._text import counted
from fastconv.datasets import Dataset
from fastconv.datasets.arrays import checked_labels
from fastconv.datasets.formats import read_npy
from fastconv.datasets.labels import examples, read_labels
from fastconv.datasets.table import parse_numbers


@dataclass
class LabelledSets:
    train: Dataset
    test: Dataset | None = None
    target_names: list[str] | None = None  # for a regression
    label_column: str | None = None  # if the classes come from a table
    notes: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # everything that was or will be read


def labelled_sets(args: Namespace) -> LabelledSets:
    regress, tables = args.task == "regress", [_is_table(path) for path in (args.labels, args.test_labels)]
    if (args.name_column or args.label_column) and not any(tables):
        raise ValueError("--name-column and --label-column go with a CSV file in --labels")
    if regress and (args.classes or args.class_weight == "balanced"):
        raise ValueError("--classes and --class-weight go with --task classify")
    train, candidates = _offered(args)
    sets = LabelledSets(train, files=[path for data in (train, *candidates) for path in data.files()])
    if args.test:
        train = _apart_from(candidates[0], train, sets.notes)
    if tables[0]:
        train, *candidates = _joined(args.labels, [train, *candidates], args, sets)
    elif args.labels:
        train = _in_order(args.labels, train, sets)
    elif train.labels is None:
        raise FileFormatError(args.data, _no_labels(train, args))
    elif train.is_files and not args.classes:
        check_folders_are_classes(train)
    if args.test_labels and not candidates:
        raise FileFormatError(args.data, "has no test split for --test-labels; give the images with --test")
    if tables[1]:
        candidates[:1] = _joined(args.test_labels, candidates[:1], args, sets)[:1]
    elif args.test_labels:
        candidates[0] = _in_order(args.test_labels, candidates[0], sets)

    train, *candidates = ((_with_numbers if regress else with_classes)(data) for data in (train, *candidates))
    if regress:
        train, *candidates = map(_without_marked_targets, (train, *candidates))
        assert train.labels is not None
        sets.target_names = sets.target_names or default_target_names(train.labels[0].size)
    else:
        train = chosen_classes(train, args, sets.label_column)
    sets.train, sets.test = train, _test_set(train, candidates, args, sets.notes)
    sets.notes += passed_over([train] if sets.test is None else [train, sets.test])
    return sets


def _apart_from(test: Dataset, train: Dataset, notes: list[str]) -> Dataset:
    """`train` without the files of a test set that lies inside it."""
    scored = set(map(os.path.realpath, test.image_paths()))
    shared = np.array([os.path.realpath(path) in scored for path in train.image_paths()], bool)
    if not shared.any():
        return train
    if shared.all():
        notes.append("The test images include all the training images, so the score is not a held-out one")
        return train
    notes.append(f"Left out of training, as they are test images too: {counted(int(shared.sum()), 'file')}")
    return train.subset(~shared)


def _is_table(path: str | None) -> bool:
    return path is not None and not path.lower().endswith(".npy")


def _offered(args: Namespace) -> tuple[Dataset, list[Dataset]]:
    """The training images, and the sets that might be scored on, best first."""
    splits = datasets.find_splits(args.data, layout=args.layout)
    if "train" not in splits:
        raise FileFormatError(args.data, f"has no train split, only: {', '.join(splits)}")
    tests = dict.fromkeys(splits[name] for name in ("test", "validation") if name in splits)
    if args.test:
        offered = datasets.find_splits(args.test, layout=args.layout)
        tests = {
            next(offered[name] for name in ("test", "train", "all", "unlabeled") if name in offered): None
        }
    # Labels that are given outright need no class folders, so an image beside such folders counts too.
    whole = _is_table(args.labels) and set(splits) == {"all", "train"}
    return splits["all" if whole else "train"](), [read() for read in tests]


def _no_labels(train: Dataset, args: Namespace) -> str:
    if not train.is_files:
        return "has no labels; give them with --labels"
    tables = [path for path, _ in train.passed_over if path.lower().endswith((".csv", ".tsv"))]
    table = min(tables, key=lambda path: "train" not in path.rpartition("/")[2].lower(), default="labels.csv")
    where = (
        "" if not train.root or _same_path(train.root, args.data) else f" in its training split, {train.root}"
    )
    return f"has no labels{where}; put each class in a folder of its own, or give a table: --labels {table}"


def _joined(path: str, parts: list[Dataset], args: Namespace, sets: LabelledSets) -> list[Dataset]:
    """`parts`, labelled by a table. A later one that it does not mostly cover is left as it was."""
    joinable = [data for data in parts if data is parts[0] or (data.is_files and parts[0].is_files)]
    table = read_labels(
        path, joinable, args.name_column, args.label_column, args.task == "regress", args.encoding
    )
    pairing = f"joined on {table.name_column!r}" if table.name_column else "paired with the images in order"
    sets.notes += [
        f"Labels: {examples(list(map(repr, table.label_columns)), 20)} of {path}, {pairing}",
        *table.notes,
    ]
    if args.task == "regress":
        if sets.target_names not in (None, table.label_columns) and len(table.label_columns) > 1:
            raise FileFormatError(path, f"has other targets than the training labels: {table.label_columns}")
        sets.target_names = sets.target_names or table.label_columns
    elif path == args.labels:
        sets.label_column = table.label_columns[0]
    results, start = [], 0
    for data in joinable:
        mine = (table.images >= start) & (table.images < start + len(data))
        rows, start = table.images[mine] - start, start + len(data)
        if data is parts[0] and not len(rows):
            raise FileFormatError(path, f"labels none of the images in {data.source}")
        if data is parts[0] or 2 * len(rows) > len(data):
            names = np.delete(np.array(data.image_paths() or data.names(), dtype=object), rows)
            left = [
                pair for pair in data.passed_over if not _same_path(pair[0], args.labels, args.test_labels)
            ]
            left += [(name, f"with no label in {path}") for name in names]
            named = replace(data, file_names=np.array(data.names(), dtype=object))
            data = replace(named.subset(rows), labels=table.labels[mine], passed_over=tuple(left))
        results.append(data)
    results += parts[len(joinable) :]
    if table.splits is not None and len(parts) == 1:
        whole, splits = results[0], table.splits
        held = [
            replace(whole.subset(splits == name), source=f"the {name} rows of {path}")
            for name in ("test", "validation")
        ]
        return [
            replace(whole.subset(splits == "train"), source=f"the train rows of {path}"),
            *filter(len, held),
        ]
    return results


def _same_path(path: str, *others: str | None) -> bool:
    return any(other and os.path.abspath(other) == os.path.abspath(path) for other in others)


def _in_order(path: str, data: Dataset, sets: LabelledSets) -> Dataset:
    """Labels that come without names, which suit files only if every way of sorting them agrees."""
    if data.is_files:
        names = data.names()
        by_eye = sorted(names, key=lambda name: re.sub(r"\d+", lambda run: run[0].zfill(30), name.casefold()))
        if clash := next(((a, b) for a, b in zip(names, by_eye, strict=True) if a != b), None):
            raise FileFormatError(
                path,
                f"has no file names, and the images have no one order ({clash[0]} may come before or after "
                f"{clash[1]}); give --labels a CSV of names and labels",
            )
        sets.notes.append(f"Labels: {path}, paired with the images in the order of their names")
    return replace(data, labels=checked_labels(path, read_npy(path), len(data)))


def _with_numbers(data: Dataset) -> Dataset:
    if data.labels is None or data.labels.dtype.kind != "U":
        return data if data.labels is None else replace(data, labels=data.labels.astype(np.float64))
    try:
        numbers = parse_numbers(
            data.labels.tolist(), lambda row: "--task regress needs numbers, as from --labels"
        )
    except ValueError as error:
        raise FileFormatError(data.source, str(error)) from None
    return replace(data, labels=checked_labels(data.source, numbers, len(data)).astype(np.float64))


def _without_marked_targets(data: Dataset) -> Dataset:
    """Pass over the images whose target is a mark for a missing value, such as -9999."""
    if data.labels is None:
        return data
    marked = np.any([fills_among(target) for target in data.labels.reshape(len(data), -1).T], axis=0)
    if not marked.any() or marked.all():
        return data
    names = np.array(data.names(), dtype=object)
    paths = np.array(data.image_paths() or names, dtype=object)[marked]
    left = [(path, "with a target such as -9999, which marks a missing value") for path in paths]
    return replace(data, file_names=names, passed_over=(*data.passed_over, *left)).subset(~marked)


def _test_set(train: Dataset, candidates: list[Dataset], args: Namespace, notes: list[str]) -> Dataset | None:
    """The first of `candidates` that can be scored on."""
    assert train.labels is not None
    chosen = None
    for data in candidates:
        if chosen is not None:
            notes.append(f"Not used: {data.source}; to score on it, give it with --test")
        elif (chosen := _scorable(train, data, args)) is None:
            if args.test:
                raise FileFormatError(
                    args.test, "has no labels to score against; give them with --test-labels"
                )
            notes.append(f"Not used: {data.source}, which has no labels")
    return chosen


def _scorable(train: Dataset, test: Dataset, args: Namespace) -> Dataset | None:
    assert train.labels is not None
    if test.labels is None:
        return None
    if args.task == "regress":
        if test.labels.shape[1:] != train.labels.shape[1:]:
            raise FileFormatError(test.source, "has another number of targets than the training images")
        return test
    classes, others = train.classes.astype(str).tolist(), test.classes.astype(str).tolist()
    if twins := near_twins(classes, sorted(set(others) - set(classes))):
        raise FileFormatError(
            test.source, f"training and test images have the classes {twins}; spell them alike"
        )
    known = np.isin(test.labels.astype(str), classes)
    if not known.any():
        if len(others) == 1 and not args.test:  # a stand-in, such as test/unknown/
            return None
        raise FileFormatError(
            test.source,
            f"has none of the classes that the training images have: "
            f"{examples(others)} against {examples(classes)}",
        )
    return test.subset(known) if args.classes else test
