"""How a cube of the merging kernel divides rows, and their splits, among teams of lanes."""

from __future__ import annotations

from attnkit import dsl
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.kernels.forward.shapes import Shape
from attnkit.dsl import Tile
from attnkit.layout import Axis, lane, plane, register
from attnkit.targets import Target

AT_ONCE = 4
"""Splits whose loads a team has in flight together."""
_SHARE = 64
"""Bytes of a row, for each lane."""


def merging_planes(target: Target) -> int:
    """Those of a cube."""
    return 1 if target.vendor == "cpu" else 4


class Teams:
    """A team merges a run of one row's splits. The rows of a piece of work share the head of a tile."""

    def __init__(self, shape: Shape, variant: Variant) -> None:
        target, columns = variant.request.target, variant.columns("value")
        lanes, vector = target.plane_size, 1
        if target.vendor != "cpu":
            needed = -(-columns * variant.request.dtype("accumulator").bytes // _SHARE)
            lanes, vector = min(1 << max(needed - 1, 3).bit_length(), lanes), 4
        self.axis = Axis("query", [lane(target.plane_size // lanes, lanes), plane(merging_planes(target))])
        self.columns = Axis("value", [register(vector), lane(lanes), register(-(-columns // (vector * lanes)))])
        self.heads = shape.blocks.heads(variant)
        self.per_token = variant.together if shape.blocks.heads_packed else dsl.as_tile(1)
        """A token's rows, for each of those heads."""

    def runs(self, splits: Tile) -> Tile:
        """How many teams share a row: a power of two."""
        runs = dsl.as_tile(1)
        for bit in range(self.axis.size.bit_length() - 1):
            runs = dsl.where(splits > AT_ONCE << bit, 2 << bit, runs)
        return runs

    def pieces(self, tokens: dsl.Value, splits: Tile) -> Tile:
        """How many pieces of work these tokens make, for one head."""
        return dsl.ceil_div(dsl.nonnegative(tokens * self.per_token * self.runs(splits)), self.axis.size)

    def first_row(self, piece: Tile, splits: Tile) -> Tile:
        """That of one of them."""
        return piece * (self.axis.size // self.runs(splits))
