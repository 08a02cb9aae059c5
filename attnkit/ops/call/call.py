"""One call, without its addresses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import attrs

from attnkit.ops.call.views import View
from attnkit.traits import Signature


class CallOptions(NamedTuple):
    """What a call asks for, beyond the output."""

    lse: bool = False
    gradients: bool = False
    dropout: bool = False


@attrs.frozen
class Call:
    """What shapes a call's kernels, and what they are given at launch. Only `describe_call` makes one."""

    signature: Signature
    views: Mapping[str, View]
    """The query, key, value, output and tensor inputs, by their names in kernels."""
    scalars: Mapping[str, float]
    options: CallOptions

    @property
    def packed_sequences(self) -> int:
        """How many sequences divide the query's tokens: 1 if those are not packed, and never 0."""
        return max(self.views["cu_seqlens_q"].shape[0] - 1, 1) if self.signature.queries == "packed" else 1
