"""A surrogate of one rule's robustness: a trend plus the known basins. Episodes far below it indicate new basins."""

from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import isotonic_regression
from sklearn.linear_model import BayesianRidge

from falsifier.search.basin_norm import BasinNorm, fit_basin_norm
from falsifier.search.history import History
from falsifier.search.unit_cube import UnitCube

MAX_TRAINING_ROWS = 1500  # exploration episodes per fit
MAX_NORM_ROWS = 400  # of those, the nearest to a basin, to which its norm is fitted
RADIUS_SCALE = 0.9  # radii are scaled by this in residual scores, to tolerate errors in the fitted norm


@dataclass(eq=False)
class Basin:
    """A local minimum of robustness that depends on a few coordinates. A `BasinSearch` updates it in place."""

    best: int  # the row of its lowest known episode
    columns: np.ndarray = field(default_factory=lambda: np.empty(0, int))  # the relevant coordinates
    rows: list[int] = field(default_factory=list)  # the episodes spent on it
    failures: list[int] = field(default_factory=list)
    is_active: bool = True  # its search has not finished
    attempt_count: int = 1
    sampling_count: int = 0


@dataclass(frozen=True)
class BasinProfile:
    """A basin's depth below the trend, as a monotonic function of the distance from its centre."""

    basin: Basin
    columns: np.ndarray  # as they were when it was fitted
    centre: np.ndarray
    norm: BasinNorm
    radii: np.ndarray
    depths: np.ndarray
    state: tuple[int, bool, int]  # cache key: the basin's row count, whether it is active, the exploration count


class RobustnessSurrogate:
    """robustness(x) = trend(x) + min over basins k of profile_k(|x - centre_k|), measured in k's coordinates."""

    def __init__(self, cube: UnitCube, history: History, rule: int) -> None:
        self.cube, self.history, self.rule = cube, history, rule
        self.basins: list[Basin] = []
        self.profiles: list[BasinProfile] = []
        self._repeats: list[float] = []
        self._intercept, self._slopes, self._fitted_count = (
            0.0,
            np.zeros(2 * cube.encode_features(cube.sample_uniform(1)).shape[1]),
            0,
        )

    def get_robustness(self, rows: np.ndarray | int) -> np.ndarray:
        return self.history.get_robustness(rows, self.rule)

    def has_failed(self, rows: np.ndarray | int) -> np.ndarray:
        return self.history.failed[rows, self.rule]

    def record_repeat(self, first: int, second: int) -> None:
        """Record two nearly identical scenes for the noise estimate, except failures, which often have one value."""
        rows = np.array([first, second])
        if self.history.has_robustness(rows, self.rule).all() and not self.has_failed(rows).any():
            self._repeats = [*self._repeats[-30:], float(np.ptp(self.get_robustness(rows)))]

    @property
    def noise(self) -> float:
        """The standard deviation of one episode's robustness, from the median difference between repeats."""
        return float(np.median(self._repeats)) / 0.95 if self._repeats else 0.0

    def predict_trend(self, points: np.ndarray) -> np.ndarray:
        return self._intercept + (
            self._compute_terms(points) @ self._slopes if self._slopes.any() else np.zeros(len(points))
        )

    def _compute_terms(self, points: np.ndarray) -> np.ndarray:
        features = self.cube.encode_features(points)
        return np.hstack([features, np.square(features - 0.5)])

    def predict_depths(self, points: np.ndarray, radius_scale: float = 1.0) -> np.ndarray:
        """Return each basin's non-positive offset from the trend at `points`, shape (profiles, B)."""
        depths = np.zeros((len(self.profiles), len(points)))
        for row, profile in zip(depths, self.profiles, strict=True):
            radii = profile.norm.compute_radii(self.cube.compute_offsets(points, profile.centre, profile.columns))
            row[:] = np.interp(radius_scale * radii, profile.radii, profile.depths)
        return np.minimum(depths, 0)

    def compute_radii(self, basin: Basin, centre: np.ndarray, points: np.ndarray) -> np.ndarray:
        return np.linalg.norm(self.cube.compute_offsets(points, centre, basin.columns), axis=1)

    def compute_residual_score(self, rows: np.ndarray) -> np.ndarray:
        """Return predicted minus observed robustness for the episodes `rows`."""
        points = self.history.unit[rows]
        return (
            self.predict_trend(points)
            + self.predict_depths(points, RADIUS_SCALE).min(axis=0, initial=0)
            - self.get_robustness(rows)
        )

    def move_out_of_basins(self, points: np.ndarray) -> np.ndarray:
        """Return `points` moved out of deep basins. One coordinate is resampled at a time, to preserve uniformity."""
        if not self.profiles:
            return points
        points, rng = points.copy(), self.cube.rng
        floors = np.array([profile.depths[0] for profile in self.profiles])
        for _ in range(3):
            depths = self.predict_depths(points)
            deepest, depth = depths.argmin(axis=0), depths.min(axis=0)
            choices = [self.profiles[k].columns for k in deepest]
            rows, columns = np.arange(len(points)), [choice[rng.integers(len(choice))] for choice in choices]
            moved = points.copy()
            moved[rows, columns] = self.cube.sample_uniform(len(points))[rows, columns]
            gain = self.predict_depths(moved).min(axis=0) - depth
            better = (gain > 0.12 * np.abs(floors[deepest])) & self.cube.is_admissible(moved)
            points[better] = moved[better]
        return points

    def compute_centre(self, basin: Basin) -> np.ndarray:
        """Return the mean of the basin's failures, or its best point if it has none."""
        centre = self.history.unit[basin.best].copy()
        if basin.failures:
            columns = basin.columns[~self.cube.unordered[basin.columns]]
            centre[columns] += self.cube.compute_offsets(self.history.unit[basin.failures], centre, columns).mean(
                axis=0
            )
        return centre

    def are_related(self, basin: Basin, other: Basin) -> bool:
        """Return whether two basins share most coordinates of the smaller set and have close centres in them."""
        shared = np.intersect1d(basin.columns, other.columns)
        if len(shared) <= min(len(basin.columns), len(other.columns)) / 2:
            return False
        offsets = self.cube.compute_offsets(self.compute_centre(basin)[None], self.compute_centre(other), shared)
        return bool(np.square(offsets).mean() < 0.15**2)

    def count_regions(self) -> int:
        """Return the number of unrelated basins that contain a failure."""
        failing = [basin for basin in self.basins if basin.failures]
        return sum(not any(self.are_related(basin, other) for other in failing[:i]) for i, basin in enumerate(failing))

    def update_model(self, explored: np.ndarray) -> None:
        """Refit the trend if `explored` has grown by 35%, and each profile whose cache key has changed."""
        total, sample = len(explored), explored[-MAX_TRAINING_ROWS:]
        sample = sample[self.history.has_robustness(sample, self.rule)]
        if total >= 1.35 * self._fitted_count and len(sample):
            self._fitted_count = total
            self._fit_trend(sample)
        known = {profile.basin: profile for profile in self.profiles}
        self.profiles = [
            known[basin]
            if basin in known and known[basin].state == (len(basin.rows), basin.is_active, self._fitted_count)
            else self._fit_profile(basin, sample)
            for basin in self.basins
            if len(basin.columns)
        ]

    def _fit_trend(self, rows: np.ndarray) -> None:
        """Fit one parabola per coordinate to the `rows` outside known basins, with winsorised residuals."""
        depth = self.predict_depths(self.history.unit[rows]).min(axis=0, initial=0)
        rows = rows[depth >= np.quantile(depth, 0.4)]
        values, terms = self.get_robustness(rows), self._compute_terms(self.history.unit[rows])
        self._intercept, self._slopes = float(np.median(values)), np.zeros(terms.shape[1])
        residuals = values - self._intercept
        for _ in range(3):
            scatter = 1.48 * float(np.median(np.abs(residuals)))
            if scatter <= 1e-9 * np.abs(values).max() or len(rows) < 24:
                return
            winsorised = values - residuals + np.clip(residuals, -2 * scatter, 2 * scatter)
            model = BayesianRidge(max_iter=30).fit(terms, winsorised / scatter)
            self._intercept, self._slopes = model.intercept_ * scatter, model.coef_ * scatter
            residuals = values - self._intercept - terms @ self._slopes

    def _fit_profile(self, basin: Basin, sample: np.ndarray) -> BasinProfile:
        basin_rows = np.array([basin.best, *basin.rows[-300:]])
        rows = np.concatenate(
            [basin_rows[self.history.has_robustness(basin_rows, self.rule) | (basin_rows == basin.best)], sample]
        )
        points, centre = self.history.unit[rows], self.compute_centre(basin)
        offsets, depths = (
            self.cube.compute_offsets(points, centre, basin.columns),
            self.get_robustness(rows) - self.predict_trend(points),
        )
        rest = [profile.basin is not basin and not profile.basin.is_active for profile in self.profiles]
        others = self.predict_depths(points)[rest].min(axis=0, initial=0)
        # An episode that another basin explains gives only a lower bound for this one.
        informative = (
            (others > 0.1 * depths.min()) | (depths < 1.3 * others + 0.1 * depths.min()) | (depths > 0.5 * others)
        )
        informative[: len(rows) - len(sample)] = True

        def fit_curve(norm: BasinNorm) -> tuple[np.ndarray, np.ndarray]:
            radii = norm.compute_radii(offsets[informative])
            order = np.argsort(radii, kind="stable")
            fitted = isotonic_regression(depths[informative][order]).x
            return radii[order], fitted - fitted[-1].clip(max=0)

        norm = BasinNorm.create_euclidean(len(basin.columns))
        if not basin.is_active:
            radii, fitted = fit_curve(norm)
            near = np.argsort(norm.compute_radii(offsets), kind="stable")[:MAX_NORM_ROWS]
            radius = 1.2 * radii[np.searchsorted(fitted, 0.2 * fitted[0]).clip(max=len(radii) - 1)]
            norm = fit_basin_norm(offsets[near], depths[near], others[near], radius)
        return BasinProfile(
            basin, basin.columns, centre, norm, *fit_curve(norm), (len(basin.rows), basin.is_active, self._fitted_count)
        )
