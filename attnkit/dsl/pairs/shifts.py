"""Derives the shift that keeps a row's sums of exponentials within range.

A value is written as a factor and an exponent, and a sum takes the largest of its terms' exponents out of them all.
That is exact for any shift, so a shift needs no derivative.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from attnkit.dsl import ir
from attnkit.dsl.composite import watch
from attnkit.dsl.functions import exp, full, known, log2, maximum, rsqrt, sqrt, where
from attnkit.dsl.ir import Node
from attnkit.dsl.pairs.graph import KEY, Graph
from attnkit.dsl.pairs.patterns import exponent_of
from attnkit.dsl.tile import Tile

_HEADROOM = 40
"""How far the exponent of a term whose factor is zero may pass the shift. Its factor may still have a gradient."""


class _Scaled(NamedTuple):
    """factor * exp(exponent)"""

    factor: Tile
    exponent: Tile

    def height(self) -> Tile:
        """What a shift must cover."""
        return self.exponent - where(self.factor == 0, _HEADROOM, 0) if KEY in self.factor.axes else self.exponent

    def value(self, shift: Tile | float = 0) -> Tile:
        return exp(self.exponent - shift) * self.factor


def _rules(graph: Graph) -> dict[str, Callable[..., _Scaled]]:
    """By operation. The only `Reduction` that they are given is a sum."""

    def add(a: _Scaled, b: _Scaled) -> _Scaled:
        top = maximum(maximum(a.height(), b.height()), -graph.largest).detach()
        return _Scaled(a.value(top) + b.value(top), top)

    def total(a: _Scaled) -> _Scaled:
        top = graph.reduce("max", a.height(), -graph.largest).detach()
        return _Scaled(graph.reduce("sum", a.value(top)), top)

    def mul(a: _Scaled, b: _Scaled) -> _Scaled:
        return _Scaled(a.factor * b.factor, a.exponent + b.exponent)

    return {
        "add": add,
        "Reduction": total,
        "mul": mul,
        "sub": lambda a, b: add(a, _Scaled(-b.factor, b.exponent)),
        "fma": lambda a, b, c: add(mul(a, b), c),
        "div": lambda a, b: _Scaled(a.factor / b.factor, a.exponent - b.exponent),
        "neg": lambda a: _Scaled(-a.factor, a.exponent),
        "abs": lambda a: _Scaled(abs(a.factor), a.exponent),
        "sqrt": lambda a: _Scaled(sqrt(a.factor), a.exponent * 0.5),
        "rsqrt": lambda a: _Scaled(rsqrt(a.factor), a.exponent * -0.5),
        "log2": lambda a: _Scaled(log2(a.factor) + a.exponent * math.log2(math.e), full(0, graph.dtype)),
        "detach": lambda a: _Scaled(a.factor.detach(), a.exponent.detach()),
        "select": lambda c, a, b: _Scaled(*(where(c.factor, x, y) for x, y in zip(a, b, strict=True))),
    }


def shifted(graph: Graph, weights: Tile) -> Tile:
    """The same weights. An exponent that was made from a maximum is taken to have its shift already."""
    rules, scaled, summed, maximal = _rules(graph), list[Node](), set[Node](), set[Node]()
    for node in ir.ancestors([weights._node]):
        kind = node.attrs["kind"] if node.op == "Reduction" else None
        if kind == "max" or not maximal.isdisjoint(node.args):
            maximal.add(node)
        sources = [each for each in node.args if each in scaled and each.op != "log2"]
        passes = sources and node.op in rules and kind != "max"
        if node.dtype is graph.dtype and (passes or (exponent_of(Tile(node)) is not None and node not in maximal)):
            scaled.append(node)
            if kind == "sum" or not summed.isdisjoint(sources):
                summed.add(node)
    found: dict[Node, _Scaled] = {}

    def operand(node: Node) -> _Scaled:
        return found.get(node) or _Scaled(Tile(node), full(-graph.largest * (known(Tile(node)) == 0), graph.dtype))

    for node in scaled if summed else ():
        if (exponent := exponent_of(Tile(node))) is not None:
            found[node] = _Scaled(full(1, graph.dtype), watch(exponent))  # rounded, as its maximum is
            continue
        found[node] = rules[node.op](*map(operand, node.args))
        if node is weights._node and node in summed:
            return found[node].value()
        if node in summed and node.op != "Reduction":  # in place, since derivatives' rules hold this very node
            node.op, node.args = "identity", (found[node].value()._node,)
    return weights
