"""The queue that splits a batch into shards for the workers, and retries the shards of lost workers."""

from __future__ import annotations

from collections import deque

import numpy as np

from falsifier.core.system import Trace
from falsifier.runs.episodes import Episodes, Outcome
from falsifier.runs.evaluator import MAX_INITIAL_ERRORS, Role, SimulationResult, make_system_error
from falsifier.runs.worker import WorkerLostError, WorkerTimeoutError
from falsifier.space import Scenes

RETRY_SHARD_COUNT = 32  # a lost shard is split into this many; bisection would need more restarts
MAX_CRASHES, MAX_TIMEOUTS = 3, 2  # attempts per scene; the last is in a shard of size 1
MAX_INITIAL_LOSSES = 6  # as `MAX_INITIAL_ERRORS`, for scenes that crash or time out


class ShardQueue:
    """The shards of one batch. Not thread-safe: the worker pool's lock guards it."""

    def __init__(
        self, role: Role, scenes: Scenes, rules: int, has_trace: bool, keep_traces: bool, workers: int
    ) -> None:
        self.role, self.scenes, self.has_trace, self.keep_traces = role, scenes, has_trace, keep_traces
        self.rows_per_worker = -(-scenes.count // workers)
        self._episodes = Episodes.allocate_rows(scenes.count, rules)
        self._traces: list[tuple[np.ndarray, Trace]] = []
        # Adjacent scenes tend to have similar durations, so they are assigned round-robin.
        self._fresh = np.argsort(np.arange(scenes.count) % workers, kind="stable")
        self._retries: deque[np.ndarray] = deque()
        self._losses = np.zeros(scenes.count, int)
        self._abandoned_count = 0
        self.unfinished = scenes.count

    @property
    def pending_count(self) -> int:
        return len(self._fresh) + sum(map(len, self._retries))

    def pop_shard(self, size: int, *, fresh: bool = False) -> np.ndarray:
        if self._retries and not fresh:
            return self._retries.popleft()
        rows, self._fresh = self._fresh[:size], self._fresh[size:]
        return np.sort(rows)

    def is_retry(self, rows: np.ndarray) -> bool:
        return bool(self._losses[rows].any())

    def requeue_shard(self, rows: np.ndarray) -> None:
        self._retries.appendleft(rows)

    def record_result(self, rows: np.ndarray, simulated: SimulationResult) -> None:
        self._episodes.put_rows(rows, simulated[0])
        self._traces += [(rows[inner], trace) for inner, trace in simulated[1]]
        self.unfinished -= len(rows)
        self.has_trace |= bool(simulated[0].judged.any())

    def record_loss(self, rows: np.ndarray, loss: WorkerLostError, timeout: float | None) -> None:
        """Requeue `rows` first, in smaller shards. A single scene with no attempts left becomes an error."""
        self._losses[rows] += 1
        timed_out = isinstance(loss, WorkerTimeoutError)
        if len(rows) > 1 or self._losses[rows[0]] < (MAX_TIMEOUTS if timed_out else MAX_CRASHES):
            self._retries.extendleft(np.array_split(rows, min(len(rows), RETRY_SHARD_COUNT))[::-1])
            return
        self._episodes.outcome[rows] = Outcome.error
        self._episodes.error[rows] = (
            f"The episode timed out: it did not end within {timeout:g} s."
            if timed_out
            else f"The worker crashed in every attempt to simulate this scene: {loss}."
        )
        self.unfinished -= 1
        self._abandoned_count += 1

    def check_error_limit(self) -> None:
        errors = self._episodes.error
        if not self.has_trace and (
            self._abandoned_count >= MAX_INITIAL_LOSSES or np.count_nonzero(errors) >= MAX_INITIAL_ERRORS
        ):
            raise make_system_error(next(filter(None, errors)))

    def get_result(self) -> SimulationResult:
        return self._episodes, self._traces
