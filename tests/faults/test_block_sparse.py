"""Masks that are given block by block."""

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask

import attnkit as ak
from attnkit.compat.flex import create_block_mask, flex_attention
from attnkit.components import TensorMask
from attnkit.testing import assert_accurate


@pytest.mark.slow
def test_rows_of_blocks_that_list_nothing_give_zeros(family):
    q, k, v = family.tensors(640, heads=256 if family.device.type == "cuda" else 1)
    counts = torch.tensor([[[5, 0, 0, 0, 5]]], dtype=torch.int32, device=family.device)
    listed = torch.arange(5, dtype=torch.int32, device=family.device).expand(1, 1, 5, 5)
    out = flex_attention(q, k, v, block_mask=BlockMask.from_kv_blocks(counts, listed, BLOCK_SIZE=128))
    assert not out[:, :, 128:512].any()
    rows = counts.flatten().bool().repeat_interleave(128)
    assert_accurate(out, ak.Blueprint(mask=TensorMask()), q, k, v, inputs={"mask": rows[:, None]})


def test_a_block_mask_of_other_lengths_is_refused():
    mask = create_block_mask(lambda b, h, q_idx, kv_idx: q_idx >= kv_idx, None, None, 128, 256, device="cpu")
    with pytest.raises(ak.InvalidInput, match=r"made for \[1, 1, 128, 256\]"):
        flex_attention(*torch.ones(3, 2, 2, 2, 64), block_mask=mask)
