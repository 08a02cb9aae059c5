"""float32 on NVIDIA's matrix units, each operand split into three bfloat16 terms."""

import itertools
from collections.abc import Iterator

from attnkit.blueprint import Blueprint, Implementation, Proposal, Scope, register_routine
from attnkit.components.batch.grid import Grid
from attnkit.components.batch.persistent import Persistent
from attnkit.components.routines._common import (
    USUAL,
    copies_verbatim,
    dividing_gradients,
    matrix_instruction,
    widest_head,
)
from attnkit.components.routines.portable import PORTABLE
from attnkit.components.schedule.prefetch import Prefetch
from attnkit.components.schedule.producer_consumer import ProducerConsumer
from attnkit.components.schedule.sequential import Sequential
from attnkit.components.stage.async_copy import AsyncCopy
from attnkit.components.stage.attention import PartitionedStage
from attnkit.components.stage.gradient import GradientStage
from attnkit.components.stage.latent import LatentStage
from attnkit.components.stage.register_staged import RegisterStaged
from attnkit.components.stage.signalled_copy import SignalledCopy
from attnkit.components.tile.matrix import MatrixTile
from attnkit.traits import Pass, Request, StateMembers

_TILE = MatrixTile(split=True)


class _Split:
    """Planes and warpgroups round alike, so each kernel may take either."""

    name = "split"
    priority = 6
    scope = Scope(vendors=["nvidia"], oldest="sm_80", dtypes={"key": ("float32",), "value": ("float32",)})

    def decline(self, request: Request, forced: Implementation, blueprint: Blueprint) -> str | None:
        if forced.tile is not None:
            instruction = matrix_instruction(request, forced)
            return instruction if isinstance(instruction, str) else None
        if any((forced.partitioner, forced.stage, forced.tiling, forced.memory, forced.schedule, forced.backward)):
            return "components are forced, and the tile is not"
        if request.signature.selected:
            return "selections are left to FMA"
        most = 512 if _by_warpgroups(request, forced) else 128
        return f"the sums of a head above {most} do not fit in registers" if widest_head(request) > most else None

    def propose(self, request: Request, forced: Implementation, blueprint: Blueprint) -> Iterator[Proposal]:
        if _by_warpgroups(request, forced):
            signature = request.signature
            stage = PartitionedStage(query="shared", value_planes=1 + (signature.value_dim > 256))
            batch = Persistent(paired=blueprint.mask is not None and not signature.splits)
            yield from (
                each.replace(stage=stage, batch=batch, width_multiple=32 * stage.value_planes)
                for each in _of_warpgroups(request, widest_head(request) <= 96, stage.value_planes)
            )
        elif request.signature.few_queries:
            yield _decoding(request, blueprint)
        yield from _of_planes(request, blueprint, (4, 32), (2, 16))

    def propose_backward(
        self, request: Request, forced: Implementation, blueprint: Blueprint, work: Pass | None
    ) -> Iterator[Proposal]:
        head, grouped = widest_head(request), _by_warpgroups(request, forced)
        sweep = work is not None and (work.sweep or (bool(work.added) and not StateMembers.of(blueprint.state).ordered))
        if sweep and head > 128 and forced.tile is None:  # several such sums fit in registers only with fewer rows
            return PORTABLE.propose_backward(request, forced, blueprint, work)
        proposals = _of_planes(request, blueprint, (4, 32 if head <= 64 else 16), (2, 16), (1, 16))
        # An added gradient's factors, or a sweep's many operands, leave no room for a warpgroup's tiles.
        if grouped and (forced.tile or not (work and (work.added or work.sweep))):
            proposals[:0] = (
                each.replace(batch=Grid(level=blueprint.mask is not None))
                for each in _of_warpgroups(request, head <= 64)
            )
        stage = GradientStage(held="shared", split=head > (128 if grouped else 64))
        divided = dividing_gradients(proposals, forced, work, 2 if head <= 384 else 4) if head > 256 else ()
        return itertools.chain(divided, (each.replace(stage=stage) for each in proposals))


def _by_warpgroups(request: Request, forced: Implementation) -> bool:
    instruction = matrix_instruction(request, Implementation(tile=forced.tile or _TILE))
    wanted = forced.tile is not None or not request.signature.few_queries
    return wanted and not isinstance(instruction, str) and instruction.asynchronous


def _of_warpgroups(request: Request, long: bool, value_planes: int = 1) -> Iterator[Proposal]:
    """Producers split the streamed tiles, once for the whole cube. `long` steps take more registers."""
    sizes = [(8, 64, 2)] * long + [(8, 32, 2), (8, 32, 1), (4, 32, 1), (4, 16, 1)]
    for planes, columns, buffers in (each for each in sizes if each[0] * value_planes <= 8):
        proposal = USUAL.replace(tile=_TILE, memory=RegisterStaged(buffers), rows=64, columns=columns, planes=planes)
        produced = proposal.replace(memory=SignalledCopy(buffers), schedule=ProducerConsumer(overlap=False))
        yield produced if request.signature.aligned else proposal


def _of_planes(request: Request, blueprint: Blueprint, *sizes: tuple[int, int]) -> list[Proposal]:
    """Each plane splits all that it reads."""
    memory = AsyncCopy() if copies_verbatim(request, blueprint) else RegisterStaged()
    tile, stage = MatrixTile("16x8x16", split=True), PartitionedStage(query="shared")
    return [USUAL.replace(tile=tile, stage=stage, memory=memory, planes=n, columns=columns) for n, columns in sizes]


def _decoding(request: Request, blueprint: Blueprint) -> Proposal:
    """Splitting takes about as long as memory does, so a processor needs all the planes that its registers allow."""
    (proposal,), copied = _of_planes(request, blueprint, (1, 16)), copies_verbatim(request, blueprint)
    schedule = (Prefetch if copied else Sequential)(resident_cubes=8)
    proposal = proposal.replace(stage=LatentStage(query="registers" if copied else "shared"), schedule=schedule)
    return proposal.replace(memory=AsyncCopy(2)) if copied and widest_head(request) <= 64 else proposal


register_routine(_Split())
