"""The main loop: ask, simulate, assign blame, confirm, record, tell."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from falsifier.core.system import HasPreferredBatchSize
from falsifier.errors import InputError
from falsifier.runs.confirmation import Failures, confirm_failures
from falsifier.runs.duplicates import DuplicateFilter
from falsifier.runs.episodes import UNAVOIDABLE, Episodes, Outcome
from falsifier.runs.evaluator import MAX_INITIAL_ERRORS, Evaluator, make_system_error
from falsifier.runs.journal import Journal, JournalEntry, StoredBatch, StrategyInitialState
from falsifier.runs.result import History, RunMetadata, RunStatistics
from falsifier.search import Archive, Feedback, Strategy, StrategyFactory, Task, make_strategy
from falsifier.space import SEED_LIMIT

MAX_BATCH = 1024
MAX_LISTED_PER_BLAME = 20  # of each blame that the search does not seek, out of its first POOL_SIZE_PER_BLAME
POOL_SIZE_PER_BLAME = 500
MAX_INITIAL_REJECTIONS = 10_000  # a run with no budget ends if this many scenes are rejected before one is admitted


class SearchLoop:
    """The state of a run between its batches."""

    def __init__(
        self, subject: Evaluator, plan: RunMetadata, search: str | StrategyFactory | None, origin: StrategyInitialState
    ) -> None:
        self.subject, self.plan, self.stats, self.origin, self._search = subject, plan, RunStatistics(), origin, search
        # Two streams, so that an episode's seed depends on its number alone and not on the strategy.
        self._seeds = np.random.default_rng(plan.seed).spawn(2)[1]
        self._strategy = self._create_strategy()
        self._archive = Archive(plan.space, plan.alpha)
        self._duplicates = DuplicateFilter(subject, enabled=plan.alpha > 0 and plan.space.mu is None)
        self._other_failures: list[History] = []
        self._other_ids: list[int] = []
        self._started = time.monotonic()

    def restore_state(
        self,
        stored_batches: Iterable[StoredBatch],
        stored: RunStatistics,
        progress: Callable[[RunStatistics], None] | None,
    ) -> None:
        """Restore the state after the last stored batch, by repeating the strategy's calls without simulating.

        The final entry of a finished run, which lists failures of other blames, is excluded.
        """
        found, flaky, in_sync, batches = 0, 0, True, 0
        for batches, each in enumerate(stored_batches, 1):
            points, episodes = each.batch.points, each.batch.episodes
            self._seeds.integers(SEED_LIMIT, size=len(points))
            if in_sync and batches > self.origin.since:
                in_sync = np.array_equal(self._ask_strategy(each.limit), points)
                if in_sync:
                    self._strategy.tell(build_feedback(points.copy(), episodes, self.plan.blame))
            is_target = episodes.is_target(self.plan.blame)
            rows = episodes.sort_by_severity(np.flatnonzero(each.confirmed & is_target))
            scenes = self.plan.space.decode(points[rows], each.batch.seeds[rows])
            self._archive.add(scenes)
            self._duplicates.record_failures(episodes)
            self._duplicates.add_counterexamples(scenes, episodes.take_rows(rows))
            self._defer_failures(each.batch)
            found, flaky = found + len(rows), flaky + int((each.flaky & is_target).sum())
            blame_counts = _count_blames(self.stats, episodes)
            self.stats = RunStatistics(
                episodes=self.stats.episodes + len(points), found=found, blame_counts=blame_counts
            )
            if progress:
                progress(self.stats)
        if not in_sync:
            logging.getLogger("falsifier").warning(
                "The strategy no longer proposes the stored scenes; the release, the machine or its code may "
                "have changed. The run keeps its results, and the strategy restarts."
            )
            self.origin = StrategyInitialState(batches, self.plan.budget, self.plan.stop_at)
            self._strategy = self._create_strategy()
        self.stats = replace(
            stored,
            found=found,
            flaky=flaky,
            blame_counts=self.stats.blame_counts,
            replays=stored.replays - (stored.found - found) - (stored.flaky - flaky),
            min_distance=self._archive.min_distance,
            stopped=None,
        )
        self._started = time.monotonic() - stored.seconds

    def run_until_stopped(self, journal: Journal, progress: Callable[[RunStatistics], None] | None) -> None:
        try:
            if not self.stats.episodes:
                self.subject.preflight()
            while not (stopped := self._get_stop_reason()):
                points = self._ask_strategy(limit := self._get_batch_limit())
                if not len(points):
                    stopped = "exhausted"
                    break
                entry = replace(self._run_batch(points), limit=limit)
                journal.append_entry(entry)
                self.stats = entry.stats
                if progress:
                    progress(self.stats)
                if self.stats.errors >= MAX_INITIAL_ERRORS and not self.stats.judged:
                    break
                assert entry.batch
                self._strategy.tell(build_feedback(points.copy(), entry.batch.episodes, self.plan.blame))
            if self.stats.errors and not self.stats.judged:
                raise make_system_error(self.stats.first_error)
            journal.append_entry(self._build_final_entry(stopped))
        except KeyboardInterrupt:
            # The journal, not `self`, knows whether the last batch was recorded before the signal came.
            journal.append_entry(
                JournalEntry(replace(journal.get_stats(), stopped="interrupted", seconds=self._get_elapsed()))
            )

    def _create_strategy(self) -> Strategy:
        plan, origin = self.plan, self.origin
        rng = np.random.default_rng([plan.seed, origin.since] if origin.since else plan.seed).spawn(1)[0]
        batch = (
            self.subject.system.preferred_batch_size if isinstance(self.subject.system, HasPreferredBatchSize) else 1
        )
        task = Task(plan.space, rng, plan.alpha, origin.budget, len(plan.rules), origin.wanted, batch)
        return make_strategy(self._search, task)

    def _get_elapsed(self) -> float:
        return time.monotonic() - self._started

    def _get_stop_reason(self) -> str | None:
        plan, stats = self.plan, self.stats
        if plan.stop_at and stats.found >= plan.stop_at:
            return "stop_at"
        if plan.budget and stats.episodes >= plan.budget:
            return "budget"
        if plan.minutes and stats.episodes and self._get_elapsed() >= 60 * plan.minutes:
            return "minutes"
        return "exhausted" if not plan.budget and stats.rejected == stats.episodes >= MAX_INITIAL_REJECTIONS else None

    def _ask_strategy(self, limit: int) -> np.ndarray:
        dims = self.plan.space.dims
        points = np.array(self._strategy.ask(limit), float, ndmin=1)
        if len(points) and (points.shape[1:] != (dims,) or len(points) > limit or not (abs(points - 0.5) <= 0.5).all()):
            raise InputError(
                f"The search's ask({limit}) must give at most {limit} rows of {dims} numbers from 0 to 1, and gave "
                f"shape {points.shape}, from {points.min(initial=np.inf):g} to {points.max(initial=-np.inf):g}."
            )
        return points

    def _get_batch_limit(self) -> int:
        done = self.stats.episodes
        limit = min(MAX_BATCH, self.plan.budget - done) if self.plan.budget else MAX_BATCH
        if self.plan.minutes:
            # Batch sizes grow until the throughput is known, and shrink to fit the remaining time.
            elapsed = max(self._get_elapsed(), 1e-9)
            fitting = math.ceil(done * (60 * self.plan.minutes - elapsed) / elapsed)
            limit = min(limit, max(4, min(4 * done, fitting)))
        return limit

    def _run_batch(self, points: np.ndarray) -> JournalEntry:
        before = self.stats
        scenes = self.plan.space.decode(points, self._seeds.integers(SEED_LIMIT, size=len(points)))
        episodes, references = self.subject.assign_blame(
            scenes, self.subject.evaluate_scenes(scenes, has_trace=before.judged > 0)
        )
        ids = before.episodes + 1 + np.arange(len(points))
        batch = History(points, scenes.seeds, episodes)
        self._defer_failures(batch)
        self._duplicates.record_failures(episodes)
        passed, failed, rejected, inconclusive, errors = np.bincount(episodes.outcome, minlength=len(Outcome)).tolist()
        stats = replace(
            before,
            episodes=before.episodes + len(points),
            passed=before.passed + passed,
            failed=before.failed + failed,
            rejected=before.rejected + rejected,
            inconclusive=before.inconclusive + inconclusive,
            errors=before.errors + errors,
            unavoidable=before.unavoidable + int((episodes.blame == UNAVOIDABLE).sum()),
            blame_counts=_count_blames(before, episodes),
            replays=before.replays + references,
            steps=before.steps + int(episodes.steps.sum()),
            first_error=before.first_error or next(filter(None, episodes.error), None),
        )
        rows = episodes.sort_by_severity(np.flatnonzero(episodes.is_target(self.plan.blame)))
        entry = self._confirm_failures(
            stats, Failures(ids[rows], scenes.take(rows), episodes.take_rows(rows)), self._get_remaining_count()
        )
        return replace(entry, batch=batch)

    def _defer_failures(self, batch: History) -> None:
        """Keep failures of other blames for the final entry. Call this before `batch` is counted."""
        episodes, counts = batch.episodes, self.stats.blame_counts or {}
        is_other = episodes.failed & ~episodes.is_target(self.plan.blame)
        for blame in sorted(set(episodes.blame[is_other])):
            rows = np.flatnonzero(episodes.blame == blame)[: max(POOL_SIZE_PER_BLAME - counts.get(blame, 0), 0)]
            if len(rows):
                self._other_failures.append(History(batch.points[rows], batch.seeds[rows], episodes.take_rows(rows)))
                self._other_ids += (self.stats.episodes + 1 + rows).tolist()

    def _build_final_entry(self, stopped: str | None) -> JournalEntry:
        """Failures of other blames come last, so that none of them displaces one that the search seeks."""
        pool, entry = (
            History.from_parts(self._other_failures, self.plan),
            JournalEntry(replace(self.stats, stopped=stopped)),
        )
        for blame in sorted(set(pool.episodes.blame), key=lambda blame: (blame == UNAVOIDABLE, blame)):
            rows = pool.episodes.sort_by_severity(np.flatnonzero(pool.episodes.blame == blame))
            scenes = self.plan.space.decode(pool.points[rows], pool.seeds[rows])
            failures = Failures(np.array(self._other_ids, int)[rows], scenes, pool.episodes.take_rows(rows))
            remaining = self._get_remaining_count()
            limit = (
                MAX_LISTED_PER_BLAME
                if remaining is None
                else min(remaining - len(entry.confirmed), MAX_LISTED_PER_BLAME)
            )
            added = self._confirm_failures(entry.stats, failures, limit)
            entry = JournalEntry(
                added.stats, confirmed=[*entry.confirmed, *added.confirmed], flaky=[*entry.flaky, *added.flaky]
            )
        return replace(entry, stats=replace(entry.stats, seconds=self._get_elapsed()))

    def _get_remaining_count(self) -> int | None:
        return self.plan.stop_at and max(0, self.plan.stop_at - self.stats.found)

    def _confirm_failures(self, stats: RunStatistics, failures: Failures, limit: int | None) -> JournalEntry:
        found, flaky = confirm_failures(self.subject, self._archive, self._duplicates, failures, limit)
        stats = replace(
            stats,
            found=stats.found + len(found),
            flaky=stats.flaky + len(flaky),
            replays=stats.replays + len(found) + len(flaky),
            min_distance=self._archive.min_distance,
            seconds=self._get_elapsed(),
        )
        return JournalEntry(stats, confirmed=found, flaky=flaky)


def _count_blames(before: RunStatistics, episodes: Episodes) -> Mapping[str, int]:
    """The blame counts of `before`, with the failures of one more batch."""
    return dict(sorted((Counter(before.blame_counts) + Counter(filter(None, episodes.blame))).items()))


def build_feedback(points: np.ndarray, episodes: Episodes, target_blame: str | None) -> Feedback:
    # Negative robustness in an inconclusive episode would direct the strategy to scenes that give no verdict.
    undecided = (episodes.outcome == Outcome.inconclusive)[:, None] & (episodes.robustness < 0)
    ignored = (episodes.failed & ~episodes.is_target(target_blame))[:, None] | undecided
    return Feedback(points, np.where(ignored, np.nan, episodes.robustness), episodes.broken & ~ignored)
