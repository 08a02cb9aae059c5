"""Kernels read memory by address, which some tensors that look ordinary do not have."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from attnkit._errors import InvalidInput, Unavailable
from attnkit.runtime.torch_private import is_transformed, is_zero_tensor


def check_storage(tensors: Iterable[tuple[str, Any]]) -> None:
    """Refuse a tensor, among these named values, whose elements are not what lies at its address."""
    for name, tensor in tensors:
        if not isinstance(tensor, Tensor):
            continue
        if is_transformed(tensor):
            raise Unavailable(
                f"{name}: kernels cannot read a tensor under vmap or another torch.func transform. "
                "Merge the mapped dimension into the batch, and differentiate with backward() or torch.autograd.grad."
            ) from None
        if tensor.is_neg():
            raise InvalidInput(f"{name}: it is a lazily negated view. Pass its .resolve_neg().")
        if tensor.layout is torch.strided and not tensor.data_ptr() and tensor.numel() and not tensor.is_meta:
            raise InvalidInput(
                f"{name}: this {type(tensor).__name__} has no memory of its own. Pass a plain tensor that has, "
                "such as a DTensor's .to_local()."
            )


def materialised(gradient: Tensor | None) -> Tensor | None:
    """An upstream gradient that kernels can read. Autograd may give zeros with no memory, or negate lazily."""
    if gradient is None:
        return None
    if is_zero_tensor(gradient):
        return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    if is_transformed(gradient) or not gradient.data_ptr():
        check_storage([("the upstream gradient", gradient)])
    return gradient.resolve_neg()
