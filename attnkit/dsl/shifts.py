"""How far one traced index lies from another. A gradient can be gathered, with no atomics, where that is known."""

from __future__ import annotations

from collections import Counter

from attnkit.dsl.evaluate import static_value
from attnkit.dsl.ir import Node
from attnkit.dsl.tile import Tile
from attnkit.targets import DType

_FAR = 2**20
_PAST_EVERY_LENGTH = 2**30 - 1


def shift_between(index: Tile, base: Tile) -> int | None:
    """`index - base`, if that is one moderate constant wherever the index lies within a sequence."""
    terms: Counter[Node] = Counter()
    shift = _expand(index._node, 1, terms) + _expand(base._node, -1, terms)
    return shift if abs(shift) < _FAR and not any(terms.values()) else None


def _expand(node: Node, sign: int, terms: Counter[Node]) -> int:
    """Count a sum's terms, and give its constant."""
    if node.op == "const":
        return sign * int(node.attrs["value"])
    if all(each.dtype in (DType.int32, DType.int64) for each in (node, *node.args)):
        if node.op in ("add", "sub"):
            left, right = node.args
            return _expand(left, sign, terms) + _expand(right, sign if node.op == "add" else -sign, terms)
        if node.op in ("identity", "cast") or (node.op == "min" and node.args[1].low >= _PAST_EVERY_LENGTH):
            return _expand(node.args[0], sign, terms)
    terms[node] += sign
    return 0


def column_shifts(index: Tile, base: Tile, columns: int) -> set[int] | None:
    """Every value of `index - base` with both in [0, columns), if those follow from the tile's coordinates alone."""
    if not (index._node.static and base._node.static and set(index.axes) <= set(base.axes)):
        return None
    to, start = (static_value(each._node, base.axes) for each in (index, base))
    return set((to - start)[(to >= 0) & (to < columns) & (start >= 0) & (start < columns)].tolist())
