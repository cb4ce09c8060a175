"""The protocol between the driver and a worker, which is a local or remote process that holds an evaluator."""

from __future__ import annotations

import io
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FunctionType, ModuleType
from typing import Any, Protocol

import cloudpickle

from falsifier.core.system import SupportsWarmUp
from falsifier.errors import FalsifierError, InputError, SystemUnderTestError
from falsifier.runs.evaluator import Evaluator, wrap_startup_errors

EvaluatorFactory = Callable[[], Evaluator]  # builds the subject in a worker


class WorkerLostError(Exception):
    """The worker exited or became unusable. The message gives the cause."""


class WorkerTimeoutError(WorkerLostError):
    """The worker did not reply within the timeout."""


class Worker(Protocol):
    """The driver's end of a worker."""

    def send_request(self, request: bytes, timeout: float | None) -> bytes:
        """Return the reply of `WorkerServer.handle_request`. Raises `WorkerLostError` if the worker exits or times
        out.
        """

    def stop_worker(self, *, graceful: bool) -> None:
        """May be called from another thread than `send_request`, and more than once."""


def call_worker(worker: Worker, method: str, *arguments: Any, seconds: float | None = None) -> Any:
    """Call `method` of the worker's `WorkerServer`, and return its result or raise its exception."""
    value, error = pickle.loads(worker.send_request(pickle.dumps((method, arguments)), seconds))
    if error:
        raise error
    return value


class WorkerServer:
    """Handles requests in the worker process."""

    _subject: Evaluator

    def handle_request(self, request: bytes) -> bytes:
        method, arguments = pickle.loads(request)
        try:
            with wrap_startup_errors():
                return cloudpickle.dumps((getattr(self, method)(*arguments), None))
        except FalsifierError as error:
            kind = InputError if isinstance(error, InputError) else SystemUnderTestError
            return pickle.dumps((None, kind(str(error))))
        except KeyboardInterrupt:
            return pickle.dumps((None, KeyboardInterrupt()))
        finally:
            sys.stdout.flush()  # a worker may be killed at any time

    def load_system(self, factory: bytes, directory: str, path: list[str], argv: list[str]) -> None:
        with suppress(OSError):  # a node of a cluster may lack the driver's working directory
            os.chdir(directory)
        sys.path[:], sys.argv[:] = [*path, *(each for each in sys.path if each not in path)], argv
        self._subject = pickle.loads(factory)()

    def simulate_shard(self, *arguments: Any) -> Any:
        return self._subject.simulate_batch(*arguments)

    def compile_system(self) -> None:
        """Compile the kernels, which may take minutes, by rendering one frame without a model or controller."""
        assert isinstance(self._subject.system, SupportsWarmUp)
        with suppress(Exception):
            self._subject.system.compile_kernels(self._subject.space.nominal())

    def run_warm_up(self) -> None:
        self._subject.evaluate_scenes(self._subject.space.nominal())

    def confirm_alive(self) -> None:
        pass


def serialise_factory(factory: EvaluatorFactory) -> tuple[Any, ...]:
    """Return the arguments of `WorkerServer.load_system`. Raises InputError if `factory` cannot be pickled."""
    with io.BytesIO() as file, ExitStack() as registered:
        try:
            _Pickler(file, registered).dump(factory)
        except Exception as error:
            raise InputError(
                f"The system cannot be sent to a worker: {type(error).__name__}: {error}. Open connections and the "
                "like inside the system, or put it in a scenario file, which each worker loads for itself."
            ) from error
        return file.getvalue(), os.getcwd(), list(map(str, sys.path)), list(sys.argv)


class _Pickler(cloudpickle.Pickler):
    """cloudpickle copies what `__main__` defines. This also copies from other modules that a worker cannot import."""

    def __init__(self, file: io.BytesIO, registered: ExitStack) -> None:
        super().__init__(file)
        self._registered, self._seen = registered, {"__main__", *cloudpickle.list_registry_pickle_by_value()}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType | type | ModuleType):
            name = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if name not in self._seen and (module := sys.modules.get(name)) and module.__name__ == name:
                self._seen.add(name)
                if not _is_importable(module):
                    cloudpickle.register_pickle_by_value(module)
                    self._registered.callback(cloudpickle.unregister_pickle_by_value, module)
        return super().reducer_override(value)


def _is_importable(module: ModuleType) -> bool:
    if getattr(module.__spec__, "_initializing", False):
        return False  # importing it started this run, and would start another in each worker
    package = module.__name__.partition(".")[0]
    return any(finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
