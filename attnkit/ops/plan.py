"""Kernels bound to shapes, so that a call has only to allocate and launch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from attnkit._errors import InvalidInput, Unavailable
from attnkit.backends.host import host_function
from attnkit.dsl import Kernel
from attnkit.dsl.ir import walk
from attnkit.ops.block_tables import TableKey, digest, kept_tables, table_built_by
from attnkit.ops.call import View
from attnkit.runtime.executor import Binding, Executor, Geometry

_ALIGNMENT = 256
_MOST_CUBES = 2**31 - 1
_MOST_AMD_UNITS = 2**32 - 1


class Workspace(NamedTuple):
    """A contiguous tensor that lives for one call."""

    name: str
    view: View
    dtype: torch.dtype
    zeroed: bool

    @property
    def bytes(self) -> int:
        """Its size, rounded up so that the next one is aligned."""
        return -(-math.prod(self.view.shape) * self.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


class Sizing:
    """The part of some kernels' launches that the host computes."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self._kernels = kernels
        self._cubes = [host_function(kernel.cubes) for kernel in kernels if kernel.cubes]
        self._shapes = {
            name: (workspace, [host_function(size) for size in workspace.shape])
            for kernel in kernels
            for name, workspace in kernel.workspaces.items()
        }

    def __call__(
        self, views: Mapping[str, View], scalars: Mapping[str, float], processors: int
    ) -> tuple[list[Workspace], list[int]]:
        """The workspaces, and the cubes of each kernel."""
        shapes = {name: view.shape for name, view in views.items()}
        workspaces = []
        for name, (spec, sizes) in self._shapes.items():
            shapes[name] = tuple(size(shapes, scalars, processors) for size in sizes)
            dtype = getattr(torch, spec.tensor.dtype.name)
            workspaces.append(Workspace(name, View.contiguous(*shapes[name]), dtype, spec.zeroed))
        return workspaces, list(self._checked([cubes(shapes, scalars, processors) for cubes in self._cubes]))

    def _checked(self, counts: Sequence[int]) -> Iterator[int]:
        for kernel, cubes in zip(self._kernels, counts, strict=True):
            target = kernel.target
            most = _MOST_AMD_UNITS // (kernel.planes * target.plane_size) if target.vendor == "amd" else _MOST_CUBES
            if cubes > most:
                raise Unavailable(f"{kernel.name} would take {cubes} cubes; {target} launches {most}. Split the batch.")
            yield cubes


class Runnable:
    """Kernels that are loaded on an executor."""

    def __init__(self, kernels: Sequence[Kernel], executor: Executor) -> None:
        self.kernels, self.executor, self.sizing = kernels, executor, Sizing(kernels)
        self.adds_atomically = any(node.op == "atomic_add" for kernel in kernels for node in walk(kernel.body))
        self.digests = {name: digest(each) for each in kernels if (name := table_built_by(each)) in each.workspaces}
        self.loaded = [executor.load(kernel) for kernel in kernels]


class Plan:
    """Launches kernels on tensors that are laid out as `views` says, and given in its order."""

    def __init__(
        self, runnable: Runnable, views: Mapping[str, View], scalars: Mapping[str, float], device: torch.device
    ) -> None:
        processors = runnable.executor.processors()
        self._device = device
        self._workspaces, counts = runnable.sizing(views, scalars, processors)
        views = {**views, **{workspace.name: workspace.view for workspace in self._workspaces}}
        tensors = {name: Geometry(index, *view) for index, (name, view) in enumerate(views.items())}
        self.workspace_bytes = sum(each.bytes for each in self._workspaces)
        self._offsets = [0, *itertools.accumulate(each.bytes for each in self._workspaces)][:-1]
        self._zeroes = any(each.zeroed for each in self._workspaces)
        self._launches = []
        self._keys: dict[str, TableKey] = {}
        for kernel, loaded, cubes in zip(runnable.kernels, runnable.loaded, counts, strict=True):
            binding, table = Binding(tensors, scalars, processors, cubes), table_built_by(kernel)
            if cubes > 0:
                self._launches.append((loaded.bind(binding), table))
                if table in kernel.workspaces:
                    self._keys[table] = TableKey(table, kernel, runnable.digests[table], binding)

    def run(
        self, addresses: list[int], operands: Sequence[torch.Tensor] = (), workspace: torch.Tensor | None = None
    ) -> None:
        """`operands` are the first of the tensors at these addresses: all that a mask can read."""
        tables = kept_tables.get() if self._keys and workspace is None else None
        if tables is None and not self._zeroes:
            if workspace is None and self.workspace_bytes:
                workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=self._device)
            if self._workspaces:
                base = 0 if workspace is None else self._checked(workspace).data_ptr()
                addresses += [base + offset for offset in self._offsets]
            for launch, _ in self._launches:
                launch(addresses)
            return
        keys = {} if tables is None else {name: key(operands) for name, key in self._keys.items()}
        found = {name: entry[0] for name, (key, _) in keys.items() if tables and (entry := tables.get(key))}
        scratch = {
            each.name: found[each.name] if each.name in found else self._allocate(each) for each in self._workspaces
        }
        addresses += [tensor.data_ptr() for tensor in scratch.values()]
        for launch, table in self._launches:
            if table not in found:
                launch(addresses)
        if tables is not None:
            for name, (key, read) in keys.items():
                tables.keep(key, (scratch[name], read))

    def _checked(self, workspace: torch.Tensor) -> torch.Tensor:
        usable = isinstance(workspace, torch.Tensor) and workspace.device == self._device and workspace.is_contiguous()
        if not usable or workspace.nbytes < self.workspace_bytes or workspace.data_ptr() % 16:
            raise InvalidInput(
                f"workspace: this call needs a contiguous, 16-byte aligned tensor of {self.workspace_bytes} bytes on "
                f"{self._device}. Pass one that large, or none."
            )
        return workspace

    def _allocate(self, workspace: Workspace) -> torch.Tensor:
        allocate = torch.zeros if workspace.zeroed else torch.empty
        return allocate(workspace.view.shape, dtype=workspace.dtype, device=self._device)
