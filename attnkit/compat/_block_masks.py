"""What torch's `BlockMask` adds to its mask function: lists of the blocks that are partial and that are full."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import attrs
import torch
from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import BlockMask

from attnkit._errors import InvalidInput
from attnkit.ops.plan.mask_tables import hash_of_values
from attnkit.traits import Mask

_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
_PARTIAL, _FULL = 1, 2


def refuse_slice(*coordinates: Any) -> NoReturn:
    """The mask function of a slice, until it is given its own."""
    raise InvalidInput("block_mask: a slice has no mask_mod. Assign it one, offset to the slice's first query.")


class DeferredBlockMask(BlockMask):
    """A mask function and its sizes. Kernels need no lists, so torch makes those only if something asks for them."""

    def __init__(
        self,
        mask_mod: Callable[..., Any],
        shape: tuple[int, int, int, int],
        device: torch.device | str | None,
        block_size: tuple[int, int],
        options: dict[str, Any],
    ) -> None:
        self.mask_mod, self.seq_lengths, self.BLOCK_SIZE = mask_mod, shape[2:], block_size
        self._shape, self._device, self._options = shape, device, options
        self._as_made: Hashable = None

    from_kv_blocks = BlockMask.from_kv_blocks  # type: ignore[assignment]

    @property
    def shape(self) -> tuple[int, ...]:
        # Dynamo cannot read a property through `super()`.
        return (*self.kv_indices.shape[:-2], *self.seq_lengths) if self.is_edited() else self._shape

    def to(self, device: torch.device | str) -> BlockMask:
        if self.is_edited():
            return super().to(device)
        return DeferredBlockMask(self.mask_mod, self._shape, device, self.BLOCK_SIZE, self._options)

    def __getitem__(self, index: Any) -> Any:
        sliced = super().__getitem__(index)
        sliced.mask_mod = refuse_slice  # PyTorch 2.9 leaves one that shows every key of a partial block.
        return sliced

    def is_edited(self) -> bool:
        """Whether its lists may say something that its function does not."""
        has_lists = any(name in self.__dict__ for name in _LISTS)
        return has_lists and (torch.compiler.is_compiling() or self._as_made != _stamp(self))

    def __getattr__(self, name: str) -> Any:
        if name not in BlockMask.__annotations__ or "_as_made" not in vars(self) or self._as_made:
            raise AttributeError(f"a BlockMask has no attribute {name!r}")
        default = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        device = default if self._device is None else self._device
        with torch.inference_mode(False):
            made = torch_flex.create_block_mask(
                self.mask_mod, *self._shape, device=device, BLOCK_SIZE=self.BLOCK_SIZE, **self._options
            )
        self._as_made = _stamp(made)
        vars(self).update(vars(made) | vars(self))
        return getattr(self, name)


def _stamp(mask: BlockMask) -> Hashable:
    """Equal only for lists that have the same values. That cannot be known of a GPU's without waiting for it."""
    lists = [tensor for name in _LISTS if (tensor := getattr(mask, name)) is not None]
    return tuple((tensor.shape, hash_of_values(tensor) or object()) for tensor in lists)


_KINDS: weakref.WeakKeyDictionary[BlockMask, tuple[Hashable, Tensor]] = weakref.WeakKeyDictionary()


def is_plain(mask: BlockMask) -> bool:
    """Whether its function says all that it does."""
    return isinstance(mask, DeferredBlockMask) and not mask.is_edited()


def is_one_block(mask: Any) -> bool:
    """Whether it is torch's default, which stands for a single partial block of any size."""
    return isinstance(mask, BlockMask) and tuple(mask.BLOCK_SIZE) == (1 << 30, 1 << 30)


@attrs.frozen
class _BlockIs(Mask):
    """Where a block is of one kind."""

    kind: int
    rows: int
    columns: int
    by_sequence: bool
    by_head: bool

    def __call__(self, b: Any, h: Any, q_idx: Any, kv_idx: Any, *, block_kinds: Any) -> Any:
        outer = b if self.by_sequence else 0, h if self.by_head else 0
        return block_kinds[(*outer, q_idx // self.rows, kv_idx // self.columns)] == self.kind


def within_blocks(mask_mod: Callable[..., Any], *blocks: Any) -> Mask:
    """A mask that takes the input `block_kinds`. As in FlexAttention, `mask_mod` matters only in partial blocks."""
    return _BlockIs(_FULL, *blocks) | (_BlockIs(_PARTIAL, *blocks) & mask_mod)


def block_kinds(mask: BlockMask) -> Tensor:
    """Whether each block is absent, partial or full: [batch, heads, rows of blocks, columns of blocks]."""
    if torch.compiler.is_compiling():
        return _tabulate(mask)
    stamp, known = (_stamp(mask), mask.seq_lengths, mask.BLOCK_SIZE), _KINDS.get(mask)
    if known is None or known[0] != stamp:
        with torch.inference_mode(False):
            known = _KINDS[mask] = stamp, _tabulate(mask)
    return known[1]


def _tabulate(mask: BlockMask) -> Tensor:
    columns = -(-mask.seq_lengths[1] // mask.BLOCK_SIZE[1])
    # Unused entries go to a spare column, which is then dropped.
    kinds = mask.kv_indices.new_zeros((*mask.kv_indices.shape[:-1], columns + 1), dtype=torch.int8)
    lists = (mask.kv_num_blocks, mask.kv_indices, _PARTIAL), (mask.full_kv_num_blocks, mask.full_kv_indices, _FULL)
    for counts, indices, kind in lists:
        if counts is not None and indices is not None:
            used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            kinds.scatter_(-1, torch.where(used & (indices >= 0), indices, columns).clamp(max=columns).long(), kind)
    return kinds[(None,) * (4 - kinds.ndim)][..., :columns]
