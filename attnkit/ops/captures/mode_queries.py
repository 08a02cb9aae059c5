"""Refuses a hook that asks torch for a mode which its trace sets, and so would be told what is not true of the call."""

from __future__ import annotations

import contextlib
from types import FrameType
from typing import Any

import torch

from attnkit._context import profiling
from attnkit.dsl.builder import fail
from attnkit.dsl.ir import Origin
from attnkit.ops.captures.usage import package_of

_QUERIES = (torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.is_autocast_enabled)


def refusing_mode_queries() -> contextlib.AbstractContextManager[None]:
    """Only this thread's profile hook sees such a call."""
    return profiling(_watch)


def _watch(frame: FrameType, event: str, function: Any) -> None:
    if event == "c_call" and function in _QUERIES and package_of(frame.f_globals.get("__name__")):
        raise fail(
            f"one trace of a hook serves every mode, so torch.{function.__name__} cannot be answered. "
            "Use a module's `training`, or pass the answer in `inputs`.",
            Origin(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_qualname),
        )
