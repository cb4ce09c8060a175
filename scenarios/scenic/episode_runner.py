"""Runs the steps of one Scenic episode in a batch, and stores its records, rejection or error."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

import numpy as np
from scenic.core.vectors import Vector

from falsifier.errors import FalsifierError
from falsifier.scenarios.scenic.compiler import format_program_error
from falsifier.scenarios.scenic.episode import ScenicEpisode
from falsifier.scenarios.scenic.internals import REJECTIONS
from falsifier.scenarios.scenic.space import Key, ScenicProgram

_RESERVED_NAMES = ("time", "length", "rejected", "exception", "diagnosis", "gap", "collision", "brake")


class EpisodeRunner:
    """Isolates an episode's exceptions from the rest of its batch. Call every method within `isolate_random_state`."""

    def __init__(self, program: ScenicProgram, key: Key, timestep: float, seed: int, *, keeps_behaviour: bool) -> None:
        self._path = program.path
        self.episode: ScenicEpisode | None = None  # None if it never began
        self.records: dict[str, float] = {}
        self.finals: dict[str, float] = {}
        self.rejected, self.ended, self._closed = False, False, False
        self.error: str | None = None
        with self._capture_errors():
            if (scene := program.build_scene(key)) is None:
                self.rejected = self.ended = True
                return
            episode = ScenicEpisode(scene, timestep, seed, keeps_behaviour=keeps_behaviour)
            with episode.activate_globals():
                episode.start_simulation()
                try:
                    self._update_records(episode)
                finally:  # a sub-scenario may fail before it has created the ego
                    self.episode = episode if episode.ego else None

    @property
    def is_invalid(self) -> bool:
        return self.rejected or self.error is not None

    def run_behaviours(self) -> None:
        if self.episode and not self.ended:
            with self._capture_errors(), self.episode.activate_globals():
                self.ended = self.episode.run_behaviours()

    def advance_step(self) -> None:
        if self.episode and not self.is_invalid:
            with self._capture_errors(), self.episode.activate_globals():
                self.episode.step()
                if not self.ended:
                    self._update_records(self.episode)

    def close_episode(self, *, judged: bool) -> None:
        if self.episode and not self._closed:
            self._closed = True
            with self._capture_errors(), self.episode.activate_globals():
                self.episode.stop_simulation(judged=judged and not self.is_invalid)
                self.finals = {} if self.is_invalid else _to_signals(self.episode.evaluate_final_records())

    def _update_records(self, episode: ScenicEpisode) -> None:
        records, self.ended = episode.evaluate_step()
        self.records |= _to_signals(records)

    @contextmanager
    def _capture_errors(self) -> Iterator[None]:
        try:
            yield
        except REJECTIONS:
            self.rejected = self.ended = True
        except FalsifierError:
            raise
        except Exception as error:
            self.error, self.ended = self.error or format_program_error(error, self._path), True


def to_signal_name(record: str) -> str:
    """Return the signal name of `record`, with a prefix if it would shadow a reserved signal."""
    return f"recorded_{record}" if record in _RESERVED_NAMES else record


def _to_signals(records: dict[str, Any]) -> dict[str, float]:
    """Numbers and Booleans as they are, and vectors by their axes. Nothing else can be a signal."""
    signals = {}
    for name, value in records.items():
        if isinstance(value, Real | np.bool_):
            signals[to_signal_name(name)] = float(value)
        elif value is None:
            signals[to_signal_name(name)] = np.nan
        elif isinstance(value, Vector | tuple | list) and len(value) <= 3 and all(isinstance(x, Real) for x in value):
            signals |= {f"{name}_{axis}": float(each) for axis, each in zip("xyz", value, strict=False)}
    return signals
