"""Elementwise functions. Each takes tiles or Python numbers."""

import math
from typing import Any

from attnkit.dsl.bounds import power_of_two_dividing
from attnkit.dsl.builder import current, fail
from attnkit.dsl.composite import composite, floating
from attnkit.dsl.eager import replaceable
from attnkit.dsl.tile import Tile, apply, node_of
from attnkit.layout import Axis
from attnkit.targets import DType

Value = Tile | bool | int | float
"""A tile, or a Python number that stands for a constant one."""

_LN2 = {
    DType.float32: (0.693145751953125, 1.4286068203094173e-06),
    DType.float64: (math.log(2), 2.3190468138462996e-17),
}


@replaceable
def full(value: Value, dtype: DType, *axes: Axis) -> Tile:
    """A tile with this value throughout."""
    return Tile(node_of(value, dtype)).broadcast(*axes)


@replaceable
def iota(axis: Axis) -> Tile:
    """The int32 coordinate along an axis."""
    return Tile(current().emit("iota", (), DType.int32, (axis,)))


@replaceable
def where(condition: Value, if_true: Value, if_false: Value) -> Tile:
    """Choose element by element."""
    return apply("select", condition, if_true, if_false)


@replaceable
def maximum(a: Value, b: Value) -> Tile:
    """The larger; either one if there is a NaN."""
    return apply("max", a, b)


@replaceable
def minimum(a: Value, b: Value) -> Tile:
    """The smaller; either one if there is a NaN."""
    return apply("min", a, b)


@replaceable
def ceil_div(a: Value, b: Value) -> Tile:
    """The quotient of integers, rounded up."""
    return apply("add", a, b - 1) // b


def aligned_parts(x: Tile, size: int) -> tuple[Tile, Tile]:
    """A run of coordinates as its start and its `iota`, if a power of two surely divides the start; or else 0 and x."""
    node = x._node
    is_run = node.op == "add" and node.args[0].op == "iota" and not node.args[1].axes
    if is_run and power_of_two_dividing(node.args[1]) % size == 0:
        return Tile(node.args[1]), Tile(node.args[0])
    return full(0, x.dtype), x


def divide(x: Tile, size: int) -> tuple[Tile, Tile]:
    """`x // size` and `x % size`, written so that an aligned run of coordinates visibly has one quotient."""
    node = x._node
    if node.op != "add" or node.args[0].op != "iota" or node.args[1].axes:
        return x // size, x % size
    offset, start = map(Tile, node.args)
    run = min(power_of_two_dividing(start._node), size & -size)
    first = offset // run * run + start
    return first // size, offset % run + (0 if run == size else first % size)


@replaceable
def exp2(x: Value) -> Tile:
    """2 to the power x. Results below the smallest normal number may be zero."""
    return apply("exp2", x)


@replaceable
def log2(x: Value) -> Tile:
    """The logarithm to base 2."""
    return apply("log2", x)


@replaceable
@floating
def exp(x: Tile) -> Tile:
    """e to the power x."""
    y = exp2(x * math.log2(math.e))
    return composite("exp", y, [x], lambda g: g * y)


@replaceable
@floating
def log(x: Tile) -> Tile:
    """The natural logarithm."""
    bits = log2(x)
    if x._node.loose:
        return bits * math.log(2)
    # With ln 2 in two parts, powers of two give correctly rounded logarithms, and buckets' edges fall on those.
    high, low = _LN2[x.dtype]
    return composite("log", apply("fma", bits, high, bits * low), [x], lambda g: g / x)


@replaceable
def sqrt(x: Value) -> Tile:
    """The square root."""
    return apply("sqrt", x)


@replaceable
def rsqrt(x: Value) -> Tile:
    """One over the square root."""
    return apply("rsqrt", x)


@replaceable
def tanh(x: Value) -> Tile:
    """The hyperbolic tangent."""
    return apply("tanh", x)


@replaceable
def sin(x: Value) -> Tile:
    """The sine, of radians."""
    return apply("sin", x)


@replaceable
def cos(x: Value) -> Tile:
    """The cosine, of radians."""
    return apply("cos", x)


@replaceable
def floor(x: Value) -> Tile:
    """The largest whole number that is not above x, as a float."""
    return apply("floor", x)


def nearest(x: Value) -> Tile:
    """The nearest whole number, as a float. Ties go to the even one."""
    return apply("round", x)


@replaceable
def bitcast(x: Tile, dtype: DType) -> Tile:
    """The same bits as another type of 32 or 64 bits."""
    if dtype.bytes != x.dtype.bytes or dtype.bytes < 4:
        raise fail(f"bitcast takes two types of 32 bits, or two of 64; got {x.dtype} and {dtype}.")
    return Tile(current().emit("bitcast", [x._node], dtype, x.axes))


def widen_float8(codes: Tile, format: str) -> Tile | None:
    """The float32 values of int8 codes in a format that torch names, or None if the target has no instruction."""
    builder = current()
    if DType.of(format) not in builder.kernel.target.widens:
        return None
    return Tile(builder.emit(format, [node_of(codes, DType.int8)], DType.float32, codes.axes))


@replaceable
def nonnegative(x: Value) -> Tile:
    """The same integer, with the caller's promise that it is not negative, which makes dividing it cheaper."""
    node = node_of(x)
    if node.low >= 0:
        return Tile(node)
    return Tile(current().emit("identity", [node], node.dtype, node.axes, bounds=(0, node.high)))


@replaceable
def known(x: Value) -> Any:
    """The Python value of x if it is a compile-time constant, and otherwise None."""
    node = node_of(x)
    node = node.args[0] if node.op == "cast" else node
    return node.attrs["value"] if node.op == "const" else None


def factor(x: Tile, *, positive: bool = True) -> tuple[Tile, Tile]:
    """Write x as a tile times a scalar, which a caller can fold elsewhere. A `positive` one is in [2⁻⁴⁰, 2⁴⁰]."""
    node = x._node
    last = node.args[-1] if node.op == "mul" else node
    if node.op == "mul" and not last.axes and (not positive or 2**-40 <= last.low <= last.high <= 2**40):
        return Tile(node.args[0]), Tile(node.args[1])
    return x, full(1, x.dtype)
