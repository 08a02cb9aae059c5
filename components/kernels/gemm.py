"""alpha · A · Bᵀ: a cube holds one tile of the result still, and both operands stream past."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from attnkit import dsl
from attnkit.blueprint.config import LoopConfig
from attnkit.components.stage.product import ProductStage
from attnkit.dsl import Pending, Tile
from attnkit.layout import Axis, spread
from attnkit.targets import DType
from attnkit.traits import (
    Extent,
    GemmSignature,
    Phase,
    Read,
    Step,
    Work,
)

_BAND = 2048
"""Rows of the result whose tiles are done column by column. A chip's cubes then cover about a square, sharing most."""
_MOST_SPLITS = 64
_LEAST_SPLIT = 256
"""Terms, below which writing a partial sum costs more than computing it."""
_VECTOR = 4


@attrs.frozen(kw_only=True)
class GemmConfig(LoopConfig):
    """Everything that shapes a GEMM's kernels, settled and hashable."""

    signature: GemmSignature
    routine: str
    stage: ProductStage


def gemm_kernels(config: GemmConfig) -> list[dsl.Kernel]:
    """The kernels, in launch order."""
    stage, split = config.stage, config.signature.split
    with config.kernel("gemm", overlap="leads" if split else None) as kernel:
        operands = _Operands(config)
        # As heads, tiles are dealt in their order. A batch order may pair off the tiles of one head.
        extent = Extent(operands.splits, operands.tiles, dsl.full(1, DType.int32))
        config.launch(extent)
        config.run(extent, stage.streams, stage.planes, lambda work: [_GemmJob(config, operands, work)])
    return [kernel, *([_sum_kernel(config)] if split else [])]


class _Operands:
    """The tensors, and how the work on them is divided."""

    def __init__(self, config: GemmConfig) -> None:
        signature, stage = config.signature, config.stage
        self._signature, self._rows = signature, stage.rows.size
        run, narrow = signature.alignment, signature.narrow
        self.inputs = {
            name: dsl.Tensor(
                name, signature.dtype, [None] * 2, unit_stride=True, alignment=run, multiple=run, narrow=narrow
            )
            for name in "ab"
        }
        run = 16 // signature.out_dtype.bytes if signature.out_rows == "aligned" else 1
        self.output = dsl.Tensor(
            "output",
            signature.out_dtype,
            [None] * 2,
            unit_stride=signature.out_rows != "strided",
            alignment=run,
            multiple=run,
            writable=True,
        )
        depth = self.inputs["a"].size(0 if signature.transposed[0] else 1)
        self.steps = dsl.ceil_div(depth, stage.depth.size)
        self._down = dsl.ceil_div(self.output.size(0), stage.rows.size)
        self._across = dsl.ceil_div(self.output.size(1), stage.columns.size)
        self.tiles = self._down * self._across
        self.splits = dsl.full(1, DType.int32)
        if signature.split:  # as many as fill the chip once
            room = dsl.processors() * config.schedule_config.resident_cubes // dsl.maximum(self.tiles, 1)
            self.splits = dsl.maximum(dsl.minimum(dsl.minimum(room, depth // _LEAST_SPLIT), _MOST_SPLITS), 1)

    def place(self, tile: Tile) -> tuple[Tile, Tile]:
        """Which row of tiles a tile is in, and which column."""
        height = dsl.minimum(max(_BAND // self._rows, 1), self._down)
        top, within = tile // (height * self._across) * height, tile % (height * self._across)
        height = dsl.nonnegative(dsl.minimum(height, self._down - top))
        return top + within % height, within // height

    def partial_sums(self) -> dsl.Tensor:
        """[splits, rows, vectors · their width], where a row may end in unused columns."""
        shape = self.splits, self.output.size(0), dsl.ceil_div(self.output.size(1), _VECTOR) * _VECTOR
        return dsl.Tensor.workspace("partial_sums", DType.float32, shape, alignment=_VECTOR, multiple=_VECTOR)

    def store(
        self, sums: Tile, row: Tile, column: Tile, bounded: Sequence[int] = (0, 1), via: dsl.Shared | None = None
    ) -> None:
        """Scale whole sums, and round them once."""
        if self._signature.tensor_alpha:
            alpha = dsl.Tensor("alpha", DType.float32, [1]).load(0)
        else:
            alpha = dsl.scalar("alpha", DType.float32)
        self.output.store(sums * alpha, row, column, bounded=bounded, via=via)


class _GemmJob:
    """One tile of the result, over the whole depth or one split of it."""

    def __init__(self, config: GemmConfig, operands: _Operands, work: Work) -> None:
        self._config, self._operands, self._split = config, operands, work.b
        down, across = operands.place(work.h)
        self._corner = {"row": down * config.stage.rows.size, "column": across * config.stage.columns.size}
        each = dsl.ceil_div(operands.steps, operands.splits)
        self._skipped = work.b * each
        self.steps = dsl.maximum(dsl.minimum(each, operands.steps - self._skipped), 0)

    def read(self, stream: str, step: Tile) -> Read:
        corner = {**self._corner, "depth": (step + self._skipped) * self._config.stage.depth.size}
        tensor = self._operands.inputs[stream]
        return lambda *axes: tensor.load(*(corner[axis.name] + dsl.iota(axis) for axis in axes), bounded=(0, 1))

    def begin(self) -> Sequence[Phase]:
        stage = self._config.stage
        self._sums = dsl.Variable.of("sums", dsl.full(0, DType.float32, stage.rows, stage.columns))

        def multiply(step: Step) -> Pending:
            return stage.multiply(self._sums, step.tiles["a"], step.tiles["b"])

        return [Phase("multiply", multiply, reads=("a", "b"), updates=("sums",))]

    def finish(self) -> None:
        row, column = (self._corner[axis.name] + dsl.iota(axis) for axis in self._sums.axes)
        if self._config.signature.split:
            self._operands.partial_sums().store(self._sums.get(), self._split, row, column, bounded=(1, 2))
            return
        if stream := self._config.stage.output_memory:
            buffer = dsl.SharedBuffer(stream.name, stream.dtype, stream.layout)
            self._operands.store(self._sums.get(), row, column, via=buffer[0])
            return
        down, across = (
            self._corner[axis.name] + axis.size <= self._operands.output.size(dim)
            for dim, axis in enumerate(self._sums.axes)
        )
        with dsl.when(down & across):  # no product runs meanwhile, so testing each store would add to the time
            self._operands.store(self._sums.get(), row, column, bounded=())
        with dsl.when(~(down & across)):
            self._operands.store(self._sums.get(), row, column)


def _sum_kernel(config: GemmConfig) -> dsl.Kernel:
    """Adds the splits in their order, so that every run gives the same bits."""
    target = config.request.target
    planes, vector = (1, 1) if target.vendor == "cpu" else (4, _VECTOR)
    shape = ("row", 16 if planes == 1 else planes), ("column", _VECTOR * target.plane_size)
    rows, columns = spread(*shape, planes=planes, lanes=target.plane_size, vector=vector)
    with dsl.kernel("gemm_sum", target, planes, overlap="follows") as kernel:
        operands = _Operands(config)
        across = dsl.ceil_div(operands.output.size(1), columns.size)
        dsl.launch(dsl.ceil_div(operands.output.size(0), rows.size) * across)
        row, column = _indices(dsl.cube_index() // across, rows), _indices(dsl.cube_index() % across, columns)
        sums = dsl.Variable.of("sums", dsl.full(0, DType.float32, rows, columns))
        for split in dsl.loop(operands.splits):
            sums.set(sums.get() + operands.partial_sums().load(split, row, column, bounded=(1, 2)))
        operands.store(sums.get(), row, column)
    return kernel


def _indices(tile: Tile, axis: Axis) -> Tile:
    return tile * axis.size + dsl.iota(axis)
