"""Gemma 2's soft cap, on sequences that each hold several documents. Tiles between documents are never visited."""

import torch
from torch import Tensor

import attnkit as ak
from attnkit.components import Causal, Softcap


def same_document(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor, *, q_pos: Tensor, documents: Tensor) -> Tensor:
    """`documents` numbers each token's document, as [batch, keys]. A query that precedes every key has none."""
    return documents[b, q_pos.clamp(min=0)] == documents[b, kv_idx]


attend = ak.Attention(score=Softcap(50.0), mask=Causal() & same_document, scale=144**-0.5)

if __name__ == "__main__":
    q, k, v = (torch.randn(2, 4, 200, 32, requires_grad=True) for _ in range(3))
    documents = (torch.rand(2, 200) < 0.02).cumsum(-1)
    attend(q, k, v, inputs={"documents": documents}).sum().backward()
    print("gradient of q:", q.grad)
