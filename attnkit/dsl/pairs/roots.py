"""Finds, for each row, where a monotone function of its reductions is zero: Newton's steps, kept within a bracket."""

from __future__ import annotations

import math
from collections.abc import Callable

from attnkit.dsl import ir
from attnkit.dsl.builder import fail, origin
from attnkit.dsl.functions import Value, maximum, where
from attnkit.dsl.pairs.derivatives import slope_of
from attnkit.dsl.pairs.graph import KEY, Graph, Root
from attnkit.dsl.tile import Tile, node_of
from attnkit.targets import DType

_TRUSTED = 8
"""So many of Newton's steps are taken however slowly they shrink. A later one must halve the one before."""
_NEAR_ZERO = 12
"""Bits of the bracket's width below which a root's own size no longer tightens the tolerance."""


def solve(graph: Graph, function: Callable[[Tile], Value], low: Value, high: Value) -> Tile:
    """Where `function` does not change sign between the two ends, the end at which it is nearer zero.

    It starts in the middle, and tries an end only when Newton's step fails before it has met both signs.
    """

    def of_row(value: Value, what: str) -> Tile:
        tile = Tile(node_of(value, graph.dtype))
        if KEY in tile.axes:
            raise fail(f"solve: {what} must be one number for each row. Reduce it with row.sum or row.max.")
        return tile

    low, high = of_row(low, "an end of the bracket"), of_row(high, "an end of the bracket")
    trial = graph.cell()
    value = of_row(function(trial), "the function's result")
    slope = slope_of(graph, value, trial)
    for node in ir.ancestors([value._node]):
        if isinstance(inner := graph.definitions.get(node), Root) and trial._node in ir.ancestors(inner.step.values()):
            raise fail("solve: one search cannot depend on another's trial value. Solve for them in turn.")

    # The function's values at the ends, and the latest points at which it had each sign, are NaN until they are known.
    known = at_low, at_high, positive, negative = [graph.cell() for _ in range(4)]
    last, count, end = graph.cell(), graph.cell(), graph.cell(trial)
    middle = where(abs(low * 0.5 + high * 0.5) < math.inf, low * 0.5 + high * 0.5, low)
    at_low, at_high = where(trial == low, value, at_low), where(trial == high, value, at_high)
    positive, negative = where(value > 0, trial, positive), where(value < 0, trial, negative)
    bracketed = (positive == positive) & (negative == negative)
    a, b = where(bracketed, positive, low), where(bracketed, negative, high)

    newton = trial if slope is None else trial - value / slope
    inside = ((a <= newton) & (newton <= b)) | ((b <= newton) & (newton <= a))
    shrinks = abs(newton - trial) * 2 <= last
    trusted = (slope is not None and abs(slope) < math.inf) & inside & ((count < _TRUSTED) | shrinks)
    to_high = (at_low == at_low) | ((at_high != at_high) & ((newton > trial) == (high > low)))
    new = where(trusted, newton, where(bracketed, a * 0.5 + b * 0.5, where(to_high, high, low)))

    bits = 23 if graph.dtype is DType.float32 else 52
    steps = 2 * _TRUSTED + bits + _NEAR_ZERO + 3
    # Beside a pole, Newton's steps are short too, but they grow.
    nears = (~trusted | (shrinks & (last < math.inf))) & (abs(high - low) < math.inf)
    tolerance = maximum(abs(trial), where(nears, abs(high - low) * 2.0**-_NEAR_ZERO, 0)) * 2.0**-bits
    size = abs(new - trial)
    left = where(trusted | bracketed, where(size <= tolerance * where(trusted, 8, 1), 0, size), math.inf)
    done = last == 0
    settled = done | (value == 0)
    missed = ~settled & ~bracketed & (at_low == at_low) & (at_high == at_high)
    lost = ~settled & ((value != value) | (trial != trial) | ((left != 0) & (count == steps - 1)))
    cells = [
        (trial, middle, where(settled, trial, where(lost, math.nan, where(missed, middle, new)))),
        (last, math.inf, where(settled | missed | lost, 0, left)),
        (count, 0, count + 1),
        (end, 0, where(missed, where(abs(at_low) <= abs(at_high), -1, 1), end)),
        *((cell, math.nan, now) for cell, now in zip(known, (at_low, at_high, positive, negative), strict=True)),
    ]
    start = {cell._node: node_of(first, graph.dtype) for cell, first, _ in cells}
    step = {cell._node: node_of(following, graph.dtype) for cell, _, following in cells}
    rate = None if slope is None else slope._node
    graph.definitions[trial._node] = Root(value._node, rate, start, step, done._node, end._node, steps, origin())
    return where(end == 0, trial, where(end < 0, low, high))
