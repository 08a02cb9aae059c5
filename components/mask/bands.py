"""Masks that depend on the distance between a query and a key.

With `align="end"` the last query lines up with the last key, as cached decoding needs. With "start" the first
lines up with the first, as in PyTorch's `is_causal`.
"""

from typing import Literal

import attrs

from attnkit.blueprint import register
from attnkit.components._validators import one_of, whole
from attnkit.dsl import Tile
from attnkit.traits import Mask


@attrs.frozen
class _Band(Mask):
    align: Literal["end", "start"] = attrs.field(default="end", kw_only=True, validator=one_of("end", "start"))

    def _distance(self, q_idx: Tile, kv_idx: Tile, q_pos: Tile) -> Tile:
        """How far the key lies before the query."""
        return (q_pos if self.align == "end" else q_idx) - kv_idx


@register("mask", "causal")
@attrs.frozen
class Causal(_Band):
    """A query sees its own key and those before it."""

    def __call__(self, b: Tile, h: Tile, q_idx: Tile, kv_idx: Tile, *, q_pos: Tile) -> Tile:
        return self._distance(q_idx, kv_idx, q_pos) >= 0


@register("mask", "sliding_window")
@attrs.frozen
class SlidingWindow(_Band):
    """A query sees its own key and the `size - 1` before it."""

    size: int = attrs.field(validator=whole(1))

    def __call__(self, b: Tile, h: Tile, q_idx: Tile, kv_idx: Tile, *, q_pos: Tile) -> Tile:
        distance = self._distance(q_idx, kv_idx, q_pos)
        return (distance >= 0) & (distance < self.size)


@register("mask", "window")
@attrs.frozen
class Window(_Band):
    """A query sees its own key, `left` before it and `right` after it. None is no limit."""

    left: int | None = attrs.field(default=None, validator=whole(0))
    right: int | None = attrs.field(default=None, validator=whole(0))

    def __call__(self, b: Tile, h: Tile, q_idx: Tile, kv_idx: Tile, *, q_pos: Tile) -> Tile | bool:
        distance = self._distance(q_idx, kv_idx, q_pos)
        return (self.left is None or distance <= self.left) & (self.right is None or distance >= -self.right)
