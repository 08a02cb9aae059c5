"""The state of a running cube, and the operations that touch it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from attnkit._errors import InvalidInput
from attnkit.backends.interpreter.faults import fault, garbage
from attnkit.backends.interpreter.memory import GlobalTensor
from attnkit.backends.interpreter.ordering import Event, Role, SignalSlot
from attnkit.backends.interpreter.shared import SharedSlot
from attnkit.backends.interpreter.values import Values, aligned, positions, shape_of
from attnkit.dsl import evaluate, ir
from attnkit.dsl.ir import Node
from attnkit.layout import Owner
from attnkit.targets import DType

_COARSE_BITS = -1 << 10
"""What a coarse matrix instruction keeps of a float32 sum: 13 bits of fraction."""


class Cube(NamedTuple):
    """What the roles of one cube have in common."""

    tensors: Mapping[str, GlobalTensor]
    buffers: dict[ir.Buffer, list[SharedSlot]]
    signals: dict[ir.SignalSpec, list[SignalSlot]]


class Frame:
    """One role's values, and the asynchronous work that it has started."""

    def __init__(self, cube: Cube, role: Role, values: Values) -> None:
        self.cube, self.role, self.values = cube, role, values
        self.copies: list[list[Callable[..., None]]] = [[]]
        """Groups, oldest first; the last is still open."""
        self.products: list[Callable[[], None]] = []
        self.failed = False

    def slot(self, node: Node, buffer: ir.Buffer, index: Node) -> SharedSlot:
        """A slot of shared memory."""
        return self.cube.buffers[buffer][self._index(node, buffer, index)]

    def signal(self, node: Node, index: Node) -> SignalSlot:
        """A slot of the node's signal."""
        return self.cube.signals[node.attrs["signal"]][self._index(node, node.attrs["signal"], index)]

    def _index(self, node: Node, owner: ir.Buffer | ir.SignalSpec, index: Node) -> int:
        value = int(self.values[index])
        if not 0 <= value < owner.slots:
            raise fault(node, f"{owner.name!r} has {owner.slots} slots, and no slot {value}.")
        return value


Step = Callable[[Frame], Any]
"""Runs a node, and returns its value if it has one."""


def _load(node: Node) -> Step:
    name, locate = node.attrs["tensor"].name, positions(node)
    return lambda frame: frame.cube.tensors[name].load(node, *locate(frame.values))


def _store(node: Node) -> Step:
    name, locate, value = node.attrs["tensor"].name, positions(node), aligned(node.args[-1], node.axes)
    write = GlobalTensor.store if node.op == "store" else GlobalTensor.add
    return lambda frame: write(frame.cube.tensors[name], node, *locate(frame.values), value(frame.values))


def _variable(node: Node) -> Step:
    undefined = garbage(shape_of(node), node.dtype)
    return lambda frame: undefined


def _assign(node: Node) -> Step:
    variable, value, shape = node.args[0], aligned(node.args[1], node.axes), shape_of(node)

    def run(frame: Frame) -> None:
        frame.values[variable] = np.broadcast_to(value(frame.values), shape)

    return run


def _shared_load(node: Node) -> Step:
    return lambda frame: frame.slot(node, node.attrs["buffer"], node.args[0]).read(node, frame.role, node.axes)


def _shared_gather(node: Node, frame: Frame) -> np.ndarray:
    whole = frame.slot(node, node.attrs["buffer"], node.args[0]).read(node, frame.role, node.axes, anywhere=True)
    return whole[np.ix_(*(frame.values[each] for each in node.args[1:]))]


def _shared_store(node: Node, frame: Frame) -> None:
    slot = frame.slot(node, node.attrs["buffer"], node.args[0])
    slot.start_write(node, frame.role, node.axes)
    slot.land(frame.role.event(node, node.axes), frame.values[node.args[1]], [axis.name for axis in node.axes])


def _bins(node: Node) -> Step:
    """A plane reaches only its own bins. An addition counts as a write that may follow another at once."""
    buffer, shape, operands = node.attrs["buffer"], shape_of(node), [aligned(arg, node.axes) for arg in node.args]
    owners = tuple(axis.without(Owner.REGISTER, Owner.LANE) for axis in node.axes if axis.owned_by(Owner.PLANE))

    def run(frame: Frame) -> np.ndarray:
        slot, taken = frame.cube.buffers[buffer][0], np.zeros(shape, evaluate.numpy_dtype(node.dtype))
        index, operand = (np.broadcast_to(each(frame.values), shape) for each in operands)
        index, words = index[operand] if node.op == "bins_take" else index, slot.contents.T.flatten()
        if ((index < 0) | (index >= words.size)).any():
            raise fault(node, f"{buffer.name!r} has {words.size} bins, and not {index.min()} to {index.max()}.")
        if slot.written and slot.written.node.op != node.op and not frame.role.follows(slot.written, owners):
            raise fault(node, f"no barrier lies between this and the last write of {buffer.name!r}.")
        if node.op == "bins_take":
            taken[operand], words[index] = words[index], 0
        else:
            np.add.at(words, index, operand)
        slot.land(frame.role.event(node, owners), words.reshape(slot.contents.T.shape).T, list(slot.names))
        return taken

    return run


def _copy_async(node: Node) -> Step:
    load, names = _load(node), [axis.name for axis in node.axes]
    kept = tuple(slice(node.attrs["buffer"].layout.shape[name]) for name in names)

    def run(frame: Frame) -> None:
        slot, value = frame.slot(node, node.attrs["buffer"], node.args[-1]), load(frame)[kept]
        slot.start_write(node, frame.role, node.axes)
        frame.copies[-1].append(lambda event=None: slot.land(event or frame.role.event(node, node.axes), value, names))

    return run


def _copy_wait(node: Node, frame: Frame) -> None:
    while len(frame.copies) - 1 > node.attrs["pending"]:
        for land in frame.copies.pop(0):
            land()


def _arrive_copies(node: Node, frame: Frame) -> None:
    signal, landings = frame.signal(node, node.args[0]), [land for group in frame.copies for land in group]
    frame.copies, event = [[]], Event(node, signal, signal.phase, None)

    def land_all() -> None:
        for land in landings:
            land(event)

    signal.expect(node, frame.role, land_all, signal.spec.arrivals)


def _bulk_load(node: Node) -> Step:
    shape = node.attrs["buffer"].layout.shape
    (*corner, number, _), sizes = node.args, list(shape.values())
    sizes[-1] //= node.attrs["pieces"]
    grids = dict(zip(shape, np.indices(sizes, np.int64, sparse=True), strict=True))

    def piece(frame: Frame) -> np.ndarray:
        tensor = frame.cube.tensors[node.attrs["tensor"].name]
        starts = zip(corner, node.attrs["dims"], strict=True)
        indices = [frame.values[start].astype(np.int64) + grids.get(name, 0) for start, name in starts]
        inside, shifted = np.ones(sizes, bool), False
        if len(indices) > len(tensor.shape):
            end, rows = indices.pop(0), tensor.shape[-2]
            inside &= (indices[-2] >= 0) & (indices[-2] < rows) & (abs(end) <= rows)
            indices[-2] = indices[-2] + (end - rows if (shifted := bool(end >= 0)) else -end)
        for index, size in zip(indices, tensor.shape, strict=True):
            inside &= (index >= 0) & (index < size)
        if shifted and not inside.flat[0]:
            raise fault(node, "a bulk load with an `end` starts outside its tensor, which faults on hardware.")
        return tensor.load(node, indices, inside)

    def run(frame: Frame) -> np.ndarray:
        """The node's value is its pieces so far. They start on their way together, with the last."""
        value = np.concatenate([frame.values[node], piece(frame)], axis=-1) if frame.values[number] else piece(frame)
        if frame.values[number] < node.attrs["pieces"] - 1:
            return value
        slot, signal = frame.slot(node, node.attrs["buffer"], node.args[-1]), frame.signal(node, node.args[-1])
        slot.start_write(node, frame.role, None)
        event = Event(node, signal, signal.phase, None)
        signal.expect(node, frame.role, lambda: slot.land(event, value, list(shape)))
        return value

    return run


def _counter(node: Node, frame: Frame) -> np.ndarray | None:
    counters, at = frame.cube.tensors[node.attrs["tensor"].name], ([frame.values[node.args[0]]], np.asarray(True))
    if node.op == "count_up":
        counters.add(node, *at, np.asarray(1, np.int32))
        return None
    count, arrivals = counters.load(node, *at), frame.values[node.args[1]]
    if node.op == "count_wait" and count != arrivals:
        raise fault(node, f"this waits for {arrivals} arrivals, but the cubes before this one make {count}.")
    return np.asarray(count >= arrivals)


def _product(node: Node) -> Step:
    spec: ir.Product = node.attrs["product"]
    variable = node.args[0]
    sides = list(zip(node.args[1:], spec.buffers, ((spec.m, spec.k), (spec.n, spec.k)), strict=True))
    held = [None if buffer else aligned(arg, axes) for arg, buffer, axes in sides]
    kinds = [(buffer or arg).dtype for arg, buffer, _ in sides]

    def read(frame: Frame) -> list[np.ndarray]:
        return [
            frame.slot(node, buffer, arg).read(node, frame.role, axes) if buffer else fetch(frame.values)  # type: ignore[misc]
            for (arg, buffer, axes), fetch in zip(sides, held, strict=True)
        ]

    def multiply(frame: Frame) -> None:
        # In float32, BLAS would round a sum by the tile's shape, and the two passes would get different scores.
        a, b = (evaluate.widen(x, kind).astype(np.float64) for x, kind in zip(read(frame), kinds, strict=True))
        if spec.instruction and spec.instruction.flushes:
            least = 2.0**-14 if spec.instruction.dtype is DType.float16 else 2.0**-126
            a, b = (np.where(abs(x) < least, 0, x) for x in (a, b))
        total = a @ b.T if node.axes[0] == spec.m else b @ a.T
        total = evaluate.convert(frame.values[variable] + total if spec.accumulate else total, node.dtype)
        if spec.instruction and spec.instruction.coarse:
            total = (total.view(np.int32) & _COARSE_BITS).view(np.float32)
        frame.values[variable] = total

    def start(frame: Frame) -> None:
        # Hardware reads at some moment between the start and the wait, so the operands must be sound at both.
        read(frame)
        slots = [frame.slot(node, buffer, arg) for arg, buffer, _ in sides if buffer]
        versions = [slot.written for slot in slots]

        def finish() -> None:
            for slot, version in zip(slots, versions, strict=True):
                if slot.written is not version:
                    raise fault(node, f"{slot.name} was overwritten before this product was waited for.")
            multiply(frame)

        frame.products.append(finish)

    return start if spec.instruction and spec.instruction.asynchronous else multiply


def _product_wait(node: Node, frame: Frame) -> None:
    while len(frame.products) > node.attrs["pending"]:
        frame.products.pop(0)()


def report(message: str) -> None:
    """Tell of a failed check. If this returns, the kernel runs on as it does on a GPU."""
    raise InvalidInput(message)


def _check(node: Node, frame: Frame) -> None:
    if not frame.values[node.args[0]].all():
        report(node.attrs["message"])
        frame.failed = True


def _failed(frame: Frame) -> np.ndarray:
    failed, frame.failed = frame.failed, False
    return np.asarray(failed)


def _unprepared(effect: Callable[[Node, Frame], Any]) -> Callable[[Node], Step]:
    return lambda node: functools.partial(effect, node)


EFFECTS: dict[str, Callable[[Node], Step]] = {
    "load": _load,
    "prefetch": _load,
    "store": _store,
    "atomic_add": _store,
    "variable": _variable,
    "assign": _assign,
    "shared_load": _shared_load,
    "shared_gather": _unprepared(_shared_gather),
    "shared_store": _unprepared(_shared_store),
    "bins_add": _bins,
    "bins_take": _bins,
    "copy_async": _copy_async,
    "copy_commit": lambda node: lambda frame: frame.copies.append([]),
    "copy_wait": _unprepared(_copy_wait),
    "bulk_load": _bulk_load,
    "arrive": lambda node: lambda frame: frame.signal(node, node.args[0]).arrive(node, frame.role),
    "arrive_copies": _unprepared(_arrive_copies),
    **dict.fromkeys(("count_up", "count_wait", "count_test"), _unprepared(_counter)),
    "barrier": lambda node: lambda frame: frame.role.barrier(node.attrs["scope"]),
    "product": _product,
    "product_wait": _unprepared(_product_wait),
    "hint": lambda node: lambda frame: None,
    "check": _unprepared(_check),
    "failed": lambda node: _failed,
}
