"""Checks the arguments of a call, and splits what shapes a kernel from what is given at launch."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import torch

from attnkit._errors import InvalidInput, Unavailable
from attnkit.blueprint import Blueprint
from attnkit.ops.call.arrangement import DENSE, Arrangement
from attnkit.ops.call.call import Call, CallOptions
from attnkit.ops.call.cpu_fit import fitted_to
from attnkit.ops.call.input_shapes import check_input_shapes
from attnkit.ops.call.inputs import describe_inputs
from attnkit.ops.call.overlap import repeats_elements
from attnkit.ops.call.short_jobs import shortened
from attnkit.ops.call.tensors import FLOAT8, check_tensors, dtype_name, result_dtype
from attnkit.ops.call.tiles import (
    choose_tiles,
    filling,
    filling_backward,
    narrowing,
    realigning,
    roles_read_ahead,
    sorting_by_blocks,
    unmixed,
)
from attnkit.ops.call.views import View, like_queries, row_facts
from attnkit.ops.sequences import wide_indices
from attnkit.runtime.torch_private import is_view_of
from attnkit.targets import DType, Target
from attnkit.traits import HookMembers, Selection, Signature, Stored
from attnkit.traits.widening import LONGEST_SEQUENCE

_LEAST_FOLDED = 2.0**-20
_PLAIN = CallOptions()


def scale_kind(scale: Any) -> object:
    """Equal for scales that one plan serves. One that may be refused is a kind of its own."""
    if isinstance(scale, float | int) and abs(scale) < 2.0**100:
        return float, _LEAST_FOLDED <= scale <= 1 / _LEAST_FOLDED
    return type(scale), repr(scale)


def describe_call(
    blueprint: Blueprint,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    inputs: Mapping[str, Any],
    scale: Any,
    options: CallOptions = _PLAIN,
    arrangement: Arrangement = DENSE,
    target: Target | None = None,
    processors: int = 1,
    unknown: Collection[str] = (),
    only_ranks: bool = False,
) -> Call:
    """Check a call whose tensors have contiguous rows, and fit it to a target. Every way into attention starts here.

    `unknown` and `only_ranks` are as for `check_input_shapes`.
    """
    check_tensors(q, k, v, arrangement)
    floats = result_dtype(q, k, v, arrangement.out)
    dtype, (query, head_dim) = DType.of(floats), _storage("q", q, floats, blueprint.query_reader)
    scale = blueprint.scale if scale is None else scale
    if scale is None:
        scale = 1 / math.sqrt(head_dim or 1)
    elif not isinstance(scale, numbers.Real) or scale != scale or scale in (math.inf, -math.inf):
        raise InvalidInput(
            f"scale: expected a finite Python number; got {scale!r}. For a tensor, use a score function."
        )
    elif not scale <= (largest := torch.finfo(torch.promote_types(floats, torch.float32)).max) or scale < -largest:
        raise InvalidInput(f"scale: scores of {floats} tensors hold up to {largest:.3g}; got {scale}. Reduce it.")
    views = {"query": View.of(q), "key": View.of(k), "value": View.of(v)}
    key, key_dim = _storage("k", k, floats, blueprint.key_reader)
    value, value_dim = _storage("v", v, floats, blueprint.value_reader)
    if key_dim != head_dim:
        raise InvalidInput(f"k: its head size is {key_dim} once read, but q's is {head_dim}.")
    views["output"], output = _output(floats, q.device, like_queries(views["query"], value_dim), arrangement)
    out = torch.empty(0, dtype=floats, device="meta") if arrangement.out is None else arrangement.out
    rows = zip(views.values(), (q, k, v, out), strict=True)
    boundary, narrow = map(min, zip(*(row_facts(view, x.data_ptr(), x.itemsize) for view, x in rows), strict=True))
    grain = 0 if boundary == 16 else 1 if query or key or value or output else boundary // dtype.bytes
    if arrangement.ranking:
        views["output"] = lists_view(q, k, *arrangement.ranking)
    scalars: dict[str, float] = {"scale": float(scale), "group": max(q.shape[1] // max(k.shape[1], 1), 1)}

    sizes = _sizes(q, k, arrangement)
    specs, input_views, input_scalars = describe_inputs(blueprint, inputs, dtype, q.device, sizes, options.gradients)
    views, scalars = views | input_views, scalars | input_scalars
    views |= {name: View.of(tensor) for name, tensor in arrangement.indices.items()}
    scalars |= {"num_splits": arrangement.num_splits or 0, "out_scale": arrangement.out_scale or 1.0}
    shared = not options.gradients and _is_start_of(v, k) and _read_alike(blueprint, quantised=key is not None)
    tiles = choose_tiles(arrangement, sizes, options.gradients, shared)
    ranked_heads = q.shape[1] // views["output"].shape[1] if arrangement.ranking else 0
    if ranked_heads and scalars["group"] % ranked_heads:  # they cannot be the rows of one product
        tiles = tiles._replace(few_queries=False)
    signature = Signature(
        dtype=dtype,
        head_dim=head_dim,
        value_dim=value_dim,
        aligned=not grain,
        grain=grain,
        narrow=narrow,
        dropout=options.dropout,
        positive_scale=_LEAST_FOLDED <= scale <= 1 / _LEAST_FOLDED,
        few_queries=tiles.few_queries,
        mixed=tiles.mixed,
        splits=tiles.splits,
        invariant=arrangement.batch_invariant,
        queries=arrangement.queries,
        keys=arrangement.keys,
        page_size=max(k.shape[2], 1) if arrangement.keys == "paged" else 0,
        chosen_rows="rows" in arrangement.indices,
        wide_indices=wide_indices(arrangement.indices),
        selected="selected" in arrangement.indices,
        selection=selection_of(q, [k], arrangement),
        ranked_heads=ranked_heads,
        shared_values=shared and tiles.few_queries,
        query=query,
        key=key,
        value=value,
        output=output,
        inputs=specs,
        tiled_pairs=True,
    )
    if arrangement.keys in ("paged", "cached"):
        signature = signature.for_any_strides
    ahead = roles_read_ahead(blueprint, signature, sizes, int(scalars["group"]), options.gradients)
    call = Call(attrs.evolve(signature, read_ahead=ahead) if ahead else signature, views, scalars, options)
    check_input_shapes(blueprint, call, only_ranks=only_ranks, unknown=unknown)
    return call if target is None or arrangement.ranking else _fitted(blueprint, call, target, processors)


def _fitted(blueprint: Blueprint, call: Call, target: Target, processors: int) -> Call:
    call = sorting_by_blocks(realigning(target, narrowing(target, call)))
    even = blueprint.mask is None
    if call.options.gradients and target.vendor != "cpu":
        return shortened(target, filling_backward(processors, call, even), even)
    call = filling(target, processors, unmixed(blueprint, target, processors, call))
    return fitted_to(target, processors, shortened(target, call, even), even=even)


def lists_view(q: torch.Tensor, k: torch.Tensor, places: int, groups: int) -> View:
    """The result of `top_k`."""
    (outer, heads, tokens, _), groups = q.shape, groups or k.shape[1]
    if not heads or heads % groups:
        raise InvalidInput(f"groups: {groups} groups do not divide q's {heads} heads among them.")
    return like_queries(View((outer, groups, tokens, places), q.stride()), places)


def selection_of(q: torch.Tensor, keys: Sequence[torch.Tensor], arrangement: Arrangement) -> Selection:
    """What a call's lists are like. It has one tensor of `keys` for each product."""
    if "selected" not in arrangement.indices:
        return Selection()
    (outer, groups, queries, places), block = arrangement.indices["selected"].shape, max(arrangement.block, 1)
    if (outer, queries) != (q.shape[0], q.shape[2]):
        raise InvalidInput(
            f"selected: expected a row for each query; got {outer} x {queries} for q's {q.shape[0]} x {q.shape[2]}."
        )
    if not groups or q.shape[1] % groups:
        raise InvalidInput(f"selected: its {groups} groups do not divide q's {q.shape[1]} heads.")
    if max(places, 1) * block > LONGEST_SEQUENCE:
        raise Unavailable(f"selected: a list may stand for {LONGEST_SEQUENCE} keys; got {places} blocks of {block}.")
    heads = math.gcd(q.shape[1] // groups, *(q.shape[1] // max(k.shape[1], 1) for k in keys))
    return Selection(int(block), max(heads, 1), as_sets=bool(arrangement.block))


def _is_start_of(v: torch.Tensor, k: torch.Tensor) -> bool:
    """Whether v is a view of k's first columns. Meta tensors have no address, so there it must be made from k."""
    same = k.data_ptr() == v.data_ptr() and (k.data_ptr() != 0 or is_view_of(v, k))
    return same and (k.dtype, k.stride()) == (v.dtype, v.stride()) and v.shape[3] <= k.shape[3]


def _read_alike(blueprint: Blueprint, quantised: bool) -> bool:
    """Whether a tile of keys can stand for the values too, up to a factor that is applied after the products."""
    readers = blueprint.key_reader, blueprint.value_reader
    members = [HookMembers.of(reader) for reader in readers]
    if all(each.verbatim or (quantised and each.gain_block == (None, None)) for each in members):
        return True
    return members[0].gain_block is not None and _same(*readers)


def _same(a: Any, b: Any) -> bool:
    """Like `==`, but a component's tensors must be the same objects."""
    if type(a) is type(b) and attrs.has(type(a)):
        return all(map(_same, attrs.astuple(a, recurse=False), attrs.astuple(b, recurse=False)))
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)


def _storage(name: str, tensor: torch.Tensor, floats: torch.dtype, reader: Any) -> tuple[Stored | None, int]:
    """How a tensor is stored, if it is quantised, and its head size once read."""
    if tensor.dtype == floats:
        return None, tensor.shape[3]
    if reader is None and not tensor.is_floating_point():
        raise InvalidInput(
            f"{name}: its dtype is {tensor.dtype}, which holds codes. Give it a reader, such as Dequantise."
        )
    elements = tensor.shape[3]
    return Stored(dtype_name(tensor.dtype), elements), elements * HookMembers.of(reader).columns_per_element


def _output(
    floats: torch.dtype, device: torch.device, usual: View, arrangement: Arrangement
) -> tuple[View, Stored | None]:
    out = arrangement.out
    quantised = out is not None and dtype_name(out.dtype) in FLOAT8
    if arrangement.out_scale is not None and not quantised:
        raise InvalidInput("out_scale: it scales an 8-bit float output. Pass such a tensor as `out`.")
    if out is None:
        return usual, None
    fits = tuple(out.shape) == usual.shape and out.device == device and (out.dtype == floats or quantised)
    if not fits or repeats_elements(View.of(out)) or (out.stride(3) != 1 and out.shape[3] > 1):
        raise InvalidInput(
            f"out: expected the output's shape and device, its dtype or an 8-bit float, and contiguous rows that do "
            f"not repeat; got {out.dtype} on {out.device}, with the shape {list(out.shape)} as kernels see it."
        )
    return View.of(out), Stored(dtype_name(out.dtype), usual.shape[3]) if quantised else None


def _sizes(q: torch.Tensor, k: torch.Tensor, arrangement: Arrangement) -> dict[str, int]:
    """What inputs broadcast to. A length that varies is given as minus its bound."""
    indices, batch, keys = arrangement.indices, q.shape[0], k.shape[2]
    for name, tensor in indices.items():
        if tensor.device != q.device:
            raise InvalidInput(f"{name}: it is on {tensor.device}, but q is on {q.device}. Move it with .to().")
    if arrangement.queries == "packed":
        batch = len(indices["cu_seqlens_q"]) - 1
    short_of_pages = arrangement.keys == "cached" and "rows" not in indices and len(k) < batch
    if "kv_lens" in indices and (len(indices["kv_lens"]) != batch or short_of_pages):
        raise InvalidInput(
            f"kv_lens: it has {len(indices['kv_lens'])} sequences; q has {batch}, and the cache {len(k)} pages."
        )
    if "block_table" in indices:
        keys *= indices["block_table"].shape[1]
    if keys > LONGEST_SEQUENCE:
        raise Unavailable(f"block_table: a sequence may have {LONGEST_SEQUENCE} keys; this table holds {keys}.")
    ragged = {"queries": arrangement.queries != "dense", "keys": arrangement.keys != "dense"}
    lengths = {"queries": q.shape[2], "keys": keys}
    return {"batch": batch, "heads": q.shape[1]} | {name: -n if ragged[name] else n for name, n in lengths.items()}
