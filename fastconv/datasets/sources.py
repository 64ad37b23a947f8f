"""Recognising what a path holds, and which splits it offers."""

import errno
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fastconv._io.files import FileFormatError, StrPath
from fastconv._io.matfile import read_mat
from fastconv.datasets import formats
from fastconv.datasets.dataset import Dataset, also_read_from, checked_labels, from_arrays
from fastconv.datasets.images import IMAGE_SUFFIXES, is_clutter, join, list_images

# Each split's reader. "all" is there when the path is simply some images: a file, or a folder of image files.
Splits = dict[str, Callable[[], Dataset]]

# The words that stand for each split in the names of files, folders and arrays, best first.
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "test": ("test", "testing", "t10k", "val", "valid", "validation"),
    "unlabeled": ("unlabeled", "unlabelled"),
}
_IMAGE_WORDS = ("images", "image", "imgs", "x", "data", "arr0")
_LABEL_WORDS = ("labels", "label", "y", "targets", "target", "arr1")
_IDX_NAME = re.compile(r"(idx\d[-.]\w+|\.idx)(\.gz)?$", re.IGNORECASE)


def load(path: StrPath, split: str | None = None, *, layout: str | None = None) -> Dataset:
    """Read the images at `path`: a folder, or an image, .npy, .npz, .mat, IDX or STL-10 file.

    `split` is "train", "test" or "unlabeled". None takes every image of a file or an image folder, and
    otherwise the test split if there is one. `layout="NCHW"` says that an .npy or .npz is channels-first.
    """
    splits = find_splits(path, layout=layout)
    split = split or next(name for name in ("all", "test", "train", "unlabeled") if name in splits)
    if split not in splits:
        raise FileFormatError(path, f"has no {split} split, only: {', '.join(splits)}")
    return splits[split]()


def find_splits(path: StrPath, *, layout: str | None = None) -> Splits:
    """A reader for each split that `path` offers."""
    if layout not in (None, "NHWC", "NCHW"):
        raise ValueError(f"layout must be 'NHWC' or 'NCHW', got {layout!r}")
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if path.is_dir():
        arrays = _array_folder(path, layout)
        return arrays if "train" in arrays or (arrays and not _subfolders(path)) else _image_folder(path)
    splits = _file(path, layout)
    if "all" in splits:  # a training file, such as stlTrainSubset.mat, may have its test file beside it
        for word, other in (("train", "test"), ("Train", "Test"), ("train", "t10k")):
            sibling = path.with_name(path.name.replace(word, other))
            if sibling != path and sibling.is_file():
                splits["test"] = partial(load, sibling, layout=layout)
    return splits


def from_files(names: Sequence[str], root: StrPath = "") -> Dataset:
    """Unlabelled image files."""
    return Dataset(os.fspath(root) or names[0], np.array(names, dtype=object), root=os.fspath(root))


def _whole(read: Callable[[], Dataset]) -> Splits:
    return {"all": read, "train": read}


def _file(path: Path, layout: str | None) -> Splits:
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return _whole(lambda: from_files([str(path)]))
    if suffix in (".npz", ".mat"):
        return _named_arrays(path, layout)
    if suffix == ".npy":
        return _whole(lambda: _images_and_labels(path, formats.read_npy, layout))
    if path.name.endswith("_X.bin"):
        return _whole(lambda: _stl10(path))
    if _IDX_NAME.search(path.name):
        return _whole(lambda: _images_and_labels(path, formats.read_idx, layout))
    raise FileFormatError(path, "not a folder, nor named as an image, .npy, .npz, .mat, IDX or STL-10 file")


def _images_and_labels(path: Path, read: Callable[[Path], np.ndarray], layout: str | None) -> Dataset:
    """An array of images, labelled by the file beside it that has "labels" for "images", or "y" for "x"."""
    name = path.name.replace("images", "labels").replace("idx3", "idx1")
    name = re.sub(r"(?<![^_-])[xX](?![^_.-])", "y", name)
    beside = path.with_name(name)
    labels = read(beside) if beside != path and beside.exists() else None
    return _paired(path, read(path), beside, labels, layout)


def _stl10(path: Path) -> Dataset:
    beside = path.with_name(path.name.replace("_X.bin", "_y.bin"))
    labels = np.fromfile(beside, np.uint8).astype(np.int64) - 1 if beside.exists() else None
    return _paired(path, formats.read_stl10(path), beside, labels, "NHWC")


def _paired(
    path: Path, images: np.ndarray, beside: Path, labels: np.ndarray | None, layout: str | None
) -> Dataset:
    data = from_arrays(path, images, None, formats.read_class_names(path.parent), layout)
    data = also_read_from(data, beside, path.parent / formats.CLASS_NAMES_FILE)
    if labels is None:
        return data
    if labels.size != len(data):  # either file may be the one that was cut short
        raise FileFormatError(path, f"holds {len(data)} images, but {beside.name} holds {labels.size} labels")
    return replace(data, labels=checked_labels(beside, labels, len(data), data.class_names))


def _named_arrays(path: Path, layout: str | None) -> Splits:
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
        data = from_arrays(path, images, next(iter(labels), None), class_names, layout)
        return also_read_from(data, path.parent / formats.CLASS_NAMES_FILE)

    splits: Splits = {}
    for split, words in _SPLIT_WORDS.items():
        for word in (*words, "") if split == "train" else words:
            if found := find(_IMAGE_WORDS, word):
                splits.setdefault(split, partial(read, found + find(_LABEL_WORDS, word)))
    if not splits and len(listed) != 1:
        raise FileFormatError(path, f"has no array named images, x or x_train; it has {listed[:10]}")
    return splits if len(splits) > 1 else _whole(next(iter(splits.values()), partial(read, listed)))


def _array_folder(folder: Path, layout: str | None) -> Splits:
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
    for split, words in _SPLIT_WORDS.items():
        for pattern in (pattern.format(word) for word in words for pattern in patterns):
            shards = [folder / name for name in files if re.fullmatch(pattern, name, re.IGNORECASE)]
            if shards := [shard for shard in shards if shard.is_file()]:
                splits.setdefault(split, partial(_shards, shards, layout))
    return splits


def _shards(paths: list[Path], layout: str | None) -> Dataset:
    paths = sorted(paths, key=lambda path: (len(path.name), path.name))  # 9 before 10
    first, *others = parts = [load(path, layout=layout) for path in paths]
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


def _image_folder(folder: Path) -> Splits:
    """A folder per class, perhaps inside train/ and test/."""

    def read(root: Path, labelled: bool) -> Dataset:
        names = list_images(root)
        if not names:
            raise FileFormatError(root, "holds no images, nor array files named for a train or test split")
        filed = [name for name in names if "/" in name]
        if not filed or not (labelled or len(filed) == len(names)):
            return from_files(names, root)
        return replace(from_files(filed, root), labels=np.array([name.partition("/")[0] for name in filed]))

    splits: Splits = {"all": partial(read, folder, False), "train": partial(read, folder, True)}
    children = {child.name.lower(): child for child in _subfolders(folder)}
    parts = {
        split: next((children[word] for word in words if word in children), None)
        for split, words in _SPLIT_WORDS.items()
    }
    # "train" is also a vehicle: it is a split only if it holds class folders and no other class is beside it.
    known = {word for words in _SPLIT_WORDS.values() for word in words}
    train = parts["train"]
    if train and _subfolders(train) and (parts["test"] or set(children) <= known):
        splits |= {split: partial(read, part, split != "unlabeled") for split, part in parts.items() if part}
    return splits


def _subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as scan:
        return [Path(entry) for entry in scan if entry.is_dir() and not is_clutter(entry.name)]
