"""Components by the `kind` that blueprint files call them."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from attnkit._errors import InvalidConfig

T = TypeVar("T")

TRAITS = ("score", "mask", "state", "reader", "writer", "tile", "partitioner", "stage", "memory", "schedule", "batch")
_KINDS: dict[str, dict[str, Any]] = {trait: {} for trait in TRAITS}


def register(trait: str, kind: str) -> Callable[[T], T]:
    """A decorator that lets blueprint files name a component, as in `@register("score", "softcap")`."""
    if trait not in _KINDS:
        raise InvalidConfig(f"unknown trait {trait!r}. Use one of: {', '.join(TRAITS)}.")

    def decorate(component: T) -> T:
        _KINDS[trait][kind.lower()] = component
        return component

    return decorate


def load_standard_components() -> None:
    """Have the standard library register itself. It is found by name, as it sits above this package."""
    importlib.import_module("attnkit.components")


def kinds(trait: str) -> dict[str, Any]:
    """The registered components of a trait."""
    load_standard_components()
    return _KINDS[trait]
