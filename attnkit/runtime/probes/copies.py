"""The ways in which data moves: range-checked loads, atomics, and each kind of copy into shared memory."""

import numpy as np

from attnkit import dsl
from attnkit.layout import Axis, MemoryLayout, lane, plane, register
from attnkit.runtime.probes.probe import PLANES, Probe, load
from attnkit.targets import DType, Feature

_ROWS, _COLUMNS = ("rows", 64), ("columns", 64)
_SHAPE = _ROWS[1], _COLUMNS[1]
_PRESENT = 41
"""Rows that a load may read. The others must arrive as zeros."""
_DTYPE = DType.bfloat16


def copies(probe: Probe) -> None:
    values = probe.integers(*_SHAPE)
    source, padded = probe.given(values, _DTYPE), values * (np.arange(_ROWS[1]) < _PRESENT)[:, None]

    def read(rows: Axis, columns: Axis) -> dsl.Tile:
        return source.load(dsl.iota(rows), dsl.iota(columns), where=dsl.iota(rows) < _PRESENT)

    for vector in (1, 2, 4, 8):
        axes = probe.spread(_ROWS, _COLUMNS, vector)
        probe.expect(f"range-checked load of {vector * _DTYPE.bytes} bytes", read(*axes), axes, padded)

    axes = probe.spread(_ROWS, _COLUMNS, 8)
    swizzled, features = MemoryLayout.panels(_ROWS, _COLUMNS, 64, 8), probe.target.features
    memory = dsl.SharedBuffer("staged", _DTYPE, MemoryLayout.rows(_COLUMNS, _ROWS, padding=8))[0]
    memory.store(read(*probe.spread(_ROWS, _COLUMNS, 4, run=4)))
    dsl.barrier()
    probe.expect("transposing copy through registers", memory.load(*axes), axes, padded)
    if Feature.ASYNC_COPY in features:
        memory = dsl.SharedBuffer("copied", _DTYPE, swizzled)[0]
        memory.copy_async(read(*axes))
        dsl.commit_copies()
        dsl.wait_copies()
        dsl.barrier()
        probe.expect("asynchronous copy", memory.load(*axes), axes, padded)
    if Feature.BULK_COPY in features:
        memory, full = dsl.SharedBuffer("bulk", _DTYPE, swizzled)[0], dsl.Signal("full", 1, arrivals=1)
        box = (dsl.iota(Axis(name, [register(size)])) for name, size in (_ROWS, _COLUMNS))
        memory.bulk_load(probe.given(values[:_PRESENT], _DTYPE).load(*box, bounded=(0,)), full)
        full.wait(0, 0)
        probe.expect("bulk copy", memory.load(*axes), axes, padded)
    _atomics(probe)


def _atomics(probe: Probe) -> None:
    planes, along = Axis("planes", [plane(PLANES)]), Axis("along", [register(4), lane(probe.target.plane_size)])
    for dtype, unit in ((DType.float32, 1), (DType.int64, 2**31 + 1)):
        values = probe.integers(PLANES, along.size) * unit
        total = probe.result(f"atomic addition of {dtype}", values.sum(0) + 1, dtype, start=1)
        total.atomic_add(load(probe.given(values, dtype), planes, along), dsl.iota(along))
    if Feature.BULK_COPY in probe.target.features:
        instruction, values = probe.target.instructions[0], probe.integers(*_SHAPE)
        rows = Axis(_ROWS[0], instruction.c_m)
        columns = Axis(_COLUMNS[0], [*instruction.c_n, register(_COLUMNS[1] // instruction.shape[1])])
        via = dsl.SharedBuffer("added", DType.float32, MemoryLayout.panels(_ROWS, _COLUMNS, 32, 4))[0]
        total = probe.result("bulk addition", values + 1, start=1)
        total.atomic_add(load(probe.given(values), rows, columns), dsl.iota(rows), dsl.iota(columns), via=via)
