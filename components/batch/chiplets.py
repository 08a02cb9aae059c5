"""A persistent order for chips that are made of several chiplets, each with a cache of its own."""

from collections.abc import Iterator

import attrs

from attnkit import dsl
from attnkit.blueprint import register
from attnkit.components._validators import whole
from attnkit.components.batch.grid import locate
from attnkit.dsl import Tile
from attnkit.traits import Extent, Work


@register("batch", "chiplets")
@attrs.frozen
class Chiplets:
    """Give each chiplet a run of adjacent heads, so that those which share keys find them in its cache.

    Hardware deals cubes to chiplets in rotation. Within a run, each long causal tile is paired with a short one.
    """

    count: int = attrs.field(default=8, validator=whole(1, 64))
    """The chiplets of the device. A wrong count costs only speed."""

    def cubes(self, extent: Extent, resident_cubes: int) -> Tile:
        return dsl.minimum(extent.total, dsl.processors() * resident_cubes)

    def work(self, extent: Extent) -> Iterator[Work]:
        cubes, chiplet, place = dsl.cube_count(), dsl.cube_index() % self.count, dsl.cube_index() // self.count

        def cubes_before(chiplet: Tile) -> Tile:
            return chiplet * (cubes // self.count) + dsl.minimum(chiplet, cubes % self.count)

        def work_before(chiplet: Tile) -> Tile:
            # In proportion to cubes, in two parts so that the product fits in 32 bits.
            before = cubes_before(chiplet)
            return extent.total // cubes * before + extent.total % cubes * before // cubes

        start = work_before(chiplet)
        share = dsl.nonnegative(work_before(chiplet + 1) - start)
        peers = dsl.nonnegative(cubes_before(chiplet + 1) - cubes_before(chiplet))
        in_pairs = share // (2 * peers) * 2
        for turn in dsl.loop(dsl.ceil_div(dsl.nonnegative(share - place), peers)):
            within = dsl.where(turn < in_pairs, turn // 2 * 2 * peers + place * 2 + turn % 2, turn * peers + place)
            index = dsl.nonnegative(start + within)
            rank = index % extent.tiles
            rank = dsl.where(rank % 2 == 0, rank // 2, dsl.nonnegative(extent.tiles - 1 - rank // 2))
            yield locate(extent, index // extent.tiles, rank)
