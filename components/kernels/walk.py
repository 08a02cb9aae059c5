"""Which tiles of the streamed axis a held tile meets, and which of them need the mask.

A mask that is a band is solved in closed form. Any other is first classified block by block, into a table.
"""

from __future__ import annotations

import attrs

from attnkit import dsl
from attnkit.components.kernels.variant import Variant
from attnkit.dsl import Tile
from attnkit.layout import Axis, Owner
from attnkit.targets import DType
from attnkit.traits import Scores, Site

_ROW_ALIGNMENT = 8
"""Streamed queries start at a multiple of this, as a copy engine needs of their rows' fields."""


@attrs.frozen
class Blocks:
    """How a kernel cuts the score matrix. Held keys face every query head of their group at once."""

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

    def tiles(self, variant: Variant) -> Tile:
        """How many held tiles a sequence may have."""
        sequences = variant.sequences
        whole = dsl.ceil_div(self.order(sequences.longest_query, sequences.longest_key)[0], self.rows)
        somewhere = variant.site(dsl.full(0, DType.int32), dsl.full(0, DType.int32))
        with dsl.valid_where(lambda: False):
            return whole if dsl.known(self._unseen(variant, somewhere)) == 0 else whole + 1

    def _unseen(self, variant: Variant, site: Site) -> Tile:
        """How many held tokens lie before every query's window. They may hold NaN."""
        if not self.keys_held:
            return dsl.full(0, DType.int32)
        q_idx, kv_idx = dsl.symbol("query"), dsl.symbol("key")
        visible = variant.mask(site.at(h=dsl.symbol("head"), q_idx=q_idx, kv_idx=kv_idx))
        return dsl.intervals(visible, kv_idx, site.kv_len, q_idx, (0, site.q_len - 1)).may[0]

    def span(self, variant: Variant, site: Site, tile: Tile) -> tuple[Tile, Tile, Tile]:
        """A held tile's first token and its end, and whether any query may see it. No tile mixes seen and unseen."""
        unseen, length = self._unseen(variant, site), self.order(site.q_len, site.kv_len)[0]
        skipped = dsl.ceil_div(unseen, self.rows)
        seen = tile >= skipped
        top = dsl.nonnegative(dsl.where(seen, unseen + (tile - skipped) * self.rows, tile * self.rows))
        return top, dsl.minimum(top + self.rows, dsl.where(seen, length, unseen)), seen

    def solve(self, variant: Variant, site: Site, tile: Tile) -> dsl.Intervals:
        """The streamed tokens that a held tile may see, and those that all of it sees."""
        held, streamed = dsl.symbol("held"), dsl.symbol("streamed")
        top, bottom, seen = self.span(variant, site, tile)
        visible = variant.mask(self.at(site.at(h=dsl.symbol("head")) if self.keys_held else site, held, streamed))
        limit = self.order(site.q_len, site.kv_len)[1]
        solved = dsl.intervals(visible, streamed, limit, held, (top, bottom - 1))
        if not self.keys_held:
            return solved
        start, stop = solved.may
        return solved._replace(
            may=(start // _ROW_ALIGNMENT * _ROW_ALIGNMENT, dsl.where(seen & (top < bottom), stop, 0))
        )


class Walk:
    """The steps of one job, from the last tile to the first.

    Tiles of keys start at the first that may be visible, so that nothing before a window is ever read.
    """

    def __init__(self, variant: Variant, site: Site, blocks: Blocks, tile: Tile) -> None:
        self._variant, self._blocks, self._solved = variant, blocks, blocks.solve(variant, site, tile)
        self.top, self.bottom, _ = blocks.span(variant, site, tile)
        start, stop = self._solved.may
        self._table = None
        self.steps = dsl.ceil_div(dsl.maximum(stop - start, 0), blocks.columns)
        if not self._solved.tight:
            self._table = table = dsl.Tensor(blocks.table, DType.int32, [None] * 4, unit_stride=True)
            head = site.h // variant.sequences.group if blocks.keys_held else site.h
            # A dimension of size 1 is one on which the mask does not depend.
            self._row = dsl.minimum(site.b, table.size(0) - 1), dsl.minimum(head, table.size(1) - 1), tile
            self.steps = dsl.nonnegative(table.load(*self._row, 0))

    def _entry(self, step: Tile) -> Tile:
        assert self._table is not None
        return dsl.nonnegative(self._table.load(*self._row, self.steps - step))

    def first(self, step: Tile) -> Tile:
        """The first token of a step's tile."""
        index = self.steps - 1 - step if self._table is None else self._entry(step) // 2
        return dsl.nonnegative(self._solved.may[0] + index * self._blocks.columns)

    def _partial(self, step: Tile) -> Tile:
        """Whether a step's tile hides anything, by the mask or by running past the end."""
        if self._table is not None:
            return self._entry(step) % 2 == 1
        first, (start, stop) = self.first(step), self._solved.must
        return (first < start) | (first + self._blocks.columns > stop)

    def scores(self, site: Site, step: Tile, products: Tile, keys: Axis, *, whole_rows: bool = True) -> Scores:
        """A step's scores. Only partial tiles evaluate the mask.

        With `whole_rows`, held rows past the end are left unmasked, as nothing comes of them.
        """
        variant, partial = self._variant, self._partial(step)
        if not whole_rows:
            partial = partial | (self.top + self._blocks.rows > self.bottom)

        def visible() -> Tile:
            return variant.mask(site) & (site.kv_idx < site.kv_len if whole_rows else variant.inside(site))

        def hide(tile: Tile, fill: float) -> Tile:
            masked = dsl.Variable.of("masked", dsl.as_tile(tile).broadcast(*products.axes))
            with dsl.when(partial):
                masked.set(dsl.where(visible(), masked.get(), fill))
            return masked.get()

        def total(tile: Tile) -> Tile:
            tile = dsl.as_tile(tile).broadcast(*products.axes)
            axes = [axis.without(Owner.REGISTER) if axis == keys else axis for axis in tile.axes]
            result = dsl.Variable("visible_sum", tile.dtype, *axes)
            with dsl.when(partial):
                result.set(dsl.reduce_sum(dsl.where(visible(), tile, 0), keys, partial=True))
            with dsl.when(~partial):
                result.set(dsl.reduce_sum(tile, keys, partial=True))
            return result.get()

        return Scores(values=variant.factored_score(site, products), hide=hide, total=total)
