"""Soft capping."""

import attrs

from attnkit import dsl
from attnkit.blueprint import register
from attnkit.components._validators import number, positive
from attnkit.dsl import Tile


@register("score", "softcap")
@attrs.frozen
class Softcap:
    """Squash scores into (-cap, cap), as Gemma 2 does."""

    cap: float = attrs.field(validator=[positive, number(1e-30, 1e30)])

    def __call__(self, score: Tile, b: Tile, h: Tile, q_idx: Tile, kv_idx: Tile) -> Tile:
        return self.cap * dsl.tanh(score / self.cap)
