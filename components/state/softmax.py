"""Online softmax."""

import math
from collections.abc import Callable
from typing import ClassVar, Self

import attrs

from attnkit import dsl
from attnkit.blueprint import register
from attnkit.components._validators import flag, number, text
from attnkit.components.state.rescaling import LOG2_E, Reference
from attnkit.components.state.sums import add_to_total, empty_total, merge_totals, scale_total
from attnkit.dsl import Tile
from attnkit.traits import Fields, Gradient, Input, Observation, Pullback, Row, Rows, Scores, Summary


@register("state", "softmax")
@attrs.frozen(kw_only=True)
class Softmax:
    """Softmax, one tile of keys at a time.

    A row keeps a reference score `top`, and the `total` of its weights exp(score - top). When `top` rises, the total
    and the output so far shrink by exp(old top - new top). At the end the output is divided by the total.
    """

    sinks: bool = attrs.field(default=False, validator=flag)
    """Give each head one more logit, unscaled and with no value, from an input of shape [heads]."""
    sinks_input: str = attrs.field(default="sinks", validator=text)
    slack: float = attrs.field(default=8.0, validator=number(0, 14))
    """How far weights may grow, in powers of two, before the output is rescaled."""

    has_lse: ClassVar[bool] = True
    ordered: ClassVar[bool] = False
    bounds_weights: ClassVar[bool] = True

    @property
    def inputs(self) -> dict[str, Input]:
        return {"sinks": Input(self.sinks_input, ("heads",), "float")} if self.sinks else {}

    def with_sinks(self, name: str) -> Self | None:
        return None if self.sinks else attrs.evolve(self, sinks=True, sinks_input=name)

    def init(self, rows: Rows) -> Fields:
        return {**Reference(rows, self.slack).initial(), **empty_total(rows)}

    def observe(self, rows: Rows, state: Fields, scores: Scores) -> Observation:
        reference = Reference(rows, self.slack)

        def rescale(highest: Tile, correction: dsl.Variable) -> Fields:
            moved = reference.at(dsl.maximum(state["top"], dsl.reduce_max(highest, rows.keys)))
            factor = reference.ratio(state, moved)
            correction.set(factor)
            return {**moved, **scale_total(state, factor)}

        return reference.follow(state, scores, rescale)

    def weights(self, rows: Rows, state: Fields, scores: Scores) -> tuple[Fields, Tile]:
        weights = Reference(rows, self.slack).exp(state, scores)
        return add_to_total(state, dsl.reduce_sum(weights, rows.keys, partial=True)), weights

    def merge(self, rows: Rows, near: Fields, far: Fields) -> tuple[Fields, Tile, Tile]:
        reference = Reference(rows, self.slack)
        merged = reference.at(dsl.maximum(near["top"], far["top"]))
        a, b = reference.ratio(near, merged), reference.ratio(far, merged)
        return {**merged, **merge_totals(near, a, far, b)}, a, b

    def finish(self, rows: Rows, state: Fields) -> Summary:
        total = dsl.reduce_sum(state["total"], rows.keys)
        # The logarithm of the sum is kept in two parts, so that a large offset does not swallow the rest.
        saved = {"offset": Reference(rows, self.slack).offset(state), "rest": state["shift"] + dsl.log2(total)}
        factor, lse = dsl.where(total == 0, 0, 1 / total), _lse(rows, saved)
        if self.sinks:
            sink, lead = self._sink(rows, saved)
            factor, lse = factor * dsl.sigmoid(lead), dsl.maximum(lse, sink) + dsl.softplus(-abs(lead))
        return Summary(factor=factor, lse=lse, saved=saved)

    def prepare_gradient(self, rows: Rows, saved: Fields, delta: Tile, d_lse: Tile) -> tuple[Fields, Pullback]:
        rest, pullback = saved["rest"], Pullback()
        if self.sinks:
            sink, lead = self._sink(rows, saved)
            rest = rest + dsl.softplus(-lead) * LOG2_E
            pullback = Pullback([sink], [dsl.sigmoid(-lead) * (d_lse - delta)])
        empty = saved["rest"] == -math.inf
        fields = {
            "offset": saved["offset"],
            "rest": dsl.where(empty, 0, rest),
            "delta": dsl.where(empty, 0, delta - d_lse),
        }
        return fields, pullback

    def recompute(self, rows: Rows, fields: Fields, scores: Scores) -> tuple[Tile, Callable[[Tile], Gradient]]:
        exponent = (scores.hide(scores.values, -math.inf) - fields["offset"]) * (rows.unit * LOG2_E) - fields["rest"]
        # Products summed in another order than going forward differ in their last bit, which a huge score magnifies.
        weights = dsl.exp2(exponent if rows.coarse else dsl.where(exponent > 0, 0, exponent))
        return weights, lambda d_weights: Gradient(scores=weights * (d_weights - fields["delta"]))

    def row_program(self, score: Tile, row: Row) -> tuple[Tile, Tile]:
        weights, lse = row.softmax(score), row.logsumexp(score)
        if not self.sinks:
            return weights, lse
        sink = row.site.inputs[self.sinks_input][row.site.h].to(score.dtype)
        lead = dsl.where(lse == -math.inf, -math.inf, lse - sink)
        return weights * dsl.sigmoid(lead), dsl.where(lead > 0, lse + dsl.softplus(-lead), sink + dsl.softplus(lead))

    def _sink(self, rows: Rows, saved: Fields) -> tuple[Tile, Tile]:
        """The sink, and how far the keys' LSE lies above it."""
        sink = rows.site.inputs[self.sinks_input][rows.site.h].to(rows.dtype)
        return sink, dsl.where(saved["rest"] == -math.inf, -math.inf, _lse(rows, saved) - sink)


def _lse(rows: Rows, saved: Fields) -> Tile:
    return saved["offset"] * rows.unit + saved["rest"] * math.log(2)
