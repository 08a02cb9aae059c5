"""What several routines ask."""

from collections.abc import Iterable, Iterator

import attrs

from attnkit.blueprint import Blueprint, Implementation, Proposal
from attnkit.components.batch.grid import Grid
from attnkit.components.schedule.prefetch import Prefetch
from attnkit.components.stage.attention import PartitionedStage
from attnkit.components.stage.gradient import GradientStage
from attnkit.components.stage.partitioners import PlanePartitioner
from attnkit.components.stage.register_staged import RegisterStaged
from attnkit.components.tile.matrix import MatrixTile
from attnkit.components.tile.register import RegisterTile
from attnkit.targets import MatrixInstruction
from attnkit.traits import HookMembers, Pass, Request, Sizes, TileMembers, Unavailable

_COMPONENTS = Implementation(
    tile=MatrixTile(),
    partitioner=PlanePartitioner(),
    stage=PartitionedStage(),
    memory=RegisterStaged(),
    schedule=Prefetch(),
    batch=Grid(),
)
USUAL = Proposal(components=_COMPONENTS, rows=16, columns=16, planes=4)
"""What any GPU with a matrix instruction can run. A routine replaces what its chip does better."""


def leaves_components(forced: Implementation) -> bool:
    """Whether a blueprint forces none. Whatever it does force was chosen for a routine's usual cubes."""
    return attrs.evolve(forced, routine=None, precision=None, backward=None) == Implementation()


def as_stored(request: Request, blueprint: Blueprint, role: str) -> bool:
    """Whether the queries, keys or values are multiplied as they lie in memory."""
    signature, plain = request.signature, HookMembers.of(blueprint.reader(role, request.signature)).verbatim
    return request.coded(role) or (plain and not signature.stored(role) and request.dtype(role) is signature.dtype)


def copies_verbatim(request: Request, blueprint: Blueprint) -> bool:
    """Whether a copy engine can bring in the keys, the values, and any queries that the stage does not round."""
    return request.signature.aligned and all(as_stored(request, blueprint, role) for role in ("query", "key", "value"))


def only_scales_rows(request: Request, blueprint: Blueprint, role: str) -> bool:
    """Whether a reader does so little that a tile can be prefetched as it is stored, in few registers."""
    block = HookMembers.of(blueprint.reader(role, request.signature)).gain_block
    return block is not None and block[1] is None


def matrix_instruction(request: Request, forced: Implementation) -> MatrixInstruction | str:
    """The matrix instruction that would be used, or why none would."""
    if forced.tile is None and forced.partitioner is not None and forced.partitioner.lanes(request.target) == 1:
        return "the partitioner gives each partition to one unit"
    find = TileMembers.of(forced.tile or MatrixTile()).matrix_instruction
    if find is None:
        return f"the tile is {type(forced.tile).__name__}"
    try:
        return find(request)
    except Unavailable as error:
        return str(error).removeprefix("tile: ")


def widest_head(request: Request) -> int:
    """The larger of the two head sizes."""
    return max(request.signature.head_dim, request.signature.value_dim)


def sums_both(request: Request) -> bool:
    """Whether a warpgroup has registers for the sums of dK and dV at once."""
    return sum(-(-size // 32) * 32 for size in (request.signature.head_dim, request.signature.value_dim)) <= 320


def dividing_gradients(
    proposals: Iterable[Proposal], forced: Implementation, work: Pass | None, value_planes: int
) -> Iterator[Proposal]:
    """Those that leave room for it, with so many owners to a gradient's columns. Eight planes fill the registers."""
    if work and work.kept and leaves_components(forced):
        stage = GradientStage(held="shared", split=True, value_planes=value_planes)
        roomy = (each for each in proposals if each.planes * value_planes <= 8)
        yield from (each.replace(stage=stage, width_multiple=32 * value_planes) for each in roomy)


def narrowest_backward(
    request: Request, forced: Implementation, work: Pass | None, last: Proposal
) -> Iterator[Proposal]:
    """`last` with FMA, which takes fewer tokens at a time than any matrix instruction, so that wide heads fit.

    A forced tiling counts matrix tiles, and is refused rather than read as one of FMA tiles.
    """
    if forced.tile is None and forced.tiling is None:
        tile = RegisterTile()
        rows = tile.expand_config(request, Sizes(), request.target.plane_size).size.seq_q or 1
        columns = max(rows, 4) if work and work.added else 4  # they are the rows of a streamed gradient
        yield last.replace(tile=tile, rows=1, columns=columns, planes=4)
