"""On NVIDIA chips, a mask that all heads share is drawn once for the first few partial tiles of each row."""

import pytest
import torch

import attnkit as ak
from attnkit.components import BlockSparse
from attnkit.ops.plan.mask_tables import kept_tables
from tests.serving.batches import on


def by_head(b, h, q_idx, kv_idx):
    return (q_idx + kv_idx) % (h + 2) == 0


def shared(b, h, q_idx, kv_idx, *, visible):
    """Booleans would be packed into bits, and need no patterns."""
    return visible[b, q_idx, kv_idx] != 0


@pytest.mark.parametrize(
    ("mask", "inputs", "drawn"),
    [
        (shared, {"visible": torch.ones(1, 256, 256, dtype=torch.uint8)}, True),
        (shared, {"visible": torch.ones(1, 256, 256, dtype=torch.bool)}, False),
        (by_head, {}, False),
        (BlockSparse(128), {"blocks": torch.ones(2, 2, dtype=torch.bool)}, False),
    ],
    ids=["shared", "in bits", "by head", "in blocks"],
)
def test_patterns_are_drawn_only_where_they_save_work(mask, inputs, drawn):
    program = ak.Attention(mask=mask).emit("sm_90", head_dim=64, q_len=256, dtype=torch.bfloat16, inputs=inputs)
    assert any("draw_patterns" in kernel.name for kernel in program.kernels) == drawn


@pytest.mark.slow
@on("interpret-sm_90", "interpret-sm_80", "gpu", "gpu-sm_80")
@pytest.mark.parametrize(("queries", "keys"), [(70, 1200), (1200, 70)])
def test_tiles_beyond_the_patterns_evaluate_the_mask(family, queries, keys):
    visible = torch.rand(2, queries, keys) < 0.5
    visible[0, :, 256:384], visible[0, 256:384], visible[1, :, 512:640] = True, True, False
    tensors = family.tensors(queries, keys, batch=2)
    family.train(*tensors, mask=shared, inputs={"visible": visible.to(family.device, torch.uint8)})


@pytest.mark.slow
@on("interpret-sm_90", "interpret-sm_80", "gpu", "gpu-sm_80")
@pytest.mark.parametrize(("queries", "keys"), [(70, 1170), (1170, 70)])
def test_a_mask_of_64_bit_values_is_evaluated_by_halves(family, queries, keys):
    ids = torch.randint(3, (2, 1170), device=family.device) << 32

    def same(b, h, q_idx, kv_idx):
        return ids[0, q_idx] == ids[1, kv_idx]

    family.train(*family.tensors(queries, keys, heads=1, head=128), mask=same)


def test_every_bit_of_a_pattern_is_its_own_score_s(quick):
    """Each query sees one key, and so returns its value exactly."""
    q, k, v = quick.tensors(150)
    chosen = torch.randperm(150, device=quick.device)
    visible = chosen[:, None] == torch.arange(150, device=quick.device)
    assert torch.equal(ak.Attention(mask=shared)(q, k, v, inputs={"visible": visible[None].byte()}), v[:, :, chosen])


def test_both_passes_agree_on_the_table_of_a_few_queries(quick):
    visible = torch.rand(1, 3, 200, device=quick.device) < 0.5
    quick.train(*quick.tensors(3, 200, head=32), mask=shared, inputs={"visible": visible.byte()})


@pytest.mark.slow
@pytest.mark.parametrize("by_heads", [False, True])
def test_tiles_are_dealt_by_length_and_each_once(quick, by_heads):
    """More tiles than are ordered together, of uneven lengths, with ties."""
    tiles, heads = 70, 1 + by_heads
    blocks = torch.rand(heads, tiles, 3, device=quick.device) < 0.5
    with ak.reuse_block_tables():
        kept_tables.get().vouch_for(blocks)
        quick.check(
            *quick.tensors(tiles * 128, 3 * 128, heads=heads, head=80), mask=BlockSparse(128), inputs={"blocks": blocks}
        )
        (table,) = kept_tables.get().values()
    order = table.flatten().view(torch.int32)[: heads * tiles * 6].view(heads, tiles, 6)[..., 0]
    groups = blocks.sum(-1).split(64, -1)
    expected = [group.argsort(dim=-1, stable=True) + 64 * place for place, group in enumerate(groups)]
    assert order.tolist() == torch.cat(expected, -1).tolist()
