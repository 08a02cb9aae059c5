"""Running sums."""

import operator

from attnkit.backends.cpu.code import Cell, Index
from attnkit.backends.cpu.frame import Frame
from attnkit.backends.cpu.lanes import exchange
from attnkit.backends.cpu.patterns import space
from attnkit.backends.cpu.point import Point
from attnkit.dsl.ir import Node
from attnkit.layout import Axis, Owner


def write_scan(frame: Frame, node: Node) -> None:
    """Walk the axis one coordinate at a time, carrying the sum."""
    code, axis = frame.code, node.attrs["axis"]
    digits, zero = axis.owned_by(Owner.LANE), code.constant(frame.type_of(node), 0)
    if not space(node):
        frame.cells[node] = Cell(zero)
    with Point(frame).loops(frame.plan.ordered(space(node) - {axis})) as outer:
        carried = Cell(zero)
        size = frame.registers(axis) * (axis.size // axis.registers)
        with code.loop(0, size) as turn:
            register, lane = _holder(axis, size - 1 - turn if node.attrs["reverse"] else turn)
            point = outer.inside({axis: register})
            term, result = point.value(node.args[0]), carried.get()
            if digits:
                told_apart = sum((digit.size - 1) * digit.step for digit in digits)
                holds = code.vector("i64", [each & told_apart for each in range(frame.lanes)]).equals(lane)
                term = exchange(holds.select(term, 0), digits, operator.add)
                result = holds.select(result, point.read(node))
            point.write(node, result)
            carried.set(carried.get() + term)
    if not space(node):
        frame.singles[node] = frame.cells[node].get()


def _holder(axis: Axis, coordinate: Index) -> tuple[Index, Index]:
    """The register and the first lane that hold a coordinate."""
    register: Index = 0
    lane: Index = 0
    below = 1
    for digit, stride in axis.strides():
        count = coordinate // stride % digit.size
        if digit.owner is Owner.LANE:
            lane += count * digit.step
        else:
            register += count * below
            below *= digit.size
    return register, lane
