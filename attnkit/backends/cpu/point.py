"""Evaluates tiles at one choice of registers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from attnkit.backends.cpu import elementwise
from attnkit.backends.cpu.casts import to_operands
from attnkit.backends.cpu.code import Index, Type, Value
from attnkit.backends.cpu.frame import CACHE_LINE, Frame
from attnkit.backends.cpu.lanes import pack, unpack
from attnkit.backends.cpu.memory import Location
from attnkit.backends.cpu.patterns import Pattern, has_lanes, is_affine, pattern, run_length, space
from attnkit.backends.cpu.place import Place
from attnkit.backends.signature import argument_of
from attnkit.dsl.ir import Node
from attnkit.layout import Axis, Owner
from attnkit.targets import DType


@attrs.frozen
class Point:
    """A register of each axis that the enclosing loops run over, and the values already at hand there.

    A tile that is the same in all lanes may evaluate to a scalar, whatever its axes.
    """

    frame: Frame
    across: Axis | None = None
    """An axis without lanes, of which a vector of registers is taken at a time."""
    registers: Mapping[Axis, Index] = attrs.Factory(dict)
    _known: dict[Any, Value] = attrs.Factory(dict)
    follows: tuple[Axis | None, int] = (None, 0)
    """In an unrolled loop: its axis, and how many neighbouring points along that come before this one."""

    def at(self, registers: Mapping[Axis, Index]) -> Point:
        """A neighbour in the same straight-line code."""
        return Point(self.frame, self.across, {**self.registers, **registers}, self._known, self.follows)

    def neighbours(self, axis: Axis, first: Index, count: int) -> list[Point]:
        """Points in a row along an axis."""
        step = self.step(axis)
        return [attrs.evolve(self.at({axis: first + each * step}), follows=(axis, each)) for each in range(count)]

    def unrolled(self, axes: Sequence[Axis], most: int) -> Iterator[Point]:
        """Visit every register of one axis, or of none, several in each turn of a loop."""
        if not axes:
            yield self
        for axis in axes:
            for first, count in self.frame.blocks(axis, most):
                yield from self.inside({}).neighbours(axis, first, count)

    def inside(self, registers: Mapping[Axis, Index]) -> Point:
        """A point within a new loop, whose values are not at hand once that ends."""
        return Point(self.frame, self.across, {**self.registers, **registers}, dict(self._known))

    @contextlib.contextmanager
    def loops(self, axes: Sequence[Axis]) -> Iterator[Point]:
        """Visit every register of these axes."""
        with contextlib.ExitStack() as stack:
            loop, stop = self.frame.code.loop, self.frame.registers
            yield self.inside({axis: stack.enter_context(loop(0, stop(axis), self.step(axis))) for axis in axes})

    def step(self, axis: Axis) -> int:
        """How many registers of an axis one point covers."""
        return self.frame.lanes if axis == self.across else 1

    def value(self, node: Node) -> Value:
        """An operand's value here."""
        frame = self.frame
        if node in frame.singles:
            return frame.singles[node]
        key = self._key(node)
        if key not in self._known:
            if node in frame.plan.inlined:
                self._known[key] = self.compute(node)
            else:
                self._known[key] = self.read(frame.plan.home(node))
        return self._known[key]

    def define(self, node: Node, value: Value) -> None:
        """Make a node's value here available to its users."""
        if not space(node):
            self.frame.singles[node] = value
            return
        self._known[self._key(node)] = value
        if node in self.frame.stored:
            self.write(node, value)

    def compute(self, node: Node) -> Value:
        """Write the instructions of a leaf, a read, a load or an elementwise node."""
        frame = self.frame
        match node.op:
            case "const":
                return frame.code.constant(Type.of(node.dtype), node.attrs["value"])
            case "cube_index":
                return frame.cube
            case "iota":
                return self._iota(node.axes[0])
            case "read":
                return self.read(node.args[0])
            case "address":
                place = node.attrs["place"]
                element = Type.of(place.memory.dtype).element
                pointer = frame.base(place.memory).advanced(element, self.offset(place, first_lane=False))
                for mask in place.masks:
                    pointer = self.value(mask).select(pointer, frame.zeros)
                return pointer.convert("ptrtoint", "i64")
            case "load":
                axis, before = self.follows
                in_line = axis and has_lanes([axis]) and before * frame.lanes * node.dtype.bytes % CACHE_LINE
                if (ahead := node.attrs.get("ahead")) and not in_line:
                    offset = self.offset(ahead, first_lane=True)
                    line = frame.base(ahead.memory).advanced(Type.of(node.dtype).element, offset)
                    (frame.backlog.note if frame.backlog and node in frame.noted else frame.code.prefetch)(line)
                return self.locate(node).load()
        if node in frame.plan.operand_casts:
            return to_operands(self.value(node.args[0]))
        if argument := argument_of(node):
            return frame.argument(argument)
        return elementwise.compute(node, [self.value(arg) for arg in node.args], frame.processor)

    def read(self, node: Node) -> Value:
        """Fetch from a variable or a stored value."""
        if axis := self.frame.plan.paired.get(node):
            return unpack(self._pair_home(node).load(), self.registers[axis] % 2)
        return self.frame.cells[node].get() if node in self.frame.cells else self._home(node).load()

    def write(self, node: Node, value: Value) -> None:
        if node in self.frame.cells:
            self.frame.cells[node].set(value)
        elif axis := self.frame.plan.paired.get(node):
            home, value = self._pair_home(node), value.splat(self.frame.lanes)
            even, odd = (unpack(home.load(), half) for half in range(2))
            first = self.frame.code.index(self.registers[axis] % 2).equals(0)
            home.store(first.select(pack(value, odd), pack(even, value)))
        else:
            self._home(node).store(value)

    def pair(self, node: Node, odd: Point, axis: Axis) -> Value:
        """A 16-bit operand's values here and at the next register of an axis, side by side in each lane."""
        plan = self.frame.plan
        if plan.paired.get(plan.home(node)) == axis and node not in plan.inlined and self._key(node) not in self._known:
            return self._pair_home(plan.home(node)).load()
        return pack(*(each.value(node).splat(self.frame.lanes) for each in (self, odd)))

    def write_pair(self, node: Node, odd: Point) -> None:
        """Write two registers' worth of a node whose result, or whose variable, is paired."""
        frame, lanes = self.frame, self.frame.lanes
        if node.op == "assign":
            self.store_pair(node.args[0], self.pair(node.args[1], odd, frame.plan.paired[node.args[0]]))
            return
        if node in frame.plan.operand_casts:
            both = to_operands(self.value(node.args[0]), odd.value(node.args[0]))
            halves = [both.shuffle(range(first, first + lanes)) for first in (0, lanes)]
        else:
            halves = [each.compute(node).splat(lanes) for each in (self, odd)]
        self._known[self._key(node)], self._known[odd._key(node)] = halves
        self.store_pair(node, pack(*halves))

    def store_pair(self, node: Node, pairs: Value) -> None:
        self._pair_home(node).store(pairs)

    def locate(self, node: Node) -> Location:
        """Where an access points."""
        frame, place = self.frame, node.attrs["place"]
        found, width = pattern(place, frame.lanes, self.across), frame.type_of(node, self.across).lanes
        scattered = found is Pattern.SCATTERED or (found is Pattern.UNIFORM and width > 1 and node.op != "load")
        offset = self.offset(place, first_lane=not scattered)
        start = self.value(place.start).convert("inttoptr", "ptr") if place.start else frame.base(place.memory)
        pointer = start.advanced(Type.of(node.dtype).element, offset)
        if scattered:
            pointer = pointer.splat(width)
        elif found is Pattern.UNIFORM:
            width = 1
        masks = tuple(self.value(mask) for mask in place.masks)
        return Location(frame, node.dtype, pointer, width, masks, run_length(place, frame.lanes, self.across))

    def offset(self, place: Place, *, first_lane: bool) -> Index:
        """The element that each lane points at, or just the first lane."""
        terms: list[Index] = []
        for index, stride in place.terms:
            uniform = self.frame.type_of(index, self.across).lanes == 1
            count = self._first_lane(index) if first_lane or uniform else self.value(index).convert("sext", "i64")
            terms.append(count * (stride if isinstance(stride, int) else self.frame.argument(stride)))
        return sum(sorted(terms, key=lambda term: term.type.lanes if isinstance(term, Value) else 0))

    def _first_lane(self, node: Node) -> Index:
        """Coordinates are worked out in 64 bits, where LLVM can turn them into advancing pointers."""
        if node.op == "const":
            return node.attrs["value"]
        if node.op == "iota":
            return self._coordinate(node.axes[0])
        if node not in self.frame.plan.inlined or not is_affine(node) or not node.static:
            return self.value(node).lane(0).convert("sext", "i64")
        a, b = self._first_lane(node.args[0]), self._first_lane(node.args[-1])
        return a + b if node.op == "add" else a - b if node.op == "sub" else a * b if node.op == "mul" else a

    def _coordinate(self, axis: Axis) -> Index:
        """That of the first lane."""
        digits = [(digit.size, stride) for digit, stride in axis.strides() if digit.owner is Owner.REGISTER]
        left = self.registers.get(axis, 0)
        total: Index = 0
        for size, stride in digits[:-1]:
            total, left = total + left % size * stride, left // size
        return total + left * digits[-1][1] if digits else 0

    def _iota(self, axis: Axis) -> Value:
        code, lanes = self.frame.code, np.arange(self.frame.lanes)
        first = code.index(self._coordinate(axis)).convert("trunc", "i32")
        steps = lanes if axis == self.across else axis.coordinate(lane=lanes)
        return first + code.vector("i32", steps.tolist()) if steps.any() else first

    def _home(self, node: Node) -> Location:
        frame = self.frame
        storage = frame.storage(node)
        pointer, width = frame.address(storage, self.registers), frame.type_of(node, self.across).lanes
        if self.across and storage.strides.get(self.across, 1) != 1:
            # Lanes past the end of the axis repeat its last register.
            left = frame.code.index(self.across.registers - 1 - self.registers[self.across])
            steps = frame.code.intrinsic("smin", frame.code.vector("i64", range(width)), left)
            pointer = pointer.advanced(storage.type.element, steps * storage.strides[self.across])
        return Location(frame, node.dtype, pointer, width, ())

    def _pair_home(self, node: Node) -> Location:
        frame, axis = self.frame, self.frame.plan.paired[node]
        pointer = frame.address(frame.storage(node), {**self.registers, axis: self.registers[axis] & -2})
        return Location(frame, DType.int32, pointer, frame.lanes, ())

    def _key(self, node: Node) -> tuple[Any, ...]:
        return (node, *(self.registers.get(axis) for axis in node.axes))
