"""Mistakes in user code raise a short error that says where it is and what to write."""

import math

import pytest
import torch

import attnkit as ak
from attnkit import dsl
from attnkit.components import Alibi, Normaliser, StickBreaking
from attnkit.traits import Observation, Summary

from .dense import leaves, problem

pytestmark = pytest.mark.usefixtures("interpreted")


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


TABLE = torch.randn(2, 30, dtype=torch.float64, requires_grad=True)
ELSEWHERE = torch.empty(30, device="meta")
SCORES = {
    "if": (lambda s, b, h, i, j: s if i > j else -s, "where"),
    "and": (lambda s, b, h, i, j: s * (i > j and j > 0), "&"),
    "max": (lambda s, b, h, i, j: max(s, 0), "where|maximum"),
    "math": (lambda s, b, h, i, j: math.exp(s), "torch"),
    "reduction": (lambda s, b, h, i, j: s - s.max(), "Normaliser|state"),
    "sum": (lambda s, b, h, i, j: s / s.sum(), "Normaliser|state"),
    "softmax": (lambda s, b, h, i, j: torch.softmax(s, -1), "Normaliser|state"),
    "unsupported": (lambda s, b, h, i, j: torch.lgamma(s), "lgamma is not supported.*Compose"),
    "reversed": (lambda s, b, h, i, j: Reversed.apply(s), "autograd.Function.*detach"),
    "item": (lambda s, b, h, i, j: s * TABLE[0, 0].item(), "Use the tensor itself"),
    "too few indices": (lambda s, b, h, i, j: s + TABLE[j], "[Ii]ndex"),
    "too many indices": (lambda s, b, h, i, j: s + TABLE[h, i, j], "2 dimensions"),
    "device": (lambda s, b, h, i, j: s + ELSEWHERE[j], r"meta.*\.to\("),
    "scan": (lambda s, b, h, i, j: dsl.running_sum(s, "key"), "Detach|state"),
    "tile reduction": (lambda s, b, h, i, j: s - dsl.reduce_max(s, "key"), "Detach|state"),
}


def message_of(call, pattern):
    with pytest.raises(ak.AttnkitError, match=f"(?s){pattern}") as caught:
        call()
    assert len(str(caught.value).splitlines()) <= 5
    return str(caught.value)


def assert_points_at(function, message):
    assert f"test_mistakes.py:{function.__code__.co_firstlineno}" in message, message


@pytest.mark.parametrize("name", SCORES)
def test_a_mistake_in_a_score_is_shown_on_its_line(name):
    score, advice = SCORES[name]
    assert_points_at(score, message_of(lambda: ak.Attention(score=score)(*problem()), advice))


@pytest.mark.parametrize(
    ("field", "hook"),
    [
        ("mask", lambda b, h, i, j: i > j or j == 0),
        ("key_reader", lambda load, b, h, token, column: load(token, column) if column else 0),
        ("writer", lambda value, b, h, token, column: value if token else 0),
    ],
)
def test_a_mistake_in_any_other_hook_is_shown_on_its_line(field, hook):
    assert_points_at(hook, message_of(lambda: ak.Attention(**{field: hook})(*problem()), "where"))


def test_a_function_with_its_own_backward_is_refused_rather_than_ignored():
    attend = ak.Attention(score=lambda s, b, h, i, j: Rounded.apply(s))
    assert_points_at(Rounded.forward, message_of(lambda: attend(*problem()), "detach"))


class ReversingNormaliser(Normaliser):
    def weight(self, score):
        return Reversed.apply(score)


class ReversingState(StickBreaking):
    def finish(self, rows, state):
        Reversed.apply(state["spent"])
        return super().finish(rows, state)


@pytest.mark.parametrize(
    "fields",
    [
        {"key_reader": lambda load, b, h, token, column: Reversed.apply(load(token, column))},
        {"writer": lambda value, b, h, token, column: Reversed.apply(value)},
        {"state": ReversingNormaliser()},
        {"state": ReversingState()},
    ],
    ids=["reader", "writer", "normaliser", "state"],
)
def test_a_function_that_traces_nothing_is_refused_wherever_users_write_mathematics(fields):
    message_of(lambda: ak.Attention(**fields)(*problem()), "autograd.Function")


def test_a_mistake_in_a_normaliser_is_shown_on_its_line():
    class Branching(Normaliser):
        weight = staticmethod(lambda score: score if score > 0 else 0)

    assert_points_at(Branching.weight, message_of(lambda: ak.Attention(state=Branching())(*problem()), "where"))


@pytest.mark.parametrize("shape", [(), (2, 2)])
def test_an_input_of_the_wrong_rank_is_shown_where_it_is_indexed(shape):
    attend = ak.Attention(score=lambda s, b, h, i, j, *, rate: s * rate[h])
    message = message_of(lambda: attend(*problem(), inputs={"rate": torch.ones(shape)}), "rate")
    assert_points_at(attend.blueprint.score[0], message)


@pytest.mark.parametrize(
    ("inputs", "advice"),
    [
        ({}, r"'slopes' is missing. Pass inputs=\{'slopes'"),
        ({"slope": torch.ones(2)}, "Did you mean 'slopes'"),
        ({"slopes": torch.ones(2, 2, 2)}, r"does not broadcast to \[batch, heads\]"),
        ({"slopes": torch.ones(2, device="meta")}, r"on meta, but q is on cpu. Move it"),
    ],
)
def test_a_bad_input_is_named(inputs, advice):
    assert "inputs" in message_of(lambda: ak.Attention(score=Alibi())(*problem(), inputs=inputs), advice)


def test_an_input_that_is_not_keyword_only_is_explained():
    attend = ak.Attention(score=lambda s, b, h, i, j, rate: s * rate)
    assert_points_at(attend.blueprint.score[0], message_of(lambda: attend(*problem()), "keyword-only"))


@pytest.mark.parametrize(("methods", "missing"), [(["weights"], "weight"), (["weight", "term"], "factor")])
def test_a_normaliser_that_lacks_a_method_is_told_which(methods, missing):
    state = type("Partial", (Normaliser,), dict.fromkeys(methods, lambda self, score: score))()
    assert "Partial" in message_of(lambda: ak.Attention(state=state)(*problem()), f"Define `{missing}")


class Mean:
    has_lse = False

    def init(self, rows):
        return {}

    def observe(self, rows, state, scores):
        return Observation(state=state, scores=scores)

    def weights(self, rows, state, scores):
        return state, scores.hide(rows.full(1), 0)

    def merge(self, rows, near, far):
        return {}, 1, 1

    def finish(self, rows, state):
        return Summary(factor=rows.full(1) / rows.site.kv_len)


def test_a_state_with_no_gradient_serves_inference_and_refuses_training():
    (q, k, v), attend = problem(), ak.Attention(state=Mean())
    with torch.no_grad():
        torch.testing.assert_close(attend(q, k, v), v.mean(2, keepdim=True).expand_as(q))
    assert "Mean" in message_of(lambda: attend(q, k, v), "has none.*Normaliser.*no_grad")


def test_a_tensor_that_changes_between_the_passes_is_noticed():
    (table,) = leaves(30)
    out = ak.Attention(score=lambda s, b, h, i, j: s * table[j])(*problem())
    table.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_tensor_is_refused_as_the_scale_rather_than_left_without_a_gradient():
    assert "scale" in message_of(lambda: ak.attention(*problem(), scale=leaves(())[0]), "use a score function")
