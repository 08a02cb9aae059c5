"""Tensors as kernels see them: shapes and strides."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from attnkit.blueprint.expansion import LONGEST_STAGE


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


def layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    """All that a plan may depend on."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % 16 == 0


def like_queries(q: View, columns: int) -> View:
    """A dense tensor whose batch, heads and tokens are ordered as q's are, so that the caller's reshape is free."""
    shape, steps = (*q.shape[:3], columns), q.strides
    order = [2, 1] if shape[1] > 1 and shape[2] > 1 and steps[1] < steps[2] else [1, 2]
    inside = [
        place + 1 for place, dim in enumerate(order) if shape[0] > 1 and shape[dim] > 1 and 0 < steps[0] < steps[dim]
    ]
    order.insert(max(inside, default=0), 0)
    strides = View.contiguous(*(shape[dim] for dim in order), columns).strides
    return View(shape, (*(strides[order.index(dim)] for dim in range(3)), 1))


def row_facts(view: View, address: int, itemsize: int) -> tuple[int, bool]:
    """Of a [batch, heads, tokens, columns] tensor: the bytes, up to 16, on which its rows start and end; and whether it
    is narrow, as `Signature` means. Plans know of an address only whether 16 divides it."""
    steps = [step for size, step in zip(view.shape[:3], view.strides, strict=False) if size > 1]
    boundary = itemsize if address % 16 else math.gcd(16, itemsize * math.gcd(view.shape[3], *steps))
    return boundary, view.strides[2] * min(view.shape[2], LONGEST_STAGE) * itemsize < 2**31 - 2**16
