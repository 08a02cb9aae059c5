"""Further views of a hook's tensor, which kernels ask for by a prefix to its name.

A distinct one has a size of 1 wherever the tensor repeats. An aligned one has that but for its last two dimensions, and
rows of whole, aligned vectors; if the tensor has not, it is copied at each call.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from attnkit.blueprint.expansion import LONGEST_STAGE
from attnkit.components.kernels.common.passes import ALIGNED, DISTINCT
from attnkit.dsl import Kernel
from attnkit.ops.call.views import View

_VECTOR_BYTES = 16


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


def aliases_of(kernels: Iterable[Kernel]) -> dict[str, Alias]:
    """Those that some kernels declare, by name."""
    return {
        name: Alias(name.removeprefix(prefix), spec.dtype.bytes, spec.alignment)
        for kernel in kernels
        for name, spec in kernel.tensors.items()
        for prefix in (ALIGNED, DISTINCT)
        if name.startswith(prefix)
    }


def alias_views(aliases: Mapping[str, Alias], views: Mapping[str, View]) -> dict[str, View]:
    return {name: each.view(views[each.source]) for name, each in aliases.items()}
