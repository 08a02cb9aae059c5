"""Tells in a few steps whether some tensors, and the thread's modes, are just as they were in a call that has run.

Between a model's other operators the host's caches are cold, and every line of Python shows in the time of a step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import gcd
from operator import call

import torch

from attnkit.runtime.torch_private import MODE_PROBES, guard_of

Alike = Callable[[Sequence[torch.Tensor]], list[int] | None]
"""Gives the tensors' addresses if they are alike, aligned and not empty, and otherwise None."""

address_of = torch.Tensor.data_ptr


def alike(examples: Sequence[torch.Tensor], *further: Callable[[], object]) -> Alike:
    """The test for tensors like these, in the present modes, while each `further` function gives what it does now."""
    guards, probes = [*map(guard_of, examples)], (*MODE_PROBES, *further)
    modes = [*map(call, probes)]

    def addresses_of(tensors: Sequence[torch.Tensor]) -> list[int] | None:
        if [*map(call, probes)] == modes and all(map(call, guards, tensors)):
            addresses = [*map(address_of, tensors)]
            if all(addresses) and gcd(16, *addresses) == 16:
                return addresses
        return None

    return addresses_of


def unlike(tensors: Sequence[torch.Tensor]) -> None:
    """The test before any call has run."""
