"""What kernels take for granted of their operands, and the Python operators see to: which sizes agree, and limits."""

from collections.abc import Mapping, Sequence

import attrs

from attnkit.blueprint.blueprint import inputs_of
from attnkit.cli.export.rules import Rule, size
from attnkit.cli.passes import Passes
from attnkit.components.kernels.common.passes import Kind, outputs_of
from attnkit.traits import Signature
from attnkit.traits.widening import LONGEST_SEQUENCE

_ROWS_OF_QUERIES = ("output", "attended", "lse", "query_gradient", "output_gradient", "lse_gradient")
_ROWS_OF_KEYS = ("key_gradient", "value_gradient")
_PACKED_SEQUENCES: Rule = ["sub", size("cu_seqlens_q", 0), 1]


@attrs.frozen(kw_only=True)
class Conventions:
    """Of one pass. Entries for operands that it does not take are ignored."""

    sizes: Mapping[str, Sequence[Rule | None]]
    """The leading sizes of each tensor; None, or no entry, where one is free. The order is the manifest's."""
    optional: Sequence[str] = ()
    formats: Mapping[str, str]
    """The dtypes of tensors that kernels see as bytes."""
    rules: Mapping[str, Rule]
    defaults: Mapping[str, float]
    requirements: Sequence[tuple[Rule, str]]


def _rows(tensor: str) -> list[Rule | None]:
    return [size(tensor, dim) for dim in range(3)]


def _paging(signature: Signature, batch: Rule) -> tuple[dict[str, list[Rule | None]], list[tuple[Rule, str]]]:
    keys = ["mul", size("block_table", 1), signature.page_size]
    limit = ["le", keys, LONGEST_SEQUENCE], f"a row of block_table may cover at most {LONGEST_SEQUENCE} keys"
    return {"kv_lens": [batch], "block_table": [batch]}, [limit]


def of_attention(passes: Passes, name: str) -> Conventions:
    """For the forward or the backward pass."""
    signature, views = passes.call.signature.in_place, passes.call.views
    packed, heads, kv_heads = signature.queries == "packed", size("query", 1), size("key", 1)
    batch = _PACKED_SEQUENCES if packed else size("query", 0)
    rows = ["mul", ["mul", size("query", 0), heads], size("query", 2)]
    longest = ["max", ["max", size("query", 2), size("key", 2)], ["floordiv", rows, 2]]
    requirements: list[tuple[Rule, str]] = [
        (["eq", ["mul", ["floordiv", heads, kv_heads], kv_heads], heads], "the key's heads must divide the query's"),
        (["le", longest, LONGEST_SEQUENCE], f"a call takes up to {LONGEST_SEQUENCE} tokens, and twice as many rows"),
    ]
    sizes: dict[str, list[Rule | None]] = {"query": [1] * packed, "key": [size("query", 0)], "value": _rows("key")}
    if packed:
        sizes |= {"cu_seqlens_q": [], "cu_seqlens_k": [size("cu_seqlens_q", 0)]}
        requirements.append((["le", 0, batch], "cu_seqlens_q needs an offset for each sequence, and one more"))
    if signature.keys == "paged":
        tables, limits = _paging(signature, batch)
        sizes, requirements = sizes | tables | {"key": [None, None, signature.page_size]}, requirements + limits

    known = {"batch": batch, "heads": heads} | ({} if packed else {"queries": size("query", 2), "keys": size("key", 2)})
    for each in inputs_of(passes.config.blueprint).values():
        sizes[f"input_{each.name}"] = [known.get(dim) for dim in each.dims or ()]
    specs = {tensor: spec for kernel in passes.kernels[name] for tensor, spec in kernel.tensors.items()}
    saved = [tensor for tensor in outputs_of(passes.kernels["forward"], Kind.SAVED) if tensor != "attended"]
    sizes |= {"seed": [1], **dict.fromkeys([*_ROWS_OF_QUERIES, *saved], _rows("query"))}
    sizes |= dict.fromkeys(_ROWS_OF_KEYS, _rows("key"))
    for source in (each.subject for each in outputs_of(passes.kernels[name], Kind.TOTAL).values()):
        rank = len(views[source].shape if source in views else specs[source].shape)
        sizes[f"total_{source}"] = [size(source, dim) for dim in range(rank)]
    return Conventions(
        sizes=sizes,
        optional=("lse", "attended", *saved) if name == "forward" else ("lse_gradient",),
        formats={role: stored.format for role in ("query", "key", "value") if (stored := signature.stored(role))},
        rules={"group": ["max", ["floordiv", heads, kv_heads], 1]},
        defaults={"scale": passes.call.scalars["scale"], "num_splits": 0},
        requirements=requirements,
    )


def of_append(passes: Passes) -> Conventions:
    """For the kernel that writes packed tokens into pages."""
    signature = passes.call.signature
    tables, limits = _paging(signature, _PACKED_SEQUENCES)
    sizes: dict[str, list[Rule | None]] = {
        "k": [1],
        "v": _rows("k"),
        "k_cache": [None, size("k", 1), signature.page_size],
    }
    formats = {"k_cache": signature.key, "v_cache": signature.value}
    # A binary search needs at least as many steps as the number of sequences has bits.
    steps = ["select", ["lt", _PACKED_SEQUENCES, 2**6], 6, ["select", ["lt", _PACKED_SEQUENCES, 2**12], 12, 31]]
    return Conventions(
        sizes=sizes | {"v_cache": _rows("k_cache"), "cu_seqlens_q": [], **tables},
        formats={tensor: stored.format for tensor, stored in formats.items() if stored},
        rules={"search_steps": steps},
        defaults={"k_scale": 1.0, "v_scale": 1.0},
        requirements=[(["le", 1, _PACKED_SEQUENCES], "cu_seqlens_q needs at least two offsets"), *limits],
    )
