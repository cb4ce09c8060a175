"""The open parts of a problem under branch and bound, and the order in which they are taken."""

import heapq
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_BYTES = 2**29


class Domains(NamedTuple):
    """Each is a part of the input box, with one clause to refute in it. Layers lie side by side, the input first."""

    low: Tensor
    high: Tensor
    clause: Tensor
    phases: Tensor
    """Of no width when inputs are split."""
    pushes: Tensor
    weights: Tensor
    """The multipliers that the parent ended with."""
    margin: Tensor
    """The least that the parent was seen to reach."""

    @property
    def size(self) -> int:
        return len(self.low)

    def take_rows(self, index: Tensor) -> "Domains":
        return Domains(*(field[index] for field in self))

    def split_at(self, column: Tensor, cut: Tensor) -> "Domains":
        """First the halves below `cut` in `column`, then those above."""
        halves, rows = concat_domains([self, self]), torch.arange(self.size, device=column.device)
        halves.high[rows, column] = halves.low[rows + self.size, column] = cut
        if self.phases.numel():
            halves.phases[rows, column], halves.phases[rows + self.size, column] = -1, 1
        return halves


def concat_domains(parts: list[Domains]) -> Domains:
    return Domains(*(torch.cat(field) for field in zip(*parts, strict=True)))


class Frontier:
    """Gives the domains that look nearest to a counterexample first. Once it is large, it goes depth first instead."""

    def __init__(self, batch: int) -> None:
        self._batch, self._bytes, self._serial = batch, 0, count()
        self._heap: list[tuple[float, int, Domains]] = []

    def __bool__(self) -> bool:
        return bool(self._heap)

    def push_domains(self, domains: Domains) -> None:
        if not domains.size:
            return
        margins = domains.margin.nan_to_num(torch.inf)
        for index in margins.argsort(stable=True).split(max(self._batch // 4, 1)):
            part = domains.take_rows(index)
            self._bytes += sum(field.nbytes for field in part)
            rank = -torch.inf if self._bytes > _MAX_BYTES else float(margins[index[0]])
            heapq.heappush(self._heap, (rank, -next(self._serial), part))

    def pop_batch(self) -> Domains:
        parts: list[Domains] = []
        while self._heap and sum(part.size for part in parts) < self._batch:
            parts.append(heapq.heappop(self._heap)[2])
            self._bytes -= sum(field.nbytes for field in parts[-1])
        return concat_domains(parts)
