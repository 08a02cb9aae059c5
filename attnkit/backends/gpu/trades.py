"""Stores whose lanes would meet in a bank, mended by having half of them store two of their runs in the other order.

A product's float32 result gives each lane 8 bytes of a row, and a copy engine's swizzle puts the neighbouring row's in
the same banks. Choosing between two registers costs less than the further turn in shared memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from attnkit.backends.gpu.indices import Index, UnitPart
from attnkit.backends.gpu.shared_access import Addresses, SharedAccess, SharedMemory, Touch
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.layout import lane
from attnkit.targets import DType

_BYTES = 8
"""Of a lane's run."""


class Trade(NamedTuple):
    """Lanes with `bit` set exchange runs that are so many `registers` apart."""

    access: SharedAccess
    bit: int
    registers: int
    addresses: Sequence[Addresses]
    """Of the first store of each two, and of the second."""

    def stores(self, word: Callable[[Index], str]) -> Iterator[str]:
        """The statements, given each register's value."""
        axis = self.access.axis
        for first in self.access.firsts():
            second = first[axis.name].offset // self.registers % 2
            other = {**first, axis.name: first[axis.name].plus(-self.registers if second else self.registers)}
            pairs = zip(self.access.run(other), self.access.run(first), strict=True)
            words = ", ".join(f"ak_bits(lane & {self.bit} ? {word(a)} : {word(b)})" for a, b in pairs)
            added = {each.name: each.coordinate(first[each.name].offset) for each in self.access.axes}
            self.addresses[second].note("write", self.access.width, added)
            yield f"AK_SHARED_STORE(u32x2, {self.addresses[second].of(added)}, (u32x2{{{words}}}));"


def find_trade(memory: SharedMemory, buffer: ir.Buffer, slot: Node | None, access: SharedAccess) -> Trade | None:
    """One that leaves no conflict, if a loop's store of floats has any."""
    axis, units = access.axis, {each.name: UnitPart.of(each) for each in access.axes}
    suited = buffer.dtype is DType.float32 and access.width * buffer.dtype.bytes == _BYTES and memory.in_loop
    if not suited or memory.values.kernel.target.vendor != "nvidia":
        return None

    def is_free(addresses: Addresses) -> bool:
        touch = Touch(buffer, "write", _BYTES, True, addresses, dict.fromkeys(units, 0))
        return touch.degree(memory.values.kernel.target) == 1

    if is_free(Addresses(memory, buffer, slot, units)):
        return None
    for bit, registers in itertools.product((1, 2, 4, 8), (2, 4, 8)):
        if axis.registers % (2 * registers):
            continue
        columns = np.array([axis.coordinate(each) for each in range(axis.registers)]).reshape(-1, 2, registers)
        apart, *others = set((columns[:, 1] - columns[:, 0]).flat)
        moved = (UnitPart((*units[axis.name].terms, (lane(2, bit), int(by)))) for by in (apart, -apart))
        addresses = [Addresses(memory, buffer, slot, units | {axis.name: each}) for each in moved]
        if not others and is_free(addresses[0]):
            return Trade(access, bit, registers, addresses)
    return None
