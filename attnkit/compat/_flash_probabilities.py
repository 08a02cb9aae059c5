"""FlashAttention's `S_dmask`: the matrix of probabilities, negated where dropout took one."""

from __future__ import annotations

import itertools
from typing import Any

import attrs
import torch
from torch import Tensor

from attnkit.compat._options import attention_for
from attnkit.components.kernels.common.dropout import kept_by
from attnkit.dsl import Tile
from attnkit.ops.attention import Attention
from attnkit.ops.plan.forward import draw_seed
from attnkit.ops.sequences import Packed
from attnkit.runtime.torch_private import outside_graphs
from attnkit.traits import Mask


@attrs.frozen
class _Survives(Mask):
    probability: float

    def __call__(self, b: Tile, h: Tile, q_idx: Tile, kv_idx: Tile, *, dropout_seed: Any) -> Tile:
        return kept_by(dropout_seed[0], b, h, q_idx, kv_idx, self.probability)


def _survivors(probability: float) -> Attention:
    return Attention(mask=_Survives(probability))


@outside_graphs  # a compiled call would draw another seed
def with_probabilities(
    attend: Attention, tensors: tuple[Tensor, ...], call: dict[str, Any], packed: Packed | None = None, *longest: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the LSE, and [batch, heads, queries, keys]. Packed sequences are padded to the `longest` of each."""
    (q, k, _), device = tensors, tensors[0].device
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        seed = draw_seed(device)  # the one that the call is about to draw
    out, lse = attend.forward(*tensors, **call, sequences=packed, return_lse=True)
    with torch.no_grad():
        weights = attend.weights(q, k, **call) if packed is None else _padded(attend, q, k, call, packed, longest)
        rows, columns = (q.new_zeros(1, 1, size, 16).expand(*weights.shape[:2], -1, -1) for size in weights.shape[2:])
        survivors = attention_for(_survivors, attend.blueprint.dropout)
        survives = survivors.weights(rows, columns, inputs={"dropout_seed": seed}) > 0
        # A dropped weight stays negative however small it is.
        dropped = -torch.where(weights > 0, weights.clamp(min=_least(out.dtype)), weights)
        return out, lse, torch.where(survives, weights, dropped).to(out.dtype)


def _least(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).tiny * torch.finfo(dtype).eps


def _padded(attend: Attention, q: Tensor, k: Tensor, call: dict[str, Any], packed: Packed, longest: Any) -> Tensor:
    """A sequence at a time, since the weights of packed tensors would span all of them."""
    spans = [[*itertools.pairwise(each.tolist())] for each in (packed.cu_seqlens_q, packed.cu_seqlens_k)]
    sizes = [max([int(bound), *(b - a for a, b in each)]) for bound, each in zip(longest, spans, strict=True)]
    padded = q.new_zeros(len(spans[0]), q.shape[1], *sizes, dtype=torch.promote_types(q.dtype, torch.float32))
    for b, own in enumerate(zip(*spans, strict=True)):
        pair = [each[slice(*span)].transpose(0, 1)[None] for each, span in zip((q, k), own, strict=True)]
        inputs = {name: x[b % len(x)] if x.ndim == 2 else x for name, x in (call["inputs"] or {}).items()}
        weights = attend.weights(*pair, inputs=inputs, scale=call["scale"])[0]
        padded[b, :, : weights.shape[1], : weights.shape[2]] = weights
    return padded
