"""Few queries against many keys. Memory sets the pace, so cubes are small, and many are in flight."""

import itertools
from collections.abc import Iterator

import attrs

from attnkit.blueprint import Blueprint, Implementation, Proposal, Scope, register_routine
from attnkit.components.routines._common import (
    USUAL,
    copies_verbatim,
    matrix_instruction,
    narrowest_backward,
    only_scales_rows,
    widest_head,
)
from attnkit.components.schedule.prefetch import Prefetch
from attnkit.components.schedule.sequential import Sequential
from attnkit.components.stage.async_copy import AsyncCopy
from attnkit.components.stage.gradient import GradientStage
from attnkit.components.stage.latent import LatentStage
from attnkit.components.stage.register_staged import RegisterStaged
from attnkit.components.tile.matrix import MatrixTile
from attnkit.targets import MatrixInstruction
from attnkit.traits import Pass, Request, ScheduleMembers, StageMemory


def _instructions(request: Request) -> list[MatrixInstruction]:
    """Those that waste the fewest rows."""
    dtype = request.dtype("key")
    usable = [each for each in request.target.instructions if each.dtype is dtype and each.shape[0] == 16]
    return usable if request.dtype("value") is dtype else []


class _Decode:
    name = "decode"
    priority = 15
    scope = Scope(vendors=("amd", "nvidia"), traits={"few_queries": (True,)})

    def decline(self, request: Request, forced: Implementation, blueprint: Blueprint) -> str | None:
        if not _instructions(request):
            return f"{request.target} has no matrix instruction of 16 rows for {request.dtype('key')}"
        signature = request.signature
        head, value = (-(-size // 64) * 64 for size in (signature.head_dim, signature.value_dim))
        least = 16 * (2 * head + value) * request.dtype("key").bytes
        if least > 0.9 * request.target.shared_bytes:
            return f"16 queries, keys and values need {least} bytes of shared memory, and more for padding"
        if forced.tile is not None and matrix_instruction(request, forced) not in _instructions(request):
            return "the tile is not a matrix instruction of 16 rows"
        if forced.partitioner is not None and forced.partitioner.lanes(request.target) == 1:
            return "the partitioner gives each partition to one unit"
        if ScheduleMembers.of(forced.schedule).has_producer:
            return "the schedule has a producer"
        return "the stage memory is filled by a producer" if forced.memory and not forced.memory.cooperative else None

    def propose(self, request: Request, forced: Implementation, blueprint: Blueprint) -> Iterator[Proposal]:
        signature, target = request.signature, request.target
        copied = target.vendor == "nvidia" and copies_verbatim(request, blueprint)
        row_bytes = (signature.head_dim + signature.value_dim) * request.dtype("key").bytes
        # Wide values are divided among planes, whose registers could not each hold a whole row.
        planes = 4 if signature.value_dim > 256 and signature.value_dim % 64 == 0 else 1
        if copied and not signature.selected and signature.head_dim <= 256 and 240 < signature.value_dim <= 256:
            planes = 2
        # Widening takes registers, so a second tile fits only as codes, and only if a unit's share of a row is short.
        quantised, short = filter(signature.stored, ("key", "value")), row_bytes <= 16 * target.plane_size
        light = all(short and only_scales_rows(request, blueprint, role) for role in quantised)
        prefetches = copied or (light and (target.vendor == "amd" or bool(signature.key and signature.value)))
        # One plane of 32 lanes that stages whole tiles in registers has no room for long steps, or for its queries.
        cramped = target.vendor == "amd" and target.plane_size == 32 and row_bytes > 256
        # Long steps must leave shared memory for a plane on each of a compute unit's four SIMDs.
        cramped_simds = target.vendor == "amd" and 4 * 32 * (row_bytes + 64) > target.shared_bytes * planes
        # So many keep a processor's memory busy, with few splits to merge.
        rings = min(max(-(-1024 // row_bytes), 2), 4)
        stage = LatentStage(value_planes=planes, query="shared" if signature.head_dim > 256 or cramped else "registers")
        for columns in (16,) if cramped or cramped_simds else (32, 16):
            buffers = 3 if copied and planes <= 2 and row_bytes <= 2560 else 2 if copied else 1
            resident = min(
                max(target.shared_bytes // (buffers * columns * (row_bytes + 64)), 1),
                rings if copied else 8 // planes,
            )
            memory = AsyncCopy(buffers) if copied else RegisterStaged()
            schedule = (Prefetch if prefetches else Sequential)(resident_cubes=resident)
            proposal = USUAL.replace(stage=stage, memory=memory, schedule=schedule, columns=columns, planes=1)
            if signature.selection.by_blocks:  # rows are many, and planes share each tile of keys
                proposal = proposal.replace(schedule=Prefetch(resident_cubes=2 if copied else 1), planes=4)
            for instruction in _instructions(request):
                if instruction.shape[2] <= columns:
                    yield proposal.replace(tile=MatrixTile(instruction.name))

    def propose_backward(
        self, request: Request, forced: Implementation, blueprint: Blueprint, work: Pass | None
    ) -> Iterator[Proposal]:
        """For selections. A cube holds the heads of one query, or else the keys of one block."""
        selection, head, keys_held = request.signature.selection, widest_head(request), bool(work and work.keys_held)
        copied = request.target.vendor == "nvidia" and copies_verbatim(request, blueprint)
        held = selection.block if keys_held else selection.heads
        in_shared = request.target.vendor == "nvidia" and (keys_held or head > 128)
        stage = GradientStage(held="shared" if in_shared else "registers", split=head > 128)
        memories: list[StageMemory] = [AsyncCopy(3), AsyncCopy(2)] if copied else [RegisterStaged()]
        # An added gradient is summed over the held rows, which must fill the instruction's depth.
        least = -(-max(each.shape[2] for each in _instructions(request)) // 16) if work and work.added else 1
        for planes in (each for each in (4, 2, 1) if each == least or (each > least and 8 * each < held)):
            for proposal, memory in itertools.product(self.propose(request, forced, blueprint), memories):
                schedule = Prefetch() if copied else Sequential()
                yield proposal.replace(stage=stage, memory=memory, schedule=schedule, planes=planes)
        frugal = proposal.replace(stage=attrs.evolve(stage, held="registers"), memory=RegisterStaged())
        yield from narrowest_backward(request, forced, work, frugal)


register_routine(_Decode())
