"""A batch of scenes, as a system receives it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from falsifier.errors import InputError, make_unknown_name_error


class UnknownFactorError(InputError, KeyError):
    """Also a KeyError, so that `in` and `get` work on scenes."""

    __str__ = InputError.__str__


@dataclass(frozen=True, eq=False)
class Scenes(Mapping[str, np.ndarray]):
    """A batch of B scenes: a mapping from each factor's name to its values.

    Args:
        columns: The values by factor name: shape (B,), or (B, 3) for a colour.
        seeds: One seed per episode, shape (B,). A system must derive all randomness from it for replays to be exact.
    """

    columns: Mapping[str, np.ndarray]
    seeds: np.ndarray  # (B,) int64, each below 2**31

    @property
    def count(self) -> int:
        """B, the number of scenes. (`len` counts the factors, as it does for any mapping.)"""
        return len(self.seeds)

    def take(self, rows: np.ndarray | slice | list[int]) -> Scenes:
        """Return the scenes selected by `rows`: indices, a slice, or a Boolean mask of shape (B,)."""
        return Scenes({name: values[rows] for name, values in self.columns.items()}, self.seeds[rows])

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.columns:
            raise UnknownFactorError(str(make_unknown_name_error("factor", name, self.columns)))
        return self.columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __len__(self) -> int:
        return len(self.columns)
