"""Distributes evaluation over processes or a Ray cluster, with the same results as in one process."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from falsifier.core.devices import Device
from falsifier.core.system import SupportsPreflight
from falsifier.errors import InputError
from falsifier.runs.evaluator import Evaluator, Role, SimulationResult
from falsifier.runs.validation import validate_integer, validate_number
from falsifier.space import Scenes

if TYPE_CHECKING:
    from falsifier.runs.worker_pool import WorkerPool

MAX_WORKERS = 1024  # the most scenes that a batch has


@dataclass(frozen=True)
class WorkerConfig:
    """How a worker builds its copy of the evaluator."""

    factory: Callable[[], Evaluator]  # is pickled, and called in the worker
    is_replicable: bool = False  # small and stateless, so workers may be started by default
    device: str = "auto"


@dataclass(frozen=True, eq=False)
class _ParallelEvaluator(Evaluator):
    pool: WorkerPool
    in_block: list[bool] = field(default_factory=lambda: [True])

    def preflight(self) -> None:
        """The check runs user code in the driver, so first test the nominal scene on a worker."""
        checks = isinstance(self.system, SupportsPreflight) and getattr(self.system, "has_preflight", True)
        if checks and (not self.in_block or self.pool.probe_scenes(self.space.nominal())):
            super().preflight()

    def simulate_batch(self, role: Role, scenes: Scenes, has_trace: bool, keep_traces: bool) -> SimulationResult:
        if self.in_block:
            return self.pool.simulate_batch(role, scenes, has_trace, keep_traces)
        if not (self.pool.timeout or self.pool.loss_count):
            return self.pool.subject.simulate_batch(role, scenes, has_trace, keep_traces)
        with closing(self.pool):  # in this process, a scene might hang or kill it
            return self.pool.simulate_batch(role, scenes, has_trace, keep_traces)


@contextmanager
def use_workers(
    subject: Evaluator,
    *,
    workers: int | None = None,
    ray: str | None = None,
    timeout: float | None = None,
    episodes: int | None = None,
    config: WorkerConfig | None = None,
) -> Iterator[Evaluator]:
    """Distribute an evaluator's simulations over workers within a `with` block.

    Args:
        subject: The evaluator.
        workers: The process count, as in `falsify`.
        ray: The cluster address, as in `falsify`.
        timeout: The limit per episode in seconds, as in `falsify`.
        episodes: The expected episode count, from which the default worker count is chosen.
        config: How a worker builds its evaluator. By default `subject` is pickled.

    Yields:
        An evaluator with the same results as `subject`.

    Raises:
        InputError: `workers`, `ray` or `timeout` is invalid.
    """
    workers = None if workers is None else validate_integer("workers", workers)
    timeout = None if timeout is None else validate_number("timeout", timeout)
    if workers and workers > MAX_WORKERS:
        raise InputError(f"workers must be at most {MAX_WORKERS}, not {workers}.")
    if ray is not None and not (isinstance(ray, str) and ray):
        raise InputError(f"ray must be 'local', 'auto' or the address of a cluster's head, HOST:PORT, not {ray!r}.")
    config = config or WorkerConfig(partial(Evaluator, subject.system, subject.space, subject.rulebook))
    pool = _create_pool(subject, config, workers, ray, timeout, episodes)
    if pool is None:
        yield subject
        return
    parallel = _ParallelEvaluator(subject.system, subject.space, subject.rulebook, pool)
    try:
        yield parallel
    finally:
        parallel.in_block.clear()
        pool.close()


def _create_pool(
    subject: Evaluator,
    config: WorkerConfig,
    workers: int | None,
    ray: str | None,
    timeout: float | None,
    episodes: int | None,
) -> WorkerPool | None:
    if not (ray or timeout) and (workers == 1 or (workers is None and not config.is_replicable)):
        return None
    from falsifier.runs import host_resources
    from falsifier.runs.adaptive_pool import MEMORY_FRACTION, AdaptiveWorkerPool
    from falsifier.runs.processes import open_local_backend
    from falsifier.runs.worker_pool import WorkerPool

    if ray:
        from falsifier.runs.cluster import open_cluster

        gpu = (device := Device(config.device)).is_cuda or (device.is_auto and "torch" in sys.modules)
        return WorkerPool(subject, config.factory, partial(open_cluster, ray, workers, gpu), timeout)
    cores = host_resources.count_cores()
    if workers is None and not timeout:
        return AdaptiveWorkerPool(subject, config.factory, episodes) if cores > 1 else None
    if workers is None:
        workers = (
            max(1, min(cores, 8, host_resources.count_fitting_processes(MEMORY_FRACTION) - 1))
            if config.is_replicable
            else 1
        )
    return WorkerPool(subject, config.factory, partial(open_local_backend, workers, max(1, cores // workers)), timeout)
