"""float32 on NVIDIA's matrix units, each operand split into three bfloat16 terms."""

from collections.abc import Iterator

from attnkit.blueprint import Blueprint, Implementation, Proposal, Scope, register_routine
from attnkit.components.routines._common import USUAL, copies_verbatim, matrix_instruction, widest_head
from attnkit.components.stage.async_copy import AsyncCopy
from attnkit.components.stage.attention import PartitionedStage
from attnkit.components.stage.gradient import GradientStage
from attnkit.components.stage.register_staged import RegisterStaged
from attnkit.components.tile.matrix import MatrixTile
from attnkit.traits import Pass, Request

_TILE = MatrixTile(split=True)


class _Split:
    name = "split"
    priority = 6
    scope = Scope(vendors=["nvidia"], oldest="sm_80", dtypes={"key": ("float32",), "value": ("float32",)})

    def decline(self, request: Request, forced: Implementation, blueprint: Blueprint) -> str | None:
        if forced.tile is not None:
            instruction = matrix_instruction(request, forced)
            return instruction if isinstance(instruction, str) else None
        if any((forced.partitioner, forced.stage, forced.tiling, forced.memory, forced.schedule, forced.backward)):
            return "components are forced, and the tile is not"
        if request.signature.few_queries:
            return "memory sets the pace of decoding"
        return "the sums of a head above 128 do not fit in registers" if widest_head(request) > 128 else None

    def propose(self, request: Request, forced: Implementation, blueprint: Blueprint) -> Iterator[Proposal]:
        memory = AsyncCopy() if copies_verbatim(request, blueprint) else RegisterStaged()
        proposal = USUAL.replace(tile=_TILE, stage=PartitionedStage(query="shared"), memory=memory)
        for planes, columns in ((4, 32), (2, 16)):
            yield proposal.replace(columns=columns, planes=planes)

    def propose_backward(
        self, request: Request, forced: Implementation, blueprint: Blueprint, work: Pass | None
    ) -> Iterator[Proposal]:
        head, proposal = widest_head(request), next(self.propose(request, forced, blueprint))
        stage = GradientStage(held="shared", split=head > 64)
        for planes, columns in ((4, 32 if head <= 64 else 16), (2, 16), (1, 16)):
            yield proposal.replace(stage=stage, columns=columns, planes=planes)


register_routine(_Split())
