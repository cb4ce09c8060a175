"""Compiles numerical code with numba, so that one function serves the CPU and a CUDA kernel."""

import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba.extending import intrinsic, overload, register_jitable

_JIT_OPTIONS = {"fastmath": {"contract", "nsz", "nnan", "ninf", "arcp"}, "error_model": "numpy", "_nrt": False}


def jit_cached[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a CPU function that releases the GIL. It is cached beside its file or in the user's cache directory."""
    try:
        return cast(Function, numba.njit(cache=True, nogil=True)(function))
    except RuntimeError:  # neither directory is writable, as in many containers
        return cast(Function, numba.njit(nogil=True)(function))


def _convert_literals_to_float32[Function: Callable[..., Any]](function: Function) -> Function:
    """Convert the function's float literals to float32.

    numba types `0.5` as float64, which promotes every expression that uses it. That halves the SIMD lanes on a CPU,
    and is much slower on a GPU.
    """
    code = function.__code__
    constants = tuple(np.float32(constant) if type(constant) is float else constant for constant in code.co_consts)
    function.__code__ = code.replace(co_consts=constants)
    return function


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Register a float32 function that kernels can call. It is inlined so that loops vectorise."""
    return cast(Function, register_jitable(forceinline=True, **_JIT_OPTIONS)(_convert_literals_to_float32(function)))


def jit_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Register a float32 function that kernels can call, without forced inlining. Use it for functions with loops."""
    return cast(Function, register_jitable(**_JIT_OPTIONS)(_convert_literals_to_float32(function)))


def multiply_uint32(a: Any, b: Any) -> Any:
    """The low 32 bits of a * b. numba multiplies integers in 64 bits, which is several times slower in SIMD."""
    return np.uint32(int(a) * int(b) & 0xFFFFFFFF)


@intrinsic
def _emit_multiply(context: Any, a: Any, b: Any) -> Any:
    return numba.uint32(numba.uint32, numba.uint32), lambda context, builder, signature, values: builder.mul(*values)


@overload(multiply_uint32, jit_options={"forceinline": True})
def _overload_multiply(a, b):  # type: ignore[no-untyped-def]  # numba needs the same signature as the lambda's
    return lambda a, b: _emit_multiply(np.uint32(a), np.uint32(b))


def jit_cpu_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """A CPU entry point to `jit_inline` and `jit_function` functions. It releases the GIL, and is cached on disk.

    numba invalidates a cached function only when its own file changes, and would keep running stale copies of what it
    calls. It also fails on an index that names a renamed class. So the cache's name has a digest of the directory.
    """
    body = jit_function(function)

    def run_kernel(*arguments: Any) -> Any:
        return body(*arguments)

    digest = _hash_sources(Path(function.__code__.co_filename).parent)[:16]
    run_kernel.__qualname__ = f"{function.__module__}.{function.__name__}_{digest}"
    return cast(Function, jit_cached(run_kernel))


def jit_gpu_kernel(function: Callable[..., None]) -> Any:
    """A CUDA entry point to `jit_inline` and `jit_function` functions, launched as `function[grid, threads,
    stream](...)`.

    Its disk cache is keyed by its name. As in `jit_cpu_kernel`, the key includes a digest of the sources that it may
    call:
    those under the parent of its directory.
    """
    from numba import cuda

    function.__qualname__ += "_" + _hash_sources(Path(function.__code__.co_filename).parents[1])[:16]
    return cuda.jit(fastmath=True, cache=True)(_convert_literals_to_float32(function))


@cache
def _hash_sources(directory: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(directory.rglob("*.py")))).hexdigest()


def get_thread_count() -> int:
    """Return the number of kernel threads: the available cores, or NUMBA_NUM_THREADS if it is set."""
    return int(numba.config.NUMBA_NUM_THREADS)


@cache
def _get_thread_pool(pid: int) -> ThreadPoolExecutor:
    """Return the thread pool of process `pid`. A forked child does not inherit its parent's threads."""
    return ThreadPoolExecutor(get_thread_count(), thread_name_prefix="falsifier-kernel")


def run_on_all_cores(work: Callable[[int, int], None], count: int) -> None:
    """Call `work(first, stride)` once per thread, so that the calls together cover `range(count)`."""
    stride = min(get_thread_count(), count)
    futures = [_get_thread_pool(os.getpid()).submit(work, first, stride) for first in range(1, stride)]
    work(0, max(stride, 1))
    for future in futures:
        future.result()
