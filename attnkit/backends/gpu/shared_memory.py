"""Loads, stores and asynchronous copies of shared memory."""

from __future__ import annotations

from attnkit._errors import Unavailable
from attnkit.backends.gpu import direct, split
from attnkit.backends.gpu.global_memory import GlobalAccess
from attnkit.backends.gpu.indices import Counter, Index, UnitPart, each_register, first_copy
from attnkit.backends.gpu.matrices import matrix_access
from attnkit.backends.gpu.shared_access import SharedAccess, SharedMemory
from attnkit.backends.gpu.spelling import memory_type
from attnkit.backends.gpu.storage import Storage
from attnkit.backends.gpu.trades import find_trade
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.layout import Axis
from attnkit.targets import Feature


class Fragments:
    """A tile that is read from shared memory piece by piece, each piece just before its first use."""

    def __init__(
        self, memory: SharedMemory, buffer: ir.Buffer, slot: Node, storage: Storage, *, rows_first: bool = False
    ) -> None:
        """`rows_first` says that the consumer wants consecutive registers to run down the rows."""
        self.storage, self._code = storage, memory.values.code
        self._unpacking: dict[tuple[int, ...], str] = {}
        """For each piece that has been read, the statements that are still to put it in its registers."""
        place = memory, buffer, slot, storage.axes
        self._access = matrix_access(*place, rows_first) or direct.transposing_access(*place) or SharedAccess(*place)
        self._code.line(storage.declaration(storage.needs_zeroing(self._access.axis, self._access.width)))

    def piece(self, index: Index) -> tuple[int, ...]:
        """The first register of the read that brings this one."""
        steps = zip(self.storage.axes, self._access.steps, strict=True)
        return tuple(index[axis.name].offset // step * step for axis, step in steps)

    def _read(self, piece: tuple[int, ...], name: str) -> tuple[str, str]:
        first = {axis.name: Counter(at) for axis, at in zip(self.storage.axes, piece, strict=True)}
        run = self._access.run(first)
        kind = memory_type(self.storage.dtype, len(run))
        return f"const {kind} {name} = {self._access.load(first, kind)};", " ".join(self.storage.unpack(run, name))

    def start(self, piece: tuple[int, ...]) -> None:
        """Read a piece, but leave it untouched until it is required, so that nothing waits for it."""
        if piece not in self._unpacking:
            read, self._unpacking[piece] = self._read(piece, self._code.fresh("piece"))
            self._code.line(read)

    def require(self, index: Index) -> None:
        """Make sure that a register has been read."""
        piece = self.piece(index)
        if piece not in self._unpacking:
            self._code.line(f"{{ {' '.join(self._read(piece, 'r'))} }}")
        elif self._unpacking[piece]:
            self._code.line(self._unpacking[piece])
        self._unpacking[piece] = ""

    def require_all(self) -> None:
        for first in self._access.firsts():
            if all(first[axis.name].offset in self._code.registers(axis) for axis in self.storage.axes):
                self.require(first)


def load(memory: SharedMemory, node: Node) -> None:
    if not _is_only_moved(memory, node) and not all(map(is_written_in_place, memory.values.placement.users[node])):
        _fragments(memory, node).require_all()


def store(memory: SharedMemory, node: Node) -> None:
    slot, value = node.args
    moved = _fragments(memory, value) if _is_only_moved(memory, value) else None
    write(memory, node.attrs["buffer"], slot, value, node.axes, moved)


def is_written_in_place(node: Node) -> bool:
    """Whether it is a write by the copy engine of what its buffer holds already."""
    return (
        "via" in node.attrs and node.args[-1].op == "shared_load" and node.args[-1].attrs["buffer"] is node.attrs["via"]
    )


def _fragments(memory: SharedMemory, node: Node) -> Fragments:
    return Fragments(memory, node.attrs["buffer"], node.args[0], memory.values.allocate(node))


def _is_only_moved(memory: SharedMemory, node: Node) -> bool:
    """Whether a load goes straight to another buffer. It is then read piece by piece, and needs few registers."""
    placement = memory.values.placement
    if node.op != "shared_load" or len(placement.users[node]) != 1:
        return False
    user = placement.users[node][0]
    adjacent = placement.position[user] == placement.position[node] + 1
    return adjacent and user.op == "shared_store" and user.attrs["buffer"] is not node.attrs["buffer"]


def write(
    memory: SharedMemory,
    buffer: ir.Buffer,
    slot: Node | None,
    value: Node,
    axes: tuple[Axis, ...],
    unread: Fragments | None = None,
) -> None:
    values = memory.values
    owner = " && ".join(first_copy(axes, values.kernel.target.plane_size, values.planes))
    source: Node | Storage = value
    place = memory, buffer, slot, axes
    access = matrix_access(*place, feature=Feature.TRANSPOSING_WRITE) or SharedAccess(*place)
    if value not in values.storage:  # one loop reads better than its expression repeated in every store
        # Rounding pairs up elements anyway, so it transposes them for nothing.
        order = sorted(axes, key=lambda axis: axis is access.axis and value.op == "cast" and buffer.dtype.bytes == 2)
        source = values.array("staged", buffer.dtype, tuple(order))
        values.code.line(source.declaration())
        values.fill(source, value)
    with values.code.block(f"if ({owner})" if owner else ""):
        if not unread and (trade := find_trade(memory, buffer, slot, access)):
            for statement in trade.stores((values.storage[source] if isinstance(source, Node) else source).entry):
                values.code.line(statement)
            return
        for first in access.firsts():
            run = access.run(first)
            if unread:
                for index in run:
                    unread.require(index)
            if buffer.layout.split:
                stored = source if isinstance(source, Storage) else values.storage[source]
                split.store(values, buffer, access.address(first, "write"), stored, run)
                continue
            values.code.line(access.store(first, memory_type(buffer.dtype, len(run)), values.for_memory(source, run)))


def add_to_bins(memory: SharedMemory, node: Node) -> None:
    values, start = memory.values, memory.start[node.attrs["buffer"]]
    owner = " && ".join(first_copy(node.axes, values.kernel.target.plane_size, values.planes))
    with values.code.block(f"if ({owner})" if owner else ""), each_register(values.code, node.axes) as index:
        place, value = (values.element(arg, index) for arg in node.args)
        values.code.line(f"AK_SHARED_ADD({start} + {place} * 4, {value});")


def take_from_bins(memory: SharedMemory, node: Node) -> None:
    values, start, storage = memory.values, memory.start[node.attrs["buffer"]], memory.values.allocate(node)
    owner = first_copy(node.axes, values.kernel.target.plane_size, values.planes)
    values.code.line(storage.declaration(zeroed=True))
    with each_register(values.code, node.axes) as index:
        place, wanted = (values.element(arg, index) for arg in node.args)
        with values.code.block(f"if ({' && '.join([*owner, wanted])})"):
            values.code.line(f"{storage.entry(index)} = AK_SHARED_LOAD(int, {start} + {place} * 4);")
            values.code.line(f"AK_SHARED_STORE(int, {start} + {place} * 4, 0);")


def copy_async(memory: SharedMemory, node: Node) -> None:
    values, code = memory.values, memory.values.code
    if values.kernel.target.vendor == "amd":
        direct.copy(memory, node)
        return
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
    columns = node.axes[-1]
    with code.block(f"if ({owner})" if owner else ""):
        for first in target.firsts():
            present = " & ".join(source.conditions(first)) or "true"
            copy = f"{name}(ak_shared_address + {target.address(first, 'copy')}, {source.pointer(first)}, {present});"
            size = node.attrs["buffer"].layout.shape[columns.name]
            if size < columns.size:
                room = size - columns.coordinate(first[columns.name].offset)
                copy = f"if ({UnitPart.of(columns).text(code, columns.name)} < {room}) {copy}"
            code.line(copy)
