"""Records which files a user's code depends on, so that a change in any of them can be noticed."""

import ast
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

# Native libraries open these without Python, where no audit event shows it.
_WEIGHT_SUFFIXES = frozenset(
    [
        ".onnx",
        ".ort",
        ".safetensors",
        ".pt",
        ".pt2",
        ".pth",
        ".ckpt",
        ".bin",
        ".h5",
        ".keras",
        ".pb",
        ".tflite",
        ".engine",
        ".caffemodel",
        ".weights",
    ]
)
_CACHE_SUFFIXES = (".nbi", ".nbc", ".lock")  # numba's kernels, and lock files
_SYSTEM_DIRECTORIES = ("/proc", "/sys", "/dev", "/etc", "/usr/share", "/usr/lib", "~/.cache", "~/.config")
_READ_CALL = re.compile(r"load|read|from_?file|from_pretrained", re.IGNORECASE)
_WRITE_CALL = re.compile(r"save|dump|write|export|touch|unlink|to_csv", re.IGNORECASE)


@dataclass
class FileRecord:
    """The files that were opened within `record_files`, other than those of libraries and of the system."""

    read: set[Path] = field(default_factory=set)
    written: set[Path] = field(default_factory=set)

    def get_inputs(self) -> set[Path]:
        """Return the files that exist, and that were read but not written."""
        return {path for path in self.read - self.written if path.is_file()}


_active_records: ContextVar[tuple[FileRecord, ...]] = ContextVar("active_records", default=())


@contextmanager
def record_files() -> Iterator[FileRecord]:
    """Record the files that this thread opens through Python, and those passed to `add_dependencies`."""
    _install_audit_hook()
    record = FileRecord()
    token = _active_records.set((*_active_records.get(), record))
    try:
        yield record
    finally:
        _active_records.reset(token)


def add_dependencies(paths: Iterable[Path]) -> None:
    """Add files that no audit event shows to each active record."""
    if records := _active_records.get():
        resolved = [path.resolve() for path in paths]
        for record in records:
            record.read.update(resolved)


def is_recording() -> bool:
    return bool(_active_records.get())


@cache
def is_library_file(path: Path) -> bool:
    """Return whether a resolved path belongs to Python, an installed package or falsifier."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or any(map(path.is_relative_to, _list_library_directories()))


def find_named_files(source: Path, import_directory: Path) -> set[Path]:
    """Return `source`, and the files that its text names: weights, arguments of calls that read, and local modules.

    This finds what a native library opens, and what is first read during an episode.
    """
    files: set[Path] = set()
    pending = [source]
    while pending:
        if (path := pending.pop()) in files or not path.is_file():
            continue
        files.add(path)
        with suppress(SyntaxError, ValueError, OSError):  # an import of this file will say what is wrong with it
            tree = ast.parse(path.read_bytes())
            files.update(_find_data_files(tree, (Path.cwd(), path.parent)))
            for name in _iterate_imported_names(tree):
                stem = import_directory.joinpath(*name.split("."))
                pending += [stem.with_suffix(".py"), stem / "__init__.py"]
    return files


def _iterate_imported_names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def _find_data_files(tree: ast.AST, directories: Iterable[Path]) -> Iterator[Path]:
    def find_strings(node: ast.AST) -> set[str]:
        return {entry.value for entry in ast.walk(node) if isinstance(entry, ast.Constant) and type(entry.value) is str}

    inputs, outputs = {text for text in find_strings(tree) if os.path.splitext(text)[1] in _WEIGHT_SUFFIXES}, set()
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        name, strings = getattr(call.func, "attr", None) or getattr(call.func, "id", ""), find_strings(call)
        if _WRITE_CALL.search(name) or (name == "open" and any(re.fullmatch(r"[wax][bt+]*", s) for s in strings)):
            outputs |= strings
        elif name == "open" or _READ_CALL.search(name):
            inputs |= strings
    for directory in directories:
        for text in inputs - outputs - {"", "."}:
            if os.path.isfile(path := directory / os.path.expanduser(text)):
                yield path
            elif os.path.isdir(path):
                yield from (entry for entry in path.iterdir() if entry.suffix in _WEIGHT_SUFFIXES)


@cache
def _list_library_directories() -> tuple[Path, ...]:
    package = Path(__file__).parent
    # In a checkout, three of our sub-packages are links to directories beside this one.
    package_paths = [package, *(entry for entry in package.iterdir() if entry.is_symlink())]
    return tuple(entry.resolve() for entry in (*package_paths, Path(sysconfig.get_path("stdlib"))))


@cache
def _install_audit_hook() -> None:
    _list_library_directories()  # opens files itself, so the hook must find it cached
    sys.addaudithook(_record_open)


def _record_open(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not (records := _active_records.get()) or isinstance(arguments[0], int):
        return
    name, is_written = os.fsdecode(arguments[0]), arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if name.endswith(_CACHE_SUFFIXES) or "/site-packages/" in name:
        return
    if name.endswith(".pyc") and not is_written:
        with suppress(ValueError):
            name = importlib.util.source_from_cache(name)
    path = Path(os.path.realpath(name))
    is_system_file = any(path.is_relative_to(os.path.expanduser(entry)) for entry in _SYSTEM_DIRECTORIES)
    if not is_system_file and not is_library_file(path):
        for record in records:
            (record.written if is_written else record.read).add(path)
