"""FMA on any GPU: float32 where there is no exact matrix instruction for it, and tiles that no other routine knows."""

import warnings
from collections.abc import Iterator

from attnkit.blueprint import Blueprint, Implementation, Proposal, Routine, Scope, register_routine
from attnkit.components.routines._common import USUAL, copies_verbatim, leaves_components, widest_head
from attnkit.components.schedule.prefetch import Prefetch
from attnkit.components.stage.async_copy import AsyncCopy
from attnkit.components.stage.gradient import GradientStage
from attnkit.components.stage.latent import LatentStage
from attnkit.components.stage.partitioners import PlanePartitioner
from attnkit.components.tile.register import RegisterTile
from attnkit.traits import Pass, Request, Sizes


class _Portable(Routine):
    name = "portable"
    priority = 4
    scope = Scope(vendors=["amd", "nvidia"])

    def propose(self, request: Request, forced: Implementation, blueprint: Blueprint) -> Iterator[Proposal]:
        if forced.tile is None and not request.target.instructions:
            warnings.warn(
                f"attnkit knows no matrix instruction of {request.target}, so it multiplies with RegisterTile, "
                "which is many times slower. Set tile=RegisterTile() to accept that in silence.",
                stacklevel=1,
            )
        if leaves_components(forced) and request.signature.few_queries and request.target.vendor == "nvidia":
            yield from _decoding(request, blueprint)
        yield from self._usual(request, forced)

    def _usual(self, request: Request, forced: Implementation) -> Iterator[Proposal]:
        tile, partitioner = forced.tile or RegisterTile(), forced.partitioner or PlanePartitioner()
        lanes = partitioner.lanes(request.target)
        rows = (tile.expand_config(request, Sizes(), lanes).size.seq_q or 1) * (1 if lanes == 1 else 2)
        proposal = USUAL.replace(tile=tile, partitioner=partitioner, rows=rows)
        for columns in (8, 4) if lanes == 1 else (16, 8):
            yield proposal.replace(columns=columns, planes=2 if lanes == 1 else 4)

    def propose_backward(
        self, request: Request, forced: Implementation, blueprint: Blueprint, work: Pass | None
    ) -> Iterator[Proposal]:
        stage, adds = GradientStage(), work and work.added
        for proposal in self._usual(request, forced):
            yield proposal.replace(stage=stage, rows=1, columns=proposal.columns if adds else proposal.columns // 2)
        yield proposal.replace(stage=stage, rows=1, columns=32 if adds else 2, planes=1)


def _decoding(request: Request, blueprint: Blueprint) -> Iterator[Proposal]:
    """Four rows to a cube, with all of a plane's lanes along the head, so that a lone query wastes little."""
    if copies_verbatim(request, blueprint) and widest_head(request) > 128 and not request.signature.selected:
        rows = 4 if widest_head(request) <= 256 else 1
        proposal = USUAL.replace(tile=RegisterTile(32), stage=LatentStage(), rows=rows, planes=4 // rows)
        for columns, buffers in (8, 2 if rows > 1 else 3), (4, 3):
            yield proposal.replace(
                memory=AsyncCopy(buffers), schedule=Prefetch(resident_cubes=2 * rows), columns=columns
            )


PORTABLE = register_routine(_Portable())
