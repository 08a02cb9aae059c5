"""Finds the distances beyond which a score's lookups no longer change, as clamped and bucketed ones do not.

In a tile that lies wholly on such a plateau, they are scalars.
"""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from attnkit.dsl import elementwise, ir
from attnkit.dsl.builder import current
from attnkit.dsl.control import discarded
from attnkit.dsl.functions import full, maximum, minimum, where
from attnkit.dsl.ir import Node
from attnkit.dsl.spans import Span
from attnkit.dsl.terms import Terms, Varies, is_pure, moved
from attnkit.dsl.tile import Tile, node_of
from attnkit.layout import Axis
from attnkit.targets import DType

_REACH, _END = 512, 2**30
"""A plateau must start within the first, or too few tiles would lie on it; and it need last only to the second."""
_ROUNDING = 2.0**-20
_MONOTONIC: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "lt", "le", "floordiv")},
    **{"min": min, "max": max, "div": operator.truediv, "fma": lambda a, b, c: a * b + c, "identity": lambda x: x},
    **{"log2": math.log2, "sqrt": math.sqrt, "floor": math.floor, "round": round, "cast": lambda x: x, "abs": abs},
}
"""In each operand, while no operand of those in `_POSITIVE` reaches zero."""
_POSITIVE = ("floordiv", "div", "log2", "sqrt")
_Range = tuple[float, float]


class Plateau(NamedTuple):
    """The values of a distance that have one sign, from some size on."""

    distance: Node
    span: _Range
    holds: Tile
    """A scalar: whether the whole tile lies there."""


def plateaus(tile: Tile, rows: Axis, columns: Axis, also: Sequence[Node] = ()) -> list[Plateau]:
    """Those on which all of a tile's lookups by distance are scalars, if it has any. `also` is as for `moved`."""
    terms = Terms(rows, columns)
    nodes = [each for each in _tiles_behind(tile) if terms.varies(each) is Varies.DIAGONAL]
    first = [each for each in nodes if all(len(arg.axes) < 2 for arg in each.args)]
    loads, found = {each for each in nodes if each.op == "load"}, []
    if len(first) != 1 or first[0].dtype is not DType.int32 or not terms.slopes(first[0]) or not loads:
        return []
    for sign in (1, -1):

        def span(start: int, sign: int = sign) -> _Range:
            return (start, _END) if sign > 0 else (-_END, -start)

        def is_level(start: int) -> bool:
            level = set(_constants(nodes, first[0], span(start)))
            for node in (each for each in nodes if each is not first[0]):
                level |= {node} if all(arg in level or not arg.axes for arg in node.args) else set()
            return loads <= level

        if is_level(_REACH):
            least, most = span(bisect.bisect(range(_REACH), False, key=is_level))
            corners = [(0, columns.size - 1), (rows.size - 1, 0)]
            a, b = (Tile(moved(first[0], {rows: node_of(x), columns: node_of(y)}, also)) for x, y in corners)
            found.append(Plateau(first[0], (least, most), (minimum(a, b) >= least) & (maximum(a, b) <= most)))
    return found


def on_plateau(trace: Callable[[], Tile], rows: Axis, columns: Axis) -> Tile | None:
    """Whether a tile lies on one, or None if there is none. Nothing else of what is traced is kept."""
    with discarded() as traced:
        tile = trace()
    found = [each.holds for each in plateaus(tile, rows, columns, traced)]
    return found[0] | found[-1] if found else None


def levelled(tile: Tile, found: Sequence[Plateau]) -> Tile:
    """Compute a value again, for a tile that lies on one of these."""
    nodes, copies = _tiles_behind(tile), dict[Node, Node]()
    some, others = (_constants(nodes, each.distance, each.span) for each in (found[0], found[-1]))
    for each in nodes:
        if each in some and each in others:
            copies[each] = where(found[0].holds, full(some[each], each.dtype), full(others[each], each.dtype))._node
        elif is_pure(each) and any(arg in copies for arg in each.args):
            args = [copies.get(arg, arg) for arg in each.args]
            axes = elementwise.join_axes(arg.axes for arg in args) if each.op != "identity" or each.attrs else each.axes
            copies[each] = current().emit(each.op, _as_starts(each, args), each.dtype, axes, **each.attrs)
    return Tile(copies.get(tile._node, tile._node))


def _tiles_behind(tile: Tile) -> list[Node]:
    return [each for each in ir.ancestors([tile._node], lambda x: x.args if x.axes else ()) if len(each.axes) > 1]


def _as_starts(node: Node, args: list[Node]) -> list[Node]:
    """A load's offsets must be tiles, or zero."""
    rank = len(node.attrs["tensor"].shape) if node.op == "load" else 0
    for dim in (dim for dim in range(rank) if not args[rank + dim].axes):
        args[dim], args[rank + dim] = (Tile(args[dim]) + Tile(args[rank + dim]))._node, node_of(0)
    return args


def _constants(nodes: Sequence[Node], distance: Node, span: _Range) -> dict[Node, Any]:
    """The integers and conditions that have one value throughout a span of distances."""
    ranges: dict[Node, _Range | None] = {distance: span}
    for node in (each for each in nodes if each is not distance):
        ranges[node] = _range(node, [(x.low, x.high) if x.op == "const" else ranges.get(x) for x in node.args])
    return {node: at[0] for node, at in ranges.items() if at and at[0] == at[1] and not node.dtype.is_float}


def _range(node: Node, operands: Sequence[_Range | None]) -> _Range | None:
    if node.op == "select":
        condition, *choices = operands
        operands = choices[::-1][int(condition[0]) : int(condition[1]) + 1] if condition else choices
    known = [each for each in operands if each and math.isfinite(each[1] - each[0])]
    if not known or len(known) < len(operands) or (node.op in _POSITIVE and known[-1][0] <= 0):
        return None
    values = list(_extremes(node, known))
    if not values or (node.dtype.is_float and (node.dtype.bytes < 4 or max(map(abs, values)) > 2.0**100)):
        return None
    low, high = min(values), max(values)
    if node.dtype.is_float:
        return low - _ROUNDING * (abs(low) + 1), high + _ROUNDING * (abs(high) + 1)
    return (int(low), int(high)) if Span(int(low), int(high)).fits(node.dtype) else None


def _extremes(node: Node, operands: Sequence[_Range]) -> Iterator[float]:
    """Values among which are an operation's least and greatest. None, if that cannot be told."""
    if node.op == "select":
        yield from itertools.chain(*operands)
    elif node.op in _MONOTONIC and not (node.op == "cast" and node.dtype is DType.bool):
        yield from itertools.starmap(_MONOTONIC[node.op], itertools.product(*operands))
        yield from [0] * (node.op == "abs" and operands[0][0] < 0 < operands[0][1])
