"""One job of a backward pass. The same phases serve whether keys or queries are held still.

S = Q·Kᵀ     dP = dO·Vᵀ     P, dS from the state     dV = Pᵀ·dO     dK = dSᵀ·Q     dQ = dS·K
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs

from attnkit import dsl
from attnkit.components.kernels.backward.added import AddedGradients
from attnkit.components.kernels.backward.fused_rows import FusedRows
from attnkit.components.kernels.backward.inputs import InputGradients
from attnkit.components.kernels.backward.rows import deferred_scale, field_place, measured_delta, row_fields, summed
from attnkit.components.kernels.backward.splits import Split
from attnkit.components.kernels.backward.sums import GradientSums
from attnkit.components.kernels.backward.trace import PassTrace
from attnkit.components.kernels.common.totals import Total
from attnkit.components.kernels.common.variant import OnDemand
from attnkit.components.kernels.masks.listers import begin_walk, walks_listers
from attnkit.components.kernels.masks.walk import Masking
from attnkit.components.stage.layouts import pick, store_coalesced
from attnkit.components.state.weight_range import needs_scaling
from attnkit.dsl import Pending, Tile, Variable
from attnkit.layout import Axis, register
from attnkit.traits import (
    Gradient,
    Phase,
    Pullback,
    Read,
    Scores,
    Site,
    StateMembers,
    Step,
    Work,
)


@attrs.frozen(eq=False)
class _Weighed:
    site: Site
    products: Tile
    scores: Scores
    hide: Callable[[Tile, float], Tile]
    weights: Tile
    gradient: Callable[[Tile], Gradient]


class BackwardJob:
    """One held tile, against every streamed tile that it meets; held keys meet each query head of their group."""

    def __init__(self, trace: PassTrace, work: Work, split: Split | None) -> None:
        self._trace, self._variant, self._config, self._head = trace, trace.variant, trace.config, work.h
        self._work, self._gathers = trace.config.work, walks_listers(trace.variant, trace.blocks)
        self._site, self._walk = begin_walk(self._variant, trace.blocks, work)
        self._split, self.steps = split, split.steps if split else self._walk.steps * self._walk.heads
        order = -1 if self._work.keys_held else 1
        self._held, self._streamed = (("query", "gradient"), ("key", "value"))[::order]
        self._queries, self._keys = (trace.config.held, trace.config.streamed)[::order]
        self._masks_fields = any(each.transposed for each in trace.config.streamed_gradients.values())
        """Whether the next packed sequence's fields are zeroed as they are loaded, and not by each of their readers."""
        self._added = AddedGradients(trace, self._walk)
        self.side_task = self._run_side_task if trace.handed else None
        self._fused_rows = FusedRows(trace.fused_rows, work) if trace.fused_rows else None

    def _locate(self, step: Tile) -> tuple[Site, Tile]:
        """A step's query head, and its step of the walk."""
        if dsl.known(self._walk.heads) == 1:
            return self._site, step
        step = step + self._split.first if self._split else step
        return self._site.at(h=self._site.h + step // self._walk.steps), step % self._walk.steps

    def _advance(self, step: Step) -> tuple[Site, Tile]:
        """The same, by counting: a division would lie between the products and the work that waits for them."""
        site, index = self._site, step.index
        if dsl.known(self._walk.heads) != 1:
            member, index = (dsl.nonnegative(counter.get()) for counter in self._counters)
            site, last = site.at(h=site.h + member), index + 1 == self._walk.steps
            self._counters[0].set(dsl.where(last, member + 1, member))
            self._counters[1].set(dsl.where(last, 0, index + 1))
        if self._variant.blueprint.score:  # its terms can be computed from here on
            self._walk.streamed(site, index, self._config.streamed)
        return site, index

    def read(self, stream: str, step: Tile | None) -> Read:
        tensor, place = stream.removesuffix("_across"), self._walk.held
        if self._fused_rows and tensor == "rows":
            with dsl.when(step == 0):
                self._fused_rows.wait_for_rows()
        if step is not None and tensor not in self._held:
            site, index = self._locate(step)
            self._walk.pad_streamed(index, self._config.streamed)
            if tensor in self._variant.request.signature.pair_streams:
                corner = self._trace.blocks.order(self._walk.top, self._walk.first(index))
                return self._walk.pairs.read(tensor, site, *corner)
            place = functools.partial(self._walk.streamed, site, index)

        def load_fields(field: Axis, query: Axis) -> Tile:
            (site, token), rows = place(query), row_fields(self._variant, len(self._trace.fields))
            own = not self._masks_fields or self._variant.sequences.holds("query", site.b, token)
            outer, row = field_place(self._variant, site.b, token)
            return rows.load(outer, site.h, dsl.iota(field), row, where=own, bounded=(3,))

        def load(tokens: Axis, columns: Axis) -> Tile:
            (site, token), column = place(tokens), dsl.iota(columns)
            if tensor == "gradient":
                return self._variant.sequences.load(self._trace.gradient, site.b, site.h, token, column)
            return self._variant.read_at(tensor, site, token, column).broadcast(tokens, columns)

        return load_fields if tensor == "rows" else load

    def begin(self) -> Sequence[Phase]:
        config, work, trace, site = self._config, self._work, self._trace, self._site
        operand = config.request.dtype("key")
        self._walk.pad_held(config.held)
        if self._fused_rows:
            self._fused_rows.prepare()
            with dsl.when(self.steps == 0):  # and so no side task
                self._fused_rows.clear()
                self._fused_rows.report_prepared()
                self._fused_rows.wait_for_rows()  # or zeros might be delivered before they are written
                self._fused_rows.report_summed()
        self._unit, scale = self._variant.unit(site), deferred_scale(self._variant)
        self._deferred = self._unit if scale is None else scale
        self._registers = {
            name: Variable.of(name, self.read(name, None)(config.held, config.depths[name]).to(operand))
            for name in self._held[: 1 + work.needs_score_gradient]
            if not trace.present(name)
        }
        self._added.hold_partners(lambda tensor: self.read(tensor, None))
        self._sums = GradientSums(config, trace.state)
        self._rows, self._tokens = self._walk.held(config.held)
        first, each = self._split.first if self._split else dsl.as_tile(0), dsl.maximum(self._walk.steps, 1)
        starts = {"member": first // each, "index": first % each} if self._split else {"member": first, "index": first}
        self._counters = [Variable.of(name, start) for name, start in starts.items()]
        self._credits_last = work.inputs and trace.adds_tables(site)
        """Whether the inputs are credited from the rounded dS, under the last products."""
        self._by_strips = work.needs_score_gradient and trace.needs_strips(site)
        sums_scores = work.inputs or work.delta_pass or needs_scaling(trace.state, config.request)
        self._hides_last = self._by_strips and not (self._walk.has_patterns or self._walk.has_bits or sums_scores)
        """Whether the strips take no notice of the mask, which partial tiles then apply to the rounded factors."""
        self._inputs = InputGradients(config, trace.wanted) if work.inputs else None
        self._fields = {}
        if not work.keys_held:
            outer, row = field_place(self._variant, site.b, self._tokens)
            for index, name in enumerate(trace.fields):
                rows = row_fields(self._variant, len(trace.fields))
                self._fields[name] = Variable.of(
                    name, rows.load(outer, self._rows.h, index, row, where=self._tokens < site.q_len)
                )
        if work.delta_pass:
            self._delta = Variable.of(
                "delta", self._variant.rows(site, self._queries, self._keys).full(0, partial=True)
            )
        return list(self._phases())

    def _phases(self) -> Iterator[Phase]:
        work, rows = self._work, self._trace.present("rows")
        for index, name in enumerate(("project", "project_gradient")[: 1 + work.needs_score_gradient]):
            pair = self._held[index], self._streamed[index]
            yield Phase(name, functools.partial(self._project, *pair), reads=self._trace.present(*pair))
        yield Phase("locate", self._advance)
        if self._walk.has_bits and self._config.request.target.vendor == "nvidia":
            yield Phase("prefetch_mask", self._prefetch_mask, needs=("locate",))
        pairs = self._trace.present(*self._config.request.signature.pair_streams)
        both = ("project_gradient",) * self._by_strips
        yield Phase("weigh", self._weigh, needs=("locate", "project", *both), reads=rows + pairs)
        needs = ("weigh", "project_gradient")[: 1 + work.needs_score_gradient]
        yield Phase("differentiate", self._differentiate, needs=needs, reads=rows)

        def combining(name: str, run: Callable[[str, Step], Pending]) -> Phase:
            reads = self._trace.partner(name)
            return Phase(f"combine_{name}", functools.partial(run, name), needs=("differentiate",), reads=reads)

        # The streamed products go between the kept ones, so that sharing and adding both run under a product.
        kept = [combining(name, self._combine) for name in sorted(work.kept, reverse=True)]
        yield from kept[:-1]
        if work.added:
            yield Phase("share", self._added.share, needs=("differentiate",), synchronises=True)
        yield from (combining(name, self._added.multiply) for name in sorted(work.added))
        yield from kept[-1:]
        if work.inputs:
            yield Phase("credit", self._credit, needs=("locate", "weigh", "differentiate"))
        for name in sorted(work.added):
            add = functools.partial(self._added.add, self._sums, name)
            yield Phase(f"add_{name}", add, needs=("locate", f"combine_{name}"))

    def _project(self, held: str, streamed: str, step: Step) -> Pending:
        config = self._config
        into = Variable(f"{held}_by_{streamed}", config.request.dtype("scores"), config.held, config.streamed)
        operand = self._registers[held].get() if held in self._registers else step.tiles[held]
        return config.tile.project(into, operand, step.tiles[streamed], config.depths[held])

    def _step_site(self, step: Step) -> tuple[Site, Tile]:
        site, index = step.results["locate"]
        site, streamed = self._walk.streamed(site, index, self._config.streamed)
        return self._trace.blocks.at(site if self._work.keys_held else self._rows, self._tokens, streamed), index

    def _prefetch_mask(self, step: Step) -> None:
        self._walk.pairs.prefetch(self._step_site(step)[0])

    def _weigh(self, step: Step) -> _Weighed:
        site, index = self._step_site(step)
        self._walk.pairs.receive(step.tiles)
        products = step.results["project"]
        mode: Masking = "last" if self._hides_last else "bits" if self._by_strips else "branch"
        scores = self._walk.scores(site, index, products, self._keys, whole_rows=False, masking=mode)
        hide = scores.hide
        if self._hides_last:
            scores = attrs.evolve(scores, hide=lambda tile, fill: dsl.as_tile(tile).broadcast(*products.axes))
        fields: Mapping[str, Tile] = {name: field.get() for name, field in self._fields.items()}
        if self._work.keys_held:
            own = self._masks_fields or self._variant.sequences.holds("query", site.b, site.q_idx)
            fields = OnDemand(self._trace.fields, functools.partial(self._streamed_field, step.tiles, own))
        rows = self._variant.rows(site.at(kv_idx=None), self._queries, self._keys, self._unit)
        with dsl.valid_where(lambda: site.q_idx < site.q_len):
            return _Weighed(site, products, scores, hide, *self._trace.state.recompute(rows, fields, scores))

    def _streamed_field(self, tiles: Mapping[str, dsl.Shared], own: dsl.Value, name: str) -> Tile:
        axis = Axis("field", [register(len(self._trace.fields))])
        field = pick(tiles["rows"].load(axis, self._queries), axis, self._trace.fields.index(name))
        return dsl.where(own, field, 0)

    def _differentiate(self, step: Step) -> dict[str, Tile]:
        """The left factor of each gradient's product. That of dQ and dK is yet to be multiplied by `_deferred`."""
        variant, weighed = self._variant, step.results["weigh"]
        site, scores, stop = weighed.site, weighed.scores, [weighed.products]
        factors = {"weights": variant.apply_dropout(site, weighed.weights)}
        if self._work.needs_score_gradient:
            d_weights = variant.apply_dropout(site, step.results["project_gradient"])
            with dsl.valid_where(lambda: site.q_idx < site.q_len):
                gradient = weighed.gradient(d_weights)
            for name, value in gradient.fields.items():
                self._fields[name].set(value)
            if self._work.delta_pass:
                self._delta.set(self._delta.get() + scores.total(weighed.weights * d_weights))

            clean = functools.partial(self._clean, scores, gradient.scores)
            if self._inputs and not self._credits_last:
                self._inputs.gather(Pullback([scores.values], [gradient.scores * self._unit], stop), site.h, clean)
            if self._inputs:
                self._inputs.gather(gradient.inputs, site.h, lambda tile: scores.hide(tile, 0))
            (found,) = dsl.vjp([scores.values], [gradient.scores], stop)
            factors["d_scores"] = dsl.full(0, variant.dtype) if found is None else clean(self._lifted(found))
        return self._sums.rounded(factors, step.index, weighed.hide if self._hides_last else None)

    def _clean(self, scores: Scores, d_scores: Tile, tile: Tile) -> Tile:
        """The slopes of score functions may be anything where keys are hidden."""
        if not self._variant.blueprint.score or dsl.vanishes_with(tile, d_scores):
            return tile
        return dsl.where(d_scores != 0, tile, 0) if self._inputs else scores.hide(tile, 0)

    def _lifted(self, found: Tile) -> Tile:
        """The gradient of the products, from that of the scores in their unit, and divided by `_deferred`."""
        if self._deferred is self._unit:
            return found
        tile, scale = dsl.factor(found)
        return tile * self._unit if dsl.is_same(scale, self._deferred) else found * (self._unit / self._deferred)

    def _credit(self, step: Step) -> None:
        assert self._inputs is not None
        if self._credits_last:
            weighed, d_scores = step.results["weigh"], step.results["differentiate"]["key"].to(self._variant.dtype)
            pullback = Pullback([weighed.scores.values], [d_scores * self._unit], [weighed.products])
            self._inputs.gather(pullback, weighed.site.h, functools.partial(self._clean, weighed.scores, d_scores))
        self._inputs.deliver((step.results["locate"][1] + 1 == self._walk.steps) | (step.index + 1 == self.steps))

    def _combine(self, name: str, step: Step) -> Pending:
        factor, partner = step.results["differentiate"][name], step.tiles[self._trace.partner(name)[0]]
        return self._config.tile.combine(self._sums.accumulators[name], factor, partner, self._config.streamed)

    def _run_side_task(self, step: Tile) -> None:
        if self._fused_rows:
            with dsl.when(step == 0):
                self._fused_rows.clear()
                self._fused_rows.wait_for_rows()
        self._added.empty_buffers(*self._locate(step))
        if self._fused_rows:  # a report waits for memory, which only this plane can afford
            with dsl.when(step == 0):
                self._fused_rows.report_prepared()
            with dsl.when(step == self.steps - 1):
                self._fused_rows.report_summed()

    def finish(self) -> None:
        if self._fused_rows:
            self._fused_rows.prefetch_sum()
        delta = dsl.reduce_sum(self._delta.get(), self._keys) if self._work.delta_pass else None
        if suspend := StateMembers.of(self._trace.state).suspend:
            fields = {name: field.get() for name, field in self._fields.items()}
            suspend(self._variant, self._rows.at(q_idx=self._tokens), fields, delta)
        elif self._work.delta_pass and self._trace.foreseen:
            self._foretell()
        elif delta is not None:
            at = self._site.b, self._rows.h, self._tokens
            self._variant.sequences.write(measured_delta(self._variant), "query", delta, *at)
        for name in self._sums.accumulators:
            tile = self._sums.total(name) * (1 if name == "value" or self._gathers else self._deferred)
            if split := self._split:
                with dsl.when(split.count > 1):
                    outer, row = self._variant.sequences.place("key", self._site.b, self._tokens)
                    split.store(name, tile, outer, self._head, row, self._tokens < self._walk.bottom)
            with dsl.when(split.count == 1) if split else contextlib.nullcontext():
                store = functools.partial(self._store, name)
                if name in self._trace.exits:
                    store_coalesced(self._trace.exits[name], tile, store)
                else:
                    store(tile, *tile.axes)
        if self._fused_rows:
            self._fused_rows.deliver()

    def _foretell(self) -> None:
        """Leave the last pass the values that it will end with."""
        variant, names, b = self._variant, self._trace.fields, self._site.b
        rows, (outer, row) = row_fields(variant, len(names)), field_place(variant, b, self._tokens)
        own = variant.sequences.holds("query", b, self._tokens) & (self._tokens < self._walk.bottom)
        for name, carried in self._trace.foreseen.items():
            rows.store(
                self._fields[carried].get(), outer, self._rows.h, names.index(name), row, where=own, bounded=(3,)
            )

    def _store(self, name: str, tile: Tile, tokens: Axis, columns: Axis) -> None:
        variant, (site, token) = self._variant, self._walk.held(tokens)
        head = site.h if name == "query" else site.h // variant.sequences.group if self._gathers else self._head
        at, own = (site.b, head, token, dsl.iota(columns)), token < self._walk.bottom
        if self._gathers:  # other jobs have the block's other listers
            outer, row = variant.sequences.place("key", site.b, token)
            Total(summed(variant, name)).add(tile, (outer, head, row, at[3]), (2, 3), where=own)
        else:
            variant.sequences.store(f"{name}_gradient", tile, *at, where=own)
