"""PyTorch operators. Those beside attention itself are named here."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attnkit.ops.matmul import gemm
    from attnkit.ops.multi_token import MultiTokenAttention, multi_token_attention

__all__ = ["MultiTokenAttention", "gemm", "multi_token_attention"]

# Each is imported when it is first used.
_HOMES = {"MultiTokenAttention": "multi_token", "gemm": "matmul", "multi_token_attention": "multi_token"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'attnkit.ops' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"attnkit.ops.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
