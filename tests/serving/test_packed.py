"""Sequences of different lengths, end to end."""

import pytest
import torch

import attnkit as ak
from attnkit.components import Alibi, Causal, SlidingWindow, Softmax, StickBreaking
from attnkit.ops.plan import specialised
from attnkit.testing import assert_accurate_gradients

from .batches import Batch, on, pack

CAUSAL = ak.Attention(mask=Causal())


def train(batch, attend, inputs=None):
    """Check the output, and each sequence's gradients."""
    for tensor in (*batch.q, *batch.k, *batch.v):
        tensor.requires_grad_()
    out = batch.check(attend, batch.packed(), inputs)
    for result, *tensors in zip(batch.split(out, packed=True), batch.q, batch.k, batch.v, strict=True):
        assert_accurate_gradients(result, attend, *tensors, inputs=inputs)


@pytest.mark.slow
def test_each_sequence_attends_and_trains_alone(family):
    train(Batch(family, [130, 1, 17], [130, 70, 9], heads=2, kv_heads=1), CAUSAL)


@pytest.mark.slow
def test_empty_sequences_give_zeros_and_zero_gradients(family):
    train(Batch(family, [0, 25, 3], [7, 0, 3]), CAUSAL)


@pytest.mark.slow
@on("cpu", "simulate-gfx942", "gpu")
def test_a_few_queries_of_wide_grouped_heads_train_among_empty_sequences(family):
    for lengths in (([0, 5, 3], [7, 0, 3]), ([0, 1, 0, 1], [4, 9, 0, 2])):
        train(Batch(family, *lengths, head=256, heads=9, kv_heads=3), CAUSAL)


def test_tokens_past_the_last_offset_get_zeros(family):
    call = Batch(family, [4, 26], [4, 26]).packed()
    tensors = {name: torch.cat([call[name], call[name][:2] * torch.nan]).requires_grad_() for name in "qkv"}
    out, lse = CAUSAL(**call | tensors, return_lse=True)
    assert torch.equal(out[:30], CAUSAL(**call))
    assert lse[30:].isneginf().all()
    for result in (out, *torch.autograd.grad(out, list(tensors.values()), torch.ones_like(out))):
        assert result[:30].isfinite().all() and not result[30:].any()


def test_nan_in_one_sequence_stays_there(family):
    batch = Batch(family, [20, 9, 30], [20, 9, 30])
    clean = CAUSAL(**batch.packed())
    for tensor in (batch.q[1], batch.k[1], batch.v[1]):
        tensor.fill_(torch.nan)
    out = CAUSAL(**batch.packed())
    assert out[20:29].isnan().all()
    assert torch.equal(out[:20], clean[:20]) and torch.equal(out[29:], clean[29:])


@pytest.mark.slow
@on("interpret-gfx942")
def test_scores_masks_and_states_train_on_packed_tokens(family):
    inputs = {"slopes": family.randn(4).abs().requires_grad_(), "sinks": family.randn(4).requires_grad_()}
    local = ak.Attention(score=Alibi(), mask=Causal() & SlidingWindow(20), state=Softmax(sinks=True))
    train(Batch(family, [70, 5], [90, 5]), local, inputs)
    train(Batch(family, [70, 5], [90, 5]), ak.Attention(mask=Causal(), state=StickBreaking()))


@pytest.mark.slow
@on("cpu", "interpret-sm_90")
def test_hooks_can_read_tensors_that_are_packed_as_the_tokens_are(family):
    def forget(score, b, h, q_idx, kv_idx, *, q_token, kv_token, gates):
        return score + gates[q_token, h] - gates[kv_token, h]

    def kept(b, h, q_idx, kv_idx, *, kv_token, keep):
        return keep[kv_token]

    lengths = [70, 0, 21]
    batch, attend = Batch(family, lengths, lengths), ak.Attention(score=forget, mask=Causal() & kept)
    inputs = {"gates": family.randn(91, 4), "keep": family.randn(91) > -1}
    out = attend(**batch.packed(), inputs=inputs)
    batch.verify(attend, out, inputs=lambda b: {name: x.split(lengths)[b] for name, x in inputs.items()})


@on("cpu", "gpu")
def test_seventy_thousand_sequences_need_no_new_kernel(family, monkeypatch):
    CAUSAL(**Batch(family, [1, 1], [1, 1]).packed())
    monkeypatch.setattr(specialised, "Specialised", None)
    q, k, v = (pack([each]).contiguous() for each in family.tensors(70000, heads=1))
    offsets = torch.arange(70001, dtype=torch.int32, device=family.device)
    assert torch.equal(CAUSAL(q, k, v, sequences=ak.Packed(offsets, offsets)), v)
