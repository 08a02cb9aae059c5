"""The score function that a row program amounts to, once it is known to be the softmax of something."""

from __future__ import annotations

import math
from typing import Any

import attrs

from attnkit import dsl
from attnkit.dsl.pairs import exponent_of
from attnkit.traits import HookMembers
from attnkit.traits.hooks import wrapper_members
from attnkit.traits.row import coordinates_taken_by


class _Listener:
    """Stands for the row. Such a program starts with the maximum of what is wanted, or the sum of its exponentials."""

    def __init__(self, score: dsl.Tile) -> None:
        self.heard: list[Any] = []
        self._anything = dsl.Variable("reduced", score.dtype, *score.axes).get()

    def max(self, value: Any, least: float = -math.inf) -> dsl.Tile:
        self.heard.append(value)
        return self._anything

    def sum(self, value: dsl.Tile) -> dsl.Tile:
        return self.max(exponent_of(value))

    softmax = max


@attrs.frozen
class Logits:
    """It takes the program's own keywords."""

    program: Any
    products: int = 1
    number: int = 0
    """Which of a mixture's softmaxes is meant. That takes only one of the products, so one score stands for all."""

    @property
    def members(self) -> HookMembers:
        return wrapper_members(self.program)

    def __call__(self, score: dsl.Tile, *coordinates: dsl.Tile, **keywords: Any) -> Any:
        row = _Listener(score)
        scores = (score,) * self.products if self.products > 1 else score
        self.program(scores, row, *coordinates[: coordinates_taken_by(self.program)], **keywords)
        return row.heard[self.number]
