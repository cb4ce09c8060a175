"""Default output directories of the commands."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from falsifier.errors import InputError


@contextmanager
def create_output_directory(out: Path | None, parent: str, scenario: str) -> Iterator[Path]:
    """Yield `out`, or else create `parent`/SCENARIO-N immediately, so that concurrent commands do not share it."""
    if out is not None:
        yield out.expanduser()
        return
    for number in itertools.count(1):
        directory = Path(parent, f"{Path(scenario).stem}-{number}")
        try:
            directory.mkdir(parents=True)
            break
        except OSError as error:
            if not os.path.lexists(directory):
                raise InputError(f"Cannot make {directory}: {error.strerror}. Choose a folder with --out.") from None
    try:
        yield directory
    finally:
        with suppress(OSError):  # removes only what is empty
            os.removedirs(directory)
