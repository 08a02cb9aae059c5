"""The traced value."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from attnkit.dsl import elementwise
from attnkit.dsl.builder import current, fail
from attnkit.dsl.capture import capturer, is_torch_tensor, resolve
from attnkit.dsl.eager import replaceable
from attnkit.dsl.elementwise import Operand
from attnkit.dsl.ir import Node
from attnkit.dsl.torch_like import TorchLike
from attnkit.layout import Axis
from attnkit.targets import DType


def operand(value: Any) -> Operand:
    """The node of a tile, or a Python number."""
    if isinstance(value, Tile):
        node, installed = value._node, capturer.get()
        if installed and node.dtype.is_float and node.op != "const" and not installed.tracks_gradients():
            return value.detach()._node
        return node
    if isinstance(value, bool | int | float):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, np.bool_):
        return bool(value)
    if is_torch_tensor(value):
        return operand(resolve(value))
    if hasattr(value, "_as_tile"):
        return operand(value._as_tile())
    raise fail(f"expected a traced value or a number; got {type(value).__name__}.")


def node_of(value: Any, dtype: DType | None = None) -> Node:
    """The node of a tile or a number, converted to `dtype` if one is given."""
    value = operand(value)
    return elementwise.cast(value, dtype or elementwise.promote([value]))


@replaceable
def as_tile(value: Any) -> Tile:
    """A tile, a Python number or an element of a tensor, as a tile."""
    return Tile(node_of(value))


def apply(op: str, *values: Any) -> Tile:
    """Trace an elementwise operation."""
    return Tile(elementwise.build(op, *map(operand, values)))


def _divide(a: Any, b: Any) -> tuple[Tile, Tile]:
    """Python's divmod. The half that goes unused is dead code."""
    dtype = elementwise.promote([operand(a), operand(b)])
    if not dtype.is_float:
        return apply("floordiv", a, b), apply("mod", a, b)
    x, y = (Tile(node_of(each, elementwise.computed_as(dtype))) for each in (a, b))
    whole = apply("floor", x / y)
    left = apply("select", abs(y) == math.inf, x + whole, apply("fma", -whole, y, x))
    # A quotient that rounds up to a whole number leaves a remainder of the wrong sign.
    over = (left != 0) & ((left < 0) != (y < 0))
    quotient = apply("select", (left != left) & (y != 0), left, apply("select", over, whole - 1, whole))
    return quotient.to(dtype), apply("select", over, left + y, left).to(dtype)


def _operator(op: str, swapped: bool = False) -> Callable[[Tile, Any], Tile]:
    def method(self: Tile, other: Any) -> Tile:
        if not isinstance(other, Tile) and hasattr(other, "__torch_function__") and other.ndim:
            return NotImplemented  # a whole tensor, whose own operator defers the work until it is indexed
        a, b = (other, self) if swapped else (self, other)
        return _divide(a, b)[op == "mod"] if op in ("floordiv", "mod") else apply(op, a, b)

    return method


class Tile(TorchLike):
    """A value in a kernel: a scalar, or an array over named axes. Operators mean what they do in torch.

    So do torch's elementwise functions and tensor methods, for which a tile stands for one element.
    """

    __slots__ = ("_node",)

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

    def to(self, dtype: Any = None, *args: Any, **kwargs: Any) -> Tile:
        """Convert to a `DType` or a torch dtype, rounding to nearest. Takes whatever `torch.Tensor.to` does."""
        if isinstance(dtype, DType):
            return Tile(node_of(self, dtype))
        return self._torch("to", self, dtype, *args, **kwargs)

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
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __hash__ = object.__hash__

    if TYPE_CHECKING:

        def __eq__(self, other: Any) -> Tile: ...  # type: ignore[override]
        def __ne__(self, other: Any) -> Tile: ...  # type: ignore[override]
    else:
        __eq__, __ne__ = _operator("eq"), _operator("ne")

    def __neg__(self) -> Tile:
        return apply("neg", self)

    def __pos__(self) -> Tile:
        return self

    def __abs__(self) -> Tile:
        return apply("abs", self)

    def __invert__(self) -> Tile:
        return apply("not", self)

    def __getitem__(self, key: Any) -> NoReturn:
        raise fail("a traced value stands for one element, so it has no dimensions to index. Use it as it is.")

    def __repr__(self) -> str:
        return f"Tile({self.dtype}[{', '.join(f'{axis.name}={axis.size}' for axis in self.axes)}])"
