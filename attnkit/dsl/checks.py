"""Checks on a kernel's input. The CPU raises when one fails; a GPU runs on, and tells the host for a later call."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import operator
import os
from collections.abc import Callable, Iterable, Iterator

import attrs

from attnkit._context import setting
from attnkit.dsl import ir
from attnkit.dsl.builder import current, origin
from attnkit.dsl.eager import replaceable
from attnkit.dsl.functions import Value, full, known
from attnkit.dsl.reductions import any_in_plane
from attnkit.dsl.tensor import conjuncts
from attnkit.dsl.tile import Tile, node_of
from attnkit.targets import DType

_Conditions = tuple[Callable[[], Value], ...]


@attrs.frozen(eq=False)
class Requirement:
    """What user code needs, such as an index in range. It need hold only where all the `conditions` do."""

    holds: Tile
    message: str
    conditions: _Conditions
    surely: Tile
    """What implies `holds`, costs less, and nearly always holds when that does. It may be a scalar."""
    lookup: tuple[Tile, Tile] | None = None
    """An index and a size, if it is that the one is in range for the other."""


_conditions: contextvars.ContextVar[_Conditions] = contextvars.ContextVar("attnkit_valid_where", default=())
_postponed: contextvars.ContextVar[list[Requirement] | None] = contextvars.ContextVar("attnkit_postponed", default=None)


@replaceable
def check(condition: Value, message: str) -> None:
    """Raise `InvalidInput` where the condition fails. On a GPU the kernel runs on, and a later call raises."""
    node = node_of(condition, DType.bool)
    if node.op != "const" or not node.attrs["value"]:
        current().emit("check", [node], DType.bool, node.axes, message=message)


def failed() -> Tile:
    """A scalar: whether a check has failed in this plane since this was last asked. Never so on the CPU."""
    builder = current()
    if builder.kernel.target.vendor == "cpu" or not ir.has_checks(builder.kernel):
        return full(False, DType.bool)
    return Tile(builder.emit("failed"))


def valid_where(condition: Callable[[], Value]) -> contextlib.AbstractContextManager[object]:
    """Within the block, an index out of range is an error only where this and every enclosing condition holds.

    The condition is traced only if an index needs checking, and then under the enclosing conditions alone.
    """
    return setting(_conditions, (*_conditions.get(), condition))


@contextlib.contextmanager
def postponed(*, even_on_cpu: bool = False) -> Iterator[list[Requirement]]:
    """On a GPU, list the block's requirements, for the caller to `enforce` where that is cheap."""
    listed: list[Requirement] = []
    with setting(_postponed, listed if even_on_cpu or current().kernel.target.vendor != "cpu" else None):
        yield listed


def require(holds: Tile, message: str, surely: Tile | None = None, lookup: tuple[Tile, Tile] | None = None) -> None:
    """Check what user code needs, at the positions that `valid_where` leaves."""
    if known(holds):
        return
    at = origin()
    require_as(holds, f"{os.path.basename(at.file)}:{at.line}, in {at.function}: {message}", surely, lookup)


def require_as(holds: Tile, message: str, surely: Tile | None = None, lookup: tuple[Tile, Tile] | None = None) -> None:
    """The same, with a message that already says where."""
    listed = _postponed.get()
    requirement = Requirement(holds, message, _conditions.get(), holds if surely is None else surely, lookup)
    if listed is None or not current().postpones:
        check(functools.reduce(lambda passes, valid: passes | ~valid, _validity(requirement), holds), message)
    else:
        listed.append(requirement)


def enforce(requirements: Iterable[Requirement]) -> Tile:
    """Check these now. The result is a scalar: whether they pass throughout this plane."""
    passed = full(True, DType.bool)
    for each in requirements:
        parts = [~each.holds, *(Tile(part) for valid in _validity(each) for part in conjuncts(valid._node))]
        # Parts along different axes are looked at apart, so that a column's index is not checked in every row.
        separable = all(len(part.axes) < 2 for part in parts)
        groups: dict[object, Tile] = {}
        for part in parts:
            key = separable and part.axes
            groups[key] = groups[key] & part if key in groups else part
        holds = ~functools.reduce(operator.and_, map(any_in_plane, groups.values()))
        check(holds, each.message)
        passed = passed & holds
    return passed


def _validity(requirement: Requirement) -> list[Tile]:
    traced = []
    for depth, condition in enumerate(requirement.conditions):
        with setting(_conditions, requirement.conditions[:depth]):
            traced.append(Tile(node_of(condition(), DType.bool)))
    return traced
