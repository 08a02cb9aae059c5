"""The one form that every memory access takes."""

import attrs

from attnkit.backends.signature import Argument
from attnkit.dsl import ir
from attnkit.dsl.ir import Node


@attrs.frozen(eq=False)
class Place:
    """Element Σ index · stride of a tensor or a buffer, where all the masks hold."""

    memory: ir.TensorSpec | ir.Buffer
    terms: tuple[tuple[Node, int | Argument], ...]
    masks: tuple[Node, ...] = ()

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (*(index for index, _ in self.terms), *self.masks)
