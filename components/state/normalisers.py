"""Normalisers other than softmax."""

from typing import ClassVar

import attrs

from attnkit import dsl
from attnkit.blueprint import register
from attnkit.components._validators import number, positive
from attnkit.components.state.normaliser import Normaliser
from attnkit.dsl import Tile


@register("state", "sigmoid")
@attrs.frozen(kw_only=True)
class Sigmoid(Normaliser):
    """Each weight is the logistic function of its score plus `bias`, which is usually -ln(sequence length)."""

    bias: float = attrs.field(default=0.0, validator=number())

    def weight(self, score: Tile) -> Tile:
        return dsl.sigmoid(score + self.bias)


@register("state", "softpick")
@attrs.frozen(kw_only=True)
class Softpick(Normaliser):
    """Rectified softmax: relu(eˢ - 1) / Σ|eˢ - 1|. `epsilon` is added to the sum after shifting."""

    epsilon: float = attrs.field(default=1e-8, validator=positive)
    least_shift: ClassVar[float] = 0.0

    def weight(self, score: Tile, *, shift: Tile) -> Tile:
        return dsl.where(score <= 0, 0, dsl.exp(score - shift) - dsl.exp(-shift))

    def term(self, score: Tile, *, shift: Tile) -> Tile:
        return abs(dsl.exp(score - shift) - dsl.exp(-shift))

    def factor(self, total: Tile) -> Tile:
        return 1 / (total + self.epsilon)
