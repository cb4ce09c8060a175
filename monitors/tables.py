"""Splits a log file into named columns of cells. Columns that are not requested are neither stored nor validated."""

from __future__ import annotations

import io
import json
import math
import zipfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from falsifier.errors import InputError
from falsifier.monitors.limits import MAX_LINE, check_size
from falsifier.monitors.value_parsing import Column

MAX_HEADER_LINE = 100
"""The header of a delimited file is among this many first lines."""

HeaderMatcher = Callable[[Sequence[str]], int]
"""Counts the requested columns that match any of the given headers."""


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    cells: Callable[[int], np.ndarray]
    """Returns a requested column by its index."""
    lines: Sequence[int] | None = None
    usual_decimal: str | None = "."
    """The decimal mark that such a file has unless its numbers show otherwise. None if both are usual."""
    units: Sequence[str] = ()

    def get_column(self, index: int) -> Column:
        return Column(self.headers[index], self.cells(index), self.lines, "".join(self.units[index:][:1]))


def read_lines(file: TextIO, used_count: int) -> Iterator[str]:
    """Return the lines of a text log. A seekable file is first checked against the size limits, which is fast."""

    def read_blocks() -> Iterator[str]:
        size = rows = 0
        while block := file.read(2**20):
            if len(rest := file.readline(MAX_LINE)) == MAX_LINE:
                raise InputError(f"A line is past the limit of {MAX_LINE:,} characters. Give each sample its own.")
            block += rest
            size, rows = size + len(block), rows + block.count("\n")
            check_size(size=size, rows=rows - MAX_HEADER_LINE, used_count=used_count)
            yield block

    if file.seekable():
        for _ in read_blocks():
            pass
        file.seek(0)
    return chain.from_iterable(map(io.StringIO, read_blocks()))


def read_json_lines(lines: Iterable[str], count_matches: HeaderMatcher) -> Table:
    """One object a line. The keys of nested objects are joined with dots, as in `ego.speed`."""
    line_numbers, keys = array("I"), dict[str, None]()
    requested: dict[str, list[Any]] = {}
    decode = json.JSONDecoder(object_pairs_hook=tuple).decode  # A dict would keep only the last of two equal keys.
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            parsed = decode(line)
            if not isinstance(parsed, tuple):
                raise ValueError(f"it is {type(parsed).__name__}")
            pairs = list(_flatten_pairs(parsed, ""))
        except (ValueError, RecursionError) as error:
            raise InputError(f"Line {number} is not a JSON object, as each line must be: {error}.") from None
        if len(record := dict(pairs)) < len(pairs):
            for key, count in Counter(key for key, _ in pairs).items():
                if count > 1 and count_matches([key]):
                    raise InputError(f"Line {number} has {count} values for the key {key!r}.")
        if not record.keys() <= keys.keys():
            check_size(columns=len(keys.keys() | record.keys()))
            requested |= {key: [None] * len(line_numbers) for key in record if key not in keys and count_matches([key])}
            keys |= dict.fromkeys(record)
        for key, cells in requested.items():
            cells.append(record.get(key))
        line_numbers.append(number)
    if not line_numbers:
        raise InputError("The log is empty.")
    headers = list(keys)
    return Table(headers, lambda index: np.fromiter(requested[headers[index]], dtype=object), line_numbers)


def _flatten_pairs(pairs: Iterable[tuple[str, Any]], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in pairs:
        if isinstance(value, tuple):
            yield from _flatten_pairs(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def read_parquet(path: Path, count_matches: HeaderMatcher, used_count: int) -> Table:
    """A file, or a directory of them. The fields of a struct are columns, as in `ego.speed`."""
    from pyarrow import dataset, types

    files = dataset.dataset(path, format="parquet", partitioning="hive")
    parts = [(field.name, part) for field in files.schema for part in field.flatten()]
    headers = [part.name for _, part in parts]
    check_size(rows=files.count_rows(), columns=len(headers), used_count=used_count)
    requested = {header for header in headers if count_matches([header])}
    groups = (f.metadata.row_group(i) for f in files.get_fragments() for i in range(f.metadata.num_row_groups))
    chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    check_size(size=sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema in requested))

    def read_column(index: int) -> np.ndarray:
        field, part = parts[index]
        if types.is_nested(part.type):
            raise InputError(f"{part.name!r} has the type {part.type}, but a log holds one value for each sample.")
        expression = dataset.field(field) if part.name == field else dataset.field(field, part.name[len(field) + 1 :])
        return files.to_table(columns={"cells": expression}, use_threads=False).column(0).to_numpy()

    return Table(headers, read_column)


def read_npz(path: Path, count_matches: HeaderMatcher, used_count: int) -> Table:
    with zipfile.ZipFile(path) as archive:
        members = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
    headers = [entry.filename.removesuffix(".npy") for entry in members]
    check_size(columns=len(headers))
    check_size(size=sum(entry.file_size for entry, name in zip(members, headers, strict=True) if count_matches([name])))

    def read_column(index: int) -> np.ndarray:
        npy = np.lib.format
        with zipfile.ZipFile(path) as archive, archive.open(members[index]) as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape = read_header(file)[0]
            if sum(entry != 1 for entry in shape) > 1:
                raise InputError(f"{headers[index]!r} has shape {shape}, but a log holds one value for each sample.")
            check_size(rows=math.prod(shape), used_count=used_count)
            file.seek(0)
            return npy.read_array(file, allow_pickle=False).ravel()

    return Table(headers, read_column)
