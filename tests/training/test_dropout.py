"""With the identity for V, the output is the matrix of weights, and so shows which were dropped."""

import math

import pytest
import torch

import attnkit as ak
from attnkit.components import Bias, Causal, Softmax, Softpick, StickBreaking
from attnkit.testing import assert_accurate, assert_accurate_gradients, reference
from attnkit.traits import Input

KEYS = 64


def survivors(attend, batch=1, heads=2, queries=KEYS, dtype=torch.float32, device="cpu", seed=0):
    """Which weights a seed keeps, of those that the mask shows."""
    q, k = (torch.zeros(batch, heads, size, KEYS, dtype=dtype, device=device) for size in (queries, KEYS))
    if seed is not None:
        torch.manual_seed(seed)
    return attend(q, k, torch.eye(KEYS, dtype=dtype, device=device).expand_as(k)) != 0


class Thinned(Softmax):
    """For the dense reference: softmax under a given dropout mask."""

    def weights(self, rows, state, scores):
        fields, weights = super().weights(rows, state, scores)
        return fields, weights * rows.site.inputs["survivors"] / 0.7

    @property
    def inputs(self):
        return {"survivors": Input("survivors")}


@pytest.mark.slow
def test_both_passes_drop_the_same_weights(family):
    attend, dtype = ak.Attention(mask=Causal(), dropout=0.3), torch.bfloat16
    kept = survivors(attend, 2, 4, 50, dtype, family.device)
    q, k, v = (x.requires_grad_() for x in family.tensors(50, KEYS, batch=2, heads=4, kv_heads=2, dtype=dtype))
    torch.manual_seed(0)
    out, lse = attend(q, k, v, return_lse=True)
    fixed, inputs = ak.Blueprint(mask=Causal(), state=Thinned()), {"survivors": kept}
    assert_accurate(out, fixed, q, k, v, inputs=inputs, lse=lse)
    assert_accurate_gradients(out, fixed, q, k, v, inputs=inputs, lse=lse)


def test_every_back_end_draws_the_same_mask_from_a_seed(family, monkeypatch):
    # Devices have generators of their own, so the seed is drawn on the CPU.
    draw = torch.randint
    monkeypatch.setattr(torch, "randint", lambda *bounds, device: draw(*bounds).to(device))
    attend = ak.Attention(mask=Causal(), dropout=0.3)
    with ak.interpret():
        expected = survivors(attend, queries=150)
    assert torch.equal(survivors(attend, queries=150, dtype=torch.bfloat16, device=family.device).cpu(), expected)


@pytest.mark.parametrize("state", [Softmax(sinks=True), Softpick(), StickBreaking()], ids=repr)
def test_any_state_combines_with_dropout(state):
    attend = ak.Attention(score=Bias(), mask=Causal(), state=state, dropout=0.25)
    torch.manual_seed(1)
    q, k, v, bias, sinks = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((1, 2, 40, 8), (1, 1, KEYS, 8), (1, 1, KEYS, 8), (40, KEYS), (2,))
    )
    inputs = {"bias": bias} | ({"sinks": sinks} if isinstance(state, Softmax) else {})
    with ak.interpret():
        kept = survivors(ak.Attention(dropout=0.25), queries=40)
        torch.manual_seed(0)
        out = attend(q, k, v, inputs=inputs)
    weights, _ = reference(attend.eval(), q, k, torch.eye(KEYS, dtype=torch.float64)[None, None], inputs=inputs)
    upstream, sources = torch.randn_like(out), [q, k, v, *inputs.values()]
    ours, theirs = ([x, *torch.autograd.grad(x, sources, upstream)] for x in (out, weights * kept / 0.75 @ v))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12)


def test_the_mask_follows_torchs_generator():
    attend = ak.Attention(dropout=0.3)
    first, following = survivors(attend), survivors(attend, seed=None)
    assert torch.equal(first, survivors(attend)) and torch.equal(following, survivors(attend, seed=None))
    assert not torch.equal(first, following) and not torch.equal(first, survivors(attend, seed=1))


def test_evaluation_drops_nothing_and_draws_no_number():
    torch.manual_seed(0)
    before = torch.get_rng_state()
    assert survivors(ak.Attention(dropout=0.3).eval(), seed=None).all()
    assert torch.equal(before, torch.get_rng_state())


def test_dropping_everything_gives_zeros():
    q, k, v = (torch.randn(1, 1, 9, 8, requires_grad=True) for _ in range(3))
    with ak.interpret():
        out = ak.Attention(dropout=1.0)(q, k, v)
    assert not any(each.any() for each in (out, *torch.autograd.grad(out.sum(), (q, k, v))))


def test_weights_are_dropped_independently_and_at_the_given_rate():
    attend = ak.Attention(dropout=0.3)
    kept = torch.stack([survivors(attend, 4, 4, 512, seed=seed) for seed in range(4)])
    standard = (kept.double() - 0.7) / math.sqrt(0.7 * 0.3)

    def deviations(values, *kept_dims):
        """The largest of some means, in standard errors."""
        sums = values.sum([dim for dim in range(5) if dim not in kept_dims])
        return sums.abs().max() / math.sqrt(values.numel() / sums.numel())

    assert deviations(standard) < 5
    for dim in range(5):  # seeds, sequences, heads, queries and keys
        assert deviations(standard, dim) < 5
        assert all(deviations(standard * standard.roll(lag, dim)) < 5 for lag in (1, 3))
    assert deviations(standard * standard.roll((1, 1), (3, 4))) < 5
    assert deviations(standard * standard.roll((1, -1), (3, 4))) < 5
    assert len(kept.flatten(0, 3).unique(dim=0)) == kept[..., 0].numel()
