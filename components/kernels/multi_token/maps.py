"""Maps of [batch, channels, length, length], of which only the causal triangle means anything."""

from __future__ import annotations

import attrs

from attnkit import dsl
from attnkit.components.mask.bands import Causal
from attnkit.dsl import Tile, Value
from attnkit.layout import Axis, Owner, lane, register
from attnkit.targets import DType
from attnkit.traits import Site

_AFTER_ALL = 2**30


@attrs.frozen
class MapFormat:
    """What a kernel knows of a map."""

    dtype: DType
    aligned: bool = True
    """Whether every row starts and ends at a multiple of 16 bytes."""
    narrow: bool = True
    """Whether the rows of one tile lie within 2 GiB."""

    @property
    def wide(self) -> DType:
        """The dtype of arithmetic."""
        return DType.float64 if self.dtype is DType.float64 else DType.float32

    @property
    def alignment(self) -> int:
        """The elements that divide every row's address, and its length."""
        return 16 // self.dtype.bytes if self.aligned else 1


def column_axis(size: int, most: int) -> Axis:
    """At least `size` columns across a plane, of which a unit holds runs of up to `most`, a power of two."""
    target = dsl.target()
    held = -(-size // target.plane_size)
    run = 1 if target.vendor == "cpu" else min(most, held & -held)
    return Axis("column", [register(run), lane(target.plane_size), register(held // run)])


def run_of(columns: Axis) -> int:
    """How many neighbouring columns a unit holds."""
    return columns.digits[0].size if columns.digits[0].owner is Owner.REGISTER else 1


@attrs.frozen
class Columns:
    """The columns of a tile."""

    each: Tile
    first: Tile
    """Where the run that holds each column starts. Masks that depend on this alone let runs move as one."""

    @classmethod
    def starting(cls, start: Value, axis: Axis) -> Columns:
        """Consecutive columns, from a multiple of the axis's run."""
        offset, run = dsl.iota(axis), run_of(axis)
        return cls(offset + start, offset // run * run + start)


class Map:
    """A kernel's argument."""

    def __init__(self, name: str, format: MapFormat, *, writable: bool = False) -> None:
        self.format = format
        promises = {"unit_stride": True, "narrow": format.narrow, "writable": writable}
        self.tensor = dsl.Tensor(name, format.dtype, [None] * 4, alignment=format.alignment, **promises)
        self.batches, self.channels, self.length = (self.tensor.size(dim) for dim in range(3))

    def site(self, b: Tile, channel: Tile, row: Value, column: Value | None = None) -> Site:
        """The coordinates at which components are traced."""
        return Site(b=b, h=channel, q_len=self.length, kv_len=self.length, inputs={}, q_idx=row, kv_idx=column)

    def visible(self, b: Tile, channel: Tile, row: Value, column: Value) -> Tile:
        """Whether a position lies in the triangle."""
        return self.site(b, channel, row, column).visible(Causal())

    def load(
        self, b: Tile, channel: Tile, row: Tile, columns: Columns, has_column: Value = True, has_row: Value = True
    ) -> tuple[Tile, Tile]:
        """A tile, and where it is visible; elsewhere it may hold anything. Runs above the diagonal are not read."""
        # Missing rows count as before every column, and missing columns as after every row: one comparison decides.
        query = dsl.where((row < self.length) & has_row, row, -1)
        first, each = (dsl.where(has_column, key, _AFTER_ALL) for key in (columns.first, columns.each))
        values = self.tensor.load(b, channel, row, columns.each, where=self.visible(b, channel, query, first))
        return self.widened(values), self.visible(b, channel, query, each)

    def widened(self, values: Tile) -> Tile:
        """Loaded values, ready for arithmetic. What is read from a variable may be fused into FMAs."""
        return dsl.Variable.of("values", values.to(self.format.wide)).get()

    def store(self, values: Value, b: Tile, channel: Tile, row: Tile, columns: Columns, inside: Value = True) -> None:
        """Write the part of a tile that lies in the map."""
        inside = (row < self.length) & (columns.first < self.length) & inside
        self.tensor.store(values, b, channel, row, columns.each, where=inside)


def unravel(index: Tile, *sizes: Value) -> list[Tile]:
    """The digits of an index, slowest first. `sizes` are those of all but the slowest."""
    digits = []
    for size in reversed(sizes):
        index, digit = index // size, index % size
        digits.append(digit)
    return [index, *reversed(digits)]
