"""wgmma fed by TMA."""

import itertools
import math
from collections.abc import Iterator, Sequence

from attnkit.blueprint import Blueprint, Implementation, Proposal, Scope, register_routine
from attnkit.blueprint.block_fit import mask_blocks
from attnkit.components.batch.grid import Grid
from attnkit.components.batch.persistent import Persistent
from attnkit.components.routines._common import USUAL, copies_verbatim, matrix_instruction, sums_both, widest_head
from attnkit.components.routines.small_cubes import small_backward, small_forward
from attnkit.components.schedule.prefetch import Prefetch
from attnkit.components.schedule.producer_consumer import ProducerConsumer
from attnkit.components.stage.attention import PartitionedStage, Place
from attnkit.components.stage.bulk_copy import BulkCopy
from attnkit.components.stage.gradient import GradientStage
from attnkit.components.stage.register_staged import RegisterStaged
from attnkit.components.stage.signalled_copy import SignalledCopy
from attnkit.traits import Pass, Request, Schedule, ScheduleMembers, StageMemory, StateMembers

_FLOATS = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")


class _Hopper:
    name = "hopper"
    priority = 14
    scope = Scope(
        vendors=["nvidia"],
        oldest="sm_90",
        newest="sm_90",
        features=["bulk_copy", "roles"],
        dtypes={"key": (*_FLOATS, "int8"), "value": _FLOATS},
    )

    def decline(self, request: Request, forced: Implementation, blueprint: Blueprint) -> str | None:
        instruction = matrix_instruction(request, forced)
        if isinstance(instruction, str):
            return instruction
        if not instruction.asynchronous:
            return f"the instruction {instruction.name} is not a warpgroup's"
        if widest_head(request) > 256 and forced.tile is None:
            return "the head is wider than 256"
        if request.coded("value") and request.signature.value_dim > 128 and forced.tile is None:
            return "8-bit values are summed in two sets of registers, which have room for 128 columns"
        return None

    def propose(self, request: Request, forced: Implementation, blueprint: Blueprint) -> Iterator[Proposal]:
        yield from small_forward(request, forced, blueprint)
        yield from self._usual(request, forced, blueprint)

    def _usual(self, request: Request, forced: Implementation, blueprint: Blueprint) -> Iterator[Proposal]:
        head, signature = widest_head(request), request.signature
        produced = copies_verbatim(request, blueprint) if forced.memory is None else not forced.memory.cooperative
        gathered = not engine_follows_pages(request)
        # Where products are short, a third group keeps the matrix units fed. Summing 8-bit values apart needs the
        # registers that deferring them would.
        short, apart = head <= 64 or request.coded("value"), request.coded("value")
        middling = produced and not short and head <= 128 and not signature.dropout
        # A state's running sums take as many registers as lookups do.
        scans = 3 * StateMembers.of(blueprint.state).scans
        operands = signature.fewest_fetches + scans
        speculate = middling and not gathered and operands < 2
        schedule: Schedule = Prefetch()
        if produced:
            take_turns = short or (middling and not gathered) or request.coded("key")
            schedule = ProducerConsumer(take_turns=take_turns, overlap=not apart)
        third = short and produced and not (signature.page_size or signature.dropout or signature.pairs)
        third &= signature.fetches + scans < 3
        planes = 4 if signature.few_queries else 12 if third else 8
        most = 128 if head <= 128 and produced else 96 if head <= 192 and produced else 80 if produced else 64
        most = 64 if operands > 2 or (request.rounded("query") and head > 128) else most
        if request.coded("key") and head > 192 and not produced:  # shared memory has more room than the registers
            most = 32
        batch = Persistent(paired=blueprint.mask is not None and not signature.splits, look_ahead=not apart)
        proposal = USUAL.replace(schedule=schedule, batch=batch, rows=64, planes=planes)
        # Codes that stay in registers need no barrier between the groups, but only here is there room for them.
        query: Place = "registers" if request.rounded("query") and speculate and not operands else "shared"
        outputs: tuple[Place, ...] = ("shared", "registers")
        steps: list[tuple[int, Place]] = [(columns, "registers") for columns in (most, 64, 32)]
        if signature.pairs and produced and forced.memory is None:
            steps = [(most, "shared"), (64, "shared"), *steps]
        for (columns, pairs), output in itertools.product(steps, outputs):
            memories: Sequence[StageMemory] = [RegisterStaged(2)]
            if produced and gathered:
                memories = [SignalledCopy(3), SignalledCopy()] if apart else [SignalledCopy()]
            elif produced:
                memories = _rings(request, columns, forced)
            stage = PartitionedStage(query=query, output=output, pairs=pairs, speculate=speculate)
            yield from (proposal.replace(stage=stage, memory=memory, columns=columns) for memory in memories)

    def propose_backward(
        self, request: Request, forced: Implementation, blueprint: Blueprint, work: Pass | None
    ) -> Iterator[Proposal]:
        yield from small_backward(request, forced, blueprint, work)
        head, signature = widest_head(request), request.signature
        proposal = next(self._usual(request, forced, blueprint))
        if signature.queries == "packed":  # the lengths are unknown
            proposal = proposal.replace(batch=Grid())
        memories: Sequence[StageMemory | None] = [proposal.components.memory]
        produced = ScheduleMembers.of(proposal.components.schedule).has_producer
        light = produced and not (signature.fetches or signature.dropout or signature.pairs or signature.irregular)
        least = 64 if not produced else 32 if signature.short_jobs else 0
        fused, split = least < head <= 128, head > 128 and not (light and sums_both(request))
        chores = fused and signature.queries == "dense"  # each chore on packed tokens would search for its sequence
        if produced:
            # Jobs that hold keys are long and uneven, so the hardware deals them better than a fixed order does.
            added, sweep = work is not None and bool(work.added), work is not None and work.sweep
            uneven = added or (head > 64 and not sweep)
            batch = Grid(level=blueprint.mask is not None) if uneven else proposal.components.batch
            proposal = proposal.replace(schedule=ProducerConsumer(take_turns=sweep), batch=batch)
            memories = [BulkCopy()] if head > 64 else [BulkCopy(3, held_buffers=2), BulkCopy()]
        most = _longest_step(request, work, light) if produced and work else 64
        if most == 128 and work and work.light and not (signature.selected or mask_blocks(blueprint)):
            yield proposal.replace(memory=BulkCopy(3, held_buffers=2), columns=most, planes=12)
        outputs: tuple[Place, ...] = ("shared", "registers")
        sizes = (8, most), (8, 64), (8, 48), (8, 32), (4, 64), (4, 32)
        steps: list[tuple[int, int, Place]] = [(*each, "registers") for each in sizes]
        if signature.pairs and produced and forced.memory is None:
            steps = [(8, most, "shared"), (8, 64, "shared"), *steps]
        for planes, columns, pairs in steps:
            for output, memory in itertools.product(outputs, memories):
                stage = GradientStage(
                    held="shared", output=output, pairs=pairs, fused=fused, chores=chores, split=split
                )
                yield proposal.replace(stage=stage, memory=memory, columns=columns, planes=planes)


def _longest_step(request: Request, work: Pass, light: bool) -> int:
    """The tokens that a backward pass has registers for. A longer step reads its held tiles less often."""
    head, signature = widest_head(request), request.signature
    if len(work.kept) > 1 and head > 128:
        return 48
    if work.added:
        roomy = light and head <= 64 and work.keys_held and not work.inputs and signature.queries == "dense"
    else:
        roomy = head <= (64 if work.keys_held else 128) and not work.delta_pass and signature.fetches < 2
    return 128 if roomy else 64


def engine_follows_pages(request: Request) -> bool:
    """Whether the copy engine can follow the pages, if any. Smaller pieces take it longer to ask for than to move."""
    return request.signature.page_size % 16 == 0


def page_producers(request: Request, columns: int) -> int:
    """How many planes can divide the pages of a step of so many keys."""
    return min(columns // math.gcd(request.signature.page_size, columns), 4)


def _rings(request: Request, columns: int, forced: Implementation) -> list[StageMemory]:
    """Rings for the copy engine to fill, the deepest first."""
    relays = 2 * request.coded("value")
    producers = min(page_producers(request, columns), 4 - relays) if forced.tiling is None else 1
    depths = [(3, 2), (3, 1), (2, 2), (2, 1)][0 if request.coded("key") else 2 :]
    return [BulkCopy(depth, held_buffers=held, producers=producers, relays=relays) for depth, held in depths]


register_routine(_Hopper())
