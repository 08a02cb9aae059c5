"""Settles long runs of blocks from the ranges of what a mask reads along their edges.

A kernel measures each cell of streamed tokens once. Every held tile then bounds its mask over many cells at a time.
"""

from __future__ import annotations

import functools
import operator

from attnkit import dsl
from attnkit.components.kernels.common.blocks import Blocks
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.readers.sequences import Side
from attnkit.dsl import Tile
from attnkit.layout import Axis, lane, register
from attnkit.targets import DType
from attnkit.traits import Site

RUN = 16
"""Blocks that are settled together. A cell has as many tokens."""
_Ranges = list[tuple[Tile, Tile]]


class MaskEdges:
    """A mask at one sequence and head, and whether all that it requires holds. A failed check is never dismissed."""

    def __init__(self, variant: Variant, blocks: Blocks, site: Site) -> None:
        self.held, self.streamed = dsl.symbol("held"), dsl.symbol("streamed")
        with dsl.postponed(even_on_cpu=True) as required:
            visible = blocks.at(site, self.held, self.streamed).visible(variant.blueprint.mask)
        sound = functools.reduce(operator.and_, (each.holds for each in required), dsl.as_tile(True))
        self.edges = dsl.Edges([visible, sound])

    @property
    def worthwhile(self) -> bool:
        """Whether ranges are likely to settle it. One that is given pair by pair, or block by block, they do not."""
        return self.edges.reads(self.streamed) or not self.edges.opaque


class Summaries:
    """The workspace of [sequences, heads, cells, parts, 2], which is empty unless it is `used`."""

    def __init__(self, variant: Variant, blocks: Blocks, by_sequence: bool, heads: Tile, used: Tile) -> None:
        self._variant, self._blocks, self._size, sequences = variant, blocks, RUN * blocks.columns, variant.sequences
        self._side: Side = "query" if blocks.keys_held else "key"
        outer, cells = sequences.tiles(self._side, self._size)
        if not sequences.packed(self._side):
            outer = sequences.batches if by_sequence else dsl.as_tile(1)
            cells = dsl.ceil_div(blocks.order(sequences.longest_query, sequences.longest_key)[1], self._size)
        with dsl.when(False):
            mask = MaskEdges(variant, blocks, variant.site(dsl.cube_index(), dsl.cube_index()))
        self._parts = mask.edges.count(mask.streamed)
        shape: list[dsl.Value] = [outer, heads, dsl.where(used, cells, 0), max(self._parts, 1), 2]
        self._tensor = dsl.Tensor.workspace(f"edges_of_{blocks.table}", DType.int64, shape)

    def _edge(self, first: Tile, size: int, end: Tile) -> Tile:
        """So many tokens. Those past the end repeat the last."""
        lanes = self._variant.request.target.plane_size
        edge = Axis("edge", [lane(lanes), register(-(-size // lanes))])
        return dsl.minimum(first + dsl.iota(edge), dsl.nonnegative(dsl.minimum(first + size, end) - 1))

    def build(self) -> None:
        """One plane measures one cell."""
        variant, blocks, tensor = self._variant, self._blocks, self._tensor
        dsl.launch(tensor.size(0).to(DType.int64) * tensor.size(1) * tensor.size(2))
        rest, slot = dsl.cube_index() // tensor.size(2), dsl.cube_index() % tensor.size(2)
        outer, h = rest // tensor.size(1), rest % tensor.size(1)
        b, cell = variant.sequences.locate(self._side, outer, slot, self._size)
        site = variant.site(b, h)
        first, length = cell * self._size, blocks.order(site.q_len, site.kv_len)[1]
        with dsl.when(first < length):
            mask = MaskEdges(variant, blocks, site)
            ends = (dsl.full(2**63 - 1, DType.int64), dsl.full(-(2**63), DType.int64))
            ranges = [[dsl.Variable.of("bound", end) for end in ends] for _ in range(self._parts)]
            for start in dsl.loop(first, dsl.minimum(first + self._size, length), blocks.columns):
                found = mask.edges.measure(mask.streamed, self._edge(start, blocks.columns, length))
                for (low, high), (least, greatest) in zip(ranges, found, strict=True):
                    low.set(dsl.minimum(low.get(), least))
                    high.set(dsl.maximum(high.get(), greatest))
            for part, pair in enumerate(ranges):
                for end, bound in enumerate(pair):
                    tensor.store(bound.get(), outer, h, slot, part, end)

    def verdict(self, site: Site, top: Tile, bottom: Tile, first: Tile, end: Tile) -> tuple[Tile, Tile]:
        """Whether anything may be visible, and whether all must be, in runs of streamed tokens from each `first` on.

        No run reaches past `end`, and one that starts there repeats the last token.
        """
        mask = MaskEdges(self._variant, self._blocks, site)
        held = mask.edges.measure(mask.held, self._edge(top, self._blocks.rows, bottom))
        near, far = (self._cell(site, dsl.minimum(each, end - 1)) for each in (first, first + self._size - 1))
        streamed = [(dsl.minimum(a, c), dsl.maximum(b, d)) for (a, b), (c, d) in zip(near, far, strict=True)]
        (may, must), (_, sound) = mask.edges.verdicts((mask.held, held), (mask.streamed, streamed))
        return may | ~sound, must & sound

    def _cell(self, site: Site, token: Tile) -> _Ranges:
        tensor, sequences = self._tensor, self._variant.sequences
        outer, h = dsl.minimum(site.b, tensor.size(0) - 1), dsl.minimum(site.h, tensor.size(1) - 1)
        slot = dsl.nonnegative(token) // self._size + sequences.first_tile(self._side, site.b, self._size)
        at = outer, h, dsl.minimum(slot, tensor.size(2) - 1)
        return [(tensor.load(*at, part, 0), tensor.load(*at, part, 1)) for part in range(self._parts)]
