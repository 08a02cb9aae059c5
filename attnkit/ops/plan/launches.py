"""Kernels bound to shapes, so that a call has only to allocate and launch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch

from attnkit._errors import InvalidInput, Unavailable
from attnkit.backends.host import host_function
from attnkit.components.kernels.common.passes import outputs_of
from attnkit.dsl import Kernel
from attnkit.dsl.ir import ancestors, walk
from attnkit.ops.call.call import Call
from attnkit.ops.call.storage import check_storage
from attnkit.ops.call.views import View
from attnkit.ops.plan.aliases import alias_views, aliases_of
from attnkit.ops.plan.mask_tables import KeptTables, TableKey, digest, kept_tables, table_built_by
from attnkit.runtime.devices import memory_of
from attnkit.runtime.executor import Binding, Executor, Geometry, Launch, Loaded
from attnkit.runtime.huge_pages import advised
from attnkit.runtime.torch_private import allocator, is_watched

_ALIGNMENT = 256
_MOST_CUBES = 2**31 - 1
_MOST_AMD_UNITS = 2**32 - 1  # A dispatch packet counts units, not cubes.
_SURELY_FITS = 1 << 28
_WITHOUT_TABLE = (
    "The mask needs a table with an entry for each block of scores. Split the call, give documents as ak.Packed, "
    "or write the mask as a band in q_idx and kv_idx."
)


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

    def allocate(self, device: torch.device) -> torch.Tensor:
        tensor = advised(torch.empty(self.view.shape, dtype=self.dtype, device=device))
        return tensor.zero_() if self.zeroed else tensor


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
        sizes = [size for workspace, _ in self._shapes.values() for size in workspace.shape]
        nodes = ancestors([*sizes, *(kernel.cubes for kernel in kernels if kernel.cubes)])
        self.scalars = {node.attrs["name"] for node in nodes if node.op == "scalar"}
        """Those that it depends on."""
        self.aliases = aliases_of(kernels)

    def __call__(
        self, views: Mapping[str, View], scalars: Mapping[str, float], processors: int
    ) -> tuple[list[Workspace], list[int]]:
        """The workspaces, and the cubes of each kernel."""
        shapes = {name: view.shape for name, view in {**views, **alias_views(self.aliases, views)}.items()}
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
                way_out = _WITHOUT_TABLE if table_built_by(kernel) else "Split the batch."
                raise Unavailable(f"{kernel.name} would take {cubes} cubes; {target} launches {most}. {way_out}")
            yield cubes


class Runnable:
    """Kernels that are loaded on an executor. A call that is too large for them is refused before they are compiled."""

    def __init__(
        self,
        kernels: Sequence[Kernel],
        executor: Executor,
        call: Call | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.kernels, self.executor, self.sizing = kernels, executor, Sizing(kernels)
        if call is not None and device is not None:
            self.check_size(call, device)
        self.adds_atomically = any(node.op == "atomic_add" for kernel in kernels for node in walk(kernel.body))
        self.digests = {
            name: digest(each.body) for each in kernels if (name := table_built_by(each)) in each.workspaces
        }
        self._loaded: list[Loaded] | None = None
        if device is not None and device.type == "cuda":
            from attnkit.runtime.compilers.meanwhile import start_compiling

            for kernel in kernels:
                start_compiling(kernel)
        else:
            self.load()

    def load(self) -> list[Loaded]:
        """The kernels, once they are ready. A GPU's are compiled side by side until then."""
        if self._loaded is None:
            self._loaded = [*map(self.executor.load, self.kernels)]
        return self._loaded

    def check_size(self, call: Call, device: torch.device) -> None:
        """Refuse a call that is too large, if that can be told without its captured tensors."""
        if all(each.source in call.views for each in self.sizing.aliases.values()):
            self.sized(call.views, call.scalars, device)

    def sized(
        self, views: Mapping[str, View], scalars: Mapping[str, float], device: torch.device
    ) -> tuple[list[Workspace], list[int]]:
        """The workspaces and the cubes of a call, unless they are more than the device could ever give."""
        workspaces, counts = self.sizing(views, scalars, self.executor.processors())
        needed = sum(each.bytes for each in workspaces)
        if needed > _SURELY_FITS and needed > (memory := memory_of(device)):
            largest = max(workspaces, key=lambda each: each.bytes).name
            way_out = _WITHOUT_TABLE if largest in map(table_built_by, self.kernels) else "Split the call."
            raise Unavailable(
                f"this call needs {needed} bytes of workspace, chiefly for {largest}; {device} has {memory}. {way_out}"
            )
        return workspaces, counts


class Plan:
    """Launches kernels on tensors that are laid out as `views` says, and given in its order.

    `numbers` names the scalars whose values are given anew at each launch. `flops` counts for a FLOP counter.
    """

    def __init__(
        self,
        runnable: Runnable,
        views: Mapping[str, View],
        scalars: Mapping[str, float],
        device: torch.device,
        numbers: Sequence[str] = (),
        flops: Callable[[Mapping[str, torch.Tensor]], int] = lambda tensors: 0,
    ) -> None:
        self._runnable, self._views, self._device, self._flops = runnable, views, device, flops
        self._raise_failures = runnable.executor.raise_failures
        self._filled = [0 not in view.shape for view in views.values()]
        self._workspaces, counts = runnable.sized(views, scalars, device)
        self.workspace_bytes = sum(each.bytes for each in self._workspaces)
        self._offsets = [0, *itertools.accumulate(each.bytes for each in self._workspaces)][:-1]
        self._zeroes = any(each.zeroed for each in self._workspaces)
        places = {name: place - len(numbers) for place, name in enumerate(numbers)}
        self._scalars, self._numbers = scalars, numbers
        self._sized_by = [(place, scalars[name]) for name, place in places.items() if name in runnable.sizing.scalars]
        aliases = runnable.sizing.aliases
        self._aliases = [(each, [*views].index(each.source), views[each.source]) for each in aliases.values()]
        every = {
            **views,
            **alias_views(aliases, views),
            **{workspace.name: workspace.view for workspace in self._workspaces},
        }
        tensors = {name: Geometry(index, *view) for index, (name, view) in enumerate(every.items())}
        self._kernels: list[tuple[str | None, Loaded, Binding]] = []
        """Each with the mask table that it builds, if any."""
        self._keys: dict[str, TableKey] = {}
        for kernel, loaded, cubes in zip(runnable.kernels, runnable.load(), counts, strict=True):
            binding = Binding(tensors, scalars, runnable.executor.processors(), cubes, places)
            table = table_built_by(kernel)
            if cubes > 0:
                self._kernels.append((table, loaded, binding))
                if table in kernel.workspaces:
                    self._keys[table] = TableKey(table, kernel, runnable.digests[table], binding)
        self._launches: dict[frozenset[str], Launch] = {}
        self._launch_all = self._without(frozenset())
        self.takes_addresses = not (self._sized_by or self._aliases or self._keys)
        """Whether `launch_at` can stand for `run`."""

    def _without(self, tables: frozenset[str]) -> Launch:
        """Launches every kernel but those that build these."""
        if tables not in self._launches:
            needed = [(loaded, binding) for table, loaded, binding in self._kernels if table not in tables]
            self._launches[tables] = self._runnable.executor.bind_all(needed)
        return self._launches[tables]

    def run(
        self,
        tensors: Sequence[torch.Tensor | None],
        numbers: Sequence[Any] = (),
        workspace: torch.Tensor | None = None,
    ) -> None:
        """A tensor that has no elements may be None."""
        if workspace is not None and self._offsets:
            self._check(workspace)
        if self._sized_by and any(numbers[place] != value for place, value in self._sized_by):
            scalars = {**self._scalars, **dict(zip(self._numbers, numbers, strict=True))}
            resized = Plan(self._runnable, self._views, scalars, self._device, self._numbers, self._flops)
            return resized.run(tensors, numbers, workspace)
        if not is_watched():
            return self._launch(tensors, numbers, workspace)
        from attnkit.ops.plan.watched import launch_in_view  # registering an operator takes time

        given = {name: tensor for name, tensor in zip(self._views, tensors, strict=True) if tensor is not None}
        writes = outputs_of(self._runnable.kernels)
        launch_in_view(lambda named: self._launch([*map(named.get, self._views)], numbers), self._flops, given, writes)

    def _launch(
        self, tensors: Sequence[torch.Tensor | None], numbers: Sequence[Any], workspace: torch.Tensor | None = None
    ) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        if 0 in itertools.compress(addresses, self._filled):
            check_storage(zip(self._views, tensors, strict=True))
        if self._aliases:
            viewed = [each.tensor(cast(torch.Tensor, tensors[place]), view) for each, place, view in self._aliases]
            tensors, addresses = [*tensors, *viewed], [*addresses, *map(torch.Tensor.data_ptr, viewed)]
        if self._keys and workspace is None and (tables := kept_tables.get()) is not None:
            keys = {name: key(tables, tensors, numbers) for name, key in self._keys.items()}
            if None not in keys.values():
                return self._launch_with_tables(addresses, numbers, tables, keys)
        self.launch_at(addresses, numbers, workspace)

    def launch_at(self, addresses: list[int], numbers: Sequence[Any], workspace: torch.Tensor | None = None) -> None:
        """Launch on tensors that have been checked, while nothing watches. It adds to the list."""
        self._raise_failures()
        if self._zeroes:
            scratch = [each.allocate(self._device) for each in self._workspaces]
            addresses += map(torch.Tensor.data_ptr, scratch)
        elif self._offsets:
            if workspace is None and self.workspace_bytes:
                workspace = allocator(self._device)((self.workspace_bytes,), (1,), torch.uint8)
            addresses += map((0 if workspace is None else workspace.data_ptr()).__add__, self._offsets)
        addresses += numbers
        self._launch_all(addresses)

    def _launch_with_tables(
        self, addresses: list[int], numbers: Sequence[Any], tables: KeptTables, keys: Mapping[str, Hashable]
    ) -> None:
        self._raise_failures()
        found = {name: kept for name, key in keys.items() if (kept := tables.get(key)) is not None}
        scratch = {x.name: found[x.name] if x.name in found else x.allocate(self._device) for x in self._workspaces}
        addresses += [*map(torch.Tensor.data_ptr, scratch.values()), *numbers]
        self._without(frozenset(found))(addresses)
        for name, key in keys.items():
            tables.keep(key, scratch[name])

    def _check(self, workspace: torch.Tensor) -> None:
        usable = isinstance(workspace, torch.Tensor) and workspace.device == self._device and workspace.is_contiguous()
        if not usable or workspace.nbytes < self.workspace_bytes or workspace.data_ptr() % 16:
            raise InvalidInput(
                f"workspace: this call needs a contiguous, 16-byte aligned tensor of {self.workspace_bytes} bytes on "
                f"{self._device}. Pass one that large, or none."
            )
