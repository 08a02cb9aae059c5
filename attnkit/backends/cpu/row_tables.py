"""Finds buffers that need hold only the addresses of their rows.

A product by FMA takes one operand an element at a time, so it can as well read that from the tensor. Where the buffer
would be a plain copy, a table of rows does its work, for pages and past a sequence's end too.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import attrs

from attnkit.backends.cpu.patterns import split
from attnkit.backends.cpu.place import Place
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.layout import Axis, MemoryDigit, MemoryLayout
from attnkit.targets import DType

LONGEST_ROW = 8192
"""In bytes. A row that is masked off reads as many zeros."""
_SECOND_CACHE, _FIRST_CACHE = 8192, 1024
"""Rows that lie a multiple of so many bytes apart crowd into a few of that cache's sets, and are copied after all.
With vectors of under 16 lanes a product passes over its operand several times, and needs it in the first."""


def replace_copies(body: list[Node], lanes: int) -> None:
    """Rewrite those buffers' stores and loads, in a rewritten kernel.

    Two operations are new. `address` is that of a place, as an integer, and `touch` keeps a load's prefetch alive.
    """
    accesses: dict[ir.Buffer, list[Node]] = defaultdict(list)
    for node in ir.walk(body):
        if (place := node.attrs.get("place")) and isinstance(place.memory, ir.Buffer):
            accesses[place.memory].append(node)
    replaced: dict[Node, list[Node]] = {}
    for buffer, (store, *loads) in accesses.items():
        by_elements = loads and all(each.attrs.get("by_elements") for each in loads)
        if buffer.slots == 1 and store.op == "store" and by_elements and (axes := _copied_rows(store)):
            table = _Table(store, *axes)
            replaced[store] = table.fill(_SECOND_CACHE if lanes >= 16 else _FIRST_CACHE)
            replaced |= {load: table.read(load) for load in loads}
    for block in (body, *(node.body for node in ir.walk(body) if node.body)):
        block[:] = [each for node in block for each in replaced.get(node, [node])]


def _copied_rows(store: Node) -> tuple[Axis, Axis] | None:
    """The axes of the rows and the columns, if whole rows of a constant tensor are stored, and stay contiguous."""
    load = store.args[-1]
    place = load.attrs.get("place")
    if place and isinstance(place.memory, ir.TensorSpec) and not place.memory.writable and len(load.axes) == 2:
        for rows, columns in (load.axes, load.axes[::-1]):
            alongs = [split(each.attrs["place"], columns)[1] for each in (load, store)]
            plain = all([(x.op, stride) for x, stride in each.terms] == [("iota", 1)] for each in alongs)
            if plain and not alongs[0].masks and rows.size > 1 and columns.size * load.dtype.bytes <= LONGEST_ROW:
                return rows, columns
    return None


class _Table:
    def __init__(self, store: Node, rows: Axis, columns: Axis) -> None:
        self._store, self._rows, self._columns = store, rows, columns
        self._buffer = ir.Buffer("rows", DType.int64, MemoryLayout((MemoryDigit(rows.name, rows.size, 1),)), 1)
        self._block: list[Node] = []

    def fill(self, crowding: int) -> list[Node]:
        """What replaces the store."""
        store, load = self._store, self._store.args[-1]
        copy = attrs.evolve(load, attrs=dict(load.attrs))
        self._block = copying = [copy, attrs.evolve(store, args=(*store.args[:-1], copy))]
        self._enter(store)
        self._block = []
        self._enter(load)
        self._add("touch", load, dtype=load.dtype, axes=load.axes)
        first, second = (self._entry(self._add("const", dtype=DType.int32, value=row)) for row in range(2))
        rest = self._add("and", self._add("sub", second, first), self._add("const", value=crowding - 1))
        crowded = self._add("eq", rest, self._add("const", value=0), dtype=DType.bool)
        self._add("when", crowded, rare=False).body = copying
        return self._block

    def read(self, load: Node) -> list[Node]:
        """What replaces a load. That is itself changed, since its product refers to it."""
        self._block = []
        row, column = map(self._iota, sorted(load.axes, key=lambda axis: axis.name != self._rows.name))
        load.attrs["place"] = place = Place(self._buffer, ((column, 1),), start=self._entry(row))
        load.args = place.nodes
        return [*self._block, load]

    def _enter(self, access: Node) -> None:
        """Point the table at the rows of an access."""
        rows, row = split(access.attrs["place"], self._columns)[0], self._iota(self._rows)
        address = self._add("address", *rows.nodes, axes=row.axes, place=rows)
        self._add("store", row, address, axes=row.axes, place=Place(self._buffer, ((row, 1),)))

    def _entry(self, row: Node) -> Node:
        return self._add("load", row, axes=row.axes, place=Place(self._buffer, ((row, 1),)))

    def _iota(self, axis: Axis) -> Node:
        return self._add("iota", dtype=DType.int32, axes=(axis,))

    def _add(self, op: str, *args: Node, dtype: DType = DType.int64, axes: tuple[Axis, ...] = (), **facts: Any) -> Node:
        self._block.append(Node(op, args, facts, dtype, axes, self._store.origin, []))
        return self._block[-1]
