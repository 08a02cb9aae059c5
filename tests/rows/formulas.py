"""Whole matrices of float64, and a comparison of every kind of derivative with theirs."""

import functools
import math
import re
from pathlib import Path

import torch

import attnkit as ak

TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@functools.cache
def page():
    """What the manual's page defines."""
    text = (Path(__file__).parents[2] / "docs" / "rows.md").read_text(encoding="utf-8")
    names = {"__name__": "manual"}
    with ak.interpret():
        exec(compile("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), "rows.md", "exec"), names)
    return names


def spread(x, heads):
    return x.repeat_interleave(heads // x.shape[1], 1)


def products(q, k, heads=None):
    heads = heads or q.shape[1]
    return spread(q, heads) @ spread(k, heads).mT * q.shape[3] ** -0.5


def causal(scores):
    queries, keys = (torch.arange(size, device=scores.device) for size in scores.shape[2:])
    return keys <= queries[:, None] + len(keys) - len(queries)


def softmax(scores):
    return scores.masked_fill(~causal(scores), -math.inf).softmax(-1)


def combine(weights, v):
    return weights @ spread(v, weights.shape[1])


def attention(q, k, v):
    return combine(softmax(products(q, k)), v)


def assert_near(found, exact, dtype, what=""):
    """Relative to the whole, since a kink may fall on either side of one score."""
    assert found.shape == exact.shape, what
    error = (found.double() - exact).norm() / exact.norm().clamp(min=1e-6)
    assert error <= TOLERANCES[dtype], f"{what}: {error:.3g}"


def _derivatives(function, tensors, order, cast):
    generator, leaves = torch.Generator().manual_seed(1), [cast(x).detach().requires_grad_() for x in tensors]

    def like(x):
        return torch.randn(x.shape, generator=generator).bfloat16().to(x)

    found = {"output": (out := function(*leaves))}
    if order >= 1:
        first = torch.autograd.grad(out, leaves, like(out), create_graph=order > 1, materialize_grads=True)
        found |= {f"gradient {place}": each for place, each in enumerate(first)}
    if order >= 2:
        directions = [*map(like, leaves)]
        along = sum((a * b).sum() for a, b in zip(first, directions, strict=True))
        second = torch.autograd.grad(along, leaves, materialize_grads=True)
        found |= {f"second derivative {place}": each for place, each in enumerate(second)}
        found["tangent"] = torch.func.jvp(function, (*(x.detach() for x in leaves),), (*directions,))[1]
    return found


def assert_agrees(ours, formula, *tensors, order=1):
    """In its output and its gradients; at the second order, in their gradients and in its tangent too."""
    found = _derivatives(ours, tensors, order, lambda x: x)
    for what, exact in _derivatives(formula, tensors, order, torch.Tensor.double).items():
        assert_near(found[what], exact, tensors[0].dtype, what)
