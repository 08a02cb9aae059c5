"""The dense reference, against formulas that are written out in full."""

import math
import operator

import attrs
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import attnkit as ak
from attnkit import dsl
from attnkit.components import Alibi, Causal, SlidingWindow, Softcap, Softmax
from attnkit.dsl.eager import stand_ins
from attnkit.testing import dense, reference
from attnkit.testing.eager import evaluating
from attnkit.traits import Observation, Summary


def tensors(queries=9, keys=13):
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 4, queries, 8), (2, 2, keys, 8), (2, 2, keys, 5)
    return [torch.randn(shape, dtype=torch.float64, generator=generator, requires_grad=True) for shape in shapes]


def scores_of(q, k):
    return q @ k.repeat_interleave(2, 1).mT / math.sqrt(8)


def distances(q, k):
    return torch.arange(q.shape[2])[:, None] + k.shape[2] - q.shape[2] - torch.arange(k.shape[2])


def assert_same_with_gradients(actual, expected, sources):
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12)
    found, wanted = (torch.autograd.grad(each.sin().sum(), sources) for each in (actual, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("scores_at_once", [1, 40, 250, 2**20])
def test_any_chunking_gives_pytorchs_attention(monkeypatch, scores_at_once):
    monkeypatch.setitem(dense._SCORES_AT_ONCE, "cpu", scores_at_once)
    q, k, v = tensors()
    out, _ = reference(ak.Blueprint(mask=Causal(align="start")), q, k, v)
    assert_same_with_gradients(out, scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True), (q, k, v))


def test_standard_components_mean_their_formulas():
    q, k, v = tensors()
    slopes, sinks = (torch.linspace(0.1, top, 4, dtype=torch.float64, requires_grad=True) for top in (1, 3))
    blueprint = ak.Blueprint(score=[Softcap(2.0), Alibi()], mask=SlidingWindow(4), state=Softmax(sinks=True))
    out, lse = reference(blueprint, q, k, v, inputs={"slopes": slopes, "sinks": sinks})
    apart = distances(q, k)
    scores = 2 * torch.tanh(scores_of(q, k) / 2) - slopes[:, None, None] * apart
    scores = scores.masked_fill((apart < 0) | (apart > 3), -math.inf)
    logits = torch.cat([scores, sinks[:, None, None].expand(2, 4, 9, 1)], -1)
    torch.testing.assert_close(lse, logits.logsumexp(-1))
    assert_same_with_gradients(out, logits.softmax(-1)[..., :-1] @ v.repeat_interleave(2, 1), (q, k, v, slopes, sinks))


def test_score_functions_are_not_called_where_keys_are_hidden():
    q, k, v = tensors()
    table = torch.rand(4, 3, dtype=torch.float64, requires_grad=True)

    def score(score, b, h, q_idx, kv_idx, *, q_pos):
        score += table[h][q_pos - kv_idx] * torch.log(q_pos - kv_idx + 1)
        return score

    out, _ = reference(ak.Blueprint(score=score, mask=SlidingWindow(3)), q, k, v)
    apart = distances(q, k)
    near = apart.clamp(0, 2)
    scores = (scores_of(q, k) + table[:, near] * torch.log(near + 1)).masked_fill(apart != near, -math.inf)
    assert_same_with_gradients(out, scores.softmax(-1) @ v.repeat_interleave(2, 1), (q, k, v, table))


def test_readers_and_the_writer_transform_the_tensors():
    q, k, v = tensors()
    blueprint = ak.Blueprint(
        key_reader=lambda load, b, h, token, column: load(token - 1, column) * (h + 1),
        writer=lambda value, b, h, token, column: value + column,
    )
    shifted = torch.nn.functional.pad(k, (0, 0, 1, -1)) * torch.tensor([1, 2])[:, None, None]
    expected = scaled_dot_product_attention(q, shifted, v, enable_gqa=True) + torch.arange(5)
    assert_same_with_gradients(reference(blueprint, q, k, v)[0], expected, (q, k, v))


@attrs.frozen
class StickBreaking:
    has_lse = False

    def init(self, rows):
        return {"spent": rows.full(0)}

    def observe(self, rows, state, scores):
        return Observation(state=state, scores=scores)

    def weights(self, rows, state, scores):
        spent = scores.hide(dsl.softplus(scores.values), 0).broadcast(rows.axis, rows.keys)
        left = dsl.exp(-state["spent"] - dsl.running_sum(spent, rows.keys, reverse=True))
        weights = scores.hide(dsl.sigmoid(scores.values) * left, 0)
        return {"spent": state["spent"] + dsl.reduce_sum(spent, rows.keys)}, weights

    def merge(self, rows, near, far):
        return {"spent": near["spent"] + far["spent"]}, 1, dsl.exp(-near["spent"])

    def finish(self, rows, state):
        return Summary()


def test_another_state_runs_through_its_own_methods():
    q, k, v = tensors()
    out, lse = reference(ak.Blueprint(state=StickBreaking(), mask=Causal()), q, k, v)
    taken = scores_of(q, k).sigmoid() * (distances(q, k) >= 0)
    weights = torch.stack([taken[..., j] * (1 - taken[..., j + 1 :]).prod(-1) for j in range(13)], -1)
    assert lse is None
    assert_same_with_gradients(out, weights @ v.repeat_interleave(2, 1), (q, k, v))


@pytest.mark.parametrize("scale", [0.3, 300.0])
def test_a_state_with_branches_agrees_with_the_dense_softmax(scale):
    class Online(Softmax):
        pass

    q, k, v = tensors(queries=15)
    online, closed = (reference(ak.Blueprint(state=s, mask=Causal()), q, k, v, scale=scale) for s in (Online(), None))
    torch.testing.assert_close(online, closed)
    assert all(each.isfinite().all() for each in torch.autograd.grad(online[0].sum(), (q, k, v)))


@pytest.mark.parametrize("keys", [0, 4])
def test_rows_with_no_key_give_zeros_and_no_gradient(keys):
    q, k, v = tensors(keys=keys)
    out, lse = reference(ak.Blueprint(mask=Causal()), q, k, v)
    (gradient,) = torch.autograd.grad([out, lse], q, [torch.ones_like(out), torch.ones_like(lse)])
    assert not out[:, :, :5].any() and not gradient[:, :, :5].any()
    assert (lse[:, :, :5] == -math.inf).all()


def test_dropout_has_no_reference():
    with pytest.raises(ak.Unavailable, match="eval"):
        reference(ak.Blueprint(dropout=0.1), *tensors())


def test_every_stand_in_replaces_a_function_of_the_tile_language():
    with evaluating(torch.device("cpu")):
        names = list(stand_ins.get())
    for name in names:
        token = stand_ins.set({name: lambda *_: "replaced"})
        try:
            assert operator.attrgetter(name)(dsl)(None) == "replaced", name
        finally:
            stand_ins.reset(token)
