"""Writes the text of one LLVM function, through typed values whose operators append instructions."""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from attnkit.targets import DType
from attnkit.targets.cpu import Processor

METADATA = (
    # Loops are unrolled and vectorised as they are written, and LLVM's second attempt only costs time.
    '!0 = !{!"llvm.loop.unroll.disable"}',
    '!1 = !{!"llvm.loop.isvectorized", i32 1}',
    '!2 = !{!"branch_weights", i32 1, i32 2000}',
)


class Type(NamedTuple):
    """A scalar type if it has one lane, and otherwise a vector type."""

    element: str
    lanes: int = 1

    @classmethod
    def of(cls, dtype: DType, lanes: int = 1) -> Type:
        """How registers hold a dtype. The 16-bit floats are held as their bits."""
        named = {DType.bool: "i1", DType.float32: "float", DType.float64: "double"}
        return cls(named.get(dtype, f"i{8 * dtype.bytes}"), lanes)

    @property
    def is_float(self) -> bool:
        return self.element in ("half", "float", "double")

    @property
    def bits(self) -> int:
        return {"half": 16, "float": 32, "double": 64, "ptr": 64}.get(self.element) or int(self.element[1:])

    @property
    def suffix(self) -> str:
        """Its spelling in the name of an intrinsic."""
        element = f"f{self.bits}" if self.is_float else "p0" if self.element == "ptr" else self.element
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def literal(self, number: float) -> str:
        """The constant that has this number in every lane."""
        if self.element == "float":
            (number,) = struct.unpack("f", struct.pack("f", number))
        text = "0x" + struct.pack(">d", number).hex().upper() if self.is_float else str(int(number))
        return text if self.lanes == 1 else f"splat ({self.element} {text})"

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"


INT32, INT64, POINTER = Type("i32"), Type("i64"), Type("ptr")


def _operator(integer: str, real: str = "", *, swapped: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        instruction = real if self.type.is_float else integer
        return self.code.binary(instruction, *((other, self) if swapped else (self, other)))

    return method


class Value:
    """An SSA value or a constant. Operators splat scalars and numbers; `<` is signed, and `>>`, `//`, `%` are not."""

    __slots__ = ("code", "text", "type")

    def __init__(self, code: Code, type: Type, text: str) -> None:
        self.code, self.type, self.text = code, type, text

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __gt__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sgt", "fcmp ogt")
    __le__, __ge__ = _operator("icmp sle", "fcmp ole"), _operator("icmp sge", "fcmp oge")
    equals, differs = _operator("icmp eq", "fcmp oeq"), _operator("icmp ne", "fcmp une")

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return self.code.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __abs__(self) -> Value:
        return self.code.intrinsic("fabs", self) if self.type.is_float else (self < 0).select(-self, self)

    def select(self, if_true: Value | float, if_false: Value | float) -> Value:
        """Choose, lane by lane, according to this condition."""
        a, b = self.code.matched(if_true, if_false, lanes=self.type.lanes)
        return self.code.emit(a.type, f"select {self}, {a}, {b}")

    def convert(self, instruction: str, element: str) -> Value:
        """Apply a conversion instruction, unless the type is already right."""
        result = Type(element, self.type.lanes)
        return self if result == self.type else self.code.emit(result, f"{instruction} {self} to {result}")

    def bits(self) -> Value:
        """The same bits as integers."""
        return self.convert("bitcast", f"i{self.type.bits}")

    def viewed(self, other: Type) -> Value:
        """The same bits as another type, which may have other lanes."""
        return self.code.emit(other, f"bitcast {self} to {other}")

    def splat(self, lanes: int) -> Value:
        """A scalar repeated in this many lanes; a vector as it is."""
        if self.type.lanes >= lanes:
            return self
        vector = Type(self.type.element, lanes)
        first = self.code.emit(vector, f"insertelement {vector} poison, {self}, i32 0")
        return self.code.emit(vector, f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer")

    def lane(self, index: Index) -> Value:
        """One lane of a vector; a scalar as it is."""
        if self.type.lanes == 1:
            return self
        return self.code.emit(Type(self.type.element), f"extractelement {self}, {self.code.index(index)}")

    def shuffle(self, order: Sequence[int], other: Value | None = None) -> Value:
        """The listed lanes of this vector followed by the other. A single lane comes out as a scalar."""
        if len(order) == 1 and other is None:
            return self.lane(order[0])
        result, picks = Type(self.type.element, len(order)), self.code.vector("i32", order)
        return self.code.emit(result, f"shufflevector {self}, {other or self}, {picks}")

    def advanced(self, element: str, count: Index) -> Value:
        """This pointer moved by `count` elements; a vector of counts gives a vector of pointers."""
        offset = self.code.index(count)
        result = Type("ptr", max(self.type.lanes, offset.type.lanes))
        return self.code.emit(result, f"getelementptr {'i8' if element == 'i1' else element}, {self}, {offset}")


Index = Value | int
"""A 64-bit count, known at run time or already."""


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

    def __init__(self, processor: Processor) -> None:
        self.processor = processor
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
