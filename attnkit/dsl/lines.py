"""The columns and the diagonals of a tile, as lines of values that a plane's lanes divide among them.

What is the same all down a column or a diagonal is computed once on a line, and `expand`ed. A gradient takes the way
back. Both need only exchanges between lanes, and each plane has its own line.
"""

from __future__ import annotations

from typing import Any

import attrs

from attnkit.dsl.builder import current
from attnkit.dsl.functions import Value, iota, maximum, minimum
from attnkit.dsl.reductions import reduce_sum
from attnkit.dsl.tile import Tile
from attnkit.layout import Axis, Digit, Owner, lane, register
from attnkit.targets import Target


@attrs.frozen
class Lines:
    """The columns of a tile, or its diagonals, numbered within each plane's rows. Planes do not divide the columns."""

    rows: Axis
    columns: Axis
    diagonal: bool
    square: int = 0
    """If it is given, each square of this size has diagonals of its own, and twice as many numbers for them."""

    def number(self, row: Any, column: Any) -> Any:
        """The line through an element, whose row counts from its plane's first. Takes integers or arrays."""
        if size := self.square:
            return (row // size * self.columns.size + column // size * size) * 2 + row % size - column % size + size - 1
        return row - column + (self.columns.size - 1) if self.diagonal else column

    @property
    def count(self) -> int:
        """How many numbers a plane's lines take."""
        if self.square:
            return self.number(self.height - 1, self.columns.size - self.square) + 1
        return self.columns.size + (self.height - 1) * self.diagonal

    @property
    def height(self) -> int:
        """From a plane's first row to its last."""
        return 1 + sum((digit.size - 1) * step for digit, step in self.rows.strides() if digit.owner is not Owner.PLANE)

    @property
    def planes(self) -> tuple[Axis, ...]:
        """The axis that tells planes apart, if they have different rows."""
        return (self.rows.without(Owner.REGISTER, Owner.LANE),) if self.rows.owned_by(Owner.PLANE) else ()

    def pays(self, target: Target) -> bool:
        """Whether values can be expanded from a line, and a unit then computes fewer of them."""
        if self.columns.owned_by(Owner.PLANE) or (target.vendor == "cpu" and not self.diagonal):
            return False
        if size := self.square:
            whole = self.columns.size % size == 0 == max(size, self.height) % min(size, self.height)
            if not whole or self.height != self.rows.plane_run or max(map(_reach, (self.rows, self.columns))) >= size:
                return False
        held = self.columns.registers * (self.rows.registers if self.diagonal else 1)
        if 2 * self.axis(target).registers > held:
            return False
        reach = _reach(self.columns) + _reach(self.rows) * self.diagonal
        turns = not self.diagonal or self.rows.owned_by(Owner.LANE) == self.rows.digits[:1] != ()
        return target.vendor == "cpu" or (reach < target.plane_size and turns)

    def axis(self, target: Target) -> Axis:
        """The layout from which a line is expanded."""
        return Axis("line", [lane(target.plane_size), register(-(-self.count // target.plane_size))])

    def element(self, line: Axis) -> dict[Axis, Tile]:
        """The coordinates of some element of each line. Numbers of no line repeat the one before."""
        if not self.diagonal:
            return {self.columns: minimum(iota(line), self.count - 1)}
        number, last, height = iota(line), self.columns.size - 1, self.height
        top: Value = 0
        left: Value = 0
        if size := self.square:
            across, down = self.columns.size // size, -(-height // size)
            place = minimum(number // (2 * size), across * down - 1)
            top, left = place // across * size, place % across * size
            number, last, height = number % (2 * size), size - 1, min(height, size)
        number = minimum(number, last + height - 1)
        below = 1
        for digit, step in self.rows.strides():
            if digit.owner is Owner.PLANE:
                top, below = top + iota(self.planes[0]) // below % digit.size * step, below * digit.size
        return {self.rows: maximum(number - last, 0) + top, self.columns: maximum(last - number, 0) + left}

    def sums(self, tile: Tile) -> tuple[Tile, Axis]:
        """The sum of each line within each plane, and the axis of lines. Numbers of no line have zeros."""
        tile, target = tile.broadcast(self.rows, self.columns), current().kernel.target
        if target.vendor == "cpu" and not self.diagonal:
            return reduce_sum(tile, self.rows), self.columns
        if not self.diagonal and self.rows.registers > 1:  # apart from the exchanges, so that it can go by strips
            folded = attrs.evolve(self, rows=self.rows.without(Owner.REGISTER))
            return folded.sums(reduce_sum(tile, self.rows, partial=True))
        line = self.axis(target) if target.vendor == "cpu" else self._summed_axis()
        return Tile(current().emit("line_sums", [tile._node], tile.dtype, (*self.planes, line), lines=self)), line

    def _summed_axis(self) -> Axis:
        """Two lanes that hold parts of the same sums each take half of them, so a lane digit replaces a register's."""
        digits, adding = list(self.columns.digits), self.rows
        if self.diagonal:
            digits, adding = [self.rows.digits[0], register(-(-self.count // self.rows.digits[0].size))], self.columns
        for bit in lane_bits(adding.digits):
            at = next((at for at, each in enumerate(digits) if each.owner is Owner.REGISTER and each.size > 1), None)
            if at is not None and (digits[at].size % 2 == 0 or at == len(digits) - 1):
                digits[at : at + 1] = lane(2, bit), register(-(-digits[at].size // 2))
        return Axis("line", digits)


def _reach(axis: Axis) -> int:
    """The most that a lane adds to a coordinate."""
    return sum((digit.size - 1) * step for digit, step in axis.strides() if digit.owner is Owner.LANE)


def lane_bits(digits: tuple[Digit, ...]) -> list[int]:
    """The bits of a lane's index that make up these digits, from the least significant of the coordinate."""
    return [d.step << bit for d in digits if d.owner is Owner.LANE for bit in range(d.size.bit_length() - 1)]
