"""Stages a tile of a map in shared memory, with its halo, so that each tap of a filter reads a window of it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator

import attrs

from attnkit import dsl
from attnkit.components.kernels.multi_token.maps import Columns, Map, MapFormat, column_axis, run_of
from attnkit.dsl import Tile
from attnkit.layout import Axis, MemoryLayout, Swizzle, plane, register

Decode = Callable[[Tile, Tile], Tile]

_GRAIN = 16
"""Tiles start at multiples of this many columns: whole vectors on a CPU, and whole sectors on a GPU."""
_WIDEST_PITCH = 4
_TALLEST_HALO = 16


@attrs.frozen
class Taps:
    """A filter along one axis. Output i reads the source at (i · stride + tap · dilation − padding) / spacing."""

    count: int
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    """Before the first element. What comes after the last shows only in the output's length."""
    spacing: int = 1
    """Positions between its multiples hold zero."""

    def transposed(self) -> Taps:
        """The filter that carries gradients back. Its taps are in the opposite order."""
        return Taps(self.count, 1, self.dilation, (self.count - 1) * self.dilation - self.padding, self.stride)


@attrs.frozen(kw_only=True)
class WindowTiling:
    """How a convolution is divided among cubes. Sizes are wishes, which large filters reduce."""

    planes: int
    rows: int
    """Output rows of each plane."""
    columns: int
    """Staged columns, halo included."""
    channels: int
    """Output channels that share a stage. Beyond two, they take fewer rows."""
    products: int
    """Taps times channels in straight-line code."""
    reads: float = math.inf
    """Staged values that one unit may read. A GPU's compiler keeps them in registers for neighbouring outputs."""
    walks: bool = False
    """Whether a cube takes a whole row of tiles, so that a CPU can fetch the next while it works."""


@attrs.frozen
class _Span:
    """The taps of one axis, in parts that are staged one after another."""

    taps: Taps
    together: int

    @classmethod
    def of(cls, taps: Taps, most: int, halo: int, pitch: int = _WIDEST_PITCH) -> _Span:
        """As many taps as can share a stage, within these limits."""
        spans = (cls(taps, count) for count in range(min(taps.count, most), 0, -1) if taps.count % count == 0)
        return next(span for span in spans if span.halo <= halo and span.pitch <= pitch)

    @property
    def parts(self) -> int:
        return self.taps.count // self.together

    @property
    def step(self) -> int:
        """Between staged positions. Those that no tap reads are left out."""
        return math.gcd(self.taps.stride, self.taps.dilation) if self.together > 1 else self.taps.stride

    @property
    def pitch(self) -> int:
        """Between the windows of neighbouring outputs, in the stage."""
        return self.taps.stride // self.step

    @property
    def halo(self) -> int:
        return self.shift(self.together - 1)

    def shift(self, tap: int) -> int:
        return tap * self.taps.dilation // self.step

    def reads(self, outputs: int) -> int:
        """The staged positions that so many neighbouring outputs read."""
        return len({each * self.pitch + self.shift(tap) for each in range(outputs) for tap in range(self.together)})

    def origin(self, first_output: Tile, part: Tile, lead: int = 0) -> Tile:
        """The first staged position."""
        taps = self.taps
        return first_output * taps.stride + part * (self.together * taps.dilation) - (taps.padding + lead)

    def source(self, position: Tile) -> tuple[Tile, Tile]:
        """The source's index at a position, and whether it has one."""
        if self.taps.spacing == 1:
            return position, position >= 0
        index = dsl.maximum(position, 0) // self.taps.spacing
        return index, index * self.taps.spacing == position


class Windows:
    """The tiles of one convolution: `rows` by `width` outputs, held over `rows` and `columns`."""

    def __init__(
        self, taps: tuple[Taps, Taps], source: Map, result: MapFormat, channels: int, tiling: WindowTiling
    ) -> None:
        """`channels` is the number of outputs that read the same source."""
        self._source = source
        half = tiling.columns // 2  # the halo leaves that much, which must hold a grain of outputs
        self._across = across = _Span.of(taps[1], tiling.products, half - _GRAIN, min(_WIDEST_PITCH, half // _GRAIN))
        self._down = down = _Span.of(taps[0], tiling.products // across.together, _TALLEST_HALO)
        most = min(tiling.channels, tiling.products // (across.together * down.together))
        self.channels = max(count for count in range(1, most + 1) if channels % count == 0)
        self.parts = down.parts * across.parts

        run = source.format.alignment if across.step == taps[1].spacing == 1 else 1
        run = math.gcd(run, across.together * taps[1].dilation) if across.parts > 1 else run
        self._staged_columns = staged = column_axis(tiling.columns, run)
        self._lead = -taps[1].padding % run_of(staged)
        self.width = ((staged.size - self._lead - across.halo - 1) // across.pitch + 1) // _GRAIN * _GRAIN
        self.columns = column_axis(self.width, result.alignment)

        held = max(1, min(tiling.rows, 2 * tiling.rows // self.channels) // down.pitch)
        in_a_row = across.reads(run_of(self.columns)) * (self.columns.registers // run_of(self.columns))
        while held > 1 and down.reads(held) * in_a_row > tiling.reads:
            held -= 1
        self.rows = Axis("row", [register(held), plane(tiling.planes)])
        self._height = (self.rows.size - 1) * down.pitch + down.halo + 1
        self._staged_rows = Axis("row", [plane(tiling.planes), register(-(-self._height // tiling.planes))])

        layout = MemoryLayout.rows(("row", self._staged_rows.size), ("column", staged.size))
        if max(run_of(staged), run_of(self.columns) * across.pitch) > 4:
            # Units that are eight columns apart would meet in half of the banks.
            layout = attrs.evolve(layout, swizzle=Swizzle(2, 1, 3) if dsl.target().vendor != "cpu" else None)
        self._stage = dsl.SharedBuffer("stage", source.format.wide, layout)[0]

    def outputs(self, top: Tile, left: Tile) -> tuple[Tile, Columns, Tile]:
        """The rows and columns that are held for a tile, and which of the columns belong to it."""
        return top + dsl.iota(self.rows), Columns.starting(left, self.columns), dsl.iota(self.columns) < self.width

    def stage(
        self, b: Tile, channel: Tile, corner: tuple[Tile, Tile], part: Tile, decode: Decode | None, *, reused: bool
    ) -> None:
        """Stage `decode(rows, values)` for one part of the taps, with zeros outside the source's triangle.

        `corner` is the tile's first row and column. `reused` says that the cube stages more than once.
        """
        top, left = corner
        down, across, (part_down, part_across) = self._down, self._across, self._split(part)
        offset = dsl.iota(self._staged_rows)
        row, has_row = down.source(offset * down.step + down.origin(top, part_down))
        start = across.origin(left, part_across, self._lead)
        if across.step == across.taps.spacing == 1:
            columns = Columns.starting(start, self._staged_columns)
            has_column = columns.first >= 0
        else:
            column, has_column = across.source(dsl.iota(self._staged_columns) * across.step + start)
            columns = Columns(column, column)
        values, visible = self._source.load(b, channel, row, columns, has_column, has_row & (offset < self._height))
        values = dsl.where(visible, decode(row, values) if decode else values, 0)
        if reused:
            dsl.barrier()
        self._stage.store(values.broadcast(self._staged_rows, self._staged_columns))
        dsl.barrier()

    def taps(self, part: Tile) -> list[tuple[Tile, Tile]]:
        """The row and the column in the filter of each tap of a part."""
        down, across, (part_down, part_across) = self._down.together, self._across.together, self._split(part)
        return [(part_down * down + u, part_across * across + v) for u in range(down) for v in range(across)]

    def read(self) -> Iterator[Tile]:
        """What each of those taps sees in the stage."""
        down, across = self._down, self._across
        for u, v in itertools.product(range(down.together), range(across.together)):
            column = dsl.iota(self.columns) * across.pitch + (self._lead + across.shift(v))
            # Columns that are held beyond the tile's width wrap round, and are never used.
            yield self._stage.gather(
                dsl.iota(self.rows) * down.pitch + down.shift(u), column % self._staged_columns.size
            )

    def _split(self, part: Tile) -> tuple[Tile, Tile]:
        return part // self._across.parts if self._down.parts > 1 else part * 0, part % self._across.parts
