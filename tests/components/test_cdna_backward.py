"""The backward pass on CDNA: one interleaved kernel of five products, or two with no atomics."""

import re

import pytest
import torch

import attnkit as ak
from attnkit import components as c
from attnkit.backends.gpu.load_counts import LoadCounts
from attnkit.blueprint import Implementation
from attnkit.testing import assert_accurate_gradients

pytestmark = pytest.mark.usefixtures("clang")
on_cdna = pytest.mark.parametrize("backend", ["simulate-gfx942", "simulate-gfx950"], indirect=True)


def loops(target, head=128, sequences="dense", **fields):
    problem = {"head_dim": head, "dtype": torch.bfloat16, "sequences": sequences, "backward": True}
    kernels = ak.Attention(mask=c.Causal(), **fields).emit(target, **problem).backward.kernels
    return {each.name.removeprefix("attnkit_backward_"): each for each in kernels if each.role == "attend"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "fields", "names"),
    [
        ("gfx942", {}, ["key_query_value"]),
        ("gfx950", {"score": c.Alibi()}, ["key_query_value"]),
        ("gfx950", {"deterministic": True}, ["key_value", "query"]),
        ("gfx950", {"head": 256}, ["key_value", "query"]),
        ("gfx90a", {}, ["key_value", "query"]),
    ],
)
def test_one_pass_is_the_default_where_atomics_are_allowed_and_cheap(target, fields, names):
    kernels = loops(target, **fields)
    assert list(kernels) == names
    assert [name for name, each in kernels.items() if "AK_ATOMIC_ADD(summed" in each.source] == names * (
        len(names) == 1
    )


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
@pytest.mark.parametrize(
    "fields",
    [{}, {"sequences": "packed"}, {"head": 64}, {"head": 96}, {"score": c.Softcap(30.0)}, {"deterministic": True}],
    ids=str,
)
def test_nothing_spills(target, fields):
    assert {each.compile().resources.spills for each in loops(target, **fields).values()} == {0}


@on_cdna
@pytest.mark.slow(most=1)
@pytest.mark.parametrize(
    ("head", "value", "dtype", "fields"),
    [
        (128, 128, torch.bfloat16, {"mask": c.Causal()}),
        (128, 128, torch.float16, {"mask": c.Causal() & c.SlidingWindow(50), "score": c.Softcap(20.0)}),
        (128, 128, torch.bfloat16, {"mask": c.Causal(), "deterministic": True}),
        (64, 64, torch.float16, {"state": c.Sigmoid()}),
        (72, 40, torch.bfloat16, {"mask": lambda b, h, q_idx, kv_idx, *, q_len: (q_idx + kv_idx) % 5 > 0}),
        (192, 128, torch.bfloat16, {"mask": c.Causal()}),
        (256, 256, torch.bfloat16, {"mask": c.Causal()}),
    ],
)
def test_gradients_hold_for_any_number_of_steps_and_ragged_tiles(backend, head, value, dtype, fields):
    for queries, keys in ((1, 3), (75, 270)):
        backend.train(*backend.tensors(queries, keys, kv_heads=1, head=head, value=value, dtype=dtype), **fields)


@on_cdna
@pytest.mark.slow
def test_a_packed_sequence_adds_nothing_to_the_next_one_s_rows(backend):
    lengths, attend = [45, 0, 7, 200], ak.Attention(mask=c.Causal())
    offsets = torch.tensor([0, *lengths]).cumsum(0).int()
    q, k, v = (backend.randn(sum(lengths), 1, 128, dtype=torch.bfloat16) for _ in range(3))
    k[45:52] = torch.nan
    gradient = backend.randn(*q.shape, dtype=q.dtype)

    def gradients(rows, **arguments):
        given = [x[rows].clone().requires_grad_() for x in (q, k, v)]
        return torch.autograd.grad(attend(*given, **arguments), given, gradient[rows])

    together = gradients(slice(None), sequences=ak.Packed(offsets, offsets))
    for rows in slice(0, 45), slice(52, None):
        alone = torch.tensor([0, len(q[rows])]).int()
        for found, expected in zip(together, gradients(rows, sequences=ak.Packed(alone, alone)), strict=True):
            assert torch.equal(found[rows], expected)


def test_a_step_waits_for_its_direct_loads_but_not_for_the_last_step_s_atomics():
    before, loop = loops("gfx950")["key_query_value"].source.split('_Pragma("unroll 1")')[-2:]
    assert re.findall(r"vmcnt\((\d+)\)", before)[-1:] == ["0"]
    assert re.findall(r"vmcnt\((\d+)\)", loop)[0] == str(loop.count("AK_ATOMIC_ADD")) == "16"


@pytest.mark.slow
@pytest.mark.parametrize("count", [0, 1])
def test_the_simulator_sees_a_wait_that_counts_one_atomic_too_many(count, monkeypatch):
    additions = LoadCounts.additions
    monkeypatch.setattr(LoadCounts, "additions", lambda self, loop: (n := additions(self, loop)) and n + count)
    q, k, v = (torch.randn(1, 1, 70, 64).bfloat16().requires_grad_() for _ in range(3))
    attend = ak.Attention(mask=c.SlidingWindow(80 + count))  # a kernel of its own
    with ak.simulate("gfx950"):
        out = attend(q, k, v)
    if count:
        with pytest.raises(ak.AttnkitError, match="has not been waited for"):
            out.sum().backward()
    else:
        assert_accurate_gradients(out, attend, q, k, v)


@on_cdna
@pytest.mark.slow
@pytest.mark.parametrize("buffers", [1, 3])
def test_the_interleaved_schedule_serves_persistent_cubes_in_either_direction(backend, buffers):
    memory = (c.AsyncCopy if backend.name.endswith("950") and buffers > 1 else c.RegisterStaged)(buffers)
    how = {"schedule": c.Interleaved(), "memory": memory, "batch": c.Persistent(), "partitioner": c.PlanePartitioner(2)}
    backward = Implementation(tile=c.MatrixTile("16x16x16"), stage=c.GradientStage(fused=True), **how)
    backend.train(*backend.tensors(100, 150, heads=3), mask=c.Causal(), backward=backward, **how)


@on_cdna
@pytest.mark.slow
@pytest.mark.parametrize("head", [80, 128])
def test_huge_scores_round_alike_in_instructions_of_either_width(backend, head):
    q, k, v = backend.tensors(4, 300, head=head)
    attend, (q, k, v) = ak.Attention(), (x.requires_grad_() for x in (q * 3000, k * 3000, v))
    assert_accurate_gradients(attend(q, k, v), attend, q, k, v)
