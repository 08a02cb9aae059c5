"""The suites on a server's steps: batches of any mix of lengths, on shuffled pages, replayed as graphs."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import attrs
import torch
from torch import Tensor

import attnkit as ak
from attnkit.cli.bench.contest import Contender, race
from attnkit.cli.bench.patterns import Pattern
from attnkit.cli.bench.reference import beside_a_sink
from attnkit.cli.bench.report import OURS, Row
from attnkit.cli.bench.settings import Settings
from attnkit.cli.bench.timing import Call
from attnkit.cli.bench.workloads import Instance, Workload
from attnkit.components import Causal, SlidingWindow, Softmax

_BYTES_A_SECOND, _FLOPS_A_SECOND = 3e12, 750e12
"""About what an H100 reaches in a copy, and in a matrix product."""
_CAP, _WINDOW = 50.0, 1024


def paged(
    queries: Sequence[int], keys: Sequence[int], heads: int = 32, kv_heads: int = 8, head_dim: int = 128
) -> Workload:
    """A causal step on pages of 16."""
    return Workload(queries, keys, heads, kv_heads, head_dim, variant="causal", addressing="paged", page_size=16)


def _windowed(step: Workload) -> Workload:
    return attrs.evolve(step, variant="window", size=_WINDOW)


def serving_steps() -> dict[str, Workload]:
    """Uniform, skewed and mixed ones."""
    draw, short, beside = (random.Random(0) for _ in range(3))
    packed = [short.randint(16, 512) for _ in range(128)]
    uneven = [*(beside.randint(16, 300) for _ in range(100)), 16384]
    return {
        "decode 64 x 4096": paged([1] * 64, [4096] * 64),
        "decode 1 x 2048": paged([1], [2048]),
        "decode 256 of 100 to 4000": paged([1] * 256, [draw.randint(100, 4000) for _ in range(256)]),
        "decode 63 x 1000 and 128000": paged([1] * 64, [1000] * 63 + [128000]),
        "decode 64 x 4096, h64/4": paged([1] * 64, [4096] * 64, heads=64, kv_heads=4),
        "decode 64 x 8192, window": _windowed(paged([1] * 64, [8192] * 64)),
        "speculate 4, 32 x 8192": paged([4] * 32, [8192] * 32),
        "speculate 8, 4 x 32768": paged([8] * 4, [32768] * 4),
        "64 over 65536": paged([64], [65536]),
        "2048 over 16384": paged([2048], [16384]),
        "4 x 2048 over 8192, window": _windowed(paged([2048] * 4, [8192] * 4)),
        "512 new, decode 63 x 4096": paged([512] + [1] * 63, [512] + [4096] * 63),
        "2048 new, decode 31 x 1000 and 128000": paged([2048] + [1] * 32, [2048] + [1000] * 31 + [128000]),
        "512 over 16384, decode 255 x 1000": paged([512] + [1] * 255, [16384] + [1000] * 255),
        "packed, 128 of 16 to 512": attrs.evolve(paged(packed, packed), addressing="packed", page_size=None),
        "packed, 100 short and 16384": attrs.evolve(paged(uneven, uneven), addressing="packed", page_size=None),
    }


def random_step(seed: int) -> tuple[str, Workload]:
    """Decodes of lengths from 50 to 60,000, evenly spread in their logarithm, and up to three chunks among them."""
    draw = random.Random(seed)
    heads, kv_heads = draw.choice([(8, 1), (16, 2), (16, 16), (28, 4), (32, 8), (40, 8), (48, 8)])
    head_dim, page_size = draw.choice([64, 128, 128, 256]), draw.choice([1, 16, 16, 32, 64])
    decodes, chunks = draw.choice([4, 16, 48, 128]), [draw.randint(2, 1024) for _ in range(draw.randint(0, 3))]
    queries = draw.sample([1] * decodes + chunks, decodes + len(chunks))
    keys = [max(round(50 * 1200 ** draw.random()), count) for count in queries]
    name = f"{decodes} + {len(chunks)}, h{heads}/{kv_heads} d{head_dim}, pages of {page_size}"
    return name, attrs.evolve(paged(queries, keys, heads, kv_heads, head_dim), page_size=page_size)


def serving(settings: Settings) -> Iterator[Row]:
    """Each step, and the same under `batch_invariant`."""
    for name, step in serving_steps().items():
        instance = Instance.of(_fitted(step, settings), settings)
        attend = ak.Attention(mask=SlidingWindow(instance.workload.size) if step.size else Causal())
        invariant = partial(attend, batch_invariant=True)
        yield _row(name, instance, {OURS: (attend, instance), "invariant": (invariant, instance)})


def random_steps(settings: Settings) -> Iterator[Row]:
    """Each seeded step; and with a window, beside the same with a softcap, sinks and that window as user functions."""

    def softcap(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return _CAP * torch.tanh(score / _CAP)

    def window(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor, *, q_pos: Tensor) -> Tensor:
        return (kv_idx <= q_pos) & (q_pos - kv_idx < _WINDOW)

    causal, built_in = ak.Attention(mask=Causal()), ak.Attention(mask=SlidingWindow(_WINDOW))
    written = ak.Attention(score=softcap, mask=window, state=Softmax(sinks=True))
    for name, step in map(random_step, range(1 if settings.tiny else 12)):
        instance = Instance.of(step := _fitted(step, settings), settings)
        yield _row(name, instance, {OURS: (causal, instance)})
        instance = Instance.of(_windowed(step), settings)
        capped = attrs.evolve(instance, pattern=Pattern(instance.pattern.mask, softcap, weights=beside_a_sink))
        sunk = partial(written, inputs={"sinks": torch.zeros(step.heads, device=settings.device)})
        yield _row(f"{name}, window", instance, {OURS: (built_in, instance), "user functions": (sunk, capped)})


def _fitted(step: Workload, settings: Settings) -> Workload:
    """With fewer and shorter sequences, unless a GPU takes it whole."""
    factor = 64 if settings.tiny else 1 if settings.gpu else 8
    kept = [*range(0, len(step.keys) - 1, factor), -1]
    queries, keys = ([-(-each[b] // factor) for b in kept] for each in (step.queries, step.keys))
    return attrs.evolve(step, queries=queries, keys=keys, size=step.size // factor)


def _row(case: str, instance: Instance, contenders: dict[str, tuple[Callable[..., Tensor], Instance]]) -> Row:
    """Each contender comes with the instance whose variant it computes. The bound is an H100's."""
    row, settings, calls = Row(case), instance.settings, {}
    for name, (attend, exact) in contenders.items():
        with row.attempt(name):
            contender = Contender(name, partial(attend, sequences=instance.sequences), check=exact.check)
            calls[name] = replayed(contender.warm_call(instance.tensors, backward=False), settings)
    race(row, calls, settings, lambda seconds: seconds * 1e6)
    if settings.nvidia:
        flops, size = instance.work()
        row.figures["bound"] = 1e6 * (size / _BYTES_A_SECOND + flops / _FLOPS_A_SECOND)
    return row.compared()


def replayed(call: Call, settings: Settings) -> Call:
    """On a GPU, a graph of a call that has run once."""
    if not settings.gpu:
        return call
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay
