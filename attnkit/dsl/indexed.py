"""Tensors as score and mask functions see them: indexed as in torch, and never read out of bounds."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

from attnkit.dsl.builder import current, fail, origin
from attnkit.dsl.checks import require
from attnkit.dsl.functions import full, known, maximum, minimum, nonnegative, where
from attnkit.dsl.ir import Origin
from attnkit.dsl.lookups import Lookup, served
from attnkit.dsl.solving import loaded_types
from attnkit.dsl.tensor import Tensor
from attnkit.dsl.tile import Tile, node_of
from attnkit.dsl.torch_like import TorchLike
from attnkit.targets import DType


def _surely_inside(index: Tile, wrapped: Tile, size: Tile) -> Tile | None:
    """One comparison in all for an index with bounds, such as a clamped one, and otherwise one for each element."""
    reach = max(-index._node.low, index._node.high + 1)
    narrow = any(dtype.is_integer and dtype.bytes < 4 for dtype in loaded_types(index))  # their bounds say little
    if reach < 2**31 and not narrow:
        return size >= int(reach)
    return wrapped.to(DType.uint32) < size.to(DType.uint32) if index.dtype is DType.int32 else None


def _operator(name: str, swapped: bool = False) -> Callable[..., Any]:
    return lambda *operands: TorchLike._torch(name, *(operands[::-1] if swapped else operands))


class Indexed(TorchLike):
    """A tensor for user code. Index every dimension, at once or in turn, to get a tile.

    Negative indices count from the end. One that is still out of range fails a check, and reads another element.
    Elementwise functions of the whole tensor are put off until it is indexed.
    """

    def __init__(self, tensor: Tensor, repeats: Collection[int] = ()) -> None:
        """Along the dimensions in `repeats`, all its elements are one."""
        sizes = [tensor.size(dim) for dim in range(tensor.ndim)]

        def read(indices: Sequence[Tile]) -> Tile:
            indices = [full(0, DType.int32) if dim in repeats else index for dim, index in enumerate(indices)]
            loaded = tensor.load(*indices, where=functools.reduce(minimum, sizes) > 0 if sizes else True)
            return served(Lookup(tensor, indices), loaded)

        self._name, self._sizes = tensor.name, sizes
        self._read: Callable[[Sequence[Tile]], Tile] = read
        self._dtype: DType | None = tensor.dtype
        self._origin: Origin | None = None

    @classmethod
    def of_flags(cls, tensor: Tensor, spoilt: int) -> Indexed:
        """Booleans, from a tensor of their bytes. Reading one that is `spoilt` fails a check."""
        raw = cls(tensor)

        def read(indices: Sequence[Tile]) -> Tile:
            byte = raw._read(indices)
            require(byte != spoilt, f"{tensor.name!r} was made from bad input, such as an index out of range.")
            return byte != 0

        flags = raw._resized(raw._sizes, read)
        flags._dtype = DType.bool
        return flags

    @classmethod
    def _view(cls, name: str, sizes: list[Tile], read: Callable[[Sequence[Tile]], Tile]) -> Any:
        if not sizes:
            return Tile(node_of(read(())))
        view = cls.__new__(cls)
        view._name, view._sizes, view._read, view._dtype = name, sizes, read, None
        # A missing index may show only after the user's function has returned.
        view._origin = origin()
        return view

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self._dtype or self._read([full(0, DType.int32)] * self.ndim).dtype

    @property
    def ndim(self) -> int:
        """The number of dimensions that are left to index."""
        return len(self._sizes)

    @property
    def shape(self) -> tuple[Tile | int, ...]:
        """The sizes: integers where they are known at compile time, and otherwise scalars, in a hook of int64."""
        dtype = DType.int64 if current().narrowing else DType.int32
        return tuple(size.to(dtype) if known(size) is None else known(size) for size in self._sizes)

    def size(self, dim: int | None = None) -> Any:
        """The shape, or one size of it."""
        if dim is not None and not -self.ndim <= dim < self.ndim:
            raise fail(f"{self._name!r} has {self.ndim} dimensions, and no dimension {dim}.")
        return self.shape if dim is None else self.shape[dim]

    def __getitem__(self, key: Any) -> Any:
        keys = list(key) if isinstance(key, tuple) else [key]
        given = sum(each is not Ellipsis for each in keys)
        if given > self.ndim or len(keys) > given + 1:
            raise fail(f"{self._name!r} has {self.ndim} dimensions, but is indexed with {len(keys)}.")
        gap = next((place for place, each in enumerate(keys) if each is Ellipsis), len(keys))
        keys[gap : gap + 1] = [slice(None)] * (self.ndim - given)
        places = [
            self._range(each, size) if isinstance(each, slice) else self._position(each, size)
            for each, size in zip(keys, self._sizes, strict=True)
        ]

        def read(indices: Sequence[Tile]) -> Tile:
            rest = iter(indices)
            return self._read([place[1](next(rest)) if isinstance(place, tuple) else place for place in places])

        return self._view(self._name, [place[0] for place in places if isinstance(place, tuple)], read)

    def _resized(self, sizes: Sequence[Any], read: Callable[[Sequence[Tile]], Tile] | None = None) -> Indexed:
        """The same elements under other sizes, or those that `read` finds for their indices."""
        view = self._view(self._name, [Tile(node_of(size, DType.int32)) for size in sizes], read or self._read)
        view._dtype = self._dtype
        return view

    def _range(self, key: slice, size: Tile) -> tuple[Tile, Callable[[Tile], Tile]]:
        """The length of a slice, and where each of its elements lies."""
        if key.start is key.stop is key.step is None:
            return size, lambda index: index
        step = 1 if key.step is None else key.step
        if any(type(each) not in (int, type(None)) for each in (key.start, key.stop, step)) or not 0 < step < 2**30:
            raise fail(f"a slice of {self._name!r} takes Python integers, and a positive step. Index each element.")

        def end(given: int) -> Tile:
            return maximum(size + max(given, 1 - 2**31), 0) if given < 0 else minimum(size, min(given, 2**31 - 1))

        start, stop = end(key.start or 0), size if key.stop is None else end(key.stop)
        length = (maximum(stop - start, 0) - 1) // step + 1
        return length, lambda index: minimum(maximum(start + index * step, 0), size - 1)

    def _position(self, key: Any, size: Tile) -> Tile:
        """An int32 index that is in range unless the size is zero."""
        if key is None or isinstance(key, list):
            raise fail(f"{self._name!r} takes integers and slices as indices; got {key!r}. Reshape it before the call.")
        index = Tile(node_of(key))
        if not index.dtype.is_integer:
            raise fail(f"the indices of {self._name!r} must be integers; got {index.dtype}. Convert with .long().")
        index = index.to(DType.int64 if index.dtype in (DType.uint32, DType.int64) else DType.int32)
        if index._node.op == "cast" and index._node.args[0].dtype is DType.int32:
            index = Tile(index._node.args[0])
        wrapped, last = index.to(DType.int32), size - 1  # the low word is all of an index that passes the check
        if wrapped._node.low < 0 and known(index < 0) is not False:  # unsigned, it takes half the operations
            wrapped, last = wrapped.to(DType.uint32), last.to(DType.uint32)
            wrapped = minimum(wrapped, wrapped + size.to(DType.uint32))
        holds, message = (index >= -size) & (index < size), f"an index is out of range for {self._name!r}."
        require(holds, message, _surely_inside(index, wrapped, size), (index, size))
        position = nonnegative(minimum(maximum(wrapped, 0), last).to(DType.int32))
        current().positions[position._node] = index._node
        return position

    def _as_tile(self) -> Tile:
        if self.ndim:
            raise fail(
                f"{self._name!r} has {self.ndim} more dimension{'s' * (self.ndim > 1)} to index. "
                "A function sees one score at a time, so pick one element, as in slopes[h].",
                self._origin,
            )
        return self._read(())

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("lshift"), _operator("lshift", True)
    __rshift__, __rrshift__ = _operator("rshift"), _operator("rshift", True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __neg__, __pos__, __abs__, __invert__ = map(_operator, ("neg", "pos", "abs", "invert"))
    __hash__ = object.__hash__

    def __len__(self) -> NoReturn:
        raise fail(f"len() must be a Python number, but {self._name!r} may change its size. Write .shape[0].")

    def __repr__(self) -> str:
        return f"Indexed({self._name!r}, ndim={self.ndim})"


def deferred(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Apply an elementwise function to tensors that broadcast as in torch, once the result is indexed."""
    tensors = [each for each in operands if isinstance(each, Indexed)]
    sizes = []
    for dim in range(-max((tensor.ndim for tensor in tensors), default=0), 0):
        own = [tensor._sizes[dim] for tensor in tensors if tensor.ndim >= -dim]
        size = functools.reduce(lambda a, b: where(a == 1, b, a), own)
        fits = functools.reduce(operator.and_, [(each == size) | (each == 1) for each in own])
        require(fits, f"the shapes of {' and '.join(repr(tensor._name) for tensor in tensors)} do not broadcast.")
        sizes.append(size)

    def element(tensor: Indexed, indices: Sequence[Tile]) -> Tile:
        trailing = slice(len(sizes) - tensor.ndim, None)
        triples = zip(indices[trailing], tensor._sizes, sizes[trailing], strict=True)
        return tensor._read([i if own._node is joint._node else minimum(i, own - 1) for i, own, joint in triples])

    def read(indices: Sequence[Tile]) -> Any:
        return function(*(element(each, indices) if isinstance(each, Indexed) else each for each in operands))

    return Indexed._view(max(tensors, key=lambda tensor: tensor.ndim)._name if tensors else "", sizes, read)
