"""What masks show, and what they save."""

import math

import pytest
import torch

import attnkit as ak
from attnkit.components import Bias, Causal, SlidingWindow, TensorMask, Window
from attnkit.traits import Mask

from .hooks import same_document


def weights_of(backend, mask, queries, keys):
    """With equal scores and one-hot values, the output is the weights of the last 64 keys."""
    q, k, v = backend.tensors(queries, keys, heads=1)
    v[0, 0] = torch.eye(keys + 64)[64:, -64:]
    return backend.check(torch.zeros_like(q), k, v, mask=mask)[0][0, 0, :, -keys:].cpu()


def uniform_over(visible):
    return (visible / visible.sum(-1, keepdim=True).clamp(min=1))[:, -64:].bfloat16()


@pytest.mark.slow
@pytest.mark.parametrize(("queries", "keys"), [(2, 5), (5, 2), (1, 130), (200, 40)])
def test_causal_lines_up_the_last_query_and_the_last_key(backend, queries, keys):
    expected = uniform_over(torch.ones(queries, keys).tril(keys - queries))
    assert torch.equal(weights_of(backend, Causal(), queries, keys), expected)


@pytest.mark.parametrize(("queries", "keys"), [(5, 9), (9, 5)])
def test_causal_can_line_up_the_first_instead(family, queries, keys):
    expected = uniform_over(torch.ones(queries, keys).tril())
    assert torch.equal(weights_of(family, Causal(align="start"), queries, keys), expected)


@pytest.mark.slow
@pytest.mark.parametrize("queries", [1, 20])
def test_a_sliding_window_counts_the_querys_own_key(backend, queries):
    expected = uniform_over(torch.ones(20, 20).tril().triu(-7))[-queries:]
    assert torch.equal(weights_of(backend, SlidingWindow(8), queries, 20), expected)


def test_a_window_looks_both_ways(family):
    assert torch.equal(weights_of(family, Window(4, 2), 20, 20), uniform_over(torch.ones(20, 20).tril(2).triu(-4)))


@pytest.mark.slow
def test_masks_combine_as_sets_do(family):
    def first(b, h, q_idx, kv_idx):
        return kv_idx < 2

    causal = torch.ones(20, 20).tril().bool()
    expected = uniform_over(causal & ~causal.triu(-3) | (torch.arange(20) < 2))
    assert torch.equal(weights_of(family, Causal() & ~SlidingWindow(4) | first, 20, 20), expected)


@pytest.mark.slow
def test_rows_that_see_no_key_give_zeros(backend):
    q, k, v = backend.tensors(8)
    visible = torch.ones(8, 8, dtype=torch.bool, device=backend.device)
    for mask, empty in ((visible.tril() & (visible.cumsum(1) > 3), slice(0, 3)), (visible.cumsum(0) <= 4, slice(4, 8))):
        out, lse = backend.check(q, k, v, mask=TensorMask(), inputs={"mask": mask})
        assert not out[:, :, empty].any() and (lse[:, :, empty] == -math.inf).all()


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 1, 7, 7), (1, 4, 7, 7), (3, 1, 1, 7), (7, 1), ()], ids=str)
def test_a_tensor_mask_broadcasts(backend, shape):
    backend.check(*backend.tensors(7, batch=3, heads=4), mask=TensorMask(), inputs={"mask": backend.randn(*shape) > 0})


@pytest.mark.slow
def test_a_bias_may_be_wider_than_the_queries(family):
    q, k, v = family.tensors(7, batch=3, dtype=torch.float16)
    family.check(q, k, v, score=Bias(), inputs={"bias": family.randn(3, 1, 1, 7)})


@pytest.mark.slow
def test_whole_rows_of_blocks_may_be_empty(backend):
    q, k, v = backend.tensors(640, heads=256 if backend.device.type == "cuda" else 1)
    rows = torch.tensor([True, False, False, False, True], device=backend.device).repeat_interleave(128)
    out, _ = backend.check(q, k, v, mask=TensorMask(), inputs={"mask": rows[:, None]})
    assert not out[:, :, 128:512].any()


@pytest.mark.slow
def test_a_mask_tensor_is_read_afresh_at_each_call(backend):
    q, k, v = backend.tensors(20, 300)
    mask = torch.arange(300, device=backend.device) < 30
    for _ in range(2):
        backend.check(q, k, v, mask=TensorMask(), inputs={"mask": mask})
        mask.logical_not_()


@pytest.mark.slow
@pytest.mark.parametrize(
    "mask",
    [Causal(), SlidingWindow(8), TensorMask(), Mask.of(same_document)],
    ids=["causal", "window", "tensor", "documents"],
)
def test_blocks_that_a_mask_empties_are_not_visited(family, mask):
    q, k, v = family.tensors(900, heads=1)
    documents = torch.arange(900, device=family.device)[None] // 100
    given = {TensorMask(): {"mask": documents == documents.T}, Mask.of(same_document): {"documents": documents}}
    attend, inputs = family.attention(mask=mask), given.get(mask)
    clean = attend(q, k, v, inputs=inputs)
    # A visit would multiply these by a weight of zero.
    v[:, :, 800:] = math.nan
    assert torch.equal(attend(q, k, v, inputs=inputs)[:, :, :400], clean[:, :, :400])


@pytest.mark.parametrize("target", ["cpu", "gfx942", "sm_90"])
def test_a_band_needs_no_workspace_and_a_table_has_one_entry_a_block(target):
    problem = ak.Problem(head_dim=64, dtype=torch.bfloat16, heads=8, q_len=40960)
    assert ak.Attention(mask=Causal() & SlidingWindow(512)).emit(target, problem).workspace_bytes == 0
    documents = {"documents": torch.zeros(1, 40960, dtype=torch.int32)}
    patterns = 6 * 128 // 8 * 40960 * (target == "sm_90")  # a token's bits, for six tiles of 128 keys
    workspace = ak.Attention(mask=same_document).emit(target, problem, inputs=documents).workspace_bytes
    assert 0 < workspace - patterns < 40960**2 / 500
