"""Evaluates scenes close to a case, to detect a fix that overfits to the case."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from falsifier.analysis.episode_replay import explain_outcome
from falsifier.errors import InputError
from falsifier.regression.cases import Case
from falsifier.runs import UNAVOIDABLE, Evaluator, Outcome
from falsifier.space import SEED_LIMIT, Choice, Space

RELATIVE_RADIUS = 0.05  # of each factor's range, to either side
MAX_NEIGHBOURS = 1000  # per case
_DRAWS_PER_NEIGHBOUR = 20  # the constraints can reject most samples


@dataclass(frozen=True)
class Neighbour:
    scene: dict[str, Any]
    seed: int
    outcome: str
    robustness: float
    explanation: str


def evaluate_neighbours(
    subject: Evaluator, cases: Sequence[Case], settings: Mapping[str, Any], count: int, seed: int
) -> list[tuple[int, tuple[Neighbour, ...]]]:
    """Return, for each case, the number of counted neighbours and those that did not pass, the worst first.

    Rejected neighbours and unavoidable failures are not counted, since no fix could make them pass.
    """
    drawn = [_sample_neighbours(subject.space, case, settings, count, seed) for case in cases]
    owner = np.repeat(np.arange(len(cases)), [len(group) for group in drawn])
    if not len(owner):
        return [(0, ())] * len(cases)
    plain, seeds = zip(*(pair for group in drawn for pair in group), strict=True)
    scenes = subject.space.scenes(plain, seeds)
    episodes, traces = subject.trace_scenes(scenes)
    episodes, _ = subject.assign_blame(scenes, episodes)
    is_counted = (episodes.outcome != Outcome.rejected) & (episodes.blame != UNAVOIDABLE)
    robustness = episodes.leading_robustness.tolist()
    not_passed: list[list[Neighbour]] = [[] for _ in cases]
    for row in sorted(
        episodes.sort_by_severity(np.flatnonzero(is_counted & ~episodes.passed)), key=lambda r: not episodes.failed[r]
    ):
        reason = explain_outcome(subject, traces[row], episodes.error[row])
        not_passed[owner[row]].append(
            Neighbour(plain[row], seeds[row], Outcome(episodes.outcome[row]).name, robustness[row], reason)
        )
    return [(int(is_counted[owner == index].sum()), tuple(group)) for index, group in enumerate(not_passed)]


def _sample_neighbours(
    space: Space, case: Case, settings: Mapping[str, Any], count: int, seed: int
) -> list[tuple[dict[str, Any], int]]:
    """Sample up to `count` admissible scenes and seeds near `case`, independently of other cases. Choices are fixed."""
    fixed = space.set(**case.set).fixed
    fixed_values = {name: value for name, value in case.scene.items() if name in fixed}
    try:
        space = space.set(**{**case.set, **fixed_values, **settings})
        centre = space.encode(space.scenes([{**case.scene, **space.fixed}]))
    except InputError as error:
        raise InputError(f"The case {case.name} lies outside its own `set`. {error}") from None
    rng = np.random.default_rng([seed, case.seed])
    steps = rng.uniform(-RELATIVE_RADIUS, RELATIVE_RADIUS, (count * _DRAWS_PER_NEIGHBOUR, space.dims))
    for name, columns in space.coordinates.items():
        if isinstance(space.factors[name], Choice):
            steps[:, columns] = 0
    mirrored = 1 - np.abs(1 - np.abs(centre + steps))  # at the ends of each range
    scenes = space.decode(mirrored, rng.integers(SEED_LIMIT, size=len(steps)))
    scenes = scenes.take(np.flatnonzero(space.is_admissible(scenes))[:count])
    return list(zip(space.plain(scenes), scenes.seeds.tolist(), strict=True))
