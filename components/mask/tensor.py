"""A mask given as a tensor."""

from typing import Any

import attrs

from attnkit.blueprint import register
from attnkit.components._validators import text
from attnkit.components.readers.direct import DirectReader
from attnkit.dsl import Tile
from attnkit.traits import Input, Mask, Reader


@register("mask", "tensor")
@attrs.frozen
class TensorMask(Mask):
    """A boolean tensor that broadcasts to [batch, heads, queries, keys]. True means visible."""

    mask: str = attrs.field(default="mask", validator=text)
    """The input's name."""
    reader: Reader = attrs.field(default=DirectReader())
    """Its tokens are queries, and its columns are keys."""

    @property
    def inputs(self) -> dict[str, Input]:
        return {"mask": Input(self.mask, ("batch", "heads", "queries", "keys"), "bool")}

    def __call__(self, b: Tile, h: Tile, q_idx: Tile, kv_idx: Tile, *, mask: Any) -> Tile:
        return self.reader(lambda token, column: mask[b, h, token, column], b, h, q_idx, kv_idx)
