"""Local search from one outlier episode: identify its basin, minimise robustness, and sample the failure region."""

from collections.abc import Generator
from typing import TypeVar

import numpy as np

from falsifier.search.descent import LocalModel
from falsifier.search.surrogate_model import Basin, RobustnessSurrogate

Outcome = TypeVar("Outcome")
Steps = Generator[np.ndarray, np.ndarray, Outcome]  # yields points, and is sent their rows in the history

REGION_FAILURE_QUOTA = 24  # distinct failures to sample from each region
MAX_STALLED_ROUNDS = 3  # rounds without improvement that end a local minimisation


class BasinSearch:
    """The search of one basin. Each phase is a generator of small rounds, so that several searches share a batch."""

    def __init__(self, surrogate: RobustnessSurrogate, basin: Basin) -> None:
        self.surrogate, self.basin = surrogate, basin
        self.cube, self.history, self.rng = surrogate.cube, surrogate.history, surrogate.cube.rng
        self.is_descending = False
        self.is_deferred = False  # another search is active in this basin, so retry the start row later

    @property
    def point(self) -> np.ndarray:
        return self.history.unit[self.basin.best]

    @property
    def value(self) -> float:
        return float(self.surrogate.get_robustness(self.basin.best))

    @property
    def is_failing(self) -> bool:
        return bool(self.surrogate.has_failed(self.basin.best))

    def start_search(self) -> Steps[None]:
        """Run all phases, starting from an exploration episode."""
        basin = self.basin
        if (yield from self._is_new_basin()):
            basin.columns = yield from self._screen_coordinates(0.15)
            self.is_deferred = any(
                other.is_active and self._is_same_basin(other, 0.25) for other in self.surrogate.basins
            )
            if len(basin.columns) and not self.is_deferred:
                self.surrogate.basins.append(basin)
                # A basin that random sampling hits covers about 1% of the space, so its width is 0.01 ** (1 / k).
                yield from self._refine_basin(min(0.4 * 0.01 ** (1 / len(basin.columns)), 0.15))

    def resume_search(self) -> Steps[None]:
        """Retry a basin whose minimum appeared to be above zero, including coordinates with a weaker effect."""
        self.basin.is_active, self.basin.attempt_count = True, self.basin.attempt_count + 1
        self.basin.columns = np.union1d(self.basin.columns, (yield from self._screen_coordinates(0.02, sigmas=2)))
        yield from self._refine_basin(0.2 if self.basin.attempt_count % 2 else 0.04)

    def discard_basin(self) -> None:
        """Remove the basin from the surrogate, because it is part of a known region."""
        if self.basin in self.surrogate.basins:
            self.surrogate.basins.remove(self.basin)

    def _refine_basin(self, width: float) -> Steps[None]:
        basin, first = self.basin, self.basin.rows[0]
        for _ in range(3):
            old_columns = basin.columns
            self.is_descending = True
            yield from self._minimise_locally(width)
            self.is_descending = False
            if self._is_duplicate():
                break
            # Screen again: near the minimum, missed coordinates have a clear effect and spurious ones have none.
            if self.is_failing:
                kept = old_columns if basin.best == first else (yield from self._screen_coordinates(0.15, old_columns))
                basin.columns = kept if len(kept) else old_columns
                break
            kept = yield from self._screen_coordinates(0.1, sigmas=3)
            depth = float(self.surrogate.predict_trend(self.point[None])[0]) - self.value
            is_reliable = len(kept) and self.surrogate.noise < 0.03 * depth  # noise can mask a relevant coordinate
            basin.columns = kept if is_reliable else np.union1d(old_columns, kept)
            if np.isin(basin.columns, old_columns).all() and len(basin.columns) > 0.6 * len(old_columns):
                break
        if self._is_duplicate():
            self.discard_basin()
        elif self.is_failing:
            yield from self.sample_region()
        basin.is_active = False

    def _evaluate_points(self, points: np.ndarray) -> Steps[np.ndarray]:
        rows = yield points
        self.basin.rows += rows.tolist()
        return rows

    def _perturb_coordinates(self, masks: np.ndarray, bases: np.ndarray) -> np.ndarray:
        """Return `bases` with a large shift in the coordinates where `masks`, shape (B, dims), is true."""
        bases = np.broadcast_to(bases, masks.shape)
        return self.cube.sample_admissible(
            lambda: np.where(masks, self.cube.shift_points(bases), bases), max_attempts=10
        )

    def _is_new_basin(self) -> Steps[bool]:
        """Return whether neither noise nor a known basin explains the start, using one episode per hypothesis.

        If basin k explains it, a step towards k's centre lowers robustness regardless of the other coordinates.
        """
        surrogate, point = self.surrogate, self.point
        depth = float(surrogate.predict_trend(point[None])[0]) - self.value
        depths = surrogate.predict_depths(point[None], 0.65)[:, 0]
        nearby_profiles = [
            surrogate.profiles[k] for k in np.argsort(depths, kind="stable")[:3] if depths[k] < -0.4 * abs(depth)
        ]
        bases, masks = (
            np.tile(point, (1 + len(nearby_profiles), 1)),
            np.zeros((1 + len(nearby_profiles), len(point)), bool),
        )
        bases[0] = self.cube.jitter_points(point, 1e-4)
        for base, mask, nearby in zip(bases[1:], masks[1:], nearby_profiles, strict=True):
            columns = nearby.columns
            mask[:], mask[columns] = True, False
            columns = columns[~self.cube.unordered[columns]]
            base[columns] -= 0.2 * self.cube.compute_offsets(point[None], nearby.centre, columns)[0]
        rows = yield self._perturb_coordinates(masks, self.cube.snap_points(bases))
        surrogate.record_repeat(self.basin.best, rows[0])
        increases = surrogate.get_robustness(rows) - self.value
        if self.is_failing:
            return bool(surrogate.has_failed(rows[0]) and not surrogate.has_failed(rows[1:]).any())
        return bool(increases[0] <= abs(depth) / 2 and (increases[1:] > 0.05 * abs(depth) + surrogate.noise).all())

    def _screen_coordinates(
        self, fraction: float, columns: np.ndarray | None = None, sigmas: float = 3.5
    ) -> Steps[np.ndarray]:
        """Return the coordinates whose effect on robustness exceeds the noise and `fraction` of the largest increase.

        With more than 12 coordinates this uses group testing (Dorfman, 1943): first groups, then single coordinates.
        """
        surrogate, point, value = self.surrogate, self.point, self.value
        columns = self.rng.permutation(np.arange(self.cube.dims) if columns is None else columns)
        scale = float(surrogate.predict_trend(point[None])[0]) - value if len(self.basin.columns) else 0.0
        size = round(np.sqrt(len(columns) / 2.5)) if len(columns) > 12 else 1
        lower: list[int] = []
        while len(columns):
            groups = np.array_split(columns, -(-len(columns) // size))
            masks = np.array([np.isin(np.arange(len(point)), group) for group in groups])
            rows = yield from self._evaluate_points(self._perturb_coordinates(masks, point))
            changes = surrogate.get_robustness(rows) - value
            # Correct for selection bias: the point is a minimum, so its noise was probably negative.
            changes -= np.clip(np.quantile(changes, 0.3), 0, 2.5 * surrogate.noise)
            scale = max(scale, changes.max(where=self.history.has_robustness(rows, surrogate.rule), initial=0))
            is_relevant = np.abs(changes) > max(
                fraction * scale, min(sigmas * surrogate.noise, scale / 2), 1e-9 * abs(value)
            )
            if self.is_failing:
                is_relevant &= ~surrogate.has_failed(rows)
            columns = np.flatnonzero(masks[is_relevant].any(axis=0))
            if size == 1:
                lower = rows[is_relevant & (changes < 0)].tolist()
                break
            size = 1
        self._update_best(
            np.array([row for row in lower if surrogate.compute_residual_score(np.array([row]))[0] > 0], int)
        )
        return columns

    def _update_best(self, rows: np.ndarray) -> None:
        """Set `basin.best` to the episode of lowest robustness among itself and `rows`, preferring failures."""
        rows = np.append(self.basin.best, rows)
        self.basin.best = int(
            rows[np.lexsort((self.surrogate.get_robustness(rows), ~self.surrogate.has_failed(rows)))[0]]
        )

    def _is_same_basin(self, other: Basin, within: float) -> bool:
        """Return whether `other` shares most coordinates and its centre is at an RMS distance below `within`."""
        shared = np.intersect1d(other.columns, self.basin.columns)
        if other is self.basin or len(shared) <= 0.6 * len(np.union1d(other.columns, self.basin.columns)):
            return False
        offsets = self.cube.compute_offsets(self.point[None], self.surrogate.compute_centre(other), shared)
        return bool(np.sqrt(np.square(offsets).mean()) < within)

    def _is_duplicate(self) -> bool:
        """Return whether the current point lies in a basin that another search has already minimised."""
        surrogate = self.surrogate
        for other in surrogate.basins:
            if other is self.basin:
                continue
            if other.failures:
                centre = surrogate.compute_centre(other)
                max_radius = surrogate.compute_radii(other, centre, self.history.unit[other.failures]).max()
                if surrogate.compute_radii(other, centre, self.point[None])[
                    0
                ] <= 1.1 * max_radius and self._shares_coordinates(other):
                    return True
            is_converged = other.failures or (float(surrogate.get_robustness(other.best)), other.is_active) < (
                self.value,
                True,
            )
            if is_converged and self._is_same_basin(other, 0.12):
                return True
        return False

    def _shares_coordinates(self, other: Basin) -> bool:
        return bool(np.isin(other.columns, self.basin.columns).mean() > 0.7)

    def _minimise_locally(self, width: float) -> Steps[None]:
        """Run a trust-region search over the basin's coordinates until it finds a failure or stalls."""
        surrogate, basin, columns = self.surrogate, self.basin, self.basin.columns
        count, stalled, best_value = min(4 + len(columns) // 2, 12), 0.0, self.value
        while stalled < MAX_STALLED_ROUNDS + len(columns) // 4 and not self.is_failing and not self._is_duplicate():
            known = np.unique([basin.best, *basin.rows[-300:]])
            origin = self.point
            model = LocalModel(
                self.cube.compute_offsets(self.history.unit[known], origin, columns),
                surrogate.get_robustness(known),
                width,
            )
            centre = self.history.unit[known[model.find_minimum()]]
            candidates = self._sample_candidates(centre, width, 200)
            if len(candidates):
                means = model.predict_mean(self.cube.compute_offsets(candidates, origin, columns))
                order = np.argsort(means, kind="stable")
                closer = self._sample_candidates(candidates[order[0]], width / 2, 40)
                candidates = np.vstack([candidates[order[:60]], closer])
            else:
                return
            points = candidates[model.select_batch(self.cube.compute_offsets(candidates, origin, columns), count)]
            rows = yield from self._evaluate_points(points)
            self._update_best(rows)
            increases = surrogate.get_robustness(rows) - self.value
            if self.value < best_value - 0.08 * abs(best_value):
                step = np.sqrt(np.square(self.cube.compute_offsets(self.point[None], centre, columns)).mean())
                best_value, stalled, width = self.value, 0, float(np.clip(np.sqrt(width * step), 0.7 * width, 0.3))
            elif np.median(np.abs(increases)) <= 2.5 * surrogate.noise:
                stalled, width = stalled + 1, min(1.3 * width, 0.3)  # locally flat, or the slope is below the noise
            elif np.median(increases) > 0.3 * abs(self.value) + 3 * surrogate.noise:
                stalled, width = stalled + 0.5, 0.5 * width  # the trust region is wider than the basin
            else:
                stalled, width = stalled + 1, 0.65 * width

    def _sample_candidates(self, centre: np.ndarray, width: float, count: int) -> np.ndarray:
        """Return admissible points near `centre`, excluding those where another basin is deeper and masks this one."""
        columns = self.basin.columns
        widths = np.zeros((count, len(centre)))
        moving = self.rng.random((count, len(columns))) < max(0.3, 6 / len(columns))
        widths[:, columns] = moving * width * np.exp(self.rng.uniform(-0.7, 0.7, (count, 1)))
        points = np.unique(self.cube.jitter_points(np.tile(centre, (count, 1)), widths), axis=0)
        points = points[self.cube.is_admissible(points) & (points != centre).any(axis=1)]
        others = [
            profile.basin is not self.basin and not profile.basin.is_active for profile in self.surrogate.profiles
        ]
        clear = (
            self.surrogate.predict_trend(points) + self.surrogate.predict_depths(points)[others].min(axis=0, initial=0)
            >= self.value
        )
        return points[clear] if clear.sum() >= 10 else points

    def sample_region(self) -> Steps[None]:
        """Mutate known failures: resample irrelevant coordinates, and adapt the step size to a 70% failure rate."""
        surrogate, basin, cube = self.surrogate, self.basin, self.cube
        basin.failures, basin.sampling_count = basin.failures[-200:] or [basin.best], basin.sampling_count + 1
        is_relevant = np.isin(np.arange(cube.dims), basin.columns)
        width, resample_rate, found_count = 0.025, 1.0, 0
        for _ in range(10):
            failures = np.array(basin.failures)
            failures = failures[np.argsort(surrogate.get_robustness(failures), kind="stable")]
            parents = self.history.unit[failures[(len(failures) * self.rng.random(160) ** 2).astype(int)]]
            resampled = ~is_relevant & (self.rng.random(parents.shape) < resample_rate)
            # The second half takes longer steps, for when resampling alone no longer gives distinct scenes.
            widths = width * np.geomspace(1, 4, len(parents))[:, None] ** (np.arange(len(parents))[:, None] > 80)
            points = np.where(resampled, cube.sample_uniform(len(parents)), cube.jitter_points(parents, widths))
            points = points[cube.is_admissible(points)]
            points = points[self.history.select_distinct(points)[: min(10, REGION_FAILURE_QUOTA + 2 - found_count)]]
            if not len(points):
                return
            rows = yield from self._evaluate_points(points)
            failed = surrogate.has_failed(rows)
            basin.failures += rows[failed].tolist()
            self._update_best(rows)
            found_count += int(self.history.new[rows[failed]].sum())
            if found_count >= REGION_FAILURE_QUOTA:
                return
            width *= float(np.exp(1.5 * (failed.mean() - 0.7)))
            resample_rate = resample_rate * 0.6 if failed.mean() < 0.25 and width < 0.01 else resample_rate
