"""Changes a setting of this thread or task, for a block."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    """Set a context variable, as `ContextVar.set` itself can from Python 3.14 on."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def profiling(hook: Callable[..., None]) -> Iterator[None]:
    """Set the profile hook, but never in place of a profiler's."""
    with contextlib.ExitStack() as stack:
        if not sys.getprofile():
            stack.callback(sys.setprofile, None)
            sys.setprofile(hook)
        yield
