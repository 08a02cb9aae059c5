"""Attention's arithmetic, as torch counts that of its own: every score of every sequence, whatever the mask."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from attnkit.traits import Signature


def count_flops(signature: Signature, backward: bool, tensors: Mapping[str, Tensor]) -> int:
    """Two products going forward, and five going back. `tensors` go by their names in kernels."""
    head, value = signature.head_dim, signature.value_dim
    return (
        2
        * (3 * head + 2 * value if backward else head + value)
        * tensors["query"].shape[1]
        * _scores(signature, tensors)
    )


def _scores(signature: Signature, tensors: Mapping[str, Tensor]) -> int:
    """Of one head. Where lengths have no values, as in fake tensors, every query counts as meeting the most keys."""
    (outer, _, queries, _), keys = tensors["query"].shape, tensors["key"].shape[2]
    lengths = tensors.get("kv_lens", tensors.get("cu_seqlens_k"))
    if "selected" in tensors:
        return outer * queries * tensors["selected"].shape[3] * signature.selection.block
    if lengths is None or type(lengths) is not Tensor or lengths.is_meta:
        return outer * queries * keys * (tensors["block_table"].shape[1] if "block_table" in tensors else 1)
    lengths = lengths.long() if "kv_lens" in tensors else lengths.long().diff()
    return int((lengths * (tensors["cu_seqlens_q"].diff() if "cu_seqlens_q" in tensors else queries)).sum())
