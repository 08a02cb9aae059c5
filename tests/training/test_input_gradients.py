"""Gradients of what scores read, for every kind of index: right, and summed before they reach global memory."""

import math

import numpy as np
import pytest
import torch

import attnkit as ak
from attnkit.backends.interpreter.memory import GlobalTensor
from attnkit.blueprint import Implementation
from attnkit.components import Causal, SlidingWindow, Staggered, StickBreaking
from attnkit.testing import assert_accurate_gradients

pytestmark = pytest.mark.filterwarnings("ignore:.*compares q_idx with kv_idx")
HEADS, WIDTH, LONGEST = 2, 14, 640


def bucket(distance):
    far = 8 + (torch.log(distance.abs().clamp(min=8) / 8) * (8 / math.log(8))).long()
    return torch.where(distance.abs() < 8, distance.abs(), far.clamp(max=15)) + 16 * (distance < 0)


def offset(i, j):
    return i // WIDTH - j // WIDTH + LONGEST // WIDTH, i % WIDTH - j % WIDTH + WIDTH - 1


def kind(token):
    return token * token // 3 % 5


# The shape of a table `w`, and a score that reads it.
KINDS = {
    "none": ((), lambda s, b, h, i, j, *, w: s * w),
    "head": ((HEADS,), lambda s, b, h, i, j, *, w: s - 0.02 * w[h] * (i - j).abs()),
    "query and key": ((HEADS, LONGEST), lambda s, b, h, i, j, *, w: s * w[h, j].sigmoid() + w[h, i] * w[0, j]),
    "clamped": ((HEADS, 21), lambda s, b, h, i, j, *, w: s + w[h, (i - j).clamp(0, 20)]),
    "bucketed": ((32, HEADS), lambda s, b, h, i, j, *, w: s + w[bucket(i - j), h]),
    "signed distance": ((2 * LONGEST,), lambda s, b, h, i, j, *, w: s * w[i - j].exp()),
    "curve": ((2, HEADS), lambda s, b, h, i, j, *, w: s - w[0, h] * torch.log1p(w[1, h] ** 2 * (i - j).abs())),
    "2-D": ((HEADS, 2 * LONGEST // WIDTH + 1, 2 * WIDTH), lambda s, b, h, i, j, *, w: s + w[h, *offset(i, j)]),
    "type": ((HEADS, 5), lambda s, b, h, i, j, *, w: s * w[h, kind(i)] + w[h, kind(j)]),
    "types": ((HEADS, 5, 5), lambda s, b, h, i, j, *, w: s + w[h, kind(i), kind(j)]),
    "hashed": ((5000,), lambda s, b, h, i, j, *, w: s + w[(i * 7919 + j * 31) % 5000]),
    "pair": ((LONGEST, LONGEST), lambda s, b, h, i, j, *, w: s + w[j, i]),
}
SCATTERED = ("hashed", "pair")


def train(backend, name, dtype=torch.bfloat16, lengths=(150, 200), **fields):
    shape, score = KINDS[name]
    tensors = backend.tensors(*lengths, heads=HEADS, kv_heads=1, dtype=dtype)
    table = backend.randn(*shape, dtype=torch.promote_types(dtype, torch.float32))
    backend.train(*tensors, inputs={"w": table}, score=score, **fields)


@pytest.mark.slow(most=2)
@pytest.mark.parametrize("name", KINDS)
def test_a_table_gets_its_gradient_by_any_index(family, name):
    train(family, name, mask=Causal() if len(name) % 2 else None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("bucketed", {"deterministic": True}),
        ("types", {"dtype": torch.float32}),
        ("query and key", {"state": StickBreaking(), "mask": SlidingWindow(70)}),
    ],
    ids=["deterministic", "float32", "ordered"],
)
def test_other_passes_and_precisions_sum_as_accurately(family, name, fields):
    train(family, name, **fields)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize("name", [name for name in KINDS if name not in SCATTERED])
def test_few_additions_reach_global_memory(monkeypatch, target, name):
    added, add = [], GlobalTensor.add

    def counting(tensor, node, indices, mask, value):
        added.append(np.count_nonzero(mask) * tensor.spec.name.startswith("total_"))
        add(tensor, node, indices, mask, value)

    monkeypatch.setattr(GlobalTensor, "add", counting)
    (shape, score), q = KINDS[name], torch.randn(1, 1, 256, 64, dtype=torch.bfloat16)
    with ak.interpret(target):
        ak.Attention(score=score)(q, q, q, inputs={"w": torch.randn(shape, requires_grad=True)}).sum().backward()
    assert 0 < sum(added) < 256 * 256 / 4


@pytest.mark.parametrize("size", [2.0**-90, 2.0**90])
def test_bins_follow_the_size_of_the_gradient(quick, size):
    (shape, score), (q, k, v) = KINDS["types"], quick.tensors(260, heads=1, head=32)
    inputs, attend = {"w": quick.randn(*shape).requires_grad_()}, ak.Attention(score=score)
    upstream = (size * quick.randn(*q.shape) * 1.05 ** -torch.arange(260, device=q.device)[:, None]).to(q.dtype)
    assert_accurate_gradients(attend(q, k, v, inputs=inputs), attend, q, k, v, inputs=inputs, grad_out=upstream)


def test_nan_reaches_only_its_own_bins(quick):
    (shape, score), (q, k, v) = KINDS["types"], quick.tensors(100, heads=1, head=32)
    table, upstream = quick.randn(*shape).requires_grad_(), torch.ones_like(q)
    upstream[0, 0, 2] = math.nan
    (found,) = torch.autograd.grad(ak.Attention(score=score)(q, k, v, inputs={"w": table}), table, upstream)
    assert found.isnan().any(-1).nonzero().tolist() == [[0, kind(2)]]


@pytest.mark.slow
@pytest.mark.parametrize(("target", "name"), [("gfx942", "bucketed"), ("gfx950", "2-D"), ("gfx942", "query and key")])
def test_amd_kernels_do_not_spill(clang, target, name):
    shape, score = KINDS[name]
    inputs = {"w": torch.empty(shape, requires_grad=True)}
    program = ak.Attention(score=score).emit(target, head_dim=128, dtype="bfloat16", inputs=inputs, backward=True)
    assert [each.main.compile().resources.spills for each in (program, program.backward)] == [0, 0]


def test_a_step_that_a_schedule_traces_apart_counts_too():
    def score(score, b, h, q_idx, kv_idx, *, w):
        return score * w[0] + w[kind(q_idx)] * w[kind(kv_idx)]

    torch.manual_seed(0)
    (q, k, v), inputs = torch.randn(3, 1, 1, 70, 16).half(), {"w": torch.randn(5, requires_grad=True)}
    attend = ak.Attention(score=score, backward=Implementation(schedule=Staggered()))
    with ak.interpret("gfx942"):
        assert_accurate_gradients(attend(q, k, v, inputs=inputs), attend, q, k, v, inputs=inputs)
