"""Attention kernels composed from components, emitted as HIP, CUDA and SIMD code."""

from typing import TYPE_CHECKING

from attnkit._errors import (
    AttnkitError,
    CompileError,
    InvalidConfig,
    InvalidInput,
    LaunchError,
    TraceError,
    Unavailable,
)
from attnkit._lazy import lazy_names

if TYPE_CHECKING:
    from attnkit.blueprint import Blueprint
    from attnkit.ops.attention import Attention, attention
    from attnkit.ops.modes import interpret, simulate
    from attnkit.ops.plan.mask_tables import reuse_block_tables
    from attnkit.ops.problem import Problem
    from attnkit.ops.ring.group import Ring
    from attnkit.ops.sequences import Packed, Paged, Selected, Slots
    from attnkit.ops.serving.append import append_kv
    from attnkit.ops.serving.merge import merge
    from attnkit.ops.serving.prepare import prepare_serving
    from attnkit.ops.top_k import TopK, top_k
    from attnkit.traits.row import KeySum, RowMax, RowSum

__version__ = "0.1.0"
__all__ = [
    "Attention",
    "AttnkitError",
    "Blueprint",
    "CompileError",
    "InvalidConfig",
    "InvalidInput",
    "KeySum",
    "LaunchError",
    "Packed",
    "Paged",
    "Problem",
    "Ring",
    "RowMax",
    "RowSum",
    "Selected",
    "Slots",
    "TopK",
    "TraceError",
    "Unavailable",
    "append_kv",
    "attention",
    "interpret",
    "merge",
    "prepare_serving",
    "reuse_block_tables",
    "simulate",
    "top_k",
]

__getattr__, __dir__ = lazy_names("ops")
