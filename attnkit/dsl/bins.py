"""Counters in shared memory, reached by run-time indices."""

from __future__ import annotations

from attnkit.dsl import elementwise, ir
from attnkit.dsl.builder import current
from attnkit.dsl.control import barrier
from attnkit.dsl.functions import Value, full, iota
from attnkit.dsl.tile import Tile, node_of
from attnkit.layout import Axis, MemoryDigit, MemoryLayout, Owner, lane, register
from attnkit.targets import DType


class Bins:
    """`size` words for each plane along an axis, a multiple of the lanes. A GPU adds only int32 quickly.

    Additions need no barrier among themselves, and a plane's barrier between them and the other operations.
    """

    def __init__(self, name: str, dtype: DType, size: int, owners: Axis) -> None:
        """Declare them, and zero them."""
        builder, lanes = current(), current().kernel.target.plane_size
        self.dtype, self.size = dtype, size
        self.planes = (owners.without(Owner.REGISTER, Owner.LANE),) if owners.owned_by(Owner.PLANE) else ()
        digits = MemoryDigit("bin", size, 1), *(MemoryDigit(axis.name, axis.size, size) for axis in self.planes)
        self._buffer = ir.Buffer(name, dtype, MemoryLayout(digits), 1)
        builder.kernel.buffers.append(self._buffer)
        zeros = full(0, dtype, *self.planes, Axis("bin", [lane(lanes), register(size // lanes)]))
        builder.emit("shared_store", [node_of(0), zeros._node], dtype, zeros.axes, buffer=self._buffer)
        barrier(plane_only=True)

    def add(self, value: Tile, index: Tile) -> None:
        """Add each element to one of its plane's bins."""
        self._emit("bins_add", index, node_of(value, self.dtype))

    def take(self, index: Tile, where: Value) -> Tile:
        """Read distinct bins, and leave zeros in them. It gives zero where the condition fails."""
        return Tile(self._emit("bins_take", index, node_of(where, DType.bool)))

    def _emit(self, op: str, index: Tile, operand: ir.Node) -> ir.Node:
        given = {axis.name: axis for axis in (*index.axes, *operand.axes)}
        plane = number_among(Owner.PLANE, *(given.get(axis.name, axis) for axis in self.planes))
        args = node_of(index + plane * self.size), operand
        return current().emit(op, args, self.dtype, elementwise.join_axes(x.axes for x in args), buffer=self._buffer)


def number_among(owner: Owner, *axes: Axis) -> Value:
    """For each element of a tile, a number that tells apart the lanes, or the planes, that hold different parts."""
    number: Value = 0
    below = 1
    for axis in axes:
        for digit, step in axis.strides():
            if digit.owner is owner:
                number, below = number + iota(axis) // step % digit.size * below, below * digit.size
    return number
