"""A ring of ranks gives what one process gives. Each rank runs this file as its script."""

import collections
import contextlib
import multiprocessing
import os
import runpy
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import attnkit as ak
from attnkit.components import (
    Alibi,
    Bias,
    Causal,
    Dequantise,
    Rotary,
    Sigmoid,
    SlidingWindow,
    Softmax,
    Softpick,
    StickBreaking,
)
from attnkit.ops.plan.forward import ForwardPlan
from attnkit.ops.ring.key_orders import LastToFirst, Route
from attnkit.testing import assert_accurate, assert_accurate_gradients

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
LENGTH = 48


class Forgetting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gates = torch.nn.Parameter(torch.randn(LENGTH, dtype=torch.float64))

    def forward(self, score, b, h, q_idx, kv_idx):
        sums = self.gates.sigmoid().log().cumsum(0)
        return score + sums[q_idx] - sums[kv_idx]


def documents(b, h, q_idx, kv_idx, *, document):
    return (document[q_idx] == document[kv_idx]) & (q_idx != 7)


def looking(b, h, q_idx, kv_idx, *, q_pos, ahead):
    return kv_idx <= q_pos + ahead


def gated(value, b, h, token, column, *, gate, kv_len):
    return torch.tanh(value * gate[token, column]) + token / kv_len


def random(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def variant(name):
    """A blueprint's fields, its inputs, and how many queries meet the `LENGTH` keys."""
    if name == "sinks":
        fields = {"score": Alibi(), "mask": SlidingWindow(20), "state": Softmax(sinks=True)}
        return fields, {"slopes": random(2), "sinks": random(2)}, LENGTH
    if name == "captured":
        return {"score": Forgetting(), "mask": Causal() & documents}, {"document": torch.arange(LENGTH) // 19}, LENGTH
    if name == "softpick":
        return {"score": Bias(), "mask": Causal(), "state": Softpick()}, {"bias": random(2, 1, LENGTH)}, 16
    if name.endswith("sticks"):  # the bias leaves something of the stick for the first keys
        fields = {"score": Bias(), "mask": looking, "state": StickBreaking(), "writer": gated}
        inputs = {"bias": (random(2, 1, LENGTH) - 3).detach().requires_grad_(), "gate": random(LENGTH, 5)}
        return fields, inputs | {"ahead": 0 if name == "causal sticks" else LENGTH}, 32 if "open" in name else LENGTH
    fields = {"query_reader": Rotary(8), "key_reader": Rotary(8), "state": Sigmoid()}
    return fields, {"cos": random(LENGTH, 4), "sin": random(LENGTH, 4)}, LENGTH


VARIANTS = ("sinks", "captured", "softpick", "rotary")
COMPILED_VARIANTS = ("sinks", "causal sticks", "open sticks")


def problem(queries):
    return [random(2, 2, queries, 8), random(2, 1, LENGTH, 8), random(2, 1, LENGTH, 5)]


def assert_matches_one_process(ring, name, group=None):
    torch.manual_seed(0)
    fields, inputs, queries = variant(name)
    attention, lse = ak.Attention(**fields), name == "sinks"
    whole = problem(queries)
    shared = [each for each in (*inputs.values(), *attention.parameters()) if getattr(each, "requires_grad", False)]
    own = [each[:, :, ring.positions(each.shape[2])] for each in whole]
    expected = attention(*whole, inputs=inputs, return_lse=lse)
    results = ring.attend(attention, *own, inputs=inputs, return_lse=lse)
    expected, results = (list(each) if lse else [each] for each in (expected, results))
    upstream, rows = [torch.randn_like(each) for each in expected], ring.positions(queries)
    gradients = torch.autograd.grad(results, [*whole, *shared], [each[:, :, rows] for each in upstream])
    gradients = [each.contiguous() for each in gradients]
    for each in gradients:
        dist.all_reduce(each, group=group)
    references = [*(each[:, :, rows] for each in expected), *torch.autograd.grad(expected, [*whole, *shared], upstream)]
    torch.testing.assert_close([*results, *gradients], references, rtol=1e-11, atol=1e-11)


def assert_disagreements_raise(ring):
    odd, plain, q = dist.get_rank() == 1, ak.Attention(), torch.randn(1, 1, 12, 8)
    for subject, attention, tensor, options in [
        ("shapes", plain, q[:, :, : 10 if odd else 12], {}),
        ("blueprint", ak.Attention(mask=SlidingWindow(4 + odd)), q, {}),
        ("scale", plain, q, {"scale": 1.0 + odd}),
        ("gradient", plain, q.clone().requires_grad_(odd), {}),
        ("even number" if odd else "rank 1", plain, q[:, :, : 12 - odd], {}),
    ]:
        with pytest.raises(ak.InvalidInput, match=subject):
            ring.attend(attention, tensor, tensor, tensor, **options)


def is_sharded(tensor):
    return tensor.ndim > 2 and LENGTH not in tensor.shape


def saved_bytes(ring, name):
    fields, inputs, _ = variant(name)
    own, sizes = [random(2, heads, len(ring.positions(LENGTH)), size) for heads, size in ((2, 8), (1, 8), (1, 5))], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes * is_sharded(x)), lambda x: x):
        ring.attend(ak.Attention(**fields), *own, inputs=inputs)
    return sum(sizes)


@contextlib.contextmanager
def joined(store, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=5), size, rank)
    yield
    dist.destroy_process_group()


def one_of_two(store, rank):
    with joined(store, rank, 2), ak.interpret():
        assert_disagreements_raise(ak.Ring())
        for name in VARIANTS:
            assert_matches_one_process(ak.Ring(balanced=name != "rotary"), name)


def one_of_four(store, rank):
    with joined(store, rank, 4):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("context", "data"))["context"]
        for name in COMPILED_VARIANTS:
            for balanced in (True, False):
                assert_matches_one_process(ak.Ring(balanced=balanced), name)
                assert_matches_one_process(ak.Ring(mesh, balanced=balanced), name, mesh.get_group())
            assert 2 * saved_bytes(ak.Ring(), name) == saved_bytes(ak.Ring(mesh), name)


def all_four(store):
    """The kernels are compiled once, and the ranks inherit them."""
    with joined(f"{store}-alone", 0, 1):
        for name in COMPILED_VARIANTS:
            fields, inputs, _ = variant(name)
            ak.Ring().attend(ak.Attention(**fields), *problem(LENGTH), inputs=inputs)
            ak.Attention(**fields)(*problem(LENGTH), inputs=inputs)
    fork = multiprocessing.get_context("fork")
    assert_all_succeed([fork.Process(target=one_of_four, args=(store, rank)) for rank in range(4)])


def assert_all_succeed(processes):
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(timeout=600)
            assert process.exitcode == 0
    finally:
        for process in processes:
            process.kill()


def spawned(*job):
    """Spawned ranks hash strings differently, as those of torchrun do."""
    return multiprocessing.get_context("spawn").Process(
        target=runpy.run_path, args=(__file__, {"JOB": job}, "__main__")
    )


@pytest.mark.slow
def test_two_ranks_agree_with_one_process(tmp_path):
    assert_all_succeed([spawned("one_of_two", tmp_path / "store", rank) for rank in range(2)])


@pytest.mark.slow
def test_four_ranks_agree_with_one_process(tmp_path):
    assert_all_succeed([spawned("all_four", tmp_path / "store")])


@pytest.fixture
def alone(tmp_path, monkeypatch):
    """A ring of one rank, which still merges its two chunks."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    dist.init_process_group("gloo", f"file://{tmp_path / 'store'}", world_size=1, rank=0)
    yield ak.Ring()
    dist.destroy_process_group()


@pytest.mark.slow
def test_chunks_merge_within_the_accuracy_rule(family, alone):
    attention = ak.Attention(mask=Causal(), state=Softmax(sinks=True))
    q, k, v = (each.requires_grad_() for each in family.tensors(80, kv_heads=1))
    inputs = {"sinks": family.randn(2).requires_grad_()}
    output, lse = alone.attend(attention, q, k, v, inputs=inputs, return_lse=True)
    assert_accurate(output, attention, q, k, v, inputs=inputs, lse=lse)
    assert_accurate_gradients(output, attention, q, k, v, inputs=inputs, lse=lse)


@pytest.mark.slow
def test_an_ordered_state_and_a_writer_keep_the_accuracy_rule(family, alone):
    attention = ak.Attention(mask=Causal(), state=StickBreaking(), writer=gated)
    q, k, v = (each.requires_grad_() for each in family.tensors(80, kv_heads=1))
    inputs = {"gate": family.randn(80, 64).requires_grad_()}
    output = alone.attend(attention, q, k, v, inputs=inputs)
    assert_accurate(output, attention, q, k, v, inputs=inputs)
    assert_accurate_gradients(output, attention, q, k, v, inputs=inputs)


@pytest.mark.slow
def test_a_state_foresees_its_last_fields_across_chunks(family, alone):
    attention = ak.Attention(score=[Alibi(), Bias()], mask=Causal(), state=StickBreaking())
    q, k, v = (each.requires_grad_() for each in family.tensors(4, 400, head=32, dtype=torch.float32))
    inputs = {"slopes": (family.randn(2) / 1000).requires_grad_(), "bias": family.randn(2, 1, 400) - 3}
    assert_accurate_gradients(alone.attend(attention, q, k, v, inputs=inputs), attention, q, k, v, inputs=inputs)


@pytest.mark.parametrize(("queries", "scale"), [(4, 1e4), (0, 1.0)])
def test_few_queries_and_huge_scores_merge(quick, alone, queries, scale):
    attention, tensors = ak.Attention(mask=Causal()), quick.tensors(queries, 1200, heads=1)
    assert_accurate(alone.attend(attention, *tensors, scale=scale), attention, *tensors, scale=scale)


@pytest.mark.parametrize("codes", [torch.float8_e4m3fn, torch.int8])
def test_scales_of_8_bit_products_follow_their_tokens_into_a_chunk(alone, codes):
    """The second chunk starts at token 24, within a group of 16."""
    reader, seeded = Dequantise(per="token", token_group=16), torch.Generator().manual_seed(0)
    attention = ak.Attention(query_reader=reader, key_reader=reader)
    q, k, v = torch.randn(3, 1, 1, 48, 64, generator=seeded)
    q, k, v, inputs = (q * 4).to(codes), (k * 4).to(codes), v.bfloat16(), {"scale": torch.tensor([[[0.1, 0.4, 0.2]]])}
    with ak.interpret("sm_90"):
        output, expected = alone.attend(attention, q, k, v, inputs=inputs), attention(q, k, v, inputs=inputs)
    torch.testing.assert_close(output, expected, rtol=2**-6, atol=2**-6)


def test_dropout_drops_the_same_weights_in_both_passes(alone):
    q, v = torch.zeros(1, 1, 16, 16), torch.eye(16)[None, None].requires_grad_()
    with ak.interpret():
        weights = alone.attend(ak.Attention(dropout=0.5), q, q, v)
    assert weights.unique().tolist() == [0, 2 / 16]
    assert not torch.equal(weights[..., :8, :8], weights[..., 8:, 8:])
    torch.testing.assert_close(torch.autograd.grad(weights, v, v.detach())[0], weights.mT)


def test_a_reader_of_another_token_is_refused(alone):
    attention = ak.Attention(key_reader=lambda load, b, h, token, column: load(token - 1, column))
    with pytest.raises(ak.Unavailable, match="reader"), ak.interpret():
        alone.attend(attention, *torch.randn(3, 1, 1, 12, 8))


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_an_ordered_tour_descends_and_keeps_every_rank_busy(size):
    route = Route(None, 0, size, balanced=True)
    everything = LastToFirst(route, [range(2 * size)] * 2 * size)
    for meetings in zip(*everything.steps, strict=True):
        for part in (0, 1):
            assert [each.chunk for each in meetings if each.part == part] == list(reversed(range(2 * size)))
    for step in everything.steps:
        needs = collections.Counter(each.chunk for each in step)
        assert sum(count > 1 for count in needs.values()) <= 1
        assert len({route.home(chunk)[0] for chunk in needs}) >= len(needs) - 1
    causal = LastToFirst(route, [range(chunk + 1) for chunk in range(2 * size)])
    assert len(causal.steps) == 2 * size + 1
    assert all(all(step) for step in causal.steps)


@pytest.mark.parametrize(
    ("mask", "pairs"),
    [
        (Causal(), 3),
        (lambda b, h, q_idx, kv_idx: q_idx == kv_idx, 2),
        (lambda b, h, q_idx, kv_idx: kv_idx <= q_idx + h, 4),
        (lambda b, h, q_idx, kv_idx, ahead=torch.tensor([1]): kv_idx <= q_idx + ahead[0], 4),  # noqa: B008
    ],
)
def test_only_chunks_that_a_band_surely_hides_are_skipped(alone, mask, pairs):
    attention, tensors = ak.Attention(mask=mask), torch.randn(3, 1, 2, 12, 8)
    with ak.interpret(), mock.patch.object(ForwardPlan, "run", autospec=True, side_effect=ForwardPlan.run) as run:
        output = alone.attend(attention, *tensors)
    assert run.call_count == pairs
    assert_accurate(output, attention, *tensors)


def test_a_length_must_divide_into_chunks(alone):
    with pytest.raises(ak.InvalidInput, match="multiple of 2"):
        alone.positions(7)


if __name__ == "__main__":
    name, *arguments = globals()["JOB"]
    globals()[name](*arguments)
