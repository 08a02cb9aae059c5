"""Finds copies that cost a GPU nothing, or that it needs, but on a CPU are one more pass over a tile."""

from collections import defaultdict
from collections.abc import Sequence

from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.layout import Axis


def handovers(body: Sequence[Node]) -> list[Node]:
    """Assignments that start a variable from another that is never touched again, so that they can be one."""
    nodes = list(ir.walk(body))
    position = {node: index for index, node in enumerate(nodes)}
    touches: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        if node.op in ("read", "assign", "product"):
            touches[node.args[0]].append(node)
    found: dict[Node, Node] = {}
    for block in _blocks(body):
        # Within one block, neither variable carries anything round a loop.
        members = set(block)
        for node in block:
            if node.op != "assign" or node.args[1].op != "read":
                continue
            (heir, read), source = node.args, node.args[1].args[0]
            after = [each for each in touches[source] if position[each] > position[read]]
            if (
                {heir, source} <= members
                and position[source] < position[heir]
                and set(heir.axes) == set(source.axes)
                and touches[heir][0] is node
                and all(each.op == "read" and position[each] < position[node] for each in after)
            ):
                found.setdefault(source, node)
    return list(found.values())


def needless_buffers(body: Sequence[Node]) -> set[ir.Buffer]:
    """Buffers that are written once, and read later in the same block with the layout that was written."""
    uses: dict[ir.Buffer, list[tuple[Node, set[Axis], int]]] = defaultdict(list)
    for number, block in enumerate(_blocks(body)):
        for node in block:
            if "buffer" in node.attrs:
                uses[node.attrs["buffer"]].append((node, set(node.axes), number))
            elif product := node.attrs.get("product"):
                for buffer, axis in zip(product.buffers, (product.m, product.n), strict=True):
                    if buffer:
                        uses[buffer].append((node, {axis, product.k}, number))
    return {
        buffer
        for buffer, ((first, *written), *rest) in uses.items()
        if buffer.slots == 1
        and first.op == "shared_store"
        and all(node.op in ("shared_load", "product") and read == written for node, *read in rest)
    }


def _blocks(body: Sequence[Node]) -> list[Sequence[Node]]:
    return [body, *(node.body for node in ir.walk(body) if node.body)]
