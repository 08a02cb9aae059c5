"""The traced value."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, NoReturn

from attnkit.dsl import elementwise
from attnkit.dsl.builder import current, fail
from attnkit.dsl.elementwise import Operand
from attnkit.dsl.ir import Node
from attnkit.layout import Axis
from attnkit.targets import DType


def operand(value: Any) -> Operand:
    """The node of a tile, or a Python number."""
    if isinstance(value, Tile):
        return value._node
    if isinstance(value, bool | int | float):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if hasattr(value, "_as_tile"):
        return value._as_tile()._node
    raise fail(f"expected a traced value or a number; got {type(value).__name__}.")


def node_of(value: Any, dtype: DType | None = None) -> Node:
    """The node of a tile or a number, converted to `dtype` if one is given."""
    value = operand(value)
    return elementwise.cast(value, dtype or elementwise.promote([value]))


def apply(op: str, *values: Any) -> Tile:
    """Trace an elementwise operation."""
    return Tile(elementwise.build(op, *map(operand, values)))


def _operator(op: str, swapped: bool = False) -> Callable[[Tile, Any], Tile]:
    def method(self: Tile, other: Any) -> Tile:
        return apply(op, other, self) if swapped else apply(op, self, other)

    return method


class Tile:
    """A value in a kernel: a scalar, or an array over named axes. Operators mean what they do in torch."""

    __slots__ = ("_node",)
    __array_ufunc__ = None

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self._node.dtype

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The axes along which it varies."""
        return self._node.axes

    def to(self, dtype: Any) -> Tile:
        """Convert to a `DType` or a torch dtype, rounding to nearest."""
        return Tile(elementwise.cast(self._node, DType.of(dtype)))

    def broadcast(self, *axes: Axis) -> Tile:
        """The same values over exactly these axes, in this order."""
        if axes == self.axes:
            return self
        if elementwise.join_axes([axes, self.axes]) != axes:
            raise fail(f"{self!r} does not broadcast to the axes {[axis.name for axis in axes]}.")
        elementwise.check_disjoint(axes)
        return Tile(current().emit("identity", [self._node], self.dtype, axes))

    def detach(self) -> Tile:
        """The same values, through which no gradient flows."""
        return Tile(current().emit("detach", [self._node], self.dtype, self.axes))

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __hash__ = object.__hash__

    def __eq__(self, other: Any) -> Tile:  # type: ignore[override]
        return apply("eq", self, other)

    def __ne__(self, other: Any) -> Tile:  # type: ignore[override]
        return apply("ne", self, other)

    def __floordiv__(self, other: Any) -> Tile:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Any) -> Tile:
        return _divide(other, self)[0]

    def __mod__(self, other: Any) -> Tile:
        return _divide(self, other)[1]

    def __rmod__(self, other: Any) -> Tile:
        return _divide(other, self)[1]

    def __neg__(self) -> Tile:
        return apply("neg", self)

    def __pos__(self) -> Tile:
        return self

    def __abs__(self) -> Tile:
        return apply("abs", self)

    def __invert__(self) -> Tile:
        return apply("not", self)

    def __bool__(self) -> NoReturn:
        raise fail(
            "a traced value has no truth value while the kernel is built. "
            "Write where(condition, a, b) for `if`, and &, |, ~ for `and`, `or`, `not`."
        )

    def __repr__(self) -> str:
        return f"Tile({self.dtype}[{', '.join(f'{axis.name}={axis.size}' for axis in self.axes)}])"


def _divide(a: Any, b: Any) -> tuple[Tile, Tile]:
    """Python's divmod. The half that goes unused is dead code."""
    if not elementwise.promote([operand(a), operand(b)]).is_float:
        return apply("floordiv", a, b), apply("mod", a, b)
    # A quotient that rounds up to a whole number leaves a remainder of the wrong sign.
    whole = apply("floor", apply("div", a, b))
    left = apply("fma", -whole, b, a)
    over = (left != 0) & ((left < 0) != apply("lt", b, 0))
    return apply("select", over, whole - 1, whole), apply("select", over, left + b, left)
