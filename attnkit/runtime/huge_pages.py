"""Asks Linux to back large new tensors with huge pages, as NumPy does for its arrays.

Faulting in small pages one by one takes longer than a kernel that streams through them.
"""

import ctypes
import functools
import mmap
from collections.abc import Callable

import torch

_LEAST_BYTES = 32 << 20
"""From here on malloc maps each block afresh, so its pages are new and the advice ends with the tensor."""


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`, for a tensor that is about to be written in full. The system may ignore the advice."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    plain = device.type == "cpu" and type(tensor) is torch.Tensor
    if plain and hasattr(mmap, "MADV_HUGEPAGE") and tensor.nbytes >= _LEAST_BYTES:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        whole_pages = (tensor.nbytes - skipped) // mmap.PAGESIZE
        _madvise()(tensor.data_ptr() + skipped, whole_pages * mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
    return tensor


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return madvise
