"""The gradients of the inputs and captured tensors that scores read. Each is summed before it leaves its plane.

| A term varies with | Its gradient is summed | And then |
|---|---|---|
| nothing, or the held token | in registers, over a head's steps | added to the tensor |
| the streamed token, or the distance | down a step's columns or diagonals | added, or counted if indices may repeat |
| both tokens | | the same |
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence

from attnkit import dsl
from attnkit.components.kernels.backward.histogram import Again, Histogram, Spread, words_of_bin
from attnkit.components.kernels.common.totals import Total
from attnkit.dsl import Tile, Variable, Varies
from attnkit.layout import Axis, Owner
from attnkit.targets import DType
from attnkit.traits import GradientConfig, Pullback

_MOST_BINS = {False: 256, True: 1024}
"""For a line of values, and for a whole tile."""
_CPU_BINS = 1 << 13
_SPARE = 256
"""Bytes, for a reduction among planes that the step may go on to trace."""
_STILL = (Varies.NEVER, Varies.ROW)


class InputGradients:
    """Those of one job. It is made before the steps, and each calls `gather` and then `deliver`."""

    def __init__(self, config: GradientConfig, wanted: Collection[str]) -> None:
        self._request, self._held, self._streamed = config.request, config.held, config.streamed
        self._prologue, self._credits = dsl.Prologue(), dsl.Credits(config.held, config.streamed, wanted)
        self._put_off: list[Callable[[], None]] = []
        self._closing: list[Callable[[], None]] = []

    def gather(self, pullback: Pullback, head: Tile, clean: Callable[[Tile], Tile]) -> None:
        """Do what takes a step's whole tile. `clean` zeroes the cotangents of hidden scores."""
        self._credits.hold_steady(head)
        shares = self._credits.shares(pullback.outputs, pullback.cotangents, pullback.stop)
        for number, share in enumerate(shares):
            cotangent = clean(share.cotangent.to(self._request.dtype("scores"))).broadcast(self._held, self._streamed)
            credit = functools.partial(self._credit, share, pullback.stop, len(shares) - number)
            if share.varies in _STILL:
                self._accumulate(cotangent, share.varies is Varies.NEVER, credit)
            elif share.varies is Varies.FREELY or share.lines is None:
                credit(cotangent, {})
            elif found := self._plateaus(share.term):
                for each in found:
                    level = dsl.Share(dsl.levelled(share.term, [each]), Varies.NEVER, share.cotangent)
                    with dsl.when(each.holds):
                        self._accumulate(cotangent, True, functools.partial(self._credit, level, pullback.stop, 0))
                with dsl.when(~(found[0].holds | found[-1].holds)):
                    sums, line = share.lines.sums(cotangent)
                    credit(sums, share.lines.element(line))
            else:
                sums, line = share.lines.sums(cotangent)
                self._put_off.append(functools.partial(credit, sums, share.lines.element(line)))

    def _plateaus(self, term: Tile) -> list[dsl.Plateau]:
        """Those on which a term is the same at every step."""
        found = dsl.plateaus(term, self._held, self._streamed) if self._request.target.vendor == "nvidia" else []
        return [
            each for each in found if not (level := dsl.levelled(term, [each])).axes and self._credits.is_steady(level)
        ]

    def deliver(self, last: Tile) -> None:
        """Do the rest, which takes few registers. `last` says that the next step, if there is one, has another head."""
        while self._put_off:
            self._put_off.pop(0)()
        with dsl.when(last, rare=True):
            for close in self._closing:  # a schedule may have traced an earlier step apart, with sums of its own
                close()

    def _afresh(self) -> dict[Axis, Tile]:
        """The tile's own coordinates. Indices cost less to compute again than to keep."""
        zero = dsl.opaque(0)
        return {axis: dsl.iota(axis) + zero for axis in (self._held, self._streamed)}

    def _again(self, indices: Sequence[Tile]) -> list[Tile]:
        coordinates = self._afresh()
        return [dsl.at_coordinates(coordinates, index) for index in indices]

    def _spread(self) -> contextlib.AbstractContextManager[None]:
        """For a whole tile's indices, so that each strip's are computed just before they are used."""
        dsl.by_strips(self._streamed)
        return dsl.hoisting(self._held, self._streamed)

    def _accumulate(self, cotangent: Tile, whole: bool, credit: Callable[[Tile, Mapping[Axis, Tile]], None]) -> None:
        part = dsl.reduce_sum(cotangent, self._streamed, partial=True)
        part = dsl.reduce_sum(part, self._held, partial=True) if whole else part
        with self._prologue.tracing():
            total = Variable.of("credit", dsl.full(0, part.dtype, *part.axes))
        total.set(total.get() + part)

        def close() -> None:
            sums = dsl.reduce_sum(total.get(), self._streamed.name)
            credit(dsl.reduce_sum(sums, self._held.name, within_plane=True) if whole else sums, self._afresh())
            total.set(0)

        self._closing.append(close)

    def _credit(
        self, share: dsl.Share, stop: Sequence[Tile], shares: int, sums: Tile, coordinates: Mapping[Axis, Tile]
    ) -> None:
        """Take a term's summed cotangent back to its loads. So many `shares`, this one included, may yet need bins."""
        credits = list(self._credits.credits(share, stop, coordinates))
        again: Again = self._again if share.varies is Varies.FREELY else tuple
        spread: Spread = self._spread if share.varies is Varies.FREELY else contextlib.nullcontext
        for number, (load, slope, distinct, boxed) in enumerate(credits):
            total, in_steps = Total.given(load.tensor, len(load.indices), self._request), share.varies not in _STILL
            gradient = sums * slope.to(sums.dtype)
            gradient = gradient if dsl.vanishes_with(gradient, sums) else dsl.where(sums != 0, gradient, 0)
            along = {axis for each in (*load.indices, load.mask) for axis in each.axes}
            bins = None
            if in_steps and boxed and not distinct and any(index.axes for index in load.indices):
                bins = self._bins(share.varies is Varies.FREELY, shares + len(credits) - number - 1)
            if bins:
                histogram = Histogram(total, bins, self._request, load.indices, self._prologue)
                few = self._by_class(gradient, total, load) if share.varies is Varies.FREELY else False
                with dsl.when(~dsl.as_tile(few)):
                    histogram.add(gradient, load.mask, again, spread)
                self._closing.append(histogram.empty)
            elif in_steps and boxed and not along:
                self._keep(gradient, total, load)
            else:
                with spread():
                    load = load._replace(indices=tuple(again(load.indices)))
                total.credit(load, gradient)

    def _by_class(self, gradient: Tile, total: Total, load: dsl.Load) -> dsl.Value:
        """If a table has few classes of column, sum each row's gradient for each of them. Say whether it has."""
        dim, indices = self._credits.class_dim(load.indices), load.indices
        if dim is None or self._request.target.vendor == "amd" or load.mask.axes:
            return False
        if not all(map(self._credits.is_steady, (*indices[:dim], *indices[dim + 1 :]))):
            return False

        def credit(place: int, sums: Tile, coordinates: Mapping[Axis, Tile]) -> None:
            at = [dsl.as_tile(place) if x is indices[dim] else dsl.at_coordinates(coordinates, x) for x in indices]
            total.credit(load._replace(indices=tuple(at)), sums)

        with dsl.when(few := total.size(dim) <= dsl.CLASSES), self._spread():
            for place in range(dsl.CLASSES):
                own = dsl.where(indices[dim] == place, gradient, -0.0)
                self._accumulate(own, False, functools.partial(credit, place))
        return few

    def _keep(self, gradient: Tile, total: Total, load: dsl.Load) -> None:
        """Sum the gradient of one element over the steps."""
        for axis in gradient.axes:
            gradient = dsl.reduce_sum(gradient, axis, partial=True)
        with self._prologue.tracing():
            kept = Variable.of("credit", dsl.full(0, gradient.dtype, *gradient.axes))
        kept.set(kept.get() + gradient)
        self._closing += lambda: total.credit(load, kept.get()), lambda: kept.set(0)

    def _bins(self, whole_tile: bool, claimants: int) -> dsl.Bins | None:
        """As many as are useful, within a fair part of the shared memory that is left."""
        target, words = self._request.target, words_of_bin(self._request)
        dtype, size = self._request.dtype("scores"), _CPU_BINS
        if target.vendor != "cpu":
            planes, run = self._held.without(Owner.REGISTER, Owner.LANE).size, target.plane_size * words
            room = (dsl.shared_bytes_left() - _SPARE) // (4 * planes * claimants)
            dtype, size = DType.int32, min(_MOST_BINS[whole_tile] * words, room // run * run)
        if size <= 0:
            return None
        with self._prologue.tracing():
            return dsl.Bins("bins", dtype, size, self._held)
