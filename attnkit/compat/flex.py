"""`flex_attention` and `create_block_mask`, of `torch.nn.attention.flex_attention`."""

from __future__ import annotations

import contextvars
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from attnkit._errors import InvalidInput, Unavailable
from attnkit.compat._block_masks import (
    DeferredBlockMask,
    block_kinds,
    is_one_block,
    is_plain,
    refuse_slice,
    within_blocks,
)
from attnkit.compat._options import attention_for, check_ranks, number
from attnkit.ops.attention import Attention
from attnkit.ops.compiled.subgraphs import SubgraphHook
from attnkit.runtime.torch_private import in_export, outside_graphs
from attnkit.traits.row import RowMax

__all__ = ["create_block_mask", "flex_attention"]

_Function = Callable[..., Any]
_Functions = tuple[Any, Any]
# Callers make new closures at every step. Reaching them through this needs no new Attention, and keeps none alive.
_FUNCTIONS: contextvars.ContextVar[_Functions] = contextvars.ContextVar("attnkit_flex_functions")


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: _Function | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """FlexAttention over [batch, heads, seq, dim] tensors, fused with no need for `torch.compile`.

    `kernel_options` tune torch's own kernels and change no result, so they are ignored.
    """
    check_ranks("[batch, heads, seq, dim]", 4, query=query, key=key, value=value)
    if return_aux is not None:
        if return_lse:
            raise InvalidInput("return_lse, return_aux: give one or the other.")
        return_lse = return_aux.lse
    if score_mod is not None and not callable(score_mod):
        raise InvalidInput(f"score_mod: expected a function; got {type(score_mod).__name__}.")
    q, k = query.shape, key.shape
    if q[1] != k[1] and not enable_gqa:
        raise InvalidInput(f"enable_gqa: query has {q[1]} heads and key has {k[1]}, so it must be True.")
    key, value, scale = _widened(key, query), _widened(value, query), number("scale", scale)
    if k[0] == value.shape[0] == 1 != q[0]:
        key, value = key.expand(q[0], -1, -1, -1), value.expand(q[0], -1, -1, -1)
    inputs: dict[str, Tensor] = {}
    blocks: tuple[Any, ...] = ()
    if block_mask is not None and not is_one_block(block_mask):
        _check_block_mask(block_mask, query, k[2])
        if not is_plain(block_mask):
            inputs["block_kinds"] = kinds = block_kinds(block_mask)
            blocks = *block_mask.BLOCK_SIZE, bool(kinds.shape[0] > 1), bool(kinds.shape[1] > 1)

    functions = score_mod, None if block_mask is None else block_mask.mask_mod
    attend = _attend_in_graph if torch.compiler.is_dynamo_compiling() else _attend
    largest = return_aux is not None and bool(return_aux.max_scores)
    call = {"scale": scale, "return_lse": return_lse, "return_statistics": largest}
    result = attend(functions, (largest, *blocks), (query, key, value), inputs, call)
    if return_aux is None:
        return result
    out, *others = result if return_lse or largest else (result,)
    return out, AuxOutput(others[0] if return_lse else None, others[-1]["largest"].detach() if largest else None)


def _widened(cached: Tensor, query: Tensor) -> Tensor:
    """Keys or values that are kept in a narrower float than the queries, as a copy in the queries' dtype."""
    narrower = cached.dtype is not query.dtype and 2 <= cached.element_size() < query.element_size()
    return cached.to(query.dtype) if narrower and cached.is_floating_point() else cached


def _attend(functions: _Functions, options: Any, tensors: Any, inputs: Any, call: Any) -> Any:
    if torch.compiler.is_compiling() and in_export():  # the program must keep these very functions
        return _attention(*functions, *options).forward(*tensors, inputs=inputs, **call)
    attend = attention_for(_of_present_functions, functions[0] is not None, functions[1] is not None, *options)
    token = _FUNCTIONS.set(functions)
    try:
        return attend.forward(*tensors, inputs=inputs, **call)
    finally:
        _FUNCTIONS.reset(token)


_attend_eagerly = outside_graphs(_attend)


def _attend_in_graph(functions: _Functions, options: Any, tensors: Any, inputs: Any, call: Any) -> Any:
    """The functions may be closures that exist only in Dynamo's trace, so it traces them too."""
    from attnkit.ops.compiled.dynamo import traced_hook

    score = (None, {}) if functions[0] is None else traced_hook(functions[0], "score", tensors[0])
    mask = (None, {}) if functions[1] is None else traced_hook(functions[1], "mask", tensors[0])
    if score is None or mask is None:
        return _attend_eagerly(functions, options, tensors, inputs, call)
    attend = attention_for(_of_subgraphs, score[0], mask[0], *options)
    return attend.forward(*tensors, inputs={**inputs, **score[1], **mask[1]}, **call)


def _of_present_functions(scored: bool, masked: bool, *options: Any) -> Attention:
    # An Attention watches the closures of attnkit's own functions, but not their globals.
    functions = _FUNCTIONS

    def score_mod(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return functions.get()[0](score, b, h, q_idx, kv_idx)

    def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return functions.get()[1](b, h, q_idx, kv_idx)

    return _attention(score_mod if scored else None, mask_mod if masked else None, *options)


def _of_subgraphs(score: str | None, mask: str | None, *options: Any) -> Attention:
    return _attention(score and SubgraphHook(score, "score"), mask and SubgraphHook(mask, "mask"), *options)


def _attention(score: Any, mask: Any, largest: bool, *blocks: Any) -> Attention:
    statistics = {"largest": RowMax("score")} if largest else None
    return Attention(score=score, mask=within_blocks(mask, *blocks) if blocks else mask, statistics=statistics)


def _check_block_mask(mask: Any, query: Tensor, keys: int) -> None:
    if not isinstance(mask, BlockMask):
        raise InvalidInput(f"block_mask: expected a BlockMask; got {type(mask).__name__}. Use create_block_mask.")
    if mask.mask_mod is refuse_slice or mask.mask_mod is getattr(torch_flex, "_sliced_mask_mod_error", None):
        refuse_slice()
    batch, heads, queries, _ = query.shape
    shape = (1, 1, *mask.shape)[-4:]
    if shape[2:] != (queries, keys) or 1 != shape[0] < batch or shape[1] not in (1, heads):
        raise InvalidInput(
            f"block_mask: it was made for {list(shape)}, but [batch, heads, queries, keys] is "
            f"{[batch, heads, queries, keys]}. Make one for these sizes."
        )
    if is_plain(mask):
        return
    if mask.kv_indices.device != query.device:
        raise InvalidInput(
            f"block_mask: it is on {mask.kv_indices.device}, but query is on {query.device}. Move it with .to()."
        )
    if mask.kv_indices.shape[-2] * mask.BLOCK_SIZE[0] < queries:
        raise InvalidInput(
            f"block_mask: its {mask.kv_indices.shape[-2]} rows of blocks do not cover {queries} queries. "
            "After slicing one, set its seq_lengths."
        )


def create_block_mask(
    mask_mod: _Function,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """A `BlockMask` that costs nothing to make: `flex_attention` compiles its function, and finds the blocks itself."""
    try:
        if not torch.compiler.is_dynamo_compiling():
            inspect.signature(getattr(mask_mod, "forward", mask_mod)).bind(*range(4))
    except TypeError:
        raise InvalidInput(f"mask_mod: expected a function of (b, h, q_idx, kv_idx); got {mask_mod!r}.") from None
    if compute_dq_write_order or not dq_kv_order:
        raise Unavailable(
            "compute_dq_write_order, dq_kv_order: the order of additions cannot be chosen. "
            "For reproducible gradients, call torch.use_deterministic_algorithms(True)."
        )
    rows, columns = BLOCK_SIZE if isinstance(BLOCK_SIZE, (tuple, list)) else (BLOCK_SIZE, BLOCK_SIZE)
    batch, heads = _size("B", 1 if B is None else B, 0), _size("H", 1 if H is None else H, 0)
    return DeferredBlockMask(
        mask_mod,
        (batch, heads, _size("Q_LEN", Q_LEN, 0), _size("KV_LEN", KV_LEN, 0)),
        device,
        (_size("BLOCK_SIZE", rows, 1), _size("BLOCK_SIZE", columns, 1)),
        {} if separate_full_blocks else {"separate_full_blocks": False},
    )


def _size(name: str, value: Any, least: int) -> Any:
    # `operator.index` would fix a symbolic size.
    size = value if isinstance(value, (int, torch.SymInt)) or not hasattr(value, "__index__") else operator.index(value)
    if not isinstance(size, (int, torch.SymInt)) or size < least:
        raise InvalidInput(f"{name}: expected a whole number of at least {least}; got {value!r}.")
    return size
