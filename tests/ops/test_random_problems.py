"""Random shapes, variants and components, and their gradients, against float64."""

import attrs
import pytest
import torch
from hypothesis import given, settings

import attnkit as ak
from attnkit.blueprint import Implementation
from attnkit.components import Causal
from attnkit.testing import assert_accurate

from .calls import check
from .cases import SHARDS, cases, for_each_draw
from .strategies import shapes

FORCED = attrs.fields_dict(Implementation)


@pytest.mark.slow
@pytest.mark.parametrize("decoding", [False, True], ids=["prefill", "decoding"])
@pytest.mark.parametrize("mask", [None, Causal()], ids=["full", "causal"])
def test_one_kernel_serves_any_shape_and_strides(backend, mask, decoding):
    @settings(max_examples=5 if backend.interpreted else 12)
    @given(shapes(decoding=decoding))
    def agrees(shape):
        backend.check(*shape.tensors(backend), mask=mask)

    agrees()


@pytest.mark.slow(most=0)
def test_one_backward_pass_serves_any_shape_and_strides(backend):
    @settings(max_examples=4 if backend.interpreted else 12)
    @given(shapes())
    def agrees(shape):
        backend.train(*shape.tensors(backend), mask=Causal())

    agrees()


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_any_combination_matches_float64_or_is_refused(backend, shard, record_property):
    accepted = []

    def agrees(case, backend):
        refusal = refusal_of(case, backend)
        accepted.append(refusal is None)
        if refusal is not None:  # only what was forced may be at fault
            assert refusal.removeprefix("backward.").partition(":")[0].partition(".")[0] in FORCED, refusal
            assert refusal_of(attrs.evolve(case, forward=None, backward=None), backend) is None

    examples = 12 if backend.device.type == "cuda" else 8 if backend.interpreted else 5
    for_each_draw(cases(backend), backend, shard, examples, agrees)
    record_property("draws", len(accepted))
    record_property("refused", accepted.count(False))
    assert any(accepted)


def refusal_of(case, backend):
    try:
        check(case, backend)
    except (ak.InvalidConfig, ak.Unavailable) as error:
        assert not isinstance(error, ak.TraceError)
        return str(error)
    return None


def test_zero_queries_average_the_visible_values(backend):
    q, k, v = backend.tensors(150)
    out, lse = backend.check(torch.zeros_like(q), k, v, mask=Causal())
    counts = torch.arange(1, 151, device=backend.device)
    torch.testing.assert_close(out, (v.double().cumsum(2) / counts[:, None]).to(v.dtype))
    torch.testing.assert_close(lse, counts.log().expand_as(lse))


def test_the_order_of_the_keys_does_not_matter(backend):
    q, k, v = backend.tensors(20, 200)
    order, attend = torch.randperm(200), backend.attention()
    assert_accurate(attend(q, k[:, :, order], v[:, :, order]), attend, q, k, v)
