"""Each row's best keys so far, in a buffer of bounded size.

A key is added if it beats the row's threshold. When a buffer is nearly full, the threshold rises to the lowest score
that still has a place, and the rest are dropped. Entries keep their order, and of equal ones the earlier stays.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from attnkit import dsl
from attnkit.dsl import Tile, Variable
from attnkit.layout import Axis, Owner
from attnkit.targets import DType


class Shortlist:
    """Those of one job's rows, in its cube's part of a workspace. Scores are kept as integers that sort alike."""

    def __init__(self, rows: Axis, keys: Axis, dtype: DType, places: Tile, longest: Tile, cubes: Tile) -> None:
        self._rows, self._keys, self._places = rows, keys, places
        self._dtype, self._bits = DType.int32 if dtype.bytes == 4 else DType.int64, 8 * dtype.bytes
        self._lowest = dsl.full(-(2 ** (self._bits - 1)), self._dtype)
        kept = dsl.minimum(places, longest)
        self._room = dsl.minimum(kept + dsl.maximum(kept, keys.size), longest)
        """Entries that may wait while another tile is offered."""
        shape: list[dsl.Value] = [cubes, (dsl.ceil_div(self._room, keys.size) + 1) * keys.size, rows.size]
        self._ranks = dsl.Tensor.workspace("shortlist_scores", self._dtype, shape)
        self._indices = dsl.Tensor.workspace("shortlist_keys", DType.int32, shape)
        self._count = Variable.of("shortlisted", dsl.full(0, DType.int32, rows))
        self._threshold = Variable.of("threshold", self._lowest.broadcast(rows))

    def offer(self, scores: Tile, visible: Tile, indices: Tile) -> None:
        """Consider a tile of keys, from its last to its first. NaN ranks highest, and minus infinity not at all."""
        bits = dsl.bitcast(scores, self._dtype)
        ranks = dsl.where(scores != scores, ~self._lowest, dsl.where(bits < 0, bits ^ ~self._lowest, bits))
        beats = visible & (scores != -math.inf) & (ranks > self._threshold.get())
        with dsl.when(dsl.any_in_plane(beats)):
            self._append(self._count, ranks, indices, beats, reverse=True)
            with dsl.when(dsl.any_in_plane(self._count.get() > self._room)):
                self._shorten()

    def finish(self) -> Iterator[tuple[Tile, Tile]]:
        """Loop over tiles of the places, and of the keys there: -1 once there are no more."""
        with dsl.when(dsl.any_in_plane(self._count.get() > self._places)):
            self._shorten()
        dsl.barrier(plane_only=True, of_global=True)
        for first in dsl.loop(0, self._places, self._keys.size):
            place = first + dsl.iota(self._keys)
            used = place < self._count.get()
            yield place, dsl.where(used, self._indices.load(*self._at(place), where=used), -1)
        dsl.barrier(plane_only=True, of_global=True)

    def _at(self, place: Tile) -> tuple[Tile, Tile, Tile]:
        return dsl.cube_index(), place, dsl.iota(self._rows)

    def _append(self, count: Variable, ranks: Tile, indices: Tile, chosen: Tile, *, reverse: bool = False) -> None:
        ones = chosen.to(DType.int32).broadcast(self._rows, self._keys)
        at = self._at(count.get() + dsl.running_sum(ones, self._keys, reverse=reverse))
        self._ranks.store(ranks, *at, where=chosen)
        self._indices.store(indices, *at, where=chosen)
        count.set(count.get() + dsl.reduce_sum(ones, self._keys))

    def _entries(self) -> Iterator[tuple[Tile, Tile]]:
        """Loop over tiles of places and their scores. Those that are empty have the lowest."""
        for first in dsl.loop(0, self._ranks.size(1), self._keys.size):
            with dsl.when(dsl.any_in_plane(first < self._count.get())):
                place = first + dsl.iota(self._keys)
                ranks = dsl.where(place < self._count.get(), self._ranks.load(*self._at(place)), self._lowest)
                yield place, ranks.broadcast(self._rows, self._keys)

    def _above(self, *bars: Tile) -> list[Tile]:
        """How many entries lie above each bar."""
        zero = dsl.full(0, DType.int32, self._rows, self._keys.without(Owner.REGISTER))
        counts = [Variable.of("above", zero) for _ in bars]
        for _, ranks in self._entries():
            for count, bar in zip(counts, bars, strict=True):
                count.set(count.get() + dsl.reduce_sum((ranks > bar).to(DType.int32), self._keys, partial=True))
        return [dsl.reduce_sum(count.get(), self._keys) for count in counts]

    def _shorten(self) -> None:
        """Find the lowest score that has a place, two bits at a time from the top, and drop those that have none."""
        dsl.barrier(plane_only=True, of_global=True)
        found = Variable.of("found", self._lowest.broadcast(self._rows))
        for turn in dsl.loop(self._bits // 2):
            shift = (self._bits - 2 - 2 * turn).to(self._dtype)
            trials = [found.get() ^ dsl.full(digit, self._dtype) << shift for digit in (1, 2, 3)]
            for trial, reaching in zip(trials, self._above(*(each - 1 for each in trials)), strict=True):
                found.set(dsl.where(reaching >= self._places, trial, found.get()))
        lowest = found.get()
        ties = Variable.of("ties", dsl.where(lowest == self._lowest, 0, self._places - self._above(lowest)[0]))
        kept = Variable.of("kept", dsl.full(0, DType.int32, self._rows))
        for place, ranks in self._entries():
            indices, tied = self._indices.load(*self._at(place)), (ranks == lowest).to(DType.int32)
            stays = (ranks > lowest) | ((tied > 0) & (dsl.running_sum(tied, self._keys) < ties.get()))
            ties.set(ties.get() - dsl.reduce_sum(tied, self._keys))
            dsl.barrier(plane_only=True, of_global=True)
            self._append(kept, ranks, indices, stays)
        self._count.set(kept.get())
        self._threshold.set(lowest)
