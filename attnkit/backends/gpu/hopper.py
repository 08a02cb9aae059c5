"""Hopper's asynchronous machinery: warpgroup products, bulk copies, signals and named barriers."""

from __future__ import annotations

import itertools

from attnkit.backends.gpu.indices import Counter, UnitPart
from attnkit.backends.gpu.products import Operand
from attnkit.backends.gpu.shared_access import SharedMemory
from attnkit.backends.gpu.storage import Storage
from attnkit.backends.gpu.values import Values
from attnkit.backends.signature import tensor_map_of
from attnkit.dsl import ir
from attnkit.dsl.builder import fail
from attnkit.dsl.ir import Node
from attnkit.layout import Axis, Owner

_FIRST_TURN_BARRIER = 8
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}
PROXY_FENCE = 'asm volatile("fence.proxy.async.shared::cta;" ::: "memory");'


def pin(values: Values, storage: Storage) -> None:
    """Stop the compiler from moving the computation or the use of these registers across this point."""
    constraint = "r" if storage.packed else "f"
    statement = f'asm volatile("" : "+{constraint}"({storage.name}[i]) :: "memory");'
    values.code.line(f"AK_UNROLL for (int i = 0; i < {storage.length}; i++) {statement}")


class _Descriptor:
    """A shared operand of a warpgroup product."""

    def __init__(self, memory: SharedMemory, node: Node, side: int, free: Axis, inner: int) -> None:
        code, spec = memory.values.code, node.attrs["product"]
        buffer: ir.Buffer = spec.buffers[side]
        self._digits, self._free, self._over = buffer.layout.digits, free, spec.k
        row_bytes = self._digits[0].size * buffer.dtype.bytes
        if buffer.layout.swizzle is None or row_bytes not in _SWIZZLE_MODES:
            raise fail(f"{buffer.name!r} must be laid out in swizzled panels for this instruction.", node.origin)
        self.transposed = int(self._digits[0].axis != spec.k.name)
        self._bytes = buffer.dtype.bytes
        panel = self._digits[2].stride * self._bytes if self.transposed else 16
        fields = panel >> 4 << 16 | 8 * row_bytes >> 4 << 32 | _SWIZZLE_MODES[row_bytes] << 62
        address = f"ak_shared_address + {memory.slot(buffer, node.args[1 + side])}"
        # The hardware deals the rows of one instruction to its warps; only whole warpgroups move the start.
        groups = UnitPart.of(free, [Owner.PLANE])
        if groups.terms:
            first = f"{groups.text(code, free.name)} / {inner} * {inner}"
            address += f" + {memory.offset(buffer, {free.name: first, spec.k.name: '0'})}"
        self._name = code.fresh(f"{buffer.name}_descriptor")
        code.line(f"const u64 {self._name} = (({address}) & 0x3ffff) >> 4 | {fields:#x}ull;")

    def at(self, free: int, over: int) -> str:
        coordinates = {self._free.name: free, self._over.name: over}
        offset = sum(coordinates[d.axis] // d.unit % d.size * d.stride for d in self._digits)
        return f"{self._name} + {offset * self._bytes >> 4}"


def _instruction(values: Values, spec: ir.Product, columns: int, a: _Descriptor | None, b: _Descriptor) -> str:
    assert spec.instruction is not None
    count = columns // 2
    flags = f"{a.transposed}, {b.transposed}" if a else f"{b.transposed}"
    name = f"ak_wgmma_{spec.instruction.dtype}_n{columns}_{flags.replace(', ', '')}"
    sums = [f'"+f"(c[{i // 2 % 2} * m_stride + {i // 4 * 2 + i % 2} * n_stride])' for i in range(count)]
    inputs = ['"l"(a)'] if a else [f'"r"(a.{field})' for field in "xyzw"]
    left = f"%{count}" if a else "{" + ",".join(f"%{count + i}" for i in range(4)) + "}"
    right = count + len(inputs)
    return values.code.helper(
        name,
        f"AK_DEVICE void {name}(float* c, int m_stride, int n_stride, {'u64' if a else 'u32x4'} a, u64 b, int keep) {{\n"
        f'  asm volatile("{{.reg .pred p; setp.ne.b32 p, %{right + 1}, 0; {spec.instruction.mnemonic.format(n=columns)} "\n'
        f'      "{{{",".join(f"%{i}" for i in range(count))}}}, {left}, %{right}, p, 1, 1, {flags};}}"\n      : '
        + ",\n        ".join(", ".join(sums[i : i + 4]) for i in range(0, count, 4))
        + f'\n      : {", ".join(inputs)}, "l"(b), "r"(keep));\n}}',
    )


def product(memory: SharedMemory, node: Node) -> None:
    values, code, result = memory.values, memory.values.code, memory.values.storage[node.args[0]]
    spec: ir.Product = node.attrs["product"]
    assert spec.instruction is not None
    m, n, k = spec.m, spec.n, spec.k
    rows, _, depth = spec.instruction.shape
    columns = 4 * n.registers
    b = _Descriptor(memory, node, 1, n, columns)
    a = _Descriptor(memory, node, 0, m, rows) if spec.buffers[0] else None
    held = None if a else Operand(memory, node, 0, (m, k))
    multiply = _instruction(values, spec, columns, a, b)
    if held:
        pin(values, held.storage)
    if spec.accumulate:
        pin(values, result)
    code.line('asm volatile("wgmma.fence.sync.aligned;" ::: "memory");')
    for step, i in itertools.product(range(k.size // depth), range(0, m.registers, 2)):
        if held:
            left = held.words(values, m, k, {m.name: Counter(i), k.name: Counter(4 * step)}, 2, 4)
        elif a:
            left = a.at(m.coordinate(i), step * depth)
        corner = result.entry({m.name: Counter(i), n.name: Counter()})
        keep = int(spec.accumulate or step > 0)
        code.line(
            f"{multiply}(&{corner}, {result.stride(m)}, {result.stride(n)}, {left}, {b.at(0, step * depth)}, {keep});"
        )
    code.line('asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");')


def product_wait(memory: SharedMemory, node: Node) -> None:
    values = memory.values
    overlapped = values.placement.computed_under(node)
    for computed in overlapped:
        pin(values, values.storage[computed])
    import os

    if overlapped and not os.environ.get("NOSPLIT"):
        values.code.helper(
            "ak_end_block",
            "// ptxas hoists a wait above the work that should run under it, unless a branch lies between them.\n"
            "AK_DEVICE void ak_end_block() {\n"
            '  asm volatile("{.reg .pred p; setp.eq.u32 p, %0, 7; again: @p nanosleep.u32 0; @p bra.uni again;}"\n'
            '      :: "r"(gridDim.y) : "memory");\n}',
        )
        values.code.line("ak_end_block();")
    values.code.line(f'asm volatile("wgmma.wait_group.sync.aligned {node.attrs["pending"]};" ::: "memory");')
    for variable in node.args:
        pin(values, values.storage[variable])


def _signal(memory: SharedMemory, signal: ir.SignalSpec, slot: str) -> str:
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
            for slot in range(signal.slots):
                code.line(f"ak_signal_init({_signal(memory, signal, str(slot))}, {signal.arrivals});")
        code.line(PROXY_FENCE)
    code.line("__syncthreads();")


def arrive(memory: SharedMemory, node: Node) -> None:
    values = memory.values
    values.code.helper(
        "ak_arrive",
        "AK_DEVICE void ak_arrive(u32 signal, u32 lane) {\n"
        '  asm volatile("{.reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}"\n'
        '      :: "r"(signal), "r"(lane) : "memory");\n}',
    )
    values.code.line("__syncwarp();")  # one lane arrives for all
    values.code.line(f"ak_arrive({_signal(memory, node.attrs['signal'], values.element(node.args[0], {}))}, lane);")


def signal_wait(memory: SharedMemory, node: Node) -> None:
    values = memory.values
    values.code.helper(
        "ak_signal_wait",
        "AK_DEVICE void ak_signal_wait(u32 signal, u32 parity) {\n"
        '  asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}"\n'
        '      :: "r"(signal), "r"(parity) : "memory");\n}',
    )
    slot, parity = (values.element(arg, {}) for arg in node.args)
    values.code.line(f"ak_signal_wait({_signal(memory, node.attrs['signal'], slot)}, {parity});")


def bulk_load(memory: SharedMemory, node: Node) -> None:
    values, code, buffer, dims = memory.values, memory.values.code, node.attrs["buffer"], node.attrs["dims"]
    *starts, slot = node.args
    rank, layout = len(starts), buffer.layout
    name = f"ak_bulk_load_{rank}d"
    places = ",".join(f"%{3 + i}" for i in range(rank))
    code.helper(
        name,
        f"AK_DEVICE void {name}(u32 to, const ak_tensor_map* map, u32 signal, {', '.join(f'int c{i}' for i in range(rank))}) {{\n"
        f'  asm volatile("cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes "\n'
        f'      "[%0], [%1, {{{places}}}], [%2];"\n      :: "r"(to), "l"(map), "r"(signal), '
        + ", ".join(f'"r"(c{i})' for i in range(rank))
        + ' : "memory");\n}',
    )
    signal = _signal(memory, node.attrs["signal"], values.element(slot, {}))
    panels = [digit for digit in layout.digits if digit.unit > 1]
    with code.block("if (plane == 0 && lane == 0)"):
        expected = layout.elements * buffer.dtype.bytes
        code.line(
            f'asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], {expected};" :: "r"({signal}) : "memory");'
        )
        for counts in itertools.product(*(range(digit.size) for digit in panels)):
            moved = {digit.axis: count * digit.unit for digit, count in zip(panels, counts, strict=True)}
            offset = sum(count * digit.stride for digit, count in zip(panels, counts, strict=True)) * buffer.dtype.bytes
            at = [
                f"{values.element(start, {})} + {moved.get(axis, 0)}".removesuffix(" + 0")
                for start, axis in zip(starts, dims, strict=True)
            ]
            to = f"ak_shared_address + {memory.slot(buffer, slot)} + {offset}"
            code.line(f"{name}({to}, &{values.parameter(tensor_map_of(node))}, {signal}, {', '.join(reversed(at))});")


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
