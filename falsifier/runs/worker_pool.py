"""A pool of workers. One driver thread per worker dispatches shards to it, and restarts it if it is lost."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import numpy as np

from falsifier.core.system import SupportsWarmUp
from falsifier.errors import FalsifierError, SystemUnderTestError
from falsifier.runs.adapters import PerSceneSystem
from falsifier.runs.evaluator import MAX_INITIAL_ERRORS, SEARCH, Evaluator, Role, SimulationResult
from falsifier.runs.shards import MAX_CRASHES, ShardQueue
from falsifier.runs.worker import EvaluatorFactory, Worker, WorkerLostError, call_worker, serialise_factory
from falsifier.space import Scenes

WorkerBackend = Callable[
    [], AbstractContextManager[tuple[Callable[[], Worker], int]]
]  # how to start a worker, and how many

COMPILE_TIMEOUT_SECONDS = 600  # enough for the kernels on a busy machine
WARM_UP_SECONDS = 30  # on top of the timeout, for a model's first call
START_WARNING_SECONDS = 60  # a warning is logged after this long without a ready worker

log = logging.getLogger("falsifier")


class WorkerPool:
    """Simulates batches on workers, which start with the first batch and run until `close`."""

    def __init__(
        self, subject: Evaluator, factory: EvaluatorFactory, backend: WorkerBackend, timeout: float | None
    ) -> None:
        self.subject, self.timeout = subject, timeout
        self.loss_count = 0
        self._factory, self._backend, self._stack = factory, backend, ExitStack()
        self._changed = threading.Condition()  # guards all that follows
        self._threads: list[threading.Thread] = []
        self._workers: set[Worker] = set()
        self._ready: set[Worker] = set()
        self._busy: set[Worker] = set()
        self._shards: ShardQueue | None = None
        self._failure: BaseException | None = None
        self._closing, self._has_run_batch = False, False
        self._needs_warm_up = isinstance(subject.system, SupportsWarmUp)
        self._safe_size = 1  # scenes that are known to fit well within the timeout together

    def simulate_batch(self, role: Role, scenes: Scenes, has_trace: bool, keep_traces: bool) -> SimulationResult:
        shards = ShardQueue(
            role, scenes, len(self.subject.rulebook.names), has_trace, keep_traces, self._prepare_workers()
        )
        with self._changed:
            self._shards = shards
            self._changed.notify_all()
        try:
            while self._supervise_batch(shards):
                pass
        finally:
            self._shards, self._has_run_batch = None, True
        return shards.get_result()

    def probe_scenes(self, scenes: Scenes) -> bool:
        """Return whether `scenes` can be simulated without a timeout or a worker crash."""
        self._prepare_workers()
        before = self.loss_count
        with suppress(FalsifierError):  # the first batch raises it again
            self.simulate_batch(SEARCH, scenes, True, False)
        self._has_run_batch = False  # only one worker need have started for this
        return self.loss_count == before

    def close(self) -> None:
        """Stop all workers; idle ones may run their exit handlers. The pool restarts if it is used again."""
        with self._changed:
            self._closing = True
            workers, idle = list(self._workers), self._ready - self._busy
            self._changed.notify_all()
        with self._stack, ThreadPoolExecutor(max(1, len(workers))) as pool:
            list(pool.map(lambda worker: worker.stop_worker(graceful=worker in idle), workers))
            for thread in self._threads:
                thread.join()
        self._threads, self._failure, self._closing, self._has_run_batch = [], None, False, False

    def _prepare_workers(self) -> int:
        """Start the workers if necessary, and return the number of processes that share the next batch."""
        if not self._threads:
            self._start_threads()
        return (self._has_run_batch and len(self._ready)) or len(self._threads)

    def _start_threads(self) -> None:
        load_args = serialise_factory(self._factory)
        start, count = self._stack.enter_context(self._backend())
        for _ in range(count):
            self._threads.append(threading.Thread(target=self._supervise_worker, args=(start, load_args), daemon=True))
            self._threads[-1].start()

    def _supervise_batch(self, shards: ShardQueue) -> bool:
        """Wait for progress, and raise any fatal error. Return whether rows remain unfinished."""
        with self._changed:
            if self._failure:
                raise self._failure
            shards.check_error_limit()
            if shards.unfinished and not self._changed.wait(START_WARNING_SECONDS) and not self._ready:
                log.warning("Waiting for a worker to start.")
            return bool(shards.unfinished)

    def _get_shard_size(self, shards: ShardQueue) -> int:
        """Return the next shard's size. A batched system gets few large shards, since each costs a rollout."""
        size = shards.rows_per_worker
        if isinstance(self.subject.system, PerSceneSystem):  # decreasing sizes, so that workers finish together
            size = 1 if self.timeout else -(-shards.pending_count // (2 * len(self._threads)))
        elif self.timeout:
            size = min(size, self._safe_size)
        return size if shards.has_trace else min(size, MAX_INITIAL_ERRORS)

    def _supervise_worker(self, start: Callable[[], Worker], load_args: tuple[Any, ...]) -> None:
        try:
            while worker := self._start_worker(start, load_args):
                try:
                    with suppress(WorkerLostError):
                        self._dispatch_shards(worker)
                finally:
                    self._stop_worker(worker)
        except BaseException as error:
            with self._changed:
                self._failure = self._failure or error
                self._changed.notify_all()

    def _start_worker(self, start: Callable[[], Worker], load_args: tuple[Any, ...]) -> Worker | None:
        """Start and warm up a worker, with retries. Return None if the pool is closing or the start failed."""
        for tries_left in reversed(range(MAX_CRASHES)):
            try:
                with self._changed:
                    if self._closing:
                        break
                    self._workers.add(worker := start())
            except OSError as error:
                self._handle_start_error(SystemUnderTestError(f"Cannot start a worker: {error}."))
                break
            try:
                call_worker(worker, "load_system", *load_args)
                self._warm_up_worker(worker)
            except WorkerLostError as loss:
                self._stop_worker(worker)
                if not tries_left and not self._closing:
                    self._handle_start_error(SystemUnderTestError(f"A worker failed in every start attempt: {loss}."))
            except FalsifierError as error:
                self._stop_worker(worker)
                self._handle_start_error(type(error)(f"In a worker: {error}"))
                break
            else:
                with self._changed:
                    self._ready.add(worker)
                return worker
        return None

    def _warm_up_worker(self, worker: Worker) -> None:
        """Simulate the nominal scene, so that loading kernels and models does not count against a shard."""
        if self._needs_warm_up:
            try:
                if self.timeout:
                    call_worker(worker, "compile_system", seconds=COMPILE_TIMEOUT_SECONDS)
                call_worker(worker, "run_warm_up", seconds=self.timeout and self.timeout + WARM_UP_SECONDS)
            except WorkerLostError:
                self._needs_warm_up = False  # the nominal scene may be the cause, so the next worker skips it
                raise

    def _handle_start_error(self, error: Exception) -> None:
        raise error

    def _stop_worker(self, worker: Worker) -> None:
        with self._changed:
            closing = self._closing
            for group in (self._workers, self._ready, self._busy):
                group.discard(worker)
        if not closing:  # or `close` is stopping it
            worker.stop_worker(graceful=False)

    def _dispatch_shards(self, worker: Worker) -> None:
        while True:
            with self._changed:
                self._busy.discard(worker)
                while not self._closing and not ((shards := self._shards) and shards.pending_count):
                    self._changed.wait()
                if self._closing:
                    return
                assert shards
                self._busy.add(worker)
                rows = shards.pop_shard(self._get_shard_size(shards))
            self._run_shard(worker, shards, rows)

    def _run_shard(self, worker: Worker, shards: ShardQueue, rows: np.ndarray) -> None:
        alive = False
        try:
            if shards.is_retry(rows):  # a worker that exited while idle must not count as an attempt
                call_worker(worker, "confirm_alive")
            alive, started = True, time.monotonic()
            arguments = (shards.role, shards.scenes.take(rows), True, shards.keep_traces)
            simulated = call_worker(worker, "simulate_shard", *arguments, seconds=self.timeout)
        except WorkerLostError as loss:
            with self._changed:
                self.loss_count += not self._closing
                shards.record_loss(rows, loss, self.timeout) if alive else shards.requeue_shard(rows)
                self._changed.notify_all()
            raise
        with self._changed:
            if shards.role == SEARCH:
                self._record_duration(len(rows), time.monotonic() - started)
            shards.record_result(rows, simulated)
            self._busy.discard(worker)
            self._changed.notify_all()

    def _record_duration(self, count: int, seconds: float) -> None:
        if self.timeout:
            fitting = max(1, min(4 * count, int(count * self.timeout / 3 / seconds)))
            self._safe_size = fitting if fitting < count else max(fitting, self._safe_size)
