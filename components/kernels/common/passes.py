"""A call's work is a list of passes, in launch order. Each is one kernel, with what operators must know of it."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NamedTuple

import attrs

from attnkit.components.readers.sequences import Side
from attnkit.dsl import Kernel
from attnkit.targets import DType

DISTINCT, ALIGNED = "distinct_", "aligned_"
"""Before a tensor's name, these ask the launcher for it without its repeats, and for that with aligned rows."""
FLAT = "flat_"
"""The same for one contiguous row. A digit for each dimension, and an underscore, say how often that is laid out."""


class Role(enum.StrEnum):
    """A pass's part in the whole."""

    PLAN = "plan"
    """Works out which tiles others visit, as a mask table's kernels do."""
    PREPARE = "prepare"
    """Computes, a row at a time, what others read."""
    DELTA = "delta"
    """Meets every score, only to measure what each row's gradient needs first."""
    ATTEND = "attend"
    """Meets every score, for the output or for gradients."""
    FINISH = "finish"
    """Merges or rounds, a row at a time, what others left."""


class Product(NamedTuple):
    """A matrix product of each step."""

    result: str
    left: str
    right: str


class Kind(enum.Enum):
    """What becomes of a tensor that a pass writes."""

    RESULT = enum.auto()
    SAVED = enum.auto()
    """For the backward pass."""
    GRADIENT = enum.auto()
    """Each element is stored once."""
    TOTAL = enum.auto()
    """A gradient that starts as zeros, and that many cubes add to."""
    TABLE = enum.auto()
    """A mask table, which calls may share."""
    SCRATCH = enum.auto()


class Output(NamedTuple):
    """A tensor that a pass writes."""

    kind: Kind
    subject: str
    """The tensor of which it is the gradient, or the field that it saves."""
    dtype: DType


@attrs.frozen(eq=False)
class KernelPass:
    """One launch. Only a pass that meets scores holds, streams, multiplies and accumulates."""

    role: Role
    kernel: Kernel
    held: Side | None = None
    streams: tuple[str, ...] = ()
    """What passes through shared memory."""
    products: tuple[Product, ...] = ()
    accumulators: tuple[str, ...] = ()
    """The products' results that stay in registers for a whole job."""

    @property
    def outputs(self) -> dict[str, Output]:
        """What it writes, by name."""
        return outputs_of([self.kernel])


_PREFIXES = {"saved_": Kind.SAVED, "total_": Kind.TOTAL, "blocks_": Kind.TABLE}


def outputs_of(kernels: Iterable[Kernel], *kinds: Kind) -> dict[str, Output]:
    """What some kernels write, or only that of some kinds. Names say which, since export manifests store them."""
    found = {}
    for kernel in kernels:
        for name, spec in kernel.tensors.items():
            if spec.writable:
                found[name] = Output(*_classify(name, name in kernel.workspaces), spec.dtype)
    return {name: output for name, output in found.items() if not kinds or output.kind in kinds}


def _classify(name: str, temporary: bool) -> tuple[Kind, str]:
    for prefix, kind in _PREFIXES.items():
        if name.startswith(prefix):
            return kind, name.removeprefix(prefix)
    if temporary:
        return Kind.SCRATCH, name
    if name.endswith("_gradient"):
        return Kind.GRADIENT, name.removesuffix("_gradient")
    return Kind.SAVED if name == "attended" else Kind.RESULT, name


def kernels_of(passes: Iterable[KernelPass]) -> list[Kernel]:
    return [each.kernel for each in passes]
