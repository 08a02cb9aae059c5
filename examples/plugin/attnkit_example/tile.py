"""A tile attention."""

from __future__ import annotations

from typing import Literal

import attrs

from attnkit import dsl, layout
from attnkit.blueprint import register
from attnkit.dsl import Pending, Shared, Tile, Variable
from attnkit.layout import Axis, Digit, MemoryLayout
from attnkit.targets import DType
from attnkit.traits import InvalidConfig, Request, Sizes


@register("tile", "example.teams")
@attrs.frozen
class TeamTile:
    """Multiply by FMA. A team of lanes, spread evenly over the plane, shares each row and divides its head."""

    members: Literal[1, 2, 4, 8] = 4
    """The lanes of a team."""

    def expand_config(self, request: Request, size: Sizes, lanes: int) -> TeamTileConfig:
        if lanes % self.members:
            raise InvalidConfig(f"tile: teams of {self.members} do not divide a partition's {lanes} lanes.")
        config = TeamTileConfig(self.members, lanes // self.members)
        for name, fixed in attrs.asdict(config.size).items():
            if getattr(size, name) not in (None, fixed):
                raise InvalidConfig(f"tiling.tile.{name}: the teams fix it at {fixed}; got {getattr(size, name)}.")
        return config


@attrs.frozen
class TeamTileConfig:
    """The layouts and the two products: see `attnkit.traits.TileConfig`."""

    members: int
    teams: int
    planes: int = 1

    @property
    def size(self) -> Sizes:
        return Sizes(seq_q=self.teams, head_dim=2 * self.members, seq_kv=1, val_dim=2 * self.members)

    @property
    def rows(self) -> tuple[Digit, ...]:
        return (layout.lane(self.teams),)

    def columns(self, name: str, size: int) -> Axis:
        return Axis(name, [layout.register(size)])

    def depth(self, name: str, size: int) -> Axis:
        members = layout.lane(self.members, step=self.teams)
        return Axis(name, [layout.register(2), members, layout.register(size // (2 * self.members))])

    def width(self, name: str, size: int) -> Axis:
        return self.depth(name, size)

    def project_memory(self, tokens: tuple[str, int], depth: tuple[str, int], dtype: DType) -> MemoryLayout:
        return MemoryLayout.rows(tokens, depth)

    def combine_memory(self, tokens: tuple[str, int], width: tuple[str, int], dtype: DType) -> MemoryLayout:
        return MemoryLayout.rows(tokens, width)

    def project(
        self, into: Variable, held: Tile | Shared, streamed: Shared, depth: Axis, *, accumulate: bool = False
    ) -> Pending:
        return dsl.product(into, held, streamed, over=depth, accumulate=accumulate)

    def combine(
        self, into: Variable, weights: Tile | Shared, streamed: Shared, columns: Axis, *, accumulate: bool = True
    ) -> Pending:
        return dsl.product(into, weights, streamed, over=columns, accumulate=accumulate)
