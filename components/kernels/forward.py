"""Forward attention: a cube holds queries still, and keys and values stream past."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from attnkit import dsl
from attnkit.blueprint import Config
from attnkit.components.kernels.block_table import table_kernels
from attnkit.components.kernels.dropout import boost
from attnkit.components.kernels.variant import Variant
from attnkit.components.kernels.walk import Blocks, Walk
from attnkit.dsl import Tile
from attnkit.layout import Axis
from attnkit.traits import Extent, Job, Phase, Read, Site, StageWork, Work


def forward_kernels(config: Config) -> list[dsl.Kernel]:
    """The kernels of the forward pass, in launch order."""
    request, stage, launch = config.request, config.stage_config, config.schedule_config
    blocks = Blocks(stage.queries.size, stage.keys.size)
    with dsl.kernel(
        "forward",
        request.target,
        launch.planes,
        resident_cubes=launch.resident_cubes,
        half_precision=request.dtype("weights").bytes == 2,
    ) as kernel:
        variant = Variant(config.blueprint, request)
        sequences = variant.sequences
        sequences.declare("output", request.signature.value_dim, writable=True)
        extent = Extent(sequences.batches, sequences.heads, blocks.tiles(variant))
        dsl.launch(config.batch.cubes(extent, launch.resident_cubes))

        def jobs() -> Iterator[Job]:
            for work in config.batch.work(extent):
                yield _ForwardJob(config, variant, blocks, work)

        config.schedule.run(request, config.memory, stage.streams, stage.planes, jobs)
    return [*table_kernels(config.blueprint, request, blocks), kernel]


class _ForwardJob:
    """One tile of queries, against every key that it sees."""

    def __init__(self, config: Config, variant: Variant, blocks: Blocks, work: Work) -> None:
        self._config, self._variant, self._top = config, variant, work.tile * blocks.rows
        self._site = variant.site(work.b, work.h)
        self._walk = Walk(variant, self._site, blocks, work.tile)
        self.steps = self._walk.steps

    def read(self, stream: str, step: Tile | None) -> Read:
        first = self._top if step is None or stream == "query" else self._walk.first(step)
        return functools.partial(self._variant.read, stream, self._site, first)

    def begin(self) -> Sequence[Phase]:
        stage, config, variant = self._config.stage, self._config.stage_config, self._variant
        rows = variant.rows(self._site.at(q_idx=self._top + dsl.iota(config.queries)), config.queries, config.keys)
        query = stage.init_query(config)
        if query is not None:
            stage.read_query(config, query, self.read("query", None))
        self._work = StageWork(
            state=self._config.state,
            rows=rows,
            scores=lambda products, step: self._walk.scores(self._at(step), step, products, config.keys),
            thin=lambda weights, step: variant.thin(self._at(step), weights, boosted=False),
            fields=stage.init_state(config, self._config.state, rows),
            query=query,
            accumulator=stage.init_accumulator(config),
        )
        return stage.execute(config, self._work)

    def _at(self, step: Tile) -> Site:
        rows = self._work.rows
        return rows.site.at(kv_idx=self._walk.first(step) + dsl.iota(rows.keys))

    def finish(self) -> None:
        stage, config, work, site = self._config.stage, self._config.stage_config, self._work, self._work.rows.site
        with dsl.valid_where(lambda: site.q_idx < site.q_len):
            summary = work.state.finish(work.rows, {name: field.get() for name, field in work.fields.items()})
        # A caller that does not want one of these, or the output before its writer, passes a tensor with no rows.
        for name, value in {"lse": summary.lse, **{f"saved_{name}": x for name, x in summary.saved.items()}}.items():
            if value is not None:
                tensor = dsl.Tensor(name, self._variant.dtype, [None] * 3, unit_stride=True, writable=True)
                tensor.store(value, site.b, site.h, site.q_idx, bounded=(2,))
        if summary.factor is not None or self._variant.dropout:
            factor = work.rows.full(1) if summary.factor is None else summary.factor
            stage.rescale(config, work.accumulator, factor * boost(self._variant.dropout))
        stage.write(config, work.accumulator.get(), self._store)

    def _store(self, tile: Tile, queries: Axis, columns: Axis) -> None:
        variant, site, token, column = self._variant, self._site, self._top + dsl.iota(queries), dsl.iota(columns)
        variant.sequences.store("output", variant.written(site, tile, token, column), site.b, site.h, token, column)
        if variant.has_writer:
            variant.sequences.declare("attended", variant.columns("output"), writable=True)
            variant.sequences.store("attended", tile, site.b, site.h, token, column)
