"""Tensors as kernels see them: shapes and strides."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch

from attnkit.blueprint.expansion import LONGEST_STAGE
from attnkit.targets import DType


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


def row_facts(views: Collection[View], addresses: Iterable[int], dtype: DType) -> tuple[bool, bool]:
    """Whether some [batch, heads, tokens, columns] tensors are aligned, and whether narrow, as `Signature` means."""
    steps = [step for shape, strides in views for size, step in zip(shape[:3], strides, strict=False) if size > 1]
    offsets = [step * dtype.bytes for step in (*steps, *(view.shape[3] for view in views))]
    reach = max(view.strides[2] * min(view.shape[2], LONGEST_STAGE) for view in views)
    return not any(offset % 16 for offset in (*offsets, *addresses)), reach * dtype.bytes < 2**31 - 2**16
