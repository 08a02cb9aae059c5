"""Statistics that the usual kernels can keep in the state, and so find in the pass that gives the output."""

from __future__ import annotations

import math

import attrs

from attnkit import dsl
from attnkit.components.state.wrapped import Wrapped
from attnkit.dsl import Tile
from attnkit.traits import Fields, Observation, Rows, Scores, StateMembers, Statistic, Summary

_PREFIX = "tally_"


@attrs.frozen(kw_only=True, eq=False)
class _Valued(Scores):
    values_of_sums: Fields
    """What each weight is multiplied by, for each sum."""


@attrs.frozen
class Tallying(Wrapped):
    """For a softmax. Each statistic is the largest score, or a row sum that is proportional to the weights."""

    statistics: tuple[Statistic, ...]

    @property
    def ordered(self) -> bool:
        return StateMembers.of(self.state).ordered

    @property
    def members(self) -> StateMembers:
        return attrs.evolve(StateMembers.of(self.state), tallies=len(self.statistics))

    def _named(self, kind: str) -> dict[str, Statistic]:
        return {f"{_PREFIX}{number}": each for number, each in enumerate(self.statistics) if each.kind == kind}

    def init(self, rows: Rows) -> Fields:
        tops = {name: rows.full(-math.inf, partial=True) for name in self._named("row_max")}
        return {
            **self.state.init(rows),
            **tops,
            **{name: rows.full(0, partial=True) for name in self._named("row_sum")},
        }

    def observe(self, rows: Rows, state: Fields, scores: Scores) -> Observation:
        assert scores.site is not None
        seen, fields, one = self.state.observe(rows, _own(state), scores), {}, dsl.full(1, rows.dtype)
        for name in self._named("row_max"):
            highest = dsl.reduce_max(scores.hide(scores.values, -math.inf), rows.keys, partial=True)
            fields[name] = dsl.maximum(state[name], highest)
        correction = 1 if seen.correction is None else seen.correction
        correction = correction if seen.changed is None else dsl.where(seen.changed, correction, 1)
        fields |= {name: state[name] * correction for name in self._named("row_sum")}
        sums = {
            name: each.value(scores.site, one, scores.values * rows.unit)
            for name, each in self._named("row_sum").items()
        }
        valued = _Valued(**attrs.asdict(seen.scores, recurse=False), values_of_sums=sums)
        return attrs.evolve(seen, state={**seen.state, **fields}, scores=valued)

    def weights(self, rows: Rows, state: Fields, scores: Scores) -> tuple[Fields, Tile]:
        assert isinstance(scores, _Valued)
        fields, weights = self.state.weights(rows, _own(state), scores)
        sums = {name: state[name] + scores.total(weights * value) for name, value in scores.values_of_sums.items()}
        return {**state, **fields, **sums}, weights

    def merge(self, rows: Rows, near: Fields, far: Fields) -> tuple[Fields, dsl.Value, dsl.Value]:
        fields, a, b = self.state.merge(rows, _own(near), _own(far))
        tops = {name: dsl.maximum(near[name], far[name]) for name in self._named("row_max")}
        return {**fields, **tops, **{name: near[name] * a + far[name] * b for name in self._named("row_sum")}}, a, b

    def finish(self, rows: Rows, state: Fields) -> Summary:
        summary, found = self.state.finish(rows, _own(state)), {}
        for name in self._named("row_max"):  # a maximum passes over a NaN, which the LSE does not
            top = dsl.reduce_max(state[name], rows.keys) * rows.unit
            found[name] = dsl.where(summary.lse != summary.lse, math.nan, top)
        for name in self._named("row_sum"):
            found[name] = dsl.reduce_sum(state[name], rows.keys) * summary.factor
        return attrs.evolve(summary, tallies=[found[f"{_PREFIX}{number}"] for number in range(len(found))])


def _own(state: Fields) -> Fields:
    return {name: field for name, field in state.items() if not name.startswith(_PREFIX)}
