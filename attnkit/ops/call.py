"""Checks the arguments of a call, and splits what shapes a kernel from what is given at launch."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import attrs
import torch

from attnkit._errors import InvalidInput, Unavailable
from attnkit.blueprint import Blueprint
from attnkit.blueprint.blueprint import inputs_of
from attnkit.blueprint.expansion import LONGEST_STAGE
from attnkit.targets import DType
from attnkit.traits import Input, InputSpec, Signature

LONGEST_SEQUENCE = 2**30 - 1
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class View(NamedTuple):
    """How a kernel sees a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> View:
        return cls(tuple(tensor.shape), tensor.stride())

    @classmethod
    def contiguous(cls, *shape: int) -> View:
        return cls(shape, tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape))))


@attrs.frozen
class Call:
    """One call, without its addresses."""

    signature: Signature
    views: Mapping[str, View]
    """The query, key, value, output and tensor inputs, by their names in kernels."""
    scalars: Mapping[str, float]


def check_tensors(q: Any, k: Any, v: Any) -> None:
    """Refuse queries, keys and values that do not fit together."""
    tensors = {"q": q, "k": k, "v": v}
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or tensor.is_nested or tensor.layout is not torch.strided:
            raise InvalidInput(f"{name}: expected a dense torch.Tensor; got {type(tensor).__name__}.")
        if tensor.ndim != 4:
            raise InvalidInput(
                f"{name}: expected [batch, heads, seq, dim]; got the shape {list(tensor.shape)}. "
                "Add or merge dimensions."
            )
        if tensor.dtype != q.dtype or tensor.device != q.device:
            what = "dtype" if tensor.dtype != q.dtype else "device"
            raise InvalidInput(
                f"{name}: its {what} is {getattr(tensor, what)}, but q's is {getattr(q, what)}. Convert one with .to()."
            )
    if q.dtype not in _FLOATS:
        raise InvalidInput(f"q: expected float16, bfloat16, float32 or float64; got {q.dtype}.")
    matches = (("k", 0, "q", "batch size"), ("k", 3, "q", "head size"), ("v", 0, "k", "batch size"))
    for name, dim, other, what in (*matches, ("v", 1, "k", "number of heads"), ("v", 2, "k", "length")):
        own, expected = tensors[name].shape[dim], tensors[other].shape[dim]
        if own != expected:
            raise InvalidInput(
                f"{name}: its {what} is {own}, but {other}'s is {expected}. Tensors are [batch, heads, seq, dim]."
            )
    if q.shape[1] % k.shape[1] if k.shape[1] else q.shape[1]:
        raise InvalidInput(
            f"k: its {k.shape[1]} heads do not divide q's {q.shape[1]}. Tensors are [batch, heads, seq, dim]."
        )
    if max(q.shape[2], k.shape[2], q.shape[0] * q.shape[1] * q.shape[2] // 2) > LONGEST_SEQUENCE:
        raise Unavailable(
            f"q, k: a call takes sequences of up to {LONGEST_SEQUENCE} tokens, and twice that many rows of queries; "
            f"got the shapes {list(q.shape)} and {list(k.shape)}. Split it."
        )


def autocast(tensor: torch.Tensor) -> torch.Tensor:
    """As for PyTorch's own attention: every floating type but float64 is lowered."""
    kind = tensor.device.type
    lowered = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and tensor.is_floating_point()
    return tensor.to(torch.get_autocast_dtype(kind)) if lowered and tensor.dtype is not torch.float64 else tensor


def like_queries(q: View, columns: int) -> View:
    """A dense tensor whose heads and tokens are ordered as q's are, so that the caller's reshape is free."""
    batch, heads, tokens, _ = q.shape
    if heads > 1 and tokens > 1 and q.strides[1] < q.strides[2]:
        strides = View.contiguous(batch, tokens, heads, columns).strides
        return View((batch, heads, tokens, columns), (strides[0], strides[2], strides[1], 1))
    return View.contiguous(batch, heads, tokens, columns)


def row_facts(views: Collection[View], addresses: Iterable[int], dtype: DType) -> tuple[bool, bool]:
    """Whether some [batch, heads, tokens, columns] tensors are aligned, and whether narrow, as `Signature` means."""
    steps = [step for shape, strides in views for size, step in zip(shape[:3], strides, strict=False) if size > 1]
    offsets = [step * dtype.bytes for step in (*steps, *(view.shape[3] for view in views))]
    reach = max(view.strides[2] * min(view.shape[2], LONGEST_STAGE) for view in views)
    return not any(offset % 16 for offset in (*offsets, *addresses)), reach * dtype.bytes < 2**31 - 2**16


def describe_call(
    blueprint: Blueprint,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    inputs: Mapping[str, Any],
    scale: Any,
    dropout: bool = False,
) -> Call:
    """Validate a call whose tensors have contiguous rows."""
    check_tensors(q, k, v)
    dtype, head_dim = DType.of(q.dtype), q.shape[3]
    scale = blueprint.scale if scale is None else scale
    if scale is None:
        scale = 1 / math.sqrt(head_dim or 1)
    elif not isinstance(scale, numbers.Real) or not math.isfinite(scale):
        raise InvalidInput(
            f"scale: expected a finite Python number; got {scale!r}. For a tensor, use a score function."
        )
    views = {"query": View.of(q), "key": View.of(k), "value": View.of(v)}
    views["output"] = like_queries(views["query"], v.shape[3])
    aligned, narrow = row_facts(views.values(), [each.data_ptr() for each in (q, k, v)], dtype)
    scalars: dict[str, float] = {"scale": float(scale), "group": max(q.shape[1] // max(k.shape[1], 1), 1)}

    specs, sizes = [], {"batch": q.shape[0], "heads": q.shape[1], "queries": q.shape[2], "keys": k.shape[2]}
    wanted = _check_names(blueprint, inputs)
    for name in sorted(inputs):
        value = inputs[name]
        if isinstance(value, torch.Tensor):
            views[f"input_{name}"] = view = _input_view(wanted[name], value, q.device, sizes)
            specs.append(InputSpec(name, DType.of(value.dtype), len(view.shape)))
        else:
            specs.append(InputSpec(name, _number_type(wanted[name], value, dtype), None))
            scalars[f"input_{name}"] = value
    signature = Signature(
        dtype=dtype,
        head_dim=head_dim,
        value_dim=v.shape[3],
        aligned=aligned,
        narrow=narrow,
        dropout=dropout,
        positive_scale=2**-20 <= scale <= 2**20,
        few_queries=q.shape[2] <= 4,
        inputs=tuple(specs),
    )
    return Call(signature, views, scalars)


def _check_names(blueprint: Blueprint, inputs: Mapping[str, Any]) -> dict[str, Input]:
    wanted = inputs_of(blueprint)
    for name in inputs:
        if name not in wanted:
            close = difflib.get_close_matches(str(name), wanted, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(map(repr, wanted)) or 'none'}."
            raise InvalidInput(f"inputs: this attention has no input {name!r}. {hint}")
    for name, each in wanted.items():
        if each.required and name not in inputs:
            raise InvalidInput(f"inputs: {name!r} is missing. Pass inputs={{{name!r}: ...}}.")
    return wanted


def _number_type(wanted: Input, value: Any, dtype: DType) -> DType:
    if wanted.dims is not None or not isinstance(value, numbers.Real):
        expected = "a tensor or a number" if wanted.dims is None else "a tensor"
        raise InvalidInput(f"inputs[{wanted.name!r}]: expected {expected}; got {type(value).__name__}.")
    if isinstance(value, bool):
        return DType.bool
    if isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**63:
            raise InvalidInput(f"inputs[{wanted.name!r}]: {value} does not fit in 64 bits. Pass a float.")
        return DType.int32 if abs(int(value)) < 2**30 else DType.int64
    return DType.float64 if dtype is DType.float64 else DType.float32


def _input_view(wanted: Input, tensor: torch.Tensor, device: torch.device, sizes: Mapping[str, int]) -> View:
    place = f"inputs[{wanted.name!r}]"
    if tensor.device != device:
        raise InvalidInput(f"{place}: it is on {tensor.device}, but q is on {device}. Move it with .to().")
    if tensor.layout is not torch.strided or str(tensor.dtype).removeprefix("torch.") not in DType.__members__:
        raise InvalidInput(
            f"{place}: kernels read dense tensors of {', '.join(DType.__members__)}; got {tensor.dtype}."
        )
    if wanted.kind != "any" and not (
        tensor.dtype is torch.bool if wanted.kind == "bool" else tensor.is_floating_point()
    ):
        raise InvalidInput(f"{place}: expected a {wanted.kind} tensor; got {tensor.dtype}. Convert it with .to().")
    if wanted.dims is None:
        return View.of(tensor)
    shape = [sizes[dim] for dim in wanted.dims]
    try:
        return View.of(tensor.expand(shape))
    except RuntimeError:
        raise InvalidInput(
            f"{place}: the shape {list(tensor.shape)} does not broadcast to [{', '.join(wanted.dims)}] = {shape}."
        ) from None
