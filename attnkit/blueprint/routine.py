"""Routines, which fill in what a blueprint leaves open."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol, TypeVar

import attrs

from attnkit.blueprint.blueprint import Blueprint, Implementation
from attnkit.blueprint.registry import ROUTINES, load_plugins
from attnkit.traits import Request


@attrs.frozen(kw_only=True)
class Proposal:
    """One way to build a kernel. Sizes are wishes, in elements, so that they still apply to a forced tile."""

    components: Implementation
    rows: int
    """Held rows in one partition."""
    columns: int
    """Streamed tokens in one step."""
    planes: int


class Routine(Protocol):
    """A family of implementations. Of those that do not decline, the one of highest priority is used."""

    @property
    def name(self) -> str:
        """What `attnkit check` calls it."""

    @property
    def priority(self) -> int:
        """From 0 to 19."""

    def decline(self, request: Request, forced: Implementation, blueprint: Blueprint) -> str | None:
        """Why it cannot serve, or None."""

    def propose(self, request: Request, forced: Implementation, blueprint: Blueprint) -> Iterable[Proposal]:
        """Implementations, best first. The first that is valid under what is forced wins."""


R = TypeVar("R", bound=Routine)


def register_routine(routine: R) -> R:
    """Offer a routine for selection, replacing any of the same name."""
    ROUTINES[routine.name] = routine
    return routine


def routines() -> list[Routine]:
    """Every routine, in the order of preference."""
    load_plugins()
    return sorted(ROUTINES.values(), key=lambda routine: -routine.priority)
