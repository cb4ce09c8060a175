"""Command output: results go to standard output, and everything else to standard error."""

import atexit
import ctypes
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from falsifier.runs.strict_json import to_json

LOG_SECONDS = 10


def create_console(*, stderr: bool = False) -> Console:
    """Markup is off, because users' names and messages pass through it."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


@contextmanager
def reserve_stdout(reserved: bool = True) -> Iterator[None]:
    """Sends to standard error whatever the user's code prints, from Python, from C or from a child process."""
    if not reserved:
        yield
        return
    stdout, saved = sys.stdout, os.dup(1)
    stdout.flush()
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        ctypes.CDLL(None).fflush(None)  # C's own buffer would otherwise be written at exit
        os.dup2(saved, 1)
        os.close(saved)
        atexit.register(os.dup2, 2, 1)  # runs before the exit handlers that the user's code has registered


def print_json(value: Any) -> None:
    typer.echo(to_json(value))


@contextmanager
def show_progress(title: str) -> Iterator[Callable[[float, str], None]]:
    """Yield a function of the completed fraction and a status text. Without a terminal, log a line periodically."""
    console, logged = create_console(stderr=True), time.monotonic()
    columns = (TextColumn(title), BarColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
    bar = Progress(
        *columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty(), disable=not console.is_terminal
    )
    task = bar.add_task("", total=None)

    def update_progress(fraction: float, text: str) -> None:
        nonlocal logged
        bar.update(task, total=1, completed=fraction, description=text)
        if bar.disable and time.monotonic() > logged + LOG_SECONDS:
            logged = time.monotonic()
            console.print(f"{title}: {text}")

    with bar:
        yield update_progress
