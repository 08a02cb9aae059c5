"""Indices at the edges of their tensors, and limits at the edges of their types."""

import math
import sys

import pytest
import torch

import attnkit as ak
from attnkit.components import Bias, Causal, Rotary, SlidingWindow, TensorMask
from attnkit.testing import assert_accurate
from attnkit.traits import Mask
from tests.serving.batches import Batch, indices, on


@pytest.mark.slow
@on("cpu", "simulate-gfx942", "gpu")
def test_padded_lanes_read_nothing_out_of_range_going_backward(family):
    def kept(b, h, q_idx, kv_idx, *, keep):
        return keep[q_idx] & keep[kv_idx]

    def distant(score, b, h, q_idx, kv_idx):
        return score + (q_idx - kv_idx)

    for length in (129,) if family.name.startswith("simulate") else (129, 1025):
        inputs = {"keep": family.randn(length) > -1}
        family.train(*family.tensors(length, heads=1), mask=Causal() & kept, score=distant, inputs=inputs)


@pytest.mark.slow
@on("interpret-sm_90")
def test_a_mask_may_index_out_of_range_where_those_before_it_have_decided(family):
    pattern = torch.tensor([True, False, True, True])

    def near(b, h, q_idx, kv_idx, *, q_pos):
        return pattern[q_pos - kv_idx]

    q, k, v = family.tensors(40)
    band = sum(torch.ones(40 - n).diag(-n) for n in (0, 2, 3)).bool()
    for mask, visible in ((SlidingWindow(4) & near, band), (~SlidingWindow(4) | near, ~torch.ones(39).diag(-1).bool())):
        out, _ = family.train(q, k, v, mask=mask)
        assert_accurate(out, ak.Blueprint(mask=TensorMask()), q, k, v, inputs={"mask": visible})
    for mask in (SlidingWindow(5) & near, Mask.of(near) & SlidingWindow(4)):
        with pytest.raises(ak.InvalidInput, match="out of range"):
            ak.Attention(mask=mask)(q, k, v)


@on("interpret-cpu", "interpret-sm_90")
@pytest.mark.parametrize(("queries", "keys"), [(9, 12), (12, 9)])
def test_a_window_may_be_as_wide_as_the_largest_integer(family, queries, keys):
    attend = ak.Attention(mask=lambda b, h, q_idx, kv_idx, *, q_pos, reach: q_pos - kv_idx <= reach)
    q, k, v = family.tensors(queries, keys)
    for reach in (sys.maxsize, torch.tensor(sys.maxsize)):
        assert_accurate(attend(q, k, v, inputs={"reach": reach}), ak.Blueprint(), q, k, v)
        assert not attend(q, k, v, inputs={"reach": -reach - 1}).any()


@on("interpret-cpu")
@pytest.mark.parametrize(
    "mask",
    [lambda b, h, i, j: j.int() + (2**31 - 100) > 0, lambda b, h, i, j: (i - j).int() * 4096 * 4096 > 0],
    ids=["sum", "product"],
)
def test_a_mask_that_wraps_is_not_taken_for_a_band(family, mask):
    family.check(*family.tensors(200, heads=1, head=8), mask=mask)


@pytest.mark.parametrize("role", ["query", "key", "value"])
def test_a_rotation_that_is_wider_than_the_head_is_refused(role):
    attend, tables = ak.Attention(**{f"{role}_reader": Rotary(32)}), dict.fromkeys(("cos", "sin"), torch.ones(8, 16))
    with pytest.raises(ak.InvalidConfig, match=f"{role}_reader: .* needs 32 columns, but the head size is 16"):
        attend(*torch.ones(3, 1, 1, 8, 16), inputs=tables)
    assert not attend.supports("gfx942", head_dim=16, dtype=torch.bfloat16, inputs=tables)


@pytest.mark.slow
@on("cpu", "simulate-gfx942")
@pytest.mark.parametrize("index", [5, -2, 2**31 - 1])
@pytest.mark.parametrize("addressing", ["dense", "packed", "paged", "paged with dense queries"])
def test_a_selected_key_outside_its_sequence_is_named(family, addressing, index):
    batch = Batch(family, [2, 2], [5, 5] if addressing == "dense" else [9, 5])
    call = {
        "dense": lambda: dict(zip("qkv", map(torch.cat, (batch.q, batch.k, batch.v)), strict=True)),
        "packed": batch.packed,
        "paged": batch.paged,
        "paged with dense queries": lambda: batch.paged(dense=True),
    }[addressing]()
    selected = indices([[[4, -1], [0, batch.kv_lengths[0] - 1]], [[-1, 4], [index, 0]]], "cpu")
    selected, place = (selected, "1, 1, 0") if call["q"].ndim == 4 else (selected.flatten(0, 1), "3, 0")
    with pytest.raises(ak.InvalidInput, match=rf"selected\[{place}\] is {index}, but its sequence has 5 keys"):
        ak.Attention()(**call, selected=selected)


@on("interpret-cpu", "interpret-sm_90")
def test_a_selected_key_before_every_window_may_be_nan(family):
    (q, k, v), attend = family.tensors(2, 20), ak.Attention(mask=SlidingWindow(4))
    k[:, :, :15] = v[:, :, :15] = math.nan
    assert_accurate(attend(q, k, v, selected=torch.arange(20).int().expand(1, 2, 20)), attend, q, k, v)


@on("interpret-cpu")
def test_a_bias_for_no_keys_fits_an_empty_cache(family):
    call = Batch(family, [1], [0]).paged()
    assert not ak.Attention(score=Bias())(**call, inputs={"bias": torch.zeros(1, 0)}).any()
