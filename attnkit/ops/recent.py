"""A bounded cache whose hits take no lock."""

import contextlib
from collections.abc import Hashable
from typing import TypeVar

T = TypeVar("T")


class Recent(dict[Hashable, T]):
    """A dictionary that forgets its oldest entries."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def keep(self, key: Hashable, value: T) -> T:
        """Remember a value, and return it."""
        self[key] = value
        if len(self) > self._limit:
            with contextlib.suppress(KeyError, RuntimeError):  # another thread got there first
                del self[next(iter(self))]
        return value
