"""wgmma fed by TMA."""

import math
from collections.abc import Iterator

import attrs

from attnkit.blueprint import Blueprint, Implementation, Proposal, Scope, register_routine
from attnkit.components.batch.grid import Grid
from attnkit.components.batch.persistent import Persistent
from attnkit.components.mask.bands import Causal
from attnkit.components.routines._common import copies_verbatim, for_backward, matrix_instruction, widest_head
from attnkit.components.schedule.prefetch import Prefetch
from attnkit.components.schedule.producer_consumer import ProducerConsumer
from attnkit.components.stage.attention import PartitionedStage, Place
from attnkit.components.stage.bulk_copy import BulkCopy
from attnkit.components.stage.gradient import GradientStage
from attnkit.components.stage.partitioners import PlanePartitioner
from attnkit.components.stage.register_staged import RegisterStaged
from attnkit.components.stage.signalled_copy import SignalledCopy
from attnkit.components.tile.matrix import MatrixTile
from attnkit.traits import Pass, Request, Schedule, StageMemory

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
        head = widest_head(request)
        produced = copies_verbatim(request, blueprint) if forced.memory is None else not forced.memory.cooperative
        # The copy engine can follow pages where tiles start on them, as they do with no window.
        boxes = request.signature.page_size % 16 == 0 and isinstance(blueprint.mask, Causal | None)
        gathered = request.signature.keys == "paged" and not boxes
        memory: StageMemory = RegisterStaged(2) if not produced else SignalledCopy() if gathered else BulkCopy()
        if produced and request.coded("value"):  # bytes are transposed on their way in, which takes a step's time
            memory = SignalledCopy(3)
        schedule: Schedule = ProducerConsumer(take_turns=head <= 64) if produced else Prefetch()
        planes = (
            4
            if request.signature.few_queries
            else 12
            if head <= 64 and produced and not request.signature.page_size and not request.coded("value")
            else 8
        )
        most = 128 if head <= 128 and produced else 96 if head <= 192 and produced else 80 if produced else 64
        if request.coded("key") and head > 192 and not produced:  # shared memory has more room than the registers
            most = 32
        if request.coded("value"):  # the output is held twice, since the instruction's sums are coarse
            most = 128 if head <= 64 else 64
        outputs: tuple[Place, ...] = ("shared", "registers")
        for columns in (most, 64, 32):
            if isinstance(memory, BulkCopy) and request.signature.page_size and forced.tiling is None:
                memory = BulkCopy(producers=min(columns // math.gcd(request.signature.page_size, columns), 4))
            for output in outputs:
                components = Implementation(
                    tile=MatrixTile(),
                    partitioner=PlanePartitioner(),
                    stage=PartitionedStage(query="shared", output=output),
                    memory=memory,
                    schedule=schedule,
                    batch=Grid() if request.signature.queries == "packed" else Persistent(),  # lengths are unknown
                )
                yield Proposal(components=components, rows=64, columns=columns, planes=planes)

    def propose_backward(
        self, request: Request, forced: Implementation, blueprint: Blueprint, work: Pass | None
    ) -> Iterator[Proposal]:
        head, proposal = widest_head(request), next(self.propose(request, forced, blueprint))
        produced = isinstance(proposal.components.schedule, ProducerConsumer)
        if produced:
            # At 64 columns the additions to dQ cost as much as two further products. Jobs that hold keys are long
            # and uneven, so the hardware deals them better than a fixed order does.
            components = attrs.evolve(proposal.components, schedule=ProducerConsumer())
            components = attrs.evolve(components, batch=Grid()) if head > 64 else components
            proposal = attrs.evolve(proposal, components=components)
        roomy = work is not None and not work.crossed and head <= (64 if work.keys_held else 128)
        most = 128 if produced and roomy else 64
        outputs: tuple[Place, ...] = ("shared", "registers")
        for planes, columns in ((8, most), (8, 64), (8, 48), (8, 32), (4, 64), (4, 32)):
            for output in outputs:
                stage = GradientStage(held="shared", output=output, fused=64 < head <= 128, split=head > 128)
                yield for_backward(proposal, stage, columns=columns, planes=planes)


register_routine(_Hopper())
