"""Finds the time column of a log, and converts it to seconds."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from falsifier.errors import InputError
from falsifier.monitors.tables import Table
from falsifier.monitors.units import TIME, UNITS, Unit, split_words
from falsifier.monitors.value_parsing import (
    BLOCK_SIZE,
    Column,
    normalize_name,
    parse_numbers,
    split_blocks,
    split_header,
)

TIME_UNITS = {label: unit for label, unit in UNITS.items() if unit.dimension == TIME}
_TIME_NAMES = ("time", "timestamp", "stamp", "seconds", "secs", "elapsed", "elapsedtime", "simtime", "datetime", "date")
TIME_HEADERS = {
    **{name + label: (name, label) for name in _TIME_NAMES for label in ("", "utc", *TIME_UNITS)},
    **{"t" + label: ("t", label) for label in ("", *TIME_UNITS) if label not in ("h", "min")},  # Not `th` or `T_min`.
}
"""The name and the unit in each normalized header that marks a time column, such as `timems`."""

_LARGEST_SECONDS = 1e11
_ISO_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d")
_OTHER_DATE = re.compile(r"\d+[-/.]\d+[-/.]\d{4}\b|\d+/\d+/\d+|\d+[- ][A-Za-z]{3,}[- ]\d|[A-Za-z]{3,} \d+, \d")
_TIME_OF_DAY = re.compile(r"\d+:[0-5]\d:[0-5]\d([.,]\d+)?")
_MINUTES_AND_SECONDS = re.compile(r"(\d+):([0-5]\d([.,]\d+)?)")
_ZONE = re.compile(r":\d\d([.,]\d+)? ?(Z|[-+]\d\d(:?\d\d)?)$")
_DATE_FORMAT = re.compile(r"[-ymdhsftz0:./ ]*|iso.*|utc|date(time)?|time", re.IGNORECASE)


def find_time_column(headers: Sequence[str], signals: Collection[str]) -> int:
    """Return the index of the column named `time`, else of the only other time column that is not among `signals`.

    Raises:
        InputError: No column, or more than one, could be the time.
    """
    names = {index: normalize_name(split_header(header)[0]) for index, header in enumerate(headers)}
    candidates = [index for index, name in names.items() if name in TIME_HEADERS]
    signal_names = set(map(normalize_name, signals))
    matches = [index for index in candidates if TIME_HEADERS[names[index]][0] == "time"]
    matches = matches or [index for index in candidates if names[index] not in signal_names]
    if all(TIME_HEADERS[names[index]][0] == "t" for index in matches):  # It may be a temperature, so it never wins.
        matches = candidates
    if len(matches) != 1:
        problem = "Several columns could be the time:" if matches else "There is no time column among"
        listed = ", ".join(repr(headers[index][:40]) for index in (matches or range(len(headers)))[:40])
        raise InputError(f"{problem} {listed}. Name it with --time.")
    return matches[0]


def convert_numeric_times(column: Column, decimal_mark: str, unit_label: str | None) -> np.ndarray:
    """Return the seconds of a numeric column, whose unit is `unit_label` or else the one that the log states."""
    time = parse_numbers(column, decimal_mark)
    unit = TIME_UNITS[unit_label] if unit_label else _find_stated_unit(column)
    if unit == UNITS["days"]:  # Spreadsheets round their dates, which count days, to about a millisecond.
        return np.round(UNITS["days"].convert_to_si(time - time[0]), 3)
    if unit:
        return np.asarray(unit.convert_to_si(time))
    if (np.abs(time[np.isfinite(time)]) > _LARGEST_SECONDS).any():
        raise column.create_error(len(time) - 1, "is too large to be in seconds. Give --time-unit ms, us or ns")
    if len(time) > 1 and 36_526 < time[0] < 73_051 and 0 < time[1] - time[0] < 9e-4:  # 2000 to 2100.
        raise column.create_error(0, "could be a spreadsheet's date. Give --time-unit days, or --time-unit s")
    return time


def _find_stated_unit(column: Column) -> Unit | None:
    name, bracketed = split_header(column.header)
    labels = {word for word in split_words(name) if word in TIME_UNITS}
    labels |= {TIME_HEADERS.get(normalize_name(name), ("", ""))[1], bracketed.lower(), column.unit.lower()}
    labels -= {"", "utc"}
    units = {TIME_UNITS.get(label) for label in labels}
    # Without a separator, `clockms` cannot be told from a word that merely ends in those letters.
    if None in units or len(units) > 1 or (not units and normalize_name(name).endswith(("ms", "us", "ns", "sec"))):
        stated = f": the log states {' and '.join(map(repr, sorted(labels)))}" if labels else ""
        raise InputError(f"The unit of column {column.header!r} is unclear{stated}. Give --time-unit s, ms, us or ns.")
    return next(iter(units), None)


def convert_dates(column: Column) -> np.ndarray | None:
    """Return seconds since the first sample if the column holds dates or clock times, and None if it holds numbers."""
    cells = column.cells
    if cells.dtype.kind in "Mm":
        return (cells - cells[0]) / np.timedelta64(1, "s")
    first = str(cells[0])
    if not _ISO_DATE.match(first) and _OTHER_DATE.match(first):
        raise column.create_error(0, "is not an ISO date. Write dates as 2024-01-31 12:00:00.5")
    if not _ISO_DATE.match(first) and ":" not in first:
        return None
    if column.unit not in TIME_UNITS and not _DATE_FORMAT.fullmatch(column.unit):
        raise InputError(f"The row under the header has {column.unit!r} in column {column.header!r}: it is not a time.")
    if _MINUTES_AND_SECONDS.fullmatch(first):
        return _convert_minutes_and_seconds(column)
    if not _ISO_DATE.match(first) and not _TIME_OF_DAY.fullmatch(first):
        raise column.create_error(0, "is not a 24-hour time. Write times as 13:00:01.5")
    return _parse_dates(column, first)


def _convert_minutes_and_seconds(column: Column) -> np.ndarray:
    """Excel saves times as `mm:ss.0`. Only a fraction of a second tells that from `hh:mm`."""
    seconds, has_fraction = np.full(len(column.cells), np.nan), False
    for index, cell in enumerate(column.cells):
        if match := _MINUTES_AND_SECONDS.fullmatch(str(cell)):
            seconds[index] = 60 * int(match[1]) + float(match[2].replace(",", "."))
            has_fraction |= bool(match[3])
    if not has_fraction:
        raise column.create_error(0, "could be hours and minutes, or minutes and seconds. Write times as hh:mm:ss")
    return np.round(seconds - seconds[0], 9)


def _parse_dates(column: Column, first: str) -> np.ndarray:
    import pandas as pd

    seconds = np.empty(len(column.cells))
    for start, block in split_blocks(column.cells):
        texts = [str(cell).replace(",", ".").replace("/", "-") for cell in (first, *block)]
        times: Any
        if _ISO_DATE.match(first):
            has_zone = np.array([bool(_ZONE.search(text)) for text in texts])
            times = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")
            for index in np.flatnonzero((has_zone != has_zone[0]) & times.notna())[:1]:
                raise column.create_error(start + index - 1, f"and {first!r} must both have a time zone, or neither")
        else:
            times = pd.to_timedelta(
                [text if _TIME_OF_DAY.fullmatch(text) else "NaT" for text in texts], errors="coerce"
            )
        seconds[start : start + BLOCK_SIZE] = (times[1:] - times[0]) / pd.Timedelta(seconds=1)
    return seconds


def check_single_date(column: Column, table: Table) -> None:
    """Refuse times of day beside a `date` column that changes, since the days between the samples would be lost."""
    if not _TIME_OF_DAY.fullmatch(str(column.cells[0])):
        return
    for index, header in enumerate(table.headers):
        if header != column.header and normalize_name(header) == "date":
            dates = table.get_column(index)
            for row in np.flatnonzero(dates.cells != dates.cells[0])[:1]:
                raise dates.create_error(
                    row, f"is a new date. Join it with {column.header!r}, as in 2024-01-31 12:00:00.5"
                )


def check_increasing(time: np.ndarray, column: Column) -> None:
    """Refuse seconds, read from `column`, that are not finite or do not strictly increase."""
    for index in np.flatnonzero(~np.isfinite(time))[:1]:
        raise column.create_error(index, "is not a time")
    for index in np.flatnonzero(np.diff(time) <= 0)[:1] + 1:
        problem = "runs backwards" if time[index] < time[index - 1] else "stands still"
        raise column.create_error(
            index, f"follows {str(column.cells[index - 1])!r}, so time {problem}. It must increase"
        )
