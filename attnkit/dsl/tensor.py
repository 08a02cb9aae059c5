"""Tensors in global memory."""

from __future__ import annotations

from collections.abc import Sequence

from attnkit.dsl import elementwise, ir
from attnkit.dsl.builder import current, fail
from attnkit.dsl.functions import Value, full
from attnkit.dsl.ir import Node
from attnkit.dsl.shared import Shared, box_dims
from attnkit.dsl.tile import Tile, node_of
from attnkit.targets import DType, Feature


class Tensor:
    """A kernel argument in global memory, which the launcher binds by name."""

    def __init__(
        self,
        name: str,
        dtype: DType,
        shape: Sequence[int | None],
        *,
        unit_stride: bool = False,
        alignment: int = 1,
        multiple: int = 1,
        narrow: bool = False,
        writable: bool = False,
    ) -> None:
        """Declare it. `shape` has None for sizes that arrive at launch; the keywords are promises.

        `unit_stride`: the last dimension is contiguous. `alignment`: that many elements divide the address and
        the other strides. `multiple`: that many divide the last size. `narrow`: byte offsets within a tile fit in
        31 bits.
        """
        self._spec = ir.TensorSpec(name, dtype, tuple(shape), unit_stride, alignment, narrow, writable)
        if current().kernel.tensors.setdefault(name, self._spec) != self._spec:
            raise fail(f"the tensor {name!r} is declared twice, differently.")
        self.name, self.dtype, self.ndim, self._multiple = name, dtype, len(shape), multiple

    @classmethod
    def workspace(
        cls,
        name: str,
        dtype: DType,
        shape: Sequence[Value],
        *,
        zeroed: bool = False,
        alignment: int = 1,
        multiple: int = 1,
        narrow: bool = False,
    ) -> Tensor:
        """A contiguous tensor that the launcher allocates. Kernels of one program that name it share it."""
        sizes = [size if isinstance(size, int) else None for size in shape]
        tensor = cls(
            name, dtype, sizes, unit_stride=True, alignment=alignment, multiple=multiple, narrow=narrow, writable=True
        )
        current().kernel.workspaces.setdefault(name, ir.Workspace(tensor._spec, tuple(map(node_of, shape)), zeroed))
        return tensor

    def size(self, dim: int) -> Tile:
        """The size of a dimension."""
        size = self._spec.shape[dim]
        if size is not None:
            return full(size, DType.int32)
        given = Tile(current().emit("size", (), DType.int32, tensor=self._spec, dim=dim % self.ndim))
        promised = self._multiple > 1 and dim % self.ndim == self.ndim - 1
        return given // self._multiple * self._multiple if promised else given  # the product shows the promise

    def load(
        self,
        *indices: Value,
        where: Value = True,
        bounded: Sequence[int] = (),
        end: Value | None = None,
        begin: Value | None = None,
    ) -> Tile:
        """Read where `where` holds and the `bounded` dimensions' indices are below their sizes; zero elsewhere.

        `end` is a scalar that bounds the last dimension but one, and is at most its size. With it, `begin` bounds
        that dimension from below, but a copy engine's box may cross only one of the two.
        """
        args = self._access(indices, where, bounded)
        if end is not None:
            row = self.ndim - 2
            args += conjuncts(node_of(Tile(args[self.ndim + row]) < end - Tile(args[row])))
            if begin is not None:
                args += conjuncts(node_of(Tile(args[self.ndim + row]) >= begin - Tile(args[row])))
        axes = elementwise.join_axes(arg.axes for arg in args)
        # Whatever the last index runs along goes last, since narrow elements are packed along the last axis.
        along = args[2 * self.ndim - 1].axes if self.ndim else ()
        axes = tuple(sorted(axes, key=lambda axis: axis in along))
        plain = node_of(where).op == "const" and node_of(where).attrs["value"]
        limit = {name: node_of(x, DType.int32) for name, x in (("end", end), ("begin", begin)) if x is not None}
        return Tile(current().emit("load", args, self.dtype, axes, tensor=self._spec, plain=plain, **limit))

    def store(
        self,
        value: Value,
        *indices: Value,
        where: Value = True,
        bounded: Sequence[int] = (),
        via: Shared | None = None,
    ) -> None:
        """Write, rounding to the tensor's type, at the positions that `load` would read.

        With `via`, each plane leaves its part in that buffer, which must serve nothing else, and the copy engine
        writes it in the background. The access must then be a box, as for `Shared.bulk_load`.
        """
        self._write("store", value, self._access(indices, where, bounded), where, via)

    def atomic_add(
        self,
        value: Value,
        *indices: Value,
        where: Value = True,
        bounded: Sequence[int] = (),
        via: Shared | None = None,
    ) -> None:
        """Add to the tensor; other units and cubes may be adding too.

        `via` is as for `store`, in float32. A value that has just been loaded from that buffer is not moved; the engine
        adds it from there, and has read it when this returns.
        """
        if via is not None and self.dtype is not DType.float32:
            raise fail(f"the copy engine adds only float32; {self.name!r} is {self.dtype}. Leave `via` out.")
        self._write("atomic_add", value, self._access(indices, where, bounded), where, via)

    def _write(self, op: str, value: Value, access: list[Node], where: Value, via: Shared | None) -> None:
        if not self._spec.writable:
            raise fail(f"the tensor {self.name!r} is not declared writable.")
        node, route = node_of(value, self.dtype), {}
        if via is not None:
            dims = box_dims(access[self.ndim : 2 * self.ndim])
            if dims is None or conjuncts(node_of(where, DType.bool)) or via.dtype is not self.dtype:
                raise fail("the copy engine writes a box of the buffer's dtype, with no mask. Leave `via` out.")
            via._require_shape(node.axes)
            route = {"via": via._buffer, "dims": dims}
        axes = elementwise.join_axes(arg.axes for arg in (node, *access))
        current().emit(op, [*access, node], self.dtype, axes, tensor=self._spec, **route)

    def _access(self, indices: Sequence[Value], where: Value, bounded: Sequence[int]) -> list[Node]:
        if len(indices) != self.ndim:
            raise fail(f"{self.name!r} has {self.ndim} dimensions, but is indexed with {len(indices)}.")
        nodes = [node_of(index) for index in indices]
        if not all(node.dtype.is_integer for node in nodes):
            raise fail(f"the indices of {self.name!r} must be integers.")
        parts = [separate(node_of(Tile(node), DType.int32)) for node in nodes]
        limits = [parts[dim][1] < self.size(dim) - parts[dim][0] for dim in bounded]
        masks = [mask for whole in (where, *limits) for mask in conjuncts(node_of(whole, DType.bool))]
        return [*(start._node for start, _ in parts), *(offset._node for _, offset in parts), *masks]


def prefetch(tile: Tile) -> None:
    """Start bringing what a load stands for into the last cache, on chips that can. Give each unit long runs."""
    load = tile._node
    if load.op != "load":
        raise fail("only a load can be prefetched, and not what is computed from it.")
    if Feature.CACHE_PREFETCH in current().kernel.target.features:
        current().emit("prefetch", load.args, load.dtype, load.axes, tensor=load.attrs["tensor"])


def separate(index: Node) -> tuple[Tile, Tile]:
    """Split an index into a scalar, which goes into the base address, and the rest."""
    zero = full(0, DType.int32)
    if not index.axes:
        return Tile(index), zero
    if index.op == "add" and not index.static:
        (a, b), (c, d) = map(separate, index.args)
        return a + c, b + d
    return zero, Tile(index)


def conjuncts(mask: Node) -> list[Node]:
    """The conditions that a mask joins with `&`."""
    if mask.op == "and":
        return [part for arg in mask.args for part in conjuncts(arg)]
    return [] if mask.op == "const" and mask.attrs["value"] else [mask]
