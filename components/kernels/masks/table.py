"""The kernels that list, for each held tile, the streamed tiles that a mask leaves anything of."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable

import attrs

from attnkit import dsl
from attnkit.blueprint import Blueprint
from attnkit.components.kernels.common.blocks import Blocks
from attnkit.components.kernels.common.pairs import heads_may_differ
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.kernels.masks.table_format import (
    FIRST_PATTERN,
    NONE,
    PARTIAL,
    WHOLE,
    WORD,
    TableFormat,
    mask_anywhere,
)
from attnkit.dsl import Tile
from attnkit.layout import Axis, Owner, lane, plane, register
from attnkit.targets import DType
from attnkit.traits import Request, Site, Work

_ROWS_AT_ONCE = 16
_PATCH = 16
"""Blocks along each side of a patch. A GPU has the cubes to take every block at once; a CPU gains by skipping."""
_FAILED = NONE - 1
"""Until its row is compacted, the mark of a block in which a check failed is subtracted from this."""
_ORDERED_TOGETHER = 64
"""Held tiles. Neighbours stream the same tokens, so a wider shuffle would miss the cache."""


def table_kernels(blueprint: Blueprint, request: Request, blocks: Blocks) -> list[dsl.Kernel]:
    """The kernels that build the table; none if the mask needs no table."""
    if request.signature.selected:
        return []
    with dsl.kernel("classify_blocks", request.target, 1) as classify:
        variant = Variant(blueprint, request, blocks.side)
        form = TableFormat.of(variant, blocks)
        if not _classify(variant, form):
            return []
    with dsl.kernel("list_blocks", request.target, 1) as compact:
        _compact(form, request.target.plane_size)
    if not form.ordered:
        return [classify, compact]
    name, planes = ("draw_patterns", form.words) if form.patterns else ("order_tiles", 1)
    with dsl.kernel(name, request.target, planes) as last:
        table, of_row = form.tensor(writable=True), max(form.patterns, 1)
        dsl.launch(table.size(0).to(DType.int64) * table.size(1) * table.size(2) * of_row)
        index, pattern = dsl.divide(dsl.cube_index(), of_row)
        if form.patterns:
            _draw(Variant(blueprint, request, blocks.side), form, _row_of(table, index), pattern)
        with dsl.when(pattern == of_row - 1):  # the last is the least often drawn
            _order(form, _row_of(table, index), request.target.plane_size)
    return [classify, compact, last]


def _classify(variant: Variant, form: TableFormat) -> bool:
    """One cube marks one block, or on the CPU one patch of them."""
    sequences, blocks = variant.sequences, form.blocks
    visible, by_sequence, by_head = mask_anywhere(variant)
    boundable = [dsl.known(each) for each in dsl.verdict(visible)] != [True, False]
    extent, one = blocks.extent(variant), dsl.full(1, DType.int32)
    by_sequence = by_sequence or variant.request.signature.keys != "dense"
    by_heads = heads_may_differ(variant) if by_head else False
    batches, heads = extent.batches if by_sequence else one, dsl.where(by_heads, extent.heads, one)
    longest = blocks.order(sequences.longest_query, sequences.longest_key)[1]
    down, across = extent.tiles, dsl.maximum(dsl.ceil_div(longest, blocks.columns), 1)
    table = dsl.Tensor.workspace(blocks.table, DType.int32, [batches, heads, down, form.count_at + 1 + across])
    members = dsl.where(by_heads, sequences.group, 1) if blocks.grouped else 1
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
                    if form.checked:
                        block.check()
                    may, must = block.bound() if boundable else (dsl.as_tile(True), dsl.as_tile(False))
                    some.set(some.get() | must)
                    every.set(every.get() & may)
                    with dsl.when(may & ~must):
                        block.classify(some, every)
            mark = dsl.where(some.get(), column * form.radix + dsl.where(every.get(), WHOLE, PARTIAL), NONE)
            if form.checked:
                mark = dsl.where(dsl.failed(), _FAILED - (column * form.radix + PARTIAL), mark)
            table.store(mark, work.b, work.h, work.tile, form.count_at + 1 + column)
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

    def _across(self) -> Tile:
        lanes = self.variant.request.target.plane_size
        return dsl.iota(Axis("streamed", [lane(lanes), register(-(-self.blocks.columns // lanes))]))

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
                self._mask(row, self._across())

    def classify(self, some: dsl.Variable, every: dsl.Variable) -> None:
        """Look at every position, until both a visible and a hidden one have been found."""
        down = Axis("held", [register(_ROWS_AT_ONCE)])
        # Each look spans the block's height, and the first two take in its top and bottom rows.
        looks = dsl.ceil_div(dsl.nonnegative(dsl.maximum(self.bottom - self.top, 0)), _ROWS_AT_ONCE)
        for look in dsl.loop(looks):
            with dsl.when(every.get() | ~some.get()):
                visible = self.visible(
                    dsl.iota(down) * looks + dsl.where(look == 0, looks - 1, look - 1), self._across()
                )
                some.set(some.get() | dsl.any_in_plane(visible))
                every.set(every.get() & ~dsl.any_in_plane(~visible))


def _row_of(table: dsl.Tensor, index: Tile) -> tuple[Tile, Tile, Tile]:
    heads, down = table.size(1), table.size(2)
    return index // down // heads, index // down % heads, index % down


def _compact(form: TableFormat, lanes: int) -> None:
    """One plane squeezes the empty blocks out of one row, in place, and deals its patterns to the partial ones."""
    table, across = form.tensor(writable=True), Axis("block", [lane(lanes)])
    dsl.launch(table.size(0).to(DType.int64) * table.size(1) * table.size(2))
    row, start = _row_of(table, dsl.cube_index()), form.count_at + 1
    count, drawn = (dsl.Variable.of(name, dsl.full(0, DType.int32)) for name in ("count", "drawn"))
    failed = dsl.Variable.of("failed", False)
    for first in dsl.loop(start, table.size(3), lanes):
        marks = table.load(*row, first + dsl.iota(across), bounded=(3,))
        if form.checked:
            failed.set(failed.get() | dsl.any_in_plane(marks <= _FAILED))
            marks = dsl.where(marks <= _FAILED, _FAILED - marks, marks)
        kept = (marks != NONE) & (first + dsl.iota(across) < table.size(3))
        if form.patterns:
            partial = kept & (marks % form.radix == PARTIAL)
            pattern = drawn.get() + dsl.running_sum(partial.to(DType.int32), across)
            drawn.set(drawn.get() + dsl.reduce_sum(partial.to(DType.int32), across))
            dealt = partial & (pattern < form.patterns)
            table.store(marks // form.radix, *row, pattern, where=dealt)
            marks = dsl.where(dealt, marks - PARTIAL + FIRST_PATTERN + pattern, marks)
        ones = kept.to(DType.int32)
        table.store(marks, *row, count.get() + start + dsl.running_sum(ones, across), where=kept)
        count.set(count.get() + dsl.reduce_sum(ones, across))
    table.store(count.get(), *row, form.count_at)
    if form.checked:
        table.store(failed.get(), *row, form.failed_at)
    if form.patterns:
        pattern = dsl.iota(across)
        table.store(NONE, *row, pattern, where=(pattern >= drawn.get()) & (pattern < form.patterns))


def _order(form: TableFormat, row: tuple[Tile, Tile, Tile], lanes: int) -> None:
    """One cube finds one tile's turn among its neighbours. Equal ones keep their order."""
    table, (b, h, tile) = form.tensor(writable=True), row
    group = Axis("tile", [lane(lanes), register(_ORDERED_TOGETHER // lanes)])
    first = tile // group.size * group.size
    other = first + dsl.iota(group)
    own, steps = table.load(*row, form.count_at), table.load(b, h, other, form.count_at, bounded=(2,))
    before = dsl.where(steps == own, other < tile, steps > own if form.blocks.keys_held else steps < own)
    turn = dsl.reduce_sum((before & (other < table.size(2))).to(DType.int32), group)
    table.store(tile, b, h, first + turn, form.order_at)


def _draw(variant: Variant, form: TableFormat, row: tuple[Tile, Tile, Tile], pattern: Tile) -> None:
    """One cube draws one pattern, and each plane one word of every held token. Outside the sequences all is hidden."""
    table, blocks = form.tensor(writable=True), form.blocks
    column, lanes = table.load(*row, pattern), variant.request.target.plane_size
    with dsl.when(column != NONE):
        site, tile = blocks.place(variant, Work(*row))
        top, bottom, _ = blocks.span(variant, site, tile)
        left = blocks.solve(variant, site, tile).may[0] + dsl.nonnegative(column) * blocks.columns
        down = Axis("held", [lane(lanes), register(-(-blocks.rows // lanes))])
        across = Axis("streamed", [register(WORD), plane(form.words)])
        held, streamed = dsl.iota(down), dsl.iota(across)
        visible = _Block(variant, site, blocks, top, bottom, left).visible(held, streamed)
        inside = (top + held < bottom) & (left + streamed < blocks.order(site.q_len, site.kv_len)[1])
        bits = dsl.reduce_sum((visible & inside).to(DType.int32) << streamed % WORD, across, partial=True)
        word = dsl.iota(across.without(Owner.REGISTER))
        table.store(bits, *row, form.word_at(pattern, word, held), where=held < blocks.rows)
