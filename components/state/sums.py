"""Sums in float32 whose error does not grow with their length: what a rounding loses is added again later (Kahan)."""

from __future__ import annotations

import math

from attnkit import dsl
from attnkit.dsl import Tile, Variable
from attnkit.targets import DType
from attnkit.traits import Fields, Request, Rows

_TOTAL = ("total", "lost")
_RUN, _LEAST_STEPS = 256, 4
"""The terms that products add one after another, and the steps that settling them must be spread over."""


def empty_total(rows: Rows) -> Fields:
    """The fields of a row's partial `total`. Beside weights of 16 bits, what it loses would not show."""
    return {name: rows.full(0, partial=True) for name in _TOTAL[: 1 if rows.coarse else 2]}


def add_to_total(state: Fields, term: Tile) -> Fields:
    """The state, with a term added to its total."""
    if "lost" not in state:
        return {**state, "total": state["total"] + term}
    total, lost = compensated(state["total"], term + state["lost"])
    return {**state, "total": total, "lost": lost}


def scale_total(state: Fields, factor: dsl.Value) -> Fields:
    """The fields of a state's total, if it has one, times a factor."""
    return {name: state[name] * factor for name in _TOTAL if name in state}


def merge_totals(near: Fields, a: dsl.Value, far: Fields, b: dsl.Value) -> Fields:
    """The same for the weighted sum of two states' totals."""
    return {name: near[name] * a + far[name] * b for name in _TOTAL if name in near}


def settled_part(request: Request, recent: Variable) -> Variable | None:
    """Where an accumulator's older terms go, if the result is as precise as the accumulator."""
    wanted = request.signature.dtype is recent.dtype is DType.float32
    return Variable.of("settled", dsl.full(0, recent.dtype, *recent.axes)).seldom_used() if wanted else None


def settle(settled: Variable, recent: Variable, step: Tile, terms: int, *, chained: bool = False) -> None:
    """Every few steps, of so many terms each, move an accumulator's contents to its settled part.

    A `chained` product adds many terms at a time, and so rounds less often.
    """
    period = max((4 * _RUN if chained else _RUN) // terms, _LEAST_STEPS)
    with dsl.when(step % period == period - 1):
        total, lost = compensated(settled.get(), recent.get())
        settled.set(total)
        recent.set(lost)


def compensated(total: Tile, term: Tile) -> tuple[Tile, Tile]:
    """The rounded sum, and what that rounding lost."""
    rounded = total + term
    return rounded, dsl.where(abs(rounded) < math.inf, term - (rounded - total), 0)
