"""Tiles whose loads start a step before they are needed."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable

from attnkit.dsl import ir
from attnkit.dsl.builder import current
from attnkit.dsl.control import Variable
from attnkit.dsl.ir import Node
from attnkit.dsl.tile import Tile


class InFlight:
    """A variable for such a tile.

    Computing with a load waits for it. So if `encoded` allows it, and the tile is decoded from bytes that take fewer
    registers than it does, those are kept instead, and decoded when they are needed. Of a tile that
    will be copied without registers, only what it looks up in a `table`, such as its pages, is kept.
    """

    def __init__(self, name: str, like: Tile, *, encoded: bool = False, table: str | None = None) -> None:
        loads = {tensor: load for tensor, load in _loads(like._node).items() if load.axes}
        from_bytes = like._node.op != "load" and any(load.dtype.bytes == 1 for load in loads.values())
        self._whole, self._parts = None, {}
        if table:
            load = _loads(like._node).get(table)  # a tile of a workspace has no pages
            self._parts = {table: Variable(name, load.dtype, *load.axes)} if load else {}
        elif encoded and from_bytes and sum(map(_bytes, loads.values())) < _bytes(like._node):
            self._parts = {tensor: Variable(name, load.dtype, *load.axes) for tensor, load in loads.items()}
        else:
            self._whole = Variable(name, like.dtype, *like.axes)

    def __bool__(self) -> bool:
        """Whether it can be used here. Each job that a kernel traces needs its own."""
        return all(current().sees(each._node) for each in (self._whole, *self._parts.values()) if each)

    def set(self, tile: Tile) -> None:
        """Start the loads of a tile that is traced as `like` was."""
        if self._whole:
            self._whole.set(tile)
        for tensor, variable in self._parts.items():
            variable.set(Tile(_loads(tile._node)[tensor]))

    def get(self, trace: Callable[[], Tile]) -> Tile:
        """The tile that was set last, which `trace` would give again."""
        if self._whole:
            return self._whole.get()
        root, new = trace()._node, {}
        for tensor, variable in self._parts.items():
            new[_loads(root)[tensor]] = kept = variable.get()._node
            kept.loose = False
        for node in ir.ancestors([root]):
            if node not in new and any(arg in new for arg in node.args):
                args = [new.get(arg, arg) for arg in node.args]
                new[node] = current().emit(node.op, args, node.dtype, node.axes, **node.attrs)
        return Tile(new.get(root, root))


def _loads(root: Node) -> dict[str, Node]:
    """The nearest loads that a node is computed from, of tensors that have only one."""
    reached, order = set(root.args), ir.ancestors(root.args)
    for node in reversed(order):
        if node in reached and node.op in ir.ELEMENTWISE:
            reached.update(node.args)
    loads = [(node.attrs["tensor"].name, node) for node in order if node in reached and node.op == "load"]
    counts = Counter(tensor for tensor, _ in loads)
    return {tensor: node for tensor, node in loads if counts[tensor] == 1}


def _bytes(node: Node) -> int:
    """Of one unit's registers."""
    return math.prod(axis.registers for axis in node.axes) * node.dtype.bytes
