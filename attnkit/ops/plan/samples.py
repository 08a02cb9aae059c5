"""Kernels read plain tensors, so a batch that a vmap has hidden goes to them one sample at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnkit.runtime.torch_private import batched_at, innermost_batch, samples_at


def for_each_sample(function: Callable[..., Sequence[Any]], *tensors: Any) -> Sequence[Any]:
    """`function(*tensors)`, under the vmap of `is_grads_batched`, which asks for no rule. Any tensor may be None."""
    level, count = max(map(innermost_batch, tensors))
    if not level:
        return function(*tensors)
    samples = [[None] * count if x is None else samples_at(x, level, count) for x in tensors]
    found = [for_each_sample(function, *sample) for sample in zip(*samples, strict=True)]
    return [None if each[0] is None else batched_at(torch.stack(each), level) for each in zip(*found, strict=True)]


class Underived(torch.autograd.Function):
    """`function(*tensors)`, which has no derivative, on the plain tensors beneath those of `torch.func`."""

    @staticmethod
    def forward(function: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
        return function(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, result: torch.Tensor) -> None:
        ctx.mark_non_differentiable(result)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        return None

    @staticmethod
    def vmap(info: Any, dims: Sequence[int | None], *given: Any) -> tuple[torch.Tensor, int]:
        samples = [[x] * info.batch_size if d is None else x.unbind(d) for x, d in zip(given, dims, strict=True)]
        return torch.stack([Underived.apply(*sample) for sample in zip(*samples, strict=True)]), 0
