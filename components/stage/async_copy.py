"""Stage memory that is filled by each unit's asynchronous copies."""

import functools
from collections.abc import Sequence
from typing import ClassVar

import attrs

from attnkit import dsl
from attnkit.blueprint import register
from attnkit.components._validators import whole
from attnkit.components.stage.register_staged import StagedRing
from attnkit.components.stage.ring import Slots, require_engine, shared_bytes
from attnkit.components.stage.wave_order import in_memory_order
from attnkit.layout import Axis, spread
from attnkit.targets import Feature
from attnkit.traits import Buffers, InvalidConfig, Read, Request, Stream


@register("memory", "async_copy")
@attrs.frozen
class AsyncCopy:
    """Copy from global to shared memory in the background, with no registers (cp.async, or a load straight to LDS)."""

    buffers: int = attrs.field(default=1, validator=whole(1, 8))
    cooperative: ClassVar[bool] = True

    def expand_config(self, request: Request, streams: Sequence[Stream]) -> int:
        require_engine("AsyncCopy", Feature.ASYNC_COPY, request, streams)
        for stream in streams:
            if stream.transposed and request.target.vendor != "amd":
                raise InvalidConfig(f"memory: AsyncCopy cannot transpose the {stream.name}. Use RegisterStaged.")
            if request.target.vendor == "amd" and not _is_small(request, stream):
                in_memory_order(stream, 1, request.target.plane_size)
        return shared_bytes(streams, self.buffers)

    def ring(self, request: Request, stream: Stream, readers: int) -> Buffers:
        return (_SmallRing if _is_small(request, stream) else _AsyncRing)(request, stream, self.buffers)


def _is_small(request: Request, stream: Stream) -> bool:
    """Whether a tile, such as the statistics of a step's rows, is less than one plane's direct load."""
    return request.target.vendor == "amd" and stream.bytes < 16 * request.target.plane_size


class _SmallRing(StagedRing):
    def publish(self) -> None:
        dsl.commit_copies()  # the other rings' waits count a group for each ring


class _AsyncRing(Slots):
    _pages: dsl.InFlight | None = None

    def copy_axes(self) -> tuple[Axis, Axis]:
        if self.request.target.vendor == "amd":
            return in_memory_order(self.stream, dsl.plane_count(), self.request.target.plane_size)
        signature = self.request.signature
        if self._decodes_pages() and signature.page_size % 4:
            return self.gather_axes()
        (name, size), vector, lanes = self.stream.columns, 16 // self.stream.dtype.bytes, self.request.target.plane_size
        span = 1 << (size - 1).bit_length()
        if not signature.few_queries or signature.selected or size % (8 * vector) == 0 or span > lanes * vector:
            return super().copy_axes()
        # An instruction that took a piece of many rows would fetch their sectors twice. So some lanes idle instead.
        return spread(self.stream.tokens, (name, span), planes=dsl.plane_count(), lanes=lanes, vector=vector)

    def _decodes_pages(self) -> bool:
        return self.request.signature.few_queries and self.request.signature.keys == "paged" and not self.stream.held

    def prefetch(self, read: Read) -> None:
        """Look up the next tile's pages. A decoding plane has registers to spare, and no other to cover its waits."""
        if self._decodes_pages() and self.request.target.vendor == "nvidia":
            tile = read(*self.copy_axes())
            self._pages = self._pages or dsl.InFlight(f"next_{self.stream.name}_pages", tile, table="block_table")
            self._pages.set(tile)

    def fill(self, read: Read) -> None:
        trace = functools.partial(read, *self.copy_axes())
        self.memory[self.head.slot].copy_async(self._pages.get(trace) if self._pages else trace())
        self.head.advance()

    def publish(self) -> None:
        dsl.commit_copies()

    def wait(self, newer: int = 0) -> dsl.Shared:
        dsl.wait_copies(newer)
        return super().wait()
