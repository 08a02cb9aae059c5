"""The routines of `attnkit.ops.gemm`."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import attrs

from attnkit.blueprint import Blueprint, Implementation, Proposal, Routine, Scope, register_routine
from attnkit.components.batch.chiplets import Chiplets
from attnkit.components.batch.grid import Grid
from attnkit.components.batch.persistent import Persistent
from attnkit.components.schedule.prefetch import Prefetch
from attnkit.components.schedule.producer_consumer import ProducerConsumer
from attnkit.components.schedule.sequential import Sequential
from attnkit.components.stage.async_copy import AsyncCopy
from attnkit.components.stage.bulk_copy import BulkCopy
from attnkit.components.stage.partitioners import PlanePartitioner, UnitPartitioner
from attnkit.components.stage.register_staged import RegisterStaged
from attnkit.components.tile.matrix import MatrixTile
from attnkit.components.tile.register import RegisterTile
from attnkit.targets import Target
from attnkit.traits import Batch, GemmSignature, Request, Schedule, StageMemory, TileAttention


@attrs.frozen
class _Gemm(Routine):
    name: str
    priority: int
    scope: Scope
    _choose: Callable[[Target, GemmSignature], Proposal]

    def propose(self, request: Request, forced: Implementation, blueprint: Blueprint) -> Iterator[Proposal]:
        assert isinstance(request.signature, GemmSignature)
        unwidened = request.target.vendor == "cpu" and request.target.multiplies(request.dtype("key"))
        yield (_cpu_matrix if unwidened else self._choose)(request.target, request.signature)


class _Shape(NamedTuple):
    """What one cube computes in a step, and how many partitions lie down and across it."""

    rows: int
    columns: int
    depth: int
    down: int
    across: int
    buffers: int = 1

    def proposal(
        self, tile: TileAttention, memory: StageMemory, schedule: Schedule, batch: Batch, group: int = 1
    ) -> Proposal:
        """`group` planes share a partition."""
        components = Implementation(
            tile=tile, partitioner=PlanePartitioner(), memory=memory, schedule=schedule, batch=batch
        )
        return Proposal(
            components=components,
            rows=self.rows // self.down,
            columns=self.columns // self.across,
            depth=self.depth,
            planes=self.down * group,
            column_planes=self.across,
        )


def _fitting(signature: GemmSignature, *shapes: _Shape) -> _Shape:
    """The first whose tiles hold all the rows where those are few, and else take one round. Failing that, the last."""
    if signature.rows:
        return next(shape for shape in shapes if shape.rows >= signature.rows)
    return next((s for s in shapes if signature.share and s.rows * s.columns >= signature.share), shapes[-1])


def _hopper(target: Target, signature: GemmSignature) -> Proposal:
    """Two warpgroups multiply side by side, so that one's products run while the other waits for its own."""
    bulk = signature.out_rows == "aligned" and signature.out_dtype.bytes == 2 and not signature.split
    largest = _Shape(128, 256, 64, 2, 1, 3 if bulk else 4)
    shape = _fitting(signature, _Shape(64, 64, 128, 1, 1, 6), _Shape(128, 128, 64, 2, 1, 6), largest)
    memory, batch = BulkCopy(shape.buffers), Persistent(paired=False)
    return shape.proposal(MatrixTile(), memory, ProducerConsumer(), batch, group=4).replace(bulk_output=bulk)


def _gfx950(target: Target, signature: GemmSignature) -> Proposal:
    """A direct load fills blocks of 64 rows, so no tile has fewer."""
    shape = _fitting(
        signature,
        _Shape(64, 64, 128, 2, 2, 4),
        _Shape(128, 128, 64, 2, 4, 4),
        _Shape(256, 128, 64, 4, 2, 3),
        _Shape(256, 256, 64, 2, 4, 2),
    )
    return shape.proposal(MatrixTile(), AsyncCopy(shape.buffers), Prefetch(), Chiplets())


def _ampere(target: Target, signature: GemmSignature) -> Proposal:
    """All fit in the 99 KiB of the smaller chips, where the largest takes shorter steps."""
    roomy = target.shared_bytes >= 163 * 1024
    shape = _fitting(
        signature,
        _Shape(16, 64, 128, 1, 4, 4),
        _Shape(64, 64, 64, 2, 2, 4),
        _Shape(128, 128, 32, 2, 2, 4),
        _Shape(128, 256, 64 if roomy else 32, 2, 4, 3),
    )
    return shape.proposal(MatrixTile("16x8x16"), AsyncCopy(shape.buffers), Prefetch(), Grid())


def _portable(target: Target, signature: GemmSignature) -> Proposal:
    usable = [each for each in target.instructions if each.dtype is signature.dtype and not each.asynchronous]
    if not usable:
        shape = _Shape(2 * target.plane_size, 32, 16, 1, 4)
        return shape.proposal(RegisterTile(depth_lanes=1), RegisterStaged(), Prefetch(), Grid())
    # Unaligned elements are loaded one by one, each into a register of its own.
    depth, on_cdna = 64 if signature.aligned else 32, usable[0].family == "mfma"
    shapes = [_Shape(16, 64, 2 * depth, 1, 4), _Shape(64, 64, depth, 2, 2), _Shape(128, 128, depth, 4, 2)]
    shape = _fitting(signature, *shapes, *[_Shape(256, 128, depth, 4, 2)] * (on_cdna and signature.aligned))
    instruction = next(each for each in usable if each.shape[0] <= shape.rows)
    # Small cubes share a processor, and so keep more loads in flight.
    schedule = Prefetch(resident_cubes=2 if shape.columns == 64 else 1)
    return shape.proposal(MatrixTile(instruction.name), RegisterStaged(), schedule, Chiplets() if on_cdna else Grid())


def _cpu(target: Target, signature: GemmSignature) -> Proposal:
    """Lanes run down A's rows. With few of those, reading B sets the pace, so they run the way that B lies."""
    rows, transposed = signature.rows, signature.transposed[1]
    along_sums = rows is not None and rows <= 16 and not transposed
    if rows and along_sums:
        shape = _Shape(rows, 64 if rows > 1 else 16, 256, 1, 1)
    elif rows and transposed:
        shape = _Shape(512, rows, 16, target.plane_size, 1) if rows <= 16 else _Shape(128, 64, 64, target.plane_size, 1)
    else:
        sizes = (64, 128, 128), (128, 128, 64), (128, 256, 64)
        shape = _fitting(signature, *(_Shape(*each, target.plane_size, 1) for each in sizes))
    proposal = shape.proposal(RegisterTile(), RegisterStaged(), Sequential(), Grid())
    if along_sums:
        return proposal
    return proposal.replace(partitioner=UnitPartitioner(), planes=1, holds_b=bool(rows and transposed))


def _cpu_matrix(target: Target, signature: GemmSignature) -> Proposal:
    """A matrix instruction is so quick that only large tiles make up for copying its operands."""
    sizes = (16, 128, 256), (64, 128, 256), (128, 128, 128), (256, 256, 128)
    shape = _fitting(signature, *(_Shape(*each, 1, 1) for each in sizes))
    return shape.proposal(MatrixTile(), RegisterStaged(), Sequential(), Grid())


def _aligned(vendor: str, oldest: str, newest: str | None = None) -> Scope:
    return Scope(operator="gemm", vendors=[vendor], oldest=oldest, newest=newest, traits={"aligned": (True,)})


register_routine(_Gemm("gemm_hopper", 14, _aligned("nvidia", "sm_90", "sm_90"), _hopper))
register_routine(_Gemm("gemm_gfx950", 14, _aligned("amd", "gfx950", "gfx950"), _gfx950))
register_routine(_Gemm("gemm_ampere", 10, _aligned("nvidia", "sm_80"), _ampere))
register_routine(_Gemm("gemm_cpu", 8, Scope(operator="gemm", vendors=["cpu"]), _cpu))
register_routine(_Gemm("gemm_portable", 4, Scope(operator="gemm", vendors=["amd", "nvidia"]), _portable))
