"""The arguments of a compiled kernel, and where each lies in its argument block."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

import attrs

from attnkit.dsl import ir
from attnkit.targets import DType


@attrs.frozen
class TensorMap:
    """How the copy engine reads a tensor. `box` has one size for each dimension, in the tensor's order."""

    box: tuple[int, ...]
    swizzle_bytes: int
    shifted: bool = False
    """Whether its base address lies as many rows before the tensor's as the tensor has. See `Shared.bulk_load`."""


@attrs.frozen
class Argument:
    """One argument: a fact about the tensor or scalar called `source`. Strides count elements."""

    kind: Literal["tensor_map", "pointer", "stride", "size", "scalar", "processors", "cube_count"]
    source: str = ""
    dtype: DType = DType.int32
    """The type of the value, or of the elements that a pointer or tensor map refers to."""
    dim: int = 0
    tensor_map: TensorMap | None = None
    offset: int = 0
    """Bytes from the start of the argument block."""

    @property
    def bytes(self) -> int:
        return {"tensor_map": 128, "pointer": 8}.get(self.kind, self.dtype.bytes)


def argument_of(node: ir.Node) -> Argument | None:
    """The argument that a leaf stands for, if it is one."""
    if node.op == "size":
        return Argument("size", node.attrs["tensor"].name, dim=node.attrs["dim"])
    if node.op == "scalar":
        return Argument("scalar", node.attrs["name"], node.dtype)
    if node.op in ("processors", "cube_count"):
        return Argument("processors" if node.op == "processors" else "cube_count")
    return None


def pointer_of(tensor: ir.TensorSpec) -> Argument:
    return Argument("pointer", tensor.name, tensor.dtype)


def stride_of(tensor: ir.TensorSpec, dim: int) -> Argument | None:
    """The argument that holds a stride, or None where it is known to be 1."""
    if tensor.unit_stride and dim == len(tensor.shape) - 1:
        return None
    return Argument("stride", tensor.name, DType.int64, dim)


def tensor_maps_of(node: ir.Node) -> list[Argument]:
    """The tensor map of a bulk load or write; and a second, if some of its boxes cross a `begin`.

    A box is one panel of the buffer, or one plane's part of that.
    """
    tensor, layout = node.attrs["tensor"], node.attrs["buffer" if node.op == "bulk_load" else "via"].layout
    panel = {digit.axis: digit.size for digit in layout.digits if digit.unit == 1}
    panel |= {axis.name: min(panel[axis.name], axis.plane_run) for axis in node.axes}
    if node.op == "bulk_load":
        panel[list(panel)[-1]] //= node.attrs["pieces"]
    swizzle = (tensor.dtype.bytes << layout.swizzle.base + layout.swizzle.bits) if layout.swizzle else 0
    box = tuple(panel.get(name, 1) for name in node.attrs["dims"])
    shifts = [len(box) > len(tensor.shape), *[False] * node.attrs.get("begins", False)]
    return [Argument("tensor_map", tensor.name, tensor.dtype, tensor_map=TensorMap(box, swizzle, x)) for x in shifts]


def _used_by(node: ir.Node) -> Iterable[Argument | None]:
    if node.op == "bulk_load" or "via" in node.attrs:
        return tensor_maps_of(node)
    if "tensor" in node.attrs and node.op != "size":
        tensor = node.attrs["tensor"]
        return [pointer_of(tensor), *(stride_of(tensor, dim) for dim in range(len(tensor.shape)))]
    return [argument_of(node)]


def signature(kernel: ir.Kernel, *further: Argument) -> tuple[Argument, ...]:
    """The arguments that a kernel uses, largest first, so that each is aligned with no padding."""
    used = dict.fromkeys(each for node in ir.walk(kernel.body) for each in _used_by(node) if each)
    placed, offset = [], 0
    for argument in sorted([*used, *further], key=lambda a: (-a.bytes, a.source, a.kind, a.dim)):
        placed.append(attrs.evolve(argument, offset=offset))
        offset += argument.bytes
    return tuple(placed)
