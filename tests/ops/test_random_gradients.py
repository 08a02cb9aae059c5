"""Gradients of random shapes, variants and components, against float64."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import attnkit as ak
from attnkit.blueprint import Implementation
from attnkit.components import Causal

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


def test_one_backward_pass_serves_any_shape_and_strides(backend):
    @settings(max_examples=4 if backend.interpreted else 12)
    @given(shapes())
    def agrees(shape):
        backend.train(*shape.tensors(backend), mask=Causal())

    agrees()


@pytest.mark.parametrize("shard", range(2))
def test_any_variant_has_accurate_gradients(family, shard):
    @for_new_kernels(4 if family.interpreted or family.device.type == "cuda" else 2, f"{family.name} {shard}")
    @given(variants, st.sampled_from(family.dtypes), HEADS, st.none() | HEADS, st.booleans(), st.data())
    def agrees(variant, dtype, head, value, deterministic, data):
        longest = 70 if family.interpreted else 300
        shape = data.draw(shapes(layouts=[*ALIGNED, misaligned], longest=longest) | shapes(decoding=True))
        q, k, v = shape.tensors(family, head=head, value=value, dtype=dtype)
        inputs = inputs_for(ak.Attention(**variant), family, q, k)
        family.train(q, k, v, inputs=inputs, deterministic=deterministic, **variant)

    agrees()


def test_any_backward_components_are_accurate_or_are_refused(backend):
    outcomes = []

    @for_new_kernels(6 if backend.interpreted or backend.device.type == "cuda" else 3, backend.name)
    @given(st.sampled_from(backend.dtypes), st.sampled_from([64, 24, 128]), st.data())
    def agrees(dtype, head, data):
        forced = data.draw(implementations(backend.target, dtype, backward=True))
        tensors = data.draw(shapes_for(backend, forced)).tensors(backend, head=head, dtype=dtype)
        backward = Implementation(**forced)
        outcomes.append(is_accepted(lambda: backend.train(*tensors, mask=Causal(), backward=backward), forced))

    agrees()
    assert sum(outcomes) > len(outcomes) / 2
