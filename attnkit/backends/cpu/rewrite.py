"""Copies a kernel into the smaller language that this back end lowers.

Shared and global accesses both become `load`, `store` and `atomic_add` with a `Place`, a product's operands are
always tiles, and needless copies and what only orders planes are dropped. Two operations are new: `position`, the
offset of its operands' coordinates in a memory layout that strides cannot describe, and `padding`, for a hint of it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from attnkit._errors import Unavailable
from attnkit.backends.cpu.checks import guarded
from attnkit.backends.cpu.copies import handovers, needless_buffers
from attnkit.backends.cpu.lines import through_memory
from attnkit.backends.cpu.padding import skippable
from attnkit.backends.cpu.patterns import has_lanes
from attnkit.backends.cpu.place import Place
from attnkit.backends.cpu.row_tables import replace_copies
from attnkit.backends.signature import Argument, stride_of
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.dsl.passes import remove_dead_code
from attnkit.layout import Axis, Owner
from attnkit.targets import DType
from attnkit.targets.cpu import Processor

_DROPPED = frozenset({"barrier", "hint", "product_wait"})
_KEPT = ir.VALUES | {"variable", "assign", "loop", "when", "check", "store", "atomic_add", "shared_store", "product"}
_KEPT |= {"bins_add", "bins_take"}


def rewrite(kernel: ir.Kernel, processor: Processor) -> list[Node]:
    """The body of the copy. Raises `Unavailable` for what a CPU cannot do."""
    if kernel.target.vendor != "cpu" or kernel.planes != 1:
        raise Unavailable(
            f"the kernel {kernel.name!r} has {kernel.planes} planes of {kernel.target}; the CPU runs one plane of cpu."
        )
    copy = attrs.evolve(kernel, body=_Rewriter(kernel, processor).block(kernel.body))
    replace_copies(copy.body, kernel.target.plane_size)
    remove_dead_code(copy)
    return copy.body


class _Rewriter:
    def __init__(self, kernel: ir.Kernel, processor: Processor) -> None:
        self._lanes, self._instructions = kernel.target.plane_size, {each.mnemonic for each in processor.instructions}
        self._half_precision = kernel.half_precision
        self._copies: dict[Node, Node] = {}
        self._handovers = set(handovers(kernel.body))
        self._needless = needless_buffers(kernel.body)
        self._contents: dict[ir.Buffer, Node] = {}
        self._grains = skippable(kernel.body, self._lanes)

    def block(self, body: Sequence[Node]) -> list[Node]:
        block: list[Node] = []
        for node in body:
            if grain := self._grains.get(node):
                count = self._copies[node.args[0]]
                _append(block, node, "padding", (count,), count.dtype, (), axis=node.attrs["axis"], grain=grain)
            if node.op in _DROPPED:
                continue
            self._require_available(node)
            args, buffer = tuple(self._copies[arg] for arg in node.args), node.attrs.get("buffer")
            if node in self._handovers:
                self._copies[node.args[0]] = args[1].args[0]
            elif buffer in self._needless and node.op == "shared_store":
                self._contents[buffer] = args[1]
            elif buffer in self._needless:
                self._copies[node] = self._contents[buffer]
            elif node.op in ("expand", "line_sums"):
                block += through_memory(attrs.evolve(node, args=args), self._lanes)
                self._copies[node] = block[-1]
            else:
                self._copies[node] = copy = self._simplified(attrs.evolve(node, args=args), block)
                copy.body = self.block(node.body)
                block += guarded(copy) if copy.op == "check" else [copy]
        return block

    def _require_available(self, node: Node) -> None:
        where = f"{node.origin.file}:{node.origin.line}"
        if node.op not in _KEPT:
            raise Unavailable(f"{where}: the CPU has no {node.op}. Choose components that copy through registers.")
        used = node.attrs["product"].instruction if node.op == "product" else None
        if used and used.mnemonic not in self._instructions:
            raise Unavailable(f"{where}: this CPU has no {used.mnemonic}. Multiply without a matrix instruction.")
        for axis in node.axes:
            if axis.owned_by(Owner.PLANE) or any(self._lanes % (d.size * d.step) for d in axis.owned_by(Owner.LANE)):
                raise Unavailable(f"{where}: the layout {axis} does not divide one plane of {self._lanes} lanes.")

    def _simplified(self, node: Node, block: list[Node]) -> Node:
        if node.op in ("load", "store", "atomic_add"):
            tensor, access = node.attrs["tensor"], ir.Access.of(node)
            terms = [
                (index, stride_of(tensor, dim) or 1)
                for indices in (access.starts, access.offsets)
                for dim, index in enumerate(indices)
            ]
            place = Place(tensor, _nonzero(terms), access.masks)
            return _access(node, node.op, place, () if node.op == "load" else node.args[-1:])
        if node.op in ("shared_load", "shared_store"):
            place = _shared_place(node, node.attrs["buffer"], node.args[0], block)
            return _access(node, node.op.removeprefix("shared_"), place, node.args[1:])
        if node.op == "bins_add":
            return _access(node, "atomic_add", Place(node.attrs["buffer"], ((node.args[0], 1),)), node.args[1:])
        if node.op == "bins_take":
            place = Place(node.attrs["buffer"], ((node.args[0], 1),), node.args[1:])
            block.append(taken := _access(node, "load", place, ()))
            block.append(_access(node, "store", place, (_append(block, node, "const", (), node.dtype, (), value=0),)))
            return attrs.evolve(node, op="identity", args=(taken,), attrs={})
        if node.op == "shared_gather":
            place = _shared_place(node, node.attrs["buffer"], node.args[0], block, node.args[1:])
            return _access(node, "load", place, ())
        if node.op == "exp2":
            node.attrs = {"rough": node.loose and self._half_precision}
        if node.op == "product":
            product, operands = node.attrs["product"], []
            for operand, buffer, axis in zip(node.args[1:], product.buffers, (product.m, product.n), strict=True):
                if buffer in self._contents:
                    operand = self._contents[buffer]
                elif buffer is not None:
                    load = attrs.evolve(node, dtype=buffer.dtype, axes=(axis, product.k))
                    operand = _access(load, "load", _shared_place(load, buffer, operand, block), ())
                    operand.attrs["for_product"] = True
                    plain = product.instruction is None and buffer.dtype is node.dtype
                    operand.attrs["by_elements"] = plain and not has_lanes(operand.axes)
                    block.append(operand)
                for dtype in (DType.float32, node.dtype) if node.dtype.is_float else (node.dtype,):
                    if operand.dtype not in (dtype, node.dtype) and not product.instruction:
                        operand = _append(block, node, "cast", (operand,), dtype, operand.axes)
                operands.append(operand)
            node.args = (node.args[0], *operands)
        return node


def _access(node: Node, op: str, place: Place, value: tuple[Node, ...]) -> Node:
    return Node(op, (*place.nodes, *value), {"place": place}, node.dtype, node.axes, node.origin, [])


def _shared_place(node: Node, buffer: ir.Buffer, slot: Node, block: list[Node], at: Sequence[Node] = ()) -> Place:
    layout = buffer.layout
    at = at or [_append(block, node, "iota", (), DType.int32, (axis,)) for axis in node.axes]
    coordinates = {axis.name: each for axis, each in zip(node.axes, at, strict=True)}
    terms = [(slot, buffer.slot_bytes // buffer.dtype.bytes)]
    if layout.swizzle is None and len(layout.digits) == len(coordinates):
        terms += [(coordinates[digit.axis], digit.stride) for digit in layout.digits]
    else:
        operands, names = tuple(coordinates.values()), tuple(coordinates)
        terms.append(
            (_append(block, node, "position", operands, DType.int32, node.axes, layout=layout, names=names), 1)
        )
    return Place(buffer, _nonzero(terms))


def _append(
    block: list[Node], user: Node, op: str, args: tuple[Node, ...], dtype: DType, axes: tuple[Axis, ...], **facts: Any
) -> Node:
    block.append(Node(op, args, facts, dtype, axes, user.origin, []))
    return block[-1]


def _nonzero(terms: Sequence[tuple[Node, int | Argument]]) -> tuple[tuple[Node, int | Argument], ...]:
    return tuple((index, stride) for index, stride in terms if index.op != "const" or index.attrs["value"])
