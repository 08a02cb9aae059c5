"""Writes a run of statements over a tile strip by strip, so that only one strip's intermediate values are alive.

NVIDIA's compilers keep close to the order of the source, and spill where each operation covers the whole tile in turn.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import takewhile

from attnkit.backends.gpu import wgmma
from attnkit.backends.gpu.values import Values
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.dsl.terms import is_pure
from attnkit.layout import Axis, register

_REGISTERS = 2
"""Along the axis, in one strip. They must be all that a unit holds side by side, so that no access spans two strips."""
_DIVISIBLE = ir.ELEMENTWISE | {"read", "load", "shared_load", "expand", "bins_add", "atomic_add"}
_ENDING = frozenset({"product", "product_wait", "barrier", "signal_wait", "hint"})


def write_strips(values: Values, axis: Axis, nodes: Sequence[Node], write: Callable[[Sequence[Node]], None]) -> int:
    """Write the nodes that come before the next product or wait, and say how many they were."""
    run = (
        list(takewhile(lambda node: node.op not in _ENDING, nodes))
        if axis.digits[:1] == (register(_REGISTERS),)
        else []
    )
    if not run:
        return 0
    before, divided, after = _sorted(run, axis)
    placement, lines = values.placement, values.code.lines
    results = [node for node in divided if node.axes and any(user not in divided for user in placement.users[node])]
    results = [node for node in results if not (node in placement.affine or node.static or node in placement.aliases)]
    placement.inlined.difference_update(results)
    write(before)
    for first in range(0, axis.registers, _REGISTERS):
        values.code.strip = axis, range(first, first + _REGISTERS)
        for node in divided:
            start = len(lines)
            write([node])
            if first and node in values.storage:
                declaration = values.storage[node].declaration().removesuffix(";")
                lines[start:] = [line for line in lines[start:] if not line.lstrip().startswith((declaration, "//"))]
    values.code.strip = None
    for node in results:  # or it would be computed where it is used
        if node.dtype.bytes in (2, 4) and node.dtype.is_float:
            wgmma.pin(values, values.storage[node])
    write(after)
    return len(run)


def _sorted(run: Sequence[Node], axis: Axis) -> tuple[list[Node], dict[Node, None], list[Node]]:
    """What the strips need, what they hold, and what needs all of them. Effects keep their order."""
    before, divided, after = list[Node](), dict[Node, None](), dict[Node, None]()
    for node in run:
        args = {arg for each in ir.walk([node]) for arg in each.args}
        stateful = not is_pure(node) and node.op not in ("reduce", "expand")
        late = any(arg in after or (arg in divided and axis not in arg.axes) for arg in args)
        late |= stateful and any(each.op not in ir.VALUES for each in after)
        partial = node.op == "reduce" and axis in node.args[0].axes and axis.name in (each.name for each in node.axes)
        late |= "via" in node.attrs
        if not late and (partial or (node.op in _DIVISIBLE and axis in node.axes)):
            divided[node] = None
        elif late or not args.isdisjoint(divided) or (divided and node.op not in ir.VALUES):
            after[node] = None
        else:
            before.append(node)
    return before, divided, list(after)
