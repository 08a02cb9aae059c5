"""One pass over the pairs, and what it must multiply."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import attrs

from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.dsl.pairs.graph import KEY, QUERY, Check, Dot, Graph, Operand, Root, Scan, Term
from attnkit.dsl.pairs.patterns import stabilised
from attnkit.dsl.tile import Tile, as_tile


class Addend(NamedTuple):
    """What a sweep sums. A row's sum is then multiplied by `factor`, which may use that same sweep's reductions."""

    value: Node
    factor: Node | None = None
    follows: Node | None = None
    """A maximum that the sweep is still finding. The value is proportional to exp(-maximum), so sums are rescaled."""


class Search(NamedTuple):
    """Each step of a root's search makes the `rounds` in turn."""

    leaf: Node
    root: Root
    rounds: Sequence[Sweep]
    thresholded: Node | None
    """If the keys count only through one value, and only where that is high: this value."""


@attrs.frozen(kw_only=True, eq=False)
class Sweep:
    """One kernel's work. It meets no pair if it holds no side."""

    held: Literal["query", "key"] | None
    reduced: Mapping[Node, Addend] = attrs.Factory(dict)
    combined: Mapping[Node, Sequence[tuple[Addend, Operand]]] = attrs.Factory(dict)
    recalled: Sequence[tuple[Node, Addend]] = ()
    """Further addends of its combinations. Their values are loads, of sums that an earlier program found."""
    terms: Sequence[Term] = ()
    checks: Sequence[Check] = ()
    search: Search | None = None
    """If it seeks a root. It then has the reductions of all the search's rounds."""
    needless: Node | None = None
    """The rows for which it may skip every pair."""

    def of_pairs(self) -> list[Node]:
        """What is computed for each pair."""
        summed = [*self.reduced.values(), *(addend for parts in self.combined.values() for addend, _ in parts)]
        terms = [term.value for term in self.terms if term.domain.kind == "pair"]
        return [*(each.value for each in summed), *terms, *(each.holds for each in self.checks)]

    def _leaves(self, graph: Graph, kind: type) -> list[Node]:
        def args(node: Node) -> Sequence[Node]:
            return node.args if isinstance(graph.definitions.get(node), Scan | None) else ()

        places = [term.place for term in self.terms if term.domain.kind == "pair"]
        return [
            x for x in ir.ancestors([*self.of_pairs(), *places], args) if isinstance(graph.definitions.get(x), kind)
        ]

    def dots(self, graph: Graph) -> list[Node]:
        return self._leaves(graph, Dot)

    def uses(self, graph: Graph) -> dict[Node, Node]:
        """For each dot, a predicate of the coordinates outside which every `where` discards it."""
        roots = [*self.of_pairs(), *(leaf.args[0] for leaf in self.scans(graph))]
        roots += [term.place for term in self.terms if term.domain.kind == "pair"]
        with graph.open():
            used = dict.fromkeys(roots, as_tile(True))
            for node in reversed(graph.behind(roots)):
                picks = node.op == "select" and graph.definitions.keys().isdisjoint(graph.behind(node.args[:1]))
                for place, arg in enumerate(() if node in graph.definitions else node.args):
                    here = used[node]
                    if picks and place:
                        here = here & (Tile(node.args[0]) if place == 1 else ~Tile(node.args[0]))
                    used[arg] = used[arg] | here if arg in used and used[arg]._node is not here._node else here
        return {leaf: used[leaf]._node for leaf in self.dots(graph)}

    def scans(self, graph: Graph) -> list[Node]:
        """Each after those that it needs."""
        return self._leaves(graph, Scan)

    def exponentials(self, graph: Graph) -> dict[Node, Node]:
        """Each exp(x - max x) that it computes, and that maximum."""
        found = {node: stabilised(graph, node) for node in graph.behind(self.of_pairs()) if node.op == "exp2"}
        return {node: top for node, top in found.items() if top}

    def keeps_queries_apart(self) -> bool:
        """Whether nothing comes of a query but its own results: it is neither checked, nor summed with others."""
        across = any(rows.domain.side == "query" for rows in self.partners())
        return self.held == "query" and not (self.checks or across or any(x.domain.kind == "pair" for x in self.terms))

    def fields(self, graph: Graph) -> list[Node]:
        """If it holds keys, the numbers that each query brings along: whatever follows from its row's reductions."""
        behind = graph.behind(self.of_pairs()) if self.held == "key" else []
        used = (arg for node in behind if KEY in node.axes and node not in graph.definitions for arg in node.args)
        of_rows = (each for each in dict.fromkeys(used) if each.axes == (QUERY,) and each.dtype is graph.dtype)
        return [each for each in of_rows if not graph.definitions.keys().isdisjoint(graph.behind([each]))]

    def projected(self, graph: Graph) -> list[Operand]:
        """The operands of its dots."""
        return [*dict.fromkeys(each for leaf in self.dots(graph) for pair in graph.pairs(leaf) for each in pair)]

    def partners(self) -> list[Operand]:
        """The operand of each product that combines rows."""
        return [rows for parts in self.combined.values() for _, rows in parts]

    def halves(self, graph: Graph) -> tuple[Sweep, Sweep] | None:
        """The same work as two sweeps with fewer accumulators each, if it can be divided."""
        uses = {term: self.combined.keys() & graph.behind([term.value]) for term in self.terms}
        moved = next((leaves for leaves in reversed(uses.values()) if leaves), set())
        later = [term for term in self.terms if uses[term] and uses[term] <= moved]
        first = [term for term in self.terms if term not in later]
        if not later or not (self.reduced or first):
            return None

        def with_terms(sweep: Sweep, terms: Sequence[Term]) -> Sweep:
            combined = {leaf: parts for leaf, parts in self.combined.items() if any(leaf in uses[x] for x in terms)}
            recalled = [each for each in self.recalled if each[0] in combined]
            return attrs.evolve(sweep, combined=combined, recalled=recalled, terms=terms)

        return with_terms(self, first), with_terms(Sweep(held=self.held), later)
