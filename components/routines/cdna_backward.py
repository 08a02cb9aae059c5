"""The backward pass on MFMA. Four planes leave each its SIMD's whole register file."""

import math
from collections.abc import Iterator, Sequence

from attnkit import dsl
from attnkit.blueprint import Blueprint, Implementation, Proposal
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.routines._common import copies_verbatim, matrix_instruction, narrowest_backward, widest_head
from attnkit.components.schedule.interleaved import Interleaved
from attnkit.components.stage.async_copy import AsyncCopy
from attnkit.components.stage.gradient import GradientStage
from attnkit.components.stage.register_staged import RegisterStaged
from attnkit.components.tile.matrix import MatrixTile
from attnkit.targets import DType, Feature
from attnkit.traits import (
    HookMembers,
    PartitionerMembers,
    Pass,
    Request,
    StageMemory,
    StateMembers,
    TileAttention,
    leaves,
)

_PLANES, _SIDE = 4, 16
_REGISTERS = 440
"""Those that tiles may take. The rest hold addresses, and operands on their way from shared memory."""
_FUSED = Pass(keys_held=True, kept=frozenset({"key", "value"}), added=frozenset({"query"}))


def backward_proposals(
    request: Request, forced: Implementation, blueprint: Blueprint, work: Pass | None, forward: Sequence[Proposal]
) -> Iterator[Proposal]:
    """`forward` has the forward pass's proposals that stage through registers."""
    tile = _narrow_tile(request, forced)
    # Fewer keys than two tiles a plane would leave the kernel waiting on its atomics, and gfx90a's are loops.
    fused = tile is not None and _held_tiles(request, blueprint, _FUSED) > 1 and request.target.name != "gfx90a"
    stage = GradientStage(fused=fused, split=widest_head(request) > 256)
    if tile and work and _fills_registers(request, work) and (tiles := _held_tiles(request, blueprint, work)):
        # A tile that is read in both halves of a step has no half in which its only buffer could be refilled.
        memories: list[StageMemory] = [RegisterStaged(1 + (Feature.TRANSPOSING_READ in request.target.features))]
        if Feature.ASYNC_COPY in request.target.features and copies_verbatim(request, blueprint):
            memories.insert(0, AsyncCopy(2))
        chosen = forward[0].replace(tile=tile, stage=stage, schedule=Interleaved(), rows=_SIDE * tiles, planes=_PLANES)
        yield from (chosen.replace(memory=memory, columns=columns) for columns in (32, 16) for memory in memories)
    for planes in (_PLANES, 2, 1):
        for proposal in forward:
            if proposal.columns <= 32:
                yield proposal.replace(stage=stage, planes=planes)
    yield from narrowest_backward(request, forced, work, proposal.replace(stage=stage))


def _narrow_tile(request: Request, forced: Implementation) -> TileAttention | None:
    """The 16-wide instruction, with which a plane can hold 48 tokens; None if sizes are forced, or it does not suit.

    Narrower heads have too few products to repay the atomics.
    """
    dtype = request.dtype("key")
    names = [each.name for each in request.target.instructions if each.dtype is dtype and each.shape[0] == _SIDE]
    without_planes = PartitionerMembers.of(forced.partitioner).without_planes
    uncounted = without_planes() if without_planes else None
    free = forced.tiling is None and forced.schedule is None and forced.partitioner == uncounted
    if not (free and dtype.bytes == 2 and 32 < widest_head(request) <= 256):
        return None
    if forced.tile is None:
        return MatrixTile(names[0])
    instruction = matrix_instruction(request, forced)
    return forced.tile if not isinstance(instruction, str) and instruction.name == names[0] else None


def _fills_registers(request: Request, work: Pass) -> bool:
    """Whether a plane is best alone on its SIMD. In lighter passes several fit, and hide each other's waits."""
    if work.keys_held:
        return bool(work.added) or widest_head(request) > 64
    return not (work.added or work.delta_pass or work.sweep) and widest_head(request) > 128


def _held_tiles(request: Request, blueprint: Blueprint, work: Pass) -> int:
    """How many tiles of tokens a plane has registers for. The more it holds, the less is loaded and added for each.

    Under a mask of blocks, the cube's tiles must divide those.
    """
    head, value = (-(-size // 32) * 32 for size in (request.signature.head_dim, request.signature.value_dim))
    sums = sum(value if name == "value" else head for name in work.kept) // 4
    operands = (head + value) // 8
    across = head // math.gcd(head // _SIDE, _PLANES) // 2 if work.added else 0
    scores = 24 if _is_plain(request, blueprint) else 56
    staged = operands * (4 if head % 64 or value % 64 else 1)  # odd widths take many loads, each with its address
    most = min((_REGISTERS - staged) // (sums + operands + across + scores), 4)
    blocks = [side for mask in leaves(blueprint.mask) for side in HookMembers.of(mask).block or ()]
    if not blocks:
        return most
    return next((tiles for tiles in (4, 2) if tiles <= most and math.gcd(*blocks) % (_PLANES * _SIDE * tiles) == 0), 0)


def _is_plain(request: Request, blueprint: Blueprint) -> bool:
    """Whether a step needs no more registers than it does for softmax over a band."""
    addressed = request.signature.narrow and HookMembers.of(blueprint.writer).verbatim
    softmax = blueprint.state is None or StateMembers.of(blueprint.state).bounds_weights
    weighed = softmax and not blueprint.score and not request.signature.dropout
    return addressed and weighed and copies_verbatim(request, blueprint) and _is_band(request, blueprint)


def _is_band(request: Request, blueprint: Blueprint) -> bool:
    """Whether the mask is known to need no table."""
    try:
        with dsl.kernel("probe", request.target, 1), dsl.valid_where(lambda: False):
            variant, (b, top) = Variant(blueprint, request), (dsl.scalar(name, DType.int32) for name in ("b", "top"))
            q_idx, kv_idx = dsl.symbol("query"), dsl.symbol("key")
            site = variant.site(b, dsl.symbol("head")).at(q_idx=q_idx, kv_idx=kv_idx)
            return dsl.intervals(variant.mask(site), kv_idx, site.kv_len, q_idx, (top, top)).tight
    except Exception:  # captured tensors are out of reach here, and the kernel's own trace reports any real mistake
        return False
