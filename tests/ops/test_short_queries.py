"""A few queries against many keys, for which the CPU packs a group's heads into its tiles."""

import pytest
import torch

import attnkit as ak
from attnkit.components import Alibi, Causal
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


def test_training_keeps_the_tiles_that_its_backward_pass_has():
    program = ak.Attention().emit("cpu", dtype=torch.float32, head_dim=8, q_len=8, kv_len=300, backward=True)
    assert not program.config.request.signature.few_queries


@on("cpu")
def test_a_backward_pass_leaves_the_thread_s_subnormal_numbers_alone(family):
    family.train(*family.tensors(70))
    assert torch.tensor(2.0**-126) / 4 > 0
