"""Adds to a call's signature what only the CPU's kernels choose by."""

import math

import attrs

from attnkit.ops.call.call import Call
from attnkit.targets import Target

_LEAST_KEYS, _LEAST_HEADS = 256, 8
"""With fewer, the time that is saved is not worth another kernel."""
_MOST_QUERIES = 48
_MANY_QUERIES = 1024
_TILE_ROWS = (1, 4, 6, 8, 16, 24, 32, 48, 64)
"""Each tile reads all the keys, and each size is another kernel. From 16 on, lanes run along the rows."""
_USUAL_ROWS = 4
_LEAST_BUSY = 0.8
"""With fewer of the threads at work, one pass would be no quicker than two."""


def fitted_to(target: Target, threads: int, call: Call, *, even: bool) -> Call:
    """The same call, with a signature that suits the CPU if that is the target. An `even` one has no mask."""
    if target.vendor != "cpu":
        return call
    if call.signature.selected and not call.signature.shared_values:
        selection = call.signature.selection
        rows = _TILE_ROWS[-1] if selection.by_blocks else _tile_of(selection.heads, target)
        return attrs.evolve(call, signature=attrs.evolve(call.signature, group_rows=rows))
    call = _for_training(call, threads) if call.options.gradients else _for_few_queries(call, target)
    return _for_matrices(call, even) if target.multiplies(call.signature.dtype) else call


def _for_matrices(call: Call, even: bool) -> Call:
    """A larger tile copies the keys less often, but wastes more along a mask's edge.

    The tile decides when rows are rescaled, and so their last bits. The number of threads must have no say.
    """
    signature = call.signature
    shaped = signature.few_queries or signature.mixed or signature.invariant or call.scalars["num_splits"]
    many = even and signature.queries == "dense" and _lengths(call)[1] >= _MANY_QUERIES
    if shaped or not many or _heads(call, "query") < _LEAST_HEADS:
        return call
    return attrs.evolve(call, signature=attrs.evolve(signature, many_queries=True))


def _heads(call: Call, role: str) -> int:
    """Those of all the sequences."""
    return call.packed_sequences * call.views["query"].shape[0] * call.views[role].shape[1]


def _lengths(call: Call) -> tuple[int, int, int]:
    """The sequences among which packed tokens are divided, and the queries and keys that each has on average."""
    signature, views = call.signature, call.views
    sequences = call.packed_sequences
    queries, keys = -(-views["query"].shape[2] // sequences), views["key"].shape[2]
    keys = keys * views["block_table"].shape[1] if signature.keys == "paged" else keys
    return sequences, queries, keys // (sequences if signature.keys == "packed" else 1)


def _for_training(call: Call, threads: int) -> Call:
    """A thread that has a whole head of keys can sum dQ by itself, and so in the same pass as dK and dV."""
    heads = math.prod(call.views["key"].shape[:2])
    invariant = call.signature.invariant or call.scalars["num_splits"]  # then the batch must not choose
    if invariant or heads < _LEAST_BUSY * threads * math.ceil(heads / threads):
        return call
    return attrs.evolve(call, signature=attrs.evolve(call.signature, whole_heads=True))


def _for_few_queries(call: Call, target: Target) -> Call:
    """Lanes run along 64 queries of one head, most of which would be padding. A group's heads fill them instead."""
    signature, views = call.signature, call.views
    if signature.shared_values or signature.invariant or call.scalars["num_splits"]:
        return call
    sequences, queries, keys = _lengths(call)
    rows = queries * call.scalars["group"]
    brief = keys < _LEAST_KEYS and _heads(call, "key") * keys < _LEAST_HEADS * _LEAST_KEYS
    if (brief and rows != 1) or queries > _MOST_QUERIES:  # decoding keeps one kernel as its keys grow
        return call
    if signature.mixed and not signature.few_queries and views["query"].shape[2] % sequences:  # the mean suits none
        return call
    tile, mixed = _tile_of(rows, target), signature.mixed and signature.few_queries
    return attrs.evolve(
        call, signature=attrs.evolve(signature.in_place, few_queries=True, mixed=mixed, splits=True, group_rows=tile)
    )


def _tile_of(rows: float, target: Target) -> int:
    """The `group_rows` that wastes the fewest."""
    tiles = max(math.ceil(rows / _TILE_ROWS[-1]), 1)
    sizes = (size for size in _TILE_ROWS if size < 16 or size % target.plane_size == 0)
    tile = next(size for size in sizes if size * tiles >= rows)
    return 0 if tile == _USUAL_ROWS else tile  # as for short keys
