"""Input signals as factors: a signal is a few control points, each of them a real factor."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from falsifier.errors import InputError, make_unknown_name_error
from falsifier.space.factors import Real
from falsifier.space.space import MAX_FACTORS


@dataclass(frozen=True)
class InputSignal:
    """A time-varying input, parameterised by the factors `NAME_0`, `NAME_1` and so on.

    Args:
        name: The prefix of the factors' names.
        low: The lower bound of the signal, in `unit`.
        high: The upper bound of the signal.
        points: The number of control points, from 1 to 1,000.
        duration: The time span in seconds. Outside it the signal keeps its end values.
        interpolation: With "linear", the points are evenly spaced from 0 to `duration`. With "constant", each holds
            for an equal fraction of it.
        unit: The label of the unit.
        nominal: The default value of each control point; the midpoint if None.

    Raises:
        InputError: `points`, `duration` or `interpolation` is invalid.

    >>> from falsifier import Space
    >>> throttle = InputSignal("throttle", 0, 1, points=2, duration=10)
    >>> scenes = Space(**throttle.factors).scenes([{"throttle_0": 0, "throttle_1": 1}])
    >>> throttle.at(scenes, np.array([0, 2.5, 10])).tolist()
    [[0.0, 0.25, 1.0]]
    """

    name: str
    low: float
    high: float
    _: KW_ONLY
    points: int
    duration: float
    interpolation: Literal["linear", "constant"] = "linear"
    unit: str = ""
    nominal: float | None = None

    def __post_init__(self) -> None:
        if self.interpolation not in ("linear", "constant"):
            raise make_unknown_name_error("interpolation", self.interpolation, ("linear", "constant"))
        if not isinstance(self.points, int | np.integer) or self.points < 1 or not 0 < self.duration < np.inf:
            raise InputError(f"The signal {self.name!r} needs at least one control point and a duration above 0.")
        if self.points > MAX_FACTORS:
            raise InputError(f"Each point of {self.name!r} is a factor, and a space has at most {MAX_FACTORS:,}.")

    @property
    def factors(self) -> dict[str, Real]:
        """The control points in time order, to be spread into a space: `Space(**signal.factors)`."""
        point = Real(self.low, self.high, unit=self.unit, nominal=self.nominal)
        return {f"{self.name}_{index}": point for index in range(self.points)}

    def at(self, scenes: Mapping[str, Any], time: np.ndarray | float) -> np.ndarray:
        """Evaluate the signal in each scene.

        Args:
            scenes: A batch of B scenes, or a dictionary of one scene's values.
            time: Seconds: a scalar, or shape (T,).

        Returns:
            Shape (B, T), without the first axis for one scene and without the last for a scalar `time`.
        """
        values = np.stack([scenes[name] for name in self.factors], axis=-1)
        elapsed = np.clip(np.asarray(time, float) / self.duration, 0, 1)
        last = self.points - 1
        if self.interpolation == "constant":
            # The tolerance assigns a time that rounds to just below a switch to the next segment.
            return values[..., np.minimum((elapsed * self.points + 1e-9).astype(int), last)]
        position = elapsed * last
        before = position.astype(int)
        return values[..., before] + (position - before) * (
            values[..., np.minimum(before + 1, last)] - values[..., before]
        )
