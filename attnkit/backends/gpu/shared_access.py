"""Addresses in shared memory.

Tiles are small, so every unit's every address is enumerated. That finds the widest access, and the groups of
accesses whose addresses differ by constants: each group then costs one address register, swizzle or not.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from attnkit.backends.gpu.indices import Counter, Index, UnitPart, digit_text, shifted
from attnkit.backends.gpu.spelling import widest_run
from attnkit.backends.gpu.values import Values
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.layout import Axis
from attnkit.targets import Target, amd


class Touch(NamedTuple):
    """One instruction's use of shared memory."""

    buffer: ir.Buffer
    operation: str
    bytes: int
    """For each lane."""
    in_loop: bool
    addresses: Addresses
    added: Mapping[str, int]

    def degree(self, target: Target) -> int:
        """The most turns that one of its phases takes: 1 means no bank conflict."""
        line, reading, width = amd.generation(target), self.operation.endswith("read"), max(self.bytes // 4, 1)
        banks = line.read_banks if reading and width > 1 else 32
        words = self.addresses.by_lane(self.added)[..., None] // 4 + np.arange(width)
        if reading and width == 4 and line.wide_read_phases:
            words = words.reshape(-1, 8, 4 * width)[:, np.ravel(line.wide_read_phases)]
        return max(int(np.bincount(np.unique(phase) % banks).max()) for phase in words.reshape(-1, banks))


class SharedMemory:
    """Allocates a kernel's buffers and signals, and writes their addresses."""

    def __init__(self, values: Values) -> None:
        self.values = values
        self.start: dict[ir.Buffer | ir.SignalSpec, int] = {}
        self.bytes = 0
        for buffer in sorted(values.kernel.buffers, key=lambda each: -each.alignment):
            self.start[buffer] = self.bytes
            self.bytes += buffer.slots * buffer.slot_bytes
        for signal in values.kernel.signals:
            self.start[signal] = self.bytes
            self.bytes += 8 * signal.slots
        self._functions: dict[ir.Buffer, str] = {}
        self.touches: list[Touch] = []
        self.in_loop = False
        """Whether the code being written is in an innermost loop of matrix products."""

    def slot(self, buffer: ir.Buffer, slot: Node | None) -> str:
        """The byte offset of one tile."""
        if slot is None:
            return str(self.start[buffer])
        if slot.op == "const":
            return str(self.start[buffer] + slot.attrs["value"] * buffer.slot_bytes)
        return f"{self.start[buffer]} + {self.values.element(slot, {})} * {buffer.slot_bytes}"

    def offset(self, buffer: ir.Buffer, coordinates: Mapping[str, str]) -> str:
        """The byte offset of an element within its tile."""
        layout, code = buffer.layout, self.values.code
        names = {axis: f"c{number}" for number, axis in enumerate(layout.shape)}
        if buffer not in self._functions:
            name = self._functions[buffer] = code.fresh(f"{buffer.name}_offset")
            terms = [digit_text(names[d.axis], d.unit, d.size, d.stride, layout.shape[d.axis]) for d in layout.digits]
            swizzle = f"(at ^ (at >> {layout.swizzle.shift} & {layout.swizzle.mask}))" if layout.swizzle else "at"
            code.helper(
                name,
                f"AK_DEVICE int {name}({', '.join(f'u32 {each}' for each in names.values())}) {{\n"
                f"  const u32 at = {' + '.join(terms)};\n  return {swizzle} * {buffer.element_bytes};\n}}",
            )
        return f"{self._functions[buffer]}({', '.join(coordinates[axis] for axis in names)})"


class Addresses:
    """The addresses of one tile, for units whose coordinates are `units` plus what an access adds."""

    def __init__(
        self, memory: SharedMemory, buffer: ir.Buffer, slot: Node | None, units: Mapping[str, UnitPart]
    ) -> None:
        self._memory, self._buffer, self._slot, self._units = memory, buffer, slot, units
        size = memory.values.kernel.target.plane_size
        self._shape = memory.values.planes, size
        planes, lanes = np.divmod(np.arange(memory.values.planes * size), size)
        distinct = dict.fromkeys(zip(*(part.value(lanes, planes).tolist() for part in units.values()), strict=True))
        self._origins = dict(zip(units, np.array(list(distinct), np.int32).T, strict=True))
        self._groups: dict[bytes, tuple[str, int]] = {}

    def offsets(self, added: Mapping[str, int | np.ndarray]) -> np.ndarray:
        """Element offsets; the last dimension runs over the units."""
        at = {name: np.asarray(added[name])[..., None] + origin for name, origin in self._origins.items()}
        return np.asarray(self._buffer.layout.offset(at))

    def by_lane(self, added: Mapping[str, int]) -> np.ndarray:
        """Byte offsets, with a row for each plane and a column for each lane."""
        planes, lanes = np.indices(self._shape)
        at = {name: part.value(lanes, planes) + added[name] for name, part in self._units.items()}
        return np.asarray(self._buffer.layout.offset(at)) * self._buffer.element_bytes

    def note(self, operation: str, elements: int, added: Mapping[str, int]) -> None:
        """Record an access, for the count of bank conflicts."""
        size = elements * self._buffer.element_bytes
        self._memory.touches.append(Touch(self._buffer, operation, size, self._memory.in_loop, self, added))

    def of(self, added: Mapping[str, int]) -> str:
        """The byte offset of an access, declaring its group's base if it is the group's first."""
        code, offsets = self._memory.values.code, self.offsets(added)
        pattern = (offsets - offsets[0]).tobytes()
        if pattern not in self._groups:
            at = {
                name: f"{part.text(code, name)} + {added[name]}".removesuffix(" + 0")
                for name, part in self._units.items()
            }
            name = code.fresh(f"{self._buffer.name}_base")
            slot = self._memory.slot(self._buffer, self._slot)
            code.line(f"const int {name} = {slot} + {self._memory.offset(self._buffer, at)};")
            self._groups[pattern] = name, int(offsets[0])
        name, first = self._groups[pattern]
        return f"{name} + {(int(offsets[0]) - first) * self._buffer.element_bytes}".removesuffix(" + 0")


class SharedAccess:
    """Moves a tile between registers and a buffer, one run of adjacent elements at a time."""

    _order: Sequence[int] = ()
    """A run's registers, if they lie in memory in another order than their own. Only bytes are looked at for that."""

    def __init__(self, memory: SharedMemory, buffer: ir.Buffer, slot: Node | None, axes: Sequence[Axis]) -> None:
        self.axes = tuple(axes)
        self._addresses = Addresses(memory, buffer, slot, {axis.name: UnitPart.of(axis) for axis in axes})
        grid = np.indices([axis.registers for axis in axes], sparse=True)
        offsets = self._addresses.offsets({a.name: a.coordinate(r) for a, r in zip(axes, grid, strict=True)})
        self.axis, self.width = self.axes[-1], 1
        for dim, axis in enumerate(axes):
            width = min(widest_run(buffer.dtype), axis.registers & -axis.registers)
            while width > self.width:
                runs = np.moveaxis(offsets, dim, -1).reshape(-1, width)
                order = np.argsort(runs[0]) if buffer.dtype.bytes == 1 else np.arange(width)
                if not (runs[:, order[0]] % width).any() and (np.diff(runs[:, order]) == 1).all() and not order[0]:
                    self.axis, self.width, self._order = (
                        axis,
                        width,
                        order.tolist() if (np.diff(order) < 0).any() else (),
                    )
                width //= 2

    @property
    def steps(self) -> list[int]:
        """The registers that one access covers, along each axis."""
        return [self.width if axis is self.axis else 1 for axis in self.axes]

    def firsts(self) -> list[Index]:
        """The first register of every access."""
        ranges = [range(0, axis.registers, step) for axis, step in zip(self.axes, self.steps, strict=True)]
        return [{a.name: Counter(r) for a, r in zip(self.axes, at, strict=True)} for at in itertools.product(*ranges)]

    def run(self, first: Index) -> list[Index]:
        """The registers of one access, in the order in which it moves them."""
        registers = shifted(first, self.axis, self.width)
        return [registers[place] for place in self._order] or registers

    def address(self, first: Index, operation: str) -> str:
        added = {axis.name: axis.coordinate(first[axis.name].offset) for axis in self.axes}
        self._addresses.note(operation, math.prod(self.steps), added)
        return self._addresses.of(added)

    def load(self, first: Index, kind: str) -> str:
        return f"AK_SHARED_LOAD({kind}, {self.address(first, 'read')})"

    def store(self, first: Index, kind: str, value: str) -> str:
        return f"AK_SHARED_STORE({kind}, {self.address(first, 'write')}, {value});"
