"""A hunt for cliffs: seeded random workloads, each beside its fastest peer, or else beside its bound."""

import functools
import random
from collections.abc import Iterator

import attrs
import torch

from attnkit.cli.bench.contest import BACKWARD_COST
from attnkit.cli.bench.report import OURS, Row
from attnkit.cli.bench.settings import Settings
from attnkit.cli.bench.timing import median_seconds
from attnkit.cli.bench.workload_peers import peers_of
from attnkit.cli.bench.workloads import Addressing, Instance, Workload
from attnkit.runtime.devices import executor_for

_HEADS = (1, 1), (3, 3), (8, 1), (8, 8), (12, 12), (14, 2), (16, 4), (16, 16), (24, 24), (32, 8), (40, 8), (64, 8)
_HEAD_DIMS = 20, 32, 40, 48, 64, 64, 64, 72, 80, 96, 100, 112, 128, 128, 128, 160, 192, 256, 512
_CAUSAL = "causal", "causal", "causal", "window", "softcap", "ALiBi"
_ANY = *_CAUSAL, "full", "full", "relative table"
_DENSE_ONLY = "documents", "padding", "prefix"
_PAGE_SIZES = 1, 16, 16, 32, 64, 256
_MOST_SEQUENCES = 256


@attrs.frozen
class _Scale:
    """The ranges from which a device's workloads are drawn."""

    longest: int
    flops: tuple[float, float]
    """Of a forward pass, hidden scores included. The least outlasts the host's share of a call."""
    elements: int
    """The most in q, k, v and the output together."""


_GPU, _CPU, _TINY = (
    _Scale(32768, (2e10, 1e13), 1 << 30),
    _Scale(4096, (2e8, 1e10), 1 << 25),
    _Scale(96, (1e6, 4e6), 1 << 18),
)


def sweep(settings: Settings) -> Iterator[Row]:
    """A draw depends only on the seed, its own number and the kind of device."""
    for number in range(settings.draws):
        workload, dtype = draw(random.Random(f"{settings.seed} {number}"), settings)
        yield measure(f"{number}: {workload} {str(dtype).removeprefix('torch.')}", workload, dtype, settings)


def draw(source: random.Random, settings: Settings) -> tuple[Workload, torch.dtype]:
    """Lengths and the amount of work are even in their logarithms, and the batch makes up that amount."""
    scale = _TINY if settings.tiny else _GPU if settings.gpu else _CPU
    dtype = source.choice([settings.dtype] * 3 + [torch.bfloat16, torch.float16, torch.float32])
    while (workload := _attempt(source, scale)) is None:
        pass
    return workload, dtype


def _attempt(source: random.Random, scale: _Scale) -> Workload | None:
    """None if the sizes that were drawn cannot make up the work."""

    def between(least: float, most: float) -> int:
        return round(least * (most / least) ** source.random())

    def lengths() -> tuple[int, int]:
        keys = max(longest if dense else between(longest / 16, longest), 1)
        if kind == "step":
            return min(keys, chunk if dense or source.random() < 0.2 else 1), keys
        return (keys, keys) if kind == "self" else (keys, context)

    kind = source.choice(["self", "self", "self", "cross", "step", "step"])
    addressings: list[Addressing] = ["BSHD", "BHSD", "paged" if kind == "step" else "packed"]
    addressing = source.choice(addressings)
    dense = addressing in ("BSHD", "BHSD")
    variants = {"self": _ANY + _DENSE_ONLY * dense, "cross": ("full", "padding")[: 1 + dense], "step": _CAUSAL}[kind]
    variant, (heads, kv_heads), head_dim = source.choice(variants), source.choice(_HEADS), source.choice(_HEAD_DIMS)
    value_dim = 128 if dense and head_dim == 192 else head_dim
    longest, context = between(48, scale.longest * (2 if kind == "step" else 1)), between(16, scale.longest / 4)
    chunk, wanted = source.choice([1, 1, between(2, 16), between(16, 512)]), between(*scale.flops)

    pairs, flops, elements = list[tuple[int, int]](), 0, 0
    while flops < wanted and len(pairs) < _MOST_SEQUENCES:
        q_len, kv_len = lengths()
        flops += 2 * heads * q_len * kv_len * (head_dim + value_dim)
        elements += (heads * q_len + kv_heads * kv_len) * (head_dim + value_dim)
        if flops > scale.flops[1] or elements > scale.elements:
            break
        pairs.append((q_len, kv_len))
    if not pairs or (flops < scale.flops[0] and elements < scale.elements // 16):
        return None
    queries, keys = zip(*pairs, strict=True)
    return Workload(
        queries,
        keys,
        heads,
        kv_heads,
        head_dim,
        value_dim,
        variant,
        size=between(longest / 16, longest / 2) if variant in ("window", "documents", "prefix") else 0,
        addressing=addressing,
        page_size=source.choice(_PAGE_SIZES) if addressing == "paged" else None,
        backward=kind != "step" and source.random() < 0.45,
    )


def measure(case: str, workload: Workload, dtype: torch.dtype, settings: Settings) -> Row:
    """Our rate, and the best of the others."""
    settings, row = attrs.evolve(settings, dtype=dtype), Row(case, "all draws")
    with row.attempt(OURS):
        instance = Instance.of(workload, settings)
        rates = instance.timed(row, peers_of(instance)).figures
        row.figures = {OURS: rates.pop(OURS)} if OURS in rates else {}
        # Most peers refuse most workloads, which is no news.
        row.problems = {name: why for name, why in row.problems.items() if name == OURS}
        if rates:
            best = max(rates, key=rates.__getitem__)
            row.case, row.figures["peer"] = f"{case}, beside {best}", rates[best]
        else:
            row.figures["bound"] = _bound(instance)
    return row.compared()


def _bound(instance: Instance) -> float:
    """The rate if the bytes moved as fast as in a large copy, and the FLOPs then ran as fast as in a large product."""
    settings, (flops, size) = instance.settings, instance.work()
    if instance.workload.backward:
        flops, size = round(BACKWARD_COST * flops), 2 * size
    bytes_a_second, flops_a_second = _peaks(settings)
    return settings.rate(flops, size / bytes_a_second + flops / flops_a_second)


@functools.cache
def _peaks(settings: Settings) -> tuple[float, float]:
    """A CPU may be far quicker at float32 than at the dtype itself."""
    side = 128 if settings.tiny else 8192 if settings.gpu else 1024
    source, target = torch.ones(2, 32 * side * min(side, 2048), device=settings.device)
    native = settings.gpu or (settings.dtype is torch.bfloat16 and executor_for(settings.device).target.instructions)
    matrix = torch.randn(side, side, device=settings.device, dtype=settings.dtype if native else torch.float32)
    seconds = median_seconds({"copy": lambda: target.copy_(source), "product": lambda: matrix @ matrix}, settings)
    return 2 * source.nbytes / seconds["copy"], 2 * side**3 / seconds["product"]
