"""Minimises a counterexample: finds the failing scene that is nearest to a target scene."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from falsifier.analysis.formatting import append_unit, count_decimals, format_value
from falsifier.core.system import System
from falsifier.errors import InputError
from falsifier.runs import Counterexample, Evaluator, Outcome
from falsifier.runs.validation import validate_integer
from falsifier.space import Choice, Circular, Integer, Real, Scenes, Space

DEFAULT_BUDGET = 600
RESOLUTION = 1e-3  # of a factor's range
MIN_BATCH_SIZE = 16


@dataclass(frozen=True)
class Shrunk:
    """The nearest failing scene that was found. It has failed again on a replay."""

    scene: dict[str, Any]
    seed: int
    robustness: float
    broken: str
    blame: str | None
    changes: dict[str, tuple[Any, Any]]  # the factors that differ from the target: its value, and this scene's
    distance: float  # mu, from the target
    distance_before: float
    episodes: int
    text: str  # the changes, in words


def shrink(
    system: System,
    space: Space,
    spec: Any,
    failure: Counterexample | Mapping[str, Any],
    *,
    towards: Mapping[str, Any] | None = None,
    budget: int = DEFAULT_BUDGET,
    seed: int = 0,
) -> Shrunk:
    """Move a failing scene as close as possible to a target scene while it violates the same rule.

    The search is local, so it stays in the failure mode of `failure`. An avoidable failure keeps its blame.

    Args:
        system, space, spec: As for `falsify`.
        failure: A counterexample, a dictionary of factor values, or a batch of one scene.
        towards: The factor values of the target scene; by default the nominal ones.
        budget: The maximum number of episodes, not counting the confirming replays.
        seed: The seed of the search. The episodes keep the seed of `failure`.

    Returns:
        The nearest failing scene that was found, and its differences from the target.

    Raises:
        InputError: An argument is invalid, or `failure` does not fail reproducibly.

    >>> space = Space(fog=Real(0, 1, nominal=0), idle=Real(0, 1))
    >>> system = lambda scenes: {"time": [0], "fog": scenes["fog"][:, None]}
    >>> shrink(system, space, "fog < 0.7", {"fog": 0.93, "idle": 0.1}).scene
    {'fog': 0.7, 'idle': 0.5}
    """
    subject = Evaluator.from_spec(system, space, spec)
    if isinstance(failure, Counterexample):
        start = space.scenes([failure.scene], [failure.seed])
    else:
        start = failure.take([0]) if isinstance(failure, Scenes) else space.scenes([failure])
    target = space.scenes([{**(towards or {}), **space.fixed}], start.seeds)
    minimiser = _Minimiser(subject, start, target, validate_integer("budget", budget))
    minimiser.reset_factors()
    minimiser.bisect_factors()
    minimiser.probe_reset_factors()
    minimiser.follow_boundary(np.random.default_rng(validate_integer("seed", seed, minimum=0)))
    minimiser.reset_factors()
    minimiser.bisect_factors()
    return minimiser.confirm_result("the nominal scene" if towards is None else "the target scene")


class _Minimiser:
    """Represents a scene as its offset from the target in the unit cube; offset 0 is the target's exact value."""

    def __init__(self, subject: Evaluator, start: Scenes, target: Scenes, budget: int) -> None:
        self.subject, self.space, self.start, self.target, self.budget = subject, subject.space, start, target, budget
        first = subject.judge(start)
        if not first.failed[0]:
            raise InputError(
                f"Only a failure can be shrunk, and this scene's outcome is {Outcome(first.outcome[0]).name}."
            )
        self.rule, self.avoidable, self.episode_count = int(first.leading_rule[0]), bool(first.avoidable[0]), 1
        self.blame = first.blame[0] if self.avoidable else None
        self.robustness = first.robustness[0, self.rule]
        self.slices = self.space.coordinates
        self.circular, self.ordered = self._get_factor_mask(Circular), ~self._get_factor_mask(Choice)
        self.origin = self.space.encode(target)[0]
        offset = self.space.encode(start)[0] - self.origin
        self.start_offset = np.where(self.circular, offset - np.rint(offset), offset)
        self.path = [self.start_offset]  # failing offsets, in decreasing distance
        self.is_relevant = np.zeros(len(offset), bool)  # coordinates seen to change the robustness
        self._evaluate_offsets(np.zeros((1, len(offset))))

    @property
    def best(self) -> np.ndarray:
        return self.path[-1]

    def reset_factors(self) -> None:
        """Reset each factor to its target value, then combine the resets that preserved the failure."""
        while parts := [part for part in self.slices.values() if self.best[part].any()]:
            base, before = self.best, self.robustness
            singles = np.array([_replace_coordinates(base, part, 0) for part in parts])
            still_fails, robustness = self._evaluate_offsets(singles)
            for part, value in zip(parts, robustness, strict=True):
                self.is_relevant[part] |= not np.isclose(value, before, rtol=1e-6, atol=1e-9)
            order = np.argsort(robustness, kind="stable")
            self._combine_moves(base, singles[order[still_fails[order]]])
            if self.best is base:
                return

    def bisect_factors(self) -> None:
        """Search all coordinates in parallel for the largest step towards the target that preserves the failure."""
        max_steps = np.abs(self.best) * self.ordered  # an upper bound on the distance to the boundary
        fractions = np.array([0.75, 0.5, 0.25])
        while len(moving := np.flatnonzero(max_steps > RESOLUTION / 4)) and self.episode_count < self.budget:
            base = self.best
            steps = np.sign(base[moving, None]) * max_steps[moving, None] * fractions
            candidates = np.array(
                [
                    [_replace_coordinates(base, c, base[c] - step) for step in row]
                    for c, row in zip(moving, steps, strict=True)
                ]
            )
            still_fails = self._evaluate_offsets(candidates.reshape(-1, len(base)))[0].reshape(steps.shape)
            furthest = candidates[np.arange(len(moving)), still_fails.argmax(axis=1)]
            self._combine_moves(base, furthest[still_fails.any(axis=1)])
            # If the combined move was rejected, the distance to the boundary can only have decreased.
            max_steps = np.minimum(max_steps / 4, np.abs(self.best))

    def probe_reset_factors(self) -> None:
        """Mark reset coordinates that contribute to the failure although the robustness is flat in them.

        Each is restored to its initial value in a scene just on the passing side of the boundary.
        """
        passing = np.where(self.ordered, 0.97 * self.best, self.best)
        uncertain = np.flatnonzero(self.ordered & ~self.is_relevant & (self.best == 0) & (self.start_offset != 0))
        still_fails = self._evaluate_offsets(
            np.array(
                [passing, *(_replace_coordinates(passing, index, self.start_offset[index]) for index in uncertain)]
            )
        )[0]
        self.is_relevant[uncertain] = still_fails[1:] & ~still_fails[0]

    def follow_boundary(self, rng: np.random.Generator) -> None:
        """Follow an oblique boundary, where increasing one offset allows a larger decrease in another.

        Each batch randomly rotates and shortens the offset. A plane fitted to its robustness estimates the nearest
        boundary point (Hasofer and Lind, 1974). Where robustness is flat, this reduces to random search.
        """
        moving = np.flatnonzero(self.ordered & (self.is_relevant | (self.best != 0)))
        scale = np.sqrt([max(f.weight, 1e-6) / f.dims for f in self.space.free.values() for _ in range(f.dims)])
        scale = (scale * np.where(self.circular, 2, 1))[moving]
        angle, count = 0.3, max(MIN_BATCH_SIZE, 2 * len(moving))
        while len(moving) > 1 and angle > 0.02 and self.best[moving].any() and self.episode_count < 0.8 * self.budget:
            base = self.best
            current = base[moving] * scale
            radius = np.linalg.norm(current)
            rotated = current + rng.normal(size=(count, len(moving))) * angle * radius / np.sqrt(len(moving))
            rotated *= radius * (1 - angle**2 / 2) / np.linalg.norm(rotated, axis=1, keepdims=True)
            robustness = self._evaluate_offsets(
                np.array([_replace_coordinates(base, moving, point / scale) for point in rotated])
            )[1]
            known = np.isfinite(robustness)
            if known.sum() > len(moving) and np.ptp(robustness[known]) > 0:
                design = np.column_stack([np.ones(known.sum()), rotated[known]])
                level, *slope = np.linalg.lstsq(design, robustness[known])[0]
                nearest = -level * np.array(slope) / max(np.square(slope).sum(), 1e-300)
                candidates = [
                    (current + pull * (nearest - current)) * out for pull in (1, 0.5) for out in (1.004, 1.02, 1.06)
                ]
                self._evaluate_offsets(
                    np.array([_replace_coordinates(base, moving, point / scale) for point in candidates])
                )
            if np.linalg.norm(self.best[moving] * scale) > radius * (1 - angle**2 / 4):
                angle *= 0.6

    def confirm_result(self, target_name: str) -> Shrunk:
        """Return the nearest scene in `path` that fails again on replay."""
        for offset in reversed(self.path):
            scene = self._decode_offsets(offset[None])
            episodes = self.subject.assign_blame(scene, self.subject.replay_scenes(scene))[0]
            self.episode_count += 1
            if episodes.broken[0, self.rule]:
                break
        else:
            raise InputError("This failure is flaky: it did not fail again, so it cannot be shrunk.")
        target_values, values = self.space.plain(self.target)[0], self.space.plain(scene)[0]
        changes = {name: (target_values[name], values[name]) for name in values if values[name] != target_values[name]}
        return Shrunk(
            scene=values,
            seed=int(scene.seeds[0]),
            robustness=float(episodes.robustness[0, self.rule]),
            broken=self.subject.rulebook.names[self.rule],
            blame=episodes.blame[0],
            changes=changes,
            distance=float(self.space.distance(scene, self.target)[0, 0]),
            distance_before=float(self.space.distance(self.start, self.target)[0, 0]),
            episodes=self.episode_count,
            text=_describe_changes(self.space, changes, target_name),
        )

    def _get_factor_mask(self, kind: type) -> np.ndarray:
        return np.array([isinstance(f, kind) for f in self.space.free.values() for _ in range(f.dims)], bool)

    def _combine_moves(self, base: np.ndarray, moves: np.ndarray) -> None:
        """Evaluate the cumulative combinations of `moves`, each of which changes other coordinates of `base`."""
        if len(moves) > 1:
            together = [base]
            for move in moves:
                together.append(np.where(move != base, move, together[-1]))
            self._evaluate_offsets(np.array(together[2:]))

    def _evaluate_offsets(self, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each offset preserves the failure, and its robustness. Append an improvement to `path`."""
        offsets = np.where(self.circular, offsets, np.clip(offsets, -self.origin, 1 - self.origin))
        still_fails, robustness = np.zeros(len(offsets), bool), np.full(len(offsets), np.nan)
        count = min(len(offsets), self.budget - self.episode_count)
        if count <= 0:
            return still_fails, robustness
        scenes = self._decode_offsets(np.vstack([offsets[:count], self.best]))
        tried = scenes.take(slice(count))
        episodes = self.subject.judge(tried) if self.avoidable else self.subject.evaluate_scenes(tried)
        self.episode_count += count
        still_fails[:count] = episodes.broken[:, self.rule] & episodes.is_target(self.blame)
        robustness[:count] = episodes.robustness[:, self.rule]
        # The L1 norm of the offset breaks ties, so that factors with weight 0 are reset too.
        sizes = np.abs(np.vstack([offsets[:count], self.best])).sum(axis=1)
        distances = self.space.distance(scenes, self.target)[:, 0]
        nearest = min([count, *np.flatnonzero(still_fails)], key=lambda row: (distances[row], sizes[row]))
        if nearest < count:
            self.path.append(offsets[nearest])
            self.robustness = robustness[nearest]
        return still_fails, robustness

    def _decode_offsets(self, offsets: np.ndarray) -> Scenes:
        points = self.origin + offsets
        decoded = self.space.decode(np.where(self.circular, points % 1, points))
        columns = dict(decoded)
        for name, part in self.slices.items():
            factor, values = self.space.factors[name], decoded[name]
            if isinstance(factor, Real) and not isinstance(factor, Integer):
                values = np.clip(values.round(count_decimals(factor)), factor.low, factor.high)
            values[(offsets[:, part] == self.start_offset[part]).all(axis=1)] = self.start[name][0]
            values[~offsets[:, part].any(axis=1)] = self.target[name][0]
            columns[name] = values
        return Scenes(columns, np.repeat(self.start.seeds, len(offsets)))


def _replace_coordinates(offset: np.ndarray, index: Any, value: Any) -> np.ndarray:
    changed = offset.copy()
    changed[index] = value
    return changed


def _describe_changes(space: Space, changes: Mapping[str, tuple[Any, Any]], target_name: str) -> str:
    if not changes:
        return f"Nothing has to change: {target_name} itself fails."
    phrases = []
    for name, (old, new) in changes.items():
        factor = space.factors[name]
        ordered = isinstance(factor, Real) and not isinstance(factor, Circular)
        verb = ("rises" if new > old else "falls") if ordered else "changes"
        phrases.append(
            append_unit(f"{name} {verb} from {format_value(factor, old)} to {format_value(factor, new)}", factor.unit)
        )
    listed = " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))
    rest = " Every other factor stays as it is there." if len(changes) < len(space.free) else ""
    return f"Starting from {target_name}, it fails once {listed}.{rest}"
