"""Temporary changes to the attributes of modules and classes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def override_attributes(owner: Any, **values: Any) -> Iterator[None]:
    """Set attributes that `owner` itself defines to `values`, and restore them when the block exits."""
    with ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, owner, name, vars(owner)[name])  # `getattr` would bind a classmethod
            setattr(owner, name, value)
        yield
