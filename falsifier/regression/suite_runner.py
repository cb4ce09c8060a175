"""Evaluates the cases of a suite, batched by system."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from falsifier.analysis.episode_replay import explain_outcome
from falsifier.errors import InputError
from falsifier.regression.batching import (
    BATCH_SIZE,
    evaluate_outcomes,
    iter_batch_slices,
    resolve_fixed_values,
    run_preflight,
)
from falsifier.regression.cases import Case, read_suite
from falsifier.regression.neighbours import MAX_NEIGHBOURS, Neighbour, evaluate_neighbours
from falsifier.run_config import Setup
from falsifier.runs import Evaluator, Outcome
from falsifier.runs.gate import GateVerdict
from falsifier.runs.store import DirectoryPath
from falsifier.runs.validation import validate_integer
from falsifier.space import Space


@dataclass(frozen=True)
class CaseResult:
    """The result of one case. If the case passes and a neighbour does not, `outcome` is the worst neighbour's."""

    case: Case
    outcome: str
    robustness: float  # of the case's own scene
    explanation: str
    stale: bool = False  # the scenario no longer has one of its factors, values or units, so it was not played
    tried: int = 0  # neighbours
    neighbours: tuple[Neighbour, ...] = ()  # those that did not pass, the worst first

    @property
    def is_expected_failure(self) -> bool:
        """A known failure that still fails. An episode with no verdict is never excused."""
        return bool(self.case.known_failure) and self.outcome == "failed"

    @property
    def gate_outcome(self) -> str:
        """The outcome that the gate counts."""
        return "passed" if self.is_expected_failure else self.outcome

    @property
    def now_passes(self) -> bool:
        return bool(self.case.known_failure) and self.outcome == "passed"

    @property
    def ok(self) -> bool:
        return evaluate_outcomes([self.gate_outcome]).ok

    @property
    def known_failure_message(self) -> str:
        reason = self.case.known_failure
        return f"Known failure: {reason}" if isinstance(reason, str) else "Known failure"

    def to_dict(self) -> dict[str, Any]:
        case_fields = {
            name: getattr(self.case, name) for name in ("name", "scenario", "scene", "seed", "known_failure")
        }
        result_fields = {name: value for name, value in vars(self).items() if name != "case"}
        return case_fields | result_fields | {"neighbours": list(map(vars, self.neighbours)), "ok": self.ok}


@dataclass(frozen=True)
class SuiteResult:
    suite: Path
    cases: tuple[CaseResult, ...]
    seconds: float = field(compare=False)

    @property
    def gate(self) -> GateVerdict:
        return evaluate_outcomes(result.gate_outcome for result in self.cases)

    @property
    def ok(self) -> bool:
        """Whether there is a case, and every case passed or is a known failure that failed."""
        return self.gate.ok

    def describe(self) -> dict[str, Any]:
        """The result as plain data, as `--json` prints it."""
        counts = {each.name: sum(case.outcome == each.name for case in self.cases) for each in Outcome}
        counts["errors"] = counts.pop("error")
        return counts | {
            "suite": str(self.suite),
            "ok": self.ok,
            "known_failures": [each.case.name for each in self.cases if each.is_expected_failure],
            "now_passing": [each.case.name for each in self.cases if each.now_passes],
            "seconds": self.seconds,
            "cases": [each.to_dict() for each in self.cases],
        }


def check_suite(
    suite: DirectoryPath,
    *,
    cases: Sequence[Case] | None = None,
    neighbours: int = 0,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    **rig: Any,
) -> SuiteResult:
    """Evaluate the cases of a suite. This executes the scenario and model files that it names.

    Args:
        suite: The suite file.
        cases: The cases to evaluate; by default all in the file.
        neighbours: The number of nearby scenes to evaluate for each case that passes, at most 1,000.
        seed: The seed of the neighbours.
        settings: Overrides values in every scene, by factor name and in factor units.
        **rig: Overrides fields of each case's `Rig`.

    Returns:
        One result per case. `ok` tells whether the suite passed.

    Raises:
        InputError: The suite or an argument is invalid, or a model's output fails the preflight check.
        SystemUnderTestError: A system could not start.
    """
    path, started, settings = Path(suite).expanduser(), time.monotonic(), settings or {}
    neighbours, seed = validate_integer("neighbours", neighbours, minimum=0), validate_integer("seed", seed, minimum=0)
    if neighbours > MAX_NEIGHBOURS:
        raise InputError(f"neighbours must be at most {MAX_NEIGHBOURS:,}, not {neighbours:,}.")
    cases = read_cases(path) if cases is None else cases
    groups: dict[tuple[str, str | None], list[Case]] = {}
    for case in cases:
        groups.setdefault((_identify_system(case, rig), case.spec), []).append(case)
    results: dict[str, CaseResult] = {}
    checked_systems: set[str] = set()
    for (system, _), group in groups.items():
        stored = vars(group[0]) | {"folder": path.resolve().parent, "settings": {}}
        with _prefix_errors(path, group[0]):
            # The scenario's present spec is validated as `run` validates it.
            subject = replace(Setup.from_description(stored, **rig), is_stored=group[0].spec is not None).build()
        values = resolve_fixed_values(subject.space, settings)
        results |= _find_stale_cases(subject.space, group, values)
        valid_cases = [case for case in group if case.name not in results]
        if valid_cases and system not in checked_systems:
            with _prefix_errors(path, valid_cases[0]):
                run_preflight(subject, valid_cases[0].set, values)
            checked_systems.add(system)
        for part in iter_batch_slices(len(valid_cases), BATCH_SIZE // max(neighbours, 1)):
            batch_results = _evaluate_cases(subject, valid_cases[part], values)
            if neighbours:
                batch_results = _add_neighbour_results(subject, batch_results, values, neighbours, seed)
            results |= {result.case.name: result for result in batch_results}
    return SuiteResult(path, tuple(results[case.name] for case in cases), time.monotonic() - started)


def read_cases(path: Path) -> tuple[Case, ...]:
    if not (cases := read_suite(path)):
        raise InputError(f"{path} has no cases, so there is nothing to check. `falsifier suite add` adds some.")
    return cases


def _identify_system(case: Case, rig: Mapping[str, Any]) -> str:
    """Return a key that is equal for the cases that have the same system once `rig` is applied."""
    replaced = rig.keys() - {"camera", "detector_options"}  # these two are merged with the case's own
    if "detector" in rig:
        replaced.add("detector_options")
    kept = {part: value for part, value in case.rig.items() if part not in replaced}
    return json.dumps([case.scenario, kept], sort_keys=True)


@contextmanager
def _prefix_errors(path: Path, case: Case) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}, case {case.name}: {error}") from None


def _find_stale_cases(space: Space, cases: Sequence[Case], values: Mapping[str, Any]) -> dict[str, CaseResult]:
    """Return an error result, by name, for each case whose scene `space` no longer accepts."""
    results = {}
    for case in cases:
        try:
            space.check_units({name: unit for name, unit in case.units.items() if name not in values})
            space.validate_scene({**case.scene, **values})
            space.set(**case.set)
        except InputError as error:
            reason = f"It no longer fits the scenario {case.scenario}. {error} Edit the case, or remove it."
            results[case.name] = CaseResult(case, "error", math.nan, reason, stale=True)
    return results


def _evaluate_cases(subject: Evaluator, cases: Sequence[Case], values: Mapping[str, Any]) -> list[CaseResult]:
    scenes = subject.space.scenes([{**case.scene, **values} for case in cases], [case.seed for case in cases])
    episodes, traces = subject.trace_scenes(scenes)
    results = []
    for row, (case, robustness) in enumerate(zip(cases, episodes.leading_robustness.tolist(), strict=True)):
        reason = explain_outcome(subject, traces[row], episodes.error[row])
        if episodes.failed[row] and episodes.diagnosis[row]:
            reason += f"\n{episodes.diagnosis[row]['text']}"
        results.append(CaseResult(case, Outcome(episodes.outcome[row]).name, robustness, reason))
    return results


def _add_neighbour_results(
    subject: Evaluator, results: Sequence[CaseResult], settings: Mapping[str, Any], count: int, seed: int
) -> list[CaseResult]:
    passed = [each for each in results if each.outcome == "passed"]
    trials = evaluate_neighbours(subject, [each.case for each in passed], settings, count, seed)
    checked = [each for each in results if each.outcome != "passed"]
    for result, (tried, not_passed) in zip(passed, trials, strict=True):
        if not_passed:
            # `known_failure` excuses the neighbours that fail, and must not hide one that has no verdict.
            worst = next(
                (each for each in not_passed if result.case.known_failure and each.outcome != "failed"), not_passed[0]
            )
            scene = ", ".join(f"{name} = {value!r}" for name, value in worst.scene.items())
            reason = (
                f"The case itself passes, but {len(not_passed)} of its {tried} neighbours did not. The worst: "
                f"{worst.explanation}\nIts scene: {scene}. Its seed: {worst.seed}."
            )
            result = replace(result, outcome=worst.outcome, explanation=reason)
        checked.append(replace(result, tried=tried, neighbours=not_passed))
    return checked
