"""Batches of any mix of lengths, cut into jobs on the device."""

import heapq
import itertools
import math

import attrs
import pytest
import torch

import attnkit as ak
from attnkit import components as c
from attnkit import dsl
from attnkit.backends.interpreter import Arguments, GlobalTensor, Program
from attnkit.blueprint.expansion import expand, expand_beside
from attnkit.cli.bench import steps
from attnkit.cli.bench.report import WrongResult
from attnkit.cli.bench.settings import Settings
from attnkit.cli.bench.workloads import Instance
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.kernels.forward import work_list
from attnkit.components.kernels.forward.jobs import Jobs, plan_kernels
from attnkit.components.kernels.forward.shapes import tile_shapes
from attnkit.ops.call.arrangement import arrange
from attnkit.ops.call.describe import describe_call
from attnkit.ops.plan.launches import Sizing
from attnkit.targets import get_target

from .batches import Batch, indices, offsets, on, same_bits

CAUSAL = ak.Attention(mask=c.Causal())
QUERIES, KEYS = [1, 50, 1, 0, 9, 2], [100, 120, 2300, 30, 1500, 64]
"""Both tile shapes have a sequence to split and one to leave whole."""


def faint(score, b, h, q_idx, kv_idx):
    """Leaves enough of the stick for every split to matter."""
    return score - 7


def hotter(score, b, h, q_idx, kv_idx):
    """Ends in a positive factor, which a state would fold into its exponent if a tile had only one head."""
    return score * (1 + h).float().clamp(1, 3)


def stripes(b, h, q_idx, kv_idx, *, q_pos):
    return (kv_idx <= q_pos) & (kv_idx // 200 % 3 != 1)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["paged", "packed"])
def test_prompts_and_decodes_share_a_batch(family, layout):
    batch = Batch(family, QUERIES, KEYS, heads=3, kv_heads=1)
    batch.check(CAUSAL, getattr(batch, layout)())


VARIANTS = {
    "ordered": {"score": faint, "mask": c.Causal(), "state": c.StickBreaking()},
    "by-head": {"score": hotter, "mask": c.SlidingWindow(1200)},
    "table": {"mask": stripes, "state": c.Softpick()},
    "hooks": {
        "value_reader": lambda load, b, h, t, col: torch.tanh(load(t, col)),
        "writer": lambda x, b, h, t, col: x + h,
    },
    "grid": {"batch": c.Grid()},
    "persistent": {"batch": c.Persistent()},
}


@pytest.mark.slow
@on("interpret-sm_90", "gpu")
@pytest.mark.parametrize(("name", "page_size"), [*((name, 8) for name in VARIANTS), ("ordered", 16), ("table", 16)])
def test_any_variant_is_cut_and_merged(family, name, page_size):
    batch = Batch(family, QUERIES, KEYS, heads=2, kv_heads=1)
    batch.check(ak.Attention(**VARIANTS[name]), batch.paged(batch.pages(page_size)))


@pytest.mark.slow
@on("interpret-sm_90", "simulate-gfx942", "gpu")
@pytest.mark.parametrize("heads", [5, 16, 24])
def test_with_no_list_every_whole_and_partial_tile_is_found(family, heads):
    batch = Batch(family, [7, 0, 1, 4, 0, 3], [200, 9, 70, 4, 0, 130], heads=heads, kv_heads=1)
    call = batch.paged()
    out = CAUSAL(**call | {"q": torch.cat([call["q"], call["q"][:5]])})
    batch.verify(CAUSAL, out)
    assert not out[15:].any()


@pytest.mark.parametrize(
    ("target", "changes", "shapes"),
    [
        ("sm_90", {}, 1),
        ("sm_90", {"page_size": 1}, 2),
        ("sm_90", {"queries": [300] + [1] * 200, "keys": [4000] * 201}, 2),
        ("gfx942", {}, 2),
    ],
)
def test_a_copy_engine_lets_the_wide_tile_take_a_few_decodes(target, changes, shapes):
    call, blueprint = described(attrs.evolve(steps.paged([300, 1], [4000] * 2), **changes), get_target(target), 132)
    config = expand(blueprint, get_target(target), call.signature)
    assert len(tile_shapes(config, expand_beside(config))) == shapes


@pytest.mark.parametrize(("window", "lists"), [(512, 0), (4096, 1)])
def test_decoding_under_a_short_window_makes_no_list(window, lists):
    call, blueprint = described(attrs.evolve(steps.paged([1] * 64, [8192] * 64), size=window), get_target("sm_90"), 132)
    assert len(plan_kernels(tile_shapes(expand(blueprint, get_target("sm_90"), call.signature), None))) == lists


@pytest.mark.slow
@on("interpret-sm_90", "gpu")
@pytest.mark.parametrize(("page_size", "window"), [(16, 3), (32, 100), (256, 70), (8, 20), (1, 20)])
def test_a_window_over_pages_reads_nothing_before_it(family, page_size, window):
    batch = Batch(family, [6, 7, 40, 5, 8], [28, 48, 300, 5, 270], heads=6, kv_heads=1)
    call, attend = batch.paged(pages := batch.pages(page_size)), ak.Attention(mask=c.SlidingWindow(window))
    for b, (queries, keys) in enumerate(zip(batch.q_lengths, batch.kv_lengths, strict=True)):
        for cache in (call["k"], call["v"]):
            cache.flatten(0, 1)[pages.slots(b)[: max(keys - queries - window + 1, 0)]] = math.nan
    batch.check(attend, call)


@pytest.mark.slow
@on("interpret-sm_90", "interpret-cpu", "gpu")
def test_a_batch_may_have_more_sequences_than_a_cube_has_units(family):
    queries = [1 if b % 40 == 7 else 0 for b in range(300)]
    batch = Batch(family, queries, [1100 if b == 287 else 5 for b in range(300)], heads=2, kv_heads=1)
    batch.check(CAUSAL, batch.paged())


@pytest.mark.slow
@on("interpret-sm_90", "gpu")
def test_splits_of_eight_bit_products_merge_under_each_head_s_scale(family):
    batch, scales = Batch(family, [20, 1], [1500, 900], heads=2, kv_heads=1), {"s": family.randn(2).abs() + 0.5}
    batch.q, batch.k = ([x.to(torch.float8_e4m3fn) for x in each] for each in (batch.q, batch.k))
    attend = ak.Attention(mask=c.Causal(), query_reader=c.Dequantise("s", per="head"))
    batch.check(attend, batch.paged(), scales)


@pytest.mark.slow
def test_a_dense_call_that_would_leave_the_chip_idle_is_split(family):
    family.check(*family.tensors(20, 2100, heads=3, kv_heads=1), mask=c.Causal())


@pytest.mark.slow
def test_split_sequences_have_the_same_bits_in_any_company(family):
    # The CPU keeps its weights in float32, so a bfloat16 output would round away the traces of a split.
    dtype = torch.float32 if family.target.vendor == "cpu" else torch.bfloat16
    batch = Batch(family, [1, 9, 1, 30], [700, 2500, 40, 30], heads=2, kv_heads=1, dtype=dtype)
    together = batch.check(CAUSAL, batch.paged(), batch_invariant=True).split(batch.q_lengths)
    assert not same_bits(torch.cat(together), CAUSAL(**batch.paged(), batch_invariant=True, num_splits=1))
    for b in (0, 1):
        alone = Batch(family, batch.q_lengths[b : b + 1], batch.kv_lengths[b : b + 1], dtype=dtype)
        alone.q, alone.k, alone.v = [batch.q[b]], [batch.k[b]], [batch.v[b]]
        assert same_bits(CAUSAL(**alone.paged(), batch_invariant=True), together[b])


@on("gpu")
@pytest.mark.caching_allocator
@pytest.mark.parametrize("page_size", [8, 16])
def test_a_graph_is_replayed_with_another_mix(family, page_size):
    batch = Batch(family, [300, 1, 1, 2], [9000] * 4, heads=8, kv_heads=2, head=128)
    call, q = batch.paged(batch.pages(page_size)), torch.cat(batch.q, 2)
    CAUSAL(**call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = CAUSAL(**call)
    keys, values = batch.k, batch.v
    for queries, lengths in (
        ([1, 1, 300, 2], [9000, 40, 300, 7000]),
        ([76] * 4, [100] * 4),
        ([1, 0, 1, 1], [50, 0, 9000, 3]),
    ):
        call["sequences"].cu_seqlens_q.copy_(offsets(queries, q.device))
        call["sequences"].kv_lens.copy_(indices(lengths, q.device))
        graph.replay()
        batch.q_lengths, batch.q = queries, q[:, :, : sum(queries)].split(queries, 2)
        batch.k, batch.v = ([x[:, :, :n] for x, n in zip(each, lengths, strict=True)] for each in (keys, values))
        batch.verify(CAUSAL, out)
        assert not out[sum(queries) :].any()


def described(step, target, processors):
    """A step's call, and its blueprint."""
    size, count = step.page_size or 1, len(step.keys)
    kv_lens, starts, key_starts = (indices([0] * each, "meta") for each in (count, count + 1, count + 1))
    q, k = (
        torch.empty(*shape, step.head_dim, dtype=torch.bfloat16, device="meta")
        for shape in ((sum(step.queries), step.heads), (sum(step.keys), *[size] * bool(step.page_size), step.kv_heads))
    )
    table = kv_lens.new_empty(len(step.keys), -(-max(step.keys) // size))
    sequences = ak.Paged(table, kv_lens, starts) if step.page_size else ak.Packed(starts, key_starts)
    *tensors, arrangement = arrange((q, k, torch.empty_like(k)), sequences, None, None, False, None, None, None)
    blueprint = ak.Blueprint(mask=c.SlidingWindow(step.size) if step.size else c.Causal())
    call = describe_call(blueprint, *tensors, {}, None, arrangement=arrangement, target=target, processors=processors)
    return call, blueprint


def counting(shapes):
    """A kernel that only sizes the jobs, for shapes that never have a list."""
    with dsl.kernel("count", shapes[0].config.request.target, 1) as kernel:
        for shape in shapes:
            Jobs(shape, Variant(shape.config.blueprint, shape.config.request))
        dsl.launch(0)
    return kernel


@pytest.mark.parametrize(
    ("batch", "keys", "head", "splits"),
    [
        (1, 2**17, 128, 33),
        (18, 8192, 128, 7),
        (25, 1024, 128, 1),
        (64, 4096, 128, 1),
        (70, 4096, 128, 2),
        (40, 8192, 64, 1),
    ],
)
def test_dense_decoding_is_split_finely_where_one_round_would_leave_the_memory_idle(batch, keys, head, splits):
    q, k = (torch.empty(batch, *x, head, dtype=torch.bfloat16, device="meta") for x in ((32, 1), (8, keys)))
    blueprint, target = ak.Blueprint(), get_target("sm_90")
    call = describe_call(blueprint, q, k, torch.empty_like(k), {}, None, target=target, processors=132)
    kernel = counting(tile_shapes(expand(blueprint, target, call.signature), None))
    (counts,), _ = Sizing([kernel])(call.views, call.scalars, 132)
    assert counts.view.shape[1] == splits


def planned(step, target, processors):
    """Each tile shape of a step, with its work list, or else the splits that all its sequences have."""
    lengths = {"kv_lens": indices(step.keys, "cpu")}
    lengths |= {"cu_seqlens_q": offsets(step.queries, "cpu"), "cu_seqlens_k": offsets(step.keys, "cpu")}
    call, blueprint = described(step, target, processors)
    config = expand(blueprint, target, call.signature)
    shapes = tile_shapes(config, expand_beside(config))
    (kernel,) = plan_kernels(shapes) or [counting(shapes)]
    workspaces, (cubes,) = Sizing([kernel])(call.views, call.scalars, processors)
    memory = lengths | {each.name: torch.zeros(each.view.shape, dtype=each.dtype) for each in workspaces}
    program, sizes = Program(kernel), {name: tuple(x.shape) for name, x in {**call.views, **memory}.items()}
    bound = {
        x.name: GlobalTensor(x, memory[x.name].data_ptr(), sizes[x.name], memory[x.name].stride())
        for x in program.tensors
    }
    program.run(Arguments(bound, sizes, call.scalars, processors, cubes))
    return [(x, memory[f"work_list{x.suffix}"] if cubes else sizes["counts"][1]) for x in shapes]


def steps_of_jobs(step, blocks, plan):
    """In the order in which they are dealt."""
    group, count = step.heads // step.kv_heads, len(step.keys)
    order, splits = range(count), [plan] * count
    if not isinstance(plan, int):
        jobs = plan[: work_list.CLASSES, :count].diff(prepend=torch.zeros(work_list.CLASSES, 1))
        order, splits = jobs.nonzero()[:, 1].tolist(), plan[work_list.SPLITS].tolist()
    for b in order:
        queries, lead = step.queries[b], step.keys[b] - step.queries[b]
        for split, top in itertools.product(range(splits[b]), range(0, queries * group, blocks.rows)[::-1]):
            start = max(lead + top // group + 1 - step.size, 0) if step.size else 0
            walk = math.ceil((lead + min(math.ceil((top + blocks.rows) / group), queries) - start) / blocks.columns)
            yield from [len(range(split, walk, splits[b]))] * step.kv_heads


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
@pytest.mark.parametrize("step", steps.serving_steps().values(), ids=steps.serving_steps())
def test_the_busiest_of_304_cubes_has_little_more_than_the_mean_work(step, target):
    scores = 0
    for shape, plan in planned(step, get_target(target), 304):
        jobs, loads = list(steps_of_jobs(step, shape.blocks, plan)), [0] * 304
        for cost in jobs:
            heapq.heapreplace(loads, loads[0] + cost)
        assert max(loads) <= 1.2 * sum(loads) / len(loads) or max(loads) == max(jobs) <= 8
        scores += sum(jobs) * shape.blocks.rows * shape.blocks.columns
    assert scores >= step.heads * sum(
        q * min(k - q // 2, step.size or k) for q, k in zip(step.queries, step.keys, strict=True)
    )


@pytest.mark.slow
def test_the_benchmark_checks_each_contender_before_it_times_it(monkeypatch):
    step = steps.paged([320, 1], [640, 1280], heads=2, kv_heads=1, head_dim=16)
    monkeypatch.setattr(steps, "random_step", lambda seed: ("mixed", step))
    with ak.interpret():
        rows = list(steps.random_steps(Settings(torch.device("cpu"), tiny=True)))
    assert [list(row.figures) for row in rows] == [["attnkit"], ["attnkit", "user functions"]]
    instance = Instance.of(step, Settings(torch.device("cpu")))
    with pytest.raises(WrongResult):
        instance.check(instance.tensors, [instance.tensors.q])
