"""Further views of a hook's tensor, which kernels ask for by a prefix to its name.

A distinct one has a size of 1 wherever the tensor repeats. An aligned one has that but for its last two dimensions, and
rows of whole, aligned vectors; if the tensor has not, it is copied at each call. So is a flat one, unless the
tensor is contiguous and no dimension is laid out twice.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from attnkit.blueprint.expansion import LONGEST_STAGE
from attnkit.components.kernels.common.passes import ALIGNED, DISTINCT, FLAT
from attnkit.dsl import Kernel
from attnkit.ops.call.views import View

_VECTOR_BYTES = 16
_SMALL = 2**20
"""Elements whose copy takes no longer than its launch."""


class Alias(NamedTuple):
    """One of them. A distinct one has a vector of 1."""

    source: str
    itemsize: int
    vector: int

    def _shape(self, view: View) -> list[int]:
        kept = len(view.shape) - 2 * (self.vector > 1)
        return [min(size, 1) if dim < kept and not view.strides[dim] else size for dim, size in enumerate(view.shape)]

    def _is_given(self, view: View) -> bool:
        """Whether the tensor's own strides will do."""
        steps = [step for size, step in zip(self._shape(view)[:-1], view.strides, strict=False) if size > 1]
        whole = not any(each % self.vector for each in (*steps, *view.shape[-1:]))
        return self.vector == 1 or (whole and view.strides[-1] == 1)

    def view(self, view: View) -> View:
        """How kernels see it."""
        shape = self._shape(view)
        if self._is_given(view):
            return View(tuple(shape), view.strides)
        return View.contiguous(*shape[:-1], shape[-1] + -shape[-1] % self.vector)

    def suits(self, view: View, queries: int, keys: int) -> bool:
        """Whether it is within a tile's reach, and a copy would be no larger than what is stored or what is read."""
        if 0 in view.shape:
            return queries * keys == 0
        if self.vector == 1:
            return True
        if self.view(view).strides[-2] * LONGEST_STAGE * self.itemsize >= 2**30:
            return False
        (rows, columns), steps = view.shape[-2:], view.strides[-2:]
        stored = 1 + (rows - 1) * steps[0] + (columns - 1) * steps[1]
        return self._is_given(view) or rows * columns <= min(stored, 2 * queries * keys)

    def tensor(self, tensor: torch.Tensor, view: View) -> torch.Tensor:
        """A tensor at whose address it lies."""
        if self.vector == 1 or (self._is_given(view) and tensor.data_ptr() % _VECTOR_BYTES == 0):
            return tensor
        shape, strides = self.view(view)
        copy = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
        copy[..., view.shape[-1] :] = 0
        own = [min(size, 1) if not step else size for size, step in zip(self._shape(view), strides, strict=True)]
        copy[tuple(map(slice, own))].copy_(tensor.detach().as_strided(own, view.strides))
        return copy


class Flat(NamedTuple):
    """All of a tensor in one row, with each dimension laid out so many `times`."""

    source: str
    times: tuple[int, ...]

    def _is_given(self, view: View) -> bool:
        steps = zip(view.shape, view.strides, View.contiguous(*view.shape).strides, strict=True)
        return max(self.times) == 1 and all(size == 1 or step == dense for size, step, dense in steps)

    def view(self, view: View) -> View:
        """How kernels see it."""
        return View.contiguous(math.prod((*view.shape, *self.times)))

    def suits(self, view: View, queries: int, keys: int) -> bool:
        """Whether 31 bits reach all of it, whichever dimensions a pass repeats, and a copy would cost little."""
        if (count := math.prod(view.shape)) == 0:
            return queries * keys == 0
        return count << len(self.times) < 2**31 and (self._is_given(view) or count <= max(queries * keys, _SMALL))

    def tensor(self, tensor: torch.Tensor, view: View) -> torch.Tensor:
        """A tensor at whose address it lies."""
        if self._is_given(view):
            return tensor
        shape = [each for pair in zip(self.times, view.shape, strict=True) for each in pair]
        return tensor.detach().as_strided(shape, [each for step in view.strides for each in (0, step)]).contiguous()


def aliases_of(kernels: Iterable[Kernel]) -> dict[str, Alias | Flat]:
    """Those that some kernels declare, by name."""
    found: dict[str, Alias | Flat] = {}
    for name, spec in (each for kernel in kernels for each in kernel.tensors.items()):
        if name.startswith(FLAT):
            _, times, source = name.split("_", 2)
            found[name] = Flat(source, tuple(map(int, times)))
        elif name.startswith((ALIGNED, DISTINCT)):
            found[name] = Alias(name.split("_", 1)[1], spec.dtype.bytes, spec.alignment)
    return found


def alias_views(aliases: Mapping[str, Alias | Flat], views: Mapping[str, View]) -> dict[str, View]:
    return {name: each.view(views[each.source]) for name, each in aliases.items()}
