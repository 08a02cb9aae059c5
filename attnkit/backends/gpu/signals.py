"""Hopper's counting barriers in shared memory, and its named barriers."""

from __future__ import annotations

from attnkit.backends.gpu.shared_access import SharedMemory
from attnkit.backends.gpu.values import Values
from attnkit.dsl import ir
from attnkit.dsl.ir import Node

_FIRST_TURN_BARRIER = 8
PROXY_FENCE = 'asm volatile("fence.proxy.async.shared::cta;" ::: "memory");'
"""Makes a unit's stores to shared memory visible to the copy engine and to warpgroup products."""


def signal_address(memory: SharedMemory, signal: ir.SignalSpec, slot: str) -> str:
    return f"ak_shared_address + {memory.start[signal]} + 8 * {slot}"


def initialise_signals(memory: SharedMemory) -> None:
    code = memory.values.code
    code.helper(
        "ak_signal_init",
        "AK_DEVICE void ak_signal_init(u32 signal, u32 arrivals) {\n"
        '  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(signal), "r"(arrivals) : "memory");\n}',
    )
    with code.block("if (unit == 0)"):
        for signal in memory.values.kernel.signals:
            arrivals = signal.arrivals * (memory.values.kernel.target.plane_size if signal.by_units else 1)
            for slot in range(signal.slots):
                code.line(f"ak_signal_init({signal_address(memory, signal, str(slot))}, {arrivals});")
        code.line(PROXY_FENCE)
    code.line("__syncthreads();")


def arrive(memory: SharedMemory, node: Node) -> None:
    values = memory.values
    signal = signal_address(memory, node.attrs["signal"], values.element(node.args[0], {}))
    if node.attrs["stored"]:
        values.code.line(PROXY_FENCE)
    if node.attrs["signal"].by_units:
        values.code.line(f'asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"({signal}) : "memory");')
        return
    values.code.helper(
        "ak_arrive",
        "AK_DEVICE void ak_arrive(u32 signal) {\n"
        '  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0];}"\n'
        '      :: "r"(signal) : "memory");\n}',
    )
    values.code.line("__syncwarp();")  # one lane arrives for all
    values.code.line(f"ak_arrive({signal});")


def arrive_copies(memory: SharedMemory, node: Node) -> None:
    signal = signal_address(memory, node.attrs["signal"], memory.values.element(node.args[0], {}))
    statement = "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
    memory.values.code.line(f'asm volatile("{statement}" :: "r"({signal}) : "memory");')


def signal_wait(memory: SharedMemory, node: Node) -> None:
    values = memory.values
    values.code.helper(
        "ak_signal_wait",
        "AK_DEVICE void ak_signal_wait(u32 signal, u32 parity) {\n"
        '  asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}"\n'
        '      :: "r"(signal), "r"(parity) : "memory");\n}',
    )
    slot, parity = (values.element(arg, {}) for arg in node.args)
    values.code.line(f"ak_signal_wait({signal_address(memory, node.attrs['signal'], slot)}, {parity});")

    if any(each.op == "arrive_copies" and each.attrs == node.attrs for each in values.placement.order):
        values.code.line(PROXY_FENCE)


def named_barrier(operation: str, number: str, planes: int) -> str:
    return f'asm volatile("bar.{operation} %0, {32 * planes};" :: "r"({number}) : "memory");'


def turn(values: Values, node: Node) -> None:
    """Each group has a named barrier, at which it waits and the group before it arrives."""
    planes, kind = node.attrs["planes"], node.attrs["kind"]
    groups = values.planes // planes
    if groups == 1:
        return
    take = named_barrier("sync", f"{_FIRST_TURN_BARRIER} + plane / {planes}", 2 * planes)
    give = named_barrier("arrive", f"{_FIRST_TURN_BARRIER} + (plane / {planes} + 1) % {groups}", 2 * planes)
    statements = {"take_turn": take, "give_turn": give}
    statements |= {
        "first_turn": f"if (plane >= {values.planes - planes}) {give}",
        "last_turn": f"if (plane < {planes}) {take}",
    }
    values.code.line(statements[kind])
