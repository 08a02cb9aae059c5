"""One job of a sweep: a held tile against every streamed tile that it meets.

A step projects each of the sweep's dots, replays the graph on them, and adds the results to the job's sums.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

import attrs

from attnkit import dsl
from attnkit.components.kernels.common.blocks import Blocks
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.kernels.forward.audit import Audit
from attnkit.components.kernels.masks.walk import Walk, by_length
from attnkit.components.kernels.sweep.layout import SweepLayout
from attnkit.components.kernels.sweep.places import Places, varies_with
from attnkit.components.kernels.sweep.sums import Accumulator, HeldSum, Maximum, Place, crossing_scale
from attnkit.components.readers.offsets import spread_over_plane
from attnkit.components.stage.layouts import pick
from attnkit.components.stage.ring import Position
from attnkit.components.state.rescaling import LOG2_E
from attnkit.dsl import Pending, Tile, Variable
from attnkit.dsl.pairs import Addend, Graph, Node, Operand, Replay, Sweep, Term, stabilised
from attnkit.layout import Axis, register
from attnkit.targets import DType
from attnkit.traits import Phase, Read, Site, Step, Work

Hide = Callable[[Tile, float], Tile]
"""Fills in a tile where the mask hides it."""
_SMALL = 512
"""Below it, a maximum's rounding in an exponent's FMA does not show in weights of 16 bits."""


class SweepTrace:
    """What the jobs of one kernel share."""

    def __init__(
        self, graph: Graph, sweep: Sweep, layout: SweepLayout, variant: Variant, blocks: Blocks, places: Places
    ) -> None:
        self.graph, self.sweep, self.layout = graph, sweep, layout
        self.variant, self.blocks, self.places = variant, blocks, places
        self.turn = Position("crossing", 2)
        self.factors = [dsl.SharedBuffer(x.factor.name, x.factor.dtype, x.factor.layout, 2) for x in layout.crossings]


@attrs.define(eq=False)
class _Sum:
    """The parts of a combination that share an accumulator."""

    leaf: Node
    addend: Addend
    """Any of theirs. They differ only in their values."""
    parts: list[tuple[Node, Operand]]
    accumulator: Accumulator


class SweepJob:
    """See `Job`."""

    def __init__(self, trace: SweepTrace, work: Work) -> None:
        self._trace, self._graph, self._sweep, self._layout = trace, trace.graph, trace.sweep, trace.layout
        variant, blocks = trace.variant, trace.blocks
        self._site, tile = blocks.place(variant, by_length(variant, blocks, work))
        self._walk = Walk(variant, self._site, blocks, tile)
        self._operands = {stream.name: operand for (operand, _), stream in trace.layout.streams.items()}
        self._streamed_side = "query" if blocks.keys_held else "key"
        self.steps, self._fields = self._walk.steps, self._sweep.fields(self._graph)
        self._known: dict[Node, Tile] = {}
        self._holds = False
        if (needless := self._sweep.needless) is not None:
            rows = spread_over_plane("query")
            needed = Variable.of("needed", False)
            for start in dsl.loop(0, variant.together if blocks.heads_packed else blocks.rows, rows.size):
                token = dsl.minimum(self._walk.top + start + dsl.iota(rows), self._walk.bottom - 1)
                site = self._site.at(q_idx=dsl.nonnegative(dsl.maximum(token, 0)))
                if blocks.heads_packed:
                    site = site.at(h=site.h + (start + dsl.iota(rows)) % variant.together)
                skips = trace.places.replay(site)(needless)
                needed.set(needed.get() | dsl.any_in_plane(~skips))
            self.steps = dsl.where(needed.get(), self.steps, 0)

    def _at(self, side: str, first: Tile, axis: Axis) -> Site:
        """The site of the held tokens, or of the streamed ones from the `first` place on."""
        streamed = side == self._streamed_side
        site, token = (self._site, self._walk.keys_at(first + dsl.iota(axis))) if streamed else self._walk.held(axis)
        return site.at(q_idx=token) if side == "query" else site.at(kv_idx=token)

    def read(self, stream: str, step: Tile) -> Read:
        if stream not in self._operands:
            return functools.partial(self._read_fields, self._walk.first(step))
        operand = self._operands[stream]
        first = self._walk.first(step) if operand.domain.side == self._streamed_side else self._walk.top
        return functools.partial(self._read, operand, first)

    def _read_fields(self, first: Tile, fields: Axis, queries: Axis) -> Tile:
        tensor, before, start = self._trace.places.fields(self._site.at(q_idx=first), len(self._fields))
        return tensor.load(*before, dsl.iota(fields), start + dsl.iota(queries), bounded=(3,))

    def _read(self, operand: Operand, first: Tile, tokens: Axis, columns: Axis) -> Tile:
        replay = self._trace.places.replay(self._at(operand.domain.side, first, tokens), dsl.iota(columns))
        for holds, message in self._graph.checks.get(operand, ()):
            dsl.check(replay(holds), message)
        return replay(operand.value).broadcast(tokens, columns)

    def _hold(self) -> None:
        """Find the held tokens, and read the operands that stay in registers."""
        layout, blocks, self._holds = self._layout, self._trace.blocks, True
        self._rows = self._at(blocks.side, self._walk.top, layout.held)
        self._tokens = blocks.order(self._rows.q_idx, self._rows.kv_idx)[0]
        self._registers = {
            each: Variable.of(
                "held", self._read(each, self._walk.top, layout.held, layout.depth(each)).to(self._operand)
            )
            for each in self._trace.sweep.projected(self._graph)
            if (each, False) not in layout.streams
        }

    def begin(self) -> Sequence[Phase]:
        graph, sweep, layout, trace = self._graph, self._sweep, self._layout, self._trace
        if not self._holds:
            self._hold()
        self._audit = None if trace.blocks.keys_held else Audit(trace.variant, self._walk, 0, self.steps)
        if self._audit:
            self._audit.begin(self._rows)
        self._fixed = trace.places.replay(self._rows, known=self._known).invariants(sweep.of_pairs(), self._is_fixed)
        self._carries = {x: Variable.of("carry", dsl.full(0, graph.dtype, layout.held)) for x in sweep.scans(graph)}
        self._maxima: dict[Node, Maximum] = {}
        self._places: dict[Node, Place] = {}
        self._totals: dict[Node | Term, HeldSum] = {}
        for leaf in sweep.reduced:
            if (reduction := graph.reduction(leaf)).kind == "sum":
                self._totals[leaf] = HeldSum(layout)
            elif reduction.kind == "max":
                self._maxima[leaf] = Maximum(layout, reduction.least, graph.largest)
            else:
                self._places[leaf] = Place(layout, reduction.least)
        for term in sweep.terms:
            if term.domain.kind == "pair" and not varies_with(term.place, self._streamed_side):
                self._totals[term] = HeldSum(layout)
        sums: dict[object, _Sum] = {}
        self._crossing: list[tuple[Node, Node, Operand]] = []
        for leaf, parts in sweep.combined.items():
            for addend, rows in parts:
                if rows.domain.side != self._streamed_side:
                    self._crossing.append((leaf, addend.value, rows))
                    continue
                if (key := (leaf, addend.factor, addend.follows)) not in sums:
                    sums[key] = _Sum(leaf, addend, [], Accumulator(layout, rows.domain.width))
                sums[key].parts.append((addend.value, rows))
        self._sums = list(sums.values())
        for top, maximum in self._maxima.items():
            maximum.followers += [each.accumulator for each in self._sums if each.addend.follows is top]
            maximum.followers += [self._totals[leaf] for leaf, addend in sweep.reduced.items() if addend.follows is top]
        return list(self._phases())

    @property
    def _operand(self) -> DType:
        return self._layout.request.dtype("key")

    def _is_fixed(self, node: Node) -> bool:
        """Whether it is the same in every step."""
        waits = not self._sweep.reduced.keys().isdisjoint(self._graph.behind([node]))
        return not varies_with(node, self._streamed_side) and not waits

    def _streams(self, operands: Sequence[Operand], across: bool) -> tuple[str, ...]:
        streams = self._layout.streams
        return tuple(dict.fromkeys(streams[each, across].name for each in operands if (each, across) in streams))

    def _phases(self) -> Iterator[Phase]:
        uses = self._trace.sweep.uses(self._graph)
        skips = len(uses) > 1 and not self._graph.gathers
        needed = {leaf: self._needed(used) if skips else None for leaf, used in uses.items()}
        # A branch must wait for its own product, and so for any before it.
        ordered = sorted(needed, key=lambda leaf: needed[leaf] is None)
        reads = self._streams([each for leaf in ordered for pair in self._graph.pairs(leaf) for each in pair], False)
        yield Phase("project", functools.partial(self._project, {leaf: needed[leaf] for leaf in ordered}), reads=reads)
        yield Phase("weigh", self._weigh, needs=("project",), reads=("rows",) * bool(self._fields))
        for number, each in enumerate(self._sums):
            reads = self._streams([rows for _, rows in each.parts], True)
            yield Phase(f"combine_{number}", functools.partial(self._combine, each), needs=("weigh",), reads=reads)
        if self._crossing:
            reads = self._streams([rows for *_, rows in self._crossing], True)
            yield Phase("cross", self._cross, needs=("project", "weigh"), reads=reads)

    def _needed(self, used: Node) -> tuple[Tile, Tile] | None:
        """The streamed tokens outside which this job discards a dot, if those can be solved for."""
        blocks, walk, held, streamed = self._trace.blocks, self._walk, dsl.symbol("held"), dsl.symbol("streamed")
        predicate = self._trace.places.replay(blocks.at(self._site, held, streamed))(used)
        length = blocks.order(self._site.q_len, self._site.kv_len)[1]
        solved = dsl.intervals(predicate, streamed, length, held, (walk.top, walk.bottom - 1))
        return solved.may if solved.tight and dsl.depends_on(predicate, streamed) else None

    def _project(self, needed: dict[Node, tuple[Tile, Tile] | None], step: Step) -> Pending | None:
        """It waits for its products, so that planes which take turns at it have the matrix units in turn. A step's
        only product is left running, as the next plane's can then queue behind it."""
        self._dots = {leaf: self._dot(leaf, tokens, step) for leaf, tokens in needed.items()}
        self._located = self._locate(step)
        running = [dot for dot in self._dots.values() if isinstance(dot, Pending)]
        if len(running) == 1 and not self._sweep.combined:
            return running[0]
        for dot in running:
            dot.wait()
        return None

    def _dot(self, leaf: Node, needed: tuple[Tile, Tile] | None, step: Step) -> Pending | Tile:
        into = Variable("dot", self._graph.dtype, self._layout.held, self._layout.streamed)
        if needed is None:
            return self._multiply(leaf, into, step)
        first = self._walk.first(step.index)
        into.set(0)
        with dsl.when((first < needed[1]) & (first + self._layout.streamed.size > needed[0])):
            self._multiply(leaf, into, step).wait()
        return into.get()

    def _multiply(self, leaf: Node, into: Variable, step: Step) -> Pending:
        layout = self._layout
        for number, pair in enumerate(self._graph.pairs(leaf)):
            held, streamed = self._trace.blocks.order(*pair)
            left = self._registers[held].get() if held in self._registers else step.tiles[self._stream(held, False)]
            right = step.tiles[self._stream(streamed, False)]
            pending = layout.tile.project(into, left, right, layout.depth(held), accumulate=number > 0)
        return pending

    def _stream(self, operand: Operand, across: bool) -> str:
        return self._layout.streams[operand, across].name

    def _locate(self, step: Step) -> tuple[Site, Replay]:
        """Load what each streamed key brings, while the products run."""
        blocks = self._trace.blocks
        site = blocks.at(self._rows, self._tokens, self._walk.tokens(step.index, self._layout.streamed))
        replay = self._trace.places.replay(site, known=self._known | self._fixed)
        if not blocks.keys_held:  # queries bring more, and keeping it all would spill
            replay.invariants(self._sweep.of_pairs(), lambda node: not varies_with(node, "query"))
        return site, replay

    def _weigh(self, step: Step) -> dict[object, list[Tile]]:
        """Add to the sums that are not products, and give the weights of those that are."""
        (site, replay), sweep, layout, walk = self._located, self._sweep, self._layout, self._walk
        for leaf, dot in self._dots.items():
            replay.bind(leaf, dot.wait() if isinstance(dot, Pending) else dot)
        for place, node in enumerate(self._fields):
            axis = Axis("field", [register(len(self._fields))])
            field = pick(step.tiles["rows"].load(axis, layout.streamed), axis, place)
            replay.bind(node, Variable.of("field", field).get())
        axes, keys, whole_rows = (layout.held, layout.streamed), site.kv_idx.axes[0], sweep.keeps_queries_apart()
        hide = walk.scores(site, step.index, dsl.full(0, self._graph.dtype, *axes), keys, whole_rows=whole_rows).hide
        followed = any(each.followers for each in self._maxima.values())
        if layout.request.target.vendor != "nvidia" or sweep.combined or followed:
            return self._add(site, replay, hide, step)
        # Whole tiles take one straight run, in which exponentials hide the other work. Accumulators leave it no room.
        partial = walk.partial(step.index) | (not whole_rows and walk.top + layout.held.size > walk.bottom)
        rough = sweep.held == "query" and layout.request.dtype("weights").bytes == 2
        exponentials = sweep.exponentials(self._graph) if rough else {}
        for top in dict.fromkeys(exponentials.values()):
            partial |= dsl.any_in_plane(~(abs(replay(top)) < _SMALL))
        with dsl.when(~partial):
            quick = replay.branched()
            for node, top in exponentials.items():
                quick.bind(node, dsl.exp2(quick(top.args[0]) * LOG2_E - quick(top) * LOG2_E))
            self._add(site, quick, lambda tile, _: tile.broadcast(*axes), step)
        with dsl.when(partial):
            self._add(site, replay, hide, step)
        return {}

    def _add(self, site: Site, replay: Replay, hide: Hide, step: Step) -> dict[object, list[Tile]]:
        graph, sweep, keys = self._graph, self._sweep, site.kv_idx.axes[0]
        masked = functools.cache(lambda leaf: hide(replay(sweep.reduced[leaf].value), -math.inf))

        @functools.cache
        def visible(node: Node) -> Tile:
            if (top := stabilised(graph, node)) and top in self._maxima:  # what its maximum saw is masked already
                return dsl.exp(masked(top) - replay(top))
            return hide(replay(node).to(graph.dtype), 0)

        for leaf, carry in self._carries.items():
            tile = visible(leaf.args[0])
            replay.bind(leaf, dsl.running_sum(tile, keys, reverse=True) + carry.get())
            carry.set(carry.get() + dsl.reduce_sum(tile, keys))
        for leaf, extreme in (self._places | self._maxima).items():
            extreme.observe(masked(leaf), site.kv_idx)
        for leaf, maximum in self._maxima.items():
            replay.bind(leaf, maximum.reference.get())
        for holds, message in sweep.checks:
            with dsl.when(dsl.any_in_plane(~replay(holds)), rare=True):
                dsl.check(hide(dsl.where(replay(holds), 0.0, 1.0).to(graph.dtype), 0) == 0, message)
        for what, total in self._totals.items():
            total.add(visible(what.value if isinstance(what, Term) else sweep.reduced[what].value))
        for term in (each for each in sweep.terms if each.domain.kind == "pair" and each not in self._totals):
            self._trace.places.write(term, visible(term.value), replay, True)
        weights: dict[object, list[Tile]] = {"crossing": [visible(value) for _, value, _ in self._crossing]}
        for each in self._sums:
            weights[each] = each.accumulator.rounded([visible(value) for value, _ in each.parts], step.index)
        return weights

    def _combine(self, summed: _Sum, step: Step) -> Pending:
        layout, into = self._layout, summed.accumulator.recent
        for weights, (_, rows) in zip(step.results["weigh"][summed], summed.parts, strict=True):
            pending = layout.tile.combine(into, weights, step.tiles[self._stream(rows, True)], layout.streamed)
        return pending

    def _cross(self, step: Step) -> None:
        """Sum over the held queries, and add that to each streamed key's total."""
        trace, layout, weights = self._trace, self._layout, step.results["weigh"]["crossing"]
        leaves = dict.fromkeys(leaf for leaf, *_ in self._crossing)
        scales = {
            leaf: crossing_scale(
                layout, [x for x, part in zip(weights, self._crossing, strict=True) if part[0] is leaf]
            )
            for leaf in leaves
        }
        slot = trace.turn.slot
        trace.turn.advance()
        for buffer, tile, (leaf, *_) in zip(trace.factors, weights, self._crossing, strict=True):
            buffer[slot].store((tile * scales[leaf]).to(layout.request.dtype("weights")))
        dsl.barrier()
        for term in (each for each in self._sweep.terms if each.domain.side == "key"):
            used, found = self._graph.behind([term.value]), dict[Node, Tile]()
            for buffer, crossing, (leaf, _, rows) in zip(trace.factors, layout.crossings, self._crossing, strict=True):
                if leaf in used:
                    into = Variable("crossed", layout.request.dtype("accumulator"), crossing.tokens, crossing.width)
                    partner = step.tiles[self._stream(rows, True)]
                    tile = layout.tile.combine(into, buffer[slot], partner, crossing.summed, accumulate=False).wait()
                    found[leaf], axes = found.get(leaf, 0) + tile * (1 / scales[leaf]), tile.axes
            token = self._walk.keys_at(self._walk.first(step.index) + dsl.iota(axes[0]))
            self._write_elements(term, self._site.at(kv_idx=token), token < self._site.kv_len, axes[1], found)

    def _write_elements(self, term: Term, site: Site, own: Tile, columns: Axis, known: dict[Node, Tile]) -> None:
        column = dsl.iota(columns)
        replay = self._trace.places.replay(site, column, known)
        value = replay(term.value).broadcast(*(site.q_idx if site.kv_idx is None else site.kv_idx).axes, columns)
        behind = self._graph.behind([term.value])
        sums = [known[leaf] == 0 for leaf in behind if leaf in self._sweep.combined] if self._reads_rows(behind) else []
        if sums:  # a token that meets no other may hold NaN, and so may a reader's slopes there
            value = dsl.where(functools.reduce(operator.and_, sums), 0, value)
        self._trace.places.write(term, value, replay, own & (column < term.domain.width))

    def _reads_rows(self, nodes: Sequence[Node]) -> bool:
        return any(x.op == "load" and x.attrs["tensor"].name in ("query", "key", "value") for x in nodes)

    def _reduced(self) -> tuple[Replay, dict[Node, Tile], Callable[..., Tile]]:
        """The graph at the held tokens, the reductions that it now knows, and what finishes any other sum."""
        failed = self._audit.failed(self._layout.streamed) if self._audit else dsl.failed()
        replay, found = self._trace.places.replay(self._rows, known=self._known), dict[Node, Tile]()

        def finished(total: Tile, factor: Node | None = None) -> Tile:
            """A row that sees no key may have any factor."""
            total = total if factor is None else dsl.where(total == 0, 0, total * replay(factor))
            return dsl.where(failed, math.nan, total) if total.dtype.is_float else total

        for leaf, addend in self._sweep.reduced.items():
            found[leaf] = finished(
                (self._maxima.get(leaf) or self._places.get(leaf) or self._totals[leaf]).total(), addend.factor
            )
            replay.bind(leaf, found[leaf])
        return replay, found, finished

    def finish(self) -> None:
        graph, sweep, layout, places = self._graph, self._sweep, self._layout, self._trace.places
        replay, found, finished = self._reduced()
        for leaf in (each for each in sweep.reduced if each in graph.guesses):
            guess, trusted = map(replay, graph.guesses[leaf])
            found[leaf] = dsl.where(trusted, guess, found[leaf])
        places.keep(self._rows, found)
        for each in self._sums:
            found[each.leaf] = found.get(each.leaf, 0) + finished(each.accumulator.total(), each.addend.factor)
        for leaf, (load, factor, _) in sweep.recalled:
            column = dsl.iota(layout.width(sweep.combined[leaf][0][1].domain.width))
            found[leaf] += finished(places.replay(self._rows, column)(load).to(graph.dtype), factor)
        own = self._tokens < self._walk.bottom
        for term in sweep.terms:
            if term in self._totals:
                places.write(term, finished(self._totals[term].total()), replay, own)
            elif term.domain.kind == "row":
                places.write(term, replay(term.value).broadcast(layout.held), replay, own)
            elif term.domain.kind == "element" and term.domain.side != self._streamed_side:
                self._write_elements(term, self._rows, own, layout.width(term.domain.width), found)
