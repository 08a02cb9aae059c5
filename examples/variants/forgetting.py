"""Forgetting attention: each token has a gate in (0, 1), and a key fades by the product of the gates after it."""

import torch
from torch import Tensor

import attnkit as ak
from attnkit.components import Causal


def forget(
    score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor, *, q_pos: Tensor, kept: Tensor
) -> Tensor:
    """`kept` is the running sum of the gates' logarithms, as [batch, heads, keys]."""
    return score + (kept[b, h, q_pos] - kept[b, h, kv_idx])


attend = ak.Attention(score=forget, mask=Causal())

if __name__ == "__main__":
    q, k, v = torch.randn(3, 2, 4, 200, 32, requires_grad=True)
    gates = torch.randn(2, 4, 200, requires_grad=True)
    out = attend(q, k, v, inputs={"kept": torch.nn.functional.logsigmoid(gates + 3).cumsum(-1)})
    out.square().mean().backward()
    print("gradient of the gates:", gates.grad)
