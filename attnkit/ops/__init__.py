"""PyTorch operators. Those beside attention itself are named here."""

from typing import TYPE_CHECKING

from attnkit._lazy import lazy_names

if TYPE_CHECKING:
    from attnkit.ops.matmul.operator import gemm
    from attnkit.ops.multi_token.module import MultiTokenAttention, multi_token_attention
    from attnkit.ops.quantisation.quantiser import Quantised, quantise
    from attnkit.ops.quantisation.sage import sage_attention
    from attnkit.ops.serving.block_lists import blocks_from_indices

__all__ = [
    "MultiTokenAttention",
    "Quantised",
    "blocks_from_indices",
    "gemm",
    "multi_token_attention",
    "quantise",
    "sage_attention",
]

__getattr__, __dir__ = lazy_names()
