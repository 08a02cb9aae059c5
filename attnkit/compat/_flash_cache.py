"""FlashAttention's step over a cache, which versions 2 and 3 share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from attnkit._errors import InvalidInput
from attnkit.compat._options import check_ranks
from attnkit.ops.call.describe import LONGEST_SEQUENCE
from attnkit.ops.plan.autograd import Final
from attnkit.ops.sequences import Paged, check_indices
from attnkit.ops.serving.append import append_kv

_NO_BACKWARD = "attention over a cache has no backward pass. Train on dense or packed keys and values."


def appended(
    batch: int,
    caches: tuple[Tensor, Tensor],
    new: tuple[Tensor | None, Tensor | None],
    rotary: tuple[Tensor | None, Tensor | None, bool],
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    table: Tensor | None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_new: Tensor | None = None,
) -> tuple[Paged, dict[str, Any]]:
    """Store any new keys and values. The result says where the sequences then lie, and what attention must be given."""
    (k_cache, v_cache), (k, v), (cos, sin, interleaved) = caches, new, rotary
    check_ranks("[batch, seq, heads, dim]", 4, k_cache=k_cache, v_cache=v_cache)
    inputs: dict[str, Any] = {}
    if k is not None or v is not None:
        dense = cu_seqlens_new is None
        check_ranks("[batch, seq, heads, dim]" if dense else "[total, heads, dim]", 3 + dense, k=k, v=v)
        if cache_seqlens is None:
            raise InvalidInput("cache_seqlens: it says where k and v go, so it must be given with them.")
    if cache_leftpad is not None:
        inputs["cache_leftpad"] = _per_sequence("cache_leftpad", cache_leftpad, batch)
    if table is not None:
        check_indices("block_table", table, 2)
    if cache_batch_idx is not None:
        if table is not None:
            raise InvalidInput("cache_batch_idx: it cannot be given with block_table. Index the table's rows instead.")
        table = _per_sequence("cache_batch_idx", cache_batch_idx, batch).unsqueeze(1)
    if cache_seqlens is None:
        cache_seqlens = k_cache.shape[1] * (1 if table is None else table.shape[-1])
    if isinstance(cache_seqlens, int):
        if not 0 <= cache_seqlens <= LONGEST_SEQUENCE:
            raise InvalidInput(f"cache_seqlens: expected a length from 0 to {LONGEST_SEQUENCE}; got {cache_seqlens}.")
        cache_seqlens = torch.full((batch,), cache_seqlens, dtype=torch.int32, device=k_cache.device)
    lengths = _per_sequence("cache_seqlens", cache_seqlens, batch)
    if cos is not None:
        inputs.update(rotary_cos=cos, rotary_sin=sin, rotary_start=lengths)
    if k is not None and v is not None:
        if cu_seqlens_new is None:
            k, v, lengths = k.transpose(1, 2), v.transpose(1, 2), lengths + k.shape[1]
        else:
            lengths = lengths + cu_seqlens_new.diff()
        append_kv(k, v, *caches, Paged(table, lengths, cu_seqlens_new), cos=cos, sin=sin, interleaved=interleaved)
    return Paged(table, lengths, cu_seqlens_q), inputs


def rotated_columns(cos: Tensor | None, sin: Tensor | None, k: Tensor | None) -> int:
    """How many columns these tables rotate."""
    if cos is None and sin is None:
        return 0
    check_ranks("[positions, pairs]", 2, rotary_cos=cos, rotary_sin=sin)
    if k is None:
        raise InvalidInput("rotary_cos: it applies only when k and v are given. Otherwise rotate q yourself.")
    return 2 * cos.shape[1]  # type: ignore[union-attr]


def _per_sequence(name: str, values: Tensor, batch: int) -> Tensor:
    check_indices(name, values, 1)
    if values.shape[0] != batch:
        raise InvalidInput(f"{name}: expected one entry for each of q's {batch} sequences; got {values.shape[0]}.")
    return values


def forward_only(call: Callable[[], Any], sources: Iterable[Tensor | None]) -> Any:
    """The results of a call over a cache. If it is given tensors that require a gradient, only `backward` raises."""
    wanting = torch.is_grad_enabled() and [each for each in sources if getattr(each, "requires_grad", False)]
    if not wanting:
        return call()
    with torch.no_grad():
        results = call()
    if isinstance(results, Tensor):
        return Final.apply(_NO_BACKWARD, results, *wanting)
    return tuple(Final.apply(_NO_BACKWARD, each, *wanting) for each in results)
