"""Interval analysis of a predicate over a block, at the cost of its edges and not its area.

What varies along one axis, such as a document number read from a tensor, is computed exactly and reduced to its
least and greatest values. What mixes the axes is then bounded by interval arithmetic. What
that cannot bound, but sees a coordinate only through a quotient, is evaluated once for each value of the quotient.
"""

from __future__ import annotations

import functools

from attnkit.dsl import ir
from attnkit.dsl.builder import current
from attnkit.dsl.functions import Value, full, iota, maximum, minimum, where
from attnkit.dsl.ir import Node
from attnkit.dsl.reductions import any_in_plane, reduce_max, reduce_min
from attnkit.dsl.tile import Tile, node_of
from attnkit.layout import Axis, Owner, lane, register
from attnkit.targets import DType

Range = tuple[Tile, Tile]
_LIMITS = {DType.int32: 2**31, DType.int64: 2**61}
"""Beyond these a value may have wrapped, or its bounds might."""


def verdict(predicate: Value) -> tuple[Tile, Tile]:
    """Two scalars: whether the predicate may hold somewhere in this plane's tile, and whether it must everywhere."""
    must, may = Analysis().truth(node_of(predicate, DType.bool))
    return may, must


class Analysis:
    """Bounds on the nodes of one block."""

    def __init__(self) -> None:
        self.truth, self.range = functools.cache(self._truth), functools.cache(self._range)

    def edge_truth(self, node: Node) -> Range:
        """Of a predicate along at most one axis."""
        tile = over_all_lanes(node)
        return ~any_in_plane(~tile), any_in_plane(tile)

    def edge_range(self, node: Node) -> Range | None:
        """Of an integer along at most one axis."""
        tile = over_all_lanes(node)
        low, high = (fold(tile, tile.axes[0]) if tile.axes else tile for fold in (reduce_min, reduce_max))
        return low.to(DType.int64), high.to(DType.int64)

    def mixed_truth(self, node: Node) -> Range:
        """Of a predicate that interval arithmetic cannot bound."""
        return _by_blocks(node)

    def _truth(self, node: Node) -> Range:
        """The least and the greatest truth value."""
        if len(node.axes) < 2:
            return self.edge_truth(node)
        if node.op in ("not", "identity"):
            low, high = self.truth(node.args[0])
            return (~high, ~low) if node.op == "not" else (low, high)
        if node.op in ("and", "or"):
            (a, b), (c, d) = map(self.truth, node.args)
            return (a & c, b & d) if node.op == "and" else (a | c, b | d)
        left, right = map(self.range, node.args) if node.op in ("lt", "le", "eq", "ne") else (None, None)
        if left is None or right is None:
            return self.mixed_truth(node)
        (a, b), (c, d) = left, right
        if node.op in ("lt", "le"):
            return (b < c, a < d) if node.op == "lt" else (b <= c, a <= d)
        always, sometimes = (a == d) & (b == c), (a <= d) & (c <= b)
        return (always, sometimes) if node.op == "eq" else (~sometimes, ~always)

    def _range(self, node: Node) -> Range | None:
        """Bounds on an integer, as int64, or None."""
        if node.dtype not in _LIMITS:
            return None
        if len(node.axes) < 2:
            return self.edge_range(node)
        ranges = list(map(self.range, node.args)) if node.op in RULES else [None]
        if ranges[0] is None or ranges[-1] is None:
            return None
        (a, b), (c, d), limit = ranges[0], ranges[-1], _LIMITS[node.dtype]
        low, high = RULES[node.op](a, b, c, d)
        safe = (minimum(minimum(a, c), low) >= -limit) & (maximum(maximum(b, d), high) < limit)
        return where(safe, low, full(-(2**63), DType.int64)), where(safe, high, full(2**63 - 1, DType.int64))


def over_all_lanes(node: Node) -> Tile:
    """The same set of values. The other axis's lanes, which would repeat them, take a share of the work instead."""
    if not node.axes:
        return Tile(node)
    (axis,), lanes = node.axes, current().kernel.target.plane_size
    wide = Axis(f"{axis.name}_edge", [lane(lanes), register(-(-axis.size // lanes))])
    along = [each for each in ir.ancestors([node], _within_tiles) if each.axes]
    movable = all(
        each.axes == node.axes and (each.op in ("iota", "load") or each.op in ir.ELEMENTWISE) for each in along
    )
    if not movable or axis.owned_by(Owner.PLANE) or axis.without(Owner.REGISTER).size == lanes:
        return Tile(node)
    coordinate = node_of(minimum(iota(wide), axis.size - 1))
    return substitute(node, {each: coordinate for each in along if each.op == "iota"}, {axis: wide})


def substitute(root: Node, nodes: dict[Node, Node], axes: dict[Axis, Axis]) -> Tile:
    """Compute a value again, with some of the nodes that it comes from replaced, and their axes with them."""
    for each in ir.ancestors([root], _within_tiles):
        if each.axes and any(arg in nodes for arg in each.args):
            args, over = [nodes.get(arg, arg) for arg in each.args], tuple(axes.get(axis, axis) for axis in each.axes)
            nodes[each] = current().emit(each.op, args, each.dtype, over, **each.attrs)
    return Tile(nodes.get(root, root))


def _within_tiles(node: Node) -> tuple[Node, ...]:
    return node.args if node.axes else ()


def _by_blocks(node: Node) -> Range:
    """The least and the greatest truth value of a predicate such as `table[q // 128, k // 128]`."""
    covered, nodes, axes = full(True, DType.bool), dict[Node, Node](), dict[Axis, Axis]()
    for axis in node.axes:
        quotient = _only_quotient(node, axis)
        if quotient is not None:
            lanes, count = axis.without(Owner.REGISTER), (axis.size - 1) // quotient.args[1].attrs["value"] + 2
            axes[axis] = Axis(f"{axis.name}_block", [*lanes.digits, register(-(-count // lanes.size))])
            spread = over_all_lanes(quotient)
            low, high = (fold(spread, spread.axes[0]) for fold in (reduce_min, reduce_max))
            nodes[quotient] = node_of(minimum(low + iota(axes[axis]), high))
            covered &= high - low < axes[axis].size
    if not nodes:
        return full(False, DType.bool), full(True, DType.bool)
    blocks = substitute(node, nodes, axes)
    return covered & ~any_in_plane(~blocks), ~covered | any_in_plane(blocks)


def _only_quotient(root: Node, axis: Axis) -> Node | None:
    """The one division by a constant through which a value depends on an axis, if that is so."""
    quotients, seen, waiting = set(), set(), [root]
    while waiting:
        node = waiting.pop()
        if node in seen or axis not in node.axes:
            continue
        seen.add(node)
        divides = node.op == "floordiv" and node.args[1].op == "const" and node.args[1].low > 1
        if divides and len(node.axes) == 1 and node.dtype in _LIMITS:
            quotients.add(node)
        elif (node.op in ir.ELEMENTWISE or node.op == "load") and any(axis in arg.axes for arg in node.args):
            waiting += node.args
        else:
            return None
    return quotients.pop() if len(quotients) == 1 else None


RULES = {
    "identity": lambda a, b, c, d: (a, b),
    "cast": lambda a, b, c, d: (a, b),
    "neg": lambda a, b, c, d: (-b, -a),
    "abs": lambda a, b, c, d: (maximum(maximum(a, -b), 0), maximum(-a, b)),
    "add": lambda a, b, c, d: (a + c, b + d),
    "sub": lambda a, b, c, d: (a - d, b - c),
    "min": lambda a, b, c, d: (minimum(a, c), minimum(b, d)),
    "max": lambda a, b, c, d: (maximum(a, c), maximum(b, d)),
}
