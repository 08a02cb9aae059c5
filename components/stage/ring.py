"""What every kind of stage memory shares."""

import math
from collections.abc import Sequence

from attnkit import dsl
from attnkit.dsl import Tile
from attnkit.layout import Axis, Digit, Owner, lane, register, spread
from attnkit.targets import DType, Feature
from attnkit.traits import InvalidConfig, Read, Request, Stream, Unavailable


class Position:
    """Counts the tiles that have passed one end of a ring."""

    def __init__(self, name: str, slots: int) -> None:
        self._slots, self._count = slots, dsl.Variable.of(name, dsl.full(0, DType.int32))

    @property
    def slot(self) -> Tile:
        """The buffer that is next."""
        return dsl.nonnegative(self._count.get()) % self._slots

    @property
    def lap(self) -> Tile:
        """The parity of the number of times that the ring has been gone round."""
        return dsl.nonnegative(self._count.get()) // self._slots

    def advance(self) -> None:
        """Move to the next buffer."""
        self._count.set(dsl.nonnegative(self._count.get() + 1) % (2 * self._slots))


class Slots:
    """A stream's shared memory and the two ends of its ring. Transports add how tiles get there."""

    def __init__(self, request: Request, stream: Stream, buffers: int, held_buffers: int = 1) -> None:
        self.request, self.stream, self.slots = request, stream, held_buffers if stream.held else buffers
        self.memory = dsl.SharedBuffer(stream.name, stream.dtype, stream.layout, self.slots)
        self.head, self.tail = Position(f"{stream.name}_head", self.slots), Position(f"{stream.name}_tail", self.slots)

    def copy_axes(self) -> tuple[Axis, Axis]:
        """How the cube's units divide the copying of a tile."""
        stream, target, planes = self.stream, self.request.target, dsl.plane_count()
        if target.vendor == "cpu":
            return spread(stream.tokens, stream.columns, planes=planes, lanes=target.plane_size, vector=1)
        if stream.transposed and stream.layout.swizzle and target.vendor == "nvidia":
            return _by_chunks(stream, planes, target.plane_size)
        stored = self.request.signature.stored(stream.name)
        run = 4 if stream.transposed else 1
        share = stream.tokens[1] * stream.columns[1] // (planes * target.plane_size * run)
        vector = min(16 // (stored or stream).dtype.bytes, 1 << max(share, 2).bit_length() - 1)
        if stored and vector == 16 and share % 16 == 8:  # or half of the units would decode what the others do
            vector = 8
        tokens, columns = spread(
            stream.tokens, stream.columns, planes=planes, lanes=target.plane_size, vector=vector, run=run
        )
        if self.request.signature.keys == "paged":  # a plane that keeps to adjacent tokens looks up fewer pages
            tokens = Axis(tokens.name, [*tokens.without(Owner.PLANE).digits, *tokens.owned_by(Owner.PLANE)])
        return tokens, columns

    def gather_axes(self) -> tuple[Axis, Axis]:
        """The same where each row may have a page of its own to look up: a unit takes few, and a piece of each line."""
        (name, size), vector = self.stream.columns, 16 // self.stream.dtype.bytes
        if size % (8 * vector):
            return Slots.copy_axes(self)
        lanes, planes = self.request.target.plane_size, dsl.plane_count()
        tokens, line = spread(self.stream.tokens, (name, 8 * vector), planes=planes, lanes=lanes, vector=vector)
        return tokens, Axis(name, [*line.digits, register(size // line.size)])

    def prefetch(self, read: Read) -> None:
        """Nothing can start before a buffer is free."""

    def acquire(self) -> None:
        dsl.barrier()

    def publish(self) -> None:
        """The barrier in `wait` does it."""

    def wait(self, newer: int = 0) -> dsl.Shared:
        dsl.barrier()
        return self.memory[self.tail.slot]

    def release(self) -> None:
        self.tail.advance()


def _by_chunks(stream: Stream, planes: int, lanes: int) -> tuple[Axis, Axis]:
    """Transpose into swizzled rows: a unit fills chunks of 16 bytes, and its neighbours the rest of their rows."""
    (name, count), chunk = stream.tokens, 16 // stream.dtype.bytes
    down = math.gcd(count // chunk, 8)
    vector = 8 if stream.columns[1] * down >= 8 * planes * lanes else 4
    digits, left = [register(vector)], stream.columns[1] // vector
    for owner, size, step in ((Owner.LANE, lanes // down, down), (Owner.PLANE, planes, 1)):
        digits.append(Digit(owner, math.gcd(left, size), step))
        left //= digits[-1].size
    tokens = Axis(name, [register(chunk), lane(down), register(count // chunk // down)])
    return tokens, Axis(stream.columns[0], [*digits, register(left)])


class SignalledSlots(Slots):
    """Slots with a signal for when each is full, and one for when it is free."""

    def __init__(
        self, request: Request, stream: Stream, buffers: int, readers: int, writers: int, held_buffers: int = 1
    ) -> None:
        super().__init__(request, stream, buffers, held_buffers)
        self.full = dsl.Signal(f"{stream.name}_full", self.slots, arrivals=writers)
        self._free = dsl.Signal(f"{stream.name}_free", self.slots, arrivals=readers, by_units=self.freed_by_units)

    @property
    def freed_by_units(self) -> bool:
        """Whether each unit says that it has read a buffer, and not one for its plane."""
        return False

    def acquire(self) -> None:
        self._free.wait(self.head.slot, self.head.lap ^ 1)

    def wait(self, newer: int = 0) -> dsl.Shared:
        self.full.wait(self.tail.slot, self.tail.lap)
        return self.memory[self.tail.slot]

    def release(self) -> None:
        self._free.arrive(self.tail.slot)
        super().release()


def signalled_bytes(streams: Sequence[Stream], buffers: int, held_buffers: int = 1) -> int:
    """The memory of these streams' rings, with two signals of 8 bytes for each buffer."""
    return sum((shared_bytes([stream], 1) + 16) * (held_buffers if stream.held else buffers) for stream in streams)


def shared_bytes(streams: Sequence[Stream], buffers: int) -> int:
    """The memory of these streams' rings."""
    return sum(-(-stream.bytes // 128) * 128 * (1 if stream.held else buffers) for stream in streams)


def require_engine(name: str, feature: Feature, request: Request, streams: Sequence[Stream]) -> None:
    """Refuse what a copy engine cannot move."""
    if feature not in request.target.features:
        raise Unavailable(f"memory: {request.target} has no instruction for {name}. Use RegisterStaged.")
    if not request.signature.aligned:
        raise Unavailable(f"memory: {name} needs every row to start on a 16-byte boundary. Use RegisterStaged.")
    for stream in streams:
        if not stream.copied:
            raise InvalidConfig(
                f"memory: {name} copies bytes, but the {stream.name} is converted or has a reader. Use RegisterStaged."
            )
