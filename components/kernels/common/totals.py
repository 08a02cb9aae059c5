"""Sums in global memory to which many cubes add: the gradients of inputs, and of streamed tokens.

Atomic float additions arrive in any order, and so round differently from run to run. A reproducible total is
instead exact: a fixed-point number as wide as float32's whole range, kept as integers in `BINS` bins of 32 bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

from attnkit import dsl
from attnkit.dsl import Tile
from attnkit.targets import DType
from attnkit.traits import Pullback, Request

BINS = 10
"""Nine of value, and one that counts infinities and NaNs."""
LOWEST_EXPONENT = -150


class Total:
    """A tensor that is added to. If it is exact, it has one more dimension, of bins."""

    def __init__(self, tensor: dsl.Tensor) -> None:
        self._tensor, self._exact, self.size = tensor, tensor.dtype is DType.int64, tensor.size

    @classmethod
    def given(cls, name: str, ndim: int, request: Request) -> Total:
        """The total for a tensor's gradient, which the caller supplies zeroed."""
        dtype, shape = (
            (DType.int64, [None] * ndim + [BINS]) if request.deterministic else (request.dtype("scores"), [None] * ndim)
        )
        return cls(dsl.Tensor(f"total_{name}", dtype, shape, writable=True))

    def add(
        self,
        value: Tile,
        indices: Sequence[dsl.Value],
        bounded: Sequence[int] = (),
        *,
        where: dsl.Value = True,
        via: dsl.Shared | None = None,
    ) -> None:
        """Add each element at its indices; see `Tensor.atomic_add`."""
        if not self._exact:
            self._tensor.atomic_add(value, *indices, where=where, bounded=bounded, via=via)
            return
        for _ in range(3 if value.dtype is DType.float64 else 1):  # three float32 pieces hold a float64
            piece = value.to(DType.float32)
            value = value - piece
            bits = dsl.bitcast(piece, DType.int32)
            exponent = bits >> 23 & 0xFF
            place = dsl.maximum(exponent, 1)
            magnitude = (bits & 0x7FFFFF | dsl.where(exponent == 0, 0, 0x800000)).to(DType.int64) << (place & 31)
            first = dsl.where(exponent == 0xFF, BINS - 2, place >> 5)
            high = dsl.where(exponent == 0xFF, 1, dsl.where(bits < 0, -(magnitude >> 32), magnitude >> 32))
            low = dsl.where(bits < 0, -(magnitude & 0xFFFFFFFF), magnitude & 0xFFFFFFFF)
            for part, index in ((low, first), (high, first + 1)):
                self._tensor.atomic_add(part, *indices, index, where=(part != 0) & where, bounded=bounded)

    def credit(self, load: dsl.Load, gradient: Tile) -> None:
        """Add the gradient of a load, once each plane has summed it along the axes that the load lacks."""
        for axis in gradient.axes:
            if not any(axis in each.axes for each in (*load.indices, load.mask)):
                gradient = dsl.reduce_sum(gradient, axis, within_plane=True)
        self.add(gradient, load.indices, where=load.mask & (gradient != 0))

    def add_alone(self, value: Tile, indices: Sequence[dsl.Value], bounded: Sequence[int] = ()) -> None:
        """The same for floats, where no other cube or unit touches these elements."""
        self._tensor.store(self._tensor.load(*indices, bounded=bounded) + value, *indices, bounded=bounded)

    def read(self, indices: Sequence[dsl.Value], dtype: DType, bounded: Sequence[int] = ()) -> Tile:
        """The sum."""
        if not self._exact:
            return self._tensor.load(*indices, bounded=bounded)
        total = dsl.where(self._tensor.load(*indices, BINS - 1, bounded=bounded) == 0, dsl.full(0, dtype), math.nan)
        for index in range(BINS - 1):
            half = 2.0 ** ((32 * index + LOWEST_EXPONENT) // 2)  # the whole factor may underflow
            total = total + self._tensor.load(*indices, index, bounded=bounded).to(dtype) * half * half
        return total


def scatter(pullback: Pullback, wanted: Collection[str], request: Request, clean: Callable[[Tile], Tile]) -> None:
    """Add to the gradient of each wanted tensor that a pullback read. `clean` zeroes positions that do not count."""
    loads = [load for load in dsl.loads_behind(pullback.outputs, pullback.stop) if load.tensor in wanted]
    if not loads:
        return
    found = dsl.vjp(pullback.outputs, pullback.cotangents, [*(load.value for load in loads), *pullback.stop])
    for load, gradient in zip(loads, found, strict=False):
        if gradient is None:
            continue
        Total.given(load.tensor, len(load.indices), request).credit(load, clean(gradient.to(request.dtype("scores"))))
