"""Typed LLVM values, whose operators write instructions."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from attnkit.targets import DType

if TYPE_CHECKING:
    from attnkit.backends.cpu.code import Code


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
