"""The reader that changes nothing."""

from collections.abc import Callable
from typing import ClassVar

import attrs

from attnkit.blueprint import register
from attnkit.dsl import Tile


@register("reader", "direct")
@attrs.frozen
class DirectReader:
    """Read queries, keys, values or a mask as they are stored."""

    verbatim: ClassVar[bool] = True

    def __call__(self, load: Callable[[Tile, Tile], Tile], b: Tile, h: Tile, token: Tile, column: Tile) -> Tile:
        return load(token, column)
