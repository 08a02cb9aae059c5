"""`torch.nn.functional.scaled_dot_product_attention`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from attnkit._errors import InvalidInput
from attnkit.blueprint import Blueprint
from attnkit.compat._nested import attend_nested
from attnkit.compat._options import attention_for, check_dense, number, probability
from attnkit.components import Bias, Causal, TensorMask
from attnkit.ops.attention import Attention
from attnkit.ops.recent import Recent

__all__ = ["scaled_dot_product_attention"]

_Alignment = Literal["start", "end"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's function, on [..., heads, seq, dim] tensors. `is_causal` lines up the first query and the first key."""
    options = attn_mask, dropout_p, is_causal
    return attend_with(plain_attention, None, query, key, value, *options, scale=scale, enable_gqa=enable_gqa)


def attend_with(
    find: Callable[..., Attention],
    inputs: Mapping[str, Any] | None,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The same through a variant with these inputs. `find` takes the first three arguments of `build`."""
    for name, tensor in ("query", query), ("key", key), ("value", value):
        if not isinstance(tensor, Tensor):
            check_dense(name, tensor)
    alignment: _Alignment | None = "start" if is_causal else None
    if attn_mask is not None:
        check_dense("attn_mask", attn_mask)
        if hasattr(attn_mask, "seq_len_kv"):  # importing CausalBias would import Dynamo
            alignment, attn_mask = _alignment_of(attn_mask, query, key, is_causal), None
    if type(dropout_p) is not float or scale is not None:
        dropout_p, scale = number("dropout_p", dropout_p), number("scale", scale)
    attend = find(None if attn_mask is None else attn_mask.dtype is torch.bool, alignment, dropout_p)
    if query.is_nested or key.is_nested or value.is_nested:
        if attn_mask is not None:
            raise InvalidInput("attn_mask: nested tensors take none. Use is_causal, or a mask function and ak.Packed.")
        return attend_nested(
            functools.partial(attend.forward, inputs=inputs, scale=scale), query, key, value, enable_gqa
        )
    q, k, v, leading = query.shape, key.shape, value.shape, None
    if not _aligned(q, k, v, enable_gqa):
        (widenings, leading), tensors = _known_broadcast(q, k, v, enable_gqa), [query, key, value]
        for place, repeats, shape in widenings:
            tensor = tensors[place] if repeats == 1 else tensors[place].repeat_interleave(repeats, -3)
            tensors[place] = tensor.expand(*shape) if len(shape) == 4 else tensor.expand(*shape).flatten(0, -4)
        query, key, value = tensors
    elif len(q) == 3:
        query, key, value, leading = query.unsqueeze(0), key.unsqueeze(0), value.unsqueeze(0), (q[0],)
    elif len(q) > 4:
        query, key, value, leading = query.flatten(0, -4), key.flatten(0, -4), value.flatten(0, -4), q[:-2]
    if attn_mask is not None and leading is not None:
        attn_mask = _folded_mask(attn_mask, leading)
    inputs = inputs if attn_mask is None else {**(inputs or {}), "attn_mask": attn_mask}
    out: Tensor = (
        attend.forward(query, key, value, inputs=inputs, scale=scale)
        if q[-1] != 0 and v[-1] != 0
        else _zeros(query, key, value)
    )
    return out if leading is None or len(leading) == 2 else out.view(*leading, *out.shape[2:])


def _zeros(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """PyTorch's result for heads of size 0, with its gradients. Sums of no terms give both."""
    return query @ (key.mT @ value).repeat_interleave(query.shape[1] // max(key.shape[1], 1), 1)


def plain_attention(*options: Any) -> Attention:
    """What `build` gives with no variant."""
    return attention_for(build, *options)


def build(
    boolean: bool | None, alignment: _Alignment | None, dropout_p: Any, *, variant: Blueprint | None = None
) -> Attention:
    """A call's own masks come after a variant's scores, so that none of those can lift what they hide."""
    variant = variant or Blueprint()
    masks: list[Any] = [Causal(align=alignment)] if alignment else []
    masks += [TensorMask("attn_mask")] if boolean else []
    return Attention(
        variant,
        score=[*variant.score, Bias("attn_mask")] if boolean is False else variant.score,
        mask=masks if variant.mask is None else [*masks, variant.mask],
        dropout=probability(dropout_p),
    )


def _alignment_of(bias: Any, query: Tensor, key: Tensor, is_causal: bool) -> _Alignment:
    """What a `torch.nn.attention.bias.CausalBias` stands for. It has no values."""
    if is_causal:
        raise InvalidInput("is_causal: attn_mask is already a CausalBias. Give one or the other.")
    if (bias.seq_len_q, bias.seq_len_kv) != (*query.shape[-2:-1], *key.shape[-2:-1]):
        raise InvalidInput(
            f"attn_mask: it is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, but query and key have the "
            f"shapes {list(query.shape)} and {list(key.shape)}."
        )
    return "end" if bias.variant.name == "LOWER_RIGHT" else "start"


def _aligned(q: torch.Size, k: torch.Size, v: torch.Size, grouped: bool) -> bool:
    """Whether these shapes have heads, and kernels can take them with nothing expanded."""
    if not len(q) == len(k) == len(v) >= 3 or k[-3] != v[-3] or not (grouped or k[-3] == q[-3] or k[-3] == 1):
        return False
    return q[0] == k[0] == v[0] if len(q) == 4 else len(q) == 3 or q[:-3] == k[:-3] == v[:-3]


class _Widening(NamedTuple):
    """How one of the three tensors comes to have four dimensions of the right sizes."""

    place: int
    repeats: int
    """Of each head."""
    shape: tuple[int, ...]
    """What it is expanded to. Its own last two sizes are given as -1."""


_Broadcast = tuple[list[_Widening], tuple[int, ...]]
_BROADCASTS: Recent[_Broadcast] = Recent(256)


def _known_broadcast(q: torch.Size, k: torch.Size, v: torch.Size, grouped: bool) -> _Broadcast:
    """Working it out takes longer than all the rest of a call."""
    if torch.compiler.is_compiling():  # sizes may be symbolic
        return _broadcast({"query": q, "key": k, "value": v}, grouped)
    key = q, k, v, not grouped
    return _BROADCASTS.get(key) or _BROADCASTS.keep(key, _broadcast({"query": q, "key": k, "value": v}, grouped))


def _broadcast(shapes: dict[str, torch.Size], grouped: bool) -> _Broadcast:
    """What the tensors need in order to have four dimensions, and the output's leading ones."""
    for name, shape in shapes.items():
        if len(shape) < 2:
            raise InvalidInput(f"{name}: expected [..., seq, dim]; got the shape {list(shape)}.")
    rank = max(len(shape) for shape in shapes.values())
    padded = [(1,) * (max(rank, 4) - len(shape)) + tuple(shape) for shape in shapes.values()]
    own = [shape[-3] for shape in padded]
    try:
        batch = torch.broadcast_shapes(*(shape[:-3] for shape in padded))
        heads = own[0] if grouped else torch.broadcast_shapes(*((count,) for count in own))[0]
    except RuntimeError:
        raise InvalidInput(
            f"query, key, value: the leading dimensions of {', '.join(str(list(x)) for x in shapes.values())} "
            "do not broadcast. For fewer heads in key and value, pass enable_gqa=True."
        ) from None
    shared = own[1] if own[1] == own[2] else math.lcm(own[1], own[2])
    if heads % shared if shared else heads:
        raise InvalidInput(f"key, value: their {own[1]} and {own[2]} heads must each divide query's {heads}.")
    widenings = []
    for place, (shape, has, needs) in enumerate(zip(shapes.values(), own, (heads, shared, shared), strict=True)):
        if len(batch) > 1 or tuple(shape[:-2]) != (*batch, needs):
            widenings.append(_Widening(place, 1 if has in (1, needs) else needs // has, (*batch, needs, -1, -1)))
    return widenings, (*batch, heads)[max(4 - rank, 0) :]


def _folded_mask(mask: Tensor, leading: tuple[int, ...]) -> Tensor:
    """A mask with one batch dimension at most. Its last three stay as they are, since kernels broadcast those."""
    sizes = zip(reversed(mask.shape[:-2]), reversed(leading))  # noqa: B905  Dynamo 2.9 takes strict=False as true.
    if mask.ndim > len(leading) + 2 or any(size not in (1, wanted) for size, wanted in sizes):
        raise InvalidInput(
            f"attn_mask: the shape {list(mask.shape)} does not broadcast to the leading dimensions {list(leading)}."
        )
    if mask.ndim <= 3 or len(leading) <= 2:
        return mask
    if all(size == 1 for size in mask.shape[:-3]):
        return mask.flatten(0, -4)
    return mask.expand(*leading[:-1], -1, -1, -1).flatten(0, -4)
