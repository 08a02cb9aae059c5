"""The standard stage attention."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import attrs

from attnkit import dsl
from attnkit.blueprint import register
from attnkit.components._validators import flag, one_of
from attnkit.components.stage.layouts import (
    elements,
    exit_stream,
    extent,
    held_axis,
    held_layout,
    multiplied,
    pair_streams,
    store_coalesced,
)
from attnkit.components.stage.ring import shared_bytes
from attnkit.components.stage.weighing import Weighed, weigh_hopefully, weigh_tile
from attnkit.components.state.sums import settle
from attnkit.dsl import Pending, Shared, Tile, Variable
from attnkit.layout import Axis, plane
from attnkit.targets import DType
from attnkit.traits import (
    InvalidConfig,
    PartitionConfig,
    Phase,
    Read,
    Request,
    Rows,
    RunningState,
    Sizes,
    StageConfig,
    StageWork,
    Step,
    Stream,
    TileConfig,
    Tiling,
)

Place = Literal["registers", "shared"]


@register("stage", "partitioned")
@attrs.frozen(kw_only=True)
class PartitionedStage:
    """Every partition holds its own queries, and all of them read the same keys and values."""

    query: Place = attrs.field(default="registers", validator=one_of("registers", "shared"))
    """Where the queries stay."""
    output: Place = attrs.field(default="registers", validator=one_of("registers", "shared"))
    """Where the output is stored from."""
    pairs: Place = attrs.field(default="registers", validator=one_of("registers", "shared"))
    """Where the tiles of a dense bias, or of any such tensor of the scores, are copied to."""
    value_planes: int = attrs.field(default=1, validator=one_of(1, 2, 4, 8))
    """How many planes divide each partition's output columns. They all compute its scores."""
    speculate: bool = attrs.field(default=False, validator=flag)
    """Weigh unmasked tiles in one straight run that assumes no rescale, and again if that was wrong. It takes more
    registers, and lets the exponentials hide all other vector work."""

    def expand_config(
        self, request: Request, tile: TileConfig, partitions: PartitionConfig, tiling: Tiling, verbatim: frozenset[str]
    ) -> StageConfig:
        sizes = {name: elements(tiling, name) for name in attrs.fields_dict(Sizes)}
        queries, keys = held_axis("query", tile, partitions, tiling), tile.columns("key", sizes["seq_kv"])
        if (tiling.partition.val_dim or 1) % self.value_planes or (self.value_planes > 1 and self.output == "shared"):
            raise InvalidConfig(
                f"stage: {self.value_planes} planes can divide only a multiple of that many value tiles, each "
                "stored from registers. Leave value_planes out."
            )
        padded, signature = {"head": sizes["head_dim"], "value": sizes["val_dim"]}, request.signature
        head = tile.depth("head", multiplied(request, tile, padded["head"], signature.head_dim))
        width = padded["value"] // self.value_planes
        if padded["value"] <= 64 and self.value_planes == 1:  # a wider output would lose more by its shorter stores
            width = multiplied(request, tile, width, signature.value_dim)
        share = tile.width("value", width)
        apart, planes = self.deal_columns(tile, partitions)
        value = Axis("value", [*share.digits, plane(self.value_planes, apart)])

        def stream(role: str, tokens: Axis, columns: Axis) -> Stream:
            dtype, place = request.dtype(role), tile.combine_memory if role == "value" else tile.project_memory
            shape = extent(tokens), (columns.name, padded[columns.name])
            return Stream(
                name=role,
                dtype=dtype,
                tokens=shape[0],
                columns=shape[1],
                layout=held_layout(tile, *shape, dtype) if role == "query" else place(*shape, dtype),
                held=role == "query",
                verbatim=role in verbatim and (dtype is request.signature.dtype or request.coded(role)),
            )

        kept = stream("query", queries, head) if self.query == "shared" else None
        own = kept if request.rounded("query") else None  # no copy can round them
        leaving = request.signature.dtype if "output" in verbatim else request.dtype("accumulator")
        return StageConfig(
            request=request,
            tile=tile,
            planes=planes,
            queries=queries,
            keys=keys,
            head=head,
            value=value,
            elements_in_partition=Sizes(**sizes),
            query_memory=None if own else kept,
            own_bytes=shared_bytes([own], 1) if own else 0,
            key_memory=stream("key", keys, head),
            value_memory=stream("value", keys, value),
            output_memory=exit_stream("output", leaving, queries, value) if self.output == "shared" else None,
            pair_memory=pair_streams(request, queries, keys) if self.pairs == "shared" else (),
        )

    def deal_columns(self, tile: TileConfig, partitions: PartitionConfig) -> tuple[int, int]:
        """How many planes lie between the owners of neighbouring shares of the columns, and how many there are."""
        return partitions.planes, partitions.planes * self.value_planes

    def init_state(self, config: StageConfig, state: RunningState, rows: Rows) -> Mapping[str, Variable]:
        return {name: Variable.of(name, value) for name, value in state.init(rows).items()}

    def init_query(self, config: StageConfig) -> Variable | None:
        dtype = config.request.dtype("query")
        return None if config.query_memory else Variable("query", dtype, config.queries, config.head)

    def init_scores(self, config: StageConfig) -> Variable:
        dtype = config.request.dtype("scores") if config.request.dtype("key").is_float else DType.int32
        return Variable("scores", dtype, config.queries, config.keys)

    def init_accumulator(self, config: StageConfig) -> Variable:
        return Variable.of("output", dsl.full(0, config.request.dtype("accumulator"), config.queries, config.value))

    def read_query(self, config: StageConfig, query: Variable, read: Read) -> None:
        query.set(read(config.queries, config.head))

    def execute(self, config: StageConfig, work: StageWork) -> Sequence[Phase]:
        shortcut, values = work.shortcut if self.speculate else None, config.value_memory.name
        held = self._hold(config, work.query) if work.query else None

        def project(step: Step) -> Pending:
            query = step.tiles["query"] if held is None else held if isinstance(held, Shared) else held.get()
            return config.tile.project(self.init_scores(config), query, step.tiles["key"], config.head)

        def weigh(step: Step) -> Weighed:
            products, dtype = step.results["project"], config.request.dtype("weights")
            work.receive(step.tiles)
            if shortcut:
                return weigh_hopefully(work, shortcut, step.results["prefetch_mask"], products, step.index, dtype)
            return weigh_tile(work, work.scores(products, step.index), step.index)

        def prefetch_mask(step: Step) -> Tile | None:
            if work.prefetch_mask:
                work.prefetch_mask(step.index)
            return (step.index > 0) & shortcut.applies(step.index) if shortcut else None

        def correct(step: Step) -> Tile:
            weights, correction, changed = step.results["weigh"]
            if correction is not None and dsl.known(step.index) != 0:
                with dsl.when(changed, rare=True):
                    self.rescale(config, work.accumulator, correction)
                    if work.settled:
                        with dsl.when(step.index > 0):  # it may lie in memory
                            self.rescale(config, work.settled, correction)
            if work.settled:
                settle(work.settled, work.accumulator, step.index, config.keys.size, chained=config.tile.planes > 1)
            return weights.broadcast(config.queries, config.keys).to(config.request.dtype("weights"))

        def combine(step: Step) -> Pending | None:
            output, factors = work.accumulator, (step.results["correct"], step.tiles[values], config.keys)
            if work.part_scale is None:
                return config.tile.combine(output, *factors)
            scale = work.part_scale(step.index)
            part = config.tile.combine(Variable("part", output.dtype, *output.axes), *factors, accumulate=False)
            output.set(part.wait() * scale + output.get())
            return None

        return [
            Phase("project", project, reads=("key",) if work.query else ("key", "query")),
            Phase("prefetch_mask", prefetch_mask),
            Phase("weigh", weigh, needs=("prefetch_mask", "project"), reads=tuple(x.name for x in config.pair_memory)),
            Phase("correct", correct, needs=("weigh",), updates=("output",)),
            Phase("combine", combine, needs=("correct",), reads=(values,), updates=("output",), deferrable=True),
        ]

    def _hold(self, config: StageConfig, query: Variable) -> Variable | Shared:
        """Put queries that the stage has read for itself where they stay."""
        if self.query == "registers":
            return query
        layout = config.tile.project_memory(extent(config.queries), extent(config.head), query.dtype)
        held = dsl.SharedBuffer("query", query.dtype, layout)[0]
        dsl.barrier()
        held.store(query.get())
        dsl.barrier()
        return held

    def rescale(self, config: StageConfig, accumulator: Variable, factor: Tile) -> None:
        accumulator.set(accumulator.get() * factor)

    def write(self, config: StageConfig, output: Tile, store: Callable[[Tile, Axis, Axis], None]) -> None:
        stream = config.output_memory
        if stream is None:
            store(output, config.queries, config.value)
        else:
            store_coalesced(dsl.SharedBuffer(stream.name, stream.dtype, stream.layout), output, store)
