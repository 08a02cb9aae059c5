"""Tangents and cotangents through a graph's products and reductions. Both are again made of those."""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from attnkit.dsl import elementwise, ir
from attnkit.dsl.builder import fail
from attnkit.dsl.derivatives import differentiable_operands, slopes_of
from attnkit.dsl.functions import full, maximum, where
from attnkit.dsl.ir import Node
from attnkit.dsl.pairs.graph import (
    COLUMN,
    KEY,
    PAIRS,
    ROWS,
    Combination,
    Domain,
    Dot,
    Graph,
    Operand,
    Reduction,
    Root,
    Scan,
)
from attnkit.dsl.tile import Tile

_EXACT = frozenset({"add", "sub", "neg", "select", "cast", "abs", "max", "min"})
"""They turn no zero into a NaN."""


def _sources(graph: Graph, node: Node) -> Sequence[Node]:
    """What a gradient flows on to."""
    match graph.definitions.get(node):
        case None:
            rule = graph.builder.rules.get(node)
            if rule and node.op == "identity" and node.args[0] not in rule.operands:
                graph.builder.rules.setdefault(node.args[0], rule)  # its slopes are made from that, and need slopes too
            return differentiable_operands(node)
        case Root() as root:
            inner = _between(graph, node, root.function)
            return [each for part in inner for each in _sources(graph, part) if each not in inner and each is not node]
        case _:
            return node.args if node.dtype.is_float else ()


def _between(graph: Graph, start: Node, end: Node) -> list[Node]:
    """The nodes through which one differentiably depends on another, each after its sources."""
    reached = {start: None}
    for node in ir.ancestors([end], lambda node: () if node is start else _sources(graph, node)):
        if node is not start and any(each in reached for each in _sources(graph, node)):
            reached[node] = None
    return list(reached)[1:]


def active_nodes(graph: Graph, ends: Iterable[Node], tensors: Collection[str]) -> list[Node]:
    """Those between the loads of some tensors and the ends."""
    active: dict[Node, None] = {}
    for node in ir.ancestors(ends, functools.partial(_sources, graph)):
        if isinstance(root := graph.definitions.get(node), Root) and root.slope is None:
            raise fail(
                "a gradient is required of this root, but its function has no slope. Detach the root.", root.origin
            )
        wanted = node.op == "load" and node.attrs["tensor"].name in tensors
        if wanted or any(each in active for each in _sources(graph, node)):
            active[node] = None
    return list(active)


def _times_slopes(node: Node, factor: Tile, sources: Collection[Node]) -> Iterator[tuple[Node, Tile]]:
    """A row that sees no key may have infinite slopes. Nothing flows through it, and nothing must come of that."""
    of_row = KEY not in node.axes and COLUMN not in node.axes and node.op not in _EXACT
    for source, product in slopes_of(node, factor.to(elementwise.computed_as(node.dtype)), sources):
        guarded = of_row and product._node is not factor._node
        yield source, where((factor == 0) & ~(abs(product) < math.inf), 0, product) if guarded else product


def _at_maximum(graph: Graph, reduction: Reduction, value: Tile) -> Tile:
    """By its index, since another kernel's products may differ in their last bit."""
    chosen = graph.kv_idx == graph.reduce("argmax", Tile(reduction.value), reduction.least)
    return where(chosen, value / maximum(graph.reduce("sum", chosen), 1) if graph.repeats else value, 0)


def _over_slope(root: Root, value: Tile) -> Tile:
    assert root.slope is not None
    slope = Tile(root.slope)
    return where(slope == 0, 0, -value / where(slope == 0, 1, slope))


def push_forward(graph: Graph, nodes: Iterable[Node], tangents: dict[Node, Tile]) -> dict[Node, Tile]:
    """Add the tangents of these nodes, which are in order, to those that are given."""

    def moved(operand: Operand) -> list[Operand]:
        return [graph.operand(tangents[operand.value], operand.domain)] if operand.value in tangents else []

    for node in (each for each in nodes if each not in tangents):
        match graph.definitions.get(node):
            case Dot(pairs):
                of_queries = [(each, key) for query, key in pairs for each in moved(query)]
                tangent = graph.dot(*of_queries, *((query, each) for query, key in pairs for each in moved(key)))
            case Combination(domain, parts):
                of_weights = [(tangents[weights], rows) for weights, rows in parts if weights in tangents]
                of_rows = [(Tile(weights), each) for weights, rows in parts for each in moved(rows)]
                tangent = graph.combination(domain, of_weights + of_rows)
            case Reduction(kind, value) as reduction:
                summed = tangents[value] if kind == "sum" else _at_maximum(graph, reduction, tangents[value])
                tangent = graph.reduce("sum", summed)
            case Scan(value):
                tangent = graph.later(tangents[value])
            case Root(function) as root:
                inner = _between(graph, node, function)
                tangent = _over_slope(root, _push_through(graph, inner, {**tangents})[function])
            case _:
                sources = dict.fromkeys(each for each in differentiable_operands(node) if each in tangents)
                products = [product for each in sources for _, product in _times_slopes(node, tangents[each], [each])]
                tangent = functools.reduce(operator.add, products)
        tangents[node] = tangent
    return tangents


def _push_through(graph: Graph, nodes: Iterable[Node], tangents: dict[Node, Tile]) -> dict[Node, Tile]:
    """The same, for nodes of which only some are reached."""
    for node in nodes:
        if any(each in tangents for each in _sources(graph, node)):
            push_forward(graph, [node], tangents)
    return tangents


def slope_of(graph: Graph, function: Tile, argument: Tile) -> Tile | None:
    """The derivative of one number of each row by another, or None if it has none."""
    nodes = _between(graph, argument._node, function._node)
    return push_forward(graph, nodes, {argument._node: full(1, graph.dtype)}).get(function._node)


class Reverse:
    """Gathers the cotangents of the `active` nodes. `deliver` is given those of loads."""

    def __init__(self, graph: Graph, active: Collection[Node], deliver: Callable[[Node, Tile, Domain], None]) -> None:
        self._graph, self._active, self._deliver = graph, active, deliver
        self._totals: dict[Node, dict[Domain, Tile]] = defaultdict(dict)
        # Products are gathered first, so that all of one node's share an accumulator.
        self._dots: dict[Node, list[tuple[Operand, Operand]]] = defaultdict(list)
        self._parts: dict[Node, dict[Domain, dict[Operand, Tile]]] = defaultdict(lambda: defaultdict(dict))

    def add(self, node: Node, cotangent: Tile, domain: Domain) -> None:
        if node in self._active:
            totals = self._totals[node]
            totals[domain] = totals[domain] + cotangent if domain in totals else cotangent

    def run(self, nodes: Sequence[Node]) -> None:
        """Pull back through these nodes, which are in order."""
        for node in reversed(nodes):
            for domain, cotangent in self._collect(node).items():
                self._pull(node, cotangent, domain)

    def _collect(self, node: Node) -> dict[Domain, Tile]:
        graph, totals = self._graph, self._totals[node]
        if pairs := self._dots.pop(node, None):
            self.add(node, graph.dot(*pairs), PAIRS)
        for domain, parts in self._parts.pop(node, {}).items():
            self.add(node, graph.combination(domain, [(weights, rows) for rows, weights in parts.items()]), domain)
        if PAIRS in totals and KEY not in node.axes:
            self.add(node, graph.reduce("sum", totals.pop(PAIRS)), ROWS)
        return self._totals.pop(node)

    def _weigh(self, operand: Operand, weights: Tile, other: Operand) -> None:
        if operand.value in self._active:
            parts = self._parts[operand.value][operand.domain]
            parts[other] = parts[other] + weights if other in parts else weights

    def _pull(self, node: Node, cotangent: Tile, domain: Domain) -> None:
        graph = self._graph
        match graph.definitions.get(node):
            case Dot(pairs):
                for query, key in pairs:
                    self._weigh(query, cotangent, key)
                    self._weigh(key, cotangent, query)
            case Combination(_, parts):
                own = graph.operand(cotangent, domain)
                for weights, rows in parts:
                    self._weigh(rows, Tile(weights), own)
                    if weights in self._active:
                        self._dots[weights].append((own, rows) if domain.side == "query" else (rows, own))
            case Reduction(kind, value) as reduction:
                self.add(value, cotangent if kind == "sum" else _at_maximum(graph, reduction, cotangent), PAIRS)
            case Scan(value):
                self.add(value, graph.earlier(cotangent), PAIRS)
            case Root(function) as root:  # the solution is differentiated, and not the search for it
                inner = _between(graph, node, function)
                held = Reverse(graph, {*inner, *self._active} - {node}, self._deliver)
                held.add(function, _over_slope(root, cotangent), ROWS)
                held.run(inner)
                for source in dict.fromkeys(_sources(graph, node)):
                    for kind_of_sum, total in held._collect(source).items():
                        self.add(source, total, kind_of_sum)
            case _ if node.op == "load":
                self._deliver(node, cotangent, domain)
            case _:
                for source, product in _times_slopes(node, cotangent, self._active):
                    self.add(source, product, domain)
