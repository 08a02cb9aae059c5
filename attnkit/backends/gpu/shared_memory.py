"""Loads and stores of shared memory.

Tiles are small, so every unit's every address is enumerated. That finds the widest access, and the groups of
accesses whose addresses differ by constants: each group then costs one address register, swizzle or not.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from attnkit._errors import Unavailable
from attnkit.backends.gpu.global_memory import GlobalAccess
from attnkit.backends.gpu.indices import Counter, Index, UnitPart, digit_text, first_copy, shifted
from attnkit.backends.gpu.storage import Storage
from attnkit.backends.gpu.values import Values, memory_type, widest_run
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.layout import Axis, Owner, lane, register
from attnkit.targets import Feature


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

    def slot(self, buffer: ir.Buffer, slot: Node) -> str:
        """The byte offset of one tile."""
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
                f"  const u32 at = {' + '.join(terms)};\n  return {swizzle} * {buffer.dtype.bytes};\n}}",
            )
        return f"{self._functions[buffer]}({', '.join(coordinates[axis] for axis in names)})"


class Addresses:
    """The addresses of one tile, for units whose coordinates are `units` plus what an access adds."""

    def __init__(self, memory: SharedMemory, buffer: ir.Buffer, slot: Node, units: Mapping[str, UnitPart]) -> None:
        self._memory, self._buffer, self._slot, self._units = memory, buffer, slot, units
        size = memory.values.kernel.target.plane_size
        planes, lanes = np.divmod(np.arange(memory.values.planes * size), size)
        distinct = np.unique([part.value(lanes, planes) for part in units.values()], axis=1)
        self._origins = dict(zip(units, distinct, strict=True))
        self._groups: dict[bytes, tuple[str, int]] = {}

    def offsets(self, added: Mapping[str, int | np.ndarray]) -> np.ndarray:
        """Element offsets; the last dimension runs over the units."""
        at = {name: np.asarray(added[name])[..., None] + origin for name, origin in self._origins.items()}
        return np.asarray(self._buffer.layout.offset(at))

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
        return f"{name} + {(int(offsets[0]) - first) * self._buffer.dtype.bytes}".removesuffix(" + 0")


class SharedAccess:
    """Moves a tile between registers and a buffer, one run of registers at a time."""

    def __init__(self, memory: SharedMemory, buffer: ir.Buffer, slot: Node, axes: Sequence[Axis]) -> None:
        self.axes = tuple(axes)
        self._addresses = Addresses(memory, buffer, slot, {axis.name: UnitPart.of(axis) for axis in axes})
        grid = np.indices([axis.registers for axis in axes], sparse=True)
        offsets = self._addresses.offsets({a.name: a.coordinate(r) for a, r in zip(axes, grid, strict=True)})
        self.axis, self.width = self.axes[-1], 1
        for dim, axis in enumerate(axes):
            width = min(widest_run(buffer.dtype), axis.registers & -axis.registers)
            while width > self.width:
                runs = np.moveaxis(offsets, dim, -1).reshape(-1, width)
                if not (runs[:, 0] % width).any() and (np.diff(runs) == 1).all():
                    self.axis, self.width = axis, width
                width //= 2

    def runs(self) -> list[Index]:
        """The first register of every access."""
        ranges = [range(0, axis.registers, self.width if axis is self.axis else 1) for axis in self.axes]
        return [{a.name: Counter(r) for a, r in zip(self.axes, at, strict=True)} for at in itertools.product(*ranges)]

    def address(self, first: Index) -> str:
        return self._addresses.of({axis.name: axis.coordinate(first[axis.name].offset) for axis in self.axes})


class Fragments:
    """A tile that is read from shared memory piece by piece, each piece just before its first use."""

    def __init__(self, memory: SharedMemory, buffer: ir.Buffer, slot: Node, storage: Storage) -> None:
        self.storage, self._code = storage, memory.values.code
        self._loaded: set[tuple[int, ...]] = set()
        self._matrices = _matrix_addresses(memory, buffer, slot, storage)
        self._access = None if self._matrices else SharedAccess(memory, buffer, slot, storage.axes)
        access = self._access
        self._code.line(storage.declaration(access is not None and storage.needs_zeroing(access.axis, access.width)))

    def require(self, index: Index) -> None:
        """Make sure that a register has been read."""
        axes = self.storage.axes
        steps = [self._access.width if a is self._access.axis else 1 for a in axes] if self._access else [2, 4]
        key = tuple(index[axis.name].offset // step * step for axis, step in zip(axes, steps, strict=True))
        if key in self._loaded:
            return
        self._loaded.add(key)
        first = {axis.name: Counter(at) for axis, at in zip(axes, key, strict=True)}
        if self._access:
            kind, run = (
                memory_type(self.storage.dtype, self._access.width),
                shifted(first, self._access.axis, self._access.width),
            )
            value = f"AK_SHARED_LOAD({kind}, {self._access.address(first)})"
        else:
            assert self._matrices
            addresses, transposed = self._matrices
            kind, run = "u32x4", _matrix_run(first, *axes)
            at = addresses.of({axis.name: axis.coordinate(first[axis.name].offset) for axis in axes})
            name, suffix = ("ak_load_transposed", ".trans") if transposed else ("ak_load_matrices", "")
            self._code.helper(
                name,
                f"AK_DEVICE u32x4 {name}(u32 address) {{\n  u32x4 r;\n"
                f'  asm volatile("ldmatrix.sync.aligned.m8n8.x4{suffix}.shared.b16 {{%0,%1,%2,%3}}, [%4];"\n'
                '      : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "r"(address) : "memory");\n  return r;\n}',
            )
            value = f"{name}(ak_shared_address + {at})"
        self._code.line(f"{{ const {kind} r = {value}; {' '.join(self.storage.unpack(run, 'r'))} }}")

    def require_all(self) -> None:
        axes = self.storage.axes
        for at in itertools.product(*(range(axis.registers) for axis in axes)):
            self.require({axis.name: Counter(r) for axis, r in zip(axes, at, strict=True)})


def _matrix_run(first: Index, rows: Axis, columns: Axis) -> list[Index]:
    """The registers of two by two 8×8 matrices."""
    return [index for row in shifted(first, rows, 2) for index in shifted(row, columns, 4)]


def _matrix_addresses(
    memory: SharedMemory, buffer: ir.Buffer, slot: Node, storage: Storage
) -> tuple[Addresses, bool] | None:
    """For a tile made of NVIDIA's 8×8 matrices: the row that each lane addresses, and whether rows are columns."""
    if Feature.TRANSPOSING_READ not in memory.values.kernel.target.features or not storage.packed:
        return None
    if len(storage.axes) != 2 or storage.axes[0].registers % 2 or storage.axes[1].registers % 4:
        return None
    rows, columns = storage.axes
    if rows.digits[:1] != (lane(8, 4),) or columns.digits[:2] != (register(2), lane(4)):
        return None
    fastest = buffer.layout.digits[0]
    if fastest.size % 8 or any(digit.stride % 8 for digit in buffer.layout.digits[1:]):
        return None
    transposed, within = fastest.axis == rows.name, ((lane(8), 1),)
    units = {}
    for axis, picked, addressed in (
        (rows, (lane(2, 16), rows.coordinate(1)), not transposed),
        (columns, (lane(2, 8), columns.coordinate(2)), transposed),
    ):
        units[axis.name] = UnitPart((*(within if addressed else ()), picked, *UnitPart.of(axis, [Owner.PLANE]).terms))
    return Addresses(memory, buffer, slot, units), transposed


def load(memory: SharedMemory, node: Node) -> None:
    Fragments(memory, node.attrs["buffer"], node.args[0], memory.values.allocate(node)).require_all()


def store(memory: SharedMemory, node: Node) -> None:
    values, (slot, value) = memory.values, node.args
    owner = " && ".join(first_copy(node.axes, values.kernel.target.plane_size, values.planes))
    source: Node | Storage = value
    if value not in values.storage:  # one loop reads better than its expression repeated in every store
        source = Storage(values.code.fresh("staged"), node.dtype, node.axes)
        values.code.line(source.declaration())
        values.fill(source, value)
    access = SharedAccess(memory, node.attrs["buffer"], slot, node.axes)
    with values.code.block(f"if ({owner})" if owner else ""):
        for first in access.runs():
            data = values.for_memory(source, shifted(first, access.axis, access.width))
            values.code.line(
                f"AK_SHARED_STORE({memory_type(node.dtype, access.width)}, {access.address(first)}, {data});"
            )


def copy_async(memory: SharedMemory, node: Node) -> None:
    values, code = memory.values, memory.values.code
    source = GlobalAccess(values, node)
    target = SharedAccess(memory, node.attrs["buffer"], node.args[-1], node.axes)
    target.width = min(source.width, target.width) if source.axis == target.axis else 1
    size = target.width * node.dtype.bytes
    if size < 4 or Feature.ASYNC_COPY not in values.kernel.target.features:
        raise Unavailable(
            f"{node.attrs['tensor'].name}: an asynchronous copy needs hardware that has one, and aligned runs of at "
            f"least 4 bytes; this one has {size}. Stage it through registers."
        )
    name = f"ak_copy_{size}"
    code.helper(
        name,
        f"AK_DEVICE void {name}(u32 to, const void* from, bool present) {{\n"
        f'  asm volatile("cp.async.{"cg" if size == 16 else "ca"}.shared.global.L2::128B [%0], [%1], {size}, %2;"\n'
        f'      :: "r"(to), "l"(from), "r"(present ? {size} : 0) : "memory");\n}}',
    )
    owner = " && ".join(first_copy(node.axes, values.kernel.target.plane_size, values.planes))
    with code.block(f"if ({owner})" if owner else ""):
        for first in target.runs():
            present = " & ".join(source.conditions(first)) or "true"
            code.line(f"{name}(ak_shared_address + {target.address(first)}, {source.pointer(first)}, {present});")
