"""Compares two runs, or a run and a modified system, on the same scenes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from falsifier.analysis.formatting import format_count
from falsifier.analysis.selection import load_or_compute_analysis, rank_near_misses
from falsifier.errors import InputError
from falsifier.regression.batching import evaluate_outcomes, iter_batch_slices, resolve_fixed_values, run_preflight
from falsifier.run_config import Setup
from falsifier.runs import UNAVOIDABLE, Episodes, Evaluator, Outcome, Result, open_run
from falsifier.runs.evaluator import make_system_error
from falsifier.runs.fingerprints import describe_changes
from falsifier.runs.gate import GateVerdict
from falsifier.runs.store import DirectoryPath
from falsifier.runs.validation import validate_integer

CHANGES = ("fixed", "still_failing", "newly_failing", "still_passing", "undecided")
_CHANGE_INDICES = {("failed", "passed"): 0, ("failed", "failed"): 1, ("passed", "failed"): 2, ("passed", "passed"): 3}
_CONTROL_COUNT = 8  # counterexamples that are replayed to check that the run's system is unchanged

_SeededScene = tuple[dict[str, Any], int]  # a scene and its seed


@dataclass(frozen=True)
class Verdict:
    outcome: str  # an outcome's name, or "unplayed" if the scene could not be played on this side
    robustness: float = math.nan


_NOT_EVALUATED = Verdict("unplayed")


@dataclass(frozen=True)
class SceneComparison:
    """One scene on both systems."""

    source: str  # "before" or "after": the run that found it
    id: int  # in that run
    mode: str | None  # the rule of its failure mode there
    scene: dict[str, Any]
    seed: int
    before: Verdict
    after: Verdict

    @property
    def change(self) -> str:
        return CHANGES[_CHANGE_INDICES.get((self.before.outcome, self.after.outcome), -1)]


@dataclass(frozen=True)
class Comparison:
    before: Result
    after: Result | None  # None where the run was compared with another rig
    scenes: tuple[SceneComparison, ...]
    notes: tuple[str, ...]  # what limits the comparison

    def having(self, change: str) -> tuple[SceneComparison, ...]:
        """The scenes that are `fixed`, `still_failing`, `newly_failing`, `still_passing` or `undecided`."""
        return tuple(scene for scene in self.scenes if scene.change == change)

    @property
    def gate(self) -> GateVerdict:
        """Passes only if there is a scene, and every scene passed on the later side."""
        return evaluate_outcomes("rejected" if s.after is _NOT_EVALUATED else s.after.outcome for s in self.scenes)

    def describe(self) -> dict[str, Any]:
        """The comparison as plain data, as `--json` prints it."""
        scenes = [vars(s) | {"before": vars(s.before), "after": vars(s.after), "change": s.change} for s in self.scenes]
        counts = {change: len(self.having(change)) for change in CHANGES}
        return counts | {"ok": self.gate.ok, "notes": self.notes, "scenes": scenes}


def compare(
    before: DirectoryPath,
    after: DirectoryPath | None = None,
    *,
    passes: int = 200,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    **rig: Any,
) -> Comparison:
    """Evaluate each run's avoidable counterexamples on the other side's system. This executes the runs' code.

    Args:
        before: The first run directory.
        after: The second run directory. If None, the second side is `before` with `settings` and `rig` applied.
        passes: If `after` is None, the number of passed scenes to evaluate too, to detect regressions. Half are the
            least robust ones, and half are sampled from the rest.
        seed: The seed of that sample.
        settings: Overrides values in every scene, by factor name and in factor units.
        **rig: Overrides fields of the `Rig`. With `after`, only `device` is allowed.

    Returns:
        The verdicts of both sides for each scene. `having("fixed")` selects the scenes with one kind of change.

    Raises:
        InputError: An argument is invalid, a factor's unit differs between the sides, no scene is valid on both,
            or a model's output fails the preflight check.
        SystemUnderTestError: A system could not start, or every episode on it ended in an error.
    """
    first, second = open_run(before), None if after is None else open_run(after)
    changes = rig.keys() - {"device"} or settings
    if (second is None) != bool(changes):
        raise InputError("Give either a second run, or a change to the first such as --detector or --set.")
    rows = _get_counterexample_rows(first, "before")
    if second is None:
        rows += _sample_passing_rows(
            first, validate_integer("passes", passes, minimum=0), validate_integer("seed", seed, minimum=0)
        )
    else:
        second.plan.space.check_units(first.plan.space.units)
        seen = set(map(_get_row_key, rows))
        rows += [row for row in _get_counterexample_rows(second, "after") if _get_row_key(row) not in seen]
    episodes, notes = [row[-2:] for row in rows], list[str]()
    if second is None:
        setup = Setup.from_result(first, **rig)
        subject = _build_evaluator(setup)
        values = resolve_fixed_values(subject.space, settings or {})
        subject.space.check_units({name: unit for name, unit in first.plan.space.units.items() if name not in values})
        old, new = (
            _collect_verdicts(first, episodes, {}, notes),
            _evaluate_episodes(setup, subject, episodes, values, notes),
        )
        if subject.rulebook.text != first.plan.spec:
            notes.append("The scenario's spec has changed since the run, and each side is judged by its own.")
    else:
        old, new = _collect_verdicts(first, episodes, rig, notes), _collect_verdicts(second, episodes, rig, notes)
        if first.plan.spec != second.plan.spec:
            notes.append("The runs have different specs, and each side is judged by its own.")
    scenes = tuple(SceneComparison(*row, a, b) for row, a, b in zip(rows, old, new, strict=True))
    if scenes and all("unplayed" in (scene.before.outcome, scene.after.outcome) for scene in scenes):
        raise InputError(" ".join(["No scene can be played on both sides.", *notes]))
    return Comparison(first, second, scenes, tuple(dict.fromkeys(notes)))


_Row = tuple[str, int, str | None, dict[str, Any], int]  # the first fields of Compared


def _get_row_key(row: _Row) -> tuple[Any, ...]:
    *_, scene, seed = row
    return seed, *(scene[name] for name in sorted(scene))


def _get_counterexample_rows(result: Result, source: str) -> list[_Row]:
    rules = load_or_compute_analysis(result).get_rules_by_member()
    return [(source, c.id, rules.get(c.id), c.scene, c.seed) for c in result.counterexamples if c.blame != UNAVOIDABLE]


def _sample_passing_rows(result: Result, count: int, seed: int) -> list[_Row]:
    history, space = result.history(), result.plan.space
    rows = rank_near_misses(history.episodes)
    near, rest = rows[: count // 2], np.random.default_rng(seed).permutation(rows[count // 2 :])
    rows = np.concatenate([near, rest])[:count]
    scenes = space.plain(space.decode(history.points[rows]))
    return [("before", int(r) + 1, None, scene, int(history.seeds[r])) for r, scene in zip(rows, scenes, strict=True)]


def _collect_verdicts(
    result: Result, episodes: Sequence[_SeededScene], rig: Mapping[str, Any], notes: list[str]
) -> list[Verdict]:
    """Return the stored verdict of each episode. Those that the run lacks are evaluated on its system."""
    history, space = result.history(), result.plan.space
    rows = np.flatnonzero(np.isin(history.seeds, [seed for _, seed in episodes]))
    matching, scenes = history.episodes.take_rows(rows), space.plain(space.decode(history.points[rows]))
    stored: dict[int, list[tuple[dict[str, Any], Verdict]]] = {}  # by seed, which few episodes share
    for seed, scene, verdict in zip(history.seeds[rows].tolist(), scenes, _to_verdicts(matching), strict=True):
        stored.setdefault(seed, []).append((scene, verdict))
    verdicts = [
        next((v for each, v in stored.get(seed, ()) if each == scene), _NOT_EVALUATED) for scene, seed in episodes
    ]
    missing = [row for row, each in enumerate(verdicts) if each is _NOT_EVALUATED]
    if missing and result.plan.setup is None:
        notes.append(f"{result.folder} was made by falsify(), so it is compared only on scenes that it holds.")
    elif missing:
        evaluated = _evaluate_on_original_system(result, [episodes[row] for row in missing], rig, notes)
        for row, verdict in zip(missing, evaluated, strict=True):
            verdicts[row] = verdict
    return verdicts


def _evaluate_on_original_system(
    result: Result, episodes: Sequence[_SeededScene], rig: Mapping[str, Any], notes: list[str]
) -> list[Verdict]:
    """Play `episodes` on the system of `result`. All are unplayed if that system has changed since the run."""
    setup = Setup.from_result(result, **rig)
    subject = _build_evaluator(setup)
    subject.space.check_units(result.plan.space.units)
    changes = describe_changes(result.plan.parts, setup.get_fingerprints()) if result.plan.parts else []
    if not changes:
        controls = [(each.scene, each.seed) for each in result.counterexamples[:_CONTROL_COUNT]]
        evaluated = _evaluate_episodes(setup, subject, [*episodes, *controls], {}, notes)
        if result.flaky or all(each.outcome == "failed" for each in evaluated[len(episodes) :]):
            return evaluated[: len(episodes)]
    cause = changes[0] if changes else "some of its counterexamples no longer fail"
    notes.append(
        f"The system of {result.folder} has changed since the run: {cause}. "
        f"That side has no verdict for {format_count(len(episodes), 'scene')} of the other run."
    )
    return [_NOT_EVALUATED] * len(episodes)


def _build_evaluator(setup: Setup) -> Evaluator:
    return replace(setup, settings={}).build()  # the other run may have searched another part of the space


def _evaluate_episodes(
    setup: Setup, subject: Evaluator, episodes: Sequence[_SeededScene], values: Mapping[str, Any], notes: list[str]
) -> list[Verdict]:
    """Check the `subject` of `setup`, and play `episodes` on it with `values` in every scene."""
    run_preflight(subject, setup.settings, values)
    valid_rows, errors = [], []
    episodes = [({**scene, **values}, seed) for scene, seed in episodes]
    for row, (scene, _) in enumerate(episodes):
        try:
            subject.space.validate_scene(scene)
            valid_rows.append(row)
        except InputError as error:
            errors.append(error)
    if errors:
        notes.append(f"{setup.scenario} cannot play {format_count(len(errors), 'scene')}. {errors[0]}")
    verdicts = {}
    if valid_rows:
        scenes = subject.space.scenes(*zip(*(episodes[row] for row in valid_rows), strict=True))
        evaluated = Episodes.from_parts(
            [subject.evaluate_scenes(scenes.take(part)) for part in iter_batch_slices(scenes.count)]
        )
        if (evaluated.outcome == Outcome.error).all():
            raise make_system_error(evaluated.error[0])
        verdicts = dict(zip(valid_rows, _to_verdicts(evaluated), strict=True))
    return [verdicts.get(row, _NOT_EVALUATED) for row in range(len(episodes))]


def _to_verdicts(evaluated: Episodes) -> list[Verdict]:
    pairs = zip(evaluated.outcome, evaluated.leading_robustness.tolist(), strict=True)
    return [Verdict(Outcome(outcome).name, robustness) for outcome, robustness in pairs]
