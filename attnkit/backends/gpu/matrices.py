"""NVIDIA's instructions that move four 8×8 matrices of 16 bits between shared memory and a plane's registers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from attnkit.backends.gpu.dialect import HALVES
from attnkit.backends.gpu.indices import Index, UnitPart, shifted
from attnkit.backends.gpu.shared_access import Addresses, SharedAccess, SharedMemory
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.layout import Axis, Owner, lane, register
from attnkit.targets import Feature


class MatrixAccess(SharedAccess):
    """Moves two by two of NVIDIA's 8×8 matrices at a time. Each lane addresses one row of one of them."""

    def __init__(
        self, memory: SharedMemory, buffer: ir.Buffer, slot: Node | None, axes: Sequence[Axis], rows_first: bool
    ) -> None:
        rows, columns = self.axes = tuple(axes)
        self.axis, self.width = columns, 2
        self._code, self._rows_first = memory.values.code, rows_first
        contiguous = buffer.layout.digits[0].axis
        self._suffix = ".trans" if contiguous == rows.name else ""
        units = {}
        for axis, fast, second in (
            (rows, rows_first, rows.coordinate(1)),
            (columns, not rows_first, columns.coordinate(2)),
        ):
            line = () if axis.name == contiguous else ((lane(8), 1),)
            matrix = lane(2, 8 if fast else 16), second
            units[axis.name] = UnitPart((*line, matrix, *UnitPart.of(axis, [Owner.PLANE]).terms))
        self._addresses = Addresses(memory, buffer, slot, units)

    @property
    def steps(self) -> list[int]:
        return [2, 4]

    def run(self, first: Index) -> list[Index]:
        rows, columns = self.axes
        corners = [(0, 0), (1, 0), (0, 2), (1, 2)] if self._rows_first else [(0, 0), (0, 2), (1, 0), (1, 2)]
        starts = [{rows.name: first[rows.name].plus(i), columns.name: first[columns.name].plus(j)} for i, j in corners]
        return [index for start in starts for index in shifted(start, columns, 2)]

    def load(self, first: Index, kind: str) -> str:
        name = f"ak_load_matrices{self._suffix.replace('.', '_')}"
        self._code.helper(
            name,
            f"AK_DEVICE u32x4 {name}(u32 address) {{\n  u32x4 r;\n"
            f'  asm volatile("ldmatrix.sync.aligned.m8n8.x4{self._suffix}.shared.b16 {{%0,%1,%2,%3}}, [%4];"\n'
            '      : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "r"(address) : "memory");\n  return r;\n}',
        )
        return f"{name}(ak_shared_address + {self.address(first, 'read')})"

    def store(self, first: Index, kind: str, value: str) -> str:
        name = f"ak_store_matrices{self._suffix.replace('.', '_')}"
        self._code.helper(
            name,
            f"AK_DEVICE void {name}(u32 address, u32x4 r) {{\n"
            f'  asm volatile("stmatrix.sync.aligned.m8n8.x4{self._suffix}.shared.b16 [%0], {{%1,%2,%3,%4}};"\n'
            '      :: "r"(address), "r"(r.x), "r"(r.y), "r"(r.z), "r"(r.w) : "memory");\n}',
        )
        return f"{name}(ak_shared_address + {self.address(first, 'write')}, {value});"


class ByteAccess(MatrixAccess):
    """Moves 16 columns of 32 tokens, for units that hold two columns of two tokens in every eight.

    It reads rows of tokens, and writes rows of columns in which each unit's four tokens lie side by side.
    """

    def __init__(self, memory: SharedMemory, buffer: ir.Buffer, slot: Node | None, axes: Sequence[Axis]) -> None:
        columns, tokens = self.axes = tuple(axes)
        self.axis, self.width, self._code = tokens, 4, memory.values.code
        reading = buffer.layout.digits[0].axis == columns.name
        self._suffix = ".trans" * reading
        across, down = ((), ((lane(32), 1),)) if reading else (((lane(8), 2), (lane(2, 16), 1)), ((lane(2, 8), 16),))
        planes = UnitPart.of(columns, [Owner.PLANE]).terms
        units = {columns.name: UnitPart((*across, *planes)), tokens.name: UnitPart(down)}
        self._addresses = Addresses(memory, buffer, slot, units)

    @property
    def steps(self) -> list[int]:
        return [2, 8]

    def run(self, first: Index) -> list[Index]:
        return [index for start in shifted(first, self.axes[0], 2) for index in shifted(start, self.axes[1], 8)]

    def load(self, first: Index, kind: str) -> str:
        matrices = super().load(first, kind)
        words = ", ".join(
            f"__byte_perm({pair}, {k})" for k in ("0x6420", "0x7531") for pair in ("r.x, r.y", "r.z, r.w")
        )
        self._code.helper("ak_by_column", f"AK_DEVICE u32x4 ak_by_column(u32x4 r) {{\n  return {{{words}}};\n}}")
        return f"ak_by_column({matrices})"


def matrix_access(
    memory: SharedMemory,
    buffer: ir.Buffer,
    slot: Node | None,
    axes: Sequence[Axis],
    rows_first: bool = False,
    feature: Feature = Feature.TRANSPOSING_READ,
) -> MatrixAccess | None:
    """The access by matrices, if the target has it and the tile is made of them."""
    target = memory.values.kernel.target
    if target.vendor != "nvidia" or feature not in target.features or len(axes) != 2:
        return None
    if buffer.dtype.bytes == 1 and _suits_bytes(buffer, axes[0], axes[1], reading=feature is Feature.TRANSPOSING_READ):
        return ByteAccess(memory, buffer, slot, axes)
    if buffer.dtype not in HALVES:
        return None
    (rows, columns), (fastest, *others) = axes, buffer.layout.digits
    in_registers = rows.digits[:1] == (lane(8, 4),) and columns.digits[:2] == (register(2), lane(4))
    in_memory = fastest.size % 8 == 0 and all(digit.stride % 8 == 0 for digit in others)
    whole = rows.registers % 2 == 0 and columns.registers % 4 == 0
    return MatrixAccess(memory, buffer, slot, axes, rows_first) if in_registers and in_memory and whole else None


def _suits_bytes(buffer: ir.Buffer, columns: Axis, tokens: Axis, *, reading: bool) -> bool:
    in_registers = columns.digits[:2] == (register(2), lane(8, 4)) and tokens.digits[:2] == (register(2), lane(4))
    if not in_registers or tokens.registers % 8 or tokens.owned_by(Owner.PLANE):
        return False
    across, down = np.indices((columns.size, tokens.size))
    offsets = np.asarray(buffer.layout.offset({columns.name: across, tokens.name: down}))
    chunks = offsets.T.reshape(-1, 16) if reading else offsets.reshape(-1, 2, 4, 2).swapaxes(1, 2).reshape(-1, 16)
    return bool((chunks == chunks[:, :1] // 16 * 16 + np.arange(16)).all())
