"""Gradients through what users write."""

import itertools

import pytest
import torch

import attnkit as ak
from attnkit.components import Causal, Normaliser
from attnkit.testing import assert_accurate, assert_accurate_gradients, reference

from .dense import assert_same, leaves, problem, scores_of


def test_detach_stops_a_gradient_in_a_score(interpreted):
    (q, k, v), (gain, frozen) = problem(), leaves(2, 30)

    def score(s, b, h, q_idx, kv_idx):
        return s * torch.sigmoid(s * gain[h]).detach() + gain[h] * s + frozen.detach()[kv_idx]

    out, s, gains = ak.Attention(score=score)(q, k, v), scores_of(q, k), gain[:, None, None]
    assert torch.autograd.grad(out.sum(), frozen, allow_unused=True, retain_graph=True) == (None,)
    expected = (s * torch.sigmoid(s * gains).detach() + gains * s + frozen.detach()).softmax(-1) @ v
    assert_same(out, expected, [q, k, v, gain])


def test_detach_holds_a_normalisers_denominator_constant(interpreted):
    class Retention(Normaliser):
        def weight(self, score):
            return score

        def term(self, score):
            return score.abs()

        def factor(self, total):
            return 1 / total.detach().clamp(min=1)

    q, k, v = problem()
    s = scores_of(q, k)
    assert_same(
        ak.Attention(state=Retention())(q, k, v), s / s.abs().sum(-1, True).detach().clamp(min=1) @ v, [q, k, v]
    )


def test_a_normalisers_inputs_and_parameters_get_gradients(interpreted):
    class Gated(Normaliser, torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.floor = torch.nn.Parameter(torch.tensor(2.0, dtype=torch.float64))

        def weight(self, score, *, bias):
            return torch.sigmoid(score + bias)

        def term(self, score, *, bias):
            return (score - bias) ** 2

        def factor(self, total, *, kv_len):
            return kv_len / (total + self.floor)

    (q, k, v), (bias,), attend = problem(), leaves(()), ak.Attention(state=Gated())
    (floor,), s = attend.parameters(), scores_of(q, k)
    expected = torch.sigmoid(s + bias) * 30 / (((s - bias) ** 2).sum(-1, True) + floor) @ v
    assert_same(attend(q, k, v, inputs={"bias": bias}), expected, [q, k, v, bias, floor])


def test_a_captured_tensor_that_is_indexed_twice_gets_both_gradients(interpreted):
    (q, k, v), (gates,) = problem(30), leaves(30)
    kept = torch.nn.functional.logsigmoid(gates).cumsum(0)
    out = ak.Attention(score=lambda s, b, h, i, j: s + 2 * kept[i] * s - kept[j])(q, k, v)
    s, again = scores_of(q, k), torch.nn.functional.logsigmoid(gates).cumsum(0)
    assert_same(out, (s + 2 * again[:, None] * s - again).softmax(-1) @ v, [q, k, v, gates])


def biased(score, b, h, q_idx, kv_idx, *, bias):
    return score + bias[kv_idx]


@pytest.mark.parametrize("wanted", [each for count in (1, 2) for each in itertools.combinations(range(4), count)])
def test_only_required_gradients_are_computed(interpreted, wanted):
    q, k, v, bias = tensors = [x.requires_grad_(n in wanted) for n, x in enumerate([*problem(), *leaves(30)])]
    out = ak.Attention(score=biased)(q, k, v, inputs={"bias": bias})
    written = {name for kernel in out.grad_fn.call[0][1].runnable.kernels for name in kernel.tensors}
    names = ["query_gradient", "key_gradient", "value_gradient", "total_input_bias"]
    assert written & set(names) == {names[n] for n in wanted}
    assert_same(out, (scores_of(q, k) + bias).softmax(-1) @ v, [tensors[n] for n in wanted])


def test_nothing_is_recorded_when_no_gradient_is_required(interpreted):
    (q, k, v), attend = problem(), ak.Attention()
    with torch.no_grad():
        assert attend(q, k, v).grad_fn is None
    assert attend(q.detach(), k.detach(), v.detach()).grad_fn is None


def rotary(load, b, h, token, column, *, frequencies):
    angle = token * frequencies[column // 2]
    return load(token, column) * angle.cos() + (column % 2 * 2 - 1) * load(token, column ^ 1) * angle.sin()


def shifted(load, b, h, token, column, *, mix):
    return torch.lerp(load(token, column), load(token - 1, column), mix[column])


def gated(value, b, h, token, column, *, gates):
    return torch.tanh(value) * torch.sigmoid(gates[b, h, token])


def transformed():
    return ak.Attention(query_reader=rotary, key_reader=rotary, value_reader=shifted, writer=gated, mask=Causal())


def test_gradients_flow_through_readers_and_writers(interpreted):
    (q, k, v), (frequencies, mix, gates) = problem(30), leaves(4, 8, (2, 2, 30))

    def rotated(x):
        turns = torch.exp(1j * torch.arange(30)[:, None].double() * frequencies)
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (4, 2))) * turns).flatten(-2)

    weights = (scores_of(rotated(q), rotated(k)) + torch.ones(30, 30).tril().log()).softmax(-1)
    values = torch.lerp(v, torch.nn.functional.pad(v, (0, 0, 1, -1)), mix)
    out = transformed()(q, k, v, inputs={"frequencies": frequencies, "mix": mix, "gates": gates})
    assert_same(out, torch.tanh(weights @ values) * gates.sigmoid()[..., None], [q, k, v, frequencies, mix, gates])


@pytest.mark.slow(most=0)
def test_readers_and_writers_obey_the_accuracy_rule(family):
    q, k, v = (x.requires_grad_() for x in family.tensors(70, 90, kv_heads=1, head=32, dtype=torch.float16))
    given = {"frequencies": 1e4 ** -(torch.arange(16) / 16), "mix": torch.rand(32), "gates": torch.randn(1, 2, 70)}
    inputs, attend = {name: x.to(family.device).requires_grad_() for name, x in given.items()}, transformed()
    out = attend(q, k, v, inputs=inputs)
    assert_accurate(out, attend, q, k, v, inputs=inputs)
    assert_accurate_gradients(out, attend, q, k, v, inputs=inputs)


def test_the_backward_pass_is_traced_from_the_attention_that_needs_it():
    def build(table):
        gain = [3.0]
        return ak.Attention(score=lambda score, b, h, q_idx, kv_idx: score * gain[0] + table[kv_idx]), gain

    q, k, v = torch.randn(3, 1, 1, 9, 8, dtype=torch.float64)
    (first, gain), (second, _) = (build(torch.randn(9, dtype=torch.float64)) for _ in range(2))
    with ak.interpret():
        first(q, k, v)
        gain[0] = 5.0
        (found,) = torch.autograd.grad(second(q.requires_grad_(), k, v).square().sum(), q)
    (expected,) = torch.autograd.grad(reference(second, q, k, v)[0].square().sum(), q)
    torch.testing.assert_close(found, expected)
