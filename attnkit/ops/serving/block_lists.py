"""Lists of selected key blocks, as a mask for `BlockSparse`."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from attnkit._errors import InvalidInput
from attnkit.components.kernels.masks.block_lists import mark_blocks_kernel
from attnkit.ops.plan import small_kernels
from attnkit.targets import DType


def blocks_from_indices(indices: Tensor, counts: Tensor | None = None, *, key_blocks: int) -> Tensor:
    """The boolean [..., query blocks, key_blocks] mask that selects the first `counts` of each list, or all of it.

    Order and repeats do not matter. A count or an index out of range raises; on a GPU, attention under the result
    gives NaN for that list's queries, and a later call raises.
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(blocks_from_indices)(indices, counts, key_blocks=key_blocks)
    small_kernels.check_dense({"indices": indices} | ({} if counts is None else {"counts": counts}))
    if indices.dtype not in (torch.int32, torch.int64) or not 2 <= indices.ndim <= 4:
        raise InvalidInput(
            "indices: expected int32 or int64 lists of [query blocks, places], after [heads] or [batch, heads] if they "
            f"differ; got {indices.dtype} of shape {list(indices.shape)}."
        )
    *outer, places = indices.shape
    if counts is None:
        counts = indices.new_full((), places).expand(outer)
    if counts.dtype not in (torch.int32, torch.int64) or list(counts.shape) != outer:
        raise InvalidInput(
            f"counts: expected int32 or int64 of shape {outer}, one for each list; "
            f"got {counts.dtype} of shape {list(counts.shape)}."
        )
    if type(key_blocks) is not int or key_blocks < 0:
        raise InvalidInput(f"key_blocks: expected a whole number, zero or more; got {key_blocks!r}.")
    rows, dtype = math.prod(outer), torch.promote_types(indices.dtype, counts.dtype)
    tensors = {"indices": indices.reshape(rows, places).to(dtype), "counts": counts.reshape(rows).to(dtype)}
    tensors["marks"] = torch.zeros(rows, key_blocks, dtype=torch.bool, device=indices.device)
    small_kernels.launch(mark_blocks_kernel, lambda: DType.of(dtype), tensors)
    return tensors["marks"].view(*outer, key_blocks)
