"""ReLU attention and HSTU: a weight depends on its own score alone. HSTU's may be negative."""

from dataclasses import dataclass

import torch
from torch import Tensor

import attnkit as ak
from attnkit.components import Causal, Normaliser


@dataclass(frozen=True)
class Relu(Normaliser):
    length: int

    def weight(self, score: Tensor) -> Tensor:
        return torch.relu(score) / self.length


@dataclass(frozen=True)
class Hstu(Normaliser):
    length: int

    def weight(self, score: Tensor) -> Tensor:
        return torch.nn.functional.silu(score) / self.length


if __name__ == "__main__":
    for state in (Relu(length=200), Hstu(length=200)):
        q, k, v = (torch.randn(2, 4, 200, 32, requires_grad=True) for _ in range(3))
        ak.Attention(state=state, mask=Causal())(q, k, v).sum().backward()
        print(f"gradient of q under {state}:", q.grad)
