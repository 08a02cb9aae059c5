"""A selection turned round: each block of keys with the queries that list it, its listers.

Some blocks are listed by every query, so a job takes a bounded share of one block's. Unused places count as listers
of the block -1, and bad ones of the block -2.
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
"""The tensors of each lister's query and place in its list, block after block, and of each `Share`."""
FORWARD_ROWS, BACKWARD_ROWS = 256, 4096
"""Of a share. Going backward there are enough that adding up a job's sums is a small part of it."""
SPARE_SLOTS = 3
"""Of each sequence: for the blocks -2 and -1, and for a last one that is short."""


class Share(NamedTuple):
    """Some of one block's listers; perhaps none."""

    b: Any
    group: Any
    block: Any
    first: Any
    listers: Any


def listers_of_share(selection: Selection, rows: int) -> int:
    """The most that one has. Each is a row for each of the heads that go together."""
    return max(rows // selection.heads, 1)


def slots_of(selection: Selection, keys: Any, sequences: Any) -> Any:
    """Numbers for one group's blocks. A sequence's follow from its first key and its own number."""
    return keys // selection.block + SPARE_SLOTS * (sequences + 1)


def shares_extent(variant: Variant, rows: int, pieces: int = 1) -> Extent:
    """So many pieces of work for each share, and that for each head of keys that its group reads."""
    assert variant.selected is not None
    sequences, (outer, groups, tokens, places) = variant.sequences, map(variant.selected.size, range(4))
    selection, keys = variant.request.signature.selection, outer.to(DType.int64) * sequences.longest_key
    entries = outer.to(DType.int64) * groups * tokens * places
    shares = groups * slots_of(selection, keys, sequences.batches) + entries // listers_of_share(selection, rows)
    heads = sequences.heads // groups // variant.together
    return Extent(dsl.as_tile(1), heads, shares.to(DType.int32) * pieces, longest_last=False)


class Listers:
    """The share of this number, for one of that extent's heads. Its rows are (lister, head) pairs."""

    def __init__(self, variant: Variant, number: Tile, head: Tile) -> None:
        assert variant.selected is not None
        shares = dsl.Tensor(SHARES, DType.int32, [None, len(Share._fields)])
        share = Share(*(shares.load(number, at, bounded=(0,)) for at in range(len(Share._fields))))
        b, group, self._first, self._count = map(dsl.nonnegative, (share.b, share.group, share.first, share.listers))
        self._heads, self.block = variant.request.signature.selection.heads, share.block
        self.site = variant.site(b, group * (variant.sequences.heads // variant.selected.size(1)) + head * self._heads)
        self.rows = dsl.nonnegative(self._count * self._heads)

    def at(self, tile: Tile, axis: Axis) -> tuple[Site, Tile]:
        """The heads and queries of a tile of rows, and the block's place in their lists. Padding lies past the end."""
        heads, row = self._heads, dsl.iota(axis)
        if axis.size % heads:
            lister, member = dsl.divide(dsl.nonnegative(tile * axis.size) + row, heads)
        else:
            lister, member = dsl.nonnegative(tile * (axis.size // heads)) + row // heads, row % heads
        listers, present = dsl.Tensor(LISTERS, DType.int32, [None, 2], unit_stride=True), lister < self._count
        query, place = (listers.load(self._first + lister, column, where=present) for column in range(2))
        query = dsl.nonnegative(dsl.where(present, query, self.site.q_len))
        return self.site.at(h=self.site.h + member, q_idx=query), place


def walks_listers(variant: Variant, blocks: Blocks) -> bool:
    """Whether a backward pass does: it holds a block still, and adds to its gradients."""
    return variant.selected is not None and blocks.keys_held


def _tiles_of_block(variant: Variant, blocks: Blocks) -> int:
    return -(-variant.request.signature.selection.block // blocks.rows)


def walk_extent(variant: Variant, blocks: Blocks) -> Extent:
    """A backward pass's jobs."""
    if not walks_listers(variant, blocks):
        return blocks.extent(variant)
    return shares_extent(variant, BACKWARD_ROWS, _tiles_of_block(variant, blocks))


def begin_walk(variant: Variant, blocks: Blocks, work: Work) -> tuple[Site, Walk]:
    """The sequence and first query head of a backward job, and its steps."""
    if not walks_listers(variant, blocks):
        site, tile = blocks.place(variant, by_length(variant, blocks, work))
        return site, Walk(variant, site, blocks, tile)
    number, tile = dsl.divide(dsl.nonnegative(work.tile), _tiles_of_block(variant, blocks))
    listers = Listers(variant, number, work.h)
    return listers.site, _ListersWalk(variant, listers, blocks, tile)


class _ListersWalk(Walk):
    """Each step evaluates the mask, as a selection's always do."""

    def __init__(self, variant: Variant, listers: Listers, blocks: Blocks, tile: Tile) -> None:
        super().__init__(variant, listers.site, blocks, tile)
        size, block, self._listers = variant.request.signature.selection.block, listers.block, listers
        self.top, self.heads = dsl.nonnegative(dsl.maximum(block, 0) * size + tile * blocks.rows), 1
        end = dsl.minimum(dsl.minimum(self.top + blocks.rows, (block + 1) * size), listers.site.kv_len)
        self.bottom = dsl.where(listers.rows > 0, end, 0)
        self.steps = dsl.where(self.top < end, dsl.ceil_div(listers.rows, blocks.columns), 0)

    def held(self, axis: Axis) -> tuple[Site, Tile]:
        """The next block's keys, and those before every window, count as past the end."""
        site, tokens = super().held(axis)
        unseen = keys_before_windows(self._variant, site)
        if self._variant.request.signature.selection.block % self._blocks.rows or dsl.known(unseen) != 0:
            tokens = dsl.nonnegative(dsl.where((tokens >= unseen) & (tokens < self.bottom), tokens, site.kv_len))
        return site, tokens

    def streamed(self, site: Site, step: Tile, axis: Axis) -> tuple[Site, Tile]:
        rows = self._listers.at(step, axis)[0]
        return site.at(h=rows.h), rows.q_idx

    def partial(self, step: Tile) -> Tile:
        return dsl.as_tile(True)
