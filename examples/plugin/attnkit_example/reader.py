"""A key reader."""

from collections.abc import Callable

import attrs

from attnkit.blueprint import register
from attnkit.dsl import Tile


@register("reader", "example.smeared")
@attrs.frozen
class SmearedKeys:
    """Blend each key with the one before it, so that one head can match a token by its predecessor."""

    weight: float = attrs.field(default=0.5, validator=[attrs.validators.ge(0), attrs.validators.le(1)])
    """The share of the earlier key."""

    def __call__(self, load: Callable[[Tile, Tile], Tile], b: Tile, h: Tile, token: Tile, column: Tile) -> Tile:
        # `load` gives zero before the first token.
        return (1 - self.weight) * load(token, column) + self.weight * load(token - 1, column)
