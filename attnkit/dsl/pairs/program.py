"""A program: what it adds to which tensors. Its tangent and its pullback are programs too."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.dsl.pairs.derivatives import Reverse, active_nodes, push_forward
from attnkit.dsl.pairs.graph import Check, Combination, Domain, Dot, Graph, Term
from attnkit.dsl.pairs.replay import alike
from attnkit.dsl.tile import Tile


class Program:
    """`order` counts how often the first program has been differentiated to give this one."""

    def __init__(self, graph: Graph, terms: Iterable[Term], checks: Sequence[Check] = (), order: int = 0) -> None:
        self.graph, self.terms, self.checks, self.order = graph, tuple(terms), tuple(checks), order
        self.outputs: dict[str, ir.TensorSpec] = {term.tensor.name: term.tensor for term in self.terms}
        self._derived: dict[tuple[frozenset[str], ...], Program] = {}

    def stores(self, name: str) -> bool:
        """Whether each element of an output has at most one addend, so that it can simply be stored."""
        places = [term.place for term in self.terms if term.tensor.name == name]
        return len(set(places)) == len(places) and all(self.graph.boxes.get(each) for each in places)

    def columns(self) -> int:
        """The multiplications for each pair, if every product were done once."""
        leaves = [*map(self.graph.definitions.get, ir.ancestors(term.value for term in self.terms))]
        projected = [query for each in leaves if isinstance(each, Dot) for query, _ in each.pairs]
        combined = [rows for each in leaves if isinstance(each, Combination) for _, rows in each.parts]
        return sum(each.domain.width for each in (*projected, *combined))

    def tangent_of(self, name: str) -> str:
        """What `tangent` calls that of an input or an output."""
        return f"t{self.order}_{name}"

    def gradient_of(self, name: str) -> str:
        """What `pullback` calls that of an input or an output."""
        return f"d{self.order}_{name}"

    def tangent(self, given: frozenset[str]) -> Program:
        """From the tangents of some inputs, those of the outputs that depend on them."""
        graph = self.graph
        with graph.open():
            if (given,) not in self._derived:
                nodes = active_nodes(graph, [term.value for term in self.terms], given)
                tangents = {x: Tile(self._beside(x, self.tangent_of)) for x in nodes if x.op == "load"}
                push_forward(graph, nodes, tangents)
                terms = [
                    Term(self._beside(place, self.tangent_of), tangents[value]._node, domain)
                    for place, value, domain in self.terms
                    if value in tangents
                ]
                self._derived[given,] = Program(graph, terms, order=self.order + 1)
            return self._derived[given,]

    def pullback(self, given: frozenset[str], wanted: frozenset[str]) -> Program:
        """From the gradients of some outputs, those of the `wanted` inputs on which these depend."""
        graph, found = self.graph, list[Term]()

        def deliver(load: Node, gradient: Tile, domain: Domain) -> None:
            found.append(Term(self._beside(load, self.gradient_of), gradient._node, domain))

        with graph.open():
            if (given, wanted) not in self._derived:
                terms = [term for term in self.terms if term.tensor.name in given]
                nodes = active_nodes(graph, [term.value for term in terms], wanted)
                reverse = Reverse(graph, set(nodes), deliver)
                for place, value, domain in terms:
                    reverse.add(value, Tile(self._beside(place, self.gradient_of)).to(graph.dtype), domain)
                reverse.run(nodes)
                self._derived[given, wanted] = Program(graph, found, order=self.order + 1)
            return self._derived[given, wanted]

    def _beside(self, load: Node, rename: Callable[[str], str]) -> Node:
        return alike(self.graph, load, rename(load.attrs["tensor"].name))
