"""CDNA4's direct ways into and out of shared memory: loads that bypass registers, and reads that transpose."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from attnkit._errors import Unavailable
from attnkit.backends.gpu.dialect import HALVES
from attnkit.backends.gpu.global_memory import GlobalAccess
from attnkit.backends.gpu.indices import Index, UnitPart, first_copy
from attnkit.backends.gpu.load_counts import LOAD_BYTES
from attnkit.backends.gpu.shared_access import Addresses, SharedAccess, SharedMemory
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.layout import Axis, Digit, Owner, lane
from attnkit.targets import Feature


class TransposingAccess(SharedAccess):
    """Reads four rows of a tile at once. Of each 16 lanes, four address each row, and each receives one column."""

    def __init__(self, memory: SharedMemory, buffer: ir.Buffer, slot: Node, axes: Sequence[Axis]) -> None:
        across, down = self.axes = tuple(axes)
        self.axis, self.width, self._code = down, 4, memory.values.code
        beyond = UnitPart.of(Axis(across.name, (Digit(Owner.REGISTER, 16), *across.split(16)[1])))
        units = {
            across.name: UnitPart(((lane(4), 4), *beyond.terms)),
            down.name: UnitPart(((lane(4, 4), 1), *UnitPart.of(down).terms)),
        }
        self._addresses = Addresses(memory, buffer, slot, units)

    def load(self, first: Index, kind: str) -> str:
        self._code.helper(
            "ak_read_transposed",
            "typedef ak_vector<short, 4> i16x4;\n"
            "AK_DEVICE u32x2 ak_read_transposed(AK_SHARED_PARAMETER(i16x4) from) {\n"
            "  return __builtin_bit_cast(u32x2, __builtin_amdgcn_ds_read_tr16_b64_v4i16(from));\n}",
        )
        return f"ak_read_transposed(AK_SHARED_POINTER(i16x4, {self.address(first, 'transposing read')}))"


def transposing_access(
    memory: SharedMemory, buffer: ir.Buffer, slot: Node, axes: Sequence[Axis]
) -> TransposingAccess | None:
    """The transposing read, if the target has it, lanes run along the buffer's rows, and registers run down them."""
    target, layout = memory.values.kernel.target, buffer.layout
    if target.vendor != "amd" or Feature.TRANSPOSING_READ not in target.features:
        return None
    if buffer.dtype not in HALVES or len(axes) != 2 or not all(axis.digits for axis in axes) or layout.swizzle:
        return None
    (across, down), (fastest, *others) = (axis.digits[0] for axis in axes), layout.digits
    in_lanes = across.owner is Owner.LANE and across.step == 1 and across.size % 16 == 0
    in_registers = down.owner is Owner.REGISTER and down.size % 4 == 0
    whole_rows = all(digit.step % 16 == 0 for digit in axes[1].owned_by(Owner.LANE))
    in_memory = (fastest.axis, fastest.unit, fastest.stride, fastest.size % 4) == (axes[0].name, 1, 1, 0)
    fits = in_lanes and in_registers and whole_rows and in_memory and all(digit.stride % 4 == 0 for digit in others)
    return TransposingAccess(memory, buffer, slot, axes) if fits else None


def copy(memory: SharedMemory, node: Node) -> None:
    """The hardware takes one address in shared memory for a whole wave, and puts the lanes' bytes side by side."""
    values, code, buffer, slot = memory.values, memory.values.code, node.attrs["buffer"], node.args[-1]
    source, target, size = GlobalAccess(values, node), values.kernel.target, node.dtype.bytes
    runs = SharedAccess(memory, buffer, slot, node.axes)
    lanes = Addresses(memory, buffer, slot, {axis.name: UnitPart.of(axis) for axis in node.axes})
    planes = Addresses(memory, buffer, slot, {axis.name: UnitPart.of(axis, [Owner.PLANE]) for axis in node.axes})
    whole = source.axis == runs.axis and source.width * size == runs.width * size == LOAD_BYTES
    descriptor = source.declare_buffer()
    owner = " && ".join(first_copy(node.axes, target.plane_size, values.planes))
    with code.block(f"if ({owner})" if owner else ""):
        for first in runs.firsts():
            added = {axis.name: axis.coordinate(first[axis.name].offset) for axis in node.axes}
            if (
                Feature.ASYNC_COPY not in target.features
                or not whole
                or (np.diff(lanes.by_lane(added)) != LOAD_BYTES).any()
            ):
                raise Unavailable(
                    f"{node.attrs['tensor'].name}: a load straight to shared memory needs hardware that has one, and "
                    f"lanes that fill consecutive, aligned runs of {LOAD_BYTES} bytes. Stage it through registers."
                )
            lanes.note("copy", runs.width, added)
            to = f"AK_SHARED_POINTER(void, {planes.of(added)})"
            if descriptor:
                operands = f"{descriptor}, {to}, {LOAD_BYTES}, {source.buffer_offset(first)}, 0, 0, 0"
                code.line(f"__builtin_amdgcn_raw_ptr_buffer_load_lds({operands});")
            else:
                # A lane that is switched off would leave stale bytes, so it reads zeros instead.
                code.helper("ak_zeros", "AK_DECLARE_ZEROS;")
                present = " & ".join(source.conditions(first)) or "true"
                code.line(f"AK_LOAD_TO_SHARED({present}, {source.pointer(first)}, {to});")
