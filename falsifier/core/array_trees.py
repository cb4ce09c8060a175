"""Array trees: numpy arrays and torch tensors, nested in dictionaries and `Batch` dataclasses, one row an episode."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, Self

import numpy as np

type ArrayTree = Any
type Rows = np.ndarray | slice | list[int]

SHARED = {"shared": True}
"""As the `metadata` of a `Batch` field: its value is the same for every episode, and has no rows."""


@dataclass(frozen=True)
class Batch:
    """A dataclass whose fields are array trees, None, or marked `SHARED`."""

    def take(self, rows: Rows) -> Self:
        """Return the episodes in `rows`: indices, a slice or a mask."""
        batch_type: Any = type(self)
        values = ((getattr(self, name), is_shared) for name, is_shared in _list_fields(batch_type))
        return batch_type(*[value if is_shared else take_rows(value, rows) for value, is_shared in values])


@cache
def _list_fields(batch_type: type[Batch]) -> list[tuple[str, bool]]:
    return [(field.name, field.metadata == SHARED) for field in fields(batch_type)]


def take_rows(tree: ArrayTree, rows: Rows) -> ArrayTree:
    """Return the `rows` of every array in `tree`.

    Raises:
        TypeError: A leaf has no rows.
    """
    if getattr(tree, "ndim", 0):
        return tree[rows]
    if isinstance(tree, Batch):
        return tree.take(rows)
    if isinstance(tree, Mapping):
        return {name: take_rows(value, rows) for name, value in tree.items()}
    if tree is not None:
        raise TypeError(f"Expected an array with one row an episode, and got {type(tree).__name__}.")
    return None


def has_rows(value: Any, count: int) -> bool:
    """Whether `value` holds one row for each of `count` episodes."""
    return isinstance(value, Batch) or np.shape(value)[:1] == (count,)
