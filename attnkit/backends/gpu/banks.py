"""Bank conflicts, found by enumerating the address of every lane in every access that the printer writes.

Hardware serves an access in phases, each of a fixed set of lanes. Within a phase, different words of one bank take
turns. Reads by wgmma and copies by TMA follow the engine's own swizzle, and are not listed.
"""

from typing import NamedTuple

import numpy as np

from attnkit.backends.gpu import lower
from attnkit.backends.gpu.shared_access import Touch
from attnkit.backends.signature import signature
from attnkit.dsl import ir
from attnkit.targets import Target, amd


class BankConflict(NamedTuple):
    """The worst of the accesses of one kind to one buffer."""

    buffer: str
    operation: str
    """Such as "16-byte read"."""
    degree: int
    """The turns that a phase takes: 1 means no conflict."""
    in_loop: bool


def bank_conflicts(kernel: ir.Kernel) -> list[BankConflict]:
    """Every kind of access that a GPU kernel makes to shared memory, whether it conflicts or not."""
    worst: dict[tuple[str, str, bool], int] = {}
    for touch in lower(kernel, signature(kernel)).memory.touches:
        key = touch.buffer.name, f"{touch.bytes}-byte {touch.operation}", touch.in_loop
        worst[key] = max(worst.get(key, 1), _degree(kernel.target, touch))
    return [BankConflict(name, operation, degree, in_loop) for (name, operation, in_loop), degree in worst.items()]


def _degree(target: Target, touch: Touch) -> int:
    line, reading, width = amd.generation(target), touch.operation.endswith("read"), max(touch.bytes // 4, 1)
    banks = line.read_banks if reading and width > 1 else 32
    words = touch.addresses.by_lane(touch.added)[..., None] // 4 + np.arange(width)
    if reading and width == 4 and line.wide_read_phases:
        words = words.reshape(-1, 8, 4 * width)[:, np.ravel(line.wide_read_phases)]
    return max(int(np.bincount(np.unique(phase) % banks).max()) for phase in words.reshape(-1, banks))
