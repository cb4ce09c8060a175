"""Splits a delimited text log into columns. A line that holds a sample is either read or refused, and never skipped."""

from __future__ import annotations

import csv
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING

import numpy as np

from falsifier.errors import InputError
from falsifier.monitors.limits import check_size
from falsifier.monitors.tables import MAX_HEADER_LINE, HeaderMatcher, Table
from falsifier.monitors.value_parsing import BLOCK_SIZE, is_value

if TYPE_CHECKING:
    from _csv import Reader

_DELIMITERS = ",;\t|"
_WHITESPACE = " "
_SUMMARY_LABEL = re.compile(r"\s*((grand |sub)?totals?|sum|average|mean):?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class _Header:
    line_number: int
    delimiter: str
    cells: list[str]
    match_count: int
    """How many of the requested columns it has."""
    used_indices: list[int]
    """The indices of the cells that may be a requested column."""

    def matches_sample(self, cells: Sequence[str]) -> bool:
        """Whether `cells` has a value in each used column."""
        return all(index < len(cells) and is_value(cells[index]) for index in self.used_indices)


def read_delimited(lines: Iterator[str], count_matches: HeaderMatcher) -> Table:
    """Return the table of a log that is delimited by commas, semicolons, tabs, bars or spaces.

    Raises:
        InputError: A line is not valid CSV, does not fit the header, or holds a sample that would not be read.
    """
    first_lines = list(islice(lines, MAX_HEADER_LINE))
    header = _find_header(first_lines, count_matches)
    if not header.used_indices:
        return Table(header.cells, lambda index: np.empty(0))
    blocks: dict[int, list[np.ndarray]] = {index: [] for index in header.used_indices}
    rows: list[list[str]] = []
    last_label = ""
    line_numbers, units, block_size = array("I"), None, max(1, 8 * BLOCK_SIZE // len(header.cells))

    def pack_rows() -> None:
        for index, parts in blocks.items():
            parts.append(np.array([row[index].strip() for row in rows], np.dtypes.StringDType()))
        rows.clear()

    for line_number, cells in _read_rows(chain(first_lines[header.line_number :], lines), header):
        if units is None:
            units = [] if any(map(is_value, cells)) else [cell.strip().strip("[]()-") for cell in cells]
            if units:
                continue
        rows.append(cells)
        last_label = cells[0]
        line_numbers.append(line_number)
        if len(rows) == block_size:
            pack_rows()
    pack_rows()
    if _SUMMARY_LABEL.fullmatch(last_label):
        raise InputError(f"Line {line_numbers[-1]} is labelled {last_label!r}, so it is not a sample. Delete it.")

    def get_column(index: int) -> np.ndarray:
        blocks[index] = [np.concatenate(blocks[index])]
        return blocks[index][0]

    return Table(header.cells, get_column, line_numbers, "." if header.delimiter == "," else None, units or ())


def _create_reader(lines: Iterable[str], delimiter: str, strict: bool) -> Reader:
    if delimiter == _WHITESPACE:
        lines = (" ".join(line.split()) + "\n" for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _read_rows(lines: Iterable[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row under the header, except empty rows and comments."""
    reader = _create_reader(lines, header.delimiter, strict=True)
    width, offset, previous_line = len(header.cells), header.line_number, header.line_number
    try:
        for cells in reader:
            line_number = offset + reader.line_num
            if line_number > previous_line + 1:
                _check_no_quoted_samples(cells, previous_line + 1, header)
            previous_line = line_number
            if (len(cells) == width and cells[0].strip()) or _check_irregular_row(cells, line_number, header):
                yield line_number, cells
    except csv.Error as error:
        raise InputError(f"Line {offset + reader.line_num} is not valid CSV: {error}.") from None


def _check_irregular_row(cells: list[str], line_number: int, header: _Header) -> bool:
    """Return whether a row of another width, or with an empty first cell, is a sample. Refuse it if it does not fit."""
    width, is_spaced = len(header.cells), header.delimiter == _WHITESPACE
    if not any(map(str.strip, cells)):
        return False
    if cells[0].startswith("#"):
        # Spaces split a comment into words, so only its first word can tell it from a sample.
        words = " ".join(cells).lstrip("# ").split()[:1] if is_spaced else [cells[0].lstrip("#"), *cells[1:]]
        if not any(map(is_value, words)):
            return False
    if any(map(str.strip, cells[width:])) or (is_spaced and len(cells) != width):
        advice = " In a log delimited by spaces, no cell may be empty or hold a space." if is_spaced else ""
        raise InputError(
            f"Line {line_number} has {len(cells)} cells, but the header on line {header.line_number} has {width}."
            + advice
        )
    if len(cells) <= header.used_indices[-1]:
        raise InputError(f"Line {line_number} has only {len(cells)} of the {width} cells that the header has.")
    return True


def _check_no_quoted_samples(cells: list[str], first_line: int, header: _Header) -> None:
    """Two stray quotes are valid CSV, and make one cell of all the lines between them."""
    for line_number, line in enumerate(header.delimiter.join(cells).split("\n")[1:], start=first_line + 1):
        if header.matches_sample(line.split(header.delimiter)):
            raise InputError(
                f"Line {line_number} looks like a sample, but is inside a quote that opens on line {first_line}. "
                "Close or remove that quote."
            )


def _split_lines(lines: Sequence[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    for line_number, line in enumerate(lines, start=1):
        with suppress(csv.Error):
            cells = [cell.strip() for cell in next(_create_reader([line.lstrip("#%")], delimiter, strict=False))]
            if any(cells):
                yield line_number, cells


def _find_header(lines: Sequence[str], count_matches: HeaderMatcher) -> _Header:
    """Return the line and the delimiter that give the most of the requested columns."""
    candidates = []
    for delimiter in _DELIMITERS + _WHITESPACE:
        for line_number, cells in _split_lines(lines, delimiter):
            # Any title splits at its spaces, so such a line counts only if it has no other delimiter.
            if delimiter != _WHITESPACE or not set(",;|").intersection(lines[line_number - 1]):
                check_size(columns=len(cells))
                match_count = count_matches(cells)
                used_indices = [index for index, cell in enumerate(cells) if match_count and count_matches([cell])]
                candidates.append(_Header(line_number, delimiter, cells, match_count, used_indices))
    if not candidates:
        raise InputError("The log is empty.")
    header = max(candidates, key=_rank_header)
    if header.match_count:
        _check_no_samples_above(lines, header, candidates)
    return header


def _rank_header(header: _Header) -> tuple[int, ...]:
    """Among equal matches, the first of the widest lines; with spaces the last, since a title may have more words."""
    if header.delimiter == _WHITESPACE and len(header.cells) > 1:
        return header.match_count, 1, header.line_number if header.match_count else -header.line_number
    width = sum(map(bool, header.cells))
    return header.match_count, 2 if width > 1 else 0, width, -header.line_number


def _check_no_samples_above(lines: Sequence[str], header: _Header, candidates: Sequence[_Header]) -> None:
    """Lines above the header are skipped as a title. A logger that restarts leaves samples there."""
    preamble = lines[: header.line_number - 1]
    earlier_headers = [
        candidate
        for candidate in candidates
        if candidate.line_number < header.line_number and candidate.match_count >= min(2, header.match_count)
    ]
    sample_lines = [
        line_number
        for line_number, cells in _split_lines(preamble, header.delimiter)
        if (len(cells) == len(header.cells) and header.matches_sample(cells))
        or (is_value(cells[0]) and any(map(is_value, cells[1:])))
    ]
    for earlier in earlier_headers:
        rows = _split_lines(preamble, earlier.delimiter)
        sample_lines += [number for number, cells in rows if earlier.matches_sample(cells)]
    if sample_lines:
        raise InputError(
            f"Line {min(sample_lines)} looks like a sample, but is above the header on line {header.line_number}. "
            "Give the log one header, above all its samples. If the logger restarted, split the log there."
        )
