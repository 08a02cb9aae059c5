"""Reductions and scans. The layout decides the work: registers fold, lanes exchange, planes meet in shared memory."""

from typing import Literal

from attnkit.dsl.builder import current, fail
from attnkit.dsl.control import barrier
from attnkit.dsl.eager import replaceable
from attnkit.dsl.functions import Value
from attnkit.dsl.shared import SharedBuffer
from attnkit.dsl.tile import Tile, node_of
from attnkit.layout import Axis, MemoryDigit, MemoryLayout, Owner, register
from attnkit.targets import DType


def _axis(x: Tile, axis: Axis | str) -> Axis:
    name = axis if isinstance(axis, str) else axis.name
    for each in x.axes:
        if each.name == name:
            return each
    raise fail(f"{x!r} has no axis {name!r}. Broadcast it first.")


def _within_plane(kind: str, x: Tile, axis: Axis, left: Axis | None) -> Tile:
    if left == axis:
        return x
    if x.dtype.bytes < 4:
        raise fail(f"reductions take types of 32 or 64 bits; got {x.dtype}.")
    axes = tuple(kept for each in x.axes if (kept := left if each is axis else each) is not None)
    return Tile(current().emit("reduce", [x._node], x.dtype, axes, kind=kind, axis=axis))


def _reduce(kind: str, x: Tile, name: Axis | str, partial: bool, within_plane: bool = False) -> Tile:
    axis = _axis(x, name)
    if partial:
        return _within_plane(kind, x, axis, axis.without(Owner.REGISTER))
    planes = axis.without(Owner.REGISTER, Owner.LANE)
    if planes.size == 1:
        return _within_plane(kind, x, axis, None)
    x = _within_plane(kind, x, axis, planes)
    if within_plane:
        return x
    digits, stride = [], 1
    for each in x.axes:
        digits.append(MemoryDigit(each.name, each.size, stride))
        stride *= each.size
    meeting = SharedBuffer(f"{kind}_of_planes", x.dtype, MemoryLayout(tuple(digits)))[0]
    barrier()
    meeting.store(x)
    barrier()
    gathered = meeting.load(*(Axis(a.name, [register(a.size)]) if a.name == axis.name else a for a in x.axes))
    return _reduce(kind, gathered, axis.name, False)


@replaceable
def reduce_sum(x: Tile, axis: Axis | str, *, partial: bool = False, within_plane: bool = False) -> Tile:
    """Sum along an axis. A sum that is `partial`, to each unit, or `within_plane` keeps the rest of the axis."""
    return _reduce("sum", x, axis, partial, within_plane)


@replaceable
def reduce_max(x: Tile, axis: Axis | str, *, partial: bool = False) -> Tile:
    """The largest along an axis; see `reduce_sum`."""
    return _reduce("max", x, axis, partial)


@replaceable
def reduce_min(x: Tile, axis: Axis | str, *, partial: bool = False) -> Tile:
    """The smallest along an axis; see `reduce_sum`."""
    return _reduce("min", x, axis, partial)


def fold_plane(kind: Literal["sum", "max", "min"], x: Tile) -> Tile:
    """A scalar, of all that this plane holds. The interpreter folds the whole cube."""
    for axis in sorted(x.axes, key=lambda axis: -axis.registers):
        x = _within_plane(kind, x, axis, axis.without(Owner.REGISTER))
    for axis in x.axes:
        x = _within_plane(kind, x, _axis(x, axis), None)
    return x


@replaceable
def running_sum(x: Tile, axis: Axis | str, *, reverse: bool = False) -> Tile:
    """At each position, the sum of the elements before it, or after it if `reverse`."""
    along = _axis(x, axis)
    if along.owned_by(Owner.PLANE) or x.dtype.bytes < 4:
        raise fail(f"a running sum needs 32 or 64 bits, and its axis within one plane; got {x.dtype} and {along}.")
    return Tile(current().emit("scan", [x._node], x.dtype, x.axes, axis=along, reverse=reverse))


@replaceable
def any_in_plane(condition: Value) -> Tile:
    """A scalar for `when`: whether the condition holds for any element that this plane holds."""
    node = node_of(condition, DType.bool)
    return Tile(current().emit("any", [node]) if node.axes else node)
