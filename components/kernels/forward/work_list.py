"""The work list: a table, made on the device from a batch's lengths, that numbers its jobs from the longest down.

It has a column for each sequence. Sequences are sorted into classes by the cost of their jobs, and a class's row holds
the running sum of its jobs. So the list takes time and memory linear in the batch, and a job is found by two searches.
"""

from __future__ import annotations

from collections.abc import Iterator

from attnkit import dsl
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.kernels.forward.pace import FINEST, Forecast, Measure, Pace, job_cost
from attnkit.components.kernels.forward.shapes import Shape
from attnkit.components.kernels.forward.teams import Teams
from attnkit.components.readers.offsets import search
from attnkit.components.readers.sequences import Bounds
from attnkit.components.stage.layouts import pick
from attnkit.dsl import Tile
from attnkit.layout import Axis, lane, plane, register
from attnkit.targets import DType, Target

CLASSES = 14
MERGES, SLOTS = CLASSES, CLASSES + 1
"""Rows with running sums, as the classes' are: of the merging kernel's pieces of work, and of partial results."""
CLASS_ENDS, SPLITS, MEASURES = range(SLOTS + 1, SLOTS + 4)
"""The first of these has a column for each class instead. From the last on lie a `Measure` and `Bounds`."""
_BOUNDS = MEASURES + len(Measure._fields)
_SUMS = SLOTS + 1
_WAYS = FINEST + 1


def planner_planes(target: Target) -> int:
    """Planes read what others have stored in the table, and only NVIDIA's barriers order global memory."""
    return _WAYS if target.vendor == "nvidia" else 1


class WorkList:
    """That of one tile shape. It takes no memory unless it is `needed`."""

    def __init__(self, shape: Shape, variant: Variant, pace: Pace, needed: dsl.Value) -> None:
        self._shape, self._variant, self._pace = shape, variant, pace
        self._target, sequences = variant.request.target, variant.sequences
        self._count = sequences.batches + int(sequences.packed("query"))
        size = _BOUNDS + len(Bounds._fields), dsl.where(needed, dsl.maximum(self._count, CLASSES), 0)
        self._table = dsl.Tensor.workspace(f"work_list{shape.suffix}", DType.int32, size)

    def _load(self, row: dsl.Value, column: dsl.Value, where: dsl.Value = True) -> Tile:
        return dsl.nonnegative(self._table.load(row, column, where=where))

    def jobs(self, where: dsl.Value = True) -> Tile:
        """How many jobs there are."""
        return self._load(CLASS_ENDS, CLASSES - 1, where)

    def merges(self, where: dsl.Value = True) -> Tile:
        """How many pieces of work the merging kernel has."""
        return self._load(MERGES, self._count - 1, where)

    def job(self, index: Tile) -> tuple[Tile, Tile]:
        """A job's sequence, and its number among that one's."""
        kind, index = self._search(CLASS_ENDS, dsl.as_tile(CLASSES), index)
        return self._search(kind, self._count, index)

    def merge(self, index: Tile) -> tuple[Tile, Tile]:
        """The same for a piece of the merging kernel's work."""
        return self._search(MERGES, self._count, index)

    def splits(self, b: Tile) -> tuple[Tile, Tile]:
        """How many splits a sequence has, and its first slot among the partial results."""
        return self._load(SPLITS, b), self._load(SLOTS, b - 1, b > 0)

    def bounds(self, b: Tile) -> Bounds:
        """Where a sequence lies."""
        return Bounds(*(self._load(_BOUNDS + row, b) for row in range(len(Bounds._fields))))

    def _search(self, row: dsl.Value, count: Tile, index: Tile) -> tuple[Tile, Tile]:
        """The first of `count` running sums that is above an index, and what is left of that."""
        column = search(count - 1, lambda at, there: self._load(row, at, there) <= index)
        return column, dsl.nonnegative(index - self._load(row, column - 1, column > 0))

    def build(self) -> None:
        """Fill the table, with one cube."""
        planes, lanes = dsl.plane_count(), self._target.plane_size
        strip = Axis("sequence", [lane(lanes)])
        steps, others = self._measure_all(Axis("sequence", [lane(lanes), plane(planes)]))
        ways = Axis("way", [plane(planes), register(_WAYS // planes)])
        forecast = Forecast(self._pace, steps, ways, strip)
        for _, measure in self._strips(strip):
            forecast.add(measure, self._pace.splits(measure, self._pace.rate(dsl.iota(ways), steps)))
        time, longest = forecast.finish(others)
        # A finer cut must be clearly quicker. Positive floats are in the order of their bits, whose last name the way.
        bits = dsl.bitcast(time * (1 + 0.01 * dsl.iota(ways).to(DType.float32)), DType.int32)
        best = dsl.reduce_min(bits & -_WAYS | dsl.iota(ways), ways) & _WAYS - 1
        longest = dsl.reduce_max(dsl.where(dsl.iota(ways) == best, longest, 1), ways)
        self._sum_up(strip, self._pace.rate(best, steps), longest)

    def _measure_all(self, each: Axis) -> tuple[Tile, Tile]:
        """Store every sequence's measure and bounds. Summing their steps, and the other shape's, takes a barrier."""
        owner = Axis("owner", [register(2)])
        total = dsl.Variable.of("steps", dsl.full(0, DType.float32, owner, each))
        for first in dsl.loop(0, self._count, each.size):
            b = first + dsl.iota(each)
            real = dsl.nonnegative(dsl.minimum(b, self._count - 1))
            measure = self._measure(real)
            own = dsl.as_tile(self._shape.takes(self._variant, measure.q_len))
            kept = measure._replace(tiles=dsl.where(own, measure.tiles, 0))
            for row, value in enumerate((*kept, *self._variant.sequences.bounds(real)), MEASURES):
                self._table.store(value, row, b, where=b < self._count)
            steps = measure.tiles.to(DType.float32) * measure.typical.to(DType.float32)
            total.set(total.get() + dsl.where((b < self._count) & (own == (dsl.iota(owner) == 0)), steps, 0))
        both = dsl.reduce_sum(total.get(), each)
        return pick(both, owner, 0), pick(both, owner, 1)

    def _measure(self, b: Tile) -> Measure:
        variant, blocks = self._variant, self._shape.blocks
        site = variant.site(b, dsl.as_tile(0))
        tiles = blocks.tiles(variant, site)

        def steps(tile: Tile) -> Tile:
            with dsl.valid_where(lambda: False):
                start, stop = blocks.solve(variant, site, dsl.nonnegative(dsl.maximum(tile, 0))).may
            return dsl.ceil_div(dsl.maximum(stop - start, 0), blocks.columns)

        typical = steps(tiles // 2)
        return Measure(site.q_len, tiles * blocks.heads(variant), typical, dsl.maximum(typical, steps(tiles - 1)))

    def _strips(self, strip: Axis) -> Iterator[tuple[Tile, Measure]]:
        for first in dsl.loop(0, self._count, strip.size):
            b = first + dsl.iota(strip)
            yield b, Measure(*(self._load(row, b, b < self._count) for row in range(MEASURES, _BOUNDS)))

    def _sum_up(self, strip: Axis, rate: Tile, longest: Tile) -> None:
        """Each plane scans the whole batch, for its own rows."""
        planes, heads, teams = dsl.plane_count(), self._variant.sequences.heads, Teams(self._shape, self._variant)
        rows = Axis("row", [plane(planes), register(_SUMS // planes)])
        row, before = dsl.iota(rows), dsl.Variable.of("before", dsl.full(0, DType.int32, rows))
        for b, measure in self._strips(strip):
            splits = self._pace.splits(measure, rate)
            shortfall = 1 - job_cost(measure.longest, splits) / longest
            kind = dsl.minimum(dsl.maximum(shortfall * CLASSES, 0), CLASSES - 1).to(DType.int32)
            q_len = dsl.where((splits > 1) & (measure.tiles > 0), measure.q_len, 0)
            merges = teams.heads * teams.pieces(q_len, splits)
            amount = dsl.where(row == kind, measure.tiles * splits, 0)
            amount = dsl.where(row == MERGES, merges, dsl.where(row == SLOTS, heads * q_len * splits, amount))
            ends = before.get() + dsl.running_sum(amount, strip) + amount
            self._table.store(ends, row, b, where=b < self._count)
            self._table.store(splits, SPLITS, b, where=b < self._count)
            before.set(before.get() + dsl.reduce_sum(amount, strip))
        for first in range(0, CLASSES, strip.size):
            kind = first + dsl.iota(strip)
            ends = dsl.reduce_sum(dsl.where(row <= kind, before.get(), 0), rows)
            self._table.store(ends, CLASS_ENDS, kind, where=kind < CLASSES)
