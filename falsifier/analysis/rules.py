"""Rules: conjunctions of conditions on single factors, in the user's units."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from falsifier.analysis.formatting import append_unit
from falsifier.space import SEED_LIMIT, Colour, Scenes, Space

# A colour is described by these weighted sums of its channels. Brightness is the luma of ITU-R BT.601.
CHANNELS = {"brightness": (0.299, 0.587, 0.114), "red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1)}


@dataclass(frozen=True)
class Condition:
    """A factor is one of `options`, or lies from `low` to `high`, both included. None leaves that side open.

    On a circular factor, a `low` above `high` is the arc that passes through the ends of the range.
    """

    factor: str
    low: float | None = None
    high: float | None = None
    options: tuple[Any, ...] | None = None
    channel: str | None = None  # of a colour
    unit: str = ""

    def contains_values(self, values: np.ndarray) -> np.ndarray:
        """Return which of the factor's `values` satisfy the condition, shape (B,)."""
        if self.options is not None:
            options = set(self.options)
            plain = Colour().to_json_values(values) if values.ndim > 1 else values.tolist()
            return np.array([each in options for each in plain], bool)
        if self.channel:
            values = values @ CHANNELS[self.channel]
        low, high = -np.inf if self.low is None else self.low, np.inf if self.high is None else self.high
        return (values >= low) & (values <= high) if low <= high else (values >= low) | (values <= high)

    def __str__(self) -> str:
        name = f"{self.factor}.{self.channel}" if self.channel else self.factor
        if self.options is not None:
            listed = ", ".join(map(str, self.options))
            return f"{name} = {listed}" if len(self.options) == 1 else f"{name} in ({listed})"
        low, high = (None if end is None else append_unit(f"{end:.12g}", self.unit) for end in (self.low, self.high))
        # Only for whole numbers does it matter that the ends are included.
        above, below = (">=", "<=") if isinstance(self.high if self.low is None else self.low, int) else (">", "<")
        if self.low is None or self.high is None:
            return f"{name} {below} {high}" if self.low is None else f"{name} {above} {low}"
        if self.low > self.high:
            return f"({name} {above} {low} or {name} {below} {high})"
        return f"{name} = {low}" if low == high else f"{self.low:.12g} {below} {name} {below} {high}"


@dataclass(frozen=True)
class Rule:
    """The scenes that meet every condition.

    >>> str(Rule((Condition("sun_elevation", high=8.0, unit="deg"), Condition("fog", low=0.4))))
    'sun_elevation < 8 deg and fog > 0.4'
    """

    conditions: tuple[Condition, ...]

    @property
    def factors(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(condition.factor for condition in self.conditions))

    def holds(self, scenes: Scenes) -> np.ndarray:
        """Return which of the B `scenes` satisfy every condition, as bool of shape (B,)."""
        satisfied = [each.contains_values(scenes[each.factor]) for each in self.conditions]
        return np.all([np.ones(scenes.count, bool), *satisfied], axis=0)

    def sample_scenes(self, space: Space, count: int, rng: np.random.Generator) -> Scenes:
        """Sample up to `count` admissible scenes uniformly within the rule; fewer if the constraints reject most."""
        points = rng.random((count * (200 if space.constraints else 1), space.dims))
        for name in self.factors:
            allowed = self.sample_coordinates(space, name, len(points), rng)
            points = points[: len(allowed)]
            points[:, space.coordinates[name]] = allowed
        scenes = space.decode(points, rng.integers(SEED_LIMIT, size=len(points)))
        return scenes.take(np.flatnonzero(space.is_admissible(scenes))[:count])

    def sample_coordinates(
        self, space: Space, name: str, count: int, rng: np.random.Generator, *, within: bool = True
    ) -> np.ndarray:
        """Sample up to `count` unit coordinates of factor `name` inside the rule, or outside if not `within`."""
        factor, kept = space.factors[name], []
        for _ in range(200):
            drawn = rng.random((20_000, factor.dims))
            values = factor.decode(drawn)
            satisfied = np.all(
                [condition.contains_values(values) for condition in self.conditions if condition.factor == name], axis=0
            )
            kept.append(drawn[satisfied == within])
            if sum(map(len, kept)) >= count:
                break
        return np.concatenate(kept)[:count]

    def __str__(self) -> str:
        return " and ".join(map(str, self.conditions)) or "any scene"


def parse_condition(description: Mapping[str, Any]) -> Condition:
    """Build a condition from the JSON form of its fields."""
    fields = {name: description[name] for name in Condition.__dataclass_fields__}
    fields["options"] = fields["options"] and tuple(fields["options"])
    return Condition(**fields)
