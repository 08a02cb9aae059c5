"""Drop-ins for the attention functions of PyTorch, FlashAttention and Transformers."""

from typing import TYPE_CHECKING

from attnkit._lazy import lazy_names

if TYPE_CHECKING:
    from attnkit.compat import flash_attn, flash_attn_interface
    from attnkit.compat._patch import patch
    from attnkit.compat.flex import create_block_mask, flex_attention
    from attnkit.compat.sdpa import scaled_dot_product_attention

# `transformers` is left out so that a star import does not need that package.
__all__ = [
    "create_block_mask",
    "flash_attn",
    "flash_attn_interface",
    "flex_attention",
    "patch",
    "scaled_dot_product_attention",
]

__getattr__, __dir__ = lazy_names("flash_attn", "flash_attn_interface", "transformers")
