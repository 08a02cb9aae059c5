"""Lengths, tables and the offsets of packed sequences, as a kernel reads them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from attnkit import dsl
from attnkit.dsl import Tile
from attnkit.layout import Axis, lane, register
from attnkit.targets import DType


def clamp(value: dsl.Value, low: dsl.Value, high: dsl.Value) -> Tile:
    """For a `low` that is not negative."""
    return dsl.nonnegative(dsl.minimum(dsl.maximum(value, low), high))


def spread_over_plane(name: str) -> Axis:
    """An axis for looking through a table, with a few loads in flight in each lane."""
    return Axis(name, [lane(dsl.target().plane_size), register(4)])


def search(count: Tile, passed: Callable[[Tile, Tile], Tile], by_lanes: bool = True) -> Tile:
    """How many of `count` places are passed, if those come first. Each lane probes one at a time, or else all the same.

    `passed` is given the places, and which of them there are.
    """
    lanes = dsl.target().plane_size
    probes = Axis("probe", [lane(lanes), register(-(-16 // lanes))])
    bits, known = probes.size.bit_length() - 1 if by_lanes else 1, dsl.known(count)
    found, at_once = dsl.Variable.of("found", 0), known is not None and known < 2**bits
    levels = ((dsl.bitcast(dsl.maximum(count, 1).to(DType.float32), DType.int32) >> 23) - 127) // bits + 1
    for level in [0] if at_once else dsl.loop(levels):
        stride = 1 if at_once else 1 << (levels - 1 - level) * bits
        at = dsl.nonnegative(found.get() + (dsl.iota(probes) * stride if by_lanes else 0) + (stride - 1))
        counted = ((at < count) & passed(at, at < count)).to(DType.int32)
        found.set(found.get() + (dsl.reduce_sum(counted, probes) if by_lanes else counted) * stride)
    return dsl.nonnegative(found.get())


class Indices:
    """A tensor of indices, which is int64 if `wide` has its name, and is read as int32."""

    def __init__(self, name: str, rank: int, wide: Collection[str]) -> None:
        self._tensor = dsl.Tensor(name, DType.int64 if name in wide else DType.int32, [None] * rank)
        self.name, self.size = name, self._tensor.size

    def load(self, *at: dsl.Value, **bounds: Any) -> Tile:
        """One that does not fit becomes -2, which no index may be. Wrapped, it could pass for a good one."""
        index = self._tensor.load(*at, **bounds)
        if index.dtype is DType.int32:
            return index
        return dsl.where((index >= -1) & (index < 2**31), index.to(DType.int32), -2)


class Offsets:
    """Where sequences start among `total` tokens. Those past the last offset form sequence number `batches`."""

    def __init__(self, name: str, total: Tile, wide: Collection[str]) -> None:
        self._tensor, self._total = Indices(name, 1, wide), total
        self.batches = dsl.nonnegative(self._tensor.size(0) - 1)

    def _load(self, index: dsl.Value) -> Tile:
        return self._tensor.load(clamp(index, 0, self.batches))

    def _in_range(self, index: dsl.Value) -> Tile:
        return (self._load(index) >= 0) & (self._load(index) <= self._total)

    def _in_order(self, index: dsl.Value) -> Tile:
        before = self._load(index - 1)
        return self._in_range(index) & ((before <= self._load(index)) | (before > self._total))

    def start(self, b: dsl.Value) -> Tile:
        """A sequence's first token. The offset before stands in for a bad one, which so spoils no third sequence."""
        stand_in = dsl.where(b < self.batches, clamp(self._load(b - 1), 0, self._total), self._total)
        offset = dsl.where(self._in_order(b) & (b <= self.batches), self._load(b), stand_in)
        return dsl.nonnegative(dsl.where(b == 0, 0, offset))

    def check(self, b: Tile) -> Tile:
        """Check a sequence's offsets, and say whether they pass. Of two that decrease, either may be the wrong one."""
        own = self._in_order(b) & self._in_order(b + 1) & ((b > 0) | (self._load(b) == 0))
        sound = (own & (self._in_order(b + 2) | ~self._in_range(b + 2))) | (b >= self.batches)
        self._check(sound)
        return sound

    def check_all(self) -> None:
        """A search by offsets that decrease may never land on their sequence, so something must look at them all."""
        places = spread_over_plane("offset")
        for first in dsl.loop(0, self.batches + 1, places.size):
            self._check(self._in_order(first + dsl.iota(places)))

    def _check(self, sound: Tile) -> None:
        dsl.check(sound, f"{self._tensor.name}: offsets must start at 0, never decrease, and end by the last token.")
