"""A bounded cache whose hits take no lock."""

import contextlib
from typing import Any, TypeVar

T = TypeVar("T")


class Recent(dict[Any, T]):
    """A dictionary that forgets its oldest entries."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def keep(self, key: Any, value: T) -> T:
        """Remember a value, and return it."""
        self[key] = value
        if len(self) > self._limit:
            with contextlib.suppress(KeyError, RuntimeError):  # another thread got there first
                del self[next(iter(self))]
        return value
