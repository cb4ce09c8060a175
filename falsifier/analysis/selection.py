"""Selects the analysis and the counterexamples that represent a run."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from falsifier.analysis.results import Analysis
from falsifier.errors import InputError
from falsifier.runs import Counterexample, Episodes, Result
from falsifier.runs.episodes import matches_blame


def load_or_compute_analysis(result: Result) -> Analysis:
    """Return the stored analysis, or compute one from the stored episodes. Simulates and writes nothing."""
    if result.folder and (stored := Analysis.stored(result.folder)):
        return stored
    from falsifier.analysis.modes import analyse  # deferred: it imports scikit-learn

    return analyse(replace(result, folder=None, subject=None))


def select_diverse(result: Result, analysis: Analysis | None, count: int) -> list[Counterexample]:
    """Select up to `count` counterexamples: each mode's representative, then the worst of the run.

    The rest are selected round-robin from the modes, with the unassigned counterexamples as one more group. A group
    contributes its member farthest from all selected ones. Blames other than the target blame come last.
    """
    counterexamples, space, scenes = result.counterexamples, result.plan.space, result.scenes()
    rows, modes = {each.id: row for row, each in enumerate(counterexamples)}, analysis.modes if analysis else ()
    group = np.full(len(counterexamples), len(modes))
    for index, mode in enumerate(modes):
        group[[rows[member] for member in mode.members if member in rows]] = index
    pick_counts = np.zeros(len(modes) + 2)
    group[[not matches_blame(each.blame, result.plan.blame) for each in counterexamples]], pick_counts[-1] = (
        len(modes) + 1,
        np.inf,
    )
    first = [rows[mode.representative] for mode in modes if mode.representative in rows] + [0]
    distances, remaining, selected = (
        np.full(len(counterexamples), np.inf),
        np.ones(len(counterexamples), bool),
        list[int](),
    )
    while len(selected) < min(count, len(counterexamples)):
        candidates = np.flatnonzero(remaining)
        row = next((each for each in first if remaining[each]), None)
        if row is None:
            row = int(candidates[np.lexsort((-distances[candidates], pick_counts[group[candidates]]))[0]])
        selected.append(row)
        remaining[row] = False
        pick_counts[group[row]] += 1
        distances = np.minimum(distances, space.distance(scenes, scenes.take([row]))[:, 0])
    return [counterexamples[row] for row in selected]


def rank_near_misses(episodes: Episodes) -> np.ndarray:
    """Return the row indices of the passed episodes, in ascending order of robustness."""
    rows = np.flatnonzero(episodes.passed)
    return rows[np.argsort(episodes.leading_robustness[rows], kind="stable")]


def select_by_ids(result: Result, ids: Sequence[int]) -> list[Counterexample]:
    counterexamples = {each.id: each for each in result.counterexamples}
    for each in ids:
        if each not in counterexamples:
            raise InputError(f"The run has no counterexample {each}. `falsifier show` lists them.")
    return [counterexamples[each] for each in dict.fromkeys(ids)]
