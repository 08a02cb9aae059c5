"""Products by x86's matrix instructions: AMX's tiles, and AVX-512's dot products of pairs.

Both read A as rows of scalars, and B as vectors whose every lane holds two neighbouring terms of the sum.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

from attnkit.backends.cpu.backlog import TILE_CYCLES
from attnkit.backends.cpu.code import Cell, Code, Index, Type, Value
from attnkit.backends.cpu.frame import Frame
from attnkit.backends.cpu.point import Point
from attnkit.backends.cpu.products import block_shape
from attnkit.dsl.ir import Node
from attnkit.layout import Axis

_ROWS, _ROW_BYTES, _TILES = 16, 64, 8
_SIDE = 2
"""Of a block of results, in tiles. With two tiles of each operand, that takes all eight."""
_UNROLLED_TILES = 4


def write_matrix_product(frame: Frame, node: Node) -> None:
    """Write `variable (+)= a · b`."""
    product, registers = node.attrs["product"], frame.processor.vector_registers
    amx = product.instruction.family == "amx"
    write, height = (_write_tiles, _ROWS) if amx else (_write_dots, 1)

    def shape(columns: int) -> tuple[int, int]:
        return (_SIDE, _SIDE) if amx else block_shape(product.m.registers, columns, registers, whole_vectors=False)

    for column, width in frame.blocks(product.n, shape(product.n.registers)[1]):
        across = [column + each for each in range(width)]
        for row, count in frame.blocks(product.m, shape(width)[0] * height):
            write(frame, node, [row + each for each in range(0, count, height)], across)


@contextlib.contextmanager
def tiles(code: Code) -> Iterator[None]:
    """Within the block every tile has its greatest size. Afterwards the operating system need not save them."""
    palette, unused = [1, *[0] * 15], [0] * _TILES
    config = code.vector("i8", [*palette, *[_ROW_BYTES, 0] * _TILES, *unused * 2, *[_ROWS] * _TILES, *unused])
    pointer = code.reserve(config.type)
    code.store(config, pointer)
    code.perform("llvm.x86.ldtilecfg", pointer)
    yield
    code.perform("llvm.x86.tilerelease")


def _write_tiles(frame: Frame, node: Node, down: Sequence[Index], across: Sequence[Index]) -> None:
    product, code, (variable, a, b) = node.attrs["product"], frame.code, node.args
    m, n, k, depth = product.m, product.n, product.k, product.instruction.shape[2]
    tile = [code.constant(Type("i8"), number) for number in range(_TILES)]
    results = {(i, j): tile[_SIDE * i + j] for i in range(len(down)) for j in range(len(across))}
    left, right = tile[-2 * _SIDE : -_SIDE], tile[-_SIDE:]

    def move(instruction: str, into: Value, home: Node, at: Mapping[Axis, Index], rows: Axis, step: int = 1) -> None:
        first, second = (_pointer(frame, home, {**at, rows: at[rows] + each}) for each in (0, step))
        stride = second.convert("ptrtoint", "i64") - first.convert("ptrtoint", "i64")
        code.perform(f"llvm.x86.{instruction}", into, first, stride)

    for (i, j), result in results.items():
        if product.accumulate:
            move("tileloadd64", result, variable, {m: down[i], n: across[j]}, m)
        else:
            code.perform("llvm.x86.tilezero", result)
    for first, count in frame.blocks(k, _UNROLLED_TILES * depth):
        for term, (i, j) in itertools.product([first + each for each in range(0, count, depth)], results):
            if j == 0:
                move("tileloadd64", left[i], a, {m: down[i], k: term}, m)
            if i == 0:
                move("tileloadd64", right[j], b, {n: across[j], k: term}, k, step=2)
            frame.prefetch_for(TILE_CYCLES)
            code.perform(f"llvm.x86.{product.instruction.mnemonic}", results[i, j], left[i], right[j])
    for (i, j), result in results.items():
        move("tilestored64", result, variable, {m: down[i], n: across[j]}, m)


def _write_dots(frame: Frame, node: Node, down: Sequence[Index], across: Sequence[Index]) -> None:
    product, code, (variable, a, b) = node.attrs["product"], frame.code, node.args
    m, n, k, held = product.m, product.n, product.k, frame.type_of(variable)
    sums = {(i, j): Cell(code.constant(held, 0)) for i in range(len(down)) for j in range(len(across))}
    halves = Type("bfloat", 2 * frame.lanes)

    def pairs(operand: Node, at: Mapping[Axis, Index], lanes: int) -> Value:
        return code.load(Type("i32", lanes), _pointer(frame, operand, at)).splat(frame.lanes).viewed(halves)

    with frame.busy_loop(k, 2, len(sums) / 2) as term:
        right = [pairs(b, {n: column, k: term}, frame.lanes) for column in across]
        for i, row in enumerate(down):
            left = pairs(a, {m: row, k: term}, 1)
            for j, each in enumerate(right):
                sums[i, j].set(code.call(held, "llvm.x86.avx512bf16.dpbf16ps.512", sums[i, j].get(), each, left))
    for (i, j), cell in sums.items():
        point = Point(frame).at({m: down[i], n: across[j]})
        point.write(variable, point.read(variable) + cell.get() if product.accumulate else cell.get())


def _pointer(frame: Frame, node: Node, registers: Mapping[Axis, Index]) -> Value:
    """Where an operand or the result has an element: in shared memory, or in the scratch arena."""
    if node in frame.plan.inlined:
        return Point(frame).at(registers).locate(node).pointer
    return frame.address(frame.storage(frame.plan.home(node)), registers)
