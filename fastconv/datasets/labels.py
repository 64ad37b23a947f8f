"""Labels from a table, joined to the images by name."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median_low

import numpy as np

from fastconv._io.files import FileFormatError, StrPath
from fastconv.datasets.dataset import Dataset, composed
from fastconv.datasets.folders import SPLIT_OF_WORD
from fastconv.datasets.images import IMAGE_SUFFIXES
from fastconv.datasets.names import FileFinder, Match
from fastconv.datasets.table import NO_NUMBER, Row, parse_numbers, read_rows, shows_number

_NAME_HEADER = re.compile(r"(image|img|file|tile|photo|f)?(file)?(name|path|id|stem)?s?|index|idx")
_LABEL_HEADER = re.compile(r"(label|class|classe|target|category|categorie)(name)?s?")
_POSITION_HEADER = re.compile(r"lat(itude)?|lon(g|gitude)?|lng")
# The row numbers and keys that pandas, GIS programs and databases add.
_ID_HEADER = re.compile(r"(?i:unnamed: \d+(\.\d+)?|system:index|[fgou]id|objectid|.*[\W_]id)|.*[a-z]I[Dd]")
Finder = Callable[[str], Match]


@dataclass
class TableLabels:
    """What a table says of some images, which are counted through all the sets that it was joined to."""

    name_column: str | None  # None if the rows were paired in order
    label_columns: list[str]
    images: np.ndarray  # those that have a label
    labels: np.ndarray
    splits: np.ndarray | None  # of each of them, if a column names splits
    notes: list[str] = field(default_factory=list)


def read_labels(
    path: StrPath,
    sets: Sequence[Dataset],
    name_column: str | None = None,
    label_columns: Sequence[str] = (),
    numbers: bool = False,
    encoding: str | None = None,
) -> TableLabels:
    """Join a CSV to the images of `sets`. A name that is found in several sets goes to the first."""
    rows = read_rows(path, encoding)
    if not rows:
        raise FileFormatError(path, "is empty")
    try:
        return _Join(rows, sets, name_column, numbers).labels(label_columns)
    except ValueError as error:
        raise FileFormatError(path, str(error)) from None


def examples(items: Sequence[object], most: int = 3) -> str:
    return ", ".join(map(str, items[:most])) + (", ..." if len(items) > most else "")


def says_labels(header: str) -> bool:
    return bool(_LABEL_HEADER.match(_header_key(header)))


def _header_key(text: str) -> str:
    return re.sub(r"[\s_-]", "", composed(text).casefold())


class _Join:
    def __init__(
        self, rows: list[Row], sets: Sequence[Dataset], name_column: str | None, numbers: bool
    ) -> None:
        self._sets, self._numbers, self._notes = sets, numbers, list[str]()
        self._width = median_low(len(row.cells) for row in rows)
        first = next(
            index for index, row in enumerate(rows) if len(row.cells) >= self._width
        )  # below a title
        self._header, self._rows = rows[first], rows[first + 1 :]
        self._width = len(self._header.cells)
        self._paths = [path for data in sets for path in (data.image_paths() or data.names())]
        self._find: Finder = FileFinder(self._paths).find if sets[0].is_files else self._array_finder()
        self._name = self._column(name_column) if name_column else self._likeliest_name_column()
        if self._name is None:
            headless = len(rows) == len(self._paths)
        else:
            headless = bool(self._find(self._header.cell(self._name)).files)
        if headless and first and self._name is not None and len(rows[first - 1].cells) > 1:
            # No title, then, but a header that is too short, which `labels` reports.
            self._header, self._rows = rows[first - 1], rows[first:]
            self._width = len(self._header.cells)
        elif headless:
            self._header, self._rows = Row(0, [""] * self._width), rows[first:]

    def _array_finder(self) -> Finder:
        """An image in an array is named as `predict` names it, or by its index from 0 or from 1."""
        count = len(self._paths)
        from_one = {str(index + 1) for index in range(count)}
        titled = [column for column in range(self._width) if self._has_header(column, _NAME_HEADER)]
        first = any({row.cell(column) for row in self._rows} == from_one for column in titled)
        indices = {name: index for index, name in enumerate(self._paths)}
        indices |= {str(index + first): index for index in range(count)}
        return lambda cell: Match([indices[cell]]) if cell in indices else Match()

    def _title(self, column: int) -> str:
        return self._header.cell(column) or f"column {column + 1}"

    def _titles(self) -> str:
        return examples([repr(self._title(column)) for column in range(self._width)], 20)

    def _column(self, name: str) -> int:
        """The column with this header, or else at this position from 1."""
        found = [column for column, cell in enumerate(self._header.cells) if cell == name] or [
            column for column, cell in enumerate(self._header.cells) if _header_key(cell) == _header_key(name)
        ]
        if not found and name.isdecimal() and 0 < int(name) <= self._width:
            return int(name) - 1
        if len(found) != 1:
            raise ValueError(f"has {len(found) or 'no'} columns named {name!r}; it has {self._titles()}")
        return found[0]

    def _has_header(self, column: int, pattern: re.Pattern) -> bool:
        return bool((key := _header_key(self._header.cell(column))) and pattern.fullmatch(key))

    def _likeliest_name_column(self) -> int | None:
        """The one that names the most images. File names beat ids, which may fit files by chance."""
        if not self._rows:
            raise ValueError("has no rows below its header")
        columns = [column for column in range(self._width) if not self._has_header(column, _LABEL_HEADER)]
        sample = self._rows[:: 1 + len(self._rows) // 100]
        suffixed = [c for c in columns if any(row.cell(c).lower().endswith(IMAGE_SUFFIXES) for row in sample)]
        titled = [column for column in columns if self._has_header(column, _NAME_HEADER)]
        for candidates in (suffixed, titled, columns) if self._sets[0].is_files else (titled,):
            found = {
                column: [self._find(row.cell(column)).files[:1] for row in self._rows]
                for column in candidates
            }
            counts = {column: len({files[0] for files in found[column] if files}) for column in candidates}
            best = [column for column in candidates if counts[column] == max(counts.values()) > 0]
            if any(found[column] != found[best[0]] for column in best):
                titles = " and ".join(repr(self._title(column)) for column in best)
                raise ValueError(f"{titles} each name images; choose one with --name-column")
            if best and (self._sets[0].is_files or counts[best[0]] == len(self._rows)):
                return best[0]
        if not self._sets[0].is_files:
            return None
        raise ValueError(
            f"no column names any of the images, such as {self._paths[0]}; its columns are {self._titles()}"
        )

    def _label_columns(self, names: Sequence[str], rows: list[Row], split: int | None) -> list[int]:
        if names:
            whole = {_header_key(cell) for cell in self._header.cells}  # a header may hold a comma itself
            parts = [
                part for name in names for part in ([name] if _header_key(name) in whole else name.split(","))
            ]
            columns = [self._column(part.strip()) for part in parts]
            if len(columns) > 1 and not self._numbers:
                raise ValueError(
                    "a classifier takes one --label-column; for several targets, add --task regress"
                )
            return columns
        others = [column for column in range(self._width) if column not in (self._name, split)]
        columns = [column for column in others if self._has_header(column, _LABEL_HEADER)]
        if not columns:
            unnamed_index = 0 if self._header.line and not self._header.cell(0) else None  # pandas writes one
            columns = [c for c in others if c != unnamed_index and not self._has_header(c, _NAME_HEADER)]
            columns = [column for column in columns if any(row.cell(column) for row in rows)]
            if self._numbers:  # a class may well be headed species_id
                columns = [c for c in columns if not _ID_HEADER.fullmatch(self._header.cell(c))]
        if self._numbers:
            numeric = self._numeric(columns, rows)
            measured = [column for column in numeric if not self._has_header(column, _POSITION_HEADER)]
            columns = measured or numeric or columns[:1]
        if not columns or (len(columns) > 1 and not self._numbers):
            raise ValueError(f"choose the column of labels with --label-column; it has {self._titles()}")
        return columns

    def _numeric(self, columns: list[int], rows: list[Row]) -> list[int]:
        def is_numeric(column: int) -> bool:
            cells = [cell for row in rows if (cell := row.cell(column)).lower() not in NO_NUMBER]
            return 2 * sum(map(shows_number, cells)) > len(cells)

        return list(filter(is_numeric, columns))

    def _rows_of_images(self) -> dict[int, list[Row]]:
        if self._name is None:
            if len(self._rows) != len(self._paths):
                raise ValueError(f"has {len(self._rows):,} rows for {len(self._paths):,} images")
            return {image: [row] for image, row in enumerate(self._rows)}
        matches = [self._find(row.cell(self._name)) for row in self._rows]
        # Where most rows spell out a folder that the images are in, another folder means another file.
        least_folders = 2 * sum(match.folders > 0 for match in matches) > sum(
            bool(match.files) for match in matches
        )
        claims: dict[int, list[tuple[tuple[int, int], Row]]] = defaultdict(list)
        for row, match in zip(self._rows, matches, strict=True):
            if match.files and (
                match.folders >= least_folders or not re.search(r"[/\\]", row.cell(self._name))
            ):
                claims[self._only_file(row, match.files)].append((match[1:], row))
        joined = {}
        for image, rivals in sorted(claims.items()):
            best = max(fit for fit, _ in rivals)
            joined[image] = [row for fit, row in rivals if fit == best]
        if not joined:
            raise ValueError(
                f"{self._title(self._name)!r} names none of the images, such as {self._paths[0]}"
            )
        used = {row.line for rows in joined.values() for row in rows}
        self._note("Rows that name no image", [row for row in self._rows if row.line not in used])
        return joined

    def _only_file(self, row: Row, files: Sequence[int]) -> int:
        if len(files) > 1 and not files[0] < len(self._sets[0]) <= files[1]:
            raise ValueError(
                f"line {row.line}: {row.cell(self._name or 0)!r} fits both {self._paths[files[0]]} and "
                f"{self._paths[files[1]]}; give the name with its folder and extension"
            )
        return files[0]

    def _note(self, what: str, rows: list[Row]) -> None:
        if rows:
            named = [f"{row.cell(self._name or 0)!r} on line {row.line}" for row in rows[:4]]
            self._notes.append(f"{what}: {len(rows):,} ({examples(named)})")

    def _split_column(self, rows: list[Row]) -> int | None:
        for column in range(self._width):
            splits = Counter(SPLIT_OF_WORD.get(row.cell(column).casefold()) for row in rows)
            if None not in splits and "train" in splits and len(splits) > 1:
                return column
        return None

    def _values(self, rows: list[Row], columns: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Each row's label or numbers, and whether it has them."""
        if not self._numbers:
            texts = np.array([row.cell(columns[0]) for row in rows])
            blanks = NO_NUMBER if self._numeric(columns, rows) else ("", "#n/a", "n/a")
            return texts, ~np.isin(np.char.lower(texts), blanks)
        table = np.column_stack([self._column_of_numbers(rows, column) for column in columns])
        return table if len(columns) > 1 else table[:, 0], ~np.isnan(table).any(axis=1)

    def _column_of_numbers(self, rows: list[Row], column: int) -> np.ndarray:
        title = self._title(column)
        return parse_numbers(
            [row.cell(column) for row in rows], lambda at: f"line {rows[at].line}, {title!r}"
        )

    def labels(self, label_columns: Sequence[str]) -> TableLabels:
        joined = self._rows_of_images()
        rows = [row for rivals in joined.values() for row in rivals]
        if wide := next((row for row in rows if len(row.cells) > self._width), None):
            raise ValueError(
                f"line {wide.line} has {len(wide.cells)} cells, but the header has {self._width}; "
                "a cell that holds the separator needs quotes"
            )
        split = self._split_column(rows)
        columns = self._label_columns(label_columns, rows, split)
        values, known = self._values(rows, columns)
        owners = np.array([image for image, rivals in joined.items() for _ in rivals])[known]
        rows, values = [row for row, keep in zip(rows, known, strict=True) if keep], values[known]
        if not rows:
            raise ValueError(f"has no labels in {self._title(columns[0])!r}")
        images, firsts, inverse = np.unique(owners, return_index=True, return_inverse=True)
        for at in np.flatnonzero((values != values[firsts[inverse]]).reshape(len(rows), -1).any(axis=1))[:1]:
            raise ValueError(
                f"lines {rows[firsts[inverse[at]]].line} and {rows[at].line} give "
                f"{self._paths[owners[at]]} different labels"
            )
        self._note(
            "Rows that repeat another", [row for at, row in enumerate(rows) if firsts[inverse[at]] != at]
        )
        return TableLabels(
            name_column=None if self._name is None else self._title(self._name),
            label_columns=[self._title(column) for column in columns],
            images=images,
            labels=values[firsts] if self._numbers else _whole_numbers_or_text(values[firsts]),
            splits=None
            if split is None or split in columns
            else np.array([SPLIT_OF_WORD[rows[at].cell(split).casefold()] for at in firsts]),
            notes=self._notes,
        )


def _whole_numbers_or_text(labels: np.ndarray) -> np.ndarray:
    """1 and 1.0 are one class. A leading zero marks a code, which stays text."""
    if all(re.fullmatch(r"-?(0|[1-9][0-9]{0,14})(\.0+)?", label) for label in np.unique(labels)):
        return labels.astype(float).astype(np.int64)
    return labels
