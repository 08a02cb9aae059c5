"""A stage that first assumes no rescale gives what one that checks gives."""

import math

import pytest
import torch

import attnkit as ak
from attnkit.components import Causal, PartitionedStage, Sigmoid, Softmax, Softpick, StickBreaking

HOPEFUL = PartitionedStage(query="shared", speculate=True)


def planted(backend, dtype, scores):
    """Tensors whose scores, at a scale of 1, are exactly these for every second query, and zero for the rest."""
    q, k, v = backend.tensors(20, len(scores), heads=1, head=128, dtype=dtype)
    q, k = torch.zeros_like(q), torch.zeros_like(k)
    q[..., ::2, 0], k[..., 0] = 1, scores.to(backend.device)
    return q, k, v


def test_it_is_the_default_on_hopper():
    assert ak.Attention().emit("sm_90", head_dim=128, dtype=torch.bfloat16).config.stage.speculate


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("peak", [5.0, 7.5, 9.0, 12.0, 100.0, 6e4])
def test_one_high_score_in_a_late_tile_is_noticed(quick, dtype, peak):
    """Keys are walked backwards. Peaks lie below the slack, within a sum's leeway, past float16 and past float32."""
    scores = torch.zeros(640)
    scores[[200, 70]] = torch.tensor([peak, peak - 1])
    quick.check(*planted(quick, dtype, scores), scale=1.0)


@pytest.mark.parametrize("first", [-math.inf, -6e4, -200.0])
def test_a_row_may_begin_with_nothing_or_far_below_zero(quick, first):
    scores = torch.where(torch.arange(640) < 384, max(first, -6e4) + 2, first)
    quick.check(*planted(quick, torch.float16, scores), scale=1.0)


def test_a_nan_in_a_tile_that_is_taken_on_trust_shows(quick):
    q, k, v = quick.tensors(20, 640, head=128)
    k[0, 0, 200, 3] = math.nan
    out = ak.attention(q, k, v)
    assert out[0, 0].isnan().all() and not out[0, 1].isnan().any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "state", [Softmax(slack=0.0), Softmax(slack=14.0), Sigmoid(), Softpick(), StickBreaking()], ids=repr
)
def test_any_state_serves_on_any_back_end(family, state):
    q, k, v = family.tensors(70, 520, dtype=torch.float16)
    family.check(q * 3, k, v, state=state, mask=Causal(), stage=HOPEFUL)
