"""Finds, for each row, where a monotone function of its reductions is zero: Newton's steps, kept within a bracket."""

from __future__ import annotations

import math
from collections.abc import Callable

from attnkit.dsl import ir
from attnkit.dsl.builder import fail, origin
from attnkit.dsl.composite import watch
from attnkit.dsl.functions import Value, full, maximum, where
from attnkit.dsl.pairs.derivatives import slope_of
from attnkit.dsl.pairs.graph import KEY, Graph, Root
from attnkit.dsl.tile import Tile, node_of
from attnkit.targets import DType

_TRUSTED = 8
"""So many of Newton's steps are taken however slowly they shrink. A later one must halve the one before."""
_NEAR_ZERO = 12
"""Bits of the bracket's width below which a root's own size no longer tightens the tolerance."""


def solve(graph: Graph, function: Callable[[Tile], Value], low: Value, high: Value) -> Tile:
    """Where `function` does not change sign between the two ends, the end at which it is nearer zero."""

    def of_row(value: Value, what: str) -> Tile:
        tile = Tile(node_of(value, graph.dtype))
        if KEY in tile.axes:
            raise fail(f"solve: {what} must be one number for each row. Reduce it with row.sum or row.max.")
        return tile

    def at(argument: Tile) -> tuple[Tile, Tile | None]:
        value = of_row(function(argument), "the function's result")
        return value, slope_of(graph, value, argument)

    ends = low, high = of_row(low, "an end of the bracket"), of_row(high, "an end of the bracket")
    (at_low, slope), at_high = at(watch(low)), of_row(function(high), "the function's result")
    bracketed = ((at_low <= 0) & (at_high >= 0)) | ((at_low >= 0) & (at_high <= 0))
    cells = trial, near, far, last, count = [graph.cell() for _ in range(5)]

    def newton(point: Tile, value: Tile, slope: Tile | None, a: Tile, b: Tile) -> tuple[Tile, Tile]:
        """The next point, and whether it lies between two others."""
        new = point if slope is None else point - value / slope
        return new, (slope is not None) & (((a <= new) & (new <= b)) | ((b <= new) & (new <= a)))

    first, inside = newton(low, at_low, slope, low, high)
    first = where(at_low == 0, low, where(at_high == 0, high, where(inside, first, low * 0.5 + high * 0.5)))
    start = first, low, high, where(bracketed & (at_low != 0) & (at_high != 0), math.inf, 0), full(0, graph.dtype)

    bits = 23 if graph.dtype is DType.float32 else 52
    steps = 2 * _TRUSTED + bits + _NEAR_ZERO
    value, slope = at(trial)
    same_side = (value > 0) == (at_low > 0)
    a, b = where(same_side, trial, near), where(same_side, far, trial)
    new, inside = newton(trial, value, slope, a, b)
    trusted = inside & ((count < _TRUSTED) | (abs(new - trial) * 2 <= last))
    new = where(value == 0, trial, where(trusted, new, a * 0.5 + b * 0.5))
    size, tolerance = abs(new - trial), maximum(abs(trial), abs(high - low) * 2.0**-_NEAR_ZERO) * 2.0**-bits
    left = where(size > tolerance * where(trusted, 8, 1), size, 0)
    lost = (value != value) | ((left != 0) & (count == steps - 1))
    done = last == 0
    step = where(done, trial, where(lost, math.nan, new)), a, b, where(done | lost, 0, left), count + 1

    for node in ir.ancestors([value._node]):
        if isinstance(inner := graph.definitions.get(node), Root) and trial._node in ir.ancestors(inner.step.values()):
            raise fail("solve: one search cannot depend on another's trial value. Solve for them in turn.")
    begin, advance = (
        {c._node: node_of(x, graph.dtype) for c, x in zip(cells, xs, strict=True)} for xs in (start, step)
    )
    rate = None if slope is None else slope._node
    graph.definitions[trial._node] = Root(value._node, rate, begin, advance, done._node, steps, origin())
    nearer = where(abs(at_low) <= abs(at_high), ends[0], where(abs(at_low) > abs(at_high), ends[1], math.nan))
    return where(bracketed, trial, nearer)
