"""Every installed implementation that can run a workload. Masks and biases are built outside their time."""

import importlib
import importlib.util
from typing import Any

import torch
from torch import Tensor

from attnkit.cli.bench import peers, variants
from attnkit.cli.bench.contest import Contender
from attnkit.cli.bench.workloads import Instance, apart
from attnkit.runtime.torch_private import flash_attention

_MOST_PAIRS = 1 << 30
"""The elements of a mask or a bias that SDPA is given."""
_WIDEST_FLASH = 256
_FLASH_ATTENTION_3 = "flash_attn_interface"


def peers_of(instance: Instance) -> list[Contender]:
    """One that turns out not to take the call says so in its row."""
    w, gpu, band = instance.workload, instance.settings.gpu, instance.pattern.band
    found = [_flash_attention_3(instance, band)] if band and importlib.util.find_spec(_FLASH_ATTENTION_3) else []
    if w.deterministic and gpu:
        return found
    if gpu and band and w.addressing != "paged" and (w.variant != "full" or not w.dense):
        found.append(_pytorchs_flash_attention(instance, band))
    if not w.dense:
        return found if gpu else found + _one_by_one(instance)
    if w.variant not in ("full", "causal") and (gpu or not w.backward):  # on the CPU it cannot train
        torch.compiler.reset()
        found.append(variants.flex(instance.formula(), w.queries[0], instance.settings, w.keys[0], len(w.keys)))
    return found + _sdpa(instance, 0, len(w.keys))


def _sdpa(instance: Instance, sequence: int, batch: int) -> list[Contender]:
    """For a batch of sequences with that one's lengths."""
    w, settings, formula = instance.workload, instance.settings, instance.formula(sequence)
    q_len, kv_len = w.queries[sequence], w.keys[sequence]
    if w.variant == "full" or (w.variant == "causal" and q_len in (1, kv_len)):
        causal = w.variant == "causal" and q_len > 1
        if settings.nvidia and w.head_dim > _WIDEST_FLASH:
            return peers.masking_peers(settings, is_causal=causal)
        return peers.all_peers(settings, causal)
    repeats = w.heads if formula.score else batch if w.variant == "documents" else 1
    if not instance.pattern.additive or (w.backward and instance.pattern.learned):
        return []
    if repeats * q_len * kv_len > _MOST_PAIRS:
        return []
    sizes = batch, w.heads, q_len, kv_len
    b, h, q_idx, kv_idx = (
        torch.arange(size, device=settings.device).view(-1, *[1] * (3 - place)) for place, size in enumerate(sizes)
    )
    bias = torch.zeros(1, 1, 1, 1, device=settings.device)
    bias = formula.score(bias, b, h, q_idx, kv_idx) if formula.score else bias
    bias = bias.where(formula.mask(b, h, q_idx, kv_idx), -torch.inf) if formula.mask else bias
    return peers.masking_peers(settings, attn_mask=bias.to(settings.dtype))


def _one_by_one(instance: Instance) -> list[Contender]:
    """SDPA on each sequence. Keys are gathered from their pages beforehand."""
    w = instance.workload
    each = [peer.attend for b in range(len(w.keys)) for peer in _sdpa(instance, b, 1)]
    copies = [instance.gathered(b)[1:3] for b in range(len(each))] if w.addressing == "paged" else None

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys = copies or zip(apart(k, w.keys), apart(v, w.keys), strict=True)
        parts = zip(each, apart(q, w.queries), keys, strict=True)
        return torch.cat([call(own, *rest)[0].transpose(0, 1) for call, own, rest in parts])

    return [Contender("SDPA, one by one", attend)] if each else []


def _pytorchs_flash_attention(instance: Instance, band: dict[str, Any]) -> Contender:
    """The operator beneath SDPA, which also takes windows and packed tensors, and aligns a mask to the end."""
    w, packed, (left, right) = instance.workload, instance.sequences, band["window_size"]
    offsets = (packed.cu_seqlens_q, packed.cu_seqlens_k) if packed else (None, None)
    rest = *offsets, max(w.queries), max(w.keys), 0.0, band["causal"], False

    def attend(*given: Tensor) -> Tensor:
        turned = [x.transpose(1, 2) for x in given] if w.dense else given
        output = flash_attention(*turned, *rest, window_size_left=left, window_size_right=right)[0]
        return output.transpose(1, 2) if w.dense else output

    return Contender("FA2 operator", attend)


def _flash_attention_3(instance: Instance, band: dict[str, Any]) -> Contender:
    w, given = instance.workload, instance.sequences
    trained = {**band, "deterministic": w.deterministic}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        library = importlib.import_module(_FLASH_ATTENTION_3)
        if w.dense:
            return library.flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), **trained).transpose(1, 2)
        if w.addressing == "packed":
            offsets = given.cu_seqlens_q, given.cu_seqlens_k
            return library.flash_attn_varlen_func(q, k, v, *offsets, max(w.queries), max(w.keys), **trained)
        pages = {"cache_seqlens": given.kv_lens, "page_table": given.block_table, "cu_seqlens_q": given.cu_seqlens_q}
        return library.flash_attn_with_kvcache(q, k, v, max_seqlen_q=max(w.queries), **pages, **band)

    return Contender("FA3", attend)
