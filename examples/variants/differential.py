"""Differential attention: the difference of two softmax maps, applied to the same values.

The maps have keys of their own, and a GQA group shares its keys as well as its values. So each head's two keys are
laid side by side, and its two queries are padded with zeros where the other's key lies. They are then two query heads
of one group: one call, with no copy of V, at the price of a first product twice as deep. Each map is still a job of
its own, which reads V for itself, and the subtraction is done in torch.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm

import attnkit as ak
from attnkit.components import Causal


class DifferentialAttention(torch.nn.Module):
    """q and k are [batch, heads, seq, 2 * dim], with the first map's columns first. v is as wide."""

    def __init__(self, dim: int, layer: int) -> None:
        super().__init__()
        self.dim, self.start = dim, 0.8 - 0.6 * math.exp(-0.3 * layer)
        self.a, self.b = (torch.nn.Parameter(0.1 * torch.randn(2, dim)) for _ in range(2))
        self.attend = ak.Attention(mask=Causal(), scale=dim**-0.5)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        pairs = torch.stack([pad(q[..., : self.dim], (0, self.dim)), pad(q[..., self.dim :], (self.dim, 0))], 2)
        first, second = self.attend(pairs.flatten(1, 2), k, v).unflatten(1, (-1, 2)).unbind(2)
        grow, shrink = (self.a * self.b).sum(-1).exp()
        return (1 - self.start) * rms_norm(first - (grow - shrink + self.start) * second, [v.shape[-1]], eps=1e-5)


if __name__ == "__main__":
    attend = DifferentialAttention(dim=16, layer=2)
    q, k, v = torch.randn(3, 2, 4, 200, 32, requires_grad=True)
    attend(q, k, v).sum().backward()
    print("gradient of a:", attend.a.grad)
