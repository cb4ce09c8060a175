"""The query, the result and the deadline of a complete verifier."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from falsifier.errors import InputError
from falsifier.robustness.verifiers.region import round_down, round_up

Verdict = Literal["sat", "unsat", "unknown", "timeout"]


@dataclass(frozen=True)
class SatResult:
    verdict: Verdict
    x: Tensor | None = None
    """With `sat`, the flat counterexample."""
    reason: str = ""
    """With `unknown`, why."""
    domains: int = 0
    """How many parts of the problem were bounded."""
    holds_in_real_arithmetic: bool = False
    """With `unknown`: the only obstacle to a proof is the bound on the rounding error of the model's dtype."""


@dataclass(frozen=True)
class BoxQuery:
    """Is there an input in a box whose output y meets some clause c: rows[c] @ y + offsets[c] <= 0 in every row?"""

    low: Tensor
    high: Tensor
    """The box that a proof covers, rounded outwards."""
    inner: tuple[Tensor, Tensor]
    """The box that a counterexample lies in, rounded inwards to the model's own type."""
    rows: Tensor
    offsets: Tensor
    confirm: Callable[[Tensor], bool]
    """Whether one flat input is a counterexample of the real model. It rejects an input that is out of bounds."""

    @property
    def free_mask(self) -> Tensor:
        """(inputs,): True where the box holds more than one value of the model's dtype."""
        return self.inner[1] > self.inner[0]

    def get_margin(self, outputs: Tensor) -> Tensor:
        """For outputs (B, outputs): at most 0 where they meet a clause."""
        values = (outputs @ self.rows.flatten(0, 1).T).unflatten(1, self.offsets.shape) + self.offsets
        return values.amax(2).amin(1)

    def clamp_points(self, points: Tensor) -> Tensor:
        return points.to(self.inner[0]).clamp(*self.inner)


def round_inwards(low: Tensor, high: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The first and the last numbers of `dtype` in [low, high]. They cross if there is none."""
    first, last = low.to(dtype), high.to(dtype)
    return torch.where(first < low, round_up(first), first), torch.where(last > high, round_down(last), last)


class DeadlineError(Exception):
    pass


class Deadline:
    """A deadline, `seconds` from now."""

    def __init__(self, seconds: float) -> None:
        if not seconds > 0:
            raise InputError(f"The timeout must be a positive number of seconds, not {seconds}.")
        self._end = time.monotonic() + seconds

    @contextmanager
    def set_active(self) -> Iterator[None]:
        """Make this the deadline of `check_deadline`, in the current thread."""
        token = _ACTIVE_DEADLINE.set(self)
        try:
            yield
        finally:
            _ACTIVE_DEADLINE.reset(token)

    def get_remaining_seconds(self) -> float:
        """Return the remaining seconds, or raise `DeadlineError` if there are none."""
        seconds = self._end - time.monotonic()
        if seconds <= 0:
            raise DeadlineError
        return seconds


_ACTIVE_DEADLINE: ContextVar[Deadline | None] = ContextVar("active_clock", default=None)


def check_deadline() -> None:
    """Raise `DeadlineError` if the active `Deadline` has expired. Network passes call this once per layer."""
    if (deadline := _ACTIVE_DEADLINE.get()) is not None:
        deadline.get_remaining_seconds()
