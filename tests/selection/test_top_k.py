"""Small whole numbers make every score exact, and ties common, so lists must equal those of a stable sort."""

import math

import pytest
import torch
from torch.autograd import forward_ad

import attnkit as ak
from attnkit import components as c
from tests.serving.batches import Batch, indices, on, pack

CHIPS = on("cpu", "interpret-sm_90", "simulate-gfx942", "simulate-gfx950", "gpu")


def expected(scores, count, groups, visible=None):
    totals = scores.unflatten(1, (groups, -1)).sum(2)
    totals = totals if visible is None else totals.masked_fill(~visible, -math.inf)
    best, order = totals.flip(-1).sort(descending=True, stable=True)
    keys = (totals.shape[-1] - 1 - order).masked_fill(best == -math.inf, -1)
    return torch.nn.functional.pad(keys, (0, count), value=-1)[..., :count].sort(descending=True).values.int()


def products(q, k):
    return q.double() @ k.double().repeat_interleave(q.shape[1] // k.shape[1], 1).mT


def causal(q, k):
    return torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril(k.shape[2] - q.shape[2])


def whole(backend, *lengths, **sizes):
    return [each.round() for each in backend.tensors(*lengths, **sizes)[:2]]


@pytest.mark.slow(most=0)
@CHIPS
@pytest.mark.parametrize(
    ("heads", "kv_heads", "groups", "head", "dtype"),
    [(6, 2, 2, 128, torch.bfloat16), (2, 1, 2, 20, torch.float16), (4, 2, 1, 32, torch.float32)],
)
def test_lists_hold_the_best_visible_keys_and_the_later_of_equals(family, heads, kv_heads, groups, head, dtype):
    q, k = whole(family, 70, 400, batch=2, heads=heads, kv_heads=kv_heads, head=head, dtype=dtype)
    for count in (1, 16, 90, 500):
        found = ak.top_k(q, k, count, groups=groups, mask=c.Causal(), scale=0.5)
        assert torch.equal(found, expected(products(q, k), count, groups, causal(q, k)))


def test_scores_that_rise_all_the_way_or_are_not_finite_are_ranked(quick):
    q, k = (each * 0 for each in whole(quick, 3, 300, heads=1, head=16))
    bias = -torch.arange(300.0, device=quick.device).repeat(1, 1, 3, 1)
    bias[..., 1, [7, 200, 290]], bias[..., 2, 2:] = bias.new_tensor([math.nan, math.inf, -math.nan]), -math.inf
    found = ak.top_k(q, k, 4, score=c.Bias(), inputs={"bias": bias})
    assert found[0, 0].tolist() == [[3, 2, 1, 0], [290, 200, 7, 0], [1, 0, -1, -1]]


def indexer(score, b, h, q_idx, kv_idx, *, weights):
    return weights[b, h, q_idx] * score.relu()


def same_document(b, h, q_idx, kv_idx, *, documents):
    return documents[q_idx] == documents[kv_idx]


@pytest.mark.slow(most=0)
@pytest.mark.parametrize(("queries", "compiled"), [(300, False), (300, True), (3, False)])
@on("cpu", "interpret-sm_90", "gpu")
def test_heads_are_summed_after_the_score_function_under_any_mask(family, queries, compiled):
    q, k = whole(family, queries, 300, heads=4, kv_heads=1, head=16, dtype=family.dtypes[-1])
    weights, documents = family.randn(1, 4, queries).round().requires_grad_(), torch.arange(300, device=q.device) // 170
    choose = ak.TopK(20, score=indexer, mask=same_document)
    choose = torch.compile(choose, fullgraph=True, backend="aot_eager") if compiled else choose
    found = choose(q.requires_grad_(), k, inputs={"weights": weights, "documents": documents}, scale=1.0)
    scores = weights[..., None] * products(q, k).relu()
    assert torch.equal(found, expected(scores, 20, 1, documents[:queries, None] == documents))


@pytest.mark.slow(most=1)
@CHIPS
@pytest.mark.parametrize(("layout", "longest", "heads"), [("packed", 70, 4), ("paged", 70, 4), ("paged", 2, 80)])
def test_each_sequence_ranks_its_own_keys(family, layout, longest, heads):
    batch = Batch(family, [longest, 0, 3, 2], [300, 9, 5, 0], heads=heads, head=32)
    for each in (*batch.q, *batch.k):
        each.round_()
    call = {name: each for name, each in getattr(batch, layout)().items() if name != "v"}
    wanted = [expected(products(q, k), 8, 2, causal(q, k)) for q, k in zip(batch.q, batch.k, strict=True)]
    assert torch.equal(ak.top_k(**call, count=8, mask=c.Causal(), scale=1.0), pack(wanted))


@pytest.mark.slow(most=0)
def test_keys_may_be_quantised(family):
    q, k = whole(family, 5, 100, head=32)
    choose = ak.TopK(6, key_reader=c.Dequantise())
    found = choose(q, k.to(torch.int8), inputs={"scale": -0.5}, scale=1.0)
    assert torch.equal(found, expected(-products(q, k), 6, 2))


@pytest.mark.slow(most=0)
def test_on_a_gpu_bad_input_gives_lists_that_attention_refuses(quick, unchecked):
    batch = Batch(quick, [1, 1], [40, 40], head=32)
    call = batch.paged()
    call["sequences"].block_table[1, 1] = indices(99, quick.device)
    found = ak.top_k(call["q"], call["k"], 4, sequences=call["sequences"])
    assert (found[0] >= 0).all()
    assert (found[1] == -2).all()
    assert unchecked.named() == {"block_table"}


def test_bad_arguments_are_refused():
    q, k = torch.ones(2, 1, 4, 5, 8)
    with pytest.raises(ak.InvalidConfig, match="count: expected a whole number from 1"):
        ak.top_k(q, k, 0)
    with pytest.raises(ak.InvalidInput, match="3 groups do not divide q's 4 heads"):
        ak.top_k(q, k, 2, groups=3)


def test_a_tangent_changes_no_list():
    q, k = torch.randn(2, 1, 1, 5, 8)
    with ak.interpret(), forward_ad.dual_level():
        assert torch.equal(ak.top_k(forward_ad.make_dual(q, q), k, 2), ak.top_k(q, k, 2))
