"""Random shapes, variants and components, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnkit as ak
from attnkit.components import Causal
from attnkit.testing import assert_accurate

from .strategies import (
    ALIGNED,
    HEADS,
    for_new_kernels,
    implementations,
    inputs_for,
    is_accepted,
    misaligned,
    shapes,
    shapes_for,
    variants,
)


@pytest.mark.parametrize("decoding", [False, True], ids=["prefill", "decoding"])
@pytest.mark.parametrize("mask", [None, Causal()], ids=["full", "causal"])
def test_one_kernel_serves_any_shape_and_strides(backend, mask, decoding):
    @settings(max_examples=5 if backend.interpreted else 12)
    @given(shapes(decoding=decoding))
    def agrees(shape):
        backend.check(*shape.tensors(backend), mask=mask)

    agrees()


@pytest.mark.parametrize("shard", range(2))
def test_any_variant_matches_float64(backend, shard):
    @for_new_kernels(6 if backend.device.type == "cuda" else 4, f"{backend.name} {shard}")
    @given(variants, st.sampled_from(backend.dtypes), HEADS, st.none() | HEADS, st.data())
    def agrees(variant, dtype, head, value, data):
        shape = data.draw(shapes(layouts=[*ALIGNED, misaligned]) | shapes(decoding=True))
        q, k, v = shape.tensors(backend, head=head, value=value, dtype=dtype)
        backend.check(q, k, v, inputs=inputs_for(ak.Attention(**variant), backend, q, k), **variant)

    agrees()


@pytest.mark.parametrize("shard", range(2))
def test_any_components_match_float64_or_are_refused(backend, shard):
    outcomes = []

    @for_new_kernels(8 if backend.interpreted or backend.device.type == "cuda" else 5, f"{backend.name} {shard}")
    @given(st.sampled_from(backend.dtypes), HEADS, st.sampled_from([Causal(), None]), st.data())
    def agrees(dtype, head, mask, data):
        forced = data.draw(implementations(backend.target, dtype))
        tensors = data.draw(shapes_for(backend, forced)).tensors(backend, head=head, dtype=dtype)
        outcomes.append(is_accepted(lambda: backend.check(*tensors, mask=mask, **forced), forced))

    agrees()
    assert sum(outcomes) > len(outcomes) / 2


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
