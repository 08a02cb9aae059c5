"""Cuts a program into sweeps over its pairs: as few as the dependence among its reductions allows."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from attnkit.dsl import ir
from attnkit.dsl.functions import full
from attnkit.dsl.ir import Node
from attnkit.dsl.pairs.graph import KEY, Cell, Check, Combination, Graph, Operand, Reduction, Root, Scan, Term
from attnkit.dsl.pairs.patterns import stabilised, thresholded
from attnkit.dsl.pairs.program import Program
from attnkit.dsl.pairs.sweep import Addend, Search, Sweep
from attnkit.dsl.tile import Tile

_MOST_ADDENDS = 4
_Monomial = list[tuple[Node, bool]]
"""Factors, and whether each divides."""


class Schedule(NamedTuple):
    """Sweeps in launch order."""

    sweeps: list[Sweep]
    kept: list[Node]
    """The reductions and roots that they leave, which derivatives need not find again."""


def schedule(program: Program, known: Collection[str]) -> Schedule:
    """`known` names the tensors that are at hand, some of which may hold reductions."""
    graph = program.graph
    with graph.open():
        given = {leaf for leaf in graph.definitions if graph.name(leaf) in known}
        results = {key: load for key, load in graph.results.items() if load.attrs["tensor"].name in known}
        planner = _Planner(graph, set(given), results)
        by_keys = [term for term in program.terms if not graph.gathers and _suits_keys(graph, term)]
        others = [term for term in program.terms if term not in by_keys]
        needed = [*(node for term in program.terms for node in term[:2]), *(x.holds for x in program.checks)]
        sweeps = list(planner.sweeps(needed, others, [] if by_keys else program.checks))
        if by_keys:
            last = planner.last(by_keys, {})
            assert last is not None
            sweeps.append(attrs.evolve(last, held="key", checks=program.checks))
    return Schedule(sweeps, graph.ordered(planner.available - given))


def _suits_keys(graph: Graph, term: Term) -> bool:
    """Whether it is a sum over queries. Scans run along a row, so with one the queries must be held all the same."""
    pending, scans = [term.value, term.place], False
    while pending:
        for node in graph.behind([pending.pop()]):
            scans |= isinstance(graph.definitions.get(node), Scan)
            pending += node.args if isinstance(graph.definitions.get(node), Combination) else ()
    by_key = term.domain.side == "key" or (term.domain.kind == "pair" and term.place.axes == (KEY,))
    return by_key and not scans


class _Planner:
    def __init__(self, graph: Graph, available: set[Node], results: Mapping[tuple[Node, Operand], Node]) -> None:
        self._graph, self.available, self._results = graph, available, results
        self._needs: dict[Node, frozenset[Node]] = {}

    def _is_of_row(self, node: Node) -> bool:
        return isinstance(self._graph.definitions.get(node), Reduction | Root | Cell)

    def _lacks(self, *nodes: Node) -> set[Node]:
        """The leaves, not yet found, that some nodes read."""
        needs = self._needs
        for node in ir.ancestors(nodes, lambda x: () if x in needs or self._is_of_row(x) else x.args):
            if node not in needs:
                own = self._is_of_row(node)
                needs[node] = frozenset([node]) if own else frozenset().union(*(needs[arg] for arg in node.args))
        return set().union(*(needs[node] for node in nodes)) - self.available

    def _before(self, leaf: Node) -> set[Node]:
        """Those that must be found first."""
        root = self._graph.definitions[leaf]
        if not isinstance(root, Root):
            return self._lacks(*leaf.args)
        behind = filter(self._is_of_row, ir.ancestors([*root.start.values(), *root.step.values()], self._unknown_args))
        return {each for each in behind if root.start.keys().isdisjoint(ir.ancestors([each]))} - self.available

    def _unknown_args(self, node: Node) -> Sequence[Node]:
        return () if node in self.available else node.args

    def sweeps(self, needed: Sequence[Node], terms: Sequence[Term], checks: Sequence[Check]) -> Iterator[Sweep]:
        """Find the leaves that some nodes read, and add up these terms as the last of those are found."""
        graph = self._graph
        while True:
            pending = graph.ordered(ir.ancestors(self._lacks(*needed), lambda leaf: [*self._before(leaf)]))
            roots = [x for x in pending if isinstance(graph.definitions[x], Root) and not self._before(x)]
            if roots:
                yield self._search(roots[0])
                continue
            guessed = [leaf for leaf in pending if leaf in graph.guesses]
            reduced = self._ready(guessed or pending)
            last = None if guessed or len(reduced) < len(pending) else self.last(terms, reduced)
            late = self._lacks(
                *(x.holds for x in checks), *(n for x in terms if x.domain.kind == "pair" for n in x[:2])
            )
            if last is not None and not late:
                yield from _by_domain(attrs.evolve(last, checks=checks))
                self.available |= reduced.keys()
                return
            yield Sweep(held="query", reduced=reduced, needless=graph.guesses[guessed[0]][1] if guessed else None)
            self.available |= reduced.keys()

    def _search(self, leaf: Node) -> Sweep:
        root = self._graph.definitions[leaf]
        assert isinstance(root, Root)
        trial = _Planner(self._graph, {*self.available, *root.start}, {})
        rounds = [*trial.sweeps([*root.step.values()], (), ())] or [Sweep(held="query")]
        reduced = {each: addend for sweep in rounds for each, addend in sweep.reduced.items()}
        plain = len(rounds) == 1 and all(self._graph.reduction(x).kind == "sum" for x in reduced)
        plain &= all(each.factor is None for each in reduced.values())
        value = thresholded(self._graph, [each.value for each in reduced.values()], leaf) if plain else None
        self.available |= {leaf, root.end}
        return Sweep(held="query", reduced=reduced, search=Search(leaf, root, rounds, value))

    def _ready(self, leaves: Iterable[Node]) -> dict[Node, Addend]:
        """The reductions that one sweep can find together."""
        ready: dict[Node, Addend] = {}
        for leaf in leaves:
            match self._graph.definitions[leaf]:
                case Reduction(_, value) if not self._lacks(value):
                    ready[leaf] = Addend(value)
                case Reduction("sum", value) if len(addends := self._addends(value, ready)) == 1:
                    ready[leaf] = addends[0]
        return ready

    def last(self, terms: Sequence[Term], reduced: Mapping[Node, Addend]) -> Sweep | None:
        """The sweep that adds up these terms beside these reductions, or None if their products must wait."""
        combined, recalled = dict[Node, list[tuple[Addend, Operand]]](), list[tuple[Node, Addend]]()
        for leaf in self._graph.behind(term.value for term in terms):
            if isinstance(combination := self._graph.definitions.get(leaf), Combination):
                beside = reduced if combination.domain.side == "query" else {}
                for weights, rows in combination.parts:
                    addends = self._addends(weights, beside)
                    if not addends and (split := self._recall(weights, rows, beside)):
                        addends, recalled = split[:1], [*recalled, (leaf, split[1])]
                    if not addends:
                        return None
                    combined.setdefault(leaf, []).extend((each, rows) for each in addends)
        return Sweep(held="query", reduced=reduced, combined=combined, recalled=recalled, terms=terms)

    def _recall(self, value: Node, rows: Operand, reduced: Collection[Node]) -> list[Addend]:
        """Weights as what can be summed now, and a multiple of those whose sum is at hand, as in a tangent's."""
        if len(monomials := self._monomials(value)) != 2:
            return []
        now, late = sorted(monomials, key=lambda factors: bool(self._lacks(*(node for node, _ in factors))))
        of_rows = [each for each in late if KEY not in each[0].axes]
        of_pairs = [each for each in late if each not in of_rows]
        if self._lacks(*(node for node, _ in now)) or not self._lacks(*(node for node, _ in of_rows)) <= set(reduced):
            return []
        for (weights, own), load in self._results.items():
            scaled = weights.op == "mul" and KEY not in weights.args[1].axes and not self._lacks(weights)
            if own == rows and scaled and of_pairs == [(weights.args[0], False)]:
                return [Addend(self._product(now)), Addend(load, self._product([*of_rows, (weights.args[1], True)]))]
        return []

    def _addends(self, value: Node, reduced: Collection[Node]) -> list[Addend]:
        """A value as a sum of addends that can be had while these are being reduced. None if it is no such sum."""
        if not self._lacks(value):
            return [Addend(value)]
        addends, monomials = [], self._monomials(value)
        for factors in monomials:
            # Several have an accumulator each, so all that is of the row may as well wait.
            after = [x for x in factors if KEY not in x[0].axes and (len(monomials) > 1 or self._lacks(x[0]))]
            during = [each for each in factors if each not in after]
            tops = [None if divides else self._maximum_in(node) for node, divides in during if self._lacks(node)]
            if len(tops) > 1 or not {*tops, *self._lacks(*(node for node, _ in after))} <= set(reduced):
                return []
            addends.append(Addend(self._product(during), self._product(after) if after else None, *tops))
        # Any other difference, such as dP - delta, would cancel only after its sides had been rounded.
        apart = len({each.follows for each in addends} - {None}) == len(addends)
        return addends if len(addends) == 1 or apart else []

    def _monomials(self, node: Node) -> list[_Monomial]:
        args = node.args
        if KEY not in node.axes or not self._lacks(node):
            return [[(node, False)]]
        if node.op in ("identity", "detach"):
            return self._monomials(args[0])
        minus = [(full(-1, node.dtype)._node, False)]
        found: list[_Monomial] = [[(node, False)]]
        if node.op in ("mul", "fma"):
            found = [a + b for a in self._monomials(args[0]) for b in self._monomials(args[1])]
            found += self._monomials(args[2]) if node.op == "fma" else []
        elif node.op == "div":
            found = [[*each, (args[1], True)] for each in self._monomials(args[0])]
        elif node.op in ("add", "sub", "neg"):
            found = [each + minus * (node.op != "add") for each in self._monomials(args[-1])]
            found = (self._monomials(args[0]) if len(args) > 1 else []) + found
        return found if len(found) <= _MOST_ADDENDS else [[(node, False)]]

    def _product(self, factors: _Monomial) -> Node:
        above = [Tile(node) for node, divides in factors if not divides] or [full(1, self._graph.dtype)]
        below = [Tile(node) for node, divides in factors if divides]
        return functools.reduce(operator.truediv, below, functools.reduce(operator.mul, above))._node

    def _maximum_in(self, node: Node) -> Node | None:
        found = stabilised(self._graph, node)
        return found if found is not None and not self._lacks(*found.args) else None


def _by_domain(sweep: Sweep) -> Iterator[Sweep]:
    """Terms that need no pair get a kernel for each domain, unless the sweep holds their rows anyway."""
    if sweep.reduced or sweep.combined or any(term.domain.kind == "pair" for term in sweep.terms):
        yield sweep
        return
    for domain in dict.fromkeys(term.domain for term in sweep.terms):
        terms = [term for term in sweep.terms if term.domain == domain]
        yield Sweep(held=None, terms=terms, checks=sweep.checks if domain.width else ())
