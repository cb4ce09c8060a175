"""The results, statistics and metadata of a run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from falsifier.runs.episodes import UNAVOIDABLE, Episodes, Outcome, matches_blame
from falsifier.runs.evaluator import Evaluator
from falsifier.search import farthest
from falsifier.space import Scenes, Space

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class Counterexample:
    """A scene that failed, and failed again on a fresh replay."""

    id: int  # the number of its episode in the run, from 1
    scene: dict[str, Any]  # each factor's value, in the user's units
    seed: int
    robustness: float  # of the first rule in `broken`
    broken: tuple[str, ...]  # the rules that it breaks, by priority
    blame: str | None = None  # None if the system has no references
    diagnosis: dict[str, Any] | None = None  # `kind`, `time` and `text`, where the system offers one


def sort_counterexamples(counterexamples: Iterable[Counterexample], plan: RunMetadata) -> tuple[Counterexample, ...]:
    """Sort by blame (the target first, `unavoidable` last), then by rule priority and robustness."""

    def get_sort_key(each: Counterexample) -> tuple[bool, bool, int, float, int]:
        is_other = not matches_blame(each.blame, plan.blame)
        return is_other, each.blame == UNAVOIDABLE, plan.rules.index(each.broken[0]), each.robustness, each.id

    return tuple(sorted(counterexamples, key=get_sort_key))


@dataclass(frozen=True, kw_only=True)
class RunStatistics:
    """The counts of a run so far. `episodes` is the sum of the five outcomes."""

    episodes: int = 0
    passed: int = 0
    failed: int = 0
    rejected: int = 0
    inconclusive: int = 0
    errors: int = 0
    unavoidable: int = 0  # of the failed
    blame_counts: Mapping[str, int] | None = None  # of the failed, by blame; None where a run did not store them
    flaky: int = 0  # of the failed: those that were replayed and did not fail again
    found: int = 0  # counterexamples
    replays: int = 0  # episodes spent on blame and confirmation, apart from the budget
    steps: int = 0  # samples simulated in the search's episodes
    seconds: float = 0.0
    min_distance: float | None = None  # between any two counterexamples; None with fewer than two
    first_error: str | None = None
    # Why the run ended: budget, minutes, stop_at, exhausted or interrupted. None if it has not, or was killed.
    stopped: str | None = None

    @property
    def judged(self) -> int:
        """Episodes that gave a usable trace."""
        return self.passed + self.failed + self.inconclusive


@dataclass(frozen=True, kw_only=True)
class RunMetadata:
    """The configuration of a run, which is stored as the document `plan`."""

    space: Space
    rules: tuple[str, ...]  # by priority
    spec: str | None  # None if it holds a Python function
    search: str | None  # None for the default
    alpha: float
    seed: int
    budget: int | None
    minutes: float | None
    stop_at: int | None
    setup: Mapping[str, Any] | None  # how to build the system again; see falsifier.run_config
    timeout: float | None = None
    parts: Mapping[str, str] | None = None  # what each part of the setup was, with a digest for each file
    blame: str | None = None  # what the search seeks: one blame, or "any" avoidable one, as None does too

    @property
    def limits(self) -> tuple[int | None, float | None, int | None]:
        return self.budget, self.minutes, self.stop_at


@dataclass(frozen=True, eq=False)
class History:
    """Consecutive episodes of a search. In a whole run's history, row i is the episode with id i + 1."""

    points: np.ndarray  # (N, dims), in the unit cube
    seeds: np.ndarray  # (N,)
    episodes: Episodes

    @staticmethod
    def from_parts(parts: Sequence[History], plan: RunMetadata) -> History:
        return History(
            np.concatenate([np.empty((0, plan.space.dims)), *(part.points for part in parts)]),
            np.concatenate([np.empty(0, np.int64), *(part.seeds for part in parts)]),
            Episodes.from_parts([Episodes.allocate_rows(0, len(plan.rules)), *(part.episodes for part in parts)]),
        )


@dataclass(frozen=True, kw_only=True)
class Result(RunStatistics):
    """The statistics and counterexamples of a run, as returned by `falsify` and `open_run`.

    Attributes:
        counterexamples: In decreasing order of severity, and at least `plan.alpha` apart.
        plan: The run's space, rules, seed and limits.
        folder: The run directory, or None if the run was not stored.
        history: A function that returns every episode of the run.
        subject: The evaluator, or None if the run was opened from its directory.

    >>> from falsifier import Real, falsify
    >>> result = falsify(lambda s: {"time": [0], "y": s["x"][:, None]}, Space(x=Real(0, 1)), "y < 0.8", budget=50)
    >>> result.episodes, result.counterexamples[0].scene["x"] >= 0.8
    (50, True)
    """

    counterexamples: tuple[Counterexample, ...] = field(repr=False)
    plan: RunMetadata = field(repr=False, compare=False)
    folder: Path | None = None
    history: Callable[[], History] = field(repr=False, compare=False)
    subject: Evaluator | None = field(default=None, repr=False, compare=False)

    @property
    def target_counterexamples(self) -> tuple[Counterexample, ...]:
        """The counterexamples with the blame that the search sought. They come first in `counterexamples`."""
        return tuple(each for each in self.counterexamples if matches_blame(each.blame, self.plan.blame))

    def scenes(self, counterexamples: Sequence[Counterexample] | None = None) -> Scenes:
        """Return counterexamples as a batch of scenes with their seeds.

        Args:
            counterexamples: The counterexamples to convert; by default all.
        """
        selected = self.counterexamples if counterexamples is None else counterexamples
        return self.plan.space.scenes([each.scene for each in selected], [each.seed for each in selected])

    def farthest(self, count: int) -> tuple[tuple[Counterexample, ...], float | None]:
        """Select the most distant of `target_counterexamples`, or of all counterexamples if there are none.

        Args:
            count: The maximum number to select.

        Returns:
            The counterexamples, and their minimum pairwise distance, which is None for fewer than two. A run opened
            from its directory uses the default distance.
        """
        pool = self.target_counterexamples or self.counterexamples
        rows, alpha = farthest(self.plan.space, self.scenes(pool), count)
        return tuple(pool[row] for row in rows), alpha

    def to_frame(self) -> pandas.DataFrame:
        """Return a pandas DataFrame with one row per episode.

        The columns are id, outcome, robustness, counterexample, broken, blame, seed, steps, error, each factor, and,
        with several rules, robustness.RULE. A factor whose name collides with another column is named scene.NAME.
        """
        import pandas

        history, space, rules = self.history(), self.plan.space, self.plan.rules
        episodes, scenes = history.episodes, space.decode(history.points)
        ids = np.arange(1, len(history.seeds) + 1)
        columns: dict[str, Any] = {
            "id": ids,
            "outcome": np.array([each.name for each in Outcome])[episodes.outcome],
            "robustness": episodes.leading_robustness,
            "counterexample": np.isin(ids, [each.id for each in self.counterexamples]),
            "broken": [", ".join(compress(rules, row)) or None for row in episodes.broken.tolist()],
            "blame": episodes.blame,
            "seed": history.seeds,
            "steps": episodes.steps,
            "error": episodes.error,
        }
        by_rule = {f"robustness.{rule}": episodes.robustness[:, i] for i, rule in enumerate(rules) if len(rules) > 1}
        for name, factor in space.factors.items():
            heading = name
            while heading in columns or heading in by_rule or (heading != name and heading in space.factors):
                heading = f"scene.{heading}"
            columns[heading] = factor.to_json_values(scenes[name])
        return pandas.DataFrame(columns | by_rule)

    def describe(self) -> dict[str, Any]:
        """Return the result as the dictionary that `--json` prints."""
        settings = ("alpha", "seed", "search", "blame", "spec", "rules", "setup")
        return (
            {each.name: getattr(self, each.name) for each in fields(RunStatistics)}
            | {name: getattr(self.plan, name) for name in settings}
            | {"run": self.folder and str(self.folder), "counterexamples": [vars(c) for c in self.counterexamples]}
        )
