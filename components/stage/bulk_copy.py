"""Stage memory that is filled by a copy engine."""

import math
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
    producers: int = attrs.field(default=1, validator=whole(1, 4), kw_only=True)
    """How many planes divide a tile's pages among them."""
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
            if request.signature.keys == "paged" and _piece(request, stream) % 8:
                raise InvalidConfig("memory: BulkCopy needs pages of a multiple of 8 tokens. Use SignalledCopy.")
            if request.signature.keys != "dense" and stream.columns[1] - panel.size >= _columns(request, stream):
                raise InvalidConfig(f"tiling: the {stream.name} is padded by a whole panel. Use fewer tiles along it.")
            # A producer with nothing to copy could fall a whole lap behind, and then misread the signals.
            if not stream.held and stream.tokens[1] // _piece(request, stream) < self.producers:
                raise InvalidConfig(f"memory: a tile has fewer pages than the {self.producers} producers. Use fewer.")
        return signalled_bytes(streams, self.buffers)

    def ring(self, request: Request, stream: Stream, readers: int) -> Ring:
        return _BulkRing(request, stream, self.buffers, readers, writers=1)


class _BulkRing(SignalledBuffers):
    def fill(self, read: Read) -> None:
        (name, size), piece = self.stream.tokens, _piece(self.request, self.stream)
        axes = (
            Axis(name, [layout.register(piece)]),
            Axis(self.stream.columns[0], [layout.register(self.stream.columns[1])]),
        )
        tiles = [read(*axes)] if piece == size else [read(*axes, first) for first in range(0, size, piece)]
        self.memory[self.head.slot].bulk_load(tiles, self.full)
        self.head.advance()


def _piece(request: Request, stream: Stream) -> int:
    """The tokens of one box. It lies within a page only if tiles start at a multiple of it."""
    if request.signature.keys != "paged" or stream.held:
        return stream.tokens[1]
    common = math.gcd(request.signature.page_size, stream.tokens[1])
    return common & -common


def _columns(request: Request, stream: Stream) -> int:
    """The columns that the stream's tensor really has."""
    return request.signature.value_dim if stream.name.startswith(("value", "gradient")) else request.signature.head_dim
