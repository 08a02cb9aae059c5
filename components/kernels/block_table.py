"""The two kernels that list, for each held tile, the streamed tiles that a mask leaves anything of.

A row of the table is a count and then that many entries, each twice a tile's index, plus one if it is partial.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import attrs

from attnkit import dsl
from attnkit.blueprint import Blueprint
from attnkit.components.kernels.blocks import Blocks
from attnkit.components.kernels.variant import Variant
from attnkit.dsl import Tile
from attnkit.layout import Axis, lane, register
from attnkit.targets import DType
from attnkit.traits import Request, Site, Work

_EMPTY = -1
_ROWS_AT_ONCE = 16
_PATCH = 16
"""Blocks along each side of a patch. A GPU has the cubes to take every block at once; a CPU gains by skipping."""


def table_kernels(blueprint: Blueprint, request: Request, blocks: Blocks) -> list[dsl.Kernel]:
    """The kernels that build the table; none if the mask needs no table."""
    if request.signature.selected:
        return []
    with dsl.kernel("classify_blocks", request.target, 1) as classify:
        if not _classify(Variant(blueprint, request, blocks.side), blocks):
            return []
    with dsl.kernel("list_blocks", request.target, 1) as compact:
        _compact(blocks, request.target.plane_size)
    return [classify, compact]


def _classify(variant: Variant, blocks: Blocks) -> bool:
    """One cube marks one block, or on the CPU one patch of them."""
    sequences, b, h = variant.sequences, dsl.symbol("b"), dsl.symbol("h")
    anywhere = variant.site(dsl.full(0, DType.int32), h).at(b=b, q_idx=dsl.symbol("query"), kv_idx=dsl.symbol("key"))
    with dsl.valid_where(lambda: dsl.full(False, DType.bool)):
        visible = anywhere.visible(variant.blueprint.mask)
    boundable = [dsl.known(each) for each in dsl.verdict(visible)] != [True, False]
    extent, by_head, one = blocks.extent(variant), dsl.depends_on(visible, h), dsl.full(1, DType.int32)
    by_sequence = dsl.depends_on(visible, b) or variant.request.signature.keys != "dense"
    batches, heads = extent.batches if by_sequence else one, extent.heads if by_head else one
    longest = blocks.order(sequences.longest_query, sequences.longest_key)[1]
    down, across = extent.tiles, dsl.maximum(dsl.ceil_div(longest, blocks.columns), 1)
    table = dsl.Tensor.workspace(blocks.table, DType.int32, [batches, heads, down, across + 1])
    members = sequences.group if by_head and blocks.grouped else 1
    side = _PATCH if boundable and variant.request.target.vendor == "cpu" else 1
    patches_down, patches_across = (dsl.ceil_div(count, side) for count in (down, across))
    dsl.launch(batches.to(DType.int64) * heads * patches_down * patches_across)

    row, first_column = dsl.cube_index() // patches_across, dsl.cube_index() % patches_across * side
    corner = Work(row // patches_down // heads, row // patches_down % heads, row % patches_down * side)
    is_dismissed = _dismissal(variant, blocks, corner, first_column, members) if side > 1 else lambda block: False
    for tile_of_launch in _run(corner.tile, side, down):
        work = attrs.evolve(corner, tile=tile_of_launch)
        site, tile = blocks.place(variant, work)
        solved, (top, bottom, _) = blocks.solve(variant, site, tile), blocks.span(variant, site, tile)
        for column in _run(first_column, side, across):
            whole = _Block(variant, site, blocks, top, bottom, solved.may[0] + column * blocks.columns)
            some = dsl.Variable.of("some", dsl.full(False, DType.bool))
            every = dsl.Variable.of("every", whole.left + blocks.columns <= blocks.order(site.q_len, site.kv_len)[1])
            with dsl.when((whole.left < solved.may[1]) & ~dsl.as_tile(is_dismissed(whole))):
                for member in dsl.loop(members):
                    block = attrs.evolve(whole, site=site.at(h=site.h + member))
                    may, must = block.bound() if boundable else (dsl.as_tile(True), dsl.as_tile(False))
                    some.set(some.get() | must)
                    every.set(every.get() & may)
                    with dsl.when(may & ~must):
                        block.survey(some, every)
            mark = dsl.where(some.get(), column * 2 + dsl.where(every.get(), 0, 1), _EMPTY)
            table.store(mark, work.b, work.h, work.tile, column + 1)
    return not solved.tight


def _run(first: Tile, count: int, end: Tile) -> Iterable[Tile]:
    return [first] if count == 1 else dsl.loop(first, dsl.minimum(first + count, end))


def _dismissal(
    variant: Variant, blocks: Blocks, corner: Work, column: Tile, members: dsl.Value
) -> Callable[[_Block], Tile]:
    """Bound a whole patch from its corner. The result says whether a block lies in it, and it is empty."""
    site, tile = blocks.place(variant, corner)
    large = attrs.evolve(blocks, rows=blocks.rows * _PATCH, columns=blocks.columns * _PATCH)
    top, left = blocks.span(variant, site, tile)[0], blocks.solve(variant, site, tile).may[0] + column * blocks.columns
    held, streamed = blocks.order(site.q_len, site.kv_len)
    bottom, empty = dsl.minimum(top + large.rows, held), dsl.Variable.of("empty", dsl.full(False, DType.bool))
    with dsl.when((top < bottom) & (left < streamed)):
        empty.set(True)
        # Positions outside the mask's band are looked at too, and an index may be out of range there.
        with dsl.valid_where(lambda: False):
            for member in dsl.loop(members):
                may, _ = _Block(variant, site.at(h=site.h + member), large, top, bottom, left).bound()
                empty.set(empty.get() & ~may)
    dismissed = empty.get()

    def is_dismissed(block: _Block) -> Tile:
        down = (block.site.b == site.b) & (block.top >= top) & (block.bottom <= bottom)
        return dismissed & down & (block.left >= left) & (block.left + blocks.columns <= left + large.columns)

    return is_dismissed


@attrs.frozen(eq=False)
class _Block:
    variant: Variant
    site: Site
    blocks: Blocks
    top: Tile
    bottom: Tile
    left: Tile

    def _visible(self, top: Tile, down: Axis, across: Axis) -> Tile:
        """The mask over some rows. Positions past the block or the sequence repeat the last one."""
        right = dsl.minimum(self.left + self.blocks.columns, self.blocks.order(self.site.q_len, self.site.kv_len)[1])
        held = dsl.minimum(top + dsl.iota(down), dsl.nonnegative(self.bottom - 1))
        streamed = dsl.minimum(self.left + dsl.iota(across), dsl.nonnegative(right - 1))
        return self.blocks.at(self.site, held, streamed).visible(self.variant.blueprint.mask)

    def bound(self) -> tuple[Tile, Tile]:
        """Whether some of it may be visible, and whether all of it must be. That settles most blocks."""
        lanes = self.variant.request.target.plane_size
        side = 1 << (lanes.bit_length() - 1) // 2
        down = Axis("held", [lane(side), register(-(-self.blocks.rows // side))])
        across = Axis("streamed", [lane(lanes // side, side), register(-(-self.blocks.columns * side // lanes))])
        return dsl.verdict(self._visible(self.top, down, across))

    def survey(self, some: dsl.Variable, every: dsl.Variable) -> None:
        """Look at every position, until both a visible and a hidden one have been found."""
        lanes = self.variant.request.target.plane_size
        down = Axis("held", [register(_ROWS_AT_ONCE)])
        across = Axis("streamed", [lane(lanes), register(-(-self.blocks.columns // lanes))])
        for row in dsl.loop(self.top, self.bottom, _ROWS_AT_ONCE):
            with dsl.when(every.get() | ~some.get()):
                visible = self._visible(row, down, across)
                some.set(some.get() | dsl.any_in_plane(visible))
                every.set(every.get() & ~dsl.any_in_plane(~visible))


def _compact(blocks: Blocks, lanes: int) -> None:
    """One plane squeezes the empty blocks out of one row, in place."""
    table = dsl.Tensor(blocks.table, DType.int32, [None] * 4, unit_stride=True, writable=True)
    heads, down, cube = table.size(1), table.size(2), dsl.cube_index()
    dsl.launch(table.size(0).to(DType.int64) * heads * down)
    row = cube // down // heads, cube // down % heads, cube % down
    across = Axis("block", [lane(lanes)])
    count = dsl.Variable.of("count", dsl.full(0, DType.int32))
    for first in dsl.loop(1, table.size(3), lanes):
        marks = table.load(*row, first + dsl.iota(across), bounded=(3,))
        kept = (marks != _EMPTY) & (first + dsl.iota(across) < table.size(3))
        ones = kept.to(DType.int32)
        table.store(marks, *row, count.get() + 1 + dsl.running_sum(ones, across), where=kept)
        count.set(count.get() + dsl.reduce_sum(ones, across))
    table.store(count.get(), *row, 0)
