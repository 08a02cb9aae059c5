"""A partitioner."""

import attrs

from attnkit.blueprint import register
from attnkit.layout import plane
from attnkit.targets import Target
from attnkit.traits import InvalidConfig, PartitionConfig, Request, TileConfig


@register("partitioner", "example.interleaved")
@attrs.frozen
class InterleavedPartitioner:
    """Split the planes into groups, and deal partitions to the groups in turn."""

    groups: int = attrs.field(default=2, validator=attrs.validators.ge(1))

    def lanes(self, target: Target) -> int:
        return target.plane_size

    def expand_config(self, request: Request, tile: TileConfig, partitions: int | None, planes: int) -> PartitionConfig:
        if partitions is not None and partitions % self.groups:
            raise InvalidConfig(f"tiling.stage.seq_q: use a multiple of {self.groups} partitions; got {partitions}.")
        members = -(-(partitions or -(-planes // tile.planes)) // self.groups)
        owners = plane(self.groups, step=members * tile.planes), plane(members, step=tile.planes)
        return PartitionConfig(owners, self.groups * members * tile.planes)
