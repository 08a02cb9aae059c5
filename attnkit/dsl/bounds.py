"""Compile-time bounds on values. They fold comparisons, and let back ends divide without minding signs."""

import math

from attnkit.dsl.ir import Node
from attnkit.targets import DType

_UNKNOWN = (-math.inf, math.inf)
_LIMITS = {DType.int32: (-(2**31), 2**31 - 1), DType.uint32: (0, 2**32 - 1), DType.int64: (-(2**63), 2**63 - 1)}


def bounds(node: Node) -> tuple[float, float]:
    """Inclusive bounds on a node. An infinite one means unknown: launches keep index arithmetic from wrapping."""
    low, high = _bounds(node)
    if math.isnan(low) or math.isnan(high):
        return _UNKNOWN
    if node.dtype.is_integer and node.op != "const":
        least, most = _LIMITS.get(node.dtype, (0, 0))
        wraps = any(math.isfinite(bound) and not least <= bound <= most for bound in (low, high))
        if node.dtype is DType.uint32 and (wraps or math.isinf(low) or math.isinf(high)):
            return least, most
        if wraps or node.dtype not in _LIMITS:
            return _UNKNOWN
    return low, high


def _bounds(node: Node) -> tuple[float, float]:
    op, args = node.op, node.args
    if op == "const":
        return node.attrs["value"], node.attrs["value"]
    if op == "scalar":
        return node.attrs["bounds"]
    if op == "iota":
        return 0, node.axes[0].size - 1
    if op in ("size", "cube_index"):
        return 0, math.inf
    if op in ("processors", "cube_count"):
        return 1, math.inf
    if op == "loop":
        return args[0].low, args[1].high - 1
    if op == "identity":
        return node.attrs.get("bounds", (args[0].low, args[0].high))
    if op == "mul" and args[0].low >= 0 and args[1].low >= 0:
        # A product of unbounded integers may be a user's hash, which wraps; small factors only scale indices.
        hashed = node.dtype.is_integer and min(args[0].high, args[1].high) > 4096
        if not hashed or math.isfinite(args[0].high * args[1].high):
            return args[0].low * args[1].low, args[0].high * args[1].high
    if not node.dtype.is_integer or not args or not args[-1].dtype.is_integer:
        return _UNKNOWN
    a, b = args[0], args[-1]
    match op:
        case "cast" if math.isfinite(a.high - a.low) or node.dtype.bytes > a.dtype.bytes:
            return a.low, a.high
        case "add" if a.low < 2**24 and b.low < 2**24:
            return a.low + b.low, a.high + b.high
        case "sub":
            return a.low - b.high, a.high - b.low
        case "min":
            return min(a.low, b.low), min(a.high, b.high)
        case "max":
            return max(a.low, b.low), max(a.high, b.high)
        case "select":
            return min(args[1].low, b.low), max(args[1].high, b.high)
        case "floordiv" if a.low >= 0 and b.low >= 0:
            return 0, a.high // max(b.low, 1) if math.isfinite(a.high) else math.inf
        case "mod" if b.low >= 0:
            return 0, max(b.high - 1, 0)
        case "and" if max(a.low, b.low) >= 0:
            return 0, min(x.high for x in (a, b) if x.low >= 0)
        case "abs":
            return 0, max(-a.low, a.high)
    return _UNKNOWN
