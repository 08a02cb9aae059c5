"""Keeps checks off the usual path.

A check on an index reads "in range, or else hidden". It spans a whole tile, though the first part is often a row or a
scalar, and nearly always holds.
"""

import attrs

from attnkit.backends.cpu.patterns import space
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.targets import DType


def guarded(check: Node) -> list[Node]:
    """Nodes that do what a check does, but visit its whole tile only if every smaller alternative fails somewhere."""
    nodes: list[Node] = []

    def append(op: str, *args: Node, over: Node | None = None) -> Node:
        nodes.append(Node(op, args, {}, DType.bool, over.axes if over else (), check.origin, []))
        return nodes[-1]

    doubt = None
    for alternative in _alternatives(check.args[0]):
        if space(alternative) < space(check):
            fails = append("any", append("not", alternative, over=alternative))
            doubt = fails if doubt is None else append("and", doubt, fails)
    if doubt is None:
        return [check]
    copies: dict[Node, Node] = {}
    for node in ir.ancestors([check]):
        if node is check or (node.op in ir.ELEMENTWISE and space(node) == space(check)):
            copies[node] = attrs.evolve(node, args=tuple(copies.get(arg, arg) for arg in node.args))
    return [*nodes, Node("when", (doubt,), {"rare": True}, DType.bool, (), check.origin, list(copies.values()))]


def _alternatives(condition: Node) -> list[Node]:
    return [part for arg in condition.args for part in _alternatives(arg)] if condition.op == "or" else [condition]
