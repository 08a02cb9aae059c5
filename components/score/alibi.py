"""Attention with linear biases."""

from typing import Any

import attrs

from attnkit.blueprint import register
from attnkit.components._validators import text
from attnkit.dsl import Tile
from attnkit.traits import Input


@register("score", "alibi")
@attrs.frozen
class Alibi:
    """Lower each score by its distance times a slope. The input has shape [heads] or [batch, heads]."""

    slopes: str = attrs.field(default="slopes", validator=text)
    """The input's name."""

    @property
    def inputs(self) -> dict[str, Input]:
        return {"slopes": Input(self.slopes, ("batch", "heads"), "float")}

    def __call__(self, score: Tile, b: Tile, h: Tile, q_idx: Tile, kv_idx: Tile, *, q_pos: Tile, slopes: Any) -> Tile:
        return score - abs(q_pos - kv_idx).to(score.dtype) * slopes[b, h].to(score.dtype)
