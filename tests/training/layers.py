"""A layer whose hooks have parameters and buffers."""

import torch

import attnkit as ak
from attnkit.components import Causal


class Relative(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(2, 8))

    def forward(self, score, b, h, q_idx, kv_idx):
        return score + self.table.tanh()[h, (q_idx - kv_idx) % 8]


class Allowed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.rand(30) < 0.7)

    def forward(self, b, h, q_idx, kv_idx):
        return self.keys[kv_idx]


class Layer(torch.nn.Module):
    """One hook is a module of its own, and another is a method of the module that holds the attention."""

    def __init__(self, **fields):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(2))
        self.attend = ak.Attention(score=[Relative(), self.sharpen], mask=Causal() & Allowed(), **fields)

    def sharpen(self, score, b, h, q_idx, kv_idx):
        return score * self.gain[h]

    def forward(self, q, k, v):
        return self.attend(q, k, v)
