"""Matrix products, as blocks of accumulators that stay in vector registers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from attnkit.backends.cpu.code import Cell, Type, Value
from attnkit.backends.cpu.frame import Frame
from attnkit.backends.cpu.lanes import exchange, sum_each
from attnkit.backends.cpu.patterns import has_lanes
from attnkit.backends.cpu.point import Point
from attnkit.dsl.ir import Node
from attnkit.layout import Axis, Owner

_IN_FLIGHT = 8
"""Multiply-adds that must be independent to keep a core busy: two a cycle, for four cycles."""
_UNROLLED_MULTIPLIES = 32


def write_product(frame: Frame, node: Node) -> None:
    """Write `variable (+)= a · b`."""
    product = node.attrs["product"]
    slow, fast = frame.plan.ordered([product.m, product.n])
    held = Type.of(node.dtype, frame.lanes if has_lanes([slow, fast, product.k]) else 1)
    width = -(-held.lanes * held.bits // (8 * frame.processor.vector_bytes))
    registers = frame.processor.vector_registers // width
    shape = functools.partial(block_shape, slow.registers, registers=registers, whole_vectors=has_lanes([product.k]))
    # The outer loop runs along the lanes, so that the larger operand's panel is reused from the nearest cache.
    for column, column_count in frame.blocks(fast, shape(fast.registers)[1]):
        across = [column + each for each in range(column_count)]
        for row, row_count in frame.blocks(slow, shape(column_count)[0]):
            down = [row + each for each in range(row_count)]
            start = Point(frame)
            _write_block(node, held, [[start.at({slow: i, fast: j}) for j in across] for i in down], slow, fast)


@functools.cache
def block_shape(rows: int, columns: int, registers: int, *, whole_vectors: bool) -> tuple[int, int]:
    """The block that covers a result in the least time. With `whole_vectors`, each side is a power of two."""

    def time(shape: tuple[int, int]) -> tuple[int, int]:
        blocks = [(i, j, m * n) for i, m in _cover(rows, shape[0]) for j, n in _cover(columns, shape[1])]
        return sum(max(i * j, i + j, _IN_FLIGHT) * n for i, j, n in blocks), sum((i + j) * n for i, j, n in blocks)

    def sides(size: int) -> list[int]:
        return [side for side in range(1, min(size, _IN_FLIGHT) + 1) if not whole_vectors or side & side - 1 == 0]

    # The shorter side's operands are held too, while the other's pass through one register.
    return min(((i, j) for i in sides(rows) for j in sides(columns) if i * j + min(i, j) < max(registers, 3)), key=time)


def _cover(size: int, side: int) -> list[tuple[int, int]]:
    return [(side, size // side), *([(size % side, 1)] if size % side else [])]


def _write_block(node: Node, held: Type, block: Sequence[Sequence[Point]], slow: Axis, fast: Axis) -> None:
    product, frame = node.attrs["product"], block[0][0].frame
    code, operands = frame.code, {product.m: node.args[1], product.n: node.args[2]}
    # Starting from zero, not from the variable, keeps rounding error from growing with the number of tiles.
    sums = {(i, j): Cell(code.constant(held, 0)) for i, row in enumerate(block) for j in range(len(row))}
    order = sorted(sums, key=operator.itemgetter(0 if len(block) >= len(block[0]) else 1))
    depth = frame.grain(product.k)
    unroll = max(n for n in (1, 2, 4) if depth % n == 0 and (n == 1 or n * len(sums) <= _UNROLLED_MULTIPLIES))
    with frame.busy_loop(product.k, unroll, unroll * len(sums) / 2) as first:
        body = Point(frame)
        for k in [first + each for each in range(unroll)]:
            for i, j in order:
                point = body.at({**block[i][j].registers, product.k: k})
                a, b, total = point.value(operands[slow]), point.value(operands[fast]), sums[i, j].get()
                sums[i, j].set(code.intrinsic("fmuladd", a, b, total) if held.is_float else a * b + total)
    if product.k.size == product.k.registers * frame.lanes and fast.registers > 1:
        _write_lane_sums(node, block, [cell.get() for cell in sums.values()])
        return
    variable = node.args[0]
    for (i, j), cell in sums.items():
        total = exchange(cell.get(), product.k.owned_by(Owner.LANE), operator.add)
        total = total if has_lanes(variable.axes) else total.lane(0)
        block[i][j].write(variable, block[i][j].read(variable) + total if product.accumulate else total)


def _write_lane_sums(node: Node, block: Sequence[Sequence[Point]], vectors: Sequence[Value]) -> None:
    """Every lane ran along the summed axis, so each row of the block is a run of scalars."""
    frame, columns = block[0][0].frame, len(block[0])
    code, storage = frame.code, frame.storage(node.args[0])
    totals = [sum_each(vectors[first : first + frame.lanes]) for first in range(0, len(vectors), frame.lanes)]
    position = 0
    for row in block:
        column = 0
        while column < columns:
            vector, lane = divmod(position, frame.lanes)
            count = min(columns - column, frame.lanes - lane)
            run = totals[vector].shuffle(range(lane, lane + count))
            pointer = frame.address(storage, row[column].registers)
            code.store(code.load(run.type, pointer) + run if node.attrs["product"].accumulate else run, pointer)
            column, position = column + count, position + count
