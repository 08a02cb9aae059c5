"""Online softmax."""

import math
from collections.abc import Callable
from typing import ClassVar

import attrs

from attnkit import dsl
from attnkit.blueprint import register
from attnkit.components._validators import flag, number, text
from attnkit.dsl import Tile
from attnkit.targets import DType
from attnkit.traits import Fields, Gradient, Input, Observation, Pullback, Rows, Scores, Summary

_LOG2_E = math.log2(math.e)
_EIGHT_BIT_SLACK = 1.75
_LARGEST_WEIGHT = 2**15
"""It fits float16."""


@register("state", "softmax")
@attrs.frozen(kw_only=True)
class Softmax:
    """Softmax, rescaled lazily.

    A row's weights are 2^((s - offset) * rate - shift), for scores s in the rows' unit. While the reference score
    `top` is small, offset is 0 and shift is top * rate, so a weight costs one FMA and one exponential. When it is
    large, that product's rounding would swamp the exponent; then offset is top and shift is 0, and each tile takes
    the rare branch, which subtracts first. Weights that will be 8-bit floats are lifted to the top of their range, by
    a smaller shift, so that few of them underflow.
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

    def init(self, rows: Rows) -> Fields:
        nothing = rows.full(-math.inf)
        return {"top": nothing, "limit": nothing, "shift": rows.full(0), "total": rows.full(0, partial=True)}

    def observe(self, rows: Rows, state: Fields, scores: Scores) -> Observation:
        if scores.hopeful:
            return Observation(state=state, scores=scores, doubt=lambda weights: self._outgrown(rows, state, weights))
        tile, gain = scores.factors or (scores.values, 1)
        values = dsl.Variable.of("values", scores.hide(tile, -math.inf))
        left = dsl.Variable.of("gain", gain) if scores.factors else None
        highest = dsl.reduce_max(values.get(), rows.keys, partial=True) * gain
        changed = dsl.any_in_plane(highest > state["limit"])
        fields = {name: dsl.Variable.of(name, value) for name, value in state.items()}
        correction = dsl.Variable.of("correction", rows.full(1))
        with dsl.when(changed, rare=True):
            moved = self._referred_to(rows, dsl.maximum(state["top"], dsl.reduce_max(highest, rows.keys)))
            factor = _ratio(rows, state, moved)
            correction.set(factor)
            for name, value in {**moved, "total": state["total"] * factor}.items():
                fields[name].set(value)
            offset = _offset(moved)
            with dsl.when(dsl.any_in_plane(offset != 0), rare=True):
                if left:  # rounded as `highest` was, so that the subtraction is exact
                    values.set(values.get() * gain)
                    left.set(1)
                values.set(values.get() - offset)
        return Observation(
            state={name: field.get() for name, field in fields.items()},
            scores=attrs.evolve(
                scores,
                values=values.get() * (left.get() if left else 1),
                factors=(values.get(), left.get()) if left else None,
            ),
            correction=correction.get(),
            changed=changed,
        )

    def _outgrown(self, rows: Rows, state: Fields, weights: Tile) -> Tile:
        """Whether a score was above `limit`. Where weights have room to spare, their sum tells as much."""
        slack, lift = self._headroom(rows)
        if rows.ceiling == math.inf and 2**slack * rows.keys.registers <= _LARGEST_WEIGHT:
            over = dsl.reduce_sum(weights, rows.keys, partial=True) > 2**slack * rows.keys.registers
        else:  # as integers, three are compared at a time
            bits, most = (
                dsl.bitcast(dsl.as_tile(x).to("float32"), DType.int32) for x in (weights, 2.0 ** (slack + lift))
            )
            over = dsl.reduce_max(bits, rows.keys, partial=True) > most
        return dsl.any_in_plane(over | (state["limit"] == -math.inf))

    def weights(self, rows: Rows, state: Fields, scores: Scores) -> tuple[Fields, Tile]:
        tile, gain = scores.factors or (scores.values, 1)
        weights = dsl.exp2(tile * (_rate(rows) * gain) - state["shift"])
        return {**state, "total": state["total"] + dsl.reduce_sum(weights, rows.keys, partial=True)}, weights

    def merge(self, rows: Rows, near: Fields, far: Fields) -> tuple[Fields, Tile, Tile]:
        merged = self._referred_to(rows, dsl.maximum(near["top"], far["top"]))
        a, b = _ratio(rows, near, merged), _ratio(rows, far, merged)
        return {**merged, "total": near["total"] * a + far["total"] * b}, a, b

    def finish(self, rows: Rows, state: Fields) -> Summary:
        total = dsl.reduce_sum(state["total"], rows.keys)
        # The logarithm of the sum is kept in two parts, so that a large offset does not swallow the rest.
        saved = {"offset": _offset(state), "rest": state["shift"] + dsl.log2(total)}
        factor, lse = dsl.where(total == 0, 0, 1 / total), _lse(rows, saved)
        if self.sinks:
            sink, lead = self._sink(rows, saved)
            factor, lse = factor * dsl.sigmoid(lead), dsl.maximum(lse, sink) + dsl.softplus(-abs(lead))
        return Summary(factor=factor, lse=lse, saved=saved)

    def _sink(self, rows: Rows, saved: Fields) -> tuple[Tile, Tile]:
        """The sink, and how far the keys' LSE lies above it."""
        sink = rows.site.inputs[self.sinks_input][rows.site.h].to(rows.dtype)
        return sink, dsl.where(saved["rest"] == -math.inf, -math.inf, _lse(rows, saved) - sink)

    def prepare_gradient(self, rows: Rows, saved: Fields, delta: Tile, d_lse: Tile) -> tuple[Fields, Pullback]:
        rest, pullback = saved["rest"], Pullback()
        if self.sinks:
            sink, lead = self._sink(rows, saved)
            rest = rest + dsl.softplus(-lead) * _LOG2_E
            pullback = Pullback([sink], [dsl.sigmoid(-lead) * (d_lse - delta)])
        empty = saved["rest"] == -math.inf
        fields = {
            "offset": saved["offset"],
            "rest": dsl.where(empty, 0, rest),
            "delta": dsl.where(empty, 0, delta - d_lse),
        }
        return fields, pullback

    def recompute(self, rows: Rows, fields: Fields, scores: Scores) -> tuple[Tile, Callable[[Tile], Gradient]]:
        exponent = (scores.hide(scores.values, -math.inf) - fields["offset"]) * _rate(rows) - fields["rest"]
        # Products summed in another order than going forward differ in their last bit, which a huge score magnifies.
        weights = dsl.exp2(exponent if rows.coarse else dsl.where(exponent > 0, 0, exponent))
        return weights, lambda d_weights: Gradient(scores=weights * (d_weights - fields["delta"]))

    def _referred_to(self, rows: Rows, top: Tile) -> Fields:
        """The fields that follow from a reference score. Any score above `limit` takes the rare branch."""
        shift = top * _rate(rows)
        small = abs(shift) < (1024 if rows.coarse else 32)
        slack, lift = self._headroom(rows)
        limit = dsl.where(small, top + slack / _rate(rows), -math.inf)
        return {"top": top, "limit": limit, "shift": dsl.where(small, shift, 0) - lift}

    def _headroom(self, rows: Rows) -> tuple[float, int]:
        """The slack, and the lift, in powers of two."""
        if rows.ceiling == math.inf:
            return self.slack, 0
        return min(self.slack, _EIGHT_BIT_SLACK), math.floor(math.log2(rows.ceiling) - _EIGHT_BIT_SLACK)


def _rate(rows: Rows) -> Tile:
    return rows.unit * _LOG2_E


def _lse(rows: Rows, saved: Fields) -> Tile:
    return saved["offset"] * rows.unit + saved["rest"] * math.log(2)


def _offset(state: Fields) -> Tile:
    return dsl.where((state["limit"] == -math.inf) & (state["top"] != -math.inf), state["top"], 0)


def _ratio(rows: Rows, old: Fields, new: Fields) -> Tile:
    """What carries a weight from one reference to another."""
    exponent = (_offset(old) - _offset(new)) * _rate(rows) + (old["shift"] - new["shift"])
    return dsl.where(old["top"] == -math.inf, 0, dsl.exp2(exponent))
