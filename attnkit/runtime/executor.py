"""The contract between operators and whatever runs their kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import attrs

from attnkit.dsl import Kernel
from attnkit.targets import Target


class Geometry(NamedTuple):
    """A tensor without its address."""

    index: int  # type: ignore[assignment]
    """Its place in the list of addresses that a launch receives."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@attrs.frozen
class Binding:
    """All that a launch needs, addresses aside. It may name more tensors and scalars than the kernel uses."""

    tensors: Mapping[str, Geometry]
    scalars: Mapping[str, float]
    processors: int
    cubes: int
    """At least 1."""
    numbers: Mapping[str, int] = attrs.Factory(dict)
    """The scalars whose values arrive with each launch, by their places in its list. These count from its end."""


Launch = Callable[[Sequence[Any]], None]
"""Runs a kernel on a list of addresses and then numbers. It is the hot path, and safe to call from many threads."""


class Loaded(Protocol):
    """A kernel that is ready to run."""

    def bind(self, binding: Binding) -> Launch:
        """Do once, for these shapes, whatever need not be done at each launch."""


class Executor(Protocol):
    """A device, the simulator or the interpreter. Hashable: plans are cached by it."""

    @property
    def target(self) -> Target:
        """What kernels must be traced for."""

    def processors(self) -> int:
        """Compute units, or CPU threads."""

    def raise_failures(self) -> None:
        """Raise `InvalidInput`, once, if it has become known that an earlier launch failed a check. It never waits."""
        return None  # Right for an executor whose launches end before they return, and raise for themselves.

    def load(self, kernel: Kernel) -> Loaded:
        """Compile a kernel, or fetch it from the cache."""

    def bind_all(self, kernels: Sequence[tuple[Any, Binding]]) -> Launch:
        """Run some that it has loaded, in order. Their bindings differ only in `cubes`."""
        return one_by_one(kernels)


def one_by_one(kernels: Sequence[tuple[Loaded, Binding]]) -> Launch:
    """Launch kernels that share nothing."""
    launches = [loaded.bind(binding) for loaded, binding in kernels]

    def launch(addresses: Sequence[Any]) -> None:
        for each in launches:
            each(addresses)

    return launches[0] if len(launches) == 1 else launch
