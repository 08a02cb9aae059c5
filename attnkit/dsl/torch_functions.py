"""torch's elementwise functions by name, with torch's own parameter names. Each is a method of tiles too."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from attnkit.dsl import elementwise, special
from attnkit.dsl.builder import fail
from attnkit.dsl.composite import composite, floating, widened
from attnkit.dsl.functions import cos, exp, exp2, floor, full, log, log2, rsqrt, sin, sqrt, tanh, where
from attnkit.dsl.special import clamp, expm1, log1p, sigmoid, softplus
from attnkit.dsl.tile import Tile, apply, as_tile, node_of, operand
from attnkit.targets import DType


def _truth(value: Any) -> Tile:
    return Tile(node_of(value, DType.bool))


def _binary(function: Callable[[Any, Any], Tile]) -> Callable[[Any, Any], Tile]:
    return lambda x, other: function(x if isinstance(other, Tile) else as_tile(x), other)


def _rounding(function: Callable[[Tile], Tile]) -> Callable[[Tile], Tile]:
    return lambda x: function(x) if x.dtype.is_float else x


def _trunc(x: Tile) -> Tile:
    return where(x < 0, -floor(-x), floor(x))


@floating
def _round(x: Tile, decimals: int) -> Tile:
    scale = 10.0 ** abs(decimals)
    return apply("round", x * scale) / scale if decimals >= 0 else apply("round", x / scale) * scale


def _sign(x: Tile) -> Tile:
    return x if x.dtype is DType.bool else where(x > 0, 1, where(x < 0, -1, full(0, x.dtype)))


def _div(x: Any, other: Any, *, rounding_mode: str | None = None) -> Tile:
    if rounding_mode not in (None, "floor", "trunc"):
        raise fail(f"rounding_mode is None, 'floor' or 'trunc'; got {rounding_mode!r}.")
    if rounding_mode is None:
        return apply("div", x, other)
    if rounding_mode == "floor":
        return _binary(operator.floordiv)(x, other)
    if elementwise.promote([operand(x), operand(other)]).is_float:
        return _trunc(apply("div", x, other))
    inexact = (apply("mod", x, other) != 0) & (apply("lt", x, 0) ^ apply("lt", other, 0))
    return apply("floordiv", x, other) + inexact


def _fmod(x: Any, other: Any) -> Tile:
    if not elementwise.promote([operand(x), operand(other)]).is_float:
        return x - _div(x, other, rounding_mode="trunc") * other
    (a, b), dtype = widened(x, other)
    left = where(a < 0, -(-a % abs(b)), a % abs(b))
    return composite("fmod", left, [a, b], lambda g: g, lambda g: g * -_trunc(a / b)).to(dtype)


def _lerp(x: Any, end: Any, weight: Any) -> Tile:
    (a, b, t), dtype = widened(x, end, weight)
    return where(abs(t) < 0.5, a + t * (b - a), b - (b - a) * (1 - t)).to(dtype)


def _xlogy(x: Any, other: Any) -> Tile:
    (a, b), dtype = widened(x, other)
    y = where((a == 0) & (b == b), 0, a * log(b))
    return composite("xlogy", y, [a, b], lambda g: where((a == 0) & (b <= 0), 0, g * log(b)), lambda g: g * a / b).to(
        dtype
    )


def _nan_to_num(x: Tile, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tile:
    if not x.dtype.is_float:
        return x
    largest = (2 - 2**-7) * 2.0**127 if x.dtype is DType.bfloat16 else float(np.finfo(x.dtype.name).max)
    finite = where(x == -math.inf, -largest if neginf is None else neginf, where(x != x, nan or 0.0, x))
    return where(x == math.inf, largest if posinf is None else posinf, finite)


@floating
def _logit(x: Tile, eps: float | None = None) -> Tile:
    x = x if eps is None else clamp(x, eps, 1 - eps)
    return log(x / (1 - x))


@floating
def _cosh(x: Tile) -> Tile:
    root = exp(abs(x) * 0.5)
    return composite("cosh", 0.5 * root * root + 0.5 / root / root, [x], lambda g: g * _sinh(x))


@floating
def _sinh(x: Tile) -> Tile:
    return composite("sinh", tanh(x) * _cosh(x), [x], lambda g: g * _cosh(x))


@floating
def _asinh(x: Tile) -> Tile:
    size = abs(x)
    y = where(size > 2**28, log(size) + math.log(2), log1p(size + size * size / (1 + sqrt(1 + size * size))))
    return composite("asinh", where(x < 0, -y, y), [x], lambda g: g * rsqrt(1 + x * x))


@floating
def _softplus(x: Tile, beta: float = 1.0, threshold: float = 20.0) -> Tile:
    smooth = softplus(x * beta) / beta
    # In float32 the two sides already agree above 17.
    return smooth if x.dtype is DType.float32 and threshold >= 17 else where(x * beta > threshold, x, smooth)


@floating
def _elu(x: Tile, alpha: float = 1.0, inplace: bool = False) -> Tile:
    return where(x > 0, x, alpha * expm1(where(x > 0, 0, x)))


@floating
def _gelu(x: Tile, approximate: str = "none") -> Tile:
    if approximate not in ("none", "tanh"):
        raise fail(f"approximate is 'none' or 'tanh'; got {approximate!r}.")
    if approximate == "none":
        return x * (0.5 + 0.5 * apply("erf", x * math.sqrt(0.5)))
    return x * (0.5 + 0.5 * tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _hardtanh(x: Tile, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tile:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


FUNCTIONS: dict[str, Callable[..., Tile]] = {
    "add": lambda x, other, *, alpha=1: apply("add", x, other if alpha == 1 else other * alpha),
    "sub": lambda x, other, *, alpha=1: apply("sub", x, other if alpha == 1 else other * alpha),
    "rsub": lambda x, other, *, alpha=1: apply("sub", other, x if alpha == 1 else x * alpha),
    "mul": _binary(operator.mul),
    "div": _div,
    "floor_divide": _binary(operator.floordiv),
    "remainder": _binary(operator.mod),
    "fmod": _fmod,
    "pow": lambda x, exponent: special.power(x, exponent),
    "addcmul": lambda x, tensor1, tensor2, *, value=1: x + value * tensor1 * tensor2,
    "addcdiv": lambda x, tensor1, tensor2, *, value=1: x + value * tensor1 / tensor2,
    "lerp": _lerp,
    "neg": operator.neg,
    "positive": operator.pos,
    "abs": operator.abs,
    "sign": _sign,
    "signbit": special.signbit,
    "copysign": lambda x, other: where(special.signbit(other), -1.0, 1.0) * abs(x),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    **{name: _binary(getattr(operator, name)) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "maximum": lambda x, other: special.extremum("max", x, other),
    "minimum": lambda x, other: special.extremum("min", x, other),
    "clamp": lambda x, min=None, max=None: clamp(x, min, max),
    "clamp_min": lambda x, min: clamp(x, min),
    "clamp_max": lambda x, max: clamp(x, None, max),
    "where": lambda condition, x, other: where(condition, x, other),
    "masked_fill": lambda x, mask, value: where(mask, Tile(node_of(value, as_tile(x).dtype)), x),
    "heaviside": lambda x, values: where(x == 0, values, (x > 0).to(x.dtype)),
    "nan_to_num": _nan_to_num,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isposinf": lambda x: x == math.inf,
    "isneginf": lambda x: x == -math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "logical_and": lambda x, other: _truth(x) & _truth(other),
    "logical_or": lambda x, other: _truth(x) | _truth(other),
    "logical_xor": lambda x, other: _truth(x) ^ _truth(other),
    "logical_not": lambda x: ~_truth(x),
    "bitwise_and": _binary(operator.and_),
    "bitwise_or": _binary(operator.or_),
    "bitwise_xor": _binary(operator.xor),
    "bitwise_not": operator.invert,
    "bitwise_left_shift": _binary(operator.lshift),
    "bitwise_right_shift": _binary(operator.rshift),
    "floor": _rounding(floor),
    "ceil": _rounding(lambda x: -floor(-x)),
    "trunc": _rounding(_trunc),
    "round": lambda x, *, decimals=0: _round(x, decimals) if x.dtype.is_float else x,
    "frac": lambda x: x - _trunc(x),
    "exp": exp,
    "exp2": exp2,
    "expm1": expm1,
    "log": log,
    "log2": log2,
    "log10": floating(lambda x: log2(x) / math.log2(10)),
    "log1p": log1p,
    "logaddexp": lambda x, other: special.logaddexp(x, other),
    "xlogy": _xlogy,
    "logit": _logit,
    "sqrt": sqrt,
    "rsqrt": rsqrt,
    "sin": sin,
    "cos": cos,
    "tan": floating(lambda x: sin(x) / cos(x)),
    "atan": special.atan,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": tanh,
    "asinh": _asinh,
    "atanh": floating(lambda x: 0.5 * (log1p(x) - log1p(-x))),
    "erf": lambda x: apply("erf", x),
    "sigmoid": sigmoid,
    "log_sigmoid": lambda x: -softplus(-x),
    "softplus": _softplus,
    "softsign": floating(lambda x: x / (1 + abs(x))),
    "relu": lambda x, inplace=False: where(x <= 0, 0, x),
    "relu6": lambda x, inplace=False: _hardtanh(x, 0, 6),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: where(x > 0, x, x * negative_slope),
    "threshold": lambda x, threshold, value, inplace=False: where(x <= threshold, value, x),
    "hardtanh": _hardtanh,
    "hardsigmoid": floating(lambda x, inplace=False: _hardtanh(x + 3, 0, 6) / 6),
    "hardswish": floating(lambda x, inplace=False: x * _hardtanh(x + 3, 0, 6) / 6),
    "elu": _elu,
    "celu": floating(lambda x, alpha=1.0, inplace=False: where(x > 0, x, alpha * expm1(where(x > 0, 0, x) / alpha))),
    "selu": floating(lambda x, inplace=False: 1.0507009873554805 * _elu(x, 1.6732632423543772)),
    "silu": floating(lambda x, inplace=False: x * sigmoid(x)),
    "mish": floating(lambda x, inplace=False: x * tanh(softplus(x))),
    "gelu": _gelu,
    "detach": Tile.detach,
    "clone": lambda x, *, memory_format=None: as_tile(x),
}

ALIASES = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "truediv": "div"},
    **{"floordiv": "floor_divide", "mod": "remainder", "negative": "neg", "pos": "positive", "absolute": "abs"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "invert": "bitwise_not"},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift", "sgn": "sign", "clip": "clamp"},
    **{"fix": "trunc", "expit": "sigmoid", "logsigmoid": "log_sigmoid", "_threshold": "threshold"},
    **{"arctan": "atan", "arcsinh": "asinh", "arctanh": "atanh", "contiguous": "clone"},
}
"""Other names of the same functions, those of Python's operators among them."""
