"""Each variant as its paper writes it, on whole matrices. Nothing here comes from attnkit."""

import math

import torch


class Grid:
    """The products and distances of a call. The last query lines up with the last key."""

    def __init__(self, q, k, v, lengths=None):
        group, queries, keys = q.shape[1] // k.shape[1], q.shape[2], k.shape[2]
        self.q, self.k, self.v = q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        self.products = q @ self.k.mT
        self.scores = self.products / math.sqrt(q.shape[3])
        self.i, self.j = torch.arange(keys - queries, keys).clamp(min=0), torch.arange(keys)
        self.distance = torch.arange(keys - queries, keys)[:, None] - self.j
        self.causal = self.distance >= 0
        if lengths is not None:
            self.causal = self.causal & (self.j < lengths[:, None, None, None])


def softmax(logits, visible):
    seen = visible.any(-1, keepdim=True)
    return logits.masked_fill(~visible & seen, -math.inf).softmax(-1) * seen


def alibi(grid, slopes, window):
    logits = grid.scores - slopes[:, None, None] * grid.distance
    return softmax(logits, grid.causal & (grid.distance < window)) @ grid.v


def gemma(grid, documents):
    together = documents[:, None, grid.i, None] == documents[:, None, None, :]
    return softmax(50 * torch.tanh(grid.products / 12 / 50), grid.causal & together) @ grid.v


def t5(grid, table):
    buckets = [n if n < 16 else min(31, 16 + math.floor(16 * math.log(n / 16) / math.log(8))) for n in grid.j.tolist()]
    return softmax(grid.products + table[:, torch.tensor(buckets)[grid.distance.clamp(min=0)]], grid.causal) @ grid.v


def forgetting(grid, kept):
    return softmax(grid.scores + kept[..., grid.i, None] - kept[..., None, :], grid.causal) @ grid.v


def sinks(grid, logits):
    terms = grid.scores.exp() * grid.causal
    return terms / (logits.exp()[:, None, None] + terms.sum(-1, keepdim=True)) @ grid.v


def sigmoid(grid, length):
    return (torch.sigmoid(grid.scores - math.log(length)) * grid.causal) @ grid.v


def relu(grid, length):
    return (grid.scores.clamp(min=0) / length * grid.causal) @ grid.v


def hstu(grid, length):
    return (grid.scores * grid.scores.sigmoid() / length * grid.causal) @ grid.v


def differential(grid, a, b, layer):
    dim, start = a.shape[1], 0.8 - 0.6 * math.exp(-0.3 * layer)
    halves = zip(grid.q.split(dim, -1), grid.k.split(dim, -1), strict=True)
    first, second = (softmax(q @ k.mT / math.sqrt(dim), grid.causal) for q, k in halves)
    out = (first - (torch.exp(a[0] @ b[0]) - torch.exp(a[1] @ b[1]) + start) * second) @ grid.v
    return (1 - start) * out / (out.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def softpick(grid):
    scores = grid.scores * grid.causal
    # The shift only weighs epsilon. As in the streaming form, it is at least 0 and a constant to the gradient.
    top = scores.detach().amax(-1, keepdim=True).clamp(min=0)
    terms = (scores - top).exp() - (-top).exp()
    return terms.relu() / (terms.abs().sum(-1, keepdim=True) + 1e-8) @ grid.v


def stick_breaking(grid):
    visible = grid.causal & (grid.distance > 0)
    left, weights = 1.0, []
    for j in reversed(grid.j.tolist()):
        weights.append(left * grid.scores[..., j].sigmoid() * visible[..., j])
        left = left * torch.where(visible[..., j], torch.sigmoid(-grid.scores[..., j]), 1)
    return torch.stack(weights[::-1], -1) @ grid.v


def retention(grid, gamma):
    decayed = grid.scores * gamma[:, None, None] ** grid.distance.clamp(min=0) * grid.causal
    return decayed / decayed.abs().sum(-1, keepdim=True).clamp(min=1) @ grid.v
