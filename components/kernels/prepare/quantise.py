"""The kernels that turn a tensor into 8-bit codes. Each reads it once."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Literal

import attrs

from attnkit import dsl
from attnkit.components.readers.quantise import encode, magnitude, scale_for
from attnkit.dsl import Tile, Variable
from attnkit.layout import Owner, spread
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
    """The tokens that a cube holds at once: at least `SHARES`, if anything is measured."""
    aligned: bool
    centred: bool
    """Whether each column's mean is subtracted."""
    per: Literal["block", "head", "channel"]
    holds_block: bool
    """Whether a block has at most `rows` tokens. A longer one is read again once its scale is known."""

    @property
    def measures(self) -> list[str]:
        """What must be known of each whole column, before any of it is rounded."""
        return ["sum"] * self.centred + ["above", "below"] * (self.per != "block")


def quantise_kernels(target: Target, job: Quantising) -> list[dsl.Kernel]:
    """In launch order."""
    kernels = []
    for name, trace in [("measure", _measure)] * bool(job.measures) + [("quantise", _quantise)]:
        planes = 1 if target.vendor == "cpu" or job.rows <= 4 else 4 if job.rows <= 64 else 8
        with dsl.kernel(name, target, planes) as kernel:
            trace(job)
        kernels.append(kernel)
    return kernels


class _Part:
    """The run of one head's tokens that a cube takes: a share, or else a block."""

    def __init__(self, job: Quantising, share: bool) -> None:
        self._job, target, cube = job, dsl.target(), dsl.cube_index()
        vector, step = (1, target.plane_size) if target.vendor == "cpu" else (8, 64)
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
        self.measured = {name: dsl.Tensor.workspace(name, DType.float32, shape, alignment=4) for name in job.measures}

    def declare(self, name: str, dtype: DType, writable: bool = False) -> dsl.Tensor:
        shape, alignment = [None, None, None, self._job.columns], 16 // dtype.bytes if self._job.aligned else 1
        return dsl.Tensor(name, dtype, shape, unit_stride=True, alignment=alignment, writable=writable)

    def read(self, first: Tile) -> tuple[Tile, Tile]:
        """The tokens of a tile, and their values."""
        token = first + dsl.iota(self.tokens)
        return token, self._given.load(*self.at, token, self.column, bounded=(3,), end=self.end).to(DType.float32)


def _measure(job: Quantising) -> None:
    """Each column's sum, and how far it reaches above and below zero, in one share of the tokens."""
    part = _Part(job, share=True)
    axes = part.tokens.without(Owner.REGISTER), part.columns
    found = {x: Variable.of(x, dsl.full(0 if x == "sum" else -math.inf, DType.float32, *axes)) for x in job.measures}
    for first in dsl.loop(part.start, part.end, job.rows):
        token, values = part.read(first)
        for name, each in found.items():
            if name == "sum":
                each.set(each.get() + dsl.reduce_sum(values, part.tokens, partial=True))
            else:
                reach = dsl.where(values != values, math.inf, values) if name == "above" else -values
                highest = dsl.reduce_max(dsl.where(token < part.end, reach, -math.inf), part.tokens, partial=True)
                each.set(dsl.maximum(each.get(), highest))
    for name, each in found.items():
        whole = (dsl.reduce_sum if name == "sum" else dsl.reduce_max)(each.get(), axes[0])
        part.measured[name].store(whole, *part.at, part.index, part.column)


def _quantise(job: Quantising) -> None:
    part = _Part(job, share=False)
    held, share = [part.read(part.start)] * job.holds_block, dsl.iota(part.tokens)
    scales = dsl.Tensor("scales", DType.float32, [None] * (2 if job.per == "head" else 3), writable=True)
    shares = {name: x.load(*part.at, share, part.column, where=share < SHARES) for name, x in part.measured.items()}

    def tiles() -> Iterable[tuple[Tile, Tile]]:
        return held or map(part.read, dsl.loop(part.start, part.end, job.rows))

    mean = dsl.reduce_sum(shares["sum"], part.tokens) / part.length if job.centred else dsl.as_tile(0)
    if job.centred:
        with dsl.when(part.index == 0):
            dsl.Tensor("mean", DType.float32, [None] * 3, writable=True).store(
                mean, *part.at, part.column, bounded=(2,)
            )
    if job.per == "block":
        largest = Variable.of("largest", dsl.full(0, DType.int32, part.tokens))
        for token, values in tiles():
            of_rows = dsl.reduce_max(magnitude(values - mean), part.columns)
            largest.set(dsl.maximum(largest.get(), dsl.where(token < part.end, of_rows, 0)))
        scale = scale_for(largest.get(), job.codes, part.tokens)
        scales.store(scale, *part.at, part.index)
    else:
        reach = dsl.where(share < SHARES, dsl.maximum(shares["above"] - mean, shares["below"] + mean), 0)
        sizes = magnitude(dsl.where(reach < 0, 0, reach))
        scale = scale_for(sizes, job.codes, part.tokens, *[part.columns] * (job.per == "head"))
        with dsl.when(part.index == 0):
            scales.store(scale, *part.at, *[part.column] * (job.per == "channel"), bounded=(scales.ndim - 1,))
    for token, values in tiles():
        codes = encode(values - mean, scale, job.codes)
        part.declare("codes", codes.dtype, True).store(
            codes, *part.at, token, part.column, where=token < part.end, bounded=(3,)
        )
