"""The default search: exploration, basin searches from outliers, recombination, and coverage sampling."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from falsifier.search.basin_search import REGION_FAILURE_QUOTA, BasinSearch, Steps
from falsifier.search.coverage_sampler import CoverageSampler
from falsifier.search.history import History
from falsifier.search.recombination import recombine_points
from falsifier.search.rounds import RoundGenerator, choose_batch_size, in_rounds
from falsifier.search.sampling import SobolSampler
from falsifier.search.strategy import Task
from falsifier.search.surrogate_model import Basin, RobustnessSurrogate
from falsifier.search.unit_cube import UnitCube

MAX_START_ROWS = 2000  # exploration episodes kept per rule as starts for basin searches
MAX_BASINS = 64  # per rule; above this count, the oldest inactive basin is evicted
WARMUP_EPISODES = 32  # episodes needed to fit the trend, before which a passing episode starts no basin search
BASIN_SEARCH_FRACTION = 0.75  # the maximum fraction of the discovery episodes that basin searches use
RESAMPLE_AFTER, RESAMPLE_FRACTION = 2000, 0.15  # the fraction of later episodes that resample all regions evenly
KNOWN_REGION_PROBABILITY = 0.3  # a failure with at least this predicted probability is in a known region
BROAD_VOLUME = 0.009  # with a failure set of this volume, at least half of a batch is coverage sampling
TARGET_HITS = 0.35  # with one known region, the expected hits on a similar one at which discovery is halved


@dataclass(eq=False)
class _Subsearch:
    search: BasinSearch
    steps: Steps[None]
    start: int  # the history row of its first episode
    points: np.ndarray  # the points of its next round


class _DefaultSearch:
    def __init__(self, task: Task) -> None:
        self.task, self.cube, self.history, self.sobol = task, UnitCube(task), History(task), SobolSampler(task)
        self.surrogates = [RobustnessSurrogate(self.cube, self.history, rule) for rule in range(task.rules)]
        self.coverage = CoverageSampler(self.cube, self.history)
        self.explored = np.empty(0, int)
        self.start_rows = [np.empty(0, int) for _ in self.surrogates]
        self.rejected_scores: list[list[float]] = [[] for _ in self.surrogates]  # residual scores of false starts
        self.subsearches: list[_Subsearch] = []
        self.region_count = 0  # basins that contain a failure
        self.pass_count, self.stall_count = 0, 0  # passing episodes: in total, and since the last new region
        self.basin_budget = 0.0  # episodes that basin searches may still use; can be negative
        self.next_rule = 0  # the rule that starts the next basin search

    def generate_rounds(self) -> RoundGenerator:
        while True:
            size = choose_batch_size(self.task, self.history.count)
            discovery, offspring = self._compute_discovery_fraction(), self._propose_offspring(size)
            increment = BASIN_SEARCH_FRACTION * discovery * (size - len(offspring))
            self.basin_budget = min(self.basin_budget + increment, max(increment, 12))
            if self.history.count >= WARMUP_EPISODES or self.task.wanted or self.history.failed.any():
                self._start_subsearches()
            # A basin search that has found a failure runs regardless of the budget.
            subsearches = [
                subsearch for subsearch in self.subsearches if self.basin_budget > 0 or subsearch.search.is_failing
            ]
            basin_count = sum(len(subsearch.points) for subsearch in subsearches)
            self.basin_budget -= sum(
                len(subsearch.points) for subsearch in subsearches if not subsearch.search.is_failing or discovery > 0.5
            )
            remaining = size - basin_count - len(offspring)
            coverage_points = self.coverage.propose_points(min(round((1 - discovery) * size), remaining))
            parts = [subsearch.points for subsearch in subsearches] + [
                offspring,
                coverage_points,
                self._sample_exploration(remaining - len(coverage_points)),
            ]
            rows = self.history.record_feedback((yield np.vstack(parts)))
            pass_count = int((~self.history.failed[rows].any(axis=1)).sum())
            self.pass_count, self.stall_count = self.pass_count + pass_count, self.stall_count + pass_count
            self._process_results(subsearches, np.split(rows, np.cumsum([len(part) for part in parts])[:-1]))
            if self.region_count or self.history.new.sum() >= 6:
                self.coverage.update_classifier(1.05 if discovery < 0.6 else 1.2)

    def _process_results(self, subsearches: list[_Subsearch], rows: list[np.ndarray]) -> None:
        self.explored = np.append(self.explored, rows[-1])
        self.coverage.record_feedback(rows[-2])
        for subsearch, subsearch_rows in zip(subsearches, rows, strict=False):
            failures = subsearch_rows[subsearch.search.surrogate.has_failed(subsearch_rows)]
            descending = subsearch.search.is_descending and not subsearch.search.is_failing
            if descending and len(failures) and self._is_in_known_region(subsearch.search.surrogate, failures).all():
                self.subsearches.remove(subsearch)
                subsearch.search.discard_basin()
                continue
            try:
                subsearch.points = subsearch.steps.send(subsearch_rows)
            except StopIteration:
                self.subsearches.remove(subsearch)
                surrogate = subsearch.search.surrogate
                if subsearch.search.is_deferred:
                    self.start_rows[surrogate.rule] = np.append(self.start_rows[surrogate.rule], subsearch.start)
                elif not len(subsearch.search.basin.columns):
                    self.rejected_scores[surrogate.rule] += surrogate.compute_residual_score(
                        np.array([subsearch.start])
                    ).tolist()
        for surrogate in self.surrogates:
            if len(surrogate.basins) > MAX_BASINS:
                surrogate.basins.remove(
                    min(surrogate.basins, key=lambda basin: (basin.is_active, bool(basin.failures)))
                )
            surrogate.update_model(self.explored)
            valid_rows = rows[-1][self.history.has_robustness(rows[-1], surrogate.rule)]
            failures = valid_rows[surrogate.has_failed(valid_rows)]
            new_rows = np.setdiff1d(valid_rows, failures[self._is_in_known_region(surrogate, failures)])
            self.start_rows[surrogate.rule] = np.append(self.start_rows[surrogate.rule], new_rows)
        regions = sum(surrogate.count_regions() for surrogate in self.surrogates)
        self.region_count, self.stall_count = regions, self.stall_count * (regions <= self.region_count)

    def _is_in_known_region(self, surrogate: RobustnessSurrogate, failures: np.ndarray) -> np.ndarray:
        """Return the mask of `failures` that the coverage classifier assigns to a known region."""
        has_region = any(basin.failures for basin in surrogate.basins) and self._compute_discovery_fraction() < 0.7
        return has_region & (self.coverage.predict_failure(self.history.unit[failures]) >= KNOWN_REGION_PROBABILITY)

    def _compute_discovery_fraction(self) -> float:
        """Return the fraction of a batch for discovering regions; the rest is coverage sampling.

        n discovery episodes hit a region of volume v about n v times. So the fraction falls quickly if known regions
        are large, and stays high if they are small or numerous, since similar ones are then probably undiscovered.
        """
        regions, volume = max(self.region_count, 1), self.coverage.volume
        hits = (self.stall_count + 0.3 * self.pass_count) * volume / regions
        min_fraction = 0.1 if self.history.failed.any(axis=0).all() else 0.5
        return max(
            min_fraction, 0.97 / (1 + (hits / (TARGET_HITS * regions**1.35)) ** 3 + (volume / BROAD_VOLUME) ** 3)
        )

    def _propose_offspring(self, size: int) -> np.ndarray:
        """Return offspring for a rule with no failure yet. Their count grows with the dimension of its basins."""
        unviolated = [surrogate for surrogate in self.surrogates if not self.history.failed[:, surrogate.rule].any()]
        if not unviolated:
            return np.empty((0, self.cube.dims))
        surrogate = unviolated[self.task.rng.integers(len(unviolated))]
        density = np.mean([len(basin.columns) / self.cube.dims for basin in surrogate.basins] or 0)
        ramp_episodes = 48 if self.task.wanted else 600
        share = (
            np.clip(density, 0.15, 0.7)
            * min(self.history.count / ramp_episodes, 1)
            * len(unviolated)
            / len(self.surrogates)
        )
        return recombine_points(surrogate, round(share * size))

    def _start_subsearches(self) -> None:
        """Start basin searches, round-robin over the rules, while the budget covers their next rounds."""
        queues = [self._generate_subsearches(surrogate) for surrogate in self.surrogates]
        idle = 0
        while (
            idle < len(queues)
            and sum(max(len(subsearch.points), 6) for subsearch in self.subsearches) + 4 <= self.basin_budget
        ):
            subsearch = next(queues[self.next_rule], None)
            self.next_rule = (self.next_rule + 1) % len(queues)
            idle = idle + 1 if subsearch is None else 0
            self.subsearches += [subsearch] if subsearch else []

    def _generate_subsearches(self, surrogate: RobustnessSurrogate) -> Iterator[_Subsearch]:
        """Yield searches from the highest residual scores, then resampling of regions, then retries of basins."""
        start_rows = self.start_rows[surrogate.rule]
        scores = surrogate.compute_residual_score(start_rows)
        order = np.lexsort((-scores, ~(surrogate.has_failed(start_rows) & (scores > 0))))[:MAX_START_ROWS]
        start_rows, scores = start_rows[order], scores[order]
        self.start_rows[surrogate.rule] = start_rows
        if len(start_rows):
            median = np.median(scores)
            scatter = 1.48 * np.median(np.abs(scores - median))
            threshold = max(
                median + 2 * scatter, 2.5 * surrogate.noise, 1e-9 * np.abs(surrogate.get_robustness(start_rows)).max()
            )
            is_violated = self.history.failed[:, surrogate.rule].any()
            is_outlier = scores > threshold
            if len(rejected := self.rejected_scores[surrogate.rule][-12:]) >= 6:
                # Within known basins, the score must exceed the model error that the false starts showed.
                on_slope = (
                    surrogate.predict_depths(self.history.unit[start_rows], 0.65).min(axis=0, initial=0) < -scores
                )
                is_outlier &= ~on_slope | (scores > np.quantile(rejected, 0.6))
            is_outlier |= surrogate.has_failed(start_rows) & (scores > 0)
            is_outlier[0] |= not is_violated and not self.subsearches and scores[0] > max(median, 0)
            yield from (
                self._create_subsearch(surrogate, row)
                for row in start_rows[is_outlier]
                if not self._is_near_active_basin(surrogate, row)
            )
        yield from self._resample_regions(surrogate)
        visits = 2 if self.region_count else 3
        unsolved = [
            basin
            for basin in surrogate.basins
            if not (basin.is_active or basin.failures) and basin.attempt_count < visits
        ]
        for basin in sorted(
            unsolved, key=lambda basin: (basin.attempt_count, float(surrogate.get_robustness(basin.best)))
        ):
            lower = [
                other
                for other in surrogate.basins
                if surrogate.get_robustness(other.best) < surrogate.get_robustness(basin.best)
            ]
            if not any(surrogate.are_related(basin, other) for other in lower):
                search = BasinSearch(surrogate, basin)
                steps = search.resume_search()
                yield _Subsearch(search, steps, basin.best, next(steps))

    def _resample_regions(self, surrogate: RobustnessSurrogate) -> Iterator[_Subsearch]:
        """Yield searches that resample all regions evenly, since coverage sampling favours well-known regions."""
        failing = [basin for basin in surrogate.basins if basin.failures and not basin.is_active]
        for basin in sorted(failing, key=lambda basin: basin.sampling_count):
            if basin.sampling_count * REGION_FAILURE_QUOTA * len(failing) * len(self.surrogates) < RESAMPLE_FRACTION * (
                self.history.count - RESAMPLE_AFTER
            ):
                search = BasinSearch(surrogate, basin)
                steps = search.sample_region()
                if (points := next(steps, None)) is not None:
                    yield _Subsearch(search, steps, basin.best, points)

    def _is_near_active_basin(self, surrogate: RobustnessSurrogate, row: int) -> bool:
        """Return whether the episode `row` is near a basin whose search is still active."""
        point = self.history.unit[[row]]
        return any(
            surrogate.compute_radii(basin, surrogate.compute_centre(basin), point)[0]
            < 0.15 * np.sqrt(len(basin.columns))
            for basin in surrogate.basins
            if basin.is_active
            and (basin.failures or surrogate.get_robustness(basin.best) <= surrogate.get_robustness(row))
        )

    def _create_subsearch(self, surrogate: RobustnessSurrogate, row: int) -> _Subsearch:
        self.start_rows[surrogate.rule] = self.start_rows[surrogate.rule][self.start_rows[surrogate.rule] != row]
        search = BasinSearch(surrogate, Basin(int(row), rows=[int(row)]))
        steps = search.start_search()
        return _Subsearch(search, steps, row, next(steps))

    def _sample_exploration(self, count: int) -> np.ndarray:
        """Return `count` Sobol points, moved out of the known basins, which would mask other basins."""
        if count < 1:
            return np.empty((0, self.cube.dims))
        points = self.cube.sample_admissible(lambda: self._sample_sobol(count), max_attempts=200)
        return self.surrogates[self.task.rng.integers(len(self.surrogates))].move_out_of_basins(points)

    def _sample_sobol(self, count: int) -> np.ndarray:
        points = self.sobol.ask(count)
        if self.task.space.constraints:  # the same row of successive batches lies in the same part of the cube
            points = self.task.rng.permutation(points)
        on_boundary = self.task.rng.random((count, 1)) < (0.6 if self.task.wanted else 0.1)
        return np.where(on_boundary, self.cube.push_to_bounds(points), self.cube.snap_points(points))


@in_rounds
def search_by_basins(task: Task) -> RoundGenerator:
    """Find each separate failure region and cover it. docs/search.md describes the method."""
    return _DefaultSearch(task).generate_rounds()
