"""Walks a kernel's nodes in trace order, and writes the statement for each."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence

from attnkit.backends.gpu import (
    copy_engine,
    counters,
    global_memory,
    interleaving,
    lanes,
    lines,
    pressure,
    products,
    shared_memory,
    signals,
    split_products,
    wgmma,
)
from attnkit.backends.gpu.checks import Checks
from attnkit.backends.gpu.code import comment
from attnkit.backends.gpu.dialect import C_TYPES
from attnkit.backends.gpu.gathers import Gathers
from attnkit.backends.gpu.load_counts import LoadCounts
from attnkit.backends.gpu.shared_access import SharedMemory
from attnkit.backends.gpu.stagger import Stagger
from attnkit.backends.gpu.strips import write_strips
from attnkit.backends.gpu.values import Values, unsupported
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.targets import DType

_WARPGROUP = 4
_ON_VALUES: dict[str, Callable[[Values, Node], None]] = {
    "load": global_memory.load,
    "prefetch": global_memory.prefetch,
    "store": global_memory.store,
    "atomic_add": global_memory.store,
    "reduce": lanes.reduce,
    "scan": lanes.scan,
    "any": lanes.vote,
    "expand": lines.expand,
    "line_sums": lines.line_sums,
}
_ON_MEMORY: dict[str, Callable[[SharedMemory, Node], None]] = {
    "shared_load": shared_memory.load,
    "shared_store": shared_memory.store,
    "bins_add": shared_memory.add_to_bins,
    "bins_take": shared_memory.take_from_bins,
    "copy_async": shared_memory.copy_async,
    "bulk_load": copy_engine.bulk_load,
    "arrive": signals.arrive,
    "arrive_copies": signals.arrive_copies,
    "signal_wait": signals.signal_wait,
    "product_wait": wgmma.product_wait,
}


class Statements:
    """Writes the body of one kernel."""

    def __init__(self, values: Values) -> None:
        self.values, self.code, self.memory = values, values.code, SharedMemory(values)
        self.checks = Checks(values)
        self.roles = [node for node in values.kernel.body if node.op == "role"]
        self._current_role: Node | None = None
        self._function = ""
        hints = (node.attrs for node in values.placement.order if node.op == "hint")
        self._reads_ahead = max((hint["reads"] for hint in hints if hint["kind"] == "read_ahead"), default=0)
        self._on_amd, self._loads = values.kernel.target.vendor == "amd", LoadCounts(values)
        self._stagger, gathers = Stagger(values, self._loads), Gathers(self.memory)
        self._delegated = {"check": self.checks.check, "failed": self.checks.failed, "shared_gather": gathers.write}
        running = filter(wgmma.is_asynchronous, values.placement.order)
        asynchronous = {buffer for node in running for buffer in node.attrs["product"].buffers}
        self._needs_proxy_fence = any(
            node.op in ("shared_store", "copy_async") and node.attrs["buffer"] in asynchronous
            for node in values.placement.order
        )

    def body(self, nodes: Sequence[Node]) -> None:
        place = 0
        while place < len(nodes):
            node, place = nodes[place], place + 1
            if node.attrs.get("kind") == "strips":
                place += write_strips(self.values, node.attrs["axis"], nodes[place:], self.body)
            elif node in self.values.placement.aliases:
                self.values.storage[node] = self.values.storage[node.args[0]]
            elif node not in self.values.placement.inlined:
                self._credit(node)
                self._statement(node)

    def run_to_exit(self, nodes: Sequence[Node]) -> None:
        """A kernel's body, or a role's. Shared memory must outlive the copy engine's reads of it."""
        self.body(nodes)
        self.checks.report()
        if any("via" in node.attrs for node in ir.walk([each for each in nodes if each.op != "role"])):
            self.code.line(copy_engine.FINISH_READING)

    def _credit(self, node: Node) -> None:
        """Name the component whose code follows."""
        function = node.origin.function.partition(".<locals>")[0]
        if function != self._function:
            self._function = function
            self.code.line(comment(f"{function} ({os.path.basename(node.origin.file)}:{node.origin.line})"))

    def _statement(self, node: Node) -> None:
        if (node.dtype is DType.float64 and node.op != "load") or (node.op == "atomic_add" and node.dtype.bytes < 4):
            raise unsupported(node, self.values.kernel.target)
        if "via" in node.attrs:
            copy_engine.bulk_write(self.memory, node)
        elif node.op in _ON_VALUES:
            _ON_VALUES[node.op](self.values, node)
            if node.op == "load" and len(node.axes) > 1 and self._reads_ahead and self._on_amd and self.memory.in_loop:
                self.code.line(self.values.dialect.keep_order())  # or each is decoded before the next is started
        elif node.op in _ON_MEMORY:
            _ON_MEMORY[node.op](self.memory, node)
        elif node.op in ("count_up", "count_wait", "count_test"):
            counters.write(self.values, node, (self._current_role or self.values.kernel).body, self._role_barrier)
        elif node.op in ir.ELEMENTWISE or node.op == "read":
            self._value(node)
        else:
            (self._delegated.get(node.op) or getattr(self, f"_{node.op}"))(node)

    def _value(self, node: Node) -> None:
        values, reading = self.values, node.op == "read"
        if not node.axes and node.dtype.bytes != 2:
            value = values.element(node.args[0] if reading else node, {})
            self.code.line(f"const {C_TYPES[node.dtype]} {values.allocate(node).name} = {value};")
            return
        storage = values.allocate(node)
        self.code.line(storage.declaration())
        values.fill(storage, node.args[0] if reading else node, computing=not reading)

    def _opaque(self, node: Node) -> None:
        value, name = self.values.element(node.args[0], {}), self.values.allocate(node).name
        self.code.line(f"int {name} = {value}; {self.values.dialect.pin(name)}")

    def _variable(self, node: Node) -> None:
        self.code.line(pressure.declaration(self.values, node))

    def _assign(self, node: Node) -> None:
        variable, value = node.args
        if self.values.storage.get(value) is not self.values.storage[variable]:
            self.values.fill(self.values.storage[variable], value)
            wgmma.keep_copy(self.values, node)
        if self._reads_ahead:
            products.set_aside(self.values, variable)
        self._stagger.assigned(node)

    def _loop(self, node: Node) -> None:
        in_role = self._current_role is not None
        with (
            pressure.isolated(self.values, node, renew=_is_steady_state(node)) if in_role else contextlib.nullcontext()
        ):
            self._write_loop(node)

    def _write_loop(self, node: Node) -> None:
        start, stop = (self.values.element(arg, {}) for arg in node.args[:2])
        name = self.values.allocate(node).name
        advance = f"= {counters.next_drawn(self.values, node, name)}" if "tensor" in node.attrs else None
        if node.attrs.get("dealt"):
            planes = self.values.planes
            start, advance = f"plane + lane * {planes}", f"+= {planes * self.values.kernel.target.plane_size}"
        advance = advance or f"+= {node.attrs['step']}"
        order = interleaving.Interleaving(self.values, node) if interleaving.applies(self.values, node) else None
        if self._loads.additions(node):  # so that no wait in the loop need serve its first step too
            self.code.line(self._loads.wait(0))
        if order:
            order.prepare()
        self.code.line('_Pragma("unroll 1")')
        with self.code.block(f"for (int {name} = {start}; {name} < {stop}; {name} {advance})"):
            outer, self.memory.in_loop = self.memory.in_loop, self.memory.in_loop or _is_steady_state(node)
            if order:
                order.write(self.body)
            else:
                self.body(node.body)
            self.memory.in_loop = outer

    def _when(self, node: Node) -> None:
        condition = self.values.element(node.args[0], {})
        if node.attrs["rare"] and self._current_role is not None:
            condition = pressure.kept_apart(self.values, node.args[0], condition)
        with self.code.block(f"if (__builtin_expect({condition}, 0))" if node.attrs["rare"] else f"if ({condition})"):
            self.body(node.body)
        if self._on_amd and node in self._loads.branches and self._loads.runs_ahead:
            self.code.line(f"else {self._loads.wait(0)}")

    def _role(self, node: Node) -> None:
        """Roles that share a warpgroup trade its registers in one branch, which the first of them writes."""
        if node.attrs["first"] % _WARPGROUP:
            return
        kernel = self.values.kernel
        starts = [each.attrs["first"] for each in self.roles if each.attrs["first"] % _WARPGROUP == 0]
        end = min((start for start in starts if start > node.attrs["first"]), default=kernel.planes)
        opening = "else " * (node is not self.roles[0]) + f"if (cube_plane < {end})" * (end < kernel.planes)
        with self.code.block(opening):
            if registers := node.attrs["registers"]:
                share = kernel.target.processor_registers // (
                    kernel.planes * kernel.target.plane_size * kernel.resident_cubes
                )
                self.code.line(
                    f'asm volatile("setmaxnreg.{"inc" if registers > share else "dec"}.sync.aligned.u32 {registers};");'
                )
            self.code.line(pressure.RENEW)
            for role in (each for each in self.roles if node.attrs["first"] <= each.attrs["first"] < end):
                self._current_role, self.values.planes = role, role.attrs["planes"]
                stop = role.attrs["first"] + role.attrs["planes"]
                with self.code.block("else " * (role is not node) + f"if (cube_plane < {stop})" * (stop < end)):
                    self.run_to_exit(role.body)

    def _barrier(self, node: Node) -> None:
        if self._needs_proxy_fence and node.attrs["scope"] == "role":
            self.code.line(signals.PROXY_FENCE)
        if self._stagger.active and node.attrs["scope"] == "role":
            self._stagger.barrier(node)
        elif self._current_role is None or node.attrs["scope"] == "plane":
            self.code.line(self.values.dialect.barrier(node.attrs["scope"]))
        else:
            self.code.line(signals.named_barrier("sync", str(self._role_barrier), self.values.planes))

    @property
    def _role_barrier(self) -> int:
        """The named barrier of the role being written, or the cube's own."""
        return 1 + self.roles.index(self._current_role) if self._current_role else 0

    def _product(self, node: Node) -> None:
        instruction = node.attrs["product"].instruction
        if instruction is None:
            products.with_fma(self.memory, node)
        elif instruction.dtype is DType.float32 and not self._on_amd:
            split_products.product(self.memory, node)
        elif instruction.asynchronous:
            wgmma.product(self.memory, node)
        elif interleaving.applies(self.values, self.values.placement.parent.get(node)):
            products.with_instruction(self.memory, node, by_rows=node.attrs["product"].accumulate)
        else:
            # With no staged tile to make room for, AMD's compiler would put each read just before its use.
            order = self.values.placement.order
            declared = self._on_amd and (self._stagger.in_turn or any(each.op == "copy_async" for each in order))
            products.with_instruction(self.memory, node, interleaved=declared, in_flight=self._reads_ahead)

    def _copy_commit(self, node: Node) -> None:
        if not self._on_amd:
            self.code.line('asm volatile("cp.async.commit_group;" ::: "memory");')

    def _copy_wait(self, node: Node) -> None:
        wait = f'asm volatile("cp.async.wait_group {node.attrs["pending"]};" ::: "memory");'
        self.code.line(self._loads.wait(node.attrs["pending"], node) if self._on_amd else wait)

    def _hint(self, node: Node) -> None:
        if node.attrs["kind"] == "keep_order":
            self.code.line(self.values.dialect.keep_order())
        elif node.attrs["kind"] == "wait_for_leader":
            self.code.line(counters.WAIT_FOR_LEADER)
        elif node.attrs["kind"] in ("read_ahead", "interleave"):
            pass  # it holds for the whole kernel, or loop
        elif self._on_amd:
            self._stagger.turn(node)
        elif self.roles:
            signals.turn(self.values, node)


def _is_steady_state(loop: Node) -> bool:
    """Whether a loop multiplies, and no loop within it does."""
    multiplying = [
        node for node in ir.walk([loop]) if node.op == "loop" and any(n.op == "product" for n in ir.walk(node.body))
    ]
    return multiplying == [loop]
