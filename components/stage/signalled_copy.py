"""Stage memory that a group of producer planes fills by asynchronous copies."""

from collections.abc import Sequence
from typing import ClassVar

import attrs

from attnkit.blueprint import register
from attnkit.components._validators import whole
from attnkit.components.stage.ring import SignalledSlots, require_engine, signalled_bytes
from attnkit.layout import Axis
from attnkit.targets import Feature
from attnkit.traits import Buffers, Read, Request, Stream


@register("memory", "signalled_copy")
@attrs.frozen
class SignalledCopy:
    """Each producer unit copies its share and signals when that lands. Unlike `BulkCopy`, it can follow pages.

    A tile that must be transposed, as 8-bit values must, or decoded passes through the producers' registers.
    """

    buffers: int = attrs.field(default=2, validator=whole(1, 8))
    cooperative: ClassVar[bool] = False
    producers: ClassVar[int] = 4
    least_run: ClassVar[int] = 1

    def expand_config(self, request: Request, streams: Sequence[Stream]) -> int:
        require_engine("SignalledCopy", Feature.ROLES, request, ())
        return signalled_bytes(streams, self.buffers)

    def ring(self, request: Request, stream: Stream, readers: int) -> Buffers:
        if stream.transposed or not stream.copied:
            return _StoredRing(request, stream, self.buffers, readers, self.producers)
        return _CopiedRing(request, stream, self.buffers, readers, self.producers * request.target.plane_size)


class _CopiedRing(SignalledSlots):
    @property
    def freed_by_units(self) -> bool:
        """Where lanes read for themselves. ptxas drops a converged plane's own barrier, which racecheck then misses."""
        return not self.stream.layout.swizzle

    def copy_axes(self) -> tuple[Axis, Axis]:
        return self.gather_axes()

    def fill(self, read: Read) -> None:
        self.memory[self.head.slot].copy_async(read(*self.copy_axes()))
        self.full.arrive_when_copied(self.head.slot)
        self.head.advance()


class _StoredRing(SignalledSlots):
    def acquire(self) -> None:
        """Floats that are split start loading before they have a buffer."""
        if not self.stream.layout.split:
            super().acquire()

    def fill(self, read: Read) -> None:
        tile = read(*self.copy_axes())
        if self.stream.layout.split:
            super().acquire()
        self.memory[self.head.slot].store(tile)
        self.full.arrive(self.head.slot, stored=True)
        self.head.advance()
