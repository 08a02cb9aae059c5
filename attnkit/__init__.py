"""Attention kernels composed from components, emitted as HIP, CUDA and SIMD code."""

import importlib
from typing import TYPE_CHECKING, Any

from attnkit._errors import (
    AttnkitError,
    CompileError,
    InvalidConfig,
    InvalidInput,
    LaunchError,
    TraceError,
    Unavailable,
)

if TYPE_CHECKING:
    from attnkit.blueprint import Blueprint
    from attnkit.ops.attention import Attention, attention
    from attnkit.ops.block_tables import reuse_block_tables
    from attnkit.ops.modes import interpret, simulate
    from attnkit.ops.problem import Problem

__version__ = "0.1.0"
__all__ = [
    "Attention",
    "AttnkitError",
    "Blueprint",
    "CompileError",
    "InvalidConfig",
    "InvalidInput",
    "LaunchError",
    "Problem",
    "TraceError",
    "Unavailable",
    "attention",
    "interpret",
    "reuse_block_tables",
    "simulate",
]

# Importing torch takes seconds, so these names are resolved when they are first used.
_HOMES = {
    "Attention": "ops.attention",
    "Blueprint": "blueprint",
    "Problem": "ops.problem",
    "attention": "ops.attention",
    "interpret": "ops.modes",
    "reuse_block_tables": "ops.block_tables",
    "simulate": "ops.modes",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'attnkit' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"attnkit.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
