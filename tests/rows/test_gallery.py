"""Each recipe of the manual agrees with its formula."""

import math

import pytest
import torch

import attnkit as ak
from attnkit.components import Causal
from tests.rows.formulas import assert_agrees, attention, causal, combine, page, products, softmax, spread
from tests.serving.batches import on

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")


def state(name):
    return ak.Attention(state=page()[name], mask=Causal())


def sparsemax(q, k, v):
    scores = products(q, k)
    scores = scores.masked_fill(~causal(scores), -1e4)
    ranked = scores.sort(-1, descending=True).values
    excess = ranked.cumsum(-1) - 1
    support = (ranked * torch.arange(1, k.shape[2] + 1, device=q.device) > excess).sum(-1, keepdim=True)
    return combine((scores - excess.gather(-1, support - 1) / support).relu(), v)


def standardised(q, k, v):
    scores = products(q, k)
    seen = causal(scores)
    centred = (scores - (scores * seen).sum(-1, keepdim=True) / seen.sum(-1, keepdim=True)) * seen
    return combine(
        softmax(centred / (centred.square().sum(-1, keepdim=True) / seen.sum(-1, keepdim=True) + 1e-5).sqrt()), v
    )


def contextual(q, k, v, logits):
    scores = products(q, k)
    position = (scores.sigmoid() * causal(scores)).flip(-1).cumsum(-1).flip(-1).clamp(max=63)
    below, above = (logits.gather(-1, index.long()) for index in (position.floor(), position.ceil()))
    return combine(softmax(scores + torch.lerp(below, above, position - position.floor())), v)


def statistics(q, k, v):
    weights, scores = softmax(products(q, k)), products(q, k)
    distance = torch.arange(q.shape[2], device=q.device)[:, None] - torch.arange(k.shape[2], device=q.device)
    found = [scores.masked_fill(~causal(scores), -math.inf).amax(-1), -(weights * (weights + 1e-300).log()).sum(-1)]
    found += [weights.sum(-2), (weights * distance).sum(-1) / 50]
    return torch.cat([*found, *(each.sum(-1) for each in weights.split(64, -1))], -1)


def our_statistics(q, k, v):
    blocks = ak.RowSum(bucket=lambda b, h, q_idx, kv_idx: kv_idx // 64, size=3)
    named = {each.name: each for each in page()["watched"].statistics} | {"by_block": blocks}
    *found, distance, blocks = ak.Attention(mask=Causal(), statistics=named)(q, k, v, return_statistics=True)[
        1
    ].values()
    return torch.cat([*found, distance / 50, *blocks.unbind(-1)], -1)


def differential(q, k, v, share):
    first, second = (softmax(products(a, b)) for a, b in zip(q.chunk(2, -1), k.chunk(2, -1), strict=True))
    return combine(first - share[:, None, None] * second, v)


def latent(q, k, v, q_rotary, k_rotary):
    whole = torch.cat([spread(k, q.shape[1]), spread(k_rotary, q.shape[1])], -1)
    return attention(torch.cat([q, q_rotary], -1), whole, v)


def indexer_loss(q, k, v, q_index, k_index, gates):
    scores = (products(q_index, k_index).relu() * gates.mT[..., None]).sum(1, keepdim=True)
    logs = scores.masked_fill(~causal(scores), -math.inf).log_softmax(-1).masked_fill(~causal(scores), 0)
    return -(softmax(products(q, k)).detach().mean(1) * logs[:, 0]).sum(-1)


# Ours, the formula, and the shapes of further tensors.
RECIPES = {
    "sparsemax": (lambda *x: state("sparsemax")(*x), sparsemax, []),
    "standardised": (lambda *x: state("standardised")(*x), standardised, []),
    "contextual": (lambda *x: state("contextual")(*x[:3], inputs={"logits": x[3]}), contextual, [(2, 4, 70, 64)]),
    "statistics": (our_statistics, statistics, []),
    "differential": (
        lambda q, k, v, share: state("differential")(q.chunk(2, -1), k.chunk(2, -1), v, inputs={"share": share}),
        differential,
        [(4,)],
    ),
    "latent": (
        lambda q, k, v, a, b: ak.Attention(mask=Causal())((q, a), (k, b), v, scale=(32 + 16) ** -0.5),
        latent,
        [(2, 4, 70, 16), (2, 1, 150, 16)],
    ),
    "indexer": (
        lambda q, k, v, *rest: page()["indexer_loss"](q, k, *rest),
        indexer_loss,
        [(2, 2, 70, 16), (2, 1, 150, 16), (2, 70, 2)],
    ),
    "weights": (lambda q, k, v: ak.Attention(mask=Causal()).weights(q, k), lambda q, k, v: softmax(products(q, k)), []),
}


def check(backend, name, dtype, order):
    ours, formula, shapes = RECIPES[name]
    tensors = backend.tensors(70, 150, batch=2, heads=4, kv_heads=2, head=32, value=48, dtype=dtype)
    assert_agrees(ours, formula, *tensors, *(backend.randn(*shape, dtype=dtype) for shape in shapes), order=order)


@pytest.mark.slow
@on("interpret-cpu")
@pytest.mark.parametrize("name", sorted(RECIPES.keys() - {"sparsemax"}))  # its search is slow to interpret
def test_a_recipe_and_its_gradients_are_exact(family, name):
    check(family, name, torch.float64, order=1)


@pytest.mark.slow
@on("interpret-cpu")
@pytest.mark.parametrize("name", RECIPES)
def test_so_are_its_further_derivatives(family, name):
    check(family, name, torch.float64, order=2)


@pytest.mark.slow(most=2)
@on("cpu", "interpret-sm_90", "simulate-gfx942", "simulate-gfx950", "gpu")
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains_on_every_chip(family, name):
    check(family, name, torch.float32 if family.name == "cpu" else torch.bfloat16, order=1)


@pytest.mark.slow
@on("interpret-sm_80", "gpu")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["standardised", "contextual", "differential"])
def test_other_dtypes(family, name, dtype):
    check(family, name, dtype, order=1)
