"""FlashAttention-2's functions. Causal masks, windows and ALiBi line the last query up with the last key."""

from __future__ import annotations

import numbers
import operator
from typing import Any

import torch
from torch import Tensor

from attnkit._errors import InvalidInput, Unavailable
from attnkit.compat._flash_cache import appended, forward_only, rotated_columns
from attnkit.compat._flash_probabilities import with_probabilities
from attnkit.compat._flash_variants import flash_attention
from attnkit.compat._options import check_ranks, number, unstacked
from attnkit.ops.sequences import Packed, Paged

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_DENSE = "[batch, seq, heads, dim]"


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attend over [batch, seq, heads, dim]. `return_attn_probs` adds the LSE and, with dropout, the weights."""
    attend = flash_attention(dropout_p, causal, window_size, softcap, alibi_slopes is not None, deterministic)
    check_ranks(_DENSE, 4, q=q, k=k, v=v)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    inputs = None if alibi_slopes is None else {"alibi_slopes": alibi_slopes}
    scale = number("softmax_scale", softmax_scale)
    if not return_attn_probs:
        return attend.forward(q, k, v, inputs=inputs, scale=scale).transpose(1, 2)
    if dropout_p:
        out, lse, probabilities = with_probabilities(attend, (q, k, v), {"inputs": inputs, "scale": scale})
        return out.transpose(1, 2), lse, probabilities
    out, lse = attend.forward(q, k, v, inputs=inputs, scale=scale, return_lse=True)
    return out.transpose(1, 2), lse, out.new_empty(0)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with `kv` as [batch, seq, 2, heads, dim]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = unstacked("kv", kv, "batch", "seq")
    return flash_attn_func(q, k, v, *options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with `qkv` as [batch, seq, 3, heads, dim]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = unstacked("qkv", qkv, "batch", "seq")
    return flash_attn_func(q, k, v, *options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attend over [total, heads, dim]; the LSE is [heads, total]. With `block_table`, k and v are pages."""
    attend = flash_attention(dropout_p, causal, window_size, softcap, alibi_slopes is not None, deterministic)
    sequences: Packed | Paged = Packed(cu_seqlens_q, cu_seqlens_k)
    if cu_seqlens_q.is_cpu and not torch.compiler.is_dynamo_compiling():
        _check_longest("max_seqlen_q", max_seqlen_q, cu_seqlens_q)
        _check_longest("max_seqlen_k", max_seqlen_k, cu_seqlens_k)
    if block_table is not None:
        sequences = Paged(block_table, cu_seqlens_k.diff(), cu_seqlens_q)
    inputs = None if alibi_slopes is None else {"alibi_slopes": alibi_slopes}
    scale = number("softmax_scale", softmax_scale)
    if return_attn_probs and dropout_p:
        if not isinstance(sequences, Packed):
            raise Unavailable("return_attn_probs: with dropout, it takes no block_table. Gather the pages first.")
        given = {"inputs": inputs, "scale": scale}
        out, lse, probabilities = with_probabilities(attend, (q, k, v), given, sequences, max_seqlen_q, max_seqlen_k)
        return out, lse.T, probabilities

    def call() -> Any:
        return attend.forward(q, k, v, inputs=inputs, scale=scale, sequences=sequences, return_lse=return_attn_probs)

    result = call() if block_table is None else forward_only(call, (q, k, v, alibi_slopes))
    return (result[0], result[1].T, q.new_empty(0)) if return_attn_probs else result


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with `kv` as [total, 2, heads, dim]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = unstacked("kv", kv, "total")
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with `qkv` as [total, 3, heads, dim]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = unstacked("qkv", qkv, "total")
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` into the caches at `cache_seqlens`, which is left as it is, and attend over the result.

    Only the queries and the new keys are rotated.
    """
    check_ranks(_DENSE, 4, q=q)
    cache = cache_leftpad is not None, rotated_columns(rotary_cos, rotary_sin, k), rotary_interleaved
    attend = flash_attention(0.0, causal, window_size, softcap, alibi_slopes is not None, False, 0, (), *cache)

    def step() -> Any:
        places = cache_seqlens, cache_batch_idx, cache_leftpad, block_table
        pages, inputs = appended(q.shape[0], (k_cache, v_cache), (k, v), (rotary_cos, rotary_sin, cache[2]), *places)
        return attend.forward(
            q.transpose(1, 2),
            k_cache,
            v_cache,
            inputs=inputs if alibi_slopes is None else {**inputs, "alibi_slopes": alibi_slopes},
            scale=number("softmax_scale", softmax_scale),
            return_lse=return_softmax_lse,
            sequences=pages,
            num_splits=num_splits or None,
        )

    result = forward_only(step, (q, k_cache, v_cache, k, v, alibi_slopes))
    return (result[0].transpose(1, 2), result[1]) if return_softmax_lse else result.transpose(1, 2)


def _check_longest(name: str, bound: Any, offsets: Tensor) -> None:
    """Kernels need no bound, but FlashAttention would cut sequences short at a false one."""
    values = offsets.tolist()
    longest = max(map(operator.sub, values[1:], values), default=0)
    if not isinstance(bound, (int, Tensor, numbers.Integral)) or bound < longest:
        raise InvalidInput(f"{name}: expected an integer of at least {longest}, the longest length; got {bound!r}.")
