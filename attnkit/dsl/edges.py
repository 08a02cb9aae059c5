"""Interval analysis in two steps, so that what is measured along one edge of a block serves every block beside it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from attnkit.dsl import ir
from attnkit.dsl.control import when
from attnkit.dsl.functions import full
from attnkit.dsl.ir import Node
from attnkit.dsl.ranges import Analysis, Range, substitute
from attnkit.dsl.reductions import reduce_max, reduce_min
from attnkit.dsl.tile import Tile
from attnkit.targets import DType


class Edges:
    """Predicates of two symbols, and their parts that depend on one alone, such as a document's number."""

    def __init__(self, predicates: Sequence[Tile]) -> None:
        self._predicates, survey = predicates, _FromRanges({})
        with when(False):
            for each in predicates:
                survey.truth(each._node)
        self._parts = list(survey.met)
        self.opaque = survey.opaque
        """Whether some part mixes the two in a way that has no bounds."""

    def _along(self, symbol: Tile) -> list[Node]:
        return [part for part in self._parts if part.axes == symbol.axes]

    def count(self, symbol: Tile) -> int:
        """How many parts depend on a symbol."""
        return len(self._along(symbol))

    def reads(self, symbol: Tile) -> bool:
        """Whether one of them looks it up in a tensor."""
        return any(node.op == "load" and node.axes for node in ir.ancestors(self._along(symbol)))

    def measure(self, symbol: Tile, coordinates: Tile) -> list[Range]:
        """The least and the greatest value of each of them, as int64, over a tile of coordinates along one axis."""
        (axis,), ranges = coordinates.axes, []
        for part in self._along(symbol):
            tile = substitute(part, {symbol._node: coordinates._node}, {symbol.axes[0]: axis}).broadcast(axis)
            tile = tile.to(DType.int32) if tile.dtype is DType.bool else tile
            ranges.append((reduce_min(tile, axis).to(DType.int64), reduce_max(tile, axis).to(DType.int64)))
        return ranges

    def verdicts(self, *measured: tuple[Tile, Sequence[Range]]) -> list[tuple[Tile, Tile]]:
        """Whether each predicate may hold, and whether it must, given each symbol's ranges. Those may be tiles."""
        ranges = {part: x for symbol, each in measured for part, x in zip(self._along(symbol), each, strict=True)}
        analysis = _FromRanges(ranges)
        return [(may, must) for must, may in (analysis.truth(each._node) for each in self._predicates)]


class _FromRanges(Analysis):
    def __init__(self, ranges: Mapping[Node, Range]) -> None:
        super().__init__()
        self._ranges, self.met, self.opaque = ranges, dict[Node, None](), False

    def edge_range(self, node: Node) -> Range | None:
        if not node.axes:
            return Tile(node).to(DType.int64), Tile(node).to(DType.int64)
        if not _follows_from_symbol(node):
            return None
        self.met[node] = None
        return self._ranges.get(node) or (full(0, DType.int64), full(1, DType.int64))

    def edge_truth(self, node: Node) -> Range:
        found = self.edge_range(node)
        return self.mixed_truth(node) if found is None else (found[0] != 0, found[1] != 0)

    def mixed_truth(self, node: Node) -> Range:
        self.opaque = True
        return full(False, DType.bool), full(True, DType.bool)


def _follows_from_symbol(node: Node) -> bool:
    along = (each for each in ir.ancestors([node]) if each.axes)
    return all(each.axes == node.axes and (each.op in ("iota", "load") or each.op in ir.ELEMENTWISE) for each in along)
