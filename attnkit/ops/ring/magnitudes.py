"""Keeps a chunk's unfinished output within float16, where the state's factor so far says nothing of its size."""

from __future__ import annotations

import attrs

from attnkit import dsl
from attnkit.components.state.wrapped import Wrapped
from attnkit.dsl import Tile
from attnkit.traits import Fields, Observation, Rows, Scores, Summary

MAGNITUDE = "ring_magnitude"
_MOST_GAIN = 64


def fitting_unit(factor: Tile, magnitude: Tile | None) -> Tile:
    """What an unfinished output is stored times: its factor so far, while that leaves it about as large as V."""
    if magnitude is None:
        return dsl.where(abs(factor) < 2.0**-64, 1, factor)
    least = 1 / dsl.minimum(dsl.maximum(magnitude, 2.0**-100), 2.0**120)
    return dsl.minimum(dsl.maximum(abs(factor), least), least * _MOST_GAIN)


@attrs.frozen
class Measured(Wrapped):
    """A state that also sums the magnitudes of its weights, and saves that as `MAGNITUDE`."""

    def init(self, rows: Rows) -> Fields:
        return {**self.state.init(rows), MAGNITUDE: rows.full(0, partial=True)}

    def observe(self, rows: Rows, state: Fields, scores: Scores) -> Observation:
        seen, magnitude = self.state.observe(rows, _own(state), scores), state[MAGNITUDE]
        if seen.correction is not None:
            magnitude = dsl.where(True if seen.changed is None else seen.changed, abs(seen.correction), 1) * magnitude
        return attrs.evolve(seen, state={**seen.state, MAGNITUDE: magnitude})

    def weights(self, rows: Rows, state: Fields, scores: Scores) -> tuple[Fields, Tile]:
        fields, weights = self.state.weights(rows, _own(state), scores)
        added = dsl.reduce_sum(abs(weights).broadcast(rows.axis, rows.keys), rows.keys, partial=True)
        return {**fields, MAGNITUDE: state[MAGNITUDE] + added}, weights

    def merge(self, rows: Rows, near: Fields, far: Fields) -> tuple[Fields, dsl.Value, dsl.Value]:
        merged, a, b = self.state.merge(rows, _own(near), _own(far))
        return {**merged, MAGNITUDE: near[MAGNITUDE] * abs(a) + far[MAGNITUDE] * abs(b)}, a, b

    def finish(self, rows: Rows, state: Fields) -> Summary:
        summary = self.state.finish(rows, _own(state))
        return attrs.evolve(summary, saved={**summary.saved, MAGNITUDE: dsl.reduce_sum(state[MAGNITUDE], rows.keys)})


def _own(state: Fields) -> Fields:
    return {name: field for name, field in state.items() if name != MAGNITUDE}
