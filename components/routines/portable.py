"""FMA on any GPU: float32 where there is no exact matrix instruction for it, and tiles that no other routine knows."""

import warnings
from collections.abc import Iterator

from attnkit.blueprint import Blueprint, Implementation, Proposal, Routine, Scope, register_routine
from attnkit.components.routines._common import USUAL
from attnkit.components.stage.gradient import GradientStage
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
        for proposal in self.propose(request, forced, blueprint):
            yield proposal.replace(stage=stage, rows=1, columns=proposal.columns if adds else proposal.columns // 2)
        yield proposal.replace(stage=stage, rows=1, columns=32 if adds else 2, planes=1)


PORTABLE = register_routine(_Portable())
