"""Chooses a call's tile shapes, and whether its keys may be split, from what the host knows of its lengths.

Any choice gives the right result for any lengths, so a graph may be replayed with others.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import attrs

from attnkit.blueprint import Blueprint
from attnkit.blueprint.eight_bit import query_format
from attnkit.ops.call.arrangement import Arrangement
from attnkit.ops.call.call import Call
from attnkit.targets import Feature, Target
from attnkit.traits import HookMembers, Signature

_FEW, _FEW_RANKED = 4, 16
_NARROW_ROWS = 16
"""Of the tile that decodes on a GPU."""
_SHORT_WALK = 2048
"""Keys. Against no more, a further kernel takes about as long to launch as it could save."""
_HALF_A_TILE = 64
_NOMINAL_PROCESSORS = 128
_KEYS_TO_A_ROW = 8
"""A cache that is read ahead takes at most this many times the memory of the queries."""
LEAST_GATHERED = 2**22
"""Keys that a selection's queries would read in all. Fewer take no longer than sorting the lists by block does."""
LEAST_REALIGNED = 2**25
"""Scores. Fewer take no longer on misaligned rows than three more kernels do to launch."""
LEAST_PACKED = 2 * _NOMINAL_PROCESSORS
"""Heads of all sequences. Packing fewer over short keys would only leave processors idle."""
_ROOM = 2**32
"""Bytes of partial results that a moderate gain is worth."""
_DECODES = 8
"""Heads of keys of all sequences, for each processor."""
_OPERANDS = ("query", "key", "value")
_LONG_JOB, _VERY_LONG_JOB = 1024, 8192
"""Rows of queries that one tile of keys meets."""


class Tiles(NamedTuple):
    """Those fields of a signature."""

    few_queries: bool = False
    mixed: bool = False
    splits: bool = False


def choose_tiles(arrangement: Arrangement, sizes: Mapping[str, int], gradients: bool, shared_values: bool) -> Tiles:
    """`sizes` has the batch, and the queries and the keys: in all if they are packed, or else one sequence's."""
    if "selected" in arrangement.indices:
        return Tiles(few_queries=True, splits=True)
    if arrangement.ranking:
        return Tiles(few_queries=abs(sizes["queries"]) <= _FEW_RANKED * (sizes["batch"] if sizes["queries"] < 0 else 1))
    if gradients:  # the backward pass must round Q·Kᵀ as this one did, or huge scores would give it other weights
        return Tiles()
    batch, queries, keys = sizes["batch"], abs(sizes["queries"]), abs(sizes["keys"])
    has_prefixes = arrangement.keys != "dense" and not (arrangement.keys == "packed" and keys <= queries)
    few, mixed = queries <= _FEW, False
    if arrangement.queries == "packed" and arrangement.batch_invariant:  # each sequence must find its own tile
        few, mixed = shared_values, not shared_values
    elif arrangement.queries == "packed":
        few = queries <= _FEW * batch
        mixed = has_prefixes and 1 < batch < queries and not (few and (shared_values or keys <= _SHORT_WALK))
    return Tiles(few, mixed, splits=few or mixed or has_prefixes or (arrangement.num_splits or 0) > 1)


def roles_read_ahead(
    blueprint: Blueprint, signature: Signature, sizes: Mapping[str, int], group: int, gradients: bool
) -> tuple[str, ...]:
    """The tensors whose readers are better run once, beforehand, than by every tile that needs them."""
    roles = ("query", "key", "value")
    hooked = [role for role in roles if not HookMembers.of(blueprint.reader(role, signature)).verbatim]
    if gradients:
        return tuple(role for role in hooked if not signature.stored(role))
    of_codes = signature.query or (signature.key and query_format(blueprint, signature))  # 8-bit products
    if signature.few_queries or signature.ranked_heads or of_codes:
        return ()
    converted = tuple(role for role in roles if role in hooked or signature.stored(role))
    rows = abs(sizes["queries"]) * group / (max(sizes["batch"], 1) if signature.queries == "packed" else 1)
    reread = rows > 2 * _HALF_A_TILE
    if signature.keys in ("dense", "packed"):
        return converted if reread or (signature.invariant and signature.queries == "packed") else ()
    # The workspace must allow for full caches, whose owners seldom leave much room. Readers that only scale cost less.
    costly = any(HookMembers.of(blueprint.reader(role, signature)).gain_block is None for role in roles[1:])
    affordable = abs(sizes["keys"]) <= _KEYS_TO_A_ROW * rows and not signature.invariant
    return converted if converted == ("query",) or (reread and costly and affordable) else ()


def realigning(target: Target, call: Call) -> Call:
    """The same call, with misaligned tensors read ahead if a GPU would otherwise copy each in small pieces, often."""
    signature, (outer, heads, queries, _), keys = call.signature, call.views["query"].shape, call.views["key"].shape[2]
    special = signature.few_queries or signature.invariant or any(map(signature.in_place.stored, _OPERANDS))
    gains = target.vendor != "cpu" and signature.dtype.bytes == 2  # float32 goes through registers anyway
    if signature.aligned or special or not gains or signature.keys not in ("dense", "packed"):
        return call
    sequences = call.packed_sequences if signature.keys == "packed" else 1
    reread = call.options.gradients or queries * call.scalars["group"] > _HALF_A_TILE * sequences
    if not reread or outer * heads * queries * keys < LEAST_REALIGNED * sequences:
        return call
    return attrs.evolve(call, signature=attrs.evolve(signature, aligned=True, read_ahead=_OPERANDS))


def narrowing(target: Target, call: Call) -> Call:
    """The same call with the narrow tile, if that holds a group's rows and a wide one would not keep up with memory."""
    signature, rows = call.signature, call.views["query"].shape[2] * call.scalars["group"]
    special = call.options.gradients or signature.invariant or signature.read_ahead or signature.query
    if special or target.vendor != "nvidia" or signature.queries != "dense" or signature.few_queries:
        return call
    split = signature.dtype.bytes == 4 and max(signature.head_dim, signature.value_dim) <= 128
    if (signature.aligned and signature.dtype.bytes == 2) or rows > _NARROW_ROWS * (1 + split):
        return call
    return attrs.evolve(call, signature=attrs.evolve(signature, few_queries=True, splits=True))


def sorting_by_blocks(call: Call) -> Call:
    """The same call, by blocks if a query's few heads would read its blocks for longer than partial results take."""
    signature, selection = call.signature, call.signature.selection
    free = not (signature.invariant or call.scalars["num_splits"])
    if not (selection.as_sets and free and signature.keys in ("dense", "packed") and signature.value_dim <= 256):
        return call
    (outer, heads, queries, _), places = call.views["query"].shape, call.views["selected"].shape[3]
    partials, gain = outer * heads * queries * places, selection.block / selection.heads
    rows_of_block = queries * places * selection.heads * selection.block / max(call.views["key"].shape[2], 1)
    worthwhile = gain >= 16 and partials * gain >= LEAST_GATHERED and rows_of_block >= 16
    roomy = partials * signature.value_dim * 4 <= _ROOM or (gain >= 64 and partials < 2**31)
    least = 1 + (signature.keys == "packed")  # it is the merge that answers for bad offsets
    if not (worthwhile and roomy and least <= places <= 128):
        return call
    signature = attrs.evolve(signature, selection=attrs.evolve(selection, by_blocks=True), shared_values=False)
    return attrs.evolve(call, signature=signature)


def unmixed(blueprint: Blueprint, target: Target, processors: int, call: Call) -> Call:
    """The same call with the wide tile alone, if a copy engine lets that read decodes' keys at the memory's pace.

    Only very many decodes, which may be short, make up for the launch of a second kernel.
    """
    signature, readers = call.signature, (blueprint.query_reader, blueprint.key_reader, blueprint.value_reader)
    if not signature.mixed or signature.invariant or Feature.BULK_COPY not in target.features:
        return call
    plain = all(HookMembers.of(each).verbatim for each in readers) and not any(map(signature.stored, _OPERANDS))
    fits = signature.dtype.bytes == 2 and 64 <= signature.head_dim <= 256 and signature.value_dim <= 256
    most = processors * (_DECODES if signature.head_dim >= 128 else 1)  # a short head's weights outlast its keys' copy
    few = (call.views["cu_seqlens_q"].shape[0] - 1) * call.views["key"].shape[1] <= most
    if not (plain and fits and few and signature.aligned and signature.page_size % 16 == 0):
        return call
    alone = attrs.evolve(signature, few_queries=False, mixed=False, shared_values=False)
    return attrs.evolve(call, signature=alone)


def filling(target: Target, processors: int, call: Call) -> Call:
    """The same call, with splits and packed heads if it is dense and would leave most cubes, or most rows, idle."""
    signature, (batch, heads, queries, _) = call.signature, call.views["query"].shape
    if signature.keys != "dense" or call.options.gradients:
        return call
    if signature.invariant:
        batch, processors = 1, _NOMINAL_PROCESSORS
    keys, short = call.views["key"].shape[2], queries <= _HALF_A_TILE and call.scalars["group"] > 1
    if keys >= _SHORT_WALK:
        fills = short or batch * heads * max(queries, 2 * _HALF_A_TILE) <= processors * _HALF_A_TILE
    else:
        fills = short and queries <= _NARROW_ROWS and target.vendor != "cpu" and batch * heads >= LEAST_PACKED
    return attrs.evolve(call, signature=attrs.evolve(signature, splits=True)) if fills else call


def filling_backward(processors: int, call: Call, even: bool) -> Call:
    """The same call, with splits in its backward pass if a job for each tile of keys would leave many cubes idle.

    `even` says that no mask makes some jobs longer than others.
    """
    signature, (outer, heads, keys, _) = call.signature, call.views["key"].shape
    if signature.invariant or call.scalars["num_splits"]:  # then the batch must not choose
        return call
    if signature.selected:  # a block's listers are shared among jobs anyway
        return call
    rounds = outer * heads * -(-keys // (2 * _HALF_A_TILE)) / processors
    rows = call.views["query"].shape[2] * call.scalars["group"]
    uneven = not even or signature.keys != "dense" or rounds < 0.8 * math.ceil(rounds)
    if (rounds <= 0.5 and rows >= _LONG_JOB) or (rounds <= 1.5 and rows >= _VERY_LONG_JOB and uneven):
        return attrs.evolve(call, signature=attrs.evolve(signature, few_key_tiles=True))
    return call
