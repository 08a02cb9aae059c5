"""Where along one coordinate a traced predicate can hold, and where it must, while another covers a range."""

from __future__ import annotations

from typing import NamedTuple

from attnkit.dsl import ir
from attnkit.dsl.builder import current
from attnkit.dsl.functions import Value, full, iota, maximum, minimum, nonnegative, where
from attnkit.dsl.ir import Node
from attnkit.dsl.tile import Tile, node_of
from attnkit.layout import Axis
from attnkit.targets import DType

_SAFE = 2**63 - 2**50
"""No multiple of a coordinate that a line may have takes a smaller int64 past its limits."""


class Intervals(NamedTuple):
    """Half-open ranges of a coordinate, as int32 scalars within its limit. Either may be empty."""

    may: tuple[Tile, Tile]
    """Outside it the predicate is false, throughout the other coordinate's range."""
    must: tuple[Tile, Tile]
    """Inside it the predicate is true, throughout that range."""
    tight: bool
    """Whether the predicate is a band, so that only the edges of `may` are in doubt."""


def symbol(name: str) -> Tile:
    """A coordinate for `intervals` to solve for. The compiler assumes nothing of it; if run, it is 0."""
    zero = iota(Axis(name, ()))._node
    return Tile(current().emit("identity", [zero], DType.int32, zero.axes, bounds=(0, float("inf"))))


def depends_on(value: Value, source: Tile) -> bool:
    """Whether a value is computed from another."""
    return source._node in ir.ancestors([node_of(value)])


def is_same(a: Tile, b: Tile) -> bool:
    """Whether two tiles are one traced value."""
    return a._node is b._node


def loaded_types(value: Value) -> set[DType]:
    """The types of the loads that a value is computed from."""
    return {node.dtype for node in ir.ancestors([node_of(value)]) if node.op == "load"}


def intervals(predicate: Value, x: Tile, limit: Value, y: Tile, y_range: tuple[Value, Value]) -> Intervals:
    """Solve a predicate for the symbol `x` in [0, limit), with the symbol `y` anywhere in an inclusive range.

    If the limit is a tile, it is solved for each of that one's elements, and may vary along its axes.
    """
    solved = _Solver(x._node, _wide(limit), y._node, (_wide(y_range[0]), _wide(y_range[1])))
    result = solved.solve(node_of(predicate, DType.bool), True)
    may, must = ([nonnegative(bound.to(DType.int32)) for bound in span] for span in (result.may, result.must))
    return Intervals((may[0], may[1]), (must[0], must[1]), result.tight)


def _wide(value: Value) -> Tile:
    return Tile(node_of(value, DType.int64))


def _gap(high: Tile, low: Tile) -> Tile:
    """`high - low`, saturated far beyond any coordinate: a limit may well be the largest int64."""
    half, far = high // 2 - low // 2, 2**60
    return where(half > far, far, where(half < -far, -far, high - low))


class _Line(NamedTuple):
    """`x_factor * x + y_factor * y + rest`."""

    x_factor: int
    y_factor: int
    rest: Tile

    def plus(self, other: _Line, sign: int = 1) -> _Line:
        rest = self.rest + other.rest if sign > 0 else self.rest - other.rest
        return _Line(self.x_factor + sign * other.x_factor, self.y_factor + sign * other.y_factor, rest)

    def times(self, factor: int) -> _Line:
        return _Line(self.x_factor * factor, self.y_factor * factor, self.rest * factor)


class _Solver:
    def __init__(self, x: Node, limit: Tile, y: Node, y_range: tuple[Tile, Tile]) -> None:
        self._x, self._limit, self._y, self._y_range = x, limit, y, y_range
        self._zero = full(0, DType.int64)

    def solve(self, node: Node, truth: bool) -> Intervals:
        """Where the node has this truth value."""
        node = node.attrs.get("wide", node)
        if self._is_given(node):
            span = self._zero, where(Tile(node) if truth else ~Tile(node), self._limit, 0)
            return Intervals(span, span, True)
        if node.op in ("not", "identity"):
            return self.solve(node.args[0], truth != (node.op == "not"))
        if node.op in ("and", "or"):
            return self._join((node.op == "and") == truth, *(self.solve(arg, truth) for arg in node.args))
        if node.op in ir.COMPARISONS and node.args[0].dtype in (DType.int32, DType.int64):
            a, b = node.args
            if node.op in ("eq", "ne"):
                equal = (node.op == "eq") == truth
                return self._join(equal, self._ordered(a, b, int(not equal)), self._ordered(b, a, int(not equal)))
            return self._ordered(a, b, int(node.op == "lt")) if truth else self._ordered(b, a, int(node.op == "le"))
        return self._unknown()

    def _is_given(self, node: Node) -> bool:
        return all(axis in self._limit.axes for axis in node.axes)

    def _unknown(self) -> Intervals:
        return Intervals((self._zero, self._limit), (self._zero, self._zero), False)

    def _join(self, both: bool, a: Intervals, b: Intervals) -> Intervals:
        if both:
            may, must = ((maximum(p[0], q[0]), minimum(p[1], q[1])) for p, q in ((a.may, b.may), (a.must, b.must)))
            return Intervals(may, must, a.tight and b.tight)
        return Intervals((minimum(a.may[0], b.may[0]), maximum(a.may[1], b.may[1])), a.must, False)

    def _ordered(self, a: Node, b: Node, margin: int) -> Intervals:
        """Where a + margin <= b. An absolute value is the larger of two lines."""
        lows, highs = self._lines(a), self._lines(b)
        if not lows or len(highs) != 1:
            return self._unknown()
        gaps = [highs[0].plus(low, -1) for low in lows]
        if a.dtype is DType.int64:
            gaps = [gap._replace(rest=_gap(highs[0].rest, low.rest)) for gap, low in zip(gaps, lows, strict=True)]
        first, *others = (self._nonnegative(gap._replace(rest=gap.rest - margin)) for gap in gaps)
        solved = self._join(True, first, others[0]) if others else first
        for side, line in ((a, lows[0]), (b, highs[0])):
            if not self._is_given(side) and side.attrs.get("wraps"):
                solved = self._unless((line.rest < -_SAFE) | (line.rest > _SAFE), solved)
        return solved

    def _unless(self, doubt: Tile, solved: Intervals) -> Intervals:
        """Where there is doubt, every position is left to the predicate."""
        may = where(doubt, 0, solved.may[0]), where(doubt, self._limit, solved.may[1])
        return Intervals(may, (solved.must[0], where(doubt, 0, solved.must[1])), solved.tight)

    def _lines(self, node: Node) -> list[_Line]:
        if node.op == "cast" and node.args[0].dtype is DType.int32:
            node = node.args[0]
        absolute = node.op == "abs" and not self._is_given(node)
        line = self._line(node.args[0] if absolute else node)
        return [] if line is None else [line, line.times(-1)] if absolute else [line]

    def _line(self, node: Node) -> _Line | None:
        if node is self._x or node is self._y:
            return _Line(int(node is self._x), int(node is self._y), self._zero)
        if node.dtype not in (DType.int32, DType.int64):
            return None
        if self._is_given(node):
            return _Line(0, 0, _wide(Tile(node)))
        if node.dtype is DType.int32 and node.attrs.get("wraps"):
            return None
        linear = node.op in ("add", "sub", "neg", "identity", "cast") or (
            node.op == "mul" and node.args[1].op == "const"
        )
        lines = [self._line(arg) for arg in node.args] if linear else [None]
        a, b = lines[0], lines[-1]
        if a is None or b is None:
            return None
        if node.op == "mul":  # a large factor is a hash, which relies on wrapping
            factor = node.args[1].attrs["value"]
            return a.times(factor) if abs(factor) * max(abs(a.x_factor), abs(a.y_factor), 1) <= 4096 else None
        return a.plus(b, 1 if node.op == "add" else -1) if len(lines) == 2 else a.times(-1 if node.op == "neg" else 1)

    def _nonnegative(self, line: _Line) -> Intervals:
        kindest, harshest = self._y_range[:: -1 if line.y_factor > 0 else 1]
        may, must = (self._span(line.x_factor, line.rest + y * line.y_factor) for y in (kindest, harshest))
        return Intervals(may, must, True)

    def _span(self, factor: int, rest: Tile) -> tuple[Tile, Tile]:
        """Where factor * x + rest >= 0."""
        if factor == 0:
            return self._zero, where(rest >= 0, self._limit, 0)
        edge = minimum(maximum(-(rest // factor) if factor > 0 else rest // -factor + 1, 0), self._limit)
        return (edge, self._limit) if factor > 0 else (self._zero, edge)
