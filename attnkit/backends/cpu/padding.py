"""Finds the padding that loops can stop short of.

What such a loop leaves unwritten is junk, so it is all of an axis's loops in a region that stop short, or none.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from attnkit.backends.cpu.patterns import has_lanes
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.layout import Axis, Owner


def skippable(body: Sequence[Node], lanes: int) -> dict[Node, int]:
    """The hints that hold to the end of their blocks, each with the multiple at which loops may stop."""
    every, found = list(ir.walk(body)), dict[Node, int]()
    covered: set[Node] = set()
    for block in (body, *(node.body for node in every if node.body)):
        for place, hint in enumerate(block):
            if _is_hint(hint) and hint not in covered:
                region, axis = set(ir.walk(block[place:])), hint.attrs["axis"]
                alike = {node for node in region if _is_hint(node) and node.attrs["axis"].name == axis.name}
                covered |= alike
                agreed = _equal([each.args[0] for each in alike])
                if agreed and _closed(region, every, axis.name) and (grain := _grain(region, axis, lanes)):
                    found[hint] = grain
    return found


def _is_hint(node: Node) -> bool:
    return node.op == "hint" and node.attrs["kind"] == "padding"


def _equal(values: Sequence[Node]) -> bool:
    """Whether they are computed alike. Values that were traced in different scopes are never one node."""
    forms, number = dict[object, int](), dict[Node, int]()
    for node in ir.ancestors(values):
        pure = node.op in ir.ELEMENTWISE or (node.op == "load" and not node.attrs["tensor"].writable)
        form = (node.op, node.dtype, *node.attrs.values(), *map(number.get, node.args)) if pure else node
        number[node] = forms.setdefault(form, len(forms))
    return len({number[each] for each in values}) == 1


def _closed(region: set[Node], every: Sequence[Node], name: str) -> bool:
    """Whether no tile along the axis enters or leaves the region through a variable or a buffer."""
    inside = {memory for node in region for memory in _memories(node, name)}
    entering = {arg for node in region for arg in node.args if arg not in region and _along(arg, name)}
    return not (
        any(node.op == "shared_gather" and inside.intersection(_memories(node, name)) for node in region)
        or any(inside.intersection(_memories(node, name)) for node in every if node not in region)
        or any(any(_memories(node, name)) for node in ir.ancestors(list(entering)))
    )


def _along(node: Node, name: str) -> bool:
    return any(axis.name == name and axis.registers > 1 for axis in node.axes)


def _memories(node: Node, name: str) -> Iterator[Node | ir.Buffer]:
    """The variables and buffers along the axis that a node declares or touches."""
    yield from (each for each in (node, *node.args) if each.op == "variable" and _along(each, name))
    buffers = node.attrs["product"].buffers if node.op == "product" else [node.attrs.get("buffer")]
    yield from (each for each in buffers if each and any(digit.axis == name for digit in each.layout.digits))


def _grain(region: set[Node], padded: Axis, lanes: int) -> int | None:
    """Coordinates that are whole vectors, whole instructions, and the first registers in every layout of the axis."""
    products = [node.attrs["product"] for node in region if node.op == "product"]
    axes = {axis for node in region for axis in node.axes} | {x for each in products for x in (each.m, each.n, each.k)}
    paired = any(each.instruction and each.k.name == padded.name for each in products)
    # A product that is one vector wide would wait for its loads.
    wide = any(axis.name == padded.name and has_lanes([axis]) for each in products for axis in (each.m, each.n))
    grain = lanes * (1 + (paired or (wide and padded.size % (2 * lanes) == 0)))
    for axis in axes:
        if axis.name == padded.name and axis.registers > 1:
            *_, (slowest, stride) = axis.strides()
            if axis.size != padded.size or slowest.owner is not Owner.REGISTER:
                return None
            grain = math.lcm(grain, stride)
    return grain if grain < padded.size and padded.size % grain == 0 else None
