"""Which events are known to precede which, by vector clocks, so that a race shows in any interleaving."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from attnkit.backends.interpreter.faults import fault
from attnkit.dsl.ir import Node, SignalSpec
from attnkit.layout import Axis, Owner

Clock = dict[Hashable, int]
"""For each source of events, the time before which all of them have finished."""


class Event(NamedTuple):
    """An access to a slot of shared memory."""

    node: Node
    source: Hashable
    time: int
    axes: tuple[Axis, ...] | None
    """How planes divide the tile; None for the copy engine."""


def _merge(into: Clock, other: Clock) -> None:
    for source, time in other.items():
        into[source] = max(into.get(source, 0), time)


@functools.lru_cache(maxsize=1024)
def _same_planes(first: tuple[Axis, ...], second: tuple[Axis, ...], planes: int) -> bool:
    def held(axes: tuple[Axis, ...], plane: int) -> dict[str, bytes]:
        masks = {}
        for axis in axes:
            coordinates, mask = np.arange(axis.size), np.ones(axis.size, bool)
            for digit, stride in axis.strides():
                if digit.owner is Owner.PLANE:
                    mask &= coordinates // stride % digit.size == plane // digit.step % digit.size
            if not mask.all():
                masks[axis.name] = mask.tobytes()
        return masks

    return all(held(first, plane) == held(second, plane) for plane in range(planes))


class Role:
    """Planes that run the same code: the whole cube, or one role of it."""

    def __init__(self, planes: int, parent: Role | None = None) -> None:
        self.planes = planes
        self.known: Clock = dict(parent.known) if parent else {}
        self.time = 0
        self._plane_barrier = 0

    def event(self, node: Node, axes: tuple[Axis, ...] | None) -> Event:
        """An access that happens now."""
        return Event(node, self, self.time, axes)

    def barrier(self, scope: str) -> None:
        """Order what came before, among all planes or within each."""
        self.time += 1
        self._plane_barrier = self.time
        if scope == "role":
            self.known[self] = self.time

    def follows(self, event: Event, axes: tuple[Axis, ...] | None) -> bool:
        """Whether an access over these axes is sure to come after the event."""
        if event.time < self.known.get(event.source, 0):
            return True
        if event.source is not self:
            return False
        return self.planes == 1 or (event.time < self._plane_barrier and self.divides_alike(event, axes))

    def divides_alike(self, event: Event, axes: tuple[Axis, ...] | None) -> bool:
        """Whether an access over these axes gives each element to the planes that the event gave it to."""
        if event.source is not self or event.axes is None or axes is None:
            return False
        return _same_planes(event.axes, axes, self.planes)


class SignalSlot:
    """One counting barrier. Bulk loads are its own events, timed by phase."""

    def __init__(self, spec: SignalSpec) -> None:
        self.spec = spec
        self.phase = self.arrivals = 0
        self._gathered: Clock = {}
        self._released: Clock = {}
        self._landings: list[tuple[int, Callable[[], None]]] = []

    def arrive(self, node: Node, role: Role) -> None:
        """Count each plane of the role, and publish what they have done."""
        role.time += 1
        _merge(self._gathered, {**role.known, role: role.time})
        self._count(node, role.planes)

    def expect(self, node: Node, role: Role, land: Callable[[], None], arrivals: int = 1) -> None:
        """Count a copy, which lands once its phase is waited for."""
        self._landings.append((self.phase, land))
        _merge(self._gathered, {**role.known, self: self.phase + 1})
        self._count(node, arrivals)

    def passes(self, parity: int) -> bool:
        """Whether a wait for this parity returns."""
        return self.phase % 2 != parity

    def acquire(self, role: Role) -> None:
        """Let the role see all that the completed phases published."""
        _merge(role.known, self._released)
        while self._landings and self._landings[0][0] < self.phase:
            self._landings.pop(0)[1]()

    def _count(self, node: Node, arrivals: int) -> None:
        self.arrivals += arrivals
        if self.arrivals > self.spec.arrivals:
            raise fault(
                node, f"a phase of {self.spec.name!r} takes {self.spec.arrivals} arrivals; this makes {self.arrivals}."
            )
        if self.arrivals == self.spec.arrivals:
            self.phase, self.arrivals, self._released = self.phase + 1, 0, dict(self._gathered)
