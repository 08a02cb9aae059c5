"""Asks Linux to back large new tensors with huge pages, as NumPy does for its arrays.

Faulting in small pages one by one takes longer than a kernel that streams through them.
"""

import ctypes
import functools
import mmap
import sys
from collections.abc import Callable

import torch

_LEAST_BYTES = 4 << 20
"""Enough to hold one, wherever it starts."""


def advised(tensor: torch.Tensor) -> torch.Tensor:
    """The same new, dense tensor, which is about to be written in full. The system may ignore the advice."""
    if type(tensor) is torch.Tensor and tensor.nbytes >= _LEAST_BYTES and tensor.is_cpu and sys.platform == "linux":
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        whole_pages = (tensor.nbytes - skipped) // mmap.PAGESIZE
        _madvise()(tensor.data_ptr() + skipped, whole_pages * mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
    return tensor


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return madvise
