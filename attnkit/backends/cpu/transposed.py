"""Accesses whose lanes run down the rows of memory: each lane's row moves as a vector, and blocks are transposed."""

import functools
import math
from collections.abc import Sequence

from attnkit.backends.cpu.backlog import COPY_CYCLES
from attnkit.backends.cpu.code import Index, Type, Value
from attnkit.backends.cpu.frame import Frame
from attnkit.backends.cpu.lanes import concatenate, every_lane, transpose, unpack
from attnkit.backends.cpu.memory import Location
from attnkit.backends.cpu.nests import locked, originals, write_node
from attnkit.backends.cpu.patterns import Pattern, lane_offsets, pattern, space, split
from attnkit.backends.cpu.place import Place
from attnkit.backends.cpu.point import Point
from attnkit.dsl.ir import Node, TensorSpec
from attnkit.layout import Axis

_GATHERED = 4


def write_transposed(frame: Frame, node: Node) -> None:
    """Write a load, store or atomic addition that the plan found to be transposed."""
    code, axis, lanes = frame.code, frame.plan.transposed[node], frame.lanes
    along = split(node.attrs["place"], axis)[1]
    contiguous = pattern(along, lanes, axis) is Pattern.CONTIGUOUS
    # A shuffle moves a pair of 16-bit elements as quickly as one.
    in_pairs = contiguous and node.dtype.bytes == 2 and node.op != "atomic_add" and frame.grain(axis) % (2 * lanes) == 0
    others = frame.plan.ordered(space(node) - {axis})
    if in_pairs and node.op == "store":
        _store_pairs(frame, node, others)
        return
    with locked(frame, [node]), Point(frame).loops(others) as outer:
        for first, count in frame.blocks(axis, lanes * (1 + in_pairs)):
            as_block = functools.partial(_write_block, outer, node, first, count)
            if contiguous:
                as_block()
                continue
            offsets = code.index(Point(frame, axis, {**outer.registers, axis: first}).offset(along, first_lane=False))
            columns = code.vector("i64", range(lanes))
            consecutive = every_lane(offsets.equals(offsets.lane(0) + columns) | (columns >= count))
            code.either(consecutive, as_block, functools.partial(_write_columns, outer, node, first, count))


def _write_columns(outer: Point, node: Node, first: Index, count: int) -> None:
    with outer.frame.code.loop(0, count) as column:
        write_node(outer.inside({outer.frame.plan.transposed[node]: first + column}), node)


def _write_block(outer: Point, node: Node, first: Index, count: int) -> None:
    block, axis, lanes = outer.inside({}), outer.frame.plan.transposed[node], outer.frame.lanes
    rows = _rows(block, node, node.attrs["place"], first, count)
    if ahead := node.attrs.get("ahead"):
        for row in _rows(block, node, ahead, first, count):
            outer.frame.code.prefetch(row.pointer)
    points = [block.at({axis: first + column}) for column in range(count)]
    if count > lanes:
        _load_pairs(node, rows, points)
        return
    if node.op == "load":
        for point, column in zip(points, transpose([row.load() for row in rows]), strict=False):
            point.define(node, column)
        return
    columns = [point.value(node.args[-1]).splat(lanes) for point in points]
    for row, value in zip(rows, transpose(columns + columns[-1:] * (lanes - count)), strict=True):
        if node.op == "store":
            row.store(value)
        else:
            row.add(value)


def _store_pairs(frame: Frame, node: Node, others: Sequence[Axis]) -> None:
    """A strip is first gathered whole, so that whatever it is loaded from is read in order."""
    code, axis, lanes = frame.code, frame.plan.transposed[node], frame.lanes
    held, strip = Type("i32", lanes), frame.temporary(4 * lanes * lanes * math.prod(x.registers for x in others))

    def slot(point: Point, pair: Index) -> Value:
        block: Index = 0
        for each in others:
            block = block * each.registers + point.registers[each]
        return strip.advanced(str(held), block * lanes + pair)

    with code.loop(0, frame.registers(axis), 2 * lanes) as first:
        with code.loop(0, lanes) as pair, Point(frame).loops(others[:-1]) as outer:
            for even in outer.inside({axis: first + 2 * pair}).unrolled(others[-1:], _GATHERED):
                odd = even.at({axis: even.registers[axis] + 1})
                code.store(even.pair(node.args[-1], odd, axis), slot(even, pair))
        with Point(frame).loops(others) as outer:
            rows = _rows(outer, node, node.attrs["place"], first, 2 * lanes)
            frame.prefetch_for(COPY_CYCLES * 2 * lanes)
            columns = [code.load(held, slot(outer, pair)) for pair in range(lanes)]
            for row, pairs in zip(rows, transpose(columns), strict=True):
                row.store(pairs.viewed(Type("i16", 2 * lanes)))


def _load_pairs(node: Node, rows: Sequence[Location], points: Sequence[Point]) -> None:
    frame, neighbours = points[0].frame, list(zip(points[::2], points[1::2], strict=True))
    axis, lanes = frame.plan.transposed[node], frame.lanes
    for both, pairs in zip(neighbours, transpose([row.load().viewed(Type("i32", lanes)) for row in rows]), strict=True):
        if frame.plan.paired.get(node) == axis:
            both[0].store_pair(node, pairs)
        else:
            for half, point in enumerate(both):
                point.define(node, unpack(pairs, half))


def _rows(point: Point, node: Node, place: Place, first: Index, count: int) -> list[Location]:
    """Where each lane finds `count` columns."""
    frame, lanes, axis = point.frame, point.frame.lanes, point.frame.plan.transposed[node]
    down, along = split(place, axis)
    across = Point(frame, axis, {**point.registers, axis: first})
    parts = [across, *(across.at({axis: first + each}) for each in range(lanes, count, lanes))]
    column_masks = [concatenate([part.value(mask).splat(lanes) for part in parts]) for mask in along.masks]
    if count < lanes:
        column_masks.append(frame.code.vector("i1", [column < count for column in range(lanes)]))
    row_masks = [*map(point.value, down.masks), *(originals(frame, node) if node.op == "atomic_add" else ())]
    element = Type.of(node.dtype).element
    base = frame.base(down.memory).advanced(element, across.offset(along, first_lane=True))
    harmless = frame.zeros if node.op == "load" else frame.discard
    if not row_masks and (apart := lane_offsets(down, lanes)) is not None:
        base = base.advanced(element, point.offset(down, first_lane=True))
        pointers = [base.advanced(element, each) for each in apart.tolist()]
    else:
        spread = base.advanced(element, point.offset(down, first_lane=False)).splat(lanes)
        for mask in row_masks:
            spread = mask.select(spread, harmless)
        pointers = [spread.lane(lane) for lane in range(lanes)]
    if node.op != "load" and isinstance(place.memory, TensorSpec):
        for each in pointers:  # stores would wait for their lines one after another
            frame.code.prefetch(each)
    return [Location(frame, node.dtype, each, max(count, lanes), tuple(column_masks)) for each in pointers]
