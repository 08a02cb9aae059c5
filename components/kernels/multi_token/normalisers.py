"""Softmax and sparsemax of whole rows, each of which is summarised by two numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Protocol

import attrs

from attnkit import dsl
from attnkit.components.state.softmax import Softmax
from attnkit.dsl import Tile
from attnkit.traits import Rows, Scores

Statistics = tuple[Tile, Tile]
Sweep = Callable[[], Iterable[Scores]]
"""Traces a walk along the rows. It may be called many times."""
GradientSweep = Callable[[], Iterable[tuple[Scores, Tile]]]
"""The same, with the gradient of each tile's weights."""

_NEWTON_STEPS = 64
"""A step divides the product of the support's size and its excess weight by four, so no row needs this many."""


class RowNormaliser(Protocol):
    """Turns rows of scores into weights. A row whose scores are all −∞ has none."""

    def summarise(self, rows: Rows, sweep: Sweep) -> Statistics:
        """What a score's weight depends on, besides the score."""

    def weights(self, rows: Rows, statistics: Statistics, scores: Tile) -> Tile:
        """The weights of visible scores."""

    def gradient(self, rows: Rows, statistics: Statistics, sweep: GradientSweep) -> Callable[[Tile, Tile], Tile]:
        """The gradient of visible scores, as a function of them and of their weights' gradient."""


@attrs.frozen
class RowSoftmax:
    """The running state, run to the end of the row."""

    state: Softmax = attrs.Factory(Softmax)

    def summarise(self, rows: Rows, sweep: Sweep) -> Statistics:
        fields = {name: dsl.Variable.of(name, field) for name, field in self.state.init(rows).items()}
        for scores in sweep():
            observed = self.state.observe(rows, {name: field.get() for name, field in fields.items()}, scores)
            for name, field in self.state.weights(rows, observed.state, observed.scores)[0].items():
                fields[name].set(field)
        saved = self.state.finish(rows, {name: field.get() for name, field in fields.items()}).saved
        return saved["offset"], saved["rest"]

    def weights(self, rows: Rows, statistics: Statistics, scores: Tile) -> Tile:
        return self._recomputed(rows, statistics, rows.full(0), scores)[0]

    def gradient(self, rows: Rows, statistics: Statistics, sweep: GradientSweep) -> Callable[[Tile, Tile], Tile]:
        total = dsl.Variable.of("delta", rows.full(0, partial=True))
        for scores, d_weights in sweep():
            total.set(total.get() + scores.total(self.weights(rows, statistics, scores.values) * d_weights))
        delta = dsl.reduce_sum(total.get(), rows.keys)
        return lambda scores, d_weights: self._recomputed(rows, statistics, delta, scores)[1](d_weights)

    def _recomputed(
        self, rows: Rows, statistics: Statistics, delta: Tile, values: Tile
    ) -> tuple[Tile, Callable[[Tile], Tile]]:
        saved = dict(zip(("offset", "rest"), statistics, strict=True))
        fields, _ = self.state.prepare_gradient(rows, saved, delta, rows.full(0))
        scores = Scores(values=values, hide=lambda tile, fill: tile, total=lambda tile: tile)
        weights, gradient = self.state.recompute(rows, fields, scores)
        return weights, lambda d_weights: gradient(d_weights).scores


@attrs.frozen
class RowSparsemax:
    """Weights are max(score − top − threshold, 0). Measured from the top score, the threshold lies in [−1, 0).

    Their sum is convex and piecewise linear in the threshold, so Newton's method from below drops scores from the
    support until it lands on the root exactly, and needs no sort.
    """

    def summarise(self, rows: Rows, sweep: Sweep) -> Statistics:
        highest = dsl.Variable.of("highest", rows.full(-math.inf, partial=True))
        for scores in sweep():
            visible = scores.hide(scores.values, -math.inf)
            highest.set(dsl.maximum(highest.get(), dsl.reduce_max(visible, rows.keys, partial=True)))
        top = dsl.reduce_max(highest.get(), rows.keys)
        top = dsl.where(top == -math.inf, 0, top)
        threshold, rising = dsl.Variable.of("threshold", rows.full(-1)), dsl.Variable.of("rising", True)
        for _ in dsl.loop(_NEWTON_STEPS):
            with dsl.when(rising.get()):
                old = threshold.get()
                terms = ((scores, scores.values - top) for scores in sweep())
                total, count = self._over_support(rows, (top, old), terms)
                new = _quotient(total - 1, count)
                rising.set(dsl.any_in_plane(new > old))
                threshold.set(dsl.where((new <= old) | (count == 0), old, new))
        return top, threshold.get()

    def weights(self, rows: Rows, statistics: Statistics, scores: Tile) -> Tile:
        top, threshold = statistics
        return dsl.where(_dropped(statistics, scores), 0, scores - top - threshold)

    def gradient(self, rows: Rows, statistics: Statistics, sweep: GradientSweep) -> Callable[[Tile, Tile], Tile]:
        total, count = self._over_support(rows, statistics, sweep())
        mean = dsl.where(statistics[1] == statistics[1], total / count, math.nan)
        return lambda scores, d_weights: dsl.where(_dropped(statistics, scores), 0, d_weights - mean)

    def _over_support(self, rows: Rows, statistics: Statistics, terms: Iterable[tuple[Scores, Tile]]) -> Statistics:
        """The sum of the terms whose scores have weight, and their number."""
        total, count = (dsl.Variable.of(name, rows.full(0, partial=True)) for name in ("total", "count"))
        for scores, term in terms:
            dropped = _dropped(statistics, scores.values)
            total.set(total.get() + scores.total(dsl.where(dropped, 0, term)))
            count.set(count.get() + scores.total(dsl.where(dropped, 0, dsl.full(1, rows.dtype))))
        return dsl.reduce_sum(total.get(), rows.keys), dsl.reduce_sum(count.get(), rows.keys)


def _quotient(a: Tile, b: Tile) -> Tile:
    """Exact where it can be, which a GPU's division is not. 16-bit scores often lie right on the threshold."""
    rough = a / b
    return rough + (a - rough * b) / b


def _dropped(statistics: Statistics, scores: Tile) -> Tile:
    """False for NaN, which must show."""
    top, threshold = statistics
    return scores - top <= threshold
