"""Hopper's copy engine (TMA), which moves boxes of a tensor to and from shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from attnkit.backends.gpu import shared_memory
from attnkit.backends.gpu.indices import UnitPart, first_copy
from attnkit.backends.gpu.shared_access import SharedMemory
from attnkit.backends.gpu.signals import PROXY_FENCE, signal_address
from attnkit.backends.gpu.values import Values
from attnkit.backends.signature import tensor_maps_of
from attnkit.dsl import ir
from attnkit.dsl.builder import fail
from attnkit.dsl.ir import Node
from attnkit.layout import Owner

FINISH_READING = 'asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");'
"""Waits until the engine has read what this unit asked it to write."""


def _call(values: Values, node: Node, starts: Sequence[Node], moved: Mapping[str, str], *addresses: str) -> str:
    """One box, from its corner in shared memory and, for a load, its signal."""
    rank, loading = len(starts), node.op == "bulk_load"
    box = "[%0, {" + ",".join(f"%{1 + len(addresses) + i}" for i in range(rank)) + "}]"
    name = f"ak_bulk_{node.op.rpartition('_')[2]}_{rank}d"
    copy, action = ("cp.reduce", ".add") if node.op == "atomic_add" else ("cp", "")
    instruction = f'{copy}.async.bulk.tensor.{rank}d.global.shared::cta{action}.bulk_group "\n      "{box}, [%1];'
    if loading:
        instruction = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes "
        instruction += f'"\n      "[%1], {box}, [%2];'
    words = [*["tile", "signal"][: len(addresses)], *(f"c{i}" for i in range(rank))]
    operands = ", ".join(f'"r"({word})' for word in words)
    values.code.helper(
        name,
        f"AK_DEVICE void {name}(const ak_tensor_map* map, {', '.join(f'int {word}' for word in words)}) {{\n"
        f'  asm volatile("{instruction}"\n      :: "l"(map), {operands} : "memory");\n}}',
    )
    corner = [
        f"{values.element(start, {})} + {moved.get(axis, 0)}".removesuffix(" + 0")
        for start, axis in zip(starts, node.attrs["dims"], strict=True)
    ]
    chosen, *unshifted = (f"&{values.parameter(each)}" for each in tensor_maps_of(node))
    if unshifted:
        chosen, corner[0] = f"{corner[0]} < 0 ? {unshifted[0]} : {chosen}", f"abs({corner[0]})"
    return f"{name}({chosen}, {', '.join([*addresses, *reversed(corner)])});"


def bulk_load(memory: SharedMemory, node: Node) -> None:
    (*starts, number, slot), values, buffer = node.args, memory.values, node.attrs["buffer"]
    rows, pieces, piece = buffer.layout.digits[1], node.attrs["pieces"], values.element(number, {})
    signal = signal_address(memory, node.attrs["signal"], values.element(slot, {}))
    panels = [digit for digit in buffer.layout.digits if digit.unit > 1]
    expect = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], {buffer.layout.elements * buffer.dtype.bytes};"
    to, first = f"ak_shared_address + {memory.slot(buffer, slot)}", ""
    if pieces > 1:
        to, first = f"{to} + {piece} * {rows.size // pieces * rows.stride * buffer.dtype.bytes}", f"if ({piece} == 0) "
    with values.code.block("" if pieces > 1 else "if (plane == 0 && lane == 0)"):
        values.code.line(f'{first}asm volatile("{expect}" :: "r"({signal}) : "memory");')
        for counts in itertools.product(*(range(digit.size) for digit in panels)):
            moved = {digit.axis: str(count * digit.unit) for digit, count in zip(panels, counts, strict=True)}
            offset = sum(count * digit.stride for digit, count in zip(panels, counts, strict=True))
            values.code.line(_call(values, node, starts, moved, f"{to} + {offset * buffer.dtype.bytes}", signal))


def bulk_write(memory: SharedMemory, node: Node) -> None:
    """Each plane stages its own part and sends it off, so no plane waits for another."""
    values, code, buffer = memory.values, memory.values.code, node.attrs["via"]
    tensor_map = tensor_maps_of(node)[0].tensor_map
    assert tensor_map is not None
    box = dict(zip(node.attrs["dims"], tensor_map.box, strict=True))
    if any(axis.plane_run % box[axis.name] for axis in node.axes):
        raise fail(f"each plane's part of {buffer.name!r} must be whole panels. Use narrower ones.", node.origin)
    corners = [
        sorted({axis.coordinate(r) // box[axis.name] * box[axis.name] for r in range(axis.registers)})
        for axis in node.axes
    ]
    in_place = shared_memory.is_written_in_place(node)
    if not in_place:
        code.line(f"{FINISH_READING} __syncwarp();")
        shared_memory.write(memory, buffer, None, node.args[-1], node.axes)
    code.line(f"{PROXY_FENCE} __syncwarp();")
    with code.block(f"if ({' && '.join(['lane == 0', *first_copy(node.axes, 0, values.planes)])})"):
        for corner in itertools.product(*corners):
            moved = {
                axis.name: f"{UnitPart.of(axis, [Owner.PLANE]).text(code, axis.name)} + {start}"
                for axis, start in zip(node.axes, corner, strict=True)
            }
            tile = f"ak_shared_address + {memory.start[buffer]} + {memory.offset(buffer, moved)}"
            code.line(_call(values, node, ir.Access.of(node).starts, moved, tile))
        code.line('asm volatile("cp.async.bulk.commit_group;" ::: "memory");')
        if in_place:
            code.line(FINISH_READING)
