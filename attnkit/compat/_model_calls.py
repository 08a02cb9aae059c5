"""Runs one layer's attention, and gives its output and its weights the shapes that Transformers expects."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from attnkit.compat._model_masks import ModelMask
from attnkit.ops.attention import Attention
from attnkit.ops.plan.mask_tables import keeping
from attnkit.ops.sequences import Paged

_Results = tuple[Tensor, Tensor | None]


def attend_under(
    mask: ModelMask, attend: Attention, q: Tensor, k: Tensor, v: Tensor, call: dict[str, Any], sinks: Any, weighs: bool
) -> _Results:
    """On [batch, heads, seq, dim] tensors. `call` has the keywords, and `sinks` is a logit for each query, or None."""
    if mask.written is not None:
        if torch.is_grad_enabled():  # caches have no backward pass
            k, v = (each[:, :, : int(mask.written[0])] for each in (k, v))
            if (bias := call["inputs"].get("model_position_bias")) is not None:
                call["inputs"]["model_position_bias"] = bias[..., : k.shape[2]]
        else:
            call["sequences"] = Paged(None, mask.written, layout="HND")
    if not call["inputs"] or torch.compiler.is_compiling() or mask.tables is None:
        output, weights = _attend(attend, q, k, v, call, sinks, weighs)
    else:
        mask.tables.vouch_for(mask.padding, mask.documents)  # these were made for this mask alone
        with keeping(mask.tables):
            output, weights = _attend(attend, q, k, v, call, sinks, weighs)
    if weights is not None and k.shape[2] < mask.shape[3]:
        weights = torch.nn.functional.pad(weights, (0, mask.shape[3] - k.shape[2]))
    return output.transpose(1, 2).contiguous(), weights


def attend_packed(
    attend: Attention, q: Tensor, k: Tensor, v: Tensor, call: dict[str, Any], sinks: Any, weighs: bool
) -> _Results:
    """The same within sequences that lie end to end, row after row of the batch."""
    rows = q.shape[0], q.shape[2]
    q, k, v = (each.transpose(1, 2).flatten(0, 1) for each in (q, k, v))
    sinks = None if sinks is None else sinks.transpose(1, 2).flatten(0, 1)
    output, weights = _attend(attend, q, k, v, call, sinks, weighs)
    if weights is not None:
        weights = weights.unflatten(2, (rows[0], -1)).unflatten(0, rows).diagonal(0, 0, 3).permute(3, 1, 0, 2)
    return output.unflatten(0, rows), weights


def _attend(
    attend: Attention, q: Tensor, k: Tensor, v: Tensor, call: dict[str, Any], sinks: Any, weighs: bool
) -> _Results:
    weights = attend.weights(q, k, **call).to(q.dtype) if weighs else None
    if sinks is None:
        return attend.forward(q, k, v, **call), weights
    output, lse = attend.forward(q, k, v, return_lse=True, **call)
    share = torch.sigmoid(lse[..., None] - sinks)  # of a row's weight, what its sink leaves
    return (output * share).to(output.dtype), None if weights is None else (weights * share).to(q.dtype)
