"""Attention on nested tensors of [batch, heads, ragged, dim], as packed sequences."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnkit._errors import InvalidInput
from attnkit.ops.sequences import Packed


def attend_nested(attend: Callable[..., Tensor], query: Any, key: Any, value: Any, grouped: bool) -> Tensor:
    """The output is nested as the query is. A dense tensor may be among them, and a batch or heads of 1 broadcast."""
    tensors = {"query": query, "key": key, "value": value}
    for name, each in tensors.items():
        if each.dim() != 4:
            raise InvalidInput(
                f"{name}: with nested tensors, expected [batch, heads, seq, dim]; got {each.dim()} dims."
            )
    batch = max(each.size(0) for each in tensors.values())
    (q, of_queries), (k, of_keys), (v, of_values) = (_packed(name, x, batch) for name, x in tensors.items())
    if of_keys is not of_values and not torch.equal(of_keys, of_values):
        raise InvalidInput("key, value: their sequences must have the same lengths.")
    own = [each.shape[1] for each in (q, k, v)]
    heads, shared = own[0] if grouped else max(own), math.lcm(*own[1:])
    if heads % shared if grouped else not {*own} <= {1, heads}:
        raise InvalidInput(f"query, key, value: {own} heads do not broadcast. For groups, pass enable_gqa=True.")
    q, k, v = (_with_heads(*pair) for pair in ((q, heads), (k, shared), (v, shared)))
    out = attend(q, k, v, sequences=Packed(of_queries, of_keys))
    if query.layout is torch.jagged:
        return torch.nested.nested_tensor_from_jagged(out, of_queries).transpose(1, 2)
    if not query.is_nested and key.layout is torch.jagged:
        return out.unflatten(0, (batch, -1)).transpose(1, 2)
    return torch.nested.as_nested_tensor(list(out.split(of_queries.diff().tolist()))).transpose(1, 2)


def _packed(name: str, tensor: Any, batch: int) -> tuple[Tensor, Tensor]:
    """[total, heads, dim] and the offsets. A jagged tensor with no holes is not copied."""
    if tensor.size(0) not in (1, batch):
        raise InvalidInput(f"{name}: its batch of {tensor.size(0)} does not broadcast to {batch}.")
    if tensor.layout is torch.jagged:
        if not isinstance(tensor.size(2), torch.SymInt):
            raise InvalidInput(f"{name}: expected its third dimension to be ragged; got {list(tensor.shape)}.")
        if tensor.lengths() is None and tensor.size(0) == batch:
            return tensor.transpose(1, 2).values(), tensor.offsets()
    parts = [each.transpose(0, 1) for each in tensor.unbind()] * (batch // tensor.size(0))
    if len({each.shape[1:] for each in parts}) > 1:
        raise InvalidInput(f"{name}: its sequences may differ in length, but not in their heads or their size.")
    return torch.cat(parts), torch.tensor([0, *itertools.accumulate(map(len, parts))], device=tensor.device)


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    has = tensor.shape[1]
    return tensor.expand(-1, heads, -1) if has in (1, heads) else tensor.repeat_interleave(heads // has, 1)
