"""Atomic writes of output files, with checks against overwriting unrelated files."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from falsifier.errors import InputError

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def sanitize_xml_text(text: str) -> str:
    r"""Return `text` with U+FFFD for each character that XML cannot hold, even escaped.

    >>> sanitize_xml_text("a\x00<b>") == "a\ufffd<b>"
    True
    """
    return _NOT_XML.sub("\ufffd", text)


def check_replaceable(path: Path, kind: str, signature: bytes) -> None:
    """Raise an InputError if `path` is a non-empty file without `signature` in its first 2,048 bytes."""
    with wrap_write_errors(path):
        if path.exists():
            with path.open("rb") as file:
                header = file.read(2048)
            if header and signature not in header:
                raise InputError(f"{path} exists and is not {kind}, so it is left as it is. Choose another name.")


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file `path` with `content` atomically. Raise an InputError if it cannot be written."""
    target = path.resolve()
    staging_path = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    with wrap_write_errors(path):
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise InputError(f"Cannot write {path}: it is read-only, or not a plain file.")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            staging_path.write_bytes(content)
            if target.exists():
                shutil.copymode(target, staging_path)
            staging_path.replace(target)
        finally:
            staging_path.unlink(missing_ok=True)


@contextmanager
def lock_for_update(path: Path) -> Iterator[None]:
    """Serialize the processes and threads that read, change and rewrite the file `path`. Waits for the lock.

    The lock is held on the parent directory, which is created if absent, because `write_atomically` replaces the file.

    Raises:
        InputError: The directory cannot be created or locked.
    """
    directory = path.resolve().parent
    with ExitStack() as stack:
        with wrap_write_errors(path):
            directory.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextmanager
def stage_directory_atomically(output_directory: Path, names: Sequence[str]) -> Iterator[Path]:
    """Yield a hidden staging directory in `output_directory`. On success, move its entries `names` into
    `output_directory`, in order.

    On an exception, the directories that this call created are removed.

    Raises:
        InputError: One of `names` already exists in `output_directory`, or a write fails.
    """
    check_paths_absent(*(output_directory / name for name in names))
    with wrap_write_errors(output_directory), _remove_new_directories_on_error(output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".unfinished-", dir=output_directory) as staging_path:
            yield Path(staging_path)
            check_paths_absent(*(output_directory / name for name in names))
            for name in names:
                if Path(staging_path, name).exists():
                    Path(staging_path, name).rename(output_directory / name)


@contextmanager
def _remove_new_directories_on_error(output_directory: Path) -> Iterator[None]:
    created = [
        directory for directory in (output_directory, *output_directory.parents) if not os.path.lexists(directory)
    ]
    try:
        yield
    except BaseException:
        with suppress(OSError):  # the directory is not empty
            for directory in created:
                directory.rmdir()
        raise


def check_paths_absent(*paths: Path) -> None:
    """Raise an InputError if any of `paths` exists."""
    for path in paths:
        if os.path.lexists(path):
            raise InputError(f"{path.parent} already holds {path.name}. Choose another folder with --out.")


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError in the block to an InputError that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
