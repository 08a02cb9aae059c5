"""Random problems, variants and implementations."""

import math
from typing import NamedTuple

import torch
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st

import attnkit as ak
from attnkit import components as c
from attnkit.blueprint.blueprint import inputs_of
from attnkit.targets import DType, Feature
from attnkit.traits import Mask, Precision, Tiling


def contiguous(x):
    return x


def tokens_first(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def packed(x):
    """One third of a [batch, tokens, 3, heads, dim] projection."""
    tokens = x.transpose(1, 2)
    return torch.stack([tokens * math.nan, tokens, tokens * math.nan], 2)[:, :, 1].transpose(1, 2)


def in_a_cache(x):
    """Surrounded by NaN on every side, with rows as aligned as they were."""
    return torch.nn.functional.pad(x, (8, 8, 3, 5, 1, 1, 1, 1), value=math.nan)[1:-1, 1:-1, 3:-5, 8:-8]


def shared_by_the_batch(x):
    return x[:1].expand_as(x)


def shared_by_the_heads(x):
    return x[:, :1].expand_as(x)


def one_token_repeated(x):
    return x[:, :, :1].expand_as(x)


def every_second_column(x):
    return torch.stack([x, x * math.nan], -1).flatten(-2)[..., ::2]


def misaligned(x, by=1):
    return torch.nn.functional.pad(x.flatten(), (by, 8), value=math.nan)[by:-8].view(x.shape)


ALIGNED = [contiguous, tokens_first, packed, in_a_cache, shared_by_the_batch, shared_by_the_heads, every_second_column]


class Shape(NamedTuple):
    batch: int
    kv_heads: int
    group: int
    queries: int
    keys: int
    layouts: tuple

    def tensors(self, backend, **more):
        counts = {"batch": self.batch, "heads": self.kv_heads * self.group, "kv_heads": self.kv_heads}
        tensors = backend.tensors(self.queries, self.keys, **counts, **more)
        return [layout(tensor) for layout, tensor in zip(self.layouts, tensors, strict=True)]


def lengths(least, most):
    """Mostly within one of a tile's edge."""
    edges = [edge + step for edge in (16, 32, 64, 128, 192, 256) for step in (-1, 0, 1) if edge < most]
    return st.sampled_from(edges) | st.integers(least, most)


def shapes(*, decoding=False, layouts=ALIGNED, longest=300):
    """Those of equal `decoding` share a kernel."""
    queries = st.integers(1, 4) if decoding else lengths(5, longest)
    counts = st.integers(1, 2), st.integers(1, 2), st.integers(1, 3)
    return st.builds(Shape, *counts, queries, lengths(1, longest), st.tuples(*[st.sampled_from(layouts)] * 3))


def same_document(b, h, q_idx, kv_idx, *, q_pos, documents):
    return (q_pos >= 0) & (documents[b, q_pos.clamp(min=0)] == documents[b, kv_idx])


def dilated(b, h, q_idx, kv_idx, *, q_pos):
    return (q_pos - kv_idx) % (h + 2) == 0


def prefix(b, h, q_idx, kv_idx, *, prefix):
    return kv_idx < prefix


def decay(score, b, h, q_idx, kv_idx, *, q_pos, rate):
    return score - torch.abs(rate[h]) * torch.log1p((q_pos - kv_idx).abs().to(score.dtype))


def inputs_for(attend, backend, q, k):
    """A random value for each run-time input of the variants here."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    makers = {
        "slopes": lambda: backend.randn(heads).abs() / 8,
        "sinks": lambda: backend.randn(heads) * 3,
        "rate": lambda: backend.randn(heads),
        "bias": lambda: backend.randn(heads, queries, keys, dtype=q.dtype),
        "mask": lambda: backend.randn(batch, 1, queries, keys) > 0,
        "documents": lambda: (backend.randn(batch, keys) > 2).cumsum(1),
        "prefix": lambda: keys // 3,
    }
    return {name: makers[name]() for name in inputs_of(attend.blueprint)}


_aligns, _reaches = st.sampled_from(["end", "start"]), st.none() | st.integers(0, 150)
_masks = st.one_of(
    st.builds(c.Causal, align=_aligns),
    st.builds(c.SlidingWindow, st.integers(1, 150), align=_aligns),
    st.builds(c.Window, _reaches, _reaches, align=_aligns),
    st.sampled_from([c.TensorMask(), Mask.of(same_document), Mask.of(dilated), Mask.of(prefix)]),
)
_combined = st.builds(lambda a, b, way: (a & b, a | b, a & ~b)[way], _masks, _masks, st.integers(0, 2))
_softmaxes = st.builds(c.Softmax, sinks=st.booleans(), slack=st.sampled_from([8.0, 0.0, 14.0]))
variants = st.fixed_dictionaries(
    {
        "mask": st.none() | _masks | _combined,
        "score": st.lists(st.sampled_from([c.Softcap(5.0), c.Alibi(), c.Bias(), decay]), max_size=2),
        "state": _softmaxes | st.sampled_from([c.Softmax(), c.Sigmoid(bias=-3.0), c.Softpick()]),
    }
)


def _sometimes(strategy):
    return st.booleans().flatmap(lambda forced: strategy if forced else st.none())


def uses_matrices(tile, partitioner, instructions):
    inferred = tile is None and bool(instructions) and not isinstance(partitioner, c.UnitPartitioner)
    return inferred or isinstance(tile, c.MatrixTile)


@st.composite
def implementations(draw, target, dtype, backward=False):
    """Forced components, of kinds that the target has. Their combination may still be unsound."""
    on_cpu = target.vendor == "cpu"
    instructions = [each.name for each in target.instructions if each.dtype is DType.of(dtype)]
    tile = draw(st.sampled_from([*map(c.MatrixTile, instructions * 2), c.RegisterTile(), None]))
    planes = st.sampled_from([None] if on_cpu else [None, 4, 8] if target.name == "sm_90" else [None, 1, 2, 3, 4])
    kinds = [c.PlanePartitioner] + [c.UnitPartitioner] * (not isinstance(tile, c.MatrixTile))
    partitioner = draw(_sometimes(st.builds(lambda kind, count: kind(count), st.sampled_from(kinds), planes)))
    if isinstance(tile, c.RegisterTile) and isinstance(partitioner, c.PlanePartitioner):
        tile = c.RegisterTile(draw(st.sampled_from([None, 2, 4])))

    memories = [c.RegisterStaged] + [c.AsyncCopy] * (Feature.ASYNC_COPY in target.features)
    memories += [c.BulkCopy] * (Feature.BULK_COPY in target.features)
    memory = draw(_sometimes(st.builds(lambda kind, n: kind(n), st.sampled_from(memories), st.integers(1, 3))))
    schedules = st.builds(c.Prefetch) | st.builds(c.Sequential, resident_cubes=st.integers(1, 2))
    if isinstance(memory, c.BulkCopy):
        schedules |= st.builds(c.ProducerConsumer, overlap=st.booleans(), take_turns=st.booleans())

    places = st.sampled_from(["registers", "shared"])
    counts = st.sampled_from([None, 1, 2, 3] if uses_matrices(tile, partitioner, instructions) else [None, 5, 8, 16])
    partition = st.fixed_dictionaries({"seq_q": st.sampled_from([None, 1, 2]), "seq_kv": counts})
    widened = isinstance(tile, c.RegisterTile) and dtype.itemsize == 2 and not backward
    stages = st.builds(c.PartitionedStage, query=places, output=places)
    if backward:
        stages = st.builds(c.GradientStage, held=places, output=places, fused=st.booleans(), split=st.booleans())
    return {
        "tile": tile,
        "partitioner": partitioner,
        "memory": memory,
        "schedule": draw(_sometimes(schedules)),
        "stage": draw(_sometimes(stages)),
        "batch": draw(_sometimes(st.builds(c.Grid) | st.builds(c.Persistent, paired=st.booleans()))),
        "tiling": draw(_sometimes(st.builds(Tiling, partition=partition))),
        "precision": draw(_sometimes(st.just(Precision(value="float32")))) if widened else None,
    }


HEADS = st.sampled_from([64, 16, 32, 40, 128, 24, 5, 96])


def for_new_kernels(examples, shard):
    """Each example compiles kernels, which makes shrinking too slow. Shards let workers compile side by side."""
    return lambda test: seed(shard)(settings(max_examples=examples, phases=[Phase.generate])(test))


def shapes_for(backend, forced):
    """Register tiles are small, so a long problem would take the interpreter thousands of steps."""
    return shapes(longest=40 if backend.interpreted and not isinstance(forced["tile"], c.MatrixTile) else 300)


def is_accepted(run, fields):
    """False if it is refused, which it must be by the name of one of these fields."""
    try:
        run()
    except (ak.InvalidConfig, ak.Unavailable) as error:
        assert not isinstance(error, ak.TraceError)
        assert str(error).removeprefix("backward.").partition(":")[0].partition(".")[0] in fields
        return False
    return True
