"""Groups a run's counterexamples into failure modes, and measures the precision of each rule on new scenes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.stats import rankdata

from falsifier.analysis.boxes import Box, LabelledSamples, compute_box_mask, convert_box_to_rule, find_boxes
from falsifier.analysis.features import Feature, build_features
from falsifier.analysis.importance import compute_importance
from falsifier.analysis.pruning import prune_modes
from falsifier.analysis.results import Analysis, FailureMode
from falsifier.runs import Counterexample, Episodes, Evaluator, History, Outcome, Result
from falsifier.runs.validation import validate_integer
from falsifier.space import Scenes

DEFAULT_BUDGET_FRACTION = 0.15  # of a run's episode count: the default budget for new scenes
REFINEMENT_FRACTION = 0.4  # of the budget, to refit the rules
PRUNING_FRACTION = 0.35  # of the budget, at most, to prune factors; the remainder measures precision
MAX_SCENES_PER_MODE = 200
MAX_SAMPLES_PER_CLASS = 4000  # the classes are passes and failures
MIN_FAILURE_COUNT = 10  # with fewer failures, importance is computed on the rank of robustness


def analyse(result: Result, *, episodes: int | None = None, subject: Evaluator | None = None) -> Analysis:
    """Find the failure modes of a run and the importance of its factors. A stored run also stores the analysis.

    Args:
        result: The run to analyse.
        episodes: The maximum number of new episodes, to refine and measure the rules; by default 15% of the run's.
        subject: Evaluates the new scenes; by default that of `result`. A result from `open_run` has none, so pass
            `Setup.of(result).build()`, or precision is not measured.

    Returns:
        The failure modes, the counterexamples in no mode, and each factor's importance.

    Raises:
        InputError: `episodes` is not a non-negative integer.

    >>> from falsifier import Real, Space, falsify
    >>> space = Space(fog=Real(0, 1), idle=Real(0, 1))
    >>> result = falsify(lambda s: {"time": [0], "fog": s["fog"][:, None]}, space, "fog < 0.7", search="sobol")
    >>> [(str(mode.rule), mode.precision) for mode in analyse(result).modes]
    [('fog > 0.7', 1.0)]
    """
    budget = (
        int(DEFAULT_BUDGET_FRACTION * result.episodes)
        if episodes is None
        else validate_integer("episodes", episodes, minimum=0)
    )
    rng = np.random.default_rng([result.plan.seed, 1])
    features, history = build_features(result.plan.space), result.history()
    targets = result.target_counterexamples
    rules = [index for index, name in enumerate(result.plan.rules) if any(c.broken[0] == name for c in targets)]
    tables = {
        index: _build_samples(result, features, history, history.episodes.leading_rule == index, rng)[0]
        for index in (rules if features else ())
    }
    modes, episode_count = _fit_all_modes(result, tables, rng), 0
    if (subject := subject or result.subject) and modes:
        # An adaptive search oversamples failures, and can miss the passing parts of a rule. So the rules are
        # refitted on a uniform sample from each, and then measured on a second, independent sample.
        for mode in modes:
            scenes, evaluated = _evaluate_mode_samples(
                mode, subject, int(REFINEMENT_FRACTION * budget) // len(modes), rng
            )
            episode_count += scenes.count
            for index, table in tables.items():
                failed = evaluated.is_target(result.plan.blame) & (evaluated.leading_rule == index)
                known = failed | evaluated.passed
                tables[index] = table.append_rows(_build_feature_matrix(features, scenes)[known], failed[known])
        modes, trials = prune_modes(
            _fit_all_modes(result, tables, rng), result, subject, int(PRUNING_FRACTION * budget), rng
        )
        episode_count += trials
        draws = [_evaluate_mode_samples(mode, subject, (budget - episode_count) // len(modes), rng) for mode in modes]
        modes = [_attach_precision(mode, evaluated, result) for mode, (_, evaluated) in zip(modes, draws, strict=True)]
        episode_count += sum(scenes.count for scenes, _ in draws)
    explained = {member for mode in modes for member in mode.members}
    analysis = Analysis(
        modes=tuple(modes),
        unexplained=tuple(failure.id for failure in targets if failure.id not in explained),
        importance=_compute_run_importance(result, features, history, rng) if features else {},
        episodes=episode_count,
    )
    if result.folder:
        analysis.save_to_run(result.folder)
    return analysis


def _build_feature_matrix(features: Sequence[Feature], scenes: Scenes) -> np.ndarray:
    return np.column_stack([feature.extract_column(scenes) for feature in features])


def _build_samples(
    result: Result, features: Sequence[Feature], history: History, mask: np.ndarray | bool, rng: np.random.Generator
) -> tuple[LabelledSamples, np.ndarray]:
    """Subsample the passes and the target-blame failures in the mask `mask`. Also return their row indices."""
    failed = history.episodes.is_target(result.plan.blame) & mask
    classes = (failed, history.episodes.passed)
    rows = np.concatenate(
        [rng.permutation(np.flatnonzero(class_mask))[:MAX_SAMPLES_PER_CLASS] for class_mask in classes]
    )
    return LabelledSamples(
        features, _build_feature_matrix(features, result.plan.space.decode(history.points[rows])), failed[rows]
    ), rows


def _compute_run_importance(
    result: Result, features: Sequence[Feature], history: History, rng: np.random.Generator
) -> dict[str, float]:
    table, rows = _build_samples(result, features, history, True, rng)
    enough = table.failed.sum() >= MIN_FAILURE_COUNT
    target = table.failed.astype(float) if enough else rankdata(history.episodes.leading_robustness[rows])
    return compute_importance(features, table.values, target, rng)


def _fit_all_modes(
    result: Result, tables: Mapping[int, LabelledSamples], rng: np.random.Generator
) -> list[FailureMode]:
    """Fit the modes of every spec rule. `tables` maps a rule's index to its samples."""
    modes: list[FailureMode] = []
    for index, table in tables.items():
        name = result.plan.rules[index]
        counterexamples = [failure for failure in result.target_counterexamples if failure.broken[0] == name]
        modes += _fit_modes(
            table, counterexamples, _build_feature_matrix(table.features, result.scenes(counterexamples)), rng
        )
    return modes


def _fit_modes(
    table: LabelledSamples, counterexamples: Sequence[Counterexample], values: np.ndarray, rng: np.random.Generator
) -> Iterator[FailureMode]:
    """Assign each counterexample to the first box that contains it, or else that contains it with a margin."""
    boxes = find_boxes(table, int(rng.integers(2**31)))
    owner = np.full(len(counterexamples), -1)
    for with_margin in (False, True):
        for index, box in enumerate(boxes):
            owner[(owner < 0) & compute_box_mask(box, values, with_margin=with_margin)] = index
    for index, _ in Counter(owner[owner >= 0].tolist()).most_common():
        rows = np.flatnonzero(owner == index)
        members = [counterexamples[row] for row in rows.tolist()]
        typical = [members[row] for row in _sort_by_centrality(boxes[index], values[rows])]
        kinds = Counter(member.diagnosis["kind"] for member in members if member.diagnosis).most_common(1)
        diagnosed = [member for member in typical if member.diagnosis and member.diagnosis["kind"] == kinds[0][0]]
        yield FailureMode(
            rule=convert_box_to_rule(boxes[index], table),
            broken=members[0].broken[0],
            members=tuple(member.id for member in members),
            representative=typical[0].id,
            blame=Counter(member.blame for member in members).most_common(1)[0][0],
            diagnosis=diagnosed[0].diagnosis if diagnosed else None,
            tried=0,
            failed=0,
        )


def _sort_by_centrality(box: Box, values: np.ndarray) -> np.ndarray:
    bounded = values[:, list(box)]
    return np.lexsort((np.square(bounded - np.median(bounded, axis=0)).sum(axis=1), ~compute_box_mask(box, values)))


def _evaluate_mode_samples(
    mode: FailureMode, subject: Evaluator, count: int, rng: np.random.Generator
) -> tuple[Scenes, Episodes]:
    scenes = mode.rule.sample_scenes(subject.space, min(count, MAX_SCENES_PER_MODE), rng)
    return scenes, subject.judge(scenes)


def _attach_precision(mode: FailureMode, episodes: Episodes, result: Result) -> FailureMode:
    counted = episodes.passed | episodes.is_target(result.plan.blame)
    undecided = np.isin(episodes.outcome, [Outcome.inconclusive, Outcome.error])
    broken = episodes.broken[:, result.plan.rules.index(mode.broken)]
    return replace(mode, tried=int(counted.sum()), failed=int((counted & broken).sum()), undecided=int(undecided.sum()))
