"""Recognising what a path holds, and which splits it offers."""

import errno
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from fastconv._io.files import FileFormatError, StrPath
from fastconv._io.matfile import read_mat
from fastconv.datasets import formats
from fastconv.datasets.arrays import checked_labels, from_arrays
from fastconv.datasets.dataset import Dataset, also_read_from, from_files
from fastconv.datasets.folders import SPLIT_WORDS, Splits, image_folder, is_clutter
from fastconv.datasets.images import IMAGE_SUFFIXES
from fastconv.datasets.pixels import join

_IMAGE_WORDS = ("images", "image", "imgs", "x", "data", "arr0")
_LABEL_WORDS = ("labels", "label", "y", "targets", "target", "arr1")
_IDX_NAME = re.compile(r"(idx\d[-.]\w+|\.idx)(\.gz)?$", re.IGNORECASE)


@dataclass(frozen=True)
class _Options:
    layout: str | None
    labels: bool


def load(
    path: StrPath, split: str | None = None, *, layout: str | None = None, labels: bool = True
) -> Dataset:
    """Read the images at `path`: a folder, or an image, .npy, .npz, .mat, IDX or STL-10 file.

    `split` is "train", "validation", "test" or "unlabeled". None takes every image of a file or an image
    folder, and otherwise the test split if there is one. `layout="NCHW"` says that an .npy or .npz is
    channels-first. `labels=False` leaves arrays of labels unread.
    """
    splits = find_splits(path, layout=layout, labels=labels)
    split = split or next(name for name in ("all", "test", "train", "unlabeled") if name in splits)
    if split not in splits:
        raise FileFormatError(path, f"has no {split} split, only: {', '.join(splits)}")
    return splits[split]()


def find_splits(path: StrPath, *, layout: str | None = None, labels: bool = True) -> Splits:
    """A reader for each split that `path` offers. A validation split stands in for a missing test split."""
    if layout not in (None, "NHWC", "NCHW"):
        raise ValueError(f"layout must be 'NHWC' or 'NCHW', got {layout!r}")
    path, options = Path(path), _Options(layout, labels)
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    splits = _folder(path, options) if path.is_dir() else _file(path, options)
    if "all" in splits and path.is_file():  # stlTrainSubset.mat, say, may have its test file beside it
        for word, other in (("train", "test"), ("Train", "Test"), ("train", "t10k")):
            sibling = path.with_name(path.name.replace(word, other))
            if sibling != path and sibling.is_file():
                splits["test"] = partial(load, sibling, layout=layout, labels=labels)
    if "validation" in splits:
        splits.setdefault("test", splits["validation"])
    return splits


def _folder(path: Path, options: _Options) -> Splits:
    arrays = _array_folder(path, options)
    if "train" in arrays or (
        arrays and not any(child.is_dir() and not is_clutter(child.name) for child in path.iterdir())
    ):
        return arrays
    return image_folder(path)


def _whole(read: Callable[[], Dataset]) -> Splits:
    return {"all": read, "train": read}


def _file(path: Path, options: _Options) -> Splits:
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return _whole(lambda: from_files([str(path)]))
    if suffix in (".npz", ".mat"):
        return _named_arrays(path, options)
    if suffix == ".npy":
        return _whole(lambda: _images_and_labels(path, formats.read_npy, options))
    if path.name.endswith("_X.bin"):
        return _whole(lambda: _stl10(path, options))
    if _IDX_NAME.search(path.name):
        return _whole(lambda: _images_and_labels(path, formats.read_idx, options))
    raise FileFormatError(path, "not a folder, nor named as an image, .npy, .npz, .mat, IDX or STL-10 file")


def _images_and_labels(path: Path, read: Callable[[Path], np.ndarray], options: _Options) -> Dataset:
    """An array of images, labelled by the file beside it that has "labels" for "images", or "y" for "x"."""
    name = path.name.replace("images", "labels").replace("idx3", "idx1")
    names = (re.sub(r"(?<![^_-])[xX](?![^_.-])", letter, name) for letter in ("y", "Y", r"\g<0>"))
    beside = next((other for other in map(path.with_name, names) if other != path and other.exists()), path)
    labels = read(beside) if options.labels and beside != path else None
    return _paired(path, read(path), beside, labels, options.layout)


def _stl10(path: Path, options: _Options) -> Dataset:
    beside = path.with_name(path.name.replace("_X.bin", "_y.bin"))
    labels = (
        np.fromfile(beside, np.uint8).astype(np.int64) - 1 if options.labels and beside.exists() else None
    )
    return _paired(path, formats.read_stl10(path), beside, labels, "NHWC")


def _paired(
    path: Path, images: np.ndarray, beside: Path, labels: np.ndarray | None, layout: str | None
) -> Dataset:
    data = from_arrays(path, images, None, formats.read_class_names(path.parent), layout)
    data = also_read_from(data, beside, path.parent / formats.CLASS_NAMES_FILE)
    if labels is None:
        return data
    if len(data) not in labels.shape:  # either file may be the one that was cut short
        raise FileFormatError(
            path, f"holds {len(data)} images, but {beside.name} holds {max(labels.shape, default=1)} labels"
        )
    return replace(data, labels=checked_labels(beside, labels, len(data), data.class_names))


def _named_arrays(path: Path, options: _Options) -> Splits:
    """An .npz or .mat file: `images` and `labels`, `x_train` and `y_train`, `trainImages` and so on."""
    matlab = path.suffix.lower() == ".mat"
    variables = read_mat(path) if matlab else {}
    listed = list(variables) if matlab else formats.list_npz(path)
    names = {name.lower().replace("_", ""): name for name in listed}

    def find(kinds: Sequence[str], word: str) -> list[str]:
        keys = (key for kind in kinds for key in (word + kind, kind + word))
        return [names[key] for key in keys if key in names][:1]

    def read(wanted: list[str]) -> Dataset:
        images, *labels = [variables[name] for name in wanted] if matlab else formats.read_npz(path, wanted)
        if matlab:  # the image index comes last, and labels count from 1, so class names cannot apply
            return from_arrays(path, np.moveaxis(images, -1, 0), next(iter(labels), None))
        if "classnames" in names:
            class_names = formats.read_npz(path, [names["classnames"]])[0].astype(str).ravel().tolist()
        else:
            class_names = formats.read_class_names(path.parent)
        data = from_arrays(path, images, next(iter(labels), None), class_names, options.layout)
        return also_read_from(data, path.parent / formats.CLASS_NAMES_FILE)

    splits: Splits = {}
    for split, words in SPLIT_WORDS.items():
        for word in (*words, "") if split == "train" else words:
            if found := find(_IMAGE_WORDS, word):
                splits.setdefault(
                    split, partial(read, found + (find(_LABEL_WORDS, word) if options.labels else []))
                )
    if not splits and len(listed) != 1:
        raise FileFormatError(path, f"has no array named images, x or x_train; it has {listed[:10]}")
    return splits if len(splits) > 1 else _whole(next(iter(splits.values()), partial(read, listed)))


def _array_folder(folder: Path, options: _Options) -> Splits:
    """A folder of array files named for their splits: STL-10, MNIST, the exercise's subsets, .npz shards."""
    files = sorted(name for name in os.listdir(folder) if not is_clutter(name))
    patterns = (
        r"{0}_X\.bin",
        r"{0}[-_]images[-.]idx3[-.]\w+",
        r"{0}[-_]images[-.]idx3[-.]\w+\.gz",
        r"stl{0}Subset\.mat",
        r"{0}([-_]?\d+)?\.npz",
        r"({0}_(images|x)|(images|x)_{0})\.npy",
    )
    splits: Splits = {}
    for split, words in SPLIT_WORDS.items():
        for pattern in (pattern.format(word) for word in words for pattern in patterns):
            shards = [folder / name for name in files if re.fullmatch(pattern, name, re.IGNORECASE)]
            if shards := [shard for shard in shards if shard.is_file()]:
                splits.setdefault(split, partial(_shards, shards, options))
    return splits


def _shards(paths: list[Path], options: _Options) -> Dataset:
    paths = sorted(paths, key=lambda path: (len(path.name), path.name))  # 9 before 10
    first, *others = parts = [load(path, layout=options.layout, labels=options.labels) for path in paths]
    if not others:
        return first
    for part in others:
        if part.image_shape != first.image_shape or (part.labels is None) != (first.labels is None):
            raise FileFormatError(
                part.source, f"differs from {first.source} in image shape or in having labels"
            )
    labels = [part.labels for part in parts if part.labels is not None]
    return replace(
        first,
        source=str(paths[0].parent),
        items=join([part.items for part in parts]),
        labels=np.concatenate(labels) if labels else None,
        read_from=tuple(path for part in parts for path in part.read_from),
    )
