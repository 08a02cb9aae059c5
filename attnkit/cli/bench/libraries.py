"""aiter and FlashAttention, as peers on ROCm. Each is imported at its first call, so that a broken one stops nothing.

Their results are checked as ours are: a release that reads its arguments differently then gets no figure.
"""

import importlib
import importlib.util
from functools import partial
from typing import Any

import torch
from torch import Tensor

import attnkit as ak
from attnkit.cli.bench.contest import Contender
from attnkit.cli.bench.reference import Formula, causal
from attnkit.cli.bench.settings import Settings

_MODULES = {"aiter": "aiter", "FlashAttention": "flash_attn"}
_PARTITION = 256
"""The keys of one split in aiter's paged attention."""


def dense_peers(settings: Settings, is_causal: bool) -> list[Contender]:
    """`flash_attn_func`, with its gradients."""

    def attend(name: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # aiter's backward pass needs the LSE, and is by default deterministic, which rules out its assembly.
        options = {"return_lse": True} if name == "aiter" and q.requires_grad else {}
        given = (x.transpose(1, 2) for x in (q, k, v))
        result = _library(name).flash_attn_func(*given, causal=is_causal, deterministic=False, **options)
        return (result[0] if options else result).transpose(1, 2)

    formula = Formula(mask=causal if is_causal else None)
    return [Contender(name, partial(attend, name), formula, ours=False) for name in _installed(settings)]


def packed_peers(settings: Settings, offsets: Tensor, longest: int) -> list[Contender]:
    """Causal `flash_attn_varlen_func`."""

    def attend(name: str, *given: Tensor) -> Tensor:
        return _library(name).flash_attn_varlen_func(*given, offsets, offsets, longest, longest, causal=True)

    return [Contender(name, partial(attend, name)) for name in _installed(settings)]


def decoding_peers(settings: Settings, k_pages: Tensor, v_pages: Tensor, paged: ak.Paged) -> list[Contender]:
    """FlashAttention on the contiguous cache that it is called with, and aiter on the same keys in these pages."""
    starts = torch.arange(len(paged.kv_lens) + 1, dtype=torch.int32, device=settings.device)
    one = torch.ones(1, dtype=torch.float32, device=settings.device)

    def flash(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        given = (x.transpose(1, 2) for x in (q, k, v))
        return _library("FlashAttention").flash_attn_with_kvcache(*given, cache_seqlens=paged.kv_lens).transpose(1, 2)

    def aiter(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        (batch, heads, _, head_dim), length = q.shape, k.shape[2]
        # Each split leaves its output, and its maximum and its sum in float32.
        size = batch * heads * -(-length // _PARTITION) * (head_dim * q.itemsize + 8)
        out, workspace = q.new_empty(batch, heads, head_dim), q.new_empty(size, dtype=torch.uint8)
        _library("aiter").paged_attention_v1(
            *(out, workspace, q[:, :, 0], k_pages, v_pages, head_dim**-0.5),
            block_tables=paged.block_table,
            cu_query_lens=starts,
            context_lens=paged.kv_lens,
            max_context_len=length,
            alibi_slopes=None,
            kv_cache_dtype="auto",
            kv_cache_layout="NHD",
            logits_soft_cap=0.0,
            k_scale=one,
            v_scale=one,
            partition_size=_PARTITION,
        )
        return out[:, :, None]

    calls = {"aiter": aiter, "FlashAttention": flash}
    return [Contender(name, calls[name], Formula(), ours=False) for name in _installed(settings)]


def _installed(settings: Settings) -> list[str]:
    return [name for name, module in _MODULES.items() if settings.hip and importlib.util.find_spec(module)]


def _library(name: str) -> Any:
    return importlib.import_module(_MODULES[name])
