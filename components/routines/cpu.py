"""SIMD on the host, and the matrix instructions of those processors that have them."""

from collections.abc import Iterator
from typing import Any

import attrs

from attnkit.blueprint import Blueprint, Implementation, Proposal, Scope, register_routine
from attnkit.components.batch.grid import Grid
from attnkit.components.routines._common import USUAL, matrix_instruction
from attnkit.components.schedule.sequential import Sequential
from attnkit.components.stage.attention import PartitionedStage
from attnkit.components.stage.gradient import GradientStage
from attnkit.components.stage.latent import LatentStage
from attnkit.components.stage.partitioners import PlanePartitioner, UnitPartitioner
from attnkit.components.tile.register import RegisterTile
from attnkit.traits import Pass, Request

_USUAL = USUAL.replace(schedule=Sequential(), columns=64, planes=1)
_LEAST_ROWS_IN_LANES = 16


class _Cpu:
    name = "cpu"
    priority = 8
    scope = Scope(vendors=["cpu"])

    def decline(self, request: Request, forced: Implementation, blueprint: Blueprint) -> str | None:
        return None if request.target.vendor == "cpu" else "the target is not the CPU"

    def propose(self, request: Request, forced: Implementation, blueprint: Blueprint) -> Iterator[Proposal]:
        yield from _by_matrix(request) if _takes_matrices(request, forced) else [_by_fma(request, forced)]

    def propose_backward(
        self, request: Request, forced: Implementation, blueprint: Blueprint, work: Pass | None
    ) -> Iterator[Proposal]:
        signature = request.signature
        shape = _for_selection(request, forced, work) if signature.selected else {"few_queries": False}
        plain = attrs.evolve(request, signature=attrs.evolve(signature, many_queries=False, **shape))
        adds = signature.whole_heads and work is not None and "query" in work.added
        stage, batch = GradientStage(fused=signature.whole_heads), Grid(whole_heads=adds)
        # dQ's product has its lanes along the head, and is a loss unless that fills them.
        multiple = request.target.plane_size if adds and forced.tiling is None else 1
        for proposal in self.propose(plain, forced, blueprint):
            for columns in (proposal.columns, 16):
                yield proposal.replace(stage=stage, batch=batch, columns=columns, width_multiple=multiple)


def _for_selection(request: Request, forced: Implementation, work: Pass | None) -> dict[str, Any]:
    """The fields of a signature by which a backward pass holds one block's keys, or else one query's heads."""
    selection, keys_held = request.signature.selection, bool(work and work.keys_held)
    rows = 0 if selection.by_blocks else request.signature.group_rows
    if keys_held:
        rows = next(size for size in (16, 32, 64) if size >= min(selection.block, 64))
    if work and work.added and _takes_matrices(request, forced):  # the instruction sums over 32 of them
        rows = 32 if rows <= 32 else 64
    return {"few_queries": not keys_held, "group_rows": rows}


def _takes_matrices(request: Request, forced: Implementation) -> bool:
    instruction = matrix_instruction(request, forced)
    if isinstance(instruction, str) or any(request.dtype(x) is not instruction.sums for x in ("scores", "accumulator")):
        return False
    alike = all(request.dtype(role) is instruction.dtype for role in ("query", "weights"))
    return forced.tile is not None or (alike and not (forced.partitioner or forced.tiling or instruction.slow))


def _by_matrix(request: Request) -> Iterator[Proposal]:
    """Each step copies its keys and transposes its values, which only a tile of many rows makes up for."""
    signature = request.signature
    if not signature.few_queries:
        yield _USUAL.replace(rows=signature.group_rows or (256 if signature.many_queries else 128), columns=128)
    yield _USUAL.replace(rows=signature.group_rows or (1 if signature.few_queries else 64))


def _by_fma(request: Request, forced: Implementation) -> Proposal:
    """Lanes run along the queries, so that softmax needs no exchange, unless there are too few to fill them."""
    few, filled = request.signature.few_queries, request.signature.group_rows
    along_head = few and filled < _LEAST_ROWS_IN_LANES
    partitioner = forced.partitioner or (PlanePartitioner() if along_head else UnitPartitioner())
    along_queries = partitioner.lanes(request.target) == 1
    stage = PartitionedStage() if along_queries else LatentStage()
    if along_queries:
        rows = max(filled or 64, _LEAST_ROWS_IN_LANES) // request.target.plane_size
    else:
        rows = filled if along_head and filled else 4
    # Narrow vectors pass over a step's keys and values many times, so those must stay in the first cache.
    row_bytes = (request.signature.head_dim + request.signature.value_dim) * request.signature.dtype.bytes
    crowded = along_head and request.target.plane_size < 16 and row_bytes >= 2048
    columns = 16 if crowded and not request.signature.shared_values else _USUAL.columns
    return _USUAL.replace(tile=RegisterTile(), partitioner=partitioner, stage=stage, rows=rows, columns=columns)


register_routine(_Cpu())
