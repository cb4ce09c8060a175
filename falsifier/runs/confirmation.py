"""Selects the failures that become counterexamples: those that are distinct and fail again on replay."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from falsifier.runs.duplicates import DuplicateFilter
from falsifier.runs.episodes import CONTROLLER, UNAVOIDABLE, Episodes
from falsifier.runs.evaluator import Evaluator
from falsifier.runs.result import Counterexample
from falsifier.search import Archive
from falsifier.space import Scenes

_NO_MARGIN = "The controller has no margin: it passes on exact percepts, and fails on errors that no real model avoids."


@dataclass(frozen=True, eq=False)
class Failures:
    """Failed episodes, in decreasing order of severity."""

    ids: np.ndarray
    scenes: Scenes
    episodes: Episodes


def confirm_failures(
    subject: Evaluator, archive: Archive, duplicates: DuplicateFilter, failures: Failures, limit: int | None
) -> tuple[list[Counterexample], list[int]]:
    """Replays the failures that are distinct, and adds those that break their leading rule again.

    Returns at most `limit` new counterexamples, and the ids of the flaky failures.
    """
    confirmed: list[Counterexample] = []
    flaky: list[int] = []
    pending = np.arange(len(failures.ids))
    while len(pending) and len(confirmed) != limit:
        admitted = np.asarray(archive.admits(failures.scenes.take(pending)), int)
        rows = pending[admitted[: None if limit is None else limit - len(confirmed)]]
        if not len(rows):
            break
        is_duplicate = duplicates.find_duplicates(failures.scenes.take(rows), failures.episodes.take_rows(rows))
        pending, rows = np.setdiff1d(pending, rows), rows[~is_duplicate]
        replayed = subject.replay_scenes(failures.scenes.take(rows))
        reproduced = replayed.broken[np.arange(len(rows)), failures.episodes.leading_rule[rows]]
        if reproduced.any():
            archive.add(failures.scenes.take(rows[reproduced]))
            duplicates.add_counterexamples(
                failures.scenes.take(rows[reproduced]), failures.episodes.take_rows(rows[reproduced])
            )
            confirmed += _build_counterexamples(subject, failures, rows[reproduced], replayed.diagnosis[reproduced])
        if reproduced.all() and not is_duplicate.any():
            break
        # A flaky failure or a duplicate may have blocked a distinct failure, so the loop repeats.
        flaky += failures.ids[rows[~reproduced]].tolist()
    return confirmed, flaky


def _build_counterexamples(
    subject: Evaluator, failures: Failures, rows: np.ndarray, diagnoses: np.ndarray
) -> list[Counterexample]:
    scenes, episodes, names = failures.scenes.take(rows), failures.episodes.take_rows(rows), subject.rulebook.names
    # These failures also occur with exact perception, so a perception diagnosis does not apply.
    diagnoses = np.where(np.isin(episodes.blame, [CONTROLLER, UNAVOIDABLE]), np.array(None), diagnoses)
    controller_rows = np.flatnonzero(episodes.blame == CONTROLLER)
    for row in controller_rows[subject.passes_with_exact_perception(scenes, episodes, controller_rows)]:
        diagnoses[row] = {"kind": "no_margin", "time": 0.0, "text": _NO_MARGIN}
    columns = zip(
        failures.ids[rows].tolist(),
        subject.space.plain(scenes),
        scenes.seeds.tolist(),
        episodes.leading_robustness.tolist(),
        [tuple(names[rule] for rule in np.flatnonzero(broken)) for broken in episodes.broken],
        episodes.blame,
        diagnoses,
        strict=True,
    )
    return [Counterexample(*row) for row in columns]
