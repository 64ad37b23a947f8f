"""A folder of image files: which of its folders are splits, and which are classes."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fastconv._io.files import FileFormatError, StrPath
from fastconv.datasets.dataset import Dataset, composed, from_files, path_under
from fastconv.datasets.images import IMAGE_SUFFIXES

# Each split's reader. "all" is there when the path is simply some images: a file, or a folder of image files.
Splits = dict[str, Callable[[], Dataset]]
Tree = dict[str, list[str]]  # the images under each folder, relative to it; "" for those in none

# The words that stand for each split in the names of files, folders and arrays, best first.
SPLIT_WORDS = {
    "train": ("train", "training"),
    "test": ("test", "testing", "t10k", "holdout", "heldout"),
    "validation": ("val", "valid", "validation", "dev", "eval", "evaluation"),
    "unlabeled": ("unlabeled", "unlabelled", "pred", "predict", "prediction"),
}
SPLIT_OF_WORD = {word: split for split, words in SPLIT_WORDS.items() for word in words}
_FILLER = re.compile(r"((data)?(sets?)?|images?|imgs?|files|split)$")  # as in trainset and test_images
# Hidden files, and what archivers, file managers and NAS boxes leave behind.
_CLUTTER = (".", "__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")
NOT_AN_IMAGE = "not named as an image"


def is_clutter(name: str) -> bool:
    return name.startswith(_CLUTTER)


def list_files(folder: StrPath) -> tuple[list[str], list[str]]:
    """The images and the other files at any depth under `folder`, relative to it, in sorted order."""

    def walk(prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
        directory = os.path.realpath(os.path.join(folder, prefix))
        if directory in ancestors:  # a link back up the tree
            return
        with os.scandir(directory) as scan:
            entries = sorted((entry.name, entry.is_dir()) for entry in scan if not is_clutter(entry.name))
        for name, is_folder in entries:
            if is_folder:
                yield from walk(f"{prefix}{name}/", ancestors | {directory})
            else:
                yield prefix + name

    images: list[str] = []
    others: list[str] = []
    for name in walk("", frozenset()):
        (images if name.lower().endswith(IMAGE_SUFFIXES) else others).append(name)
    return images, others


def by_folder(names: Iterable[str]) -> Tree:
    tree = defaultdict(list)
    for name in names:
        folder, slash, rest = name.partition("/")
        tree[folder if slash else ""].append(rest or name)
    return dict(tree)


@dataclass(frozen=True)
class _Listing:
    folder: StrPath
    images: list[str]
    others: list[str]

    def read(self, prefix: str, labelled: bool, beside: tuple[str, ...] = ()) -> Dataset:
        """The images under `prefix`. It accounts for the files outside it, but for those `beside` it."""
        inside = [name[len(prefix) :] for name in self.images if name.startswith(prefix)]
        filed = [name for name in inside if "/" in name]
        loose = [prefix + name for name in inside if "/" not in name]
        by_class = bool(filed) and (labelled or not loose)
        data = from_files(
            filed if by_class else inside, path_under(self.folder, prefix[:-1]) if prefix else self.folder
        )
        left = [(name, NOT_AN_IMAGE) for name in self.others]
        left += [(name, "in no class folder") for name in loose if by_class]
        left += [(name, "in no split") for name in self.images if not name.startswith(prefix)]
        return replace(
            data,
            labels=np.array([composed(name.partition("/")[0]) for name in filed]) if by_class else None,
            passed_over=tuple(
                (path_under(self.folder, name), why) for name, why in left if not name.startswith(beside)
            ),
        )

    def read_within_classes(self, prefix: str, split: str) -> Dataset:
        data = self.read(prefix, True)
        chosen = data.subset(np.array([_role(name.split("/")[1])[0] == split for name in data.items]))
        return replace(chosen, source=f"the {split} folders in {data.source}")


def image_folder(folder: StrPath) -> Splits:
    """A folder per class or a flat one, with folders for the splits around the classes or within them."""
    listing = _Listing(folder, *list_files(folder))
    if not listing.images:
        others = listing.others
        found = f"; {len(others):,} files, such as {others[0]}, are {NOT_AN_IMAGE}" if others else ""
        raise FileFormatError(
            folder, f"holds no images, nor array files named for a train or test split{found}"
        )

    def refuse(cause: str) -> Dataset:
        raise FileFormatError(folder, cause)

    top, tree = _unwrapped("", listing.images, lambda name: not _is_split_name(name))
    parts, everything = _split_folders(tree), partial(listing.read, "", False)
    doubt = _doubt(tree, parts)
    if not (parts or doubt):
        within = {split: partial(listing.read_within_classes, top, split) for split in _splits_within(tree)}
        return {"all": everything, "train": partial(listing.read, top, True), **within}
    splits: Splits = {"all": lambda: replace(everything(), labels=None)}  # splits are no classes
    if doubt:
        return splits | {"train": partial(refuse, doubt)}
    for split, (name, *_) in parts.items():
        prefix, _ = _unwrapped(f"{top}{name}/", tree[name], partial(_is_wrapper, split))
        beside = tuple(f"{top}{other}/" for other, *_ in parts.values() if other != name)
        splits[split] = partial(listing.read, prefix, split != "unlabeled", beside)
    return splits


def _splits_within(tree: Tree) -> list[str]:
    """The splits of a layout such as cat/train, cat/test, dog/train and dog/test."""
    inner = {name for folder, paths in tree.items() if folder for name in by_folder(paths)}
    splits = sorted({str(_role(name)[0]) for name in inner})
    return splits if "train" in splits and all(map(_is_split_name, inner)) else []


def _unwrapped(prefix: str, names: list[str], is_wrapper: Callable[[str], bool]) -> tuple[str, Tree]:
    """Step into a lone folder that only wraps others, as unpacking an archive often leaves."""
    tree = by_folder(names)
    while len(tree) == 1 and "" not in tree:
        ((name, inside),) = tree.items()
        inner = by_folder(inside)
        if "" in inner or not is_wrapper(name):
            break
        prefix, tree = f"{prefix}{name}/", inner
    return prefix, tree


def _is_wrapper(split: str, name: str) -> bool:
    """Training needs two classes, but the lone folder of a test split may be a class."""
    return split == "train" or bool(_role(name)[0]) or not _FILLER.sub("", name.lower())


def _role(name: str) -> tuple[str | None, str]:
    """The split that a folder's name mentions, and the rest of the name: "train" and "seg" for seg_train."""
    tokens = re.findall(r"t10k|[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [word for token in tokens if (word := _FILLER.sub("", token))]
    named = [word for word in words if word in SPLIT_OF_WORD]
    if len(named) != 1:
        return None, name
    return SPLIT_OF_WORD[named[0]], " ".join(word for word in words if word != named[0])


def _is_split_name(name: str) -> bool:
    split, rest = _role(name)
    return split is not None and not rest


def _split_folders(tree: Tree) -> dict[str, list[str]]:
    """The folders of each split, best first, or nothing if the folders are classes.

    "train" is also a vehicle, and "test_tube" a thing. So folders are splits only if two splits' names are
    otherwise alike, or if nothing else is there.
    """
    families: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    ranks = {word: rank for rank, word in enumerate(SPLIT_OF_WORD)}
    for name in sorted(tree, key=lambda name: ranks.get(name.lower(), len(ranks))):
        split, rest = _role(name)
        if split:
            families[rest][split].append(name)
    folders = len(tree) - ("" in tree)
    for rest, family in sorted(families.items()):
        count = sum(map(len, family.values()))
        alone = count == folders and (not rest or _holds_folders(tree, next(iter(family.values()))[0]))
        if alone or ("train" in family and len(family) > 1):
            return dict(family)
    return {}


def _holds_folders(tree: Tree, name: str) -> bool:
    return any("/" in path for path in tree[name])


def _doubt(tree: Tree, parts: dict[str, list[str]]) -> str | None:
    """Why the layout cannot be trained on without a guess, if so."""
    if len(parts.get("train", ())) > 1:
        return f"has several training folders ({', '.join(parts['train'])}); give one, or merge them"
    if parts:
        return None
    inner = {name: by_folder(paths).keys() - {""} for name, paths in tree.items() if name}
    for name in (name for name in inner if _role(name)[0]):
        for other in inner:
            if other != name and len(shared := sorted(inner[name] & inner[other])) > 1:
                return (
                    f"{name}/ and {other}/ both hold {shared[0]}/ and {shared[1]}/, so they look like "
                    "splits; name them train and test, or give one as DATA and the other with --test"
                )
    return None
