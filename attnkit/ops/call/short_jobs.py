"""Tells, from a call's lengths and its mask, when Hopper does better with several small cubes than with one large."""

import attrs

from attnkit.blueprint import Blueprint
from attnkit.components.kernels.common.blocks import band_of
from attnkit.ops.call.call import Call
from attnkit.targets import Feature, Target
from attnkit.traits import Request, Signature

_ROWS = _KEYS = 64
"""Of a small cube's tile."""
_START_AND_END = 128
"""Of a job, in the keys that it could have met meanwhile."""
LEAST_JOBS, _LONG_WALK = 256, 2048
"""With fewer jobs, and fewer keys in each, the time that is saved is not worth another kernel."""
_WIDE_WALK = 1024
"""Keys, up to which the way that a head above 192 stores its output counts for more than the length of its steps."""
_FEW_KEYS, _FEW_PACKED_KEYS = 256, 96
"""Packed sequences are known only by their mean, which a long one may hide behind."""


def shortened(target: Target, call: Call, even: bool) -> Call:
    """The same call, with `short_jobs` and `few_keys` where they pay. An `even` one has no mask."""
    signature, (batch, heads, queries, _), keys = call.signature, call.views["query"].shape, call.views["key"].shape[2]
    head = max(signature.head_dim, signature.value_dim)
    shaped = signature.few_queries or signature.selected or signature.invariant or call.scalars["num_splits"]
    copied = Feature.BULK_COPY in target.features and signature.aligned
    if not copied or shaped or signature.keys not in ("dense", "packed"):
        return call
    if signature.keys == "packed":
        batch = call.packed_sequences
        queries, keys = queries // batch, keys // batch
        short = few = max(queries, keys) <= _FEW_PACKED_KEYS and not signature.splits
    else:
        together = int(call.scalars["group"]) if signature.splits else 1
        heads, rows = heads // together, queries * together
        walk = keys if even else max(keys - queries // 2, keys // 2)
        short = _is_quicker(head, rows, walk, even) or (head > 192 and walk <= _WIDE_WALK)
        # Cubes of wide heads cannot share a processor, so they gain only by having less padding.
        few = keys <= _FEW_KEYS and (head <= 128 or -keys % (2 * _KEYS) >= _KEYS)
    long = signature.splits or (signature.keys == "dense" and queries <= _ROWS and keys >= _LONG_WALK)
    if batch * heads * -(-queries // _ROWS) < LEAST_JOBS and not long:
        return call
    few &= (call.options.gradients or head > 192) and not signature.few_key_tiles
    return attrs.evolve(call, signature=attrs.evolve(signature, short_jobs=short, few_keys=few))


def with_band(blueprint: Blueprint, request: Request) -> Signature:
    """The signature, with what its mask means to Hopper's tiles: `irregular`, or `short_jobs` at any length."""
    signature = request.signature
    usual = signature.keys in ("dense", "packed") and not (signature.splits or signature.selected)
    if blueprint.mask is None or not usual or Feature.BULK_COPY not in request.target.features:
        return signature
    (width, tight), head = band_of(blueprint, request), max(signature.head_dim, signature.value_dim)
    widest = 512 if head in (32, 64) else _WIDE_WALK if head > 192 else _KEYS * (head > 96)
    narrow = width is not None and width <= widest
    return attrs.evolve(signature, short_jobs=signature.short_jobs or narrow, irregular=not tight)


def _is_quicker(head: int, rows: int, walk: int, even: bool) -> bool:
    """Whether small cubes waste so much less that it makes up for their slower steps. A mask is taken for causal."""

    def scores(tile_rows: int, tile_keys: int) -> int:
        keys = -(-walk // tile_keys) * tile_keys if even else walk + (tile_rows + tile_keys - _KEYS) // 2
        return -(-rows // tile_rows) * tile_rows * (keys + _START_AND_END)

    # Each small cube copies all the keys for itself, which takes longest where rows are short or end within a panel.
    large_rows, slowdown = (128, 1.7 if head <= 96 else 1.35) if head > 64 else (192, 1.95 if head % 32 else 1.17)
    return slowdown * scores(_ROWS, _KEYS) < scores(large_rows, 128)
