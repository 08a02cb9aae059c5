"""The masks of Transformers' models, kept as descriptions unless a model computes with them."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import masking_utils

from attnkit._errors import Unavailable
from attnkit.compat._lazy_tensor import LazyTensor
from attnkit.compat._model_layers import BOOLEAN_MASKS
from attnkit.ops.plan.mask_tables import KeptTables

if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 4):  # Earlier ones have another mask interface.
    raise Unavailable(f"attnkit needs Transformers 5.4 or newer; found {transformers.__version__}. Upgrade it.")

# Transformers builds a mask from closures, and all that one factory makes share their code.
_AND = masking_utils.and_masks().__code__
_OR = masking_utils.or_masks().__code__
_BEHIND = masking_utils.sliding_window_overlay(1).__code__
_AROUND = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_DOCUMENTS = masking_utils.packed_sequence_mask_function(torch.empty(0)).__code__
_WITHIN_DOCUMENTS = "remap_positions_for_packed_sequence.<locals>.inner_mask"


class ModelMask(LazyTensor):
    """Which keys the layers of one type see, in one forward pass. As a tensor it is eager attention's additive mask."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any, build: Any = None) -> None:
        super().__init__(shape, dtype, device, build)
        self.optional = False
        """Whether the model takes None for a mask that hides nothing."""
        self.left: int | None = None
        self.right: int | None = None
        """How many keys a query sees before and after its own. None is no limit."""
        self.padding: Tensor | None = None
        self.documents: Tensor | None = None
        self.written: Tensor | None = None
        """How many slots of a static cache are in use, for each sequence."""
        self.dropped = 0
        """How many of the oldest keys a sliding cache no longer holds."""
        self.may_be_packed = False
        """Whether `position_ids` have yet to be searched for documents."""
        self.function: Callable[..., Any] | None = None
        """What the fields above cannot say, in absolute positions."""
        self.offsets: dict[str, Any] = {}
        self.attentions: dict[str, Any] = {}
        """Those that were built around `function`."""
        self.tables: KeptTables | None = None
        self.latest: tuple[Any, Any, Any] = None, None, None
        """The settings of the last layer that attended with nothing but this mask, its repeater and its keywords."""

    @property
    def hides_nothing(self) -> bool:
        return self.left is self.right is self.padding is self.documents is self.function is self.tensor is None

    def dense(self) -> Tensor:
        if self.tensor is None and self.documents is not None:  # Transformers may not have looked for them
            queries, end = self.shape[2], self.shape[3] if self.written is None else self.written[:, None]
            places = torch.arange(-queries, 0, device=self.device) + end
            own = self.documents.gather(1, places.expand(len(self.documents), queries))
            apart = own[:, None, :, None] != self.documents[:, None, None]
            self.tensor = self.build().masked_fill(
                apart, False if self.dtype is torch.bool else torch.finfo(self.dtype).min
            )
        return super().dense()

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Moving it, for a model whose layers are spread over devices, builds nothing."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if self.tensor is not None or like.dtype != self.dtype:
            return self.dense().to(*args, **kwargs)
        moved = self._derived(self.shape, lambda: self.dense().to(like.device))
        vars(moved).update({name: x.to(like.device) for name, x in vars(self).items() if isinstance(x, Tensor)})
        moved.device = like.device
        return moved

    def __getitem__(self, index: Any) -> Any:
        """Nor does keeping its last queries, as models do that need only the last logits."""
        if self.tensor is self.function is None and type(index) is tuple and len(index) == 4:
            kept = [range(n)[x] if type(x) is slice else None for n, x in zip(self.shape, index, strict=True)]
            batch, _, queries, keys = self.shape
            count = len(kept[2] or ())
            if count and kept == [range(batch), range(1), range(queries - count, queries), range(keys)]:
                return self._derived((batch, 1, count, keys), lambda: self.dense()[index])
        return self.dense()[index]

    def __radd__(self, bias: Any) -> Any:
        """Nor does adding it to a bias where eager attention has none, which would copy the bias for each sequence."""
        return bias if self.optional and self.hides_nothing else bias + self.dense()

    def _derived(self, shape: tuple[int, ...], build: Callable[[], Tensor]) -> ModelMask:
        other = copy.copy(self)
        other.shape, other.build, other.latest = shape, build, (None, None, None)
        return other


def describe_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | ModelMask | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    allow_is_bidirectional_skip: bool = False,
    **hints: Any,
) -> ModelMask:
    """Transformers' mask interface. The other hints say when SDPA needs no mask."""
    if isinstance(attention_mask, ModelMask):  # with a static cache, `generate` has been here already
        return attention_mask
    q_offset = q_offset + 0  # a static cache advances its own in place, before the first layer attends
    dtype = torch.bool if type(hints.get("config")) in BOOLEAN_MASKS else dtype
    build = functools.partial(
        masking_utils.sdpa_mask if dtype is torch.bool else masking_utils.eager_mask,
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        dtype=dtype,
        device=device,
        use_vmap=use_vmap,
        allow_is_causal_skip=False,
    )
    mask = ModelMask((batch_size, 1, q_length, kv_length), dtype, device, build)
    end = q_offset + q_length - kv_offset
    if mask_function is masking_utils.causal_mask_function:
        mask.right, known = 0, True
    else:
        known = mask_function is masking_utils.bidirectional_mask_function or _recognise(mask_function, mask)
    if isinstance(end, Tensor) or end != kv_length:
        if known and mask.right == 0 and (isinstance(end, Tensor) or end < kv_length):
            mask.written = torch.zeros(batch_size, dtype=torch.int32, device=device).add_(end)
        elif mask.left is not None or mask.right is not None:
            known = False
    if not known:
        mask = ModelMask(mask.shape, dtype, device, build)
        mask.offsets = {"q_offset": q_offset, "kv_offset": kv_offset + 0}
        mask.function = mask_function
    mask.dropped, mask.optional = kv_offset, allow_is_bidirectional_skip
    if attention_mask is not None:
        mask.padding = _padding(attention_mask[:, kv_offset : kv_offset + kv_length], mask)
    elif mask.documents is None:
        mask.may_be_packed = q_length > 1 and (mask.right == 0 or (not known and _is_for_one_document(mask_function)))
    if not torch.compiler.is_compiling():
        mask.tables = KeptTables()
    return mask


def is_capturing(tensor: Tensor) -> bool:
    """Whether a graph is being recorded, so that the host cannot read a tensor."""
    return torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _padding(given: Tensor, mask: ModelMask) -> Tensor | None:
    batch, _, _, keys = mask.shape
    # Waiting for this answer once lets every layer run the kernel that reads no mask.
    if not is_capturing(given) and mask.written is None and given.shape[1] == keys and given.all():
        return None
    return torch.nn.functional.pad(given.bool(), (0, keys - given.shape[1])).expand(batch, keys)


@torch.compiler.disable
def _recognise(function: Callable[..., Any], mask: ModelMask) -> bool:
    """Narrow a mask by a function, and say whether that is all that the function does."""
    if function is masking_utils.causal_mask_function:
        mask.right = 0
        return True
    if function is masking_utils.bidirectional_mask_function:
        return True
    if not inspect.isfunction(function):
        return False
    code, held = function.__code__, _held(function)
    if code is _AND:
        return all(_recognise(each, mask) for each in held["mask_functions"])
    if code is _BEHIND and mask.left is None:
        mask.left = held["sliding_window"] - 1
    elif code is _AROUND and mask.left is mask.right is None:
        mask.left = mask.right = held["sliding_window"]
    elif code is _DOCUMENTS and mask.documents is None:
        mask.documents = held["packed_sequence_mask"]
    elif code.co_qualname == _WITHIN_DOCUMENTS:  # this moves a document's positions, and leaves their distances
        return _recognise(held["mask_function"], mask)
    else:
        return False
    return True


@torch.compiler.disable
def _is_for_one_document(function: Callable[..., Any]) -> bool:
    """Whether a mask is built on the causal one, and Transformers has not divided it into documents."""
    if function is masking_utils.causal_mask_function:
        return True
    if getattr(function, "__code__", None) not in (_AND, _OR):
        return False
    parts = _held(function)["mask_functions"]
    divided = any(getattr(each, "__code__", None) is _DOCUMENTS for each in parts)
    return not divided and any(map(_is_for_one_document, parts))


def _held(function: Any) -> dict[str, Any]:
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, cells, strict=True))


def unpadded(b: Any, h: Any, q_idx: Any, kv_idx: Any, *, model_padding: Any) -> Any:
    return model_padding[b, kv_idx]


def same_document(b: Any, h: Any, q_idx: Any, kv_idx: Any, *, q_pos: Any, model_documents: Any) -> Any:
    return model_documents[b, q_pos] == model_documents[b, kv_idx]


def at_offsets(function: Callable[..., Any]) -> Callable[..., Any]:
    """A mask in a kernel's indices, from one in absolute positions. Eager attention gives every head the first's."""

    def visible(b: Any, h: Any, q_idx: Any, kv_idx: Any, *, q_offset: Any, kv_offset: Any) -> Any:
        return function(b, torch.zeros_like(h), q_idx + q_offset, kv_idx + kv_offset)

    return visible
