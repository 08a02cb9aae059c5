"""Transcendental functions of scalars and vectors, good to about two units in the last place."""

import math
from collections.abc import Mapping, Sequence

from attnkit.backends.cpu import coefficients
from attnkit.backends.cpu.code import INT32, Cell, Type, Value
from attnkit.backends.cpu.lanes import any_lane

_FRACTION_BITS = {"float": 23, "double": 52}
_BIAS = {"float": 127, "double": 1023}
_LOG2_E = math.log2(math.e)
_HALF_PI_PARTS = (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33)


def _multiply_add(a: Value, b: Value | float, c: Value | float) -> Value:
    return a.code.intrinsic("fmuladd", a, b, c)


def _polynomial(table: Mapping[str, Sequence[float]], x: Value) -> Value:
    *lower, highest = table[x.type.element]
    total = x.code.constant(x.type, highest)
    for coefficient in reversed(lower):
        total = _multiply_add(total, x, coefficient)
    return total


def exp2(x: Value, *, rough: bool = False) -> Value:
    """Results below the smallest normal number are zero, so no step meets a subnormal one. A rough one has 13 bits."""
    code, bias, fraction_bits = x.code, _BIAS[x.type.element], _FRACTION_BITS[x.type.element]

    def within_octave(fraction: Value) -> Value:
        table = coefficients.ROUGH_EXP2 if rough and x.type.element == "float" else coefficients.EXP2
        return _multiply_add(_polynomial(table, fraction), fraction, 1)

    if x.type == Type("float", 16) and code.processor.has("avx512dq"):
        zero, downwards, usual = code.constant(x.type, 0), code.constant(INT32, 9), code.constant(INT32, 4)
        every, normal = code.constant(Type("i16"), -1), (~(x < 1 - bias)).viewed(Type("i16"))
        fraction = code.call(x.type, "llvm.x86.avx512.mask.reduce.ps.512", x, downwards, zero, every, usual)
        return code.call(x.type, "llvm.x86.avx512.mask.scalef.ps.512", within_octave(fraction), x, zero, normal, usual)
    # The ends of this range have the exponent fields of zero and infinity. NaN passes both comparisons.
    x = (x < -bias).select(-bias, x)
    x = (x > bias + 1).select(bias + 1, x)
    whole = code.intrinsic("floor", x)
    power = (whole + (2.0**fraction_bits + bias)).bits() << fraction_bits
    return within_octave(x - whole) * power.convert("bitcast", x.type.element)


def log2(x: Value) -> Value:
    code, element = x.code, x.type.element
    bias, fraction_bits = _BIAS[element], _FRACTION_BITS[element]
    subnormal = x < 2.0 ** (1 - bias)
    bits = subnormal.select(x * 2.0**fraction_bits, x).bits()
    exponent = code.binary("ashr", bits - code.constant(x.type, math.sqrt(0.5)).bits(), fraction_bits)
    excess = (bits - (exponent << fraction_bits)).convert("bitcast", element) - 1
    whole = exponent.convert("trunc", "i32").convert("sitofp", element)
    whole = subnormal.select(whole - fraction_bits, whole)
    # ln(1 + f) = 2 atanh(s) for s = f / (2 + f). Written as f less a small term, the rounding of s hardly shows.
    ratio = excess / (excess + 2)
    square = ratio * ratio
    shortfall = ratio * _multiply_add(-square, _polynomial(coefficients.LOG, square), excess)
    result = whole + _multiply_add(excess, _LOG2_E, shortfall * -_LOG2_E)
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def tanh(x: Value) -> Value:
    size, square = abs(x), x * x
    near = _multiply_add(size * square, _polynomial(coefficients.TANH, square), size)
    far = 1 - 2 / (exp2(size * (2 * _LOG2_E)) + 1)
    return x.code.intrinsic("copysign", (size < 0.625).select(near, far), x)


def erf(x: Value) -> Value:
    size = abs(x)
    size = (size > 6).select(6, size)
    square = size * size
    near = _multiply_add(size, _polynomial(coefficients.ERF, square), size)
    far = _multiply_add(-exp2(square * -_LOG2_E), _polynomial(coefficients.ERFC, 1 / (size + 2) - 0.25), 1)
    return x.code.intrinsic("copysign", (size < 1).select(near, far), x)


def sin(x: Value) -> Value:
    return _sinusoid(x, "sin")


def cos(x: Value) -> Value:
    return _sinusoid(x, "cos")


def _sinusoid(x: Value, name: str) -> Value:
    code, rounder = x.code, 1.5 * 2.0**52
    angle = x.convert("fpext", "double")
    shifted = _multiply_add(angle, 2 / math.pi, rounder)
    quarters = shifted - rounder
    for part in _HALF_PI_PARTS:
        angle = code.intrinsic("fma", quarters, -part, angle)
    angle = angle.convert("fptrunc", x.type.element)
    square = angle * angle
    sine = _multiply_add(angle * square, _polynomial(coefficients.SIN, square), angle)
    cosine = _multiply_add(square, _polynomial(coefficients.COS, square), 1)
    quadrant = shifted.bits().convert("trunc", "i32") + int(name == "cos")
    value = (quadrant & 1).differs(0).select(cosine, sine)
    result = Cell((quadrant & 2).differs(0).select(-value, value))
    # Reducing a huge angle takes hundreds of bits of π, which the C library has.
    huge = abs(x) > 2.0**40
    with code.when(any_lane(huge), rare=True):
        result.set(huge.select(code.intrinsic(name, x), result.get()))
    return result.get()
