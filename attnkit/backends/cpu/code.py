"""Writes the text of one LLVM function."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

from attnkit.backends.cpu.values import INT32, INT64, POINTER, Index, Type, Value

METADATA = (
    # Loops are unrolled and vectorised as they are written, and LLVM's second attempt only costs time.
    '!0 = !{!"llvm.loop.unroll.disable"}',
    '!1 = !{!"llvm.loop.isvectorized", i32 1}',
    '!2 = !{!"branch_weights", i32 1, i32 2000}',
)


class Cell:
    """A mutable value, which LLVM keeps in a register."""

    def __init__(self, initial: Value) -> None:
        self._code, self.type = initial.code, initial.type
        self._pointer = self._code.reserve(self.type)
        self.set(initial)

    def get(self) -> Value:
        return self._code.emit(self.type, f"load {self.type}, {self._pointer}")

    def set(self, value: Value) -> None:
        self._code.line(f"store {value.splat(self.type.lanes)}, {self._pointer}")


class Code:
    """The instructions so far, and the declarations and metadata that they need."""

    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self.metadata = list(METADATA)
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def body(self) -> str:
        """Everything between the function's braces."""
        return "\n".join(["entry:", *self._allocations, *self._lines, "  ret void"])

    def line(self, text: str) -> None:
        self._lines.append("  " + text)

    def emit(self, result: Type, instruction: str) -> Value:
        """Append an instruction that has a result."""
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"  {name} = {instruction}")
        return Value(self, result, name)

    def reserve(self, held: Type) -> Value:
        """A pointer to stack space."""
        name = f"%cell{next(self._numbers)}"
        self._allocations.append(f"  {name} = alloca {held}")
        return Value(self, POINTER, name)

    def constant(self, of: Type, number: float) -> Value:
        return Value(self, of, of.literal(number))

    def vector(self, element: str, numbers: Sequence[int]) -> Value:
        """A constant with an integer for each lane."""
        return Value(self, Type(element, len(numbers)), f"<{', '.join(f'{element} {int(n)}' for n in numbers)}>")

    def index(self, index: Index) -> Value:
        return index if isinstance(index, Value) else self.constant(INT64, index)

    def matched(self, *operands: Value | float, lanes: int = 1) -> list[Value]:
        """The operands in one type, which has at least this many lanes."""
        types = [operand.type for operand in operands if isinstance(operand, Value)]
        common = Type(types[0].element, max(lanes, *(each.lanes for each in types)))
        return [x.splat(common.lanes) if isinstance(x, Value) else self.constant(common, x) for x in operands]

    def binary(self, instruction: str, left: Value | float, right: Value | float) -> Value:
        if isinstance(left, Value) and isinstance(right, int) and (instruction, right) in (("add", 0), ("mul", 1)):
            return left
        a, b = self.matched(left, right)
        return self.emit(Type("i1", a.type.lanes) if "cmp" in instruction else a.type, f"{instruction} {a}, {b.text}")

    def call(self, result: Type, function: str, *arguments: Value) -> Value:
        self.declarations[f"declare {result} @{function}({', '.join(str(each.type) for each in arguments)})"] = None
        return self.emit(result, f"call {result} @{function}({', '.join(map(str, arguments))})")

    def perform(self, function: str, *arguments: Value) -> None:
        """Call a function that returns nothing."""
        self.declarations[f"declare void @{function}({', '.join(str(each.type) for each in arguments)})"] = None
        self.line(f"call void @{function}({', '.join(map(str, arguments))})")

    def intrinsic(self, name: str, *operands: Value | float) -> Value:
        """Call an intrinsic whose operands and result have one type."""
        arguments = self.matched(*operands)
        return self.call(arguments[0].type, f"llvm.{name}.{arguments[0].type.suffix}", *arguments)

    def load(self, of: Type, pointer: Value) -> Value:
        """Read memory, where a boolean is a byte."""
        if of.element == "i1":
            return self.load(Type("i8", of.lanes), pointer).differs(0)
        return self.emit(of, f"load {of}, {pointer}, align {of.bits // 8}")

    def store(self, value: Value, pointer: Value) -> None:
        value = value.convert("zext", "i8") if value.type.element == "i1" else value
        self.line(f"store {value}, {pointer}, align {value.type.bits // 8}")

    def prefetch(self, pointer: Value) -> None:
        for_reading, second_level, as_data = (self.constant(INT32, flag) for flag in (0, 2, 1))
        self.perform("llvm.prefetch.p0", pointer, for_reading, second_level, as_data)

    @contextlib.contextmanager
    def when(self, condition: Value, *, rare: bool = False) -> Iterator[None]:
        number = next(self._numbers)
        self.line(f"br {condition}, label %then{number}, label %after{number}" + (", !prof !2" if rare else ""))
        self._lines.append(f"then{number}:")
        yield
        self.line(f"br label %after{number}")
        self._lines.append(f"after{number}:")

    def either(self, condition: Value, usual: Callable[[], None], otherwise: Callable[[], None]) -> None:
        """Branch two ways."""
        number = next(self._numbers)
        self.line(f"br {condition}, label %then{number}, label %else{number}")
        for label, write in (("then", usual), ("else", otherwise)):
            self._lines.append(f"{label}{number}:")
            write()
            self.line(f"br label %after{number}")
        self._lines.append(f"after{number}:")

    @contextlib.contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        number, identity = next(self._numbers), len(self.metadata)
        self.metadata.append(f"!{identity} = distinct !{{!{identity}, !0, !1}}")
        self.line(f"br label %test{number}")
        self._lines.append(f"test{number}:")
        self.line(f"br {condition()}, label %loop{number}, label %after{number}")
        self._lines.append(f"loop{number}:")
        yield
        self.line(f"br label %test{number}, !llvm.loop !{identity}")
        self._lines.append(f"after{number}:")

    @contextlib.contextmanager
    def loop(self, start: Index, stop: Index, step: int = 1) -> Iterator[Index]:
        """A `range`; one that is known to have a single turn leaves no loop behind."""
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
            yield start
            return
        counter = Cell(self.index(start))
        with self.repeat_while(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(self.binary("add nsw", index, step))

    def blocks(self, count: int, size: int) -> Iterator[tuple[Index, int]]:
        """The start and size of blocks that cover `count`: a loop over the whole ones, and then what is left."""
        whole = count - count % size
        if whole:
            with self.loop(0, whole, size) as start:
                yield start, size
        if whole < count:
            yield whole, count - whole
