"""Sorts a selection's lists, and turns them round for the backward pass. Nothing here waits for a device."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from attnkit._errors import Unavailable
from attnkit.components.kernels.masks.listers import LISTERS, SHARES, Share, listers_of_share, slots_of
from attnkit.traits import Signature

_MOST_ENTRIES = 2**31 - 1


def sorted_lists(lists: Tensor, as_sets: bool) -> Tensor:
    """Contiguous int32 lists in rising order. In sets, -1 takes the place of each repeat."""
    if lists.dtype is torch.int64:  # one that does not fit must stay wrong
        lists = lists.clamp(-2, _MOST_ENTRIES).int()
    lists = lists.sort().values.contiguous()
    if as_sets:
        lists[..., :-1].masked_fill_(lists[..., :-1] == lists[..., 1:], -1)
    return lists


def inverse_lists(signature: Signature, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each block's listers, and their shares. Bad entries, which the forward pass has reported, drop out."""
    lists, block = tensors["selected"], signature.selection.block
    (outer, groups, tokens, places), keys = lists.shape, tensors["key"].shape[2]
    if lists.numel() > _MOST_ENTRIES:
        raise Unavailable(
            f"selected: up to {_MOST_ENTRIES} places can be trained; got {lists.numel()}. Split the call."
        )
    if not lists.numel():
        return {LISTERS: lists.new_empty(0), SHARES: lists.new_empty(0, len(Share._fields))}

    def counting(stop: int) -> Tensor:
        return torch.arange(stop, device=lists.device)

    if signature.queries == "packed":
        q_starts, starts = (
            tensors["cu_seqlens_q"].long().clamp(0, tokens),
            tensors["cu_seqlens_k"].long().clamp(0, keys),
        )
        b = (torch.searchsorted(q_starts, counting(tokens), right=True) - 1).clamp(min=0)[None]
        queries = (counting(tokens) - q_starts[b[0]]).clamp(min=0)
    else:
        starts, b, queries, keys = counting(outer + 1) * keys, counting(outer)[:, None], counting(tokens), outer * keys
    slots, firsts = slots_of(signature.selection, keys, len(starts) - 1), starts // block + counting(len(starts))
    lengths = starts.diff(append=starts[-1:])
    own, first = (each[b][:, None, :, None] for each in (-(-lengths // block), firsts))
    numbers = (first + counting(groups)[:, None, None] * slots).int() + lists
    numbers, order = numbers.masked_fill_((lists < 0) | (lists >= own), groups * slots).flatten().sort(stable=True)
    bounds = torch.searchsorted(numbers, counting(groups * slots + 1).int())

    size = listers_of_share(signature.selection)
    shares = -(-bounds.diff() // size)
    ends, share = shares.cumsum(0), counting(groups * slots + lists.numel() // size)
    number = torch.searchsorted(ends, share, right=True).clamp(max=groups * slots - 1)
    first, slot = bounds[number] + (share - (ends - shares)[number]) * size, number % slots
    count = (bounds[number + 1] - first).clamp(0, size)
    b = (torch.searchsorted(firsts, slot, right=True) - 1).clamp(0, max(len(starts) - 2, 0))
    table = Share(b, number // slots, (slot - firsts[b]).clamp(min=0) * (count > 0), first * (count > 0), count)
    return {LISTERS: queries.int()[order // places % tokens], SHARES: torch.stack([*table], 1).int()}
