"""Functions composed from the IR's operations, so as neither to overflow nor to cancel."""

from __future__ import annotations

import math
from typing import Any

from attnkit.dsl import elementwise
from attnkit.dsl.builder import current, fail
from attnkit.dsl.composite import composite, floating, widened
from attnkit.dsl.eager import replaceable
from attnkit.dsl.functions import (
    bitcast,
    cos,
    exp,
    exp2,
    floor,
    full,
    known,
    log,
    log2,
    maximum,
    minimum,
    rsqrt,
    sin,
    sqrt,
    tanh,
    where,
)
from attnkit.dsl.tile import Tile, apply, node_of, operand
from attnkit.targets import DType


@replaceable
@floating
def sigmoid(x: Tile) -> Tile:
    """The logistic function, 1 / (1 + e⁻ˣ)."""
    y = 1 / (1 + exp2(x * -math.log2(math.e)))
    if y._node.op == "div":  # the exponential's last bits are the chip's own anyway
        y = Tile(current().emit("div", y._node.args, y.dtype, y.axes, approximate=True))
    return composite("sigmoid", y, [x], lambda g: g * (y * (1 - y)))


def _finite_log1p(x: Tile) -> Tile:
    # log(u) / (u - 1) varies so slowly that the rounding of u does not matter.
    u = 1 + x
    return where(u == 1, x, log(u) / (u - 1) * x)


@replaceable
@floating
def log1p(x: Tile) -> Tile:
    """log(1 + x), accurate for small x."""
    return composite("log1p", where(x == math.inf, x, _finite_log1p(x)), [x], lambda g: g / (1 + x))


@replaceable
@floating
def softplus(x: Tile) -> Tile:
    """log(1 + eˣ), which does not overflow."""
    small = exp2(abs(x) * -math.log2(math.e))
    y = maximum(x, 0) + _finite_log1p(small)

    def slope() -> Tile:
        share = where(x < 0, small, 1) / (1 + small)
        return composite("sigmoid", share, [x], lambda g: g * (share * (1 - share)))  # abs has no slope at 0

    return composite("softplus", y, [x], lambda g: g * slope())


@floating
def expm1(x: Tile) -> Tile:
    """eˣ - 1, accurate for small x."""
    half, grown = tanh(x * 0.5), exp(x)
    return composite("expm1", where(abs(x) < 0.5, 2 * half / (1 - half), grown - 1), [x], lambda g: g * grown)


@floating
def atan(x: Tile) -> Tile:
    """The inverse tangent."""
    steep = abs(x) > 1
    slope = where(steep, 1 / x, x)
    angle = slope / (1 + 0.28 * slope * slope)
    # The estimate is within 0.005. Adding the tangent of the error cubes it.
    for _ in range(x.dtype.bytes // 4):
        angle = angle + (slope * cos(angle) - sin(angle)) / (cos(angle) + slope * sin(angle))
    quarter = where(x < 0, -math.pi / 2, full(math.pi / 2, x.dtype))
    return composite("atan", where(steep, quarter - angle, angle), [x], lambda g: g / (1 + x * x))


def signbit(x: Any) -> Tile:
    """Whether the sign is negative, as it is for -0.0."""
    (wide,), _ = widened(x)
    return bitcast(wide, DType.int32 if wide.dtype.bytes == 4 else DType.int64) < 0


def extremum(op: str, first: Any, second: Any) -> Tile:
    """torch's "max" or "min" of two values: NaN if either is, and a tie shares the gradient."""
    if not elementwise.promote([operand(first), operand(second)]).is_float:
        return apply(op, first, second)
    (a, b), dtype = widened(first, second)
    if known(a) is not None:
        a, b = b, a
    loses = (lambda x, y: x < y) if op == "max" else (lambda x, y: x > y)

    def share(g: Tile, x: Tile, y: Tile) -> Tile:
        return where(loses(x, y), 0, where(x == y, g * 0.5, g))

    chosen = where(loses(a, b) | (b != b), b, a)
    return composite(op, chosen, [a, b], lambda g: share(g, a, b), lambda g: share(g, b, a)).to(dtype)


def power(base: Any, exponent: Any) -> Tile:
    """torch.pow."""
    dtype = elementwise.promote([operand(base), operand(exponent)])
    if not dtype.is_float:
        computed = DType.int64 if dtype.bytes == 8 else DType.int32
        return _integer_power(Tile(node_of(base, computed)), Tile(node_of(exponent, computed))).to(dtype)
    (x, y), dtype = widened(base, exponent)
    result = _float_power(x, y)

    def to_base(g: Tile) -> Tile:
        return where(y == 0, 0, g * (y * _float_power(x, y - 1)))

    def to_exponent(g: Tile) -> Tile:
        return g * where((x == 0) & (y >= 0), 0, result * log(x))

    return composite("pow", result, [x, y], to_base, to_exponent).to(dtype)


def _repeated_product(x: Tile, count: int) -> Tile:
    if count < 2:
        return x if count else full(1, x.dtype)
    half = _repeated_product(x, count // 2)
    return half * half * x if count % 2 else half * half


def _integer_power(x: Tile, y: Tile) -> Tile:
    count = known(y)
    if count is not None:
        if count < 0:
            raise fail("an integer has no negative integer power. Convert it first, as in x.float() ** -1.")
        if count > 64:
            raise fail(f"an integer to the power {count} overflows 64 bits. Convert it first, as in x.float() ** n.")
        return _repeated_product(x, count)
    if known(x) == 2:
        return 1 << y
    # Beyond six bits of exponent, only 0 and ±1 do not overflow.
    result, square = full(1, x.dtype), x
    for bit in range(6):
        result, square = where((y >> bit) & 1, result * square, result), square * square
    return where(((y < 0) & (abs(x) != 1)) | ((x == 0) & (y != 0)), 0, result)


def _float_power(x: Tile, y: Tile) -> Tile:
    exponent = known(y)
    if exponent in (0.5, -0.5):
        return sqrt(x) if exponent > 0 else rsqrt(x)
    if exponent is not None and abs(exponent) <= 16 and exponent == int(exponent):
        return _repeated_product(x if exponent >= 0 else 1 / x, abs(int(exponent)))
    size = abs(x)
    magnitude = where((y == 0) | (size == 1) & ((x > 0) | (y == y)), 1, exp2(y * log2(size)))
    odd = abs(y - 2 * floor(y * 0.5)) == 1
    return where(
        x < 0, where((floor(y) == y) | (size == math.inf), where(odd, -magnitude, magnitude), math.nan), magnitude
    )


def logaddexp(first: Any, second: Any) -> Tile:
    """log(eᵃ + eᵇ)."""
    (a, b), dtype = widened(first, second)
    gap = where(a == b, 0, a - b)
    y = maximum(a, b) + _finite_log1p(exp(-abs(gap)))
    return composite("logaddexp", y, [a, b], lambda g: g * sigmoid(gap), lambda g: g * sigmoid(-gap)).to(dtype)


def clamp(x: Any, low: Any = None, high: Any = None) -> Tile:
    """torch.clamp: NaN stays, and the gradient passes at the limits."""
    if low is None and high is None:
        raise fail("clamp needs a min, a max or both.")
    for limit, beyond, whole in ((low, "lt", maximum), (high, "gt", minimum)):
        if limit is None:
            continue
        if elementwise.promote([operand(x), operand(limit)]).is_float:
            outside = apply("lt", x, limit) if beyond == "lt" else apply("lt", limit, x)
            x = where(outside | apply("ne", limit, limit), limit, x)
        else:
            x = whole(x, limit)
    return x
