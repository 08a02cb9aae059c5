"""Compiles GPU kernels on other threads while tracing goes on. The compilers do not hold the GIL."""

from __future__ import annotations

import contextvars
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from attnkit.backends.gpu import print_kernel
from attnkit.backends.source import KernelSource
from attnkit.dsl import Kernel
from attnkit.runtime.compilers import compile_source

_STARTED: weakref.WeakKeyDictionary[Kernel, tuple[KernelSource, Future[Any]]] = weakref.WeakKeyDictionary()


def start_compiling(kernel: Kernel) -> None:
    """Print a kernel, and start to put its machine code in the cache."""
    source, pool = print_kernel(kernel), ThreadPoolExecutor(1, "attnkit")
    _STARTED[kernel] = source, pool.submit(contextvars.copy_context().run, compile_source, source)
    pool.shutdown(wait=False)


def source_of(kernel: Kernel) -> KernelSource:
    """Its source, once any compilation that was started has ended."""
    if (started := _STARTED.pop(kernel, None)) is None:
        return print_kernel(kernel)
    started[1].result()
    return started[0]
