"""Loads and stores of global memory, as wide as the layout and the tensor allow."""

from __future__ import annotations

import contextlib
import itertools
import math

from attnkit.backends.access import contiguous_run
from attnkit.backends.gpu.code import Code
from attnkit.backends.gpu.dialect import C_TYPES
from attnkit.backends.gpu.indices import Index, each_register, first_copy, shifted
from attnkit.backends.gpu.spelling import memory_type, total, widest_run
from attnkit.backends.gpu.values import Values
from attnkit.backends.signature import pointer_of, stride_of
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.layout import Axis, Owner
from attnkit.targets import DType, Feature

_LINE_BYTES = 128
_WORDS = {"u32x2": 2, "u32x4": 4}


class GlobalAccess:
    """The addresses and masks of one load, store or copy. Creating it declares the base pointer."""

    def __init__(self, values: Values, node: Node) -> None:
        self._values, self._node = values, node
        self._tensor: ir.TensorSpec = node.attrs["tensor"]
        self._access, self._present = ir.Access.of(node), ""
        self.axis, self.width = self._widest()
        self.narrow = all(map(self._is_narrow, self._access.offsets))
        starts = [
            self._scaled(self._start(dim), dim, "i64")
            for dim, start in enumerate(self._access.starts)
            if not _is_zero(start)
        ]
        self.base = values.code.fresh(f"{self._tensor.name}_at")
        pointer = values.parameter(pointer_of(self._tensor))
        values.code.line(f"auto* {self.base} = {' + '.join([pointer, *starts])};")

    def _start(self, dim: int) -> str:
        """An unsigned first row saves a third of the scalar instructions that AMD's chips spend on a tile's base."""
        start, offset = self._access.starts[dim], self._access.offsets[dim]
        unsigned = self._values.dialect.buffer_flags and start.low >= 0 and offset.axes
        return f"{'(i64)(u32)' if unsigned else ''}{self._values.element(start, {})}"

    def _widest(self) -> tuple[Axis | None, int]:
        best: tuple[Axis | None, int] = (None, 1)
        vectors = Feature.VECTOR_ATOMICS in self._values.kernel.target.features and self._node.dtype is DType.float32
        for axis in self._node.axes:
            if (self._node.op != "atomic_add" or vectors) and axis.digits and axis.digits[0].owner is Owner.REGISTER:
                held = axis.digits[0].size & -axis.digits[0].size
                width = min(held, widest_run(self._tensor.dtype), contiguous_run(self._node, axis))
                best = (axis, width) if width > best[1] else best
        return best

    def _scaled(self, value: str, dim: int, kind: str) -> str:
        stride = stride_of(self._tensor, dim)
        if stride is None:
            return value
        sizes = self._tensor.shape[dim + 1 :]
        if self._values.dialect.buffer_flags and self._tensor.name in self._values.kernel.workspaces and all(sizes):
            # A workspace is contiguous, and with a constant stride its rows can share an address register.
            return f"{value} * ({kind}){math.prod(filter(None, sizes))}"
        step = self._values.parameter(stride)
        step = f"({self._present} ? {step} : 0)" if self._present else step
        return f"{value} * {'(int)' if kind == 'int' else ''}{step}"

    def offsets(self, index: Index) -> list[str]:
        """Elements from the base: the part that differs between units, then the part between registers."""
        parts, offsets = [], self._access.offsets
        split = [self._values.linear(offset, index) for offset in offsets]
        for offset, (_, rest) in zip(offsets, split, strict=True):
            if not self._is_narrow(offset) and offset.low >= 0 and offset not in self._values.placement.affine and rest:
                rest[0] = f"+ (i64)(u32){rest[0].removeprefix('+ ')}"  # half the work of a signed product
        for side, kind in itertools.product((1, 0), ("i64", "int")):
            dims = [
                dim for dim, each in enumerate(split) if each[side] and self._is_narrow(offsets[dim]) == (kind == "int")
            ]
            parts += [total([f"+ {self._scaled(total(split[dim][side]), dim, kind)}" for dim in dims])] if dims else []
        return parts

    def _is_narrow(self, offset: Node) -> bool:
        """Whether an offset's part of the address fits in 32 bits."""
        return self._tensor.narrow and offset.static and offset.low >= 0

    def pointer(self, index: Index) -> str:
        return " + ".join([self.base, *self.offsets(index)])

    def redirect(self) -> None:
        """Where a lookup's one scalar mask fails, have it read zeros, with strides of zero.

        A branch round each strip's loads would make it wait for them at once.
        """
        masks, code = self._access.masks, self._values.code
        looks_up = len(self._node.axes) > 1 and not self._tensor.unit_stride and len(masks) == 1 and not masks[0].axes
        if not looks_up or self._values.dialect.buffer_flags:
            return
        code.helper("ak_zeros", "__device__ u64 ak_zeros;")
        self._present, self._access = self._values.element(masks[0], {}), self._access._replace(masks=())
        code.line(f"{self.base} = {self._present} ? {self.base} : (decltype({self.base}))&ak_zeros;")

    def declare_buffer(self) -> str | None:
        """Name a descriptor of the memory from the base on, if the chip has them and the offsets fit."""
        code, flags = self._values.code, self._values.dialect.buffer_flags
        if flags is None or not self.narrow:
            return None
        name = code.fresh("buffer")
        code.line(
            f"auto {name} = __builtin_amdgcn_make_buffer_rsrc(AK_UNIFORM({self.base}), 0, 0x7fffffff, {flags:#010x});"
        )
        return name

    def buffer_offset(self, index: Index) -> str:
        """Bytes from the base. Where a mask fails it lies past the buffer's end, which reads zero with no branch."""
        offset = f"({' + '.join(self.offsets(index)) or 0}) * {self._tensor.dtype.bytes}"
        condition = " & ".join(self.conditions(index))
        return f"{condition} ? {offset} : (int)0x80000000" if condition else offset

    def conditions(self, index: Index) -> list[str]:
        return [self._condition(mask, index) for mask in self._access.masks]

    def _condition(self, mask: Node, index: Index) -> str:
        """On AMD's chips a run-time limit stays in scalar registers, so that a row costs one comparison."""
        values = self._values
        if values.dialect.buffer_flags and mask.op == "lt" and not mask.attrs.get("wraps"):
            row, limit = mask.args
            coordinate, *start = row.args if row.op == "add" else [row]
            if coordinate.op == "iota" and limit.op != "const" and not any(each.axes for each in (limit, *start)):
                constant, unit = values.linear(coordinate, index)
                left = " - ".join([*(values.element(each, {}) for each in (limit, *start)), total(constant)])
                return f"({total(unit)} < {left})"
        return values.element(mask, index)

    def run(self, index: Index) -> list[Index]:
        """The registers that one access covers."""
        return shifted(index, self.axis, self.width) if self.axis else [index]

    @property
    def steps(self) -> dict[str, int]:
        return {self.axis.name: self.width} if self.axis else {}


def _is_zero(node: Node) -> bool:
    return node.op == "const" and node.attrs["value"] == 0


def load(values: Values, node: Node) -> None:
    code, access = values.code, GlobalAccess(values, node)
    storage = values.allocate(node)
    masks = ir.Access.of(node).masks
    masked_as_one = not any(mask.axes for mask in masks)
    # Many registers may look up one entry of a table, and only loads under one branch are made once.
    is_table = len(node.axes) == 1 and node.dtype.is_integer
    branches = is_table and bool(masks) and masked_as_one and not values.dialect.buffer_flags
    code.line(storage.declaration(branches or storage.needs_zeroing(access.axis, access.width)))
    if (
        access.width >= 4
        and not storage.packed
        and access.axis is node.axes[-1]
        and any(user.op in ir.FLOAT8 for user in values.placement.users[node])
    ):
        values.words[node] = code.fresh("words")
        code.line(f"u32 {values.words[node]}[{storage.length // 4}];")
    kind, size = memory_type(node.dtype, access.width), node.dtype.bytes
    access.redirect()
    buffer = access.declare_buffer() if node.axes and size < 8 else None
    branch = code.block(f"if ({' & '.join(access.conditions({}))})") if branches else contextlib.nullcontext()
    with branch, each_register(code, node.axes, access.steps) as index:
        condition = "" if branches else " & ".join(access.conditions(index))
        if buffer:
            offset = access.buffer_offset(index)
            value = f"__builtin_amdgcn_raw_buffer_load_b{8 * size * access.width}({buffer}, {offset}, 0, 0)"
        elif condition and values.dialect.buffer_flags and (access.width > 1 or masked_as_one):
            # Past a branch round a load, AMD's compiler waits for every load in flight.
            code.helper("ak_zeros", "AK_DECLARE_ZEROS;")
            value = f"AK_LOAD_IF({kind}, {condition}, {access.pointer(index)})"
        else:
            value = f"AK_LOAD({kind}, {access.pointer(index)})"
            value = f"{condition} ? {value} : {kind}{{}}" if condition else value
        if not node.axes and node.dtype is DType.int32 and values.dialect.buffer_flags:
            value = values.dialect.uniform(value)  # a buffer's base must lie in scalar registers
        loaded = code.fresh("loaded")
        code.line(f"const {kind} {loaded} = {value};")
        code.line(" ".join(storage.unpack(access.run(index), loaded)))
        if node in values.words:
            for number, first in enumerate(access.run(index)[::4]):
                word = f"{loaded}.{'xyzw'[number]}" if access.width > 4 else loaded
                code.line(f"{values.words[node]}[({storage.position(first)}) / 4] = {word};")


def prefetch(values: Values, node: Node) -> None:
    """One instruction for each line's worth of a unit's adjacent elements."""
    access, line = GlobalAccess(values, node), _LINE_BYTES // node.attrs["tensor"].dtype.bytes
    along = [axis for axis in ir.Access.of(node).offsets[-1].axes if axis.digits]
    steps = {axis.name: math.gcd(axis.digits[0].size, line) for axis in along if axis.digits[0].owner is Owner.REGISTER}
    with each_register(values.code, node.axes, steps) as index:
        statement = f'asm volatile("prefetch.global.L2 [%0];" :: "l"({access.pointer(index)}));'
        condition = " && ".join(access.conditions(index))
        values.code.line(f"if ({condition}) {statement}" if condition else statement)


def store(values: Values, node: Node) -> None:
    code, access = values.code, GlobalAccess(values, node)
    owner = first_copy(node.axes, values.kernel.target.plane_size, values.planes)
    kind = memory_type(node.dtype, access.width)
    guards = values.kernel.target.vendor == "nvidia" and node.op == "store" and len(node.axes) > 1
    with each_register(code, node.axes, access.steps) as index:
        condition = " && ".join([*owner, *access.conditions(index)])
        if guards and condition and kind in _WORDS:
            value = values.for_memory(node.args[-1], access.run(index))
            statement, condition = f"{_guarded_store(code, kind)}({condition}, {access.pointer(index)}, {value});", ""
        elif node.op == "atomic_add" and access.width > 1:
            terms = ", ".join(values.element(node.args[-1], each) for each in access.run(index))
            statement = f"atomicAdd((float{access.width}*)({access.pointer(index)}), float{access.width}{{{terms}}});"
        elif node.op == "atomic_add":
            value = values.element(node.args[-1], index)
            statement = f"AK_ATOMIC_ADD({access.pointer(index)}, ({C_TYPES[node.dtype]}){value});"
        else:
            value = values.for_memory(node.args[-1], access.run(index))
            statement = f"AK_STORE({kind}, {access.pointer(index)}, {value});"
        code.line(f"if ({condition}) {statement}" if condition else statement)


def _guarded_store(code: Code, kind: str) -> str:
    """Given a branch round each store, NVIDIA's compiler repeats all of the address's arithmetic in every one."""
    count = _WORDS[kind]
    places = ", ".join(f"%{2 + each}" for each in range(count))
    words = ", ".join(f'"r"(x.{field})' for field in "xyzw"[:count])
    return code.helper(
        f"ak_store_{kind}_if",
        f"AK_DEVICE void ak_store_{kind}_if(bool holds, void* pointer, {kind} x) {{\n"
        f'  asm volatile("{{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v{count}.b32 [%1], {{{places}}};}}"\n'
        f'      :: "r"((u32)holds), "l"(pointer), {words} : "memory");\n}}',
    )
