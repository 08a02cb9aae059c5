"""MFMA. Keys and values go straight to shared memory where the chip can do that, and else through registers."""

from collections.abc import Iterator
from typing import cast

import attrs

from attnkit.blueprint import Blueprint, Implementation, Proposal, Scope, register_routine
from attnkit.components.batch.chiplets import Chiplets
from attnkit.components.batch.grid import Grid
from attnkit.components.routines._common import (
    USUAL,
    copies_verbatim,
    matrix_instruction,
    only_scales_rows,
    widest_head,
)
from attnkit.components.routines.cdna_backward import backward_proposals
from attnkit.components.schedule.staggered import Staggered
from attnkit.components.stage.async_copy import AsyncCopy
from attnkit.components.stage.register_staged import RegisterStaged
from attnkit.components.tile.matrix import MatrixTile
from attnkit.targets import Feature
from attnkit.traits import HookMembers, Pass, Request, ScheduleMembers, StageMemory, StateMembers, leaves


class _Cdna:
    name = "cdna"
    priority = 12
    scope = Scope(vendors=["amd"], oldest="gfx90a", newest="gfx950")

    def decline(self, request: Request, forced: Implementation, blueprint: Blueprint) -> str | None:
        instruction = matrix_instruction(request, forced)
        if isinstance(instruction, str):
            return instruction
        token_bytes = (request.signature.head_dim + request.signature.value_dim) * request.dtype("key").bytes
        share = 0.9 if widest_head(request) <= 768 else 0.75  # the widest rows need more padding
        if forced.tile is None and 16 * token_bytes > share * request.target.shared_bytes:
            return "the 16 keys and values of one matrix tile, padded, do not fit in shared memory"
        return None if instruction.family == "mfma" else "the target has no MFMA"

    def propose(self, request: Request, forced: Implementation, blueprint: Blueprint) -> Iterator[Proposal]:
        staged = list(self._staged(request, forced))
        if request.signature.fetches > 3 or StateMembers.of(blueprint.state).scans:  # a longer step would spill
            staged.sort(key=lambda each: each.columns > 32)
        best, tile = staged[0], cast(MatrixTile, staged[0].components.tile)
        for memory in _for_turns(request, forced, blueprint, best):
            for each in (tile, attrs.evolve(tile, swizzled=True)):  # padding may be all that leaves no room
                yield best.replace(tile=each, memory=memory, schedule=Staggered())
        yield from staged

    def _staged(self, request: Request, forced: Implementation) -> Iterator[Proposal]:
        dtype, chiplets = request.dtype("key"), request.target.chiplets
        row_bytes = widest_head(request) * max(dtype.bytes, 2)
        # The 16-wide instructions halve the registers that a head takes.
        side = 32 if row_bytes <= 256 and not request.signature.few_queries else 16
        planes = 8 if row_bytes <= 512 and not request.signature.few_queries else 4
        if request.coded("value") and 256 < row_bytes <= 512:  # fp8's 16-wide instructions are too deep
            side, planes = 32, 4
        # Narrow keys leave room in shared memory for more values than the registers can stage.
        steps = (32, 16) if request.coded("key") and side == 16 else (64, 32, 16)
        fitting = [each for each in request.target.instructions if each.dtype is dtype and each.shape[0] == side]
        choices = [(each, step) for step in steps for each in fitting if each.shape[2] <= step or request.coded("key")]
        memory = RegisterStaged(ScheduleMembers.of(forced.schedule).least_buffers)
        proposal = USUAL.replace(memory=memory, batch=Chiplets(chiplets) if chiplets > 1 else Grid(), planes=planes)
        for instruction, columns in choices:
            yield proposal.replace(tile=MatrixTile(instruction.name), rows=side, columns=columns)

    def propose_backward(
        self, request: Request, forced: Implementation, blueprint: Blueprint, work: Pass | None
    ) -> Iterator[Proposal]:
        return backward_proposals(request, forced, blueprint, work, list(self._staged(request, forced)))


def _for_turns(
    request: Request, forced: Implementation, blueprint: Blueprint, proposal: Proposal
) -> Iterator[StageMemory]:
    """The memories with which `Staggered` is worth trying, the best first."""
    signature, direct = request.signature, Feature.ASYNC_COPY in request.target.features
    if proposal.planes != 8 or not signature.aligned:
        return
    # With fewer planes, a SIMD has no second one to take turns with, and shared memory is better spent on more cubes.
    in_blocks = any(HookMembers.of(mask).block for mask in leaves(blueprint.mask))
    paired = not (forced.schedule or forced.partitioner or forced.tiling or in_blocks)
    # A direct load spans a whole step's keys. If those lie in several pages, each lane must wait to look up its own.
    one_page = signature.keys != "paged" or signature.page_size % proposal.columns == 0
    if direct and copies_verbatim(request, blueprint) and one_page:
        # A fourth buffer moves the copies beside the vector work, which has room for them only if it is short.
        short = widest_head(request) > 64 and not blueprint.score and not signature.dropout
        yield from map(AsyncCopy, (4, 3, 2) if paired and short else (3, 2))
    # Staged tiles stay in registers throughout the vector work, where an ordered state's running sums leave no room.
    ordered = blueprint.state is not None and StateMembers.of(blueprint.state).ordered
    light = not ordered and all(only_scales_rows(request, blueprint, role) for role in ("key", "value"))
    if paired and light and proposal.rows == 32:
        # A third does that for loads into registers. With 8-bit products, the turn is the shorter half.
        yield from map(RegisterStaged, (3, 2) if direct and not request.coded("key") else (2,))


register_routine(_Cdna())
