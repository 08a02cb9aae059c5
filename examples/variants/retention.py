"""Retention: scores decay with distance, and are the weights, divided by their absolute sum if that passes 1."""

import torch
from torch import Tensor

import attnkit as ak
from attnkit.components import Causal, Normaliser


class Retention(Normaliser):
    def weight(self, score: Tensor) -> Tensor:
        return score

    def term(self, score: Tensor) -> Tensor:
        return score.abs()

    def factor(self, total: Tensor) -> Tensor:
        return 1 / total.clamp(min=1)


def retention(gamma: Tensor) -> ak.Attention:
    """`gamma` has each head's decay. The score function captures it, and it gets a gradient if it requires one."""

    def decay(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor, *, q_pos: Tensor) -> Tensor:
        return score * torch.exp(gamma.log()[h] * (q_pos - kv_idx))

    return ak.Attention(score=decay, mask=Causal(), state=Retention())


if __name__ == "__main__":
    gamma = (1 - 2 ** -torch.arange(5.0, 9.0)).requires_grad_()
    q, k, v = torch.randn(3, 2, 4, 200, 32, requires_grad=True)
    retention(gamma)(q, k, v).square().mean().backward()
    print("gradient of gamma:", gamma.grad)
