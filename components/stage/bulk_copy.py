"""Stage memory that is filled by a copy engine."""

import math
from collections.abc import Sequence
from typing import ClassVar

import attrs

from attnkit import dsl
from attnkit.blueprint import register as register_component
from attnkit.components._validators import whole
from attnkit.components.stage.ring import SignalledSlots, require_engine, signalled_bytes
from attnkit.layout import Axis, MemoryLayout, lane, plane, register
from attnkit.targets import Feature
from attnkit.traits import Buffers, InvalidConfig, Read, Request, Stream


@register_component("memory", "bulk_copy")
@attrs.frozen
class BulkCopy:
    """One unit asks for a whole tile, and signals tell when a buffer is full and when it is free (TMA)."""

    buffers: int = attrs.field(default=2, validator=whole(1, 8))
    held_buffers: int = attrs.field(default=1, validator=whole(1, 2), kw_only=True)
    """With two, the next job's queries arrive during this one."""
    producers: int = attrs.field(default=1, validator=whole(1, 4), kw_only=True)
    """How many planes divide a tile's pages among them."""
    relays: int = attrs.field(default=0, validator=whole(0, 2), kw_only=True)
    """How many further planes transpose tiles, as 8-bit values need, from where they land into a second ring."""
    cooperative: ClassVar[bool] = False
    least_run: ClassVar[int] = 8

    def expand_config(self, request: Request, streams: Sequence[Stream]) -> int:
        require_engine("BulkCopy", Feature.BULK_COPY, request, streams)
        if request.signature.selected:
            raise InvalidConfig("memory: BulkCopy moves whole boxes, and cannot gather `selected` keys. Use AsyncCopy.")
        relayed = [stream for stream in streams if self._is_relayed(stream)]
        if self.producers + self.relays > 4:
            raise InvalidConfig(f"memory: producers and relays share 4 planes; got {self.producers} and {self.relays}.")
        for stream in (_as_landed(each) if each in relayed else each for each in streams):
            panel, tokens = stream.layout.digits[:2]
            if panel.axis != stream.columns[0] or tokens.stride != panel.size or max(panel.size, tokens.size) > 256:
                raise InvalidConfig(
                    f"memory: BulkCopy writes unpadded rows, at most 256 by 256, which is not how this tile lays out "
                    f"the {stream.name}. Use AsyncCopy."
                )
            if request.signature.keys == "paged" and _piece(request, stream) % self.least_run:
                raise InvalidConfig("memory: BulkCopy needs pages of a multiple of 8 tokens. Use SignalledCopy.")
            if request.signature.keys != "dense" and stream.columns[1] - panel.size >= _columns(request, stream):
                raise InvalidConfig(f"tiling: the {stream.name} is padded by a whole panel. Use fewer tiles along it.")
            # A producer with nothing to copy could fall a whole lap behind, and then misread the signals.
            if not stream.held and stream.tokens[1] // _piece(request, stream) < self.producers:
                raise InvalidConfig(f"memory: a tile has fewer pages than the {self.producers} producers. Use fewer.")
        return signalled_bytes([*streams, *map(_as_landed, relayed)], self.buffers, self.held_buffers)

    def ring(self, request: Request, stream: Stream, readers: int) -> Buffers:
        if self._is_relayed(stream):
            return _RelayedRing(request, stream, self.buffers, readers, self.relays)
        return _BulkRing(request, stream, self.buffers, readers, writers=1, held_buffers=self.held_buffers)

    def _is_relayed(self, stream: Stream) -> bool:
        return bool(self.relays) and stream.transposed and stream.dtype.bytes == 1 and not stream.held


class _BulkRing(SignalledSlots):
    def fill(self, read: Read) -> None:
        (name, size), piece = self.stream.tokens, _piece(self.request, self.stream)
        axes = Axis(name, [register(piece)]), Axis(self.stream.columns[0], [register(self.stream.columns[1])])
        if piece == size:
            self.memory[self.head.slot].bulk_load(read(*axes), self.full)
        else:
            self.memory[self.head.slot].bulk_load_pieces(size // piece, lambda n: read(*axes, n * piece), self.full)
        self.head.advance()


class _RelayedRing(SignalledSlots):
    """Producers fill a ring of tiles as they are stored, and relays move each on into this one."""

    def __init__(self, request: Request, stream: Stream, buffers: int, readers: int, relays: int) -> None:
        super().__init__(request, stream, buffers, readers, writers=relays)
        self._landed = _BulkRing(request, _as_landed(stream), buffers, relays, writers=1)

    def acquire(self) -> None:
        self._landed.acquire()

    def fill(self, read: Read) -> None:
        self._landed.fill(read)

    def relay(self) -> None:
        super().acquire()
        landed = self._landed.wait()
        self.memory[self.head.slot].store(landed.load(*_by_matrices(self.stream)))
        self.full.arrive(self.head.slot, stored=True)
        self._landed.release()
        self.head.advance()


def _as_landed(stream: Stream) -> Stream:
    rows = MemoryLayout.panels(stream.tokens, stream.columns, math.gcd(stream.columns[1], 128), 16)
    return attrs.evolve(stream, name=f"{stream.name}_landed", layout=rows)


def _by_matrices(stream: Stream) -> tuple[Axis, Axis]:
    """How a transposing read of 16-bit matrices deals bytes: a unit gets two columns of two tokens in every eight."""
    (name, size), planes = stream.columns, math.gcd(dsl.plane_count(), stream.columns[1] // 16)
    columns = Axis(name, [register(2), lane(8, 4), register(size // 16 // planes), plane(planes)])
    return columns, Axis(stream.tokens[0], [register(2), lane(4), register(stream.tokens[1] // 8)])


def _piece(request: Request, stream: Stream) -> int:
    """The tokens of one box. It lies within a page only if tiles start at a multiple of it."""
    if request.signature.keys != "paged" or stream.held:
        return stream.run or stream.tokens[1]
    return request.signature.page_run(stream.tokens[1])


def _columns(request: Request, stream: Stream) -> int:
    """The columns that the stream's tensor really has."""
    return request.signature.value_dim if stream.name.startswith(("value", "gradient")) else request.signature.head_dim
