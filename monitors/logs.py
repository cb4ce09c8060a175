"""Reads a recorded log as the trace of one episode."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from falsifier.errors import InputError, make_unknown_name_error
from falsifier.monitors.delimited import read_delimited
from falsifier.monitors.limits import check_size
from falsifier.monitors.tables import Table, read_json_lines, read_lines, read_npz, read_parquet
from falsifier.monitors.timestamps import (
    TIME_HEADERS,
    TIME_UNITS,
    check_increasing,
    check_single_date,
    convert_dates,
    convert_numeric_times,
    find_time_column,
)
from falsifier.monitors.traces import LogTrace
from falsifier.monitors.value_parsing import detect_decimal_mark, normalize_name, parse_numbers, split_header

_COMPRESSED_SUFFIXES = (".gz", ".zip", ".bz2", ".xz", ".zst", ".7z")


@dataclass(frozen=True)
class LogFormat:
    """Options that resolve ambiguities in a log. None means that the value is detected.

    Args:
        time: The name of the time column.
        time_unit: The unit of a numeric time column: s, ms, us, ns, min, h or days.
        decimal: The decimal mark, "." or ",".
        encoding: The encoding of a text log.
    """

    time: str | None = None
    """The name of the time column."""
    time_unit: str | None = None
    decimal: str | None = None
    """`.` or `,`."""
    encoding: str = "utf-8-sig"


def read_log(path: str | Path, signals: Iterable[str], form: LogFormat | None = None) -> LogTrace:
    """Read a delimited text, JSON Lines, Parquet or NPZ file as the trace of one episode.

    Args:
        path: The log.
        signals: The names of the signals to read.
        form: Options that resolve ambiguities in the log.

    Returns:
        `"time"` in seconds and each signal in the log's own unit, all of shape (T,). Dates count from the first.

    Raises:
        InputError: The log is unreadable or ambiguous, lacks a signal, or is past a limit.
    """
    form = form or LogFormat()
    if form.decimal not in (None, ".", ","):
        raise InputError(f"The decimal mark is '.' or ',', not {form.decimal!r}.")
    if form.time_unit is not None and form.time_unit not in TIME_UNITS:
        raise make_unknown_name_error("time unit", form.time_unit, ("s", "ms", "us", "ns", "min", "h", "days"))
    names = sorted(set(signals) - {"time"})
    with _wrap_read_errors(path, form.encoding):
        return _to_trace(_read_table(Path(path).expanduser(), names, form), names, form)


@contextmanager
def _wrap_read_errors(path: str | Path, encoding: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except UnicodeError:
        problem = f"It is not {encoding.removesuffix('-sig')} text. Save it as UTF-8, or name its --encoding."
        raise InputError(f"{path}: {problem}") from None
    except MemoryError:
        raise InputError(f"{path}: There is not enough memory to read it. Split it.") from None
    except (OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path}: Could not read it: {error}") from None


def _read_table(path: Path, names: Sequence[str], form: LogFormat) -> Table:
    requested = [{normalize_name(name) or name} for name in names]
    requested.append({normalize_name(form.time) or form.time} if form.time else set(TIME_HEADERS))

    def count_matches(headers: Sequence[str]) -> int:
        spellings = {simplify(header) for header in headers for simplify in _SIMPLIFICATIONS}
        return sum(not aliases.isdisjoint(spellings) for aliases in requested)

    suffix = path.suffix.lower()
    if not path.exists():
        raise InputError("There is no such file.")
    if suffix in (".xlsx", ".xls", ".ods", ".mat", ".bag", ".mcap", ".npy", *_COMPRESSED_SUFFIXES):
        advice = " Unpack it first." if suffix in _COMPRESSED_SUFFIXES else ""
        raise InputError(f"A log is CSV, TSV, JSON Lines, Parquet or NPZ, not {suffix}.{advice}")
    if path.is_file() and path.stat().st_size == 0:
        raise InputError("The log is empty.")
    if suffix in (".parquet", ".pq", ".npz"):
        return (read_npz if suffix == ".npz" else read_parquet)(path, count_matches, len(requested))
    check_size(size=path.stat().st_size)
    with path.open(encoding=form.encoding) as file:
        read = read_json_lines if suffix in (".jsonl", ".ndjson", ".json") else read_delimited
        return read(read_lines(file, len(requested)), count_matches)


def _to_trace(table: Table, names: Sequence[str], form: LogFormat) -> LogTrace:
    time_column = table.get_column(
        _find_column(form.time, table.headers) if form.time else find_time_column(table.headers, names)
    )
    columns = {name: table.get_column(_find_column(name, table.headers)) for name in names}
    if not len(time_column.cells):
        raise InputError("The log is empty: it has no samples.")
    for column in columns.values():
        if len(column.cells) != len(time_column.cells):
            raise InputError(
                f"{column.header!r} has {len(column.cells)} samples, but the time has {len(time_column.cells)}."
            )
    date_seconds = convert_dates(time_column)
    if not form.time:
        check_single_date(time_column, table)
    numeric = [*columns.values(), *([time_column] if date_seconds is None else [])]
    decimal = form.decimal or detect_decimal_mark(numeric, table.usual_decimal)
    time = convert_numeric_times(time_column, decimal, form.time_unit) if date_seconds is None else date_seconds
    check_increasing(time, time_column)
    units = {name: unit for name, column in columns.items() if (unit := split_header(column.header)[1] or column.unit)}
    return LogTrace({"time": time, **{name: parse_numbers(column, decimal) for name, column in columns.items()}}, units)


_SIMPLIFICATIONS = (str.strip, normalize_name, lambda header: normalize_name(split_header(header)[0]))


def _match_columns(name: str, headers: Sequence[str]) -> list[int]:
    """Return the indices of the headers equal to `name`; failing that, ignore case and spacing, then units too."""
    for simplify in _SIMPLIFICATIONS:
        requested = name if simplify is str.strip else normalize_name(name)
        if requested and (indices := [index for index, header in enumerate(headers) if simplify(header) == requested]):
            return indices
    return []


def _find_column(name: str, headers: Sequence[str]) -> int:
    indices = _match_columns(name, headers)
    if not indices:
        raise make_unknown_name_error("signal", name, filter(None, headers))
    if len(indices) > 1:
        listed = ", ".join(repr(headers[index][:40]) for index in indices[:40])
        raise InputError(f"Several columns could be {name!r}: {listed}. Rename all but one.")
    return indices[0]
