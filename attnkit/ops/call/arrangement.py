"""Brings a call on packed or paged tensors to the four dimensions that kernels see, and its results back."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch

from attnkit._errors import InvalidInput
from attnkit.ops.call.storage import check_storage
from attnkit.ops.call.views import layout
from attnkit.ops.sequences import Packed, Paged, Selected, check_indices, check_offsets, check_pages, check_selected

MOST_SPLITS = 1024


class Arrangement(NamedTuple):
    """How a call differs from one on dense tensors."""

    queries: Literal["dense", "packed"] = "dense"
    keys: Literal["dense", "packed", "paged", "cached"] = "dense"
    num_splits: int | None = None
    batch_invariant: bool = False
    out_scale: float | None = None
    block: int = 0
    """That of a `Selected`, if there is one."""
    ranking: tuple[int, int] | None = None
    """For `top_k`, the places of a list, and the groups or else zero."""
    indices: Mapping[str, torch.Tensor] = {}
    """Offsets, lengths, the block table and the selection, by their names in kernels."""
    out: torch.Tensor | None = None
    workspace: torch.Tensor | None = None
    check: bool = False
    """Whether to look at the indices even where that waits for a device."""

    def key(self) -> tuple[Any, ...]:
        """What a plan depends on."""
        out = self.out
        layouts = [(name, x.shape, x.stride(), x.dtype, x.device) for name, x in self.indices.items()]
        return *self[:4], self.out_scale is None, self.block, self.ranking, *layouts, out is None or layout(out)


DENSE = Arrangement()


def unpacked(name: str, tensor: Any) -> torch.Tensor:
    """A packed tensor as a batch of one, with its heads first."""
    if not isinstance(tensor, torch.Tensor) or tensor.ndim != 3:
        got = f"the shape {list(tensor.shape)}" if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        raise InvalidInput(f"{name}: with cu_seqlens it must be packed, as [total, heads, dim]; got {got}.")
    return tensor.transpose(0, 1)[None]


def repacked(tensor: torch.Tensor) -> torch.Tensor:
    """An output or an LSE, with its tokens first again."""
    return tensor.squeeze(0).transpose(0, 1)


def _by_heads(name: str, cache: Any, layout: str) -> torch.Tensor:
    if not isinstance(cache, torch.Tensor) or cache.ndim != 4:
        got = f"the shape {list(cache.shape)}" if isinstance(cache, torch.Tensor) else type(cache).__name__
        order = "page_size, heads" if layout == "NHD" else "heads, page_size"
        raise InvalidInput(f"{name}: expected a cache of [pages, {order}, dim]; got {got}.")
    return cache.transpose(1, 2) if layout == "NHD" else cache


def indices_of(sequences: Packed | Paged | None, selected: Selected | torch.Tensor | None) -> dict[str, torch.Tensor]:
    """Offsets, lengths, the page table and the selection, by their names in kernels."""
    found: dict[str, torch.Tensor | None] = {}
    if isinstance(sequences, Packed):
        found = {"cu_seqlens_k": sequences.cu_seqlens_k, "cu_seqlens_q": sequences.cu_seqlens_q}
    elif isinstance(sequences, Paged):
        found = {
            "kv_lens": sequences.kv_lens,
            "block_table": sequences.block_table,
            "cu_seqlens_q": sequences.cu_seqlens_q,
            "rows": sequences.rows,
        }
    elif sequences is not None:
        raise InvalidInput(f"sequences: expected an ak.Packed or an ak.Paged; got {type(sequences).__name__}.")
    found["selected"] = selected.blocks if isinstance(selected, Selected) else selected
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def arrange(
    tensors: tuple[Any, Any, Any],
    sequences: Packed | Paged | None,
    selected: Selected | torch.Tensor | None,
    num_splits: int | None,
    batch_invariant: bool,
    out: torch.Tensor | None,
    out_scale: float | None,
    workspace: torch.Tensor | None,
    ranking: tuple[int, int] | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, Arrangement]:
    """Views of q, k and v with four dimensions, and the rest of what kernels must know."""
    (q, k, v), indices = tensors, indices_of(sequences, selected)
    keys: Literal["dense", "packed", "paged", "cached"] = "dense"
    if isinstance(sequences, Packed):
        k, v, keys = unpacked("k", k), unpacked("v", v), "packed"
    elif sequences is not None:
        k, v = _by_heads("k", k, sequences.layout), _by_heads("v", v, sequences.layout)
        keys = "cached" if sequences.block_table is None else "paged"
    if packed := "cu_seqlens_q" in indices:
        q = unpacked("q", q)
    block = selected.block if isinstance(selected, Selected) else 0
    if isinstance(selected, Selected):
        check_indices("selected", selected.blocks, 3 if packed else 4)
        indices["selected"] = unpacked("selected", selected.blocks) if packed else selected.blocks
    elif selected is not None:
        check_indices("selected", selected, 2 if packed else 3, wide=False)
        indices["selected"] = selected[None, None] if packed else selected[:, None]
    if out is not None and (packed or not isinstance(out, torch.Tensor)):
        out = unpacked("out", out)
    if num_splits is not None and (type(num_splits) is not int or not 1 <= num_splits <= MOST_SPLITS):
        raise InvalidInput(f"num_splits: expected None or a whole number from 1 to {MOST_SPLITS}; got {num_splits!r}.")
    if out_scale is not None and (type(out_scale) not in (int, float) or not 0 < out_scale < math.inf):
        raise InvalidInput(f"out_scale: expected a positive Python number; got {out_scale!r}.")
    check = sequences is not None and sequences.check
    options = num_splits, bool(batch_invariant), out_scale, block, ranking, indices, out, workspace, check
    return q, k, v, Arrangement("packed" if packed else "dense", keys, *options)


def check_destinations(arrangement: Arrangement) -> None:
    """Refuse an output or a workspace that cannot be written."""
    for name, tensor in (("out", arrangement.out), ("workspace", arrangement.workspace)):
        if isinstance(tensor, torch.Tensor):
            if tensor.layout is not torch.strided:
                raise InvalidInput(f"{name}: expected a dense tensor; got {tensor.layout}.")
            check_storage([(name, tensor)])


def refuse_destinations(arrangement: Arrangement) -> None:
    """Refuse an output or a workspace, in a call that requires a gradient."""
    if arrangement.out is not None or arrangement.workspace is not None:
        raise InvalidInput("out, workspace: these are for inference, and a gradient is required. Use torch.no_grad().")


def looks_at_values(arrangement: Arrangement, q: torch.Tensor) -> bool:
    """Whether the host checks the indices, which it does where that is free or was asked for."""
    return bool(arrangement.indices) and (arrangement.check or q.is_cpu)


def check_values(arrangement: Arrangement, q: torch.Tensor, k: torch.Tensor) -> None:
    """Look at offsets, lengths, pages and selected keys."""
    if not looks_at_values(arrangement, q):
        return
    found = arrangement.indices
    sequences: Packed | Paged | None = None
    if arrangement.keys == "packed":
        sequences = Packed(found["cu_seqlens_q"], found["cu_seqlens_k"])
    elif arrangement.keys != "dense":
        sequences = Paged(found.get("block_table"), found["kv_lens"], found.get("cu_seqlens_q"), rows=found.get("rows"))
    if sequences is not None and sequences.cu_seqlens_q is not None:
        check_offsets("cu_seqlens_q", sequences.cu_seqlens_q, q.shape[2])
    if isinstance(sequences, Packed):
        check_offsets("cu_seqlens_k", sequences.cu_seqlens_k, k.shape[2])
    elif sequences is not None:
        check_pages(sequences, sequences.kv_lens, k.shape[0], k.shape[2])
    if "selected" in found:
        check_selected(found["selected"], arrangement.block, sequences, k.shape[2])
