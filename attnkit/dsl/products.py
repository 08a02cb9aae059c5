"""Matrix products."""

from __future__ import annotations

import numpy as np

from attnkit.dsl import ir
from attnkit.dsl.builder import current, fail
from attnkit.dsl.control import Variable
from attnkit.dsl.shared import Shared
from attnkit.dsl.tile import Tile
from attnkit.layout import Axis, Digit, Owner
from attnkit.targets import DType, MatrixInstruction


class Pending:
    """A product that may still be running. Waiting costs nothing where products are synchronous."""

    def __init__(self, node: ir.Node, result: Variable) -> None:
        self._node, self._result = node, result

    @property
    def finished(self) -> bool:
        """Whether the code traced so far has waited for it, or for a later product."""
        return self._node not in current().in_flight

    def wait(self) -> Tile:
        """The result."""
        builder = current()
        if not self.finished:
            count = builder.in_flight.index(self._node) + 1
            done, builder.in_flight = builder.in_flight[:count], builder.in_flight[count:]
            builder.emit("product_wait", [node.args[0] for node in done], pending=len(builder.in_flight))
        return self._result.get()


def product(
    into: Variable,
    a: Tile | Shared,
    b: Tile | Shared,
    *,
    over: Axis,
    accumulate: bool = True,
    instruction: MatrixInstruction | None = None,
) -> Pending:
    """`into (+)= Σ a · b` over an axis, with a matrix instruction whose A and B they are, or else by FMA.

    `over` may order its registers freely: both operands are read in that order, which permutes the sum. A shared
    operand may be longer than either of its axes, and then only its start is read.
    """
    m, n = (_free_axis(operand, into, over) for operand in (a, b))
    if m == n or over.owned_by(Owner.PLANE):
        raise fail("the operands must each supply one axis of the result, and one plane must hold the summed axis.")
    if instruction is None and (a.dtype.float8 or b.dtype.float8):
        raise fail("only a matrix instruction multiplies 8-bit floats.")
    splits = instruction is not None and instruction.asynchronous and instruction.dtype is DType.float32
    split = [isinstance(operand, Shared) and operand.layout.split for operand in (a, b)]
    if split[1] != splits or split[0] > splits:
        raise fail("a warpgroup's product of float32 needs B in a split layout, and no other product can read one.")
    expected = (m, n)
    if instruction is not None:
        _check_instruction(instruction, into, a, b, over)
        expected = (
            operand_axis(m, instruction.c_m, instruction.a_m),
            operand_axis(n, instruction.c_n, instruction.b_n),
        )
    for operand, axis in zip((a, b), expected, strict=True):
        if isinstance(operand, Tile) and set(operand.axes) != {axis, over}:
            raise fail(
                f"this product needs an operand over {axis} and {over}; got {'; '.join(map(str, operand.axes))}."
            )
    buffers = (a._buffer if isinstance(a, Shared) else None, b._buffer if isinstance(b, Shared) else None)
    args = [operand._slot if isinstance(operand, Shared) else operand._node for operand in (a, b)]
    builder = current()
    spec = ir.Product(m, n, over, buffers, instruction, accumulate)
    node = builder.emit("product", [into._node, *args], into.dtype, into.axes, product=spec)
    if instruction is not None and instruction.asynchronous:
        builder.in_flight = [*builder.in_flight, node]
    return Pending(node, into)


def operand_axis(axis: Axis, in_result: tuple[Digit, ...], in_operand: tuple[Digit, ...]) -> Axis:
    """How an instruction's operand lays out an axis of its result."""
    inner = Axis(axis.name, in_result)
    low, high = axis.split(inner.size)
    if low != inner.digits or any(digit.owner is Owner.LANE for digit in high):
        raise fail(f"the instruction leaves its result as {inner}, which {axis} does not extend.")
    return Axis(axis.name, (*in_operand, *high))


def _free_axis(operand: Tile | Shared, into: Variable, over: Axis) -> Axis:
    shape = operand.layout.shape if isinstance(operand, Shared) else {axis.name: axis.size for axis in operand.axes}
    for axis in into.axes:
        spare = shape if isinstance(operand, Shared) else {}
        if len(into.axes) == 2 and shape == {x.name: max(x.size, spare.get(x.name, 0)) for x in (axis, over)}:
            return axis
    raise fail(f"an operand of shape {shape} does not join {over.name!r} to one of the result's two axes.")


def _check_instruction(
    instruction: MatrixInstruction, into: Variable, a: Tile | Shared, b: Tile | Shared, over: Axis
) -> None:
    if (a.dtype, b.dtype, into.dtype) != (instruction.dtype, instruction.dtype, instruction.sums):
        raise fail(
            f"the instruction multiplies {instruction.dtype} into {instruction.sums}; "
            f"got {a.dtype} and {b.dtype}, into {into.dtype}."
        )
    k = Axis(over.name, instruction.k)
    permuted = over.without(Owner.REGISTER) == k.without(Owner.REGISTER) and over.registers % k.registers == 0
    # Where every lane needs all of k, an operand may instead be an earlier result, which pairs of lanes then share.
    in_runs = over.split(k.size)[0] == instruction.c_m if over.size % k.size == 0 and not permuted else False
    if not permuted and not (in_runs and not k.owned_by(Owner.LANE) and over.digits[0].owner is Owner.REGISTER):
        raise fail(f"the instruction sums over {k}, of which {over} is not a permuted multiple.")
    if instruction.asynchronous:
        if not isinstance(b, Shared):
            raise fail("an asynchronous product reads B from shared memory.")
        for operand in (a, b):
            if isinstance(operand, Shared):
                _check_memory_order(operand, k, over)


def _check_memory_order(operand: Shared, k: Axis, over: Axis) -> None:
    """The hardware walks shared memory for itself, so there the summed axis must lie in the instruction's order."""
    digits = [digit for digit in operand.layout.digits if digit.axis == over.name]
    if operand.dtype.bytes == 1 and operand.layout.digits[0].axis != over.name:
        raise fail("an asynchronous product cannot transpose bytes. Store them with the summed axis fastest.")
    register, lane = np.indices((k.registers, k.size // k.registers))
    places = sum(over.coordinate(register, lane) // digit.unit % digit.size * digit.stride for digit in digits)
    if (places != k.coordinate(register, lane) * digits[0].stride).any():
        raise fail(f"an asynchronous product reads shared memory in the order {k}, which {over} does not give there.")
