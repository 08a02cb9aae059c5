"""`top_k` on random calls, against the scores of whole matrices in float64."""

import math

import attrs
import pytest
import torch
from hypothesis import strategies as st

import attnkit as ak
from attnkit import components as c
from attnkit.testing.dense import Dense, widened
from tests.ops.calls import Drawn, circumstances
from tests.ops.cases import SHARDS, cases, for_each_draw


@st.composite
def rankings(draw, backend):
    """Cases whose `selected` and `groups` are those of the lists to make."""
    case = draw(cases(backend, trains=False, forces=False))
    variant = case.variant | {"state": c.Softmax(), "writer": None, "value_reader": case.variant["key_reader"]}
    return attrs.evolve(
        case,
        variant=variant,
        value=case.head,
        latent=False,
        selected=draw(st.sampled_from([5, 1, 40, 200])),
        groups=draw(st.sampled_from([1, case.kv_heads, case.group, case.heads])),
    )


@pytest.mark.slow(most=0)
@pytest.mark.parametrize("shard", range(SHARDS))
def test_any_combination_lists_the_best_keys(family, shard):
    for_each_draw(rankings(family), family, shard, 5, check)


def check(case, backend):
    """Scores that are nearer than their rounding may be ranked either way."""
    drawn, fields = Drawn(attrs.evolve(case, selected=None), backend), ("score", "mask", "query_reader", "key_reader")
    choose = ak.TopK(case.selected, groups=case.groups, **{name: case.variant[name] for name in fields})
    call = {name: each for name, each in drawn.call.items() if name != "v"}
    with circumstances(case):
        found = choose(**call, inputs=drawn.inputs, scale=case.scale)
    for (q, k, _), own, lists in zip(drawn.parts, drawn.own, drawn.split(found), strict=True):
        if not q.shape[2]:
            continue
        exact, plain = (_totals(case, q, k, drawn.shared | own, dtype) for dtype in (torch.float64, case.dtype))
        seen, keys = exact > -math.inf, torch.arange(k.shape[2], device=k.device)
        listed = (lists[..., None] == keys).any(-2)
        assert torch.equal(lists, lists.sort(descending=True).values) and not (listed & ~seen).any()
        assert torch.equal(listed.sum(-1), seen.sum(-1).clamp(max=case.selected))
        assert torch.equal(listed.sum(-1), (lists != -1).sum(-1))
        if seen.any():
            slack = 4 * (plain - exact)[seen].abs().max() + 16 * torch.finfo(case.dtype).eps
            assert (exact.where(~listed, -math.inf).amax(-1) <= exact.where(listed, math.inf).amin(-1) + slack).all()


def _totals(case, q, k, inputs, dtype):
    """Each group's summed scores, and −∞ where its first head does not see the key."""
    always = None if case.variant["mask"] is None else case.variant["mask"] | c.Window(None, None)
    whole, inputs = tuple(slice(0, size) for size in q.shape[:3]), widened(inputs)
    masked, unmasked = (
        Dense(ak.Blueprint(**case.variant | change), (q, k, k), inputs, case.scale, dtype).piece(whole)
        for change in ({}, {"mask": always})
    )
    totals = unmasked.scores.double().unflatten(1, (case.groups, -1)).sum(2)
    return totals.masked_fill(~masked.visible[:, :: case.heads // case.groups], -math.inf)
