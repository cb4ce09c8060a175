"""Evaluates scenes: simulates them on a system, and checks the traces against a spec."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from falsifier.core.system import (
    SupportsDiagnosis,
    SupportsEarlyTermination,
    SupportsFaultAttribution,
    SupportsPerceptionLimits,
    SupportsPreflight,
    System,
    Trace,
)
from falsifier.errors import FalsifierError, InputError, SystemUnderTestError
from falsifier.monitors import Rulebook, as_rulebook
from falsifier.runs import traces
from falsifier.runs.episodes import PERCEPTION, UNAVOIDABLE, Episodes, Outcome
from falsifier.space import Scenes, Space

MAX_INITIAL_ERRORS = 64  # a run aborts after this many errors before the first usable trace

# The variant of the system to simulate: SEARCH, REPLAY, ("reference", its blame) or ("limit", its index).
Role = tuple[str, ...]
SEARCH, REPLAY = ("search",), ("replay",)
SimulationResult = tuple[Episodes, list[tuple[np.ndarray, Trace]]]  # outcomes, and optionally (rows, trace) pairs


@dataclass(frozen=True, eq=False)
class Evaluator:
    """A system under test, with its scene space and its spec.

    >>> from falsifier import Real
    >>> space = Space(x=Real(0, 1))
    >>> system = lambda scenes: {"time": [0], "y": scenes["x"][:, None]}
    >>> subject = Evaluator.from_spec(system, space, "always (y < 0.8)")
    >>> subject.evaluate_scenes(space.scenes([{"x": 0.5}, {"x": 0.9}])).failed.tolist()
    [False, True]
    """

    system: System
    space: Space
    rulebook: Rulebook

    @staticmethod
    def from_spec(system: System, space: Space, spec: Any) -> Evaluator:
        """Validate the arguments, which are those of `falsify`, and build an evaluator.

        Raises:
            InputError: `system` is not callable, `space` is not a Space, or `spec` is invalid or has the wrong units.
        """
        if not callable(system):
            raise InputError(f"A system is a function from scenes to traces, not {type(system).__name__}.")
        if not isinstance(space, Space):
            raise InputError(f"Expected a Space, such as Space(speed=Real(8, 20)), not {type(space).__name__}.")
        rulebook = as_rulebook(spec)
        rulebook.check_units(getattr(system, "signal_units", {}), space.units)
        return Evaluator(system, space, rulebook)

    def preflight(self) -> None:
        """Run the system's self-check, if it has one. An unexpected exception becomes a SystemUnderTestError."""
        if isinstance(self.system, SupportsPreflight):
            with wrap_startup_errors():
                self.system.preflight(self.space)

    def evaluate_scenes(self, scenes: Scenes, *, has_trace: bool = True) -> Episodes:
        """Simulate the admissible scenes, and check them against the spec.

        Args:
            scenes: A batch of B scenes.
            has_trace: Whether the system has already returned a usable trace in this run.

        Returns:
            B rows. Inadmissible scenes are `rejected`, and an exception marks its episode as an `error`.

        Raises:
            InputError: The system returned a malformed trace.
            SystemUnderTestError: `has_trace` is False, and `MAX_INITIAL_ERRORS` errors occurred before any usable
                trace.
        """
        return self._evaluate_role(SEARCH, scenes, has_trace=has_trace)[0]

    def replay_scenes(self, scenes: Scenes) -> Episodes:
        """As `evaluate_scenes`, with a diagnosis where the system offers one."""
        return self._evaluate_role(REPLAY, scenes)[0]

    def trace_scene(self, scene: Scenes) -> tuple[Episodes, Trace | None]:
        """Replay one scene. Also return its signals, each of shape (T,), or None if it has no usable trace."""
        episodes, signals = self.trace_scenes(scene)
        return episodes, signals[0]

    def trace_scenes(self, scenes: Scenes) -> tuple[Episodes, list[Trace | None]]:
        """As `replay_scenes`, and each episode's signals, of shape (T,); None where it was rejected or in error."""
        return self._collect_traces(REPLAY, scenes)

    def compute_traces(self, scenes: Scenes) -> list[Trace | None]:
        """The signals that `traced` gives, without the cost of a diagnosis."""
        return self._collect_traces(SEARCH, scenes)[1]

    def _collect_traces(self, role: Role, scenes: Scenes) -> tuple[Episodes, list[Trace | None]]:
        episodes, parts = self._evaluate_role(role, scenes, keep_traces=True)
        signals: list[Trace | None] = [None] * scenes.count
        for rows, trace in parts:
            for index, row in enumerate(rows):
                if episodes.outcome[row] not in (Outcome.rejected, Outcome.error):
                    signals[row] = traces.extract_episode(trace, index)
        return episodes, signals

    def assign_blame(self, scenes: Scenes, episodes: Episodes) -> tuple[Episodes, int]:
        """Return `episodes` with a blame for each failure, and the number of reference episodes simulated.

        A failure is unavoidable only if every reference fails too. If a reference gives no verdict, it has no blame.
        A failure is blamed on perception only if the scene also passes at each of the system's perception limits.
        """
        blame, episode_count = episodes.blame.copy(), 0
        rows = np.flatnonzero(episodes.failed)
        always_failed = np.full(len(rows), bool(self._references))
        for name in self._references:
            passed, failed = self._compare_with_reference(("reference", name), scenes, episodes, rows)
            episode_count += len(rows)
            blame[rows[passed]] = name
            rows, always_failed = rows[~passed], (always_failed & failed)[~passed]
        blame[rows[always_failed]] = UNAVOIDABLE
        rows = np.flatnonzero(episodes.failed & (blame == PERCEPTION))
        for index, (name, _) in enumerate(self._limits):
            passed, failed = self._compare_with_reference(("limit", str(index)), scenes, episodes, rows)
            episode_count += len(rows)
            blame[rows[~passed]] = np.where(failed[~passed], np.array(name, object), np.array(None))
            rows = rows[passed]
        return replace(episodes, blame=blame), episode_count

    def _compare_with_reference(
        self, role: Role, scenes: Scenes, episodes: Episodes, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return two masks over `rows`: the reference avoids the failure, and it fails too. No verdict sets neither.

        A reference fails too only if it violates the same rule or one of higher priority.
        """
        reference = self._evaluate_role(role, scenes.take(rows))[0]
        failed = reference.failed & (reference.leading_rule <= episodes.leading_rule[rows])
        return (reference.passed | reference.failed) & ~failed, failed

    def passes_with_exact_perception(self, scenes: Scenes, episodes: Episodes, rows: np.ndarray) -> np.ndarray:
        """For each failure in `rows`, whether the `perception` reference avoids it; False if there is none."""
        if PERCEPTION not in self._references:
            return np.zeros(len(rows), bool)
        return self._compare_with_reference(("reference", PERCEPTION), scenes, episodes, rows)[0]

    def judge(self, scenes: Scenes) -> Episodes:
        """Simulate scenes, and assign a blame to each failure.

        Args:
            scenes: A batch of B scenes.

        Returns:
            B rows, with `outcome` and `blame` of shape (B,), and `robustness` and `broken` of shape (B, R) for R rules.

        Raises:
            InputError: The system returned a malformed trace.
        """
        return self.assign_blame(scenes, self.evaluate_scenes(scenes))[0]

    @cached_property
    def _system(self) -> System:
        return self._attach_monitor(self.system)

    @cached_property
    def _diagnostic_system(self) -> System:
        """The system with diagnosis enabled. It has the online monitor, so a replay stops at the same step."""
        system = self._system if isinstance(self._system, SupportsDiagnosis) else self.system
        return self._attach_monitor(system.diagnosing()) if isinstance(system, SupportsDiagnosis) else self._system

    @cached_property
    def _references(self) -> dict[str, System]:
        references: Mapping[str, System] = (
            self.system.references() if isinstance(self.system, SupportsFaultAttribution) else {}
        )
        return {name: self._attach_monitor(system) for name, system in references.items()}

    @cached_property
    def _limits(self) -> list[tuple[str, System]]:
        if not isinstance(self.system, SupportsPerceptionLimits):
            return []
        return [(blame, self._attach_monitor(system)) for blame, system in self.system.get_perception_limits()]

    def _get_system(self, role: Role) -> System:
        match role:
            case ("reference", blame):
                return self._references[blame]
            case ("limit", index):
                return self._limits[int(index)][1]
        return self._system if role == SEARCH else self._diagnostic_system

    def _attach_monitor(self, system: System) -> System:
        return system.watching(self.rulebook) if isinstance(system, SupportsEarlyTermination) else system

    def _evaluate_role(
        self, role: Role, scenes: Scenes, *, has_trace: bool = True, keep_traces: bool = False
    ) -> SimulationResult:
        episodes = Episodes.allocate_rows(scenes.count, len(self.rulebook.names))
        admissible = np.flatnonzero(self.space.is_admissible(scenes))
        if not len(admissible):
            return episodes, []
        simulated, parts = self.simulate_batch(role, scenes.take(admissible), has_trace, keep_traces)
        episodes.put_rows(admissible, simulated)
        return episodes, [(admissible[rows], trace) for rows, trace in parts]

    def simulate_batch(self, role: Role, scenes: Scenes, has_trace: bool, keep_traces: bool) -> SimulationResult:
        """Simulate admissible scenes; workers call this. A batch that raises is bisected to isolate the scenes."""
        system = self._get_system(role)
        episodes, pending = Episodes.allocate_rows(scenes.count, len(self.rulebook.names)), [np.arange(scenes.count)]
        parts: list[tuple[np.ndarray, Trace]] = []
        while pending:
            rows = pending.pop()
            try:
                # `take` copies, so the system may modify its input.
                trace = traces.validate_trace(system(scenes.take(rows)), len(rows), self.rulebook.signals)
                self._record_verdicts(trace, rows, episodes)
                parts += [(rows, trace)] if keep_traces else []
            except InputError:
                raise
            except (Exception, SystemExit) as error:
                if len(rows) > 1:
                    pending += np.array_split(rows, 2)[::-1]
                    continue
                episodes.outcome[rows], episodes.error[rows] = Outcome.error, format_traceback(error)
            if not has_trace and (episodes.outcome == Outcome.error).sum() >= MAX_INITIAL_ERRORS:
                if not episodes.judged.any():
                    raise make_system_error(next(filter(None, episodes.error)))
                has_trace = True
        return episodes, parts

    def _record_verdicts(self, trace: Trace, rows: np.ndarray, episodes: Episodes) -> None:
        """Checks a trace against the rules, and fills in its `rows`."""
        episodes.steps[rows] = trace.get("length", trace["time"].shape[-1])
        usable = ~trace["rejected"].astype(bool) if "rejected" in trace else np.ones(len(rows), bool)
        if (errors := trace.get("exception")) is not None:
            raised = errors.astype(bool)
            episodes.outcome[rows[raised]], episodes.error[rows[raised]] = Outcome.error, errors[raised]
            usable &= ~raised
        episodes.diagnosis[rows] = trace.get("diagnosis")
        if not usable.any():
            return
        verdicts = self.rulebook.check(traces.select_signals(trace, slice(None) if usable.all() else usable))
        rows = rows[usable]
        episodes.robustness[rows], episodes.broken[rows] = verdicts.robustness, verdicts.failed
        undecided = np.where(verdicts.inconclusive.any(axis=1), Outcome.inconclusive, Outcome.passed)
        episodes.outcome[rows] = np.where(verdicts.failed.any(axis=1), Outcome.failed, undecided)
        faulty = rows[list(verdicts.errors)]
        episodes.outcome[faulty], episodes.error[faulty] = Outcome.error, list(verdicts.errors.values())
        episodes.robustness[faulty], episodes.broken[faulty] = np.nan, False


def format_traceback(error: BaseException) -> str:
    """The traceback of an exception, from the frame below the one that caught it."""
    next_frame = error.__traceback__ and error.__traceback__.tb_next
    return "".join(traceback.format_exception(type(error), error, next_frame)).rstrip()


@contextmanager
def wrap_startup_errors() -> Iterator[None]:
    """Convert an exception from building or checking a system into a SystemUnderTestError."""
    try:
        yield
    except FalsifierError:
        raise
    except Exception as error:
        raise SystemUnderTestError(f"The system could not start:\n{format_traceback(error)}") from error


def make_system_error(first_error: str | None) -> SystemUnderTestError:
    return SystemUnderTestError(f"Every episode ended in an error. The first:\n{first_error}")
