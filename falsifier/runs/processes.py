"""Workers in local subprocesses.

Each worker is a new interpreter. A fork would share the driver's simulator connections and break its thread pools and
CUDA, and multiprocessing's spawn would import the user's main module again. Two libraries were tested as alternatives:

- loky 3.6 keeps per-worker state and does not import the main module. But one worker's SIGKILL fails the calls of all
  workers, and a timeout leaves the call running, so it needs one executor per worker and our supervision. Its workers
  share the driver's process group, and a blocked worker and its simulator keep running after the driver's SIGKILL.
- pebble 5.2 keeps per-worker state, has per-call timeouts and isolates a SIGKILL. But with spawn each worker imports
  the main module again, and a timeout leaves the worker's child processes running.
"""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection

from falsifier.runs.host_resources import get_thread_variables
from falsifier.runs.worker import Worker, WorkerLostError, WorkerServer, WorkerTimeoutError

_MAIN = "import sys; sys.path[:] = sys.argv[3:]; from falsifier.runs.processes import serve_requests; serve_requests()"
_EXIT_SECONDS = 5  # for the exit handlers of a user's code


@contextmanager
def open_local_backend(count: int, threads: int) -> Iterator[tuple[Callable[[], Worker], int]]:
    yield partial(SubprocessWorker, threads), count


class SubprocessWorker:
    """A worker that leads a process group, so SIGINT reaches only the driver, and its children are killed with it."""

    def __init__(self, threads: int) -> None:
        (driver_end, worker_end), (pipe_reader, pipe_writer) = socket.socketpair(), os.pipe()
        self._connection, self._liveness_pipe = Connection(driver_end.detach()), Connection(pipe_writer)
        self._stopping, self._stopped = threading.Lock(), False
        with worker_end, Connection(pipe_reader):
            descriptors = (worker_end.fileno(), pipe_reader)
            self._process = subprocess.Popen(
                [sys.executable, "-X", "faulthandler", "-c", _MAIN, *map(str, (*descriptors, *sys.path))],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | get_thread_variables(threads),
                start_new_session=True,
            )

    def send_request(self, request: bytes, timeout: float | None) -> bytes:
        started = time.monotonic()
        with suppress(EOFError, OSError):
            self._connection.send_bytes(request)
            # A forked child may keep the connection open after the worker exits, so also poll the process.
            while self._process.poll() is None:
                if self._connection.poll(min(timeout or 0.25, 0.25)):
                    return self._connection.recv_bytes()
                if timeout is not None and time.monotonic() - started > timeout:
                    raise WorkerTimeoutError(f"no reply from process {self._process.pid} within timeout={timeout} s")
        with suppress(subprocess.TimeoutExpired):
            status = self._process.wait(_EXIT_SECONDS)
            raise WorkerLostError(
                f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
            )
        raise WorkerLostError("it closed its connection")

    def stop_worker(self, *, graceful: bool) -> None:
        with self._stopping:
            if self._stopped:
                return
            try:
                if graceful:
                    with suppress(OSError, subprocess.TimeoutExpired):
                        self._connection.send_bytes(b"")
                        self._process.wait(_EXIT_SECONDS)
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
                self._stopped = True


def serve_requests() -> None:
    """The worker's main loop: handle requests until the driver sends an empty one or disconnects."""
    channel, pipe_reader = map(int, sys.argv[1:3])
    os.set_inheritable(channel, False)
    # Nothing is written to the pipe. When the driver exits, even by SIGKILL, the pipe closes, and Linux sends SIGIO to
    # this process group. Unlike a watchdog thread, that also terminates an episode that is blocked in C code.
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(pipe_reader, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(pipe_reader, fcntl.F_SETFL, os.O_ASYNC)
    connection, server = Connection(channel), WorkerServer()
    with suppress(EOFError, ConnectionError):
        while request := connection.recv_bytes():
            connection.send_bytes(server.handle_request(request))
