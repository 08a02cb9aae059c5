"""Finds where a loop's loads will read on its next turn, so that they can prefetch it.

Hardware prefetchers lose track of tiles whose rows lie far apart, and of pages.
"""

from collections.abc import Sequence

import attrs

from attnkit.backends.cpu.patterns import SHORTEST_RUN, column_axis, has_lanes, run_length
from attnkit.backends.cpu.place import Place
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.targets import DType


def look_ahead(body: Sequence[Node], lanes: int) -> None:
    """Give the vector loads that stand directly in a loop an `ahead` place, where that can be worked out."""
    for loop in [node for node in ir.walk(body) if node.op == "loop"]:
        prologue = _next_index(loop)
        inside, later, block = set(loop.body), {loop: prologue[-1]}, prologue
        for node in loop.body:
            if _reads_constant_tensor(node) and _moves_vectors(node, lanes):
                indices = [index for index, _ in node.attrs["place"].terms]
                chain = [each for each in ir.ancestors(indices) if each in inside]
                if all(each.op in ir.ELEMENTWISE or _reads_constant_tensor(each) for each in chain):
                    _repeat(chain, later, block)
                    if any(index in later for index in indices):
                        ahead = attrs.evolve(_moved(node.attrs["place"], later), masks=())
                        node.attrs["ahead"], node.args = ahead, (*node.args, *ahead.nodes)
            block.append(node)
        loop.body = block
        for node in [each for each in block if each.op == "load" and _moves_vectors(each, lanes)]:
            if isinstance(memory := node.attrs["place"].memory, ir.TensorSpec) and memory.writable:
                _touch_early(node, block)


def _touch_early(load: Node, block: list[Node]) -> None:
    """A sum that a turn adds to at its end is prefetched in that same turn, from as soon as its address is known."""
    place = attrs.evolve(load.attrs["place"], masks=())
    known = ir.ancestors(load.args, lambda node: node.args if node.op in ir.ELEMENTWISE else ())
    arithmetic = [node for node in known if node in block and node.op in ir.ELEMENTWISE | ir.LEAVES]
    start = max((block.index(node) + 1 for node in known if node in block and node not in arithmetic), default=0)
    if any(node.op == "product" for node in block[start : block.index(load)]):
        early = attrs.evolve(load, attrs={**load.attrs, "ahead": place})
        touch = attrs.evolve(load, op="touch", args=(early,), attrs={})
        moved = [node for node in block[start:] if node in arithmetic]
        block[start:] = [*moved, early, touch, *(node for node in block[start:] if node not in arithmetic)]


def _next_index(loop: Node) -> list[Node]:
    """It stops at the last turn, so that a load repeated with it reads nothing that the loop would not."""

    def scalar(op: str, *args: Node, dtype: DType = DType.int32) -> Node:
        return Node(op, args, {}, dtype, (), loop.origin, [])

    step = attrs.evolve(scalar("const"), attrs={"value": loop.attrs["step"]})
    left, following = scalar("sub", loop.args[1], loop), scalar("add", loop, step)
    more = scalar("lt", step, left, dtype=DType.bool)
    return [step, left, following, more, scalar("select", more, following, loop)]


def _moves_vectors(node: Node, lanes: int) -> bool:
    along_lanes = run_length(node.attrs["place"], lanes, None) >= SHORTEST_RUN
    return along_lanes or (has_lanes(node.axes) and column_axis(node, lanes) is not None)


def _reads_constant_tensor(node: Node) -> bool:
    memory = node.attrs["place"].memory if node.op == "load" else None
    return isinstance(memory, ir.TensorSpec) and not memory.writable


def _repeat(chain: Sequence[Node], later: dict[Node, Node], block: list[Node]) -> None:
    """Append a copy, for the next turn, of each node that changes from turn to turn."""
    for node in chain:
        if node not in later and any(arg in later for arg in node.args):
            if node.op == "load":
                place = _moved(node.attrs["place"], later)
                later[node] = attrs.evolve(node, args=place.nodes, attrs={"place": place})
            else:
                later[node] = attrs.evolve(node, args=tuple(later.get(arg, arg) for arg in node.args))
            block.append(later[node])


def _moved(place: Place, later: dict[Node, Node]) -> Place:
    terms = tuple((later.get(index, index), stride) for index, stride in place.terms)
    return Place(place.memory, terms, tuple(later.get(mask, mask) for mask in place.masks))
