"""Finds the packed documents in a Transformers model's `position_ids`."""

from __future__ import annotations

import functools
import inspect
import threading
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionMaskInterface, GenerationMixin, masking_utils

from attnkit._errors import Unavailable
from attnkit.compat._model_masks import ModelMask, describe_mask, is_capturing

_POSITIONS = "_attnkit_positions"
"""The attribute in which a cache of packed documents keeps its tokens' positions, for the calls that continue it."""
_thread = threading.local()
_names: set[str] = set()


def watch_positions(name: str) -> None:
    """Register the mask interface under a name, with what Transformers does not tell it."""
    if not _names:
        _wrap_generate()
        _wrap_mask_arguments()
    _names.add(name)
    AttentionMaskInterface.register(name, _mask_with_positions)


def _wrap_generate() -> None:
    """`generate` continues one sequence a row. It drops a mask of all ones, so its prompts could pass for packed."""
    original = GenerationMixin.generate

    @functools.wraps(original)
    def generate(*args: Any, **kwargs: Any) -> Any:
        before, _thread.generating = _generating(), True
        try:
            return original(*args, **kwargs)
        finally:
            _thread.generating = before

    GenerationMixin.generate = generate  # type: ignore[method-assign]


def _wrap_mask_arguments() -> None:
    """Some models, such as Llama 4, show `position_ids` to the builder of their masks, and not to their layers."""
    original = masking_utils._preprocess_mask_arguments
    parameters = list(inspect.signature(original).parameters)
    cache = "cache" if "cache" in parameters else "past_key_values"  # its name in older versions

    def preprocess(*args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(parameters, args, strict=False)), **kwargs}
        if given["config"]._attn_implementation in _names:
            _thread.arguments = given.get("position_ids"), given.get(cache)
        return original(*args, **kwargs)

    masking_utils._preprocess_mask_arguments = preprocess


def _mask_with_positions(**arguments: Any) -> ModelMask:
    mask = describe_mask(**arguments)
    (positions, cache), _thread.arguments = getattr(_thread, "arguments", (None, None)), (None, None)
    if positions is None or positions.shape[1:] != mask.shape[2:3]:
        return mask
    if cache is None and mask.function is None:  # Transformers has looked, and waiting for the answer again is slow
        mask.may_be_packed = False
        return mask
    earlier = getattr(cache, _POSITIONS, None)
    if earlier is not None and (seen := int(arguments["q_offset"])):
        if earlier.shape[0] != mask.shape[0] or earlier.shape[1] < seen:
            raise Unavailable("cache: it holds packed documents, and has changed since. Fill a new cache.")
        positions = torch.cat([earlier[:, :seen], positions.expand(mask.shape[0], -1)], 1)
        mask.documents, mask.may_be_packed = _find(positions, mask), False
    else:
        mask.documents = documents_of(mask, positions)
    if cache is not None and not is_capturing(positions) and (earlier is not None or mask.documents is not None):
        unrecorded = int(arguments["q_offset"]) + mask.shape[2] - positions.shape[1]
        before = positions[:, :1] + torch.arange(-unrecorded, 0, device=positions.device)
        record = torch.cat([before, positions], 1).expand(mask.shape[0], -1)
        setattr(cache, _POSITIONS, None if mask.documents is None else record)
    return mask


def _generating() -> bool:
    return getattr(_thread, "generating", False)


def documents_of(mask: ModelMask, position_ids: Tensor | None) -> Tensor | None:
    """Each key's document. Transformers looks for them only when there is no cache, and by default there is one."""
    if not mask.may_be_packed or position_ids is None or position_ids.shape[1:] != mask.shape[2:3] or _generating():
        return mask.documents
    documents = _find(position_ids, mask)
    if not torch.compiler.is_compiling():
        mask.documents, mask.may_be_packed = documents, False
    return documents


def _find(positions: Tensor, mask: ModelMask) -> Tensor | None:
    starts = _starts(positions)
    if mask.function is None:
        return _by_key(starts, mask) if is_capturing(starts) or starts.any() else None
    if not is_capturing(starts) and starts.any():
        raise Unavailable(
            "position_ids: they restart, but with a cache this model builds its mask for one document. "
            "Pass use_cache=False for packed documents, or an attention_mask for a single one."
        )
    return None


def _starts(positions: Tensor) -> Tensor:
    """Whether each token but the first begins a document. Positions that skip or repeat do not; those that fall do."""
    steps, lowest = positions.diff(), positions.amin(-1, keepdim=True)
    falls, repeats, at_lowest = steps < 0, steps == 0, positions[:, 1:] == lowest
    # After a document of one token, the restart is a repeat: 0, 0, 1, 2. That is not so of 0, 0, 1, 1 or 5, 5, 6.
    restarts = ((lowest == 0) | falls.any(-1, keepdim=True)) & ~(repeats & ~at_lowest).any(-1, keepdim=True)
    return falls | (repeats & restarts)


def _by_key(starts: Tensor, mask: ModelMask) -> Tensor:
    """Number the documents. The tokens are the last that were written; keys before them go with the first."""
    batch, tokens, keys = mask.shape[0], starts.shape[1] + 1, mask.shape[3]
    end = keys if mask.written is None else mask.written[:, None]
    token = (torch.arange(keys, device=starts.device) - (end - tokens)).clamp(0, tokens - 1)
    documents = torch.nn.functional.pad(starts.cumsum(-1), (1, 0))
    return documents.expand(batch, tokens).gather(1, token.expand(batch, keys))
