"""Fits the CPU's tiles to calls of a few queries against many keys, as in speculative decoding.

Its lanes run along 64 queries of one head, most of which would be padding. A group's heads fill them instead.
"""

import attrs

from attnkit.ops.call import Call
from attnkit.targets import Target

_LEAST_KEYS = 256
"""With fewer, the time that is saved is not worth another kernel."""
_MOST_QUERIES = 48
_MOST_ROWS_ALONG_HEAD = 12
"""Up to these, lanes that run along the head are quicker."""


def fitted_to(target: Target, call: Call, gradients: bool) -> Call:
    """The same call, with a signature that says how many rows share a head of keys, where that helps."""
    signature, views = call.signature, call.views
    if (
        target.vendor != "cpu"
        or gradients
        or signature.selected
        or signature.shared_values
        or call.scalars["num_splits"]
    ):
        return call
    sequences = max(views["cu_seqlens_q"].shape[0] - 1, 1) if signature.queries == "packed" else 1
    queries, keys = -(-views["query"].shape[2] // sequences), views["key"].shape[2]
    keys = keys * views["block_table"].shape[1] if signature.keys == "paged" else keys
    keys //= sequences if signature.keys == "packed" else 1
    if keys < _LEAST_KEYS or queries > _MOST_QUERIES:
        return call
    rows = queries * call.scalars["group"]
    tile = 0 if rows <= _MOST_ROWS_ALONG_HEAD else 16 if rows <= 16 else 32 if rows <= 32 else 64
    return attrs.evolve(call, signature=attrs.evolve(signature, few_queries=True, group_rows=tile))
