"""As many cubes as fit on the chip, each doing many pieces of work."""

from collections.abc import Iterator

import attrs

from attnkit import dsl
from attnkit.blueprint import register
from attnkit.components._validators import flag
from attnkit.components.batch.grid import locate
from attnkit.dsl import Tile
from attnkit.traits import Extent, Work


@register("batch", "persistent")
@attrs.frozen(kw_only=True)
class Persistent:
    """Keep cubes alive, so that one job's loads overlap the end of the last."""

    paired: bool = attrs.field(default=True, validator=flag)
    """Deal tiles two at a time, one from each end of a head, so that causal work is even."""

    def cubes(self, extent: Extent, resident_cubes: int) -> Tile:
        return dsl.minimum(extent.total, dsl.processors() * resident_cubes)

    def work(self, extent: Extent) -> Iterator[Work]:
        cube, cubes = dsl.cube_index(), dsl.cube_count()
        # Whole rounds of pairs come first; what is left is dealt singly, so that no cube idles for a pair.
        in_pairs = extent.total // (2 * cubes) * 2 if self.paired else 0
        for turn in dsl.loop(dsl.ceil_div(dsl.nonnegative(extent.total - cube), cubes)):
            index = dsl.where(turn < in_pairs, turn // 2 * 2 * cubes + cube * 2 + turn % 2, turn * cubes + cube)
            index = dsl.nonnegative(index)
            rank = index % extent.tiles
            if self.paired:
                rank = dsl.where(rank % 2 == 0, rank // 2, dsl.nonnegative(extent.tiles - 1 - rank // 2))
            yield locate(extent, index // extent.tiles, rank)
