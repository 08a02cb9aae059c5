"""The two kernels that list, for each held tile, the streamed tiles that a mask leaves anything of.

A row of the table is a count and then that many entries, each twice a tile's index, plus one if it is partial.
"""

from __future__ import annotations

from attnkit import dsl
from attnkit.blueprint import Blueprint
from attnkit.components.kernels.variant import Variant
from attnkit.components.kernels.walk import Blocks
from attnkit.dsl import Tile
from attnkit.layout import Axis, lane, register
from attnkit.targets import DType
from attnkit.traits import Request, Site

_EMPTY = -1
_ROWS_AT_ONCE = 4


def table_kernels(blueprint: Blueprint, request: Request, blocks: Blocks) -> list[dsl.Kernel]:
    """The kernels that build the table; none if the mask needs no table."""
    with dsl.kernel("classify_blocks", request.target, 1) as classify:
        if not _classify(Variant(blueprint, request), blocks):
            return []
    with dsl.kernel("list_blocks", request.target, 1) as compact:
        _compact(blocks, request.target.plane_size)
    return [classify, compact]


def _classify(variant: Variant, blocks: Blocks) -> bool:
    """One cube marks one block."""
    sequences, b, h = variant.sequences, dsl.symbol("b"), dsl.symbol("h")
    anywhere = variant.site(b, h).at(q_idx=dsl.symbol("query"), kv_idx=dsl.symbol("key"))
    with dsl.valid_where(lambda: dsl.full(False, DType.bool)):
        visible = anywhere.visible(variant.blueprint.mask)
    batches = sequences.batches if dsl.depends_on(visible, b) else dsl.full(1, DType.int32)
    by_head, group = dsl.depends_on(visible, h), sequences.group if blocks.keys_held else 1
    heads = sequences.heads // group if by_head else dsl.full(1, DType.int32)
    longest = blocks.order(sequences.longest_query, sequences.longest_key)[1]
    down, across = blocks.tiles(variant), dsl.maximum(dsl.ceil_div(longest, blocks.columns), 1)
    table = dsl.Tensor.workspace(blocks.table, DType.int32, [batches, heads, down, across + 1])
    dsl.launch(batches.to(DType.int64) * heads * down * across)

    row, column = dsl.cube_index() // across, dsl.cube_index() % across
    b, h, tile = row // down // heads, row // down % heads, row % down
    site = variant.site(b, h * group)
    solved, (top, bottom, _) = blocks.solve(variant, site, tile), blocks.span(variant, site, tile)
    left = solved.may[0] + column * blocks.columns
    some = dsl.Variable.of("some", dsl.full(False, DType.bool))
    every = dsl.Variable.of("every", left + blocks.columns <= blocks.order(site.q_len, site.kv_len)[1])
    with dsl.when(left < solved.may[1]):
        for member in dsl.loop(group if by_head else 1):
            _survey(variant, site.at(h=site.h + member), blocks, (top, bottom, left), some, every)
    table.store(dsl.where(some.get(), column * 2 + dsl.where(every.get(), 0, 1), _EMPTY), b, h, tile, column + 1)
    return not solved.tight


def _survey(
    variant: Variant,
    site: Site,
    blocks: Blocks,
    edges: tuple[Tile, Tile, Tile],
    some: dsl.Variable,
    every: dsl.Variable,
) -> None:
    """Note whether some of a block is visible, and whether all of it is."""
    lanes, (top, bottom, left) = variant.request.target.plane_size, edges
    right = dsl.minimum(left + blocks.columns, blocks.order(site.q_len, site.kv_len)[1])
    down = Axis("held", [register(_ROWS_AT_ONCE)])
    across = Axis("streamed", [lane(lanes), register(-(-blocks.columns // lanes))])
    # Positions past the block or the sequence repeat the last one.
    streamed = dsl.minimum(left + dsl.iota(across), dsl.nonnegative(right - 1))
    for row in dsl.loop(top, bottom, _ROWS_AT_ONCE):
        with dsl.when(every.get() | ~some.get()):
            held = dsl.minimum(row + dsl.iota(down), dsl.nonnegative(bottom - 1))
            visible = variant.mask(blocks.at(site, held, streamed))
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
