"""Reports the size and the onset time of a regression model's largest error."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from falsifier.loop.protocols import Renderer, StateReader
from falsifier.world.state import WorldState


class RegressionDiagnoser:
    """Reports the start of the run of steps that holds an episode's largest error."""

    def __init__(self, truth: StateReader, names: Sequence[str], unit: str, renderer: Renderer, count: int) -> None:
        self._truth, self._names, self._unit, self._count = truth, names, unit, count
        self._errors: list[np.ndarray] = []

    def record_step(self, rows: np.ndarray, state: WorldState, percepts: Any) -> None:
        if percepts is not None:
            self._errors.append(np.zeros((self._count, len(self._names))))
            self._errors[-1][rows] = np.abs(percepts - self._truth(state))

    def build_diagnoses(self, trace: Mapping[str, Any]) -> list[dict[str, Any] | None]:
        if not self._errors:
            return [None] * self._count
        return [self._diagnose_episode(errors, trace["time"]) for errors in np.stack(self._errors, 1)]

    def _diagnose_episode(self, errors: np.ndarray, time: np.ndarray) -> dict[str, Any]:
        step, output = divmod(int(errors.argmax()), errors.shape[1])
        worst = errors[step, output]
        small = np.flatnonzero(errors[:step, output] < worst / 2)
        since = float(time[small[-1] + 1 if len(small) else 0])
        text = f"From {since:.1f} s the model misjudged {self._names[output]}, by up to {worst:.2f} {self._unit}."
        return {"kind": "misjudged", "time": since, "text": text}
