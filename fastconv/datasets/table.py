"""A CSV file as spreadsheets save it, and the numbers in its cells."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastconv._io.files import FileFormatError, StrPath, parsing
from fastconv.datasets.dataset import composed

_SEPARATORS = "\t;,"  # the comma last, as it is also found within numbers
_SNIFFED_LINES, _SNIFFED_LETTERS = 40, 300  # the sniffer's time grows fast with the length of a line
NO_NUMBER = ("", "na", "n/a", "#n/a", "nan", "null", "none")


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_rows(path: StrPath, encoding: str | None = None) -> list[Row]:
    """The rows that hold anything, without the spaces around each cell or empty cells at the end."""
    with parsing(path, "CSV file"):
        try:
            text = Path(path).read_text(encoding or "utf-8").removeprefix("\N{BYTE ORDER MARK}")
        except UnicodeError:
            raise FileFormatError(
                path,
                f'is not {encoding or "UTF-8"} text; save it as "CSV UTF-8", or give its --encoding, such as '
                "cp1252 or utf-16",
            ) from None
        lines = io.StringIO(composed(text)).readlines()
        parse = partial(csv.reader, delimiter=_separator(text), skipinitialspace=True)
        reader = parse(lines)
        rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    for start, end in pairwise([0, *(row.line for row in rows)]):
        if end - start > 1:  # a cell with line breaks, or a stray quote that has swallowed the next rows
            try:
                list(parse(lines[start:end], strict=True))
            except csv.Error:
                raise FileFormatError(path, f"line {start + 1} opens a quote that is not closed") from None
    for row in rows:
        while row.cells and not row.cells[-1]:
            row.cells.pop()
    return [row for row in rows if row.cells]


def _separator(text: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    lines = [line for line in text.split("\n", _SNIFFED_LINES)[:-1] or [text] if line.strip()]
    if any(len(line) > _SNIFFED_LETTERS for line in lines):
        lines = [lines[0][:_SNIFFED_LETTERS]]
    for sample in (lines, lines[:1], lines[-1:]):  # the rows may be ragged, or lie below a title
        try:
            return sniffer.sniff("\n".join(sample), _SEPARATORS).delimiter
        except csv.Error:
            continue
    return ","


def parse_numbers(cells: Sequence[str], where: Callable[[int], str]) -> np.ndarray:
    """A column's numbers, with NaN for cells that hold none. `where` names a cell by its index.

    A decimal comma is accepted if nothing in the column suggests that commas separate thousands. A column
    of percentages gives the numbers as they are written.
    """
    texts = list(map(_plain, cells))
    if all(text.endswith("%") or text.lower() in NO_NUMBER for text in texts):
        texts = [text.removesuffix("%").rstrip() for text in texts]
    if commas := [index for index, text in enumerate(texts) if re.fullmatch(r"[-+\d.]*\d,[\d.,eE+-]+", text)]:
        like_thousands = all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", texts[index]) for index in commas)
        if like_thousands or any("." in text for text in texts):
            raise ValueError(
                f"{where(commas[0])}: the comma in {cells[commas[0]]!r} may mark decimals or thousands; "
                "write every number with a decimal point and no separators"
            )
        texts = [text.replace(",", ".") for text in texts]
    numbers = np.full(len(texts), np.nan)
    for index, text in enumerate(texts):
        if text.lower() not in NO_NUMBER:
            if not is_number(text):
                raise ValueError(f"{where(index)}: {cells[index]!r} is not a finite number")
            numbers[index] = float(text)
    return numbers


def _plain(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")


def shows_number(cell: str) -> bool:
    """Whether a cell is a number in any of a spreadsheet's formats, even one that cannot be read."""
    bare = re.sub(r"(?<=\d)[ ',.](?=\d{3}\b)", "", _plain(cell).strip("$€£¥% "))
    return is_number(bare.replace(",", "."))


def is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text)) and "_" not in text
    except ValueError:
        return False
