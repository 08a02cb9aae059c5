"""Has a fused backward kernel prepare its own rows and deliver its own dQ.

As kernels of their own, those wait on memory while the matrix units idle. Here each job does its share of them for
other heads: it prepares one whose jobs start a wave later, and delivers one whose jobs should have ended. The first
heads are still prepared by a kernel before, and one after delivers whatever is left.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import attrs

from attnkit import dsl
from attnkit.blueprint import Config, PassConfig
from attnkit.components.kernels.backward import rows
from attnkit.components.kernels.common.blocks import Blocks
from attnkit.components.kernels.common.variant import Variant
from attnkit.dsl import Tile
from attnkit.layout import Axis, lane, plane, register
from attnkit.targets import DType, Feature
from attnkit.traits import BatchMembers, GradientMembers, HookMembers, Request, Work

_ROWS_OF_PLANE = 16
_LINE = 128
"""Bytes that one prefetch brings."""


@attrs.frozen(eq=False)
class FusedRowsConfig:
    """What the three kernels agree on."""

    config: Config
    request: Request
    blocks: Blocks
    planes: int
    saved: Sequence[str]
    wanted: Collection[str]

    @staticmethod
    def suits(config: Config, each: PassConfig) -> bool:
        """Jobs wait for those of earlier heads, so the batch must start those first."""
        stage = each.stage_config
        return (
            GradientMembers.of(each.implementation.stage).chores
            and not stage.request.signature.few_key_tiles  # no head's jobs would start after another's
            and Feature.ORDERED_CUBES in stage.request.target.features
            and BatchMembers.of(each.batch).starts_in_order
            and each.schedule_config.runs_side_tasks
            and any(each.add_buffer for each in stage.streamed_gradients.values())
            and all(stream.verbatim for stream in stage.streams)
            and HookMembers.of(config.blueprint.writer).verbatim
            and not stage.request.signature.realigned  # as with a writer, preparing rows would also copy dO
        )

    def first_kernel(self) -> dsl.Kernel:
        """Prepares the heads for which no job starts early enough, and clears the counters."""
        with dsl.kernel("prepare_rows", self.request.target, self.planes) as kernel:
            heads, lanes = _Heads(self), self.request.target.plane_size
            cubes, cube = heads.lead * heads.strips, dsl.cube_index()
            dsl.launch(cubes)
            units = Axis("counter", [lane(lanes), plane(self.planes)])
            for turn in dsl.loop(dsl.ceil_div(dsl.maximum(heads.count - cube * units.size, 0), cubes * units.size)):
                for counters in heads.prepared, heads.summed:
                    counters.tensor.store(0, (turn * cubes + cube) * units.size + dsl.iota(units), bounded=(0,))
            at = _split(cube, heads.strips)
            heads.prepare(*at)
            heads.clear(*at)
        return kernel

    def last_kernel(self) -> dsl.Kernel:
        """Delivers what no job did, which is mostly the last heads."""
        with dsl.kernel("deliver_query", self.request.target, self.planes) as kernel:
            heads = _Heads(self)
            dsl.launch(heads.count.to(DType.int64) * heads.strips)
            at = _split(dsl.nonnegative(dsl.cube_count() - 1 - dsl.cube_index()), heads.strips)
            with dsl.when(heads.delivered.load(*at) == 0):
                heads.deliver(*at)
        return kernel


def _split(index: Tile, size: dsl.Value) -> tuple[Tile, Tile]:
    return index // size, index % size


class _Heads:
    """The key heads of the whole batch, each with the strips of its query heads' rows."""

    def __init__(self, fused_rows: FusedRowsConfig) -> None:
        self._fused_rows, self._rows = fused_rows, _ROWS_OF_PLANE * fused_rows.planes
        self._variant = Variant(fused_rows.config.blueprint, fused_rows.request, "query")
        self.extent = extent = fused_rows.blocks.extent(Variant(fused_rows.config.blueprint, fused_rows.request, "key"))
        self._down = self._variant.sequences.tiles("query", self._rows)[1]
        self.count, self.strips = extent.batches * extent.heads, self._variant.sequences.group * self._down
        self.prepared, self.summed = (dsl.Counters(f"{name}_jobs", self.count) for name in ("prepared", "summed"))
        self.delivered = dsl.Tensor.workspace("delivered", DType.int32, [self.count, self.strips])
        # A wave of cubes may hold a part of one head more than it holds whole. Jobs take up to twice their mean time.
        waves = (dsl.ceil_div(count * dsl.processors(), dsl.maximum(extent.tiles, 1)) + 1 for count in (1, 2))
        ahead, self.lag = waves
        self.lead = dsl.where(extent.tiles > 0, dsl.minimum(ahead, self.count), self.count)

    def _strip(self, role: str, head: Tile, index: Tile, vector: int, across: int) -> rows.Strip:
        """Each of `across` lanes takes `vector` columns of a row at a time."""
        (outer, h), (member, down) = _split(head, self.extent.heads), _split(index, self._down)
        work = Work(outer, h * self._variant.sequences.group + member, down)
        beside, planes = self._fused_rows.request.target.plane_size // across, dsl.plane_count()
        tokens = [lane(beside, across), register(self._rows // planes // beside), plane(planes)]
        rounds = -(-self._variant.columns(role) // (vector * across))
        columns = [register(vector), lane(across), register(rounds)]
        return rows.Strip.of(self._variant, role, work, Axis("token", tokens), Axis("column", columns))

    def _lines(self, role: str, head: Tile, index: Tile, dtype: DType) -> tuple[Tile, Tile, Tile, Tile]:
        return self._strip(role, head, index, _LINE // dtype.bytes, 2).at

    def prefetch_rows(self, head: Tile, index: Tile) -> None:
        variant, sequences = self._variant, self._variant.sequences
        at = self._lines("output", head, index, self._fused_rows.request.signature.dtype)
        for name in ("output", "output_gradient"):
            dsl.prefetch(sequences.load(name, *at))
        for name in self._fused_rows.saved:
            dsl.prefetch(sequences.read(dsl.Tensor(f"saved_{name}", variant.dtype, [None] * 3), "query", *at[:3]))

    def prepare(self, head: Tile, index: Tile) -> None:
        fused_rows = self._fused_rows
        rows.prepare(self._strip("output", head, index, 8, 4), fused_rows.config, fused_rows.saved, fused_rows.wanted)

    def clear(self, head: Tile, index: Tile) -> None:
        strip = self._strip("query", head, index, 4, 8)
        if dsl.plane_count() == 1:  # a spare plane has few registers for addresses
            tokens = Axis("token", [strip.tokens.digits[0], register(2)])
            for first in dsl.loop(0, self._rows, tokens.size):
                rows.clear_sum(attrs.evolve(strip, first=strip.first + first, tokens=tokens))
        else:
            rows.clear_sum(strip)
        self.delivered.store(0, head, index)

    def prefetch_sum(self, head: Tile, index: Tile) -> None:
        total = rows.summed(self._variant, "query", zeroed=False)
        at = self._lines("query", head, index, self._variant.dtype)
        dsl.prefetch(self._variant.sequences.read(total, "query", *at))

    def deliver(self, head: Tile, index: Tile) -> None:
        rows.deliver(self._strip("query", head, index, 4, 8), "query", zeroed=False)


class FusedRows:
    """One job's share."""

    def __init__(self, fused_rows: FusedRowsConfig, work: Work) -> None:
        self._heads = heads = _Heads(fused_rows)
        self._head, self._tile = work.b * heads.extent.heads + work.h, work.tile
        self._later, self._jobs = self._head + heads.lead, heads.extent.tiles

    def _share(self) -> Iterator[Tile]:
        for turn in dsl.loop(dsl.ceil_div(dsl.maximum(self._heads.strips - self._tile, 0), self._jobs)):
            yield dsl.nonnegative(turn * self._jobs + self._tile)

    def _earlier(self) -> Tile:
        return dsl.nonnegative(dsl.maximum(self._head - self._heads.lag, 0))

    def prepare(self) -> None:
        """Prepare rows of a later head."""
        with dsl.when(self._later < self._heads.count):
            with dsl.when(self._tile < self._heads.strips):  # registers have room for few loads at a time
                self._heads.prefetch_rows(self._later, self._tile)
            for index in self._share():
                self._heads.prepare(self._later, index)

    def clear(self) -> None:
        """Zero the same rows of its dQ."""
        with dsl.when(self._later < self._heads.count):
            for index in self._share():
                self._heads.clear(self._later, index)

    def report_prepared(self) -> None:
        """After both `prepare` and `clear`."""
        with dsl.when(self._later < self._heads.count):
            self._heads.prepared.arrive(self._later)

    def wait_for_rows(self) -> None:
        """Until this head's rows are prepared, and its dQ is zero."""
        with dsl.when(self._head >= self._heads.lead):
            self._heads.prepared.wait(self._head, self._jobs)

    def report_summed(self) -> None:
        """After this job's last addition to dQ."""
        self._heads.summed.arrive(self._head)

    def prefetch_sum(self) -> None:
        """Start fetching what `deliver` reads."""
        with dsl.when((self._head >= self._heads.lag) & (self._tile < self._heads.strips)):
            self._heads.prefetch_sum(self._earlier(), self._tile)

    def deliver(self) -> None:
        """Deliver rows of an earlier head if it is done. Waiting for it would stall the chip behind one long job."""
        heads, earlier = self._heads, self._earlier()
        with dsl.when(self._head >= heads.lag), dsl.when(heads.summed.reached(earlier, self._jobs)):
            for index in self._share():
                heads.deliver(earlier, index)
                heads.delivered.store(1, earlier, index)
