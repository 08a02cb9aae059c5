"""Writes new keys and values into a cache."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attnkit._errors import InvalidInput
from attnkit.components.kernels.prepare.append import Appended, append_kernel, append_to_slots_kernel
from attnkit.components.readers.float8 import FORMATS
from attnkit.components.readers.rotary import Rotary
from attnkit.ops.call.arrangement import indices_of
from attnkit.ops.call.tensors import FLOATS
from attnkit.ops.call.views import View
from attnkit.ops.compiled.by_value import call_operator, decoded
from attnkit.ops.modes import choose_executor
from attnkit.ops.plan import small_kernels
from attnkit.ops.plan.launches import Plan
from attnkit.ops.sequences import Paged, Slots, check_offsets, check_pages, check_slots, wide_indices
from attnkit.ops.watchers import is_traced
from attnkit.runtime.executor import Executor
from attnkit.targets import DType

_FLOAT8 = {getattr(torch, name): name for name in FORMATS}


def append_kv(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    sequences: Paged | Slots,
    *,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = False,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Store new tokens as the last of their sequences: `sequences.kv_lens` counts them, as it does for attention.

    With `Slots`, store each where it is told.
    They are laid out as the queries are. `cos` and `sin`, of shape [positions, pairs], rotate the first 2 * pairs
    columns of the keys. What is stored is divided by its scale: a number, or float32 [heads] or of one for each row.
    On a GPU, unless `sequences.check` is set, a token with no place in the cache is left out, and a later call raises.
    """
    optional = {"v": v, "v_cache": v_cache, "cos": cos, "sin": sin, "k_scale": k_scale, "v_scale": v_scale}
    tensors, scalars = _named(k, k_cache, sequences, optional)
    if not is_traced(k):
        return _append(tensors, scalars, sequences, interleaved)
    if torch.compiler.is_dynamo_compiling():
        from attnkit.ops.compiled import dynamo  # noqa: F401  It tells Dynamo what not to look into.
    arguments = {"tensors": tensors, "scalars": scalars, "sequences": sequences, "interleaved": bool(interleaved)}
    return call_operator("append_kv", arguments, ("tensors.k_cache", "tensors.v_cache"))


def compile_append(
    k: Tensor, k_cache: Tensor, sequences: Paged | Slots, interleaved: bool = False, **optional: Any
) -> None:
    """Compile the kernel for these arguments of `append_kv`, which serves any number of tokens. Nothing is written."""
    for name in optional.keys() - {"v", "v_cache", "cos", "sin", "k_scale", "v_scale"}:
        raise InvalidInput(f"append: append_kv takes no {name!r}.")
    tensors, scalars = _named(k, k_cache, sequences, optional)
    _plan(choose_executor(k.device), tensors, scalars, sequences, interleaved)


def _named(
    k: Tensor, k_cache: Tensor, sequences: Paged | Slots, optional: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, float]]:
    """The tensors and the numbers, by their names in kernels."""
    if not isinstance(sequences, (Paged, Slots)):
        raise InvalidInput(f"sequences: expected an attnkit.Paged or an attnkit.Slots; got {type(sequences).__name__}.")
    indices = {"slots": sequences.slots} if isinstance(sequences, Slots) else indices_of(sequences, None)
    tensors: dict[str, Any] = {"k": k, "k_cache": k_cache, **indices}
    tensors |= {name: value for name, value in optional.items() if value is not None}
    scalars = {
        name: float(tensors.pop(name)) for name in ("k_scale", "v_scale") if isinstance(tensors.get(name), numbers.Real)
    }
    small_kernels.check_dense(tensors)
    small_kernels.refuse_gradients("append_kv", tensors.values())
    tensors |= {name: small_kernels.with_contiguous_rows(tensors[name]) for name in ("k", "v") if name in tensors}
    return tensors, scalars


def _append(
    tensors: Mapping[str, Tensor], scalars: Mapping[str, float], sequences: Paged | Slots, interleaved: bool
) -> None:
    kind, given = ("append_kv", sequences.layout, interleaved, *scalars.items(), *tensors), [*tensors.values()]
    plan = small_kernels.planned(kind, given, lambda chip: _plan(chip, tensors, scalars, sequences, interleaved))
    if sequences.check or tensors["k"].is_cpu:
        _check_places(tensors, sequences)
    plan.run(given)
    torch.autograd.graph.increment_version([tensors[name] for name in ("k_cache", "v_cache") if name in tensors])


@torch.library.custom_op("attnkit::append_kv", mutates_args=("written",))
def _operator(call: str, read: list[Tensor], written: list[Tensor]) -> None:
    _append(**decoded(call, read, written))


def _plan(
    executor: Executor,
    tensors: Mapping[str, Tensor],
    scalars: Mapping[str, float],
    paged: Paged | Slots,
    interleaved: bool,
) -> Plan:
    if ("v" in tensors) != ("v_cache" in tensors) or ("v" not in tensors and "v_scale" in {*tensors, *scalars}):
        raise InvalidInput("v, v_cache: give both, or neither and no v_scale.")
    views, parts = {name: View.of(tensor) for name, tensor in tensors.items()}, []
    for name in ("k", "v") if "v" in tensors else ("k",):
        new, cache = _arranged(name, tensors, paged)
        views |= {name: View.of(new), f"{name}_cache": View.of(cache)}
        scale = f"{name}_scale"
        if scale in tensors:
            views[scale] = View.of(_scale(scale, tensors[scale], tensors[name], new))
        elif not math.isfinite(scalars.get(scale, 1)):
            raise InvalidInput(f"{scale}: expected a finite number; got {scalars[scale]}.")
        scaled = "tensor" if scale in tensors else "number" if scale in scalars else None
        rotary = _rotary(tensors, interleaved) if name == "k" else None
        _check_types(name, new.dtype, cache.dtype, bool(scaled or rotary))
        parts.append(
            Appended(
                name,
                new.shape[3],
                given=DType.int8 if new.dtype in _FLOAT8 else DType.of(new.dtype),
                stored=DType.int8 if cache.dtype in _FLOAT8 else DType.of(cache.dtype),
                format=None if new.dtype is cache.dtype else _FLOAT8.get(cache.dtype),
                scaled=scaled,
                # The strides of a single token count too, so that one kernel serves any number.
                aligned=small_kernels.rows_aligned(new, cache) and not math.gcd(*new.stride()[:3]) * new.itemsize % 16,
                rotary=rotary,
                tables=DType.of(tensors["cos"].dtype) if rotary else DType.float32,
            )
        )
    for suffix in ("", "_cache") if "v" in tensors else ():
        k, v = (tensors[name + suffix].shape for name in "kv")
        if k[:-1] != v[:-1]:
            raise InvalidInput(f"v{suffix}: its shape is {list(v)}, but k{suffix}'s is {list(k)}. Only dim may differ.")
    wide, device = wide_indices(tensors), tensors["k"].device
    if isinstance(paged, Slots):
        if "cos" in tensors:
            raise InvalidInput("cos, sin: slots do not tell positions. Rotate the keys first, or pass an ak.Paged.")
        return small_kernels.plan_of(executor, append_to_slots_kernel, (tuple(parts), wide), views, scalars, device)
    arguments = tuple(parts), "cu_seqlens_q" in tensors, "block_table" in tensors, "rows" in tensors, wide
    scalars = {**scalars, "search_steps": len(paged.kv_lens).bit_length()}
    return small_kernels.plan_of(executor, append_kernel, arguments, views, scalars, device)


def _arranged(name: str, tensors: Mapping[str, Tensor], paged: Paged | Slots) -> tuple[Tensor, Tensor]:
    """Views of new tokens as [batch, heads, tokens, dim], and of their cache as [pages, heads, slots, dim]."""
    new, cache = tensors[name], tensors[f"{name}_cache"]
    count = len(paged.slots if isinstance(paged, Slots) else paged.kv_lens)
    if "slots" in tensors:
        if new.ndim != 3 or len(new) != count:
            raise InvalidInput(f"{name}: expected [{count}, heads, dim], a token for each slot; got {list(new.shape)}.")
    elif "cu_seqlens_q" in tensors:
        if new.ndim != 3:
            raise InvalidInput(f"{name}: with cu_seqlens_q, expected [total, heads, dim]; got {list(new.shape)}.")
    elif new.ndim != 4 or len(new) != count:
        raise InvalidInput(
            f"{name}: expected [{count}, heads, seq, dim]; got {list(new.shape)}. Packed tokens need cu_seqlens_q."
        )
    new = new[None].transpose(1, 2) if new.ndim == 3 else new
    heads, columns = new.shape[1], new.shape[3]
    if cache.ndim != 4 or (cache.shape[2 if paged.layout == "NHD" else 1], cache.shape[3]) != (heads, columns):
        middle = f"page_size, {heads}" if paged.layout == "NHD" else f"{heads}, page_size"
        raise InvalidInput(
            f"{name}_cache: expected [pages, {middle}, {columns}], as the layout is {paged.layout}; "
            f"got {list(cache.shape)}."
        )
    if not columns:
        raise InvalidInput(f"{name}: its head size is 0. It must be at least 1.")
    if tensors.keys().isdisjoint(("block_table", "rows", "slots")) and len(cache) < count:
        raise InvalidInput(f"{name}_cache: with no block table it needs {count} pages; it has {len(cache)}.")
    expanded = any(size > 1 and not stride for size, stride in zip(cache.shape, cache.stride(), strict=True))
    if cache.numel() and (expanded or (columns > 1 and cache.stride(3) != 1)):
        raise InvalidInput(
            f"{name}_cache: it is written in place, so it needs separate, contiguous rows; "
            f"its strides are {list(cache.stride())}."
        )
    return new, cache.transpose(1, 2) if paged.layout == "NHD" else cache


def _check_types(name: str, given: torch.dtype, stored: torch.dtype, changed: bool) -> None:
    if given in FLOATS and stored in (*FLOATS, *_FLOAT8):
        return
    if given is not stored or changed or stored not in (torch.int8, torch.uint8, *_FLOAT8):
        raise InvalidInput(
            f"{name}: {given} cannot be stored in a cache of {stored}{', scaled or rotated' * changed}. Floats go into "
            "a floating or fp8 cache; fp8, int8 and uint8 codes are copied as they are into one of their own dtype."
        )


def _scale(name: str, scale: Tensor, given: Tensor, new: Tensor) -> Tensor:
    """A view of one scale for each row of the arranged tokens."""
    heads = new.shape[1]
    if scale.dtype is not torch.float32 or scale.shape not in ((), (1,), (heads,), given.shape[:-1]):
        raise InvalidInput(
            f"{name}: expected a number, or float32 of shape [], [{heads}] or {list(given.shape[:-1])}; "
            f"got {scale.dtype} of shape {list(scale.shape)}."
        )
    return (scale[:, None] if scale.ndim == 1 else scale.T if scale.ndim == 2 else scale).expand(new.shape[:3])


def _rotary(tensors: Mapping[str, Tensor], interleaved: bool) -> Rotary | None:
    cos, sin, most = tensors.get("cos"), tensors.get("sin"), tensors["k"].shape[-1] // 2
    if cos is None and sin is None:
        return None
    if cos is None or sin is None or (cos.shape, cos.dtype) != (sin.shape, sin.dtype):
        raise InvalidInput("cos, sin: give both, with one shape and dtype.")
    if cos.ndim != 2 or cos.dtype not in FLOATS or not 1 <= cos.shape[1] <= most:
        raise InvalidInput(
            f"cos: expected a floating table of [positions, pairs], with 1 to {most} pairs; "
            f"got {cos.dtype} of shape {list(cos.shape)}."
        )
    return Rotary(2 * cos.shape[1], interleaved=interleaved)


def _check_places(tensors: Mapping[str, Tensor], paged: Paged | Slots) -> None:
    """Refuse, before anything is written, a token that has no place."""
    k, cache = tensors["k"], tensors["k_cache"]
    page_size = cache.shape[1 if paged.layout == "NHD" else 2]
    if isinstance(paged, Slots):
        return check_slots(paged.slots, len(cache) * page_size)
    lengths = paged.kv_lens
    if paged.cu_seqlens_q is not None:
        check_offsets("cu_seqlens_q", paged.cu_seqlens_q, len(k))
    check_pages(paged, lengths, len(cache), page_size)
    counts = [k.shape[2]] * len(lengths) if paged.cu_seqlens_q is None else paged.cu_seqlens_q.diff().tolist()
    positions = len(tensors["cos"]) if "cos" in tensors else math.inf
    for b, (length, count) in enumerate(zip(lengths.tolist(), counts, strict=True)):
        if length < count:
            raise InvalidInput(f"kv_lens[{b}] is {length}, but it must count the sequence's {count} new tokens.")
        if count and length > positions:
            raise InvalidInput(f"cos: it has {positions} positions, but sequence {b} has {length} keys. Lengthen it.")
