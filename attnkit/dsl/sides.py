"""Indices that are a row's term plus a column's, as the offset between two pixels is."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable

from attnkit.dsl.builder import current
from attnkit.dsl.functions import maximum, minimum
from attnkit.dsl.ir import Node
from attnkit.dsl.ranges import over_all_lanes
from attnkit.dsl.reductions import fold_plane
from attnkit.dsl.tile import Tile
from attnkit.layout import Axis
from attnkit.targets import DType

_FAR = 2**30


def sides(position: Tile) -> list[Tile] | None:
    """Terms along one axis or none whose sum, in uint32, is what a hook wrote for this position along two."""
    written = current().positions.get(position._node)
    return _terms(written, DType.uint32) if written and len(written.axes) > 1 else None


def may_wrap(position: Tile) -> bool:
    """Whether what a hook wrote for a position may be negative."""
    return current().positions[position._node].low < 0


def regrouped(terms: Iterable[Tile]) -> list[Tile]:
    """The sum of those along each set of axes, the fewest axes first. Scalars join the next."""
    groups: dict[frozenset[Axis], Tile] = {}
    for term in sorted(terms, key=lambda term: len(term.axes)):
        key = frozenset(term.axes)
        groups[key] = groups[key] + term if key in groups else term
    scalar, *others = groups.values()
    return [others[0] + scalar, *others[1:]] if others and not scalar.axes else [scalar, *others]


def summed(terms: Iterable[Tile]) -> Tile:
    """Their sum, with one addition for each element of a tile."""
    return functools.reduce(operator.add, regrouped(terms))


def rows_within(index: Tile, size: Tile, rows: Axis) -> Tile | None:
    """For each row, what implies that all of a tile's indices are in range, if they have sides."""
    terms = _terms(index._node, DType.int64 if index.dtype is DType.int64 else DType.uint32)
    if terms is None:
        return None
    own, across = (
        summed(x for x in terms if (x.axes in ((), (rows,))) == of_row).to(index.dtype) for of_row in (True, False)
    )
    low, high = ends(minimum(maximum(across, -_FAR), _FAR).to(DType.int32))
    own = own.to(DType.int64)
    return (low > -_FAR) & (high < _FAR) & (own >= -size - low) & (own < size - high)


def ends(tile: Tile) -> tuple[Tile, Tile]:
    """The least and the greatest that this plane holds."""
    tile = over_all_lanes(tile._node) if len(tile.axes) == 1 else tile
    return fold_plane("min", tile), fold_plane("max", tile)


def _terms(node: Node, ring: DType) -> list[Tile] | None:
    if len(node.axes) < 2:
        return [Tile(node).to(ring)]
    if not node.args or not node.args[0].dtype.is_integer or node.args[0].dtype.bytes < 4 or node.dtype.bytes < 4:
        return None
    if node.dtype.bytes < ring.bytes and (node.attrs.get("wraps") or node.dtype is DType.uint32):
        return None
    parts = [_terms(arg, ring) for arg in node.args] if node.op in ("add", "sub", "neg", "mul", "cast") else [None]
    if parts[0] is None or parts[-1] is None:
        return None
    first, last = parts[0], parts[-1]
    if node.op == "mul":
        return None if node.args[1].axes else [term * last[0] for term in first]
    if node.op in ("sub", "neg"):
        last = [0 - term for term in last]
    return first + last if len(parts) > 1 else last
