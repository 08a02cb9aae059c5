"""A few queries against many keys, for which a group's heads are packed into the tiles."""

import pytest
import torch

import attnkit as ak
from attnkit.components import Alibi, Causal
from attnkit.ops.call import tiles
from tests.serving.batches import on


@pytest.mark.slow
@on("cpu")
@pytest.mark.parametrize(
    ("queries", "group", "rows"),
    [(1, 1, 1), (3, 1, 4), (5, 1, 6), (1, 7, 8), (3, 3, 16), (7, 4, 32), (22, 4, 48), (40, 3, 64)],
)
def test_tiles_fit_the_rows_of_a_group(family, queries, group, rows):
    shape = {"head_dim": 24, "heads": 2 * group, "kv_heads": 2, "q_len": queries, "kv_len": 300}
    stage = ak.Attention().emit("cpu", dtype=torch.float32, **shape).config.stage_config
    assert stage.queries.size == rows
    tensors = family.tensors(queries, 300, heads=2 * group, kv_heads=2, head=24, dtype=torch.float32)
    family.check(*tensors, mask=Causal(), score=Alibi(), inputs={"slopes": torch.rand(2 * group)})


@pytest.mark.slow(most=1)
@pytest.mark.parametrize(("queries", "keys"), [(11, 300), (16, 40)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@on("interpret-sm_90", "simulate-gfx942", "gpu")
def test_a_gpu_packs_them_over_short_keys_too_if_the_batch_is_large(family, queries, keys, dtype, monkeypatch):
    sizes = {"head_dim": 64, "dtype": dtype, "heads": 6, "kv_heads": 2, "q_len": queries, "kv_len": keys}
    packs = [ak.Attention().emit("sm_90", batch=batch, **sizes).config.request.signature.splits for batch in (1, 64)]
    assert packs == [False, True]
    monkeypatch.setattr(tiles, "LEAST_PACKED", 0)
    batch = 64 if family.large else 2
    family.check(*family.tensors(queries, keys, batch=batch, heads=6, kv_heads=2, dtype=dtype), mask=Causal())


@pytest.mark.slow(most=1)
@pytest.mark.parametrize(
    ("queries", "group", "head", "dtype"),
    [(6, 1, 192, torch.float32), (10, 3, 64, torch.float32), (16, 1, 20, torch.float16), (5, 3, 100, torch.bfloat16)],
)
def test_the_narrow_tile_takes_a_few_rows_for_which_the_wide_one_is_slow(quick, queries, group, head, dtype):
    sizes = {"head_dim": head, "dtype": dtype, "heads": 2 * group, "kv_heads": 2, "kv_len": 300}
    signatures = (ak.Attention().emit("sm_90", q_len=n, **sizes).config.request.signature for n in (queries, 33))
    assert [each.few_queries for each in signatures] == [True, False]
    quick.check(*quick.tensors(queries, 300, heads=2 * group, kv_heads=2, head=head, dtype=dtype), mask=Causal())


@pytest.mark.slow(most=1)
@pytest.mark.parametrize(("head", "value"), [(160, 160), (256, 64), (576, 512), (1024, 1024)])
def test_wide_float32_heads_decode_with_few_rows_to_a_cube(quick, head, value):
    sizes = {"head_dim": head, "value_dim": value, "dtype": torch.float32, "q_len": 1}
    assert ak.Attention().emit("sm_90", **sizes).config.stage_config.queries.size == 4
    tensors = quick.tensors(2, 150, heads=6, kv_heads=2, head=head, value=value, dtype=torch.float32)
    quick.check(*tensors, mask=Causal())


def test_training_keeps_the_tiles_that_its_backward_pass_has():
    program = ak.Attention().emit("cpu", dtype=torch.float32, head_dim=8, q_len=8, kv_len=300, backward=True)
    assert not program.config.request.signature.few_queries


@on("cpu")
def test_a_backward_pass_leaves_the_thread_s_subnormal_numbers_alone(family):
    family.train(*family.tensors(70))
    assert torch.tensor(2.0**-126) / 4 > 0
