"""Which tiles of the streamed axis a held tile meets, and which of them need the mask.

A mask that is a band is solved in closed form. Any other is first classified block by block, into a table.
"""

from __future__ import annotations

from collections.abc import Callable

import attrs

from attnkit import dsl
from attnkit.components.kernels.variant import Variant
from attnkit.dsl import Tile
from attnkit.targets import DType
from attnkit.traits import Site


@attrs.frozen
class Blocks:
    """How a kernel cuts the score matrix."""

    rows: int
    """Held tokens in a tile."""
    columns: int
    """Streamed tokens in a tile."""
    keys_held: bool = False

    @property
    def table(self) -> str:
        """The name of the block table's workspace."""
        return f"blocks_{'keys' if self.keys_held else 'queries'}_{self.rows}x{self.columns}"

    def order(self, of_queries: Tile, of_keys: Tile) -> tuple[Tile, Tile]:
        """The held one and then the streamed one; or, given those, the queries' and then the keys'."""
        return (of_keys, of_queries) if self.keys_held else (of_queries, of_keys)

    def at(self, site: Site, held: Tile, streamed: Tile) -> Site:
        """The site of these held and streamed indices."""
        q_idx, kv_idx = self.order(held, streamed)
        return site.at(q_idx=q_idx, kv_idx=kv_idx)


def solve(variant: Variant, site: Site, blocks: Blocks, tile: Tile) -> dsl.Intervals:
    """The streamed tokens that a held tile may see, and those that all of it sees."""
    held, streamed = dsl.symbol("held"), dsl.symbol("streamed")
    rows, columns = blocks.order(site.q_len, site.kv_len)
    first = tile * blocks.rows
    visible = variant.mask(blocks.at(site, held, streamed))
    return dsl.intervals(visible, streamed, columns, held, (first, dsl.minimum(first + blocks.rows, rows) - 1))


class Walk:
    """The steps of one job, from the last tile to the first.

    Tiles start at the first token that may be visible, so that nothing before a window is ever read.
    """

    def __init__(self, variant: Variant, site: Site, blocks: Blocks, tile: Tile) -> None:
        self._blocks, self._solved = blocks, solve(variant, site, blocks, tile)
        start, stop = self._solved.may
        self._table = None
        self.steps = dsl.ceil_div(dsl.maximum(stop - start, 0), blocks.columns)
        if not self._solved.tight:
            self._table = table = dsl.Tensor(blocks.table, DType.int32, [None] * 4, unit_stride=True)
            # A dimension of size 1 is one on which the mask does not depend.
            self._row = dsl.minimum(site.b, table.size(0) - 1), dsl.minimum(site.h, table.size(1) - 1), tile
            self.steps = dsl.nonnegative(table.load(*self._row, 0))

    def _entry(self, step: Tile) -> Tile:
        assert self._table is not None
        return dsl.nonnegative(self._table.load(*self._row, self.steps - step))

    def first(self, step: Tile) -> Tile:
        """The first token of a step's tile."""
        index = dsl.nonnegative(self.steps - 1 - step) if self._table is None else self._entry(step) // 2
        return self._solved.may[0] + index * self._blocks.columns

    def partial(self, step: Tile) -> Tile:
        """Whether a step's tile hides anything, by the mask or by running past the end."""
        if self._table is not None:
            return self._entry(step) % 2 == 1
        first, (start, stop) = self.first(step), self._solved.must
        return (first < start) | (first + self._blocks.columns > stop)


def hide(partial: Tile, tile: Tile, visible: Callable[[], Tile], fill: float) -> Tile:
    """Put `fill` where keys are hidden. Only partial tiles evaluate the mask."""
    masked = dsl.Variable.of("masked", tile)
    with dsl.when(partial):
        masked.set(dsl.where(visible(), masked.get(), fill))
    return masked.get()
