"""Stick-breaking attention: a state to which the order of the keys matters."""

import math
from collections.abc import Callable, Mapping
from typing import ClassVar

import attrs

from attnkit import dsl
from attnkit.blueprint import register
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
    foreseen: ClassVar[Mapping[str, str]] = {"unpaid": "owed"}
    """What is still owed after the last key is nothing but rounding, and knowing it lets that be taken out."""

    def init(self, rows: Rows) -> Fields:
        return {"spent": rows.full(0)}

    def observe(self, rows: Rows, state: Fields, scores: Scores) -> Observation:
        return Observation(state=state, scores=scores)

    def weights(self, rows: Rows, state: Fields, scores: Scores) -> tuple[Fields, Tile]:
        shares, left, spent = _break(rows, state["spent"], scores)
        return {"spent": spent}, shares * left

    def merge(self, rows: Rows, near: Fields, far: Fields) -> tuple[Fields, dsl.Value, dsl.Value]:
        return {"spent": near["spent"] + far["spent"]}, 1.0, dsl.exp(-near["spent"])

    def finish(self, rows: Rows, state: Fields) -> Summary:
        return Summary()

    def prepare_gradient(self, rows: Rows, saved: Fields, delta: Tile, d_lse: Tile) -> tuple[Fields, Pullback]:
        return {"spent": rows.full(0), "owed": delta}, Pullback()

    def recompute(self, rows: Rows, fields: Fields, scores: Scores) -> tuple[Tile, Callable[[Tile], Gradient]]:
        shares, left, spent = _break(rows, fields["spent"], scores)
        weights = shares * left

        def gradient(d_weights: Tile) -> Gradient:
            # A score raises its own weight, and lowers those of all the keys yet to come, whose terms sum to `owed`.
            terms = weights * d_weights
            noise = 2.0**-24 if rows.dtype.bytes == 4 else 2.0**-53
            if "unpaid" in fields:
                beyond = fields["owed"] - dsl.reduce_sum(terms, rows.keys) - fields["unpaid"]
                owed, noise = beyond + dsl.running_sum(terms, rows.keys) + terms, noise**2
            else:
                owed = fields["owed"] - dsl.running_sum(terms, rows.keys, reverse=True)
            # Once the stick is used up, that difference is only rounding, which every further key would be given.
            owed = dsl.where(left < noise, terms, owed)
            carry = {"spent": spent, "owed": fields["owed"] - dsl.reduce_sum(terms, rows.keys)}
            return Gradient(scores=terms - shares * owed, fields=carry)

        return weights, gradient

    def row_program(self, score: Tile, row: Row) -> tuple[Tile, None]:
        return dsl.sigmoid(score) * dsl.exp(-row.sum_after(dsl.softplus(score))), None


def _break(rows: Rows, spent: Tile, scores: Scores) -> tuple[Tile, Tile, Tile]:
    """Each key's share, what is left when its turn comes, and what the row has spent after the tile."""
    logits = scores.hide(scores.values * rows.unit, -math.inf)
    costs = dsl.softplus(logits)
    left = dsl.exp(-spent - dsl.running_sum(costs, rows.keys, reverse=True))
    return dsl.sigmoid(logits), left, spent + dsl.reduce_sum(costs, rows.keys)
