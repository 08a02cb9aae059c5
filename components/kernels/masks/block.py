"""What a mask does to one block of scores."""

from __future__ import annotations

import functools
import operator

import attrs

from attnkit import dsl
from attnkit.components.kernels.common.blocks import Blocks
from attnkit.components.kernels.common.variant import Variant
from attnkit.dsl import Tile
from attnkit.layout import Axis, lane, register
from attnkit.traits import Site

_ROWS_AT_ONCE = 16


@attrs.frozen(eq=False)
class Block:
    """The scores of one held tile against one streamed tile."""

    variant: Variant
    site: Site
    blocks: Blocks
    top: Tile
    bottom: Tile
    left: Tile

    def visible(self, down: Tile, across: Tile) -> Tile:
        """The mask, which on a GPU is left for `check` to check."""
        with dsl.postponed():
            return self._mask(down, across)

    def _mask(self, down: Tile, across: Tile) -> Tile:
        """The mask at these offsets from the corner. Positions past the block or the sequence repeat the last one."""
        right = dsl.minimum(self.left + self.blocks.columns, self.blocks.order(self.site.q_len, self.site.kv_len)[1])
        held = dsl.minimum(self.top + down, dsl.nonnegative(self.bottom - 1))
        streamed = dsl.minimum(self.left + across, dsl.nonnegative(right - 1))
        return self.blocks.at(self.site, held, streamed).visible(self.variant.blueprint.mask)

    def _whole(self) -> tuple[Tile, Tile]:
        lanes = self.variant.request.target.plane_size
        side = 1 << (lanes.bit_length() - 1) // 2
        down = Axis("held", [lane(side), register(-(-self.blocks.rows // side))])
        across = Axis("streamed", [lane(lanes // side, side), register(-(-self.blocks.columns * side // lanes))])
        return dsl.iota(down), dsl.iota(across)

    def _in_lanes(self, count: int) -> Tile:
        lanes = self.variant.request.target.plane_size
        return dsl.iota(Axis("across", [lane(lanes), register(-(-count // lanes))]))

    def bound(self) -> tuple[Tile, Tile]:
        """Whether some of it may be visible, and whether all of it must be. That settles most blocks."""
        return dsl.verdict(self.visible(*self._whole()))

    def check(self) -> None:
        """Bound what the mask requires in the same way, and check row by row only if that leaves doubt."""
        with dsl.postponed() as required:
            self._mask(*self._whole())
        sure = functools.reduce(operator.and_, (dsl.verdict(each.holds)[1] for each in required), dsl.as_tile(True))
        with dsl.when(~sure, rare=True):
            for row in dsl.loop(self.bottom - self.top):
                self._mask(row, self._in_lanes(self.blocks.columns))

    def classify(self, some: dsl.Variable, every: dsl.Variable) -> None:
        """Look at every position, until both a visible and a hidden one have been found."""
        blocks, down = self.blocks, Axis("down", [register(_ROWS_AT_ONCE)])
        # Lanes run along the keys, as a tensor of pairs does. Each look spans the queries, and the first two take in
        # the first and the last.
        height = dsl.as_tile(blocks.columns) if blocks.keys_held else dsl.maximum(self.bottom - self.top, 0)
        looks, keys = dsl.ceil_div(height, _ROWS_AT_ONCE), self._in_lanes(blocks.order(blocks.rows, blocks.columns)[1])
        looks = dsl.where(self.top < self.bottom, looks, 0)
        for look in dsl.loop(looks):
            with dsl.when(every.get() | ~some.get()):
                queries = dsl.iota(down) * looks + dsl.where(look == 0, looks - 1, look - 1)
                visible = self.visible(*blocks.order(queries, keys))
                some.set(some.get() | dsl.any_in_plane(visible))
                every.set(every.get() & ~dsl.any_in_plane(~visible))
