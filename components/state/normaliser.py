"""Running states that are declared, not programmed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import attrs

from attnkit import dsl
from attnkit.components.state.sums import add_to_total, empty_total, merge_totals, scale_total
from attnkit.dsl import Tile
from attnkit.traits import (
    Fields,
    Gradient,
    Input,
    InvalidConfig,
    Observation,
    Pullback,
    Row,
    Rows,
    Scores,
    Summary,
    inputs_taken_by,
)

_SLACK = 5.5
"""How far scores may pass the shift before rows are rescaled."""


class Normaliser:
    """Weights of the form `weight(s) * factor(Σ term(s))`. Subclass it; rescaling, merging and gradients follow.

    The methods are written like score functions, and may ask for `q_len`, `kv_len`, `q_pos` and run-time inputs by
    keyword. Only `weight` is required. If `least_shift` is set, they may also ask for `shift`, which is at least
    that and ends as the row's largest score; `weight` and `term` must then be proportional to exp(-shift).
    """

    least_shift: ClassVar[float | None] = None
    has_lse: ClassVar[bool] = False
    ordered: ClassVar[bool] = False

    weight: Callable[..., Any]
    """`weight(score)`: a key's weight, before the row's factor."""
    term: Callable[..., Any] | None = None
    """`term(score)`: what a key adds to the row's total."""
    factor: Callable[..., Any] | None = None
    """`factor(total)`: what the row's weights are multiplied by."""

    @property
    def inputs(self) -> Mapping[str, Input]:
        if not hasattr(self, "weight"):
            raise InvalidConfig(f"state: {type(self).__name__} has no weight. Define `weight(self, score)`.")
        if self.term is not None and self.factor is None:
            raise InvalidConfig(f"state: nothing uses {type(self).__name__}'s term. Define `factor(self, total)`.")
        methods = [method for method in (self.weight, self.term, self.factor) if method is not None]
        found = {name: each for method in methods for name, each in inputs_taken_by(method).items()}
        return {name: each for name, each in found.items() if name != "shift" or self.least_shift is None}

    def _call(self, method: Callable[..., Any], rows: Rows, shift: Tile | None, argument: Tile) -> Tile:
        site = rows.site if shift is None else rows.site.at(inputs={**rows.site.inputs, "shift": shift})
        result = dsl.as_tile(site.call(method, argument)).to(rows.dtype)
        return result.broadcast(*argument.axes)

    def init(self, rows: Rows) -> Fields:
        state = {} if self.term is None else {**empty_total(rows)}
        if self.least_shift is not None:
            state |= {"shift": rows.full(self.least_shift), "top": rows.full(self.least_shift, partial=True)}
        return state

    def observe(self, rows: Rows, state: Fields, scores: Scores) -> Observation:
        scores = self._natural(rows, scores)
        if self.least_shift is None:
            return Observation(state=state, scores=scores)
        top = dsl.maximum(state["top"], dsl.reduce_max(scores.values, rows.keys, partial=True))
        changed = dsl.any_in_plane(top > state["shift"] + _SLACK)
        if scores.hopeful:
            return Observation(state={**state, "top": top}, scores=scores, doubt=lambda weights: changed)
        shift, correction = dsl.Variable.of("shift", state["shift"]), dsl.Variable.of("correction", rows.full(1))
        with dsl.when(changed, rare=True):
            shift.set(dsl.reduce_max(top, rows.keys))
            correction.set(_ratio(state["shift"], shift.get()))
        moved = {"top": top, "shift": shift.get(), **scale_total(state, correction.get())}
        return Observation(state=moved, scores=scores, correction=correction.get(), changed=changed)

    def _natural(self, rows: Rows, scores: Scores) -> Scores:
        """The scores themselves. Where there is a shift, they are rounded before it is subtracted."""
        values = scores.values * rows.unit
        return attrs.evolve(scores, values=values if self.least_shift is None else scores.hide(values, -math.inf))

    def weights(self, rows: Rows, state: Fields, scores: Scores) -> tuple[Fields, Tile]:
        call = functools.partial(self._call, rows=rows, shift=_usable(state), argument=scores.values)
        if self.term is not None:
            state = add_to_total(state, scores.total(call(self.term)))
        return state, scores.hide(call(self.weight), 0)

    def merge(self, rows: Rows, near: Fields, far: Fields) -> tuple[Fields, dsl.Value, dsl.Value]:
        merged = {name: dsl.maximum(near[name], far[name]) for name in ("shift", "top") if name in near}
        a, b = (_ratio(each["shift"], merged["shift"]) if merged else 1.0 for each in (near, far))
        return {**merged, **merge_totals(near, a, far, b)}, a, b

    def finish(self, rows: Rows, state: Fields) -> Summary:
        saved, catch_up = {}, rows.full(1)
        if self.least_shift is not None:  # the running shift lags; the result must not depend on by how much
            saved["shift"] = dsl.reduce_max(state["top"], rows.keys)
            catch_up = _ratio(state["shift"], saved["shift"])
        if self.term is not None:
            saved["total"] = dsl.reduce_sum(state["total"], rows.keys) * catch_up
        return Summary(factor=self._factor(rows, saved, saved.get("total", rows.full(0))) * catch_up, saved=saved)

    def _factor(self, rows: Rows, fields: Fields, total: Tile) -> Tile:
        if self.factor is None:
            return rows.full(1)
        factor = self._call(self.factor, rows, _usable(fields), total)
        return dsl.where((total == 0) & (abs(factor) == math.inf), 0, factor)  # as for a row that sees no key

    def prepare_gradient(self, rows: Rows, saved: Fields, delta: Tile, d_lse: Tile) -> tuple[Fields, Pullback]:
        fields = {} if (shift := _usable(saved)) is None else {"shift": shift}
        if self.factor is None:
            return fields, Pullback()
        total = dsl.watch(saved.get("total", rows.full(0)))
        fields["factor"] = factor = self._factor(rows, saved, total)
        d_factor = dsl.where(factor == 0, 0, delta / factor)
        (d_total,) = dsl.vjp([factor], [d_factor], [total])
        if self.term is not None and d_total is not None:
            fields["d_total"] = dsl.where(d_factor == 0, 0, d_total)
        return fields, Pullback([factor], [d_factor], [total])

    def recompute(self, rows: Rows, fields: Fields, scores: Scores) -> tuple[Tile, Callable[[Tile], Gradient]]:
        score = dsl.watch(scores.values * rows.unit)
        call = functools.partial(self._call, rows=rows, shift=fields.get("shift"), argument=score)
        weight, factor = call(self.weight), fields.get("factor", 1)

        def gradient(d_weights: Tile) -> Gradient:
            outputs, cotangents = [weight], [d_weights * factor]
            if self.term is not None and "d_total" in fields:
                outputs, cotangents = [weight, call(self.term)], [*cotangents, fields["d_total"]]
            (found,) = dsl.vjp(outputs, cotangents, [score])
            d_scores = rows.full(0) if found is None else scores.hide(found, 0)
            return Gradient(scores=d_scores, inputs=Pullback(outputs, cotangents, [score]))

        return scores.hide(weight * factor, 0), gradient

    def row_program(self, score: Tile, row: Row) -> tuple[Tile, None]:
        site = row.site.at(kv_idx=None)
        if self.least_shift is not None:
            shift = row.max(score, max(self.least_shift, -row.largest)).detach()
            site = site.at(inputs={**site.inputs, "shift": shift})
        weight = dsl.as_tile(site.call(self.weight, score)).to(score.dtype)
        if self.factor is None:
            return weight, None
        total = row.sum(0 if self.term is None else site.call(self.term, score))
        factor = dsl.as_tile(site.call(self.factor, total)).to(score.dtype)
        return weight * dsl.where((total == 0) & (abs(factor) == math.inf), 0, factor), None


def _usable(state: Fields) -> Tile | None:
    """The shift, finite even in rows that have seen no key."""
    shift = state.get("shift")
    return None if shift is None else dsl.where(shift == -math.inf, 0, shift)


def _ratio(old: Tile, new: Tile) -> Tile:
    return dsl.where(old == new, 1, dsl.exp(old - new))
