"""Reductions, scans and votes, which fold registers and then exchange between lanes."""

from __future__ import annotations

import functools
from collections.abc import Callable

from attnkit.backends.gpu.dialect import C_TYPES
from attnkit.backends.gpu.indices import Counter, Index, each_register, shifted
from attnkit.backends.gpu.storage import Storage
from attnkit.backends.gpu.values import Values
from attnkit.dsl.ir import Node
from attnkit.dsl.lines import lane_bits
from attnkit.layout import Axis, Owner, register
from attnkit.targets import DType

_CHAINS = 4


def _by_words(dtype: DType, value: str, move: Callable[[str], str]) -> str:
    if dtype.is_float:
        return f"ak_float({move(f'ak_bits({value})')})"
    if dtype.bytes == 8:
        return f"((i64){move(f'(u32)({value} >> 32)')} << 32 | {move(f'(u32){value}')})"
    return f"({C_TYPES[dtype]}){move(f'(u32){value}')}"


def other_lane(values: Values, dtype: DType, value: str, bit: int) -> str:
    """The value in the lane whose index differs in this bit."""
    return _by_words(dtype, value, lambda word: values.dialect.exchange(word, bit))


def from_lane(values: Values, dtype: DType, value: str, lane: str) -> str:
    """The value in some lane, counted modulo their number."""
    return _by_words(dtype, value, lambda word: values.dialect.fetch(word, lane))


def _combine(values: Values, kind: str, dtype: DType, a: str, b: str) -> str:
    if kind == "sum":
        return f"{a} + {b}"
    if dtype.is_float:
        return values.dialect.function(kind, [a, b], loose=True, rough=False)
    return values.integer_function(kind, dtype, [a, b])


def across_lanes(values: Values, kind: str, storage: Storage, axis: Axis) -> None:
    """Combine an array with those of the other lanes along an axis, leaving the result in all of them."""
    target = values.kernel.target
    lanes = axis.without(Owner.REGISTER, Owner.PLANE).size
    repeated = lanes > 1 and kind != "sum" and not any(each.owned_by(Owner.LANE) for each in storage.axes)
    if target.vendor == "nvidia" and storage.dtype is DType.int32 and (lanes == target.plane_size or repeated):
        # One instruction, and the compiler knows that every lane has the same result.
        with each_register(values.code, storage.axes) as index:
            entry = storage.entry(index)
            values.code.line(f"{entry} = __reduce_{'add' if kind == 'sum' else kind}_sync(~0u, {entry});")
        return
    for bit in lane_bits(axis.digits):
        with each_register(values.code, storage.axes) as index:
            entry = storage.entry(index)
            other = other_lane(values, storage.dtype, entry, bit)
            values.code.line(f"{entry} = {_combine(values, kind, storage.dtype, entry, other)};")


def _fused_sum(values: Values, node: Node, index: Index, is_first: str, entry: str) -> str | None:
    """A sum with one more addend, where the instruction that makes it can add it too."""
    nvidia = values.kernel.target.vendor == "nvidia"
    if node.dtype is not DType.float32 or node not in values.placement.inlined:
        return None
    if nvidia and node.op == "mul" and node.loose and values.kernel.half_precision:
        return f"fmaf({', '.join(values.element(arg, index) for arg in node.args)}, ({is_first} ? 0.0f : {entry}))"
    zeros = [arg.op == "const" and arg.attrs["value"] == 0 for arg in node.args[1:]]
    by_condition = node.op == "select" and (node.args[0].op == "expand" or (nvidia and not node.args[0].static))
    if not (by_condition and any(zeros)):
        return None
    counts, term = (values.element(node.args[place], index) for place in (0, 1 + zeros[0]))
    zero = node.args[2 - zeros[0]].attrs["value"]  # its sign is that of a sum of nothing
    return values.dialect.add_if("!" * zeros[0] + counts, f"({is_first} ? {zero:.1f}f : {entry})", term)


def reduce(values: Values, node: Node) -> None:
    source, axis, kind = node.args[0], node.attrs["axis"], node.attrs["kind"]
    storage = values.allocate(node)
    values.code.line(storage.declaration())
    # One long chain of comparisons would wait on itself where few planes share a processor.
    in_chains = (
        kind != "sum"
        and node.dtype.is_float
        and values.kernel.target.vendor == "nvidia"
        and len(values.code.registers(axis)) % (4 * _CHAINS) == 0
    )
    run = _CHAINS if in_chains else 1
    with each_register(values.code, source.axes, {axis.name: run}) as index:
        entry, value = storage.entry({**index, axis.name: Counter()}), values.code.fresh("term")
        is_first = f"{index[axis.name]} == 0"
        following = _fused_sum(values, source, index, is_first, entry) if kind == "sum" else None
        if following is None:
            terms = [values.element(source, each) for each in shifted(index, axis, run)]
            term = functools.reduce(functools.partial(_combine, values, kind, node.dtype), terms)
            values.code.line(f"const {C_TYPES[node.dtype]} {value} = {term};")
            following = f"{is_first} ? {value} : {_combine(values, kind, node.dtype, entry, value)}"
        values.code.line(f"{entry} = {following};")
    if not any(each.name == axis.name and each.owned_by(Owner.LANE) for each in node.axes):
        across_lanes(values, kind, storage, axis)
    if not node.axes and node.dtype is DType.int32 and values.dialect.buffer_flags:
        # Or AMD's compiler takes all that follows from it, such as a page's number, to differ between lanes.
        values.code.line(f"{storage.name} = {values.dialect.uniform(storage.name)};")


def vote(values: Values, node: Node) -> None:
    name = values.allocate(node).name
    values.code.line(f"bool {name} = false;")
    with each_register(values.code, node.args[0].axes) as index:
        values.code.line(f"{name} |= {values.element(node.args[0], index)};")
    values.code.line(f"{name} = {values.dialect.any(name)};")


def scan(values: Values, node: Node) -> None:
    """Digit by digit from the least: each run adds the totals of the runs before it, and totals merge."""
    code, axis, reverse = values.code, node.attrs["axis"], node.attrs["reverse"]
    result = values.allocate(node)
    totals = Storage(code.fresh("totals"), node.dtype, node.axes)
    code.line(result.declaration(zeroed=True))
    code.line(totals.declaration())
    values.fill(totals, node.args[0])
    others, kind, run = [each for each in node.axes if each != axis], C_TYPES[node.dtype], 1
    for digit in axis.digits:
        span = run * digit.size if digit.owner is Owner.REGISTER else run
        groups = Axis(axis.name, [register(axis.registers)])
        with each_register(code, [*others, groups], {axis.name: span}) as index:

            def at(storage: Storage, offset: int, index: dict[str, Counter] = dict(index)) -> str:  # noqa: B006
                return storage.entry({**index, axis.name: index[axis.name].plus(offset)})

            if digit.owner is Owner.REGISTER:
                before = code.fresh("before")
                code.line(f"{kind} {before} = 0;")
                for start in range(0, span, run)[:: -1 if reverse else 1]:
                    adds = " ".join(f"{at(result, start + each)} += {before};" for each in range(run))
                    code.line(f"{adds} {before} += {at(totals, start)};")
                code.line(f"{at(totals, 0)} = {before};")
            for bit in lane_bits((digit,)):
                other = code.fresh("other")
                code.line(f"const {kind} {other} = {other_lane(values, node.dtype, at(totals, 0), bit)};")
                adds = " ".join(f"{at(result, each)} += {other};" for each in range(run))
                code.line(f"if ((lane & {bit}) {'==' if reverse else '!='} 0) {{ {adds} }}")
                code.line(f"{at(totals, 0)} += {other};")
        run = span
