"""The kernels that turn a tensor into 8-bit codes. Each reads it once."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Literal

import attrs

from attnkit import dsl
from attnkit.components.readers.quantise import encode, magnitude, scale_for
from attnkit.dsl import Tile, Variable
from attnkit.layout import Axis, MemoryDigit, MemoryLayout, Owner, register, spread
from attnkit.targets import DType, Target

SHARES = 16
"""The cubes that measure one head. Their number is fixed, so that a head's mean does not depend on the batch."""


@attrs.frozen(kw_only=True)
class Quantising:
    """What shapes the kernels."""

    given: DType
    codes: DType
    columns: int
    rows: int
    """The tokens that a cube holds at once."""
    aligned: bool
    centred: bool
    """Whether each column's mean is subtracted."""
    per: Literal["block", "head", "channel"]
    holds_block: bool
    """Whether a block has at most `rows` tokens. A longer one is read again once its scale is known."""

    @property
    def measures(self) -> list[str]:
        """What must be known of each whole column, before any of it is rounded."""
        extremes = ["above", "below"] if self.centred else ["size"]
        return ["sum"] * self.centred + extremes * (self.per != "block")


def quantise_kernels(target: Target, job: Quantising) -> list[dsl.Kernel]:
    """In launch order. Several cubes share a processor, so that one's loads cover another's arithmetic."""
    nvidia, kernels = target.vendor == "nvidia", []
    planes = 1 if target.vendor == "cpu" or job.rows <= 4 else 4 if job.rows <= 64 else 8
    light = nvidia and job.columns <= 128 and job.given.bytes == 2 and job.aligned
    if job.measures:
        resident = 1 if not light else 4 if len(job.measures) == 1 else 2
        with dsl.kernel("measure", target, planes, resident_cubes=resident, overlap="leads") as kernel:
            _measure(job)
        kernels.append(kernel)
    planes, resident = (min(planes, 4), 3) if light else (planes, 1)
    overlap: Literal["follows"] | None = "follows" if job.measures else None
    with dsl.kernel("quantise", target, planes, resident_cubes=resident, overlap=overlap) as kernel:
        _quantise(job)
    return [*kernels, kernel]


class _Part:
    """The run of one head's tokens that a cube takes: a share, or else a block."""

    def __init__(self, job: Quantising, share: bool) -> None:
        self._job, target, cube = job, dsl.target(), dsl.cube_index()
        vector, step = (1, target.plane_size) if target.vendor == "cpu" else (8 if share or job.rows < 64 else 16, 64)
        extents = ("token", job.rows), ("column", -(-job.columns // step) * step)
        self.tokens, self.columns = spread(*extents, planes=dsl.plane_count(), lanes=target.plane_size, vector=vector)
        self._given, self.column = self.declare("given", job.given), dsl.iota(self.columns)
        batch, heads, self.length = map(self._given.size, range(3))
        size = dsl.ceil_div(self.length, SHARES) if share else dsl.scalar("block", DType.int32, low=1)
        count = SHARES if share else dsl.ceil_div(self.length, size)
        dsl.launch(batch.to(DType.int64) * heads * count)
        self.at, self.index = (cube // count // heads, cube // count % heads), cube % count
        self.start = self.index * size
        self.end = dsl.minimum(self.start + size, self.length)
        shape = batch, heads, SHARES, self.columns.size
        self.measured = {
            name: dsl.Tensor.workspace(name, DType.int32 if name == "size" else DType.float32, shape, alignment=4)
            for name in job.measures
        }

    def declare(self, name: str, dtype: DType, writable: bool = False) -> dsl.Tensor:
        shape, alignment = [None, None, None, self._job.columns], 16 // dtype.bytes if self._job.aligned else 1
        return dsl.Tensor(name, dtype, shape, unit_stride=True, alignment=alignment, writable=writable)

    def read(self, first: Tile) -> tuple[Tile, Tile]:
        """The tokens of a tile, and their values."""
        token = first + dsl.iota(self.tokens)
        return token, self._given.load(*self.at, token, self.column, bounded=(3,), end=self.end).to(DType.float32)


def _measure(job: Quantising) -> None:
    """Each column's measures, in one share of the tokens. A NaN shows in its sum, or in its size."""
    part = _Part(job, share=True)
    axes = part.tokens.without(Owner.REGISTER), part.columns
    starts = {"sum": 0.0, "size": 0, "above": -math.inf, "below": -math.inf}
    found = {x: Variable.of(x, dsl.full(starts[x], part.measured[x].dtype, *axes)) for x in job.measures}
    for first in dsl.loop(part.start, part.end, job.rows):
        token, values = part.read(first)
        for name, each in found.items():
            if name == "sum":
                each.set(each.get() + dsl.reduce_sum(values, part.tokens, partial=True))
            else:
                signed = dsl.where(token < part.end, values if name == "above" else -values, -math.inf)
                reach = magnitude(values) if name == "size" else signed
                each.set(dsl.maximum(each.get(), dsl.reduce_max(reach, part.tokens, partial=True)))
    for name, each in found.items():
        whole = (dsl.reduce_sum if name == "sum" else dsl.reduce_max)(each.get(), axes[0])
        part.measured[name].store(whole, *part.at, part.index, part.column)


def _quantise(job: Quantising) -> None:
    part = _Part(job, share=False)
    held = [part.read(part.start)] * job.holds_block
    scales = dsl.Tensor("scales", DType.float32, [None] * (2 if job.per == "head" else 3), writable=True)

    def tiles() -> Iterable[tuple[Tile, Tile]]:
        return held or map(part.read, dsl.loop(part.start, part.end, job.rows))

    mean, scale = _of_columns(job, part, scales) if job.measures else (dsl.as_tile(0), None)
    if scale is None:
        largest = Variable.of("largest", dsl.full(0, DType.int32, part.tokens.without(Owner.REGISTER)))
        for token, values in tiles():
            of_rows = dsl.reduce_max(magnitude(values - mean), part.columns, partial=True)
            of_unit = dsl.reduce_max(dsl.where(token < part.end, of_rows, 0), part.tokens, partial=True)
            largest.set(dsl.maximum(largest.get(), dsl.reduce_max(of_unit, part.columns.name)))
        scale = scale_for(largest.get(), job.codes, *largest.axes)
        scales.store(scale, *part.at, part.index)
    for token, values in tiles():
        codes = encode(values - mean, scale, job.codes)
        part.declare("codes", codes.dtype, True).store(
            codes, *part.at, token, part.column, where=token < part.end, bounded=(3,)
        )


def _of_columns(job: Quantising, part: _Part, scales: dsl.Tensor) -> tuple[Tile, Tile | None]:
    """The mean, and a scale that blocks share. A unit works out one column's, and hands them to all that hold it."""
    extent = part.columns.name, part.columns.size
    _, columns = spread(("share", 1), extent, planes=dsl.plane_count(), lanes=dsl.target().plane_size, vector=1)
    shares, column = Axis("share", [register(SHARES)]), dsl.iota(columns)

    def handed(name: str, value: Tile) -> Tile:
        if not value.axes:
            return value
        memory = dsl.SharedBuffer(name, DType.float32, MemoryLayout((MemoryDigit(*extent, stride=1),)))[0]
        memory.store(value)
        dsl.barrier()
        return memory.load(part.columns)

    dsl.wait_for_leader()
    found = {name: x.load(*part.at, dsl.iota(shares), column) for name, x in part.measured.items()}
    mean, scale = dsl.reduce_sum(found["sum"], shares) / part.length if job.centred else dsl.as_tile(0), None
    if job.per != "block":
        if job.centred:
            reach = dsl.maximum(found["above"] - mean, found["below"] + mean)
            found["size"] = magnitude(dsl.where(reach < 0, 0, reach))
        scale = scale_for(found["size"], job.codes, shares, *[columns] * (job.per == "head"))
    with dsl.when(part.index == 0):
        if job.centred:
            dsl.Tensor("mean", DType.float32, [None] * 3, writable=True).store(mean, *part.at, column, bounded=(2,))
        if scale is not None:
            scales.store(scale, *part.at, *[column] * (job.per == "channel"), bounded=(scales.ndim - 1,))
    return handed("mean", mean), None if scale is None else handed("scale", scale)
