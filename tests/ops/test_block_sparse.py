"""Block masks and lists of blocks."""

import math

import pytest
import torch

import attnkit as ak
from attnkit.components import BlockSparse, Causal, TensorMask
from attnkit.ops import blocks_from_indices
from attnkit.testing import assert_accurate, assert_accurate_gradients
from tests.serving.batches import on


def pattern(backend, *shape):
    return (torch.rand(shape) < 0.5).to(backend.device)


@pytest.mark.slow(most=0)
def test_it_is_the_dense_mask_of_its_blocks_forward_and_backward(family):
    q, k, v = (x.requires_grad_() for x in family.tensors(150, 200, batch=2, heads=2, kv_heads=1, head=32))
    blocks = pattern(family, 2, 2, 3, 4).to(torch.int8) * -3
    out, lse = ak.Attention(mask=BlockSparse(64) & Causal())(q, k, v, inputs={"blocks": blocks}, return_lse=True)
    dense = {"mask": blocks.repeat_interleave(64, 2).repeat_interleave(64, 3)[..., :150, :200] != 0}
    for check in (assert_accurate, assert_accurate_gradients):
        check(out, ak.Attention(mask=TensorMask() & Causal()), q, k, v, inputs=dense, lse=lse)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("block", "outer"), [((1, 64), ()), ((7, 13), (2,)), ((96, 16), (2, 1)), ((1000, 1), (1, 2))], ids=str
)
def test_blocks_may_have_any_size_and_be_shared(quick, block, outer):
    blocks = pattern(quick, *outer, math.ceil(140 / block[0]), math.ceil(270 / block[1]))
    tensors = quick.tensors(140, 270, batch=2, head=16)
    quick.train(*tensors, mask=BlockSparse(*block), inputs={"blocks": blocks})


@pytest.mark.slow
@on("cpu", "interpret-gfx942", "interpret-gfx950", "interpret-sm_80", "interpret-sm_90", "gpu")
@pytest.mark.parametrize("block", [64, 128])
def test_unselected_blocks_are_neither_loaded_nor_multiplied(family, block):
    """A masked weight is zero, and zero times NaN is NaN. So NaN reaches only the tiles that are multiplied."""
    q, k, v = family.tensors(4 * block, heads=1, head=32)
    blocks = torch.tensor([[1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 0, 0], [1, 0, 1, 0]], device=family.device) > 0
    q[:, :, block : 2 * block] = k[:, :, block : 2 * block] = v[:, :, block : 2 * block] = math.nan
    tensors = [x.requires_grad_() for x in (q, k, v)]
    out = ak.Attention(mask=BlockSparse(block))(*tensors, inputs={"blocks": blocks})
    for result in (out, *torch.autograd.grad(out.sum(), tensors)):
        assert result.view(4, -1).isnan().any(1).tolist() == [False, True, False, False]
    assert not out[:, :, 2 * block : 3 * block].any()


def test_a_table_of_blocks_is_classified_exactly_whatever_indexes_it(quick):
    """The quotients of shuffled positions span more blocks than one look covers."""
    blocks, order = pattern(quick, 19, 19), torch.randperm(300).to(quick.device, torch.int32)
    blocks[:10] = False
    quick.check(*quick.tensors(300, head=16), mask=lambda b, h, i, j: blocks[order[i] // 16, j // 16])


@on("cpu", "simulate-gfx942", "gpu")
def test_lists_ignore_order_repeats_and_what_lies_past_their_counts(family):
    lists = torch.tensor([[[3, 0, 3, -7], [1, 99, 99, 99]], [[5, 5, 5, 5], [2, 1, 0, 3]]], device=family.device).int()
    counts = torch.tensor([[3, 1], [0, 4]], device=family.device).int()
    assert blocks_from_indices(lists, counts, key_blocks=4).int().tolist() == [
        [[1, 0, 0, 1], [0, 1, 0, 0]],
        [[0, 0, 0, 0], [1, 1, 1, 1]],
    ]
    long = torch.arange(0, 400, 2, device=family.device, dtype=torch.int32)[None]
    assert blocks_from_indices(long, key_blocks=400).tolist() == [[True, False] * 200]


@on("cpu", "simulate-gfx942")
@pytest.mark.parametrize(("block", "count", "name"), [(4, 1, "indices"), (-1, 1, "indices"), (0, 2, "counts")])
def test_a_block_out_of_range_raises_on_the_host(family, block, count, name):
    with pytest.raises(ak.InvalidInput, match=f"{name}: "):
        blocks_from_indices(torch.tensor([[block]]).int(), torch.tensor([count]).int(), key_blocks=4)


@on("interpret-sm_90", "gpu")
def test_a_gpu_reports_a_bad_list_and_its_queries_get_nan(family, unchecked):
    lists = torch.tensor([[2**40, 1], [2, 1], [0, 1]], device=family.device)
    marks = blocks_from_indices(lists, torch.tensor([2, 2, 3], device=family.device), key_blocks=3)
    assert marks[1].tolist() == [False, True, True] and unchecked.named() & {"indices", "counts"}
    out = ak.Attention(mask=BlockSparse(64) & Causal())(*family.tensors(192, heads=1), inputs={"blocks": marks})
    assert out.isnan().all(-1).flatten().tolist() == [True] * 64 + [False] * 64 + [True] * 64
    assert all("was made from bad input" in each for each in unchecked.take())


@pytest.mark.parametrize("shape", [(2, 2), (3, 2, 3), (128, 256), (3,), (1, 1, 1, 2, 3)], ids=str)
def test_a_mask_of_the_wrong_shape_is_refused(shape):
    q, k = torch.zeros(1, 2, 100, 8), torch.zeros(1, 2, 130, 8)
    with pytest.raises(ak.InvalidInput, match=r"heads: 2, query blocks: 2, key blocks: 3\]; got the shape"):
        ak.Attention(mask=BlockSparse(64))(q, k, k, inputs={"blocks": torch.ones(shape, dtype=torch.bool)})


def test_bad_lists_are_named():
    with pytest.raises(ak.InvalidInput, match="indices: expected int32 or int64"):
        blocks_from_indices(torch.zeros(2, 2), key_blocks=2)
    with pytest.raises(ak.InvalidInput, match=r"counts: expected int32 or int64 of shape \[2\]"):
        blocks_from_indices(torch.zeros(2, 2).int(), torch.zeros(3).int(), key_blocks=2)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_machine_code_does_not_spill(target, clang):
    program = ak.Attention(mask=BlockSparse(128)).emit(
        target, head_dim=128, dtype=torch.bfloat16, inputs={"blocks": torch.ones(1, 1, 8, 8, dtype=torch.bool)}
    )
    compiled = program.compile()
    assert "v_mfma" in compiled.assembly and compiled.resources.spills == 0
