"""Stick-breaking attention: a state to which the order of the keys matters."""

import math
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

import attrs

from attnkit import dsl
from attnkit.blueprint import register
from attnkit.components.state.rescaling import LOG2_E
from attnkit.dsl import Tile
from attnkit.traits import Fields, Gradient, Observation, Pullback, Row, Rows, Scores, Summary


@register("state", "stick_breaking")
@attrs.frozen
class StickBreaking:
    """From the last visible key to the first, each takes the share sigmoid(score) of what the others have left.

    The paper hides a query's own key, which is a matter for the mask. A row's one field, `spent`, is minus the
    logarithm of what is left.
    """

    has_lse: ClassVar[bool] = False
    ordered: ClassVar[bool] = True
    scans: ClassVar[bool] = True
    foreseen: ClassVar[Mapping[str, str]] = {"unpaid": "owed"}
    """What is still owed after the last key is nothing but rounding, and knowing it lets that be taken out."""

    def init(self, rows: Rows) -> Fields:
        return {"spent": rows.full(0)}

    def observe(self, rows: Rows, state: Fields, scores: Scores) -> Observation:
        return Observation(state=state, scores=scores)

    def weights(self, rows: Rows, state: Fields, scores: Scores) -> tuple[Fields, Tile]:
        weights, spent = dsl.Variable.of("weights", _logits(rows, scores)), dsl.Variable.of("spent", state["spent"])
        remains = _remains(rows, state["spent"])
        with dsl.when(remains):
            broken = _break(rows, state["spent"], weights.get())
            weights.set(broken.weights)
            spent.set(broken.spent)
        with dsl.when(~remains):
            weights.set(_nothing(weights.get()))
        return {"spent": spent.get()}, weights.get()

    def merge(self, rows: Rows, near: Fields, far: Fields) -> tuple[Fields, dsl.Value, dsl.Value]:
        return {"spent": near["spent"] + far["spent"]}, 1.0, dsl.exp(-near["spent"])

    def finish(self, rows: Rows, state: Fields) -> Summary:
        return Summary()

    def prepare_gradient(self, rows: Rows, saved: Fields, delta: Tile, d_lse: Tile) -> tuple[Fields, Pullback]:
        return {"spent": rows.full(0), "owed": delta}, Pullback()

    def recompute(self, rows: Rows, fields: Fields, scores: Scores) -> tuple[Tile, Callable[[Tile], Gradient]]:
        weights, remains = dsl.Variable.of("weights", _logits(rows, scores)), _remains(rows, fields["spent"])
        shares = dsl.Variable("shares", rows.dtype, *weights.axes)
        spent, noise = dsl.Variable.of("spent", fields["spent"]), 2.0**-24 if rows.dtype.bytes == 4 else 2.0**-53
        with dsl.when(remains):
            broken = _break(rows, fields["spent"], weights.get())
            weights.set(broken.weights)
            spent.set(broken.spent)
            # Once the stick is used up, what is owed is only rounding, which every further key would be given.
            used_up = broken.before > -math.log2(noise) * (1 + ("unpaid" in fields))
            shares.set(dsl.where(used_up, -broken.shares, broken.shares))
        with dsl.when(~remains):
            weights.set(_nothing(weights.get()))
            shares.set(0)

        def gradient(d_weights: Tile) -> Gradient:
            # A score raises its own weight, and lowers those of all the keys yet to come, whose terms sum to `owed`.
            terms = weights.get() * d_weights
            d_scores, paid = dsl.Variable.of("d_scores", terms), dsl.Variable.of("paid", rows.full(0))
            with dsl.when(remains):
                paid.set(dsl.reduce_sum(terms, rows.keys))
                if "unpaid" in fields:
                    owed = fields["owed"] - paid.get() - fields["unpaid"] + dsl.running_sum(terms, rows.keys) + terms
                else:
                    owed = fields["owed"] - dsl.running_sum(terms, rows.keys, reverse=True)
                share = shares.get()
                d_scores.set(terms - dsl.where(share > 0, share * owed, -share * terms))
            return Gradient(scores=d_scores.get(), fields={"spent": spent.get(), "owed": fields["owed"] - paid.get()})

        return weights.get(), gradient

    def row_program(self, score: Tile, row: Row) -> tuple[Tile, None]:
        return dsl.sigmoid(score) * dsl.exp(-row.sum_after(dsl.softplus(score))), None


class _Broken(NamedTuple):
    weights: Tile
    shares: Tile
    before: Tile
    """Minus the logarithm to base 2 of what is left when each key's turn comes."""
    spent: Tile
    """The row's field after the tile."""


def _logits(rows: Rows, scores: Scores) -> Tile:
    return scores.hide(scores.values, -math.inf) * rows.unit


def _remains(rows: Rows, spent: Tile) -> Tile:
    """Whether any row has enough left for a weight not to round to zero. Most tiles of a long row then cost nothing."""
    return dsl.any_in_plane(~(spent > (104 if rows.dtype.bytes == 4 else 746)))


def _nothing(logits: Tile) -> Tile:
    """The weights where nothing remains. A NaN must still show."""
    return dsl.where(logits == logits, 0, logits)


def _break(rows: Rows, spent: Tile, logits: Tile) -> _Broken:
    if not rows.coarse:
        costs, shares = dsl.softplus(logits), dsl.sigmoid(logits)
        before = spent + dsl.running_sum(costs, rows.keys, reverse=True)
        return _Broken(shares * dsl.exp(-before), shares, before * LOG2_E, spent + dsl.reduce_sum(costs, rows.keys))
    # In powers of two, a weight takes three special functions. The series keeps a long row's many small costs.
    x = logits * LOG2_E
    small = dsl.exp2(-abs(x))
    rest = dsl.where(small < 2**-7, small * (LOG2_E - LOG2_E / 2 * small), dsl.log2(1 + small))
    costs, own = dsl.maximum(x, 0) + rest, dsl.minimum(x, 0) - rest
    before = spent * LOG2_E + dsl.running_sum(costs, rows.keys, reverse=True)
    return _Broken(dsl.exp2(own - before), dsl.exp2(own), before, spent + dsl.reduce_sum(costs, rows.keys) / LOG2_E)
