"""Runs one function on several threads.

Torch's OpenMP workers spin for a while after each of its operators, and would compete with a second pool for the
cores. So kernels run on those workers wherever that is possible.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from attnkit.runtime import torch_private
from attnkit.runtime.cpu_compiler import EntryPoint

_FORKED_WITHOUT_EXEC = 0x40
"""Linux's PF_FORKNOEXEC."""
_IMPORTING_PROCESS = os.getpid()


def run_on_threads(entry: EntryPoint, job: Any, threads: int) -> None:
    """Have this thread and `threads - 1` others call the entry point, and wait for them."""
    if parallel := _openmp():
        parallel(entry.address, job, threads, 0)
        return
    turns, over = [threading.Lock() for _ in range(threads - 1)], threading.Event()

    def assist(turn: threading.Lock) -> None:
        with turn:
            if not over.is_set():
                entry.call(job)

    try:
        with contextlib.suppress(RuntimeError):  # if no helper can start, this thread takes every cube
            for turn in turns:
                _pool().submit(assist, turn)
        entry.call(job)
    finally:
        _wait_out(turns, over)


def _wait_out(turns: Sequence[threading.Lock], over: threading.Event) -> None:
    """Return once no helper runs, or ever will. Ctrl-C has to wait too, or it would free tensors that are in use."""
    interruption = None
    while True:
        try:
            over.set()
            for turn in turns:
                with turn:
                    pass
            break
        except BaseException as error:
            interruption = error
    if interruption is not None:
        raise interruption


@functools.cache
def _openmp() -> Callable[..., None] | None:
    """GOMP_parallel in torch's OpenMP runtime. GNU's, LLVM's and Intel's all export it."""
    # After a fork, GNU's runtime waits for ever for the workers that the parent had.
    if os.getpid() != _IMPORTING_PROCESS or _forked():
        return None
    parallel = getattr(ctypes.CDLL(torch_private.EXTENSION), "GOMP_parallel", None)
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


os.register_at_fork(after_in_child=_openmp.cache_clear)
os.register_at_fork(after_in_child=_pool.cache_clear)
