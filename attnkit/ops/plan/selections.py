"""Sorts a selection's lists, and turns them round. Nothing here waits for a device."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from attnkit._errors import Unavailable
from attnkit.components.kernels.masks.listers import LISTERS, SHARES, SPARE_SLOTS, Share, listers_of_share, slots_of
from attnkit.ops.call.call import Call
from attnkit.ops.call.views import View

_MOST_ENTRIES = 2**31 - 1


def sorted_lists(lists: Tensor, as_sets: bool) -> Tensor:
    """Contiguous int32 lists in rising order. In sets, -1 takes the place of each repeat."""
    if lists.dtype is torch.int64:  # one that does not fit must stay wrong
        lists = lists.clamp(-2, _MOST_ENTRIES).int()
    lists = lists.sort().values.contiguous()
    if as_sets:
        lists[..., :-1].masked_fill_(lists[..., :-1] == lists[..., 1:], -1)
    return lists


class Inversion:
    """Finds each block's listers, and cuts them into shares of so many rows."""

    def __init__(self, call: Call, rows: int) -> None:
        shape, self._selection = call.views["selected"].shape, call.signature.selection
        self._packed, self._keys = call.signature.queries == "packed", call.views["key"].shape[2]
        if (entries := math.prod(shape)) > _MOST_ENTRIES:
            raise Unavailable(f"selected: up to {_MOST_ENTRIES} places can be trained; got {entries}. Split the call.")
        sequences = call.views["cu_seqlens_q"].shape[0] - 1 if self._packed else shape[0]
        self._slots = slots_of(self._selection, shape[0] * self._keys, sequences)
        self._size = listers_of_share(self._selection, rows)
        shares = shape[1] * self._slots + entries // self._size
        self.views = {LISTERS: View.contiguous(entries, 2), SHARES: View.contiguous(shares, len(Share._fields))}

    def __call__(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors of `views`, from a call's own, whose lists are int32."""
        lists, block, slots, size = tensors["selected"], self._selection.block, self._slots, self._size
        outer, groups, tokens, places = lists.shape
        if not lists.numel():
            return {name: lists.new_zeros(view.shape) for name, view in self.views.items()}

        def counting(stop: int) -> Tensor:
            return torch.arange(stop, device=lists.device)

        if self._packed:
            q_starts, starts = _orderly(tensors["cu_seqlens_q"], tokens), _orderly(tensors["cu_seqlens_k"], self._keys)
            b = (torch.searchsorted(q_starts, counting(tokens), right=True) - 1)[None]
            queries, lists = counting(tokens) - q_starts[b[0]], lists.masked_fill(b[..., None] == len(starts) - 1, -1)
        else:
            starts, b, queries = counting(outer + 1) * self._keys, counting(outer)[:, None], counting(tokens)
        zeros = starts // block + SPARE_SLOTS * counting(len(starts)) + 2  # each sequence's slot for block 0
        own, zero = (each[b][:, None, :, None] for each in (-(-starts.diff(append=starts[-1:]) // block), zeros))
        blocks = lists.clamp(min=-2).masked_fill_(lists >= own, -2)
        numbers = (zero + counting(groups)[:, None, None] * slots).int() + blocks
        numbers, order = numbers.flatten().sort(stable=True)
        bounds = torch.searchsorted(numbers, counting(groups * slots + 1).int())

        shares = -(-bounds.diff() // size)
        ends, share = shares.cumsum(0), counting(self.views[SHARES].shape[0])
        number = torch.searchsorted(ends, share, right=True).clamp(max=groups * slots - 1)
        first, slot = bounds[number] + (share - (ends - shares)[number]) * size, number % slots
        count, b = (bounds[number + 1] - first).clamp(0, size), torch.searchsorted(zeros - 2, slot, right=True) - 1
        table = torch.stack([*Share(b, number // slots, slot - zeros[b], first, count)], 1) * (count > 0)[:, None]
        order = order.int()
        return {LISTERS: torch.stack([queries.int()[order // places % tokens], order % places], 1), SHARES: table.int()}


def _orderly(offsets: Tensor, total: int) -> Tensor:
    """Offsets that start at 0 and never decrease. The kernels report any that did not."""
    return torch.nn.functional.pad(offsets[1:].long().clamp(0, total).cummax(0).values, (1, 0))
