"""Runs one function on several threads.

Torch's OpenMP workers spin for a while after each of its operators, and would compete with a second pool for the
cores. So kernels run on those workers wherever that is possible.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from attnkit.runtime.cpu_compiler import EntryPoint

_FORKED_WITHOUT_EXEC = 0x40
"""Linux's PF_FORKNOEXEC."""
_IMPORTING_PROCESS = os.getpid()


def run_on_threads(entry: EntryPoint, job: Any, threads: int) -> None:
    """Have this thread and `threads - 1` others call the entry point, and wait for them."""
    if parallel := _openmp():
        parallel(entry.address, job, threads, 0)
        return
    helpers = [_pool().submit(entry.call, job) for _ in range(threads - 1)]
    try:
        entry.call(job)
    finally:
        # No cube is left by now, so a helper that has not started has nothing to do.
        for helper in helpers:
            if not helper.cancel():
                helper.result()


@functools.cache
def _openmp() -> Callable[..., None] | None:
    """GOMP_parallel in torch's OpenMP runtime. GNU's, LLVM's and Intel's all export it."""
    # After a fork, GNU's runtime waits for ever for the workers that the parent had.
    if os.getpid() != _IMPORTING_PROCESS or _forked():
        return None
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes, parallel.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return parallel


def _forked() -> bool:
    """Whether Linux says that this process is a fork, perhaps made before this module was imported."""
    status = Path("/proc/self/stat")
    return status.exists() and bool(int(status.read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "attnkit")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_openmp.cache_clear)
    os.register_at_fork(after_in_child=_pool.cache_clear)
