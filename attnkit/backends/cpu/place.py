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
    start: Node | None = None
    """The address from which elements are counted, if the memory is only a table that holds it."""

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (*(index for index, _ in self.terms), *self.masks, *([self.start] if self.start else []))
