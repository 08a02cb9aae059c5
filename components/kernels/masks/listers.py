"""A selection turned round: a block of keys is held still, and the queries that list it, its listers, stream past.

Some blocks are listed by every query. So each job takes a bounded share of one block's listers, and adds to its sums.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from attnkit import dsl
from attnkit.components.kernels.common.blocks import Blocks, keys_before_windows
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.kernels.masks.walk import Walk, by_length
from attnkit.dsl import Tile
from attnkit.layout import Axis
from attnkit.targets import DType
from attnkit.traits import Extent, Selection, Site, Work

LISTERS, SHARES = "listers", "shares"
"""The tensors of queries' indices, block after block, and of a `Share` for each piece of work."""
_ROWS_OF_SHARE = 4096
"""Enough that adding up a job's sums is a small part of it."""


class Share(NamedTuple):
    """Some of one block's listers; perhaps none."""

    b: Any
    group: Any
    block: Any
    first: Any
    listers: Any


def listers_of_share(selection: Selection) -> int:
    """The most that one has."""
    return max(_ROWS_OF_SHARE // selection.heads, 1)


def slots_of(selection: Selection, keys: Any, sequences: Any) -> Any:
    """Numbers for one group's blocks. Each sequence's start at its first key over the block size, plus its own."""
    return keys // selection.block + sequences + 1


def walks_listers(variant: Variant, blocks: Blocks) -> bool:
    """Whether a pass does."""
    return variant.selected is not None and blocks.keys_held


def _shares() -> dsl.Tensor:
    return dsl.Tensor(SHARES, DType.int32, [None, len(Share._fields)])


def _tiles_of_block(variant: Variant, blocks: Blocks) -> int:
    return -(-variant.request.signature.selection.block // blocks.rows)


def _heads_of_group(variant: Variant) -> Tile:
    assert variant.selected is not None
    return variant.sequences.heads // variant.selected.size(1)


def walk_extent(variant: Variant, blocks: Blocks) -> Extent:
    """A backward pass's jobs. A share has one for each tile of its block, and each head of keys of its group."""
    if not walks_listers(variant, blocks):
        return blocks.extent(variant)
    assert variant.selected is not None
    sequences, (outer, groups, tokens, places) = variant.sequences, map(variant.selected.size, range(4))
    selection, keys = variant.request.signature.selection, outer.to(DType.int64) * sequences.longest_key
    entries = outer.to(DType.int64) * groups * tokens * places
    shares = groups * slots_of(selection, keys, sequences.batches) + entries // listers_of_share(selection)
    tiles = shares.to(DType.int32) * _tiles_of_block(variant, blocks)
    return Extent(dsl.as_tile(1), _heads_of_group(variant) // variant.together, tiles, longest_last=False)


def begin_walk(variant: Variant, blocks: Blocks, work: Work) -> tuple[Site, Walk]:
    """The sequence and first query head of a backward job, and its steps."""
    if not walks_listers(variant, blocks):
        site, tile = blocks.place(variant, by_length(variant, blocks, work))
        return site, Walk(variant, site, blocks, tile)
    number, tile = dsl.divide(dsl.nonnegative(work.tile), _tiles_of_block(variant, blocks))
    b, group, block, first, count = (
        dsl.nonnegative(_shares().load(number, at, bounded=(0,))) for at in range(len(Share._fields))
    )
    site = variant.site(b, group * _heads_of_group(variant) + work.h * variant.together)
    return site, _ListersWalk(variant, site, blocks, tile, block, first, count)


class _ListersWalk(Walk):
    """A step's rows are (lister, head) pairs. Each step evaluates the mask, as a selection's always do."""

    def __init__(
        self, variant: Variant, site: Site, blocks: Blocks, tile: Tile, block: Tile, first: Tile, count: Tile
    ) -> None:
        super().__init__(variant, site, blocks, tile)
        size, self._first, self._count = variant.request.signature.selection.block, first, count
        start = block * size + tile * blocks.rows
        end = dsl.minimum(dsl.minimum(start + blocks.rows, (block + 1) * size), site.kv_len)
        self.top = dsl.nonnegative(dsl.maximum(start, keys_before_windows(variant, site)))
        self.bottom, self.heads = dsl.where(count > 0, end, 0), 1
        self.steps = dsl.where(
            self.top < end, dsl.ceil_div(dsl.nonnegative(count * variant.together), blocks.columns), 0
        )

    def held(self, axis: Axis) -> tuple[Site, Tile]:
        site, tokens = super().held(axis)
        if self._variant.request.signature.selection.block % self._blocks.rows:  # the next block's keys are not seen
            tokens = dsl.nonnegative(dsl.where(tokens < self.bottom, tokens, site.kv_len))
        return site, tokens

    def streamed(self, site: Site, step: Tile, axis: Axis) -> tuple[Site, Tile]:
        heads = self._variant.request.signature.selection.heads
        if axis.size % heads:
            lister, member = dsl.divide(dsl.nonnegative(step * axis.size) + dsl.iota(axis), heads)
        else:
            lister, member = (
                dsl.nonnegative(step * (axis.size // heads)) + dsl.iota(axis) // heads,
                dsl.iota(axis) % heads,
            )
        present = lister < self._count
        query = dsl.Tensor(LISTERS, DType.int32, [None], unit_stride=True).load(self._first + lister, where=present)
        return site.at(h=site.h + member), dsl.nonnegative(dsl.where(present, query, site.q_len))

    def partial(self, step: Tile) -> Tile:
        return dsl.as_tile(True)
