"""Shared memory, and the asynchronous ways to fill it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs

from attnkit.dsl import elementwise, ir
from attnkit.dsl.builder import current, fail
from attnkit.dsl.control import since_last
from attnkit.dsl.evaluate import static_value
from attnkit.dsl.functions import Value, where
from attnkit.dsl.tile import Tile, node_of
from attnkit.layout import Axis, MemoryLayout, register
from attnkit.targets import DType


class SharedBuffer:
    """`slots` tiles in shared memory; index it for one of them."""

    def __init__(self, name: str, dtype: DType, layout: MemoryLayout, slots: int = 1) -> None:
        self._buffer = ir.Buffer(name, dtype, layout, slots)
        current().kernel.buffers.append(self._buffer)

    def __getitem__(self, slot: Value) -> Shared:
        return Shared(self._buffer, node_of(slot, DType.int32))


@attrs.frozen(eq=False)
class Shared:
    """One tile in shared memory."""

    _buffer: ir.Buffer
    _slot: ir.Node

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self._buffer.dtype

    @property
    def layout(self) -> MemoryLayout:
        """Where each element lies."""
        return self._buffer.layout

    def load(self, *axes: Axis) -> Tile:
        """Read the tile into registers, laid out over these axes."""
        self._require_shape(axes)
        if self.layout.split:
            raise fail(f"the buffer {self._buffer.name!r} is split into terms, which only a product can read.")
        return Tile(current().emit("shared_load", [self._slot], self.dtype, axes, buffer=self._buffer))

    def gather(self, *coordinates: Tile) -> Tile:
        """Read the elements at these coordinates, such as a shifted or strided window of the tile.

        There is one for each of the buffer's axes: integers computed from constants and the `iota` of an axis of that
        name, which may have any size.
        """
        nodes, shape = [node_of(each) for each in coordinates], self.layout.shape
        axes = tuple(axis for node in nodes for axis in node.axes)
        known = all(node.static and node.dtype is DType.int32 and len(node.axes) == 1 for node in nodes)
        if not known or sorted(axis.name for axis in axes) != sorted(shape):
            raise fail(f"gather takes compile-time int32 coordinates along each of {list(shape)}; got {coordinates}.")
        if self.dtype.bytes < 4:
            raise fail(f"gather reads types of 32 or 64 bits; {self._buffer.name!r} holds {self.dtype}.")
        elementwise.check_disjoint(axes)
        for node, axis in zip(nodes, axes, strict=True):
            places = static_value(node, [axis])
            if places.min() < 0 or places.max() >= shape[axis.name]:
                span = f"from {places.min()} to {places.max()}"
                raise fail(f"the buffer {self._buffer.name!r} holds {shape}, but {axis.name} is read {span}.")
        return Tile(current().emit("shared_gather", [self._slot, *nodes], self.dtype, axes, buffer=self._buffer))

    def store(self, tile: Tile) -> None:
        """Write the tile, converting it."""
        self._require_shape(tile.axes)
        value = node_of(tile, self.dtype)
        current().emit("shared_store", [self._slot, value], self.dtype, tile.axes, buffer=self._buffer)

    def copy_async(self, tile: Tile) -> None:
        """Start the load that `tile` stands for, into this buffer instead. See `commit_copies` and `wait_copies`.

        On NVIDIA's chips its last axis may be longer than the buffer's. The units that hold the excess copy nothing.
        """
        *rows, columns = tile.axes
        size = self.layout.shape.get(columns.name, 0)
        if current().kernel.target.vendor == "nvidia" and 0 < size < columns.size:
            columns = Axis(columns.name, [register(size)])
        load = self._plain_load(tile, (*rows, columns))
        current().emit(
            "copy_async",
            [*load.args, self._slot],
            self.dtype,
            tile.axes,
            tensor=load.attrs["tensor"],
            buffer=self._buffer,
        )

    def bulk_load(self, tile: Tile, signal: Signal) -> None:
        """Have the copy engine do the load that `tile` stands for, once, and arrive at this slot of `signal`.

        The load must be a box: each index a scalar, or a scalar plus an axis's coordinate. What lies outside the
        tensor reads as zero. In the IR, `dims` names the axis, or None, that runs along each dimension.

        The engine checks bounds only against a tensor's sizes. For a load with an `end`, it is shown the tensor with
        one more dimension in front, indexed by that end, in which rows are shifted so that row `end` is the first
        to lie outside: [e, ..., r, c] is the tensor's [..., e + r - rows, c]. Such a box must start inside, or
        the engine touches the base address, which the shift has moved out of the tensor. So a box that crosses its
        `begin` is shown the tensor unshifted: it has e = -begin, and [e, ..., r, c] is then [..., r - e, c].
        """
        self._bulk_load(tile, signal, node_of(0), 1)

    def bulk_load_pieces(self, count: int, piece: Callable[[Tile], Tile], signal: Signal) -> None:
        """The same for `count` loads, such as pages, that fill equal runs of the buffer's rows.

        `piece(number)` traces one. Working out a box is slow, so the role's planes divide them, a lane for each.
        """
        builder = current()
        number = builder.emit("loop", [node_of(0), node_of(count)], DType.int32, step=1, dealt=True)
        with builder.inside(number):
            self._bulk_load(piece(Tile(number)), signal, number, count)

    def _bulk_load(self, tile: Tile, signal: Signal, number: ir.Node, pieces: int) -> None:
        rows, *others = tile.axes
        load = self._plain_load(tile, (Axis(rows.name, [*rows.digits, register(pieces)]), *others))
        starts, dims = _box(load)
        attributes = {"tensor": load.attrs["tensor"], "buffer": self._buffer, "signal": signal._spec}
        attributes |= {"dims": dims, "pieces": pieces, "begins": "begin" in load.attrs}
        current().emit("bulk_load", [*starts, number, self._slot], self.dtype, **attributes)

    def _plain_load(self, tile: Tile, filled: tuple[Axis, ...]) -> ir.Node:
        self._require_shape(filled)
        if tile._node.op != "load" or tile.dtype is not self.dtype or self.layout.split:
            raise fail("an asynchronous copy cannot compute or convert what it loads. Stage it through registers.")
        return tile._node

    def _require_shape(self, axes: tuple[Axis, ...]) -> None:
        elementwise.check_disjoint(axes)
        shape = {axis.name: axis.size for axis in axes}
        if shape != self.layout.shape:
            raise fail(f"the buffer {self._buffer.name!r} holds {self.layout.shape}, not {shape}.")


def shared_bytes_left() -> int:
    """What the buffers and signals that have been declared leave of a GPU's shared memory."""
    kernel = current().kernel
    taken = sum(each.slots * each.slot_bytes for each in kernel.buffers) + 8 * sum(x.slots for x in kernel.signals)
    return kernel.target.shared_bytes - taken


def box_dims(offsets: Sequence[ir.Node]) -> tuple[str | None, ...] | None:
    """The axis along each dimension of an access, if it is a box."""
    if any(offset.op != "iota" and offset.axes for offset in offsets):
        return None
    return tuple(offset.axes[0].name if offset.axes else None for offset in offsets)


def _box(load: ir.Node) -> tuple[list[ir.Node], tuple[str | None, ...]]:
    """A load's corner, and the axis along each dimension, as the copy engine sees them."""
    access = ir.Access.of(load)
    starts, dims = list(access.starts), box_dims(access.offsets)
    if not load.attrs["plain"] or dims is None:
        raise fail("a bulk copy takes a box of one tensor, with no mask. Choose another stage memory.")
    if "end" not in load.attrs:
        return starts, dims
    rows = current().emit("size", (), DType.int32, tensor=load.attrs["tensor"], dim=len(dims) - 2)
    end, first = Tile(load.attrs["end"]), Tile(starts[-2])
    row = Tile(rows) - end + first
    if "begin" in load.attrs:
        begin = Tile(load.attrs["begin"])
        end, row = where(begin > first, -begin, end), where(begin > first, first - begin, row)
    starts[-2] = node_of(row)
    return [end._node, *starts], (None, *dims)


def commit_copies() -> None:
    """Close a group of asynchronous copies."""
    current().emit("copy_commit")


def wait_copies(pending: int = 0) -> None:
    """Wait until at most `pending` of this unit's groups of copies are unfinished."""
    recent = since_last("copy_wait", pending=pending)
    if recent is None or any(node.op == "copy_commit" for node in recent):
        current().emit("copy_wait", pending=pending)


class Signal:
    """`slots` counting barriers, each of which completes a phase after `arrivals` planes or bulk loads."""

    def __init__(self, name: str, slots: int, arrivals: int, *, by_units: bool = False) -> None:
        """One lane arrives for its plane, unless `by_units`. That is slower, and is not for copies to arrive at."""
        self._spec = ir.SignalSpec(name, slots, arrivals, by_units)
        current().kernel.signals.append(self._spec)

    def arrive(self, slot: Value, *, stored: bool = False) -> None:
        """Count one arrival for each plane of the role. `stored` says that it hands over what they have stored."""
        current().emit("arrive", [node_of(slot, DType.int32)], signal=self._spec, stored=stored)

    def arrive_when_copied(self, slot: Value) -> None:
        """Count one arrival for each unit of the role, once the asynchronous copies that it has started land."""
        current().emit("arrive_copies", [node_of(slot, DType.int32)], signal=self._spec)

    def wait(self, slot: Value, parity: Value) -> None:
        """Wait for the phase of this parity. The first has parity 0, so waiting for 1 before it returns at once."""
        current().emit("signal_wait", [node_of(slot, DType.int32), node_of(parity, DType.int32)], signal=self._spec)
