"""The meaning of each elementwise operation, in NumPy.

Constant folding, layout analysis and the interpreter all take it from here. bfloat16 is held in float32.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from attnkit.dsl.ir import Node, ancestors
from attnkit.layout import Axis
from attnkit.targets import DType

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "min": np.fmin,
    "max": np.fmax,
    "neg": np.negative,
    "abs": np.abs,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "select": np.where,
    "exp2": np.exp2,
    "log2": np.log2,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "floor": np.floor,
    "round": np.rint,
    "fma": lambda a, b, c: np.asarray(a, np.float64 if a.dtype == np.float32 else np.longdouble) * b + c,
    "float8_e4m3fn": lambda x: np.where(x & 0x7F == 0x7F, np.nan, _as_float16(x, 7) * 256),
    "float8_e5m2": lambda x: _as_float16(x, 8),
    "cast": lambda x: x,
    "identity": lambda x: x,
    "detach": lambda x: x,
}


def _as_float16(codes: np.ndarray, shift: int) -> np.ndarray:
    """The float16 that has a code's sign, and its other seven bits moved up by `shift`."""
    bits = np.asarray(codes).astype(np.uint16)
    return np.asarray((bits & 0x80) << 8 | (bits & 0x7F) << shift, np.uint16).view(np.float16).astype(np.float32)


def numpy_dtype(dtype: DType) -> np.dtype:
    """The NumPy type that holds values of `dtype`."""
    return np.dtype("float32" if dtype is DType.bfloat16 else dtype.name)


def convert(value: Any, dtype: DType) -> np.ndarray:
    """Cast as a kernel does."""
    with np.errstate(all="ignore"):
        array = np.asarray(value).astype(numpy_dtype(dtype), copy=False)
        if dtype is not DType.bfloat16:
            return array
        bits = array.view(np.uint32)
        rounded = np.asarray((bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) & np.uint32(0xFFFF0000), np.uint32)
        return np.where(np.isnan(array), array, rounded.view(np.float32))


def apply(op: str, dtype: DType, operands: Sequence[np.ndarray]) -> np.ndarray:
    """The result of an elementwise operation on arrays that broadcast."""
    if op == "bitcast":
        return np.asarray(operands[0]).view(numpy_dtype(dtype))
    with np.errstate(all="ignore"):
        return convert(_FUNCTIONS[op](*operands), dtype)


def static_value(node: Node, axes: Sequence[Axis]) -> np.ndarray:
    """Every element of a static node, as an array over `axes`."""
    grids = dict(zip(axes, np.indices([axis.size for axis in axes], np.int32, sparse=True), strict=True))
    values: dict[Node, np.ndarray] = {}
    for each in ancestors([node]):
        if each.op == "const":
            values[each] = convert(each.attrs["value"], each.dtype)
        elif each.op == "iota":
            values[each] = grids[each.axes[0]]
        else:
            values[each] = apply(each.op, each.dtype, [values[arg] for arg in each.args])
    return np.broadcast_to(values[node], [axis.size for axis in axes])
