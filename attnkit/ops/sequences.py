"""Descriptions of where sequences lie in packed tensors and in caches."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import torch

from attnkit._errors import InvalidInput


def check_indices(name: str, value: Any, rank: int, *, wide: bool = True) -> None:
    """Refuse what is not a tensor of this rank, and of int32 or, if it may be `wide`, int64."""
    dtypes = (torch.int32, torch.int64) if wide else (torch.int32,)
    if not isinstance(value, torch.Tensor) or value.dtype not in dtypes or value.ndim != rank:
        got = f"{value.dtype} of shape {list(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
        raise InvalidInput(f"{name}: expected an int32{' or int64' * wide} tensor of {rank} dimensions; got {got}.")


def wide_indices(indices: Mapping[str, torch.Tensor]) -> tuple[str, ...]:
    """The names of those that are int64."""
    return tuple(sorted(name for name, tensor in indices.items() if tensor.dtype is torch.int64))


def _check_layout(layout: str) -> None:
    if layout not in ("NHD", "HND"):
        raise InvalidInput(f'layout: expected "NHD" or "HND"; got {layout!r}.')


def check_offsets(name: str, offsets: torch.Tensor, total: int) -> None:
    """Refuse offsets that do not start at 0, that decrease, or that overrun. On a GPU this waits for the device."""
    values = offsets.tolist()
    for index, (before, offset) in enumerate(zip([0, *values], values, strict=False)):
        if not before <= offset <= (total if index else 0):
            raise InvalidInput(f"{name}[{index}] is {offset}. Offsets start at 0, never decrease, and end by {total}.")


# Dynamo can trace the construction of a frozen dataclass, but not that of a frozen attrs class.
@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """Sequences that lie end to end in [total, heads, dim] tensors. Sequence b runs from offset b to offset b + 1.

    Bad offsets raise at once on the CPU, or with `check`, which synchronises. Otherwise a GPU gives NaN for the
    sequences concerned, and a later call raises.
    """

    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    check: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        check_indices("cu_seqlens_q", self.cu_seqlens_q, 1)
        check_indices("cu_seqlens_k", self.cu_seqlens_k, 1)
        if len(self.cu_seqlens_q) != len(self.cu_seqlens_k) or not len(self.cu_seqlens_q):
            raise InvalidInput(
                f"cu_seqlens_q has {len(self.cu_seqlens_q)} offsets and cu_seqlens_k {len(self.cu_seqlens_k)}. "
                "Each needs one for each sequence, and one more."
            )


@dataclasses.dataclass(frozen=True, eq=False)
class Paged:
    """Keys and values in a cache: key j of sequence b is in slot j % page_size of page block_table[b, j // page_size].

    The cache is [pages, page_size, heads, dim], or with `layout="HND"` [pages, heads, page_size, dim]. With no table,
    page b is sequence b. Queries are packed if `cu_seqlens_q` is given, and otherwise [batch, heads, seq, dim].
    With `rows`, sequence b has the table's row rows[b], or with no table that page.
    Bad lengths, rows and pages are treated as `Packed` treats bad offsets.
    """

    block_table: torch.Tensor | None
    kv_lens: torch.Tensor
    cu_seqlens_q: torch.Tensor | None = None
    rows: torch.Tensor | None = dataclasses.field(default=None, kw_only=True)
    layout: Literal["NHD", "HND"] = dataclasses.field(default="NHD", kw_only=True)
    check: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        check_indices("kv_lens", self.kv_lens, 1)
        _check_layout(self.layout)
        for name, tensor, rank, extra in (
            ("block_table", self.block_table, 2, 0),
            ("cu_seqlens_q", self.cu_seqlens_q, 1, 1),
            ("rows", self.rows, 1, 0),
        ):
            if tensor is not None:
                check_indices(name, tensor, rank)
                if len(tensor) != len(self.kv_lens) + extra and (name != "block_table" or self.rows is None):
                    raise InvalidInput(
                        f"{name}: expected {len(self.kv_lens) + extra} rows, for the {len(self.kv_lens)} sequences of "
                        f"kv_lens; got {len(tensor)}."
                    )


@dataclasses.dataclass(frozen=True, eq=False)
class Slots:
    """Where `append_kv` stores each of [total, heads, dim] tokens: at page * page_size + slot, or nowhere for -1.

    `layout` and `check` are as for `Paged`.
    """

    slots: torch.Tensor
    layout: Literal["NHD", "HND"] = dataclasses.field(default="NHD", kw_only=True)
    check: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        check_indices("slots", self.slots, 1)
        _check_layout(self.layout)


@dataclasses.dataclass(frozen=True, eq=False)
class Selected:
    """The only blocks of keys that each query sees. Block j has keys j * block to (j + 1) * block - 1 of its sequence.

    `blocks` is [batch, groups, queries, places], or for packed queries [total, groups, places], with -1 in unused
    places. The groups divide the query heads evenly among them. Order and repeats do not matter.
    """

    blocks: torch.Tensor
    block: int = dataclasses.field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        if type(self.block) is not int or self.block < 1:
            raise InvalidInput(f"Selected: block must be a whole number of keys, 1 or more; got {self.block!r}.")


def check_slots(slots: torch.Tensor, count: int) -> None:
    """Refuse a slot that is neither -1 nor among the cache's `count`."""
    for index, slot in enumerate(slots.tolist()):
        if not -1 <= slot < count:
            raise InvalidInput(f"slots[{index}] is {slot}; the cache has {count} slots, and -1 marks padding.")


def check_pages(paged: Paged, lengths: torch.Tensor, pages: int, page_size: int) -> None:
    """Refuse lengths that the table cannot hold, and rows and pages in use that do not exist."""
    table, rows = paged.block_table, paged.rows
    capacity = page_size * (1 if table is None else table.shape[1])
    for b in ((lengths < 0) | (lengths > capacity)).nonzero()[:1].flatten().tolist():
        holder = "the cache" if table is None else "block_table"
        raise InvalidInput(
            f"kv_lens: sequence {b} has {lengths[b].item()} keys; {holder} holds 0 to {capacity} for it."
        )
    if rows is not None:
        count, owner = (pages, "cache") if table is None else (len(table), "block table")
        for b in ((lengths > 0) & ((rows < 0) | (rows >= count))).nonzero()[:1].flatten().tolist():
            raise InvalidInput(f"rows[{b}] is {rows[b].item()}; the {owner} has {count}.")
    if table is not None and len(table):
        table = table if rows is None else table[rows.clamp(0, len(table) - 1)]
        used = torch.arange(table.shape[1], device=table.device) * page_size < lengths[:, None]
        for b, index in (used & ((table < 0) | (table >= pages))).nonzero()[:1].tolist():
            row = b if rows is None else rows[b].item()
            raise InvalidInput(f"block_table[{row}, {index}] is {table[b, index].item()}; the cache has {pages} pages.")


def check_selected(selected: torch.Tensor, block: int, sequences: Packed | Paged | None, keys: int) -> None:
    """Refuse a place of [outer, groups, queries, places] that holds neither -1 nor a block of its query's sequence.

    `block` is zero for lists of keys that were given with no dimension of groups.
    """
    packed, shape = sequences is not None and sequences.cu_seqlens_q is not None, list(selected.shape)
    if sequences is None:
        lengths = selected.new_full((len(selected),), keys)
    else:
        lengths = sequences.cu_seqlens_k.diff() if isinstance(sequences, Packed) else sequences.kv_lens
    if sequences is not None and sequences.cu_seqlens_q is not None:
        lengths = lengths.repeat_interleave(sequences.cu_seqlens_q.diff())
        selected, shape = selected.transpose(0, 2)[: len(lengths)], [shape[2], shape[1], shape[3]]
    if len(selected) != len(lengths) or selected.device != lengths.device:  # `describe_call` says what is wrong
        return
    counts = -(-lengths // max(block, 1))
    for at in ((selected < -1) | (selected >= counts[:, None, None, None])).nonzero()[:1].tolist():
        given = [index for dim, index in enumerate(at) if (block or dim != 1) and not (packed and dim == 2)]
        in_blocks = f", in {counts[at[0]].item()} blocks of {block}, and the lists' shape is {shape}" if block else ""
        raise InvalidInput(
            f"selected{given} is {selected[tuple(at)].item()}, but its sequence has {lengths[at[0]].item()} keys"
            f"{in_blocks}. Indices count within the sequence; -1 marks an unused place."
        )
