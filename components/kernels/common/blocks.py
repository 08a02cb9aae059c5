"""How a kernel cuts the score matrix, and which tokens each of its tiles holds."""

from __future__ import annotations

from typing import TypeVar

import attrs

from attnkit import dsl
from attnkit.blueprint import Blueprint
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.readers.sequences import Side
from attnkit.dsl import Tile
from attnkit.layout import Axis
from attnkit.targets import DType
from attnkit.traits import Extent, Request, Site, Work

_T = TypeVar("_T")
ROW_ALIGNMENT = 8
"""Streamed queries start at a multiple of this, as a copy engine needs of their rows' fields."""


def keys_before_windows(variant: Variant, site: Site) -> Tile:
    """How many keys of a sequence lie before every query's window. They may hold NaN."""
    return keys_in_windows(variant, site)[0]


def keys_in_windows(variant: Variant, site: Site) -> tuple[Tile, Tile]:
    """The range of a sequence's keys outside which no query of any head sees one."""
    q_idx, kv_idx = dsl.symbol("query"), dsl.symbol("key")
    with dsl.postponed():
        visible = variant.mask(site.at(h=dsl.symbol("head"), q_idx=q_idx, kv_idx=kv_idx))
    return dsl.intervals(visible, kv_idx, site.kv_len, q_idx, (0, site.q_len - 1)).may


def window_of(variant: Variant) -> int | None:
    """How many keys the last query of a long sequence may see, if that seems to be a constant."""
    site = variant.site(dsl.cube_index(), dsl.symbol("head")).at(q_len=dsl.as_tile(1))
    with dsl.valid_where(lambda: False):
        ranges = [keys_in_windows(variant, site.at(kv_len=dsl.as_tile(length))) for length in (2**28, 3**17)]
    widths = {dsl.known(stop - start) for start, stop in ranges}
    return int(width) if len(widths) == 1 and (width := widths.pop()) else None


def band_of(blueprint: Blueprint, request: Request) -> tuple[float | None, bool]:
    """How many keys a query amid a long sequence may see, if that is known; and whether the mask is just a band."""
    middle = 2**27
    with dsl.kernel("probe", request.target, 1), dsl.valid_where(lambda: False), dsl.postponed():
        variant, q_idx, kv_idx = Variant(blueprint, request), dsl.symbol("query"), dsl.symbol("key")
        length = dsl.as_tile(2 * middle)
        site = variant.site(dsl.cube_index(), dsl.symbol("head")).at(q_len=length, kv_len=length)
        visible = variant.mask(site.at(q_idx=q_idx, kv_idx=kv_idx))
        band = dsl.intervals(visible, kv_idx, length, q_idx, (middle, middle))
        return dsl.known(band.may[1] - band.may[0]), band.tight


@attrs.frozen
class Blocks:
    """Tiles of `rows` held rows by `columns` streamed tokens."""

    rows: int
    columns: int
    keys_held: bool = False
    heads_packed: bool = False
    """Whether rows are (query, head) pairs, so that the heads of a group share one read of its keys."""
    run: int = 1
    """Then, how many queries of one head lie together before the next head's."""
    page_run: int = 1
    """Tiles of keys start at a multiple of this, so that a copy engine can take them in pieces of pages."""

    each_head: bool = False
    """Whether held keys meet one query head, and not their whole group."""

    @property
    def side(self) -> Side:
        """What is held."""
        return "key" if self.keys_held else "query"

    @property
    def grouped(self) -> bool:
        """Whether a tile serves every query head of a group."""
        return (self.keys_held and not self.each_head) or self.heads_packed

    @property
    def table(self) -> str:
        """The name of the mask table's workspace."""
        return f"blocks_{'keys' if self.keys_held else 'queries'}_{self.rows}x{self.columns}"

    def order(self, of_queries: _T, of_keys: _T) -> tuple[_T, _T]:
        """The held one and then the streamed one; or, given those, the queries' and then the keys'."""
        return (of_keys, of_queries) if self.keys_held else (of_queries, of_keys)

    def at(self, site: Site, held: Tile, streamed: Tile) -> Site:
        """The site of these held and streamed indices."""
        q_idx, kv_idx = self.order(held, streamed)
        return site.at(q_idx=q_idx, kv_idx=kv_idx)

    def _per_token(self, variant: Variant) -> dsl.Value:
        """Rows for each token. Queries that select their own keys cannot share a tile."""
        if not self.heads_packed:
            return 1
        return dsl.ceil_div(variant.together, self.rows) * self.rows if variant.selected else variant.together

    def heads(self, variant: Variant) -> Tile:
        """Those that have tiles of their own."""
        if variant.selected:
            return variant.sequences.heads // variant.together
        return variant.sequences.kv_heads if self.grouped else variant.sequences.heads

    def tiles(self, variant: Variant, site: Site) -> Tile:
        """How many hold a sequence's queries, for one of those heads."""
        return dsl.ceil_div(dsl.ceil_div(site.q_len, self.run) * self._per_token(variant), self.rows // self.run)

    def _cut(self, variant: Variant) -> tuple[int, dsl.Value, dsl.Value]:
        somewhere = variant.site(dsl.full(0, DType.int32), dsl.full(0, DType.int32))
        with dsl.valid_where(lambda: False):
            spare = int(dsl.known(self._unseen(variant, somewhere)) != 0)
        per_token = self._per_token(variant)
        padding = dsl.ceil_div((self.run - 1) * per_token, self.rows) if self.run > 1 else 0
        return self.rows, per_token, spare + padding

    def extent(self, variant: Variant) -> Extent:
        """All the tiles of a launch."""
        outer, tiles = variant.sequences.tiles(self.side, *self._cut(variant))
        group = 1 if self.grouped else variant.sequences.group
        return Extent(outer, self.heads(variant), tiles, not self.keys_held, group=group)

    def place(self, variant: Variant, work: Work) -> tuple[Site, Tile]:
        """A piece of work's sequence and first query head, and which of that sequence's tiles it is."""
        sequences = variant.sequences
        # A copy engine cannot test for rows before the first, and a batch order's arithmetic may not show that none is.
        b, tile = sequences.locate(self.side, work.b, dsl.nonnegative(work.tile), *self._cut(variant))
        return variant.site(b, work.h * variant.together if self.grouped else work.h), tile

    def place_closely(self, variant: Variant, number: Tile, head: Tile) -> tuple[Site, Tile]:
        """The same for one of the extent's tiles of packed queries, in runs of one, but with the idle ones together.

        Each sequence's last, partial tile comes first, and needs no search. Then come the whole ones.
        """
        sequences, per_token = variant.sequences, dsl.as_tile(self._per_token(variant))
        count, total = sequences.batches + 1, self.extent(variant).tiles
        number = dsl.nonnegative(number + dsl.where(per_token % self.rows == 0, count, 0))
        number = dsl.nonnegative(dsl.where(number < total, number, number - total))
        b, tile = dsl.Variable.of("b", number), dsl.Variable.of("tile", 0)
        with dsl.when(number >= count):
            found = sequences.locate("query", dsl.as_tile(0), number - count, self.rows, per_token, spare=-1)
            b.set(found[0])
            tile.set(found[1])
        site = variant.site(dsl.nonnegative(b.get()), head * variant.together if self.grouped else head)
        whole = dsl.nonnegative(site.q_len * per_token) // self.rows
        own = dsl.where(number < count, whole, dsl.where(tile.get() < whole, tile.get(), whole + 1))
        return site, dsl.nonnegative(own)

    def work(self, variant: Variant, site: Site, tile: Tile) -> Work:
        """The reverse."""
        sequences = variant.sequences
        outer = dsl.as_tile(sequences.place(self.side, site.b, tile)[0])
        first = sequences.first_tile(self.side, site.b, *self._cut(variant))
        return Work(outer, site.h // variant.together if self.grouped else site.h, tile + first)

    def rows_of(self, variant: Variant, site: Site, tile: Tile, rows: Axis, ahead: dsl.Value = 0) -> Site:
        """The head and the index of each held query, or of one run `ahead`. Padding lies past the sequence's end."""
        row, per_token, group = dsl.iota(rows), self._per_token(variant), variant.together
        if not self.heads_packed:
            return site.at(q_idx=tile * self.rows + row)
        if (
            rows.size == self.run < self.rows
        ):  # a box; one wholly past the end repeats the last, and nothing comes of it
            number = tile * (self.rows // self.run) + ahead // self.run
            first = dsl.minimum(number // group, dsl.nonnegative(site.q_len - 1) // self.run) * self.run
            return site.at(h=site.h + number % group, q_idx=first + row)
        number = tile * (self.rows // self.run) + row // self.run
        member, token = number % per_token, number // per_token * self.run + row % self.run
        if variant.request.signature.selected:
            member, token = dsl.minimum(member, group - 1), dsl.where(member < group, token, site.q_len)
        return site.at(h=site.h + member, q_idx=dsl.nonnegative(token))

    def _unseen(self, variant: Variant, site: Site) -> Tile:
        """How many held tokens lie before every query's window."""
        return keys_before_windows(variant, site) if self.keys_held else dsl.full(0, DType.int32)

    def span(self, variant: Variant, site: Site, tile: Tile) -> tuple[Tile, Tile, Tile]:
        """A held tile's first token and its end, and whether any query may see it. No tile mixes seen and unseen."""
        unseen, length = self._unseen(variant, site), self.order(site.q_len, site.kv_len)[0]
        skipped, per_run = dsl.ceil_div(unseen, self.rows), self._per_token(variant) * self.run
        seen = tile >= skipped
        top = dsl.nonnegative(dsl.where(seen, unseen + (tile - skipped) * self.rows, tile * self.rows))
        bottom = dsl.minimum(dsl.ceil_div(top + self.rows, per_run) * self.run, dsl.where(seen, length, unseen))
        return top // per_run * self.run, bottom, seen

    def solve(self, variant: Variant, site: Site, tile: Tile) -> dsl.Intervals:
        """`band`, from where the first streamed tile starts."""
        solved = self.band(variant, site, tile)
        start, stop = solved.may
        if self.page_run == 1 or dsl.known(start) == 0:
            return solved
        # A box can hide the keys before a window or those past the end, but not both. Then it needs to be the only one.
        aligned = start // self.page_run * self.page_run
        start = dsl.where((start < stop) & (aligned + self.page_run <= site.kv_len), aligned, start)
        return solved._replace(may=(start, stop))

    def band(self, variant: Variant, site: Site, tile: Tile) -> dsl.Intervals:
        """The streamed tokens that a held tile may see, and those that all of it sees."""
        top, bottom, seen = self.span(variant, site, tile)
        if variant.selected:
            zero, walks = dsl.full(0, DType.int32), (top < bottom) & variant.sequences.exists(site.b)
            return dsl.Intervals((zero, dsl.where(walks, variant.longest_walk, 0)), (zero, zero), True)
        held, streamed = dsl.symbol("held"), dsl.symbol("streamed")
        with dsl.postponed():
            visible = variant.mask(self.at(site.at(h=dsl.symbol("head")) if self.grouped else site, held, streamed))
        solved = dsl.intervals(visible, streamed, self.order(site.q_len, site.kv_len)[1], held, (top, bottom - 1))
        start, stop = solved.may
        if self.keys_held:
            signature = variant.request.signature
            alignment = max(dsl.SQUARES) if signature.fewest_fetches < signature.fetches else ROW_ALIGNMENT
            start = start // alignment * alignment
        if self.keys_held or variant.sequences.packed("query"):
            stop = dsl.where(seen & (top < bottom), stop, 0)
        return solved._replace(may=(start, stop))
