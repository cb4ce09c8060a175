"""A headless PyBullet client with its native output suppressed. PyBullet is imported on first use."""

import ctypes
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

from falsifier.errors import InputError, format_install_hint


@contextmanager
def suppress_native_output() -> Iterator[None]:
    """Redirect file descriptors 1 and 2 to the null device, which also suppresses the output of C code."""
    flush = ctypes.CDLL(None).fflush
    sys.stdout.flush()
    sys.stderr.flush()
    flush(None)
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    with open(os.devnull, "wb") as null_file:
        for stream in saved:
            os.dup2(null_file.fileno(), stream)
    try:
        yield
    finally:
        flush(None)
        for stream, copy in saved.items():
            os.dup2(copy, stream)
            os.close(copy)


class Client:
    """Has PyBullet's constants, and its functions bound to this world. `close`, or dropping it, frees the world."""

    def __init__(self) -> None:
        if not find_spec("pybullet"):
            raise InputError(
                f"This needs PyBullet, whose install needs a C++ compiler. {format_install_hint('bullet')}"
            )
        with suppress_native_output():
            import pybullet

            self._module, self._id = pybullet, pybullet.connect(pybullet.DIRECT)
        self.close = weakref.finalize(self, pybullet.disconnect, self._id)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        setattr(self, name, partial(value, physicsClientId=self._id) if callable(value) else value)
        return getattr(self, name)
