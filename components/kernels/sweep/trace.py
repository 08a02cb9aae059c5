"""Traces a blueprint's mathematics, once, into programs over the pairs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from attnkit import dsl
from attnkit.blueprint import Blueprint
from attnkit.blueprint.blueprint import row_program_of
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.kernels.sweep.mixtures import mixed_products
from attnkit.components.readers.sequences import Side, side_of
from attnkit.components.state.softmax import Softmax
from attnkit.dsl import Tile
from attnkit.dsl.pairs import (
    KEY,
    PAIRS,
    ROWS,
    Domain,
    Graph,
    Node,
    Operand,
    Predicate,
    Program,
    Term,
    exponent_of,
    is_proportional,
    is_same,
    shifted,
    softmax_in,
    without_nan,
)
from attnkit.targets import DType
from attnkit.traits import InvalidConfig, Request, Row, Site, StateMembers, Statistic, Unavailable
from attnkit.traits.row import call_with_coordinates

_BUCKETS_IN_REGISTERS = 16
_MOST_MAXIMA = 128
_TRUSTED_LSE = 64
"""Above it, an LSE's own rounding would show in the weights."""


def statistic_name(number: int, statistic: Statistic) -> str:
    """That of its tensor in kernels."""
    return f"{statistic.kind[:3]}_statistic_{number}"


class Further(NamedTuple):
    """A product beyond the first."""

    head_dim: int
    shared: tuple[bool, bool]
    """Whether its queries, and its keys, have fewer heads than the call."""


@attrs.frozen(kw_only=True)
class Asked:
    """What a call wants, and what its programs know of it beyond its signature."""

    output: bool = False
    lse: bool = False
    statistics: bool = False
    weights: bool = False
    hinted: bool = False
    """Whether a tensor "known_lse" is at hand, with the LSE that the usual kernels found."""
    grouped: bool = False
    further: tuple[Further, ...] = ()
    own_scales: bool = False
    """Whether each product is scaled by its own head size."""


class TracedPairs:
    """`program` gives what was asked for. If there is a `writer`, that turns its "attended" into the output."""

    program: Program

    def __init__(self, blueprint: Blueprint, request: Request, asked: Asked) -> None:
        self.request, self.asked, self.graph = request, asked, Graph(request.target, request.dtype("scores"))
        self.graph.gathers = request.signature.selected
        self.graph.repeats = request.signature.selected and not request.signature.selection.as_sets
        self.writer: Program | None = None
        self.tallies = True
        """Whether each statistic is one that `Tallying` can keep."""
        self.is_softmax = False
        """Whether the weights are the softmax of an expression that has no reductions."""
        self.mixes: tuple[int, ...] = ()
        """If the usual kernels can find the output as a mixture of softmaxes: which product each takes."""
        with self.graph.open():
            variant = Variant(blueprint, request)
            if not asked.grouped:
                variant.sequences.group = dsl.full(1, DType.int32)
            site = variant.site(self.graph.b, self.graph.h).at(q_idx=self.graph.q_idx, kv_idx=self.graph.kv_idx)
            self.graph.lengths = site.q_len, site.kv_len
            with self.graph.checking() as checks:
                visible = site.visible(blueprint.mask)
            self.mask = None if blueprint.mask is None else Predicate(self.graph, visible, checks)
            _Tracer(self, variant, site).trace()

    def code(self) -> tuple[list[Node], list[Node]]:
        """All the nodes, and those that are results."""
        terms = [*self.program.terms, *(self.writer.terms if self.writer else ())]
        results = [*(node for term in terms for node in term[:2]), *([self.mask.visible] if self.mask else [])]
        return self.graph.builder.kernel.body, results

    @functools.cached_property
    def ignores_sequence(self) -> bool:
        """Whether `b` does nothing but address the tensors, so that any batches can be joined into one."""
        values = [term.value for each in (self.program, self.writer) if each for term in each.terms]
        return not self.graph.reads(self.graph.b, [*values, *([self.mask.visible] if self.mask else [])])


class _Tracer:
    def __init__(self, traced: TracedPairs, variant: Variant, site: Site) -> None:
        self._traced, self._graph, self._asked = traced, traced.graph, traced.asked
        self._variant, self._sequences, self._site = variant, variant.sequences, site
        self._row = Row(traced.graph, site)

    def trace(self) -> None:
        graph, variant, asked, site = self._graph, self._variant, self._asked, self._site
        operands = [self._operand(role) for role in ("query", "key", "value")[: 2 + asked.output]]
        products = [graph.dot((operands[0], operands[1])) * variant.gain("query", site) * variant.gain("key", site)]
        products += [self._further(number, each) for number, each in enumerate(asked.further, 1)]
        with graph.checking() as checks:
            score = self._score([each * variant.scale for each in products])
            weight, lse = self._weights(score)
        program, plain = row_program_of(variant.blueprint), not (variant.has_writer or variant.dropout)
        # A mixture's hooks give the program stand-ins for keys and products, so those must not be checked.
        plain &= not variant.blueprint.score and all(KEY not in each.holds.axes for each in checks)
        if asked.further and asked.output and program is not None and plain:
            self._traced.mixes = mixed_products(graph, site, program, score)
        with graph.checking() as of_statistics:
            terms = [*self._statistics(weight, score)] if asked.statistics else []
        if asked.lse:
            terms.append(Term.of(self._of_rows("lse"), lse, ROWS))
        if asked.weights:
            terms.append(Term.of(self._of_pairs("weights"), weight, PAIRS))
        if asked.output:
            domain, name = Domain("element", "query", operands[2].domain.width), "attended"
            attended = graph.combination(domain, [(variant.apply_dropout(site, weight), operands[2])])
            place = self._of_elements(name if variant.has_writer else "output")
            terms.append(Term.of(place, attended * variant.gain("value", site), domain))
            if not variant.has_writer and not variant.dropout and dsl.known(variant.gain("value", site)) == 1:
                graph.recall(weight, operands[2], self._of_elements("known_output"))
            if variant.has_writer:
                with graph.checking() as of_writer:
                    written = variant.written(site.at(kv_idx=None), place.to(graph.dtype), graph.q_idx, graph.column)
                self._traced.writer = Program(graph, [Term.of(self._of_elements("output"), written, domain)], of_writer)
        self._traced.program = Program(graph, terms, checks + of_statistics)
        self._traced.tallies &= not of_statistics and program is None

    def _token(self, side: Side) -> Tile:
        return self._graph.q_idx if side == "query" else self._graph.kv_idx

    def _operand(self, role: str) -> Operand:
        graph, variant, side = self._graph, self._variant, side_of(role)
        with graph.checking() as checks:
            value = variant.read_at(role, self._site, self._token(side), graph.column)
        if variant.verbatim(role):
            graph.box(value, once=side == "query" or not self._asked.grouped)
        return graph.checked_operand(value, Domain("element", side, variant.columns(role)), checks)

    def _further(self, number: int, product: Further) -> Tile:
        graph, sequences, operands = self._graph, self._sequences, []
        if not (self._variant.verbatim("query") and self._variant.verbatim("key")):
            raise Unavailable("q, k: several products take tensors as they are, with no reader. Apply it beforehand.")
        for side, shared in zip(("query", "key"), product.shared, strict=True):
            tensor = sequences.declare(name := f"{side}{number}", product.head_dim)
            h = graph.h // dsl.maximum(sequences.heads // dsl.maximum(tensor.size(1), 1), 1) if shared else graph.h
            value = sequences.load(name, graph.b, h, self._token(side_of(side)), graph.column)
            graph.box(value, once=not shared)
            operands.append(graph.operand(value, Domain("element", side_of(side), product.head_dim)))
        ratio = self._variant.columns("query") / product.head_dim if self._asked.own_scales else 1
        return graph.dot((operands[0], operands[1])) * math.sqrt(ratio)

    def _score(self, products: Sequence[Tile]) -> Any:
        """One score, or a tuple for a row program. Each is rounded before anything is subtracted from it."""
        site, blueprint = self._site, self._variant.blueprint
        score: Any = tuple(products) if len(products) > 1 else products[0]
        for modify in blueprint.score:
            score = site.call(modify, score, site.b, site.h, site.q_idx, site.kv_idx)
            score = (
                tuple(self._float(modify, x) for x in score) if isinstance(score, tuple) else self._float(modify, score)
            )
        if isinstance(score, tuple) and row_program_of(blueprint) is not None:
            return tuple(map(dsl.watch, score))
        return dsl.watch(functools.reduce(operator.add, score) if isinstance(score, tuple) else score)

    def _float(self, hook: object, value: Any) -> Tile:
        if value is None or isinstance(value, tuple):
            raise InvalidConfig(f"{hook!r} returned {value!r}. It must return one value for each key.")
        return dsl.as_tile(value).to(self._graph.dtype)

    def _weights(self, score: Any) -> tuple[Tile, Any]:
        graph, blueprint, lse = self._graph, self._variant.blueprint, None
        if (program := row_program_of(blueprint)) is not None:
            weight = self._float(program, call_with_coordinates(self._site, program, score, self._row))
            written, weight = graph.reductions(), shifted(graph, weight)
        elif program := StateMembers.of(state := blueprint.state or Softmax()).row_program:
            weight, lse = program(score, self._row)
            written = graph.reductions()
        else:
            raise Unavailable(
                "state: statistics, several products, transforms and further derivatives need the weights of "
                f"{state!r} as a row program. Derive it from Normaliser, or give it a `row_program`."
            )
        found = softmax_in(graph, weight)
        if found and lse is None:
            lse = Tile(found[0]).detach() + dsl.log(Tile(found[1]))
        if lse is None and self._asked.lse:
            raise Unavailable("return_lse: this attention's state has no LSE. Leave it out, or use Softmax.")
        bare = len(written) == 1 and all(exponent_of(Tile(x)) is not None for leaf in written for x in leaf.args)
        self._traced.is_softmax = found is not None and (written == set(found) or bare)
        if found and self._asked.hinted:
            known = self._sequences.read(self._rows("known_lse"), "query", graph.b, graph.h, graph.q_idx)
            trusted = (abs(known) < _TRUSTED_LSE) | (graph.q_idx >= self._site.q_len)
            graph.guess(found, (known, dsl.full(1, graph.dtype)), trusted)
        return weight, lse

    def _rows(self, name: str, size: int | None = None) -> dsl.Tensor:
        return dsl.Tensor(name, self._graph.dtype, [None] * 3 + [size] * (size is not None))

    def _of_elements(self, name: str) -> Tile:
        graph = self._graph
        self._sequences.declare(name, self._variant.columns("output"))
        return graph.box(self._sequences.load(name, graph.b, graph.h, graph.q_idx, graph.column), once=True)

    def _of_rows(self, name: str) -> Tile:
        graph = self._graph
        return graph.box(self._sequences.read(self._rows(name), "query", graph.b, graph.h, graph.q_idx), once=True)

    def _key_place(self) -> tuple[dsl.Value, Tile]:
        """Packed keys are counted as they lie, and cached ones from their sequence's start."""
        graph = self._graph
        return (
            self._sequences.place("key", graph.b, graph.kv_idx)
            if self._sequences.packed("key")
            else (graph.b, graph.kv_idx)
        )

    def _of_pairs(self, name: str) -> Tile:
        graph, tensor = self._graph, dsl.Tensor(name, self._variant.request.signature.dtype, [None] * 4)
        outer, row = self._sequences.place("query", graph.b, graph.q_idx)
        load = tensor.load(outer, graph.h, row, self._key_place()[1], where=self._variant.inside(self._site))
        return graph.box(load, once=True)

    def _statistics(self, weight: Tile, score: Any) -> Iterator[Term]:
        site = self._site
        for number, statistic in enumerate(self._variant.blueprint.statistics):
            value = statistic.value(site, watched := without_nan(weight), score)
            if statistic.kind == "row_max":
                self._traced.tallies &= statistic.size is None and is_same(value, score)
            else:
                linear = statistic.kind == "row_sum" and is_proportional(value, watched)
                self._traced.tallies &= linear and statistic.size is None
            yield from self._terms(self._rows(statistic_name(number, statistic), statistic.size), statistic, value)

    def _terms(self, tensor: dsl.Tensor, statistic: Statistic, value: Tile) -> Iterator[Term]:
        graph, site, row = self._graph, self._site, self._row

        def place(*bucket: dsl.Value) -> Tile:
            if statistic.kind != "key_sum":
                return self._sequences.read(tensor, "query", site.b, site.h, site.q_idx, *bucket)
            outer, key = self._key_place()
            return tensor.load(outer, site.h, key, *bucket, where=site.kv_idx < site.kv_len)

        def term(within: dsl.Value, *bucket: int) -> Term:
            if statistic.kind == "key_sum":
                return Term.of(place(*bucket), dsl.where(within, value, 0), PAIRS)
            if statistic.kind == "row_sum":
                total = row.sum(dsl.where(within, value, 0))
            else:  # a NaN shows, as it does in the output
                total = row.max(dsl.where(within, value, -math.inf))
                total = total + row.sum(dsl.where((value != value) & within, math.nan, 0.0))
            return Term.of(graph.box(place(*bucket), once=True), total, ROWS)

        if statistic.bucket is None or statistic.size is None:
            yield term(True)
            return
        index = dsl.as_tile(site.call(statistic.bucket, site.b, site.h, site.q_idx, site.kv_idx))
        if index.dtype.is_float:
            raise InvalidConfig(f"statistics: the buckets of {statistic.name!r} must be integers; got {index.dtype}.")
        index = index.to(DType.int64)
        message = f"statistics: a bucket of {statistic.name!r} is not from 0 to {statistic.size - 1}."
        dsl.check((index >= 0) & (index < statistic.size), message)
        index = dsl.minimum(dsl.maximum(index, 0), statistic.size - 1).to(DType.int32)
        if statistic.kind == "row_max" and statistic.size > _MOST_MAXIMA:
            raise Unavailable(f"statistics: a RowMax has at most {_MOST_MAXIMA} buckets; got {statistic.size}.")
        if statistic.kind == "row_max" or statistic.size <= _BUCKETS_IN_REGISTERS:
            yield from (term(index == each, each) for each in range(statistic.size))
        else:
            yield Term.of(place(index), value, PAIRS)
