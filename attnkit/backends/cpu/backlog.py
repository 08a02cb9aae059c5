"""Spreads a loop's prefetches over its whole turn.

A core has few requests in flight, so a copy that prefetched all of the next tile would wait for memory, and memory
would then idle under the products. Instead the copy notes the lines, and every long step asks for its share of them.
"""

from __future__ import annotations

from attnkit.backends.cpu.code import INT64, POINTER, Cell, Value
from attnkit.dsl.ir import Node

_BURST = 4
"""Lines that are worth a break in a loop, and that a core can ask for at once without waiting."""
COPY_CYCLES = 4
"""For a vector that comes from the second cache and goes back there."""
TILE_CYCLES = 32
"""For one of AMX's products, with its loads and stores."""


def product_cycles(node: Node) -> float:
    """Roughly how long a product takes."""
    product = node.attrs["product"]
    terms = product.m.registers * product.n.registers * product.k.registers
    if product.instruction is None:
        return terms / 2
    rows, _, depth = product.instruction.shape
    return terms / (rows * depth) * (TILE_CYCLES if product.instruction.family == "amx" else 0.5)


class Backlog:
    """The cache lines that a loop's next turn will read: about `lines` of them, in a turn of about `cycles`."""

    def __init__(self, addresses: Value, lines: float, cycles: float) -> None:
        self._addresses, self._code, self._pace = addresses, addresses.code, lines / cycles
        self._lines = lines
        self._noted, self._asked = (Cell(self._code.constant(INT64, 0)) for _ in range(2))

    def note(self, line: Value) -> None:
        count = self._noted.get()
        self._code.line(f"store {line}, {self._addresses.advanced('ptr', count)}")
        self._noted.set(count + 1)

    def turns_between(self, turns: int, cycles: float) -> int:
        """After how many turns of an inner loop, of so many cycles each, to `ask`. It divides `turns`."""
        return max(n for n in range(1, turns + 1) if turns % n == 0 and (n == 1 or n * cycles * self._pace <= _BURST))

    def ask(self, cycles: float) -> None:
        """Prefetch the share of so many cycles. If that many are not waiting, some are asked for twice."""
        code, count = self._code, round(min(cycles * self._pace, self._lines) + 0.25)
        if count:
            end = code.intrinsic("smin", self._asked.get() + count, self._noted.get())
            self._asked.set(end)
            first = self._addresses.advanced("ptr", code.intrinsic("smax", end - count, 0))
            for each in range(count):
                code.prefetch(code.load(POINTER, first.advanced("ptr", each)))

    def finish(self) -> None:
        """Prefetch whatever is left."""
        with self._code.loop(self._asked.get(), self._noted.get()) as index:
            self._code.prefetch(self._code.load(POINTER, self._addresses.advanced("ptr", index)))
