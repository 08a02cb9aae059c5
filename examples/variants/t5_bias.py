"""T5's relative position bias: a score function that is a module, so that its table is trained with the model."""

import math

import torch
from torch import Tensor

import attnkit as ak
from attnkit.components import Causal


class T5Bias(torch.nn.Module):
    """Distances below 16 have a bucket each; those up to 128 share 16 more, on a logarithmic scale."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(heads, 32))

    def forward(self, score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor, *, q_pos: Tensor) -> Tensor:
        distance = q_pos - kv_idx
        far = 16 + (torch.log(distance.clamp(min=16) / 16) * (16 / math.log(8))).int()
        return score + self.table[h, torch.where(distance < 16, distance, far.clamp(max=31))]


def t5_attention(heads: int) -> ak.Attention:
    """A decoder's self-attention. T5 does not scale its scores."""
    return ak.Attention(score=T5Bias(heads), mask=Causal(), scale=1.0)


if __name__ == "__main__":
    attend = t5_attention(heads=4)
    q, k, v = torch.randn(3, 2, 4, 200, 32, requires_grad=True)
    attend(q, k, v).square().mean().backward()
    print("gradient of the table:", next(attend.parameters()).grad)
