"""Finds axis-aligned boxes of the scene space with a high failure rate, by sequential covering.

The model has one failure rate inside a box and a lower one outside. The failure leaves of a random forest are the
initial boxes. Each is optimised one column at a time as a maximum-subarray problem: an episode's weight is its
log-likelihood ratio, and each bound has a fixed penalty, which excludes irrelevant factors. The likelihood is
conditional on the scenes, so it is also valid for scenes from an adaptive search.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from falsifier.analysis.features import ColumnCondition, Feature
from falsifier.analysis.rules import Rule

Box = dict[int, ColumnCondition]  # by column

BOUND_PENALTY = 5.0  # nats per bound: above the chance gain of the best of many irrelevant columns
MAX_INNER_RATE = 0.9  # with a higher rate, a few outlying passes would determine the bounds
OUTER_RATE_MARGIN = 0.05
CUBE_FACE_SLACK = 0.05
MIN_FAILURE_COUNT = 3
START_BOX_COUNT = 6
MAX_BOXES = 24


@dataclass(frozen=True, eq=False)
class LabelledSamples:
    """The feature values of episodes, each labelled as passed or failed."""

    features: Sequence[Feature]
    values: np.ndarray  # (N, features)
    failed: np.ndarray  # (N,) bool

    def select_rows(self, rows: np.ndarray) -> LabelledSamples:
        return LabelledSamples(self.features, self.values[rows], self.failed[rows])

    def append_rows(self, values: np.ndarray, failed: np.ndarray) -> LabelledSamples:
        return LabelledSamples(self.features, np.vstack([self.values, values]), np.concatenate([self.failed, failed]))


def compute_box_mask(box: Box, values: np.ndarray, *, with_margin: bool = False) -> np.ndarray:
    """Return which rows of `values` are in `box`, shape (N,). `with_margin` widens each bound by up to 0.15."""
    mask = np.ones(len(values), bool)
    for column, condition in box.items():
        mask &= condition.contains_values(values[:, column], min(condition.width / 2, 0.15) if with_margin else 0.0)
    return mask


def find_boxes(samples: LabelledSamples, seed: int) -> list[Box]:
    """Return the boxes in order of discovery. A box without bounds means that most scenes fail."""
    if samples.failed.sum() < MIN_FAILURE_COUNT:
        return []
    leaves = list(_iter_failure_leaves(samples, seed))
    covers = np.array([compute_box_mask(leaf, samples.values) for leaf in leaves], bool).reshape(
        len(leaves), len(samples.failed)
    )
    boxes: list[Box] = []
    remaining = np.ones(len(samples.failed), bool)
    for _ in range(MAX_BOXES):
        rest = samples.select_rows(remaining)
        starts = [leaves[index] for index in _select_start_leaves(covers[:, remaining] & rest.failed)]
        gain, box = max((_optimise_box(start, rest) for start in starts), key=lambda pair: pair[0], default=(0.0, {}))
        failures = rest.values[rest.failed & compute_box_mask(box, rest.values)]
        if gain <= 0 or len(failures) < MIN_FAILURE_COUNT:
            break
        if not any(_is_within_margin(box, failures, earlier) for earlier in boxes):
            boxes.append(box)
        remaining &= ~compute_box_mask(box, samples.values)
    if not boxes:
        return [{}] if samples.failed.mean() > 0.5 else []
    return boxes


def convert_box_to_rule(box: Box, samples: LabelledSamples) -> Rule:
    """Convert `box` to factor units. Rounding moves a bound outwards, at most to the nearest excluded sample."""
    conditions = []
    for column, condition in sorted(box.items()):
        others = compute_box_mask({other: bound for other, bound in box.items() if other != column}, samples.values)
        values = samples.values[others, column]
        within = condition.contains_values(values)
        # The range of n uniform points falls short of the true one by about width / n at each end.
        shortfall = 2 * condition.width / max(1, (within & samples.failed[others]).sum())
        if condition.width < 1e-3 and condition.bound_count == 1:
            shortfall = CUBE_FACE_SLACK  # failures on a face of the cube do not determine the depth of the region
        excluded = values[~within]
        slack = [
            gaps[gaps > 0].min(initial=shortfall) for gaps in (condition.low - excluded, excluded - condition.high)
        ]
        conditions.append(samples.features[column].decode_condition(condition, *slack))
    return Rule(tuple(conditions))


def _is_within_margin(box: Box, failures: np.ndarray, earlier: Box) -> bool:
    shared = len(box.keys() & earlier.keys())
    return 2 * shared >= len(earlier) and compute_box_mask(earlier, failures, with_margin=True).mean() > 0.6


def _iter_failure_leaves(samples: LabelledSamples, seed: int) -> Iterator[Box]:
    forest = RandomForestClassifier(16, max_features=0.5, min_samples_leaf=2, max_leaf_nodes=96, random_state=seed)
    for estimator in forest.fit(samples.values, samples.failed).estimators_:
        tree = estimator.tree_
        pending: list[tuple[int, Box]] = [(0, {})]
        while pending:
            node, box = pending.pop()
            column, threshold = int(tree.feature[node]), tree.threshold[node]
            if column >= 0:
                condition = box.get(column, ColumnCondition())
                pending.append((tree.children_left[node], box | {column: ColumnCondition(condition.low, threshold)}))
                pending.append((tree.children_right[node], box | {column: ColumnCondition(threshold, condition.high)}))
            elif box and tree.value[node, 0, -1] > 0.5:
                yield box


def _select_start_leaves(covered: np.ndarray) -> Iterator[int]:
    """Yield indices of leaves that cover many failures, discounting failures that are already covered."""
    weights = np.ones(covered.shape[1], np.float32)
    matrix = covered.astype(np.float32)
    for _ in range(START_BOX_COUNT if covered.any() else 0):
        best = int((matrix @ weights).argmax())
        yield best
        weights[covered[best]] *= 0.3
        matrix[best] = 0


def _optimise_box(start: Box, samples: LabelledSamples) -> tuple[float, Box]:
    """Run coordinate ascent from `start`. Return the penalised log-likelihood ratio and the final box."""
    box = dict(start)
    outside = np.zeros(samples.values.shape, bool)
    for column, condition in box.items():
        outside[:, column] = ~condition.contains_values(samples.values[:, column])
    violation_counts = outside.sum(axis=1)
    for _ in range(8):
        before, weights = dict(box), _compute_weights(samples.failed, violation_counts == 0)
        # Bounded columns are updated first, so that a correlated irrelevant column cannot replace a true bound.
        for column in dict.fromkeys([*reversed(box), *range(len(samples.features))]):
            rows = np.flatnonzero(violation_counts == outside[:, column])
            if not samples.failed[rows].any():
                return 0.0, {}
            box[column] = _find_best_condition(samples.features[column], samples.values[rows, column], weights[rows])
            is_outside = ~box[column].contains_values(samples.values[:, column])
            violation_counts += is_outside.astype(int) - outside[:, column]
            outside[:, column] = is_outside
        box = {column: condition for column, condition in box.items() if condition.bound_count}
        if box == before:
            break
    gain = _compute_weights(samples.failed, violation_counts == 0)[violation_counts == 0].sum()
    return (gain - BOUND_PENALTY * sum(condition.bound_count for condition in box.values()) if box else 0.0), box


def _compute_weights(failed: np.ndarray, within: np.ndarray) -> np.ndarray:
    """Return each episode's log-likelihood ratio of the failure rates inside and outside the mask `within`."""
    inner, outer = ((failed[rows].sum() + 0.5) / (rows.sum() + 1) for rows in (within, ~within))
    # An adaptive search oversamples failures, which inflates nearby boxes, so its failure rate bounds `outer`.
    outer = max(outer, failed.mean() - OUTER_RATE_MARGIN)
    inner = max(min(inner, max(MAX_INNER_RATE, (1 + outer) / 2)), outer)
    return np.where(failed, np.log(inner / outer), np.log((1 - inner) / (1 - outer)))


def _find_best_condition(feature: Feature, column: np.ndarray, weights: np.ndarray) -> ColumnCondition:
    """Return the condition on `column` that maximises the included weight minus the bound penalties."""
    values, cell = np.unique(column, return_inverse=True)
    sums = np.bincount(cell, weights)
    if feature.categorical:
        kept = sums >= min(0, sums.max())
        return ColumnCondition(cells=tuple(values[kept])) if -sums[~kept].sum() > BOUND_PENALTY else ColumnCondition()
    if feature.circular:
        return _find_best_arc(values, sums)
    _, first, last = _find_max_subarray(sums, BOUND_PENALTY)
    return ColumnCondition(values[first] if first else -np.inf, values[last] if last < len(values) - 1 else np.inf)


def _find_best_arc(values: np.ndarray, sums: np.ndarray) -> ColumnCondition:
    """Return the best arc of a circular factor: a contiguous range of `values`, or the complement of one."""
    kept, first, last = _find_max_subarray(sums, 0.0)
    dropped, gap_first, gap_last = _find_max_subarray(-sums, 0.0)
    if gap_first > 0 and gap_last < len(sums) - 1 and sums.sum() + dropped > kept:
        kept, first, last = sums.sum() + dropped, gap_last + 1, gap_first - 1
    return ColumnCondition(values[first], values[last]) if kept - 2 * BOUND_PENALTY > sums.sum() else ColumnCondition()


def _find_max_subarray(sums: np.ndarray, penalty: float) -> tuple[float, int, int]:
    """Return the maximum subarray sum, minus `penalty` per interior end, and its first and last index."""
    totals = np.cumsum(sums)
    opening = np.concatenate([[0.0], totals[:-1] + penalty])
    closing = np.concatenate([totals[:-1] - penalty, totals[-1:]])
    gains = closing - np.minimum.accumulate(opening)
    last = int(gains.argmax())
    return gains[last], int(opening[: last + 1].argmin()), last
