"""Tells, from the lengths that the host knows, when Hopper does better with several small cubes than with one large."""

import attrs

from attnkit.ops.call.call import Call
from attnkit.targets import Feature, Target

_ROWS = _KEYS = 64
"""Of a small cube's tile."""
_START_AND_END = 128
"""Of a job, in the keys that it could have met meanwhile."""
LEAST_JOBS = 256
"""With fewer, the time that is saved is not worth another kernel."""
_FEW_KEYS, _FEW_PACKED_KEYS = 256, 96
"""Packed sequences are known only by their mean, which a long one may hide behind."""


def shortened(target: Target, call: Call, even: bool) -> Call:
    """The same call, with `short_jobs` and `few_keys` where they pay. An `even` one has no mask."""
    signature, (batch, heads, queries, _), keys = call.signature, call.views["query"].shape, call.views["key"].shape[2]
    shaped = signature.few_queries or signature.selected or signature.invariant or call.scalars["num_splits"]
    if Feature.BULK_COPY not in target.features or shaped or signature.keys not in ("dense", "packed"):
        return call
    if signature.keys == "packed":
        batch = max(call.views["cu_seqlens_q"].shape[0] - 1, 1)
        queries, keys = queries // batch, keys // batch
        short = few = max(queries, keys) <= _FEW_PACKED_KEYS and not signature.splits
    else:
        together = int(call.scalars["group"]) if signature.splits else 1
        heads, rows = heads // together, queries * together
        walk = keys if even else max(keys - queries // 2, keys // 2)
        short, few = _is_quicker(max(signature.head_dim, signature.value_dim), rows, walk, even), keys <= _FEW_KEYS
    if batch * heads * -(-queries // _ROWS) < LEAST_JOBS and not signature.splits:
        return call
    few &= call.options.gradients and not signature.few_key_tiles
    return attrs.evolve(call, signature=attrs.evolve(signature, short_jobs=short, few_keys=few))


def _is_quicker(head: int, rows: int, walk: int, even: bool) -> bool:
    """Whether small cubes waste so much less that it makes up for their slower steps. A mask is taken for causal."""

    def scores(tile_rows: int, tile_keys: int) -> int:
        keys = -(-walk // tile_keys) * tile_keys if even else walk + (tile_rows + tile_keys - _KEYS) // 2
        return -(-rows // tile_rows) * tile_rows * (keys + _START_AND_END)

    large_rows, slowdown = (192, 1.17) if head <= 64 else (128, 1.3)
    return slowdown * scores(_ROWS, _KEYS) < scores(large_rows, 128)
