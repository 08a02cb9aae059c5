"""mma.sync fed by cp.async."""

from collections.abc import Iterator

from attnkit.blueprint import Blueprint, Implementation, Proposal, Scope, register_routine
from attnkit.components.routines._common import (
    USUAL,
    copies_verbatim,
    dividing_gradients,
    leaves_components,
    matrix_instruction,
    widest_head,
)
from attnkit.components.stage.async_copy import AsyncCopy
from attnkit.components.stage.attention import PartitionedStage
from attnkit.components.stage.gradient import GradientStage
from attnkit.components.stage.register_staged import RegisterStaged
from attnkit.components.stage.shared_weights import SharedWeightsStage
from attnkit.components.tile.matrix import MatrixTile
from attnkit.traits import Pass, Request

_FLOATS = ("float16", "bfloat16")
_WIDEST_SUM = 384
"""The columns of 16 rows for which a plane has registers."""


class _Ampere:
    name = "ampere"
    priority = 10
    scope = Scope(vendors=["nvidia"], oldest="sm_80", dtypes={"key": (*_FLOATS, "int8"), "value": _FLOATS})

    def decline(self, request: Request, forced: Implementation, blueprint: Blueprint) -> str | None:
        instruction = matrix_instruction(request, forced)
        return instruction if isinstance(instruction, str) else None

    def propose(self, request: Request, forced: Implementation, blueprint: Blueprint) -> Iterator[Proposal]:
        usual = _usual(request, blueprint)
        if leaves_components(forced) and request.signature.value_dim > _WIDEST_SUM and not request.coded("key"):
            yield from _divided(usual, request.signature.value_dim)
        for planes, columns in ((4, usual.columns), (4, 64), (4, 32), (2, 16)):
            yield usual.replace(columns=columns, planes=planes)

    def propose_backward(
        self, request: Request, forced: Implementation, blueprint: Blueprint, work: Pass | None
    ) -> Iterator[Proposal]:
        head, proposal = widest_head(request), _usual(request, blueprint)
        stage = GradientStage(held="shared", split=head > 128)
        most = 64 if head <= 64 or not (work and work.keys_held) else 32
        sizes, proposal = ((4, most), (4, 32), (2, 16), (1, 16)), proposal.replace(stage=stage, rows=16)
        proposals = [proposal.replace(columns=columns, planes=planes) for planes, columns in sizes]
        if head > _WIDEST_SUM:
            yield from dividing_gradients(proposals, forced, work, 2 if head <= 512 else 4)
        yield from proposals


def _usual(request: Request, blueprint: Blueprint) -> Proposal:
    head, verbatim = widest_head(request), copies_verbatim(request, blueprint)
    # Two tiles of rows to a plane halve the reads of shared memory, which otherwise set the pace.
    rows = 32 if head <= 128 and verbatim and not request.signature.few_queries else 16
    most = 128 if head <= 64 and verbatim else 64
    most //= 2 if request.coded("key") else 1  # integer sums are converted beside the scores
    tile = MatrixTile("16x8x32" if request.coded("key") else "16x8x16")
    memory = AsyncCopy() if verbatim else RegisterStaged()
    roomy = request.rounded("query") and not request.signature.fetches  # codes take half the registers
    stage = PartitionedStage(query="registers" if roomy else "shared")
    return USUAL.replace(tile=tile, stage=stage, memory=memory, rows=rows, columns=most)


def _divided(usual: Proposal, value_dim: int) -> Iterator[Proposal]:
    """Two planes can afford to find the same scores, but eight must share them."""
    if value_dim <= 512:
        stage = PartitionedStage(query="shared", value_planes=2)
        yield from (usual.replace(stage=stage, planes=planes, columns=32, width_multiple=32) for planes in (4, 2))
    shared = usual.replace(stage=SharedWeightsStage(query="shared", value_planes=8), width_multiple=128)
    yield from (shared.replace(planes=planes, columns=columns) for planes, columns in ((2, 32), (2, 16), (1, 16)))


AMPERE = register_routine(_Ampere())
