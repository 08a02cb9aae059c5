"""Reverse-mode derivatives of traced elementwise graphs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from attnkit.dsl import elementwise, ir
from attnkit.dsl.builder import current, fail
from attnkit.dsl.functions import Value, cos, exp2, full, known, sin, where
from attnkit.dsl.ir import Node
from attnkit.dsl.tile import Tile, node_of
from attnkit.targets import DType


def _share(g: Tile, wins: Tile, ties: Tile) -> Tile:
    return where(wins, g, where(ties, g * 0.5, 0))


# For each operand, its cotangent from the result's cotangent g, the result y, and the operands.
_RULES: dict[str, tuple[Callable[..., Tile], ...]] = {
    **dict.fromkeys(("identity", "cast"), (lambda g, y, x: g,)),
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b) * y),
    "fma": (lambda g, y, a, b, c: g * b, lambda g, y, a, b, c: g * a, lambda g, y, a, b, c: g),
    "neg": (lambda g, y, x: -g,),
    "abs": (lambda g, y, x: where(x == 0, 0, where(x < 0, -g, g)),),
    "max": (lambda g, y, a, b: _share(g, a > b, a == b), lambda g, y, a, b: _share(g, b > a, a == b)),
    "min": (lambda g, y, a, b: _share(g, a < b, a == b), lambda g, y, a, b: _share(g, b < a, a == b)),
    "select": (
        lambda g, y, c, a, b: full(0, g.dtype),
        lambda g, y, c, a, b: where(c, g, 0),
        lambda g, y, c, a, b: where(c, 0, g),
    ),
    "exp2": (lambda g, y, x: g * y * math.log(2),),
    "log2": (lambda g, y, x: g / x * math.log2(math.e),),
    "sqrt": (lambda g, y, x: g / y * 0.5,),
    "rsqrt": (lambda g, y, x: g * (y * y * y) * -0.5,),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "sin": (lambda g, y, x: g * cos(x),),
    "cos": (lambda g, y, x: g * -sin(x),),
    "erf": (lambda g, y, x: g * exp2(x * x * -math.log2(math.e)) * (2 / math.sqrt(math.pi)),),
}


def differentiable_operands(node: Node) -> list[Node]:
    """What a gradient flows on to."""
    rule = current().rules.get(node)
    if rule is None and node.op not in _RULES and node.op not in ("reduce", "scan"):
        return []
    return [each for each in (rule.operands if rule else node.args) if each.dtype.is_float]


def _behind(outputs: Sequence[Tile], stops: Collection[Node]) -> list[Node]:
    """The nodes on which the outputs differentiably depend, each after its operands."""
    roots = (output._node for output in outputs if output.dtype.is_float)
    return ir.ancestors(roots, lambda node: [] if node in stops else differentiable_operands(node))


class _Cotangent(NamedTuple):
    """A tile times a number. Numbers gather along a chain, so that in `cap * tanh(x / cap)` they cancel."""

    tile: Tile
    factor: float = 1.0

    def value(self) -> Tile:
        if self.factor == -1:
            return -self.tile
        # Constants that cancel leave a product that is 1 but for their own rounding.
        return self.tile if abs(self.factor - 1) <= _EPSILON[self.tile.dtype] else self.tile * self.factor


_EPSILON = {DType.float32: 2.0**-23, DType.float64: 2.0**-52}


def _constant_slope(node: Node, place: int) -> float | None:
    """The derivative with respect to an operand, if it is a moderate constant."""
    if node.op == "neg" or (node.op, place) == ("sub", 1):
        return -1.0
    if (node.op in ("mul", "fma") and place < 2) or (node.op, place) == ("div", 0):
        other = known(Tile(node.args[1 - place]))
        if other is not None and 2**-20 < abs(other) < 2**20:
            return 1 / other if node.op == "div" else other
    return None


def _pull_back(node: Node, cotangent: _Cotangent, active: Collection[Node]) -> list[tuple[Node, _Cotangent]]:
    if node.op in ("reduce", "scan"):
        raise fail("a gradient cannot be derived through a reduction or scan. Detach it, or supply it.", node.origin)
    if not 2**-40 < abs(cotangent.factor) < 2**40:
        cotangent = _Cotangent(cotangent.value())
    rule, (g, factor) = current().rules.get(node), cotangent
    pulled = []
    for place, each in enumerate(rule.operands if rule else node.args):
        if each not in active:
            continue
        if rule:
            pulled.append((each, _Cotangent(rule.pullbacks[place](g), factor)))
        elif (slope := _constant_slope(node, place)) is not None:
            pulled.append((each, _Cotangent(g, factor * slope)))
        else:
            pulled.append((each, _Cotangent(_RULES[node.op][place](g, Tile(node), *map(Tile, node.args)), factor)))
    return pulled


def slopes_of(node: Node, factor: Tile, sources: Collection[Node]) -> list[tuple[Node, Tile]]:
    """A factor times the derivative by each of these sources. That serves tangents as it does cotangents."""
    return [(source, product.value()) for source, product in _pull_back(node, _Cotangent(factor), sources)]


def vjp(outputs: Sequence[Tile], cotangents: Sequence[Value], wrt: Sequence[Tile]) -> list[Tile | None]:
    """The cotangent of each tile of `wrt`, or None where the outputs do not depend on it.

    Gradients stop at `detach` and at the tiles of `wrt`, each of which should be a load, or come from `watch`.
    A cotangent is float32 or wider, and keeps the axes along which its tile was broadcast: the caller sums those.
    """
    stops = {tile._node for tile in wrt}
    order, active = _behind(outputs, stops), set[Node]()
    for node in order:
        if node in stops or any(each in active for each in differentiable_operands(node)):
            active.add(node)
    totals: dict[Node, _Cotangent] = {}

    def add(node: Node, term: _Cotangent) -> None:
        term = term._replace(tile=term.tile.to(elementwise.computed_as(node.dtype)))
        earlier = totals.get(node)
        if earlier is None:
            totals[node] = term
        elif earlier.factor == term.factor:
            totals[node] = _Cotangent(earlier.tile + term.tile, term.factor)
        else:
            totals[node] = _Cotangent(earlier.value() + term.value())

    seeds = [
        (output._node, Tile(node_of(cotangent, elementwise.computed_as(output.dtype))))
        for output, cotangent in zip(outputs, cotangents, strict=True)
        if output._node in active
    ]
    spans = [elementwise.join_axes([seed.axes, node.axes]) for node, seed in seeds]
    if any(set(span) != set(spans[0]) for span in spans):
        raise fail("outputs that are differentiated together must have the same axes, or the caller could not sum.")
    for node, seed in seeds:
        add(node, _Cotangent(seed))
    for node in reversed(order):
        if node in totals and node not in stops:
            for each, term in _pull_back(node, totals[node], active):
                add(each, term)
    return [totals[tile._node].value().broadcast(*spans[0]) if tile._node in totals else None for tile in wrt]


class Load(NamedTuple):
    """A read of a global tensor: `tensor[indices]` where `mask` holds."""

    tensor: str
    value: Tile
    indices: tuple[Tile, ...]
    mask: Tile


def loads_behind(outputs: Sequence[Tile], stop: Sequence[Tile] = ()) -> list[Load]:
    """The floating loads on which the outputs differentiably depend, other than through the tiles of `stop`."""
    stops, loads = {tile._node for tile in stop}, []
    for node in _behind(outputs, stops):
        if node.op == "load" and node not in stops:
            starts, offsets, masks = ir.Access.of(node)
            indices = tuple(Tile(start) + Tile(offset) for start, offset in zip(starts, offsets, strict=True))
            mask = functools.reduce(operator.and_, map(Tile, masks), full(True, DType.bool))
            loads.append(Load(node.attrs["tensor"].name, Tile(node), indices, mask))
    return loads
