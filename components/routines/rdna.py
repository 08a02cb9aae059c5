"""WMMA, with keys and values staged through registers."""

from collections.abc import Iterator

from attnkit.blueprint import Blueprint, Implementation, Proposal, Scope, register_routine
from attnkit.components.batch.grid import Grid
from attnkit.components.routines._common import for_backward, matrix_instruction, widest_head
from attnkit.components.schedule.prefetch import Prefetch
from attnkit.components.stage.attention import PartitionedStage
from attnkit.components.stage.gradient import GradientStage
from attnkit.components.stage.partitioners import PlanePartitioner
from attnkit.components.stage.register_staged import RegisterStaged
from attnkit.components.tile.matrix import MatrixTile
from attnkit.traits import Pass, Request


class _Rdna:
    name = "rdna"
    priority = 12
    scope = Scope(vendors=["amd"], oldest="gfx1100")

    def decline(self, request: Request, forced: Implementation, blueprint: Blueprint) -> str | None:
        instruction = matrix_instruction(request, forced)
        if isinstance(instruction, str):
            return instruction
        return None if instruction.family == "wmma" else "the target has no WMMA"

    def propose(self, request: Request, forced: Implementation, blueprint: Blueprint) -> Iterator[Proposal]:
        components = Implementation(
            tile=MatrixTile(),
            partitioner=PlanePartitioner(),
            stage=PartitionedStage(),
            memory=RegisterStaged(),
            schedule=Prefetch(),
            batch=Grid(),
        )
        planes = 4 if request.signature.few_queries else 8
        for columns in (64, 32, 16):
            # The tiles that wait in registers must leave room for the queries and the output.
            if columns == 16 or columns * widest_head(request) <= 1024 * planes:
                yield Proposal(components=components, rows=16, columns=columns, planes=planes)

    def propose_backward(
        self, request: Request, forced: Implementation, blueprint: Blueprint, work: Pass | None
    ) -> Iterator[Proposal]:
        stage = GradientStage(split=widest_head(request) > 64)
        for planes in (8, 4, 2, 1):
            for proposal in self.propose(request, forced, blueprint):
                if proposal.columns <= 32:
                    yield for_backward(proposal, stage, planes=planes)


register_routine(_Rdna())
