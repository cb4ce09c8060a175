"""The CPU cores, threads and memory that this process may use."""

import os
import resource
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from threadpoolctl import threadpool_limits

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
)


def count_cores() -> int:
    """Return the core count allowed by CPU affinity, the cgroup quota, OMP_NUM_THREADS and NUMBA_NUM_THREADS."""
    from joblib import cpu_count

    limits = (os.environ.get(name, "") for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"))
    return max(1, min([cpu_count(), *(int(each) for each in limits if each.isdecimal())]))


def count_fitting_processes(fraction: float) -> int:
    """Return how many processes of this one's peak size fit in `fraction` of the host's or cgroup's memory."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # no such file, or "max"
            memory = min(memory, int(Path("/sys/fs/cgroup", limit).read_text()))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return int(fraction * memory / peak)


def get_thread_variables(threads: int) -> dict[str, str]:
    """Return the environment variables that limit a new process's libraries to `threads` threads."""
    return dict.fromkeys(_THREAD_VARIABLES, str(threads))


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Limit the libraries that this process has loaded to one thread within the block."""
    with ExitStack() as restore:
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        if numba := sys.modules.get("numba"):
            restore.callback(setattr, numba.config, "NUMBA_NUM_THREADS", numba.config.NUMBA_NUM_THREADS)
            numba.config.NUMBA_NUM_THREADS = 1
        restore.enter_context(threadpool_limits(1))
        yield
