"""Shrinks a routine's tiles to a mask's blocks, so that no tile holds an unselected block beside a selected one."""

from __future__ import annotations

from collections.abc import Sequence

from attnkit.blueprint.blueprint import Blueprint
from attnkit.blueprint.routine import Proposal
from attnkit.traits import HookMembers, leaves

_SIDES = (256, 128, 64, 32)
"""Tiles that are smaller still cost more than the blocks that they skip."""


def mask_blocks(blueprint: Blueprint) -> list[tuple[int, int]]:
    """The queries and keys of the blocks over which parts of the mask are constant."""
    return [block for mask in leaves(blueprint.mask) if (block := HookMembers.of(mask).block)]


def fitted(proposals: Sequence[Proposal], tile: tuple[int, int], blocks: Sequence[tuple[int, int]]) -> list[Proposal]:
    """Proposals whose held rows and streamed tokens divide the blocks; none if `tile`, their present size, does."""
    rows, columns = (_dividing(size, [block[dim] for block in blocks]) for dim, size in enumerate(tile))
    if (rows, columns) == tile:
        return []

    def shrunk(proposal: Proposal) -> Proposal:
        planes = max(proposal.planes * rows // tile[0], 1)
        held = max(proposal.rows * proposal.planes * rows // (tile[0] * planes), 1)
        return proposal.replace(planes=planes, rows=held, columns=min(proposal.columns, columns))

    return list(map(shrunk, proposals))


def _dividing(size: int, sides: Sequence[int]) -> int:
    return next((each for each in (size, *_SIDES) if each <= size and not any(side % each for side in sides)), size)
