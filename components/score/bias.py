"""An additive bias."""

from typing import Any

import attrs

from attnkit.blueprint import register
from attnkit.components._validators import text
from attnkit.dsl import Tile
from attnkit.traits import Input


@register("score", "bias")
@attrs.frozen
class Bias:
    """Add a tensor that broadcasts to [batch, heads, queries, keys]."""

    bias: str = attrs.field(default="bias", validator=text)
    """The input's name."""

    @property
    def inputs(self) -> dict[str, Input]:
        return {"bias": Input(self.bias, ("batch", "heads", "queries", "keys"), "float")}

    def __call__(self, score: Tile, b: Tile, h: Tile, q_idx: Tile, kv_idx: Tile, *, bias: Any) -> Tile:
        return score + bias[b, h, q_idx, kv_idx].to(score.dtype)
