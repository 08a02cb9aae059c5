"""`merge` joins results over separate keys."""

import math

import pytest
import torch

import attnkit as ak
from attnkit.testing import assert_accurate, reference


def partial_results(q, k, v, cuts, scale=None):
    pairs = zip(k.tensor_split(cuts, 2), v.tensor_split(cuts, 2), strict=True)
    outputs, lses = zip(*(reference(ak.Blueprint(), q, *pair, scale=scale) for pair in pairs), strict=True)
    return [each.to(q.dtype) for each in outputs], [each.float() for each in lses]


@pytest.mark.slow
@pytest.mark.parametrize("cuts", [[20], [0, 1, 7, 7, 30, 50]], ids=["two parts", "seven, some empty"])
@pytest.mark.parametrize(("dtype", "head"), [(torch.bfloat16, 64), (torch.float32, 59)], ids=str)
def test_parts_merge_into_the_whole(family, cuts, dtype, head):
    q, k, v = family.tensors(19, 50, batch=2, head=head, dtype=dtype)
    out, lse = ak.merge(*partial_results(q, k, v, cuts))
    assert_accurate(out, ak.Blueprint(), q, k, v, lse=lse)


def test_stacks_of_packed_rows_merge_at_huge_logits(family):
    q, k, v = family.tensors(19, 50)
    stacks = (torch.stack(each)[:, 0].transpose(1, 2) for each in partial_results(q, k, v, [9, 30], scale=1e4))
    out, lse = (each.transpose(0, 1)[None] for each in ak.merge(*stacks))
    assert_accurate(out, ak.Blueprint(), q, k, v, lse=lse, scale=1e4)


@pytest.mark.parametrize("infinity", [-math.inf, math.inf])
def test_an_empty_part_changes_no_bit_and_two_stay_empty(family, infinity):
    real = family.randn(5, 2, 59), family.randn(5, 2) * 30
    empty = torch.full_like(real[0], math.nan), torch.full_like(real[1], infinity)
    for parts in ((real, empty), (empty, real)):
        assert all(map(torch.equal, ak.merge(*zip(*parts, strict=True)), real))
    out, lse = ak.merge(*zip(empty, empty, strict=True))
    assert not out.any()
    assert lse.isneginf().all()


def test_nan_in_an_lse_shows_in_its_row_alone(family):
    outputs, lses = family.randn(2, 5, 2, 59), family.randn(2, 5, 2)
    lses[1, 3, 0] = math.nan
    out, lse = ak.merge(outputs, lses)
    assert lse.isnan().nonzero().tolist() == out.isnan().any(-1).nonzero().tolist() == [[3, 0]]


@pytest.mark.parametrize(
    ("outputs", "lses", "message"),
    [
        ([], [], "one or more"),
        (None, [], "expected a list"),
        (torch.zeros(2, 3, 8), torch.zeros(3, 3), "got 3 for 2"),
        ([torch.zeros(3, 8)], [torch.zeros(8)], r"lses\[0\]: expected torch.float32 of shape \[3\]"),
        ([torch.zeros(3, 8), torch.zeros(3, 8).half()], [torch.zeros(3)] * 2, r"outputs\[1\]"),
    ],
)
def test_mistakes_are_named(outputs, lses, message):
    with pytest.raises(ak.AttnkitError, match=message):
        ak.merge(outputs, lses)
