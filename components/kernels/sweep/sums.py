"""What a sweep's job adds up in registers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from attnkit import dsl
from attnkit.components.kernels.sweep.layout import SweepLayout
from attnkit.components.state.sums import compensated, settle, settled_part
from attnkit.components.state.weight_range import FIRST_SCALE, fitted, outgrown
from attnkit.dsl import Tile, Variable
from attnkit.layout import Owner
from attnkit.targets import DType

_SLACK = 5.5
"""How far values may pass a maximum's reference before its followers are rescaled."""


class HeldSum:
    """A sum over the streamed tokens, for each held one. Each unit keeps its own part until the end."""

    def __init__(self, layout: SweepLayout) -> None:
        request, self._streamed = layout.request, layout.streamed
        zero = dsl.full(0, request.dtype("scores"), layout.held, layout.streamed.without(Owner.REGISTER))
        names = ("sum", "lost")[: 1 + (request.signature.dtype.bytes == 4)]
        self._parts = [Variable.of(name, zero) for name in names]

    def add(self, tile: Tile) -> None:
        term, (total, *lost) = dsl.reduce_sum(tile, self._streamed, partial=True), self._parts
        results = compensated(total.get(), term + lost[0].get()) if lost else [total.get() + term]
        for part, result in zip(self._parts, results, strict=True):
            part.set(result)

    def rescale(self, factor: Tile) -> None:
        for part in self._parts:
            part.set(part.get() * factor)

    def total(self) -> Tile:
        return dsl.reduce_sum(self._parts[0].get(), self._streamed)


class Maximum:
    """Each row's largest value. Its `followers` are sums of exp(value - reference), and the reference lags behind."""

    def __init__(self, layout: SweepLayout, least: float, largest: float) -> None:
        wide, self._keys, self._lowest = layout.request.dtype("scores"), layout.streamed, -largest
        self._top = Variable.of("top", dsl.full(least, wide, layout.held, layout.streamed.without(Owner.REGISTER)))
        self.reference = Variable.of("reference", dsl.full(max(least, -largest), wide, layout.held))
        self.followers: list[HeldSum | Accumulator] = []

    def observe(self, tile: Tile, keys: Tile) -> None:
        self._top.set(dsl.maximum(self._top.get(), dsl.reduce_max(tile, self._keys, partial=True)))
        if self.followers:
            with dsl.when(dsl.any_in_plane(self._top.get() > self.reference.get() + _SLACK), rare=True):
                self.total()

    def total(self) -> Tile:
        """It also brings the followers up to date."""
        top = dsl.reduce_max(self._top.get(), self._keys)
        reference = dsl.maximum(top, self._lowest)
        for each in self.followers:
            each.rescale(dsl.exp(self.reference.get() - reference))
        self.reference.set(reference)
        return top


class Place:
    """The key that has each row's largest value. Of equal ones, the last counts."""

    def __init__(self, layout: SweepLayout, least: float) -> None:
        self._keys, self._top = (
            layout.streamed,
            Variable.of("top", dsl.full(least, layout.request.dtype("scores"), layout.held)),
        )
        self._place = Variable.of("place", dsl.full(-1, DType.int32, layout.held))

    def observe(self, tile: Tile, keys: Tile) -> None:
        highest, before = dsl.reduce_max(tile, self._keys), self._top.get()
        place = dsl.reduce_max(dsl.where(tile == highest, keys, -1), self._keys)
        self._place.set(dsl.where(highest > before, place, self._place.get()))
        self._top.set(dsl.where(highest > before, highest, before))

    def total(self) -> Tile:
        return self._place.get()


class Accumulator:
    """That of a matrix product. In float16, its weights are multiplied by a scale that follows each row's largest."""

    def __init__(self, layout: SweepLayout, columns: int) -> None:
        request, self._layout = layout.request, layout
        wide = request.dtype("accumulator")
        self.recent = Variable.of("sums", dsl.full(0, wide, layout.held, layout.width(columns)))
        self._settled = settled_part(request, self.recent)
        scaled = request.dtype("weights") is DType.float16
        self._scale = Variable.of("scale", dsl.full(FIRST_SCALE, wide, layout.held)) if scaled else None

    def rescale(self, factor: Tile) -> None:
        if self._scale:  # the weights to come set the scale, so it grows as what has been summed shrinks
            old = self._scale.get()
            self._scale.set(dsl.where(factor == 0, FIRST_SCALE, dsl.minimum(old / factor, FIRST_SCALE)))
            factor = factor * self._scale.get() / old
        self._multiply(factor)

    def _multiply(self, factor: Tile) -> None:
        for each in filter(None, (self.recent, self._settled)):
            each.set(each.get() * factor)

    def rounded(self, weights: Sequence[Tile], step: Tile) -> list[Tile]:
        """Get ready for a step's weights, and give them as they are multiplied."""
        streamed = self._layout.streamed
        if self._settled:
            settle(self._settled, self.recent, step, streamed.size)
        if self._scale:
            largest, old = dsl.reduce_max(_magnitudes(weights), streamed, partial=True), self._scale.get()
            with dsl.when(outgrown(old, largest), rare=True):
                self._scale.set(fitted(old, dsl.reduce_max(largest, streamed)))
                self._multiply(self._scale.get() / old)
            weights = [each * self._scale.get() for each in weights]
        return [each.to(self._layout.request.dtype("weights")) for each in weights]

    def total(self) -> Tile:
        total = self.recent.get() + self._settled.get() if self._settled else self.recent.get()
        return total * (1 / self._scale.get()) if self._scale else total


def crossing_scale(layout: SweepLayout, weights: Sequence[Tile]) -> dsl.Value:
    """What brings one step's weights into range for a product over the held tokens, which must all share it."""
    if layout.request.dtype("weights") is not DType.float16:
        return 1
    largest = dsl.reduce_max(_magnitudes(weights), layout.streamed)
    largest = dsl.reduce_max(dsl.where(largest < math.inf, largest, 0), layout.held)
    return fitted(dsl.full(FIRST_SCALE, largest.dtype), largest)


def _magnitudes(tiles: Sequence[Tile]) -> Tile:
    return functools.reduce(dsl.maximum, map(abs, tiles))
