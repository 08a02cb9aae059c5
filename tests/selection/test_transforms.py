"""Selections under `torch.func` and `torch.compile`, and with row programs, statistics and several products."""

import math

import pytest
import torch

import attnkit as ak
from attnkit import components as c
from tests.rows.formulas import assert_agrees, causal, combine, page, products, spread
from tests.serving.batches import on

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
exact = on("interpret-cpu")
CAUSAL = ak.Attention(mask=c.Causal())


def small(backend, batch=1):
    return backend.tensors(3, 9, batch=batch, heads=2, kv_heads=1, head=4, dtype=torch.float64)


def seen(scores, lists, block):
    keys = torch.arange(scores.shape[3], device=scores.device)
    return spread((lists[..., None] == keys // block).any(-2), scores.shape[1]) & causal(scores)


def weights(scores, lists, block):
    return scores.masked_fill(~seen(scores, lists, block), -math.inf).softmax(-1)


@pytest.mark.slow(most=0)
def test_several_products_and_statistics_have_two_derivatives(family):
    dtype = torch.float32 if family.name == "cpu" else torch.bfloat16
    q, k, v = family.tensors(5, 150, heads=6, kv_heads=1, head=32, dtype=dtype)
    lists = torch.randint(-1, 4, (1, 2, 5, 3), device=q.device).index_fill(3, torch.tensor([1], device=q.device), 0)
    attend = ak.Attention(state=page()["differential"], mask=c.Causal(), statistics={"mass": ak.KeySum()})

    def ours(q, k, v, other, share):
        options = {"inputs": {"share": share}, "selected": ak.Selected(lists, block=40), "return_statistics": True}
        out, found = attend((q, q), (k, other), v, **options)
        return torch.cat([out.flatten(), found["mass"].flatten()])

    def formula(q, k, v, other, share):
        both = weights(products(q, k), lists, 40) - share[:, None, None] * weights(products(q, other), lists, 40)
        return torch.cat([combine(both, v).flatten(), both.sum(2).flatten()])

    assert_agrees(ours, formula, q, k, v, family.randn(1, 3, 150, 32, dtype=dtype), family.randn(6) / 4, order=2)


@exact
def test_a_key_that_is_listed_twice_counts_twice_and_one_that_is_not_is_never_read(family):
    q, k, v = small(family)
    attend, listed = ak.Attention(state=lambda s, row: s * row.max(s) + row.cumsum(s)), torch.tensor([1, 4, 4, 6, 6])
    k[:, :, 2], v[:, :, 5] = math.nan, math.nan

    def ours(*tensors):
        return attend(*tensors, selected=listed.roll(2).int().expand(1, 3, 5))

    def formula(q, k, v):
        scores = products(q, k[:, :, listed])
        return combine(scores * scores.amax(-1, keepdim=True) + scores.cumsum(-1), v[:, :, listed])

    assert_agrees(ours, formula, q, k, v)


@exact
def test_each_sample_chooses_its_keys_and_gets_its_gradient(family):
    def ours(q, k, v):
        return CAUSAL(q, k, v, selected=ak.Selected(ak.top_k(q, k, 4, mask=c.Causal()))).sin().sum()

    def formula(q, k, v):
        scores = products(q, k)
        lists = scores.sum(1, keepdim=True).masked_fill(~causal(scores), -math.inf).topk(4).indices
        return combine(weights(scores, lists, 1), v).sin().sum()

    q, k, v = small(family, batch=2)
    found, expected = (
        torch.vmap(torch.func.grad(f, (0, 1, 2)), (0, None, 0))(q[:, None], k[:1], v[:, None]) for f in (ours, formula)
    )
    torch.testing.assert_close(found, expected)
    with pytest.raises(ak.Unavailable, match="Pass it in `inputs`"):
        torch.vmap(lambda gain: ak.top_k(q, k, 4, score=lambda score, b, h, i, j: score * gain[j]))(k[..., 0, :, 0])


@pytest.mark.slow
@exact
def test_the_function_top_k_compiles_whole_and_follows_its_arguments(family):
    def step(q, k, v, count, mask):
        def score(score, b, h, q_idx, kv_idx, *, gain):
            return score * gain[kv_idx] + kv_idx % count

        lists = ak.top_k(q, k, count, score=score, mask=mask, inputs={"gain": v[0, 0, :, 0]})
        return attend(q, k, v, selected=ak.Selected(lists))

    def after(first):
        return lambda b, h, q_idx, kv_idx: kv_idx > first

    attend, tensors = ak.Attention(state=page()["standardised"]), [each.requires_grad_() for each in small(family)]
    compiled, band = torch.compile(step, fullgraph=True, backend="aot_eager"), c.Causal()
    for arguments in (2, band), (3, band), (3, after(1)), (3, after(5)):
        found, expected = (torch.autograd.grad(f(*tensors, *arguments).sin().sum(), tensors) for f in (compiled, step))
        torch.testing.assert_close(found, expected)


@pytest.mark.slow
@exact
def test_a_hook_that_captures_a_tensor_of_the_graph_breaks_it(family):
    def step(q, k):
        gain = k[0, 0, :, 0] * 2
        return ak.top_k(q, k, 3, score=lambda score, b, h, q_idx, kv_idx: score * gain[kv_idx])

    with pytest.raises(Exception, match="Pass a tensor in `inputs`"):
        torch.compile(step, fullgraph=True, backend="eager")(*small(family)[:2])
    compiled = torch.compile(step, backend="eager")
    for q, k, _ in small(family), small(family):
        assert torch.equal(compiled(q, k), step(q, k))
