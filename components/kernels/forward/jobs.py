"""The jobs of a forward kernel. A job is a tile of queries against one split of its keys.

Where lengths differ, a work list gives each sequence its own number of splits. Where the host knows that they do not,
or that no job can be long, all have the same number and no list is made.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import attrs

from attnkit import dsl
from attnkit.components.batch.grid import levelled
from attnkit.components.kernels.common.blocks import window_of
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.kernels.forward.pace import Pace
from attnkit.components.kernels.forward.shapes import Shape
from attnkit.components.kernels.forward.teams import Teams
from attnkit.components.kernels.forward.work_list import WorkList, planner_planes
from attnkit.components.kernels.masks.listers import FORWARD_ROWS, Listers, shares_extent
from attnkit.components.kernels.masks.walk import by_length
from attnkit.dsl import Tile
from attnkit.targets import DType, Feature
from attnkit.traits import Extent, Site, Work

_SHORT_JOB = 1024
"""Keys. Making a list takes longer than evening out such jobs could save."""
_Finder = Callable[[Tile], Sequence[Tile]]
"""From its number, the sequence, the head and the other fields of a job or a merge."""


class Cut(NamedTuple):
    """One job."""

    site: Site
    """The sequence, and the first query head."""
    tile: Tile
    split: Tile
    splits: Tile
    slot: Tile
    """The sequence's first, among the partial results."""
    listers: Listers | None = None
    """If a selection goes by blocks, those of which `tile` counts the rows. Each then has a split of its own."""

    def share(self, steps: Tile) -> tuple[Tile, Tile]:
        """The first of its tile's steps that it takes, and how many."""
        if self.listers:
            return dsl.as_tile(0), steps
        each, extra = steps // self.splits, steps % self.splits
        first = self.split * each + dsl.minimum(self.split, extra)
        return dsl.nonnegative(first), each + (self.split < extra).to(DType.int32)


class Merge(NamedTuple):
    """Some rows of one of `Teams.heads`, whose splits one cube merges."""

    site: Site
    first: Tile
    stop: Tile
    """No row from this one on is its own."""
    splits: Tile
    slot: Tile


class Jobs:
    """Those of one tile shape."""

    def __init__(self, shape: Shape, variant: Variant) -> None:
        self._shape, self._variant, self._signature = shape, variant, variant.request.signature
        signature, sequences = self._signature, variant.sequences
        self._pace, self._tiles = Pace(shape, sequences.group), shape.blocks.extent(variant)
        self._steps = dsl.ceil_div(variant.longest_walk, shape.blocks.columns)
        self._most = self._pace.limited(self._pace.room // self._tiles.heads, self._steps, dsl.as_tile(1))
        self._teams = Teams(shape, variant)
        self._list: WorkList | None = None
        self._queue: dsl.Queue | None = None
        self._drawn: Work | None = None
        self._numbered = signature.splits or signature.keys != "dense"
        self.listed = dsl.as_tile(signature.keys != "dense" and not signature.selected)
        """Whether the call has a work list. The host knows."""
        if not self._numbered:
            return
        window = window_of(variant) if signature.few_queries and not signature.selected else None
        walk = dsl.minimum(variant.longest_walk, window) if window else variant.longest_walk
        even, listed = self._even_splits(dsl.ceil_div(walk, shape.blocks.columns)), self.listed
        if signature.few_queries and shape.border is None and not signature.invariant:
            listed &= (sequences.batches > 1) & (walk // even > _SHORT_JOB) & (self._pace.forced == 0)
        pieces = dsl.where(listed, self._bounded(self._most_tiles()), self._tiles.total * even)
        # As the sizes of an empty tensor, these are worked out by the host, and take kernels no time or registers.
        counts = dsl.Tensor.workspace(f"counts{shape.suffix}", DType.int32, [0, even, pieces, listed.to(DType.int32)])
        self._even, self._pieces = counts.size(1), counts.size(2)
        self.listed = counts.size(3) > 0 if dsl.known(listed) is None else listed
        if dsl.known(listed) != 0:
            self._list = WorkList(shape, variant, self._pace, self.listed)
            if Feature.ORDERED_CUBES in variant.request.target.features:
                self._queue = dsl.Queue(f"queue{shape.suffix}", dsl.where(self.listed, self._pieces, 0))

    def _even_splits(self, steps: Tile) -> Tile:
        """Those of every sequence, where no list is made."""
        pace, sequences, blocks, extent = self._pace, self._variant.sequences, self._shape.blocks, self._tiles
        if self._variant.selected and self._signature.selection.by_blocks:
            return self._variant.selected.size(3)
        if self._signature.invariant:
            alone = 1 if self._signature.selected else pace.room // dsl.maximum(extent.heads * extent.tiles, 1)
            return pace.limited(alone, self._steps, sequences.longest_query)
        tiles = extent.total
        if sequences.packed("query"):  # the extent allows for the worst
            site = self._variant.site(dsl.as_tile(0), dsl.as_tile(0)).at(q_len=sequences.longest_query)
            tiles = extent.heads * dsl.maximum(blocks.tiles(self._variant, site), sequences.batches)
        return pace.limited(pace.even(dsl.maximum(tiles, 1), steps), steps, sequences.longest_query)

    def _most_tiles(self) -> Tile:
        """Beside a wide shape, a narrow one takes few of each sequence's queries, however many the call has."""
        variant, shape, total = self._variant, self._shape, self._tiles.total
        if shape.border is None or not self._signature.few_queries:
            return total
        site = variant.site(dsl.as_tile(0), dsl.as_tile(0)).at(q_len=shape.few(variant))
        each = (self._tiles.heads * shape.blocks.tiles(variant, site)).to(DType.int64)
        return dsl.minimum(each * (variant.sequences.batches + 1), total).to(DType.int32)

    def _bounded(self, unsplit: Tile) -> Tile:
        """The most pieces that a list needs for so many tiles."""
        every = unsplit.to(DType.int64) * self._most
        bound = dsl.minimum(every, unsplit + self._pace.finest)
        return dsl.where(self._pace.forced > 0, every, bound).to(DType.int32)

    @property
    def slots(self) -> Tile:
        """The most rows of partial results."""
        outer, heads, tokens = self._variant.sequences.shape("query")
        rows, pace = outer.to(DType.int64) * heads * tokens, self._pace
        jobs = dsl.as_tile(pace.room).to(DType.int64)
        jobs *= self._variant.sequences.batches if self._signature.invariant else 1
        listed = dsl.where(
            pace.forced > 0, rows * self._most, dsl.minimum(rows * self._most, jobs * self._shape.blocks.rows)
        )
        splits = dsl.where(self.listed, self._most, self._even)
        return dsl.where(splits > 1, dsl.where(self.listed, listed, rows * self._even), 0)

    @property
    def most_merges(self) -> Tile:
        """A bound that the host knows."""
        outer, heads, tokens = self._variant.sequences.shape("query")
        return dsl.minimum(dsl.where(self.listed, outer * heads * tokens, self._even_merges().total), self.slots)

    def plan(self) -> None:
        """Make the list, with one cube."""
        assert self._list is not None
        if self._queue:
            self._queue.clear()
        self._list.build()

    @property
    def extent(self) -> Extent:
        """What a batch order deals. With splits or a list, each piece is a job's number, and the last may be none."""
        if not self._numbered:
            return self._tiles
        if self._signature.selection.by_blocks:
            return shares_extent(self._variant, FORWARD_ROWS)
        one = dsl.as_tile(1)
        return Extent(one, one, self._pieces, longest_last=False, drawn=self._draw if self._queue else None)

    def _draw(self) -> Iterator[Work]:
        assert self._queue is not None
        for piece in self._queue.draw(dsl.minimum(self._count(), self._pieces)):
            self._drawn = Work(dsl.as_tile(0), dsl.as_tile(0), piece)
            yield self._drawn

    def _count(self) -> Tile:
        return dsl.where(self.listed, self._list.jobs(self.listed), self._pieces) if self._list else self._pieces

    def of(self, work: Work) -> Iterator[Cut]:
        """The jobs of a piece of the extent. It yields once, from within whatever run-time control it needs."""
        variant, blocks = self._variant, self._shape.blocks
        if not self._numbered:
            zero = dsl.as_tile(0)
            yield Cut(*blocks.place(variant, by_length(variant, blocks, work)), zero, zero + 1, zero)
        elif self._signature.selection.by_blocks:
            listers = Listers(variant, dsl.nonnegative(work.tile), work.h)
            for tile in dsl.loop(dsl.ceil_div(listers.rows, blocks.rows)):
                yield Cut(listers.site, tile, dsl.as_tile(0), self._even, self._even_slot(listers.site.b), listers)
        elif self._list and self._signature.invariant and self._signature.splits:
            # The chip does not bound these jobs, and a piece that has none still takes time. So each may have several.
            for turn in dsl.loop(dsl.ceil_div(dsl.maximum(self._count() - work.tile, 0), self._pieces)):
                yield Cut(*self._find(work.tile + turn * self._pieces, self._listed_job, self._even_job))
        else:
            with dsl.when(self._list is None or work is self._drawn or work.tile < self._count()):
                yield Cut(*self._find(work.tile, self._listed_job, self._even_job))

    def merges(self) -> Iterator[Merge]:
        """Loop over this cube's share of the split rows."""
        count = dsl.where(self._even > 1, self._even_merges().total, 0)
        if self._list:
            count = dsl.where(self.listed, self._list.merges(self.listed), count)
        cube, cubes = dsl.cube_index(), dsl.cube_count()
        for turn in dsl.loop(dsl.ceil_div(dsl.maximum(count - cube, 0), cubes)):
            yield Merge(*self._find(turn * cubes + cube, self._listed_merge, self._even_merge))

    def _find(self, index: Tile, listed: _Finder, even: _Finder) -> tuple[Site, Tile, Tile, Tile, Tile]:
        index, known = dsl.nonnegative(index), dsl.known(self.listed)
        if known is None:
            variables = [dsl.Variable(name, DType.int32) for name in ("b", "h", *Cut._fields[1:5])]
            for condition, find in (self.listed, listed), (~self.listed, even):
                with dsl.when(condition):
                    for variable, value in zip(variables, find(index), strict=True):
                        variable.set(value)
        found = [each.get() for each in variables] if known is None else (listed if known else even)(index)
        b, h, first, second, splits, slot = (
            found[0] if known else dsl.nonnegative(found[0]),
            *map(dsl.nonnegative, found[1:]),
        )
        return self._variant.site(b, h), first, second, splits, slot

    def _splits_of(self, b: Tile) -> tuple[Tile, Tile]:
        assert self._list is not None
        return self._list.splits(b) if self._signature.splits else (dsl.as_tile(1), dsl.as_tile(0))

    def _listed_job(self, index: Tile) -> Sequence[Tile]:
        """Tiles that read the same keys are neighbours, so that they meet in the cache."""
        assert self._list is not None
        variant, blocks, (b, index) = self._variant, self._shape.blocks, self._list.job(index)
        variant.sequences.recall(b, self._list.bounds(b))
        (splits, slot), tiles = self._splits_of(b), blocks.tiles(variant, variant.site(b, dsl.as_tile(0)))
        own = Extent(dsl.as_tile(1), self._tiles.heads, tiles * splits)
        head, rank = levelled(own, index, 2 * self._pace.cubes)
        split, rank = (rank // tiles, rank % tiles) if self._signature.splits else (dsl.as_tile(0), rank)
        return b, head * variant.sequences.group if blocks.grouped else head, tiles - 1 - rank, split, splits, slot

    def _listed_merge(self, index: Tile) -> Sequence[Tile]:
        assert self._list is not None
        b, index = self._list.merge(index)
        self._variant.sequences.recall(b, self._list.bounds(b))
        (splits, slot), q_len = self._list.splits(b), self._variant.sequences.lengths(b)[0]
        teams, each = self._teams, self._teams.pieces(q_len, splits)
        first = teams.first_row(index % each, splits)
        return b, index // each * teams.per_token, first, q_len * teams.per_token, splits, slot

    def _even_job(self, index: Tile) -> Sequence[Tile]:
        extent, (rest, split) = self._tiles, (index // self._even, index % self._even)
        blocks, (head, tile) = self._shape.blocks, (rest // extent.tiles, extent.tiles - 1 - rest % extent.tiles)
        # Cubes are dealt to processors in rotation, so idle ones among the others would leave some with no work.
        if self._variant.sequences.packed("query") and blocks.run == 1:
            site, tile = blocks.place_closely(self._variant, rest // extent.heads, rest % extent.heads)
        else:
            site, tile = blocks.place(self._variant, Work(head // extent.heads, head % extent.heads, tile))
        return site.b, site.h, tile, split, self._even, self._even_slot(site.b)

    def _even_merges(self) -> Extent:
        """The host does not know to which sequence a packed token belongs, so each has pieces of its own."""
        sequences, teams = self._variant.sequences, self._teams
        outer, _, tokens = sequences.shape("query")
        outer, tokens = (tokens, dsl.as_tile(1)) if sequences.packed("query") else (outer, tokens)
        return Extent(outer, teams.heads, teams.pieces(tokens, self._even))

    def _even_merge(self, index: Tile) -> Sequence[Tile]:
        sequences, teams, extent = self._variant.sequences, self._teams, self._even_merges()
        head, first = index // extent.tiles, teams.first_row(index % extent.tiles, self._even)
        b, stop = head // extent.heads, sequences.longest_query * teams.per_token
        if sequences.packed("query"):
            b, token = sequences.locate("query", dsl.as_tile(0), b, 1, spare=-1)
            first, stop = token * teams.per_token + first, (token + 1) * teams.per_token
        return b, head % extent.heads * teams.per_token, first, stop, self._even, self._even_slot(b)

    def _even_slot(self, b: Tile) -> Tile:
        sequences = self._variant.sequences
        outer, first = sequences.place("query", b, dsl.as_tile(0))
        return (outer * sequences.longest_query + first) * sequences.heads * self._even


def plan_kernels(shapes: Sequence[Shape]) -> list[dsl.Kernel]:
    """The kernel that makes the work lists, with a cube for each; none if these shapes never have one."""
    request = shapes[0].config.request
    with dsl.kernel("plan_work", request.target, planner_planes(request.target), overlap="leads") as kernel:
        for cube, shape in enumerate(shapes):
            # Both take the first's precision, which has no part in a list, since a kernel declares each tensor once.
            own = attrs.evolve(shape.config.request, precision=request.precision)
            jobs = Jobs(shape, Variant(shape.config.blueprint, own))
            if dsl.known(jobs.listed) == 0:
                return []
            with dsl.when(dsl.cube_index() == cube):
                jobs.plan()
        dsl.launch(dsl.where(jobs.listed & (jobs.extent.total > 0), len(shapes), 0))
    return [kernel]
