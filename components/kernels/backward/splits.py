"""Splits a tile of keys' steps among cubes, where a call has too few such tiles to fill the chip.

Each split leaves its own dK and dV, and a further kernel adds them in order, so the result is reproducible.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import attrs

from attnkit import dsl
from attnkit.blueprint import Config
from attnkit.components.kernels.common.blocks import Blocks
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.kernels.masks.walk import Walk, by_length
from attnkit.components.readers.offsets import clamp
from attnkit.dsl import Tile
from attnkit.layout import spread
from attnkit.traits import Extent, GradientConfig, Site, Work

_ROUNDS = 4
"""Jobs for each processor. Under a causal mask the longest is then half of a processor's share."""
_FEWEST_STEPS, _CHEAP_STEPS = 8, 32
"""Of a split: where cubes would otherwise idle, and where it only evens out their work."""
_PLANES, _ROWS = 4, 16


@attrs.frozen(eq=False)
class Split:
    """One job's part of its tile's steps."""

    index: Tile
    count: Tile
    first: Tile
    steps: Tile
    partials: Mapping[str, dsl.Tensor]

    def store(self, name: str, tile: Tile, outer: dsl.Value, h: Tile, row: Tile, own: Tile) -> None:
        """Leave its part of a gradient."""
        column = dsl.iota(next(axis for axis in tile.axes if axis not in row.axes))
        self.partials[name].store(tile, self.index, outer, h, row, column, where=own, bounded=(4,))


class KeySplits:
    """The splits of one pass that holds keys."""

    def __init__(self, variant: Variant, blocks: Blocks, config: GradientConfig) -> None:
        self._variant, self._blocks, self._tiles = variant, blocks, blocks.extent(variant)
        self._idle = dsl.processors() // dsl.maximum(self._tiles.total, 1)
        """How many cubes the chip has for each tile."""
        sequences, wanted = variant.sequences, _ROUNDS * dsl.processors() // dsl.maximum(self._tiles.total, 1)
        most = dsl.maximum(dsl.minimum(wanted, self._longest(sequences.longest_query) // _FEWEST_STEPS), 1)
        outer, heads, tokens = sequences.shape("key")
        self.partials = {
            name: dsl.Tensor.workspace(
                f"split_{name}",
                variant.dtype,
                [most, outer, heads, tokens, -(-variant.columns(name) // 4) * 4],
                alignment=16 // variant.dtype.bytes,
            )
            for name in sorted(config.work.kept)
        }
        self._most = dsl.maximum(next(iter(self.partials.values())).size(0), 1)

    @staticmethod
    def suits(config: GradientConfig) -> bool:
        return config.request.signature.few_key_tiles and config.work.keys_held and bool(config.work.kept)

    def _longest(self, q_len: Tile) -> Tile:
        return dsl.ceil_div(q_len, self._blocks.columns) * self._variant.sequences.group

    @property
    def extent(self) -> Extent:
        """A tile's splits are adjacent, so the longest still come first."""
        return attrs.evolve(self._tiles, tiles=self._tiles.tiles * self._most)

    def _count(self, site: Site, walk: Walk, steps: Tile) -> Tile:
        """Tiles that meet the last query, as causal ones do, differ in length, and short splits fill the gaps that
        long ones leave. Under a window they are alike."""
        share = dsl.ceil_div(self._longest(site.q_len), self._most)
        to_the_end = walk.first(dsl.as_tile(0)) + walk.columns >= site.q_len
        even = dsl.where(to_the_end, steps // _CHEAP_STEPS, dsl.ceil_div(steps, dsl.maximum(share, 2 * _CHEAP_STEPS)))
        return clamp(dsl.maximum(even, dsl.minimum(self._idle, steps // _FEWEST_STEPS)), 1, self._most)

    def _walk(self, work: Work) -> tuple[Site, Walk, Tile]:
        site, tile = self._blocks.place(self._variant, work)
        walk = Walk(self._variant, site, self._blocks, tile)
        return site, walk, dsl.nonnegative(walk.steps * self._variant.sequences.group)

    def of(self, piece: Work) -> Iterator[tuple[Work, Split]]:
        """The job of a piece of the extent, from within a branch: a short tile has fewer splits than it has pieces."""
        work, index = attrs.evolve(piece, tile=piece.tile // self._most), piece.tile % self._most
        site, walk, steps = self._walk(by_length(self._variant, self._blocks, work))
        count = self._count(site, walk, steps)
        each, extra = steps // count, steps % count
        with dsl.when(index < count):
            first = dsl.nonnegative(index * each + dsl.minimum(index, extra))
            yield work, Split(index, count, first, dsl.where(index < extra, each + 1, each), self.partials)

    def merge(self) -> None:
        """Launch a cube for a few rows of each tile, and add up its splits if it has several."""
        variant, extent, strips = self._variant, self._tiles, -(-self._blocks.rows // _ROWS)
        dsl.launch(extent.total * strips)
        index, strip = dsl.divide(dsl.cube_index(), strips)
        head = index // extent.tiles
        work = Work(head // extent.heads, head % extent.heads, index % extent.tiles)
        site, walk, steps = self._walk(work)
        count, lanes = self._count(site, walk, steps), variant.request.target.plane_size
        with dsl.when(count > 1):
            sums = {}
            for name in self.partials:
                columns = "column", -(-variant.columns(name) // 32) * 32
                axes = spread(("token", _ROWS), columns, planes=_PLANES, lanes=lanes, vector=4)
                at = walk.top + strip * _ROWS + dsl.iota(axes[0]), dsl.iota(axes[1])
                sums[name] = dsl.Variable.of(f"d_{name}", dsl.full(0, variant.dtype, *axes)), *at
            for split in dsl.loop(count):
                for name, (total, token, column) in sums.items():
                    outer, row = variant.sequences.place("key", site.b, token)
                    part = self.partials[name].load(
                        split, outer, work.h, row, column, where=token < walk.bottom, bounded=(4,)
                    )
                    total.set(total.get() + part)
            for name, (total, token, column) in sums.items():
                at = token, column
                variant.sequences.store(f"{name}_gradient", total.get(), site.b, work.h, *at, token < walk.bottom)


def merge_kernel(config: Config, stage: GradientConfig, blocks: Blocks) -> dsl.Kernel:
    """The kernel that adds up a pass's splits."""
    with dsl.kernel(f"merge_{'_'.join(sorted(stage.work.kept))}", stage.request.target, _PLANES) as kernel:
        KeySplits(Variant(config.blueprint, stage.request, "key"), blocks, stage).merge()
    return kernel
