"""One cube for each piece of work."""

from collections.abc import Iterator

import attrs

from attnkit import dsl
from attnkit.blueprint import register
from attnkit.dsl import Tile
from attnkit.traits import Extent, Work


@register("batch", "grid")
@attrs.frozen
class Grid:
    """Leave the dealing to the hardware. A head's tiles are adjacent, to share its keys in cache, longest first."""

    def cubes(self, extent: Extent, resident_cubes: int) -> Tile:
        return extent.total

    def work(self, extent: Extent) -> Iterator[Work]:
        index = dsl.cube_index()
        yield locate(extent, index // extent.tiles, index % extent.tiles)


def locate(extent: Extent, head: Tile, rank: Tile) -> Work:
    """The work of a head, counted across the batch, that is `rank`-th longest."""
    tile = dsl.nonnegative(extent.tiles - 1 - rank) if extent.longest_last else rank
    return Work(head // extent.heads, head % extent.heads, tile)
