"""Lets a dense reference run components on whole tensors, by standing in for the tile language's functions."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

stand_ins: contextvars.ContextVar[Mapping[str, Callable[..., Any]] | None] = contextvars.ContextVar(
    "attnkit_stand_ins", default=None
)
"""By qualified name. None while kernels are traced."""


def replaceable(function: Callable[P, R]) -> Callable[P, R]:
    """Call the function's stand-in, while there are stand-ins."""

    @functools.wraps(function)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
        table = stand_ins.get()
        return (function if table is None else table[function.__qualname__])(*args, **kwargs)

    return dispatch
