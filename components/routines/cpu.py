"""SIMD on the host."""

from collections.abc import Iterator

import attrs

from attnkit.blueprint import Blueprint, Implementation, Proposal, Scope, register_routine
from attnkit.components.batch.grid import Grid
from attnkit.components.schedule.sequential import Sequential
from attnkit.components.stage.attention import PartitionedStage
from attnkit.components.stage.gradient import GradientStage
from attnkit.components.stage.latent import LatentStage
from attnkit.components.stage.partitioners import PlanePartitioner, UnitPartitioner
from attnkit.components.stage.register_staged import RegisterStaged
from attnkit.components.tile.register import RegisterTile
from attnkit.traits import Pass, Request

_LEAST_ROWS_IN_LANES = 16


class _Cpu:
    name = "cpu"
    priority = 8
    scope = Scope(vendors=["cpu"])

    def decline(self, request: Request, forced: Implementation, blueprint: Blueprint) -> str | None:
        return None if request.target.vendor == "cpu" else "the target is not the CPU"

    def propose(self, request: Request, forced: Implementation, blueprint: Blueprint) -> Iterator[Proposal]:
        # Lanes run along the queries, so that softmax needs no exchange, unless there are too few to fill them.
        few, filled = request.signature.few_queries, request.signature.group_rows
        along_head = few and filled < _LEAST_ROWS_IN_LANES
        partitioner = forced.partitioner or (PlanePartitioner() if along_head else UnitPartitioner())
        along_queries = partitioner.lanes(request.target) == 1
        components = Implementation(
            tile=RegisterTile(),
            partitioner=partitioner,
            stage=PartitionedStage() if along_queries else LatentStage(),
            memory=RegisterStaged(),
            schedule=Sequential(),
            batch=Grid(),
        )
        if along_queries:
            rows = max(filled or 64, _LEAST_ROWS_IN_LANES) // request.target.plane_size
        else:
            rows = filled if along_head and filled else 4
        yield Proposal(components=components, rows=rows, columns=64, planes=1)

    def propose_backward(
        self, request: Request, forced: Implementation, blueprint: Blueprint, work: Pass | None
    ) -> Iterator[Proposal]:
        plain = attrs.evolve(request, signature=attrs.evolve(request.signature, few_queries=False))
        signature = request.signature
        if signature.selected and not (work and work.keys_held):  # rows are one query's heads, as they were
            plain = request
        elif signature.selected:
            rows = next(size for size in (16, 32, 64) if size >= min(signature.selection.block, 64))
            plain = attrs.evolve(plain, signature=attrs.evolve(plain.signature, group_rows=rows))
        # dQ's product has its lanes along the head, and wastes more than it saves unless that fills half of them.
        fused = signature.whole_heads and signature.head_dim % (request.target.plane_size // 2) == 0
        batch = Grid(whole_heads=fused and work is not None and "query" in work.added)
        for proposal in self.propose(plain, forced, blueprint):
            for columns in (64, 16):
                yield proposal.replace(stage=GradientStage(fused=fused), batch=batch, columns=columns)


register_routine(_Cpu())
