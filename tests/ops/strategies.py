"""Random problems, variants and implementations."""

import math
from typing import NamedTuple

import torch
from hypothesis import strategies as st

from attnkit import components as c
from attnkit.blueprint import Implementation
from attnkit.targets import DType, Feature
from attnkit.traits import Mask, Precision, Tiling

from . import hooks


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


def shapes(*, decoding=False, longest=300):
    """Those of equal `decoding` share a kernel."""
    queries = st.integers(1, 4) if decoding else lengths(5, longest)
    counts = st.integers(1, 2), st.integers(1, 2), st.integers(1, 3)
    return st.builds(Shape, *counts, queries, lengths(1, longest), st.tuples(*[st.sampled_from(ALIGNED)] * 3))


_aligns, _reaches = st.sampled_from(["end", "start"]), st.none() | st.integers(0, 150)
_masks = st.one_of(
    st.builds(c.Causal, align=_aligns),
    st.builds(c.SlidingWindow, st.integers(1, 150), align=_aligns),
    st.builds(c.Window, _reaches, _reaches, align=_aligns),
    st.sampled_from([c.TensorMask(), c.TensorMask("key_mask"), Mask.of(hooks.same_document)]),
    st.sampled_from(hooks.MASKS).map(Mask.of),
)
_combined = st.builds(lambda a, b, way: (a & b, a | b, a & ~b)[way], _masks, _masks, st.integers(0, 2))
_softmaxes = st.builds(c.Softmax, sinks=st.booleans(), slack=st.sampled_from([8.0, 0.0, 14.0]))
_scores = [c.Softcap(5.0), c.Alibi(), c.Bias(), c.Bias("key_bias"), c.NewTokenBias(), *hooks.SCORES]
variants = st.fixed_dictionaries(
    {
        "mask": st.none() | _masks | _combined,
        "score": st.lists(st.sampled_from(_scores), max_size=3),
        "state": _softmaxes | st.sampled_from([c.Softmax(), c.Sigmoid(bias=-3.0), c.Softpick(), c.StickBreaking()]),
        "writer": st.sampled_from([None, None, None, hooks.gated, hooks.gated_by_element]),
    }
)


def sometimes(strategy, one_in=2):
    return st.sampled_from(range(one_in)).flatmap(lambda face: strategy if face == 1 else st.none())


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
    partitioner = draw(sometimes(st.builds(lambda kind, count: kind(count), st.sampled_from(kinds), planes)))
    if isinstance(tile, c.RegisterTile) and isinstance(partitioner, c.PlanePartitioner):
        tile = c.RegisterTile(draw(st.sampled_from([None, 2, 4])))

    memories = [c.RegisterStaged] + [c.AsyncCopy] * (Feature.ASYNC_COPY in target.features)
    memories += [c.BulkCopy] * (Feature.BULK_COPY in target.features)
    memories += [c.SignalledCopy] * (Feature.ROLES in target.features)
    memory = draw(sometimes(st.builds(lambda kind, n: kind(n), st.sampled_from(memories), st.integers(1, 3))))
    if isinstance(memory, c.BulkCopy):
        memory = c.BulkCopy(memory.buffers, held_buffers=draw(st.integers(1, 2)))
    schedules = st.builds(c.Prefetch) | st.builds(c.Sequential, resident_cubes=st.integers(1, 2))
    if isinstance(memory, c.BulkCopy | c.SignalledCopy):
        schedules |= st.builds(c.ProducerConsumer, overlap=st.booleans(), take_turns=st.booleans())
    if target.vendor == "amd":
        schedules |= st.builds(c.Staggered)

    places = st.sampled_from(["registers", "shared"])
    counts = st.sampled_from([None, 1, 2, 3] if uses_matrices(tile, partitioner, instructions) else [None, 5, 8, 16])
    partition = st.fixed_dictionaries({"seq_q": st.sampled_from([None, 1, 2]), "seq_kv": counts})
    widened = isinstance(tile, c.RegisterTile) and dtype.itemsize == 2 and not backward
    options = {"query": places, "output": places, "speculate": st.booleans()}
    stages = st.one_of(st.builds(kind, **options) for kind in (c.PartitionedStage, c.LatentStage))
    if backward:
        flags = dict.fromkeys(("fused", "chores", "split"), st.booleans())
        stages = st.builds(
            c.GradientStage, held=places, output=places, value_planes=st.sampled_from([1, 1, 2]), **flags
        )
    batches = st.builds(c.Grid, level=st.booleans()) | st.builds(c.Chiplets)
    batches |= st.builds(c.Persistent, paired=st.booleans(), look_ahead=st.booleans())
    return Implementation(
        tile=tile,
        partitioner=partitioner,
        memory=memory,
        schedule=draw(sometimes(schedules)),
        stage=draw(sometimes(stages)),
        batch=draw(sometimes(batches)),
        tiling=draw(sometimes(st.builds(Tiling, partition=partition))),
        precision=draw(sometimes(st.just(Precision(value="float32")))) if widened else None,
    )
