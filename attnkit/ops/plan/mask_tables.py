"""Lets calls that have the same mask share its tables."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import hashlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from attnkit._context import setting
from attnkit.backends.signature import signature
from attnkit.components.kernels.common.passes import Kind, outputs_of
from attnkit.dsl import Kernel
from attnkit.dsl.ir import Node, walk
from attnkit.ops.recent import Recent
from attnkit.runtime.executor import Binding

_LARGEST_HASHED = 1 << 24
"""Bytes. A mask that reads more is classified about as quickly as it would be hashed."""


class KeptTables(Recent[torch.Tensor]):
    """Tables, by all that they were made from."""

    def __init__(self) -> None:
        super().__init__(32)
        self._constant: dict[int, torch.Tensor] = {}

    def vouch_for(self, *tensors: torch.Tensor | None) -> None:
        """Promise that nothing will write to some tensors, as only their sole owner can."""
        self._constant |= {id(each): each for each in tensors if each is not None}

    def contents(self, tensor: torch.Tensor) -> Hashable | None:
        """Equal only for equal values; None if that cannot be known."""
        return id(tensor) if id(tensor) in self._constant else hash_of_values(tensor)


def hash_of_values(tensor: torch.Tensor) -> bytes | None:
    """None if reading them would wait for a GPU, or take long.

    A version count is no substitute: it misses writes through `.data` or numpy, in inference mode, and by Inductor.
    """
    if not tensor.is_cpu or tensor.nbytes > _LARGEST_HASHED:
        return None
    dense = tensor.detach().clone(memory_format=torch.contiguous_format)
    return hashlib.sha256(dense.view(-1).view(torch.uint8).numpy().data).digest()


kept_tables: contextvars.ContextVar[KeptTables | None] = contextvars.ContextVar("attnkit_mask_tables", default=None)
keeping = functools.partial(setting, kept_tables)


def reuse_block_tables() -> contextlib.AbstractContextManager[None]:
    """Within the block, and in its backward pass, a mask is classified once, not in every layer.

    A table is reused for the same mask, lengths, stream and values. The values of a GPU's tensors cannot be compared
    without waiting for it, so there only masks that read no tensor share their tables.
    """
    return keeping(KeptTables())


def table_built_by(kernel: Kernel) -> str | None:
    """The name of the mask table that a kernel writes, if it writes one."""
    return next(iter(outputs_of([kernel], Kind.TABLE)), None)


def digest(body: Sequence[Node], results: Iterable[Node] = ()) -> bytes:
    """Equal for code that computes alike, wherever it was traced."""
    places = {node: place for place, node in enumerate(walk(body))}
    nodes = [(n.op, n.dtype, n.axes, n.attrs, [places[arg] for arg in n.args], len(n.body)) for n in places]
    return hashlib.sha256(repr((nodes, [places[each] for each in results])).encode()).digest()


class TableKey:
    """All that one table's contents depend on."""

    def __init__(self, name: str, kernel: Kernel, code: bytes, binding: Binding) -> None:
        used = {(x.kind, x.source, x.dim) for x in signature(kernel) if x.source not in kernel.workspaces}
        facts, scalars = {"size": "shape", "stride": "strides"}, sorted(x for kind, x, _ in used if kind == "scalar")
        self._tensors = sorted(binding.tensors[source].index for kind, source, _ in used if kind == "pointer")
        self._numbers = [binding.numbers[each] for each in scalars if each in binding.numbers]
        self._fixed = (
            code,
            binding.tensors[name].shape,
            *(
                getattr(binding.tensors[source], facts[kind])[dim]
                for kind, source, dim in sorted(used)
                if kind in facts
            ),
            *(repr(binding.scalars[each]) for each in scalars if each not in binding.numbers),
        )

    def __call__(self, tables: KeptTables, tensors: Sequence[Any], numbers: Sequence[Any]) -> Hashable | None:
        """The key for one launch, or None if its table cannot be shared."""
        contents, device = [tables.contents(tensors[index]) for index in self._tensors], tensors[0].device
        order = device.type == "cuda" and (torch.cuda.current_stream(device), torch.cuda.is_current_stream_capturing())
        given = [repr(numbers[index]) for index in self._numbers]
        return None if None in contents else (self._fixed, device, order, *contents, *given)
