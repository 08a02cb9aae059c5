"""What Hopper's routine tries first for short jobs: one warpgroup to a cube, and several cubes to a processor."""

from collections.abc import Iterator

import attrs

from attnkit.blueprint import Blueprint, Implementation, Proposal
from attnkit.components.batch.grid import Grid
from attnkit.components.batch.persistent import Persistent
from attnkit.components.routines._common import USUAL, copies_verbatim, leaves_components, sums_both, widest_head
from attnkit.components.schedule.producer_consumer import ProducerConsumer
from attnkit.components.stage.attention import PartitionedStage
from attnkit.components.stage.bulk_copy import BulkCopy
from attnkit.components.stage.gradient import GradientStage
from attnkit.traits import Pass, Request, StateMembers

_SMALL = USUAL.replace(rows=64, columns=64, planes=4)


def _suit(request: Request, forced: Implementation, blueprint: Blueprint) -> bool:
    plain = request.dtype("key").bytes == request.dtype("value").bytes == 2 and copies_verbatim(request, blueprint)
    return leaves_components(forced) and plain and not request.signature.pairs


def small_forward(request: Request, forced: Implementation, blueprint: Blueprint) -> Iterator[Proposal]:
    """A third cube leaves a unit 136 registers, which is too few for dropout, lookups or running sums."""
    head, signature = widest_head(request), request.signature
    if not (signature.short_jobs and _suit(request, forced, blueprint)):
        return
    batch = Persistent(paired=blueprint.mask is not None and not signature.splits)
    proposal = _SMALL.replace(stage=PartitionedStage(query="shared", output="shared"), batch=batch)
    if head > 192 and not signature.few_keys:  # one cube fills shared memory; short steps leave room for its output
        yield proposal.replace(planes=8, columns=48, memory=BulkCopy(), schedule=ProducerConsumer(take_turns=True))
    else:
        heavy = signature.dropout or signature.fetches > 1 or StateMembers.of(blueprint.state).scans
        schedule = ProducerConsumer(resident_cubes=2 if heavy or head > 64 else 3)
        yield proposal.replace(memory=BulkCopy(held_buffers=2), schedule=schedule)


def small_backward(
    request: Request, forced: Implementation, blueprint: Blueprint, work: Pass | None
) -> Iterator[Proposal]:
    """With few keys, zeroing, summing and rounding dQ would move more bytes than a second pass does."""
    head, signature = widest_head(request), request.signature
    usual = work is None or not (work.sweep or work.delta_pass or work.added - {"query"})
    if not (usual and _suit(request, forced, blueprint)) or signature.fetches:
        return
    masked, stage = blueprint.mask is not None, GradientStage(held="shared", output="shared", split=head > 128)
    proposal = _SMALL.replace(schedule=ProducerConsumer(resident_cubes=1 + (head <= 128)), batch=Grid(level=masked))
    if signature.few_keys and head <= 128:
        columns = 48 if head > 96 and work and work.keys_held else 64  # so that two cubes fit
        memory = BulkCopy(held_buffers=1 + (head <= 64))
        yield proposal.replace(stage=stage, memory=memory, columns=columns, batch=Persistent(paired=masked))
    elif signature.few_keys and not sums_both(request):  # usual cubes take three passes too
        yield proposal.replace(stage=stage, memory=BulkCopy())
    elif head <= 64 and (signature.queries == "packed" or (signature.short_jobs and head > 32)):
        stage = attrs.evolve(stage, fused=True, chores=signature.queries == "dense")
        yield proposal.replace(stage=stage, memory=BulkCopy())
