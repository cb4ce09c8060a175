"""Checks that a resumed run has the same configuration and system as the stored run."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from falsifier.errors import InputError
from falsifier.runs import strict_json
from falsifier.runs.episodes import Episodes, Outcome
from falsifier.runs.evaluator import Evaluator, make_system_error
from falsifier.runs.fingerprints import describe_changes
from falsifier.runs.result import RunMetadata
from falsifier.runs.writer import StoreJournal

CHECK_EPISODE_COUNT = 3  # counterexamples, and as many passes
TOLERANCE = 1e-3  # of robustness, absolute and relative, as in a replay


def merge_metadata(stored: RunMetadata, requested: RunMetadata, directory: Path) -> RunMetadata:
    """Return `requested`, with the stored limits if it has none. Raises InputError if other settings differ."""
    before, current = _get_settings(stored), _get_settings(requested)
    if stored.parts and requested.parts:
        before, current = before | dict(stored.parts), current | dict(requested.parts)
    changes = describe_changes(before, current)
    if not changes and list(stored.space.factors) != list(requested.space.factors):
        changes = ["the factors are in another order"]
    if changes:
        raise _make_resume_error(
            directory, "; ".join(changes[:5]) + (f"; and {len(changes) - 5} more" if changes[5:] else "")
        )
    limits = requested if any(requested.limits) else stored
    return replace(requested, budget=limits.budget, minutes=limits.minutes, stop_at=limits.stop_at)


def check_same_behaviour(subject: Evaluator, journal: StoreJournal) -> None:
    """Simulate some stored episodes again, and raise InputError if their results have changed reproducibly."""
    ids, stored = journal.read_check_episodes(CHECK_EPISODE_COUNT)
    if stored is None or journal.get_stats().flaky:
        return
    scenes = subject.space.decode(stored.points, stored.seeds)
    current = subject.evaluate_scenes(scenes)
    if (current.outcome == Outcome.error).all():
        raise make_system_error(current.error[0])
    changed = ~_compare_episodes(current, stored.episodes)
    if changed.any() and _compare_episodes(current, subject.evaluate_scenes(scenes), exactly=True).all():
        row = int(changed.argmax())
        was, became = (
            f"{Outcome(each.outcome[row]).name} with robustness {each.leading_robustness[row]:.6g}"
            for each in (stored.episodes, current)
        )
        raise _make_resume_error(
            journal.directory, f"the system has changed. Episode {ids[row]} {was}, and is now {became}"
        )


def _compare_episodes(a: Episodes, b: Episodes, *, exactly: bool = False) -> np.ndarray:
    tolerance = 0 if exactly else TOLERANCE
    near = np.isclose(a.robustness, b.robustness, tolerance, tolerance, equal_nan=True)
    return (a.outcome == b.outcome) & near.all(axis=1)


def _get_settings(plan: RunMetadata) -> dict[str, Any]:
    space = json.loads(strict_json.to_json(plan.space.describe()))
    factors = {f"the factor {name}": space["fixed"].get(name, each) for name, each in space["factors"].items()}
    settings = {"seed": plan.seed, "alpha": plan.alpha, "search": plan.search or "default"}
    return (
        settings
        | {"spec": repr(plan.spec.strip()) if plan.spec else f"Python code for {', '.join(plan.rules)}"}
        | factors
    )


def _make_resume_error(directory: Path, reason: str) -> InputError:
    return InputError(f"Cannot resume the run in {directory}: {reason}. Revert that, or use another directory.")
