"""Removes irrelevant factors from a failure mode's rule, by intervention.

An adaptive search derives new scenes from failures, so failures can share the value of a factor that has no effect.
A fit to the run's episodes cannot detect this. Changing only that factor does.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from falsifier.analysis.results import FailureMode
from falsifier.analysis.rules import Rule
from falsifier.runs import Evaluator, Result

TRIAL_COUNTS = (1, 2, 3)  # trials per factor in each round; the first usually identifies a relevant factor


def prune_modes(
    modes: Sequence[FailureMode], result: Result, subject: Evaluator, budget: int, rng: np.random.Generator
) -> tuple[list[FailureMode], int]:
    """Return `modes` without irrelevant factors, and the episode count. A mode with no relevant factor is omitted.

    A factor is irrelevant if, in every trial, a member of the mode still fails with that factor outside the rule.
    """
    space, failures_by_id = subject.space, {each.id: each for each in result.counterexamples}
    candidates, episode_count = [(index, name) for index, mode in enumerate(modes) for name in mode.rule.factors], 0
    for count in TRIAL_COUNTS:
        scenes, seeds, tried = [], [], []
        for index, name in candidates[: (budget - episode_count) // count]:
            factor, mode = space.factors[name], modes[index]
            values = factor.to_json_values(
                factor.decode(mode.rule.sample_coordinates(space, name, count, rng, within=False))
            )
            if len(values) == count:
                members = [failures_by_id[each] for each in np.resize(rng.permutation(mode.members), count)]
                scenes += [each.scene | {name: value} for each, value in zip(members, values, strict=True)]
                seeds += [each.seed for each in members]
                tried.append((index, name))
        if not tried:
            return list(modes), episode_count
        episodes, episode_count = subject.judge(space.scenes(scenes, seeds)), episode_count + len(scenes)
        broken = np.repeat([result.plan.rules.index(modes[index].broken) for index, _ in tried], count)
        fails = episodes.is_target(result.plan.blame) & episodes.broken[np.arange(len(scenes)), broken]
        candidates = [each for each, trials in zip(tried, fails.reshape(-1, count), strict=True) if trials.all()]
    kept = []
    for index, mode in enumerate(modes):
        conditions = tuple(each for each in mode.rule.conditions if (index, each.factor) not in candidates)
        if conditions or not mode.rule.conditions:
            kept.append(replace(mode, rule=Rule(conditions)))
    return kept, episode_count
