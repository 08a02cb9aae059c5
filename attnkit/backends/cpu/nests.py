"""Writes one loop nest of elementwise operations, accesses and reductions."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

from attnkit.backends.cpu import elementwise, job
from attnkit.backends.cpu.code import INT32, Cell, Value
from attnkit.backends.cpu.frame import Frame
from attnkit.backends.cpu.lanes import any_lane, exchange
from attnkit.backends.cpu.patterns import ACCESSES, Pattern, has_lanes, pattern, written
from attnkit.backends.cpu.point import Point
from attnkit.backends.cpu.schedule import reduced_axes
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.layout import Axis, Owner, lane
from attnkit.targets import DType

_UNROLLED_INSTRUCTIONS = 96
MOST_UNROLLED = 4


def write_nest(frame: Frame, nodes: Sequence[Node], axes: frozenset[Axis]) -> None:
    """Write nodes that all run over the registers of these axes."""
    code, order = frame.code, frame.plan.ordered(axes)
    start = Point(frame, _across(frame, nodes, order))
    order.sort(key=(reduced_axes(nodes) or frame.plan.along(nodes)).__contains__)
    flags = {
        node: Cell(code.constant(frame.type_of(node.args[0], start.across), 0))
        for node in nodes
        if node.op in ("any", "check")
    }
    with locked(frame, nodes), start.loops(order[:-1]) as outer:
        if order:
            _write_inner_loop(outer, nodes, order[-1], flags)
        else:
            for node in nodes:
                _write_or_flag(outer, node, flags)
    for node, flag in flags.items():
        if node.op == "any":
            start.define(node, any_lane(flag.get()))
        else:
            _report(frame, node.attrs["message"], any_lane(flag.get()))


def write_node(point: Point, node: Node) -> None:
    """Write one register's worth of a node that carries nothing from one register to the next."""
    match node.op:
        case "assign":
            point.write(node.args[0], point.value(node.args[1]))
        case "store":
            point.locate(node).store(point.value(node.args[-1]))
        case "atomic_add":
            point.locate(node).masked(*originals(point.frame, node)).add(point.value(node.args[-1]))
        case "touch":
            pass
        case "reduce":
            _finish_reduction(point, node, point.value(node.args[0]))
        case _:
            point.define(node, point.compute(node))


@contextlib.contextmanager
def locked(frame: Frame, nodes: Sequence[Node]) -> Iterator[None]:
    """Hold the launch's lock if the nodes add atomically. A lock a tile costs far less than an atomic an element."""
    if not any(node.op == "atomic_add" and isinstance(node.attrs["place"].memory, ir.TensorSpec) for node in nodes):
        yield
        return
    code, lock = frame.code, frame.field(job.LOCK)
    with code.repeat_while(lambda: code.emit(INT32, f"atomicrmw xchg {lock}, i32 1 acquire").differs(0)):
        with code.repeat_while(lambda: code.emit(INT32, f"load atomic i32, {lock} monotonic, align 4").differs(0)):
            code.call(INT32, "sched_yield")
    yield
    code.line(f"store atomic i32 0, {lock} release, align 4")


def originals(frame: Frame, node: Node) -> tuple[Value, ...]:
    """A mask of the lanes that hold no copy of another's element, if any lane does."""
    digits = [digit for axis in node.axes for digit in axis.owned_by(Owner.LANE)]
    told_apart = sum((digit.size - 1) * digit.step for digit in digits)
    if not digits or told_apart == frame.lanes - 1:
        return ()
    return (frame.code.vector("i1", [not each & ~told_apart for each in range(frame.lanes)]),)


def _across(frame: Frame, nodes: Sequence[Node], order: Sequence[Axis]) -> Axis | None:
    scalar = not any(has_lanes(each.axes) for node in nodes for each in (node, *node.args))
    return order[-1] if order and scalar and order[-1].size % frame.lanes == 0 else None


def _write_inner_loop(outer: Point, nodes: Sequence[Node], axis: Axis, flags: dict[Node, Cell]) -> None:
    frame, step = outer.frame, outer.step(axis)
    for node in nodes:
        for arg in node.args:
            if arg.op != "variable" and axis not in arg.axes:
                outer.value(arg)
    turns = frame.grain(axis) // step
    limit = min(MOST_UNROLLED, max(1, _UNROLLED_INSTRUCTIONS // sum(_cost(outer, node) for node in nodes)))
    paired = {node for node in nodes if frame.plan.paired.get(written(node)) == axis}
    least = 2 if paired else 1
    unroll = max(count for count in range(least, max(limit, least) + 1, least) if turns % count == 0)
    # Each unrolled copy has its own accumulator, so that none waits for another.
    totals = {
        node: [Cell(_identity(outer, node)) for _ in range(unroll)]
        for node in nodes
        if node.op == "reduce" and node.attrs["axis"] == axis
    }
    with frame.code.loop(0, frame.registers(axis), step * unroll) as first:
        frame.prefetch_for(unroll * sum(frame.noted.get(node, 0) for node in nodes))
        points = outer.inside({}).neighbours(axis, first, unroll)
        for node in nodes:
            for copy, point in enumerate(points):
                if node in paired:
                    if copy % 2:
                        points[copy - 1].write_pair(node, point)
                elif node in totals:
                    total = totals[node][copy]
                    total.set(_combine(node, point.value(node.args[0]), total.get()))
                else:
                    _write_or_flag(point, node, flags)
    for node, cells in totals.items():
        _finish_reduction(outer, node, functools.reduce(functools.partial(_combine, node), map(Cell.get, cells)))


def _write_or_flag(point: Point, node: Node, flags: dict[Node, Cell]) -> None:
    if node in flags:
        condition = point.value(node.args[0])
        flags[node].set(flags[node].get() | (condition if node.op == "any" else ~condition))
    else:
        write_node(point, node)


def _finish_reduction(point: Point, node: Node, folded: Value) -> None:
    frame, axis = point.frame, node.attrs["axis"]
    kept = [digit for each in node.axes if each.name == axis.name for digit in each.digits]
    digits = [lane(frame.lanes)] if axis == point.across else [] if kept else list(axis.owned_by(Owner.LANE))
    if digits:
        folded = exchange(folded.splat(frame.lanes), digits, functools.partial(_combine, node))
    point.define(node, folded if frame.type_of(node, point.across).lanes > 1 else folded.lane(0))


def _combine(node: Node, a: Value, b: Value) -> Value:
    return elementwise.combine(node.attrs["kind"], node.dtype, a, b)


def _identity(point: Point, node: Node) -> Value:
    dtype, half = node.dtype, 1 << 8 * node.dtype.bytes - 1
    least, most = (-math.inf, math.inf) if dtype.is_float else (0, -1) if dtype is DType.uint32 else (-half, half - 1)
    held = point.frame.type_of(node.args[0], point.across)
    return point.frame.code.constant(held, {"sum": 0, "max": least, "min": most}[node.attrs["kind"]])


def _cost(point: Point, node: Node) -> int:
    """Roughly how many instructions a node takes."""
    if node.op in ACCESSES:
        return 64 if pattern(node.attrs["place"], point.frame.lanes, point.across) is Pattern.SCATTERED else 4
    return 14 if node.op == "exp2" else 32 if node.op in ir.FLOAT_FUNCTIONS else 1


def _report(frame: Frame, message: str, failed: Value) -> None:
    frame.checks.append(message)
    with frame.code.when(failed, rare=True):
        frame.code.line(f"cmpxchg {frame.field(job.STATUS)}, i32 0, i32 {len(frame.checks)} monotonic monotonic")
