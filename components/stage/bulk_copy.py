"""Stage memory that is filled by a copy engine."""

from collections.abc import Sequence
from typing import ClassVar

import attrs

from attnkit import layout
from attnkit.blueprint import register
from attnkit.components._validators import whole
from attnkit.components.stage.ring import SignalledBuffers, require_engine, signalled_bytes
from attnkit.layout import Axis
from attnkit.targets import Feature
from attnkit.traits import InvalidConfig, Read, Request, Ring, Stream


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
        if request.signature.keys == "paged":
            raise InvalidConfig("memory: BulkCopy moves boxes, and cannot follow pages. Use SignalledCopy.")
        return signalled_bytes(streams, self.buffers)

    def ring(self, request: Request, stream: Stream, readers: int) -> Ring:
        return _BulkRing(request, stream, self.buffers, readers, writers=1)


class _BulkRing(SignalledBuffers):
    def fill(self, read: Read) -> None:
        whole_tile = (Axis(name, [layout.register(size)]) for name, size in (self.stream.tokens, self.stream.columns))
        self.memory[self.head.slot].bulk_load(read(*whole_tile), self.full)
        self.head.advance()
