"""How tiles lie across lanes, and so how their accesses meet memory.

A tile with no lane digit is scalar data, but a loop over it may still take a vector of neighbouring registers at a
time. `across` names the axis along which it does so.
"""

import enum
import math
from collections.abc import Iterable

import numpy as np

from attnkit.backends.cpu.place import Place
from attnkit.dsl.ir import Node, TensorSpec
from attnkit.layout import Axis, Owner

ACCESSES = frozenset({"load", "store", "atomic_add"})
SHORTEST_RUN = 4
"""Fewer consecutive elements are not worth moving as a vector."""


class Pattern(enum.Enum):
    """Where the lanes of one vector point."""

    UNIFORM = "at one element"
    CONTIGUOUS = "at consecutive elements"
    SCATTERED = "anywhere"


def has_lanes(axes: Iterable[Axis]) -> bool:
    return any(digit.owner is Owner.LANE for axis in axes for digit in axis.digits)


def space(node: Node) -> frozenset[Axis]:
    """The axes that must be looped over to visit every register of a tile."""
    return frozenset(axis for axis in node.axes if any(digit.owner is Owner.REGISTER for digit in axis.digits))


def written(node: Node) -> Node:
    """What a node gives a value to: an assignment's variable, or else itself."""
    return node.args[0] if node.op == "assign" else node


def lane_steps(node: Node, lanes: int, across: Axis | None) -> np.ndarray | None:
    """By how much each lane of an integer tile exceeds the first, if that is known at compile time."""
    if across not in node.axes and not has_lanes(node.axes):
        return np.zeros(lanes, int)
    if node.op == "iota":
        return np.arange(lanes) if node.axes[0] == across else node.axes[0].coordinate(lane=np.arange(lanes))
    if not is_affine(node):
        return None if across else node.attrs.get("steps")
    a = lane_steps(node.args[0], lanes, across)
    if a is None or len(node.args) == 1:
        return a
    if node.op == "mul":
        return a * node.args[1].attrs["value"]
    b = lane_steps(node.args[1], lanes, across)
    return None if b is None else a + b if node.op == "add" else a - b


def is_affine(node: Node) -> bool:
    return node.op in ("add", "sub", "identity", "detach") or (node.op == "mul" and node.args[1].op == "const")


def lane_offsets(place: Place, lanes: int, across: Axis | None = None) -> np.ndarray | None:
    """How many elements each lane points beyond the first, if that is known at compile time."""
    total = np.zeros(lanes, int)
    for index, stride in place.terms:
        steps = lane_steps(index, lanes, across)
        if steps is None or (steps.any() and not isinstance(stride, int)):
            return None
        if isinstance(stride, int):
            total += steps * stride
    return total


def pattern(place: Place, lanes: int, across: Axis | None = None) -> Pattern:
    total = lane_offsets(place, lanes, across)
    if total is None:
        return Pattern.SCATTERED
    if not total.any():
        return Pattern.UNIFORM
    return Pattern.CONTIGUOUS if (total == np.arange(lanes)).all() else Pattern.SCATTERED


def run_length(place: Place, lanes: int, across: Axis | None) -> int:
    """How many neighbouring lanes at a time point at consecutive elements, as when a vector spans several rows."""
    columns, breaks = np.zeros(lanes, int), np.zeros(lanes - 1, bool)
    for index, stride in place.terms:
        steps = lane_steps(index, lanes, across)
        if steps is None:
            return 1
        if isinstance(stride, int):
            columns += steps * stride
        else:
            breaks |= np.diff(steps) != 0
    return math.gcd(lanes, *(np.flatnonzero(breaks | (np.diff(columns) != 1)) + 1))


def split(place: Place, axis: Axis) -> tuple[Place, Place]:
    """The terms and masks that do not vary along an axis, and those that do."""
    rows, columns = (
        Place(
            place.memory,
            tuple(term for term in place.terms if (axis in term[0].axes) == varying),
            tuple(mask for mask in place.masks if (axis in mask.axes) == varying),
        )
        for varying in (False, True)
    )
    return rows, columns


def column_axis(node: Node, lanes: int) -> Axis | None:
    """An axis without lanes whose neighbouring registers an access finds side by side in memory, or is likely to."""
    place, likely = node.attrs["place"], None
    for axis in node.axes:
        columns = split(place, axis)[1]
        if axis.size < SHORTEST_RUN or not columns.terms or any(has_lanes(each.axes) for each in columns.nodes):
            continue
        if pattern(columns, lanes, axis) is Pattern.CONTIGUOUS:
            return axis
        if isinstance(place.memory, TensorSpec) and place.terms[-1][0].axes == (axis,):
            likely = axis
    return likely
