"""Forward attention: a cube holds queries still, and keys and values stream past."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import attrs

from attnkit import dsl
from attnkit.blueprint import Config
from attnkit.components.kernels.common.pairs import packing_kernels
from attnkit.components.kernels.common.passes import KernelPass, Product, Role, kernels_of
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.kernels.forward.audit import Audit
from attnkit.components.kernels.forward.epilogue import close_rows, store_output
from attnkit.components.kernels.forward.jobs import Cut, Jobs, plan_kernels
from attnkit.components.kernels.forward.scales import Scales
from attnkit.components.kernels.forward.shapes import Shape, tile_shapes
from attnkit.components.kernels.forward.splits import Partials, merge_kernels
from attnkit.components.kernels.masks.selection import OneBlock
from attnkit.components.kernels.masks.table import table_kernels
from attnkit.components.kernels.masks.walk import Walk
from attnkit.components.kernels.prepare.readers import reader_kernels
from attnkit.components.readers.quantise import rounded
from attnkit.components.state.sums import settled_part
from attnkit.components.state.weight_range import within_range
from attnkit.dsl import Tile
from attnkit.layout import Axis
from attnkit.traits import Job, Phase, Read, Scores, Shortcut, Site, StageWork, Work

_PRODUCTS = Product("scores", "query", "key"), Product("output", "weights", "value")


def forward_passes(config: Config, beside: Config | None = None) -> list[KernelPass]:
    """The forward call, in launch order. A mixed batch has a second config, for its other tile shape."""
    shapes = tile_shapes(config, beside)
    attending = list(map(_attend, shapes))
    tables = [table_kernels(config.blueprint, each.config.request, each.blocks) for each in shapes]
    prepared = reader_kernels(config.blueprint, config.request)
    prepared += packing_kernels(config.blueprint, config.request, kernels_of(attending))
    return [
        *(KernelPass(Role.PREPARE, kernel) for kernel in prepared),
        *(KernelPass(Role.PLAN, kernel) for kernels in (*tables, plan_kernels(shapes)) for kernel in kernels),
        *attending,
        *(KernelPass(Role.FINISH, kernel) for kernel in merge_kernels(shapes)),
    ]


def _attend(shape: Shape) -> KernelPass:
    config, streams = shape.config, shape.streams
    request = config.request
    with config.kernel(
        f"forward{shape.suffix}",
        half_precision=request.dtype("weights").bytes <= 2,
        overlap="both" if request.signature.keys != "dense" else "leads" if request.signature.splits else None,
    ) as kernel:
        variant = Variant(config.blueprint, request)
        every = Jobs(shape, variant)
        extent, partials = every.extent, Partials(shape, variant, every) if request.signature.splits else None
        config.launch(extent)
        if shape.fills_in:  # it needs only the list, for which the wide kernel has waited; but it must not end first
            with dsl.when(dsl.cube_index() == dsl.cube_count() - 1):
                dsl.wait_for_leader()

        def jobs(work: Work) -> Iterator[Job]:
            return (_ForwardJob(shape, variant, cut, partials) for cut in every.of(work))

        config.run(extent, streams, config.stage_config.planes, jobs)
    return KernelPass(Role.ATTEND, kernel, "query", tuple(each.name for each in streams), _PRODUCTS, ("output",))


class _ForwardJob:
    """One tile of queries, against every key that it sees, or against one split of them."""

    def __init__(self, shape: Shape, variant: Variant, cut: Cut, partials: Partials | None) -> None:
        self._shape, self._config, self._cut, self._site, self._partials = shape, shape.config, cut, cut.site, partials
        self._scales = Scales(variant, self._site)
        self._variant = self._scales.variant
        chosen = OneBlock(self._variant, self._site, cut.listers.block) if cut.listers else None
        self._walk = Walk(self._variant, self._site, shape.blocks, cut.tile, chosen)
        self._skipped, self.steps = cut.share(self._walk.steps) if partials else (dsl.as_tile(0), self._walk.steps)
        self._audit = Audit(self._variant, self._walk, self._skipped, self.steps)

    def _rows(self, queries: Axis, ahead: dsl.Value = 0) -> Site:
        if self._cut.listers:
            return self._cut.listers.at(self._cut.tile, queries)[0]
        return self._shape.blocks.rows_of(self._variant, self._site, self._cut.tile, queries, ahead)

    def _cut_of(self, queries: Axis) -> Cut:
        """The cut, with each row's split. Those of the last keys come first."""
        cut = self._cut
        return cut._replace(split=cut.splits - 1 - cut.listers.at(cut.tile, queries)[1]) if cut.listers else cut

    def _keys(self, step: Tile, keys: Axis, ahead: dsl.Value = 0) -> Tile:
        return self._walk.tokens(step + self._skipped, keys, ahead)

    def read(self, stream: str, step: Tile | None) -> Read:
        read, request = self._read(stream, step), self._variant.request
        if not request.rounded(stream):
            return read
        return lambda tokens, columns, ahead=0: rounded(read(tokens, columns, ahead), columns, request.dtype(stream))[0]

    def _read(self, stream: str, step: Tile | None) -> Read:
        if step is not None and stream in self._variant.request.signature.pair_streams:
            return self._walk.pairs.read(stream, self._site, self._walk.top, self._walk.first(step + self._skipped))
        if step is not None and stream != "query":
            self._walk.pad_streamed(step + self._skipped, self._config.stage_config.keys)

        def read(tokens: Axis, columns: Axis, ahead: dsl.Value = 0) -> Tile:
            column = dsl.iota(columns)
            if step is None or stream == "query":
                rows = self._rows(tokens, ahead)
                tile = self._variant.read_at(stream, rows, rows.q_idx, column)
            elif self._walk.has_edge:
                tile = self._walk.box(stream, step + self._skipped, tokens, column, ahead)
            else:
                tile = self._variant.read_at(stream, self._site, self._keys(step, tokens, ahead), column)
            return tile.broadcast(tokens, columns)

        return read

    def begin(self) -> Sequence[Phase]:
        stage, config, variant = self._config.stage, self._config.stage_config, self._variant
        self._walk.pad_held(config.queries)
        rows = variant.rows(
            self._rows(config.queries), config.queries, config.keys, self._shape.unit(variant, self._site)
        )
        self._audit.begin(rows.site)
        if config.request.rounded("query"):
            self._scales.note_rounding(self._read("query", None)(config.queries, config.head), config.head)
        query = stage.init_query(config)
        if query is not None:
            stage.read_query(config, query, self.read("query", None))

        def keys(step: Tile) -> Tile:
            return self._keys(step, config.keys)

        def scores(products: Tile, step: Tile) -> Scores:
            site = rows.site.at(kv_idx=keys(step))
            watch = functools.partial(self._audit.watch, partial=self._walk.partial(step + self._skipped))
            return self._walk.scores(site, step + self._skipped, products, config.keys, watch=watch)

        def whole_scores(products: Tile, step: Tile) -> Scores:
            watch = functools.partial(self._audit.watch, partial=False)
            return self._walk.whole_scores(rows.site.at(kv_idx=keys(step)), products, config.keys, watch=watch)

        def ordinary(step: Tile) -> Tile:
            easy = self._walk.easy_case(rows.site.at(kv_idx=keys(step)), config.queries, config.keys)
            whole = ~self._walk.partial(step + self._skipped) & (easy is None or easy[1])
            return whole & self._scales.moderate(rows.site, keys(step))

        def prefetch_mask(step: Tile) -> None:
            if self._walk.has_patterns:
                self._walk.pattern(step + self._skipped, config.queries, config.keys)
            if self._walk.has_bits:
                self._walk.pairs.prefetch(rows.site.at(kv_idx=keys(step)))
            self._scales.moderate(rows.site, keys(step))

        shortcut = self._scales.of_products(rows.site, keys, whole_scores, moderate=True)
        often_partial = self._walk.has_patterns or self._walk.has_bits
        state = within_range(self._config.state, config.request)
        work = StageWork(
            state=state,
            rows=rows,
            scores=self._scales.of_products(rows.site, keys, scores),
            apply_dropout=lambda weights, step: variant.apply_dropout(
                rows.site.at(kv_idx=keys(step)), weights, boosted=False
            ),
            fields=stage.init_state(config, state, rows),
            query=query,
            accumulator=stage.init_accumulator(config),
            receive=self._walk.pairs.receive,
            prefetch_mask=prefetch_mask if config.request.target.vendor == "nvidia" else None,
            # Where tiles are often partial, a shortcut is not worth its registers.
            shortcut=None if often_partial else Shortcut(applies=ordinary, scores=shortcut),
        )
        work = attrs.evolve(work, settled=settled_part(config.request, work.accumulator))
        self._work = self._scales.summing(work, keys)
        return stage.execute(config, self._work)

    def finish(self) -> None:
        stage, config, work = self._config.stage, self._config.stage_config, self._work
        if work.settled:
            work.accumulator.set(work.settled.get() + work.accumulator.get())
        gain = dsl.as_tile(self._scales.of_output(dsl.iota(config.value)))
        if dsl.known(gain) != 1:
            stage.rescale(config, work.accumulator, gain if gain.axes else work.rows.full(gain))
        with dsl.when(self._audit.failed(config.keys), rare=True):  # NaN outlasts merging and finishing
            for each in (work.accumulator, *work.fields.values()):
                if each.dtype.is_float:
                    each.set(math.nan)
        fields = {name: field.get() for name, field in work.fields.items()}
        if self._partials:
            with dsl.when(self._cut.splits > 1):
                queries, columns = work.accumulator.axes  # a stage may deal the output's rows in a way of its own
                self._partials.store_fields(self._cut_of(config.queries), work.rows.site, fields)
                self._partials.store_output(self._cut_of(queries), self._rows(queries), work.accumulator.get(), columns)
        with dsl.when(self._partials is None or self._cut.splits == 1):
            factor = close_rows(self._variant, work.state, work.rows, fields)
            if factor is not None:
                stage.rescale(config, work.accumulator, factor)
            stage.write(config, work.accumulator.get(), self._store)

    def _store(self, tile: Tile, queries: Axis, columns: Axis) -> None:
        store_output(self._variant, self._rows(queries), tile, dsl.iota(columns))
