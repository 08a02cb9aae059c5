"""Sums a gradient whose indices repeat, such as a table's, in shared memory.

Each plane has bins for the box of elements that its scores read, and adds them to the tensor only when that box moves.
A small box has several copies, so that lanes seldom meet in one bin. A GPU adds only integers quickly there, so its
bins are fixed-point numbers, in a unit that follows the size of the terms. The order of the lanes then changes no bit.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

from attnkit import dsl
from attnkit.components.kernels.common.totals import Total
from attnkit.dsl import Tile, Variable
from attnkit.layout import Axis, Owner, lane
from attnkit.targets import DType
from attnkit.traits import Request

_LEAST, _USUAL, _FULL = 2.0**23, 2.0**26, 0.99 * 2**31
"""In units: the summed magnitudes of one step, at the least and when the unit is chosen, and of all steps."""
_FINE = 2.0**10
"""Parts of a unit, which a second word counts where gradients have more than 16 bits."""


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
        with prologue.tracing():
            self._box = [Variable.of(name, 0) for _ in self._dims for name in ("corner", "extent")]
            self._copies = Variable.of("copies", 0)
            """It is zero while the bins are not in use."""
            self._scale, self._used = Variable.of("scale", 0.0), Variable.of("used", 0.0)

    def add(self, gradient: Tile, mask: Tile, again: Callable[[Sequence[Tile]], Sequence[Tile]]) -> None:
        """Add a step's gradients: straight to the tensor, if their box is too large or one is not finite.

        `again` traces the indices anew, so that no register holds them from one use to the next.
        """
        fixed, box = not self._bins.dtype.is_float, list[Tile]()
        gradient, present = (dsl.where(mask, gradient, 0), True) if mask.axes else (gradient, mask)
        size = dsl.fold_plane("sum", abs(gradient)) if fixed else dsl.as_tile(1.0)
        with dsl.when((size != 0) & present):
            indices = again(self._indices)
            for dim in self._dims:
                low, high = dsl.extremes(indices[dim], self._total.size(dim))
                box += low, dsl.minimum(high - low, self._capacity) + 1
            units = size * self._scale.get()
            stale = functools.reduce(operator.or_, (new != old.get() for new, old in zip(box, self._box, strict=True)))
            stale |= (self._copies.get() == 0) | (fixed and ~((units >= _LEAST) & (units + self._used.get() < _FULL)))
            with dsl.when(stale):
                self.empty()
                self._start(box, size, gradient.axes)
            with dsl.when(self._copies.get() > 0):
                self._count(again(self._indices), gradient)
                self._used.set(self._used.get() + size * self._scale.get())
            with dsl.when(self._copies.get() == 0, rare=True):
                self._total.add(gradient, again(self._indices), where=gradient != 0)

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

    def _count(self, indices: Sequence[Tile], gradient: Tile) -> None:
        value = gradient if self._bins.dtype.is_float else gradient * self._scale.get()
        stride, box = self._copies.get(), [each.get() for each in self._box]
        index = (stride - 1) & dsl.number_among(Owner.LANE, *reversed(value.axes))
        for dim, corner, extent in zip(self._dims[::-1], box[-2::-2], box[::-2], strict=True):
            index, stride = index + (indices[dim] - corner) * stride, stride * extent
        for word in range(self._words):
            whole = value if self._bins.dtype.is_float else dsl.nearest(value)
            self._bins.add(whole, index + word * self._capacity)
            value = (value - whole) * _FINE

    def empty(self) -> None:
        """Add the bins to the tensor."""
        copies, box = dsl.nonnegative(self._copies.get()), [dsl.nonnegative(each.get()) for each in self._box]
        count, lanes = dsl.where(copies > 0, math.prod(box[1::2]), 0), Axis("bin", [lane(self._lanes)])
        self._copies.set(0)
        dsl.barrier(plane_only=True)
        for first in dsl.loop(0, count, self._lanes):
            number, zeros = first + dsl.iota(lanes), dsl.full(0, self._bins.dtype, *self._bins.planes, lanes)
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
            self._total.add(value, indices, where=value != 0)
        dsl.barrier(plane_only=True)
