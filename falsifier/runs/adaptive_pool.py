"""The default pool for replicable systems: the driver simulates, and adds workers if the run is long enough."""

from __future__ import annotations

import time
from functools import partial

from falsifier.errors import InputError
from falsifier.runs import host_resources
from falsifier.runs.evaluator import SEARCH, Evaluator
from falsifier.runs.processes import open_local_backend
from falsifier.runs.shards import ShardQueue
from falsifier.runs.worker import EvaluatorFactory
from falsifier.runs.worker_pool import WorkerPool, log
from falsifier.space import Scenes

FIRST_WORKER_SECONDS, NEXT_WORKER_SECONDS = 12, 6  # remaining work that justifies a worker
MEMORY_FRACTION = 0.4  # of the total memory, for the driver and all workers
MIN_SHARD_SIZE = 4  # scenes of a batch per process
SHARD_SECONDS, SHARD_SCENES = 4, 20  # large batches are split, so that a newly started worker gets a shard


class AdaptiveWorkerPool(WorkerPool):
    """`episodes` is the expected episode count. If None, 4 times the count so far is assumed to remain."""

    def __init__(self, subject: Evaluator, recipe: EvaluatorFactory, episodes: int | None) -> None:
        super().__init__(subject, recipe, partial(open_local_backend, 1, 1), None)
        self._episodes, self._cores = episodes, host_resources.count_cores()
        self._episode_count = 0
        self._timed_count, self._seconds = 0, 0.0  # excludes the first shard, which loads the kernels

    def probe_scenes(self, scenes: Scenes) -> bool:
        return True  # a replicable system contains no user code

    def _prepare_workers(self) -> int:
        return 1 + len(self._ready)

    def _supervise_batch(self, shards: ShardQueue) -> bool:
        with self._changed:
            # Retries go to workers only: a scene that crashed a worker would crash the driver too.
            rows = shards.pop_shard(self._get_shard_size(shards), fresh=True)
        if not len(rows):
            return super()._supervise_batch(shards)
        started = time.monotonic()
        simulated = self.subject.simulate_batch(shards.role, shards.scenes.take(rows), True, shards.keep_traces)
        with self._changed:
            if shards.role == SEARCH:
                self._record_duration(len(rows), time.monotonic() - started)
            shards.record_result(rows, simulated)
            shards.check_error_limit()
        if shards.role == SEARCH and shards.has_trace:
            self._add_workers(shards.scenes.count)
        return bool(shards.unfinished)

    def _get_shard_size(self, shards: ShardQueue) -> int:
        if not self._timed_count:
            return min(shards.rows_per_worker, 2 * MIN_SHARD_SIZE if self._episode_count else 2)
        return min(
            super()._get_shard_size(shards), max(SHARD_SCENES, int(SHARD_SECONDS * self._timed_count / self._seconds))
        )

    def _record_duration(self, count: int, seconds: float) -> None:
        if self._episode_count:
            self._timed_count, self._seconds = self._timed_count + count, self._seconds + seconds
        self._episode_count += count

    def _add_workers(self, batch_size: int) -> None:
        if not self._timed_count or len(self._threads) + 1 >= self._cores:
            return
        remaining = 4 * self._episode_count if self._episodes is None else self._episodes - self._episode_count
        useful_count = 1 + int(
            (remaining * self._seconds / self._timed_count - FIRST_WORKER_SECONDS) // NEXT_WORKER_SECONDS
        )
        target_count = min(
            useful_count,
            self._cores - 1,
            batch_size // MIN_SHARD_SIZE - 1,
            host_resources.count_fitting_processes(MEMORY_FRACTION) - 1,
        )
        is_first = not self._threads
        try:
            while len(self._threads) < target_count:
                self._start_threads()
        except InputError as error:
            self._cores = 1
            self._handle_start_error(error)
        if is_first and self._threads:
            self._stack.enter_context(host_resources.limit_to_one_thread())

    def _handle_start_error(self, error: Exception) -> None:
        """Log the error, since workers are optional. Raise it only if scenes of a lost worker need a retry."""
        if self.loss_count:
            raise error
        log.warning("Continuing without a worker. %s", error)
