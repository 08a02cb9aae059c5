"""Sums a gradient whose indices repeat, such as a table's, in shared memory.

Each plane has bins for the box of elements that its scores read, and adds them to the tensor only when that box moves.
A small box has several copies, so that lanes seldom meet in one bin. A GPU adds only integers quickly there, so its
bins are fixed-point numbers, in a unit that follows the size of the terms. The order of the lanes then changes no bit.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence

from attnkit import dsl
from attnkit.components.kernels.common.totals import Total
from attnkit.components.readers.offsets import clamp
from attnkit.dsl import Tile, Variable
from attnkit.layout import Axis, Owner, lane
from attnkit.targets import DType
from attnkit.traits import Request

_LEAST, _USUAL, _FULL = 2.0**23, 2.0**26, 0.99 * 2**31
"""In units: the summed magnitudes of one step, at the least and when the unit is chosen, and of all steps."""
_FINE = 2.0**10
"""Parts of a unit, which a second word counts where gradients have more than 16 bits."""

Again = Callable[[Sequence[Tile]], Sequence[Tile]]
Spread = Callable[[], contextlib.AbstractContextManager[object]]


def words_of_bin(request: Request) -> int:
    """The words of 4 bytes that one bin takes on a GPU."""
    return 1 if request.target.vendor == "cpu" or request.dtype("weights").bytes <= 2 else 2


class Histogram:
    """That of one load. Its bins must be zeros, and it leaves them so."""

    def __init__(self, total: Total, bins: dsl.Bins, request: Request, indices: Sequence[Tile], prologue: dsl.Prologue):
        self._total, self._bins, self._indices = total, bins, indices
        self._dtype, self._lanes = request.dtype("scores"), request.target.plane_size
        self._words = words_of_bin(request)
        self._capacity, self._dims = bins.size // self._words, [dim for dim, each in enumerate(indices) if each.axes]
        self._wrapped = [dim for dim in self._dims if dsl.sides(indices[dim])]
        with prologue.tracing():
            self._box = [Variable.of(name, 0) for _ in self._dims for name in ("corner", "extent")]
            self._copies = Variable.of("copies", 0)
            """It is zero while the bins are not in use."""
            self._scale, self._used = Variable.of("scale", 0.0), Variable.of("used", 0.0)

    def add(self, gradient: Tile, mask: Tile, again: Again, spread: Spread) -> None:
        """Add a step's gradients: straight to the tensor, if their box is too large or one is not finite.

        `again` traces the indices anew, so that no register holds them from one use to the next. What is traced
        within `spread` has its terms hoisted.
        """
        fixed, box = not self._bins.dtype.is_float, list[Tile]()
        gradient, present = (dsl.where(mask, gradient, 0), True) if mask.axes else (gradient, mask)
        size = self._magnitude(gradient) if fixed else dsl.as_tile(1.0)
        with dsl.when((size != 0) & present):
            with spread():
                indices = again(self._indices)
            for dim in self._dims:
                box += self._range(indices[dim], dim)
            units = size * self._scale.get()
            stale = functools.reduce(operator.or_, (new != old.get() for new, old in zip(box, self._box, strict=True)))
            stale |= (self._copies.get() == 0) | (fixed and ~((units >= _LEAST) & (units + self._used.get() < _FULL)))
            with dsl.when(stale):
                self.empty()
                self._start(box, size, gradient.axes)
            with dsl.when(self._copies.get() > 0):
                with spread():
                    small = all(len(each.axes) < 2 or dsl.sides(each) for each in indices)
                    place = self._place(indices if small else again(self._indices), gradient.axes)
                self._count(place, gradient)
                self._used.set(self._used.get() + size * self._scale.get())
            with dsl.when(self._copies.get() == 0, rare=True):
                with spread():
                    indices = again(self._indices)
                self._total.add(gradient, indices, where=gradient != 0)

    def _magnitude(self, gradient: Tile) -> Tile:
        """A bound on the plane's summed magnitudes. As an integer, the largest lane's takes one instruction to find."""
        sums = abs(gradient)
        for axis in gradient.axes:
            sums = dsl.reduce_sum(sums, axis, partial=True)
        most = dsl.fold_plane("max", dsl.bitcast(sums, DType.int32) & 0x7FFFFFFF)
        return dsl.bitcast(most, DType.float32) * self._lanes

    def _range(self, index: Tile, dim: int) -> tuple[Tile, Tile]:
        """The box's corner and extent. An index with sides is taken as it was written, and wrapped only in `empty`."""
        if (sides := dsl.sides(index)) is None:
            low, high = dsl.extremes(index, self._total.size(dim))
            return low, dsl.minimum(high - low, self._capacity) + 1
        ends = [[end.to(DType.uint32) for end in dsl.ends(each.to(DType.int32))] for each in dsl.regrouped(sides)]
        reach = dsl.summed(dsl.minimum(high - low, self._capacity) for low, high in ends)
        return dsl.summed(low for low, _ in ends).to(DType.int32), dsl.nonnegative(reach.to(DType.int32)) + 1

    def _start(self, box: Sequence[Tile], size: Tile, axes: Sequence[Axis]) -> None:
        for variable, value in zip(self._box, box, strict=True):
            variable.set(value)
        count = functools.reduce(lambda a, b: dsl.minimum(a * b, self._capacity + 1), box[1::2])
        copies = (count <= self._capacity).to(DType.int32)
        worthwhile = min(self._capacity, math.prod(axis.registers for axis in axes) * self._lanes // 2)
        for power in range(1, self._lanes.bit_length()):
            copies = dsl.where(count <= worthwhile >> power, 1 << power, copies)
        self._copies.set(dsl.where(size < math.inf, copies, 0))
        self._scale.set(_USUAL / dsl.maximum(size, 2.0**-96))
        self._used.set(0)

    def _place(self, indices: Sequence[Tile], axes: Sequence[Axis]) -> Tile:
        """Each element's bin, as a sum of what its row gives and what its column does."""
        copies, *box = (each.get().to(DType.uint32) for each in (self._copies, *self._box))
        stride, terms, below = copies, list[Tile](), 1
        for axis in reversed(axes):
            terms.append(dsl.as_tile(dsl.number_among(Owner.LANE, axis) * below).to(DType.uint32) & copies - 1)
            below *= axis.without(Owner.REGISTER, Owner.PLANE).size
        for dim, corner, extent in zip(self._dims[::-1], box[-2::-2], box[::-2], strict=True):
            sides = dsl.sides(indices[dim]) or [indices[dim].to(DType.uint32)]
            terms, stride = terms + [each * stride for each in (*sides, 0 - corner)], stride * extent
        return dsl.summed(terms).to(DType.int32)

    def _count(self, index: Tile, gradient: Tile) -> None:
        value = gradient if self._bins.dtype.is_float else gradient * self._scale.get()
        for word in range(self._words):
            whole = value if self._bins.dtype.is_float else dsl.nearest(value)
            self._bins.add(whole, index + word * self._capacity)
            value = (value - whole) * _FINE

    def empty(self) -> None:
        """Add the bins to the tensor."""
        copies, box = dsl.nonnegative(self._copies.get()), [each.get() for each in self._box]
        box[1::2] = [dsl.maximum(extent, 1) for extent in box[1::2]]
        count, lanes = dsl.where(copies > 0, math.prod(box[1::2]), 0), Axis("bin", [lane(self._lanes)])
        self._copies.set(0)
        dsl.barrier(plane_only=True)
        for first in dsl.loop(0, count, self._lanes):
            number = dsl.nonnegative(first + dsl.iota(lanes))
            zeros = dsl.full(0, self._bins.dtype, *self._bins.planes, lanes)
            words = [Variable.of("word", zeros) for _ in range(self._words)]
            for copy in dsl.loop(copies):
                index = number * copies + ((copy + number) & (copies - 1))
                for place, word in enumerate(words):
                    word.set(word.get() + self._bins.take(index + place * self._capacity, number < count))
            value = sum(word.get().to(self._dtype) / _FINE**place for place, word in enumerate(words))
            value = dsl.as_tile(value if self._bins.dtype.is_float else value / self._scale.get())
            indices = list(self._indices)
            for dim, corner, extent in zip(self._dims[::-1], box[-2::-2], box[::-2], strict=True):
                indices[dim], number = corner + (number if dim == self._dims[0] else number % extent), number // extent
                if dim in self._wrapped:
                    size = self._total.size(dim)
                    indices[dim] = clamp(dsl.where(indices[dim] < 0, indices[dim] + size, indices[dim]), 0, size - 1)
            self._total.add(value, indices, where=value != 0)
        dsl.barrier(plane_only=True)
