"""Finds the terms of a score: its parts that vary only with the row, with the column, or with their difference."""

from __future__ import annotations

import enum
from collections.abc import Container, Iterable, Mapping

from attnkit.dsl import elementwise, ir
from attnkit.dsl.builder import current
from attnkit.dsl.ir import Node
from attnkit.dsl.lines import Lines
from attnkit.dsl.tile import Tile
from attnkit.layout import Axis
from attnkit.targets import DType

_WHOLE_NUMBERS = (DType.int32, DType.int64)
_FREE = frozenset({"identity", "detach", "cast", "abs", "neg", "not"})
_SLOW = ir.FLOAT_FUNCTIONS | {"load", "div", "floordiv", "mod"}
_EXCHANGE_COST = 2
"""Of fetching a value from another lane, in plain operations."""


class Varies(enum.Enum):
    """All that a value depends on, within a tile."""

    NEVER = "nothing"
    ROW = "row"
    COLUMN = "column"
    DIAGONAL = "diagonal"
    FREELY = "score"


def is_pure(node: Node) -> bool:
    """Whether a node gives the same from the same operands, wherever it is placed."""
    return node.op in ir.ELEMENTWISE or (node.op == "load" and not node.attrs["tensor"].writable)


class Terms:
    """The analysis of values over a tile's rows and columns."""

    def __init__(self, rows: Axis, columns: Axis) -> None:
        self.rows, self.columns = rows, columns
        self.lines = {Varies.COLUMN: Lines(rows, columns, False), Varies.DIAGONAL: Lines(rows, columns, True)}
        self._varies: dict[Node, Varies] = {}
        self._slopes: dict[Node, tuple[int, int] | None] = {}

    def varies(self, node: Node) -> Varies:
        """How a value varies."""
        for each in ir.ancestors([node], lambda each: each.args if each.axes and each not in self._varies else ()):
            if each not in self._varies:
                self._slopes[each] = self._find_slopes(each)
                self._varies[each] = self._classify(each)
        return self._varies[node]

    def slopes(self, node: Node) -> tuple[int, int] | None:
        """By how much an integer grows from row to row and from column to column, if it is linear."""
        self.varies(node)
        return self._slopes[node]

    def is_linear(self, index: Tile) -> bool:
        """Whether an integer grows steadily with the row or the column."""
        return any(self.slopes(index._node) or ())

    def vary_freely(self, tiles: Iterable[Tile]) -> bool:
        """Whether what follows from all of these is no term."""
        kinds = {self.varies(tile._node) for tile in tiles} - {Varies.NEVER}
        return len(kinds) > 1 or Varies.FREELY in kinds

    def is_costly(self, node: Node) -> bool:
        """Whether a term takes more to compute than to fetch."""

        def counts(each: Node) -> bool:
            return is_pure(each) and (not node.axes or self.slopes(each) is None)

        inner = filter(counts, ir.ancestors([node], lambda each: each.args if counts(each) else ()))
        work = [each.op for each in inner if each.op not in _FREE]
        return len(work) > _EXCHANGE_COST or not _SLOW.isdisjoint(work)

    def _classify(self, node: Node) -> Varies:
        if not node.axes:
            return Varies.NEVER
        if node.op == "iota":
            return {self.rows: Varies.ROW, self.columns: Varies.COLUMN}.get(node.axes[0], Varies.FREELY)
        if not is_pure(node) or not set(node.axes) <= {self.rows, self.columns}:
            return Varies.FREELY
        slopes = self._slopes[node]
        if node.op in ir.COMPARISONS and not any(arg.attrs.get("wraps") for arg in node.args):
            slopes = self._combined("sub", node.args)
        if slopes and slopes[0] == -slopes[1] != 0:
            return Varies.DIAGONAL
        kinds = {self._varies[arg] for arg in node.args} - {Varies.NEVER}
        broadcasts = all(len(arg.axes) < len(node.axes) for arg in node.args)
        return kinds.pop() if len(kinds) == 1 and not broadcasts else Varies.FREELY

    def _find_slopes(self, node: Node) -> tuple[int, int] | None:
        if not node.axes:
            return 0, 0
        if node.op == "iota":
            return {self.rows: (1, 0), self.columns: (0, 1)}.get(node.axes[0])
        if node.dtype not in _WHOLE_NUMBERS or (node.op == "cast" and node.args[0].attrs.get("wraps")):
            return None
        return self._combined(node.op, node.args)

    def _combined(self, op: str, args: tuple[Node, ...]) -> tuple[int, int] | None:
        factors = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "identity": (1,), "detach": (1,), "cast": (1,)}.get(op)
        if op == "mul" and args[1].op == "const":
            factors = args[1].attrs["value"], 0
        slopes = [found for arg in args if arg.dtype in _WHOLE_NUMBERS and (found := self._slopes.get(arg))]
        if factors is None or len(slopes) != len(factors):
            return None
        row, column = (sum(f * each[side] for f, each in zip(factors, slopes, strict=True)) for side in (0, 1))
        return row, column


def is_on_lines(tile: Tile, rows: Axis) -> bool:
    """Whether a tile is the same all down each column, or each diagonal."""
    analyses = (Terms(rows, columns) for columns in tile.axes if columns != rows)
    return any(terms.varies(tile._node) in terms.lines for terms in analyses)


def fetches(score: Tile, rows: Axis, columns: Axis) -> int:
    """The registers that a score's operands take: one for each term on a line, and two for any other load."""
    terms = Terms(rows, columns)

    def is_fetched(node: Node) -> bool:
        return terms.varies(node) in terms.lines and terms.is_costly(node)

    reached = ir.ancestors([score._node], lambda node: () if is_fetched(node) or not node.axes else node.args)
    return sum(is_fetched(node) or 2 * (node.op == "load" and len(node.axes) > 1) for node in reached)


def moved(node: Node, coordinates: Mapping[Axis, Node], also: Container[Node] = ()) -> Node:
    """Compute a pure value again at other coordinates. Of what they do not change, the nodes of `also` are copied."""
    copies: dict[Node, Node] = {}
    for each in ir.ancestors([node], lambda x: x.args if is_pure(x) and (x.axes or x in also) else ()):
        if each.op == "iota" and each.axes[0] in coordinates:
            copies[each] = coordinates[each.axes[0]]
        elif is_pure(each) and (each in also or any(arg in copies for arg in each.args)):
            args = [copies.get(arg, arg) for arg in each.args]
            axes = elementwise.join_axes(arg.axes for arg in args)
            copies[each] = current().emit(each.op, args, each.dtype, axes, **each.attrs)
    return copies.get(node, node)
