"""Encodes scenes as feature columns in [0, 1]: one per factor, or per channel of a colour."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from falsifier.analysis.rules import CHANNELS, Condition
from falsifier.space import Choice, Circular, Colour, Factor, Integer, Real, Scenes, Space


@dataclass(frozen=True)
class ColumnCondition:
    """A condition on one column: a value in `cells`, or from `low` to `high`, wrapping around if `low > high`."""

    low: float = -math.inf
    high: float = math.inf
    cells: tuple[float, ...] | None = None

    def contains_values(self, column: np.ndarray, margin: float = 0.0) -> np.ndarray:
        if self.cells is not None:
            return np.isin(column, self.cells)
        above, below = column >= self.low - margin, column <= self.high + margin
        return above & below if self.low <= self.high else above | below

    @property
    def bound_count(self) -> int:
        """The number of finite bounds; 1 for a set of `cells`."""
        return 1 if self.cells is not None else math.isfinite(self.low) + math.isfinite(self.high)

    @property
    def width(self) -> float:
        return min(self.high, 1) - max(self.low, 0) + (self.low > self.high)


@dataclass(frozen=True)
class Feature:
    """A factor, or one channel of a colour."""

    name: str
    factor: Factor
    channel: str | None = None

    @property
    def categorical(self) -> bool:
        return isinstance(self.factor, Choice)

    @property
    def circular(self) -> bool:
        return isinstance(self.factor, Circular)

    def extract_column(self, scenes: Scenes) -> np.ndarray:
        values = scenes[self.name]
        return values @ CHANNELS[self.channel] if self.channel else self.factor.encode(values)[:, 0]

    def decode_condition(self, cut: ColumnCondition, low_slack: float, high_slack: float) -> Condition:
        """Convert `cut` to factor units. Each bound is rounded outwards by at most its slack."""
        factor = self.factor
        if cut.cells is not None:
            options = factor.to_json_values(factor.decode(np.array(cut.cells)[:, None]))
            return Condition(self.name, options=tuple(options))
        start, span = (factor.low, factor.high - factor.low) if isinstance(factor, Real) else (0.0, 1.0)

        def decode_bound(position: float, slack: float) -> float | None:
            if not math.isfinite(position):
                return None
            if isinstance(factor, Integer):
                return int(factor.decode(np.array([[position]]))[0])
            # This tolerance includes a scene that lies exactly on a round number, and avoids needless digits.
            epsilon = math.copysign(0.004 * max(cut.width, 1e-6), slack)
            ends = np.clip([position - epsilon, position + slack + epsilon], 1e-9, 1 - 1e-9)
            return find_shortest_decimal(*sorted((start + span * ends).tolist()))

        low, high = decode_bound(cut.low, -low_slack), decode_bound(cut.high, high_slack)
        return Condition(self.name, low, high, channel=self.channel, unit=factor.unit)


def build_features(space: Space) -> list[Feature]:
    """Return the features of the free factors. Custom factor types are skipped, as rules cannot express them."""
    features = []
    for name, factor in space.free.items():
        if isinstance(factor, Colour):
            features += [Feature(name, factor, channel) for channel in CHANNELS]
        elif isinstance(factor, Real | Choice):
            features.append(Feature(name, factor))
    return features


def find_shortest_decimal(low: float, high: float) -> float:
    """Return the number in [`low`, `high`] with the fewest digits; among those, the nearest to the midpoint.

    >>> find_shortest_decimal(0.683, 0.712), find_shortest_decimal(14.2, 14.9)
    (0.7, 14.6)
    """
    middle = (low + high) / 2
    first = -math.ceil(math.log10(max(abs(low), abs(high), 1e-300)))
    rounded = (round(middle, decimals) for decimals in range(first, first + 17))
    return next((value + 0.0 for value in rounded if low <= value <= high), middle)
