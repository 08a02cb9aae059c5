"""Functions that are built from several operations, but have one derivative."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from attnkit.dsl import elementwise
from attnkit.dsl.builder import current
from attnkit.dsl.ir import Node
from attnkit.dsl.tile import Tile, node_of, operand
from attnkit.targets import DType

Pullback = Callable[[Tile], Tile]
"""Maps the cotangent of a result to that of one operand."""


class Rule(NamedTuple):
    """The derivative of a composite."""

    operands: tuple[Node, ...]
    pullbacks: tuple[Pullback, ...]


def composite(name: str, result: Tile, operands: Sequence[Tile], *pullbacks: Pullback) -> Tile:
    """`result`, differentiated by these pullbacks instead of through its operations, which may overflow."""
    if result._node.op == "const":
        return result
    builder, nodes = current(), tuple(each._node for each in operands)
    mark = builder.marks.setdefault((name, nodes), len(builder.marks))
    node = builder.emit("identity", [result._node], result.dtype, result.axes, mark=mark)
    builder.rules.setdefault(node, Rule(nodes, pullbacks))
    return Tile(node)


def watch(tile: Tile) -> Tile:
    """The same values, as a point to differentiate with respect to: no rewrite reaches through it."""
    builder = current()
    mark = builder.marks.setdefault(object(), len(builder.marks))
    return Tile(builder.emit("identity", [node_of(tile)], tile.dtype, tile.axes, mark=mark))


def widened(*values: Any) -> tuple[list[Tile], DType]:
    """Values as floats of the type that they are computed in, and the type that torch gives a function of them."""
    operands = [operand(value) for value in values]
    dtype = elementwise.promote(operands)
    dtype = dtype if dtype.is_float else DType.float32
    return [Tile(elementwise.cast(each, elementwise.computed_as(dtype))) for each in operands], dtype


def floating(function: Callable[..., Tile]) -> Callable[..., Tile]:
    """Compute a function of one value in float32 or wider, and round only its result."""

    @functools.wraps(function)
    def rounded_once(x: Any, *args: Any, **kwargs: Any) -> Tile:
        (wide,), dtype = widened(x)
        return function(wide, *args, **kwargs).to(dtype)

    return rounded_once
