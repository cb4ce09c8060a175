"""Workers on a Ray cluster. Only `restrict_to_loopback`, for ray="local", uses private names of Ray."""

import logging
import math
import os
import secrets
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

from falsifier.errors import InputError, format_install_hint
from falsifier.runs.host_resources import get_thread_variables
from falsifier.runs.worker import Worker, WorkerLostError, WorkerServer, WorkerTimeoutError

try:
    import ray
except ImportError:
    raise InputError(f"--ray needs Ray. {format_install_hint('ray')}") from None

LOCAL = "local"
_OBJECT_STORE_BYTES = 256 << 20  # only scenes and results pass through it; Ray would reserve 30% of the memory


@contextmanager
def restrict_to_loopback() -> Iterator[dict[str, Any]]:
    """Yield the arguments for a Ray node that, if started within this block, uses only the loopback interface."""
    from ray._private import authentication_test_utils, node, ray_constants

    variables = {
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Other users of this machine can reach loopback too. An explicit token is not written to disk.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    with ExitStack() as stack:
        stack.callback(authentication_test_utils.reset_auth_token_state)
        stack.callback(os.environ.update, os.environ.copy())
        stack.callback(os.environ.clear)
        os.environ.update(variables)
        os.environ.pop("RAY_REDIS_ADDRESS", None)
        authentication_test_utils.reset_auth_token_state()
        # Otherwise Ray detects its address with a socket to a public one, and then listens on every interface.
        _override_attribute(stack, ray_constants, "ENABLE_RAY_CLUSTER", False)
        # The dashboard process starts even if it is disabled, and queries the metadata services of three clouds.
        # No public option prevents that. The autoscaler (`start_monitor`) has no function on a single node.
        for process in ("start_api_server", "start_monitor"):
            _override_attribute(stack, node.Node, process, lambda *arguments, **options: None)
        yield {
            "include_dashboard": False,
            "resources": {"TPU": 0},  # to describe a TPU that it finds, Ray asks the metadata service
            "object_store_memory": _OBJECT_STORE_BYTES,
        }


def _override_attribute(stack: ExitStack, owner: object, name: str, value: object) -> None:
    """Set an attribute until `stack` closes. Raises AttributeError if this version of Ray does not have it."""
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextmanager
def open_cluster(address: str, count: int | None, gpu: bool) -> Iterator[tuple[Callable[[], Worker], int]]:
    """Connect to Ray, and yield a worker factory and the worker count: by default one per GPU, or per CPU."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            _connect_cluster(address, stack)
        elif address != "auto":
            raise InputError('This program has already connected to Ray. Pass ray="auto" to use that cluster.')
        resources = ray.cluster_resources()
        gpus = int(resources.get("GPU", 0)) if gpu else 0
        count = count or gpus or max(1, int(resources.get("CPU", 0)))
        gpu_fraction = math.floor(1000 / math.ceil(count / gpus)) / 1000 if gpus else 0
        options = {"num_cpus": 1, "num_gpus": gpu_fraction, "runtime_env": {"env_vars": get_thread_variables(1)}}
        yield partial(RayWorker, ray.remote(WorkerServer).options(**options)), count


def _connect_cluster(address: str, stack: ExitStack) -> None:
    options: dict[str, Any] = {"logging_level": logging.ERROR}
    if address == LOCAL:
        options |= stack.enter_context(restrict_to_loopback())
        options["_temp_dir"] = stack.enter_context(TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True))
    if threading.current_thread() is threading.main_thread():  # Ray replaces this handler, and never restores it
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
    stack.callback(ray.shutdown)
    try:
        ray.init(address, **options)
    except Exception as error:
        raise InputError(f"Cannot use Ray at {address!r}: {error}") from error


class RayWorker:
    """A worker in a Ray actor. The worker pool restarts it, and Ray does not."""

    def __init__(self, actor_class: Any) -> None:
        self._actor = actor_class.remote()

    def send_request(self, request: bytes, timeout: float | None) -> bytes:
        try:
            return ray.get(self._actor.handle_request.remote(request), timeout=timeout)
        except ray.exceptions.GetTimeoutError:
            raise WorkerTimeoutError(f"no reply within timeout={timeout} s") from None
        except ray.exceptions.RayError as error:
            raise WorkerLostError(" ".join(str(error).split())) from None

    def stop_worker(self, *, graceful: bool) -> None:
        ray.kill(self._actor)
