"""Stage memory that is filled through registers."""

import functools
from collections.abc import Sequence
from typing import ClassVar

import attrs

from attnkit import dsl
from attnkit.blueprint import register
from attnkit.components._validators import whole
from attnkit.components.stage.ring import Slots, shared_bytes
from attnkit.layout import Axis, lane, plane
from attnkit.traits import Buffers, Read, Request, Stream


@register("memory", "register_staged")
@attrs.frozen
class RegisterStaged:
    """Load into registers, then store. It works on every target, with any reader, and can transpose."""

    buffers: int = attrs.field(default=1, validator=whole(1, 8))
    cooperative: ClassVar[bool] = True

    def expand_config(self, request: Request, streams: Sequence[Stream]) -> int:
        return shared_bytes(streams, self.buffers)

    def ring(self, request: Request, stream: Stream, readers: int) -> Buffers:
        return StagedRing(request, stream, self.buffers)


class StagedRing(Slots):
    """A ring whose tiles wait in registers."""

    _staged: dsl.InFlight | None = None

    def copy_axes(self) -> tuple[Axis, Axis]:
        (tokens, count), (columns, width), target = self.stream.tokens, self.stream.columns, self.request.target
        if target.vendor == "amd" and count <= dsl.plane_count() and target.plane_size % width == 0:
            return Axis(tokens, [plane(count)]), Axis(columns, [lane(width)])  # a masked load is a branch; this has one
        return super().copy_axes()

    def prefetch(self, read: Read) -> None:
        axes, encoded = self.copy_axes(), self.request.target.vendor == "amd" or self.request.signature.few_queries
        tile = read(*axes).broadcast(*axes)
        self._staged = self._staged or dsl.InFlight(f"next_{self.stream.name}", tile, encoded=encoded)
        self._staged.set(tile)
        dsl.keep_order()  # or the loads sink to their use

    def fill(self, read: Read) -> None:
        memory, trace = self.memory[self.head.slot], functools.partial(read, *self.copy_axes())
        memory.store(self._staged.get(trace) if self._staged else trace())
        self.head.advance()
