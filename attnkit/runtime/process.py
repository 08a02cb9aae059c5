"""This process: the libraries that it has loaded, and what forks and Ctrl-C ask of code that must not be cut short."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def fork_waits_for() -> threading.RLock:
    """A lock that a fork first acquires, so that no child inherits it held, or what it guards half changed."""
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def undisturbed(function: Callable[[], T]) -> T:
    """Call a function on a thread that signals do not reach. Ctrl-C ends the wait, and lets the function finish."""
    pool = ThreadPoolExecutor(1, "attnkit")
    try:
        outcome = pool.submit(function)
    except RuntimeError:  # the interpreter is closing, or the system has no thread to spare
        return function()
    while not wait([outcome], 0.1).done:  # an endless wait would miss a signal that came just as it began
        pass
    pool.shutdown()
    return outcome.result()


def loaded_libraries(prefix: str) -> list[Path]:
    """Those whose file names start with this. Only Linux tells."""
    maps = Path("/proc/self/maps")
    lines = maps.read_bytes().splitlines() if os.access(maps, os.R_OK) else []
    paths = {Path(os.fsdecode(line.split(maxsplit=5)[-1])) for line in lines}
    return sorted(path for path in paths if path.name.startswith(prefix))
