"""The kernels that list, for each held tile, the streamed tiles that a mask leaves anything of."""

from __future__ import annotations

from attnkit import dsl
from attnkit.blueprint import Blueprint
from attnkit.components.kernels.common.blocks import Blocks
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.kernels.masks.block import Block
from attnkit.components.kernels.masks.classifier import FAILED, Classifier
from attnkit.components.kernels.masks.table_format import (
    FIRST_PATTERN,
    NONE,
    PARTIAL,
    WORD,
    TableFormat,
)
from attnkit.dsl import Tile
from attnkit.layout import Axis, Owner, lane, plane, register
from attnkit.targets import DType
from attnkit.traits import Request, Work

_ORDERED_TOGETHER = 64
"""Held tiles. Neighbours stream the same tokens, so a wider shuffle would miss the cache."""


def table_kernels(blueprint: Blueprint, request: Request, blocks: Blocks) -> list[dsl.Kernel]:
    """The kernels that build the table; none if the mask needs no table."""
    if request.signature.selected:
        return []
    with dsl.kernel("classify_blocks", request.target, 1) as classify:
        variant = Variant(blueprint, request, blocks.side)
        form = TableFormat.of(variant, blocks)
        if not Classifier(variant, form).run():
            return []
    first = []
    if form.bounded:
        with dsl.kernel("measure_edges", request.target, 1) as measure:
            Classifier(Variant(blueprint, request, blocks.side), form).summaries().build()
        first = [measure]
    with dsl.kernel("list_blocks", request.target, 1) as compact:
        _compact(form, request.target.plane_size)
    if not form.ordered:
        return [*first, classify, compact]
    name, planes = ("draw_patterns", form.words) if form.patterns else ("order_tiles", 1)
    with dsl.kernel(name, request.target, planes) as last:
        table, of_row = form.tensor(writable=True), max(form.patterns, 1)
        dsl.launch(table.size(0).to(DType.int64) * table.size(1) * table.size(2) * of_row)
        index, pattern = dsl.divide(dsl.cube_index(), of_row)
        if form.patterns:
            _draw(Variant(blueprint, request, blocks.side), form, _row_of(table, index), pattern)
        with dsl.when(pattern == of_row - 1):  # the last is the least often drawn
            _order(form, _row_of(table, index), request.target.plane_size)
    return [*first, classify, compact, last]


def _row_of(table: dsl.Tensor, index: Tile) -> tuple[Tile, Tile, Tile]:
    heads, down = table.size(1), table.size(2)
    return index // down // heads, index // down % heads, index % down


def _compact(form: TableFormat, lanes: int) -> None:
    """One plane squeezes the empty blocks out of one row, in place, and deals its patterns to the partial ones."""
    table, across = form.tensor(writable=True), Axis("block", [lane(lanes)])
    dsl.launch(table.size(0).to(DType.int64) * table.size(1) * table.size(2))
    row, start = _row_of(table, dsl.cube_index()), form.count_at + 1
    count, drawn = (dsl.Variable.of(name, dsl.full(0, DType.int32)) for name in ("count", "drawn"))
    failed, exact = dsl.Variable.of("failed", False), not form.bounded or table.load(*row, form.shift_at) == 0
    for first in dsl.loop(start, table.size(3), lanes):
        marks = table.load(*row, first + dsl.iota(across), bounded=(3,))
        if form.checked:
            failed.set(failed.get() | dsl.any_in_plane(marks <= FAILED))
            marks = dsl.where(marks <= FAILED, FAILED - marks, marks)
        kept = (marks != NONE) & (first + dsl.iota(across) < table.size(3))
        if form.patterns:
            partial = kept & (marks % form.radix == PARTIAL) & exact
            pattern = drawn.get() + dsl.running_sum(partial.to(DType.int32), across)
            drawn.set(drawn.get() + dsl.reduce_sum(partial.to(DType.int32), across))
            dealt = partial & (pattern < form.patterns)
            table.store(marks // form.radix, *row, pattern, where=dealt)
            marks = dsl.where(dealt, marks - PARTIAL + FIRST_PATTERN + pattern, marks)
        ones = kept.to(DType.int32)
        table.store(marks, *row, count.get() + start + dsl.running_sum(ones, across), where=kept)
        count.set(count.get() + dsl.reduce_sum(ones, across))
    table.store(count.get(), *row, form.count_at, where=exact)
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
        visible = Block(variant, site, blocks, top, bottom, left).visible(held, streamed)
        inside = (top + held < bottom) & (left + streamed < blocks.order(site.q_len, site.kv_len)[1])
        bits = dsl.reduce_sum((visible & inside).to(DType.int32) << streamed % WORD, across, partial=True)
        word = dsl.iota(across.without(Owner.REGISTER))
        table.store(bits, *row, form.word_at(pattern, word, held), where=held < blocks.rows)
