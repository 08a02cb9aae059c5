"""What queries, keys and values must be, and the forms in which kernels take them."""

from __future__ import annotations

from typing import Any

import torch

from attnkit._errors import InvalidInput, Unavailable
from attnkit.ops.call.arrangement import DENSE, Arrangement
from attnkit.targets import DType
from attnkit.traits.widening import LONGEST_SEQUENCE

FLOAT8 = tuple(dtype.name for dtype in DType if dtype.float8)
QUANTISED = (*FLOAT8, "int8", "uint8")
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_tensors(q: Any, k: Any, v: Any, arrangement: Arrangement = DENSE) -> None:
    """Refuse queries, keys and values that do not fit together."""
    tensors = {"q": q, "k": k, "v": v}
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or tensor.is_nested or tensor.layout is not torch.strided:
            nested = ", which is nested. Give its values and offsets to ak.Packed" * getattr(tensor, "is_nested", False)
            raise InvalidInput(f"{name}: expected a dense torch.Tensor; got {type(tensor).__name__}{nested}.")
        if tensor.ndim != 4:
            raise InvalidInput(
                f"{name}: expected [batch, heads, seq, dim]; got the shape {list(tensor.shape)}. "
                "Add or merge dimensions."
            )
    leader = next((name for name, tensor in tensors.items() if dtype_name(tensor.dtype) not in QUANTISED), "q")
    for name, tensor in tensors.items():
        alike = tensor.dtype == tensors[leader].dtype or dtype_name(tensor.dtype) in QUANTISED
        if not alike or tensor.device != q.device:
            what, other = ("device", "q") if alike else ("dtype", leader)
            raise InvalidInput(
                f"{name}: its {what} is {getattr(tensor, what)}, but {other}'s is {getattr(tensors[other], what)}. "
                "Convert one with .to()."
            )
    if (dtype := tensors[leader].dtype) not in FLOATS and dtype_name(dtype) not in QUANTISED:
        raise InvalidInput(f"{leader}: expected float16, bfloat16, float32 or float64, or 8-bit codes; got {dtype}.")
    matches = [("v", 0, "k", "batch size"), ("v", 1, "k", "number of heads"), ("v", 2, "k", "length")]
    matches += [("k", 0, "q", "batch size")] * (arrangement.keys == "dense")
    matches += [("k", 3, "q", "head size")] * (q.is_floating_point() and k.is_floating_point())
    for name, dim, other, what in matches:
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


def result_dtype(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None = None) -> torch.dtype:
    """The dtype of the first tensor that is not quantised; bfloat16 if all are."""
    return next((x.dtype for x in (q, k, v, out) if x is not None and x.dtype in FLOATS), torch.bfloat16)


def autocast(tensor: torch.Tensor) -> torch.Tensor:
    """As for PyTorch's own attention: every floating type but float64 is lowered."""
    kind = tensor.device.type
    lowered = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and tensor.dtype in FLOATS[:3]
    return tensor.to(torch.get_autocast_dtype(kind)) if lowered else tensor


def with_contiguous_rows(q: Any, k: Any, v: Any, arrangement: Arrangement = DENSE) -> tuple[Any, Any, Any]:
    """The same tensors; only one whose last dimension is strided is copied."""
    try:
        if q.stride(3) == k.stride(3) == v.stride(3) == 1:
            return q, k, v
    except (AttributeError, IndexError, RuntimeError, TypeError):
        pass
    check_tensors(q, k, v, arrangement)
    q, k, v = (x if x.stride(3) == 1 or x.shape[3] == 1 else x.contiguous() for x in (q, k, v))
    return q, k, v
