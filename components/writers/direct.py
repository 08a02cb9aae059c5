"""The writer that changes nothing."""

from typing import ClassVar

import attrs

from attnkit.blueprint import register
from attnkit.dsl import Tile


@register("writer", "direct")
@attrs.frozen
class DirectWriter:
    """Write the output as it is, rounded to the tensor's dtype."""

    verbatim: ClassVar[bool] = True

    def __call__(self, value: Tile, b: Tile, h: Tile, token: Tile, column: Tile) -> Tile:
        return value
