"""mma.sync fed by cp.async."""

from collections.abc import Iterator

from attnkit.blueprint import Blueprint, Implementation, Proposal, Scope, register_routine
from attnkit.components.routines._common import USUAL, copies_verbatim, matrix_instruction, widest_head
from attnkit.components.stage.async_copy import AsyncCopy
from attnkit.components.stage.attention import PartitionedStage
from attnkit.components.stage.gradient import GradientStage
from attnkit.components.stage.register_staged import RegisterStaged
from attnkit.components.tile.matrix import MatrixTile
from attnkit.traits import Pass, Request

_FLOATS = ("float16", "bfloat16")


class _Ampere:
    name = "ampere"
    priority = 10
    scope = Scope(vendors=["nvidia"], oldest="sm_80", dtypes={"key": (*_FLOATS, "int8"), "value": _FLOATS})

    def decline(self, request: Request, forced: Implementation, blueprint: Blueprint) -> str | None:
        instruction = matrix_instruction(request, forced)
        return instruction if isinstance(instruction, str) else None

    def propose(self, request: Request, forced: Implementation, blueprint: Blueprint) -> Iterator[Proposal]:
        head, verbatim = widest_head(request), copies_verbatim(request, blueprint)
        # Two tiles of rows to a plane halve the reads of shared memory, which otherwise set the pace.
        rows = 32 if head <= 128 and verbatim and not request.signature.few_queries else 16
        most = 128 if head <= 64 and verbatim else 64
        most //= 2 if request.coded("key") else 1  # integer sums are converted beside the scores
        tile = MatrixTile("16x8x32" if request.coded("key") else "16x8x16")
        memory = AsyncCopy() if verbatim else RegisterStaged()
        roomy = request.rounded("query") and not request.signature.fetches  # codes take half the registers
        stage = PartitionedStage(query="registers" if roomy else "shared")
        proposal = USUAL.replace(tile=tile, stage=stage, memory=memory, rows=rows)
        for planes, columns in ((4, most), (4, 64), (4, 32), (2, 16)):
            yield proposal.replace(columns=columns, planes=planes)

    def propose_backward(
        self, request: Request, forced: Implementation, blueprint: Blueprint, work: Pass | None
    ) -> Iterator[Proposal]:
        head, proposal = widest_head(request), next(self.propose(request, forced, blueprint))
        stage = GradientStage(held="shared", split=head > 128)
        most = 64 if head <= 64 or not (work and work.keys_held) else 32
        for planes, columns in ((4, most), (4, 32), (2, 16), (1, 16)):
            yield proposal.replace(stage=stage, rows=16, columns=columns, planes=planes)


register_routine(_Ampere())
