"""Divides the gradient of a tile of scores among its terms, so that each is summed before it is taken further back."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from attnkit.dsl import ir
from attnkit.dsl.builder import current
from attnkit.dsl.derivatives import Load, differentiable_operands, loads_behind, vjp
from attnkit.dsl.functions import maximum, minimum, where
from attnkit.dsl.ir import Node
from attnkit.dsl.lines import Lines
from attnkit.dsl.ranges import RULES
from attnkit.dsl.sides import ends
from attnkit.dsl.terms import Terms, Varies, is_pure, moved
from attnkit.dsl.tile import Tile
from attnkit.layout import Axis
from attnkit.targets import DType


class Share(NamedTuple):
    """A term, or a load that lies in none, and its cotangent at each score."""

    term: Tile
    varies: Varies
    cotangent: Tile
    lines: Lines | None = None


class Credit(NamedTuple):
    """A load within a term."""

    load: Load
    slope: Tile
    """The term's derivative with respect to it."""
    distinct: bool
    """Whether the term surely reads another element wherever it varies."""
    boxed: bool
    """Whether the indices and the mask that are scalars stay the same from step to step."""


class Credits(Terms):
    """For the steps of one loop, before which it is made."""

    def __init__(self, rows: Axis, columns: Axis, wanted: Collection[str]) -> None:
        super().__init__(rows, columns)
        self._wanted, self._steady = wanted, set(current().in_scope)

    def hold_steady(self, scalar: Tile) -> None:
        """Promise to finish all sums before this changes."""
        self._steady.add(scalar._node)

    def shares(self, outputs: Sequence[Tile], cotangents: Sequence[Tile], stop: Sequence[Tile]) -> list[Share]:
        """The largest terms that read wanted tensors. Those of the row or of nothing are the same at every step."""
        stops = {tile._node for tile in stop}

        def operands(node: Node) -> list[Node]:
            return [] if node in stops or self._kind(node) else differentiable_operands(node)

        reached = ir.ancestors((each._node for each in outputs), operands)
        terms = [Tile(x) for x in reached if x not in stops and self._kind(x) and self._loads(Tile(x), stop)]
        found = zip(terms, vjp(outputs, cotangents, [*terms, *stop]) if terms else (), strict=False)
        return [
            Share(x, kind, g, self.lines(x._node)) for x, g in found if g is not None and (kind := self._kind(x._node))
        ]

    def credits(self, share: Share, stop: Sequence[Tile], coordinates: Mapping[Axis, Tile]) -> Iterator[Credit]:
        """A share's loads, traced again at other coordinates."""
        loads = self._loads(share.term, stop)
        slopes = vjp([share.term], [1.0], [*(load.value for load in loads), *stop])
        there = functools.partial(at_coordinates, coordinates)
        for load, slope in zip(loads, slopes, strict=False):
            if slope is not None:
                slope = Tile(slope._node.args[0]) if _is_broadcast(slope._node) else slope
                scalars = [each._node for each in (*load.indices, load.mask) if not each.axes]
                again = load._replace(indices=tuple(map(there, load.indices)), mask=there(load.mask))
                yield Credit(again, there(slope), self._is_distinct(load, share), all(map(self._is_steady, scalars)))

    def is_steady(self, term: Tile) -> bool:
        """Whether a value is the same at every step."""
        return self._is_steady(term._node)

    def _loads(self, term: Tile, stop: Sequence[Tile]) -> list[Load]:
        return [load for load in loads_behind([term], stop) if load.tensor in self._wanted]

    def _kind(self, node: Node) -> Varies | None:
        """How a node's cotangent is summed; None if it is first taken back to the operands."""
        varies = self.varies(node)
        if varies in (Varies.NEVER, Varies.ROW) and self._is_steady(node):
            return varies
        lines = self.lines(node)
        if lines and (not lines.diagonal or lines.pays(current().kernel.target)) and self.is_costly(node):
            return varies
        return Varies.FREELY if node.op == "load" else None

    def _is_steady(self, node: Node) -> bool:
        inner = ir.ancestors([node], lambda each: () if each in self._steady else each.args)
        return all(each in self._steady or each.op in ir.LEAVES or is_pure(each) for each in inner)

    def _is_distinct(self, load: Load, share: Share) -> bool:
        written = (current().positions.get(index._node, index._node) for index in load.indices)
        slopes = [found for each in written if (found := self.slopes_on(share.lines, each)) and any(found)]
        if share.varies is Varies.FREELY and len(load.value.axes) > 1:
            return any(a * d != b * c for a, b in slopes for c, d in slopes)
        return bool(slopes)


def _is_broadcast(node: Node) -> bool:
    return node.op == "identity" and not node.attrs


def at_coordinates(coordinates: Mapping[Axis, Tile], tile: Tile) -> Tile:
    """Compute a value again, with these in place of its axes' coordinates. What it reads from variables stays."""
    nodes, positions = {axis: each._node for axis, each in coordinates.items()}, current().positions
    copy = moved(tile._node, nodes)
    if tile._node in positions:
        positions[copy] = moved(positions[tile._node], nodes)
    return Tile(copy)


def vanishes_with(value: Tile, source: Tile) -> bool:
    """Whether a value is sure to be zero where the source is: it is a sum of finite multiples of that."""
    zero, finite = {source._node}, set[Node]()
    for node in ir.ancestors([value._node], lambda each: () if each is source._node else each.args):
        op, args = node.op, node.args[node.op == "select" :]
        passes = op in ("identity", "neg", "abs", "select", "cast") and node.dtype.bytes >= 4
        if not node.dtype.is_float or math.isfinite(node.high - node.low) or (passes and finite >= {*args}):
            finite.add(node)
        if op in ("mul", "fma"):
            vanishes = zero >= {*args[2:]} and not zero.isdisjoint(args[:2]) and zero | finite >= {*args[:2]}
        else:
            vanishes = (passes or op in ("add", "sub")) and zero >= {*args}
        if vanishes or (op == "const" and node.attrs["value"] == 0):
            zero.add(node)
    return value._node in zero


def extremes(index: Tile, size: Tile) -> tuple[Tile, Tile]:
    """Scalars between which a plane's indices lie, along a dimension of this size. Edges tell, if they can."""
    written = current().positions.get(index._node)
    bounds = _interval(written) if written and len(index.axes) > 1 else None
    if bounds is None:
        return ends(index)
    low, high = bounds
    return minimum(maximum(low, 0), size - 1), where(low < 0, size - 1, minimum(high, size - 1))


def _interval(node: Node) -> tuple[Tile, Tile] | None:
    if node.dtype is not DType.int32 or node.attrs.get("wraps"):
        return None
    if len(node.axes) < 2:
        return ends(Tile(node))
    ranges = list(map(_interval, node.args)) if node.op in ("add", "sub", "neg", "abs", "min", "max", "mul") else [None]
    if ranges[0] is None or ranges[-1] is None:
        return None
    (a, b), (c, d) = ranges[0], ranges[-1]
    if node.op == "mul":
        return (a * c, b * c) if node.args[1].op == "const" and node.args[1].low >= 0 else None
    return RULES[node.op](a, b, c, d)
