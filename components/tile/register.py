"""Tile attention by fused multiply-add."""

from __future__ import annotations

import attrs

from attnkit import dsl
from attnkit.blueprint import register as register_component
from attnkit.components._validators import one_of
from attnkit.dsl import Pending, Shared, Tile, Variable
from attnkit.layout import Axis, Digit, MemoryLayout, lane, register
from attnkit.targets import DType
from attnkit.traits import InvalidConfig, Request, Sizes


@register_component("tile", "register")
@attrs.frozen
class RegisterTile:
    """Multiply with scalar FMA, in any dtype, on any target.

    Where several lanes share a partition, `depth_lanes` of them divide each head, and the rest take different rows.
    """

    depth_lanes: int | None = attrs.field(default=None, validator=one_of(1, 2, 4, 8, 16, 32, 64))

    def expand_config(self, request: Request, size: Sizes, lanes: int) -> RegisterTileConfig:
        signature, on_cpu = request.signature, request.target.vendor == "cpu"
        if request.coded("key") or request.coded("value"):
            raise InvalidConfig("precision: only MatrixTile multiplies in 8 bits. Leave those roles out.")
        enough = 1 << (max(signature.head_dim, signature.value_dim) - 1 >> 4).bit_length()  # 16 columns to a lane
        across = self.depth_lanes or (lanes if on_cpu else min(lanes, enough))
        if lanes % across:
            raise InvalidConfig(f"tile: depth_lanes is {across}, but the partitioner gives a partition {lanes} lanes.")
        vector = 1 if on_cpu else 4
        least = {"seq_q": lanes // across, "head_dim": across * vector, "seq_kv": 1, "val_dim": across * vector}
        sizes = {name: getattr(size, name) or step for name, step in least.items()}
        for name, step in least.items():
            if sizes[name] % step:
                raise InvalidConfig(
                    f"tiling.tile.{name}: this register tile needs a multiple of {step}; got {sizes[name]}."
                )
        rows = (lane(lanes // across, across), register(sizes["seq_q"] // least["seq_q"]))
        return RegisterTileConfig(Sizes(**sizes), rows, (register(vector), lane(across)))


@attrs.frozen
class RegisterTileConfig:
    """See `TileConfig`. Lanes that share a row all hold its scores."""

    size: Sizes
    rows: tuple[Digit, ...]
    _across: tuple[Digit, ...]
    planes: int = 1

    def columns(self, name: str, size: int) -> Axis:
        return Axis(name, [register(size)])

    def depth(self, name: str, size: int) -> Axis:
        return Axis(name, [*self._across, register(size // Axis(name, self._across).size)])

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
