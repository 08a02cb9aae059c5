"""Notices a `torch.autograd.Function` in traced code. Its forward can be traced, but its backward would be ignored."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from attnkit._context import profiling
from attnkit.dsl.builder import fail
from attnkit.ops.captures.usage import package_of

_APPLY = torch.autograd.Function.apply.__func__.__code__  # type: ignore[attr-defined]


def calls_under_way() -> int:
    """How many calls of `apply` enclose the caller."""
    return sum(frame.f_code is _APPLY for frame, _ in traceback.walk_stack(sys._getframe()))


def refusal() -> Exception:
    """The error, at the user's present line."""
    return fail(
        "a torch.autograd.Function cannot be differentiated here: its backward would be ignored. Call plain torch "
        "functions; for a straight-through gradient, write x + (f(x) - x).detach()."
    )


def watching(notice: Callable[[Any], None]) -> contextlib.AbstractContextManager[None]:
    """Give `notice` the result of each. One that returns its argument, as gradient reversal does, traces no operation.

    Only this thread's profile hook sees such a call. It slows tracing, so it is set only if such a class could be
    called.
    """
    if not any(package_of(each.__module__) for each in torch.autograd.Function.__subclasses__()):
        return contextlib.nullcontext()

    def watch(frame: FrameType, event: str, result: Any) -> None:
        # By its return, any operation within it has been noticed on a more exact line.
        if frame.f_code is _APPLY and event == "return" and result is not None:
            notice(result)

    return profiling(watch)
