"""Stage attention is a component like any other."""

import attrs
import pytest
import torch

import attnkit as ak
from attnkit.components import PartitionedStage, PlanePartitioner
from attnkit.traits import Tiling


@attrs.frozen(kw_only=True)
class Doubling(PartitionedStage):
    """Doubles the queries as it reads them, and the output as it writes it."""

    def read_query(self, config, query, read):
        query.set(read(config.queries, config.head) * 2)

    def write(self, config, output, store):
        super().write(config, output * 2, store)


@pytest.mark.slow
def test_a_replaced_stage_shapes_the_kernel(family):
    q, k, v = family.tensors(70, 200)
    expected, _ = family.check(q * 2, k, v * 2, stage=PartitionedStage())
    assert torch.equal(family.attention(stage=Doubling())(q, k, v), expected)


def test_the_config_shows_the_three_levels_and_the_memory():
    attend = ak.Attention(partitioner=PlanePartitioner(4), tiling=Tiling(partition={"seq_q": 1, "seq_kv": 2}))
    config = attend.emit("gfx942", head_dim=128, value_dim=64, dtype=torch.bfloat16).config.stage_config
    assert (config.plane_size, config.planes, config.tile_size.seq_q) == (64, 4, 32)
    assert attrs.astuple(config.elements_in_partition) == (32, 128, 64, 64)
    assert attrs.astuple(config.elements_in_stage) == (128, 128, 64, 64)
    assert config.key_memory.bytes >= 64 * 128 * 2 and config.value_memory.bytes >= 64 * 64 * 2
