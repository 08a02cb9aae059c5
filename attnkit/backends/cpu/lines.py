"""Passes a tile's diagonals through scratch memory, laid out so that the lanes of a vector are neighbours there."""

from __future__ import annotations

from typing import Any

import numpy as np

from attnkit.backends.cpu.place import Place
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.dsl.lines import Lines
from attnkit.layout import Axis, MemoryDigit, MemoryLayout
from attnkit.targets import DType


def through_memory(node: Node, lanes: int) -> list[Node]:
    """Nodes that do what `expand` or `line_sums` does. The last is the result."""
    lines: Lines = node.attrs["lines"]
    (source,), nodes = node.args, list[Node]()
    line = (source if node.op == "expand" else node).axes[-1]

    def append(op: str, *args: Node, axes: tuple[Axis, ...], dtype: DType = DType.int32, **facts: Any) -> Node:
        nodes.append(Node(op, args, facts, dtype, axes, node.origin, []))
        return nodes[-1]

    numbers = lines.number(*(axis.coordinate(lane=np.arange(lanes)) for axis in (lines.rows, lines.columns)))
    stride = max(int(numbers[1] - numbers[0]), 1)
    run = 1 << (line.size // stride).bit_length()
    layout = MemoryLayout((MemoryDigit("line", run, 1, stride), MemoryDigit("line", stride, run)))
    buffer, both = ir.Buffer("line", node.dtype, layout, 1), (lines.rows, lines.columns)

    def access(op: str, number: Node, rising: np.ndarray, *value: Node) -> None:
        steps = rising // stride if not (rising % stride).any() else None
        offset = append("position", number, axes=number.axes, layout=layout, names=("line",), steps=steps)
        append(op, offset, *value, axes=number.axes, dtype=node.dtype, place=Place(buffer, ((offset, 1),)))

    def part(axis: Axis, jump: int) -> Node:
        """A coordinate's share of a line's number, which jumps at each square."""
        own = append("iota", axes=(axis,))
        if not lines.square:
            return own
        shift, factor = (
            append("const", axes=(), value=x) for x in (lines.square.bit_length() - 1, jump - lines.square)
        )
        jumps = append("mul", append("shr", own, shift, axes=own.axes), factor, axes=own.axes)
        return append("add", own, jumps, axes=own.axes)

    row, column = part(lines.rows, 2 * lines.columns.size), part(lines.columns, -2 * lines.square)
    back = append("sub", append("const", axes=(), value=lines.number(0, 0)), column, axes=column.axes)
    of_tile = append("add", row, back, axes=both), numbers - numbers[0]
    of_line = append("iota", axes=(line,)), np.arange(lanes)
    if node.op == "expand":
        access("store", *of_line, source)
        access("load", *of_tile)
    else:
        access("store", *of_line, append("const", axes=(), dtype=node.dtype, value=0.0))
        access("atomic_add", *of_tile, source)
        access("load", *of_line)
    return nodes
