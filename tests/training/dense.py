"""Small float64 problems, and plain torch to compare them with."""

import math

import torch


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def problem(queries=21, keys=30):
    return leaves((2, 2, queries, 8), (2, 1, keys, 8), (2, 1, keys, 8))


def scores_of(q, k):
    return q @ k.mT / math.sqrt(q.shape[3])


def assert_same(out, expected, sources):
    """Two results agree, and so do their gradients."""
    upstream = torch.randn_like(out)
    ours, theirs = ([x, *torch.autograd.grad(x, sources, upstream)] for x in (out, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-12)
