"""`top_k`. Its jobs branch plane by plane, and each cube has a workspace, so they are few and stay."""

from collections.abc import Iterator

from attnkit.blueprint import Blueprint, Implementation, Proposal, Routine, Scope, register_routine
from attnkit.components.batch.persistent import Persistent
from attnkit.components.routines._common import USUAL, copies_verbatim
from attnkit.components.schedule.prefetch import Prefetch
from attnkit.components.schedule.sequential import Sequential
from attnkit.components.stage.async_copy import AsyncCopy
from attnkit.components.stage.attention import PartitionedStage
from attnkit.components.stage.partitioners import UnitPartitioner
from attnkit.components.tile.matrix import MatrixTile
from attnkit.components.tile.register import RegisterTile
from attnkit.traits import Request


class _Ranking(Routine):
    name = "ranking"
    priority = 10
    scope = Scope(operator="top_k")

    def propose(self, request: Request, forced: Implementation, blueprint: Blueprint) -> Iterator[Proposal]:
        target, few = request.target, request.signature.few_queries
        heads = min(-(-request.signature.ranked_heads // 16) * 16, 32)
        plain = USUAL.replace(schedule=Sequential(resident_cubes=2), batch=Persistent(paired=False))
        plain = plain.replace(rows=heads, planes=1) if few else plain
        if target.vendor == "cpu":
            rows = (heads if few else 32) // target.plane_size
            yield plain.replace(tile=RegisterTile(), partitioner=UnitPartitioner(), rows=rows, columns=64, planes=1)
            return
        usable = (x for x in target.instructions if x.dtype is request.dtype("key") and x.shape[0] == 16)
        if instruction := next(usable, None):
            matrix = plain.replace(tile=MatrixTile(instruction.name))
            if target.vendor == "nvidia" and copies_verbatim(request, blueprint):
                # The queries' second buffer takes the place of the values'.
                stage, schedule = PartitionedStage(query="shared"), Prefetch(resident_cubes=4 if few else 2)
                for columns in (64, 32):
                    yield matrix.replace(stage=stage, memory=AsyncCopy(2), schedule=schedule, columns=columns)
            yield from (matrix.replace(columns=columns) for columns in (32, 16))
        yield from (plain.replace(tile=RegisterTile(), rows=1, columns=columns) for columns in (16, 4))


register_routine(_Ranking())
