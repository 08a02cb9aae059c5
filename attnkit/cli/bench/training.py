"""The shapes that well-known models train with, forward and backward, beside every peer."""

import random
from collections.abc import Iterator
from typing import Any

import attrs

from attnkit.cli.bench.contest import DIRECTIONS
from attnkit.cli.bench.report import Row
from attnkit.cli.bench.settings import Settings
from attnkit.cli.bench.workload_peers import peers_of
from attnkit.cli.bench.workloads import Instance, Workload

_CPU_FLOPS, _TINY_FLOPS = 1e10, 2e7


def _dense(batch: int, heads: int, kv_heads: int, queries: int, keys: int, head_dim: int, **more: Any) -> Workload:
    return Workload([queries] * batch, [keys] * batch, heads, kv_heads, head_dim, **more)


def models(settings: Settings) -> Iterator[Row]:
    """Long sequences, with head counts and sizes that the dense suites lack."""
    workloads = {
        "DeepSeek": _dense(1, 32, 32, 8192, 8192, 192, value_dim=128, variant="causal"),
        "Gemma 3": _dense(2, 8, 4, 8192, 8192, 256, variant="window", size=1024),
        "gpt-oss": _dense(2, 64, 8, 8192, 8192, 64, variant="window", size=128),
        "Qwen, one key head a rank": _dense(1, 8, 1, 8192, 8192, 128, variant="causal"),
        "Flux": _dense(1, 24, 24, 4608, 4608, 128),
        "SD3": _dense(2, 24, 24, 4429, 4429, 64),
        "Wan, cross": _dense(1, 40, 40, 32760, 512, 128),
        "deterministic": _dense(4, 16, 16, 4096, 4096, 128, variant="causal", deterministic=True),
    }
    return _both_passes(workloads, settings)


def short(settings: Settings) -> Iterator[Row]:
    """Sequences of a few tiles, where padding and each job's start count."""
    draw = random.Random(0)
    even, uneven = [draw.randint(16, 512) for _ in range(128)], [draw.randint(16, 300) for _ in range(100)] + [16384]
    workloads = {
        "ViT": _dense(256, 12, 12, 197, 197, 64),
        "BERT": _dense(256, 12, 12, 128, 128, 64),
        "GPT-2": _dense(32, 12, 12, 1024, 1024, 64, variant="causal"),
        "SigLIP": _dense(32, 16, 16, 729, 729, 72),
        "SDXL, cross": _dense(16, 10, 10, 4096, 77, 64),
        "Swin": _dense(4096, 3, 3, 49, 49, 32),
        "even": Workload(even, even, 32, 8, 128, variant="causal", addressing="packed"),
        "uneven": Workload(uneven, uneven, 32, 8, 128, variant="causal", addressing="packed"),
    }
    return _both_passes(workloads, settings)


def _both_passes(workloads: dict[str, Workload], settings: Settings) -> Iterator[Row]:
    for name, whole in workloads.items():
        fitted = whole
        if settings.tiny or not settings.gpu:
            fitted = _shrunk(whole, _TINY_FLOPS if settings.tiny else _CPU_FLOPS)
        for direction, backward in DIRECTIONS:
            instance = Instance.of(attrs.evolve(fitted, backward=backward), settings)
            yield instance.timed(Row(f"{name}: {instance.workload}", direction), peers_of(instance))


def _shrunk(workload: Workload, flops: float) -> Workload:
    """The batch is halved first, and then the lengths, until all the scores take no more than `flops`."""
    w = workload
    while 2 * w.heads * (w.head_dim + w.value_dim) * sum(q * k for q, k in zip(w.queries, w.keys, strict=True)) > flops:
        if len(w.keys) > 1:
            w = attrs.evolve(w, queries=w.queries[::-2][::-1], keys=w.keys[::-2][::-1])
        else:
            w = attrs.evolve(w, queries=[-(-w.queries[0] // 2)], keys=[-(-w.keys[0] // 2)], size=-(-w.size // 2))
    return w
