"""A mask given block by block."""

from typing import Any

import attrs

from attnkit.blueprint import register
from attnkit.components._validators import text, whole
from attnkit.dsl import Tile
from attnkit.traits import CallSizes, Input, Mask, OneOr, Shapes


@register("mask", "block_sparse")
@attrs.frozen
class BlockSparse(Mask):
    """Blocks of `queries` by `keys`, which are visible where a tensor of [query blocks, key blocks] is not zero.

    The tensor may start with [heads] or [batch, heads], either of which may be 1.
    """

    queries: int = attrs.field(default=128, validator=whole(1))
    keys: int = attrs.field(default=attrs.Factory(lambda self: self.queries, takes_self=True), validator=whole(1))
    blocks: str = attrs.field(default="blocks", validator=text, kw_only=True)
    """The input's name."""

    @property
    def block(self) -> tuple[int, int]:
        return self.queries, self.keys

    @property
    def inputs(self) -> dict[str, Input]:
        return {"blocks": Input(self.blocks, spoilable=True)}

    def input_shapes(self, sizes: CallSizes) -> Shapes:
        down, across = (
            size and -(-size // side) for size, side in zip((sizes["queries"], sizes["keys"]), self.block, strict=True)
        )
        outer = {"batch": OneOr(sizes["batch"]), "heads": OneOr(sizes["heads"])}
        return {self.blocks: {**outer, "query blocks": down, "key blocks": across}}

    def __call__(self, b: Tile, h: Tile, q_idx: Tile, kv_idx: Tile, *, blocks: Any) -> Tile:
        outer = (index * (size > 1) for index, size in zip((b, h)[4 - blocks.ndim :], blocks.shape, strict=False))
        return blocks[(*outer, q_idx // self.queries, kv_idx // self.keys)] != 0
