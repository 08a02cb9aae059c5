"""Reads of shared memory at computed coordinates.

An element is read as part of the widest aligned run that holds it at the same place for every unit. Overlapping
windows then write the same reads, from the same base, and the vendor's compiler makes each of them once.
"""

from __future__ import annotations

import itertools

import numpy as np

from attnkit.backends.gpu.indices import Counter, Index
from attnkit.backends.gpu.shared_access import SharedMemory
from attnkit.backends.gpu.spelling import memory_type, widest_run
from attnkit.dsl import ir
from attnkit.dsl.evaluate import static_value
from attnkit.dsl.ir import Node


class Gathers:
    """Writes the gathers of one kernel."""

    def __init__(self, memory: SharedMemory) -> None:
        self._memory, self._values = memory, memory.values
        self._bases: dict[tuple[ir.Buffer, bytes], tuple[str, int]] = {}

    def write(self, node: Node) -> None:
        code, buffer, storage = self._values.code, node.attrs["buffer"], self._values.allocate(node)
        offsets, slot = self._offsets(node), self._memory.slot(buffer, node.args[0])
        code.line(storage.declaration())
        runs: dict[tuple[str, int], str] = {}
        for registers in itertools.product(*(range(axis.registers) for axis in node.axes)):
            index = {axis.name: Counter(each) for axis, each in zip(node.axes, registers, strict=True)}
            units, width = offsets[registers], widest_run(buffer.dtype)
            while ((units - units[0]) % width).any():
                width //= 2
            place = int(units[0]) % width
            base, first = self._base(node, index, units)
            address = f"{slot} + {base} + {(int(units[0]) - place - first) * buffer.dtype.bytes}"
            if (address, width) not in runs:
                kind, runs[address, width] = memory_type(buffer.dtype, width), code.fresh("run")
                code.line(f"const {kind} {runs[address, width]} = AK_SHARED_LOAD({kind}, {address});")
            word = runs[address, width] + (f".{'xyzw'[place]}" if width > 1 else "")
            code.line(" ".join(storage.unpack([index], word)))

    def _offsets(self, node: Node) -> np.ndarray:
        """Element offsets, with a dimension for each axis's registers and a last one for the units."""
        size = self._values.kernel.target.plane_size
        planes, lanes = np.divmod(np.arange(self._values.planes * size), size)
        grid = np.indices([axis.registers for axis in node.axes], sparse=True)
        at = {
            axis.name: static_value(coordinate, [axis])[axis.coordinate(registers[..., None], lanes, planes)]
            for axis, coordinate, registers in zip(node.axes, node.args[1:], grid, strict=True)
        }
        return np.asarray(node.attrs["buffer"].layout.offset(at))

    def _base(self, node: Node, index: Index, units: np.ndarray) -> tuple[str, int]:
        """A byte offset that differs from this element's by a constant, and the first unit's element there."""
        buffer = node.attrs["buffer"]
        key = buffer, (units - units[0]).tobytes()
        if key not in self._bases:
            at = {each.axes[0].name: self._values.element(each, index) for each in node.args[1:]}
            name = self._values.code.constant(f"{buffer.name}_window", self._memory.offset(buffer, at))
            self._bases[key] = name, int(units[0])
        return self._bases[key]
