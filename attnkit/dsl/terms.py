"""Finds the terms of a score: its parts that vary only with the row, with the column, or with their difference."""

from __future__ import annotations

import enum
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from attnkit.dsl import elementwise, ir
from attnkit.dsl.bounds import power_of_two_dividing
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
_DIVISORS: dict[str, Callable[[int], int]] = {
    **dict.fromkeys(("floordiv", "mod"), lambda divisor: divisor),
    "shr": lambda count: 1 << count % 32,
    "and": lambda mask: mask + 1,
}
CLASSES = 4
"""Among so many entries of a table, choosing costs less than reading one for each score."""
SQUARES = (32, 16)
"""The squares within which an image's offsets follow the diagonals, if one of these divides its width."""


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

    def __init__(self, rows: Axis, columns: Axis, square: int = 0) -> None:
        """With a `square`, it is that of each aligned square of this size, where a quotient may be constant."""
        self.rows, self.columns, self._square = rows, columns, square
        squares = (Lines(rows, columns, True, each) for each in SQUARES if not square)
        self._squares = {
            each: Terms(rows, columns, each.square) for each in squares if each.pays(current().kernel.target)
        }
        self._lines: dict[Node, Lines] = {}
        self._varies: dict[Node, Varies] = {}
        self._slopes: dict[Node, tuple[int, int] | None] = {}

    def varies(self, node: Node) -> Varies:
        """How a value varies."""
        for each in ir.ancestors([node], lambda each: each.args if each.axes and each not in self._varies else ()):
            if each not in self._varies:
                self._slopes[each] = self._find_slopes(each)
                self._varies[each] = self._classify(each)
                if self._varies[each] is Varies.FREELY or (each.axes and any(x in self._lines for x in each.args)):
                    self._varies[each] = self._classify_in_squares(each)
        return self._varies[node]

    def _classify_in_squares(self, node: Node) -> Varies:
        for lines, terms in self._squares.items():
            if len(node.axes) > 1 and terms.varies(node) in (Varies.DIAGONAL, Varies.NEVER):
                self._lines[node] = lines
                return Varies.DIAGONAL
        return Varies.FREELY

    def lines(self, node: Node) -> Lines | None:
        """Those along which a value stays the same."""
        varies = self.varies(node)
        if varies not in (Varies.COLUMN, Varies.DIAGONAL):
            return None
        return self._lines.get(node) or Lines(self.rows, self.columns, varies is Varies.DIAGONAL)

    def slopes_on(self, lines: Lines | None, node: Node) -> tuple[int, int] | None:
        """`slopes`, within one square of some lines."""
        return (self._squares.get(lines, self) if lines else self).slopes(node)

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

    def is_in_squares(self, tile: Tile) -> bool:
        """Whether a value follows the diagonals only within squares."""
        return self.varies(tile._node) is Varies.DIAGONAL and tile._node in self._lines

    def class_dim(self, positions: Sequence[Tile]) -> int | None:
        """The dimension that a column's class indexes, if rows index the others and the classes may be few."""
        kinds = [self.varies(each._node) for each in positions]
        if kinds.count(Varies.COLUMN) != 1 or {*kinds} - {Varies.NEVER} != {Varies.ROW, Varies.COLUMN}:
            return None
        dim = kinds.index(Varies.COLUMN)
        written = current().positions.get(positions[dim]._node, positions[dim]._node)
        chosen = any(each.op in ("load", "select") and each.axes for each in ir.ancestors([written]))
        return dim if chosen or 0 <= written.low <= written.high < CLASSES else None

    def is_costly(self, node: Node) -> bool:
        """Whether a term takes more to compute than to fetch."""

        lines = self.lines(node)

        def counts(each: Node) -> bool:
            return is_pure(each) and (not node.axes or self.slopes_on(lines, each) is None)

        inner = filter(counts, ir.ancestors([node], lambda each: each.args if counts(each) else ()))
        work = [each.op for each in inner if each.op not in _FREE]
        return len(work) > _EXCHANGE_COST or not _SLOW.isdisjoint(work)

    def _classify(self, node: Node) -> Varies:
        if not node.axes or (self._square and self._slopes[node] == (0, 0)):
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
        if self._square and not kinds:
            return Varies.NEVER
        broadcasts = all(len(arg.axes) < len(node.axes) for arg in node.args)
        return kinds.pop() if len(kinds) == 1 and not broadcasts else Varies.FREELY

    def _find_slopes(self, node: Node) -> tuple[int, int] | None:
        if not node.axes:
            return 0, 0
        if node.op == "iota":
            return {self.rows: (1, 0), self.columns: (0, 1)}.get(node.axes[0])
        if node.dtype not in _WHOLE_NUMBERS or (node.op == "cast" and node.args[0].attrs.get("wraps")):
            return None
        if self._square and _divides_squares(node, self._square):
            return self._slopes[node.args[0]] if node.op in ("mod", "and") else (0, 0)
        if self._square and is_pure(node) and all(self._varies.get(x, Varies.NEVER) is Varies.NEVER for x in node.args):
            return 0, 0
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


def _divides_squares(node: Node, size: int) -> bool:
    """Whether it is the quotient or the remainder of an aligned run of coordinates, by a multiple of that size."""
    if node.op not in _DIVISORS or node.args[1].op != "const" or (value := node.args[1].attrs["value"]) <= 0:
        return False
    run = node.args[0]
    while run.op == "identity" or (run.op == "add" and power_of_two_dividing(run.args[1]) % size == 0):
        if any(arg.axes for arg in run.args[1:]):
            return False
        run = run.args[0]
    return run.op == "iota" and _DIVISORS[node.op](value) % size == 0


def is_on_lines(tile: Tile, rows: Axis) -> bool:
    """Whether a tile is the same all down each column, or each diagonal."""
    analyses = (Terms(rows, columns) for columns in tile.axes if columns != rows)
    return any(terms.lines(tile._node) for terms in analyses)


def fetches(score: Tile, rows: Axis, columns: Axis) -> int:
    """The registers that a score's operands take: one for each term on a line, and two for any other load."""
    terms = Terms(rows, columns)

    def is_fetched(node: Node) -> bool:
        return terms.lines(node) is not None and terms.is_costly(node)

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
