"""Bank conflicts, found by enumerating the address of every lane in every access that the printer writes.

Hardware serves an access in phases, each of a fixed set of lanes. Within a phase, different words of one bank take
turns. Reads by wgmma and copies by TMA follow the engine's own swizzle, and are not listed.
"""

from typing import NamedTuple

from attnkit.backends.gpu import lower
from attnkit.backends.signature import signature
from attnkit.dsl import ir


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
        worst[key] = max(worst.get(key, 1), touch.degree(kernel.target))
    return [BankConflict(name, operation, degree, in_loop) for (name, operation, in_loop), degree in worst.items()]
