"""Heads above 256 on Hopper. One wgmma covers 256 columns, so two warpgroups share 64 rows and divide their columns."""

import itertools
from collections.abc import Iterator

from attnkit.blueprint import Blueprint, Implementation, Proposal, Scope, register_routine
from attnkit.components.batch.grid import Grid
from attnkit.components.batch.persistent import Persistent
from attnkit.components.routines._common import USUAL, copies_verbatim, leaves_components, widest_head
from attnkit.components.routines.ampere import AMPERE
from attnkit.components.routines.hopper import engine_follows_pages, page_producers
from attnkit.components.schedule.producer_consumer import ProducerConsumer
from attnkit.components.stage.attention import PartitionedStage
from attnkit.components.stage.bulk_copy import BulkCopy
from attnkit.components.stage.gradient import GradientStage
from attnkit.traits import Pass, Request

_HALVES = ("float16", "bfloat16")
_STEPS = (64, 2), (48, 2), (64, 1), (48, 1)
"""Tokens and buffers. A second buffer does not make up for a shorter step, which reads the held tiles more often."""


class _HopperWide:
    """What does not fit in shared memory is left to mma.sync, which rounds alike."""

    name = "hopper_wide"
    priority = 13
    scope = Scope(vendors=["nvidia"], oldest="sm_90", newest="sm_90", dtypes={"key": _HALVES, "value": _HALVES})

    def decline(self, request: Request, forced: Implementation, blueprint: Blueprint) -> str | None:
        if widest_head(request) <= 256:
            return "the head is no wider than 256"
        if not leaves_components(forced):
            return "its components fit only one another, and the blueprint sets some"
        copied = copies_verbatim(request, blueprint) and engine_follows_pages(request)
        return None if copied and not request.signature.selected else "the copy engine cannot bring in the tiles"

    def propose(self, request: Request, forced: Implementation, blueprint: Blueprint) -> Iterator[Proposal]:
        batch = Persistent(paired=blueprint.mask is not None and not request.signature.splits)
        groups = [(4, 2)] if request.signature.value_dim > 256 else [(8, 1), (4, 1)]
        for (planes, value_planes), (columns, buffers) in itertools.product(groups, _STEPS):
            yield USUAL.replace(
                stage=PartitionedStage(query="shared", value_planes=value_planes),
                memory=BulkCopy(buffers, producers=page_producers(request, columns)),
                schedule=ProducerConsumer(overlap=buffers > 1, take_turns=buffers > 1),
                batch=batch,
                rows=64,
                columns=columns,
                planes=planes,
                width_multiple=32 * value_planes,
            )
        yield from AMPERE.propose(request, forced, blueprint)

    def propose_backward(
        self, request: Request, forced: Implementation, blueprint: Blueprint, work: Pass | None
    ) -> Iterator[Proposal]:
        if work and work.kept and not work.added:
            usual = USUAL.replace(schedule=ProducerConsumer(), batch=Grid(level=blueprint.mask is not None), rows=64)
            for value_planes, (columns, buffers) in itertools.product((2, 1), (*_STEPS, (32, 1))):
                stage = GradientStage(held="shared", split=True, value_planes=value_planes)
                memory = BulkCopy(buffers)
                yield usual.replace(stage=stage, memory=memory, columns=columns, width_multiple=32 * value_planes)
        yield from AMPERE.propose_backward(request, forced, blueprint, work)


register_routine(_HopperWide())
