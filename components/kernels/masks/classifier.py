"""The kernel that marks the blocks of each row of a mask table.

A cube takes one segment of a row, and fills that segment's slots from the first on. While a table is small, a GPU has
a cube for each block. Otherwise a mask that ranges can settle has one for each row, which skips whole runs of blocks.
"""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from attnkit import dsl
from attnkit.components.kernels.common.pairs import heads_may_differ
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.kernels.masks.block import Block
from attnkit.components.kernels.masks.summaries import RUN, Summaries
from attnkit.components.kernels.masks.table_format import NONE, PARTIAL, WHOLE, TableFormat, mask_anywhere
from attnkit.dsl import Tile, Variable
from attnkit.layout import Axis, lane
from attnkit.targets import DType
from attnkit.traits import Work

FAILED = NONE - 1
"""Until its row is compacted, the mark of a block in which a check failed is subtracted from this."""
MOST_ENTRIES = 1024
"""In a row of bounded length."""
LONG = 160
"""Tiles along both sides, past which a table is not small."""
_MOST_SHIFTS = 31


class Classifier:
    """The sizes of one table, which the host can work out, and the trace of its kernel."""

    def __init__(self, variant: Variant, form: TableFormat) -> None:
        self._variant, self._form, self._blocks = variant, form, form.blocks
        sequences, blocks, on_cpu = variant.sequences, form.blocks, variant.request.target.vendor == "cpu"
        visible, by_sequence, by_head = mask_anywhere(variant)
        self._boundable = [dsl.known(each) for each in dsl.verdict(visible)] != [True, False]
        self._by_sequence = by_sequence or variant.request.signature.keys != "dense"
        extent, one = blocks.extent(variant), dsl.full(1, DType.int32)
        by_heads = heads_may_differ(variant) if by_head else False
        self._heads = dsl.where(by_heads, sequences.heads, one)
        self._members = dsl.where(by_heads, sequences.group, 1) if blocks.grouped else 1
        self._rows = extent.batches if self._by_sequence else one, dsl.where(by_heads, extent.heads, one), extent.tiles
        longest = blocks.order(sequences.longest_query, sequences.longest_key)[1]
        self._across = across = dsl.maximum(dsl.ceil_div(longest, blocks.columns), 1)
        long = dsl.minimum(across, extent.tiles) > LONG
        self._summarised = long | on_cpu
        self._slots = dsl.where(long & form.bounded, dsl.minimum(across, MOST_ENTRIES), across)
        self._segment = across if on_cpu else dsl.where(long, across if form.bounded else RUN, 1)
        """Blocks."""

    def summaries(self) -> Summaries:
        """Those of a mask whose rows are bounded."""
        return Summaries(self._variant, self._blocks, self._by_sequence, self._heads, self._summarised)

    def run(self) -> bool:
        """Trace the kernel, and say whether the mask needs it."""
        variant, form, blocks, (batches, heads, down) = self._variant, self._form, self._blocks, self._rows
        table = dsl.Tensor.workspace(blocks.table, DType.int32, [*self._rows, form.count_at + 1 + self._slots])
        segments = dsl.ceil_div(self._across, self._segment)
        dsl.launch(batches.to(DType.int64) * heads * down * segments)
        row, start = dsl.cube_index() // segments, dsl.cube_index() % segments * self._segment
        work = Work(row // down // heads, row // down % heads, row % down)
        site, tile = blocks.place(variant, work)
        solved, (top, bottom, _) = blocks.solve(variant, site, tile), blocks.span(variant, site, tile)
        if solved.tight:
            return False
        corner, end = Block(variant, site, blocks, top, bottom, solved.may[0]), solved.may[1]
        stop = dsl.minimum(start + self._segment, dsl.ceil_div(dsl.maximum(end - corner.left, 0), blocks.columns))
        marks = _Marks(table, form, work, start, dsl.minimum(self._segment, self._slots - start))
        for _ in marks.attempts(self._slots < self._across):
            for first, whole in self._runs(corner, start, stop, end):
                with dsl.when(marks.fit()):
                    for column in dsl.loop(first, dsl.minimum(first + RUN, stop)):
                        block = attrs.evolve(corner, left=corner.left + dsl.nonnegative(column) * blocks.columns)
                        marks.add(column, *self._classify(block, whole, end))
        marks.close()
        return True

    def _runs(self, corner: Block, start: Tile, stop: Tile, end: Tile) -> Iterator[tuple[Tile, dsl.Value]]:
        """Loop over the first blocks of the runs that may not be empty, with whether each is known to be whole."""
        blocks, lanes = self._blocks, Axis("run", [lane(self._variant.request.target.plane_size)])
        if not self._form.bounded:
            for first in dsl.loop(start, stop, RUN):
                with dsl.when(self._may_be_seen(attrs.evolve(corner, left=corner.left + first * blocks.columns))):
                    yield first, False
            return
        summaries = self.summaries()
        for first in dsl.loop(start, stop, RUN * lanes.size):
            runs = first + dsl.iota(lanes) * RUN
            may, must = Variable.of("may", runs < stop), Variable.of("must", dsl.full(False, DType.bool, lanes))
            with dsl.when(self._summarised):
                some, every = Variable.of("some", must.get()), Variable.of("every", ~must.get())
                left = corner.left + dsl.minimum(runs, stop) * blocks.columns
                for member in dsl.loop(self._members):
                    site = corner.site.at(h=corner.site.h + member)
                    own = summaries.verdict(site, corner.top, corner.bottom, left, end)
                    some.set(some.get() | own[0])
                    every.set(every.get() & own[1])
                may.set(may.get() & some.get())
                must.set(every.get())
            with dsl.when(dsl.any_in_plane(may.get())):
                for run in dsl.loop(first, dsl.minimum(first + RUN * lanes.size, stop), RUN):
                    with dsl.when(dsl.any_in_plane(may.get() & (runs == run))):
                        yield run, dsl.any_in_plane(must.get() & (runs == run))

    def _may_be_seen(self, first: Block) -> dsl.Value:
        """A CPU has no cubes to spare, and so bounds a run as one block before it looks at each."""
        if not self._boundable or self._variant.request.target.vendor != "cpu":
            return True
        wide, some = attrs.evolve(self._blocks, columns=self._blocks.columns * RUN), Variable.of("some", False)
        with dsl.valid_where(lambda: False):  # positions outside the mask's band are looked at too
            for member in dsl.loop(self._members):
                run = attrs.evolve(first, site=first.site.at(h=first.site.h + member), blocks=wide)
                some.set(some.get() | run.bound()[0])
        return some.get()

    def _classify(self, whole: Block, settled: dsl.Value, end: Tile) -> tuple[Tile, Tile]:
        """Whether any of a block is visible, and whether all is. Nothing is from the streamed token `end` on."""
        site, some = whole.site, Variable.of("some", settled)
        every = Variable.of("every", whole.left + self._blocks.columns <= end)
        with dsl.when(~dsl.as_tile(settled)):
            for member in dsl.loop(self._members):
                block = attrs.evolve(whole, site=site.at(h=site.h + member))
                if self._form.checked:
                    block.check()
                may, must = block.bound() if self._boundable else (dsl.as_tile(True), dsl.as_tile(False))
                some.set(some.get() | must)
                every.set(every.get() & may)
                with dsl.when(may & ~must):
                    block.classify(some, every)
        return some.get(), every.get()


class _Marks:
    """The `room` slots of one segment, from its row's slot `start` on."""

    def __init__(self, table: dsl.Tensor, form: TableFormat, work: Work, start: Tile, room: Tile) -> None:
        self._table, self._form, self._row = table, form, (work.b, work.h, work.tile)
        self._start, self._room = start, room
        self._count, self._shift, self._last, self._wholes = (
            Variable.of(name, 0) for name in ("count", "shift", "last", "wholes")
        )
        self._failed = Variable.of("failed", False)

    def fit(self) -> Tile:
        """Whether those so far do."""
        return self._count.get() <= self._room

    def attempts(self, may_overflow: Tile) -> Iterator[None]:
        """Loop until all fit, with twice as many blocks to an entry each time."""
        for shift in dsl.loop(dsl.where(may_overflow, _MOST_SHIFTS, 1)):
            with dsl.when((shift == 0) | ~self.fit()):
                self._shift.set(shift)
                self._count.set(0)
                yield

    def add(self, column: Tile, some: Tile, every: Tile) -> None:
        """Take note of the next block."""
        form, shift, failed = self._form, self._shift.get(), dsl.failed() if self._form.checked else dsl.as_tile(False)
        with dsl.when(some | failed):
            new = (self._count.get() == 0) | (column >> shift != self._last.get() >> shift)
            self._count.set(self._count.get() + new.to(DType.int32))
            self._wholes.set(dsl.where(new, 0, self._wholes.get()) + (every & ~failed).to(DType.int32))
            self._failed.set((self._failed.get() & ~new) | failed)
            self._last.set(column)
            mark = (column >> shift) * form.radix + dsl.where(self._wholes.get() == 1 << shift, WHOLE, PARTIAL)
            mark = dsl.where(self._failed.get(), FAILED - mark, mark)
            self._table.store(mark, *self._row, form.count_at + self._start + self._count.get(), where=self.fit())

    def close(self) -> None:
        """Empty the other slots. The last entry may stand for fewer tiles than the rest, so the count is left too."""
        form, count, shift = self._form, self._count.get(), self._shift.get()
        lanes = Axis("slot", [lane(dsl.target().plane_size)])
        dsl.barrier(plane_only=True, of_global=True)
        for first in dsl.loop(count, self._room, lanes.size):
            slot = first + dsl.iota(lanes)
            self._table.store(NONE, *self._row, form.count_at + 1 + self._start + slot, where=slot < self._room)
        if form.bounded:
            with dsl.when(self._start == 0):
                self._table.store(shift, *self._row, form.shift_at)
                tiles = (count - 1 << shift) + (self._last.get() & (1 << shift) - 1) + 1
                self._table.store(tiles, *self._row, form.count_at)
