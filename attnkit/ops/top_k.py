"""Lists each query's highest-scoring keys, as a module and as a function."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from attnkit._errors import InvalidConfig
from attnkit.ops.attention import Attention
from attnkit.ops.eager import eager_call
from attnkit.ops.sequences import Packed, Paged
from attnkit.traits.widening import LONGEST_SEQUENCE

_MOST = LONGEST_SEQUENCE // 2


class TopK(torch.nn.Module):
    """`top_k` as a module. It also takes readers of q and k."""

    def __init__(
        self,
        count: int,
        *,
        groups: int | None = None,
        score: Any = (),
        mask: Any = None,
        query_reader: Any = None,
        key_reader: Any = None,
    ) -> None:
        super().__init__()
        for name, value in {"count": count, "groups": 1 if groups is None else groups}.items():
            if type(value) is not int or not 1 <= value <= _MOST:
                raise InvalidConfig(f"{name}: expected a whole number from 1 to {_MOST}; got {value!r}.")
        self.count, self.groups = count, groups
        readers = {"query_reader": query_reader, "key_reader": key_reader, "value_reader": key_reader}
        self.scoring = Attention(score=score, mask=mask, **readers)

    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        *,
        inputs: Mapping[str, Any] | None = None,
        scale: float | None = None,
        sequences: Packed | Paged | None = None,
    ) -> torch.Tensor:
        """The lists. They have no gradient."""
        options = sequences, None, None, False, None, None, None, (self.count, self.groups or 0)
        q, k = _detached(q), _detached(k)
        inputs = {name: _detached(each) for name, each in inputs.items()} if isinstance(inputs, Mapping) else inputs
        with torch.no_grad():
            if torch.compiler.is_dynamo_compiling():
                from attnkit.ops.compiled import dynamo  # importing Dynamo takes seconds

                return dynamo.compiled_call(self.scoring, (q, k, k), inputs, scale, False, options)
            return eager_call(self.scoring._current_hooks(), False, q, k, k, inputs, scale, False, options)


def _detached(value: Any) -> Any:
    """A tensor without its tangent."""
    return value.detach() if isinstance(value, torch.Tensor) else value


def top_k(
    q: torch.Tensor,
    k: torch.Tensor,
    count: int,
    *,
    groups: int | None = None,
    score: Any = (),
    mask: Any = None,
    inputs: Mapping[str, Any] | None = None,
    scale: float | None = None,
    sequences: Packed | Paged | None = None,
) -> torch.Tensor:
    """The `count` visible keys with the highest scores, as `Selected` takes them. No score is stored.

    The result is int32 [batch, groups, queries, count], or [total, groups, count] for packed queries. Scores are
    scaled and modified as in attention, and then summed over each group of query heads; there are as many groups as k
    has heads, unless `groups` says otherwise. Of equal scores, the later key wins. A list runs from its last key to
    its first, and then has -1 in any places that are left.
    """
    if torch.compiler.is_dynamo_compiling():
        from attnkit.ops.compiled import dynamo

        choose = dynamo.built(TopK, count, groups=groups, score=score, mask=mask)
    else:
        choose = TopK(count, groups=groups, score=score, mask=mask)
    return choose(q, k, inputs=inputs, scale=scale, sequences=sequences)
