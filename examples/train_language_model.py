"""Train a small byte-level language model with forgetting attention, beside a twin that computes it densely.

    python examples/train_language_model.py [--steps 300] [--device cuda]

The text is Python's own language reference, which comes with the interpreter.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import attnkit as ak
from attnkit.components import Causal

WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 64, 2, 2, 128, 8

Attend = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def forget(
    score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor, *, q_pos: Tensor, kept: Tensor
) -> Tensor:
    return score + (kept[b, h, q_pos] - kept[b, h, kv_idx])


forgetting = ak.Attention(score=forget, mask=Causal())


def fused(q: Tensor, k: Tensor, v: Tensor, kept: Tensor) -> Tensor:
    return forgetting(q, k, v, inputs={"kept": kept})


def dense(q: Tensor, k: Tensor, v: Tensor, kept: Tensor) -> Tensor:
    scores = q @ k.mT / math.sqrt(q.shape[-1]) + (kept[..., :, None] - kept[..., None, :])
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill(future, -math.inf).softmax(-1) @ v


class Block(nn.Module):
    """The learned gates are the model's only sense of position."""

    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend, self.norm = attend, nn.LayerNorm(WIDTH)
        self.qkv, self.gates, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, HEADS), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        q, k, v = self.qkv(normed).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        kept = nn.functional.logsigmoid(self.gates(normed)).mT.cumsum(-1)
        x = x + self.out(self.attend(q, k, v, kept).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def train(attend: Attend, steps: int, device: str = "cpu") -> Iterator[float]:
    """The loss of each step. The first weights and the batches are the same in every run."""
    torch.manual_seed(0)
    blocks = [Block(attend) for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(256, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    text = torch.frombuffer(bytearray(" ".join(" ".join(topics.values()).split()).encode()), dtype=torch.uint8)
    for starts in torch.randint(len(text) - CONTEXT, (steps, BATCH, 1)):
        tokens = text[starts + torch.arange(CONTEXT + 1)].to(device, torch.long)
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train with fused and with dense attention, and compare the losses.")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", default="cpu")
    # So small a model gains little from threads, and on a busy machine they spend their time waiting for each other.
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    runs = zip(*(train(attend, options.steps, options.device) for attend in (fused, dense)), strict=True)
    print("step   attnkit     dense")
    for step, (ours, theirs) in enumerate(runs, 1):
        if step in (1, options.steps) or step % 25 == 0:
            print(f"{step:4}  {ours:8.5f}  {theirs:8.5f}")


if __name__ == "__main__":
    main()
