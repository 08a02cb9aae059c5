"""Stage memory that is filled by a copy engine."""

from collections.abc import Sequence
from typing import ClassVar

import attrs

from attnkit import dsl, layout
from attnkit.blueprint import register
from attnkit.components._validators import whole
from attnkit.components.stage.ring import Buffers, require_engine, shared_bytes
from attnkit.layout import Axis
from attnkit.targets import Feature
from attnkit.traits import InvalidConfig, Read, Request, Ring, Stream

_SIGNAL_BYTES = 8


@register("memory", "bulk_copy")
@attrs.frozen
class BulkCopy:
    """One unit asks for a whole tile, and signals tell when a buffer is full and when it is free (TMA)."""

    buffers: int = attrs.field(default=2, validator=whole(1, 8))
    cooperative: ClassVar[bool] = False

    def expand_config(self, request: Request, streams: Sequence[Stream]) -> int:
        require_engine("BulkCopy", Feature.BULK_COPY, request, streams)
        for stream in streams:
            panel, tokens = stream.layout.digits[:2]
            if panel.axis != stream.columns[0] or tokens.stride != panel.size or max(panel.size, tokens.size) > 256:
                raise InvalidConfig(
                    f"memory: BulkCopy writes unpadded rows, at most 256 by 256, which is not how this tile lays out "
                    f"the {stream.name}. Use AsyncCopy."
                )
        signals = sum(2 * (1 if stream.held else self.buffers) for stream in streams)
        return shared_bytes(streams, self.buffers) + signals * _SIGNAL_BYTES

    def ring(self, request: Request, stream: Stream, readers: int) -> Ring:
        return _BulkRing(request, stream, self.buffers, readers)


class _BulkRing(Buffers):
    def __init__(self, request: Request, stream: Stream, buffers: int, readers: int) -> None:
        super().__init__(request, stream, buffers)
        self._full = dsl.Signal(f"{stream.name}_full", self.slots, arrivals=1)
        self._free = dsl.Signal(f"{stream.name}_free", self.slots, arrivals=readers)

    def acquire(self) -> None:
        self._free.wait(self.head.slot, self.head.lap ^ 1)

    def fill(self, read: Read) -> None:
        whole_tile = (Axis(name, [layout.register(size)]) for name, size in (self.stream.tokens, self.stream.columns))
        self.memory[self.head.slot].bulk_load(read(*whole_tile), self._full)
        self.head.advance()

    def wait(self, newer: int = 0) -> dsl.Shared:
        self._full.wait(self.tail.slot, self.tail.lap)
        return self.memory[self.tail.slot]

    def release(self) -> None:
        self._free.arrive(self.tail.slot)
        super().release()
