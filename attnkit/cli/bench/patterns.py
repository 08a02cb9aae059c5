"""The variants that a workload can have, written as a user would write them, over each query's position."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

import attnkit as ak
from attnkit.cli.bench.reference import Formula, Mask, Score, causal, softmax

Random = Callable[..., Tensor]
"""From sizes to a float32 tensor on the device, uniform in [0, 1)."""


@attrs.frozen
class Pattern:
    """A score and a mask that take a query's position among the keys where FlexAttention's take its index."""

    mask: Mask | None = None
    score: Score | None = None
    additive: bool = True
    """Whether the score only adds a bias, which SDPA can be given."""
    band: dict[str, Any] | None = None
    """FlashAttention's keywords, if they say it all."""
    learned: Sequence[Tensor] = ()
    weights: Callable[[Tensor], Tensor] = softmax

    def attention(self, **fields: Any) -> ak.Attention:
        if score := self.score:
            fields["score"] = lambda x, b, h, q_idx, kv_idx, *, q_pos: score(x, b, h, q_pos, kv_idx)
        if mask := self.mask:
            fields["mask"] = lambda b, h, q_idx, kv_idx, *, q_pos: mask(b, h, q_pos, kv_idx)
        return ak.Attention(**fields)

    def formula(self, lead: int) -> Formula:
        """For sequences that have `lead` more keys than queries."""
        score, mask = self.score, self.mask
        return Formula(
            score and (lambda x, b, h, q_idx, kv_idx: score(x, b, h, q_idx + lead, kv_idx)),
            mask and (lambda b, h, q_idx, kv_idx: mask(b, h, q_idx + lead, kv_idx)),
            self.weights,
        )


def pattern(name: str, size: int, batch: int, heads: int, length: int, random: Random) -> Pattern:
    """One by its name. `size` is the tokens of a window, a prefix or a document, and `length` the most keys."""
    match name:
        case "full":
            return Pattern(band={"causal": False, "window_size": (-1, -1)})
        case "causal":
            return Pattern(causal, band={"causal": True, "window_size": (-1, -1)})
        case "window":
            band = {"causal": True, "window_size": (size - 1, 0)}
            return Pattern(lambda b, h, i, j: (j <= i) & (i - j < size), band=band)
        case "prefix":
            return Pattern(lambda b, h, i, j: (j <= i) | (j < size))
        case "documents":
            document = (random(batch, length) < 1 / size).cumsum(1)
            return Pattern(lambda b, h, i, j: (j <= i) & (document[b, i] == document[b, j]))
        case "padding":
            real = torch.arange(length, device=random(1).device) < length * (1 + random(batch, 1)) / 2
            return Pattern(lambda b, h, i, j: real[b, j])
        case "softcap":
            return Pattern(causal, lambda x, b, h, i, j: 30 * torch.tanh(x / 30), additive=False)
        case "ALiBi":
            slopes = torch.exp2(-8 * random(heads))
            return Pattern(causal, lambda x, b, h, i, j: x - slopes[h] * (i - j))
        case "relative table":
            table = random(heads, 129)
            return Pattern(None, lambda x, b, h, i, j: x + table[h, (i - j).clamp(-64, 64) + 64], learned=[table])
    raise KeyError(name)
