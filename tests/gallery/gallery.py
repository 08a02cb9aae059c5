"""The gallery's variants, from the standard components and the examples, each beside its formula."""

import functools
import math
import runpy
from collections.abc import Callable
from pathlib import Path

import attrs
import torch

import attnkit as ak
from attnkit.components import Alibi, Causal, Sigmoid, SlidingWindow, Softmax, Softpick, StickBreaking

from . import formulas

EXAMPLES = Path(__file__).parents[2] / "examples" / "variants"
BATCH, HEADS, KV_HEADS, HEAD = 2, 4, 2, 32


@functools.cache
def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@attrs.frozen
class Variant:
    attend: ak.Attention
    formula: Callable[[formulas.Grid], torch.Tensor]
    inputs: dict = attrs.Factory(dict)
    captured: dict = attrs.Factory(dict)

    @property
    def trained(self):
        tensors = (*self.inputs.values(), *self.captured.values(), *self.attend.parameters())
        return [tensor for tensor in tensors if tensor.requires_grad]


# Each takes the number of keys, and what makes a trained tensor of some values.


def alibi(keys, trained):
    slopes = trained(2 ** (-8 * torch.arange(1, HEADS + 1) / HEADS))
    attend = ak.Attention(score=Alibi(), mask=SlidingWindow(70))
    return Variant(attend, lambda grid: formulas.alibi(grid, slopes, 70), {"slopes": slopes})


def gemma(keys, trained):
    documents = trained(torch.stack([torch.arange(keys) // 71, (torch.arange(keys) + 30) // 31])).detach().int()
    attend = example("packed_documents")["attend"]
    return Variant(attend, lambda grid: formulas.gemma(grid, documents), {"documents": documents})


def t5(keys, trained):
    attend = example("t5_bias")["t5_attention"](HEADS).to(trained(torch.zeros(())))
    return Variant(attend, lambda grid: formulas.t5(grid, *attend.parameters()))


def forgetting(keys, trained):
    kept = trained(torch.nn.functional.logsigmoid(torch.randn(BATCH, HEADS, keys) + 3).cumsum(-1))
    return Variant(example("forgetting")["attend"], lambda grid: formulas.forgetting(grid, kept), {"kept": kept})


def sinks(keys, trained):
    logits = trained(torch.tensor([0.0, 3.0, -2.0, 100.0]))
    attend = ak.Attention(state=Softmax(sinks=True), mask=Causal())
    return Variant(attend, lambda grid: formulas.sinks(grid, logits), {"sinks": logits})


def sigmoid(keys, trained):
    attend = ak.Attention(state=Sigmoid(bias=-math.log(200)), mask=Causal())
    return Variant(attend, lambda grid: formulas.sigmoid(grid, 200))


def relu(keys, trained):
    attend = ak.Attention(state=example("pointwise")["Relu"](200), mask=Causal())
    return Variant(attend, lambda grid: formulas.relu(grid, 200))


def hstu(keys, trained):
    attend = ak.Attention(state=example("pointwise")["Hstu"](200), mask=Causal())
    return Variant(attend, lambda grid: formulas.hstu(grid, 200))


def softpick(keys, trained):
    return Variant(ak.Attention(state=Softpick(), mask=Causal()), formulas.softpick)


def stick_breaking(keys, trained):
    attend = ak.Attention(state=StickBreaking(), mask=lambda b, h, q_idx, kv_idx, *, q_pos: kv_idx < q_pos)
    return Variant(attend, formulas.stick_breaking)


def retention(keys, trained):
    gamma = trained(1 - 2 ** -torch.arange(2.0, 2 + HEADS))
    attend = example("retention")["retention"](gamma)
    return Variant(attend, lambda grid: formulas.retention(grid, gamma), captured={"gamma": gamma})


VARIANTS = {
    each.__name__: each
    for each in (alibi, gemma, t5, forgetting, sinks, sigmoid, relu, hstu, softpick, stick_breaking, retention)
}


def build(name, keys, dtype=torch.float32, device="cpu"):
    """A variant whose own tensors have this dtype."""
    return VARIANTS[name](keys, lambda values: values.to(device, dtype).requires_grad_())


def tensors(queries, keys, largest=None, dtype=torch.float64, device="cpu", scale=None):
    """Grouped q, k and v. If `largest` is given, the scaled scores reach it with both signs."""
    q = torch.randn(BATCH, HEADS, queries, HEAD, dtype=torch.float64)
    k, v = torch.randn(2, BATCH, KV_HEADS, keys, HEAD, dtype=torch.float64)
    if largest is not None:
        scores = formulas.Grid(q, k, v).products * (scale or HEAD**-0.5)
        q = q * largest / min(scores.max(), -scores.min())
    return [each.to(device, dtype).requires_grad_() for each in (q, k, v)]
