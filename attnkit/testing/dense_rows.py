"""A row program's reductions, on [batch, heads, queries, keys] tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_BISECTIONS = 80


class DenseRow:
    """It stands for a `Row`, and shares no code with one."""

    def __init__(self, visible: Tensor, dtype: torch.dtype) -> None:
        self._visible, self._dtype = visible, dtype

    def _hidden(self, value: Any, fill: float) -> Tensor:
        return torch.where(self._visible, torch.as_tensor(value, device=self._visible.device).to(self._dtype), fill)

    def sum(self, value: Any) -> Tensor:
        return self._hidden(value, 0).sum(-1, keepdim=True)

    def mean(self, value: Any) -> Tensor:
        return self.sum(value) / self.sum(1)

    def max(self, value: Any, least: float = -math.inf) -> Tensor:
        return self._hidden(value, -math.inf).flip(-1).max(-1, keepdim=True).values.clamp(min=least)

    def min(self, value: Any) -> Tensor:
        return -self.max(-value)

    def cumsum(self, value: Any, *, reverse: bool = False) -> Tensor:
        terms = self._hidden(value, 0)
        return terms.flip(-1).cumsum(-1).flip(-1) if reverse else terms.cumsum(-1)

    def sum_after(self, value: Any) -> Tensor:
        return torch.nn.functional.pad(self.cumsum(value, reverse=True)[..., 1:], (0, 1))

    def softmax(self, value: Any) -> Tensor:
        logits = self._hidden(value, -math.inf)
        none = (logits == -math.inf).all(-1, keepdim=True)
        return torch.where(none, 0, torch.where(none, 0, logits).softmax(-1))

    def logsumexp(self, value: Any) -> Tensor:
        return self._hidden(value, -math.inf).logsumexp(-1, keepdim=True)

    def solve(self, function: Callable[[Tensor], Tensor], low: Any, high: Any) -> Tensor:
        """By bisection. One step of Newton's, which moves it by nothing, gives the root its gradient."""
        low, high = (self.sum(0) + end for end in (low, high))
        with torch.no_grad():
            at_low, at_high, a, b = function(low), function(high), low, high
            for _ in range(_BISECTIONS):
                middle = a / 2 + b / 2
                beyond = function(middle) * at_low.sign() > 0
                a, b = torch.where(beyond, middle, a), torch.where(beyond, b, middle)
        with torch.enable_grad():
            value = function(trial := b.detach().requires_grad_())
            slope = torch.autograd.grad(value.sum(), trial, materialize_grads=True)[0] if value.requires_grad else 0 * b
        value = function(b := b.detach())
        root = b - torch.where(slope == 0, 0, (value - value.detach()) / torch.where(slope == 0, 1, slope))
        nearer = torch.where(at_low.abs() <= at_high.abs(), low, high)
        return torch.where(at_low.sign() * at_high.sign() <= 0, root, nearer)
