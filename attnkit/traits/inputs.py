"""How a component describes the run-time inputs that it takes."""

from collections.abc import Mapping
from typing import Literal

import attrs

SPOILT = 0xA5
"""The byte with which a GPU kernel fills a boolean result whose own input was bad. To PyTorch it is True."""


@attrs.frozen
class Input:
    """A run-time input that a component takes. It goes in the component's `inputs`, under its parameter's name."""

    name: str
    """Its key in a call's `inputs`."""
    dims: tuple[Literal["batch", "heads", "queries", "keys"], ...] | None = None
    """If given, it must be a tensor that broadcasts to these, and it arrives broadcast."""
    kind: Literal["any", "bool", "float"] = "any"
    required: bool = True
    spoilable: bool = False
    """Whether a boolean tensor may have `SPOILT` bytes, which fail a check on a GPU when they are read."""


@attrs.frozen
class AtLeast:
    """A dimension that may be longer than is needed."""

    size: int

    def __str__(self) -> str:
        return f"at least {self.size}"


@attrs.frozen
class OneOr:
    """A dimension that may be 1 instead, or be left out if it comes first."""

    size: int | None

    def __str__(self) -> str:
        return "any" if self.size is None else str(self.size)


Size = int | AtLeast | OneOr | str | None
"""Text names another dimension, which this one must equal. None allows any."""
Shapes = Mapping[str, Mapping[str, Size]]
"""For each input, by its name, the names and sizes of its dimensions."""
CallSizes = Mapping[str, int | None]
"""A call's batch, queries and keys, and the heads, tokens, slots and columns of the tensor that a reader or a writer
handles, or else of the queries. None stands for a length that varies from sequence to sequence."""
