"""Turns a log's cells into numbers, as people and spreadsheets write them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from falsifier.errors import InputError

BLOCK_SIZE = 2048
"""How many cells of a column are Python objects at one time."""

_WORDS = {
    **dict.fromkeys(("true", "yes", "on"), 1.0),
    **dict.fromkeys(("false", "no", "off"), 0.0),
    **dict.fromkeys(("", "na", "n/a", "#n/a", "null", "none", "-"), math.nan),
}
_MARK = re.compile("[.,]")
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_VALUE = re.compile(r"[-+\u2212]?([.,]?\d[-+\d.,:/'\u2019\sETZ]*|nan|inf|infinity)", re.IGNORECASE)
_TRAILING_UNIT = re.compile(r"\s*[(\[]([^()\[\]]*)[)\]]\s*$")
_AMBIGUOUS_MARK = "could have decimals or thousands. Give --decimal '.' or --decimal ','"
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,'\u2019\s]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.'\u2019\s]\d{3})+(,\d*)?"),
}


@dataclass(frozen=True, eq=False)
class Column:
    header: str
    cells: np.ndarray
    lines: Sequence[int] | None
    """The line of each cell, in a text file."""
    unit: str = ""
    """From a row of units under the header."""

    def create_error(self, index: int | np.integer, problem: str) -> InputError:
        location = f"Row {index + 1}" if self.lines is None else f"Line {self.lines[int(index)]}"
        return InputError(f"{location}, column {self.header!r}: {str(self.cells[index])[:40]!r} {problem}.")


def is_value(cell: str) -> bool:
    """Whether a cell holds a number, a Boolean, a date, a time or a marker of a missing value, and not a label."""
    cell = cell.strip()
    return bool(_VALUE.fullmatch(cell)) or (cell.lower() in _WORDS and cell not in ("", "-"))


def split_header(header: str) -> tuple[str, str]:
    """Return the name and the bracketed unit of a header such as `Speed (km/h)`. The unit is "" if there is none."""
    match = _TRAILING_UNIT.search(header)
    return (header[: match.start()], match[1].strip()) if match else (header, "")


def normalize_name(name: str) -> str:
    """Return `name` in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def split_blocks(cells: np.ndarray) -> Iterator[tuple[int, list[Any]]]:
    return ((start, cells[start : start + BLOCK_SIZE].tolist()) for start in range(0, len(cells), BLOCK_SIZE))


def detect_decimal_mark(columns: Sequence[Column], default: str | None) -> str:
    """The mark of the first number that can be read only one way. `1,234` alone could be either."""
    ambiguity, texts = None, [column for column in columns if column.cells.dtype.kind in "OUT"]
    for blocks in zip(*(split_blocks(column.cells) for column in texts), strict=True):
        for column, (start, cells) in zip(texts, blocks, strict=True):
            for index, cell in enumerate(cells, start):
                if not isinstance(cell, str) or ("." not in cell and "," not in cell):
                    continue
                marks = _MARK.findall(cell)
                if not _AMBIGUOUS_NUMBER.fullmatch(cell.replace("\u2212", "-")):
                    groups_only = len(marks) > 1 and len(set(marks)) == 1
                    mark = {".": ",", ",": "."}[marks[-1]] if groups_only else marks[-1]
                    for text_column in texts if mark == "," else ():
                        _check_no_thousands_commas(text_column)
                    return mark
                if ambiguity is None and marks[0] != default:
                    ambiguity = column.create_error(index, _AMBIGUOUS_MARK)
    if ambiguity is not None:
        raise ambiguity
    return "."


def _check_no_thousands_commas(column: Column) -> None:
    """Refuse a column such as `950`, `1,100`, which may group thousands although another has decimal commas."""
    first_ambiguous, has_integer = None, False
    for index, cell in enumerate(map(str, column.cells)):
        if "," not in cell:
            has_integer = has_integer or cell.lstrip("+-").isdigit()
        elif not _AMBIGUOUS_NUMBER.fullmatch(cell.replace("\u2212", "-")):
            return
        elif first_ambiguous is None:
            first_ambiguous = index
    if has_integer and first_ambiguous is not None:
        raise column.create_error(first_ambiguous, _AMBIGUOUS_MARK)


def parse_numbers(column: Column, mark: str) -> np.ndarray:
    """NaN for an empty cell, and 1 and 0 for true and false. float32 stays so, to tell how far times are rounded."""
    if column.cells.dtype.kind in "biuf":
        return column.cells.astype(np.float32 if column.cells.dtype == np.float32 else np.float64)
    if column.cells.dtype.kind in "Mm":
        raise column.create_error(0, "is a time, and not a number")
    values, read = np.empty(len(column.cells)), lru_cache(BLOCK_SIZE)(partial(_parse_number, mark=mark))
    for start, cells in split_blocks(column.cells):
        if mark == ".":
            with suppress(ValueError, TypeError, OverflowError):  # Nearly every block holds plain numbers alone.
                values[start : start + BLOCK_SIZE] = list(map(float, cells))
                continue
        for index, cell in enumerate(cells, start):
            try:
                values[index] = cell if isinstance(cell, float) else read(str(cell))
            except ValueError:
                detail = f" with {mark!r} as its decimal mark" if re.search(r"\d[.,]\d", str(cell)) else ""
                raise column.create_error(index, f"is not a number{detail}") from None
    return values


def _parse_number(cell: str, mark: str) -> float:
    try:
        if mark == "." or "." not in cell:
            return float(cell if mark == "." else cell.replace(",", "."))
    except ValueError:
        pass
    cell = cell.strip().lower().replace("\u2212", "-")
    if cell in _WORDS:
        return _WORDS[cell]
    if _GROUPED[mark].fullmatch(cell):
        cell = re.sub(rf"[^-\d{mark}]", "", cell)
    if mark == "," and "." in cell:
        raise ValueError(cell)
    return float(cell.replace(mark, "."))
