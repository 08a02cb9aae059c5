"""What ours is timed beside: PyTorch's fused attention, one backend at a time, and on ROCm other libraries."""

import warnings
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attnkit._errors import Unavailable
from attnkit.cli.bench.contest import Contender
from attnkit.cli.bench.libraries import dense_peers
from attnkit.cli.bench.settings import Settings

FLASH_ATTENTION_2 = "FA2"

_NVIDIA = {"cuDNN": SDPBackend.CUDNN_ATTENTION, FLASH_ATTENTION_2: SDPBackend.FLASH_ATTENTION}
_NVIDIA_MASKING = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "SDPA efficient": SDPBackend.EFFICIENT_ATTENTION}
_AMD = {"SDPA flash": SDPBackend.FLASH_ATTENTION, "SDPA efficient": SDPBackend.EFFICIENT_ATTENTION}
_CPU = {"SDPA": SDPBackend.FLASH_ATTENTION}


def all_peers(settings: Settings, causal: bool) -> list[Contender]:
    """For dense tensors."""
    return [*dense_peers(settings, causal), *sdpa_peers(settings, causal)]


def sdpa_peers(settings: Settings, causal: bool) -> list[Contender]:
    """The fused backends that this kind of device may have."""
    backends = _NVIDIA if settings.nvidia else _AMD if settings.hip else _CPU
    if settings.nvidia and settings.dtype.itemsize == 4:
        backends = _NVIDIA_MASKING
    return [_sdpa(name, backend, is_causal=causal) for name, backend in backends.items()]


def masking_peers(settings: Settings, **options: Any) -> list[Contender]:
    """Those that take an `attn_mask`, or float32. The CPU's fused backend has no dropout, and learns no bias."""
    backends = _NVIDIA_MASKING if settings.nvidia else _AMD if settings.hip else _CPU
    return [_sdpa(name, backend, **options) for name, backend in backends.items()]


def _sdpa(name: str, backend: SDPBackend, **options: Any) -> Contender:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # PyTorch gives its reasons for refusing as warnings, among notes on the backends that were switched off.
        with sdpa_kernel(backend), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                return scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options)
            except RuntimeError as error:
                notes = (str(each.message).partition(" (Triggered")[0] for each in caught)
                reasons = [note for note in notes if not note.endswith(("because:", "runtime disabled."))]
                raise Unavailable(" ".join([*reasons, str(error)])) from error

    return Contender(name, attend)
