"""Builds elementwise nodes: torch's type promotion, broadcasting by axis name, and folding."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from attnkit.dsl import evaluate, ir
from attnkit.dsl.builder import current, fail
from attnkit.dsl.ir import Node
from attnkit.layout import Axis, Owner
from attnkit.targets import DType

Operand = Node | bool | int | float

_COMPUTED_AS = {DType.float16: DType.float32, DType.bfloat16: DType.float32}
_COMPUTED_AS |= dict.fromkeys((DType.uint8, DType.int8, DType.int16), DType.int32)
_ON_BOOL = {"add": "or", "mul": "and", "max": "or", "min": "and"}
_BITWISE = frozenset({"and", "or", "xor", "not", "shl", "shr"})


def computed_as(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done."""
    return _COMPUTED_AS.get(dtype, dtype)


def constant(value: Any, dtype: DType) -> Node:
    """A scalar constant, rounded to `dtype`."""
    if type(value) is int and not -(2**63) <= value < 2**64:
        if not dtype.is_float or value.bit_length() > 1023:
            raise _too_large(value, dtype)
        value = float(value)
    if dtype in _COMPUTED_AS:
        wide = constant(evaluate.convert(value, dtype).item(), _COMPUTED_AS[dtype])
        return current().emit("cast", [wide], dtype)
    exact = dtype is DType.int32 and type(value) is int and -(2**31) <= value < 2**31  # as most constants are
    return current().emit("const", (), dtype, value=value if exact else evaluate.convert(value, dtype).item())


def _too_large(value: int, dtype: DType) -> Exception:
    advice = "Write math.inf for no limit." if dtype.is_float else "Use a smaller one, or a float."
    return fail(f"an integer of {value.bit_length()} bits does not fit in {dtype}. {advice}")


def join_axes(tiles: Iterable[Sequence[Axis]]) -> tuple[Axis, ...]:
    """The axes of a broadcast, in the order of the operand that has most."""
    joined: dict[str, Axis] = {}
    ordered = sorted(tiles, key=len, reverse=True)
    for axes in ordered:
        for axis in axes:
            if joined.setdefault(axis.name, axis) != axis:
                raise fail(f"layouts differ: {joined[axis.name]}, but {axis}. Pass one through shared memory.")
    if ordered and len(joined) > len(ordered[0]):
        check_disjoint(joined.values())
    return tuple(joined.values())


def check_disjoint(axes: Iterable[Axis]) -> None:
    """Refuse axes whose digits claim the same lanes or planes."""
    axes = tuple(axes)
    for owner in (Owner.LANE, Owner.PLANE):
        reached = 1
        for digit in sorted((d for axis in axes for d in axis.owned_by(owner)), key=lambda d: d.step):
            if digit.step % reached:
                raise fail(f"these axes claim the same {owner.value}s: {'; '.join(map(str, axes))}.")
            reached = digit.step * digit.size


def _rank(dtype: DType) -> int:
    return 2 if dtype.is_float else 1 if dtype.is_integer else 0


def _common(a: DType, b: DType) -> DType:
    if a is b:
        return a
    if _rank(a) != _rank(b):
        return max(a, b, key=_rank)
    if a.bytes != b.bytes:
        return max(a, b, key=lambda dtype: dtype.bytes)
    return DType.float32 if a.is_float else DType.int16 if a.bytes == 1 else DType.int64


def promote(operands: Sequence[Operand]) -> DType:
    """The type of a result. As in torch, a Python number matters only when it is of a higher kind."""
    strong: DType | None = None
    weak = DType.bool
    for operand in operands:
        if isinstance(operand, Node):
            strong = operand.dtype if strong is None else _common(strong, operand.dtype)
        elif not isinstance(operand, bool):
            whole = DType.int32 if -(2**31) <= operand < 2**31 else DType.int64
            weak = _common(weak, DType.float32 if isinstance(operand, float) else whole)
    if strong is DType.int32 and weak is DType.int64:
        return weak
    if strong is not None and _rank(weak) <= _rank(strong):
        return strong
    return DType.int64 if weak is DType.int32 and current().narrowing else weak


def cast(operand: Operand, dtype: DType) -> Node:
    """Convert; narrow types go by way of the type that they are computed in."""
    if not isinstance(operand, Node):
        return constant(operand, dtype)
    if operand.dtype is dtype:
        return operand
    if dtype.float8 or operand.dtype.float8:
        return _round_to_float8(operand, dtype)
    for narrow, other in ((operand.dtype, dtype), (dtype, operand.dtype)):
        if narrow in _COMPUTED_AS and other is not _COMPUTED_AS[narrow]:
            return cast(cast(operand, _COMPUTED_AS[narrow]), dtype)
    if operand.op == "const":
        return constant(operand.attrs["value"], dtype)
    if operand.op == "cast" and operand.args[0].op == "const":
        return constant(operand.args[0].attrs["value"], dtype)
    if operand.dtype is DType.int64 and current().narrowing:
        return current().narrowing.convert(operand, dtype)
    return current().emit("cast", [operand], dtype, operand.axes)


def _round_to_float8(operand: Node, dtype: DType) -> Node:
    target = current().kernel.target
    if operand.dtype.float8 or not target.multiplies(dtype):
        raise fail(
            f"{target} cannot convert {operand.dtype} to {dtype}. A kernel rounds only to the 8-bit floats that its "
            "matrix instructions take, and then only moves and multiplies them."
        )
    return current().emit("cast", [cast(operand, DType.float32)], dtype, operand.axes)


def build(op: str, *operands: Operand) -> Node:
    """Apply an operation as torch would."""
    chosen = operands[1:] if op == "select" else operands
    dtype = promote(chosen)
    if dtype.float8:
        raise fail(f"there is no arithmetic on {dtype}; it is only moved and multiplied.")
    if (op == "div" or op in ir.FLOAT_FUNCTIONS) and not dtype.is_float:
        dtype = DType.float32
    if op in _BITWISE and dtype.is_float:
        raise fail(f"&, |, ^, ~ and shifts take booleans or integers, not {dtype}. Put comparisons in parentheses.")
    if dtype is DType.bool and op not in ("and", "or", "xor", "not", "select", "eq", "ne"):
        if op in ("sub", "neg"):
            raise fail("booleans cannot be subtracted or negated. Use ^ or ~, or convert them first.")
        op, dtype = (_ON_BOOL[op], dtype) if op in _ON_BOOL else (op, DType.int32)
    computed = computed_as(dtype)
    for x in chosen:
        # A hash's constant may use the sign bit, since it is only its bits that matter.
        if type(x) is int and x >= 2**63 and dtype.is_integer and op not in ("add", "sub", "mul", "and", "or", "xor"):
            raise _too_large(x, dtype)
    # torch rounds a Python number to a narrow float type before it compares, but not before it multiplies.
    rounds = op in ir.COMPARISONS and dtype.is_float
    args = [cast(cast(x, dtype) if rounds or isinstance(x, Node) else x, computed) for x in chosen]
    if op == "select":
        args.insert(0, cast(operands[0], DType.bool))
    if op in ("floordiv", "mod") and dtype.is_integer and current().narrowing:
        current().narrowing.check_divisor(args[1])
    if op in ir.COMPARISONS:
        return make(op, args, DType.bool)
    return cast(_shift(op, *args) if op in ("shl", "shr") else make(op, args, computed), dtype)


def _shift(op: str, value: Node, count: Node) -> Node:
    """As in torch, a count out of range shifts every bit out; hardware would take it modulo the width."""
    dtype, last = value.dtype, 8 * value.dtype.bytes - 1
    within = build("and", build("le", 0, count), build("le", count, last))
    shifted = make(op, [value, build("select", within, count, last)], dtype)
    return shifted if op == "shr" and dtype is not DType.uint32 else build("select", within, shifted, 0)


def make(op: str, args: Sequence[Node], dtype: DType) -> Node:
    """An operation on operands that already have its types."""
    if all(arg.op == "const" for arg in args):
        values = [evaluate.convert(arg.attrs["value"], arg.dtype) for arg in args]
        return constant(evaluate.apply(op, dtype, values).item(), dtype)
    if op in ("add", "mul", "and", "or") and (args[0].op == "const" or len(args[0].axes) < len(args[1].axes)):
        args = args[::-1] if args[1].op != "const" else args
    folded = _fold(op, args, dtype) or (_fuse(op, args, dtype) if dtype.is_float else None)
    if not folded and args[-1].dtype in (DType.int32, DType.int64) and current().narrowing:
        return current().narrowing.emit(op, args, dtype)
    return folded or current().emit(op, args, dtype, join_axes(arg.axes for arg in args))


def _fold(op: str, args: Sequence[Node], dtype: DType) -> Node | None:
    """Rewrites that change no result."""
    a, b = args[0], args[-1]
    value = b.attrs["value"] if b.op == "const" else None
    if op == "select":
        return args[1 if a.attrs["value"] else 2] if a.op == "const" else b if b is args[1] else None
    if (op in ("add", "sub") and value == 0) or (op in ("mul", "div") and value == 1):
        return a
    if dtype is DType.bool and op in ("and", "or") and value is not None:
        return a if value == (op == "and") else b
    if op == "not" and a.op == "not":
        return a.args[0]
    if not a.dtype.is_integer:
        return None
    if op in ("lt", "le"):
        margin = op == "lt"
        if a.high + margin <= b.low or a.low + margin > b.high:
            return constant(a.high + margin <= b.low, dtype)
    if op in ("min", "max") and (a.high <= b.low or b.high <= a.low):
        return a if (a.high <= b.low) == (op == "min") else b
    if (op == "floordiv" and value == 1) or (op == "mod" and a.low >= 0 and a.high < b.low):
        return a
    if op == "floordiv" and a.low >= 0 and a.high < b.low:
        return constant(0, dtype)
    if (op == "mod" and value == 1) or (op == "mul" and value == 0) or (op == "sub" and a is b):
        return constant(0, dtype)
    return None


def _fuse(op: str, args: Sequence[Node], dtype: DType) -> Node | None:
    """Rewrites that move the last bit, and so apply only to loose values."""
    a, b = args[0], args[-1]
    if not (a.loose or b.loose):
        return None
    if op == "div" and a.axes and not b.axes and not b.loose and (b.op != "const" or 1e-30 < abs(b.low) < 1e30):
        return make("mul", [a, make("div", [constant(1, dtype), b], dtype)], dtype)
    if op == "mul" and a.op == "mul" and a.axes and not b.axes and not a.args[1].axes:
        joint = make("mul", [a.args[1], b], dtype)
        if joint.op != "const" or 1e-30 < abs(joint.low) < math.inf:
            return make("mul", [a.args[0], joint], dtype)
    if op in ("add", "sub"):
        for product, other in ((b, a), (a, b)):
            if product.op == "mul" and len(product.axes) >= len(other.axes) and (product.loose or other.op != "mul"):
                x, y = product.args
                if op == "sub" and product is a:
                    other = make("neg", [other], dtype)
                elif op == "sub":
                    y = make("neg", [y], dtype)
                return make("fma", [x, y, other], dtype)
    return None
