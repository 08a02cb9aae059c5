"""Decoding where wide values are the first columns of the keys. Many heads share each key, so a cube takes 64 rows."""

import math
from collections.abc import Iterator

from attnkit.blueprint import Blueprint, Implementation, Proposal, Scope, register_routine
from attnkit.components.batch.persistent import Persistent
from attnkit.components.routines._common import USUAL, as_stored
from attnkit.components.routines.hopper import engine_follows_pages
from attnkit.components.schedule.prefetch import Prefetch
from attnkit.components.schedule.producer_consumer import ProducerConsumer
from attnkit.components.schedule.sequential import Sequential
from attnkit.components.stage.bulk_copy import BulkCopy
from attnkit.components.stage.shared_weights import SharedWeightsStage
from attnkit.components.stage.signalled_copy import SignalledCopy
from attnkit.components.tile.matrix import MatrixTile
from attnkit.traits import Request, StageMemory

_WIDE = range(256, 513, 64)
_HALVES = ("float16", "bfloat16")


class _Latent:
    name = "latent"
    priority = 16
    scope = Scope(
        dtypes={"key": _HALVES, "value": _HALVES},
        traits={"few_queries": (True,), "shared_values": (True,), "aligned": (True,), "value_dim": tuple(_WIDE)},
    )

    def decline(self, request: Request, forced: Implementation, blueprint: Blueprint) -> str | None:
        if not any(each.family in ("wgmma", "mfma") for each in request.target.instructions):
            return f"{request.target} has neither wgmma nor MFMA"
        if request.dtype("key") is not request.dtype("value"):
            return "keys and values are held in different types"
        chosen = (forced.tile, forced.partitioner, forced.stage, forced.memory, forced.schedule, forced.tiling)
        if forced.routine is None and any(each is not None for each in chosen):
            return "its components fit only one another, and the blueprint sets some"
        return None

    def propose(self, request: Request, forced: Implementation, blueprint: Blueprint) -> Iterator[Proposal]:
        return (_on_hopper if request.target.vendor == "nvidia" else _on_cdna)(request, blueprint)


def _on_hopper(request: Request, blueprint: Blueprint) -> Iterator[Proposal]:
    """One warpgroup weighs, and a second takes half of the columns."""
    signature = request.signature
    by_engine = as_stored(request, blueprint, "key") and engine_follows_pages(request)
    stage = SharedWeightsStage(query="shared", value_planes=2)
    proposal = USUAL.replace(stage=stage, schedule=ProducerConsumer(), batch=Persistent(paired=False))
    for buffers in (4, 3, 2):
        memory: StageMemory = SignalledCopy(buffers)
        if by_engine and not signature.selected:
            memory = BulkCopy(buffers, producers=64 // math.gcd(signature.page_size, 64))
        yield proposal.replace(memory=memory, rows=64, columns=64)


def _on_cdna(request: Request, blueprint: Blueprint) -> Iterator[Proposal]:
    """Each of four waves weighs 16 rows, and then takes a quarter of the columns of all 64."""
    dtype = request.dtype("key")
    instruction = next(each for each in request.target.instructions if each.dtype is dtype and each.shape[0] == 16)
    # Quantised tiles are decoded as they arrive, and a second set of them in registers would spill.
    schedule = Sequential() if request.signature.key else Prefetch()
    stage = SharedWeightsStage(value_planes=4)
    yield USUAL.replace(tile=MatrixTile(instruction.name), stage=stage, schedule=schedule, columns=32)


register_routine(_Latent())
