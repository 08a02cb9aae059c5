"""Hopper's warpgroup products, which run in the background and read shared memory through descriptors."""

from __future__ import annotations

import itertools
import math

from attnkit.backends.gpu.dialect import C_TYPES
from attnkit.backends.gpu.indices import Counter, UnitPart
from attnkit.backends.gpu.products import Operand
from attnkit.backends.gpu.shared_access import SharedMemory
from attnkit.backends.gpu.storage import Storage
from attnkit.backends.gpu.values import Values
from attnkit.dsl import ir
from attnkit.dsl.builder import fail
from attnkit.dsl.ir import Node
from attnkit.layout import Axis, Owner
from attnkit.targets import DType, MatrixInstruction

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}
FENCE = 'asm volatile("wgmma.fence.sync.aligned;" ::: "memory");'
COMMIT = 'asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");'
WAIT = 'asm volatile("wgmma.wait_group.sync.aligned %d;" ::: "memory");'


def pin(values: Values, storage: Storage, *, uses: bool = True) -> None:
    """Stop the compiler from moving the computation of these registers past this point, or their `uses` before it."""
    constraint, entry = "f" if storage.dtype is DType.float32 else "r", storage.name + "[i]" * bool(storage.axes)
    operands = f'"+{constraint}"({entry}) :' if uses else f': "{constraint}"({entry})'
    values.code.line(f'AK_UNROLL for (int i = 0; i < {storage.length}; i++) asm volatile("" : {operands}: "memory");')


def keep_copy(values: Values, assign: Node) -> None:
    """Follow an assignment to a product's operand, of a value that was ready before the last wait for that product.

    ptxas 13.0 may drop such a copy, and compute the value in the registers that the running product still reads. It
    cannot drop a multiplication by the grid's depth, which is 1, and which costs no more than the copy.
    """
    (variable, value), placement = assign.args, values.placement
    users = (user for read in placement.users[variable] if read.op == "read" for user in placement.users[read])
    if not any(map(is_asynchronous, users)):
        return
    while value.op == "identity":
        value = value.args[0]
    since = placement.order[placement.position[value] : placement.position[assign]]
    if any(node.op == "product_wait" for node in since):
        storage = values.storage[variable]
        multiply = f'asm volatile("mul.lo.u32 %0, %0, %1;" : "+r"({storage.name}[i]) : "r"(gridDim.z));'
        values.code.line(f"AK_UNROLL for (int i = 0; i < {storage.length}; i++) {multiply}")


def is_asynchronous(node: Node) -> bool:
    """Whether it is a product that runs in the background."""
    instruction = node.attrs["product"].instruction if node.op == "product" else None
    return instruction is not None and instruction.asynchronous


class Descriptor:
    """A shared operand of a warpgroup product."""

    def __init__(self, memory: SharedMemory, node: Node, side: int, free: Axis, inner: int, ahead: int = 0) -> None:
        code, spec = memory.values.code, node.attrs["product"]
        buffer: ir.Buffer = spec.buffers[side]
        self._digits, self._free, self._over = buffer.layout.digits, free, spec.k
        row_bytes = next(d.stride for d in self._digits if d.axis != self._digits[0].axis) * buffer.element_bytes
        if buffer.layout.swizzle is None or row_bytes not in _SWIZZLE_MODES:
            raise fail(f"{buffer.name!r} must be laid out in swizzled panels for this instruction.", node.origin)
        self.transposed = int(self._digits[0].axis != spec.k.name)
        self._bytes, self._term = buffer.element_bytes, buffer.slot_bytes // 3
        panel = self._digits[2].stride * self._bytes if self.transposed else 16
        fields = panel >> 4 << 16 | 8 * row_bytes >> 4 << 32 | _SWIZZLE_MODES[row_bytes] << 62
        address = f"ak_shared_address + {memory.slot(buffer, node.args[1 + side])}"
        # The hardware deals the rows of one instruction to its warps; only whole warpgroups move the start.
        groups = UnitPart.of(free, [Owner.PLANE])
        if groups.terms:
            first = f"{groups.text(code, free.name)} / {inner} * {inner}"
            first = f"({first} + {ahead})" if ahead else first
            address += f" + {memory.offset(buffer, {free.name: first, spec.k.name: '0'})}"
        self._name = code.fresh(f"{buffer.name}_descriptor")
        code.line(f"const u64 {self._name} = (({address}) & 0x3ffff) >> 4 | {fields:#x}ull;")

    def at(self, free: int, over: int, term: int = 0) -> str:
        coordinates = {self._free.name: free, self._over.name: over}
        offset = sum(coordinates[d.axis] // d.unit % d.size * d.stride for d in self._digits)
        return f"{self._name} + {offset * self._bytes + term * self._term >> 4}"


def helper(values: Values, instruction: MatrixInstruction, columns: int, a: Descriptor | None, b: Descriptor) -> str:
    """Define the function for one instruction of so many columns."""
    count, dtype = columns // 2, instruction.dtype
    flags = f"{a.transposed}, {b.transposed}" if a else f"{b.transposed}"
    name = f"ak_wgmma_{dtype}_n{columns}_{flags.replace(', ', '')}"
    # Only floats have signs to flip, and only 16-bit ones can be transposed.
    immediates, constraint = ", 1, 1" * dtype.is_float + f", {flags}" * (dtype.bytes == 2), "rf"[dtype.is_float]
    sums = [f'"+{constraint}"(c[{i // 2 % 2} * m_stride + {i // 4 * 2 + i % 2} * n_stride])' for i in range(count)]
    inputs = ['"l"(a)'] if a else [f'"r"(a.{field})' for field in "xyzw"]
    left = f"%{count}" if a else "{" + ",".join(f"%{count + i}" for i in range(4)) + "}"
    right = count + len(inputs)
    operands = f"{'u64' if a else 'u32x4'} a, u64 b, int keep"
    mnemonic = instruction.mnemonic.format(n=columns)
    return values.code.helper(
        name,
        f"AK_DEVICE void {name}({C_TYPES[instruction.sums]}* c, int m_stride, int n_stride, {operands}) {{\n"
        f'  asm volatile("{{.reg .pred p; setp.ne.b32 p, %{right + 1}, 0; {mnemonic} "\n'
        f'      "{{{",".join(f"%{i}" for i in range(count))}}}, {left}, %{right}, p{immediates};}}"\n      : '
        + ",\n        ".join(", ".join(sums[i : i + 4]) for i in range(0, count, 4))
        + f'\n      : {", ".join(inputs)}, "l"(b), "r"(keep));\n}}',
    )


def product(memory: SharedMemory, node: Node) -> None:
    values, code, result = memory.values, memory.values.code, memory.values.storage[node.args[0]]
    spec: ir.Product = node.attrs["product"]
    assert spec.instruction is not None
    m, n, k = spec.m, spec.n, spec.k
    rows, _, depth = spec.instruction.shape
    columns = share = 4 * n.registers
    panel = spec.buffers[1].layout.digits[0] if spec.buffers[1] else None
    if panel and panel.axis == n.name and n.owned_by(Owner.PLANE) and share % panel.size:
        columns = math.gcd(share, panel.size)  # an instruction that starts within a panel must also end there
    pieces = {ahead: Descriptor(memory, node, 1, n, share, ahead) for ahead in range(0, share, columns)}
    a = Descriptor(memory, node, 0, m, rows) if spec.buffers[0] else None
    held = None if a else Operand(memory, node, 0, (m, k))
    multiply = helper(values, spec.instruction, columns, a, pieces[0])
    if held:
        pin(values, held.storage)
    if spec.accumulate:
        pin(values, result)
    code.line(FENCE)
    for step, i in itertools.product(range(k.size // depth), range(0, m.registers, 2)):
        if held:
            first = {m.name: Counter(i), k.name: Counter(depth // 4 * step)}
            left = held.words(values, held.registers(m, k, first, 2, depth // 4))
        elif a:
            left = a.at(m.coordinate(i), step * depth)
        keep = int(spec.accumulate or step > 0)
        for ahead, b in pieces.items():
            corner = result.entry({m.name: Counter(i), n.name: Counter(ahead // 4)})
            strides, right = f"{result.stride(m)}, {result.stride(n)}", b.at(0, step * depth)
            code.line(f"{multiply}(&{corner}, {strides}, {left}, {right}, {keep});")
    code.line(COMMIT)


def product_wait(memory: SharedMemory, node: Node) -> None:
    values = memory.values
    for computed in values.placement.computed_under(node):
        pin(values, values.storage[computed], uses=computed.op != "load")
    values.code.line(WAIT % node.attrs["pending"])
    for variable in node.args:
        pin(values, values.storage[variable])
