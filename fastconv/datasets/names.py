"""Finding the image file that a cell of a table names."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from fastconv.datasets.dataset import composed
from fastconv.datasets.images import IMAGE_SUFFIXES

_FOLDERS_COMPARED = 4


class Match(NamedTuple):
    files: Sequence[int] = ()
    folders: int = 0  # how many of the folders in the cell the files' paths share
    closeness: int = 0  # higher for a name that needed less changing


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def _loose(name: str) -> str:
    """Without case, the apostrophe that guards a formula, or the zeros that spreadsheets drop and add."""
    stem = _stem(name).removeprefix("'").casefold().removesuffix(".ome")
    number = stem.removesuffix(".0")
    return (
        number.lstrip("0")
        if number.isdecimal() and number.strip("0")
        else "0"
        if number.isdecimal()
        else stem
    )


class _Index:
    """The files under each ending of their paths, with the file's own name in one form."""

    def __init__(self, paths: Sequence[list[str]], form: Callable[[str], str]) -> None:
        self._paths, self._form = paths, form

    @cached_property
    def _endings(self) -> dict[tuple[str, ...], list[int]]:
        endings = defaultdict(list)
        for file, parts in enumerate(self._paths):
            key = self._key(parts)
            for start in range(len(key)):
                endings[key[start:]].append(file)
        return endings

    def _key(self, parts: list[str]) -> tuple[str, ...]:
        return (*(part.casefold() for part in parts[-1 - _FOLDERS_COMPARED : -1]), self._form(parts[-1]))

    def find(self, parts: list[str]) -> tuple[Sequence[int], int]:
        key = self._key(parts)
        for start in range(len(key)):
            if files := self._endings.get(key[start:]):
                return files, len(key) - start - 1
        return (), 0


class FileFinder:
    """Matches a name, a stem or a path, as written on any system, to the files that it fits best."""

    def __init__(self, paths: Sequence[str]) -> None:
        here = os.getcwd()
        parts = [self._parts(os.path.join(here, path)) for path in paths]
        self._indices = [_Index(parts, form) for form in (str, _stem, _loose)]

    @staticmethod
    def _parts(path: str) -> list[str]:
        return posixpath.normpath(composed(path).replace("\\", "/")).split("/")

    def find(self, cell: str) -> Match:
        parts = self._parts(cell)
        for changes, index in enumerate(self._indices if cell else ()):
            files, folders = index.find(parts)
            if files:
                return Match(files, folders, -changes)
        return Match()
