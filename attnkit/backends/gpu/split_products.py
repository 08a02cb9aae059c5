"""Products of float32 on NVIDIA's matrix units, as six products of bfloat16 terms.

The instructions truncate their sums. So a chain of them starts from zero, takes 32 of a sum's terms, the smallest
products first, and an ordinary addition takes its result. A plane and a warpgroup run the same chains.
"""

from __future__ import annotations

import itertools
import math

import attrs

from attnkit.backends.gpu import split, wgmma
from attnkit.backends.gpu.indices import Counter, Index, each_register
from attnkit.backends.gpu.products import Operand
from attnkit.backends.gpu.shared_access import SharedMemory
from attnkit.backends.gpu.storage import Storage
from attnkit.dsl import ir
from attnkit.dsl.ir import Node
from attnkit.dsl.products import operand_axis
from attnkit.layout import Axis, Owner, register
from attnkit.targets import DType

_WIDEST = 64
"""Columns of a warpgroup's chain. Its sums take registers beside the result's."""
_PAIRS = (2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0)
"""The terms whose products matter, the smallest first."""


def product(memory: SharedMemory, node: Node) -> None:
    """It has ended when its statements have, even on a warpgroup."""
    chains = _Chains(memory, node)
    (chains.of_warpgroup if chains.instruction.asynchronous else chains.of_plane)()


class _Chains:
    """Rows and columns count a unit's registers, and steps the instructions along the summed axis."""

    def __init__(self, memory: SharedMemory, node: Node) -> None:
        self._memory, self._values, self._code, self._node = memory, memory.values, memory.values.code, node
        spec: ir.Product = node.attrs["product"]
        assert spec.instruction is not None
        self._spec, self.instruction = spec, attrs.evolve(spec.instruction, dtype=DType.bfloat16)
        steps, rows = range(spec.k.size // 16), range(0, spec.m.registers, 2)
        self._runs = [(row, steps[at : at + 2]) for at in steps[::2] for row in rows]

    def _order(self, steps: range) -> list[tuple[int, int, int]]:
        """Each instruction's term of A and of B, and its step. The transposed product must have the same bits."""
        pairs = _PAIRS if self._spec.m.name < self._spec.n.name else [(j, i) for i, j in _PAIRS]
        return [(i, j, step) for i, j in pairs for step in steps]

    def _split(self, operand: Operand, free: Axis, rows: range, steps: range) -> dict[int, Storage]:
        """The terms for each step, in the order of an instruction's registers."""
        found = {}
        for step in steps:
            places = itertools.product((4 * step, 4 * step + 2), rows, (0, 1))
            run: list[Index] = [
                {free.name: Counter(row), self._spec.k.name: Counter(at + half)} for at, row, half in places
            ]
            operand.require(run)
            found[step] = split.terms(self._values, operand.storage, run)
        return found

    def _sums(self, columns: int, *, zeroed: bool) -> Storage:
        axes = Axis(self._spec.m.name, [register(2)]), Axis(self._spec.n.name, [register(columns)])
        sums = self._values.array("chain", DType.float32, axes)
        self._code.line(sums.declaration(zeroed))
        return sums

    def _add(self, sums: Storage, row: int, column: int, steps: range) -> None:
        result, sign = self._values.storage[self._node.args[0]], "+=" if self._spec.accumulate or steps[0] else "="
        with each_register(self._code, sums.axes) as index:
            place = {axis.name: index[axis.name].plus(at) for axis, at in zip(sums.axes, (row, column), strict=True)}
            self._code.line(f"{result.entry(place)} {sign} {sums.entry(index)};")

    def of_plane(self) -> None:
        """Both operands are split in registers. Neighbouring chains alternate, so that none waits for itself."""
        m, n, k = self._spec.m, operand_axis(self._spec.n, self.instruction.c_n, self.instruction.b_n), self._spec.k
        a, b = Operand(self._memory, self._node, 0, (m, k)), Operand(self._memory, self._node, 1, (n, k))
        multiply, together = self._values.dialect.multiply(self.instruction), math.gcd(n.registers, 2)
        for row, steps in self._runs:
            left = self._split(a, m, range(row, row + 2), steps)
            for first in range(0, n.registers, together):
                rights = [self._split(b, n, range(at, at + 1), steps) for at in range(first, first + together)]
                sums = self._sums(2 * together, zeroed=True)
                for (i, j, step), (at, right) in itertools.product(self._order(steps), enumerate(rights)):
                    operands = f"{split.words(left[step], i)}, {split.words(right[step], j)}"
                    self._code.line(f"{multiply}({sums.name} + {2 * at}, {2 * together}, 1, {operands});")
                self._add(sums, row, 2 * first, steps)

    def of_warpgroup(self) -> None:
        """B lies split in shared memory. The next chain's A is split while one runs."""
        memory, node, values, code = self._memory, self._node, self._values, self._code
        m, n, share, held = self._spec.m, self._spec.n, 4 * self._spec.n.registers, self._spec.buffers[0]
        a = wgmma.Descriptor(memory, node, 0, m, 64) if held and held.layout.split else None
        whole = None if a else Operand(memory, node, 0, (m, self._spec.k))
        b, dealt = wgmma.Descriptor(memory, node, 1, n, share), n.owned_by(Owner.PLANE)
        columns = math.gcd(share, _WIDEST) if b.transposed else share
        pieces = {
            at: wgmma.Descriptor(memory, node, 1, n, share, at) if dealt else b for at in range(0, share, columns)
        }
        multiply = wgmma.helper(values, self.instruction, columns, a, b)
        alone = values.planes == self.instruction.planes  # no other group fills its waits, so two of its chains overlap
        running: list[tuple[Storage, int, int, range]] = []

        def finish(left: int) -> None:
            while len(running) > left:
                code.line(wgmma.WAIT % (len(running) - 1))
                wgmma.pin(values, running[0][0])
                self._add(*running.pop(0))

        for row, steps in self._runs:
            terms = self._split(whole, m, range(row, row + 2), steps) if whole else {}
            for each in terms.values():
                wgmma.pin(values, each)
            for ahead, b in pieces.items():
                finish(int(alone))
                sums = self._sums(columns // 4, zeroed=False)
                code.line(wgmma.FENCE)
                for place, (i, j, step) in enumerate(self._order(steps)):
                    left = a.at(m.coordinate(row), 16 * step, i) if a else split.words(terms[step], i)
                    right = b.at(0 if dealt else ahead, 16 * step, j)
                    code.line(f"{multiply}({sums.name}, {columns // 4}, 1, {left}, {right}, {int(place > 0)});")
                code.line(wgmma.COMMIT)
                running.append((sums, row, ahead // 4, steps))
        finish(0)
