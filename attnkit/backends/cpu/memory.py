"""Masked reads and writes of one vector."""

from __future__ import annotations

import functools
import operator

import attrs

from attnkit.backends.cpu.casts import cast
from attnkit.backends.cpu.code import INT32, Cell, Type, Value
from attnkit.backends.cpu.frame import Frame
from attnkit.backends.cpu.lanes import any_lane, concatenate, every_lane
from attnkit.backends.cpu.patterns import SHORTEST_RUN
from attnkit.targets import DType


@attrs.frozen
class Location:
    """Where the lanes of one access point. Masked-off lanes are sent to harmless memory rather than branched round."""

    frame: Frame
    dtype: DType
    pointer: Value
    """A vector of pointers, or a pointer to `width` consecutive elements."""
    width: int
    masks: tuple[Value, ...]
    """Scalars and vectors, all of which must hold."""
    run: int = 1
    """How many of a vector of pointers at a time are known to be consecutive."""

    def masked(self, *masks: Value) -> Location:
        return attrs.evolve(self, masks=(*self.masks, *masks))

    def load(self) -> Value:
        if self.pointer.type.lanes == 1:
            return self._load()
        if pieces := self._pieces():
            return concatenate([piece.load() for _, piece in pieces])
        result = Cell(self.frame.code.constant(Type.of(self.dtype, self.width), 0))
        consecutive, run = self._as_run()
        self.frame.code.either(consecutive, lambda: result.set(run.load()), lambda: result.set(self._load()))
        return result.get()

    def store(self, value: Value) -> None:
        """The location must be as wide as the value and the masks."""
        code, held = self.frame.code, self._held
        value = value.convert("zext", held.element).splat(self.width)
        if pieces := self._pieces():
            for lanes, piece in pieces:
                piece.store(value.shuffle(lanes))
            return
        if self.pointer.type.lanes == 1:
            self._store(value)
            return
        # A masked store is slow where there is no memory, as for a result that is not wanted.
        with code.when(any_lane(functools.reduce(operator.and_, self.masks, self._all_lanes))):
            consecutive, run = self._as_run()
            code.either(consecutive, lambda: run._store(value), lambda: self._store(value))

    def _store(self, value: Value) -> None:
        code, held = self.frame.code, self._held
        pointer, mask = self._guarded(self.frame.discard)
        if pointer.type.lanes > 1:
            name = f"llvm.masked.scatter.{held.suffix}.{pointer.type.suffix}"
            code.perform(name, value, pointer, self._alignment, self._all_lanes)
            return
        if mask is None:
            code.store(value, pointer)
            return

        def masked() -> None:
            code.perform(f"llvm.masked.store.{held.suffix}.p0", value, pointer, self._alignment, mask)

        if self.frame.processor.masks_memory:
            masked()
        else:
            code.either(every_lane(mask), lambda: code.store(value, pointer), masked)

    def add(self, value: Value) -> None:
        """Add to memory; the caller holds the lock."""
        if self.pointer.type.lanes > 1:
            consecutive, run = self._as_run()
            self.frame.code.either(consecutive, lambda: run.add(value), lambda: self._add_each_lane(value))
            return
        processor = self.frame.processor
        wide = DType.float32 if self.dtype.is_float and self.dtype.bytes < 4 else self.dtype
        a, b = (cast(each, self.dtype, wide, processor) for each in (self.load(), value))
        total = a | b if wide is DType.bool else a + b
        self.store(cast(total, wide, self.dtype, processor))

    def _load(self) -> Value:
        code, held = self.frame.code, self._held
        pointer, mask = self._guarded(self.frame.zeros)
        if pointer.type.lanes > 1:
            name = f"llvm.masked.gather.{held.suffix}.{pointer.type.suffix}"
            value = code.call(held, name, pointer, self._alignment, self._all_lanes, code.constant(held, 0))
        elif mask is None:
            value = code.load(held, pointer)
        elif self.width == 1:
            value = mask.select(code.load(held, any_lane(mask).select(pointer, self.frame.zeros)), 0)
        else:
            value = self._masked_load(held, pointer, mask)
        return value.differs(0) if self.dtype is DType.bool else value

    def _add_each_lane(self, value: Value) -> None:
        """In turn, since several may point at one element."""
        for lane in range(self.width):  # a lane that is chosen at run time would pass through memory
            masks = tuple(mask.lane(lane) for mask in self.masks)
            Location(self.frame, self.dtype, self.pointer.lane(lane), 1, masks).add(value.lane(lane))

    def _pieces(self) -> list[tuple[range, Location]]:
        """The lanes and the location of each run, if runs are long enough to move as vectors."""
        if self.pointer.type.lanes == 1 or self.run < SHORTEST_RUN:
            return []
        pieces = []
        for first in range(0, self.width, self.run):
            lanes = range(first, first + self.run)
            masks = tuple(mask.shuffle(lanes) if mask.type.lanes > 1 else mask for mask in self.masks)
            pieces.append((lanes, Location(self.frame, self.dtype, self.pointer.lane(first), self.run, masks)))
        return pieces

    def _as_run(self) -> tuple[Value, Location]:
        """Whether the pointers turn out to be consecutive, as clamped indices mostly are, and the location if so."""
        first = self.pointer.lane(0)
        run = first.advanced(self._held.element, self.frame.code.vector("i64", range(self.width)))
        return every_lane(run.equals(self.pointer)), attrs.evolve(self, pointer=first)

    def _masked_load(self, held: Type, pointer: Value, mask: Value) -> Value:
        code = self.frame.code
        zero = code.constant(held, 0)

        def masked() -> Value:
            return code.call(held, f"llvm.masked.load.{held.suffix}.p0", pointer, self._alignment, mask, zero)

        if self.frame.processor.masks_memory:
            return masked()
        result = Cell(zero)
        code.either(every_lane(mask), lambda: result.set(code.load(held, pointer)), lambda: result.set(masked()))
        return result.get()

    def _guarded(self, harmless: Value) -> tuple[Value, Value | None]:
        """The pointer, redirected where masks fail, and the mask that could not be applied in that way."""
        pointer, left = self.pointer, None
        for mask in self.masks:
            if mask.type.lanes <= pointer.type.lanes:
                pointer = mask.select(pointer, harmless)
            else:
                left = mask if left is None else left & mask
        return pointer, left

    @property
    def _held(self) -> Type:
        return Type.of(DType.uint8 if self.dtype is DType.bool else self.dtype, self.width)

    @property
    def _alignment(self) -> Value:
        return self.frame.code.constant(INT32, 1)

    @property
    def _all_lanes(self) -> Value:
        return self.frame.code.constant(Type("i1", self.width), 1)
