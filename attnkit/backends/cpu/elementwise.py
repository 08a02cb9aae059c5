"""The instructions of each elementwise operation."""

import operator
from collections.abc import Callable, Sequence

from attnkit.backends.cpu import functions
from attnkit.backends.cpu.casts import UNSIGNED, cast
from attnkit.backends.cpu.code import Type, Value
from attnkit.dsl.ir import Node
from attnkit.targets import DType
from attnkit.targets.cpu import Processor

_ANY_TYPE: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "eq": Value.equals,
    "ne": Value.differs,
    "select": Value.select,
    "log2": functions.log2,
    "tanh": functions.tanh,
    "sin": functions.sin,
    "cos": functions.cos,
    "erf": functions.erf,
    "rsqrt": lambda x: 1 / x.code.intrinsic("sqrt", x),
    "identity": lambda x: x,
    "detach": lambda x: x,
}
_INTRINSICS = {"fma": "fma", "sqrt": "sqrt", "floor": "floor", "round": "rint"}


def compute(node: Node, operands: Sequence[Value], processor: Processor) -> Value:
    """The result of an elementwise node. Operands may be scalars where the result is a vector."""
    op, dtype, a, b = node.op, node.args[0].dtype, operands[0], operands[-1]
    if op == "exp2":
        return functions.exp2(a, rough=node.attrs.get("rough", False))
    if op in _ANY_TYPE:
        return _ANY_TYPE[op](*operands)
    if op in _INTRINSICS:
        return a.code.intrinsic(_INTRINSICS[op], *operands)
    match op:
        case "cast":
            return cast(a, dtype, node.dtype, processor)
        case "bitcast":
            return a.convert("bitcast", Type.of(node.dtype).element)
        case "abs":
            return a if dtype in UNSIGNED else abs(a)
        case "lt":
            return _less(a, b, dtype)
        case "le":
            return a.code.binary("icmp ule", a, b) if dtype in UNSIGNED else a <= b
        case "min" | "max":
            return combine(op, dtype, a, b)
        case "shl" | "shr":
            return _shift(op, dtype, a, b)
        case "position":
            return node.attrs["layout"].offset(dict(zip(node.attrs["names"], operands, strict=True)))
    quotient, remainder = _divide(node, a, b)
    return {"floordiv": quotient, "mod": remainder}[op]


def combine(kind: str, dtype: DType, a: Value, b: Value) -> Value:
    """The sum, max or min of two values. The last two give `b` if either is NaN."""
    if kind == "sum":
        return a + b
    return (_less(a, b, dtype) if kind == "min" else _less(b, a, dtype)).select(a, b)


def _less(a: Value, b: Value, dtype: DType) -> Value:
    return a.code.binary("icmp ult", a, b) if dtype in UNSIGNED else a < b


def _shift(op: str, dtype: DType, x: Value, count: Value) -> Value:
    """LLVM leaves a shift by the whole width undefined; torch shifts every bit out."""
    within = x.code.binary("icmp ult", count, x.type.bits)
    if op == "shr" and dtype not in UNSIGNED:
        return x.code.binary("ashr", x, within.select(count, x.type.bits - 1))
    return within.select(x << count if op == "shl" else x >> count, 0)


def _divide(node: Node, a: Value, b: Value) -> tuple[Value, Value]:
    """Python's divmod, with no divisor that traps."""
    code, (dividend, divisor) = a.code, node.args
    if node.dtype in UNSIGNED or (dividend.low >= 0 and divisor.low >= 0):
        b = b.equals(0).select(1, b)
        if not _through_doubles(node, a, b):
            return a // b, a % b
    if _through_doubles(node, a, b):
        b = b.equals(0).select(1, b)
        ratio = code.intrinsic("floor", a.convert("sitofp", "double") / b.convert("sitofp", "double"))
        # Only -2³¹ // -1 leaves the range, and it wraps to the dividend.
        quotient = (ratio < 2.0**31).select(ratio, -(2.0**31)).convert("fptosi", "i32")
        return quotient, a - quotient * b
    negating = b.equals(-1)
    a, b = negating.select(-a, a), (negating | b.equals(0)).select(1, b)
    quotient = code.binary("sdiv", a, b)
    remainder = a - quotient * b
    over = remainder.differs(0) & ((remainder ^ b) < 0)
    return over.select(quotient - 1, quotient), over.select(remainder + b, remainder)


def _through_doubles(node: Node, a: Value, b: Value) -> bool:
    """No processor divides vectors of integers, but doubles divide those of 32 bits exactly."""
    return node.dtype is DType.int32 and node.args[1].op != "const" and max(a.type.lanes, b.type.lanes) > 1
