"""Drop-ins for the attention functions of PyTorch, FlashAttention-2 and Transformers."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attnkit.compat import flash_attn
    from attnkit.compat.flex import create_block_mask, flex_attention
    from attnkit.compat.sdpa import scaled_dot_product_attention

# `transformers` is left out so that a star import does not need that package.
__all__ = ["create_block_mask", "flash_attn", "flex_attention", "scaled_dot_product_attention"]

_HOMES = {"create_block_mask": "flex", "flex_attention": "flex", "scaled_dot_product_attention": "sdpa"}
_MODULES = ("flash_attn", "transformers")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
