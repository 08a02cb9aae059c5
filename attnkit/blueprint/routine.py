"""Routines, which fill in what a blueprint leaves open."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol, TypeVar, runtime_checkable

import attrs

from attnkit._errors import InvalidConfig
from attnkit.blueprint.blueprint import Blueprint, Implementation
from attnkit.blueprint.registry import ROUTINES, full_name, is_standard, load_plugins, load_standard_components
from attnkit.blueprint.scope import Scope
from attnkit.traits import Request


@attrs.frozen(kw_only=True)
class Proposal:
    """One way to build a kernel. Sizes are wishes, in elements, so that they still apply to a forced tile."""

    components: Implementation
    rows: int
    """Held rows in one partition."""
    columns: int
    """Streamed tokens in one step. For a GEMM, the columns of one partition."""
    planes: int
    width_multiple: int = 1
    """An output's or a gradient's columns are padded to a multiple of this, for owners to divide or to fill lanes."""
    column_planes: int = 1
    """For a GEMM: how many times the `planes` are repeated, side by side."""
    depth: int = 64
    """For a GEMM: the terms that one step adds to each sum."""
    holds_b: bool = False
    """For a GEMM: whether the tile's rows are B's and its columns A's, instead of the reverse."""
    bulk_output: bool = False
    """For a GEMM: whether the copy engine stores the result, from shared memory, while the next tile is begun."""

    def replace(self, **changes: Any) -> Proposal:
        """The same with other sizes, or with other components, which go by their names in `Implementation`."""
        chosen = {name: changes.pop(name) for name in changes.keys() & attrs.fields_dict(Implementation)}
        return attrs.evolve(self, components=attrs.evolve(self.components, **chosen), **changes)


@runtime_checkable
class Routine(Protocol):
    """A family of implementations. Of those that are in scope and do not decline, the highest priority wins."""

    @property
    def name(self) -> str:
        """What overrides and `attnkit explain` call it."""

    @property
    def priority(self) -> int:
        """From 0 to 19. Of equals, the first to be registered wins."""

    @property
    def scope(self) -> Scope:
        """The requests that it is offered."""

    def decline(self, request: Request, forced: Implementation, blueprint: Blueprint) -> str | None:
        """Why it cannot serve a request within its scope, or None. A subclass that leaves it out serves them all."""
        return None

    def propose(self, request: Request, forced: Implementation, blueprint: Blueprint) -> Iterable[Proposal]:
        """Implementations, best first. The first that is valid under what is forced wins."""


R = TypeVar("R", bound=Routine)
revision = 0
"""Counts registrations from outside attnkit, so that choices cached before one are made again."""


def register_routine(routine: R) -> R:
    """Offer a routine for selection, replacing any of the same name."""
    global revision
    if isinstance(routine, type) or not isinstance(routine, Routine) or not isinstance(routine.scope, Scope):
        raise InvalidConfig(
            f"{full_name(routine)}: a routine is an object with name, priority, scope, decline, propose."
        )
    if not isinstance(routine.name, str) or type(routine.priority) is not int or not 0 <= routine.priority <= 19:
        raise InvalidConfig(
            f"{full_name(routine)}: a routine needs a name, and a priority from 0 to 19; "
            f"got {routine.name!r} and {routine.priority!r}."
        )
    if not is_standard(routine):
        load_standard_components()
        revision += 1
    ROUTINES[routine.name] = routine
    return routine


def routines(operator: str | None = None) -> list[Routine]:
    """Every routine, or those of one operator, in the order of preference."""
    load_plugins()
    serving = (routine for routine in ROUTINES.values() if operator in (None, routine.scope.operator))
    return sorted(serving, key=lambda routine: -routine.priority)
