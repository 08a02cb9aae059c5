"""Where each value of a kernel is kept while a cube runs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping

import attrs

from attnkit.backends.cpu import job
from attnkit.backends.cpu.backlog import Backlog
from attnkit.backends.cpu.code import INT32, POINTER, Cell, Code, Index, Type, Value
from attnkit.backends.cpu.patterns import has_lanes
from attnkit.backends.cpu.plan import Plan
from attnkit.backends.signature import Argument, pointer_of
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.layout import Axis
from attnkit.targets.cpu import Processor

CACHE_LINE = 64


@attrs.frozen
class Storage:
    """A tile in the scratch arena: one vector, or one scalar, for each register."""

    offset: int
    type: Type
    strides: Mapping[Axis, int]
    """In elements."""


class Frame:
    """The state of the function being written."""

    def __init__(self, plan: Plan, processor: Processor, arguments: tuple[Argument, ...]) -> None:
        self.code, self.plan, self.processor, self.lanes = Code(processor), plan, processor, plan.lanes
        self.cube = Value(self.code, INT32, "%cube")
        self.singles: dict[Node, Value] = {}
        """The values that fit in one register."""
        self.cells: dict[Node, Cell] = {}
        """The variables that do."""
        self.stored: set[Node] = set()
        """The larger values that are used outside the nest that computes them."""
        self.backlog: Backlog | None = None
        """That of the loop whose body is being written, if it has one."""
        self.noted: dict[Node, int] = {}
        """The loads that leave their prefetches to it, and the cycles that they take for a vector."""
        self.extents: Mapping[str, tuple[Value, int]] = {}
        """By the name of a padded axis, how many coordinates its loops visit, and a divisor of that."""
        self.checks: list[str] = []
        self.scratch_bytes = 0
        self._storage: dict[Node, Storage] = {}
        self._buffers: dict[ir.Buffer, int] = {}
        self._arguments = {attrs.evolve(each, offset=0): self._read_argument(each) for each in arguments}
        self.zeros = Value(self.code, POINTER, "@zeros")
        """Where a masked-off load reads."""
        self.discard = self.temporary(8 * self.lanes)
        """Where a masked-off store writes."""

    def argument(self, argument: Argument) -> Value:
        return self._arguments[argument]

    def field(self, offset: int) -> Value:
        """A pointer into the job."""
        return Value(self.code, POINTER, "%job").advanced("i8", offset)

    def base(self, memory: ir.TensorSpec | ir.Buffer) -> Value:
        """A pointer to the first element."""
        if isinstance(memory, ir.TensorSpec):
            return self.argument(pointer_of(memory))
        if memory not in self._buffers:
            self._buffers[memory] = self._allocate(memory.slots * memory.slot_bytes)
        return self._scratch(self._buffers[memory])

    def temporary(self, size: int) -> Value:
        """A pointer to so many bytes of the arena."""
        return self._scratch(self._allocate(size))

    def prefetch_for(self, cycles: float) -> None:
        """Say that code of about so many cycles follows."""
        if self.backlog:
            self.backlog.ask(cycles)

    def registers(self, axis: Axis) -> Index:
        """How many of an axis's registers are not padding."""
        if self.grain(axis) == axis.registers:
            return axis.registers
        return self.extents[axis.name][0] // (axis.size // axis.registers)

    def grain(self, axis: Axis) -> int:
        """A divisor of that."""
        if axis.name not in self.extents or axis.registers == 1:
            return axis.registers
        return self.extents[axis.name][1] * axis.registers // axis.size

    def blocks(self, axis: Axis, size: int) -> Iterator[tuple[Index, int]]:
        """The start and size of blocks that cover those registers: whole ones, and then smaller ones."""
        count, code = self.registers(axis), self.code
        if isinstance(count, int):
            yield from code.blocks(count, size)
            return
        done: Index = 0
        # With few registers the least block is a slow one, so a whole tile's last gets code of its own.
        last = axis.registers % size if self.processor.vector_registers <= 16 else 0
        for step in dict.fromkeys([size, last, math.gcd(self.grain(axis), size)]):
            if 0 < step <= axis.registers:
                start, done = done, count - (count - done) % step
                with code.loop(start, done, step) as first:
                    yield first, step

    @contextlib.contextmanager
    def busy_loop(self, axis: Axis, step: int, cycles: float) -> Iterator[Index]:
        """A loop over registers whose turns take about so many cycles, and which prefetches its share."""
        stop = self.registers(axis)
        if not self.backlog:
            with self.code.loop(0, stop, step) as index:
                yield index
            return
        run = step * self.backlog.turns_between(self.grain(axis) // step, cycles)
        with self.code.loop(0, stop, run) as first:
            self.prefetch_for(cycles * run / step)
            with self.code.loop(0, run, step) as index:
                yield first + index

    def type_of(self, node: Node, across: Axis | None = None) -> Type:
        return Type.of(node.dtype, self.lanes if across in node.axes or has_lanes(node.axes) else 1)

    def storage(self, node: Node) -> Storage:
        """The home of a variable or a stored value."""
        if node not in self._storage:
            held = self.type_of(node)
            strides, elements = {}, held.lanes
            for axis in reversed(self.plan.stored_order(node)):
                strides[axis] = elements
                elements *= axis.registers
            # A vector taken across the last registers of a tile overhangs it.
            self._storage[node] = Storage(self._allocate((elements + self.lanes) * node.dtype.bytes), held, strides)
        return self._storage[node]

    def address(self, storage: Storage, registers: Mapping[Axis, Index]) -> Value:
        offset = sum(registers[axis] * stride for axis, stride in storage.strides.items())
        return self._scratch(storage.offset).advanced(storage.type.element, offset)

    def _read_argument(self, argument: Argument) -> Value:
        held = POINTER if argument.kind == "pointer" else Type.of(argument.dtype)
        self.code.line(f"; {argument.kind} {argument.source!r} {argument.dim}")
        return self.code.load(held, self.field(job.ARGUMENTS + argument.offset))

    def _allocate(self, size: int) -> int:
        offset = self.scratch_bytes
        self.scratch_bytes += -(-size // CACHE_LINE) * CACHE_LINE
        return offset

    def _scratch(self, offset: int) -> Value:
        return Value(self.code, POINTER, "%scratch").advanced("i8", offset)
